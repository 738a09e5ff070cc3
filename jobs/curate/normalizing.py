"""Normalized text: what is left when case, the kind of white space and the typography are ignored.

Letters are case-folded and decomposed (NFKD), and digits become ASCII. Quotes, dashes and the punctuation of other
scripts become their ASCII like. Any other symbol becomes a few control bytes, so that a byte alone tells whether it is
part of a word. `words.py` then decides from their neighbours which symbols count.

Each character is normalized by itself. A whole token can therefore be normalized once, and text is then a look-up for
each id. Only tokens that hold part of a character have to be decoded, together with their neighbours.
"""

import re
import sys
import unicodedata
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from shardmill.formats.arrays import Array, Lazy, edges_of, pack_bytes
from shardmill.jobs.curate.token_text import TokenText, arrow_strings, take_strings

# Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han are written without spaces, so each character counts as a word.
_UNSPACED = re.compile(
    "[\u0e00-\u109f\u1780-\u17ff\u3005-\u3007\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f\U00020000-\U0003ffff]"
)
_IN_ASCII = {
    **dict.fromkeys("\u2018\u2019\u201a\u201b\u02bc\u2032\u00b4", "'"),
    **dict.fromkeys("\u201c\u201d\u201e\u201f\u00ab\u00bb\u300c\u300d\u300e\u300f", '"'),
    **dict.fromkeys("\u200b\u0f0b\u00bf\u00a1", " "),  # the zero-width space, Tibetan's tsheg, and Spanish ¿ and ¡
    "\u2212": "-",
    "\uff0e": ".",  # the full-width point, which stands within numbers
}
_PUNCTUATION_BY_NAME = {
    **dict.fromkeys(("FULL STOP", "DANDA"), "."),
    "COMMA": ",",
    "SEMICOLON": ";",
    "COLON": ":",
    "EXCLAMATION MARK": "!",
    "QUESTION MARK": "?",
}
# NFKD would make 2² into 22, and the real numbers into the letter R.
_CHANGES_THE_MEANING = ("<super>", "<sub>", "<fraction>", "<circle>")
_UNKNOWN_TOKEN = b" \x11 "  # a symbol that no character has
_BETWEEN_RUNS = "\0"


class _Normalized(dict[int, str | None]):
    def __missing__(self, code: int) -> str | None:
        return self.setdefault(code, _normalize_character(chr(code)) or None)  # None keeps `translate` on its fast path


def _normalize_character(character: str) -> str:
    category, decomposition = unicodedata.category(character), unicodedata.decomposition(character)
    if character in _IN_ASCII or character.isspace():
        return _IN_ASCII.get(character, " ")
    if character.isascii() and category != "Cc":
        return character.lower()
    if category == "Cf" or "\ufe00" <= character <= "\ufe0f":  # invisible
        return ""
    if category == "Pd":
        return "-"
    if category == "Po" and (mark := _sentence_punctuation(character)):
        return f"{mark} "  # many scripts put no space after it
    if decomposition.startswith(_CHANGES_THE_MEANING):
        return _as_control_bytes(character)
    if category == "Nd":
        return str(unicodedata.digit(character))
    plain = character if decomposition.startswith("<font>") else unicodedata.normalize("NFKD", character).casefold()
    if plain != character:
        return "".join(map(_normalize_character, plain))
    if category[0] in "LNM" or category in ("Co", "Cn"):  # private and unassigned characters may be letters too
        return f" {character} " if _UNSPACED.match(character) else character
    return _as_control_bytes(character)


def _sentence_punctuation(character: str) -> str | None:
    name = unicodedata.name(character, "")
    return next((mark for ending, mark in _PUNCTUATION_BY_NAME.items() if name.endswith(ending)), None)


def _as_control_bytes(symbol: str) -> str:
    """The five hexadecimal digits of its code point, as the bytes from 1 to 16."""
    return "".join(chr(1 + int(digit, 16)) for digit in f"{ord(symbol):05x}")


_NORMALIZED = _Normalized()


def normalize(text: str) -> bytes:
    return text.translate(_NORMALIZED).encode()


