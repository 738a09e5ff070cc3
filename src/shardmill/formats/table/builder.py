"""Listing shards as a table. No data is copied: the order of the list is the order of the rows."""

from collections.abc import Iterable

import numpy as np

from shardmill.base.arrays import Array
from shardmill.formats.table.digest import Digest
from shardmill.formats.table.reader import TableReader, encode_list, extras_type, shard_list_type
from shardmill.formats.table.schema import File, Schema, Table
from shardmill.formats.table.shard import Shard, store_array
from shardmill.storage.folder import Folder


class TableBuilder:
    """Makes a `Table`: `add` shards in the order of their rows, and then `write` the lists.

    With `before`, the shards are appended to that table, whose digests are recorded in the new one's history. The
    builder keeps only each shard's entries in the lists, since a driver adds hundreds of thousands of shards.
    """

    def __init__(self, folder: Folder, schema: Schema, before: Table | None = None) -> None:
        self._folder, self._schema, self._entry_type = folder, schema, shard_list_type(schema)
        self._entries, self._new_checksums, self._flat_shards = bytearray(), bytearray(), 0
        self._digests = {name: Digest() for name, field in schema.items() if field.has_digest}
        self._earlier_extras = np.empty(0, extras_type(schema))
        if before:
            earlier = TableReader(folder, before)
            self._entries += earlier.shards.tobytes()
            self._earlier_extras, self._flat_shards, self._digests = earlier.extras, earlier.flat_shards, before.digests
        self._earlier_digests = self._digests

    def add(self, shards: Iterable[Shard]) -> None:
        for shard in shards:
            files = (part for name in sorted(self._schema) for part in shard.files[name][:2])
            base = shard.first_origin or shard.first_value or shard.run_start
            self._entries += np.array((shard.rows, base, *files), self._entry_type).tobytes()
            self._new_checksums += shard.checksums.encode().ljust(64, b"\0")
            self._digests = {name: digest + shard.digests[name] for name, digest in self._digests.items()}

    def write(self) -> Table:
        listed = np.frombuffer(self._entries, self._entry_type)
        return Table(
            rows=int(listed["rows"].sum()),
            columns=self._schema,
            counts={name: int(listed[f"{name}_count"].sum()) for name in self._schema},
            digests=self._digests,
            shards=store_array(self._folder, encode_list(listed)),
            flat_shards=self._flat_shards,
            extras=write_extras(self._folder, self._extras(len(listed))),
        )

    def _extras(self, shard_count: int) -> Array:
        extras: Array = np.zeros(shard_count, self._earlier_extras.dtype)
        first_new = len(self._earlier_extras)
        extras[:first_new] = self._earlier_extras
        extras["checksums"][first_new:] = np.frombuffer(self._new_checksums, "S64")
        if 0 < first_new < shard_count:
            for name, digest in self._earlier_digests.items():
                extras[f"{name}_digest"][first_new - 1] = digest.value
        return extras


def write_extras(folder: Folder, extras: Array) -> File | None:
    """Store a table's list of extras, unless no shard has checksums."""
    return store_array(folder, encode_list(extras)) if (extras["checksums"] != b"").any() else None


def write_table(folder: Folder, schema: Schema, shards: Iterable[Shard], before: Table | None = None) -> Table:
    """List some shards as a table, after those of `before` if that is given."""
    builder = TableBuilder(folder, schema, before)
    builder.add(shards)
    return builder.write()
