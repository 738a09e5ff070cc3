"""Which source has its turn at each position, for fixed weights, without counting up from the start.

The sources are halved again and again. Of any first n turns, the lower half gets its share, rounded. So every stretch
of positions is within a few turns of the weights, and nothing depends on how many positions there will be.

A source may be owed a fraction of a turn from before. That shifts the point at which its half's share is rounded up,
as in error diffusion, so that it is repaid.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np

from shardmill.base.arrays import Array

TURN = 1 << 20  # the units of debt in one turn


class Interleaving:
    """Halves the list of sources at its middle. `debts` is what each is owed, or has had in advance if negative."""

    def __init__(self, weights: Sequence[int], debts: Sequence[int] | None = None) -> None:
        self._count, self._edges = len(weights), list(accumulate(weights, initial=0))
        self._debt_edges = list(accumulate(debts or [0] * len(weights), initial=0))

    def turns(self, positions: Array) -> Iterator[tuple[int, Array, Array]]:
        """Each source that has some: how many turns it had before each, and their places among `positions`."""
        pending = [(0, self._count, positions, np.arange(len(positions)))]
        while pending:
            low, high, positions, places = pending.pop()
            if not len(places):
                continue
            if high - low == 1:
                yield low, positions, places
                continue
            middle, lower, whole, phase = self._halves(low, high)
            before, is_lower = _lower_turns(positions, lower, whole, phase)
            is_upper = ~is_lower
            pending.append((middle, high, (positions - before)[is_upper], places[is_upper]))
            pending.append((low, middle, before[is_lower], places[is_lower]))

    def counts(self, positions: int) -> list[int]:
        """How many of so many first turns each source has."""
        counts, pending = [], [(0, self._count, positions)]
        while pending:
            low, high, turns = pending.pop()
            if high - low == 1:
                counts.append(turns)
            else:
                middle, lower, whole, phase = self._halves(low, high)
                own = (turns * lower + phase) // whole if whole else 0
                pending += [(middle, high, turns - own), (low, middle, own)]
        return counts

    def position_of(self, source: int, turn: int, low: int = 0, high: int | None = None) -> int:
        """The inverse of `turns`."""
        high = self._count if high is None else high
        if high - low == 1:
            return turn
        middle, lower, whole, phase = self._halves(low, high)
        # The last position before which that half has had no more than `within` turns.
        if source < middle:
            within = self.position_of(source, turn, low, middle)
            return ((within + 1) * whole - phase - 1) // lower
        within = self.position_of(source, turn, middle, high)
        return (within * whole + phase) // (whole - lower)

    def _halves(self, low: int, high: int) -> tuple[int, int, int, int]:
        """Where they meet, the weight of the lower one, that of both, and what is added before rounding down."""
        middle, edges, debts = self._middle(low, high), self._edges, self._debt_edges
        lower, whole = edges[middle] - edges[low], edges[high] - edges[low]
        owed_to_the_lower = ((debts[middle] - debts[low]) * whole - (debts[high] - debts[low]) * lower) // TURN
        return middle, lower, whole, max(min(whole // 2 + owed_to_the_lower, whole - 1), 0)

    def _middle(self, low: int, high: int) -> int:
        return (low + high) // 2


class InterleavingByWeight(Interleaving):
    """Halves the weight, which must fall along the list. A heavy source then suffers few roundings."""

    def _middle(self, low: int, high: int) -> int:
        return bisect_left(self._edges, (self._edges[low] + self._edges[high]) // 2, low + 1, high - 1)


def _lower_turns(positions: Array, lower: int, whole: int, phase: int) -> tuple[Array, Array]:
    """How many turns the lower half has had before each position, and whether that one is its turn."""
    first = int(positions.min())
    turns_before_first, remainder = divmod(first * lower + phase, whole)
    offsets = positions - first
    if (int(offsets.max()) + 2) * whole >= 2**63:
        offsets = offsets.astype(object)  # Python's integers, which do not overflow
    scaled = offsets * lower + remainder
    turns = scaled // whole
    return turns.astype(np.int64) + turns_before_first, np.asarray(scaled - turns * whole + lower >= whole)
