"""Units for jobs that read an index's samples."""

from dataclasses import dataclass
from itertools import pairwise

from shardmill.base.arrays import ranges
from shardmill.formats.tars.index import TarIndex
from shardmill.jobs.frame.findings import Finding
from shardmill.jobs.frame.shuffle import RowRange


@dataclass(frozen=True)
class SampleRange(RowRange):
    """Rows of an index, which messages call samples."""

    def __str__(self) -> str:
        return f"samples {self.start:,} to {self.stop:,}"


def sample_ranges(index: TarIndex, most: int) -> list[SampleRange]:
    """None crosses from one tar into the next."""
    return [
        SampleRange(low, high, index.tar(shard).size * (high - low) // (stop - first))
        for shard, (first, stop) in enumerate(pairwise(index.members.ends.offset_list))
        for low, high in ranges(first, stop, most)
    ]


def name_samples(index: TarIndex, found: Finding) -> str:
    """Their count, and the first few with their tars."""
    some = ", ".join(f"{index.key(row)!r:.200} in {index.tar_of(row).url}" for row in found.first_rows)
    return f"{found.count:,}, {'namely' if found.count == len(found.first_rows) else 'such as'} {some}"
