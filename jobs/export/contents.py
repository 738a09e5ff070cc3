"""What an export holds, for its summary.

Another tool cannot see a dataset's attributes, so this is the last moment to tell users that an export has rows which
`dedup` or `decontaminate` have marked or not yet seen, or that it lacks rows which were appended after a selection.
"""

from typing import Any

from shardmill.base.arrays import ranges
from shardmill.base.errors import listing
from shardmill.formats.rows.attributes import read_values
from shardmill.formats.rows.evidence import matches_of
from shardmill.formats.rows.splits import Split

_BLOCK_ROWS = 1 << 22


def count_shared(first: Split, second: Split) -> int:
    """Count the rows that two splits or selections of one dataset have in common."""
    if first.stored_name != second.stored_name:
        return 0
    blocks = ranges(0, min(first.extent, second.extent), _BLOCK_ROWS)
    return sum(int((first.holds(start, stop) & second.holds(start, stop)).sum()) for start, stop in blocks)


def count_contents(split: Split, exported: dict[str, Split]) -> dict[str, Any]:
    """The summary's findings for one split of an export. `exported` has all of its splits, by their names in it."""
    manifest, name = split.dataset.manifest, split.stored_name
    marks = {mark: each for mark, each in manifest.attributes.items() if each.explains_its_marks}
    covered = {mark: each.splits[name].rows if matches_of(name) in each.evidence else 0 for mark, each in marks.items()}
    return {
        "from": split.name,
        "rows": len(split),
        **({"tokens": split.value_count} if manifest.traits.has_ids else {}),
        "marked": {mark: _count_marked(split, mark, covered[mark]) for mark in marks},
        "unchecked": {mark: len(split) - split.rows_before(covered[mark]) for mark in marks},
        "shared": {other: count_shared(split, rows) for other, rows in exported.items() if rows is not split},
        "newer_rows": len(split.stored) - split.selection.covers if split.selection else 0,
        "changed_since": manifest.changed_since(split.selection) if split.selection else [],
    }


def _count_marked(split: Split, mark: str, covered: int) -> int:
    """Count a split's rows for which the attribute `mark` is true, among the `covered` first stored rows."""
    count = 0
    for start, stop in ranges(0, covered, _BLOCK_ROWS):
        is_marked = read_values(split.dataset, mark, split.stored_name, start, stop).data
        count += int(split.repeats(start, stop)[is_marked].sum())
    return count


def describe_contents(name: str, contents: dict[str, Any], rows_name: str) -> str:
    """Put `count_contents` into words: `train: 90 documents, from clean. It includes 3 marked as contaminated.`"""
    tokens = f" and {contents['tokens']:,} tokens" if "tokens" in contents else ""
    origin = f", from {contents['from']}" if contents["from"] != name else ""
    sentences = [f"{name}: {contents['rows']:,} {rows_name}{tokens}{origin}."]
    sentences += [f"It includes {count:,} marked as {mark}." for mark, count in contents["marked"].items() if count]
    sentences += [
        f"It includes {count:,} that were appended after {mark!r} was made."
        for mark, count in contents["unchecked"].items()
        if count
    ]
    sentences += [f"It shares {count:,} with {other}." for other, count in contents["shared"].items() if count]
    if newer := contents["newer_rows"]:
        sentences.append(f"It lacks the {newer:,} {rows_name} that were appended after the selection was made.")
    elif changed := contents["changed_since"]:
        sentences.append(f"The selection was made before {listing(changed)} changed.")
    return " ".join(sentences)
