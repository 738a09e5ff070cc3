"""Writing the list of a selection that repeats rows, in the passes that `formats/rows/passes.py` deals them into."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from shardmill.base.arrays import offsets_of
from shardmill.formats.dataset.attachments import COPIES, SELECTED
from shardmill.formats.rows.passes import Dealing
from shardmill.formats.table import Shard, Table, TableBuilder, write_shards
from shardmill.formats.table.shard import read_shard
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.stage import Receipt
from shardmill.storage.folder import Folder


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


def _deal(folder: Folder, passes: int, unit: _DistinctRows) -> Receipt:
    """Writes a unit's part of each pass, and measures how close two copies of a row come within those parts."""
    listed, copies = read_shard(folder, SELECTED, unit.rows), read_shard(folder, COPIES, unit.copies)["copies"]
    lengths, dealing = np.diff(listed["ends"], prepend=0), Dealing(unit.first_number, copies, passes)
    last_passes, last_ends = np.full(len(copies), -1), np.zeros(len(copies), np.int64)
    receipt = Receipt(facts={"values": [], "gaps": []})
    for number in range(passes):
        places = dealing.places_in(number)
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
