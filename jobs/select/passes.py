"""Laying out a selection that repeats rows, so that each row's copies lie far apart.

To list all rows, then those with two copies, and so on, would end in short lists of the few rows with the most copies,
where one window holds several. So the copies are dealt into *passes* of about equal size, as many as the most copies
that a row has. A pass lists its rows in their stored order, and holds no row twice. A row's copies go to evenly spaced
passes, from one that changes along the rows. Its copies are then at least about one pass apart.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from shardmill.base.arrays import Array, offsets_of
from shardmill.formats.dataset.attachments import COPIES, SELECTED
from shardmill.formats.table import Shard, Table, TableBuilder, write_shards
from shardmill.formats.table.shard import read_shard
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.stage import Receipt
from shardmill.storage.folder import Folder

_RUNS_BITS, _LONGEST_RUN_BITS = 11, 10
_GOLDEN_RATIO = 0x9E3779B9  # its part after the point, in 32 bits


@dataclass(frozen=True)
class _DistinctRows:
    """A unit: one shard of the selection's distinct rows, with their copies."""

    rows: Shard
    copies: Shard
    first_number: int

    @property
    def size(self) -> int:
        return self.rows.size

    def __str__(self) -> str:
        return f"selected rows from {self.first_number:,}"


def _first_passes(numbers: Array, passes: int) -> Array:
    """For the rows with these numbers among the distinct ones, the pass from which their copies are spaced.

    Neighbours go to the same pass, in runs that grow to 1,024 rows, so that a loader fetches them from a bucket at
    once. A run has at most a thousandth of the rows before it. Runs go by Fibonacci hashing, which keeps the passes
    even, also where the rows' copies have a period.
    """
    _, bit_lengths = np.frexp(numbers)
    runs = numbers >> np.clip(bit_lengths - _RUNS_BITS, 0, _LONGEST_RUN_BITS)
    return np.asarray(runs * _GOLDEN_RATIO % 2**32 * passes >> 32)


def _deal(folder: Folder, passes: int, unit: _DistinctRows) -> Receipt:
    """Writes a unit's part of each pass, and measures how close two copies of a row come within those parts."""
    listed, copies = read_shard(folder, SELECTED, unit.rows), read_shard(folder, COPIES, unit.copies)["copies"]
    lengths, copies = np.diff(listed["ends"], prepend=0), copies.astype(np.int64)
    first_passes = _first_passes(unit.first_number + np.arange(len(copies)), passes)
    last_passes, last_ends = np.full(len(copies), -1), np.zeros(len(copies), np.int64)
    receipt = Receipt(facts={"values": [], "gaps": []})
    for number in range(passes):
        places = np.flatnonzero((number - first_passes) * copies % passes < copies)  # as Bresenham spaces them
        offsets = offsets_of(lengths[places])
        columns = {"row": listed["row"][places], "start": listed["start"][places], "ends": offsets[1:]}
        receipt.shards[str(number)] = write_shards(folder, SELECTED, columns)
        receipt.facts["values"].append(int(offsets[-1]))
        gaps, earlier = offsets[:-1] - last_ends[places], last_passes[places]
        for other in np.flatnonzero(np.bincount(earlier + 1)[1:]).tolist():
            receipt.facts["gaps"].append((other, number, int(gaps[earlier == other].min())))
        last_passes[places], last_ends[places] = number, offsets[1:]
    return receipt


@dataclass(frozen=True)
class Passes:
    """The rows of a selection that repeats some, in the order in which it gives them."""

    rows: Table
    counts: list[int]  # of the rows in each pass
    closest: int  # the fewest values between two copies of a row

    @classmethod
    def deal(cls, build: Build, label: str, rows: list[Shard], copies: list[Shard], passes: int) -> "Passes":
        """`rows` and `copies` are the shards of the distinct rows. `passes` is the most copies that one has."""
        first_numbers = offsets_of([shard.rows for shard in rows]).tolist()
        units = list(map(_DistinctRows, rows, copies, first_numbers))
        receipts = list(build.receipts(f"{label}: deal copies", partial(_deal, build.folder, passes), units, passes))
        sizes = np.array([receipt.facts["values"] for receipt in receipts]).T  # by pass, and then by unit
        starts = offsets_of(sizes.ravel())[:-1].reshape(sizes.shape).tolist()

        def shards_of(number: int) -> Iterator[Shard]:
            for receipt, start in zip(receipts, starts[number], strict=True):
                for shard in receipt.shards[str(number)]:
                    shard.first_value = start
                    yield shard

        listed = TableBuilder(build.folder, SELECTED)
        listed.add(shard for number in range(passes) for shard in shards_of(number))
        closest = min(
            starts[later][unit] - starts[earlier][unit] + gap
            for unit, receipt in enumerate(receipts)
            for earlier, later, gap in receipt.facts["gaps"]
        )
        return cls(
            listed.write(), [sum(shard.rows for shard in shards_of(number)) for number in range(passes)], closest
        )
