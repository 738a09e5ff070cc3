"""Small NumPy idioms that every layer uses."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]


def offsets_of(lengths: ArrayLike) -> Array:
    """The offsets of items that lie end to end, with their total at the end: lengths [2, 3] give [0, 2, 5]."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def ranges(start: int, stop: int, step: int) -> Iterator[tuple[int, int]]:
    """Cut a range into (start, stop) pairs of `step` numbers each. The last pair may be shorter."""
    for first in range(start, stop, step):
        yield first, min(first + step, stop)


def expand_ranges(starts: Array, stops: Array) -> Array:
    """Concatenate the numbers of many ranges: starts [1, 7] and stops [3, 8] give [1, 2, 7]."""
    lengths = stops - starts
    return np.asarray(np.arange(lengths.sum()) + np.repeat(starts - offsets_of(lengths)[:-1], lengths))


def pack_bytes(items: list[bytes]) -> tuple[Array, Array]:
    """Join byte strings into a ragged array: all their bytes end to end, and the length of each."""
    return np.frombuffer(b"".join(items), np.uint8), np.fromiter(map(len, items), np.int64, len(items))


def firsts_of_runs(values: Array) -> Array:
    """For each value, the index at which its run of equal values begins: [4, 4, 9] gives [0, 0, 2]."""
    is_first = np.ones(len(values), bool)
    is_first[1:] = values[1:] != values[:-1]
    return np.maximum.accumulate(np.where(is_first, np.arange(len(values)), 0))


def first_indices(values: Array, wanted: Array) -> Array:
    """For each of `wanted`, which must be among the values, its first index: [9, 4, 9] and [4, 9] give [1, 0]."""
    distinct, indices = np.unique(values, return_index=True)
    return np.asarray(indices[distinct.searchsorted(wanted)])


def groups(labels: Array) -> Iterator[tuple[int, Array]]:
    """Group an array of integers by value: yields each distinct label, in rising order, with its indices."""
    order = np.argsort(labels, kind="stable")
    for indices in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        if len(indices):
            yield int(labels[indices[0]]), indices


class Lazy:
    """A base class for objects that are sent to workers and open their files on first use.

    Every `cached_property` is left out of the pickle. So a subclass that keeps its maps and tables in such properties
    travels as a few paths, and opens them again in each process.
    """

    def __getstate__(self) -> dict[str, Any]:
        kind = type(self)
        return {k: v for k, v in vars(self).items() if not isinstance(getattr(kind, k, None), cached_property)}
