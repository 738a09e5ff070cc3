"""Rows as sequences of words, each with the symbols after it, and the 64-bit hash of any n-gram of them.

An n-gram is so many words and the symbols between them. Symbols do not count towards its length, so it covers about as
much of a program as of a sentence.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from shardmill.base.arrays import Array, offsets_of, pack_bytes
from shardmill.jobs.text.compiled import compiled, read_only
from shardmill.jobs.text.normalizing import normalize
from shardmill.jobs.text.scanning import hash_ranges, scan, without_markup

_BASE = np.uint64(0x9E3779B97F4A7C15)


@dataclass
class Words:
    """The words of some rows, and the gaps around them. A row of n words has n + 1 gaps."""

    text: Array
    hashes: Array
    kinds: Array  # as `scanning.py` names them
    starts: Array  # in the text
    stops: Array
    offsets: Array  # of the rows among the words
    symbols: Array  # the bytes of those that count
    gap_offsets: Array  # among the symbols

    @classmethod
    def in_text(cls, text: Array, row_offsets: Array, strict: bool) -> "Words":
        """Normalized text, in which each row begins with a space. `scanning.py` says what `strict` means."""
        text = read_only(text if strict else without_markup(read_only(text)))
        return cls(text, *scan(text, row_offsets.astype(np.int64), strict))

    @classmethod
    def of(cls, texts: Iterable[str], strict: bool) -> "Words":
        text, lengths = pack_bytes([b" " + normalize(text) for text in texts])
        return cls.in_text(text, offsets_of(lengths), strict)

    @property
    def counts(self) -> Array:
        return np.diff(self.offsets)

    @property
    def gap_row_offsets(self) -> Array:
        """The rows' offsets among the gaps."""
        return np.asarray(self.offsets + np.arange(len(self.offsets)))

    def count_in_rows(self, weights: Array) -> Array:
        """The sum in each row of a flag or a weight for each word."""
        return np.diff(offsets_of(weights)[self.offsets])

    def hash_symbols(self, starts: Array, stops: Array) -> Array:
        return hash_ranges(self.symbols, starts, stops)

    @cached_property
    def terms(self) -> Array:
        """For each gap, a hash of it together with the word before it. The terms of a row are its whole content."""
        terms = self.hash_symbols(self.gap_offsets[:-1], self.gap_offsets[1:])
        _add_the_words(terms, self.hashes, self.offsets)
        return terms

    def all_ngrams(self, length: int) -> Array:
        """The hash of the n-gram that starts at each word. It is 0 where the row has no room for one."""
        return _all_ngrams(self.terms, self.hashes, self.offsets, length)

    def ngrams(self, rows: Array, starts: Array, lengths: Array | int) -> Array:
        """The same hashes, for some that fit in their rows."""
        return _ngrams(self.terms, self.hashes, rows, starts, np.full(len(starts), lengths))


@compiled
def _add_the_words(terms: Array, hashes: Array, offsets: Array) -> None:
    for row in range(len(offsets) - 1):
        for word in range(offsets[row], offsets[row + 1]):
            terms[word + row + 1] += hashes[word]


@compiled
def _ngrams(terms: Array, hashes: Array, rows: Array, starts: Array, lengths: Array) -> Array:
    """A polynomial in the terms. The last word comes without the symbols after it."""
    ngrams = np.empty(len(starts), np.uint64)
    for number in range(len(starts)):
        value, last = np.uint64(0), starts[number] + lengths[number] - 1
        for word in range(starts[number], last):
            value = (value + terms[word + rows[number] + 1]) * _BASE
        ngrams[number] = value + hashes[last]
    return ngrams


@compiled
def _all_ngrams(terms: Array, hashes: Array, offsets: Array, length: int) -> Array:
    """The same polynomials, as a rolling hash."""
    ngrams = np.zeros(len(hashes), np.uint64)
    for row in range(len(offsets) - 1):
        value, first_factor = np.uint64(0), np.uint64(1)
        for last in range(offsets[row], offsets[row + 1]):
            first = last + 1 - length
            if first >= offsets[row]:
                ngrams[first] = value + hashes[last]
                value = (value + terms[last + row + 1] - terms[first + row + 1] * first_factor) * _BASE
            else:
                value, first_factor = (value + terms[last + row + 1]) * _BASE, first_factor * _BASE
    return ngrams
