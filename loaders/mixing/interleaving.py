"""Which source is drawn at each position, for fixed weights, without counting up from the start.

Random draws keep the weights only on average, and both they and a weighted round-robin need a replay to resume. Here
the list of sources is halved again and again. Of any first n draws, the lower half gets its share, rounded. So every
run of positions is within a few draws of the weights, and nothing depends on how many positions there will be.

A source may have a deficit from earlier rounding, a fraction of a draw. That shifts the point at which its half's share
is rounded up, as in error diffusion, so that the deficit is made up.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np

from shardmill.base.arrays import Array

ONE_DRAW = 1 << 20  # in the units of a deficit


class Interleaving:
    """An endless sequence of sources in given proportions. A source with a negative deficit has been drawn ahead."""

    def __init__(self, weights: Sequence[int], deficits: Sequence[int] | None = None) -> None:
        self._count, self._offsets = len(weights), list(accumulate(weights, initial=0))
        self._deficit_offsets = list(accumulate(deficits or [0] * len(weights), initial=0))

    def sources_at(self, positions: Array) -> Iterator[tuple[int, Array, Array]]:
        """Each source drawn at these positions, with its count of earlier draws at each, and their places."""
        pending = [(0, self._count, positions, np.arange(len(positions)))]
        while pending:
            low, high, positions, places = pending.pop()
            if not len(places):
                continue
            if high - low == 1:
                yield low, positions, places
                continue
            middle, lower, whole, phase = self._halves(low, high)
            before, is_lower = _lower_draws(positions, lower, whole, phase)
            is_upper = ~is_lower
            pending.append((middle, high, (positions - before)[is_upper], places[is_upper]))
            pending.append((low, middle, before[is_lower], places[is_lower]))

    def counts(self, positions: int, low: int = 0, high: int | None = None) -> list[int]:
        """How often each source is drawn in so many first positions."""
        high = self._count if high is None else high
        if high - low == 1:
            return [positions]
        middle, lower, whole, phase = self._halves(low, high)
        of_the_lower = (positions * lower + phase) // whole if whole else 0
        return self.counts(of_the_lower, low, middle) + self.counts(positions - of_the_lower, middle, high)

    def position_of(self, source: int, draw: int, low: int = 0, high: int | None = None) -> int:
        """The position at which a source is drawn after so many earlier draws. It inverts `sources_at`."""
        high = self._count if high is None else high
        if high - low == 1:
            return draw
        middle, lower, whole, phase = self._halves(low, high)
        # The last position before which that half has had no more than `within` draws.
        if source < middle:
            within = self.position_of(source, draw, low, middle)
            return ((within + 1) * whole - phase - 1) // lower
        within = self.position_of(source, draw, middle, high)
        return (within * whole + phase) // (whole - lower)

    def _halves(self, low: int, high: int) -> tuple[int, int, int, int]:
        """Halve a range of sources: the middle, the lower half's weight, the whole's, and the phase of the rounding."""
        middle, offsets, deficits = self._middle(low, high), self._offsets, self._deficit_offsets
        lower, whole = offsets[middle] - offsets[low], offsets[high] - offsets[low]
        lower_deficit = (
            (deficits[middle] - deficits[low]) * whole - (deficits[high] - deficits[low]) * lower
        ) // ONE_DRAW
        return middle, lower, whole, max(min(whole // 2 + lower_deficit, whole - 1), 0)

    def _middle(self, low: int, high: int) -> int:
        return (low + high) // 2


class InterleavingByWeight(Interleaving):
    """An interleaving that halves the weight, so that a heavy source suffers few roundings. Weights must descend."""

    def _middle(self, low: int, high: int) -> int:
        return bisect_left(self._offsets, (self._offsets[low] + self._offsets[high]) // 2, low + 1, high - 1)


def _lower_draws(positions: Array, lower: int, whole: int, phase: int) -> tuple[Array, Array]:
    """How often the lower half was drawn before each position, and whether it is drawn there."""
    first = int(positions.min())
    draws_before_first, remainder = divmod(first * lower + phase, whole)
    offsets = positions - first
    if (int(offsets.max()) + 2) * whole >= 2**63:
        offsets = offsets.astype(object)  # Python's integers, which do not overflow
    scaled = offsets * lower + remainder
    draws = scaled // whole
    return draws.astype(np.int64) + draws_before_first, np.asarray(scaled - draws * whole + lower >= whole)
