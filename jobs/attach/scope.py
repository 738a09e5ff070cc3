"""Computing an attribute on some splits or selections alone.

An attribute has a value for every stored row, and a processor that reads a selection sees only some. So each unit is
given both a range of the selection and the range of stored rows around it, and writes nulls into the gaps.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from shardmill.base.errors import require
from shardmill.formats.dataset import Dataset
from shardmill.formats.rows.attributes import require_attribute
from shardmill.formats.rows.splits import Split
from shardmill.jobs.frame.shuffle import RowRange
from shardmill.jobs.stored.rows import RowReader
from shardmill.jobs.stored.units import partition_rows


@dataclass(frozen=True)
class SparseRange(RowRange):
    """A unit that reads some rows of a selection, or none, and writes a value for each of these stored rows."""

    first_stored: int
    stop_stored: int

    def __str__(self) -> str:
        return f"rows {self.first_stored:,} to {self.stop_stored:,}"


@dataclass(frozen=True)
class Scope:
    """The rows that a processor sees: all of them, or those of some splits and selections."""

    parts: dict[str, str] | None = None  # by stored split: the name of the split or selection to read in it

    @classmethod
    def of(cls, dataset: Dataset, names: Sequence[str]) -> "Scope":
        """The scope of `--split`. Without names, that is all rows."""
        parts: dict[str, str] = {}
        for name in sorted(set(names)):
            stored = Split(dataset, name).stored_name
            require(
                stored not in parts,
                f"--split names both {parts.get(stored)!r} and {name!r}, which are rows of {stored!r}. Make one "
                "selection that has them all.",
            )
            require_attribute(dataset, name, stored, len(dataset.split(stored)))  # a selection can be older than rows
            parts[stored] = name
        return cls(parts or None)

    @property
    def names(self) -> list[str]:
        return sorted((self.parts or {}).values())

    def contents(self, dataset: Dataset) -> list[str]:
        """A hash of the rows of each split and selection that was named."""
        return [Split(dataset, name).content for name in self.names]

    def name_in(self, split: str) -> str:
        """The split or selection to open a reader on, for this stored split."""
        return (self.parts or {}).get(split, split)

    def units(self, reader: RowReader[Any], first_row: int) -> Sequence[RowRange]:
        """The units for the stored rows from `first_row` on, given a reader on `name_in` their split."""
        if self.parts is None:
            return reader.units(first_row)
        split, stored_rows = reader.split, len(reader.split.stored)
        cuts = {*range(first_row, stored_rows, partition_rows()), stored_rows}
        if split.stored_name not in self.parts:
            return [SparseRange(0, 0, 0, low, high) for low, high in pairwise(sorted(cuts))]
        own = reader.units(split.rows_before(first_row))
        row_bytes = sum(unit.size for unit in own) // max(sum(unit.stop - unit.start for unit in own), 1)
        cuts.update(split.stored_row(unit.start) for unit in own[1:])
        numbers = {row: split.rows_before(row) for row in sorted(cuts)}
        return [
            SparseRange(numbers[low], numbers[high], (numbers[high] - numbers[low]) * row_bytes, low, high)
            for low, high in pairwise(numbers)
        ]
