"""A table's row as it would be in JSON Lines, so that a chat gives the same example from either."""

import json
from typing import Any

import msgspec
import pyarrow as pa

from shardmill.jobs.inputs.rows import Rejected, Row, as_text, bad_row

_JSON_SCALARS = (str, int, float)


def as_json_row(types: dict[str, Any], unread: dict[str, object], row: Row) -> Row:
    if isinstance(row, Rejected):
        return row
    try:
        return {name: _as_json(value, types[name]) for name, value in row.items() if value is not None} | unread
    except (ValueError, RecursionError) as error:
        return bad_row(f"a JSON column holds invalid JSON ({error})")


def _as_json(value: Any, kind: Any) -> Any:
    if isinstance(value, str):
        # The `Json()` feature of `datasets`. Its nulls are the user's own, and stay.
        return json.loads(value) if getattr(kind, "extension_name", None) == "arrow.json" else value
    if value is None or isinstance(value, _JSON_SCALARS):
        return value
    kind = getattr(kind, "storage_type", kind)
    if pa.types.is_struct(kind):  # Arrow fills each struct with nulls for the members that only others have
        return {name: _as_json(member, kind.field(name).type) for name, member in value.items() if member is not None}
    if pa.types.is_map(kind):
        return {str(name): _as_json(member, kind.item_type) for name, member in value}
    if isinstance(value, list):
        return [_as_json(member, getattr(kind, "value_type", kind)) for member in value]  # a union has none
    return as_text(value) if isinstance(value, bytes) else msgspec.to_builtins(value, enc_hook=str)
