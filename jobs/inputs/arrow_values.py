"""Arrow tables as rows of Python values.

`to_pylist` is nearly enough. But Arrow gives each struct the members of all the others, as nulls, so a chat from
Parquet would render differently than from JSON Lines. And a float32 of 0.7 becomes 0.699999988, which `--where` must
still take for 0.7.
"""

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
    """The rows of an Arrow table, whose first is at `position` in its piece. A bad value costs only its row."""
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
    """Convert a table of one row column by column, to say which column has no Python value."""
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
    """A function that gives a row the form that the job wants, or None if `to_pylist` gives that already."""
    types = {name: schema.field(name).type for name in columns}
    narrow = [name for name, type_ in types.items() if _has_narrow_floats(type_)]
    to_decimals: dict[str, Callable[[Any], Any]] = {name: partial(_as_decimals, types[name]) for name in narrow}
    unread = unread_columns(schema.names, columns, reading)

    def convert(row: Row) -> Row:
        if isinstance(row, Rejected):
            return row
        if reading.as_json:
            try:
                row = {name: _as_json(value, types[name]) for name, value in row.items() if value is not None} | unread
            except (ValueError, RecursionError) as error:
                return bad_row(f"a JSON column holds invalid JSON ({error})")
        if to_decimals:
            row = NarrowFloats(row)
            row.to_decimals = to_decimals
        return row

    return convert if reading.as_json or to_decimals else None


def _has_narrow_floats(type_: Any) -> bool:
    """Whether an Arrow type holds float16 or float32 values, at any depth."""
    return type_ in _NARROW_FLOATS or any(_has_narrow_floats(type_.field(n).type) for n in range(type_.num_fields))


def _as_decimals(type_: Any, value: Any) -> Any:
    """A value of an Arrow type, with each float16 or float32 as the shortest decimal that rounds to it."""
    if isinstance(value, float) and type_ in _NARROW_FLOATS:
        return float(str(_NARROW_FLOATS[type_](value)))
    if isinstance(value, dict) and pa.types.is_struct(type_):
        return {name: _as_decimals(type_.field(name).type, member) for name, member in value.items()}
    if isinstance(value, list) and hasattr(type_, "value_type"):
        return [_as_decimals(type_.value_type, member) for member in value]
    return value


def _as_json(value: Any, type_: Any) -> Any:
    """A value of an Arrow type, as it would be read from JSON Lines."""
    if isinstance(value, str):
        # The `Json()` feature of `datasets`. Its nulls are the user's own, and stay.
        return json.loads(value) if getattr(type_, "extension_name", None) == "arrow.json" else value
    if value is None or isinstance(value, _JSON_SCALARS):
        return value
    type_ = getattr(type_, "storage_type", type_)
    if pa.types.is_struct(type_):  # Arrow fills each struct with nulls for the members that only others have
        return {name: _as_json(member, type_.field(name).type) for name, member in value.items() if member is not None}
    if pa.types.is_map(type_):
        return {str(name): _as_json(member, type_.item_type) for name, member in value}
    if isinstance(value, list):
        return [_as_json(member, getattr(type_, "value_type", type_)) for member in value]  # a union has none
    return as_text(value) if isinstance(value, bytes) else msgspec.to_builtins(value, enc_hook=str)
