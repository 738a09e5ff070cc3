"""The columns of token and fine-tuning datasets, and the check that every reader of ids makes."""

from shardmill.base.arrays import Array
from shardmill.base.errors import DataError
from shardmill.formats.dataset.kinds import KINDS, Kind
from shardmill.formats.dataset.manifest import Vocabulary
from shardmill.formats.table import INT64, Field, Schema

IGNORED = -100  # the label of a token that is not trained


def token_schema(vocabulary: Vocabulary) -> Schema:
    return {"ids": Field(vocabulary.dtype, ends="ends"), "ends": INT64, "origin": INT64}


def sft_schema(vocabulary: Vocabulary) -> Schema:
    """`trained` counts the masked tokens after the first, since nothing predicts an example's first token."""
    return {**token_schema(vocabulary), "mask": Field("|u1", ends="ends"), "trained": INT64}


def schema_with_ids(kind: Kind, vocabulary: Vocabulary) -> Schema:
    return sft_schema(vocabulary) if KINDS[kind].has_masks else token_schema(vocabulary)


def check_ids(ids: Array, limit: int, where: str) -> Array:
    if ids.size and (ids.max() >= limit or (ids.dtype.kind == "i" and ids.min() < 0)):
        bad = ids[(ids < 0) | (ids >= limit)][0]
        raise DataError(f"{where} holds the id {bad:,}, outside the vocabulary of {limit:,}.")
    return ids
