"""The order of a dataset's tokens that says which of two places is earlier.

The rows that an earlier run of `dedup --spans` has covered come first, so an append changes no old row's spans. Among
the rows of one run, other splits come before `train`. A token's *position* is its place in this order.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from shardmill.base.arrays import Array, Lazy
from shardmill.formats.dataset import Dataset
from shardmill.formats.rows.spans import SpanPart
from shardmill.formats.table.column import Ragged
from shardmill.jobs.frame import shuffle
from shardmill.jobs.frame.shuffle import ByPosition
from shardmill.jobs.stored.units import PositionRange, Positions

# A run of `count` windows from `position` on, which equal those from `source` on.
MATCH = np.dtype([("position", "<i8"), ("source", "<i8"), ("count", "<i4")])


def unit_tokens() -> int:
    """The tokens in a unit of the search: so few that it may hold a match for each."""
    return 2 * shuffle.UNIT_RECORDS


def with_new_rows(dataset: Dataset, earlier: Sequence[SpanPart]) -> list[SpanPart]:
    """The parts of earlier runs, followed by one for each split that has further rows."""
    parts, last = list(earlier), {part.split: part for part in earlier}
    for split in sorted(dataset.manifest.splits, key=lambda split: (split == "train", split)):
        table, before = dataset.manifest.splits[split], last.get(split, SpanPart(split, 0, 0, 0, 0))
        if table.rows > before.stop_row:
            parts.append(SpanPart(split, before.stop_row, table.rows, before.stop_token, table.counts["ids"]))
    return parts


@dataclass(frozen=True)
class TokenRange(PositionRange):
    """A unit that takes the windows which start in a range of one part's tokens. A long row lies in several."""

    def __str__(self) -> str:
        return f"positions {self.first_position:,} to {self.first_position + len(self):,}"


@dataclass
class TokenOrder(Lazy):
    """Numbers the tokens of some parts, and cuts them into units of `step` tokens."""

    dataset: Dataset
    parts: list[SpanPart]
    min_tokens: int
    step: int

    @property
    def identity(self) -> object:
        return [self.parts, self.min_tokens, self.step, [self.dataset.manifest.splits[p.split] for p in self.parts]]

    @cached_property
    def positions(self) -> Positions:
        # A part whose rows are all empty still needs a unit, which gives them their values.
        return Positions([max(part.stop_token - part.first_token, 1) for part in self.parts], self.step)

    @cached_property
    def ids(self) -> dict[str, Ragged]:
        return {split: self.dataset.split(split).ragged("ids") for split in self.dataset.manifest.splits}

    def units(self) -> list[TokenRange]:
        token_bytes = np.dtype(self.dataset.vocabulary.dtype).itemsize
        return [TokenRange(**vars(unit)) for unit in self.positions.units(token_bytes)]

    def by_position(self, record: np.dtype[Any]) -> ByPosition:
        return self.positions.partitioning(record)

    def position_of(self, parts: Array | int, tokens: Array) -> Array:
        """The positions of some tokens of those parts, given by their offsets in their splits."""
        return self.positions.of(parts, tokens - self._first_tokens[parts])

    def parts_and_tokens(self, positions: Array) -> tuple[Array, Array]:
        parts, offsets = self.positions.parts_and_rows(positions)
        return parts, offsets + self._first_tokens[parts]

    def rows_starting_in(self, unit: PositionRange) -> tuple[int, int]:
        """The range of rows whose first token a unit has. Each row is thus one unit's."""
        return self._rows_before(unit.part, unit.start), self._rows_before(unit.part, unit.stop)

    def rows_touching(self, unit: PositionRange) -> tuple[int, int]:
        """The same range with the row before it, which may reach into the unit."""
        start, stop = self.rows_starting_in(unit)
        return max(start - 1, self.parts[unit.part].first_row), stop

    def row_bounds(self, part: int, start: int, stop: int) -> Array:
        """The position at which each of a range of rows starts, and that at which the last one stops."""
        return self.position_of(part, self.ids[self.parts[part].split].offsets(start, stop))

    def partitions_between(self, low: int, high: int) -> range:
        """The numbers of the units that have the positions from `low` to `high`."""
        return range(low // self.step, -(-high // self.step)) if low < high else range(0)

    @cached_property
    def _first_tokens(self) -> Array:
        return np.array([part.first_token for part in self.parts], np.int64)

    def _rows_before(self, number: int, offset: int) -> int:
        part = self.parts[number]
        if offset == 0:
            return part.first_row
        if part.first_token + offset >= part.stop_token:
            return part.stop_row
        return self.ids[part.split].row_at(part.first_token + offset - 1) + 1
