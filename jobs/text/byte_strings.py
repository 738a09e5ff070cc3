"""A table of short byte strings, such as a vocabulary, from which many are gathered and concatenated at once.

This is the inner loop of decoding. Arrow's `take` does the same, but takes over three times as long on tokens, since
it copies each by its own length. Here every string is copied in 8-byte strides, and most tokens need only one.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from shardmill.base.arrays import Array, offsets_of, pack_bytes
from shardmill.jobs.text.compiled import compiled, read_only

_STRIDE = 8  # bytes that are copied at once, whatever a string's length


@dataclass(frozen=True)
class ByteStrings:
    """Byte strings end to end. Make a table with `of`, and gather from it with `take`."""

    data: Array  # padded with one stride, so that the last string can be copied like any other
    offsets: Array

    @classmethod
    def of(cls, strings: Sequence[bytes]) -> "ByteStrings":
        data, lengths = pack_bytes([*strings, bytes(_STRIDE)])
        return cls(data, offsets_of(lengths[:-1]))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def to_list(self) -> list[bytes]:
        data = self.data.tobytes()
        return [data[low:high] for low, high in pairwise(self.offsets.tolist())]

    def take(self, indices: Array) -> tuple[Array, Array]:
        """Concatenate the strings at these indices. Gives the bytes and their offsets. No index is bounds-checked."""
        offsets, indices = read_only(self.offsets), read_only(indices.astype(np.uint32, copy=False))
        taken_offsets = _offsets_of_taken(offsets, indices)
        taken = np.empty(taken_offsets[-1] + _STRIDE, np.uint8)
        _copy(read_only(_strides_of(self.data)), offsets, indices, _strides_of(taken), taken_offsets)
        return taken[:-_STRIDE], taken_offsets

    def followed_by(self, data: Array, offsets: Array) -> "ByteStrings":
        """A longer table, with further strings as `take` gives them."""
        end = self.offsets[-1]
        strings, padding = self.data[:end], self.data[end:]
        return ByteStrings(np.concatenate([strings, data, padding]), np.append(self.offsets, end + offsets[1:]))


def _strides_of(data: Array) -> Array:
    """An overlapping view of some bytes, whose element `i` is the 8 bytes from `i` on, as one integer."""
    return np.ndarray(len(data) + 1 - _STRIDE, f"u{_STRIDE}", data, strides=(1,))


@compiled
def _offsets_of_taken(offsets: Array, indices: Array) -> Array:
    taken_offsets, size = np.zeros(len(indices) + 1, np.int64), 0
    for position, index in enumerate(indices):
        size += offsets[index + np.uint32(1)] - offsets[index]
        taken_offsets[position + 1] = size
    return taken_offsets


@compiled
def _copy(strides: Array, offsets: Array, indices: Array, taken_strides: Array, taken_offsets: Array) -> None:
    """Copy the strings in order. A string's last stride may copy too much, which the next string overwrites."""
    for position, index in enumerate(indices):
        source, target = offsets[index], taken_offsets[position]
        while target < taken_offsets[position + 1]:
            taken_strides[target] = strides[source]
            source, target = source + _STRIDE, target + _STRIDE
