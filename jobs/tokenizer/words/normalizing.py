"""BERT's and SentencePiece's normalizers and pre-tokenizers, as a table of what each character becomes.

The table is filled by asking the `tokenizers` library about each character when it is first seen, so it has that
library's version of Unicode. A space stands wherever the pre-tokenizer splits. Where a character's neighbours may
matter, the result holds the byte `DOUBT`, and such a word must go to the reference:

- BERT sorts combining marks before it strips the accents, and a few marks are no accents.
- SentencePiece's table is tried on a whole grapheme cluster if that has under six bytes.
- A metaspace in the text splits it in a way of its own.
"""

import unicodedata
from functools import cached_property
from typing import Any

import numpy as np

from shardmill.base.arrays import Array, Lazy
from shardmill.jobs.text.compiled import compiled, get
from shardmill.jobs.tokenizer.tokenizer_json import METASPACE, Config, steps_in, without_vocabulary
from shardmill.jobs.tokenizer.words.utf8 import CODE_POINTS, character_at

DOUBT = b"\xff"  # which no UTF-8 has
_DOUBT = DOUBT[0]
_EXTENDS, _PREPENDS = 1, 2  # a character may share a grapheme cluster with the one before it, or with the one after it
_SIZE_SHIFT, _OFFSET_SHIFT = 2, 16  # an entry holds those two flags, and the size and offset of the character's result
_ASKED = -1
_LONGEST_CLUSTER = 5
_LAST_MARK = "\u0345"  # in canonical order


class Normalizer(Lazy):
    """Normalizes words and marks their splits, for a tokenizer.json that `guard.py` has accepted."""

    def __init__(self, config: Config) -> None:
        splitter = steps_in(config["pre_tokenizer"], "pretokenizers")[0]
        self._steps = {"normalizer": config["normalizer"], "pre_tokenizer": splitter}
        self._has_metaspaces = config["model"]["type"] == "Unigram"
        self._sees_clusters = "Precompiled" in (step["type"] for step in steps_in(config["normalizer"], "normalizers"))

    def __call__(self, data: Array, offsets: Array) -> tuple[Array, Array]:
        """What becomes of words that lie end to end, and the offsets in that."""
        entries, results = self._table
        unknown = _unknown_characters(data, offsets[0], offsets[-1], entries)
        for character in map(chr, unknown.tolist()):
            result = self._result_of(character)
            flags = _cluster_flags(character) if self._sees_clusters else 0
            entries[ord(character)] = len(results) << _OFFSET_SHIFT | len(result) << _SIZE_SHIFT | flags
            results += result
        return _replace(data, offsets, entries, np.frombuffer(bytes(results), np.uint8))

    def of_token(self, content: str) -> bytes:
        """What a word's result holds if its normalized text holds a token."""
        return self._split(self._normalized(content))

    def _result_of(self, character: str) -> bytes:
        normalized = self._normalized(character)
        if self._has_metaspaces and METASPACE in normalized:
            return DOUBT
        if self._strips_accents and self._nfd.normalize_str(marks := _LAST_MARK.join(["", *normalized])) != marks:
            return DOUBT
        return self._split(normalized)

    def _normalized(self, text: str) -> str:
        return str(normalizer.normalize_str(text)) if (normalizer := self._library.normalizer) else text

    def _split(self, normalized: str) -> bytes:
        """Between two letters, a character is kept in their word, or is white space, or is a word of its own."""
        parts = (len(self._library.pre_tokenizer.pre_tokenize_str(f"a{each}a")) for each in normalized)
        return "".join((each, " ", f" {each} ")[n - 1] for each, n in zip(normalized, parts, strict=True)).encode()

    @cached_property
    def _library(self) -> Any:
        return without_vocabulary(self._steps)

    @cached_property
    def _strips_accents(self) -> bool:
        return not self._normalized("\u0301")

    @cached_property
    def _nfd(self) -> Any:
        from tokenizers.normalizers import NFD

        return NFD()

    @cached_property
    def _table(self) -> tuple[Array, bytearray]:
        """Each code point's entry, which is 0 until it is known, and the results."""
        return np.zeros(CODE_POINTS, np.int64), bytearray(1)


def _cluster_flags(character: str) -> int:
    """More characters than Unicode's rules for grapheme clusters name, so that this holds for any of its versions."""
    category = unicodedata.category(character)
    if category in ("Cf", "Cn") or character > "\uffff" or character == "\u0d4e":
        return _EXTENDS | _PREPENDS
    is_mark = category in ("Mn", "Mc", "Me", "Lm") or character in "\u0e33\u0eb3"
    return _EXTENDS if is_mark else 0


@compiled
def _unknown_characters(data: Array, start: int, stop: int, entries: Array) -> Array:
    unknown, count = np.empty(stop - start, np.int32), 0
    while start < stop:
        point, size = character_at(data, start)
        if not get(entries, point):
            entries[point], unknown[count] = _ASKED, point
            count += 1
        start += size
    for each in range(count):
        entries[unknown[each]] = 0
    return unknown[:count]


@compiled
def _replace(data: Array, offsets: Array, entries: Array, results: Array) -> tuple[Array, Array]:
    size_mask, most, at = (1 << _OFFSET_SHIFT - _SIZE_SHIFT) - 1, 0, offsets[0]
    while at < offsets[-1]:
        point, size = character_at(data, at)
        most, at = most + 1 + (get(entries, point) >> _SIZE_SHIFT & size_mask), at + size
    text, text_offsets, end = np.empty(most, np.uint8), np.zeros(len(offsets), np.int64), 0
    for word in range(len(offsets) - 1):
        at, before, size_before = offsets[word], 0, _LONGEST_CLUSTER
        while at < offsets[word + 1]:
            point, size = character_at(data, at)
            entry = get(entries, point)
            if (entry & _EXTENDS or before & _PREPENDS) and size_before + size <= _LONGEST_CLUSTER:
                text[end], end = _DOUBT, end + 1
            for each in range(entry >> _SIZE_SHIFT & size_mask):
                text[np.uint64(end)], end = get(results, (entry >> _OFFSET_SHIFT) + each), end + 1
            at, before, size_before = at + size, entry, size
        text_offsets[word + 1] = end
    return text[:end], text_offsets
