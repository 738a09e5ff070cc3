"""The order in which `dedup` compares rows. Of rows that are alike, the first in this order is the one that is kept.

Rows that an earlier run has compared are *settled*: they come first, and keep their marks. Of the new rows, those of
held-out splits come before those of `train`. Within each of the two, rows go by `--prefer`, then by their datasets, and
then as stored.

A row has two numbers. Its *position* is its place in this order. Its *origin* numbers the rows as they are stored, part
after part, where a part is one split of one dataset.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from shardmill.base.arrays import Array
from shardmill.formats.dataset import Dataset
from shardmill.formats.rows.evidence import read_matches
from shardmill.formats.table import TableReader
from shardmill.jobs.stored.units import PositionRange, Positions
from shardmill.storage.folder import Folder

MARK = np.dtype([("later", "<i8"), ("earlier", "<i8"), ("similarity", "<f4")])  # of two positions


@dataclass(frozen=True)
class SignatureRange:
    """Rows that stand together in the order of comparison, as a range of a table of signatures."""

    table: TableReader
    start: int
    stop: int
    first_origin: int | None  # None where the table is a sorted copy, whose rows each have an `origin`

    def __len__(self) -> int:
        return self.stop - self.start

    def fetch(self, column: str, unit: PositionRange) -> Array:
        """A column's values for a unit whose part is this range."""
        return self.table.column(column).fetch(self.start + unit.start, self.start + unit.stop)

    def origins(self, unit: PositionRange) -> Array:
        if self.first_origin is None:
            return self.fetch("origin", unit)
        return self.first_origin + np.arange(unit.start, unit.stop)


@dataclass(frozen=True)
class SettledMarks:
    """Where an earlier run has stored the marks of a part."""

    dataset: Dataset
    name: str
    split: str


@dataclass(frozen=True)
class ComparisonOrder:
    """All rows of all datasets in the order of comparison. A unit reads the rows at its positions from it."""

    folder: Folder  # for what lies between the stages
    positions: Positions
    rows: list[SignatureRange]  # the settled ones of each part, and then the new ones
    settled: list[SettledMarks]  # for each part
    signature: np.dtype[Any]

    @property
    def identity(self) -> object:
        tables = [(each.table.table, each.start, each.first_origin) for each in self.rows]
        with_rows = (marks for marks, rows in zip(self.settled, self.rows, strict=False) if len(rows))
        return [self.positions, tables, [each.dataset.manifest.attributes[each.name].content for each in with_rows]]

    @property
    def first_new(self) -> int:
        """The position at which the rows begin that are not settled."""
        return int(self.positions.of(len(self.settled), np.array(0)))

    def content_hashes(self, unit: PositionRange) -> Array:
        return self.rows[unit.part].fetch("content_hash", unit)

    def signatures(self, unit: PositionRange) -> Array:
        return self.rows[unit.part].fetch("minhash", unit).reshape(-1).view(self.signature)

    def origins(self, unit: PositionRange) -> Array:
        return self.rows[unit.part].origins(unit)

    def settled_marks(self, unit: PositionRange) -> tuple[Array, Array]:
        """The stored marks of a unit's rows, and each marked row's place in that run's order. New rows have none."""
        if unit.part >= len(self.settled):
            return np.empty(0, MARK), np.empty(0, np.int64)
        stored = self.settled[unit.part]
        matches = read_matches(stored.dataset, stored.name, stored.split, unit.start, unit.stop)
        later = self.positions.of(unit.part, matches["row"])
        earlier = self.positions.of(matches["part"], matches["kept"])
        return np.rec.fromarrays([later, earlier, matches["similarity"]], MARK), matches["turn"]
