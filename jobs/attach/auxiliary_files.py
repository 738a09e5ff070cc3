"""Files that a job reads besides its dataset, such as scores or test items, in any input format."""

from dataclasses import dataclass
from itertools import islice

from shardmill.formats.dataset.attachments import Attribute
from shardmill.formats.dataset.provenance import Provenance
from shardmill.formats.table import Table, TableReader
from shardmill.formats.table.digest import hash_json
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.merge import Merge
from shardmill.jobs.frame.outcome import describe_sources
from shardmill.jobs.inputs.named import Inputs, NamedInputs
from shardmill.jobs.inputs.rows import Reading
from shardmill.jobs.inputs.units import cut
from shardmill.jobs.options import Inputs as Given
from shardmill.jobs.options import ReadingOptions, as_list
from shardmill.jobs.rows.filters import RowChoices
from shardmill.jobs.rows.named_fields import NamedFields
from shardmill.jobs.rows.recipe import Recipe
from shardmill.jobs.rows.splitting import Splitting
from shardmill.jobs.rows.work import RowWork

_LISTED_LOSSES = 5


@dataclass(frozen=True, kw_only=True)
class AuxiliaryRows:
    """The rows of some files as tables in the job's folder, with where each row came from."""

    rows: TableReader
    sources: Table
    losses: Table
    kept: dict[str, Attribute]  # the fields of `--keep`, by name. Each has the one split `train`

    @property
    def provenance(self) -> Provenance:
        return Provenance(TableReader(self.rows.folder, self.sources), TableReader(self.rows.folder, self.losses))

    def place(self, row: int) -> str:
        """A row's file and line, for a message."""
        return self.provenance.describe(self.rows, row)


@dataclass(frozen=True)
class AuxiliaryFiles:
    """Files that `find` has listed. A job names its command by their `identity`, and then calls `read`."""

    build: Build
    inputs: Inputs
    choices: RowChoices

    @classmethod
    def find(cls, build: Build, given: Given, reading: Reading, choices: RowChoices) -> "AuxiliaryFiles":
        with build.staging() as staging:
            inputs = NamedInputs(inputs=as_list(given)).resolve(choices.widen(reading), build.folder.url, staging)
        build.outcome.passed_over = inputs.passed_over
        return cls(build, inputs, choices)

    @property
    def identity(self) -> dict[str, object]:
        """The files and how they are read, as named options of the command."""
        return {"files": hash_json(self.inputs.sources), **ReadingOptions.of(self.inputs.reading).shaping()}

    @property
    def plan(self) -> dict[str, object]:
        """What a dry run says of the files."""
        return describe_sources({source.url: source.size for source in self.inputs.sources})

    def __str__(self) -> str:
        first, *others = self.inputs.sources
        name = copy.label if (copy := self.inputs.copies.get(first.url)) else first.url
        return f"{name} and {len(others):,} more" if others else name

    def read(self, label: str, recipe: Recipe, settings: object) -> AuxiliaryRows:
        """Run a stage that turns the files' rows into a table. `settings` is all that shapes the recipe's output."""
        build, reading = self.build, self.inputs.reading
        units = cut(self.inputs.sources, reading)
        fields = NamedFields(build, self.choices, ["train"], units[0].pieces[0], reading)
        fields.warn_of_misspellings()
        merge = Merge(build, recipe.schema, ["train"], copies=self.inputs.copies)
        work = RowWork(recipe, reading, build.folder, Splitting(), build.options.skip_errors, self.choices)
        settings = [settings, reading, self.choices.keep_identity]
        receipts = build.receipts(label, work, units, settings)
        for unit, receipt in zip(units, receipts, strict=True):
            merge.add(unit.sources, receipt)
            fields.add(receipt, merge)
        tables = merge.tables()
        fields.refuse_unseen()
        rows = AuxiliaryRows(
            rows=TableReader(build.folder, tables["splits"]["train"]),
            sources=tables["sources"],
            losses=tables["losses"],
            kept=fields.attributes({"request": build.request.digest}),
        )
        if dropped := ", ".join(f"{count:,} ({reason})" for reason, count in tables["ledger"].dropped.items()):
            build.outcome.remarks.append(f"Left out of {self}: {dropped}.")
        build.outcome.remarks += [f"Lost: {loss}" for loss in islice(rows.provenance.losses(), _LISTED_LOSSES)]
        return rows
