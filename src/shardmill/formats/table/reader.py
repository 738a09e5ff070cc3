"""Reading a table."""

import hashlib
import io
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from shardmill.base.arrays import Array, Lazy
from shardmill.base.errors import DataError
from shardmill.formats.table.column import Column, Ragged, Segment
from shardmill.formats.table.schema import HEADER_BYTES, File, Schema, Table
from shardmill.formats.table.shard import Shard
from shardmill.storage.array_files import array_name
from shardmill.storage.folder import Folder


def shard_list_type(schema: Schema) -> np.dtype[Any]:
    files = [entry for name in sorted(schema) for entry in ((name, "S64"), (f"{name}_count", "<i8"))]
    return np.dtype([("rows", "<i8"), ("first_row", "<i8"), *files])


def encode_list(shards: Array) -> tuple[bytes, File]:
    np.save(buffer := io.BytesIO(), shards)
    return buffer.getvalue(), File(hashlib.sha256(buffer.getbuffer()).hexdigest(), buffer.tell())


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
        return first if encode_list(first)[1] == earlier_list else None

    def _read_list(self) -> Array:
        file = self.table.shards
        url = self.folder / self.table.list_name
        data = self.folder.source(self.table.list_name, file.size).read(0, file.size)
        if hashlib.sha256(data).hexdigest() != file.sha256:
            raise DataError(f"{url} is damaged: its SHA-256 is not the one in the manifest.")
        shards: Array = np.load(io.BytesIO(data), allow_pickle=False)
        if (
            shards.dtype != shard_list_type(self.table.columns)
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
