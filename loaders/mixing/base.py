"""What `Mixture` and `Schedule` share: each index stands for a row of one of several datasets."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import Any, Self, SupportsFloat

import numpy as np
from numpy.typing import ArrayLike
from torch.utils.data import Subset

from shardmill.base.arrays import Array, groups, offsets_of
from shardmill.base.errors import DataError, UsageError, require
from shardmill.base.permutation import permute
from shardmill.formats.dataset.manifest import Vocabulary
from shardmill.loaders.datasets.base import (
    MapDataset,
    cache_of,
    checked_indices,
    collated,
    count_trained_in,
    items_of,
    parts_of,
    spans_of,
    tokenizations_of,
    trace_of,
)
from shardmill.loaders.datasets.collators import MIXED_PACKS
from shardmill.loaders.datasets.tokenization import require_one_format, require_one_tokenizer
from shardmill.loaders.datasets.tokens import TokenWindows, windows_across
from shardmill.loaders.datasets.traces import SampleTrace
from shardmill.loaders.images.tar_images import TarImages
from shardmill.loaders.images.targets import JoinedTargets, Targets
from shardmill.loaders.orders.blocks import BlockWindow
from shardmill.loaders.orders.order import SampleOrder
from shardmill.storage.cached import Span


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
    are_numbers = all(isinstance(weight, SupportsFloat) and 0 <= float(weight) < math.inf for weight in weights)
    require(are_numbers and any(weights), "Weights must be numbers, and not negative or all 0.")
    exact = [Fraction(repr(float(weight))) for weight in weights]
    total = sum(exact)
    return [weight / total for weight in exact]


def _require_one_form_of_images(parts: list[Any]) -> None:
    images = [part for part in parts if isinstance(part, TarImages) and not part.has_own_getitem]
    require(
        len({(part.decodes, part.gives_row_numbers) for part in images}) < 2,
        "The sources' items would differ in form. Give decode= or map= to all of them, or to none.",
    )


def _require_one_sequence_length(parts: list[Any]) -> None:
    lengths = {part.sequence_length for part in parts if hasattr(part, "sequence_length")}
    require(len(lengths) < 2, f"The sources have different sequence lengths: {sorted(lengths)}.")


def _common_packing(parts: list[Any]) -> bool | None:
    """Whether their items are packs, if any of them says."""
    ours = [part for part in parts if isinstance(part, MapDataset) and not part.has_own_getitem]
    packed = {part.is_packed for part in ours if part.is_packed is not None}
    require(len(packed) < 2, MIXED_PACKS)
    return packed.pop() if packed else None


def _common_vocabulary(parts: list[Any]) -> Vocabulary | None:
    vocabularies = [part.vocabulary for part in parts if isinstance(part, MapDataset) and part.vocabulary]
    if len(vocabularies) > 1 and any(vocabulary.identity is None for vocabulary in vocabularies):
        raise DataError("A source's tokenizer is unknown, so it cannot be mixed. Use `shardmill import --tokenizer`.")
    require_one_tokenizer(vocabularies)
    return vocabularies[0] if vocabularies else None


def refuse_to_shuffle_blends_in(dataset: Any) -> None:
    """For a dataset whose indices are about to be shuffled with no regard to the sources behind them."""
    for part in parts_of(dataset):
        if isinstance(part, Blend) and not part.allow_shuffle:
            kind = type(part).__name__
            raise UsageError(
                f"A {kind} is in its final order, and here it would be shuffled again, so that samples repeat while "
                "others go unused. List all sources in one mixture or schedule, and give that to the loader as it is, "
                f"with a batch size. To accept the repeats, give the inner {kind} allow_shuffle=True."
            )


def _targets_behind(dataset: Any) -> Mapping[str, Targets]:
    """Those into which the numbers in its items lead."""
    if isinstance(dataset, TarImages):
        return dataset.targets if dataset.gives_row_numbers else {}
    return dataset.targets if isinstance(dataset, Blend) and not dataset.has_own_getitem else {}


def _passes_items_on(source: Any) -> bool:
    return _passes_items_on(source.dataset) if type(source) is Subset else isinstance(source, MapDataset)


def _joined_targets(datasets: list[Any]) -> tuple[dict[str, Targets], list[int]]:
    """The banks that all sources have, and where each source's rows begin in them."""
    behind = [_targets_behind(part) for dataset in datasets for part in parts_of(dataset)]
    if not any(behind):
        return {}, []
    if len(behind) == 1:
        return dict(behind[0]), []
    names = [name for name in behind[0] if all(name in targets for targets in behind)]
    require(
        names and all(map(_passes_items_on, datasets)),
        "In this mixture, `i` would not say whose `targets` it means. Give all sources a bank of the same name, and "
        "list each by itself; or pass map= to each, so that it returns the vector.",
    )
    joined: dict[str, Targets] = {name: JoinedTargets(name, [targets[name] for targets in behind]) for name in names}
    return joined, offsets_of([len(targets[names[0]]) for targets in behind]).tolist()


