"""`checksum`: add block checksums to the arrays that lack them, which are those of format versions 1 and 2.

Checksums that were computed from a damaged file would vouch for the damage from then on. So each file is checked
against the SHA-256 in its name, in the same pass. No array is written, and no list of shards changes: each table only
gets a list of extras. So fingerprints, open loaders and saved states stay as they are.

The job also makes a checksum file or a list of extras again if it is missing.
"""

import copy
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec

from shardmill.base.errors import DataError
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.manifest import VERSION
from shardmill.formats.table import Table, TableReader
from shardmill.formats.table.builder import write_extras
from shardmill.formats.table.digest import hash_json
from shardmill.formats.table.shard import store_array
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.request import Request
from shardmill.jobs.frame.stage import Receipt
from shardmill.storage.array_files import StoredArrays, array_name
from shardmill.storage.checksums import HOW_TO_MEND
from shardmill.storage.folder import Folder

JOB = "checksum"
UNIT_BYTES = 1 << 30
_UNIT_SHARDS = 64  # on a bucket, even a tiny shard costs a few requests


@dataclass(frozen=True)
class _ShardGroup:
    """A unit: some shards of one table."""

    table: int
    shards: list[int]
    size: int

    def __str__(self) -> str:
        return f"shards {self.shards[0]:,} to {self.shards[-1]:,} of table {self.table}"


@dataclass
class _WriteChecksums:
    tables: list[TableReader]

    def __call__(self, unit: _ShardGroup) -> Receipt:
        table = self.tables[unit.table]
        shards = list(map(table.shard, unit.shards))
        for shard in shards:
            shard.checksums = store_array(table.folder, shard.compute_checksums(table.folder)).sha256
        return Receipt({"checksummed": shards})


def add_checksums(build: Build) -> None:
    """Give every shard of the dataset and of its attachments a checksum file, and commit."""
    manifest = copy.deepcopy((build.existing or Dataset.open(build.folder.url)).manifest)
    present, tables = StoredArrays(build.folder), list(manifest.tables())
    readers = [_open(build.folder, table, present) for table in tables]
    units = [unit for number, reader in enumerate(readers) for unit in _units_of(number, reader, present)]
    lists = [table.shards for table in tables]
    build.name(Request(title="checksum", kind=manifest.kind, options={"content": hash_json(lists)}))
    if not units:
        return build.already_done("Every array has checksums.")
    if damage := Dataset(build.folder, manifest).damage(map(_without_extras, tables), present):
        raise DataError(f"{damage} {HOW_TO_MEND}")
    if sum(unit.size for unit in units) <= UNIT_BYTES and build.folder.is_local:
        build.work_here()

    extras = {number: readers[number].extras.copy() for number in {unit.table for unit in units}}
    for unit, receipt in zip(units, build.receipts("checksum", _WriteChecksums(readers), units, lists), strict=True):
        extras[unit.table]["checksums"][unit.shards] = [shard.checksums for shard in receipt.shards["checksummed"]]
    for number, own in extras.items():
        tables[number].extras = write_extras(build.folder, own)
    manifest.version = VERSION
    build.commit(manifest, keep_existing=True)
    count, size = sum(len(unit.shards) for unit in units), sum(unit.size for unit in units)
    build.outcome.remarks.append(f"Checked {count:,} shards, {size / 1e6:,.1f} MB, and added their checksums.")


def _without_extras(table: Table) -> Table:
    return msgspec.structs.replace(table, extras=None)


def _open(folder: Folder, table: Table, present: StoredArrays) -> TableReader:
    """Open a table, as one without any checksums if its list of extras is missing or cut."""
    has_its_extras = table.extras and present.get(array_name(table.extras.sha256)) == table.extras.size
    return TableReader(folder, table if has_its_extras else _without_extras(table))


def _units_of(table_number: int, table: TableReader, present: StoredArrays) -> Iterator[_ShardGroup]:
    """Group the shards of a table that have no checksum file."""
    numbers: list[int] = []
    size = 0
    for number in range(len(table.shards)):
        shard = table.shard(number)
        if not (shard.checksums and shard.is_among(present)):
            numbers.append(number)
            size += shard.size
        if size >= UNIT_BYTES or len(numbers) == _UNIT_SHARDS:
            yield _ShardGroup(table_number, numbers, size)
            numbers, size = [], 0
    if numbers:
        yield _ShardGroup(table_number, numbers, size)
