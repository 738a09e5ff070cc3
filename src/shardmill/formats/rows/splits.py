"""A split as loaders and exports read it: a stored table, or a selection of a stored table's rows.

A selection copies nothing. Its table lists the rows, where the values of each start in the stored split, and where
they end within the selection's own shard. Its columns are read through that list, and look like stored ones.
"""

from bisect import bisect_right
from functools import cached_property

import numpy as np

from shardmill.base.arrays import Array, Lazy
from shardmill.formats.dataset import Dataset
from shardmill.formats.table import TableReader
from shardmill.formats.table.column import Column, Ragged, Segment
from shardmill.storage.cached import Span


class Split(Lazy):
    def __init__(self, dataset: Dataset, name: str) -> None:
        self.dataset, self.name = dataset, name
        self.selection = dataset.manifest.selections.get(name)
        self.stored_name = self.selection.split if self.selection else name
        self.stored = dataset.split(self.stored_name)

    def __len__(self) -> int:
        return self.selection.rows.rows if self.selection else len(self.stored)

    @property
    def url(self) -> str:
        return self.dataset.folder.url

    @property
    def value_count(self) -> int:
        """How many ids, bytes of records or members it has."""
        if self.selection:
            return self.selection.values
        return self.stored.table.counts[self.dataset.manifest.traits.content_column]

    @property
    def content(self) -> str:
        """Tells its rows from any others, whatever happens to the other splits. Loader states hold this."""
        if self.selection:
            return self.selection.fingerprint
        return "-".join(digest.value for _, digest in sorted(self.stored.table.digests.items()))

    @property
    def extent(self) -> int:
        """How many of the stored split's first rows it lies among."""
        return self.stored_row(len(self) - 1) + 1 if len(self) else 0

    @cached_property
    def stored_content(self) -> Ragged:
        return self.stored.ragged(self.dataset.manifest.traits.content_column)

    def stored_row(self, number: int) -> int:
        return int(self._rows[number]) if self.selection else number

    def stored_rows(self, numbers: Array) -> Array:
        return self._rows.take(numbers) if self.selection else numbers

    def number_of(self, stored_row: int) -> int | None:
        if self.selection is None:
            return stored_row
        number = self._rows.search(stored_row)
        return number if number < len(self) and self.stored_row(number) == stored_row else None

    def rows_before(self, stored_row: int) -> int:
        """How many of its rows lie before that row of the stored split."""
        return self._rows.search(stored_row) if self.selection else stored_row

    def holds(self, start: int, stop: int) -> Array:
        """For each of a range of the stored split's rows, whether it is one of these."""
        held = np.full(stop - start, self.selection is None)
        if self.selection:
            held[self._rows.fetch(self._rows.search(start), self._rows.search(stop)) - start] = True
        return held

    def column(self, name: str) -> Column:
        if name not in self._columns:
            self._columns[name] = self._open_column(name)
        return self._columns[name]

    def ragged(self, name: str) -> Ragged:
        if self.selection is None:
            return Ragged(self.column(name), self.column(str(self.stored.table.columns[name].ends)))
        stored = Ragged(self._stored_split.column(name), self._stored_split.column("ends"))
        return _SelectedRagged(self.column(name), self._listed.column("ends"), stored, self._rows)

    def _open_column(self, name: str) -> Column:
        if self.selection is None:
            return self.stored.column(name)
        stored = self._stored_split.column(name)
        if self.stored.table.columns[name].ends:
            return _SelectedValues(stored, self._listed, self.selection.values)
        counts = self._listed.shards["rows"]
        return Column(counts, stored.dtype, lambda shard: _SelectedSegment(stored, self._rows.segments[shard]))

    @cached_property
    def _columns(self) -> dict[str, Column]:
        return {}

    @cached_property
    def _stored_split(self) -> "Split":
        return Split(self.dataset, self.stored_name)

    @cached_property
    def _listed(self) -> TableReader:
        assert self.selection
        return self.dataset.read(self.selection.rows)

    @cached_property
    def _rows(self) -> Column:
        return self._listed.column("row")


