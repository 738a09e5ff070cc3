"""Checking that an attachment which was computed again says the same of the old rows as the stored one.

A job computes all rows again if the stored attachment is damaged, if its options are unknown, or if the job cannot
extend one. Its inputs may have changed meanwhile, and only `--overwrite` may change an old row's value. The stored
values may be unreadable, so attributes are compared by the digests in the manifest.
"""

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from shardmill.base.arrays import Array, ranges
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.attachments import Attachment, Attribute, Bank
from shardmill.formats.table import Table, TableReader
from shardmill.formats.table.column import Column
from shardmill.formats.table.digest import Digest, hash_each
from shardmill.formats.tars.index import NONE

_BLOCK_ROWS = 1 << 14


def keeps_old_values(dataset: Dataset, old: Attachment, new: Attachment) -> bool:
    """Whether `new` says the same as `old` of every row that `old` covers."""
    if isinstance(old, Attribute) and isinstance(new, Attribute):
        return all(_begins_with(dataset.read(new.splits[split]), table) for split, table in old.splits.items())
    if isinstance(old, Bank) and isinstance(new, Bank):
        is_from_the_same_model_or_files = new.embedding is not None or new.request == old.request
        return is_from_the_same_model_or_files or _keeps_old_vectors(dataset, old, new)
    return True  # `select` compares the old rows itself


def _keeps_old_vectors(dataset: Dataset, old: Bank, new: Bank) -> bool:
    """Whether the old vectors come first, and each member has the one that it had. One without may gain a new one."""
    if dataset.damage([old.vectors, old.rows]) or not _begins_with(dataset.read(new.vectors), old.vectors):
        return False
    new_vectors, new_rows = dataset.read(new.vectors).column("vector"), dataset.read(new.rows).column("row")

    def rows_of_old_vectors(start: int, stop: int) -> Array:
        rows = new_rows.fetch(start, stop)
        return np.where(rows < old.vectors.rows, rows, NONE)

    has_the_vectors = _has_values(dataset.read(old.vectors).column("vector"), new_vectors.fetch)
    return has_the_vectors and _has_values(dataset.read(old.rows).column("row"), rows_of_old_vectors)


def _has_values(column: Column, read: Callable[[int, int], Array]) -> bool:
    return all(np.array_equal(column.fetch(*block), read(*block)) for block in ranges(0, len(column), _BLOCK_ROWS))


def _begins_with(reader: TableReader, start: Table) -> bool:
    """Whether a table's first rows have the digests of `start`, wherever the shards of the two end."""
    if reader.table.columns != start.columns or len(reader) < start.rows:
        return False
    if len(reader) == start.rows:
        return reader.table.digests == start.digests
    return all(_digest_of_first(reader, name, start.rows) == digest for name, digest in start.digests.items())


def _digest_of_first(reader: TableReader, name: str, rows: int) -> Digest:
    field, digest = reader.table.columns[name], Digest()
    if not field.ends:
        blocks = reader.column(name).blocks(0, rows)
        return sum((Digest.of(block.view(f"<u{field.type.itemsize}")) for block in blocks), digest)
    ragged = reader.ragged(name)
    for block in ranges(0, rows, _BLOCK_ROWS):
        values, offsets = ragged.fetch(*block)
        digest += Digest.of(hash_each(values[low:high].tobytes() for low, high in pairwise(offsets.tolist())))
    return digest
