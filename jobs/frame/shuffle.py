"""The shuffle between two stages: many units emit records, and each unit of the next stage takes one partition of all.

Ray only schedules. A unit writes a *run*: its records in the order of their partitions, with each partition's offset.
That is one shard of a ragged table, whose rows are the partitions. The reader of a partition fetches its range of
every run. Where runs are many, neighbouring ones are first combined, each time into runs that cover fewer partitions,
so that no unit makes thousands of requests and none holds more than about a run.

The partitions depend on the data alone, and a partition's records keep the order in which they were emitted. The
result is therefore the same on any cluster.
"""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from shardmill.base.arrays import Array, ranges
from shardmill.base.heartbeat import heartbeat
from shardmill.formats.table import INT64, Field, Shard, write_shards
from shardmill.formats.table.digest import hash_json
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.stage import Receipt, shards_in
from shardmill.storage.folder import Folder

UNIT_RECORDS = 1 << 21  # about what one unit emits or takes. A worker holds a few copies of them
MOST_RUNS = 512  # that the reader of a partition may have to visit
RUNS_COMBINED = 64
_PARALLEL_REQUESTS = 16
_USUAL_RECORD_BYTES = 32


@dataclass(frozen=True)
class Partitioning:
    """What the two sides of a shuffle agree on. The first field of a record decides its partition."""

    record: np.dtype[Any]
    partitions: int

    def partition_of(self, keys: Array) -> Array:
        raise NotImplementedError

    def records(self, **fields: ArrayLike) -> Array:
        """From a column for each field. Any but the first may be one value for all."""
        columns = [np.asarray(fields[name]) for name in self.record.names or ()]
        records = np.empty(len(columns[0]), self.record)
        for name, column in zip(self.record.names or (), columns, strict=True):
            records[name] = column
        return records

    def write_run(self, folder: Folder, records: Array) -> list[Shard]:
        keys = records[self.record.names[0]] if self.record.names else records
        return _write_run(folder, records, self.partition_of(np.ascontiguousarray(keys)))

    @property
    def identity(self) -> str:
        return repr(self)


