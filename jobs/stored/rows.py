"""What the readers of every kind of dataset share: cutting a split or a selection into units, and those into batches.

A reader holds only paths and a manifest, so it travels to the workers. A batch reads nothing until it is asked, and
then only what it is asked for: a job that needs one attribute touches no token.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, TypeVar

import numpy as np

from shardmill.base.arrays import Array, Lazy, offsets_of
from shardmill.base.heartbeat import heartbeat
from shardmill.formats.dataset import Dataset
from shardmill.formats.rows.attributes import attribute_at
from shardmill.formats.rows.splits import Split
from shardmill.formats.table.column import Ragged
from shardmill.jobs.frame.shuffle import RowRange
from shardmill.jobs.stored.units import FEWEST_VALUES, content_ranges


@dataclass
class Rows:
    """A batch of consecutive rows of a split or a selection. Each kind of dataset has a subclass for its content."""

    reader: "RowReader[Any]"
    start: int
    offsets: Array  # where each row's content starts in the split, and where the last one stops

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def stop(self) -> int:
        return self.start + len(self)

    @cached_property
    def numbers(self) -> Array:
        """The rows' numbers in their stored split, by which attributes, banks and messages know them."""
        return self.reader.split.stored_rows(np.arange(self.start, self.stop))

    def only(self, is_wanted: Array) -> "Rows":
        """Some of the rows, for their numbers and attributes. Their content cannot be read through the result."""
        rows = Rows(self.reader, self.start, offsets_of(np.diff(self.offsets)[is_wanted]))
        rows.numbers = self.numbers[is_wanted]
        return rows

    def attribute(self, name: str) -> Array:
        """The rows' values of an attribute, as the loaders' `attribute` gives them."""
        return attribute_at(self.reader.dataset, name, self.reader.split.stored_name, self.numbers)


R = TypeVar("R", bound=Rows, covariant=True)


class RowReader(Lazy, Generic[R]):
    """Reads one split or selection: `units` cuts it up on the driver, and `batches` reads a unit on a worker."""

    rows_type: type[R]
    batch_values = 1 << 17  # tokens, or bytes of records. Arrays of that size stay in the processor's cache
    batch_rows = 1 << 11
    unit_values: int | None = None  # about the most in a unit, where the usual tens of millions would take too long
    fewest_unit_values = FEWEST_VALUES

    def __init__(self, dataset: Dataset, split: str) -> None:
        self.dataset, self.split = dataset, Split(dataset, split)

    @cached_property
    def content(self) -> Ragged:
        """The rows' ids, the bytes of their records, or their members."""
        return self.split.ragged(self.dataset.manifest.traits.content_column)

    def units(self, first_row: int = 0) -> list[RowRange]:
        """The rows from `first_row` on, in units of about equal work."""
        return content_ranges(self.content, first_row, self.unit_values, self.fewest_unit_values)

    def batches(self, unit: RowRange) -> Iterator[R]:
        """A unit's rows, in batches of bounded size. A row that is larger than that is a batch of its own."""
        for start, offsets in self.content.row_blocks(unit.start, unit.stop, self.batch_values, self.batch_rows):
            heartbeat.beat()
            yield self.rows_type(self, start, offsets)

    @property
    def identity(self) -> object:
        """Tells these rows, in these files, from any others."""
        return [self.split.stored.table, self.split.content]

    def source_of(self, unit: RowRange) -> str:
        """The URL from which a unit's content is read."""
        return self.dataset.folder.url

    def place_of(self, row: int) -> str:
        """Where a row of the stored split came from, for a message."""
        return self.dataset.provenance.describe(self.split.stored, row)
