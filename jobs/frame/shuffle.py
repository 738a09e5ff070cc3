"""The shuffle between two stages: many units emit records, and each unit of the next stage takes one partition of all.

Ray only schedules. A unit writes a *run*: its records in the order of their partitions, with each partition's offset.
That is one shard of a ragged table, whose rows are the partitions. The reader of a partition fetches its range of
every run. Where runs are many, neighbouring ones are first combined, each time into runs that cover fewer partitions,
so that no unit makes thousands of requests and none holds more than about a run.

The partitions depend on the data alone, and a partition's records keep the order in which they were emitted. The
result is therefore the same on any cluster.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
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
        """Make records from a column for each field. Any field but the first may be one value for all records."""
        columns = [np.asarray(fields[name]) for name in self.record.names or ()]
        records = np.empty(len(columns[0]), self.record)
        for name, column in zip(self.record.names or (), columns, strict=True):
            records[name] = column
        return records

    def write_run(self, folder: Folder, records: Array) -> list[Shard]:
        """Store a unit's records as a run. Put the result into the unit's receipt, where `shuffle` finds it."""
        keys = records[self.record.names[0]] if self.record.names else records
        return _write_run(folder, records, self.partition_of(np.ascontiguousarray(keys)))

    @property
    def identity(self) -> str:
        return repr(self)


@dataclass(frozen=True)
class ByHash(Partitioning):
    """Partitions by the top bits of a uniform hash, which is a uint64 or a string of bytes."""

    @classmethod
    def fitting(cls, record: np.dtype[Any], count: int) -> "ByHash":
        """Enough partitions for `count` records."""
        needed = -(-count // UNIT_RECORDS)
        power_of_two = 1 << max(needed - 1, 0).bit_length()
        return cls(record, partitions=power_of_two)

    def partition_of(self, keys: Array) -> Array:
        first_words = keys.view(">u8")[:: keys.itemsize // 8] if keys.dtype.kind == "S" else keys
        return np.asarray(((first_words >> 32) * self.partitions) >> 32)


@dataclass(frozen=True)
class ByPosition(Partitioning):
    """Partitions by ranges of row numbers, to bring results back into the order of a table."""

    rows: int
    step: int

    @classmethod
    def fitting(cls, record: np.dtype[Any], rows: int, values_in_all: int = 0) -> "ByPosition":
        """Enough partitions for so many rows. Give `values_in_all` if a reader holds several values for a row."""
        step = max(UNIT_RECORDS * rows // max(values_in_all, rows, 1), 1)
        return cls(record, partitions=-(-rows // step), rows=rows, step=step)

    def partition_of(self, keys: Array) -> Array:
        return keys // self.step

    def rows_of(self, partition: int) -> tuple[int, int]:
        return partition * self.step, min((partition + 1) * self.step, self.rows)


@dataclass(frozen=True)
class ByRange(Partitioning):
    """Partitions by ranges of a key of bytes, to sort by it. Each splitter is the least key of a later partition."""

    splitters: tuple[bytes, ...]

    def partition_of(self, keys: Array) -> Array:
        return np.array(self.splitters, keys.dtype).searchsorted(keys, "right")


class RunWriter:
    """Writes a unit's records as they come, in runs of bounded size: `add` some, and then `finish`."""

    def __init__(self, folder: Folder, partitioning: Partitioning) -> None:
        self._folder, self._partitioning = folder, partitioning
        self._held: list[Array] = []
        self._runs: list[Shard] = []

    def add(self, **fields: ArrayLike) -> None:
        """Add records, given as to `Partitioning.records`."""
        self._held.append(self._partitioning.records(**fields))
        if sum(map(len, self._held)) >= UNIT_RECORDS:
            self._write()

    def finish(self) -> list[Shard]:
        if self._held:
            self._write()
        return self._runs

    def _write(self) -> None:
        records, self._held = join_records(self._held), []
        self._runs += self._partitioning.write_run(self._folder, records)


def join_records(parts: Sequence[Array]) -> Array:
    """Concatenate arrays of one type of record. As bytes, since NumPy would copy them field by field."""
    return np.concatenate([np.ascontiguousarray(part).view(np.uint8) for part in parts]).view(parts[0].dtype)


@dataclass(frozen=True)
class RowRange:
    """A unit that reads some rows of a table."""

    start: int
    stop: int
    size: int

    def __str__(self) -> str:
        return f"rows {self.start:,} to {self.stop:,}"