@dataclass(frozen=True)
class ByHash(Partitioning):
    """By the top bits of a uniform hash, which is a uint64 or a string of bytes."""

    @classmethod
    def fitting(cls, record: np.dtype[Any], count: int) -> "ByHash":
        needed = -(-count // UNIT_RECORDS)
        power_of_two = 1 << max(needed - 1, 0).bit_length()
        return cls(record, partitions=power_of_two)

    def partition_of(self, keys: Array) -> Array:
        first_words = keys.view(">u8")[:: keys.itemsize // 8] if keys.dtype.kind == "S" else keys
        return np.asarray(((first_words >> 32) * self.partitions) >> 32)


@dataclass(frozen=True)
class ByPosition(Partitioning):
    """By stretches of row numbers, to bring results back into the order of a table."""

    rows: int
    step: int

    @classmethod
    def fitting(cls, record: np.dtype[Any], rows: int, values_in_all: int = 0) -> "ByPosition":
        """`values_in_all` is for a reader that holds more than one value for each row."""
        step = max(UNIT_RECORDS * rows // max(values_in_all, rows, 1), 1)
        return cls(record, partitions=-(-rows // step), rows=rows, step=step)

    def partition_of(self, keys: Array) -> Array:
        return keys // self.step

    def rows_of(self, partition: int) -> tuple[int, int]:
        return partition * self.step, min((partition + 1) * self.step, self.rows)


@dataclass(frozen=True)
class ByRange(Partitioning):
    """By ranges of a key of bytes, to sort by it. A sample of the keys gives the first one of each later partition."""

    splitters: tuple[bytes, ...]

    def partition_of(self, keys: Array) -> Array:
        return np.array(self.splitters, keys.dtype).searchsorted(keys, "right")


@dataclass(frozen=True)
class RowRange:
    """A unit that reads some rows of a table."""

    start: int
    stop: int
    size: int

    def __str__(self) -> str:
        return f"rows {self.start:,} to {self.stop:,}"


def row_ranges(rows: int, bytes_each: int, records_each: float = 1) -> list[RowRange]:
    """Units that each emit about one run."""
    step = max(int(UNIT_RECORDS / records_each), 1)
    return [RowRange(start, stop, (stop - start) * bytes_each) for start, stop in ranges(0, rows, step)]


@dataclass(frozen=True)
class Partition:
    """A unit that takes one partition."""

    number: int
    size: int

    def __str__(self) -> str:
        return f"partition {self.number:,}"


class Numbered(Protocol):
    """Any unit that takes the partition of its number."""

    @property
    def number(self) -> int: ...


@dataclass(frozen=True)
class Shuffled:
    """The runs of a finished stage, ready to be read by partition."""

    folder: Folder
    partitioning: Partitioning
    runs: list[Shard]

    @property
    def identity(self) -> str:
        """For the settings of the stage that reads it."""
        return hash_json([self.partitioning.identity, self.runs])

    @property
    def count(self) -> int:
        return sum(map(_count_in, self.runs))

    @property
    def most_runs_in_a_partition(self) -> int:
        changes = np.zeros(self.partitioning.partitions + 1, np.int64)
        for run in self.runs:
            changes[run.first_row] += 1
            changes[run.first_row + run.rows] -= 1
        return int(changes.cumsum().max())

    @property
    def size(self) -> int:
        """Its bytes on the disk."""
        return sum(run.size for run in self.runs)

    def units(self) -> list[Partition]:
        size = self.count * self.partitioning.record.itemsize // max(self.partitioning.partitions, 1)
        return [Partition(number, size) for number in range(self.partitioning.partitions)]

    def read(self, partition: Numbered) -> Array:
        return self.read_between(partition.number, partition.number + 1)[0]

    def blocks(self, partition: Numbered) -> Iterator[Array]:
        """The same in several pieces, for a partition that can be far larger than the others."""
        held: list[Array] = []
        for records, _ in self._parts(partition.number, partition.number + 1):
            heartbeat.beat()
            held.append(records)
            if sum(part.nbytes for part in held) >= UNIT_RECORDS * _USUAL_RECORD_BYTES:
                yield np.concatenate(held)
                held = []
        if sum(map(len, held)):
            yield np.concatenate(held)

    def read_between(self, first: int, stop: int) -> tuple[Array, Array]:
        """The records of some partitions, run after run, and the partition of each."""
        nothing = np.empty(0, self.partitioning.record), np.empty(0, np.uint32)
        parts = [nothing, *self._parts(first, stop)]
        return np.concatenate([records for records, _ in parts]), np.concatenate([numbers for _, numbers in parts])

    def _parts(self, first: int, stop: int) -> Iterator[tuple[Array, Array]]:
        read = partial(_read_run, self.folder, self.partitioning.record, first, stop)
        runs = [run for run in self.runs if run.first_row < stop and first < run.first_row + run.rows]
        if self.folder.is_local:
            yield from map(read, runs)
            return
        with ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
            for low, high in ranges(0, len(runs), _PARALLEL_REQUESTS):
                yield from pool.map(read, runs[low:high])


def shuffle(
    build: Build, label: str, partitioning: Partitioning, receipts: Iterable[Receipt], name: str = "runs"
) -> Shuffled:
    """Take the runs that a stage has written under a name, and combine them until each partition lies in few."""
    shuffled = Shuffled(build.folder, partitioning, list(shards_in(receipts, name)))
    spans = [_Span(first=0, stop=partitioning.partitions, first_run=0, stop_run=len(shuffled.runs))]
    round_ = 0
    while shuffled.most_runs_in_a_partition > MOST_RUNS:
        round_ += 1
        shuffled, spans = _combine(build, f"combine {label}, round {round_}", shuffled, spans)
    return shuffled


@dataclass(frozen=True)
class _Span:
    """Some neighbouring partitions, in some neighbouring runs."""

    first: int
    stop: int
    first_run: int
    stop_run: int
    size: int = 0

    def __str__(self) -> str:
        return f"partitions {self.first:,} to {self.stop:,} of runs {self.first_run:,} to {self.stop_run:,}"


@dataclass
class _CombineWork:
    shuffled: Shuffled

    def __call__(self, span: _Span) -> Receipt:
        whole = self.shuffled
        group = Shuffled(whole.folder, whole.partitioning, whole.runs[span.first_run : span.stop_run])
        return Receipt({"runs": _write_run(whole.folder, *group.read_between(span.first, span.stop))})


def _combine(build: Build, label: str, shuffled: Shuffled, spans: list[_Span]) -> tuple[Shuffled, list[_Span]]:
    """One round. It gives the new runs, and which of them hold each stretch of partitions."""
    stretches = [stretch for span in spans for stretch in _divide(span, shuffled)]
    units = [unit for stretch in stretches for unit in stretch]
    receipts = iter(list(build.receipts(label, _CombineWork(shuffled), units, shuffled.identity)))
    runs: list[Shard] = []
    new_spans = []
    for stretch in stretches:
        first_run = len(runs)
        for _ in stretch:
            runs += next(receipts).shards["runs"]
        new_spans.append(_Span(stretch[0].first, stretch[0].stop, first_run, len(runs)))
    return Shuffled(shuffled.folder, shuffled.partitioning, runs), new_spans


def _divide(span: _Span, shuffled: Shuffled) -> list[list[_Span]]:
    """Cut a span's partitions into stretches, and give each stretch a unit for every group of runs."""
    groups = list(ranges(span.first_run, span.stop_run, RUNS_COMBINED))
    if not groups:
        return []
    counts = [sum(map(_count_in, shuffled.runs[first:stop])) for first, stop in groups]
    record_bytes, partitions = shuffled.partitioning.record.itemsize, span.stop - span.first
    largest_group_bytes = max(counts) * max(record_bytes, _USUAL_RECORD_BYTES)
    unit_bytes = UNIT_RECORDS * _USUAL_RECORD_BYTES
    stretches = min(-(-largest_group_bytes // unit_bytes), partitions)
    cuts = [span.first + partitions * number // stretches for number in range(stretches + 1)]
    sizes = [count * record_bytes // stretches for count in counts]
    return [
        [_Span(first, stop, *group, size) for group, size in zip(groups, sizes, strict=True)]
        for first, stop in pairwise(cuts)
    ]


def _count_in(run: Shard) -> int:
    return run.files["records"][1]


def _write_run(folder: Folder, records: Array, partitions: Array) -> list[Shard]:
    """It covers the partitions from its first record's to its last's. No records give no run."""
    if not len(records):
        return []
    first = int(partitions.min())
    within = partitions - first
    within = within.astype(np.min_scalar_type(within.max()))  # NumPy sorts 16 bits or fewer in linear time
    schema = {"records": Field("|u1", records.itemsize, "ends"), "ends": INT64}
    in_order = records[np.argsort(within, kind="stable")]
    [run] = write_shards(folder, schema, {"records": in_order.view(np.uint8), "ends": np.bincount(within)})
    run.first_row = first
    return [run]


def _read_run(folder: Folder, record: np.dtype[Any], first: int, stop: int, run: Shard) -> tuple[Array, Array]:
    low, high = max(first - run.first_row, 0), min(stop - run.first_row, run.rows)
    offsets = run.segment(folder, "ends", np.int64).read(max(low - 1, 0), high)
    if low == 0:
        offsets = np.concatenate([[0], offsets])
    partitions = np.repeat(np.arange(low, high, dtype=np.uint32) + run.first_row, np.diff(offsets))
    if not len(partitions):
        return np.empty(0, record), partitions
    return run.segment(folder, "records", record).read(int(offsets[0]), int(offsets[-1])), partitions
