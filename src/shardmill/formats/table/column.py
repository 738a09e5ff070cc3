"""Reading arrays that lie in many files. Every loader and job, on native or foreign data, uses these three classes.

A `Segment` is an array in one file, a `Column` is segments end to end, and a `Ragged` cuts a column into rows.
Checksums are checked below all three, so their callers need no code for that.

Each class has two ways to read. `read` and `take` map a local file, which suits random access. `fetch`, `blocks` and
`gather` copy the bytes instead, so that one pass over much data keeps little of it resident.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from shardmill.base.arrays import Array, groups, offsets_of, ranges
from shardmill.storage.cached import CachedSource, Span, joined, load, read_ranges
from shardmill.storage.checksums import CheckedMap, CheckedSource
from shardmill.storage.files import Source, is_local
from shardmill.storage.mapping import map_file
from shardmill.storage.ranges import coalesce

T = TypeVar("T")
Viewer = Callable[[int, int], memoryview]  # gives the values from a start to a stop
READ_BYTES = 4 << 20  # about the most that a pass over a column reads at once
_WORTH_SKIPPING = 256 << 10  # bytes between two ranges, above which each gets a read of its own
_WORTH_ONE_LOOK_UP = 16  # so many windows are found in the cache sooner at once than one by one
_NEAR = 4096  # bytes around a value that cost nothing more to read


class Segment:
    """`count` values that begin at the byte `offset` of one file. A local file is mapped on first use, if it can be."""

    __slots__ = ("_checked", "_may_map", "_values", "count", "dtype", "offset", "source")

    def __init__(self, source: Source, dtype: DTypeLike, offset: int, count: int, mapped: bool = True) -> None:
        self.source, self.dtype, self.offset, self.count = source, np.dtype(dtype), offset, count
        self._may_map = mapped and is_local(source.url)
        self._values: Array | None = None  # once mapped. Only what `_checked` has passed may leave this class
        self._checked: CheckedMap | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Segment, (self.source, self.dtype, self.offset, self.count)

    def read(self, start: int, stop: int) -> Array:
        values = self._values
        if values is None and (values := self._mapped()) is None:
            return self.fetch(start, stop)
        if self._checked:
            self._checked.view(start, stop)
        return values[start:stop]

    @property
    def is_cached(self) -> bool:
        return isinstance(self.source, CachedSource)

    def viewer(self) -> Viewer:
        """The fastest function that does what `read` does. It gives memoryviews, which are cheap to cut and to join."""
        if (values := self._mapped()) is None:
            view_of, offset, size = self.source.view, self.offset, self.dtype.itemsize
            return lambda start, stop: view_of(offset + start * size, (stop - start) * size)
        view = values.data
        return self._checked.view if self._checked else lambda start, stop: view[start:stop]

    def fetch(self, start: int, stop: int) -> Array:
        size = self.dtype.itemsize
        return np.frombuffer(self.source.view(self.offset + start * size, (stop - start) * size), self.dtype)

    def blocks(self, start: int = 0, stop: int | None = None) -> Iterator[Array]:
        """Fetch a range in blocks of about `READ_BYTES`."""
        for low, high in ranges(start, self.count if stop is None else stop, READ_BYTES // self.dtype.itemsize + 1):
            yield self.fetch(low, high)

    def take(self, indices: Array) -> Array:
        """The values at some indices, which may come in any order."""
        if len(indices) == 1:
            return self.read(int(indices[0]), int(indices[0]) + 1)
        if (values := self._mapped()) is not None:
            if self._checked:
                self._checked.check_at(indices)
            return np.asarray(values[indices])
        is_a_request_each = not (is_local(self.source.url) or self.is_cached)
        max_gap, size = _WORTH_SKIPPING if is_a_request_each else _NEAR, self.dtype.itemsize
        reads = list(coalesce(indices, indices + 1, max_gap // size, READ_BYTES // size))
        if len(reads) > 1:  # what the cache lacks is fetched concurrently
            load(joined(span for start, stop, _ in reads for span in self.spans(start, stop)))
        taken = np.empty(len(indices), self.dtype)
        for start, stop, places in reads:
            taken[places] = self.fetch(start, stop)[indices[places] - start]
        return taken

    def bisect_right(self, value: int, highest: int) -> int:
        """In values that rise from 0 to `highest`, the index of the first one that is larger than `value`."""
        if (values := self._mapped()) is not None:
            # A binary search ends between two neighbours that it has compared. If those are sound, the result is right
            # whatever damage it has passed on the way.
            index = int(values.searchsorted(value, "right"))
            self.read(max(index - 1, 0), min(index + 1, self.count))
            return index
        low, high, below, reach = 0, self.count, 0, _NEAR // self.dtype.itemsize
        for attempt in range(self.count.bit_length() + 4):
            # Each read may be a request. Interpolation usually finds the place at once, and halving bounds the worst.
            share = (value - below) / max(highest - below, 1) if attempt < 3 else 0.5
            guess = min(low + int(share * (high - low)), high - 1)
            start, stop = max(guess - reach, low), min(guess + reach, high)
            near = self.fetch(start, stop)
            if near[0] > value and start > low:
                high, highest = start + 1, int(near[0])
            elif near[-1] <= value and stop < high:
                low, below = stop, int(near[-1])
            else:
                break
        return start + int(near.searchsorted(value, "right"))

    def spans(self, start: int, stop: int) -> list[Span]:
        """The spans that a prefetcher must load for a range of values. A file that is not cached has none."""
        if not isinstance(self.source, CachedSource):
            return []
        size = self.dtype.itemsize
        return [Span(self.source, self.offset + start * size, self.offset + stop * size)]

    def _mapped(self) -> Array | None:
        if self._may_map:
            if (memory := map_file(self.source)) is not None:
                values = np.frombuffer(memory, self.dtype, self.count, self.offset)
                if isinstance(self.source, CheckedSource):
                    self._checked = CheckedMap(self.source, memory, self.offset, values)
                self._values = values  # last, since another thread may be about to read
            self._may_map = False
        return self._values


class HeldSegment(Segment):
    """A segment of values that are only in memory. It cannot be sent to another process."""

    def __init__(self, values: Array) -> None:
        super().__init__(Source("", 0), values.dtype, 0, len(values), mapped=False)
        self._values = values

    def fetch(self, start: int, stop: int) -> Array:
        return self.read(start, stop)


class _OnFirstUse(dict[int, T]):
    """Something for each segment of a column, by the segment's number, which is made when it is first needed."""

    def __init__(self, make: Callable[[int], T]) -> None:
        self._make = make

    def __missing__(self, number: int) -> T:
        return self.setdefault(number, self._make(number))


