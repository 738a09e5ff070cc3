"""The last stages of `index`, which write the look-up from keys to rows and count the keys that repeat.

An index can have more keys than any one machine should sort. So the keys' hashes are shuffled into partitions by their
top bits, and each partition is sorted by itself. In order, the partitions are then one sorted run.
"""

from functools import partial

import numpy as np

from shardmill.base.arrays import Array
from shardmill.formats.table import Table, TableBuilder, TableReader, write_shards
from shardmill.formats.tars.lookup import KEY_HASH, LOOKUP, argsort_hashes
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.shuffle import ByHash, Partition, RowRange, Shuffled, row_ranges, shuffle
from shardmill.jobs.frame.stage import Receipt

_KEYED_ROW = np.dtype([("key_hash", KEY_HASH.dtype), ("row", "<i8")])


def _partition_keys(samples: TableReader, by_hash: ByHash, unit: RowRange) -> Receipt:
    hashes = samples.column("key_hash").fetch(unit.start, unit.stop)
    records = by_hash.records(key_hash=hashes, row=np.arange(unit.start, unit.stop))
    return Receipt({"runs": by_hash.write_run(samples.folder, records)})


def _sort_partition(keys: Shuffled, first_new_row: int, unit: Partition) -> Receipt:
    """Rows before `first_new_row` are in the look-up already. They are sorted too, since a new key may repeat one."""
    records = keys.read(unit)
    records = records[argsort_hashes(records["key_hash"])]
    new = records[records["row"] >= first_new_row]
    shards = write_shards(keys.folder, LOOKUP, {"key_hash": new["key_hash"], "row": new["row"]})
    for shard in shards:
        shard.run_start = first_new_row
    return Receipt({"lookup": shards}, facts={"repeated": _count_repeated(records["key_hash"])})


def write_lookup(build: Build, samples: Table) -> tuple[Table, int]:
    """Write or extend the look-up. Gives its table, and the number of keys that several samples have."""
    by_hash = ByHash.fitting(_KEYED_ROW, samples.rows)
    work = partial(_partition_keys, TableReader(build.folder, samples), by_hash)
    receipts = build.receipts("sort keys", work, row_ranges(samples.rows, KEY_HASH.type.itemsize), samples)
    keys = shuffle(build, "keys", by_hash, receipts)

    before = build.base.manifest.lookup if build.base else None
    first_new_row = before.rows if before else 0
    write = partial(_sort_partition, keys, first_new_row)
    lookup, repeated = TableBuilder(build.folder, LOOKUP, before), 0
    for receipt in build.receipts("write look-up", write, keys.units(), [keys.identity, first_new_row]):
        lookup.add(receipt.shards["lookup"])
        repeated += receipt.facts["repeated"]
    return lookup.write(), repeated


def _count_repeated(sorted_hashes: Array) -> int:
    """How many distinct values occur more than once."""
    is_repeat = sorted_hashes[1:] == sorted_hashes[:-1]
    is_further_repeat = is_repeat[1:] & is_repeat[:-1]
    return int(is_repeat.sum() - is_further_repeat.sum())
