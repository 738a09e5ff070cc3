"""Several datasets drawn in fixed proportions."""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import accumulate
from typing import Any

import numpy as np
from torch.utils.data import default_collate

from shardmill.formats.arrays import Array, groups
from shardmill.formats.digest import hash_json
from shardmill.formats.errors import DataError, require
from shardmill.formats.permutation import permute
from shardmill.loaders.base import MapDataset, count_trained_in, items_of, parts_of, signature_of
from shardmill.loaders.tars import TarImages


class Mixture(MapDataset[Any]):
    """`count` samples, with `weights` giving each source's share of them.

    Over any stretch of indices, each source is within a few samples of its share. Each is drawn in its own shuffled
    order, and wholly before any of its samples repeats. The next epoch goes on where this one stopped.
    """

    def __init__(self, datasets: Sequence[Any], weights: Sequence[float], count: int, seed: int = 0) -> None:
        require(
            len(datasets) == len(weights) > 0 and count > 0, "Give one weight for each dataset, and a positive count."
        )
        require(
            all(0 <= weight < math.inf for weight in weights) and any(weights),
            "Weights must not be negative, or all 0.",
        )
        require(
            all(len(d) or not w for d, w in zip(datasets, weights, strict=True)), "A dataset with a weight is empty."
        )
        self.datasets, self.size, self.seed = list(datasets), count, seed
        self._refuse_mismatches()
        shares = [Fraction(repr(float(weight))) for weight in weights]
        scale = math.lcm(*(share.denominator for share in shares))
        self._edges = list(accumulate((int(share * scale) for share in shares), initial=0))
        sources = hash_json([signature_of(dataset) for dataset in datasets])
        proportions = [float(share / sum(shares)) for share in shares]
        self.signature = {
            "dataset": "Mixture",
            "sources": sources,
            "weights": proportions,
            "count": count,
            "seed": seed,
        }
        self._vary_by_epoch()

    @property
    def counts(self) -> list[int]:
        """How many of the `count` samples each source gives."""
        return self._drawn(self.size, 0, len(self.datasets))

    @property
    def epochs(self) -> list[float]:
        """How many times those samples go through each source."""
        return [count / max(len(dataset), 1) for count, dataset in zip(self.counts, self.datasets, strict=True)]

    def fetch_items(self, indices: Array, epoch: int) -> list[Any]:
        items: list[Any] = [None] * len(indices)
        for dataset, rows, own_epoch, places in self._resolve(indices, epoch):
            for place, item in zip(places.tolist(), items_of(dataset, rows, own_epoch), strict=True):
                items[place] = item
        return items

    def collate(self, items: list[Any]) -> Any:
        first = self.datasets[0]
        return first.collate(items) if isinstance(first, MapDataset) else default_collate(items)

    def count_trained(self, indices: Array, epoch: int) -> int:
        return sum(count_trained_in(dataset, rows, own) for dataset, rows, own, _ in self._resolve(indices, epoch))

    def _item(self, index: int, epoch: int) -> Any:
        return self.fetch_items(np.array([index]), epoch)[0]

    def _resolve(self, indices: Array, epoch: int) -> Iterator[tuple[Any, Array, int, Array]]:
        """For each source and epoch of it: its rows, and their places among `indices`."""
        draws = np.array([self._draw(epoch * self.size + index) for index in indices.tolist()]).reshape(-1, 2)
        for source, places in groups(draws[:, 0]):
            dataset = self.datasets[source]
            epochs, positions = np.divmod(draws[places, 1], len(dataset))
            for own_epoch, within in groups(epochs):
                rows = permute(positions[within], len(dataset), "mixture", self.seed, source, own_epoch)
                yield dataset, rows, own_epoch, places[within]

    # The sources are halved again and again. Of any first n draws, the lower half gets its share, rounded.

    def _lower_share(self, draws: int, low: int, middle: int, high: int) -> int:
        whole = self._edges[high] - self._edges[low]
        return (draws * (self._edges[middle] - self._edges[low]) + whole // 2) // whole if whole else 0

    def _draw(self, position: int) -> tuple[int, int]:
        """The source at a position, and how many times it was drawn before."""
        low, high = 0, len(self.datasets)
        while high - low > 1:
            middle = (low + high) // 2
            before = self._lower_share(position, low, middle, high)
            if self._lower_share(position + 1, low, middle, high) > before:
                position, high = before, middle
            else:
                position, low = position - before, middle
        return low, position

    def _drawn(self, draws: int, low: int, high: int) -> list[int]:
        if high - low == 1:
            return [draws]
        middle = (low + high) // 2
        lower = self._lower_share(draws, low, middle, high)
        return self._drawn(lower, low, middle) + self._drawn(draws - lower, middle, high)

    def _refuse_mismatches(self) -> None:
        parts = [part for dataset in self.datasets for part in parts_of(dataset)]
        require(
            len(parts) == 1 or not any(isinstance(part, TarImages) and part.targets for part in parts),
            "In a mixture, `i` would not say whose `targets` it means. Wrap each source so that it returns the vector.",
        )
        vocabularies = [d.vocabulary for d in parts if isinstance(d, MapDataset) and d.vocabulary]
        self.vocabulary = vocabularies[0] if vocabularies else None
        if len(vocabularies) > 1 and any(vocabulary.identity is None for vocabulary in vocabularies):
            raise DataError(
                "A source's tokenizer is unknown, so it cannot be mixed. Use `shardmill import --tokenizer`."
            )
        if len({vocabulary.identity for vocabulary in vocabularies}) > 1:
            raise DataError(
                f"The sources have different tokenizers: {[vocabulary.name for vocabulary in vocabularies]}."
            )
        lengths = {dataset.sequence_length for dataset in parts if hasattr(dataset, "sequence_length")}
        require(len(lengths) < 2, f"The sources have different sequence lengths: {sorted(lengths)}.")
