"""Reading valid UTF-8 in a compiled loop."""

import numpy as np

from shardmill.base.arrays import Array
from shardmill.jobs.text.compiled import get, inlined

CODE_POINTS = 0x110000


@inlined
def is_continuation(byte: int) -> bool:
    return byte & 0xC0 == 0x80


@inlined
def character_at(data: Array, at: int) -> tuple[int, int]:
    """The code point that begins at an offset, and the number of its bytes."""
    first = np.int64(get(data, at))
    if first < 0x80:
        return first, 1  # type: ignore[return-value]
    size = 2 + (first >= 0xE0) + (first >= 0xF0)
    point = first & 0x7F >> size
    for each in range(1, size):
        point = point << 6 | get(data, at + each) & 0x3F
    return point, size  # type: ignore[return-value]
