"""What every reader gives: batches of rows, each a dict or the reason why it is none."""

import codecs
import dataclasses
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from shardmill.base.errors import DataError, listing
from shardmill.jobs.inputs.hive import HivePartitioning
from shardmill.jobs.options import ReadingOptions

BATCH_BYTES = 1 << 20
MAX_ROW_BYTES = 128 << 20
TOO_LARGE = f"the row is larger than {MAX_ROW_BYTES >> 20} MiB, the limit"
ERROR = "error"
_TEXT_FLAG = "--text-field"


@dataclass(frozen=True, kw_only=True)
class Reading(ReadingOptions):
    """How a job reads its files: the user's options, and what the job adds to them with `Reading.of(options, ...)`."""

    partitioning: HivePartitioning = dataclasses.field(default_factory=HivePartitioning)
    fields: tuple[str, ...] | None = None  # a table's columns that the job may look at; None for all
    other_fields: tuple[str, ...] = ()  # also read where a table has them, though they alone are not enough
    stream_text: bool = False  # whether the job takes `LongText`
    as_json: bool = False  # whether a table's rows should be as they would be in JSON Lines
    flag_for_fields: str = _TEXT_FLAG  # which an error tells the user to name a missing field with

    @property
    def is_utf8(self) -> bool:
        return codecs.lookup(self.encoding).name in ("utf-8", "utf-8-sig")


@dataclass(frozen=True, slots=True)
class Rejected:
    """A row that is not stored. With a `cause` it is an error; without, the ledger just counts it."""

    reason: str
    cause: str = ""
    in_user_code: bool = False  # whether the error is that of the --map function


def bad_row(cause: str, in_user_code: bool = False) -> Rejected:
    return Rejected(ERROR, cause[:2000], in_user_code)


class Unreadable(DataError):
    """Raised for a row or a file by code that does not know its place; the caller adds that."""


@dataclass(frozen=True)
class LongText:
    """A text file too large to hold. Each call of `chunks` reads it again."""

    chunks: Callable[[], Iterator[str]]


class Cells(dict[str, Any]):
    """A row of a CSV file. Its values are all text, even those that would parse as numbers."""


class NarrowFloats(dict[str, Any]):
    """A row of a table that has floats of 16 or 32 bits. As a Python float, such a 0.7 is 0.699999988.

    The row holds those, which are exact. A comparison with 0.7 needs the decimals that they stand for.
    """

    to_decimals: dict[str, Callable[[Any], Any]]  # for each column that has such floats, at any depth

    def with_decimals(self, rows: Sequence[dict[str, Any]], field: str) -> Sequence[dict[str, Any]]:
        """Copies of rows from this row's table, with decimals in the column that holds the field."""
        for name in _holding(list(self.to_decimals), (field,)):
            rows = [row | {name: self.to_decimals[name](row[name])} if name in row else row for row in rows]
        return rows


Row = dict[str, Any] | Rejected


@dataclass
class Batch:
    """About a megabyte of consecutive rows of one piece."""

    rows: list[Row]
    positions: Sequence[int]  # of each row within the piece
    end: int  # positions passed so far


def batched(rows: Iterable[tuple[int, Row, int]]) -> Iterator[Batch]:
    """Group rows, each given as (position, row, size), into batches. The rows before a failure still come out."""
    held: list[Row] = []
    positions: list[int] = []
    total = 0
    try:
        for position, row, size in rows:
            held.append(row)
            positions.append(position)
            if (total := total + size + 64) >= BATCH_BYTES:
                yield Batch(held, positions, position + 1)
                held, positions, total = [], [], 0
    except Exception:
        if held:
            yield Batch(held, positions, positions[-1] + 1)
        raise
    if held:
        yield Batch(held, positions, positions[-1] + 1)


MISSING = object()
UNREAD = object()  # stands in a row for a column that was not fetched, so that the job can say so


def normalized_name(name: object) -> str:
    """A field's name, normalized so that names match in any case."""
    return str(name).strip().casefold()


