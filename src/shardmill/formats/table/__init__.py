"""The one stored structure: a table of named columns, cut into shards, one `.npy` file for each column of a shard.

A column has one value for each row, or is ragged: it then names the column that holds its rows' ends.
Files are named by their SHA-256, so writing the same shard twice, or at once, is harmless.
"""

import contextlib
import hashlib
import io
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Annotated, Any, BinaryIO, Self

import msgspec
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from shardmill.base.arrays import Array, Lazy
from shardmill.base.errors import DataError
from shardmill.base.heartbeat import heartbeat
from shardmill.formats.table.column import Column, Ragged, Segment
from shardmill.formats.table.digest import Digest, digest_rows, digest_values
from shardmill.storage.array_files import array_name
from shardmill.storage.files import Source
from shardmill.storage.folder import Folder

HEADER_BYTES = 128
SHARD_BYTES = 1 << 30
PLAIN_NAME = r"\A[^./\\\x00-\x1f][^/\\\x00-\x1f]{0,199}\Z"

PlainName = Annotated[str, msgspec.Meta(pattern=PLAIN_NAME)]
Sha256 = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
Name = Annotated[str, msgspec.Meta(pattern=r"\A[a-z_]{1,40}\Z")]


def npy_header(dtype: np.dtype[Any], count: int) -> bytes:
    """A `.npy` header of fixed size, so that it can be written last."""
    text = repr({"descr": dtype.base.str, "fortran_order": False, "shape": (count, *dtype.shape)})
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", HEADER_BYTES - 10) + text.encode().ljust(HEADER_BYTES - 11) + b"\n"


class File(msgspec.Struct, frozen=True):
    sha256: Sha256
    size: Count


class Field(msgspec.Struct, frozen=True, omit_defaults=True):
    """The type of one column."""

    dtype: Annotated[str, msgspec.Meta(pattern=r"\A(\|[biu]1|<[iuf][248]|\|S16)\Z")]
    width: Annotated[int, msgspec.Meta(ge=0, le=2**24)] = 0  # 0 for scalars
    ends: Name | None = None
    digested: bool = False  # for a column of plain numbers; a ragged one always has a digest

    def __post_init__(self) -> None:
        if self.digested and (self.width or self.ends or self.type.itemsize > 8):
            raise ValueError("a column is marked as digested, and holds no plain numbers")

    @property
    def has_digest(self) -> bool:
        return self.digested or self.ends is not None

    @property
    def type(self) -> np.dtype[Any]:
        return np.dtype((self.dtype, (self.width,))) if self.width else np.dtype(self.dtype)

    def file_size(self, count: int) -> int:
        return HEADER_BYTES + count * self.type.itemsize


INT64 = Field("<i8")
Schema = dict[Name, Field]


class Shard(msgspec.Struct, array_like=True):
    rows: int
    files: dict[str, tuple[Sha256, int, int]]  # column: its file's hash, number of values and size
    digests: dict[str, Digest]
    first_row: int = 0  # what to add to the `origin` column; the merge sets it

    @property
    def size(self) -> int:
        return sum(size for _, _, size in self.files.values())

    def segment(self, folder: Folder, name: str, dtype: DTypeLike) -> Segment:
        sha256, count, size = self.files[name]
        return Segment(Source(folder / array_name(sha256), size), dtype, HEADER_BYTES, count, mapped=False)

    def is_among(self, sizes: dict[str, int]) -> bool:
        return all(sizes.get(array_name(sha256)) == size for sha256, _, size in self.files.values())


class Table(msgspec.Struct):
    """A table as the manifest describes it. The list of its shards, which can be long, is in a file."""

    rows: Count
    columns: Schema
    counts: dict[Name, Count]
    digests: dict[Name, Digest]
    shards: File
    # How many of the first shards are flat files. None in version 1, where all are, and their list too.
    flat_shards: Count | None = None

    def __post_init__(self) -> None:
        with_digest = {name for name, field in self.columns.items() if field.has_digest}
        if set(self.counts) != set(self.columns) or set(self.digests) != with_digest:
            raise ValueError("a table's counts and digests do not match its columns")
        if any(field.ends and self.columns.get(field.ends) != INT64 for field in self.columns.values()):
            raise ValueError("a ragged column has no ends")

    @property
    def list_name(self) -> str:
        return array_name(self.shards.sha256, flat=self.flat_shards is None)


