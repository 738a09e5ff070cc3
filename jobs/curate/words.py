"""Rows as sequences of words, each a 64-bit hash, and the hash of any run of words."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from shardmill.formats.arrays import Array, Lazy, edges_of, pack_bytes, spread
from shardmill.formats.column import Column, Ragged
from shardmill.formats.dataset import Dataset
from shardmill.formats.tokens import check_ids
from shardmill.formats.waiting import pulse
from shardmill.jobs.curate.folding import Spelling, fold

LONGEST_RUN = 26
BLOCK_TOKENS = 1 << 18  # their arrays stay near the processor
_BLOCK_ROWS = 1 << 11
_SPACE = ord(" ")
_BASE, _SCRAMBLER = 0x9E3779B97F4A7C15, np.uint64(0xD6E8FEB86659FD93)
_MASKS = np.array([(1 << (8 * size)) - 1 for size in range(9)], np.uint64)


def scramble(values: Array) -> Array:
    """In place, so that every bit depends on many. It is cheaper than `permutation.mix`, which matters here."""
    values *= _SCRAMBLER
    values ^= values >> 32
    values *= _SCRAMBLER
    return values


@dataclass
class Words:
    hashes: Array
    edges: Array  # of the rows among them

    @classmethod
    def in_text(cls, text: Array, row_edges: Array) -> "Words":
        """Folded text, in which each row begins with a space."""
        padded = np.concatenate([text, np.full(8, _SPACE, np.uint8)])
        is_letter = padded != _SPACE
        changes = np.flatnonzero(is_letter[1:] != is_letter[:-1])
        starts, sizes = changes[::2] + 1, changes[1::2] - changes[::2]
        return cls(_hash_words(padded, starts, sizes), starts.searchsorted(row_edges))

    @classmethod
    def of(cls, texts: Iterable[str]) -> "Words":
        text, lengths = pack_bytes([b" " + fold(text) for text in texts])
        return cls.in_text(text, edges_of(lengths))

    @property
    def counts(self) -> Array:
        return np.diff(self.edges)

    def all_runs(self, length: int) -> Array:
        """The hash of the run that starts at each word, whether or not it stays in its row."""
        count = max(len(self.hashes) + 1 - length, 0)
        hashes = self._sums[length : length + count] - self._sums[:count]
        hashes *= _powers(count, -1)
        return np.asarray(hashes)

    def runs(self, starts: Array, lengths: Array | int) -> Array:
        """The same hashes, for some."""
        sums = self._sums[np.add(starts, lengths)] - self._sums[starts]
        return np.asarray(sums * _powers(len(self._sums), -1)[starts])

    @cached_property
    def _sums(self) -> Array:
        """A run's hash is a polynomial in its words, so it is a difference of two of these, moved to its start."""
        sums = np.zeros(len(self.hashes) + 1, np.uint64)
        np.cumsum(self.hashes * _powers(len(self.hashes), 1), out=sums[1:])
        return sums


def _hash_words(padded: Array, starts: Array, sizes: Array) -> Array:
    """Eight bytes at a time. Most words have no more."""
    eight_from: Array = np.ndarray(len(padded) - 7, "<u8", padded.data, strides=(1,))
    hashes = eight_from[starts] & _MASKS.take(sizes, mode="clip")
    long = np.flatnonzero(sizes > 8)
    if len(long):
        counts = (sizes[long] - 1) // 8
        offsets: Array = spread(np.ones_like(counts), counts + 1) * 8
        further = eight_from[np.repeat(starts[long], counts) + offsets]
        further &= _MASKS.take(np.repeat(sizes[long], counts) - offsets, mode="clip")
        further = scramble(scramble(further) + offsets.view(np.uint64))
        hashes[long] += np.add.reduceat(further, edges_of(counts)[:-1])
    return scramble(hashes)


def _powers(count: int, sign: int) -> Array:
    """Of the base, or with a sign of -1 of its inverse, modulo 2**64."""
    return _power_table(max(count, BLOCK_TOKENS).bit_length(), sign)[:count]


@functools.lru_cache(4)
def _power_table(bits: int, sign: int) -> Array:
    factors = np.full(1 << bits, pow(_BASE, sign, 1 << 64), np.uint64)
    factors[0] = 1
    return factors.cumprod()


@dataclass(frozen=True)
class Piece:
    """Some whole rows, or a piece of one long row. A later piece's words begin with the last of the one before."""

    words: Words
    text: Array
    text_edges: Array
    ids: Array
    id_edges: Array


@dataclass
class RowText(Lazy):
    """The text of a split's rows; for examples, perhaps just the part that is trained, or the rest."""

    dataset: Dataset
    split: str
    spelling: Spelling
    part: Literal["all", "trained", "untrained"] = "all"

    def blocks(self, start: int, stop: int) -> Iterator[tuple[int, Iterator[Piece]]]:
        """Each block's number of rows, and its pieces. Only a block of one long row has several."""
        for _, edges in self._ids.row_blocks(start, stop, BLOCK_TOKENS, _BLOCK_ROWS):
            low, high = int(edges[0]), int(edges[-1])
            if high - low > BLOCK_TOKENS:
                yield 1, self._pieces_of_long_row(low, high)
            else:
                ids = self._fetch(low, high)
                text, text_edges = self.spelling.spell(ids, edges - low)
                yield len(edges) - 1, iter([Piece(Words.in_text(text, text_edges), text, text_edges, ids, edges - low)])

    def _pieces_of_long_row(self, low: int, high: int) -> Iterator[Piece]:
        overlap, unfinished = np.empty(0, np.uint64), b""
        while low < high:
            ids = self._fetch(low, min(low + BLOCK_TOKENS, high))
            if low + len(ids) < high:
                ids = ids[: self._whole_characters(ids)]
            low += len(ids)
            id_edges = np.array([0, len(ids)])
            after_a_space, _ = self.spelling.spell(ids, id_edges)
            spelled = b" " + unfinished + after_a_space.tobytes()[1:]
            finished, _, unfinished = spelled.rpartition(b" ")
            if low == high or len(unfinished) > BLOCK_TOKENS:
                finished, unfinished = spelled, b""
            text, edges = np.frombuffer(finished, np.uint8), np.array([0, len(finished)])
            hashes = np.concatenate([overlap, Words.in_text(text, edges).hashes])
            overlap = hashes[1 - LONGEST_RUN :]
            if len(hashes) < LONGEST_RUN and low < high:  # they come again, and must not pass for a short row
                hashes = hashes[:0]
            yield Piece(Words(hashes, np.array([0, len(hashes)])), text, edges, ids, id_edges)

    def _whole_characters(self, ids: Array) -> int:
        """How many of these ids can be spelled without those that follow."""
        first_bytes = self.spelling.data.take(self.spelling.edges[ids], mode="clip")
        continues_a_character = self.spelling.is_partial[ids] & ((first_bytes >> 6) == 0b10)
        return int(np.flatnonzero(~continues_a_character).max(initial=0)) or len(ids)

    def _fetch(self, low: int, high: int) -> Array:
        pulse.beat()
        ids = check_ids(self._ids.values.fetch(low, high), self.spelling.blank, self.dataset.folder.url)
        if self.part == "all":
            return ids
        is_wanted = (self._mask.fetch(low, high) > 0) == (self.part == "trained")
        return np.where(is_wanted, ids, np.uint32(self.spelling.blank))

    @cached_property
    def _ids(self) -> Ragged:
        return self.dataset.split(self.split).ragged("ids")

    @cached_property
    def _mask(self) -> Column:
        return self.dataset.split(self.split).column("mask")