def find_field(row: Any, name: str) -> Any:
    """A field by its name, by its name in another case, or by a dotted path; else `MISSING`."""
    if isinstance(row, dict):
        if name in row:
            return row[name]
        alike = [key for key in row if normalized_name(key) == normalized_name(name)]
        if len(alike) > 1:
            raise Unreadable(f"{name!r} could be any of the fields {listing(alike)}")
        if alike:
            return row[alike[0]]
    elif isinstance(row, list) and name.isdecimal() and int(name) < len(row):
        return row[int(name)]
    for dot in (place for place, character in enumerate(name) if character == "."):
        if (inner := find_field(row, name[:dot])) is not MISSING:
            return find_field(inner, name[dot + 1 :])
    return MISSING


def has_a_field(columns: list[str], reading: Reading) -> bool:
    """Whether a table with these columns has any of the job's fields."""
    return reading.fields is None or bool(_holding(columns, reading.fields))


def wanted_among(names: list[str], reading: Reading) -> list[str]:
    """Those of a table's columns that the job reads."""
    if reading.fields is None:
        return names
    return _holding(names, (*reading.fields, *reading.other_fields))


def wanted_columns(columns: list[str], reading: Reading, hint: str = "") -> list[str]:
    """The columns of a table that the job reads. Raises if none has its fields, or if a name is repeated."""
    if not has_a_field(columns, reading):
        raise Unreadable(no_such_field(reading.fields or (), columns, reading.flag_for_fields) + hint)
    wanted = wanted_among(columns, reading)
    if len(set(wanted)) < len(wanted):
        raise Unreadable(f"a column's name is repeated among {listing(columns)}{hint}")
    return wanted


def _holding(columns: list[str], fields: tuple[str, ...]) -> list[str]:
    return [
        name
        for name in columns
        if any(f"{normalized_name(field)}.".startswith(f"{normalized_name(name)}.") for field in fields)
    ]


def unread_columns(columns: list[str], wanted: list[str], reading: Reading) -> dict[str, object]:
    """Placeholders for the columns that were not read, for a job that wants its rows as they would be in JSON."""
    return {name: UNREAD for name in columns if name and name not in wanted} if reading.as_json else {}


def no_such_field(fields: Sequence[str], present: Iterable[str], flag: str = _TEXT_FLAG) -> str:
    """The message for a missing field. `present` is a table's columns, or a row."""
    advice = f"Name it with {flag}"
    if holder := _holder_of_rows(present, fields):
        advice = f"The rows seem to be the list under {holder!r}: pass --rows-field {shlex.quote(holder)}"
    return f"there is no field {listing(list(fields), 3)}, only {listing(list(map(str, present)), 30)}. {advice}"


def _holder_of_rows(value: object, fields: Sequence[str], depth: int = 3) -> str | None:
    """The dotted path to a list of objects that have one of the fields, as `data` in `{"data": [rows]}`."""
    if not (isinstance(value, dict) and depth):
        return None
    for name, member in value.items():
        if isinstance(member, list) and member and any(find_field(member[0], f) is not MISSING for f in fields):
            return str(name)
        if inner := _holder_of_rows(member, fields, depth - 1):
            return f"{name}.{inner}"
    return None


def as_text(value: Any) -> Any:
    """Decode bytes, since tables often hold text in a binary column. Invalid UTF-8 fails later, in `utf8`."""
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value


def utf8(text: str) -> bytes:
    """Encode text, or raise. Readers pass undecodable bytes on as surrogates, so that they cost one row, here."""
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise not_text(text, error.start) from None


def not_text(text: str, place: int, lines_before: int = 0) -> Unreadable:
    code, line = ord(text[place]), lines_before + text.count("\n", 0, place) + 1
    where = f" on line {line:,} of the text" if line > 1 else ""
    if 0xDC80 <= code <= 0xDCFF:
        return Unreadable(
            f"the byte 0x{code - 0xDC00:02X}{where} is invalid in UTF-8 or the given encoding, or is a lone surrogate. "
            "If the file has another encoding, name it with --encoding"
        )
    return Unreadable(f"the text holds the lone surrogate U+{code:04X}{where}, which is no character")
