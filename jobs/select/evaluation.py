"""Evaluating a selection's rule on a dataset, and comparing the result with the selection that was stored before."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import msgspec
import numpy as np

from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.attachments import COPIES, SELECTED, Repetition, Selection
from shardmill.formats.rows.splits import Split, selection_fingerprint
from shardmill.formats.table import Table, TableBuilder, write_shards, write_table
from shardmill.formats.table.digest import Digest
from shardmill.jobs.attach.attaching import PendingAttachment
from shardmill.jobs.attach.earlier_versions import options_of_rule
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.request import Request
from shardmill.jobs.frame.runner import InlineRunner
from shardmill.jobs.frame.shuffle import RowRange
from shardmill.jobs.frame.stage import Receipt, shards_in
from shardmill.jobs.options import JobOptions
from shardmill.jobs.select.budget import FilledBudget
from shardmill.jobs.select.choosing import OVER_THE_BUDGET, Choosing
from shardmill.jobs.select.criteria import Criteria, describe_rule
from shardmill.jobs.select.passes import Passes
from shardmill.jobs.select.stand_ins import StandIns, StandInSearch
from shardmill.jobs.select.totals import Totals
from shardmill.jobs.select.whole_groups import WholeGroups
from shardmill.jobs.stored.units import attribute_ranges
from shardmill.storage.folder import Folder
from shardmill.storage.scratch import scratch_folder

_FEW_TOKENS = 1 << 26  # among so many, the stand-ins for repeated passages are found before Ray would have started


def _select_rows(choosing: Choosing, budget: FilledBudget | None, unit: RowRange, *, writes: bool) -> Receipt:
    """Applies the rule to a range of the stored split, and writes the rows that it keeps, unless it only counts."""
    rows, criteria = choosing.rows(unit), choosing.criteria
    funnel = rows.before_the_budget()
    if budget:
        funnel.dropped[OVER_THE_BUDGET] = funnel.remove("--max-tokens", ~budget.fits(unit))
    places = np.flatnonzero(funnel.copies)
    copies, lengths = funnel.copies[places], funnel.lengths[places]
    totals = Totals(
        digest=Digest.of(unit.start + places),
        copies_digest=Digest.of(copies),
        rows=int(copies.sum()),
        values=int((copies * lengths).sum()),
        distinct_values=int(lengths.sum()),
        most_copies=int(copies.max(initial=0)),
        stand_ins=int(rows.are_stand_ins()[places].sum()),
        dropped=funnel.dropped,
        funnel=funnel.steps,
    )
    receipt = Receipt(facts=msgspec.to_builtins(totals))
    if writes:
        columns = {"row": unit.start + places, "start": rows.offsets[places], "ends": lengths.cumsum()}
        receipt.shards["rows"] = write_shards(criteria.dataset.folder, SELECTED, columns)
        if criteria.repeats or criteria.among.has_repeats:
            receipt.shards["copies"] = write_shards(criteria.dataset.folder, COPIES, {"copies": copies})
    return receipt


@dataclass(frozen=True)
class Selected:
    """The rows that a rule selects now, beside the selection that is stored under its name."""

    of_old_rows: list[Receipt]  # those on which the stored selection has decided
    of_new_rows: list[Receipt]
    stored: Selection | None
    stand_ins: StandIns
    budget: FilledBudget | None

    @cached_property
    def totals(self) -> Totals:
        return Totals.of(self.of_old_rows + self.of_new_rows)

    @cached_property
    def changes_old_rows(self) -> bool:
        if self.stored is None:
            return False
        old, repetition = Totals.of(self.of_old_rows), self.stored.repetition
        has_the_copies = old.copies_digest == repetition.copies.digests["copies"] if repetition else old.most_copies < 2
        return not (has_the_copies and old.digest == self.stored.distinct.rows.digests["row"])


class Evaluation:
    """One evaluation of a selection's rule, on as many rows as it can decide."""

    def __init__(
        self, build: Build, name: str, criteria: Criteria, pending: Mapping[str, Dataset] | None = None
    ) -> None:
        """`pending` has datasets as they are about to be committed."""
        self._build, self._name, self.criteria = build, name, criteria
        self._search, self._covers = StandInSearch(criteria, pending or {}), criteria.decidable
        self._whole_groups = WholeGroups.of(criteria.dataset, criteria.rule, pending or {})
        self._stored = criteria.dataset.manifest.selections.get(name)

    @cached_property
    def pending(self) -> PendingAttachment[Selection]:
        criteria, options = self.criteria, options_of_rule(self.criteria.rule)
        inputs = [criteria.among.content, self._covers, criteria.uses, self._search.identity]
        inputs += filter(None, [self._whole_groups.uses_elsewhere])
        return PendingAttachment(self._build, criteria.dataset, self._name, Selection, "select", options, inputs)

    @cached_property
    def units(self) -> list[RowRange]:
        """Ranges of the stored split. None has both rows that the stored selection covers and later ones."""
        among, cuts = self.criteria.among, [self._stored.covers] if self._stored else []
        return attribute_ranges(among, min(among.extent, self._covers), self.criteria.reads_content, cuts)

    @property
    def is_small(self) -> bool:
        """Whether the evaluation is one unit of work, apart from the cut after the old rows."""
        cut = self._stored.covers if self._stored else 0
        if self.criteria.span_shares and self.criteria.among.stored.table.counts["ids"] > _FEW_TOKENS:
            return False
        return all(unit.start in (0, cut) for unit in self.units)

    def run(self, label: str) -> Selected:
        choosing, budget, settings = self._prepare(self._build, label)
        work = partial(_select_rows, choosing, budget, writes=True)
        return self._selected(list(self._build.receipts(label, work, self.units, settings)), choosing, budget)

    def count(self) -> Selected:
        """Evaluate the rule without writing to the dataset. Shuffles then run here, in a temporary folder."""
        if not (self._search or self._whole_groups.held_out) and self.criteria.rule.max_tokens is None:
            choosing = Choosing(self.criteria, StandIns(), self._whole_groups)
            work = partial(_select_rows, choosing, None, writes=False)
            return self._selected(self._build.workers.run_unchecked(work, self.units), choosing, None)
        with self._temporary_build() as build:
            choosing, budget, _ = self._prepare(build, "count")
            receipts = [_select_rows(choosing, budget, unit, writes=False) for unit in self.units]
            return self._selected(receipts, choosing, budget)

    def selection_of(self, selected: Selected, label: str) -> Selection:
        """The attachment for the selected rows. If it repeats some, a last stage lays their copies out."""
        criteria, stored, totals = self.criteria, self._stored, selected.totals
        facts: dict[str, Any] = {
            "of": criteria.among.distinct.rows_before(self._covers),
            "dropped": totals.dropped,
            "funnel": msgspec.to_builtins(totals.funnel),
        }
        rows, repetition = self._distinct_rows(selected), None
        if totals.most_copies > 1:
            receipts = selected.of_old_rows + selected.of_new_rows
            listed, copies = (list(shards_in(receipts, name)) for name in ("rows", "copies"))
            passes = Passes.deal(self._build, label, listed, copies, totals.most_copies)
            repetition = Repetition(
                passes=passes.counts,
                distinct=rows,
                distinct_values=totals.distinct_values,
                copies=self._copies(selected),
            )
            rows, facts["closest_copies"] = passes.rows, passes.closest
        fingerprint = selection_fingerprint(Split(criteria.dataset, criteria.split).content, rows.digests)
        if stored and (stored.split, stored.rows.digests) == (criteria.split, rows.digests):
            fingerprint = stored.fingerprint  # though the split may have grown
        elsewhere = self._search.uses_elsewhere
        for url, held_out in self._whole_groups.uses_elsewhere.items():
            elsewhere[url] = elsewhere.get(url, {}) | held_out
        return Selection(
            split=criteria.split,
            rows=rows,
            repetition=repetition,
            values=totals.values,
            fingerprint=fingerprint,
            covers=self._covers,
            uses=criteria.uses,
            uses_elsewhere=elsewhere,
            rule=criteria.rule,
            facts=facts,
            made_from=describe_rule(criteria.rule),
            **self.pending.record,
        )

    def _prepare(self, build: Build, label: str) -> tuple[Choosing, FilledBudget | None, object]:
        """Run the stages that look at all rows together. Also gives all that shapes a unit's choice after them."""
        stand_ins, rule = self._search.run(build, label), self.criteria.rule
        settings = [self.pending.record, rule, self.criteria.among.stored.table, stand_ins.identity]
        near_held_out = self._whole_groups.copies_of_held_out_rows(build, label, settings)
        choosing = Choosing(self.criteria, stand_ins, self._whole_groups, near_held_out)
        if rule.max_tokens is None or not self.units:
            return choosing, None, settings
        budget = FilledBudget.fill(build, label, choosing, self.units, settings)
        return choosing, budget, [settings, budget.rows.identity]

    def _extended(self, selected: Selected) -> Selection | None:
        """The stored selection, if it is whole and says the same of the old rows, so that its tables can go on."""
        stored = self._stored
        is_the_same = stored and not selected.changes_old_rows and stored.split == self.criteria.split
        return stored if stored and is_the_same and not self.criteria.dataset.damage(stored.tables()) else None

    def _copies(self, selected: Selected) -> Table:
        repetition = (extended := self._extended(selected)) and extended.repetition
        receipts = selected.of_new_rows if repetition else selected.of_old_rows + selected.of_new_rows
        before = repetition.copies if repetition else None
        return write_table(self.criteria.dataset.folder, COPIES, shards_in(receipts, "copies"), before)

    def _distinct_rows(self, selected: Selected) -> Table:
        """The list of the selected rows, each once."""
        dataset, extended = self.criteria.dataset, (stored := self._extended(selected)) and stored.distinct
        listed = TableBuilder(dataset.folder, SELECTED, extended.rows if extended else None)
        values = extended.values if extended else 0
        for receipt in selected.of_new_rows if extended else selected.of_old_rows + selected.of_new_rows:
            listed.add(msgspec.structs.replace(shard, first_value=values) for shard in receipt.shards["rows"])
            values += receipt.facts["distinct_values"]
        return listed.write()

    def _selected(self, receipts: list[Receipt], choosing: Choosing, budget: FilledBudget | None) -> Selected:
        old_units = sum(unit.stop <= self._stored.covers for unit in self.units) if self._stored else 0
        return Selected(receipts[:old_units], receipts[old_units:], self._stored, choosing.stand_ins, budget)

    @contextlib.contextmanager
    def _temporary_build(self) -> Iterator[Build]:
        with scratch_folder() as folder:
            build = Build(Folder(folder), InlineRunner(), JobOptions(quiet=True))
            with build.running(on_a_dataset=False):
                kind = self.criteria.dataset.manifest.kind
                build.name(Request(title="select", kind=kind, options={"name": self._name}))
                yield build
