"""Evaluating a selection's rule on a dataset, and comparing the result with the selection that was stored before."""

import contextlib
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np

from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.attachments import SELECTED, Selection
from shardmill.formats.rows.splits import Split, selection_fingerprint
from shardmill.formats.table import TableBuilder, write_shards
from shardmill.formats.table.digest import Digest
from shardmill.jobs.attach.attaching import PendingAttachment
from shardmill.jobs.attach.earlier_versions import options_of_rule
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.request import Request
from shardmill.jobs.frame.runner import InlineRunner
from shardmill.jobs.frame.shuffle import RowRange, row_ranges
from shardmill.jobs.frame.stage import Receipt
from shardmill.jobs.options import JobOptions
from shardmill.jobs.select.criteria import Criteria, describe_rule
from shardmill.jobs.select.stand_ins import StandIns, StandInSearch
from shardmill.jobs.sql.condition import FALSE, NULL
from shardmill.jobs.stored.units import content_ranges
from shardmill.storage.folder import Folder

OUTSIDE_THE_FRACTION = "outside --fraction"
_FEW_TOKENS = 1 << 26  # among so many, the stand-ins for repeated passages are found before Ray would have started


def _select_rows(criteria: Criteria, all_stand_ins: StandIns, unit: RowRange, *, writes: bool) -> Receipt:
    """Evaluates the rule on a range of the stored split, and writes the rows that pass, unless it only counts."""
    stand_ins = all_stand_ins.among(unit.start, unit.stop)
    chosen, is_null = criteria.evaluate(unit.start, unit.stop, stand_ins, all_stand_ins.shares)
    is_a_stand_in = np.any([np.zeros(len(chosen), bool), *stand_ins.values()], axis=0)
    if all_stand_ins.shares:
        is_a_stand_in |= ~criteria.evaluate(unit.start, unit.stop, stand_ins)[0]
    dropped: dict[str, int] = {}
    if criteria.condition:
        among = criteria.among.rows_before(unit.stop) - criteria.among.rows_before(unit.start)
        dropped = {FALSE: among - int(chosen.sum() + is_null.sum()), NULL: int(is_null.sum())}
    if criteria.rule.fraction < 1:
        in_fraction = criteria.in_fraction(unit.start, unit.stop)
        dropped[OUTSIDE_THE_FRACTION] = int((chosen & ~in_fraction).sum())
        chosen &= in_fraction

    places, offsets = np.flatnonzero(chosen), criteria.among.stored_content.offsets(unit.start, unit.stop)
    lengths = offsets[places + 1] - offsets[places]
    columns = {"row": unit.start + places, "start": offsets[places], "ends": lengths.cumsum()}
    facts = {
        "digest": msgspec.to_builtins(Digest.of(columns["row"])),
        "values": int(lengths.sum()),
        "dropped": dropped,
        "stand-ins": int((is_a_stand_in & chosen).sum()),
    }
    shards = write_shards(criteria.dataset.folder, SELECTED, columns) if writes else []
    return Receipt({"rows": shards}, facts=facts)


@dataclass(frozen=True)
class Totals:
    """How many rows and values some units have selected, and why they dropped the others."""

    digest: Digest  # of the rows' numbers
    values: int
    dropped: dict[str, int]
    stand_ins: int

    @classmethod
    def of(cls, receipts: list[Receipt]) -> "Totals":
        digest = sum((Digest(*receipt.facts["digest"]) for receipt in receipts), Digest())
        dropped = sum((Counter(receipt.facts["dropped"]) for receipt in receipts), Counter[str]())
        values, stand_ins = (sum(receipt.facts[name] for receipt in receipts) for name in ("values", "stand-ins"))
        return cls(digest, values, dict(sorted(dropped.items())), stand_ins)

    @property
    def rows(self) -> int:
        return self.digest.rows

    def describe(self, among: Split) -> str:
        traits = among.dataset.manifest.traits
        text = f"{self.rows:,} of {len(among):,} {traits.rows_name}"
        if traits.has_ids:
            text += f" and {self.values:,} of {among.value_count:,} tokens"
        dropped = ", ".join(f"{count:,} {reason}" for reason, count in self.dropped.items())
        return f"{text} (dropped: {dropped})" if dropped else text


@dataclass(frozen=True)
class Selected:
    """The rows that a rule selects now, beside the selection that is stored under its name."""

    of_old_rows: list[Receipt]  # those on which the stored selection has decided
    of_new_rows: list[Receipt]
    stored: Selection | None
    stand_ins: StandIns

    @cached_property
    def totals(self) -> Totals:
        return Totals.of(self.of_old_rows + self.of_new_rows)

    @cached_property
    def changes_old_rows(self) -> bool:
        return self.stored is not None and Totals.of(self.of_old_rows).digest != self.stored.rows.digests["row"]


