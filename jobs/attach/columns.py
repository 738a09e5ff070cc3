"""The one way to compute columns from a dataset's stored rows, and to attach them.

A job writes a `BatchProcessor`: a function of a batch of rows, with what it gives and whether it needs a GPU. This
module cuts the rows into units, runs the processor on the workers, and merges its results into tables. After an append
it computes only the new rows, and puts them after the old ones. A job enters at the level that it needs:

- `attach_attributes` is a whole job, from claiming the names to the commit.
- `compute_attributes` leaves those two to a job that has stages of its own, as `decontaminate` does.
- `compute_tables` gives plain tables for one split, such as the signatures of `dedup` or the vectors of `embed`.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import msgspec

from shardmill.base.errors import DataError, listing, require
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.attachments import VALUE_COLUMNS, Attribute, ValueType
from shardmill.formats.rows.attributes import Values
from shardmill.formats.table import Schema, ShardWriter, Table, TableBuilder
from shardmill.jobs.attach.attaching import PendingAttachment, claim, commit
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.findings import Finding
from shardmill.jobs.frame.outcome import describe_sources
from shardmill.jobs.frame.shuffle import RowRange
from shardmill.jobs.frame.stage import Receipt
from shardmill.jobs.rows.kept import FieldMerge, FieldWriter
from shardmill.jobs.stored.reader import open_reader
from shardmill.jobs.stored.rows import RowReader

Findings = defaultdict[str, Finding]
PendingAttribute = PendingAttachment[Attribute]


@dataclass(frozen=True)
class Inferred:
    """In place of an attribute's type, where its values decide that, as under `--keep`."""

    source: str  # what messages call the values
    as_text: bool = False


@dataclass(frozen=True)
class Result:
    """What a processor makes of one batch."""

    values: Mapping[str, Any] = field(default_factory=dict)  # by attribute: one for each row, None or masked for a null
    tables: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # by table: columns of any number of rows
    findings: Mapping[str, Finding] = field(default_factory=dict)  # rows to count, by a name of the job's choice


@dataclass(kw_only=True)
class BatchProcessor:
    """A function of a batch of stored rows. Each worker keeps one copy, so it may cache what is slow to load."""

    needs_gpu: ClassVar[bool] = False

    # The attributes to compute. Those that are stored already are taken out, and their values ignored.
    attributes: Mapping[str, ValueType | Inferred] = field(default_factory=dict)

    def __call__(self, rows: Any) -> Result:
        raise NotImplementedError

    def reader(self, dataset: Dataset, split: str) -> RowReader[Any]:
        return open_reader(dataset, split)

    def evidence_of(self, attribute: str) -> dict[str, Schema]:
        """The further tables that are stored with an attribute. In their names, `{split}` stands for each split."""
        return {}

    def tables(self) -> dict[str, Schema]:
        """The columns of all tables in a `Result`. This is asked on a worker, unless a split has no rows."""
        return {name: schema for attribute in self.attributes for name, schema in self.evidence_of(attribute).items()}

    def settings(self) -> object:
        """What shapes the results besides the command's options. A killed run is resumed only under equal ones."""
        return None

    def finish(self, build: Build, attributes: dict[str, Attribute], findings: Findings) -> None:
        """On the driver, before the commit: report the findings, complete the attributes, or refuse."""


def attach_attributes(label: str, pending: Sequence[PendingAttribute], processor: BatchProcessor) -> None:
    """Compute and commit those of a dataset's `pending` attributes that are missing or do not cover all its rows."""
    if not (pending := claim(pending)):
        return
    build, dataset = pending[0].build, pending[0].dataset
    if not build.options.dry_run:
        return commit(compute_attributes(label, pending, processor))
    first_rows = {split: min(_rows_covered(each, split) for each in pending) for split in dataset.manifest.splits}
    build.planned(*plan_reading([(processor.reader(dataset, split), row) for split, row in first_rows.items()]))


def plan_reading(readers: Sequence[tuple[RowReader[Any], int]]) -> tuple[int, dict[str, Any]]:
    """For a dry run, the number of units and the input that some readers have, each from a row on."""
    sizes, count = defaultdict[str, int](int), 0
    for reader, first_row in readers:
        for unit in reader.units(first_row):
            sizes[reader.source_of(unit)] += unit.size
            count += 1
    return count, describe_sources(sizes)


def compute_attributes(
    label: str, pending: Sequence[PendingAttribute], processor: BatchProcessor
) -> dict[PendingAttribute, Attribute]:
    """Compute attributes of one dataset, in all its splits. Those that lack the same rows share a pass over them."""
    passes = defaultdict[tuple[int, ...], list[PendingAttribute]](list)
    for each in pending:
        passes[tuple(_rows_covered(each, split) for split in each.dataset.manifest.splits)].append(each)
    made: dict[PendingAttribute, Attribute] = {}
    for together in passes.values():
        narrowed = replace(processor, attributes={each.name: processor.attributes[each.name] for each in together})
        made |= _compute_in_one_pass(label if len(passes) == 1 else f"{label} {together[0].name}", together, narrowed)
    return made


