"""Files that a job reads beside its dataset, such as scores or test items. They are read as any input is."""

import contextlib
from dataclasses import dataclass
from itertools import islice

from shardmill.formats.dataset.attachments import Attribute
from shardmill.formats.dataset.ledger import Ledger
from shardmill.formats.dataset.provenance import Provenance
from shardmill.formats.table import Table, TableReader
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.merge import Merge
from shardmill.jobs.inputs.named import Inputs, NamedInputs
from shardmill.jobs.inputs.rows import Reading
from shardmill.jobs.inputs.units import cut
from shardmill.jobs.options import Inputs as Given
from shardmill.jobs.options import as_list
from shardmill.jobs.rows.estimate import describe_sources
from shardmill.jobs.rows.filters import RowChoices
from shardmill.jobs.rows.named_fields import NamedFields
from shardmill.jobs.rows.recipe import Recipe
from shardmill.jobs.rows.splitting import Splitting
from shardmill.jobs.rows.work import RowWork

_LISTED_LOSSES = 5


@dataclass(frozen=True, kw_only=True)
class SideRows:
    rows: TableReader
    sources: Table
    losses: Table
    ledger: Ledger
    kept: dict[str, Attribute]

    @property
    def provenance(self) -> Provenance:
        return Provenance(TableReader(self.rows.folder, self.sources), TableReader(self.rows.folder, self.losses))

    def place(self, row: int) -> str:
        return self.provenance.describe(self.rows, row)


@dataclass(frozen=True)
class SideFiles:
    build: Build
    inputs: Inputs
    choices: RowChoices

    @classmethod
    def find(cls, build: Build, given: Given, reading: Reading, choices: RowChoices) -> "SideFiles":
        with build.staging() as staging:
            inputs = NamedInputs(inputs=as_list(given)).resolve(choices.widen(reading), build.folder.url, staging)
        build.outcome.passed_over = inputs.passed_over
        return cls(build, inputs, choices)

    @property
    def identity(self) -> object:
        identity = [self.inputs.sources, self.inputs.reading.identity, self.choices.keep_identity]
        return [*identity, "as written"] if self.inputs.reading.as_written else identity

    @property
    def plan(self) -> dict[str, object]:
        return describe_sources({source.url: source.size for source in self.inputs.sources})

    def __str__(self) -> str:
        first, *others = self.inputs.sources
        name = copy.label if (copy := self.inputs.copies.get(first.url)) else first.url
        return f"{name} and {len(others):,} more" if others else name

    def read(self, label: str, recipe: Recipe, settings: object) -> SideRows:
        build, reading = self.build, self.inputs.reading
        units = cut(self.inputs.sources, reading)
        fields = NamedFields(build, self.choices, ["train"], units[0].pieces[0], reading)
        fields.warn_of_misspellings()
        merge = Merge(build, recipe.schema, ["train"], copies=self.inputs.copies)
        work = RowWork(recipe, reading, build.folder, Splitting(), build.mode.skip_errors, self.choices)
        settings = [settings, reading.identity, self.choices.keep_identity]
        with contextlib.closing(build.receipts(label, work, units, settings)) as receipts:
            for unit, receipt in zip(units, receipts, strict=True):
                merge.add(unit.sources, receipt)
                fields.add(receipt, merge)
        tables = merge.tables()
        fields.refuse_unseen()
        rows = SideRows(
            rows=TableReader(build.folder, tables["splits"]["train"]),
            sources=tables["sources"],
            losses=tables["losses"],
            ledger=tables["ledger"],
            kept=fields.attributes({"request": build.request.digest}),
        )
        self._report_dropped(rows)
        return rows

    def _report_dropped(self, rows: SideRows) -> None:
        remarks = self.build.outcome.remarks
        if dropped := ", ".join(f"{count:,} ({reason})" for reason, count in rows.ledger.dropped.items()):
            remarks.append(f"Left out of {self}: {dropped}.")
        for loss in islice(rows.provenance.losses(), _LISTED_LOSSES):
            remarks.append(f"Lost: {loss}")
