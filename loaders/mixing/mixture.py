"""Several datasets drawn in fixed proportions."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from shardmill.base.arrays import Array
from shardmill.base.errors import require
from shardmill.base.permutation import permute
from shardmill.formats.table.digest import hash_json
from shardmill.loaders.arguments import whole_number
from shardmill.loaders.mixing.base import MixedDataset, exact_shares, require_one_length
from shardmill.loaders.mixing.interleaving import Interleaving
from shardmill.loaders.mixing.order import MixedOrder
from shardmill.loaders.orders.order import Order, OrderOptions
from shardmill.loaders.orders.saved import Settings


class Mixture(MixedDataset):
    """`count` samples from several datasets, with `weights` giving each one's share of the samples.

        mixture = Mixture([web, code], weights=[0.9, 0.1], count=1_000_000)

    Over any run of indices, each source is within a few samples of its share. Each source is drawn in its own shuffled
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
        require_one_length(datasets, "The sources")
        self.weights, self.size, self.seed = list(weights), count, seed
        scale = math.lcm(*(share.denominator for share in shares))
        self._interleaving = Interleaving([int(share * scale) for share in shares])
        self.share_epoch()

    @cached_property
    def signature(self) -> Settings:  # type: ignore[override]
        return {
            "dataset": "Mixture",
            "sources": hash_json([source.signature for source in self.inner_datasets[: len(self.datasets)]]),
            "weights": list(map(float, exact_shares(self.weights))),
            "count": self.size,
            "seed": self.seed,
        }

    @property
    def counts(self) -> list[int]:
        """How many of the `count` samples each source gives."""
        return self._interleaving.counts(self.size)

    @property
    def epochs(self) -> list[float]:
        """How many times the `count` samples go through each source."""
        return [count / max(len(dataset), 1) for count, dataset in zip(self.counts, self.datasets, strict=True)]

    def make_order(self, options: OrderOptions) -> Order:
        if options.buckets:
            if not options.evaluate:
                self.require_shuffleable()
            return options.buckets.make_order(self, options)
        if options.shuffle and not options.window:
            return MixtureOrder(self, options)
        return MixedOrder(self._in_window(options.window, options.seed), options)

    def reshuffled(self, indices: Array, epoch: int, seed: int) -> Array:
        """A permutation of an epoch's indices that keeps what a plain shuffle would undo.

        Each index trades places with one of the same source and of the same pass through that source. So every run of
        indices keeps its proportions, and no sample repeats before its source is used up.
        """
        start = epoch * self.size
        before, after = self._interleaving.counts(start), self._interleaving.counts(start + self.size)
        moved = np.empty(len(indices), np.int64)
        for source, own_epoch, positions, places in self._positions_in_sources(indices, epoch):
            pass_start, pass_stop = self.passes_of(source).bounds_of(own_epoch)
            first, stop = max(pass_start, before[source]), min(pass_stop, after[source])
            draws = first + permute(
                pass_start + positions - first, stop - first, "draws", seed, epoch, source, own_epoch
            )
            moved[places] = [self._interleaving.position_of(source, draw) - start for draw in draws.tolist()]
        return moved

    def draws_begun(self, epoch: int, position: int) -> dict[int, int]:
        return dict(enumerate(self._interleaving.counts(epoch * self.size + position)))

    def _shuffle_labels(self, source: int, epoch: int) -> tuple[int | str, ...]:
        return "mixture", self.seed, source, epoch

    def _interleave(self, indices: Array, epoch: int) -> Iterator[tuple[int, Array, Array]]:
        return self._interleaving.sources_at(epoch * self.size + indices)


class MixtureOrder(MixedOrder):
    """A mixture under a loader's shuffle, which moves samples only within their sources."""

    dataset: Mixture

    @property
    def signature(self) -> Settings:
        return super().signature | {"shuffle": True, "within_sources": True}

    def samples(self, positions: Array, epoch: int) -> Array:
        return self.dataset.reshuffled(positions, epoch, self.options.seed)
