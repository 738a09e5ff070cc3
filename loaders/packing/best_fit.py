"""Bin packing by best fit decreasing, for millions of items."""

from bisect import bisect_left, insort
from collections import deque

import numpy as np

from shardmill.base.arrays import Array, groups


def best_fit_decreasing(lengths: Array, capacity: int) -> Array:
    """The number of each item's pack, when the longest item left always goes into the tightest gap that it fits.

    Equal items go in index order, and equal gaps are filled in the order in which they arose. All the items of one
    length are placed at once: the tightest pack stays the tightest until it is too full.
    """
    packs = np.empty(len(lengths), np.int64)
    by_gap: dict[int, deque[Array]] = {}
    gaps: list[int] = []
    opened = 0

    def leave(numbers: Array, gap: int) -> None:
        if gap and len(numbers):
            if gap not in by_gap:
                insort(gaps, gap)
            by_gap.setdefault(gap, deque()).append(numbers)

    for length, items in reversed(list(groups(lengths.astype(np.min_scalar_type(capacity))))):
        while len(items):
            at = bisect_left(gaps, length)
            gap = gaps[at] if at < len(gaps) else capacity
            each = gap // length
            needed = -(-len(items) // each)
            if at == len(gaps):
                chosen, opened = np.arange(opened, opened + needed), opened + needed
            else:
                chosen = by_gap[gap].popleft()
                if len(chosen) > needed:
                    by_gap[gap].appendleft(chosen[needed:])
                    chosen = chosen[:needed]
                elif not by_gap[gap]:
                    del by_gap[gap], gaps[at]
            placed, items = items[: len(chosen) * each], items[len(chosen) * each :]
            packs[placed] = chosen.repeat(each)[: len(placed)]
            full, rest = divmod(len(placed), each)
            leave(chosen[:full], gap - each * length)
            leave(chosen[full:], gap - rest * length)
    return packs
