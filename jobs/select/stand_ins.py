"""Removing duplicates never removes a text: where a group's kept row is not selected, a marked row stands in for it.

`score >= 3 and not duplicate` would drop a text whose kept copy has a score of 1 and whose marked copy has 5. So the
condition is first evaluated as if no row were marked. Each marked row that then passes is a candidate. If its kept
row does not pass itself, the candidate that `dedup` compared first is chosen, and its mark reads as false.

Held-out data must not come back in this way. Nothing stands in for a row of another split, nor for a group that has a
row in a selection which the condition keeps out.

A kept row in another dataset is judged by the same condition there. If that dataset lacks what the condition names, its
rows count as selected.

The shares of `dedup --spans` read as 0 meanwhile, since a copy repeats its kept row. `shares.py` then sees to them.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from shardmill.base.arrays import Array
from shardmill.base.errors import DamagedData, DataError, UsageError
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.attachments import SelectionRule
from shardmill.formats.rows.attributes import read_values
from shardmill.formats.rows.evidence import DuplicateFacts, Part, matches_of, read_matches
from shardmill.jobs.attach.held_out import in_selections
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.shuffle import Shuffled, shuffle
from shardmill.jobs.frame.stage import Receipt
from shardmill.jobs.select.criteria import Criteria, Shares, identity_of
from shardmill.jobs.stored.units import PositionRange, Positions, partition_rows
from shardmill.storage.folder import Folder

_CANDIDATE = np.dtype([("kept", "<i8"), ("turn", "<i8"), ("position", "<i8")])
_ROW = np.dtype([("row", "<i8")])
_VETO, _NOBODY = -1, np.iinfo(np.int64).max  # as turns: before every candidate, and after


@dataclass(frozen=True)
class StandIns:
    """For each attribute of marks that a condition names, the rows whose mark reads as false; and the other shares."""

    rows: dict[str, Shuffled] = field(default_factory=dict)
    barred: int = 0  # groups that get no stand-in, since one of their rows is kept out
    shared: int = 0  # kept rows that pass, though a row of their group is kept out
    shares: Shares = field(default_factory=dict)  # of `dedup --spans`, counting only the copies that are kept

    @property
    def identity(self) -> object:
        return [{name: rows.identity for name, rows in self.rows.items()}, identity_of(self.shares)]

    def among(self, start: int, stop: int) -> dict[str, Array]:
        flags = {}
        for name, stand_ins in self.rows.items():
            flags[name] = np.zeros(stop - start, bool)
            flags[name][stand_ins.read_rows(start, stop)["row"] - start] = True
        return flags


@dataclass(frozen=True)
class _GroupedSplit:
    """A split in which members of the groups lie: the one that is being selected from, or another dataset's."""

    criteria: Criteria
    rows: int  # so many of its first ones can be evaluated
    excluded: list[str]
    side_of_part: list[int]  # for each part that its marks name, or -1 where no row may stand in
    stand_ins: StandIns = field(default_factory=StandIns)  # for the attributes that have been seen to

    @classmethod
    def of(cls, criteria: Criteria, side_of_part: list[int]) -> "_GroupedSplit":
        rows = min(criteria.decidable, criteria.expression_columns.covered(criteria.split))
        return cls(criteria, rows, sorted(criteria.excluded_selections()), side_of_part)

    @property
    def identity(self) -> object:
        excluded = [self.criteria.dataset.manifest.selections[name].content for name in self.excluded]
        return [self.criteria.among.content, self.criteria.uses, excluded, self.side_of_part]

    def evaluate(self, unit: PositionRange) -> tuple[Array, Array]:
        """Which rows would pass if they were not marked, and which are in a selection that is kept out."""
        everyone = dict.fromkeys(self.criteria.duplicates, np.ones(len(unit), bool))
        criteria, unmarked = self.criteria, everyone | self.stand_ins.among(unit.start, unit.stop)
        passes = criteria.passes(unit.start, unit.stop, unmarked, dict.fromkeys(criteria.span_shares))
        return passes, in_selections(criteria.dataset, self.excluded, criteria.split, unit.start, unit.stop)

    def evaluate_kept_rows(self, name: str, unit: PositionRange) -> tuple[Array, Array]:
        """Which of a unit's rows are selected, and which are kept out. One that lacks an attribute is neither."""
        is_selected, is_kept_out = np.zeros((2, len(unit)), bool)
        if unit.start < self.rows:
            unit = replace(unit, stop=min(unit.stop, self.rows))
            passes, is_kept_out[: len(unit)] = self.evaluate(unit)
            is_marked = read_values(self.criteria.dataset, name, self.criteria.split, unit.start, unit.stop).data
            is_selected[: len(unit)] = passes & ~is_marked
        return is_selected, is_kept_out


