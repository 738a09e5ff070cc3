"""What all datasets share."""

import contextlib
import operator
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Generic, SupportsIndex, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch.utils.data import ConcatDataset, Subset, default_collate
from xxhash import xxh3_128_hexdigest

from shardmill.base.arrays import Array, Lazy, groups
from shardmill.base.errors import UsageError, require
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.kinds import Kind
from shardmill.formats.dataset.manifest import Vocabulary
from shardmill.formats.rows.attributes import attribute_at
from shardmill.formats.rows.splits import Split
from shardmill.formats.rows.tokens import IGNORED
from shardmill.formats.table.digest import hash_json
from shardmill.loaders.datasets.token_fields import labels_of
from shardmill.loaders.datasets.tokenization import (
    Tokenization,
    require_one_format,
    require_one_tokenizer,
    the_tokenization,
)
from shardmill.loaders.datasets.traces import RowTrace, SampleTrace
from shardmill.storage.cached import CachedFolder, Opening, Span
from shardmill.storage.location import Location
from shardmill.storage.page_ring import CacheSettings

T = TypeVar("T")


def open_dataset(path: Location, kind: Kind) -> Dataset:
    """A remote one is read through the cache."""
    dataset = Dataset.open(path, kind)
    if not dataset.folder.is_local:
        dataset.folder = CachedFolder(dataset.folder.url, Opening())
    return dataset


def cache_for(dataset: Dataset) -> CacheSettings | None:
    return dataset.folder.opening.cache if isinstance(dataset.folder, CachedFolder) else None


def checked_index(index: SupportsIndex, size: int) -> int:
    if not -size <= (number := operator.index(index)) < size:
        raise IndexError(f"Index {number:,} is outside a dataset of {size:,}.")
    return number % size


def checked_indices(indices: ArrayLike, size: int) -> Array:
    numbers = np.asarray(indices)
    if not numbers.size:
        return np.empty(0, np.int64)
    for extreme in (numbers.min(), numbers.max()):
        checked_index(extreme, size)
    return numbers.astype(np.int64) % size


class MapDataset(Lazy, torch.utils.data.Dataset[T], Generic[T]):
    """A subclass gives `size`, `signature` and `_item`; it may fetch or collate a batch in a faster way."""

    size: int
    signature: dict[str, Any]  # JSON that tells this content from any other, wherever it lies
    vocabulary: Vocabulary | None = None
    tokenizations: tuple[Tokenization, ...] = ()  # of each stored dataset whose ids it serves
    is_packed: bool | None = None  # whether its items are packs; None where they are no sequences, or unknown
    tokens_per_item: float | None = None  # the mean
    cache: CacheSettings | None = None  # if any of its data is remote
    _epoch: torch.Tensor | None = None  # in shared memory, so that persistent workers see it change
    _fetching_epoch: int | None = None  # this process's own, while a loader fetches through `[i]`

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: SupportsIndex) -> T:
        return self._item(checked_index(index, self.size), self.epoch)

    @property
    def epoch(self) -> int:
        if self._fetching_epoch is not None:
            return self._fetching_epoch
        return 0 if self._epoch is None else int(self._epoch)

    @property
    def has_own_getitem(self) -> bool:
        """Whether a user's subclass overrides `[i]`, which a faster way to a batch would pass by."""
        return not type(self).__getitem__.__module__.startswith("shardmill.")

    def set_epoch(self, epoch: int) -> None:
        """For loaders other than `ResumableLoader`, which sends the epoch with each batch."""
        if self._epoch is not None:
            self._epoch.fill_(epoch)

    def tokenizer(self, trust_remote_code: bool = False) -> Any:
        """The transformers tokenizer that built this data, with the chat template as it rendered the data.

        It is loaded from the dataset's own copy. A tokenizer's Python code runs only with `trust_remote_code`.
        """
        return the_tokenization(self.tokenizations).load(trust_remote_code)

    def take(self, indices: ArrayLike, epoch: int | None = None) -> Any:
        """The collated batch of these indices, as stored: a subclass's own `[i]` may be built on it."""
        return self.fetch_batch(checked_indices(indices, self.size), self.epoch if epoch is None else epoch)

    def fetch_batch(self, indices: Array, epoch: int) -> Any:
        return self.collate(self.fetch_items(indices, epoch))

    def fetch_items(self, indices: Array, epoch: int) -> list[T]:
        return [self._item(index, epoch) for index in indices.tolist()]

    def collate(self, items: list[T]) -> Any:
        return default_collate(items)

    def count_trained(self, indices: Array, epoch: int) -> int:
        """How many tokens of these items the loss covers."""
        raise UsageError(f"{type(self).__name__} has no loss mask, so it has no count of trained tokens.")

    def trace(self, indices: Array, epoch: int) -> list[SampleTrace]:
        return [SampleTrace(index=index, rows=self._rows_behind(index, epoch)) for index in indices.tolist()]

    def spans(self, indices: Array, epoch: int) -> list[Span]:
        """Where the content of these items lies in remote files. Finding out may read indexes."""
        return []

    def _item(self, index: int, epoch: int) -> T:
        raise NotImplementedError

    def _rows_behind(self, index: int, epoch: int) -> list[RowTrace]:
        return []

    def _vary_by_epoch(self) -> None:
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()  # type: ignore[no-untyped-call]