class _Characters:
    """Normalizes long texts, several times faster than `normalize` outside ASCII. It learns each character once."""

    def __init__(self) -> None:
        self._numbers = np.zeros(sys.maxunicode + 1, np.int32)  # among the known ones, or 0
        self._numbers[ord(_BETWEEN_RUNS)] = 1
        self._known = [b"", b""]
        self._strings = self._packed()

    def normalize(self, codes: Array) -> tuple[Array, Array]:
        """The normalized text, and each character's edges in it."""
        numbers = self._numbers.take(codes)
        if not numbers.all():
            new = np.unique(codes[numbers == 0])
            self._numbers[new] = np.arange(len(new)) + len(self._known)
            self._known += [normalize(chr(code)) for code in new.tolist()]
            numbers = self._numbers.take(codes)
            self._strings = self._packed()
        return take_strings(self._strings, numbers)

    def _packed(self) -> Any:
        data, lengths = pack_bytes(self._known)
        return arrow_strings(data, edges_of(lengths))


@dataclass
class NormalizedTokens(Lazy):
    """The normalized text of each id, and of one more, `blank`, which is a space. So is a special token."""

    data: Array
    edges: Array
    is_partial: Array  # whether it holds part of a character, and so could not be normalized yet
    unknown_id: int | None

    @classmethod
    def of(cls, text: TokenText) -> "NormalizedTokens":
        raw = text.data.tobytes()
        tokens = [raw[low:high] for low, high in pairwise(text.edges.tolist())]
        for id_ in (*text.special_ids, text.nothing):
            tokens[id_] = b" "
        is_partial = np.zeros(len(tokens), bool)
        for id_, token in enumerate(tokens):
            try:
                tokens[id_] = normalize(token.decode())
            except UnicodeDecodeError:
                tokens[id_], is_partial[id_] = token.replace(_BETWEEN_RUNS.encode(), b" "), True
        if text.unknown_id is not None:
            tokens[text.unknown_id] = _UNKNOWN_TOKEN
        data, lengths = pack_bytes(tokens)
        return cls(data, edges_of(lengths), is_partial, text.unknown_id)

    @property
    def blank(self) -> int:
        return len(self.is_partial) - 1

    def decode(self, ids: Array, row_edges: Array) -> tuple[Array, Array]:
        """The normalized text of some rows, each after a space, and the rows' edges in it."""
        # Decoding costs by the token, and indentation can be many that all mean one space.
        is_space, is_needed = self._is_space.take(ids), np.ones(len(ids), bool)
        is_needed[1:] = ~(is_space[1:] & is_space[:-1])
        needed = np.flatnonzero(is_needed)
        row_edges = needed.searchsorted(row_edges)
        symbols = np.insert(ids.take(needed).astype(np.int32), row_edges[:-1], self.blank)
        strings = self._strings
        if len(partial := np.flatnonzero(self.is_partial.take(symbols))):
            strings = self._with_runs(symbols, partial)
        text, edges = take_strings(strings, symbols)
        return text, edges[row_edges + np.arange(len(row_edges))]

    def whole_characters(self, ids: Array) -> int:
        """How many of these ids can be decoded without those that follow."""
        first_bytes = self.data.take(self.edges[ids], mode="clip")
        continues_a_character = self.is_partial[ids] & ((first_bytes >> 6) == 0b10)
        return int(np.flatnonzero(~continues_a_character).max(initial=0)) or len(ids)

    @cached_property
    def _is_space(self) -> Array:
        """Whether an id is spaces and nothing else."""
        spaces = np.diff(edges_of(self.data == ord(" "))[self.edges])
        return np.asarray((spaces > 0) & (spaces == np.diff(self.edges)))

    @cached_property
    def _strings(self) -> Any:
        """With two more: the mark between runs, and nothing."""
        end = int(self.edges[-1])
        data = np.append(self.data, np.uint8(ord(_BETWEEN_RUNS)))
        return arrow_strings(data, np.append(self.edges, [end + 1, end + 1]))

    @cached_property
    def _characters(self) -> _Characters:
        return _Characters()

    def _with_runs(self, symbols: Array, partial: Array) -> Any:
        """Neighbouring partial tokens make whole characters. Each such run becomes a new symbol, in place."""
        import pyarrow as pa

        between_runs, nothing, first_new = self.blank + 1, self.blank + 2, self.blank + 3
        run_starts = np.flatnonzero(np.diff(partial, prepend=-2) > 1)
        raw, _ = take_strings(self._strings, np.insert(symbols[partial], run_starts, between_runs))
        codes = np.frombuffer(raw.tobytes().decode(errors="replace").encode("utf-32-le"), "<u4")
        normalized, edges = self._characters.normalize(codes)
        runs = arrow_strings(normalized, edges[np.append(codes == ord(_BETWEEN_RUNS), True)])
        symbols[partial] = nothing
        symbols[partial[run_starts]] = first_new + np.arange(len(run_starts))
        return pa.concat_arrays([self._strings, runs])
