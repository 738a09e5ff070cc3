"""Records as MessagePack, with extension types for tuples, arrays and the like. Nothing is pickled.

msgpack encodes, because its `strict_types` tells a tuple from a list, and msgspec decodes, because it is faster.
"""

import datetime
import decimal
import struct
import uuid
from collections.abc import Callable
from typing import Any

import msgpack
import msgspec
import numpy as np

from shardmill.base.arrays import Array, pack_bytes
from shardmill.base.errors import DataError
from shardmill.formats.table import INT64, Field, Schema

RECORDS: Schema = {"data": Field("|u1", ends="ends"), "ends": INT64, "length": INT64, "origin": INT64}
NO_LENGTH = -1  # in the column `length`, for a record without a count in its own field of that name
# The codes of the extension types, which are part of the format.
_TUPLE, _ARRAY, _SCALAR, _BIG_INTEGER, _DURATION = 1, 2, 3, 4, 5
# These are stored as their `str`: each code's type and parser. A datetime is a date too, so it must come first.
_AS_TEXT: dict[int, tuple[type, Callable[[str], object]]] = {
    6: (datetime.datetime, datetime.datetime.fromisoformat),
    7: (datetime.date, datetime.date.fromisoformat),
    8: (datetime.time, datetime.time.fromisoformat),
    9: (decimal.Decimal, decimal.Decimal),
    10: (uuid.UUID, uuid.UUID),
}


def encode_record(record: object) -> tuple[bytes, int]:
    """Encode a dict. Gives its bytes, and the value of its field `length` or NO_LENGTH."""
    if not isinstance(record, dict):
        raise DataError(f"a record must be a dict, not {type(record).__name__}")
    length = record.get("length")
    is_count = isinstance(length, int | np.integer) and not isinstance(length, bool) and 0 <= length < 2**63
    try:
        return _pack(record), int(record["length"]) if is_count else NO_LENGTH
    except DataError:
        raise
    except (ValueError, RecursionError) as error:  # a lone surrogate, or nesting too deep
        raise DataError(f"a record cannot be stored: {error}") from None


def record_columns(encoded: list[tuple[bytes, int]]) -> dict[str, Array]:
    """The columns that a `ShardWriter` takes, from the results of `encode_record`."""
    data, sizes = pack_bytes([data for data, _ in encoded])
    return {"data": data, "ends": sizes, "length": np.array([length for _, length in encoded], np.int64)}


def _pack(value: object) -> bytes:
    return bytes(msgpack.packb(value, default=_to_extension, strict_types=True))


def _to_extension(value: object) -> Any:
    """Convert a value that msgpack has no type for, or raise if a record cannot hold it."""
    if isinstance(value, tuple):
        return msgpack.ExtType(_TUPLE, _pack(list(value)))
    if isinstance(value, dict):
        return dict(value)
    if isinstance(value, np.str_ | np.bytes_):
        return value.item()
    if (type(value) is np.ndarray or isinstance(value, np.generic | np.memmap)) and value.dtype.kind in "biufcSUMm":
        head = _pack([value.dtype.str, list(value.shape)])
        code = _SCALAR if isinstance(value, np.generic) else _ARRAY
        return msgpack.ExtType(code, struct.pack("<H", len(head)) + head + value.tobytes())
    if type(value) is int:
        return msgpack.ExtType(_BIG_INTEGER, value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True))
    if _has_nanoseconds(value):
        return _to_extension(value.to_numpy())  # type: ignore[attr-defined]
    if isinstance(value, datetime.timedelta):
        return msgpack.ExtType(_DURATION, _pack([value.days, value.seconds, value.microseconds]))
    for code, (text_type, _) in _AS_TEXT.items():
        if isinstance(value, text_type) and str(value) != "NaT":
            return msgpack.ExtType(code, str(value).encode())
    kind = f"an array of dtype {value.dtype}" if type(value) is np.ndarray else f"a {type(value).__name__}"
    raise DataError(
        f"a record cannot hold {kind}: only dicts, lists, tuples, numbers, booleans, None, strings, bytes, "
        "dates and times, decimals, UUIDs and plain NumPy arrays"
    )


def _has_nanoseconds(value: object) -> bool:
    """Whether a value is a pandas time or duration with digits that only NumPy's type for it can keep."""
    if isinstance(value, datetime.datetime | datetime.timedelta):
        return bool(getattr(value, "nanosecond", 0) > 0 or getattr(value, "nanoseconds", 0) > 0)
    return False


def _from_extension(code: int, data: memoryview) -> Any:
    """The inverse of `_to_extension`."""
    if code == _TUPLE:
        return tuple(decode_record(data))
    if code == _BIG_INTEGER:
        return int.from_bytes(data, "little", signed=True)
    if code == _DURATION:
        return datetime.timedelta(*decode_record(data))
    if code in _AS_TEXT:
        return _AS_TEXT[code][1](str(data, "ascii"))
    start = 2 + data[0] + (data[1] << 8)  # the values follow the head, and the two bytes that give its length
    dtype, shape = decode_record(data[2:start])
    values = np.frombuffer(data[start:], dtype).reshape(shape)
    return values[()] if code == _SCALAR else values.copy()


decode_record = msgspec.msgpack.Decoder(ext_hook=_from_extension).decode
