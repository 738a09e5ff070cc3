"""Normalizing text, so that case, the kind of white space and typography make no difference.

Letters are case-folded and decomposed (NFKD), and digits become ASCII. Quotes, dashes and the punctuation of other
scripts become their ASCII equivalents. Any other symbol becomes a few control bytes. So one byte of normalized text is
enough to tell whether it belongs to a word, which is what word segmentation in `segmentation.py` relies on.

Decoding a corpus and then normalizing it in Python would be far slower than the rest of a job. But these rules take
each character by itself, so each token of the vocabulary can be normalized once, and the normalized text of a row is
then a table look-up for each id. The exception is a *partial* token, which holds only some bytes of a character, as
byte-level tokens can. Each run of neighbouring partial tokens is decoded and normalized when it is met.
"""

import re
import sys
import unicodedata
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from shardmill.base.arrays import Array, Lazy
from shardmill.jobs.text.byte_strings import ByteStrings
from shardmill.jobs.text.compiled import compiled, read_only
from shardmill.jobs.text.token_text import CACHED_TABLES, TokenText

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
_PUNCTUATION_BY_NAME = {  # by how a character's Unicode name ends
    **dict.fromkeys(("FULL STOP", "DANDA"), "."),
    "COMMA": ",",
    "SEMICOLON": ";",
    "COLON": ":",
    "EXCLAMATION MARK": "!",
    "QUESTION MARK": "?",
}
# These decompositions are not applied: NFKD would make 2² into 22.
_CHANGES_THE_MEANING = ("<super>", "<sub>", "<fraction>", "<circle>")
_UNKNOWN_TOKEN = b" \x11 "  # the unknown token's text: a control byte that no character is normalized to
_BETWEEN_RUNS = "\0"  # separates runs of partial tokens, so that all are decoded in one call
_TEXT, _SPACES, _PARTIAL = range(3)  # kinds of token: whole characters, only white space, or part of a character


class _TranslationTable(dict[int, str | None]):
    """A table for `str.translate` that normalizes each character when it is first met."""

    def __missing__(self, code: int) -> str | None:
        return self.setdefault(code, _normalize_character(chr(code)) or None)  # None keeps `translate` on its fast path


def _normalize_character(character: str) -> str:
    """All the rules of normalization. The first that applies decides."""
    category, decomposition = unicodedata.category(character), unicodedata.decomposition(character)
    if character in _IN_ASCII or character.isspace():
        return _IN_ASCII.get(character, " ")
    if character.isascii() and category != "Cc":
        return character.lower()
    if category == "Cf" or "\ufe00" <= character <= "\ufe0f":  # invisible: format characters and variation selectors
        return ""
    if category == "Pd":
        return "-"
    if category == "Po" and (mark := _sentence_punctuation(character)):
        return f"{mark} "  # many scripts put no space after it
    if decomposition.startswith(_CHANGES_THE_MEANING):
        return _as_control_bytes(character)
    if category == "Nd":
        return str(unicodedata.digit(character))
    # A letter in a mathematical font stays as it is: the real numbers are not the letter R.
    plain = character if decomposition.startswith("<font>") else unicodedata.normalize("NFKD", character).casefold()
    if plain != character:
        return "".join(map(_normalize_character, plain))
    if category[0] in "LNM" or category in ("Co", "Cn"):  # private and unassigned characters may be letters too
        return f" {character} " if _UNSPACED.match(character) else character
    return _as_control_bytes(character)


def _sentence_punctuation(character: str) -> str | None:
    """The ASCII mark that does a character's job, such as `.` for the ideographic full stop, if there is one."""
    name = unicodedata.name(character, "")
    return next((mark for ending, mark in _PUNCTUATION_BY_NAME.items() if name.endswith(ending)), None)


def _as_control_bytes(symbol: str) -> str:
    """Encode a symbol as the five hexadecimal digits of its code point, written with the bytes from 1 to 16."""
    return "".join(chr(1 + int(digit, 16)) for digit in f"{ord(symbol):05x}")


_TRANSLATION = _TranslationTable()


def normalize(text: str) -> bytes:
    """Normalize a text, and encode it as UTF-8."""
    return text.translate(_TRANSLATION).encode()


class _BulkNormalizer:
    """Normalizes arrays of code points by a gather, which outside ASCII is several times faster than `normalize`."""

    def __init__(self) -> None:
        self._index_of = np.zeros(sys.maxunicode + 1, np.uint32)  # each code point's index in `_known`, or 0 if new
        self._index_of[ord(_BETWEEN_RUNS)] = 1
        self._known = [b"", b""]
        self._strings = ByteStrings.of(self._known)

    def normalize(self, code_points: Array) -> tuple[Array, Array]:
        """Gives the normalized text, and the offset in it at which each code point's text starts."""
        indices = self._index_of.take(code_points)
        if not indices.all():
            new = np.unique(code_points[indices == 0])
            self._index_of[new] = np.arange(len(new)) + len(self._known)
            self._known += [normalize(chr(code_point)) for code_point in new.tolist()]
            indices = self._index_of.take(code_points)
            self._strings = ByteStrings.of(self._known)
        return self._strings.take(indices)


