"""The last stage of `dedup`: from the groups to one dataset's marks, their evidence, and the sizes of the groups."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from shardmill.base.arrays import Array
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.attachments import VALUE_COLUMNS, Attribute
from shardmill.formats.rows.attributes import Values, read_stored
from shardmill.formats.rows.evidence import DUPLICATE_MATCHES, Group, matches_of
from shardmill.formats.table import Table, write_shards, write_table
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.shuffle import Shuffled
from shardmill.jobs.frame.stage import Receipt, shards_in
from shardmill.jobs.stored.units import PositionRange, Positions

_LISTED_GROUPS = 10
_MARKS, _COPIES = VALUE_COLUMNS["boolean"], VALUE_COLUMNS["integer"]


@dataclass
class WriteMarks:
    """Writes the marks, the matches and the group sizes of one range of a dataset's rows."""

    dataset: Dataset
    members: Shuffled
    origins: Positions
    splits: dict[int, str]  # the dataset's own parts, by their numbers
    present: Attribute | None  # the marks that it has, which must not change
    extends: bool  # whether those are settled, so that only the new rows need writing

    def __call__(self, unit: PositionRange) -> Receipt:
        members, folder = self.members.read(unit), self.dataset.folder
        members = members[np.argsort(members["origin"])]
        copies, is_marked = np.ones(len(unit), np.int64), np.zeros(len(unit), bool)
        copies[members["origin"] - unit.first_position] = members["copies"]
        marked = members[members["kept"] != members["origin"]]
        is_marked[marked["origin"] - unit.first_position] = True
        parts, kept = self.origins.parts_and_rows(marked["kept"])
        rows = unit.start + marked["origin"] - unit.first_position
        matches = {"row": rows, "part": parts, "kept": kept, "turn": marked["turn"], "similarity": marked["similarity"]}

        was_marked = self._present_marks(unit)
        skipped = len(was_marked) if self.extends else 0
        is_written = rows >= unit.start + skipped
        shards = {
            "values": write_shards(folder, _MARKS, Values.of("boolean", is_marked[skipped:]).columns),
            "matches": write_shards(
                folder, DUPLICATE_MATCHES, {name: each[is_written] for name, each in matches.items()}
            ),
            "copies": write_shards(folder, _COPIES, Values.of("integer", copies).columns),
        }
        duplicates = np.where(is_marked, 0, copies - 1)
        largest = [row for row in np.argsort(-duplicates, kind="stable")[:_LISTED_GROUPS].tolist() if duplicates[row]]
        facts = {
            "groups": [(unit.start + row, int(duplicates[row])) for row in largest],
            "changed": int((was_marked != is_marked[: len(was_marked)]).sum()),
            "marks by part": np.bincount(parts).tolist(),
        }
        return Receipt(shards, facts=facts)

    def _present_marks(self, unit: PositionRange) -> Array:
        """The stored marks of as many of the unit's rows as have one."""
        table = self.present.splits.get(self.splits[unit.part]) if self.present else None
        if table is None or table.rows <= unit.start:
            return np.empty(0, bool)
        return read_stored(self.dataset.read(table), "boolean", unit.start, min(unit.stop, table.rows)).data


@dataclass
class WrittenMarks:
    """One dataset's new tables, each by split, and what the summary says of them."""

    values: dict[str, Table] = field(default_factory=dict)
    matches: dict[str, Table] = field(default_factory=dict)
    copies: dict[str, Table] = field(default_factory=dict)
    largest_groups: list[Group] = field(default_factory=list)
    changed: int = 0  # of the present marks
    # By the marked row's split and the kept row's part.
    counts: Counter[tuple[str, int]] = field(default_factory=Counter)


def write_marks(build: Build, work: WriteMarks) -> WrittenMarks:
    units = [unit for unit in work.origins.units() if unit.part in work.splits]
    settings = [work.members.identity, work.origins, work.present and work.present.content, work.extends]
    receipts, written = list(build.receipts("write marks", work, units, settings)), WrittenMarks()
    before = work.present if work.extends else None
    old_values, old_evidence = (before.splits, before.evidence) if before else ({}, {})
    for part, split in work.splits.items():
        own = [receipt for unit, receipt in zip(units, receipts, strict=True) if unit.part == part]
        written.values[split] = write_table(build.folder, _MARKS, shards_in(own, "values"), old_values.get(split))
        old_matches = old_evidence.get(matches_of(split))
        written.matches[split] = write_table(build.folder, DUPLICATE_MATCHES, shards_in(own, "matches"), old_matches)
        written.copies[split] = write_table(build.folder, _COPIES, shards_in(own, "copies"))
        for receipt in own:
            written.largest_groups += [Group(split, row, size) for row, size in receipt.facts["groups"]]
            written.changed += receipt.facts["changed"]
            written.counts += Counter({(split, kept): n for kept, n in enumerate(receipt.facts["marks by part"])})
    written.largest_groups = sorted(written.largest_groups, key=lambda group: -group.duplicates)[:_LISTED_GROUPS]
    return written
