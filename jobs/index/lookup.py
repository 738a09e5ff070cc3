"""The last stages of `index`: shuffle the keys' hashes, to count those that repeat and to write the look-up."""

from dataclasses import dataclass

import numpy as np

from shardmill.base.arrays import Array
from shardmill.formats.table import Table, TableBuilder, TableReader, write_shards
from shardmill.formats.tars.lookup import KEY_HASH, LOOKUP, order_of_hashes
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.shuffle import ByHash, Partition, RowRange, Shuffled, row_ranges, shuffle
from shardmill.jobs.frame.stage import Receipt

_KEYED_ROW = np.dtype([("key_hash", KEY_HASH.dtype), ("row", "<i8")])


@dataclass
class _SortKeys:
    samples: TableReader
    by_hash: ByHash

    def __call__(self, unit: RowRange) -> Receipt:
        hashes = self.samples.column("key_hash").fetch(unit.start, unit.stop)
        records = self.by_hash.records(key_hash=hashes, row=np.arange(unit.start, unit.stop))
        return Receipt({"runs": self.by_hash.write_run(self.samples.folder, records)})


@dataclass
class _WriteLookup:
    keys: Shuffled
    first_new_row: int  # the look-up has the earlier ones already, but a new key may repeat one of theirs

    def __call__(self, unit: Partition) -> Receipt:
        records = self.keys.read(unit)
        records = records[order_of_hashes(records["key_hash"])]
        new = records[records["row"] >= self.first_new_row]
        shards = write_shards(self.keys.folder, LOOKUP, {"key_hash": new["key_hash"], "row": new["row"]})
        for shard in shards:
            shard.first_row = self.first_new_row
        return Receipt({"lookup": shards}, facts={"repeated": _count_repeated(records["key_hash"])})


def write_lookup(build: Build, samples: Table) -> tuple[Table, int]:
    """The look-up, and how many keys belong to several samples."""
    by_hash = ByHash.fitting(_KEYED_ROW, samples.rows)
    sort = _SortKeys(TableReader(build.folder, samples), by_hash)
    receipts = build.receipts("sort keys", sort, row_ranges(samples.rows, KEY_HASH.type.itemsize), samples)
    keys = shuffle(build, "keys", by_hash, receipts)

    before = build.base.manifest.lookup if build.base else None
    write = _WriteLookup(keys, first_new_row=before.rows if before else 0)
    lookup, repeated = TableBuilder(build.folder, LOOKUP, before), 0
    for receipt in build.receipts("write look-up", write, keys.units(), [keys.identity, write.first_new_row]):
        lookup.add(receipt.shards["lookup"])
        repeated += receipt.facts["repeated"]
    return lookup.write(), repeated


def _count_repeated(sorted_hashes: Array) -> int:
    """How many different values stand more than once."""
    is_repeat = sorted_hashes[1:] == sorted_hashes[:-1]
    is_further_repeat = is_repeat[1:] & is_repeat[:-1]
    return int(is_repeat.sum() - is_further_repeat.sum())
