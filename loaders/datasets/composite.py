"""Datasets that are made of others, and how any map-style dataset comes to have the interface of `MapDataset`.

Users give the loaders PyTorch's `Subset` and `ConcatDataset`, their own datasets, and subclasses of ours. `adapted`
wraps whatever is no `MapDataset`, so that the rest of the package deals with one interface. A subclass that overrides
`[i]` must be read through it, so items are fetched and counted by `items_of` and `count_trained_in`.
"""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import msgspec
import numpy as np
from torch.utils.data import ConcatDataset, Subset
from xxhash import xxh3_128_hexdigest

from shardmill.base.arrays import Array
from shardmill.base.errors import DataError
from shardmill.formats.table.digest import hash_json
from shardmill.loaders.datasets.base import MapDataset, checked_indices
from shardmill.loaders.datasets.token_fields import count_labels
from shardmill.loaders.datasets.tokenization import Tokenization, require_one_format, require_one_tokenizer
from shardmill.loaders.datasets.traces import SampleTrace
from shardmill.loaders.orders.order import Draws
from shardmill.loaders.orders.saved import Extent, Settings
from shardmill.storage.cached import Span


class Composite(MapDataset[Any]):
    """A dataset whose every item is an item of one of `datasets`. A subclass says which, in `draw`."""

    def set_datasets(self, datasets: Sequence[Any]) -> None:
        self.datasets, self.inner_datasets = list(datasets), list(map(adapted, datasets))
        self.cache = next((inner.cache for inner in self.inner_datasets if inner.cache), None)
        self.tokenizations = tuple(each for inner in self.inner_datasets for each in inner.tokenizations)

    def draw(self, indices: Array, epoch: int) -> Draws:
        raise NotImplementedError

    @property
    def state_details(self) -> Settings:
        details = [inner.state_details for inner in self.inner_datasets[: len(self.datasets)]]
        return {"sources' documents=, vectors, upright= or background=": hash_json(details)[:16]}

    def fetch_items(self, indices: Array, epoch: int) -> list[Any]:
        items: dict[int, Any] = {}
        for source, rows, own_epoch, places in self._draw_batch(indices, epoch).grouped():
            items.update(zip(places.tolist(), self._items_of_source(source, rows, own_epoch), strict=True))
        return [items[place] for place in range(len(indices))]

    def count_trained(self, indices: Array, epoch: int) -> int:
        return sum(
            count_trained_in(self.inner_datasets[source], rows, own_epoch)
            for source, rows, own_epoch, _ in self._draw_batch(indices, epoch).grouped()
        )

    def spans(self, indices: Array, epoch: int) -> list[Span]:
        spans = []
        for source, rows, own_epoch, _ in self.draw(indices, epoch).grouped():
            if self.inner_datasets[source].cache:
                spans += self.inner_datasets[source].spans(rows, own_epoch)
        return spans

    def trace(self, indices: Array, epoch: int) -> list[SampleTrace]:
        traces = {}
        for source, rows, own_epoch, places in self.draw(indices, epoch).grouped():
            for place, trace in zip(places.tolist(), self.inner_datasets[source].trace(rows, own_epoch), strict=True):
                traces[place] = self._relabelled(trace, source, int(indices[place]))
        return [traces[place] for place in range(len(indices))]

    def _draw_batch(self, indices: Array, epoch: int) -> Draws:
        """`draw` for a reader that takes batch after batch. A subclass may draw more at once, and remember them."""
        return self.draw(indices, epoch)

    def _items_of_source(self, source: int, rows: Array, epoch: int) -> list[Any]:
        return items_of(self.inner_datasets[source], rows, epoch)

    def _relabelled(self, trace: SampleTrace, source: int, index: int) -> SampleTrace:
        """An inner dataset's trace, as that of this dataset's item `index`."""
        return replace(trace, index=index)


