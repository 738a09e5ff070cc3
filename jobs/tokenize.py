"""`tokenize`: each row's text becomes one document of ids."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest

from shardmill.base.arrays import Array, offsets_of
from shardmill.formats.dataset import Dataset
from shardmill.formats.rows.tokens import token_schema
from shardmill.formats.table import Schema
from shardmill.formats.table.digest import hash_each
from shardmill.jobs.inputs.rows import (
    MISSING,
    LongText,
    Rejected,
    Row,
    Unreadable,
    as_text,
    bad_row,
    find_field,
    no_such_field,
    not_text,
    utf8,
)
from shardmill.jobs.options import TokenizeOptions
from shardmill.jobs.rows.job import Planning, Prepared, RowJob
from shardmill.jobs.rows.recipe import Encoded, Parsed, parse_each
from shardmill.jobs.rows.row_input import RowInput, Setting
from shardmill.jobs.tokenizer.cuts import MAX_UNCUT_CHARACTERS
from shardmill.jobs.tokenizer.engine import Engine
from shardmill.jobs.tokenizer.settings import TokenizerSettings
from shardmill.jobs.tokenizer.special_text import CANNOT_STAY_TEXT, SPECIAL_TEXT, SpecialTextFinder

_BLANK = Rejected("blank")


@dataclass
class DocumentRecipe:
    """Tokenizes each row's text, between BOS and EOS. A text file too long to hold is streamed through in pieces."""

    schema: Schema
    engine: Engine
    text_field: str
    bos_id: int | None
    eos_id: int | None
    special_text: SpecialTextFinder
    refuses_special_text: bool = False

    def parse(self, rows: list[Row]) -> Parsed:
        try:
            texts = [row[self.text_field] for row in rows]  # type: ignore[index]
            hashes = hash_each(map(str.encode, texts))
            if all(texts) and not any(map(str.isspace, texts)) and max(map(len, texts)) <= MAX_UNCUT_CHARACTERS:
                return Parsed(texts, hashes, {})
        except (KeyError, TypeError, ValueError):
            pass  # some row needs a closer look
        if len(rows) == 1 and isinstance(rows[0], dict) and isinstance(text := rows[0].get("text"), LongText):
            return self._parse_long(text)
        return parse_each(rows, self._parse_row)

    def encode(self, parsed: Parsed) -> Encoded | Iterator[Array]:
        if isinstance(parsed.items[0], LongText):
            return self._encode_long(parsed.items[0])
        ids, lengths = self.engine.encode(parsed.items, parsed.hashes)
        ids, lengths = self._without_own_bos(ids, lengths)
        rejected = dict.fromkeys(np.flatnonzero(lengths == 0).tolist(), Rejected("no tokens"))
        before, after = self._marker(self.bos_id), self._marker(self.eos_id)
        marked = _with_markers(ids.astype(before.dtype, copy=False), lengths, before, after)
        notes = {SPECIAL_TEXT: self.special_text.among(parsed.items)}
        if self.refuses_special_text:
            rejected |= dict.fromkeys(notes[SPECIAL_TEXT], bad_row(CANNOT_STAY_TEXT))
        return Encoded({"ids": marked, "ends": lengths + len(before) + len(after)}, rejected, notes)

    def _without_own_bos(self, ids: Array, lengths: Array) -> tuple[Array, Array]:
        """Drop the BOS that a formatted text begins with, so that it does not get a second."""
        if self.bos_id is None or self.engine.special_as_text or not len(ids):
            return ids, lengths
        starts = offsets_of(lengths)[:-1]
        has_one = (lengths > 0) & (ids.take(starts, mode="clip") == self.bos_id)
        return np.delete(ids, starts[has_one]), lengths - has_one

    def _marker(self, id_: int | None) -> Array:
        return np.array([] if id_ is None else [id_], self.schema["ids"].dtype)

    def _parse_row(self, row: dict[str, Any]) -> tuple[str, bytes] | Rejected:
        text = as_text(find_field(row, self.text_field))
        if text is MISSING:
            raise Unreadable(no_such_field([self.text_field], row))
        if not isinstance(text, str):
            found = "null" if text is None else f"{text!r:.60} ({type(text).__name__})"
            raise Unreadable(f"the field {self.text_field!r} is {found}, not text. Is --text-field right?")
        if not text or text.isspace():
            return _BLANK
        if len(text) > MAX_UNCUT_CHARACTERS:
            for _ in self._pieces(iter([text])):
                pass  # raises if it cannot be cut
        return text, utf8(text)

    def _pieces(self, chunks: Iterator[str]) -> Iterator[str]:
        if self.engine.cutter:
            yield from self.engine.cutter.pieces(chunks)
            return
        text = ""
        for chunk in chunks:
            if len(text := text + chunk) > MAX_UNCUT_CHARACTERS:
                raise Unreadable(
                    f"the document has more than {MAX_UNCUT_CHARACTERS >> 20} million characters, the limit with "
                    "this tokenizer and engine. Cut it into documents; for a text file, --separator does that"
                )
        yield text

    def _parse_long(self, text: LongText) -> Parsed:
        """Read a long text through once, since its split and any error must be known before an id is written."""
        content, lines, is_blank, has_special_text = xxh3_64(), 0, True, False
        try:
            for piece in self._pieces(text.chunks()):
                try:
                    content.update(piece.encode())
                except UnicodeEncodeError as error:
                    raise not_text(piece, error.start, lines) from None
                lines += piece.count("\n")
                is_blank = is_blank and piece.isspace()
                has_special_text = has_special_text or self.special_text.holds(piece)
        except Unreadable as error:
            return Parsed([], hash_each([]), {0: bad_row(str(error))})
        if is_blank:
            return Parsed([], hash_each([]), {0: _BLANK})
        if has_special_text and self.refuses_special_text:
            return Parsed([], hash_each([]), {0: bad_row(CANNOT_STAY_TEXT)})
        notes = {SPECIAL_TEXT: [0]} if has_special_text else {}
        return Parsed([text], np.array([content.intdigest()], np.uint64), {}, notes=notes)

    def _encode_long(self, text: LongText) -> Iterator[Array]:
        yield self._marker(self.bos_id)
        for number, piece in enumerate(self._pieces(text.chunks())):
            ids, lengths = self.engine.encode([piece], np.array([xxh3_64_intdigest(piece[:256].encode())], "u8"))
            yield ids if number else self._without_own_bos(ids, lengths)[0]
        yield self._marker(self.eos_id)


