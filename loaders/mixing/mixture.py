"""Several datasets drawn in fixed proportions."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardmill.base.arrays import Array, groups
from shardmill.base.errors import require
from shardmill.base.permutation import permute
from shardmill.formats.table.digest import hash_json
from shardmill.loaders.arguments import whole_number
from shardmill.loaders.datasets.base import signature_of
from shardmill.loaders.mixing.base import Blend, exact_shares
from shardmill.loaders.mixing.interleaving import Interleaving
from shardmill.loaders.orders.order import SampleOrder


class Mixture(Blend):
    """`count` samples, with `weights` giving each source's share of them.

    Over any stretch of indices, each source is within a few samples of its share. Each is drawn in its own shuffled
    order, and wholly before any of its samples repeats. The next epoch goes on where this one stopped.

    `allow_mixed_formats` accepts sources that differ in BOS, EOS or chat template. `allow_shuffle` lets this mixture be
    put inside another dataset that is shuffled, where its samples may repeat early.
    """

    def __init__(
        self,
        datasets: Sequence[Any],
        weights: Sequence[float],
        count: int,
        seed: int = 0,
        *,
        allow_mixed_formats: bool = False,
        allow_shuffle: bool = False,
    ) -> None:
        require(len(datasets) == len(weights) > 0, "Give one weight for each dataset.")
        count = whole_number("count", count)
        shares = exact_shares(weights)
        require(
            all(len(d) or not w for d, w in zip(datasets, weights, strict=True)), "A dataset with a weight is empty."
        )
        super().__init__(datasets, range(len(datasets)), allow_mixed_formats, allow_shuffle)
        self.weights, self.size, self.seed = list(weights), count, seed
        scale = math.lcm(*(share.denominator for share in shares))
        self._interleaving = Interleaving([int(share * scale) for share in shares])
        self.signature = {
            "dataset": "Mixture",
            "sources": hash_json([signature_of(dataset) for dataset in datasets]),
            "weights": list(map(float, shares)),
            "count": count,
            "seed": seed,
        }
        self._vary_by_epoch()

    @property
    def counts(self) -> list[int]:
        """How many of the `count` samples each source gives."""
        return self._interleaving.counts(self.size)

    @property
    def epochs(self) -> list[float]:
        """How many times those samples go through each source."""
        return [count / max(len(dataset), 1) for count, dataset in zip(self.counts, self.datasets, strict=True)]

    def reshuffled(self, indices: Array, epoch: int, seed: int) -> Array:
        """A permutation of an epoch's indices that keeps what a plain shuffle would undo.

        Each index trades places with one of the same source and of the same pass through that source. So every
        stretch keeps its proportions, and no sample repeats before its source is used up.
        """
        start = epoch * self.size
        before, after = self._interleaving.counts(start), self._interleaving.counts(start + self.size)
        moved = np.empty(len(indices), np.int64)
        for source, own_epoch, positions, places in self._passes(indices, epoch):
            pass_start = own_epoch * len(self.datasets[source])
            first = max(pass_start, before[source])
            stop = min(pass_start + len(self.datasets[source]), after[source])
            turns = first + permute(
                pass_start + positions - first, stop - first, "draws", seed, epoch, source, own_epoch
            )
            moved[places] = [self._interleaving.position_of(source, turn) - start for turn in turns.tolist()]
        return moved

    def _labels(self, source: int, epoch: int) -> tuple[int | str, ...]:
        return "mixture", self.seed, source, epoch

    def _passes(self, indices: Array, epoch: int) -> Iterator[tuple[int, int, Array, Array]]:
        for source, turns, places in self._interleaving.turns(epoch * self.size + indices):
            epochs, positions = np.divmod(turns, len(self.datasets[source]))
            for own_epoch, within in groups(epochs):
                yield source, own_epoch, positions[within], places[within]


@dataclass(frozen=True, kw_only=True)
class MixtureOrder(SampleOrder):
    """How a loader shuffles a mixture."""

    mixture: Mixture

    @property
    def signature(self) -> dict[str, Any]:
        return super().signature | {"within_sources": True}

    def samples(self, positions: Array, epoch: int) -> Array:
        return self.mixture.reshuffled(positions, epoch, self.seed)

    def plain(self) -> SampleOrder:
        """The order of states that were saved without `within_sources`."""
        return SampleOrder(
            size=self.size,
            batch_size=self.batch_size,
            seed=self.seed,
            keep_partial=self.keep_partial,
            shuffle=self.shuffle,
            block_size=self.block_size,
        )
