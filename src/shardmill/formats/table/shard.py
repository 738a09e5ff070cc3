"""A shard: some rows of a table, as one `.npy` file for each column and one file with the checksums of them all."""

import contextlib
import hashlib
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
from shardmill.formats.table.schema import HEADER_BYTES, File, Schema, Sha256
from shardmill.storage.array_files import StoredArrays, array_name
from shardmill.storage.checksums import CHECKSUM, Checksums, block_count, check_file, hash_file
from shardmill.storage.files import Source
from shardmill.storage.folder import Folder

SHARD_BYTES = 1 << 30


def npy_header(dtype: np.dtype[Any], count: int) -> bytes:
    """A `.npy` header of fixed size, so that it can be written last."""
    text = repr({"descr": dtype.base.str, "fortran_order": False, "shape": (count, *dtype.shape)})
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", HEADER_BYTES - 10) + text.encode().ljust(HEADER_BYTES - 11) + b"\n"


class Shard(msgspec.Struct, array_like=True, omit_defaults=True):
    """A shard that has been written, as a worker reports it and as a `TableBuilder` takes it."""

    rows: int
    files: dict[str, tuple[Sha256, int, int]]  # by column: its file's hash, its number of values and its size
    digests: dict[str, Digest]
    checksums: str = ""  # the SHA-256 of its checksum file. Shards from before version 3 may have none
    # Where the shard begins in something outside its table. A job sets at most one of these four.
    first_origin: int = 0  # of rows or losses: the position in the sources from which its `origin` column counts
    first_partition: int = 0  # of a shuffle's run: the partition that its first row holds
    first_value: int = 0  # of a selection: how many values of content the shards before it select
    run_start: int = 0  # of an index's look-up: the row at which its sorted run begins
    is_flat: bool = False  # whether version 1 wrote it

    @property
    def size(self) -> int:
        return sum(size for _, _, size in self.files.values())

    @property
    def checksum_file(self) -> File | None:
        blocks = sum(block_count(size) for _, _, size in self.files.values())
        return File(self.checksums, checksum_offset(blocks)) if self.checksums else None

    def segment(self, folder: Folder, name: str, dtype: DTypeLike, mapped: bool = False) -> Segment:
        """Open one column. If the shard has checksums, all that the segment gives has passed them."""
        sha256, count, size = self.files[name]
        checksums = None
        if file := self.checksum_file:
            blocks_before = sum(block_count(own_size) for own, (_, _, own_size) in self.files.items() if own < name)
            source = folder.source(array_name(file.sha256), file.size)
            checksums = Checksums(source, file.sha256, checksum_offset(blocks_before))
        source = folder.source(array_name(sha256, self.is_flat), size, checksums)
        return Segment(source, dtype, HEADER_BYTES, count, mapped)

    def is_among(self, sizes: StoredArrays) -> bool:
        """Whether a listing of a dataset's arrays has all the files of this shard, each with its right size."""
        if (file := self.checksum_file) and sizes.get(array_name(file.sha256)) != file.size:
            return False
        return all(sizes.get(array_name(sha256, self.is_flat)) == size for sha256, _, size in self.files.values())

    def compute_checksums(self, folder: Folder) -> bytes:
        """What the shard's checksum file must hold. Raises `DamagedData` unless each column has its SHA-256."""
        checksums = {
            name: check_file(Source(folder / array_name(sha256, self.is_flat), size), sha256)
            for name, (sha256, _, size) in self.files.items()
        }
        return _encode_checksums(checksums)


def checksum_offset(blocks: int) -> int:
    """Where in a checksum file the checksums of so many blocks end."""
    return HEADER_BYTES + blocks * CHECKSUM.itemsize


def _encode_checksums(by_column: dict[str, Array]) -> bytes:
    """A shard's checksum file: one array with the checksums of all columns, in the order of their names."""
    checksums = np.concatenate([by_column[name] for name in sorted(by_column)])
    return npy_header(CHECKSUM, len(checksums)) + checksums.tobytes()


def store_array(folder: Folder, data: bytes) -> File:
    """Write an encoded array under its hash."""
    file = File(hashlib.sha256(data).hexdigest(), len(data))
    folder.write(array_name(file.sha256), data)
    return file


def digest_shard(schema: Schema, segment_of: Callable[[str], Segment]) -> dict[str, Digest]:
    """Compute the digest of each column that has one, given a function that opens a column of the shard."""
    digests = {}
    for name, field in schema.items():
        if field.ends:
            digests[name] = digest_rows(segment_of(name), segment_of(field.ends))
        elif field.digested:
            digests[name] = digest_values(segment_of(name))
    return digests


class ShardWriter:
    """Streams rows into shards of about `shard_bytes`: call `append` for each batch, and then `finish`.

    Use it in a `with` block, which leaves no half-written file behind.
    """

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
        """Add rows, with their lengths in place of their ends. A long row's values may come first, by themselves."""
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
                hashes = {name: hash_file(segment.source) for name, segment in segments.items()}
                digests = digest_shard(self._schema, segments.__getitem__)
                checksums = _encode_checksums({name: blocks for name, (_, blocks) in hashes.items()})
                checksum_file = store_array(self._folder, checksums)
            files = {name: (hashes[name][0], own.count, own.source.size) for name, own in segments.items()}
            for name, file in self._files.items():
                self._folder.publish(file.name, array_name(files[name][0]), durable=False)
            self._shards.append(Shard(rows, files, digests, checksum_file.sha256))
        self.__exit__()
        self._files, self._last_ends = {}, dict.fromkeys(self._last_ends, 0)


def write_shards(folder: Folder, schema: Schema, columns: Mapping[str, ArrayLike]) -> list[Shard]:
    """Write rows that are all in memory, as one shard. No rows give no shard."""
    with ShardWriter(folder, schema) as writer:
        writer.append(columns)
        return writer.finish()


def read_shard(folder: Folder, schema: Schema, shard: Shard) -> dict[str, Array]:
    """Read all the columns of a shard into memory."""
    segments = {name: shard.segment(folder, name, field.type) for name, field in schema.items()}
    return {name: segment.read(0, segment.count) for name, segment in segments.items()}
