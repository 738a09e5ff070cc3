"""MinHash: a signature of a row's shingles, which are its 5-grams, from which Jaccard similarity can be estimated.

A signature has 256 bins. Each holds a byte of the shingle that comes first in an order of the bin's own, so two rows
agree in a bin as often as their Jaccard similarity says. Trying each shingle in each bin would be slow. Instead each is
thrown into one bin, in up to eight rounds while any is empty, and only the bins that are left try them all. The method
is from Dahlgaard, Knudsen and Thorup, "Fast Similarity Sketching" (2017).

Two kinds of row would look alike by their 5-grams without being so:

- A long run of letters or symbols, such as a gene or a maze, is a single word or gap. It gets a shingle for each 16
  bytes, so that it weighs by its size.
- Rows over a few words, such as matrices of 0 and 1, all have every possible 5-gram. A row that repeats its shingles
  therefore gets a second, small signature of its 20-grams, which must agree too.
"""

import math
from dataclasses import dataclass

import numpy as np

from shardmill.base.arrays import Array, expand_ranges
from shardmill.base.permutation import derive_keys, mix
from shardmill.jobs.text.compiled import compiled, inlined
from shardmill.jobs.text.segmentation import hash_ranges
from shardmill.jobs.text.words import Words

SHINGLE_WORDS, BINS = 5, 256
LONG_SHINGLE_WORDS, LONG_BINS = 20, 32
_EMPTY = np.uint64(2**64 - 1)
_ROUNDS = 8
_ROUND_FACTORS, _BIN_FACTORS = (derive_keys(count, "sketch", count) | np.uint64(1) for count in (_ROUNDS, BINS))
_MULTIPLIER, _BYTE, _HALF, _BELOW_TOP_BYTE = map(np.uint64, (0xD6E8FEB86659FD93, 8, 32, 56))
_LONG_RUN_BYTES, _PIECE_BYTES = 48, 16
_REPETITIVE_BELOW = 0.7  # the share of a row's shingles that are distinct
_FOUND_AT_THE_THRESHOLD = 0.92


class MinHashes:
    """The MinHash signatures of some rows, while they are made. A long row's words may come in several chunks."""

    def __init__(self, rows: Array) -> None:
        """`rows` are the numbers of the rows that get a signature, among those of the `Words` that will be added."""
        self._rows = rows
        self._ranks, self._long_ranks = np.full((len(rows), BINS), _EMPTY), np.full((len(rows), LONG_BINS), _EMPTY)

    def add(self, words: Words) -> None:
        if not len(self._rows):
            return
        starts, counts = words.offsets[self._rows], words.counts[self._rows]
        shingles = words.all_ngrams(SHINGLE_WORDS)
        short = np.flatnonzero((counts > 0) & (counts < SHINGLE_WORDS))  # such a row is one shingle
        shingles[starts[short]] = words.ngrams(self._rows[short], starts[short], counts[short])
        shingle_counts = np.maximum(counts + 1 - SHINGLE_WORDS, np.minimum(counts, 1))
        pieces, piece_offsets = _pieces_of_long_runs(words)
        piece_starts, piece_stops = piece_offsets[self._rows], piece_offsets[self._rows + 1]
        distinct = _rank(shingles, starts, starts + shingle_counts, pieces, piece_starts, piece_stops, self._ranks)

        is_repetitive = distinct < _REPETITIVE_BELOW * (shingle_counts + piece_stops - piece_starts)
        long_counts = np.maximum(counts + 1 - LONG_SHINGLE_WORDS, 0) * is_repetitive
        if long_counts.any():
            _rank_in_one_round(words.all_ngrams(LONG_SHINGLE_WORDS), starts, starts + long_counts, self._long_ranks)

    def bins(self) -> Array:
        return _bin_bytes(self._ranks)

    def long_bins(self) -> Array:
        """The second signatures, of 20-grams. One is all 0 for a row that is not repetitive."""
        return _bin_bytes(self._long_ranks)


def _pieces_of_long_runs(words: Words) -> tuple[Array, Array]:
    """The hashes of the further shingles of long words and gaps, and the rows' offsets among them."""
    hashes, rows = [], []
    of_words = (words.text, words.starts, words.stops, words.offsets)
    of_gaps = (words.symbols, words.gap_offsets[:-1], words.gap_offsets[1:], words.gap_row_offsets)
    for data, starts, stops, row_offsets in (of_words, of_gaps):
        long = np.flatnonzero(stops - starts > _LONG_RUN_BYTES)
        counts = (stops[long] - starts[long]) // _PIECE_BYTES
        firsts = np.repeat(starts[long], counts) + _PIECE_BYTES * expand_ranges(np.zeros_like(counts), counts)
        hashes.append(hash_ranges(data, firsts, firsts + _PIECE_BYTES))
        rows.append(np.repeat(row_offsets.searchsorted(long, "right") - 1, counts))
    order = np.argsort(owners := np.concatenate(rows))
    return np.concatenate(hashes)[order], owners[order].searchsorted(np.arange(len(words.offsets)))


