"""What `Mixture` and `Schedule` share: each index stands for a row of one of several datasets."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from torch.utils.data import default_collate

from shardmill.formats.arrays import Array, groups
from shardmill.formats.errors import DataError, require
from shardmill.loaders.base import MapDataset, checked_indices, count_trained_in, items_of, parts_of, trace_of
from shardmill.loaders.collators import MIXED_PACKS
from shardmill.loaders.tars import TarImages
from shardmill.loaders.tokens import TokenWindows, windows_across
from shardmill.loaders.traces import SampleTrace


@dataclass(frozen=True)
class Draws:
    """For some indices: each one's source, its row there, and how many times that source was used up before."""

    sources: Array
    rows: Array
    epochs: Array

    @classmethod
    def empty(cls, count: int) -> "Draws":
        return cls(*np.empty((3, count), np.int64))

    def __getitem__(self, places: Array) -> "Draws":
        return Draws(self.sources[places], self.rows[places], self.epochs[places])

    def by_source_and_epoch(self) -> Iterator[tuple[int, int, Array]]:
        for source, places in groups(self.sources):
            for epoch, within in groups(self.epochs[places]):
                yield source, epoch, places[within]


def exact_shares(weights: Sequence[float]) -> list[Fraction]:
    """Of the weights as they are written, so that 0.7 and 0.3 are the same as 7 and 3."""
    require(
        all(0 <= weight < math.inf for weight in weights) and any(weights), "Weights must not be negative, or all 0."
    )
    exact = [Fraction(repr(float(weight))) for weight in weights]
    total = sum(exact)
    return [weight / total for weight in exact]


class Blend(MapDataset[Any]):
    """A subclass gives `_draw`."""

    def __init__(self, datasets: Sequence[Any], names: Sequence[str | int]) -> None:
        self.datasets, self._names = list(datasets), list(names)
        self._refuse_mismatches()

    def sources_of(self, indices: ArrayLike, epoch: int | None = None) -> list[Any]:
        """The source of each: its name in a schedule, or its number in a mixture."""
        draws = self._draw(checked_indices(indices, self.size), self.epoch if epoch is None else epoch)
        return [self._names[source] for source in draws.sources.tolist()]

    def fetch_items(self, indices: Array, epoch: int) -> list[Any]:
        items: list[Any] = [None] * len(indices)
        draws = self._draw(indices, epoch)
        for source, own_epoch, places in draws.by_source_and_epoch():
            own_items = items_of(self.datasets[source], draws.rows[places], own_epoch)
            for place, item in zip(places.tolist(), own_items, strict=True):
                items[place] = item
        return items

    def fetch_batch(self, indices: Array, epoch: int) -> Any:
        if not (self._has_only_plain_windows and len(indices)):
            return super().fetch_batch(indices, epoch)
        draws = self._draw(indices, epoch)
        return windows_across([self.datasets[source] for source in draws.sources.tolist()], draws.rows.tolist())

    def collate(self, items: list[Any]) -> Any:
        first = self.datasets[0]
        return first.collate(items) if isinstance(first, MapDataset) else default_collate(items)

    def count_trained(self, indices: Array, epoch: int) -> int:
        if self._has_only_plain_windows:
            return int(self.datasets[0].count_trained(indices, epoch))
        draws = self._draw(indices, epoch)
        return sum(
            count_trained_in(self.datasets[source], draws.rows[places], own_epoch)
            for source, own_epoch, places in draws.by_source_and_epoch()
        )

    def trace(self, indices: Array, epoch: int) -> list[SampleTrace]:
        traces: dict[int, SampleTrace] = {}
        draws = self._draw(indices, epoch)
        for source, own_epoch, places in draws.by_source_and_epoch():
            name, own_traces = self._names[source], trace_of(self.datasets[source], draws.rows[places], own_epoch)
            for place, trace in zip(places.tolist(), own_traces, strict=True):
                traces[place] = replace(trace, source=name if trace.source is None else f"{name}/{trace.source}")
        return [traces[place] for place in range(len(indices))]

    def _item(self, index: int, epoch: int) -> Any:
        return self.fetch_items(np.array([index]), epoch)[0]

    def _draw(self, indices: Array, epoch: int) -> Draws:
        raise NotImplementedError

    @cached_property
    def _has_only_plain_windows(self) -> bool:
        return all(type(dataset) is TokenWindows and not dataset.is_packed for dataset in self.datasets)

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
