"""A user's function on each sequence of a pack, which may make the sequence longer.

Packs are laid out before any sequence is read, so each sequence is given room for the most tokens that the function
may add. A document is split first and transformed then, so that what belongs together lies in one pack.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardmill.base.arrays import Array
from shardmill.base.errors import UsageError, listing, require
from shardmill.base.permutation import derive_keys
from shardmill.loaders.datasets.token_fields import LOSS_MASKS, Fields, ids_of

Function = Callable[[Any, np.random.Generator], Any]


@dataclass(frozen=True)
class SequenceTransform:
    """`Packed`'s `transform`, `added_tokens` and `seed`."""

    function: Function
    added_tokens: int
    seed: int

    def __call__(self, sequence: Array | Fields, epoch: int, row: int, start: int) -> Fields:
        """Transform the sequence that begins at a token of a row: its ids, or its dict. Gives a dict in both cases."""
        length = len(ids_of(sequence) if isinstance(sequence, Mapping) else sequence)
        result = self.function(sequence, np.random.default_rng(derive_keys(2, "packs", self.seed, epoch, row, start)))
        if isinstance(sequence, Mapping):
            require(isinstance(result, Mapping), f"The transform gave a {type(result).__name__} for an example's dict.")
            lost = [
                name for name in ("labels", *LOSS_MASKS) if sequence.get(name) is not None and result.get(name) is None
            ]
            require(not lost, f"The transform dropped {listing(lost)}, without which every token would be trained.")
        example = result if isinstance(result, Mapping) else {"input_ids": np.asarray(result)}
        ids = ids_of(example)
        if ids.ndim != 1 or not len(ids) or ids.dtype.kind not in "iu":
            raise UsageError(f"The transform gave {result!r:.80} for row {row:,}. It must give one or more token ids.")
        require(
            len(ids) <= length + self.added_tokens,
            f"The transform added {len(ids) - length:,} tokens to row {row:,}; added_tokens is {self.added_tokens}.",
        )
        return example