class _Adapter(Composite):
    """A dataset that is not ours. Only through PyTorch's own two classes can an item be followed further in."""

    def __init__(self, wrapped: Any, inside: Sequence[Any] = ()) -> None:
        self.wrapped, self.size = wrapped, len(wrapped)
        self.signature = {"dataset": type(wrapped).__name__, "size": self.size}
        self.set_datasets(inside)

    @property
    def has_own_getitem(self) -> bool:
        return type(self.wrapped) not in (Subset, ConcatDataset)

    @property
    def state_details(self) -> Settings:
        return super().state_details if self.datasets else {}

    def spans(self, indices: Array, epoch: int) -> list[Span]:
        return [] if self.has_own_getitem else super().spans(indices, epoch)

    def trace(self, indices: Array, epoch: int) -> list[SampleTrace]:
        return MapDataset.trace(self, indices, epoch) if self.has_own_getitem else super().trace(indices, epoch)

    def mean_length(self) -> float | None:
        if (declared := getattr(self.wrapped, "tokens_per_item", None)) is not None:
            return float(declared)
        return self._mean_length if self.size else None

    @cached_property
    def _mean_length(self) -> float | None:
        return float(self.item_lengths().mean()) if hasattr(self.wrapped, "lengths") else None

    @property
    def extent(self) -> Extent:
        inner = tuple(each.extent for each in self.inner_datasets)
        return Extent(size=self.size, inner=inner) if any(each != Extent() for each in inner) else Extent()

    def _earlier(self, extent: Extent) -> MapDataset[Any] | None:
        if len(extent.inner) != len(self.inner_datasets) or extent.size is None:
            return None
        inner = [
            then
            for now, own in zip(self.inner_datasets, extent.inner, strict=True)
            if (then := now.as_it_was(own)) is not None
        ]
        return self._around(inner, extent) if len(inner) == len(self.inner_datasets) > 0 else None

    @property
    def _as_given(self) -> Any:
        return self.wrapped

    def _around(self, earlier: list[MapDataset[Any]], extent: Extent) -> MapDataset[Any]:
        """This dataset when it had that extent, and was made of the `earlier` ones."""
        raise NotImplementedError


class _SubsetAdapter(_Adapter):
    def __init__(self, subset: Subset[Any]) -> None:
        super().__init__(subset, [subset.dataset])
        chosen = subset.indices
        indices = repr(chosen) if isinstance(chosen, range) else xxh3_128_hexdigest(np.asarray(chosen, "<i8").tobytes())
        self.signature = {"dataset": "Subset", "of": self.inner_datasets[0].signature, "indices": indices}

    @property
    def state_details(self) -> Settings:
        return self.inner_datasets[0].state_details

    def draw(self, indices: Array, epoch: int) -> Draws:
        rows = [int(self.wrapped.indices[index]) for index in indices.tolist()]
        return Draws.from_one_source(checked_indices(rows, len(self.wrapped.dataset)), epoch)

    def item_lengths(self) -> Array:
        return np.asarray(self.inner_datasets[0].item_lengths()[np.asarray(self.wrapped.indices)])

    @cached_property
    def _mean_length(self) -> float | None:
        """Windows and the packs of chunks are alike, but a subset of rows may have the long ones or the short ones."""
        whole, parts = self.inner_datasets[0].mean_length(), parts_of(self.wrapped)
        are_uneven = whole and all(hasattr(type(part), "lengths") or hasattr(part, "lengths") for part in parts)
        return (
            float(self.item_lengths().mean())
            if are_uneven and not getattr(parts[0], "packs_in_a_stretch", 0)
            else whole
        )

    @property
    def extent(self) -> Extent:
        """The signature has a range's stop, which its length does not tell."""
        extent, indices = super().extent, self.wrapped.indices
        has_a_stop = isinstance(indices, range) and extent.inner
        return msgspec.structs.replace(extent, row_settings={"stop": indices.stop}) if has_a_stop else extent

    def _around(self, earlier: list[MapDataset[Any]], extent: Extent) -> MapDataset[Any]:
        if not earlier[0].is_a_prefix:
            raise DataError(
                "The data has grown since the state was saved, and the indices of the Subset now choose other samples, "
                "perhaps held-out ones. Go on with a copy of the old data. A selection in place of the Subset can grow."
            )
        subset, indices = copy.copy(self.wrapped), self.wrapped.indices[: extent.size]
        if isinstance(indices, range) and isinstance(stop := extent.row_settings.get("stop"), int):
            as_given = range(indices.start, stop, indices.step)
            indices = as_given if as_given == indices else indices
        subset.dataset, subset.indices = unwrapped(earlier[0]), indices
        return _SubsetAdapter(subset)


