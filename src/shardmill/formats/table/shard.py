"""Writing and reading one shard."""

import contextlib
import struct
from collections.abc import Callable, Mapping
from typing import Any, BinaryIO, Self

import msgspec
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from shardmill.base.arrays import Array
from shardmill.base.heartbeat import heartbeat
from shardmill.formats.table.column import Segment
from shardmill.formats.table.digest import Digest, digest_rows, digest_values
from shardmill.formats.table.schema import HEADER_BYTES, Schema, Sha256
from shardmill.storage.array_files import array_name
from shardmill.storage.files import Source
from shardmill.storage.folder import Folder

SHARD_BYTES = 1 << 30


def npy_header(dtype: np.dtype[Any], count: int) -> bytes:
    """A `.npy` header of fixed size, so that it can be written last."""
    text = repr({"descr": dtype.base.str, "fortran_order": False, "shape": (count, *dtype.shape)})
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", HEADER_BYTES - 10) + text.encode().ljust(HEADER_BYTES - 11) + b"\n"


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


def digest_shard(schema: Schema, segment_of: Callable[[str], Segment]) -> dict[str, Digest]:
    digests = {}
    for name, field in schema.items():
        if field.ends:
            digests[name] = digest_rows(segment_of(name), segment_of(field.ends))
        elif field.digested:
            digests[name] = digest_values(segment_of(name))
    return digests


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
