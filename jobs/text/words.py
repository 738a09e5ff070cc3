"""Rows as sequences of words, and the 64-bit hash of any n-gram of them. `segmentation.py` defines words and gaps.

An n-gram is n consecutive words and the n - 1 gaps between them. The symbols in a gap do not count towards its length,
so an n-gram covers about as much of a program as of a sentence.

A *term* is the hash of a gap plus the hash of the word before it, if there is one. An n-gram's hash is a polynomial in
the terms of its first n - 1 words and the bare hash of its last, so the symbols around it do not matter.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from shardmill.base.arrays import Array, offsets_of, pack_bytes
from shardmill.jobs.text.compiled import compiled, read_only
from shardmill.jobs.text.normalizing import normalize
from shardmill.jobs.text.segmentation import hash_ranges, scan, without_markup

_BASE = np.uint64(0x9E3779B97F4A7C15)


@dataclass
class Words:
    """The words of some rows, and the gaps around them. `of` segments texts, and `in_text` decoded ids."""

    text: Array  # all the rows' normalized text
    hashes: Array  # of each word
    kinds: Array  # of each word: WORD, NUMBER, SINGLE_LETTER or UNSPACED
    starts: Array  # of each word in `text`
    stops: Array
    offsets: Array  # of the rows among the words
    symbols: Array  # the bytes of the symbols that count, gap after gap
    gap_offsets: Array  # of the gaps in `symbols`

    @classmethod
    def in_text(cls, text: Array, row_offsets: Array, strict: bool) -> "Words":
        """Segment normalized text in which each row begins with a space. A `strict` scan counts more symbols."""
        text = read_only(text if strict else without_markup(read_only(text)))
        return cls(text, *scan(text, row_offsets.astype(np.int64), strict))

    @classmethod
    def of(cls, texts: Iterable[str], strict: bool) -> "Words":
        """Normalize and segment texts, each of which becomes a row."""
        text, lengths = pack_bytes([b" " + normalize(text) for text in texts])
        return cls.in_text(text, offsets_of(lengths), strict)

    @property
    def counts(self) -> Array:
        """The number of words in each row."""
        return np.diff(self.offsets)

    @property
    def gap_row_offsets(self) -> Array:
        """The rows' offsets among the gaps."""
        return np.asarray(self.offsets + np.arange(len(self.offsets)))

    def count_in_rows(self, weights: Array) -> Array:
        """Given a flag or an integer weight for each word, sum those of each row."""
        return np.diff(offsets_of(weights)[self.offsets])

    def hash_symbols(self, starts: Array, stops: Array) -> Array:
        """Hash each of some ranges of `symbols`."""
        return hash_ranges(self.symbols, starts, stops)

    @cached_property
    def terms(self) -> Array:
        """The term of each gap. Two rows have the same words and counting symbols if they have the same terms."""
        terms = self.hash_symbols(self.gap_offsets[:-1], self.gap_offsets[1:])
        _add_word_hashes(terms, self.hashes, self.offsets)
        return terms

    def all_ngrams(self, length: int) -> Array:
        """For each word, the hash of the n-gram of `length` words that starts there, or 0 if its row ends too soon."""
        return _all_ngrams(self.terms, self.hashes, self.offsets, length)

    def ngrams(self, rows: Array, starts: Array, lengths: Array | int) -> Array:
        """Hash some n-grams as `all_ngrams` does, each given by its row, first word and length. Each must fit."""
        return _ngrams(self.terms, self.hashes, rows, starts, np.full(len(starts), lengths))


@compiled
def _add_word_hashes(terms: Array, hashes: Array, offsets: Array) -> None:
    for row in range(len(offsets) - 1):
        for word in range(offsets[row], offsets[row + 1]):
            terms[word + row + 1] += hashes[word]


@compiled
def _ngrams(terms: Array, hashes: Array, rows: Array, starts: Array, lengths: Array) -> Array:
    """Evaluate each n-gram's polynomial by Horner's rule."""
    ngrams = np.empty(len(starts), np.uint64)
    for number in range(len(starts)):
        value, last = np.uint64(0), starts[number] + lengths[number] - 1
        for word in range(starts[number], last):
            value = (value + terms[word + rows[number] + 1]) * _BASE
        ngrams[number] = value + hashes[last]
    return ngrams


@compiled
def _all_ngrams(terms: Array, hashes: Array, offsets: Array, length: int) -> Array:
    """Evaluate the polynomials of all n-grams as a rolling hash, in constant time for each."""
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
