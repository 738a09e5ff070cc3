"""What `dedup` knows of a row: a hash of its letters, and a sketch of its shingles, which are its runs of five words.

A sketch has 256 bins. Each holds a byte of the shingle that comes first in an order of the bin's own, so two rows agree
in a bin as often as their Jaccard similarity says. Trying each shingle in each bin would be slow. Instead each is
thrown into one bin, in up to eight rounds while any is empty, and only the bins that are left try them all. The method
is from Dahlgaard, Knudsen and Thorup, "Fast Similarity Sketching" (2017).
"""

import math
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from xxhash import xxh3_128

from shardmill.formats.arrays import Array, edges_of, ranges, spread
from shardmill.formats.dataset import Dataset
from shardmill.formats.lookup import KEY_HASH
from shardmill.formats.permutation import derive_keys, mix
from shardmill.formats.table import Field, Schema, write_shards
from shardmill.jobs.curate.folding import Spelling
from shardmill.jobs.curate.words import Piece, RowText, Words, scramble
from shardmill.jobs.frame.shuffle import RowRange
from shardmill.jobs.frame.stage import Receipt

METHOD = f"1, Unicode {unicodedata.unidata_version}"  # stored signatures are used again only if they have the same
SHINGLE_WORDS, BINS = 5, 256
_ROUNDS = 8
_ROUND_FACTORS, _BIN_FACTORS = (derive_keys(count, "sketch", count) | np.uint64(1) for count in (_ROUNDS, BINS))
_EMPTY = np.uint64(2**64 - 1)
_TRIED_AT_ONCE = 1 << 10  # empty bins
_FOUND_AT_THE_THRESHOLD = 0.92

_DOCUMENT = np.dtype([("words", "<u4"), ("bins", "u1", BINS)])
_EXAMPLE = np.dtype([*_DOCUMENT.descr, ("prompt", "<u8"), ("prompt_words", "<u4"), ("prompt_bins", "u1", BINS)])


def sketch_type(dataset: Dataset) -> np.dtype[Any]:
    """An example's first fields are of its trained part alone."""
    return _EXAMPLE if dataset.manifest.traits.has_masks else _DOCUMENT


def signature_columns(dataset: Dataset, with_sketch: bool) -> Schema:
    sketch = {"sketch": Field("|u1", sketch_type(dataset).itemsize)} if with_sketch else {}
    return {"letters": KEY_HASH, **sketch}


@dataclass
class Sign:
    dataset: Dataset
    split: str
    spelling: Spelling
    with_sketch: bool

    def __call__(self, unit: RowRange) -> Receipt:
        sketches = np.zeros(unit.stop - unit.start, sketch_type(self.dataset))
        if self.dataset.manifest.traits.has_masks:
            answers = self._sign(RowText(self.dataset, self.split, self.spelling, "trained"), unit, sketches, "")
            prompts = self._sign(
                RowText(self.dataset, self.split, self.spelling, "untrained"), unit, sketches, "prompt_"
            )
            sketches["prompt"] = prompts[::2]  # half of each hash
            letters = answers ^ scramble(prompts)
        else:
            letters = self._sign(RowText(self.dataset, self.split, self.spelling), unit, sketches, "")
        schema = signature_columns(self.dataset, self.with_sketch)
        columns = {"letters": letters.view(KEY_HASH.dtype), "sketch": sketches.view(np.uint8)}
        shards = write_shards(self.dataset.folder, schema, {name: columns[name] for name in schema})
        return Receipt({"signatures": shards})

    def _sign(self, text: RowText, unit: RowRange, sketches: Array, prefix: str) -> Array:
        """Fills in the fields of the sketches that have this prefix. Gives each row's hash, as two numbers."""
        digests: list[bytes] = []
        for rows, pieces in text.blocks(unit.start, unit.stop):
            hashers, least = [xxh3_128() for _ in range(rows)], np.full((rows, BINS), _EMPTY)
            own = sketches[len(digests) : len(digests) + rows]
            for piece in pieces:
                for hasher, letters in zip(hashers, _letters_of(piece), strict=True):
                    hasher.update(letters)
                if self.with_sketch:
                    np.minimum(least, least_shingles(piece.words), out=least)
                    own[f"{prefix}words"] += piece.words.counts.astype(np.uint32)
            own[f"{prefix}bins"] = (least >> 8).astype(np.uint8)
            digests += [hasher.digest() for hasher in hashers]
        return np.frombuffer(bytearray().join(digests), "<u8")