def row_ranges(rows: int, bytes_each: int, records_each: float = 1) -> list[RowRange]:
    """Cut a table's rows into units that each emit about one run."""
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
        """A hash of the runs, for the settings of the stage that reads them."""
        return hash_json([self.partitioning.identity, self.runs])

    @property
    def count(self) -> int:
        return sum(map(_count_in, self.runs))

    @property
    def most_runs_in_a_partition(self) -> int:
        changes = np.zeros(self.partitioning.partitions + 1, np.int64)
        for run in self.runs:
            changes[run.first_partition] += 1
            changes[run.first_partition + run.rows] -= 1
        return int(changes.cumsum().max())

    @property
    def size(self) -> int:
        """The bytes that the runs take on the disk."""
        return sum(run.size for run in self.runs)

    def units(self) -> list[Partition]:
        size = self.count * self.partitioning.record.itemsize // max(self.partitioning.partitions, 1)
        return [Partition(number, size) for number in range(self.partitioning.partitions)]

    def read(self, partition: Numbered) -> Array:
        """All records of a partition, in the order in which they were emitted."""
        return self.read_between(partition.number, partition.number + 1)[0]

    def blocks(self, partition: Numbered) -> Iterator[Array]:
        """What `read` gives, in several blocks, for a partition that can be far larger than the others."""
        return (records for records, _ in self.blocks_between(partition.number, partition.number + 1, _unit_bytes()))

    def read_rows(self, start: int, stop: int) -> Array:
        """The records of a range of row numbers, in no particular order. The partitioning must be `ByPosition`."""
        first, last = self.partitioning.partition_of(np.array([start, stop - 1])).tolist()
        records, _ = self.read_between(first, last + 1)
        rows = records[(records.dtype.names or ("",))[0]]
        return np.asarray(records[(rows >= start) & (rows < stop)])

    def read_between(self, first: int, stop: int) -> tuple[Array, Array]:
        """The records of some partitions, run after run, and the partition of each."""
        nothing = np.empty(0, self.partitioning.record), np.empty(0, np.uint32)
        return next(self.blocks_between(first, stop, math.inf), nothing)

    def blocks_between(self, first: int, stop: int, block_bytes: float) -> Iterator[tuple[Array, Array]]:
        """The same in blocks, each of which ends with the run that brings it to `block_bytes`."""
        folder, record = self.folder, self.partitioning.record
        runs = [run for run in self.runs if run.first_partition < stop and first < run.first_partition + run.rows]
        with ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
            map_: Callable[..., Iterator[Any]] = map if folder.is_local else pool.map
            pieces = [piece for piece in map_(partial(_piece_of, folder, first, stop), runs) if piece.count]
            for group in _groups_of(pieces, block_bytes / record.itemsize):
                yield (
                    join_records(list(map_(partial(_read_run, folder, record), group))),
                    np.concatenate([piece.partitions for piece in group]),
                )


