"""What `dedup` keeps of each row: a content hash, by which it finds copies, and a MinHash signature, for the rest.

Where in doubt, a row is left out:

- A short row gets no signature, so it can only be a copy. One word more or less makes it another text, and would still
  leave it most of its shingles.
- A row with the tokenizer's unknown token gets no content hash, since what stood there is lost. It gets a signature
  only if such tokens are rare in it.
"""

import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any

import numpy as np
from xxhash import xxh3_128

from shardmill.base.arrays import Array
from shardmill.base.permutation import mix
from shardmill.formats.dataset import Dataset
from shardmill.formats.table import Field, Schema, write_shards
from shardmill.formats.tars.lookup import KEY_HASH
from shardmill.jobs.dedup import minhash
from shardmill.jobs.dedup.minhash import BINS, LONG_BINS, MinHashes
from shardmill.jobs.frame.shuffle import RowRange
from shardmill.jobs.frame.stage import Receipt
from shardmill.jobs.stored.row_text import Piece, RowPart, RowText
from shardmill.jobs.text.normalizing import NormalizedTokens
from shardmill.jobs.text.scanning import NUMBER, SINGLE_LETTER, UNSPACED, WORD
from shardmill.jobs.text.token_text import TokenText
from shardmill.jobs.text.words import Words

METHOD = f"2, Unicode {unicodedata.unidata_version}"  # stored signatures are used again only if they have the same
FEWEST_WORDS = 25  # in a row that is not short
NO_HASH = b""  # which NumPy stores as zeros
_WORDS_FOR_EACH_UNKNOWN = 100
_MOST_WEIGHT_OF_AN_ANSWER = 50  # in shingles, against those in which two prompts differ
_WEIGHT_OF_KIND = {WORD: 1, UNSPACED: 0.5, NUMBER: 0.25, SINGLE_LETTER: 0.25}  # in the length of a row
_QUARTERS_OF_KIND = np.array([4 * weight for _, weight in sorted(_WEIGHT_OF_KIND.items())], np.uint8)

# `words` is 0 for a row without a signature. An example's first fields are of its trained part alone.
_DOCUMENT = np.dtype([("words", "<u4"), ("bins", "u1", BINS), ("long_bins", "u1", LONG_BINS)])
_EXAMPLE = np.dtype([*_DOCUMENT.descr, ("prompt", "<u8"), ("prompt_words", "<u4"), ("prompt_bins", "u1", BINS)])


def signature_type(dataset: Dataset) -> np.dtype[Any]:
    return _EXAMPLE if dataset.manifest.traits.has_masks else _DOCUMENT


def signature_columns(dataset: Dataset, exact: bool) -> Schema:
    signature = {} if exact else {"minhash": Field("|u1", signature_type(dataset).itemsize)}
    return {"content_hash": KEY_HASH, **signature}


def _receipt(dataset: Dataset, hashes: Array, has_unknown: Array, signatures: Array | None = None) -> Receipt:
    """`hashes` has two numbers for each row."""
    columns = {"content_hash": np.where(has_unknown, NO_HASH, hashes.view(KEY_HASH.dtype))}
    if signatures is not None:
        columns["minhash"] = signatures.view(np.uint8)
    shards = write_shards(dataset.folder, signature_columns(dataset, exact=signatures is None), columns)
    return Receipt({"signatures": shards}, facts={"with unknown tokens": int(has_unknown.sum())})


def _digests(hashers: Iterator[Any] | list[Any]) -> Array:
    return np.frombuffer(bytearray().join(hasher.digest() for hasher in hashers), "<u8")


@dataclass
class HashTexts:
    """For `--exact`. Examples are the same if they also train the same text."""

    dataset: Dataset
    split: str
    tokens: TokenText

    def __call__(self, unit: RowRange) -> Receipt:
        whole = RowText(self.dataset, self.split)
        hashes = _digests(whole.hashes(unit.start, unit.stop, self.tokens, xxh3_128))
        if self.dataset.manifest.traits.has_masks:
            trained = RowText(self.dataset, self.split, "trained")
            hashes = mix(hashes, _digests(trained.hashes(unit.start, unit.stop, self.tokens, xxh3_128)))
        return _receipt(self.dataset, hashes, _unknown_tokens(whole, self.tokens.unknown_id, unit) > 0)


