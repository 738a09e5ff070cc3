"""What `dedup` keeps of each row: a content hash, by which it finds copies, and a MinHash signature, for the rest.

Where in doubt, a row is left out:

- A short row gets no signature, so it can only be a copy. One word more or less makes it another text, and would still
  leave it most of its shingles.
- A row with the tokenizer's unknown token gets no content hash, since what stood there is lost. It gets a signature
  only if such tokens are rare in it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any

import numpy as np
from xxhash import xxh3_128

from shardmill.base.arrays import Array
from shardmill.base.permutation import mix
from shardmill.formats.dataset import Dataset
from shardmill.formats.rows.pairs import PARTS
from shardmill.formats.table import Field, Schema
from shardmill.formats.tars.lookup import KEY_HASH
from shardmill.jobs.attach.processor import BatchProcessor, Result
from shardmill.jobs.attach.record_texts import WITH_MEDIA, WITHOUT_TEXT, RecordTexts
from shardmill.jobs.dedup import minhash
from shardmill.jobs.dedup.method import NO_HASH, SIGNATURES
from shardmill.jobs.dedup.minhash import BINS, LONG_BINS, MinHashes
from shardmill.jobs.frame.findings import Finding
from shardmill.jobs.stored.tokens import Chunk, RowPart, TokenRows
from shardmill.jobs.text.segmentation import NUMBER, SINGLE_LETTER, UNSPACED, WORD
from shardmill.jobs.text.words import Words

Texts = TokenRows | RecordTexts

WITH_UNKNOWN_TOKENS = "with_unknown_tokens"  # a finding
FEWEST_WORDS = 25  # in a row that is not short
_WORDS_FOR_EACH_UNKNOWN = 100
_MOST_WEIGHT_OF_AN_ANSWER = 50  # in shingles, against those in which two prompts differ
_WEIGHT_OF_KIND = {WORD: 1, UNSPACED: 0.5, NUMBER: 0.25, SINGLE_LETTER: 0.25}  # in the length of a row
_QUARTERS_OF_KIND = np.array([4 * weight for _, weight in sorted(_WEIGHT_OF_KIND.items())], np.uint8)

# `words` is 0 for a row without a signature. An example's first fields are of its trained part alone.
_DOCUMENT = np.dtype([("words", "<u4"), ("bins", "u1", BINS), ("long_bins", "u1", LONG_BINS)])
_EXAMPLE = np.dtype([*_DOCUMENT.descr, ("prompt", "<u8"), ("prompt_words", "<u4"), ("prompt_bins", "u1", BINS)])
# A pair is its prompt and its chosen side as an example, with its rejected side, and half of each side's hash.
_PAIR = np.dtype([*_EXAMPLE.descr, ("rejected", _DOCUMENT), ("sides", "<u8", 2)])


def signature_type(dataset: Dataset) -> np.dtype[Any]:
    """A record's messages are compared as an example is. `attach/record_texts.py` says how."""
    traits = dataset.manifest.traits
    if traits.is_paired:
        return _PAIR
    return _DOCUMENT if traits.has_ids and not traits.has_masks else _EXAMPLE


def signature_columns(dataset: Dataset, exact: bool) -> Schema:
    signature = {} if exact else {"minhash": Field("|u1", signature_type(dataset).itemsize)}
    return {"content_hash": KEY_HASH, **signature}


@dataclass(kw_only=True)
class ComputeSignatures(BatchProcessor):
    """Gives the table `SIGNATURES`, with a row for each row, and counts those whose text is lost or missing."""

    dataset: Dataset
    exact: bool  # whether to hash the exact text, and compute no MinHash

    def tables(self) -> dict[str, Schema]:
        return {SIGNATURES: signature_columns(self.dataset, self.exact)}

    def __call__(self, rows: Texts) -> Result:
        if isinstance(rows, RecordTexts):
            unknown = (~rows.has_text("trained")).astype(int)
            kinds = {WITH_MEDIA: rows.has_media, WITHOUT_TEXT: (unknown > 0) & ~rows.has_media}
        else:
            unknown = rows.count_unknown_tokens()
            kinds = {WITH_UNKNOWN_TOKENS: unknown > 0}
        columns = {}
        if self.exact:
            hashes = self._hash_texts(rows)
        else:
            signatures = np.zeros(len(rows), signature_type(self.dataset))
            hashes = self._hash_words(rows, signatures)
            signatures["words"][unknown * _WORDS_FOR_EACH_UNKNOWN > signatures["words"]] = 0
            columns["minhash"] = signatures.view(np.uint8)
        columns["content_hash"] = np.where(unknown > 0, NO_HASH, hashes.view(KEY_HASH.dtype))
        findings = {name: Finding.of(rows.numbers[own]) for name, own in kinds.items()}
        return Result(tables={SIGNATURES: columns}, findings=findings)

    def _hash_texts(self, rows: Texts) -> Array:
        """Each row's content hash under `--exact`. Examples are the same only if they also train the same text."""
        if self.dataset.manifest.traits.is_paired:
            return _in_order(*(_digests(rows.hash_text(xxh3_128, part)) for part in PARTS))
        hashes = _digests(rows.hash_text(xxh3_128))
        if signature_type(self.dataset) == _EXAMPLE:
            return mix(hashes, _digests(rows.hash_text(xxh3_128, "trained")))
        return hashes

    def _hash_words(self, rows: Texts, signatures: Array) -> Array:
        """Each row's content hash, from its normalized words. Fills in `signatures` on the way."""
        if signatures.dtype == _DOCUMENT:
            return _hash_part(rows, "all", signatures)
        if signatures.dtype == _PAIR:
            return _hash_pairs(rows, signatures)
        answers, prompts = _hash_part(rows, "trained", signatures), _hash_part(rows, "untrained", signatures)
        signatures["prompt"] = prompts[::2]  # half of each hash
        return mix(answers, prompts)