class RowDataset(MapDataset[T], Generic[T]):
    """One whose items are the rows of a split or a selection."""

    _split: Split

    def _open(self, name: str, dataset: Dataset, split: str) -> None:
        self._split = Split(dataset, split)
        self.size, self.cache = len(self._split), cache_for(dataset)
        self.signature = {"dataset": name, "content": self._split.content}
        if dataset.manifest.traits.has_ids:
            self.tokenizations = (Tokenization.of(dataset),)
            self.tokens_per_item = self._split.value_count / max(self.size, 1)

    def attribute(self, name: str) -> Array:
        """A value for each row. Strings are objects, with None for a null; other arrays are masked if they have one."""
        rows = self._split.stored_rows(np.arange(self.size))
        return attribute_at(self._split.dataset, name, self._split.stored_name, rows)

    def _rows_behind(self, index: int, epoch: int) -> list[RowTrace]:
        return [RowTrace.of(self._split, self._split.stored_row(index))]


def parts_of(dataset: Any) -> list[Any]:
    """The datasets inside PyTorch's wrappers."""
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


def signature_of(dataset: Any) -> dict[str, Any]:
    if isinstance(dataset, MapDataset):
        return dataset.signature
    if isinstance(dataset, ConcatDataset):
        return {"dataset": "ConcatDataset", "of": hash_json(list(map(signature_of, dataset.datasets)))}
    if isinstance(dataset, Subset):
        chosen = dataset.indices
        indices = repr(chosen) if isinstance(chosen, range) else xxh3_128_hexdigest(np.asarray(chosen, "<i8").tobytes())
        return {"dataset": "Subset", "of": signature_of(dataset.dataset), "indices": indices}
    return {"dataset": type(dataset).__name__, "size": len(dataset)}


def lengths_of(dataset: Any) -> Array:
    if isinstance(dataset, ConcatDataset):
        return np.concatenate(list(map(lengths_of, dataset.datasets)))
    if isinstance(dataset, Subset):
        return np.asarray(lengths_of(dataset.dataset)[np.asarray(dataset.indices)])
    require(hasattr(dataset, "lengths"), f"A {type(dataset).__name__} has no `lengths`. Pack first, and then mix.")
    return np.asarray(dataset.lengths)


def tokens_per_item(dataset: Any) -> float | None:
    parts = parts_of(dataset)
    if any(getattr(part, "tokens_per_item", None) is None for part in parts):
        return None
    return float(sum(part.tokens_per_item * len(part) for part in parts) / max(sum(map(len, parts)), 1))


