"""Units for jobs that read an index's samples."""

from dataclasses import dataclass
from itertools import pairwise

from shardmill.formats.arrays import ranges
from shardmill.formats.tars import TarIndex


@dataclass(frozen=True)
class SampleRange:
    start: int
    stop: int
    size: int

    def __str__(self) -> str:
        return f"samples {self.start:,} to {self.stop:,}"


def sample_ranges(index: TarIndex, most: int) -> list[SampleRange]:
    """None crosses from one tar into the next."""
    return [
        SampleRange(low, high, index.tar(shard).size * (high - low) // (stop - first))
        for shard, (first, stop) in enumerate(pairwise(index.members.ends.edge_list))
        for low, high in ranges(first, stop, most)
    ]
