"""Stored rows as the batches of a row job: each row a dict of its text, or its record's fields, and its attributes.

Reading a column costs a system call and a checksum however few rows are wanted, and a batch may have only a hundred.
So the columns beside the text are read for a *window* of stored rows, which many batches share.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
from xxhash import xxh3_64

from shardmill.base.arrays import Array, expand_ranges, offsets_of
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.kinds import SPLIT_HASH
from shardmill.formats.dataset.provenance import origins_of
from shardmill.formats.rows.attributes import Values, read_values
from shardmill.jobs.frame.shuffle import RowRange
from shardmill.jobs.inputs.rows import MAX_ROW_BYTES, Batch, LongText, Rejected, Row, bad_row
from shardmill.jobs.inputs.units import RowUnit
from shardmill.jobs.rows.rewriting.origins import OriginMap
from shardmill.jobs.rows.rewriting.special_tokens import Ends, SpecialTokenRule
from shardmill.jobs.stored.reader import RecordRows
from shardmill.jobs.stored.rows import RowReader
from shardmill.jobs.stored.tokens import TokenRows

ALL_CUT = Rejected("all cut")
_WINDOW_ROWS, _WINDOW_BYTES = 1 << 14, 16 << 20
_LONG_ROW_TOKENS = 1 << 21  # a longer row is streamed, where nothing needs its whole text
_MOST_ROW_TOKENS = MAX_ROW_BYTES // 4
_TOO_LONG = f"the row has more than {_MOST_ROW_TOKENS:,} tokens, the limit with --cut, --where or --map"


class Cuts(Protocol):
    """The spans that `--cut` removes. It is small, and travels to the workers."""

    @property
    def identity(self) -> object: ...

    def apply(self, rows: TokenRows) -> list[str]:
        """Each row's text without its spans."""


@dataclass(frozen=True, kw_only=True)
class StoredUnit(RowUnit):
    """A unit that reads some rows of a split or a selection, and no piece of a file."""

    name: str
    rows: RowRange

    @property
    def size(self) -> int:
        return self.rows.size

    def __str__(self) -> str:
        return f"{self.name} {self.rows}"


@dataclass(kw_only=True)
class StoredBatch(Batch):
    """Stored rows, with what they take along. Their `positions` are their origins in the new dataset."""

    files: Array  # the number of each row's file in the new dataset
    split_hashes: Array | None  # None for records, which have no split yet
    texts: list[Any]  # as stored. Empty for records
    cut: Array  # the characters that --cut has removed from each
    window: dict[str, Values]  # the attributes of the stored rows around them
    places: Array  # of the rows in that window
    stored_bytes: int


def take(values: Values, places: Array) -> Values:
    """The values of some rows."""
    if values.offsets is None:
        return Values(values.type, values.known[places], values.data[places])
    if values.string_of is not None:
        return Values(values.type, values.known[places], values.data, values.offsets, values.string_of[places])
    starts, stops = values.offsets[places], values.offsets[places + 1]
    is_one_run = len(places) and np.array_equal(starts[1:], stops[:-1])
    data = values.data[starts[0] : stops[-1]] if is_one_run else values.data[expand_ranges(starts, stops)]
    return Values(values.type, values.known[places], data, offsets_of(stops - starts))


