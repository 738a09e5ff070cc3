"""Which rows of a source dataset are new since they were last read, and whether the old ones are as they were.

A table that has only been appended to shows that in its history. One that was written again, as an attribute is by
`annotate --from`, may still begin with the same rows, and then the workers compute their digests.
"""

from collections.abc import Collection
from functools import partial
from itertools import pairwise

from shardmill.base.arrays import ranges
from shardmill.formats.dataset.lineage import Digests, SplitRead
from shardmill.formats.rows.splits import Split
from shardmill.formats.table import TableReader
from shardmill.formats.table.digest import Digest, hash_each
from shardmill.jobs.frame.shuffle import RowRange
from shardmill.jobs.frame.workers import Workers

_UNIT_ROWS, _BLOCK_VALUES = 1 << 18, 1 << 22
Ranges = list[tuple[int, int]]


def describe_split(split: Split, attributes: Collection[str]) -> SplitRead:
    """The record of a split whose rows are read, with some of their attributes."""
    tables = {name: split.dataset.manifest.attributes[name].splits[split.stored_name] for name in attributes}
    return SplitRead(
        name=split.name,
        stored=split.stored_name,
        covers=split.covers,
        content=split.stored.table.digests,
        listed=split.selection.rows.digests if split.selection else None,
        attributes={name: table.digests for name, table in tables.items()},
    )


def old_and_new_rows(split: Split, before: SplitRead | None) -> tuple[Ranges, Ranges]:
    """The ranges of a split's rows that have been read, and of the others. Each pass of a selection can have both."""
    firsts_of_new = split.numbers_from(before.covers if before else 0)
    cuts = [(start, cut, stop) for (start, stop), cut in zip(split.passes, firsts_of_new, strict=True)]
    return [(start, cut) for start, cut, _ in cuts if start < cut], [(cut, stop) for _, cut, stop in cuts if cut < stop]


def change_in(split: Split, before: SplitRead, attributes: Collection[str], workers: Workers) -> str | None:
    """How the rows that were read differ now, in their content or in one of these attributes, as a clause."""
    source = split.dataset
    if split.stored_name != before.stored or (split.selection is None) != (before.listed is None):
        return f"its rows were read from {before.name!r}, and not from {split.name!r}"
    if not _has_digests(split.stored, before.content, workers):
        return f"the split {before.stored!r} of {source.folder.url} had other rows then"
    if split.selection and before.listed:
        old_rows, _ = old_and_new_rows(split, before)
        if not _has_digests(source.read(split.selection.rows), before.listed, workers, old_rows):
            return f"the selection {before.name!r} of {source.folder.url} had other rows then than {split.name!r} has"
    for name in sorted(before.attributes.keys() & attributes):
        table = source.read(source.manifest.attributes[name].splits[split.stored_name])
        if not _has_digests(table, before.attributes[name], workers):
            return f"the attribute {name!r} of {source.folder.url} had other values then"
    return None


def _has_digests(table: TableReader, digests: Digests, workers: Workers, rows: Ranges | None = None) -> bool:
    """Whether some ranges of a table's rows, or by default its first rows, have these digests."""
    count = next(iter(digests.values())).rows
    rows = [(0, count)] if rows is None else rows
    if count > len(table) or count != sum(stop - start for start, stop in rows):
        return False
    if count == len(table) or table.table.digests.keys() != digests.keys():
        return table.table.digests == digests
    if rows == [(0, count)] and (count, digests) in table.history():
        return True
    units = [RowRange(*block, size=0) for start, stop in rows for block in ranges(start, stop, _UNIT_ROWS)]
    found = workers.run_unchecked(partial(_digests_of, table), units)
    return all(sum((each[name] for each in found), Digest()) == digest for name, digest in digests.items())


def _digests_of(table: TableReader, unit: RowRange) -> Digests:
    digests = dict.fromkeys(table.table.digests, Digest())
    for name in digests:
        column = table.column(name)
        if not table.table.columns[name].ends:
            digests[name] = Digest.of(column.fetch(unit.start, unit.stop).view(f"<u{column.dtype.itemsize}"))
            continue
        for _, offsets in table.ragged(name).row_blocks(unit.start, unit.stop, _BLOCK_VALUES, _UNIT_ROWS):
            values, bounds = column.fetch(int(offsets[0]), int(offsets[-1])), pairwise((offsets - offsets[0]).tolist())
            digests[name] += Digest.of(hash_each(values[low:high].tobytes() for low, high in bounds))
    return digests
