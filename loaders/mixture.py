"""Several datasets drawn in fixed proportions."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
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
from shardmill.loaders.collators import MIXED_PACKS
from shardmill.loaders.order import SampleOrder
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

    def reshuffled(self, indices: Array, epoch: int, seed: int) -> Array:
        """A permutation of an epoch's indices that keeps what a plain shuffle would undo.

        Each index trades places with one of the same source and of the same pass through that source. So every
        stretch keeps its proportions, and no sample repeats before its source is used up.
        """
        start, count = epoch * self.size, len(self.datasets)
        before, after = self._drawn(start, 0, count), self._drawn(start + self.size, 0, count)
        moved = np.empty(len(indices), np.int64)
        for source, own_epoch, positions, places in self._passes(indices, epoch):
            pass_start = own_epoch * len(self.datasets[source])
            first = max(pass_start, before[source])
            stop = min(pass_start + len(self.datasets[source]), after[source])
            draws = first + permute(
                pass_start + positions - first, stop - first, "draws", seed, epoch, source, own_epoch
            )
            moved[places] = [self._position_of(source, draw) - start for draw in draws.tolist()]
        return moved

    def _item(self, index: int, epoch: int) -> Any:
        return self.fetch_items(np.array([index]), epoch)[0]

    def _resolve(self, indices: Array, epoch: int) -> Iterator[tuple[Any, Array, int, Array]]:
        """For each source and epoch of it: its rows, and their places among `indices`."""
        for source, own_epoch, positions, places in self._passes(indices, epoch):
            dataset = self.datasets[source]
            yield dataset, permute(positions, len(dataset), "mixture", self.seed, source, own_epoch), own_epoch, places

    def _passes(self, indices: Array, epoch: int) -> Iterator[tuple[int, int, Array, Array]]:
        """For each source and epoch of it: how far into that epoch the draws are, and their places among `indices`."""
        draws = np.array([self._draw(epoch * self.size + index) for index in indices.tolist()]).reshape(-1, 2)
        for source, places in groups(draws[:, 0]):
            epochs, positions = np.divmod(draws[places, 1], len(self.datasets[source]))
            for own_epoch, within in groups(epochs):
                yield source, own_epoch, positions[within], places[within]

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

    def _position_of(self, source: int, draw: int, low: int = 0, high: int | None = None) -> int:
        """The inverse of `_draw`."""
        high = len(self.datasets) if high is None else high
        if high - low == 1:
            return draw
        middle = (low + high) // 2
        whole, lower = self._edges[high] - self._edges[low], self._edges[middle] - self._edges[low]
        # The last position before which that half has had no more than `within` draws.
        if source < middle:
            within = self._position_of(source, draw, low, middle)
            return ((within + 1) * whole - whole // 2 - 1) // lower
        within = self._position_of(source, draw, middle, high)
        return (within * whole + whole // 2) // (whole - lower)

    def _drawn(self, draws: int, low: int, high: int) -> list[int]:
        if high - low == 1:
            return [draws]
        middle = (low + high) // 2
        lower = self._lower_share(draws, low, middle, high)
        return self._drawn(lower, low, middle) + self._drawn(draws - lower, middle, high)

    def _refuse_mismatches(self) -> None:
        parts = [part for dataset in self.datasets for part in parts_of(dataset)]
        require(
            len(parts) == 1
            or not any(isinstance(part, TarImages) and part.targets and not part.has_own_getitem for part in parts),
            "In a mixture, `i` would not say whose `targets` it means. Wrap each source so that it returns the vector.",
        )
        packed = {part.is_packed for part in parts if isinstance(part, MapDataset) and not part.has_own_getitem} - {
            None
        }
        require(len(packed) < 2, MIXED_PACKS)
        self.is_packed = packed.pop() if packed else None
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


@dataclass(frozen=True)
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
        return SampleOrder(self.size, self.batch_size, self.seed, self.shuffle, self.block_size, self.keep_partial)
