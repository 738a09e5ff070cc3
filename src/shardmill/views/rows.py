"""One row, as a person reads it."""

import pprint
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np

from shardmill.formats.arrays import Array
from shardmill.formats.dataset import Dataset
from shardmill.formats.errors import DataError, printable, require
from shardmill.formats.location import Location
from shardmill.formats.records import decode_record
from shardmill.formats.tars import FIELD, OFFSET, SIZE, TarIndex

_MOST_TOKENS = 20_000
_MOST_BYTES = 64
_MOST_ROWS = 10_000
_TEXT_FIELDS = ("txt", "json", "cls", "caption", "text")


@dataclass
class Shown:
    heading: str
    runs: list[tuple[str, bool]]  # text, and whether it is marked
    marks: str = ""  # what the marks mean


@dataclass
class Viewer:
    dataset: Dataset
    split: str
    root: Location | None = None
    most_tokens: int = _MOST_TOKENS

    def row(self, number: int, token: int | None = None) -> Shown:
        table, traits = self.dataset.split(self.split), self.dataset.manifest.traits
        if not -len(table) <= number < len(table):
            raise DataError(
                f"The split {self.split} has {len(table):,} {traits.rows_name}, so there is no number {number:,}."
            )
        number %= len(table)
        if traits.is_index:
            return self._sample(number)
        name = traits.row_name if self.dataset.manifest.boundaries else "stretch"
        heading = f"{self.split} {name} {number:,}, from {self.dataset.provenance.describe(table, number)}"
        if not traits.has_ids:
            record = decode_record(table.ragged("data")[number].data)
            return Shown(heading, [(pprint.pformat(_abridged(record), compact=True, sort_dicts=False), False)])
        ids = table.ragged("ids")
        start, stop = (int(bound[0]) for bound in ids.bounds(np.array([number])))
        low = start if token is None else max(start, token - self.most_tokens // 2)
        high = min(stop, low + self.most_tokens)
        heading += f"; tokens {start:,} to {stop:,}"
        if high - low < stop - start:
            heading += f", of which {low:,} to {high:,} are shown"
        if token is not None:
            marked, marks = np.arange(low, high) == token, f"token {token:,}"
        elif traits.has_masks:
            marked, marks = table.column("mask").read(low, high) > 0, "trained"
        else:
            marked, marks = np.zeros(high - low, bool), ""
        return Shown(heading, self._runs(ids.values.read(low, high), marked), marks)

    @cached_property
    def index(self) -> TarIndex:
        return TarIndex(self.dataset, self.root)

    def _sample(self, row: int) -> Shown:
        lines = []
        for member in self.index.members[row].tolist():
            field = self.index.field_names[member[FIELD]]
            lines.append(f"{field}: {member[SIZE]:,} bytes at {member[OFFSET]:,}")
            if field.rpartition(".")[2] in _TEXT_FIELDS:
                lines.append(f"  {self.index.read(row, member)[:4000].decode(errors='replace')}")
        heading = f"sample {row:,}, key {self.index.key(row)!r}, in {self.index.tar_of(row).url}"
        return Shown(heading, [("\n".join(lines), False)])

    @cached_property
    def _decoder(self) -> Any:
        from tokenizers import Tokenizer

        from shardmill.jobs.tokenizer.loading import AS_RUN

        vocabulary = self.dataset.vocabulary
        if AS_RUN not in vocabulary.files:
            return None
        try:
            return Tokenizer.from_buffer(self.dataset.folder.read(f"{vocabulary.folder}/{AS_RUN}") or b"")
        except ValueError as error:
            raise DataError(f"{self.dataset.folder / vocabulary.folder} is damaged: {error}") from None

    def _runs(self, ids: Array, marked: Array) -> list[tuple[str, bool]]:
        """Runs are cut from the whole text, since a token decoded alone can lose its space or half a character."""
        if self._decoder is None:
            pairs = groupby(zip(ids.tolist(), marked.tolist(), strict=True), key=lambda pair: pair[1])
            return [("".join(f"{id_} " for id_, _ in run), flag) for flag, run in pairs]
        text, runs, at = self._decoder.decode(ids.tolist(), skip_special_tokens=False), [], 0
        for stop in [*(np.flatnonzero(marked[1:] != marked[:-1]) + 1).tolist(), len(ids)]:
            end = max(at, len(self._decoder.decode(ids[:stop].tolist(), skip_special_tokens=False)))
            runs.append((text[at:end], bool(marked[stop - 1])))
            at = end
        return runs


@dataclass(repr=False)
class _Blob:
    data: bytes

    def __repr__(self) -> str:
        from shardmill.formats.images import describe_image

        return f"<{', '.join(filter(None, [describe_image(self.data), f'{len(self.data):,} bytes']))}>"


def _abridged(value: Any) -> Any:
    """A record with its images and other long runs of bytes as their sizes."""
    if isinstance(value, dict):
        return {name: _abridged(member) for name, member in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_abridged, value))
    return _Blob(value) if isinstance(value, bytes) and len(value) > _MOST_BYTES else value


def default_split(dataset: Dataset) -> str:
    filled = [name for name, table in dataset.manifest.splits.items() if table.rows]
    return "train" if "train" in filled or not filled else filled[0]


def show_row(
    path: Location,
    number: int | range | slice | None,
    token: int | None,
    key: str | None,
    split: str | None,
    root: Location | None,
    colour: bool,
) -> str:
    require(sum(given is not None for given in (number, token, key)) < 2, "Give one of a number, --token and --key.")
    dataset = Dataset.open(path)
    viewer = Viewer(dataset, split or default_split(dataset), root)
    if key is not None:
        try:
            number = viewer.index.row(key)
        except KeyError as error:
            raise DataError(error.args[0]) from None
    if token is not None:
        ids = dataset.expect("tokens", "sft").split(viewer.split).ragged("ids")
        if not 0 <= token < len(ids.values):
            raise DataError(
                f"The split {viewer.split} has {len(ids.values):,} tokens, so there is no offset {token:,}."
            )
        number = ids.row_at(token)
    if isinstance(number, range | slice):
        return "\n\n".join(_as_text(viewer.row(row), colour) for row in _rows_in(number, viewer))
    return _as_text(viewer.row(number or 0, token), colour)


def _rows_in(wanted: range | slice, viewer: Viewer) -> range:
    """A slice is cut to the split's length, as in Python."""
    size = len(viewer.dataset.split(viewer.split))
    rows = range(size)[wanted] if isinstance(wanted, slice) else wanted
    if not rows:
        raise DataError(f"The split {viewer.split} has {size:,} rows, and none is in that range.")
    require(len(rows) <= _MOST_ROWS, f"That range has {len(rows):,} rows, and the limit is {_MOST_ROWS:,}.")
    return rows


def _as_text(shown: Shown, colour: bool) -> str:
    opening, closing = ("\x1b[1;32m\u27e6", "\u27e7\x1b[0m") if colour else ("\u27e6", "\u27e7")
    body = "".join(opening + _plain(text) + closing if marked else _plain(text) for text, marked in shown.runs)
    legend = f" (\u27e6{shown.marks}\u27e7)" if shown.marks else ""
    return f"{printable(shown.heading)}{legend}\n\n{body}"


def _plain(text: str) -> str:
    """A text must not be able to fake the brackets either."""
    return printable(text).replace("\u27e6", "\\u27e6").replace("\u27e7", "\\u27e7")