def _letters_of(piece: Piece) -> Iterable[bytes]:
    """A row of nothing but symbols is a copy only of the same symbols."""
    places = np.flatnonzero(piece.text != ord(" "))
    letters = piece.text.take(places).tobytes()
    for row, (low, high) in enumerate(pairwise(places.searchsorted(piece.text_edges).tolist())):
        yield letters[low:high] or piece.ids[piece.id_edges[row] : piece.id_edges[row + 1]].astype("<u4").tobytes()


def least_shingles(words: Words) -> Array:
    """For each row and bin, the rank of the first shingle. A rank's top byte is the round in which it fell there."""
    shingles, counts = _shingles_of(words)
    least = np.full((len(counts), BINS), _EMPTY)
    rows = np.arange(len(counts))
    first_bins = np.repeat(rows * BINS, counts)
    for round_, factor in enumerate(_ROUND_FACTORS):
        thrown = shingles * factor
        bins = (thrown >> 56).view(np.int64)
        bins += first_bins
        thrown &= np.uint64(2**56 - 1)
        thrown |= np.uint64(round_ << 56)
        np.minimum.at(least.reshape(-1), bins, thrown)
        has_empty_bins = (least[rows].max(1) == _EMPTY) & (counts > 0)
        if not has_empty_bins.all():
            goes_on = np.repeat(has_empty_bins, counts)
            rows, counts = rows[has_empty_bins], counts[has_empty_bins]
            shingles, first_bins = shingles[goes_on], first_bins[goes_on]

    edges = edges_of(counts)
    owners, empty_bins = np.nonzero(least[rows] == _EMPTY)
    for low, high in ranges(0, len(owners), _TRIED_AT_ONCE):
        own, bins = owners[low:high], empty_bins[low:high]
        tried = shingles[spread(edges[own], edges[own + 1])] * np.repeat(_BIN_FACTORS[bins], counts[own])
        firsts = np.minimum.reduceat(tried, edges_of(counts[own])[:-1])
        least[rows[own], bins] = (firsts >> 8) | np.uint64(_ROUNDS << 56)
    return least


def _shingles_of(words: Words) -> tuple[Array, Array]:
    """Their hashes, and how many each row has. A row with fewer words than a shingle is one."""
    lengths, starts = words.counts, words.edges[:-1]
    counts = np.where(lengths > 0, np.maximum(lengths + 1 - SHINGLE_WORDS, 1), 0)
    hashes, runs = np.empty(len(words.hashes), np.uint64), words.all_runs(SHINGLE_WORDS)
    hashes[: len(runs)] = runs
    short = np.flatnonzero((lengths > 0) & (lengths < SHINGLE_WORDS))
    hashes[starts[short]] = words.runs(starts[short], lengths[short])
    is_a_shingle = np.ones(len(hashes), bool)
    is_a_shingle[spread(starts + counts, words.edges[1:])] = False
    return scramble(hashes[is_a_shingle]), counts


def similarity(first: Array, second: Array) -> Array:
    """Of pairs of sketches. For documents it is the Jaccard similarity of their shingles.

    For examples, what the prompts share counts for nothing, and what they do not share counts against them. So a long
    system prompt makes no two alike, and neither does a stock answer to different questions.
    """
    alike = _share_of_equal_bins(first["bins"], second["bins"])
    if first.dtype != _EXAMPLE:
        return alike
    answers = np.maximum(first["words"].astype(float) + second["words"], 1) / (1 + alike)
    # A sketch can miss a short question after a long prompt, so this errs towards a difference.
    prompts_alike = np.maximum(_share_of_equal_bins(first["prompt_bins"], second["prompt_bins"]) - 3 / BINS, 0)
    prompts = (first["prompt_words"].astype(float) + second["prompt_words"]) / (1 + prompts_alike)
    differing = np.where(first["prompt"] == second["prompt"], 0, prompts * (1 - prompts_alike))
    return np.asarray(alike * answers / (answers + differing))


def _share_of_equal_bins(first: Array, second: Array) -> Array:
    by_chance = 1 / 256
    return np.asarray(np.maximum((first == second).sum(1) / BINS - by_chance, 0) / (1 - by_chance))


@dataclass(frozen=True)
class Banding:
    """Rows are compared only if they agree in a whole band of bins."""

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

    def keys(self, sketches: Array) -> Array:
        """One for each row and band."""
        bands = np.zeros((len(sketches), self.bands, 8), np.uint8)
        bins = sketches["bins"][:, : self.bands * self.bins_each]
        bands[:, :, : self.bins_each] = bins.reshape(len(sketches), self.bands, self.bins_each)
        return mix(bands.view("<u8")[:, :, 0], derive_keys(self.bands, "bands"))
