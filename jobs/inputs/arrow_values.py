"""A table's row as it would be in JSON Lines, so that a chat gives the same example from either."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from shardmill.base.arrays import ranges
from shardmill.jobs.inputs.rows import (
    BATCH_BYTES,
    Batch,
    NarrowFloats,
    Reading,
    Rejected,
    Row,
    as_text,
    bad_row,
    unread_columns,
)

_JSON_SCALARS = (str, int, float)
_NO_PYTHON_VALUE = (ValueError, ArithmeticError, LookupError)  # such as the year 55840, or an unknown time zone
_NARROW_FLOATS = {pa.float32(): np.float32, pa.float16(): np.float16}


def row_batches(table: Any, position: int, convert: Callable[[Row], Row] | None) -> Iterator[Batch]:
    for low, high in ranges(0, len(table), max(1, 2 * BATCH_BYTES * len(table) // max(table.nbytes, 1))):
        part = table.slice(low, high - low)
        try:
            rows = part.to_pylist()
        except _NO_PYTHON_VALUE:
            rows = [_one_row(part.slice(number, 1)) for number in range(len(part))]
        if convert:
            rows = list(map(convert, rows))
        yield Batch(rows, range(position + low, position + high), position + high)


def _one_row(table: Any) -> Row:
    row = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        try:
            [row[name]] = column.to_pylist()
        except UnicodeDecodeError as error:
            return bad_row(f"a string is invalid UTF-8 ({error.reason}) in the column {name!r}")
        except _NO_PYTHON_VALUE as error:
            return bad_row(f"the column {name!r} holds a {column.type} that Python cannot represent ({error})")
    return row


def row_converter(schema: Any, columns: list[str], reading: Reading) -> Callable[[Row], Row] | None:
    types = {name: schema.field(name).type for name in columns}
    narrow = [name for name, kind in types.items() if _has_narrow_floats(kind)]
    to_decimals: dict[str, Callable[[Any], Any]] = {name: partial(_as_decimals, types[name]) for name in narrow}
    unread = unread_columns(schema.names, columns, reading)

    def convert(row: Row) -> Row:
        if reading.as_json:
            row = as_json_row(types, unread, row)
        if to_decimals and isinstance(row, dict):
            row = NarrowFloats(row)
            row.to_decimals = to_decimals
        return row

    return convert if reading.as_json or to_decimals else None


def _has_narrow_floats(kind: Any) -> bool:
    return kind in _NARROW_FLOATS or any(_has_narrow_floats(kind.field(n).type) for n in range(kind.num_fields))


def _as_decimals(kind: Any, value: Any) -> Any:
    """A value of that Arrow type, in which each narrow float is the shortest decimal that gives it back."""
    if isinstance(value, float) and kind in _NARROW_FLOATS:
        return float(str(_NARROW_FLOATS[kind](value)))
    if isinstance(value, dict) and pa.types.is_struct(kind):
        return {name: _as_decimals(kind.field(name).type, member) for name, member in value.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_as_decimals(kind.value_type, member) for member in value]
    return value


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
