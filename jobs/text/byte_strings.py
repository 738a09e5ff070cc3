"""A table of short byte strings, such as a vocabulary, from which many are taken and joined at once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shardmill.base.arrays import Array, offsets_of, pack_bytes
from shardmill.jobs.text.compiled import compiled, read_only

_STEP = 8  # bytes that are copied at once, whatever a string's length. Most tokens are no longer


@dataclass(frozen=True)
class ByteStrings:
    data: Array  # with one step of padding
    offsets: Array

    @classmethod
    def of(cls, strings: Sequence[bytes]) -> "ByteStrings":
        data, lengths = pack_bytes([*strings, bytes(_STEP)])
        return cls(data, offsets_of(lengths[:-1]))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, number: int) -> bytes:
        return self.data[self.offsets[number] : self.offsets[number + 1]].tobytes()

    def take(self, numbers: Array) -> tuple[Array, Array]:
        """Those strings end to end, and their offsets. The numbers are not checked."""
        offsets, numbers = read_only(self.offsets), read_only(numbers.astype(np.uint32, copy=False))
        taken_offsets = _offsets_of_taken(offsets, numbers)
        taken = np.empty(taken_offsets[-1] + _STEP, np.uint8)
        _copy(read_only(_steps(self.data)), offsets, numbers, _steps(taken), taken_offsets)
        return taken[:-_STEP], taken_offsets

    def followed_by(self, data: Array, offsets: Array) -> "ByteStrings":
        end = self.offsets[-1]
        return ByteStrings(
            np.concatenate([self.data[:end], data, self.data[end:]]), np.append(self.offsets, end + offsets[1:])
        )


def _steps(data: Array) -> Array:
    """For each byte, the step that begins there, as one number."""
    return np.ndarray(len(data) + 1 - _STEP, f"u{_STEP}", data, strides=(1,))


@compiled
def _offsets_of_taken(offsets: Array, numbers: Array) -> Array:
    taken_offsets, size = np.zeros(len(numbers) + 1, np.int64), 0
    for place, number in enumerate(numbers):
        size += offsets[number + np.uint32(1)] - offsets[number]
        taken_offsets[place + 1] = size
    return taken_offsets


@compiled
def _copy(steps: Array, offsets: Array, numbers: Array, taken_steps: Array, taken_offsets: Array) -> None:
    """What a string's last step copies too much, the next string overwrites."""
    for place, number in enumerate(numbers):
        source, target = offsets[number], taken_offsets[place]
        while target < taken_offsets[place + 1]:
            taken_steps[target] = steps[source]
            source, target = source + _STEP, target + _STEP
