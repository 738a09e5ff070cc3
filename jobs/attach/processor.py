"""`BatchProcessor`, which a job subclasses to compute columns, and what runs one on a worker."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from shardmill.base.arrays import Array
from shardmill.base.errors import DataError
from shardmill.base.threads import MAX_THREADS
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.attachments import VALUE_COLUMNS, Attribute, ValueType
from shardmill.formats.rows.attributes import Values
from shardmill.formats.rows.partial import COMPUTED
from shardmill.formats.table import Schema, ShardWriter
from shardmill.jobs.attach.scope import Scope, SparseRange
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.findings import Finding
from shardmill.jobs.frame.shuffle import RowRange
from shardmill.jobs.frame.stage import Receipt
from shardmill.jobs.rows.kept import FieldWriter
from shardmill.jobs.stored.reader import open_reader
from shardmill.jobs.stored.rows import RowReader

Findings = defaultdict[str, Finding]


@dataclass(frozen=True)
class Inferred:
    """In place of an attribute's type, where its values decide that, as under `--keep`."""

    source: str  # what messages call the values
    as_text: bool = False
    remedy: str | None = None  # for values that no one type holds, unless that is an option of `--keep`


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
    scope: Scope = field(default_factory=Scope)  # the attributes are null outside it

    def __call__(self, rows: Any) -> Result:
        raise NotImplementedError

    def reader(self, dataset: Dataset, split: str) -> RowReader[Any]:
        """A reader of a split or a selection, which gives a repeated row once."""
        reader = open_reader(dataset, split)
        reader.split = reader.split.distinct
        return reader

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


def table_of(attribute: str) -> str:
    """The name of an attribute's values among a processor's tables. No table of evidence has a slash in its name."""
    return f"/{attribute}"


@dataclass
class ProcessUnit:
    """Runs on a worker: writes the results of each batch of a unit."""

    processor: BatchProcessor
    reader: RowReader[Any]

    def schemas(self) -> dict[str, Schema]:
        types = self.processor.attributes.items()
        of_values = {table_of(name): VALUE_COLUMNS[type_] for name, type_ in types if not isinstance(type_, Inferred)}
        of_the_scope = {COMPUTED: VALUE_COLUMNS["boolean"]} if self.processor.scope.parts else {}
        return of_values | of_the_scope | self.processor.tables()

    def __call__(self, unit: RowRange) -> Receipt:
        folder, schemas, types = self.reader.dataset.folder, self.schemas(), self.processor.attributes
        findings = Findings(Finding)
        receipt = Receipt(facts={"schemas": schemas, "findings": findings})
        inferring = {name: FieldWriter(folder, name, receipt) for name in types if isinstance(types[name], Inferred)}
        with contextlib.ExitStack() as open_writers:
            writers = {name: open_writers.enter_context(ShardWriter(folder, each)) for name, each in schemas.items()}
            for result, stored_rows, is_computed in self._results(unit):
                for name, type_ in types.items():
                    if isinstance(type_, Inferred):
                        values = with_gaps(result.values[name], is_computed)
                        inferring[name].append(self.reader.split.stored_name, values, stored_rows, are_cells=False)
                    else:
                        writers[table_of(name)].append(
                            Values.of(type_, result.values[name]).spread(is_computed).columns
                        )
                if COMPUTED in writers:
                    writers[COMPUTED].append(Values.of("boolean", is_computed).columns)
                for name in writers.keys() & result.tables.keys():
                    writers[name].append(result.tables[name])
                for name, finding in result.findings.items():
                    findings[name] += finding
            # There may be dozens, and each waits for the disk or a bucket. Unlike `in_parallel`, this pool waits for
            # them all after an error, so none is still writing when the writers are closed.
            with ThreadPoolExecutor(MAX_THREADS) as pool:
                receipt.shards = dict(zip(writers, pool.map(ShardWriter.finish, writers.values()), strict=True))
        for field_writer in inferring.values():
            field_writer.finish()
        return receipt

    def _results(self, unit: RowRange) -> Iterator[tuple[Result, Array, Array]]:
        """Each batch's result, with the stored rows to write for it, and which of those the batch has."""
        next_row = unit.first_stored if isinstance(unit, SparseRange) else None
        for rows in self.reader.batches(unit) if unit.stop > unit.start else ():
            result = self.processor(rows)
            for name in self.processor.attributes:
                if (count := len(result.values[name])) != len(rows):
                    raise DataError(f"The attribute {name!r} got {count:,} values for {len(rows):,} rows.")
            if next_row is None:
                yield result, rows.numbers, np.ones(len(rows), bool)
            else:
                stored_rows = np.arange(next_row, next_row := int(rows.numbers[-1]) + 1)
                yield result, stored_rows, np.isin(stored_rows, rows.numbers, kind="table")
        if isinstance(unit, SparseRange) and len(last_gap := np.arange(next_row or 0, unit.stop_stored)):
            yield Result({name: [] for name in self.processor.attributes}), last_gap, np.zeros(len(last_gap), bool)


def with_gaps(values: Any, is_computed: Array) -> list[Any]:
    """The values of the computed rows, with None for each other row."""
    remaining = iter(values.tolist() if isinstance(values, np.ndarray) else values)
    return [next(remaining) if has_one else None for has_one in is_computed.tolist()]
