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

import numpy as np

from shardmill.base.arrays import Array, Lazy
from shardmill.jobs.text.byte_strings import ByteStrings
from shardmill.jobs.text.compiled import compiled, read_only
from shardmill.jobs.text.token_text import TokenText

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
_TEXT, _SPACES, _PARTIAL = range(
    3
)  # kinds of token. A partial one holds part of a character, so it is not normalized yet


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
        self._numbers = np.zeros(sys.maxunicode + 1, np.uint32)  # among the known ones, or 0
        self._numbers[ord(_BETWEEN_RUNS)] = 1
        self._known = [b"", b""]
        self._strings = ByteStrings.of(self._known)

    def normalize(self, codes: Array) -> tuple[Array, Array]:
        """The normalized text, and each character's offsets in it."""
        numbers = self._numbers.take(codes)
        if not numbers.all():
            new = np.unique(codes[numbers == 0])
            self._numbers[new] = np.arange(len(new)) + len(self._known)
            self._known += [normalize(chr(code)) for code in new.tolist()]
            numbers = self._numbers.take(codes)
            self._strings = ByteStrings.of(self._known)
        return self._strings.take(numbers)


@dataclass
class NormalizedTokens(Lazy):
    """The normalized text of each id, and of one more, `blank`, which is a space. So is a special token."""

    strings: ByteStrings  # with two more: the mark between runs, and nothing
    kinds: Array
    unknown_id: int | None

    @classmethod
    def of(cls, text: TokenText) -> "NormalizedTokens":
        raw = text.strings.data.tobytes()
        tokens = [raw[low:high] for low, high in pairwise(text.strings.offsets.tolist())]
        for id_ in (*text.special_ids, text.nothing):
            tokens[id_] = b" "
        kinds = np.zeros(len(tokens), np.uint8)
        for id_, token in enumerate(tokens):
            try:
                tokens[id_] = normalize(token.decode())
                kinds[id_] = _SPACES if tokens[id_].isspace() else _TEXT
            except UnicodeDecodeError:
                tokens[id_], kinds[id_] = token.replace(_BETWEEN_RUNS.encode(), b" "), _PARTIAL
        if text.unknown_id is not None:
            tokens[text.unknown_id], kinds[text.unknown_id] = _UNKNOWN_TOKEN, _TEXT
        return cls(ByteStrings.of([*tokens, _BETWEEN_RUNS.encode(), b""]), kinds, text.unknown_id)

    @property
    def blank(self) -> int:
        return len(self.kinds) - 1

    def decode(self, ids: Array, row_offsets: Array) -> tuple[Array, Array]:
        """The normalized text of some rows, each after a space, and the rows' offsets in it."""
        ids, kinds = read_only(ids.astype(np.uint32, copy=False)), read_only(self.kinds)
        symbols, symbol_offsets, partial = _symbols_to_decode(ids, row_offsets.astype(np.int64), kinds)
        text, offsets = (self._with_runs(symbols, partial) if len(partial) else self.strings).take(symbols)
        return text, offsets[symbol_offsets]

    def whole_characters(self, ids: Array) -> int:
        """How many of these ids can be decoded without those that follow."""
        first_bytes = self.strings.data[self.strings.offsets[ids]]
        continues_a_character = (self.kinds[ids] == _PARTIAL) & ((first_bytes >> 6) == 0b10)
        return int(np.flatnonzero(~continues_a_character).max(initial=0)) or len(ids)

    @cached_property
    def _characters(self) -> _Characters:
        return _Characters()

    def _with_runs(self, symbols: Array, partial: Array) -> ByteStrings:
        """Neighbouring partial tokens make whole characters. Each such run becomes a new symbol, in place."""
        between_runs, nothing, first_new = self.blank + 1, self.blank + 2, self.blank + 3
        run_starts = np.flatnonzero(np.diff(partial, prepend=-2) > 1)
        raw, _ = self.strings.take(np.insert(symbols[partial], run_starts, between_runs))
        codes = np.frombuffer(raw.tobytes().decode(errors="replace").encode("utf-32-le"), "<u4")
        normalized, offsets = self._characters.normalize(codes)
        symbols[partial] = nothing
        symbols[partial[run_starts]] = first_new + np.arange(len(run_starts))
        return self.strings.followed_by(normalized, offsets[np.append(codes == ord(_BETWEEN_RUNS), True)])


@compiled
def _symbols_to_decode(ids: Array, row_offsets: Array, kinds: Array) -> tuple[Array, Array, Array]:
    """Each row's ids after a blank, the rows' offsets among them, and the places of the partial ones.

    Indentation can be many tokens that all mean one space, so only the first of those is kept.
    """
    symbols, partial = np.empty(len(ids) + len(row_offsets), np.uint32), np.empty(len(ids) + 1, np.int64)
    offsets, count, partial_count = np.zeros(len(row_offsets), np.int64), 0, 0
    for row in range(len(row_offsets) - 1):
        symbols[count], count, is_after_spaces = len(kinds) - 1, count + 1, False
        for id_ in ids[row_offsets[row] : row_offsets[row + 1]]:
            symbols[count], partial[partial_count], is_spaces = id_, count, kinds[id_] == _SPACES
            count += not (is_spaces & is_after_spaces)
            partial_count += kinds[id_] == _PARTIAL
            is_after_spaces = is_spaces
        offsets[row + 1] = count
    return symbols[:count], offsets, partial[:partial_count]
