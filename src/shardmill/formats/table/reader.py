"""Reading a table: its two lists, and through them its columns."""

import hashlib
import io
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from shardmill.base.arrays import Array, Lazy
from shardmill.base.errors import DataError
from shardmill.formats.table.column import Column, Ragged, Segment
from shardmill.formats.table.digest import Digest
from shardmill.formats.table.schema import HEADER_BYTES, File, Schema, Table
from shardmill.formats.table.shard import Shard, checksum_offset
from shardmill.storage.array_files import array_name
from shardmill.storage.checksums import block_count, read_verified
from shardmill.storage.folder import Folder

_HEXADECIMAL = b"0123456789abcdef"


def shard_list_type(schema: Schema) -> np.dtype[Any]:
    """The type of an entry in a table's list of shards."""
    files = [entry for name in sorted(schema) for entry in ((name, "S64"), (f"{name}_count", "<i8"))]
    return np.dtype([("rows", "<i8"), ("first_row", "<i8"), *files])


def extras_type(schema: Schema) -> np.dtype[Any]:
    """The type of an entry in a table's list of extras. Its fields are hexadecimal, or empty where nothing is known."""
    digests = [(f"{name}_digest", "S32") for name in sorted(schema) if schema[name].has_digest]
    return np.dtype([("checksums", "S64"), *digests])


def encode_list(entries: Array) -> bytes:
    np.save(buffer := io.BytesIO(), entries)
    return buffer.getvalue()


class TableReader(Lazy):
    """Opens the columns of a table in a folder: `column` for one value in each row, and `ragged` for any number.

    Nothing is read before it is needed, and a reader pickles without what it has read.
    """

    def __init__(self, folder: Folder, table: Table) -> None:
        self.folder, self.table = folder, table

    def __len__(self) -> int:
        return self.table.rows

    @cached_property
    def shards(self) -> Array:
        """The list of shards, as a structured array of `shard_list_type`."""
        table = self.table
        shards = self._read_list(table.list_name, table.shards)
        if (
            shards.dtype != shard_list_type(table.columns)
            or shards["rows"].sum() != table.rows
            or any(shards[name].tobytes().strip(_HEXADECIMAL) for name in table.columns)
            or any(shards[f"{name}_count"].sum() != count for name, count in table.counts.items())
        ):
            raise self._not_as_described(table.list_name)
        return shards

    @cached_property
    def extras(self) -> Array:
        """What version 3 adds to each shard, as a structured array of `extras_type`."""
        count, entry_type = len(self.shards), extras_type(self.table.columns)
        if (file := self.table.extras) is None:
            return np.zeros(count, entry_type)
        extras = self._read_list(array_name(file.sha256), file)
        if extras.dtype != entry_type or len(extras) != count or extras.tobytes().strip(_HEXADECIMAL + b"\0"):
            raise self._not_as_described(array_name(file.sha256))
        return extras

    @property
    def bases(self) -> Array:
        """Where each shard begins in something outside the table: the one of `Shard`'s four positions that was set."""
        return np.asarray(self.shards["first_row"])

    @property
    def flat_shards(self) -> int:
        return len(self.shards) if self.table.flat_shards is None else self.table.flat_shards

    def column(self, name: str) -> Column:
        dtype = self.table.columns[name].type
        return Column(self.shards[f"{name}_count"], dtype, lambda shard: self.segment(name, shard))

    def ragged(self, name: str) -> Ragged:
        return Ragged(self.column(name), self.column(str(self.table.columns[name].ends)))

    def segment(self, name: str, shard: int) -> Segment:
        """Open one column of one shard."""
        return self.shard(shard).segment(self.folder, name, self.table.columns[name].type, mapped=True)

    def whole(self, name: str, shard: int) -> Array:
        """Read one column of one shard into memory, without mapping it."""
        segment = self.segment(name, shard)
        return np.concatenate([np.empty(0, segment.dtype), *segment.blocks()])

    def shard(self, number: int) -> Shard:
        """Describe one shard well enough to read it. The lists do not keep a shard's digests, so it has none."""
        entry, files = self.shards[number], {}
        for name, field in self.table.columns.items():
            count = int(entry[f"{name}_count"])
            files[name] = entry[name].decode(), count, field.file_size(count)
        checksums = self.extras["checksums"][number].decode()
        return Shard(int(entry["rows"]), files, {}, checksums, is_flat=number < self.flat_shards)

    def first_shards(self, earlier_list: File) -> Array | None:
        """The shards that an earlier list named, if this table is that one or has only grown since. Otherwise None."""
        added, remainder = divmod(self.table.shards.size - earlier_list.size, self.shards.itemsize)
        if remainder or not 0 <= added <= len(self.shards):
            return None
        first = self.shards[: len(self.shards) - added]
        return first if hashlib.sha256(encode_list(first)).hexdigest() == earlier_list.sha256 else None

    def history(self) -> Iterator[tuple[int, dict[str, Digest]]]:
        """The table's row count and digests as they were before each append, and last as they are now."""
        values = {name: self.extras[f"{name}_digest"].tolist() for name in self.table.digests}
        for shard, rows in enumerate(np.cumsum(self.shards["rows"][:-1]).tolist()):
            if digests := {name: Digest(rows, own[shard].decode()) for name, own in values.items() if own[shard]}:
                yield rows, digests
        yield self.table.rows, self.table.digests

    def files(self) -> Iterator[tuple[str, File]]:
        """Every file of the table with its name in the folder. The lists come first, before anything is read."""
        yield from self.table.lists.items()
        flat_shards, blocks = self.flat_shards, np.zeros(len(self.shards), np.int64)
        for name, field in self.table.columns.items():
            sizes = HEADER_BYTES + self.shards[f"{name}_count"] * field.type.itemsize
            blocks += block_count(sizes)
            files = map(File, map(bytes.decode, self.shards[name]), sizes.tolist())
            for shard, file in enumerate(files):
                yield array_name(file.sha256, flat=shard < flat_shards), file
        for sha256, count in zip(map(bytes.decode, self.extras["checksums"]), blocks.tolist(), strict=True):
            if sha256:
                yield array_name(sha256), File(sha256, checksum_offset(count))

    def _read_list(self, name: str, file: File) -> Array:
        data = read_verified(self.folder.source(name, file.size), file.sha256)
        return np.asarray(np.load(io.BytesIO(data), allow_pickle=False))

    def _not_as_described(self, name: str) -> DataError:
        manifest = self.folder / "manifest.json"
        return DataError(f"{self.folder / name} is not the list of shards that {manifest} describes.")