@dataclass
class NormalizedTokens(Lazy):
    """Decodes ids straight to normalized text. Make one with `of`, and give what `decode` returns to `Words.in_text`.

    A special token decodes to a space. So does one extra id after the vocabulary's last, `blank`, for masking.
    """

    # Each id's normalized text, or a partial token's raw bytes. After `blank` come `_BETWEEN_RUNS` and an empty string.
    strings: ByteStrings
    kinds: Array  # of each id: _TEXT, _SPACES or _PARTIAL

    @classmethod
    def of(cls, text: TokenText) -> "NormalizedTokens":
        """Normalize each token of a decoding table. A process does that once, and its decoders share the result."""
        return cls(*cls._tables_of(text))

    @staticmethod
    @lru_cache(CACHED_TABLES)
    def _tables_of(text: TokenText) -> tuple[ByteStrings, Array]:
        tokens = text.strings.to_list()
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
        return ByteStrings.of([*tokens, _BETWEEN_RUNS.encode(), b""]), kinds

    @property
    def blank(self) -> int:
        """The extra id that decodes to a space."""
        return len(self.kinds) - 1

    def decode(self, ids: Array, row_offsets: Array) -> tuple[Array, Array]:
        """Decode rows to normalized text, each with a space before it. Gives the text and the rows' offsets in it."""
        ids, kinds = read_only(ids.astype(np.uint32, copy=False)), read_only(self.kinds)
        indices, index_offsets, partial = _indices_to_gather(ids, row_offsets.astype(np.int64), kinds)
        strings = self._decode_partial_runs(indices, partial) if len(partial) else self.strings
        text, offsets = strings.take(indices)
        return text, offsets[index_offsets]

    def whole_characters(self, ids: Array) -> int:
        """Where to cut some ids from a longer row so as to split no character: before the last id that begins one."""
        first_bytes = self.strings.data[self.strings.offsets[ids]]
        continues_a_character = (self.kinds[ids] == _PARTIAL) & ((first_bytes >> 6) == 0b10)
        return int(np.flatnonzero(~continues_a_character).max(initial=0)) or len(ids)

    @cached_property
    def _normalizer(self) -> _BulkNormalizer:
        return _BulkNormalizer()

    def _decode_partial_runs(self, indices: Array, partial: Array) -> ByteStrings:
        """Give `strings` extended by the normalized text of each run of partial tokens, and point `indices` at those.

        `partial` has the positions of those tokens in `indices`, which is changed in place: a run's first token then
        stands for the whole run, and the others for the empty string.
        """
        between_runs, empty, first_new = self.blank + 1, self.blank + 2, self.blank + 3
        run_starts = np.flatnonzero(np.diff(partial, prepend=-2) > 1)
        raw, _ = self.strings.take(np.insert(indices[partial], run_starts, between_runs))
        code_points = np.frombuffer(raw.tobytes().decode(errors="replace").encode("utf-32-le"), "<u4")
        normalized, offsets = self._normalizer.normalize(code_points)
        indices[partial] = empty
        indices[partial[run_starts]] = first_new + np.arange(len(run_starts))
        return self.strings.followed_by(normalized, offsets[np.append(code_points == ord(_BETWEEN_RUNS), True)])


@compiled
def _indices_to_gather(ids: Array, row_offsets: Array, kinds: Array) -> tuple[Array, Array, Array]:
    """Which strings make up some rows: for each row `blank`, then its ids.

    Gives those indices, the rows' offsets among them, and the positions of the partial tokens. Indentation can be many
    tokens that all mean one space, so only the first of those is kept.
    """
    indices, partial = np.empty(len(ids) + len(row_offsets), np.uint32), np.empty(len(ids) + 1, np.int64)
    offsets, count, partial_count = np.zeros(len(row_offsets), np.int64), 0, 0
    for row in range(len(row_offsets) - 1):
        indices[count], count, is_after_spaces = len(kinds) - 1, count + 1, False
        for id_ in ids[row_offsets[row] : row_offsets[row + 1]]:
            # Without branches: each entry is written, and is kept only if its count then advances.
            indices[count], partial[partial_count], is_spaces = id_, count, kinds[id_] == _SPACES
            count += not (is_spaces & is_after_spaces)
            partial_count += kinds[id_] == _PARTIAL
            is_after_spaces = is_spaces
        offsets[row + 1] = count
    return indices[:count], offsets, partial[:partial_count]
