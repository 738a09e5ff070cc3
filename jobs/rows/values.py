"""From the values of an input field to an attribute's: a boolean, an integer, a float, a string or null.

A field's type shows only when all of it has been read, so each value has a *sort*, and the sorts that occur decide.
A CSV cell is text that may spell another sort. It counts as that only if all the field's cells do.
"""

import datetime
import decimal
import re
import uuid
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from shardmill.base.arrays import Array, pack_bytes
from shardmill.formats.dataset.attachments import VALUE_COLUMNS, ValueType
from shardmill.jobs.inputs.rows import MISSING, LongText, NarrowFloats, as_text, find_field

BOOLEAN, INTEGER, FLOAT, STRING = "a boolean", "an integer", "a float", "text"
LONG_INTEGER = "an integer too long for a float"
TOO_LONG_INTEGER = "an integer too long for int64"
IN_A_CELL = " in a cell"
SORT_OF_TYPE: dict[ValueType, str] = {"boolean": BOOLEAN, "integer": INTEGER, "float": FLOAT, "string": STRING}
_SORTS = {
    bool: BOOLEAN,
    int: INTEGER,
    float: FLOAT,
    str: STRING,
    list: "a list",
    dict: "an object",
    LongText: "too long",
}
_FITTING: dict[ValueType, set[str]] = {
    "boolean": {BOOLEAN},
    "integer": {INTEGER, LONG_INTEGER},
    "float": {INTEGER, FLOAT},
    "string": {STRING},
}
_PLAIN_TYPES = {type(None), bool, int, str}
_NULL_CELLS = {"", "na", "n/a", "nan", "null", "none", "#n/a"}
_INTEGER_CELL = re.compile(r"[-+]?(0|[1-9][0-9]{0,18})").fullmatch
_FLOAT_CELL = re.compile(r"[-+]?(inf|((0|[1-9][0-9]*)?\.[0-9]+|(0|[1-9][0-9]*)(?=e))(e[-+]?[0-9]{1,3})?)").fullmatch


def values_of(rows: Sequence[dict[str, Any]], field: str) -> list[Any]:
    """A field of each row, or `MISSING`. The rows are of one file."""
    if rows and isinstance(first := rows[0], NarrowFloats):
        rows = first.with_decimals(rows, field)
    try:
        values: list[Any] = list(rows)
        for name in field.split("."):
            values = [value[name] for value in values]
    except (KeyError, TypeError, IndexError):
        return [row[field] if field in row else find_field(row, field) for row in rows]
    return values


def values_after_map(rows: Sequence[dict[str, Any]], mapped: Sequence[dict[str, Any]] | None, field: str) -> list[Any]:
    """A field's plain values: from what --map has made of each row, or from the row if that lacks or repeats it."""
    values = values_of(rows, field)
    for number, new in enumerate(values_of(mapped or [], field)):
        if new is not MISSING and not (type(new) is float and new is find_field(rows[number], field)):
            values[number] = new
    return as_plain(values)


def as_plain(values: list[Any]) -> list[Any]:
    return values if set(map(type, values)) <= _PLAIN_TYPES else list(map(_plain, values))


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _plain(member) for name, member in value.items()}
    if isinstance(value, list):
        return as_plain(value)
    if isinstance(value, np.float32 | np.float16):
        value = float(str(value))  # the decimal that it stands for: 0.7, and not 0.699999988
    if isinstance(value, decimal.Decimal):  # databases write integers as decimals without a fraction
        value = int(value) if value.as_tuple().exponent == 0 else float(value)
    if isinstance(value, np.generic):
        value = value.item()
    if value is MISSING or (isinstance(value, float) and value != value):  # pandas writes NaN for what is missing
        return None
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    return str(value) if isinstance(value, uuid.UUID) else as_text(value)


def whole_if_it_is(value: Any) -> Any:
    """pandas writes a column of integers as floats, once one is missing."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def type_of(value: Any) -> object:
    """Equal for plain values to which Arrow gives the same type, down to the members of their lists and objects."""
    if isinstance(value, dict):
        return tuple((name, type_of(member)) for name, member in value.items())
    if isinstance(value, list | tuple):
        return frozenset(map(type_of, value))
    return type(value)


def read_cell(cell: Any) -> Any:
    """What a cell spells. A number with a leading zero is a code, and stays text."""
    if not isinstance(cell, str):
        return cell
    word = cell.strip().lower()
    if word in _NULL_CELLS:
        return None
    if word in ("true", "false"):
        return word == "true"
    if _INTEGER_CELL(word) and abs(int(word)) < 2**63:
        return int(word)
    return float(word) if _FLOAT_CELL(word) else cell


def sort_of(value: Any) -> str:
    if type(value) is int and abs(value) > 2**53:
        return LONG_INTEGER if -(2**63) <= value < 2**63 else TOO_LONG_INTEGER
    return _SORTS.get(type(value), f"a {type(value).__name__}")


def sorts_among(values: list[Any]) -> set[str]:
    """Null is of no sort."""
    by_type = {type(value): value for value in values if value is not None}
    examples = list(by_type.values())
    if int in by_type:
        integers = [value for value in values if type(value) is int]
        examples += [min(integers), max(integers)]
    return set(map(sort_of, examples))


def type_holding(sorts: Collection[str]) -> ValueType | None:
    """The type that holds values of all these sorts, if there is one."""
    spelled = {sort.removesuffix(IN_A_CELL) for sort in sorts}
    fitting = next((type_ for type_, allowed in _FITTING.items() if spelled and spelled <= allowed), None)
    if fitting is None and all(sort == STRING or sort.endswith(IN_A_CELL) for sort in sorts):
        return "string"
    return fitting


def spelled(value: Any) -> Any:
    """A number or a boolean as text. A whole float is spelled as an integer, whatever its neighbours made of it."""
    if isinstance(value, bool):
        return str(value).lower()
    return str(whole_if_it_is(value)) if isinstance(value, int | float) else value


def can_be_spelled(sorts: Collection[str]) -> bool:
    scalars = (BOOLEAN, INTEGER, LONG_INTEGER, TOO_LONG_INTEGER, FLOAT, STRING)
    return all(sort.removesuffix(IN_A_CELL) in scalars for sort in sorts)


def value_columns(values: list[Any], type_: ValueType) -> dict[str, Array]:
    known = np.array([value is not None for value in values], bool)
    if type_ == "string":
        data, lengths = pack_bytes([(value or "").encode(errors="backslashreplace") for value in values])
        return {"value": data, "ends": lengths, "known": known}
    filled = values if known.all() else [0 if value is None else value for value in values]
    return {"value": np.array(filled, VALUE_COLUMNS[type_]["value"].type), "known": known}