def digest_shard(schema: Schema, segment_of: Callable[[str], Segment]) -> dict[str, Digest]:
    digests = {}
    for name, field in schema.items():
        if field.ends:
            digests[name] = digest_rows(segment_of(name), segment_of(field.ends))
        elif field.digested:
            digests[name] = digest_values(segment_of(name))
    return digests


def _shard_list_type(schema: Schema) -> np.dtype[Any]:
    files = [entry for name in sorted(schema) for entry in ((name, "S64"), (f"{name}_count", "<i8"))]
    return np.dtype([("rows", "<i8"), ("first_row", "<i8"), *files])


def _encode_list(shards: Array) -> tuple[bytes, File]:
    np.save(buffer := io.BytesIO(), shards)
    return buffer.getvalue(), File(hashlib.sha256(buffer.getbuffer()).hexdigest(), buffer.tell())


class ShardWriter:
    """Streams rows into shards. As a context manager it leaves no half-written file behind."""

    def __init__(self, folder: Folder, schema: Schema, shard_bytes: int = SHARD_BYTES) -> None:
        self._folder, self._schema, self._shard_bytes = folder, schema, shard_bytes
        self._types = {name: field.type for name, field in schema.items()}
        self._last_ends = {field.ends: 0 for field in schema.values() if field.ends}
        self._row_column = next(name for name, field in schema.items() if not field.ends)
        self._files: dict[str, BinaryIO] = {}
        self._scratches = contextlib.ExitStack()
        self._shards: list[Shard] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for file in self._files.values():
            with contextlib.suppress(OSError):  # a full disk fails the flush too; the first error is on its way
                file.close()
        self._scratches.close()

    def append(self, columns: Mapping[str, ArrayLike]) -> None:
        """Add rows; ends are given as lengths. A long row's values may come first, in calls of their own."""
        heartbeat.beat()
        if not self._files:
            for name in self._schema:
                scratch = self._scratches.enter_context(self._folder.scratch())
                self._files[name] = open(scratch.path, "wb")  # noqa: SIM115
                self._files[name].write(bytes(HEADER_BYTES))
        for name, given in columns.items():
            values = np.ascontiguousarray(given, self._types[name].base)
            if name in self._last_ends and len(values):
                values = values.cumsum() + self._last_ends[name]
                self._last_ends[name] = values[-1]
            self._files[name].write(values.data)
        if self._row_column in columns and sum(file.tell() for file in self._files.values()) >= self._shard_bytes:
            self._publish()

    def finish(self) -> list[Shard]:
        if self._files:
            self._publish()
        return self._shards

    def _close(self, name: str) -> Segment:
        file, dtype = self._files[name], self._types[name]
        size = file.tell()
        count = (size - HEADER_BYTES) // dtype.itemsize
        file.seek(0)
        file.write(npy_header(dtype, count))
        file.close()
        return Segment(Source(file.name, size), dtype, HEADER_BYTES, count)

    def _publish(self) -> None:
        segments = {name: self._close(name) for name in self._files}
        if rows := segments[self._row_column].count:
            with self._folder.syncing([file.name for file in self._files.values()]):
                files = {name: (s.source.sha256(), s.count, s.source.size) for name, s in segments.items()}
                digests = digest_shard(self._schema, segments.__getitem__)
            for name, file in self._files.items():
                self._folder.publish(file.name, array_name(files[name][0]), durable=False)
            self._shards.append(Shard(rows, files, digests))
        self.__exit__()
        self._files, self._last_ends = {}, dict.fromkeys(self._last_ends, 0)


def write_shards(folder: Folder, schema: Schema, columns: Mapping[str, ArrayLike]) -> list[Shard]:
    with ShardWriter(folder, schema) as writer:
        writer.append(columns)
        return writer.finish()


def read_shard(folder: Folder, schema: Schema, shard: Shard) -> dict[str, Array]:
    segments = {name: shard.segment(folder, name, field.type) for name, field in schema.items()}
    return {name: segment.read(0, segment.count) for name, segment in segments.items()}


