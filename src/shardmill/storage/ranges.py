"""Coalescing ranges of a file into reads. Every reader that turns many small ranges into few requests does it here."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from shardmill.base.arrays import Array


class Coalesced(NamedTuple):
    """One read that covers several wanted ranges."""

    start: int
    stop: int
    members: Array  # the indices of those ranges, in the order of their starts


def coalesce(starts: ArrayLike, stops: ArrayLike, max_gap: int = 0, max_size: float = math.inf) -> Iterator[Coalesced]:
    """Cover some ranges, which may come in any order and overlap, with few reads in rising order.

    Ranges share a read if at most `max_gap` lies between them. A read takes no further range that would make it longer
    than `max_size`, and no range is ever cut. The unit is the caller's: bytes, values or pages.
    """
    if isinstance(starts, list) and isinstance(stops, list) and len(starts) == 1:  # a prefetcher's usual case
        yield Coalesced(starts[0], stops[0], np.zeros(1, np.int64))
        return
    order = np.argsort(starts, kind="stable")
    rising_starts, furthest_stops = np.asarray(starts)[order], np.maximum.accumulate(np.asarray(stops)[order])
    after_a_gap = np.flatnonzero(rising_starts[1:] - furthest_stops[:-1] > max_gap) + 1
    for first, next_gap in pairwise([0, *after_a_gap.tolist(), len(order)]):
        while first < next_gap:
            start, after = rising_starts.item(first), next_gap
            if furthest_stops.item(after - 1) - start > max_size:
                after = max(int(furthest_stops.searchsorted(start + max_size, "right")), first + 1)
            yield Coalesced(start, furthest_stops.item(after - 1), order[first:after])
            first = after
