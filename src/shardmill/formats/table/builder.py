"""Listing shards as a table."""

from collections.abc import Iterable

import numpy as np

from shardmill.formats.table.digest import Digest
from shardmill.formats.table.reader import TableReader, encode_list, shard_list_type
from shardmill.formats.table.schema import Schema, Table
from shardmill.formats.table.shard import Shard
from shardmill.storage.array_files import array_name
from shardmill.storage.folder import Folder


class TableBuilder:
    """Lists shards, after those of `before`. No data is copied: their order is the merge.

    It keeps only each shard's entry in the list, since a driver adds hundreds of thousands.
    """

    def __init__(self, folder: Folder, schema: Schema, before: Table | None = None) -> None:
        self._folder, self._schema, self._entry_type = folder, schema, shard_list_type(schema)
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
        data, file = encode_list(listed)
        self._folder.write(array_name(file.sha256), data)
        counts = {name: int(listed[f"{name}_count"].sum()) for name in self._schema}
        return Table(int(listed["rows"].sum()), self._schema, counts, self._digests, file, self._flat_shards)


def write_table(folder: Folder, schema: Schema, shards: Iterable[Shard], before: Table | None = None) -> Table:
    builder = TableBuilder(folder, schema, before)
    builder.add(shards)
    return builder.write()
