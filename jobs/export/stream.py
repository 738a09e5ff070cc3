"""A split's ids as one stream, in stored order or with its documents permuted, in constant memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from shardmill.base.arrays import Array, Lazy, offsets_of, ranges
from shardmill.base.permutation import permute
from shardmill.formats.dataset import Dataset
from shardmill.formats.rows.splits import Split
from shardmill.formats.rows.tokens import check_ids
from shardmill.formats.table.column import Ragged

_BLOCK_DOCUMENTS = 1 << 16
_BLOCK_TOKENS = 1 << 21

Point = tuple[int, int]  # where to start reading: a document's position in the stream, and the tokens to skip


@dataclass
class Stream(Lazy):
    """The ids of one split as an export writes them. `points` finds where each file starts, and `blocks` reads on."""

    rows: Split
    split: str  # its name in the export
    shuffle: int | None  # the seed of the documents' permutation, or None for their stored order

    @property
    def dataset(self) -> Dataset:
        return self.rows.dataset

    @cached_property
    def documents(self) -> Ragged:
        return self.rows.ragged("ids")

    @property
    def tokens(self) -> int:
        return self.rows.value_count

    def row_blocks(self, first: int = 0) -> Iterator[Array]:
        """The documents' row numbers in the stream's order, from the position `first` on, in blocks."""
        count = len(self.documents)
        for low, high in ranges(first, count, _BLOCK_DOCUMENTS):
            positions = np.arange(low, high)
            yield positions if self.shuffle is None else permute(positions, count, "export", self.shuffle)

    def length_blocks(self) -> Iterator[Array]:
        """The documents' lengths in the stream's order, in blocks."""
        if self.shuffle is None:
            return self.documents.length_blocks()
        return (stops - starts for starts, stops in map(self.documents.bounds, self.row_blocks()))

    def points(self, offsets: list[int]) -> list[Point]:
        """Turn rising token offsets in the stream into points, in one pass over the documents' lengths."""
        if self.shuffle is None or not any(offsets):
            return [(0, offset) for offset in offsets]
        points: list[Point] = []
        position = start = 0
        for lengths in self.length_blocks():
            starts = start + offsets_of(lengths)
            while len(points) < len(offsets) and offsets[len(points)] < starts[-1]:
                offset = offsets[len(points)]
                document = int(starts.searchsorted(offset, "right")) - 1
                points.append((position + document, offset - int(starts[document])))
            position, start = position + len(lengths), int(starts[-1])
        return points

    def blocks(self, point: Point, count: int, dtype: str) -> Iterator[Array]:
        """Read `count` ids from a point on, in blocks that are checked against the vocabulary."""
        if self.shuffle is None:
            _, start = point  # in stored order, every point counts from the first document
            blocks = self.documents.values.blocks(start, start + count)
        else:
            blocks = self._permuted(point, count)
        for ids in blocks:
            yield check_ids(ids, self.dataset.vocabulary.id_limit, self.dataset.folder.url).astype(dtype, copy=False)

    def _permuted(self, point: Point, count: int) -> Iterator[Array]:
        """Read document by document, and join short ones into blocks. A long one is read in several ranges."""
        first, skip = point
        values = self.documents.values
        pending, size = [], 0
        for starts, stops in map(self.documents.bounds, self.row_blocks(first)):
            for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
                for low, high in ranges(start + skip, min(stop, start + skip + count), _BLOCK_TOKENS):
                    pending.append(values.read(low, high))
                    size += high - low
                    count -= high - low
                    if size >= _BLOCK_TOKENS or not count:
                        yield np.concatenate(pending)
                        pending, size = [], 0
                if not count:
                    return
                skip = 0
