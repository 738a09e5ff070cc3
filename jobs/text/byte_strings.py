"""A table of short byte strings, such as a vocabulary, from which many are taken and joined at once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shardmill.base.arrays import Array, edges_of, pack_bytes
from shardmill.jobs.text.compiled import compiled, read_only

_STEP = 8  # bytes that are copied at once, whatever a string's length. Most tokens are no longer


@dataclass(frozen=True)
class ByteStrings:
    data: Array  # with one step of padding
    edges: Array

    @classmethod
    def of(cls, strings: Sequence[bytes]) -> "ByteStrings":
        data, lengths = pack_bytes([*strings, bytes(_STEP)])
        return cls(data, edges_of(lengths[:-1]))

    def __len__(self) -> int:
        return len(self.edges) - 1

    def __getitem__(self, number: int) -> bytes:
        return self.data[self.edges[number] : self.edges[number + 1]].tobytes()

    def take(self, numbers: Array) -> tuple[Array, Array]:
        """Those strings end to end, and their edges. The numbers are not checked."""
        edges, numbers = read_only(self.edges), read_only(numbers.astype(np.uint32, copy=False))
        taken_edges = _edges_of_taken(edges, numbers)
        taken = np.empty(taken_edges[-1] + _STEP, np.uint8)
        _copy(read_only(_steps(self.data)), edges, numbers, _steps(taken), taken_edges)
        return taken[:-_STEP], taken_edges

    def followed_by(self, data: Array, edges: Array) -> "ByteStrings":
        end = self.edges[-1]
        return ByteStrings(
            np.concatenate([self.data[:end], data, self.data[end:]]), np.append(self.edges, end + edges[1:])
        )


def _steps(data: Array) -> Array:
    """For each byte, the step that begins there, as one number."""
    return np.ndarray(len(data) + 1 - _STEP, f"u{_STEP}", data, strides=(1,))


@compiled
def _edges_of_taken(edges: Array, numbers: Array) -> Array:
    taken_edges, size = np.zeros(len(numbers) + 1, np.int64), 0
    for place, number in enumerate(numbers):
        size += edges[number + np.uint32(1)] - edges[number]
        taken_edges[place + 1] = size
    return taken_edges


@compiled
def _copy(steps: Array, edges: Array, numbers: Array, taken_steps: Array, taken_edges: Array) -> None:
    """What a string's last step copies too much, the next string overwrites."""
    for place, number in enumerate(numbers):
        source, target = edges[number], taken_edges[place]
        while target < taken_edges[place + 1]:
            taken_steps[target] = steps[source]
            source, target = source + _STEP, target + _STEP
