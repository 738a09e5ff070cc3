"""Reading arrays that lie in many files. Every loader, native or foreign, reads through these three classes."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from shardmill.base.arrays import Array, groups, offsets_of, ranges, runs_in
from shardmill.storage.cached import CachedSource, Span, joined, load
from shardmill.storage.files import Source, is_local
from shardmill.storage.mapping import map_file

BLOCK_BYTES = 4 << 20
_WORTH_SKIPPING = 256 << 10  # bytes between two ranges, above which each gets a read of its own
_NEAR = 4096  # bytes around a value that cost nothing more to read


class Segment:
    """`count` values at `offset` in one file, mapped on first use where that is possible."""

    __slots__ = ("_may_map", "_values", "_view", "count", "dtype", "offset", "source")

    def __init__(self, source: Source, dtype: DTypeLike, offset: int, count: int, mapped: bool = True) -> None:
        self.source, self.dtype, self.offset, self.count = source, np.dtype(dtype), offset, count
        self._may_map = mapped and is_local(source.url)
        self._values: Array | None = None
        self._view: memoryview | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Segment, (self.source, self.dtype, self.offset, self.count)

    @classmethod
    def holding(cls, values: Array) -> "Segment":
        """For values that no file has. It cannot be sent to another process."""
        segment = cls(Source("", 0), values.dtype, 0, len(values), mapped=False)
        segment._values = values
        return segment

    @property
    def is_cached(self) -> bool:
        return isinstance(self.source, CachedSource)

    def hold(self) -> Array:
        """All values: mapped, or else in memory from now on."""
        self._values = self.read(0, self.count)
        return self._values

    def mapped(self) -> Array | None:
        if self._may_map:
            if (memory := map_file(self.source)) is not None:
                self._values = np.frombuffer(memory, self.dtype, self.count, self.offset)
            self._may_map = False
        return self._values

    def read(self, start: int, stop: int) -> Array:
        values = self._values
        if values is None and (values := self.mapped()) is None:
            return self._fetch(start, stop)
        return values[start:stop]

    def view(self, start: int, stop: int) -> memoryview:
        """As `read`, for many small pieces: memoryviews are cheaper to cut and to join than arrays."""
        if self._view is None:
            if (values := self.mapped()) is None:
                return self._fetch(start, stop).data
            self._view = values.data
        return self._view[start:stop]

    def take(self, indices: Array) -> Array:
        if (values := self.mapped()) is not None:
            return np.asarray(values[indices])
        if self.is_cached:
            return self._take_from_the_cache(indices)
        low, high = int(indices.min()), int(indices.max()) + 1
        if (high - low) * self.dtype.itemsize <= len(indices) * _NEAR:
            return np.asarray(self._fetch(low, high)[indices - low])
        return np.concatenate([self._fetch(index, index + 1) for index in indices.tolist()])

    def place_above(self, value: int, highest: int) -> int:
        """In values that rise from 0 to `highest`, the first place with a larger one."""
        if (values := self.mapped()) is not None:
            return int(values.searchsorted(value, "right"))
        low, high, below, reach = 0, self.count, 0, _NEAR // self.dtype.itemsize
        for attempt in range(self.count.bit_length() + 4):
            # Each read may be a request. A guess by proportion is usually right, and halving bounds the worst case.
            share = (value - below) / max(highest - below, 1) if attempt < 3 else 0.5
            guess = min(low + int(share * (high - low)), high - 1)
            start, stop = max(guess - reach, low), min(guess + reach, high)
            near = self._fetch(start, stop)
            if near[0] > value and start > low:
                high, highest = start + 1, int(near[0])
            elif near[-1] <= value and stop < high:
                low, below = stop, int(near[-1])
            else:
                break
        return start + int(near.searchsorted(value, "right"))

    def spans(self, start: int, stop: int) -> list[Span]:
        """What reading a range needs of the cache."""
        if not isinstance(self.source, CachedSource):
            return []
        size = self.dtype.itemsize
        return [Span(self.source, self.offset + start * size, self.offset + stop * size)]

    def blocks(self, start: int = 0, stop: int | None = None) -> Iterator[Array]:
        """A range in pieces, read rather than mapped, so that one pass over much data keeps little resident."""
        for low, high in ranges(start, self.count if stop is None else stop, BLOCK_BYTES // self.dtype.itemsize + 1):
            yield self._fetch(low, high)

    def _take_from_the_cache(self, indices: Array) -> Array:
        """It touches no page without a wanted value, and fetches those that it lacks side by side."""
        if len(indices) == 1:
            return self._fetch(int(indices[0]), int(indices[0]) + 1)
        runs = runs_in(indices, indices + 1, _NEAR // self.dtype.itemsize)
        if len(runs) > 1:
            load(joined(span for run in runs for span in self.spans(*run)))
        starts, stops = np.array(runs).T
        run_of = starts.searchsorted(indices, "right") - 1
        values = np.concatenate([self._fetch(*run) for run in runs])
        return np.asarray(values[offsets_of(stops - starts)[run_of] + indices - starts[run_of]])

    def _fetch(self, start: int, stop: int) -> Array:
        size = self.dtype.itemsize
        return np.frombuffer(self.source.read(self.offset + start * size, (stop - start) * size), self.dtype)


class _Opened(dict[int, Segment]):
    def __init__(self, open_segment: Callable[[int], Segment]) -> None:
        self._open = open_segment

    def __missing__(self, number: int) -> Segment:
        return self.setdefault(number, self._open(number))


class Column:
    """Segments end to end, read as one array. Callers check their indices."""

    def __init__(self, counts: ArrayLike, dtype: DTypeLike, open_segment: Callable[[int], Segment]) -> None:
        self.dtype = np.dtype(dtype)
        self.offsets = offsets_of(counts)
        self.offset_list: list[int] = self.offsets.tolist()
        self.segments: dict[int, Segment] = _Opened(open_segment)

    @classmethod
    def of(cls, segments: list[Segment]) -> "Column":
        return cls([segment.count for segment in segments], segments[0].dtype, segments.__getitem__)

    def __len__(self) -> int:
        return self.offset_list[-1]

    def __getitem__(self, index: int) -> Any:
        number, local = self.find(index)
        return self.segments[number].read(local, local + 1)[0]

    def find(self, index: int) -> tuple[int, int]:
        """The segment that holds `index`, and the index within it."""
        number = bisect_right(self.offset_list, index) - 1
        return number, index - self.offset_list[number]

    def read(self, start: int, stop: int) -> Array:
        parts = [segment.read(low, high) for segment, low, high in self._overlaps(start, stop)]
        return parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, self.dtype), *parts])

    def blocks(self, start: int = 0, stop: int | None = None) -> Iterator[Array]:
        for segment, low, high in self._overlaps(start, len(self) if stop is None else stop):
            yield from segment.blocks(low, high)

    def fetch(self, start: int, stop: int) -> Array:
        """A range in memory, read rather than mapped."""
        return np.concatenate([np.empty(0, self.dtype), *self.blocks(start, stop)])

    def gather(self, starts: Array, stops: Array) -> Array:
        """Rising ranges end to end, read rather than mapped. Those that lie close share a read."""
        size = self.dtype.itemsize
        is_far = (starts[1:] - stops[:-1]) * size > _WORTH_SKIPPING
        is_in_next_block = np.diff(starts * size // BLOCK_BYTES) > 0
        parts = [np.empty(0, self.dtype)]
        for low, high in pairwise([0, *(np.flatnonzero(is_far | is_in_next_block) + 1).tolist(), len(starts)]):
            if low < high:
                first = int(starts[low])
                block = self.fetch(first, int(stops[high - 1]))
                bounds = zip((starts[low:high] - first).tolist(), (stops[low:high] - first).tolist(), strict=True)
                parts += [block[start:stop] for start, stop in bounds]
        return np.concatenate(parts)

    def search(self, value: int) -> int:
        """In a rising column, the first place that has this value or more."""
        return bisect_left(self, value)

    def take(self, indices: Array) -> Array:
        taken = np.empty(len(indices), self.dtype)
        for number, places in groups(self.offsets.searchsorted(indices, "right") - 1):
            taken[places] = self.segments[number].take(indices[places] - self.offset_list[number])
        return taken

    def spans(self, starts: Array, stops: Array) -> list[Span]:
        overlaps = (overlap for run in runs_in(starts, stops) for overlap in self._overlaps(*run))
        return [span for segment, low, high in overlaps for span in segment.spans(low, high)]

    def spans_at(self, indices: Array) -> list[Span]:
        return self.spans(indices, indices + 1)

    def window(self, start: int, length: int) -> Array:
        """As `read`, with the least work for the usual case."""
        offsets = self.offset_list
        after = bisect_right(offsets, start)
        if start + length > offsets[after]:
            return self.read(start, start + length)
        local = start - offsets[after - 1]
        return self.segments[after - 1].read(local, local + length)

    def windows(self, starts: list[int], length: int) -> Array:
        """`length` values from each start, as the rows of a new array."""
        rows = [self.window(start, length) for start in starts]
        return np.concatenate(rows).reshape(-1, length) if rows else np.empty((0, length), self.dtype)

    def _overlaps(self, start: int, stop: int) -> Iterator[tuple[Segment, int, int]]:
        while start < stop:
            number, local = self.find(start)
            count = min(stop, self.offset_list[number + 1]) - start
            yield self.segments[number], local, local + count
            start += count


class Ragged:
    """Rows of any length: values, and where each row ends within its own shard."""

    def __init__(self, values: Column, ends: Column) -> None:
        self.values, self.ends = values, ends

    def __len__(self) -> int:
        return len(self.ends)

    def __getitem__(self, row: int) -> Array:
        offsets = self.ends.offset_list
        shard = bisect_right(offsets, row) - 1
        local = row - offsets[shard]
        ends = self.ends.segments[shard]
        start, stop = ends.read(local - 1, local + 1).tolist() if local else (0, ends.read(0, 1).item())
        return self.values.segments[shard].read(start, stop)

    def bounds(self, rows: Array) -> tuple[Array, Array]:
        """Where each row starts and stops among all the values."""
        return np.where(rows > 0, self._stops(np.maximum(rows - 1, 0)), 0), self._stops(rows)

    def spans(self, rows: Array) -> list[Span]:
        return self.values.spans(*self.bounds(rows))

    def offsets(self, start: int, stop: int) -> Array:
        """Where each of a range of rows starts among all the values, and where the last one stops."""
        rows = np.arange(max(start - 1, 0), stop)
        stops = self.ends.fetch(max(start - 1, 0), stop) + self._first_values(rows)
        return stops if start else np.concatenate([[0], stops])

    def fetch(self, start: int, stop: int) -> tuple[Array, Array]:
        """A range of rows in memory: their values, and their offsets among those."""
        offsets = self.offsets(start, stop)
        return self.values.fetch(int(offsets[0]), int(offsets[-1])), offsets - offsets[0]

    def row_blocks(self, start: int, stop: int, most_values: int, most_rows: int) -> Iterator[tuple[int, Array]]:
        """Cut a range of rows into blocks: each one's first row and offsets. Only a single row can have more values."""
        offsets, at = self.offsets(start, stop), 0
        while at < stop - start:
            fitting = int(offsets.searchsorted(offsets[at] + most_values, "right")) - 1 - at
            count = min(max(fitting, 1), most_rows)
            yield start + at, offsets[at : at + count + 1]
            at += count

    def row_at(self, position: int) -> int:
        """The row that holds a value."""
        shard, local = self.values.find(position)
        values_in_shard = self.values.offset_list[shard + 1] - self.values.offset_list[shard]
        return self.ends.offset_list[shard] + self.ends.segments[shard].place_above(local, values_in_shard)

    def length_blocks(self) -> Iterator[Array]:
        for shard, (first, stop) in enumerate(pairwise(self.ends.offset_list)):
            previous = 0
            for ends in self.ends.segments[shard].blocks(0, stop - first):
                yield np.diff(ends, prepend=previous)
                previous = ends[-1]

    def lengths(self) -> Array:
        return np.concatenate([np.empty(0, np.int64), *self.length_blocks()])

    def _stops(self, rows: Array) -> Array:
        return np.asarray(self.ends.take(rows) + self._first_values(rows))

    def _first_values(self, rows: Array) -> Array:
        """Where each row's shard begins among all the values."""
        return np.asarray(self.values.offsets[self.ends.offsets.searchsorted(rows, "right") - 1])