class TableBuilder:
    """Lists shards, after those of `before`. No data is copied: their order is the merge.

    It keeps only each shard's entry in the list, since a driver adds hundreds of thousands.
    """

    def __init__(self, folder: Folder, schema: Schema, before: Table | None = None) -> None:
        self._folder, self._schema, self._entry_type = folder, schema, _shard_list_type(schema)
        self._entries, self._flat_shards = bytearray(), 0
        self._digests = {name: Digest() for name, field in schema.items() if field.has_digest}
        if before:
            earlier = TableReader(folder, before)
            self._entries += earlier.shards.tobytes()
            self._flat_shards, self._digests = earlier.flat_shards, before.digests

    def add(self, shards: Iterable[Shard]) -> None:
        for shard in shards:
            files = (part for name in sorted(self._schema) for part in shard.files[name][:2])
            self._entries += np.array((shard.rows, shard.first_row, *files), self._entry_type).tobytes()
            self._digests = {name: digest + shard.digests[name] for name, digest in self._digests.items()}

    def write(self) -> Table:
        listed = np.frombuffer(self._entries, self._entry_type)
        data, file = _encode_list(listed)
        self._folder.write(array_name(file.sha256), data)
        counts = {name: int(listed[f"{name}_count"].sum()) for name in self._schema}
        return Table(int(listed["rows"].sum()), self._schema, counts, self._digests, file, self._flat_shards)


def write_table(folder: Folder, schema: Schema, shards: Iterable[Shard], before: Table | None = None) -> Table:
    builder = TableBuilder(folder, schema, before)
    builder.add(shards)
    return builder.write()


class TableReader(Lazy):
    def __init__(self, folder: Folder, table: Table) -> None:
        self.folder, self.table = folder, table

    def __len__(self) -> int:
        return self.table.rows

    @cached_property
    def shards(self) -> Array:
        return self._read_list()

    def first_shards(self, earlier_list: File) -> Array | None:
        """The shards that an earlier list named, if this table is that one or has only grown since. Else None."""
        added, remainder = divmod(self.table.shards.size - earlier_list.size, self.shards.itemsize)
        if remainder or not 0 <= added <= len(self.shards):
            return None
        first = self.shards[: len(self.shards) - added]
        return first if _encode_list(first)[1] == earlier_list else None

    def _read_list(self) -> Array:
        file = self.table.shards
        url = self.folder / self.table.list_name
        data = self.folder.source(self.table.list_name, file.size).read(0, file.size)
        if hashlib.sha256(data).hexdigest() != file.sha256:
            raise DataError(f"{url} is damaged: its SHA-256 is not the one in the manifest.")
        shards: Array = np.load(io.BytesIO(data), allow_pickle=False)
        if (
            shards.dtype != _shard_list_type(self.table.columns)
            or shards["rows"].sum() != self.table.rows
            or any(shards[name].tobytes().strip(b"0123456789abcdef") for name in self.table.columns)
            or any(shards[f"{name}_count"].sum() != count for name, count in self.table.counts.items())
        ):
            raise DataError(f"{url} is not the list of shards that {self.folder / 'manifest.json'} describes.")
        return shards

    @property
    def flat_shards(self) -> int:
        return len(self.shards) if self.table.flat_shards is None else self.table.flat_shards

    def segment(self, name: str, shard: int) -> Segment:
        field, entry = self.table.columns[name], self.shards[shard]
        count = int(entry[f"{name}_count"])
        file_name = array_name(entry[name].decode(), flat=shard < self.flat_shards)
        return Segment(self.folder.source(file_name, field.file_size(count)), field.type, HEADER_BYTES, count)

    def shard(self, number: int) -> Shard:
        """Enough to read one again. It has no digests, and must not be flat."""
        entry, files = self.shards[number], {}
        for name, field in self.table.columns.items():
            count = int(entry[f"{name}_count"])
            files[name] = entry[name].decode(), count, field.file_size(count)
        return Shard(int(entry["rows"]), files, digests={})

    def whole(self, name: str, shard: int) -> Array:
        """One column of one shard, read without mapping it."""
        segment = self.segment(name, shard)
        return np.concatenate([np.empty(0, segment.dtype), *segment.blocks()])

    def column(self, name: str) -> Column:
        dtype = self.table.columns[name].type
        return Column(self.shards[f"{name}_count"], dtype, lambda shard: self.segment(name, shard))

    def ragged(self, name: str) -> Ragged:
        return Ragged(self.column(name), self.column(str(self.table.columns[name].ends)))

    def files(self) -> Iterator[tuple[str, File]]:
        yield self.table.list_name, self.table.shards
        flat_shards = self.flat_shards
        for name, field in self.table.columns.items():
            size, counts = field.type.itemsize, self.shards[f"{name}_count"].tolist()
            for shard, sha256 in enumerate(map(bytes.decode, self.shards[name])):
                yield array_name(sha256, flat=shard < flat_shards), File(sha256, HEADER_BYTES + counts[shard] * size)