def _propose_stand_ins(
    folder: Folder, name: str, sides: list[_GroupedSplit], positions: Positions, unit: PositionRange
) -> Receipt:
    """Sends each marked row that passes to its kept row as a candidate, or as a veto if it is kept out."""
    side = sides[unit.part]
    matches = read_matches(side.criteria.dataset, name, side.criteria.split, unit.start, unit.stop)
    kept_sides, places = np.take(side.side_of_part, matches["part"]), matches["row"] - unit.start
    if not (kept_sides >= 0).any():
        return Receipt({"runs": []})
    passes, is_kept_out = (flags[places] for flags in side.evaluate(unit))
    by_kept, own = positions.partitioning(_CANDIDATE), unit.first_position + places
    turns = np.where(is_kept_out, _VETO, matches.get("turn", own))
    candidates = by_kept.records(kept=positions.of(kept_sides, matches["kept"]), turn=turns, position=own)
    is_a_candidate = (kept_sides >= 0) & (passes | is_kept_out)
    return Receipt({"runs": by_kept.write_run(folder, candidates[is_a_candidate])})


def _choose_stand_ins(
    name: str, sides: list[_GroupedSplit], positions: Positions, proposed: Shuffled, unit: PositionRange
) -> Receipt:
    """For each kept row that is not selected and has no veto, takes the candidate that `dedup` compared first."""
    turns, chosen = np.full(len(unit), _NOBODY), np.zeros(len(unit), np.int64)
    is_vetoed = np.zeros(len(unit), bool)
    for candidates in proposed.blocks(unit):
        is_a_veto = candidates["turn"] == _VETO
        is_vetoed[candidates["kept"][is_a_veto] - unit.first_position] = True
        candidates = candidates[~is_a_veto]
        places = candidates["kept"] - unit.first_position
        np.minimum.at(turns, places, candidates["turn"])
        is_first = candidates["turn"] == turns[places]
        chosen[places[is_first]] = candidates["position"][is_first]
    is_wanted = (turns != _NOBODY) & (chosen < positions.counts[0])  # in the first side, a position is a row
    if not (is_wanted | is_vetoed).any():
        return Receipt({"runs": []}, facts={"barred": 0, "shared": 0})
    is_selected, is_kept_out = sides[unit.part].evaluate_kept_rows(name, unit)
    is_vacant, is_barred = is_wanted & ~is_selected, is_vetoed | is_kept_out
    by_row = positions.partitioning(_ROW)
    runs = by_row.write_run(proposed.folder, by_row.records(row=chosen[is_vacant & ~is_barred]))
    shared = int((is_selected & is_vetoed).sum()) if unit.part == 0 else 0
    return Receipt({"runs": runs}, facts={"barred": int((is_vacant & is_barred).sum()), "shared": shared})