class Evaluation:
    """One evaluation of a selection's rule, on as many rows as it can decide."""

    def __init__(
        self, build: Build, name: str, criteria: Criteria, pending: Mapping[str, Dataset] | None = None
    ) -> None:
        """`pending` has datasets as they are about to be committed."""
        self._build, self._name, self.criteria = build, name, criteria
        self._search, self._covers = StandInSearch(criteria, pending or {}), criteria.decidable
        self._stored = criteria.dataset.manifest.selections.get(name)

    @cached_property
    def pending(self) -> PendingAttachment[Selection]:
        criteria, options = self.criteria, options_of_rule(self.criteria.rule)
        inputs = [criteria.among.content, self._covers, criteria.uses, self._search.identity]
        return PendingAttachment(self._build, criteria.dataset, self._name, Selection, "select", options, inputs)

    @cached_property
    def units(self) -> list[RowRange]:
        """Ranges of the stored split. None has both rows that the stored selection covers and later ones."""
        among, rows = self.criteria.among, min(self.criteria.among.extent, self._covers)
        if self.criteria.reads_content:
            whole = content_ranges(among.stored_content)
        else:
            whole = row_ranges(rows, bytes_each=8, records_each=4)
        cuts = {unit.start for unit in whole} | {rows, self._stored.covers if self._stored else 0}
        row_bytes = sum(unit.size for unit in whole) // max(whole[-1].stop, 1) if whole else 0
        bounds = pairwise(sorted(cut for cut in cuts if cut <= rows))
        return [RowRange(start, stop, (stop - start) * row_bytes) for start, stop in bounds]

    @property
    def is_small(self) -> bool:
        """Whether the evaluation is one unit of work, apart from the cut after the old rows."""
        cut = self._stored.covers if self._stored else 0
        if self.criteria.repeats and self.criteria.among.stored.table.counts["ids"] > _FEW_TOKENS:
            return False
        return all(unit.start in (0, cut) for unit in self.units)

    def run(self, label: str) -> Selected:
        stand_ins = self._search.run(self._build, label)
        settings = [self.pending.record, self.criteria.rule, self.criteria.among.stored.table, stand_ins.identity]
        work = partial(_select_rows, self.criteria, stand_ins, writes=True)
        return self._selected(list(self._build.receipts(label, work, self.units, settings)), stand_ins)

    def count(self) -> Selected:
        """Evaluate the rule without writing to the dataset. Stand-ins are then sought here, in a temporary folder."""
        if not self._search:
            work = partial(_select_rows, self.criteria, StandIns(), writes=False)
            return self._selected(self._build.workers.run_unchecked(work, self.units), StandIns())
        with self._temporary_build() as build:
            stand_ins = self._search.run(build, "count")
            receipts = [_select_rows(self.criteria, stand_ins, unit, writes=False) for unit in self.units]
            return self._selected(receipts, stand_ins)

    def selection_of(self, selected: Selected) -> Selection:
        """The attachment for the selected rows. If the old rows are the same, it extends the stored table."""
        dataset, stored, totals = self.criteria.dataset, self._stored, selected.totals
        is_the_same = stored and not selected.changes_old_rows and stored.split == self.criteria.split
        extended = stored if stored and is_the_same and not dataset.damage(stored.tables()) else None
        listed = TableBuilder(dataset.folder, SELECTED, extended.rows if extended else None)
        receipts = selected.of_new_rows if extended else selected.of_old_rows + selected.of_new_rows
        values = extended.values if extended else 0
        for receipt in receipts:
            for shard in receipt.shards["rows"]:
                shard.first_value = values
                listed.add([shard])
            values += receipt.facts["values"]
        rows = listed.write()
        fingerprint = selection_fingerprint(Split(dataset, self.criteria.split).content, rows.digests)
        facts: dict[str, Any] = {"of": self.criteria.among.rows_before(self._covers), "dropped": totals.dropped}
        return Selection(
            split=self.criteria.split,
            rows=rows,
            values=totals.values,
            fingerprint=stored.fingerprint if stored and is_the_same and rows.rows == stored.rows.rows else fingerprint,
            covers=self._covers,
            uses=self.criteria.uses,
            uses_elsewhere=self._search.uses_elsewhere,
            rule=self.criteria.rule,
            facts=facts,
            made_from=describe_rule(self.criteria.rule),
            **self.pending.record,
        )

    def _selected(self, receipts: list[Receipt], stand_ins: StandIns) -> Selected:
        old_units = sum(unit.stop <= self._stored.covers for unit in self.units) if self._stored else 0
        return Selected(receipts[:old_units], receipts[old_units:], self._stored, stand_ins)

    @contextlib.contextmanager
    def _temporary_build(self) -> Iterator[Build]:
        with tempfile.TemporaryDirectory() as folder:
            build = Build(Folder(folder), InlineRunner(), JobOptions(quiet=True))
            with build.running(on_a_dataset=False):
                kind = self.criteria.dataset.manifest.kind
                build.name(Request(title="select", kind=kind, options={"name": self._name}))
                yield build
