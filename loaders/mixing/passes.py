"""A source as an endless sequence of draws: pass after pass over its rows, each in another order.

A source that grows finishes its pass on the rows that it had, so its earlier passes may be shorter than its later ones.
Each size is a *form* of the source.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import accumulate, pairwise

import numpy as np

from shardmill.base.arrays import Array, groups


class Passes:
    """Which pass each draw of one source falls in. `sizes` has each form's length, and `stops` the pass after each.

    The last form has no stop. A pass is also called an epoch of the source.
    """

    def __init__(self, sizes: Sequence[int], stops: Sequence[int] = ()) -> None:
        self.sizes, self._first_epochs = list(sizes), [0, *stops]
        lengths = (size * (stop - first) for size, (first, stop) in zip(sizes, pairwise([0, *stops]), strict=False))
        self.first_draws = list(accumulate(lengths, initial=0))  # of each form

    def form_of_draw(self, draw: int) -> int:
        return bisect_right(self.first_draws, draw) - 1

    def form_of_epoch(self, epoch: int) -> int:
        return bisect_right(self._first_epochs, epoch) - 1

    def epochs_in(self, draws: int) -> Fraction:
        """How many passes so many first draws make."""
        form = self.form_of_draw(draws)
        return self._first_epochs[form] + Fraction(draws - self.first_draws[form], max(self.sizes[form], 1))

    def draws_by_form(self, start: int, stop: int) -> list[int]:
        """How many of a range of draws fall to each form."""
        return [max(min(stop, end) - max(start, first), 0) for first, end in pairwise([*self.first_draws, stop])]

    def bounds_of(self, epoch: int) -> tuple[int, int]:
        """The range of a pass's draws."""
        form = self.form_of_epoch(epoch)
        start = self.first_draws[form] + (epoch - self._first_epochs[form]) * self.sizes[form]
        return start, start + self.sizes[form]

    def locate(self, draws: Array) -> Iterator[tuple[int, Array, Array]]:
        """Each pass that these draws fall in, with their positions in it, and their places among the draws."""
        if len(self.sizes) == 1:
            epochs, positions = np.divmod(draws, self.sizes[0])
        else:
            forms = np.searchsorted(self.first_draws, draws, "right") - 1
            epochs, positions = np.divmod(draws - np.take(self.first_draws, forms), np.take(self.sizes, forms))
            epochs += np.take(self._first_epochs, forms)
        return ((epoch, positions[places], places) for epoch, places in groups(epochs))