def compute_tables(
    build: Build,
    label: str,
    processor: BatchProcessor,
    reader: RowReader[Any],
    options: object,
    first_row: int = 0,
    previous: Mapping[str, Table | None] | None = None,
    on_receipt: Callable[[Receipt], None] = lambda receipt: None,
) -> tuple[dict[str, Table], Findings]:
    """Run a processor on a reader's rows from `first_row` on. `previous` has the tables of the rows before that.

    `options` are those of the command that shape the results. Gives the processor's tables and those of its
    attributes of a fixed type, each by its name.
    """
    before = {name: table for name, table in (previous or {}).items() if table}
    builders = {name: TableBuilder(build.folder, table.columns, table) for name, table in before.items()}
    findings, work = Findings(Finding), _ProcessUnit(processor, reader)
    if units := reader.units(first_row):
        settings = [options, processor.attributes, processor.settings(), reader.identity]
        for receipt in build.receipts(label, work, units, settings, gpu=processor.needs_gpu):
            for name, schema in msgspec.convert(receipt.facts["schemas"], dict[str, Schema]).items():
                if name not in builders:
                    builders[name] = TableBuilder(build.folder, schema)
                builders[name].add(receipt.shards[name])
            for name, finding in msgspec.convert(receipt.facts["findings"], dict[str, Finding]).items():
                findings[name] += finding
            on_receipt(receipt)
    elif not builders:
        builders = {name: TableBuilder(build.folder, schema) for name, schema in work.schemas().items()}
    return {name: builder.write() for name, builder in builders.items()}, findings


def _rows_covered(pending: PendingAttribute, split: str) -> int:
    table = pending.previous.splits.get(split) if pending.previous else None
    return table.rows if table else 0


def _key_of(attribute: str) -> str:
    """The name of an attribute's values among a processor's tables. No table of evidence has a slash in its name."""
    return f"/{attribute}"


def _compute_in_one_pass(
    label: str, pending: list[PendingAttribute], processor: BatchProcessor
) -> dict[PendingAttribute, Attribute]:
    build, dataset = pending[0].build, pending[0].dataset
    splits, findings = list(dataset.manifest.splits), Findings(Finding)
    attributes, merges = {}, {}
    for each in pending:
        if isinstance(type_ := processor.attributes[each.name], Inferred):
            merges[each.name] = FieldMerge(build, each.name, type_.source, splits, each.previous, type_.as_text)
        else:
            require(type_ in VALUE_COLUMNS, f"An attribute's type is one of {listing(list(VALUE_COLUMNS))}.")
            if each.previous and each.previous.type != type_:
                each.refuse(f"has the type {each.previous.type}, and not {type_}")
            attributes[each.name] = Attribute(type=type_, splits={}, made_from=each.command, **each.record)

    for split in splits:
        reader, previous = processor.reader(dataset, split), {}
        for each in pending:
            if each.previous and each.name in attributes:
                previous[_key_of(each.name)] = each.previous.splits.get(split)
                for name in processor.evidence_of(each.name):
                    previous[name] = each.previous.evidence.get(name.format(split=split))

        def merge_inferred(receipt: Receipt, reader: RowReader[Any] = reader) -> None:
            for merge in merges.values():
                merge.add(receipt, reader.place_of)

        stage = label if dataset.manifest.traits.is_index else f"{label} {split}"
        options, first_row = [each.record for each in pending], _rows_covered(pending[0], split)
        tables, found = compute_tables(build, stage, processor, reader, options, first_row, previous, merge_inferred)
        for name, attribute in attributes.items():
            attribute.splits[split] = tables[_key_of(name)]
            attribute.evidence |= {each.format(split=split): tables[each] for each in processor.evidence_of(name)}
        for name, finding in found.items():
            findings[name] += finding

    attributes |= {
        each.name: merges[each.name].attribute(each.command, each.record) for each in pending if each.name in merges
    }
    processor.finish(build, attributes, findings)
    return {each: attributes[each.name] for each in pending}


@dataclass
class _ProcessUnit:
    """Runs on a worker: writes the results of each batch of a unit."""

    processor: BatchProcessor
    reader: RowReader[Any]

    def schemas(self) -> dict[str, Schema]:
        types = self.processor.attributes.items()
        of_values = {_key_of(name): VALUE_COLUMNS[type_] for name, type_ in types if not isinstance(type_, Inferred)}
        return of_values | self.processor.tables()

    def __call__(self, unit: RowRange) -> Receipt:
        folder, schemas, types = self.reader.dataset.folder, self.schemas(), self.processor.attributes
        findings = Findings(Finding)
        receipt = Receipt(facts={"schemas": schemas, "findings": findings})
        inferring = {name: FieldWriter(folder, name, receipt) for name in types if isinstance(types[name], Inferred)}
        with contextlib.ExitStack() as open_writers:
            writers = {name: open_writers.enter_context(ShardWriter(folder, each)) for name, each in schemas.items()}
            for rows in self.reader.batches(unit):
                result = self.processor(rows)
                for name, type_ in types.items():
                    if len(values := result.values[name]) != len(rows):
                        raise DataError(f"The attribute {name!r} got {len(values):,} values for {len(rows):,} rows.")
                    if isinstance(type_, Inferred):
                        inferring[name].append(self.reader.split.name, list(values), rows.numbers, are_cells=False)
                    else:
                        writers[_key_of(name)].append(Values.of(type_, values).columns)
                for name in writers.keys() & result.tables.keys():
                    writers[name].append(result.tables[name])
                for name, finding in result.findings.items():
                    findings[name] += finding
            receipt.shards = {name: writer.finish() for name, writer in writers.items()}
        for field_writer in inferring.values():
            field_writer.finish()
        return receipt
