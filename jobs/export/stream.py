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

Point = tuple[int, int]  # a document's place in the order, and how many tokens to skip from there


@dataclass
class Stream(Lazy):
    rows: Split
    split: str  # its name in the export
    shuffle: int | None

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
        count = len(self.documents)
        for low, high in ranges(first, count, _BLOCK_DOCUMENTS):
            places = np.arange(low, high)
            yield places if self.shuffle is None else permute(places, count, "export", self.shuffle)

    def length_blocks(self) -> Iterator[Array]:
        if self.shuffle is None:
            return self.documents.length_blocks()
        return (stops - starts for starts, stops in map(self.documents.bounds, self.row_blocks()))

    def points(self, offsets: list[int]) -> list[Point]:
        """Where to start reading for each of some rising token offsets."""
        if self.shuffle is None or not any(offsets):
            return [(0, offset) for offset in offsets]
        points: list[Point] = []
        place = start = 0
        for lengths in self.length_blocks():
            edges = start + offsets_of(lengths)
            while len(points) < len(offsets) and offsets[len(points)] < edges[-1]:
                offset = offsets[len(points)]
                document = int(edges.searchsorted(offset, "right")) - 1
                points.append((place + document, offset - int(edges[document])))
            place, start = place + len(lengths), int(edges[-1])
        return points

    def blocks(self, point: Point, count: int, dtype: str) -> Iterator[Array]:
        if self.shuffle is None:
            _, start = point  # in stored order, every point counts from the first document
            blocks = self.documents.values.blocks(start, start + count)
        else:
            blocks = self._permuted(point, count)
        for ids in blocks:
            yield check_ids(ids, self.dataset.vocabulary.id_limit, self.dataset.folder.url).astype(dtype, copy=False)

    def _permuted(self, point: Point, count: int) -> Iterator[Array]:
        first, skip = point
        values = self.documents.values
        held, size = [], 0
        for starts, stops in map(self.documents.bounds, self.row_blocks(first)):
            for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
                for low, high in ranges(start + skip, min(stop, start + skip + count), _BLOCK_TOKENS):
                    held.append(values.read(low, high))
                    size += high - low
                    count -= high - low
                    if size >= _BLOCK_TOKENS or not count:
                        yield np.concatenate(held)
                        held, size = [], 0
                if not count:
                    return
                skip = 0
