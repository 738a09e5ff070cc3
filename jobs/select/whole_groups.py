"""Keeping each group of copies on one side of a held-out selection, among samples and records.

Rows of tokens are drawn by their text, and so their copies stay together. A sample is drawn by its key, and a record by
all its fields, which tell nothing of copies. So once `dedup` has found the groups, two rules apply:

- A marked row is drawn by the hash of its kept row. `--fraction` then takes a group whole, or not at all.
- Where a rule keeps a selection out, as `not held` does, it also keeps out every copy of that selection's rows. This
  covers a selection that was made by a condition or before `dedup`, and the groups of a second attribute of marks.
  In a dataset that `dedup` has compared with this one, the selection of the same name is kept out too.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from shardmill.base.arrays import Array, groups
from shardmill.base.errors import DataError
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.attachments import SelectionRule
from shardmill.formats.rows.attributes import rows_covered
from shardmill.formats.rows.evidence import (
    DUPLICATE,
    DuplicateFacts,
    facts_of,
    marks_in,
    open_partner,
    partners_in,
    read_matches,
)
from shardmill.formats.rows.splits import Split
from shardmill.jobs.attach.held_out import excluded_by_rule, in_selections
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.shuffle import RowRange, Shuffled, shuffle
from shardmill.jobs.frame.stage import Receipt
from shardmill.jobs.stored.row_hashes import RowHashes
from shardmill.jobs.stored.units import PositionRange, Positions, partition_rows
from shardmill.storage.folder import Folder
from shardmill.storage.ranges import coalesce

_MEMBER = np.dtype([("kept", "<i8"), ("row", "<i8"), ("is_held", "?")])
_ROW = np.dtype([("row", "<i8")])
_ROWS_WORTH_SKIPPING, _ELSEWHERE = 256, -1


def marks_to_follow(dataset: Dataset, rule: SelectionRule, made_later: Collection[str]) -> tuple[str, ...]:
    """The attributes of `dedup` whose groups a new rule must keep whole. The first one decides its draws."""
    if dataset.manifest.traits.has_ids:
        return ()
    names = sorted(marks_in(dataset, DuplicateFacts).keys() - made_later, key=lambda name: (name != DUPLICATE, name))
    return tuple(names if excluded_by_rule(dataset, rule) else names[: rule.fraction < 1])


def are_listed(lists: Iterable[Shuffled], unit: RowRange) -> Array:
    """For each of a range of rows, whether it is among those that `WholeGroups.copies_of_held_out_rows` has found."""
    is_listed = np.zeros(unit.stop - unit.start, bool)
    for rows in lists:
        is_listed[rows.read_rows(unit.start, unit.stop)["row"] - unit.start] = True
    return is_listed


@dataclass(frozen=True)
class WholeGroups:
    """The groups that a rule keeps whole in a dataset whose only split is `train`."""

    dataset: Dataset
    marks: dict[str, DuplicateFacts]
    held_out: list[str]  # the selections that the rule keeps out
    partners: dict[int, Dataset]  # that hold kept rows of the first marks, by the number of their part
    holding: dict[str, Dataset]  # the compared datasets with such a selection, by URL

    @classmethod
    def of(cls, dataset: Dataset, rule: SelectionRule, pending: Mapping[str, Dataset]) -> "WholeGroups":
        """`pending` has datasets as they are about to be committed."""
        known = marks_in(dataset, DuplicateFacts)
        if gone := [name for name in rule.whole_groups if name not in known]:
            raise DataError(f"It keeps the groups of {gone[0]!r} whole, and those marks are gone. Pass --overwrite.")
        marks = {name: known[name] for name in rule.whole_groups}
        parts = marks[rule.whole_groups[0]].partners_relied_on if marks and rule.fraction < 1 else {}
        partners = {number: pending.get(str(part.url)) or part.open(dataset) for number, part in parts.items()}
        held_out, holding = sorted(excluded_by_rule(dataset, rule)) if marks else [], dict[str, Dataset]()
        for url, part in partners_in(marks.values()).items():
            other = (pending.get(url) or open_partner(dataset, url)) if held_out else None
            if other and part.is_in(other) and other.manifest.selections.keys() & held_out:
                holding[url] = other
        return cls(dataset, marks, held_out, partners, holding)

    @property
    def uses_elsewhere(self) -> dict[str, dict[str, str]]:
        """By the URL of each other dataset, its selections that are kept out."""
        return {
            url: {name: each.content for name, each in other.manifest.selections.items() if name in self.held_out}
            for url, other in self.holding.items()
        }

    def hashes(self, own: Array, unit: RowRange) -> Array:
        """Given the hashes of a range of rows, the same with each marked row's replaced by its kept row's."""
        if not self.marks:
            return own
        matches, hashes = read_matches(self.dataset, next(iter(self.marks)), "train", unit.start, unit.stop), own.copy()
        for part, places in groups(matches["part"]):
            kept_in = RowHashes(Split(self.partners.get(part, self.dataset), "train"))
            rows, kept = matches["row"][places] - unit.start, matches["kept"][places]
            for start, stop, near in coalesce(kept, kept + 1, _ROWS_WORTH_SKIPPING, partition_rows()):
                hashes[rows[near]] = kept_in.fetch(start, stop)[kept[near] - start]
        return hashes

    def copies_of_held_out_rows(self, build: Build, label: str, settings: object) -> list[Shuffled]:
        """Run the stages that find the rows whose group has a held-out one, for each attribute of marks."""
        found = []
        for name, facts in self.marks.items() if self.held_out else ():
            own = Positions([rows_covered(self.dataset, name, "train")], partition_rows())
            kept = Positions([part.rows for part in facts.parts], partition_rows())
            send = partial(self._send_to_kept_rows, build.folder, name, kept)
            units = [unit for unit in kept.units() if self._has_the_marks(name, unit.part)]
            sent = build.receipts(f"{label}: gather the groups of {name}", send, units, settings)
            members = shuffle(build, f"{label}: groups of {name}", kept.partitioning(_MEMBER), sent)
            find = partial(self._find_held_groups, facts, members, own)
            held = build.receipts(f"{label}: find held-out groups of {name}", find, kept.units(), settings)
            found.append(shuffle(build, f"{label}: held-out groups of {name}", own.partitioning(_ROW), held))
        return found

    def _dataset_of(self, facts: DuplicateFacts, part: int) -> Dataset | None:
        """None for another dataset that holds nothing out."""
        return self.holding.get(url) if (url := facts.parts[part].url) else self.dataset

    def _has_the_marks(self, name: str, part: int) -> bool:
        """Whether a part's dataset matters here, and has its marks from the same comparison as this one."""
        dataset = self._dataset_of(facts := self.marks[name], part)
        theirs = dataset and facts_of(dataset, name, DuplicateFacts)
        return bool(theirs and theirs.runs == facts.runs)

    def _are_held(self, facts: DuplicateFacts, unit: PositionRange) -> Array:
        if (dataset := self._dataset_of(facts, unit.part)) is None:
            return np.zeros(len(unit), bool)
        names = [name for name in self.held_out if name in dataset.manifest.selections]
        return in_selections(dataset, names, "train", unit.start, unit.stop)

    def _send_to_kept_rows(self, folder: Folder, name: str, kept: Positions, unit: PositionRange) -> Receipt:
        """Sends each marked row to its kept row. One of another dataset goes without its number."""
        facts, by_kept = self.marks[name], kept.partitioning(_MEMBER)
        dataset = self._dataset_of(facts, unit.part)
        assert dataset
        matches = read_matches(dataset, name, "train", unit.start, unit.stop)
        members = by_kept.records(
            kept=kept.of(matches["part"], matches["kept"]),
            row=np.full_like(matches["row"], _ELSEWHERE) if facts.parts[unit.part].url else matches["row"],
            is_held=self._are_held(facts, unit)[matches["row"] - unit.start],
        )
        return Receipt({"runs": by_kept.write_run(folder, members)})

    def _find_held_groups(
        self, facts: DuplicateFacts, all_members: Shuffled, own: Positions, unit: PositionRange
    ) -> Receipt:
        """For a range of kept rows, lists every row here of each group that has a held-out one."""
        by_row, is_here = own.partitioning(_ROW), facts.parts[unit.part].url is None
        is_held = self._are_held(facts, unit)
        has_a_held_copy, runs = np.zeros(len(unit), bool), []
        for members in all_members.blocks(unit):
            has_a_held_copy[members["kept"][members["is_held"]] - unit.first_position] = True
        for members in all_members.blocks(unit):
            rows = members["row"][(is_held | has_a_held_copy)[members["kept"] - unit.first_position]]
            runs += by_row.write_run(all_members.folder, by_row.records(row=rows[rows != _ELSEWHERE]))
        kept_rows = unit.start + np.flatnonzero(has_a_held_copy & is_here)
        return Receipt({"runs": runs + by_row.write_run(all_members.folder, by_row.records(row=kept_rows))})