def _unknown_tokens(text: RowText, unknown_id: int | None, unit: RowRange) -> Array:
    if unknown_id is None:
        return np.zeros(unit.stop - unit.start, np.int64)
    return text.count_of(unknown_id, unit.start, unit.stop)


@dataclass
class Sign:
    dataset: Dataset
    split: str
    tokens: NormalizedTokens

    def __call__(self, unit: RowRange) -> Receipt:
        signatures = np.zeros(unit.stop - unit.start, signature_type(self.dataset))
        if self.dataset.manifest.traits.has_masks:
            answers, prompts = (self._sign(part, unit, signatures) for part in ("trained", "untrained"))
            signatures["prompt"] = prompts[::2]  # half of each hash
            hashes = mix(answers, prompts)
        else:
            hashes = self._sign("all", unit, signatures)
        unknown = _unknown_tokens(RowText(self.dataset, self.split), self.tokens.unknown_id, unit)
        signatures["words"][unknown * _WORDS_FOR_EACH_UNKNOWN > signatures["words"]] = 0
        return _receipt(self.dataset, hashes, unknown > 0, signatures)

    def _sign(self, part: RowPart, unit: RowRange, signatures: Array) -> Array:
        """Fills in the signatures' fields for that part of the rows. Gives each row's content hash, as two numbers."""
        digests, done, prefix = [], 0, "prompt_" if part == "untrained" else ""
        for pieces in RowText(self.dataset, self.split, part).words(unit.start, unit.stop, self.tokens, strict=True):
            first = next(pieces)
            own, hashers = signatures[done : done + len(first.words.counts)], [xxh3_128() for _ in first.words.counts]
            is_wanted = own["words"] > 0 if prefix else _is_long_enough(first.words)
            signed = MinHashes(np.flatnonzero(is_wanted))
            for piece in chain([first], pieces):
                for hasher, content in zip(hashers, _contents_of(piece, self.tokens.blank), strict=True):
                    hasher.update(content)
                signed.add(piece.words)
                own[f"{prefix}words"] += (piece.words.counts * is_wanted).astype(np.uint32)
            own[f"{prefix}bins"][is_wanted] = signed.bins()
            if not prefix:
                own["long_bins"][is_wanted] = signed.long_bins()
            digests.append(_digests(hashers))
            done += len(own)
        return np.concatenate(digests)


def _is_long_enough(words: Words) -> Array:
    return words.count_in_rows(_QUARTERS_OF_KIND.take(words.kinds)) >= 4 * FEWEST_WORDS


def _contents_of(piece: Piece, blank: int) -> Iterator[bytes | memoryview]:
    """Each row's words and symbols. A row without a word is known by its ids, since all its punctuation matters."""
    terms = piece.words.terms.data
    for row, (low, high) in enumerate(pairwise(piece.words.gap_row_offsets.tolist())):
        if high - low > 1:
            yield terms[low:high]
        else:
            ids = piece.ids[piece.id_offsets[row] : piece.id_offsets[row + 1]]
            yield ids[ids != blank].astype("<u4").tobytes()


def similarity(first: Array, second: Array) -> Array:
    """Of pairs of signatures. For documents it is the Jaccard similarity of their shingles.

    For examples, what the prompts share counts for nothing, and what they do not share counts against them. So a long
    system prompt makes no two alike, and neither does a stock answer to different questions, however long.
    """
    alike = minhash.jaccard(first["bins"], second["bins"])
    alike = np.minimum(alike, minhash.most_by_long_shingles(first["long_bins"], second["long_bins"]))
    if first.dtype != _EXAMPLE:
        return alike
    answers = ((first["words"].astype(float) + second["words"]) / (1 + alike)).clip(1, _MOST_WEIGHT_OF_AN_ANSWER)
    # A signature can miss a short question after a long prompt, so this errs towards a difference.
    prompts_alike = np.maximum(minhash.jaccard(first["prompt_bins"], second["prompt_bins"]) - 3 / BINS, 0)
    prompts = (first["prompt_words"].astype(float) + second["prompt_words"]) / (1 + prompts_alike)
    differing = np.where(first["prompt"] == second["prompt"], 0, prompts * (1 - prompts_alike))
    return np.asarray(np.minimum(alike * answers / (answers + differing), np.where(differing > 0, prompts_alike, 1)))