class _ConcatAdapter(_Adapter):
    def __init__(self, concatenation: ConcatDataset[Any]) -> None:
        super().__init__(concatenation, concatenation.datasets)
        self._offsets = np.array([0, *concatenation.cumulative_sizes])
        self.signature = {"dataset": "ConcatDataset", "of": hash_json([each.signature for each in self.inner_datasets])}

    def draw(self, indices: Array, epoch: int) -> Draws:
        sources = self._offsets.searchsorted(indices, "right") - 1
        return Draws(sources, indices - self._offsets[sources], np.full_like(indices, epoch))

    def item_lengths(self) -> Array:
        return np.concatenate([each.item_lengths() for each in self.inner_datasets])

    @cached_property
    def _mean_length(self) -> float | None:
        lengths = [(each.mean_length(), len(each)) for each in self.inner_datasets if len(each)]
        known = [length * size for length, size in lengths if length is not None]
        return sum(known) / self.size if len(known) == len(lengths) else None

    def _around(self, earlier: list[MapDataset[Any]], extent: Extent) -> MapDataset[Any]:
        other = _ConcatAdapter(concatenation_of(list(map(unwrapped, earlier)), like=self.wrapped))
        has_its_offsets = np.array_equal(other._offsets[:-1], self._offsets[:-1])
        other.is_a_prefix = has_its_offsets and all(each.is_a_prefix for each in earlier)
        return other

    def indices_in(self, today: MapDataset[Any]) -> Array | None:
        assert isinstance(today, _ConcatAdapter)
        parts = [own.indices_in(now) for own, now in zip(self.inner_datasets, today.inner_datasets, strict=True)]
        moved = [part + first for part, first in zip(parts, today._offsets, strict=False) if part is not None]
        return np.concatenate(moved) if len(moved) == len(parts) else None


def concatenation_of(datasets: list[Any], like: ConcatDataset[Any]) -> ConcatDataset[Any]:
    """A copy of a `ConcatDataset`, or of a subclass's instance, that is made of other datasets."""
    other = copy.copy(like)
    other.datasets, other.cumulative_sizes = datasets, list(accumulate(map(len, datasets)))
    return other


def adapted(dataset: Any) -> MapDataset[Any]:
    """Any map-style dataset, with the interface of ours. Keep the result: a `Subset`'s indices are hashed each time."""
    if isinstance(dataset, MapDataset):
        return dataset
    if isinstance(dataset, Subset):
        return _SubsetAdapter(dataset)
    return _ConcatAdapter(dataset) if isinstance(dataset, ConcatDataset) else _Adapter(dataset)


def unwrapped(dataset: MapDataset[Any]) -> Any:
    """The dataset that was given to `adapted`."""
    return dataset.wrapped if isinstance(dataset, _Adapter) else dataset


def parts_of(dataset: Any) -> list[Any]:
    """The datasets inside any `Subset` and `ConcatDataset`, or else the dataset itself."""
    if isinstance(dataset, ConcatDataset):
        return [part for inner in dataset.datasets for part in parts_of(inner)]
    return parts_of(dataset.dataset) if isinstance(dataset, Subset) else [dataset]


def tokenizations_of(dataset: Any) -> tuple[Tokenization, ...]:
    return tuple(each for part in parts_of(dataset) if isinstance(part, MapDataset) for each in part.tokenizations)


def require_alike_parts(dataset: Any) -> None:
    """The parts of a `ConcatDataset` must have one tokenizer and one format, as a mixture's sources must."""
    if len(parts_of(dataset)) > 1:
        tokenizations = tokenizations_of(dataset)
        require_one_tokenizer([each.vocabulary for each in tokenizations])
        require_one_format(tokenizations)


def items_of(dataset: MapDataset[Any], indices: Array, epoch: int) -> list[Any]:
    """The items at these indices, through the user's own `[i]` if there is one."""
    if not dataset.has_own_getitem:
        return dataset.fetch_items(indices, epoch)
    given = unwrapped(dataset)
    with _in_epoch(parts_of(given), epoch):
        if getattr(given, "__getitems__", None):
            return list(given.__getitems__(indices.tolist()))
        return [given[index] for index in indices.tolist()]


def count_trained_in(dataset: MapDataset[Any], indices: Array, epoch: int) -> int:
    """How many tokens of these items the loss covers, as the user's own `[i]` gives them if there is one."""
    if dataset.has_own_getitem:
        return count_labels(items_of(dataset, indices, epoch))
    return dataset.count_trained(indices, epoch)


@contextlib.contextmanager
def _in_epoch(parts: list[Any], epoch: int) -> Iterator[None]:
    """Set the parts' epoch, and that of ours in this process alone: a mixture's workers can be in different epochs."""
    ours = [part for part in parts if isinstance(part, MapDataset)]
    for part in parts:
        if isinstance(part, MapDataset):
            part._fetching_epoch = epoch
        elif hasattr(part, "set_epoch"):
            part.set_epoch(epoch)
    try:
        yield
    finally:
        for part in ours:
            part._fetching_epoch = None