class StandInSearch:
    """Finds the stand-ins for a rule. It is false if the rule names no attribute of `dedup`, and so needs none."""

    def __init__(self, criteria: Criteria, pending: Mapping[str, Dataset]) -> None:
        """Raises if the marks rely on rows that are gone. `pending` has datasets as they are about to be committed."""
        self._criteria, self._pending = criteria, pending
        self._sides = {name: self._sides_of(criteria, name, facts) for name, facts in criteria.duplicates.items()}

    def __bool__(self) -> bool:
        return bool(self._sides or self._criteria.span_shares)

    @property
    def identity(self) -> object:
        """All that the result depends on, in any of the datasets."""
        of_shares = {name: [_GroupedSplit.of(self._criteria, [])] for name in self._criteria.span_shares}
        return {name: [side.identity for side in sides] for name, sides in (self._sides | of_shares).items()}

    @property
    def uses_elsewhere(self) -> dict[str, dict[str, str]]:
        """By the URL of each other dataset, what the condition reads there."""
        others = (side.criteria for _, *sides in self._sides.values() for side in sides)
        return {criteria.dataset.folder.url: criteria.uses for criteria in others}

    def run(self, build: Build, label: str) -> StandIns:
        """Run the stages. Several attributes of marks are taken in turn, each among the rows that the last has left."""
        found = StandIns()
        for name, (own, *others) in self._sides.items():
            sides = [replace(own, stand_ins=found), *others]
            positions = Positions([len(side.criteria.among.stored) for side in sides], partition_rows())
            settings = [own.criteria.rule, name, self.identity, found.identity, positions]
            units = [
                replace(unit, stop=min(unit.stop, sides[unit.part].rows))
                for unit in positions.units()
                if unit.start < sides[unit.part].rows
            ]
            propose = partial(_propose_stand_ins, build.folder, name, sides, positions)
            sent = build.receipts(f"{label}: find candidates for {name}", propose, units, settings)
            candidates = shuffle(build, f"{label}: candidates for {name}", positions.partitioning(_CANDIDATE), sent)
            choose = partial(_choose_stand_ins, name, sides, positions, candidates)
            chosen = list(build.receipts(f"{label}: stand in for {name}", choose, positions.units(), settings))
            rows = shuffle(build, f"{label}: stand-ins for {name}", positions.partitioning(_ROW), chosen)
            barred, shared = (sum(receipt.facts[count] for receipt in chosen) for count in ("barred", "shared"))
            found = StandIns(found.rows | {name: rows}, found.barred + barred, found.shared + shared)
        return self._with_shares(build, label, found) if self._criteria.span_shares else found

    def _with_shares(self, build: Build, label: str, found: StandIns) -> StandIns:
        from shardmill.jobs.select.shares import shares_among_the_selected  # it imports numba

        settings = [self._criteria.rule, self.identity, found.identity]
        shares, barred = shares_among_the_selected(build, label, self._criteria, found.among, settings)
        return replace(found, shares=shares, barred=found.barred + barred)

    def _sides_of(self, criteria: Criteria, name: str, facts: DuplicateFacts) -> list[_GroupedSplit]:
        side_of_part = _only_own_part(facts, criteria.split, side=0)
        others: list[_GroupedSplit] = []
        for number, part in facts.partners_relied_on.items():
            partner = self._open(part, criteria.dataset, name)
            if part.split == criteria.split and (theirs := _same_criteria_in(partner, criteria, name)):
                side_of_part[number] = side = 1 + len(others)
                others.append(_GroupedSplit.of(theirs, _only_own_part(theirs.duplicates[name], criteria.split, side)))
        return [_GroupedSplit.of(criteria, side_of_part), *others]

    def _open(self, part: Part, dataset: Dataset, name: str) -> Dataset:
        try:
            return self._pending.get(part.url or "") or part.open(dataset)
        except DataError as error:
            raise DataError(
                f"Rows of {dataset.folder.url} are marked as {name} because {part.url} held their text, so dropping "
                f"them now could lose it. {error} Run `dedup` again on the datasets that you have, with --overwrite "
                "unless they have only moved."
            ) from None


def _only_own_part(facts: DuplicateFacts, split: str, side: int) -> list[int]:
    return [side if part.url is None and part.split == split else -1 for part in facts.parts]


def _same_criteria_in(partner: Dataset, criteria: Criteria, name: str) -> Criteria | None:
    """The same condition and repeats in another dataset, if they apply there. A missing selection means its split."""
    parent = partner.manifest.selections.get(criteria.rule.among)
    among = criteria.rule.among if parent and parent.split == criteria.split else criteria.split
    try:
        theirs = Criteria.of(
            partner, SelectionRule(criteria.rule.where, among, 1.0, seed=0, repeats=criteria.rule.repeats)
        )
        theirs.try_on_one_row()
    except DamagedData:
        raise
    except (DataError, UsageError):
        return None
    has_the_marks = (
        name in theirs.duplicates and matches_of(criteria.split) in partner.manifest.attributes[name].evidence
    )
    return theirs if has_the_marks else None