class Column:
    """Segments end to end, read as one array. `counts` gives their lengths, and `open_segment` opens one by number.

    Indices are not checked against the length: callers do that.
    """

    def __init__(self, counts: ArrayLike, dtype: DTypeLike, open_segment: Callable[[int], Segment]) -> None:
        self.dtype = np.dtype(dtype)
        self.offsets = offsets_of(counts)
        self.offset_list: list[int] = self.offsets.tolist()
        self.segments = segments = _OnFirstUse(open_segment)
        self.viewers = _OnFirstUse(lambda number: segments[number].viewer())

    @classmethod
    def of(cls, segments: list[Segment]) -> "Column":
        return cls([segment.count for segment in segments], segments[0].dtype, segments.__getitem__)

    def __len__(self) -> int:
        return self.offset_list[-1]

    def __getitem__(self, index: int) -> Any:
        number, local = self.find(index)
        return self.segments[number].read(local, local + 1)[0]

    def find(self, index: int) -> tuple[int, int]:
        """The number of the segment that holds `index`, and the index within that segment."""
        number = bisect_right(self.offset_list, index) - 1
        return number, index - self.offset_list[number]

    def read(self, start: int, stop: int) -> Array:
        parts = [segment.read(low, high) for segment, low, high in self._overlaps(start, stop)]
        return parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, self.dtype), *parts])

    def blocks(self, start: int = 0, stop: int | None = None) -> Iterator[Array]:
        for segment, low, high in self._overlaps(start, len(self) if stop is None else stop):
            yield from segment.blocks(low, high)

    def fetch(self, start: int, stop: int) -> Array:
        """Copy a range of values into memory."""
        return np.concatenate([np.empty(0, self.dtype), *self.blocks(start, stop)])

    def gather(self, starts: Array, stops: Array) -> Array:
        """Copy many ranges into memory, end to end in the given order. Ranges that lie close share a read."""
        size, lows, highs = self.dtype.itemsize, starts.tolist(), stops.tolist()
        parts = [np.empty(0, self.dtype)] * (len(starts) + 1)
        for start, stop, members in coalesce(starts, stops, _WORTH_SKIPPING // size, READ_BYTES // size):
            fetched = self.fetch(start, stop)
            for member in members.tolist():
                parts[member] = fetched[lows[member] - start : highs[member] - start]
        return np.concatenate(parts)

    def search(self, value: int, start: int = 0, stop: int | None = None) -> int:
        """In a column that rises from `start` to `stop`, the first index there that has this value or a larger one."""
        return bisect_left(self, value, start, stop)

    def take(self, indices: Array) -> Array:
        taken = np.empty(len(indices), self.dtype)
        for number, places in groups(self.offsets.searchsorted(indices, "right") - 1):
            taken[places] = self.segments[number].take(indices[places] - self.offset_list[number])
        return taken

    def spans(self, starts: Array, stops: Array) -> list[Span]:
        """The spans that a prefetcher must load for some ranges of values."""
        overlaps = (overlap for start, stop, _ in coalesce(starts, stops) for overlap in self._overlaps(start, stop))
        return [span for segment, low, high in overlaps for span in segment.spans(low, high)]

    def spans_at(self, indices: Array) -> list[Span]:
        return self.spans(indices, indices + 1)

    def window(self, start: int, length: int) -> Array:
        """Read `length` values from `start`. For a single window, `read` and `windows` take half as long again."""
        offsets = self.offset_list
        after = bisect_right(offsets, start)
        if start + length > offsets[after]:
            return self.read(start, start + length)
        local = start - offsets[after - 1]
        return self.segments[after - 1].read(local, local + length)

    def windows(self, starts: list[int], length: int) -> Array:
        """Read `length` values from each start, as the rows of a new array. A trainer spends its time in this loop."""
        is_remote = len(starts) >= _WORTH_ONE_LOOK_UP and self.segments[self.find(starts[0])[0]].is_cached
        if is_remote and (windows := self._cached_windows(np.array(starts), length)) is not None:
            return windows
        offsets, viewers, views = self.offset_list, self.viewers, []
        for start in starts:
            after = bisect_right(offsets, start)
            if start + length > offsets[after]:
                views.append(self.read(start, start + length).data)
            else:
                local = start - offsets[after - 1]
                views.append(viewers[after - 1](local, local + length))
        return np.frombuffer(bytearray().join(views), self.dtype).reshape(-1, length)

    def _cached_windows(self, starts: Array, length: int) -> Array | None:
        """The windows by one look-up in the cache, or None if any of them lies in a local file."""
        numbers = self.offsets.searchsorted(starts, "right") - 1
        distinct, places = np.unique(numbers, return_inverse=True)
        segments, size = [self.segments[number] for number in distinct.tolist()], self.dtype.itemsize
        sources = [segment.source for segment in segments if isinstance(segment.source, CachedSource)]
        if len(sources) < len(segments):
            return None
        offsets = np.array([segment.offset for segment in segments])[places] + (starts - self.offsets[numbers]) * size
        rows, is_found = read_ranges(sources, places, offsets, length * size)
        windows = rows.view(self.dtype)
        for place in np.flatnonzero(~is_found | (starts + length > self.offsets[numbers + 1])).tolist():
            windows[place] = self.window(starts.item(place), length)
        return windows

    def _overlaps(self, start: int, stop: int) -> Iterator[tuple[Segment, int, int]]:
        """Each segment that a range touches, with the part of the range that it holds."""
        while start < stop:
            number, local = self.find(start)
            count = min(stop, self.offset_list[number + 1]) - start
            yield self.segments[number], local, local + count
            start += count


class Ragged:
    """Rows of any length, from a column of values and a column with each row's end offset within its own shard."""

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
        """Copy a range of rows into memory. Gives their values, and the rows' offsets among those values."""
        offsets = self.offsets(start, stop)
        return self.values.fetch(int(offsets[0]), int(offsets[-1])), offsets - offsets[0]

    def row_blocks(self, start: int, stop: int, most_values: int, most_rows: int) -> Iterator[tuple[int, Array]]:
        """Cut a range of rows into blocks, and yield each block's first row and its `offsets`.

        Only a block of a single row can have more than `most_values`.
        """
        offsets, at = self.offsets(start, stop), 0
        while at < stop - start:
            fitting = int(offsets.searchsorted(offsets[at] + most_values, "right")) - 1 - at
            count = min(max(fitting, 1), most_rows)
            yield start + at, offsets[at : at + count + 1]
            at += count

    def row_at(self, position: int) -> int:
        """The row that holds the value at this position among all the values."""
        shard, local = self.values.find(position)
        values_in_shard = self.values.offset_list[shard + 1] - self.values.offset_list[shard]
        return self.ends.offset_list[shard] + self.ends.segments[shard].bisect_right(local, values_in_shard)

    def length_blocks(self) -> Iterator[Array]:
        """The lengths of all rows, a block at a time."""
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
