"""One unit of a row job that reads a dataset: the usual work, and what its rows take along."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from shardmill.base.arrays import Array
from shardmill.formats.dataset.attachments import VALUE_COLUMNS, ValueType
from shardmill.formats.rows.attributes import Values
from shardmill.formats.table import ShardWriter
from shardmill.jobs.frame.build import UserCodeDataError
from shardmill.jobs.frame.stage import Receipt
from shardmill.jobs.functions.user_code import USER_CODE
from shardmill.jobs.inputs.rows import MISSING, Batch, find_field
from shardmill.jobs.inputs.units import RowUnit
from shardmill.jobs.rows.entries import Entries
from shardmill.jobs.rows.recipe import Parsed
from shardmill.jobs.rows.rewriting.attributes import values_key
from shardmill.jobs.rows.rewriting.origins import BY_FILE
from shardmill.jobs.rows.rewriting.reading import (
    ALL_CUT,
    StoredBatch,
    StoredReading,
    StoredUnit,
    StoredUnitReader,
    take,
)
from shardmill.jobs.rows.values import as_plain, values_of
from shardmill.jobs.rows.work import BatchReader, RowWork, UnitRun

EDITS = "edits"  # among a receipt's facts


class Edits(msgspec.Struct):
    """What has happened to the text of the rows that were stored, and of those that --cut has emptied."""

    changed_rows: int = 0  # that are stored with another text than they had
    cut_rows: int = 0
    cut_characters: int = 0
    characters: int = 0  # before --cut, if that is given

    def __add__(self, other: "Edits") -> "Edits":
        return Edits(*map(sum, zip(msgspec.structs.astuple(self), msgspec.structs.astuple(other), strict=True)))


@dataclass
class RewriteWork:
    """What a worker runs for each unit of stored rows."""

    plain: RowWork
    reading: StoredReading
    carried: dict[str, str]  # the attributes to write, each with its name in the source
    of_the_exact_text: list[str]  # those among them that are useless once a text has changed
    text_field: str

    def __call__(self, unit: RowUnit) -> Receipt:
        assert isinstance(unit, StoredUnit)
        with contextlib.ExitStack() as writers:
            return _RewriteRun(self, unit, writers).run()


class _RewriteRun(UnitRun):
    def __init__(self, work: RewriteWork, unit: StoredUnit, stack: contextlib.ExitStack) -> None:
        super().__init__(work.plain, unit, stack)
        self._rewrite, self._stored_unit, self._stack = work, unit, stack
        self._carried, self._edits = dict(work.carried), Edits()
        self._value_writers: dict[tuple[str, str], ShardWriter] = {}  # by attribute and split
        self._by_file: dict[int, Array] = {}  # rows, tokens and losses

    def run(self) -> Receipt:
        receipt = super().run()
        by_file = [[number, *counts.tolist()] for number, counts in self._by_file.items()]
        receipt.facts |= {BY_FILE: by_file, EDITS: self._edits}
        for (name, split), writer in self._value_writers.items():
            if name in self._carried and not receipt.halted:
                receipt.beside[values_key(name, split)] = writer.finish()
        return receipt

    def _pieces(self) -> Iterator[tuple[BatchReader, bool]]:
        yield StoredUnitReader(self._rewrite.reading, self._stored_unit), True

    def _split_hashes(self, batch: Batch, parsed: Parsed) -> Array:
        assert isinstance(batch, StoredBatch)
        if batch.split_hashes is None:
            return super()._split_hashes(batch, parsed)
        return np.delete(batch.split_hashes, list(parsed.rejected))

    def _after_batch(self, batch: Batch, parsed: Parsed, taken: Entries, splits: dict[str, Array]) -> None:
        assert isinstance(batch, StoredBatch)
        rows, items = taken.rows[taken.outputs][taken.is_stored], taken.items[taken.is_stored]
        self._count_by_file(batch, taken, rows)
        self._count_edits(batch, [parsed.items[item] for item in items.tolist()], taken, rows)
        if self._edits.changed_rows:
            for name in self._rewrite.of_the_exact_text:
                self._carried.pop(name, None)
        for split, in_split in splits.items():
            if (chosen := in_split[items]).any():
                mapped = parsed.mapped and [parsed.mapped[item] for item in items[chosen].tolist()]
                self._carry(batch, split, rows[chosen], mapped)

    def _count_by_file(self, batch: StoredBatch, taken: Entries, rows: Array) -> None:
        counts = np.zeros((len(batch.rows), 3), np.int64)
        counts[rows, 0], counts[rows, 1] = 1, taken.lengths[taken.is_stored]
        counts[taken.rows[[entry for entry, why in taken.rejected.items() if why.cause]], 2] = 1
        starts = np.flatnonzero(np.diff(batch.files, prepend=-1))
        for number, own in zip(batch.files[starts].tolist(), np.add.reduceat(counts, starts), strict=True):
            self._by_file[number] = self._by_file.get(number, 0) + own

    def _count_edits(self, batch: StoredBatch, texts: list[Any], taken: Entries, rows: Array) -> None:
        numbers = rows.tolist()
        if batch.texts:
            before = [batch.texts[row] for row in numbers]
        else:
            before = values_of([batch.rows[row] for row in numbers], self._rewrite.text_field)
        self._edits.changed_rows += sum(old != new for old, new in zip(before, texts, strict=True))
        if self._rewrite.reading.cuts:
            numbers += [int(taken.rows[entry]) for entry, why in taken.rejected.items() if why is ALL_CUT]
            cut, characters = batch.cut[numbers], sum(len(batch.texts[row]) for row in numbers)
            self._edits += Edits(0, int(np.count_nonzero(cut)), int(cut.sum()), characters)

    def _carry(self, batch: StoredBatch, split: str, rows: Array, mapped: list[Any] | None) -> None:
        for name, old_name in self._carried.items():
            type_ = batch.window[old_name].type
            if mapped:
                values = self._after_map(batch, old_name, type_, rows, mapped)
            else:
                values = take(batch.window[old_name], batch.places[rows])
            if (name, split) not in self._value_writers:
                writer = ShardWriter(self._work.folder, VALUE_COLUMNS[type_])
                self._value_writers[name, split] = self._stack.enter_context(writer)
            self._value_writers[name, split].append(values.columns)

    def _after_map(self, batch: StoredBatch, name: str, type_: ValueType, rows: Array, mapped: list[Any]) -> Values:
        """An attribute as the function has left it, since it may remove personal data there too."""
        given: list[Any] = batch.rows
        changed = (find_field(new, name) for new in mapped)
        values = [given[row][name] if new is MISSING else new for row, new in zip(rows.tolist(), changed, strict=True)]
        try:
            return _values_of(type_, values)
        except ValueError:
            row, value = next(pair for pair in zip(rows.tolist(), values, strict=True) if not _fits(type_, pair[1]))
        reader = self._rewrite.reading.readers[self._stored_unit.name]
        place = reader.place_of(reader.split.stored_row(self._stored_unit.rows.start + batch.end - len(given) + row))
        raise UserCodeDataError(
            f"{place}: {USER_CODE} gives {value!r:.60} as {name!r}, which is an attribute of the type {type_}. Give "
            f"a value of that type or None, or pass --keep {name} to let the values decide the type."
        )


def _values_of(type_: ValueType, values: list[Any]) -> Values:
    return Values.of(type_, values if type_.endswith("vector") else as_plain(values))


def _fits(type_: ValueType, value: Any) -> bool:
    try:
        _values_of(type_, [value])
    except ValueError:
        return False
    return True
