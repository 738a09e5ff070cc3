"""Small NumPy idioms that every layer uses."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]


def offsets_of(lengths: ArrayLike) -> Array:
    """[2, 3] gives [0, 2, 5]."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def ranges(start: int, stop: int, step: int) -> Iterator[tuple[int, int]]:
    for first in range(start, stop, step):
        yield first, min(first + step, stop)


def spread(starts: Array, stops: Array) -> Array:
    """All the numbers of many ranges: [1, 7] and [3, 8] give [1, 2, 7]."""
    lengths = stops - starts
    return np.asarray(np.arange(lengths.sum()) + np.repeat(starts - offsets_of(lengths)[:-1], lengths))


def runs_in(starts: Array, stops: Array, most_between: int = 0) -> list[tuple[int, int]]:
    """Ranges in any order, as rising ones that lie further apart than that."""
    if not len(starts):
        return []
    order = np.argsort(starts)
    starts, stops = starts[order], np.maximum.accumulate(stops[order])
    is_apart = starts[1:] - stops[:-1] > most_between
    return list(zip(starts[np.append(True, is_apart)].tolist(), stops[np.append(is_apart, True)].tolist(), strict=True))


def pack_bytes(items: list[bytes]) -> tuple[Array, Array]:
    """The values and lengths of a ragged array of bytes."""
    return np.frombuffer(b"".join(items), np.uint8), np.fromiter(map(len, items), np.int64, len(items))


def firsts_of_runs(values: Array) -> Array:
    """For each value, the place where its run of equal values begins: [4, 4, 9] gives [0, 0, 2]."""
    is_first = np.ones(len(values), bool)
    is_first[1:] = values[1:] != values[:-1]
    return np.maximum.accumulate(np.where(is_first, np.arange(len(values)), 0))


def groups(labels: Array) -> Iterator[tuple[int, Array]]:
    """Each distinct label, with the places where it stands."""
    order = np.argsort(labels, kind="stable")
    for places in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        if len(places):
            yield int(labels[places[0]]), places


class Lazy:
    """Pickles without its cached properties, so that it travels as paths and reopens in each process."""

    def __getstate__(self) -> dict[str, Any]:
        kind = type(self)
        return {k: v for k, v in vars(self).items() if not isinstance(getattr(kind, k, None), cached_property)}