@dataclass(frozen=True, kw_only=True)
class StoredReading:
    """How a job reads its source dataset. `batches` runs on a worker."""

    readers: dict[str, RowReader[Any]]  # by the name of their split or selection
    fields: list[str]  # the attributes that each row has as fields
    carried: list[str] = field(default_factory=list)  # those that are copied
    origin_map: OriginMap
    streams: bool  # whether the job can take a `LongText`
    special_tokens: SpecialTokenRule | None = None
    cuts: Cuts | None = None
    only_start: bool = False  # whether the beginning of a long row may stand for it

    def batches(self, unit: StoredUnit) -> Iterator[StoredBatch]:
        reader = self.readers[unit.name]
        source, split = reader.dataset, reader.split
        numbers = split.stored_rows(np.arange(unit.rows.start, unit.rows.stop))
        names = {*self.fields, *self.carried}
        window_rows = _rows_in_a_window(source, names, split.stored_name)
        # The numbers fall where a selection begins another pass.
        breaks = np.flatnonzero((np.diff(numbers // window_rows) != 0) | (np.diff(numbers) <= 0)) + 1
        for first, stop in pairwise([0, *breaks.tolist(), len(numbers)]):
            low, high = int(numbers[first]), int(numbers[stop - 1]) + 1
            window = {name: read_values(source, name, split.stored_name, low, high) for name in names}
            origins, files = self.origin_map.apply(origins_of(split.stored, low, high))
            has_hashes = SPLIT_HASH in split.stored.table.columns
            hashes = split.stored.column(SPLIT_HASH).fetch(low, high) if has_hashes else None
            for rows in reader.batches(RowRange(unit.rows.start + first, unit.rows.start + stop, size=0)):
                places = numbers[rows.start - unit.rows.start : rows.stop - unit.rows.start] - low
                content = _Content(rows.records) if isinstance(rows, RecordRows) else self._documents(rows)
                self._add_fields(content.rows, window, places, overrides=source.manifest.attributes.__contains__)
                yield StoredBatch(
                    rows=content.rows,
                    positions=origins[places],
                    end=rows.stop - unit.rows.start,
                    files=files[places],
                    split_hashes=_hashes_of_text(rows) if hashes is None else hashes[places],
                    texts=content.texts,
                    cut=np.array(content.cut or [0] * len(rows)),
                    window=window,
                    places=places,
                    stored_bytes=int(rows.offsets[-1] - rows.offsets[0]) * reader.content.values.dtype.itemsize,
                )

    def _documents(self, rows: TokenRows) -> "_Content":
        verdicts = self.special_tokens.judge(rows) if self.special_tokens else {}
        tokens = int(rows.offsets[-1] - rows.offsets[0])
        if tokens > _LONG_ROW_TOKENS and (self.streams or tokens > _MOST_ROW_TOKENS):
            verdict = verdicts.get(0, Ends()) if self.streams else bad_row(_TOO_LONG)
            if isinstance(verdict, Rejected):
                return _Content([verdict], [""])
            text = LongText(partial(_pieces_of, rows, verdict))
            return _Content([{"text": next(text.chunks()) if self.only_start else text}], [text])
        stored = rows.text
        texts = self.cuts.apply(rows) if self.cuts else stored
        content = _Content([{"text": text} for text in texts], stored)
        for number, verdict in verdicts.items():
            mended = verdict if isinstance(verdict, Rejected) else {"text": "".join(verdict.apply([texts[number]]))}
            content.rows[number] = mended
        if self.cuts:
            content.cut = [len(before) - len(after) for before, after in zip(stored, texts, strict=True)]
            for number in np.flatnonzero(content.cut).tolist():
                if isinstance(row := content.rows[number], dict) and not row["text"].strip():
                    content.rows[number], content.cut[number] = ALL_CUT, len(stored[number])
        return content

    def _add_fields(
        self, rows: list[Row], window: dict[str, Values], places: Array, overrides: Callable[[str], bool]
    ) -> None:
        """A record's own field goes before `length`, `source` or a selection of that name, and after an attribute."""
        for name in self.fields:
            values = take(window[name], places).to_list()
            if window[name].offsets is not None and window[name].type != "string":
                values = [None if value is None else value.tolist() for value in values]
            is_an_attribute = overrides(name)
            for row, value in zip(rows, values, strict=True):
                if isinstance(row, dict) and (is_an_attribute or name not in row):
                    row[name] = value


@dataclass
class _Content:
    rows: list[Row]
    texts: list[Any] = field(default_factory=list)
    cut: list[int] = field(default_factory=list)


class StoredUnitReader:
    """The `BatchReader` of a unit of stored rows."""

    def __init__(self, reading: StoredReading, unit: StoredUnit) -> None:
        self._reading, self._unit, self._bytes_read, self.position = reading, unit, 0.0, "row"

    def __iter__(self) -> Iterator[Batch]:
        for batch in self._reading.batches(self._unit):
            reader = self._reading.readers[self._unit.name]
            is_only_a_start = self._reading.only_start and batch.texts and isinstance(batch.texts[0], LongText)
            chunk_bytes = reader.batch_values * reader.content.values.dtype.itemsize
            self._bytes_read += chunk_bytes if is_only_a_start else batch.stored_bytes
            yield batch

    def bytes_covered(self, positions: int) -> float:
        return self._bytes_read


def _rows_in_a_window(source: Dataset, names: set[str], split: str) -> int:
    """Fewer than usual where the attributes are large, as vectors are."""
    tables = [attribute.splits[split] for name, attribute in source.manifest.attributes.items() if name in names]
    row_bytes = sum(table.columns["value"].type.itemsize * table.counts["value"] / table.rows for table in tables)
    return min(int(_WINDOW_BYTES / (row_bytes + 1)) + 1, _WINDOW_ROWS)


def _pieces_of(row: TokenRows, ends: Ends) -> Iterator[str]:
    return ends.apply(row.text_pieces())


def _hashes_of_text(rows: TokenRows | RecordRows) -> Array | None:
    """For a dataset that does not store them, the hashes by which `select --fraction` draws its documents."""
    if isinstance(rows, RecordRows):
        return None
    return np.fromiter((hasher.intdigest() for hasher in rows.hash_text(xxh3_64)), np.uint64)
