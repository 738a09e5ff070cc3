"""From the values of an input field to an attribute's: a boolean, an integer, a float, a string or null.

A field's type shows only when all of it has been read. So units report the kinds of value that they have seen, and the
driver infers the type from those. A CSV cell is text that may parse as another kind. It counts as that kind only if
all the field's cells fit one type.
"""

import datetime
import decimal
import enum
import re
import uuid
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardmill.formats.dataset.attachments import ValueType
from shardmill.jobs.inputs.rows import MISSING, LongText, NarrowFloats, as_text, find_field


class ValueKind(enum.Enum):
    """What a value is, as far as that decides which types can hold it. A member's value describes it in messages."""

    BOOLEAN = "a boolean"
    INTEGER = "an integer"
    LONG_INTEGER = "an integer too long for a float"
    TOO_LONG_INTEGER = "an integer too long for int64"
    FLOAT = "a float"
    STRING = "text"
    LIST = "a list"
    OBJECT = "an object"
    LONG_TEXT = "too long"
    OTHER = "a value of another type"


class SeenKind(NamedTuple):
    """A kind of value that a field has."""

    kind: ValueKind
    in_cell: bool = False  # whether it is the text of a CSV cell that parses as this kind


_KIND_OF_CLASS = {
    bool: ValueKind.BOOLEAN,
    int: ValueKind.INTEGER,
    float: ValueKind.FLOAT,
    str: ValueKind.STRING,
    list: ValueKind.LIST,
    dict: ValueKind.OBJECT,
    LongText: ValueKind.LONG_TEXT,
}
# The kinds that each type can hold, with its own first.
KINDS_OF_TYPE: dict[ValueType, tuple[ValueKind, ...]] = {
    "boolean": (ValueKind.BOOLEAN,),
    "integer": (ValueKind.INTEGER, ValueKind.LONG_INTEGER),
    "float": (ValueKind.FLOAT, ValueKind.INTEGER),
    "string": (ValueKind.STRING,),
}
_NO_SCALARS = {ValueKind.LIST, ValueKind.OBJECT, ValueKind.LONG_TEXT, ValueKind.OTHER}
_PLAIN_TYPES = {type(None), bool, int, str}
_NULL_CELLS = {"", "na", "n/a", "nan", "null", "none", "#n/a"}
_INTEGER_CELL = re.compile(r"[-+]?(0|[1-9][0-9]{0,18})").fullmatch
_FLOAT_CELL = re.compile(r"[-+]?(inf|((0|[1-9][0-9]*)?\.[0-9]+|(0|[1-9][0-9]*)(?=e))(e[-+]?[0-9]{1,3})?)").fullmatch


def values_of(rows: Sequence[dict[str, Any]], field: str) -> list[Any]:
    """Each row's value of a field, or `MISSING`. The rows must come from one file."""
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
    """The values as JSON's types: NumPy's scalars and decimals become numbers, times text, and NaN null."""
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


def int_if_whole(value: Any) -> Any:
    """A whole float as an integer, since pandas writes a column of integers as floats once one is missing."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def type_of(value: Any) -> object:
    """A key that is equal for plain values to which Arrow gives the same type, down to their nested members."""
    if isinstance(value, dict):
        return tuple((name, type_of(member)) for name, member in value.items())
    if isinstance(value, list | tuple):
        return frozenset(map(type_of, value))
    return type(value)


def parse_cell(cell: Any) -> Any:
    """The value that a CSV cell's text stands for. A number with a leading zero is a code, and stays text."""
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


def kind_of_value(value: Any) -> ValueKind:
    if type(value) is int and abs(value) > 2**53:
        return ValueKind.LONG_INTEGER if -(2**63) <= value < 2**63 else ValueKind.TOO_LONG_INTEGER
    return _KIND_OF_CLASS.get(type(value), ValueKind.OTHER)


def kinds_among(values: list[Any]) -> set[ValueKind]:
    """The kinds of the values that are not null."""
    by_type = {type(value): value for value in values if value is not None}
    examples = list(by_type.values())
    if int in by_type:
        integers = [value for value in values if type(value) is int]
        examples += [min(integers), max(integers)]
    return set(map(kind_of_value, examples))


def type_holding(seen: Collection[SeenKind]) -> ValueType | None:
    """The type that holds values of all these kinds, if there is one. Cells that fit no other type stay text."""
    kinds = {each.kind for each in seen}
    fitting = next((type_ for type_, held in KINDS_OF_TYPE.items() if kinds and kinds.issubset(held)), None)
    if fitting is None and all(each.kind is ValueKind.STRING or each.in_cell for each in seen):
        return "string"
    return fitting


def scalar_as_text(value: Any) -> Any:
    """A number or a boolean as text. A whole float is written as an integer, since its column may have made it one."""
    if isinstance(value, bool):
        return str(value).lower()
    return str(int_if_whole(value)) if isinstance(value, int | float) else value


def are_scalars(seen: Collection[SeenKind]) -> bool:
    """Whether values of these kinds can all be kept as text."""
    return _NO_SCALARS.isdisjoint(each.kind for each in seen)