def _with_markers(ids: Array, lengths: Array, before: Array, after: Array) -> Array:
    """Put some ids around each document. Joining bytes is several times faster than `np.insert`."""
    if not len(before) and not len(after):
        return ids
    data, offsets = ids.data, offsets_of(lengths).tolist()
    documents: list[bytes | memoryview] = [data[low:high] for low, high in pairwise(offsets)]
    documents[0] = before.tobytes() + documents[0]
    documents[-1] = bytes(documents[-1]) + after.tobytes()
    return np.frombuffer((after.tobytes() + before.tobytes()).join(documents), ids.dtype)


def tokenize_job(options: TokenizeOptions) -> RowJob:
    input_format = "text" if options.files else options.input_format
    reading = {"input_format": input_format, "fields": (options.text_field,), "stream_text": True}
    return RowJob(options, "tokenize", "tokens", partial(_prepare, options), reading, read_dataset=_read_dataset)


def _read_dataset(setting: Setting, source: Dataset) -> RowInput:
    from shardmill.jobs.rows.rewriting.dataset_input import Cutting, DatasetInput  # these import numba
    from shardmill.jobs.spans.cutting import check_cut, plan_cuts

    return DatasetInput(setting, source, Cutting(check_cut, plan_cuts))


def _prepare(options: TokenizeOptions, planning: Planning) -> Prepared:
    settings = TokenizerSettings(options, planning.followed)
    tokenizer = settings.load()
    bos_id = settings.bos_id(tokenizer, bare=not options.eos)
    eos_id = tokenizer.eos_id(options.eos_token) if options.eos else None
    schema, special_text = token_schema(tokenizer.vocabulary), SpecialTextFinder(tokenizer.special_ids)
    recipe = DocumentRecipe(schema, tokenizer.engine, options.text_field, bos_id, eos_id, special_text)
    first_texts = recipe.parse(planning.first_rows()).items
    recipe.engine = tokenizer.choose_engine(options.engine, first_texts, settings.special_as_text())
    recipe.refuses_special_text = settings.special_as_text() and tokenizer.injects_special_tokens
    return Prepared(
        recipe,
        tokenizer=tokenizer,
        fixed={"bos_id": bos_id, "eos_id": eos_id, "special_as_text": recipe.engine.special_as_text},
        resolved={"files": bool(options.files)},
        has_special_text=list(map(special_text.holds, first_texts)),
    )