class Blend(MapDataset[Any]):
    """A subclass gives `_passes` and `_labels`.

    Images with banks are numbered through all the sources, and `targets` goes by those numbers.
    """

    window: BlockWindow | None = None  # how each source is shuffled, if not in full
    _window_labels: tuple[int, ...] = ()

    def __init__(
        self, datasets: Sequence[Any], names: Sequence[str | int], allow_mixed_formats: bool, allow_shuffle: bool
    ) -> None:
        self.datasets, self._names, self.allow_shuffle = list(datasets), list(names), allow_shuffle
        parts = [part for dataset in self.datasets for part in parts_of(dataset)]
        _require_one_form_of_images(parts)
        self.is_packed, self.vocabulary = _common_packing(parts), _common_vocabulary(parts)
        _require_one_sequence_length(parts)
        self.tokenizations = tuple(each for dataset in self.datasets for each in tokenizations_of(dataset))
        if not allow_mixed_formats:
            require_one_format(self.tokenizations)
        for part in parts:
            refuse_to_shuffle_blends_in(part)
        self.targets, self._first_rows = _joined_targets(self.datasets)
        self.cache = next(filter(None, map(cache_of, self.datasets)), None)

    def in_window(self, window: BlockWindow, seed: int) -> Self:
        """A copy with the same turns, in which each source is shuffled by blocks."""
        other = copy.copy(self)
        other.window, other._window_labels = window, (seed,)
        return other

    def draw(self, indices: Array, epoch: int) -> Draws:
        draws, shuffle = Draws.empty(len(indices)), self.window.rows_at if self.window else permute
        for source, own_epoch, positions, places in self._passes(indices, epoch):
            labels = *self._labels(source, own_epoch), *self._window_labels
            rows = shuffle(positions, len(self.datasets[source]), *labels)
            draws.sources[places], draws.rows[places], draws.epochs[places] = source, rows, own_epoch
        return draws

    def seats(self, indices: Array, epoch: int) -> Array | None:
        if self.window is None:
            return None
        seats = np.empty(len(indices), np.uint64)
        for source, _, positions, places in self._passes(indices, epoch):
            seats[places] = self.window.seats(positions, len(self.datasets[source]), self._names[source])
        return seats

    def spans(self, indices: Array, epoch: int) -> list[Span]:
        draws = self.draw(indices, epoch)
        return [
            span
            for source, own_epoch, places in draws.by_source_and_epoch()
            for span in spans_of(self.datasets[source], draws.rows[places], own_epoch)
        ]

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
                items[place] = self._renumbered(item, source) if self._first_rows else item
        return items

    def fetch_batch(self, indices: Array, epoch: int) -> Any:
        if not (self._has_only_plain_windows and len(indices)):
            return super().fetch_batch(indices, epoch)
        draws = self._draw(indices, epoch)
        return windows_across([self.datasets[source] for source in draws.sources.tolist()], draws.rows.tolist())

    def collate(self, items: list[Any]) -> Any:
        return collated(self.datasets[0], items)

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

    def _renumbered(self, item: tuple[Any, ...], source: int) -> tuple[Any, ...]:
        image, row, *fields = item
        return image, self._first_rows[source] + row, *fields

    def _draw(self, indices: Array, epoch: int) -> Draws:
        """For one batch. A subclass may draw more and remember them."""
        return self.draw(indices, epoch)

    def _passes(self, indices: Array, epoch: int) -> Iterator[tuple[int, int, Array, Array]]:
        """For each source and epoch of it: how far into that epoch the draws are, and their places among `indices`."""
        raise NotImplementedError

    def _labels(self, source: int, epoch: int) -> tuple[int | str, ...]:
        """All that a source's shuffle depends on."""
        raise NotImplementedError

    @cached_property
    def _has_only_plain_windows(self) -> bool:
        return all(type(dataset) is TokenWindows and not dataset.is_packed for dataset in self.datasets)


@dataclass(frozen=True, kw_only=True)
class BlendOrder(SampleOrder):
    """For a blend that needs no shuffle beyond that of its sources."""

    blend: Blend

    @property
    def signature(self) -> dict[str, Any]:
        return super().signature | (self.blend.window.signature if self.blend.window else {})

    def seats(self, positions: Array, epoch: int) -> Array | None:
        return self.blend.seats(positions, epoch)