@compiled
def _rank(
    ngrams: Array, starts: Array, stops: Array, pieces: Array, piece_starts: Array, piece_stops: Array, ranks: Array
) -> Array:
    """Lower each row's ranks by its shingles, which are a range of each array. Gives about how many are distinct."""
    distinct, least = np.zeros(len(ranks)), np.empty(BINS, np.uint64)
    shingles = np.empty(len(ngrams) + len(pieces), np.uint64)
    for row in range(len(ranks)):
        count = _scramble_into(shingles, 0, ngrams[starts[row] : stops[row]])
        count = _scramble_into(shingles, count, pieces[piece_starts[row] : piece_stops[row]])
        if count:
            _fill_bins(shingles[:count], least)
            distinct[row] = _distinct_shingles(least)
            for bin_ in range(BINS):
                ranks[row, bin_] = min(ranks[row, bin_], least[bin_])
    return distinct


@inlined
def _scramble(value: np.uint64) -> np.uint64:
    """Mix a hash so that every bit of the result depends on all of its bits."""
    value = (value ^ (value >> _HALF)) * _MULTIPLIER
    value = (value ^ (value >> _HALF)) * _MULTIPLIER
    return value ^ (value >> _HALF)


@inlined
def _scramble_into(target: Array, at: int, values: Array) -> int:
    for number in range(len(values)):
        target[at + number] = _scramble(values[number])
    return at + len(values)


@inlined
def _fill_bins(shingles: Array, least: Array) -> None:
    """Each bin gets the rank of its first shingle. A rank's top byte is the round in which that fell into the bin."""
    for bin_ in range(BINS):
        least[bin_] = _EMPTY
    for round_ in range(_ROUNDS):
        for shingle in shingles:
            thrown = shingle * _ROUND_FACTORS[round_]
            rank = (np.uint64(round_) << _BELOW_TOP_BYTE) | (thrown << _BYTE >> _BYTE)
            least[thrown >> _BELOW_TOP_BYTE] = min(least[thrown >> _BELOW_TOP_BYTE], rank)
        empty_bins = 0
        for rank in least:
            empty_bins += rank == _EMPTY
        if not empty_bins:
            return
    for bin_ in range(BINS):
        if least[bin_] == _EMPTY:
            first = _EMPTY
            for shingle in shingles:
                first = min(first, shingle * _BIN_FACTORS[bin_])
            least[bin_] = (np.uint64(_ROUNDS) << _BELOW_TOP_BYTE) | (first >> _BYTE)


@inlined
def _distinct_shingles(least: Array) -> float:
    """Estimate the distinct shingles from the ranks: the more there are, the fewer rounds a bin waits for one."""
    filled, waited = 0, 1e-9
    for rank in least:
        rounds = rank / 2.0**56
        filled, waited = filled + (rounds < _ROUNDS), waited + min(rounds, _ROUNDS)
    return float(BINS * filled / waited)


@compiled
def _rank_in_one_round(ngrams: Array, starts: Array, stops: Array, ranks: Array) -> None:
    """One-permutation hashing, for the long shingles. Bins that stay empty are left out of a comparison."""
    for row in range(len(ranks)):
        for start in range(starts[row], stops[row]):
            rank = _scramble(ngrams[start])
            bin_ = rank % np.uint64(LONG_BINS)
            ranks[row, bin_] = min(ranks[row, bin_], rank)


@compiled
def _bin_bytes(ranks: Array) -> Array:
    """What a signature keeps of each rank: a byte that depends on all its bits, and that is 0 only for an empty bin."""
    bins = np.empty(ranks.shape, np.uint8)
    for row in range(ranks.shape[0]):
        for bin_ in range(ranks.shape[1]):
            byte = max(np.uint8(_scramble(ranks[row, bin_]) >> _BELOW_TOP_BYTE), np.uint8(1))
            bins[row, bin_] = 0 if ranks[row, bin_] == _EMPTY else byte
    return bins


def jaccard(first: Array, second: Array) -> Array:
    """Estimate the Jaccard similarity of pairs of signatures, corrected for bytes that agree by chance."""
    by_chance = 1 / 256
    return np.asarray(np.maximum((first == second).sum(1) / BINS - by_chance, 0) / (1 - by_chance))


def most_by_long_shingles(first: Array, second: Array) -> Array:
    """For pairs of the second signatures, the highest similarity that they allow. That is 1 unless both rows have one.

    An edit changes four times as many long shingles as short ones. The sixth root leaves room for chance beside that.
    """
    filled = ((first != 0) | (second != 0)).sum(1)
    shared = ((first == second) & (first != 0)).sum(1)
    return np.where(first.any(1) & second.any(1), (shared / np.maximum(filled, 1)) ** (1 / 6), 1)


@dataclass(frozen=True)
class Banding:
    """Locality-sensitive hashing (LSH): rows are compared only if they agree in a whole band of bins."""

    bands: int
    bins_each: int

    @classmethod
    def for_threshold(cls, threshold: float) -> "Banding":
        """The widest bands that find most pairs at the threshold: for 0.8, 14 bands of 8."""
        for bins in range(8, 0, -1):
            missed_by_one = max(1 - threshold**bins, 1e-9)
            bands = math.ceil(math.log(1 - _FOUND_AT_THE_THRESHOLD, missed_by_one))
            if bands * bins <= BINS:
                break
        return cls(max(bands, 8), bins)

    def keys(self, bins: Array) -> Array:
        """The key of the LSH bucket for each row and band."""
        bands = np.zeros((len(bins), self.bands, 8), np.uint8)
        used = bins[:, : self.bands * self.bins_each]
        bands[:, :, : self.bins_each] = used.reshape(len(bins), self.bands, self.bins_each)
        return mix(bands.view("<u8")[:, :, 0], derive_keys(self.bands, "bands"))