def _hash_pairs(rows: Texts, signatures: Array) -> Array:
    """A pair with a short side gets no signature."""
    chosen, rejected = _hash_part(rows, "chosen", signatures), _hash_part(rows, "rejected", signatures["rejected"])
    signatures["words"][signatures["rejected"]["words"] == 0] = 0
    prompts = _hash_part(rows, "prompt", signatures)
    signatures["prompt"], signatures["sides"] = prompts[::2], np.column_stack([chosen[::2], rejected[::2]])
    return _in_order(prompts, chosen, rejected)


def _in_order(prompts: Array, chosen: Array, rejected: Array) -> Array:
    """One hash of a pair's three, which changes if the sides are swapped."""
    return mix(mix(chosen, prompts), rejected)


def _digests(hashers: list[Any]) -> Array:
    """Each 128-bit hash as two numbers."""
    return np.frombuffer(bytearray().join(hasher.digest() for hasher in hashers), "<u8")


def _hash_part(rows: Texts, part: RowPart, signatures: Array) -> Array:
    """Fill in the signatures' fields for one part of the rows, and give that part's content hashes."""
    prefix, chunks = "prompt_" if part in ("untrained", "prompt") else "", rows.words(strict=True, part=part)
    first, hashers = next(chunks), [xxh3_128() for _ in range(len(rows))]
    is_wanted = signatures["words"] > 0 if prefix else _is_long_enough(first.words)
    minhashes = MinHashes(np.flatnonzero(is_wanted))
    blank = rows.reader.normalized.blank if isinstance(rows, TokenRows) else 256  # which is no byte
    for chunk in chain([first], chunks):
        for hasher, content in zip(hashers, _contents_of(chunk, blank), strict=True):
            hasher.update(content)
        minhashes.add(chunk.words)
        signatures[f"{prefix}words"] += (chunk.words.counts * is_wanted).astype(np.uint32)
    signatures[f"{prefix}bins"][is_wanted] = minhashes.bins()
    if not prefix:
        signatures["long_bins"][is_wanted] = minhashes.long_bins()
    return _digests(hashers)


def _is_long_enough(words: Words) -> Array:
    return words.count_in_rows(_QUARTERS_OF_KIND.take(words.kinds)) >= 4 * FEWEST_WORDS


def _contents_of(chunk: Chunk, blank: int) -> Iterator[bytes | memoryview]:
    """Each row's words and symbols. A row without a word is known by its ids, since all its punctuation matters."""
    terms = chunk.words.terms.data
    for row, (low, high) in enumerate(pairwise(chunk.words.gap_row_offsets.tolist())):
        if high - low > 1:
            yield terms[low:high]
        else:
            ids = chunk.ids[chunk.id_offsets[row] : chunk.id_offsets[row + 1]]
            yield ids[ids != np.uint32(blank)].astype("<u4").tobytes()


def similarity(first: Array, second: Array) -> Array:
    """How alike the rows of pairs of signatures are. For documents, that is the Jaccard similarity of their shingles.

    For examples, what the prompts share counts for nothing, and what they do not share counts against them. So a long
    system prompt makes no two alike, and neither does a stock answer to different questions, however long.

    Pairs are as alike as the less alike of their sides. Two that rate one answer in opposite ways are not alike.
    """
    alike = minhash.jaccard(first["bins"], second["bins"])
    alike = np.minimum(alike, minhash.most_by_long_shingles(first["long_bins"], second["long_bins"]))
    if first.dtype == _DOCUMENT:
        return alike
    if first.dtype == _PAIR:
        are_opposed = (first["sides"] == second["sides"][:, ::-1]).any(1)
        alike = np.where(are_opposed, 0, np.minimum(alike, similarity(first["rejected"], second["rejected"])))
    answers = ((first["words"].astype(float) + second["words"]) / (1 + alike)).clip(1, _MOST_WEIGHT_OF_AN_ANSWER)
    # A signature can miss a short question after a long prompt, so this errs towards a difference.
    prompts_alike = np.maximum(minhash.jaccard(first["prompt_bins"], second["prompt_bins"]) - 3 / BINS, 0)
    prompts = (first["prompt_words"].astype(float) + second["prompt_words"]) / (1 + prompts_alike)
    differing = np.where(first["prompt"] == second["prompt"], 0, prompts * (1 - prompts_alike))
    return np.asarray(np.minimum(alike * answers / (answers + differing), np.where(differing > 0, prompts_alike, 1)))
