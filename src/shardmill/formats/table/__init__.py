"""The one stored structure: a table of named columns, cut into shards, one `.npy` file for each column of a shard.

A column either has one value for each row, or is *ragged*: it then names the column that holds its rows' end offsets.
Files are named by their SHA-256, so writing the same shard twice, or from two workers at once, is harmless.

Workers write shards with a `ShardWriter`. The driver lists them with a `TableBuilder`, which gives the `Table` that a
manifest holds. A `TableReader` opens that again.
"""

from shardmill.formats.table.builder import TableBuilder, write_table
from shardmill.formats.table.reader import TableReader
from shardmill.formats.table.schema import (
    HEADER_BYTES,
    INT64,
    PLAIN_NAME,
    Count,
    Field,
    File,
    PlainName,
    Schema,
    Sha256,
    Table,
)
from shardmill.formats.table.shard import (
    SHARD_BYTES,
    Shard,
    ShardWriter,
    digest_shard,
    npy_header,
    read_shard,
    write_shards,
)