def trace_of(dataset: Any, indices: Array, epoch: int) -> list[SampleTrace]:
    if isinstance(dataset, MapDataset):
        return dataset.trace(indices, epoch)
    inner = dict.fromkeys(range(len(indices)), SampleTrace(index=0))
    for part, own_indices, places in _unwrapped(dataset, indices):
        inner.update(zip(places.tolist(), trace_of(part, own_indices, epoch), strict=True))
    return [replace(inner[place], index=index) for place, index in enumerate(indices.tolist())]


def cache_of(dataset: Any) -> CacheSettings | None:
    return next((part.cache for part in parts_of(dataset) if isinstance(part, MapDataset) and part.cache), None)


def spans_of(dataset: Any, indices: Array, epoch: int) -> list[Span]:
    if isinstance(dataset, MapDataset):
        return dataset.spans(indices, epoch) if dataset.cache else []
    return [
        span for part, own_indices, _ in _unwrapped(dataset, indices) for span in spans_of(part, own_indices, epoch)
    ]


def _unwrapped(dataset: Any, indices: Array) -> Iterator[tuple[Any, Array, Array]]:
    """For PyTorch's own wrappers: each dataset inside, its indices, and their places among `indices`."""
    if type(dataset) is Subset:
        yield dataset.dataset, np.array([dataset.indices[n] for n in indices.tolist()], int), np.arange(len(indices))
    elif type(dataset) is ConcatDataset:
        offsets = np.array([0, *dataset.cumulative_sizes])
        for part, places in groups(offsets.searchsorted(indices, "right") - 1):
            yield dataset.datasets[part], indices[places] - offsets[part], places


def items_of(dataset: Any, indices: Array, epoch: int) -> list[Any]:
    """From one of our datasets, or from any other."""
    if isinstance(dataset, MapDataset) and not dataset.has_own_getitem:
        return dataset.fetch_items(indices, epoch)
    with _in_epoch(parts_of(dataset), epoch):
        if getattr(dataset, "__getitems__", None):
            return list(dataset.__getitems__(indices.tolist()))
        return [dataset[index] for index in indices.tolist()]


def batch_of(dataset: Any, indices: Array, epoch: int) -> Any:
    if isinstance(dataset, MapDataset) and not dataset.has_own_getitem:
        return dataset.fetch_batch(indices, epoch)
    return collated(dataset, items_of(dataset, indices, epoch))


def collated(dataset: Any, items: list[Any]) -> Any:
    return dataset.collate(items) if isinstance(dataset, MapDataset) else default_collate(items)


@contextlib.contextmanager
def _in_epoch(parts: list[Any], epoch: int) -> Iterator[None]:
    """Ours are told for this process alone: a mixture's workers can be in different epochs of one source."""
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


def count_trained_in(dataset: Any, indices: Array, epoch: int) -> int:
    if isinstance(dataset, MapDataset) and not dataset.has_own_getitem:
        return dataset.count_trained(indices, epoch)
    if type(dataset) in (Subset, ConcatDataset):
        return sum(count_trained_in(part, own, epoch) for part, own, _ in _unwrapped(dataset, indices))
    return count_labels(items_of(dataset, indices, epoch))


def count_labels(items: list[Any]) -> int:
    return sum(int((_targets_of(item) != IGNORED).sum()) for item in items)


def _targets_of(item: Any) -> Array:
    """What the loss predicts, for the shapes of item that our datasets have."""
    if isinstance(item, Mapping) and item.keys() & {"labels", "input_ids"}:
        return labels_of(item)[1:]
    if _is_ids(item):
        return np.asarray(item)[1:]
    if isinstance(item, tuple) and len(item) == 2 and all(map(_is_ids, item)):  # inputs and targets
        return np.asarray(item[1])
    raise UsageError(f"An item is a {type(item).__name__} with no ids or `labels`, so it has no trained tokens.")


def _is_ids(value: object) -> bool:
    return isinstance(value, np.ndarray | torch.Tensor) and value.ndim == 1 and np.asarray(value).dtype.kind in "iu"
