"""Which passes of a selection with repeats hold a row.

To list all rows, then those with two copies, and so on, would end in short lists of the few rows with the most copies,
where one window holds several. So the copies are dealt into *passes* of about equal size, as many as the most copies
that a row has. A pass lists its rows in their stored order, and holds no row twice. A row's copies go to evenly spaced
passes, from one that changes along the rows. Its copies are then at least about one pass apart.
"""

import numpy as np

from shardmill.base.arrays import Array

_RUNS_BITS, _LONGEST_RUN_BITS = 11, 10
_GOLDEN_RATIO = 0x9E3779B9  # its part after the point, in 32 bits


class Dealing:
    """Deals some consecutive distinct rows, from `first_number` on and with these `copies`, into so many `passes`."""

    def __init__(self, first_number: int, copies: Array, passes: int) -> None:
        self._copies, self._passes = copies.astype(np.int64), passes
        self._first_passes = _first_passes(first_number + np.arange(len(copies)), passes)

    def places_in(self, number: int) -> Array:
        """Which of the rows the pass with this number holds. Each row's copies are spaced as Bresenham would."""
        return np.flatnonzero((number - self._first_passes) * self._copies % self._passes < self._copies)


def _first_passes(numbers: Array, passes: int) -> Array:
    """For the rows with these numbers among the distinct ones, the pass from which their copies are spaced.

    Neighbours go to the same pass, in runs that grow to 1,024 rows, so that a loader fetches them from a bucket at
    once. A run has at most a thousandth of the rows before it. Runs go by Fibonacci hashing, which keeps the passes
    even, also where the rows' copies have a period.
    """
    _, bit_lengths = np.frexp(numbers)
    runs = numbers >> np.clip(bit_lengths - _RUNS_BITS, 0, _LONGEST_RUN_BITS)
    return np.asarray(runs * _GOLDEN_RATIO % 2**32 * passes >> 32)
