"""Which splits and selections of a source dataset are read, and the split that each becomes.

A selection's rows go to the split that they are stored in, unless `--split AS=NAME` says otherwise. What is not named
is not read: validation rows that came along unasked would have passed none of the selection's filters.
"""

import re
from collections.abc import Collection, Iterator
from itertools import combinations

from shardmill.base.arrays import ranges
from shardmill.base.errors import DataError, listing, require
from shardmill.formats.dataset import Dataset
from shardmill.formats.rows.splits import Split
from shardmill.formats.table import PLAIN_NAME
from shardmill.jobs.inputs.splits import ALL

_BLOCK_ROWS = 1 << 22


def splits_to_read(source: Dataset, given: list[str]) -> dict[str, Split]:
    """The splits and selections that `--split` names, by their names in the new dataset. By default, all splits."""
    manifest = source.manifest
    if not given or (given == [ALL] and ALL not in (*manifest.splits, *manifest.selections)):
        return {name: Split(source, name) for name, table in manifest.splits.items() if table.rows}
    chosen: dict[str, Split] = {}
    for text in dict.fromkeys(given):
        new_name, _, name = text.rpartition("=")
        split = Split(source, name)
        new_name = new_name or split.stored_name
        require(re.match(PLAIN_NAME, new_name), f"--split {text}: {new_name!r} cannot be the name of a split.")
        require(
            new_name not in chosen,
            f"Two splits would be written as {new_name!r}. Name one, as in --split val={name}, or make one selection "
            "that has the rows of both.",
        )
        require(
            (new_name, split.stored_name) != ("train", "val"),
            f"--split {text} would make training rows of validation rows. Give the split another name.",
        )
        if not len(split):
            raise DataError(f"The split {name} of {source.folder.url} has no rows.")
        chosen[new_name] = split
    for first, second in combinations(chosen.values(), 2):
        _refuse_shared_rows(first, second)
    return chosen


def _refuse_shared_rows(first: Split, second: Split) -> None:
    if first.stored_name == second.stored_name:
        blocks = ranges(0, min(first.extent, second.extent), _BLOCK_ROWS)
        if count := sum(int((first.holds(*block) & second.holds(*block)).sum()) for block in blocks):
            raise DataError(
                f"{count:,} rows are in both {first.name!r} and {second.name!r}, and a row can go to only one split. "
                f'Select the others, as with --split {first.name} --where "not {second.name}", and read that.'
            )


def unread_splits(source: Dataset, read: Collection[str]) -> dict[str, int]:
    """The number of rows in each of the source's stored splits that has some, apart from those that are `read`."""
    return {name: table.rows for name, table in source.manifest.splits.items() if table.rows and name not in read}


def remarks_on(splits: Collection[Split], unread: dict[str, int], rows_name: str) -> Iterator[str]:
    """Tell of each row that the user may expect in the new dataset, and that is not read."""
    for name, rows in unread.items():
        yield (
            f"Not read: the split {name!r}, with {rows:,} {rows_name}. To take it too, also pass --split {name}, or "
            "--split with a selection of it."
        )
    for split in splits:
        if split.has_repeats:
            yield (
                f"The {len(split) - len(split.distinct):,} repeats in {split.name!r} become rows of their own, which "
                "`max_epochs` and `Packed` cannot tell from others. To avoid that, repeat the rows in the new dataset."
            )
        if newer := len(split.stored) - split.covers:
            yield (
                f"The selection {split.name!r} is older than the last {newer:,} {rows_name} of {split.stored_name}, "
                "which are not read. To add them, run its `select` again, and then this command with --append."
            )
        if split.selection and (changed := split.dataset.manifest.changed_since(split.selection)):
            yield f"The selection {split.name!r} was made before {listing(changed)} changed."