def shuffle(
    build: Build, label: str, partitioning: Partitioning, receipts: Iterable[Receipt], name: str = "runs"
) -> Shuffled:
    """Take the runs that a stage has written under a name, and combine them until each partition lies in few."""
    shuffled = Shuffled(build.folder, partitioning, list(shards_in(receipts, name)))
    tiles = [_Tile(first=0, stop=partitioning.partitions, first_run=0, stop_run=len(shuffled.runs))]
    round_, groups = 0, len(shuffled.runs)
    while min(shuffled.most_runs_in_a_partition, groups) > MOST_RUNS:  # a partition with a hot key keeps more runs
        round_, groups = round_ + 1, -(-groups // RUNS_COMBINED)
        shuffled, tiles = _combine(build, f"combine {label}, round {round_}", shuffled, tiles)
    return shuffled


@dataclass(frozen=True)
class _Tile:
    """Some neighbouring partitions of some neighbouring runs. As a unit, a tile is combined into one run.

    One that is far larger than the others, as with a key that most records have, gives several.
    """

    first: int
    stop: int
    first_run: int
    stop_run: int
    size: int = 0

    def __str__(self) -> str:
        return f"partitions {self.first:,} to {self.stop:,} of runs {self.first_run:,} to {self.stop_run:,}"


def _combine_tile(whole: Shuffled, tile: _Tile) -> Receipt:
    group = Shuffled(whole.folder, whole.partitioning, whole.runs[tile.first_run : tile.stop_run])
    blocks = group.blocks_between(tile.first, tile.stop, 2 * _unit_bytes())
    return Receipt({"runs": [run for block in blocks for run in _write_run(whole.folder, *block)]})


def _combine(build: Build, label: str, shuffled: Shuffled, tiles: list[_Tile]) -> tuple[Shuffled, list[_Tile]]:
    """Run one round of combining. Gives the new runs, and a tile for each range of partitions that they cover."""
    bands = [band for tile in tiles for band in _divide(tile, shuffled)]
    units = [unit for band in bands for unit in band]
    receipts = iter(list(build.receipts(label, partial(_combine_tile, shuffled), units, shuffled.identity)))
    runs: list[Shard] = []
    new_tiles = []
    for band in bands:
        first_run = len(runs)
        for _ in band:
            runs += next(receipts).shards["runs"]
        new_tiles.append(_Tile(band[0].first, band[0].stop, first_run, len(runs)))
    return Shuffled(shuffled.folder, shuffled.partitioning, runs), new_tiles


def _divide(tile: _Tile, shuffled: Shuffled) -> list[list[_Tile]]:
    """Cut a tile's partitions into ranges, the *bands*, and give each band a unit for each group of runs."""
    groups = list(ranges(tile.first_run, tile.stop_run, RUNS_COMBINED))
    if not groups:
        return []
    counts = [sum(map(_count_in, shuffled.runs[first:stop])) for first, stop in groups]
    record_bytes, partitions = shuffled.partitioning.record.itemsize, tile.stop - tile.first
    largest_group_bytes = max(counts) * max(record_bytes, _USUAL_RECORD_BYTES)
    band_count = min(-(-largest_group_bytes // _unit_bytes()), partitions)
    cuts = [tile.first + partitions * number // band_count for number in range(band_count + 1)]
    sizes = [count * record_bytes // band_count for count in counts]
    return [
        [_Tile(first, stop, *group, size) for group, size in zip(groups, sizes, strict=True)]
        for first, stop in pairwise(cuts)
    ]


def _unit_bytes() -> int:
    return UNIT_RECORDS * _USUAL_RECORD_BYTES


def _count_in(run: Shard) -> int:
    return run.files["records"][1]


def _write_run(folder: Folder, records: Array, partitions: Array) -> list[Shard]:
    """Write a run that covers the partitions from the records' lowest to their highest. No records give no run."""
    if not len(records):
        return []
    first = int(partitions.min())
    within = partitions - first
    within = within.astype(np.min_scalar_type(within.max()))  # NumPy sorts 16 bits or fewer in linear time
    schema = {"records": Field("|u1", records.itemsize, "ends"), "ends": INT64}
    in_order = records.take(np.argsort(within, kind="stable"))
    [run] = write_shards(folder, schema, {"records": in_order.view(np.uint8), "ends": np.bincount(within)})
    run.first_partition = first
    return [run]


@dataclass(frozen=True)
class _Piece:
    """Where some neighbouring partitions lie in one run."""

    run: Shard
    first_partition: int
    offsets: Array

    @property
    def count(self) -> int:
        return int(self.offsets[-1] - self.offsets[0])

    @property
    def partitions(self) -> Array:
        """The partition of each record."""
        return np.repeat(
            np.arange(len(self.offsets) - 1, dtype=np.uint32) + self.first_partition, np.diff(self.offsets)
        )


def _piece_of(folder: Folder, first: int, stop: int, run: Shard) -> _Piece:
    heartbeat.beat()
    low, high = max(first - run.first_partition, 0), min(stop - run.first_partition, run.rows)
    offsets = run.segment(folder, "ends", np.int64).read(max(low - 1, 0), high)
    return _Piece(run, run.first_partition + low, offsets if low else np.concatenate([[0], offsets]))


def _groups_of(pieces: list[_Piece], records: float) -> Iterator[list[_Piece]]:
    """Neighbouring pieces in groups, each of which ends with the piece that brings it to so many records."""
    first = held = 0
    for stop, piece in enumerate(pieces, start=1):
        held += piece.count
        if held >= records or stop == len(pieces):
            yield pieces[first:stop]
            first, held = stop, 0


def _read_run(folder: Folder, record: np.dtype[Any], piece: _Piece) -> Array:
    heartbeat.beat()
    return piece.run.segment(folder, "records", record).read(int(piece.offsets[0]), int(piece.offsets[-1]))