class _SelectedSegment(Segment):
    """One shard's worth of a column that has a value for each row."""

    def __init__(self, stored: Column, rows: Segment) -> None:
        super().__init__(rows.source, stored.dtype, 0, rows.count, mapped=False)
        self._stored, self._rows = stored, rows

    def take(self, indices: Array) -> Array:
        return self._stored.take(self._rows.take(indices))

    def spans(self, start: int, stop: int) -> list[Span]:
        return self._stored.spans_at(self._rows.read(start, stop))

    def _fetch(self, start: int, stop: int) -> Array:
        rows = self._rows.read(start, stop)
        return self._stored.gather(rows, rows + 1)


class _SelectedValueSegment(Segment):
    """One shard's worth of a ragged column."""

    def __init__(self, stored: Column, starts: Segment, ends: Segment, count: int) -> None:
        super().__init__(ends.source, stored.dtype, 0, count, mapped=False)
        self._stored, self._starts, self._ends = stored, starts, ends
        # These give Python's own integers, and fast. A loader of remote data must not fetch them whole.
        self.starts_and_ends = None if ends.is_cached else (starts.hold().data, ends.hold().data)

    def spans(self, start: int, stop: int) -> list[Span]:
        return self._stored.spans(*self._pieces(start, stop))

    def read(self, start: int, stop: int) -> Array:
        parts = [self._stored.read(low, high) for low, high in zip(*self._pieces(start, stop), strict=True)]
        return parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, self.dtype), *parts])

    def _fetch(self, start: int, stop: int) -> Array:
        return self._stored.gather(*self._pieces(start, stop))

    def _pieces(self, start: int, stop: int) -> tuple[Array, Array]:
        """Where a range of these values starts and stops in the stored column: once for each row that it touches."""
        first, last = (self._ends.place_above(value, self.count) for value in (start, stop - 1))
        offsets = self._ends.read(first - 1, last + 1) if first else np.append(0, self._ends.read(0, last + 1))
        begins, ends = offsets[:-1], offsets[1:]
        shifts = self._starts.read(first, last + 1) - begins
        return np.maximum(begins, start) + shifts, np.minimum(ends, stop) + shifts


class _SelectedValues(Column):
    def __init__(self, stored: Column, listed: TableReader, count: int) -> None:
        def open_segment(shard: int) -> Segment:
            starts, ends = listed.segment("start", shard), listed.segment("ends", shard)
            return _SelectedValueSegment(stored, starts, ends, int(counts[shard]))

        counts = np.diff(listed.shards["first_row"], append=count)
        super().__init__(counts, stored.dtype, open_segment)
        self._stored = stored

    def window(self, start: int, length: int) -> Array:
        return np.asarray(self.windows([start], length)[0])

    def windows(self, starts: list[int], length: int) -> Array:
        """A trainer spends its time in this loop, so it cuts the pieces itself and joins them only once."""
        offsets = self.offset_list
        stored, stored_offsets = self._stored.segments, self._stored.offset_list
        pieces = []
        for start in starts:
            after = bisect_right(offsets, start)
            shard = self.segments[after - 1]
            assert isinstance(shard, _SelectedValueSegment)
            if start + length > offsets[after] or shard.starts_and_ends is None:
                pieces.append(self.read(start, start + length).data)
                continue
            row_starts, ends = shard.starts_and_ends
            at = start - offsets[after - 1]  # among the shard's values
            stop = at + length
            row = bisect_right(ends, at)
            skipped = at - ends[row - 1] if row else at  # of the first row's values
            while at < stop:
                end = ends[row]
                count = (end if end < stop else stop) - at  # calling `min` is measurably slower
                place = row_starts[row] + skipped  # in the stored column
                number = bisect_right(stored_offsets, place) - 1  # a row lies in one shard
                place -= stored_offsets[number]
                pieces.append(stored[number].view(place, place + count))
                at, row, skipped = at + count, row + 1, 0
        return np.frombuffer(bytearray().join(pieces), self.dtype).reshape(-1, length)


class _SelectedRagged(Ragged):
    def __init__(self, values: Column, ends: Column, stored: Ragged, rows: Column) -> None:
        super().__init__(values, ends)
        self._stored, self._rows = stored, rows

    def __getitem__(self, row: int) -> Array:
        return self._stored[int(self._rows[row])]

    def spans(self, rows: Array) -> list[Span]:
        return self._stored.spans(self._rows.take(rows))
