"""Sequence packing by best fit decreasing."""

from bisect import bisect_left, insort
from collections import deque
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from shardmill.base.arrays import Array, groups, offsets_of
from shardmill.base.errors import DataError, ShardmillError, require
from shardmill.loaders.arguments import whole_number
from shardmill.loaders.datasets.base import MapDataset, RowDataset
from shardmill.loaders.datasets.collators import Pack
from shardmill.loaders.datasets.composite import adapted, count_trained_in, items_of, parts_of, require_alike_parts
from shardmill.loaders.datasets.shared_arrays import SharesArrays
from shardmill.loaders.datasets.token_fields import (
    COLLATED_FIELDS,
    Fields,
    count_labels,
    has_items,
    ids_of,
    labels_of,
    per_token_names,
    require_no_padding,
    required_per_token,
)
from shardmill.loaders.datasets.tokens import TokenDocuments
from shardmill.loaders.datasets.traces import RowTrace
from shardmill.loaders.orders.order import OrderOptions, Settings
from shardmill.loaders.packing.chunks import Chunks, Pieces
from shardmill.storage.cached import Span

MOST_PACKED_AT_ONCE = 1 << 21  # pieces of documents. So many are packed in under a second
_SAMPLED_EXAMPLES = 32


def best_fit_decreasing(lengths: Array, capacity: int) -> Array:
    """The number of each item's pack, when the longest item left always goes into the tightest gap that it fits.

    Equal items go in index order, and equal gaps are filled in the order in which they arose. All the items of one
    length are placed at once: the tightest pack stays the tightest until it is too full.
    """
    packs = np.empty(len(lengths), np.int64)
    by_gap: dict[int, deque[Array]] = {}
    gaps: list[int] = []
    opened = 0

    def leave(numbers: Array, gap: int) -> None:
        if gap and len(numbers):
            if gap not in by_gap:
                insort(gaps, gap)
            by_gap.setdefault(gap, deque()).append(numbers)

    for length, items in reversed(list(groups(lengths.astype(np.min_scalar_type(capacity))))):
        while len(items):
            at = bisect_left(gaps, length)
            gap = gaps[at] if at < len(gaps) else capacity
            each = gap // length
            needed = -(-len(items) // each)
            if at == len(gaps):
                chosen, opened = np.arange(opened, opened + needed), opened + needed
            else:
                chosen = by_gap[gap].popleft()
                if len(chosen) > needed:
                    by_gap[gap].appendleft(chosen[needed:])
                    chosen = chosen[:needed]
                elif not by_gap[gap]:
                    del by_gap[gap], gaps[at]
            placed, items = items[: len(chosen) * each], items[len(chosen) * each :]
            packs[placed] = chosen.repeat(each)[: len(placed)]
            full, rest = divmod(len(placed), each)
            leave(chosen[:full], gap - each * length)
            leave(chosen[full:], gap - rest * length)
    return packs


def _lengths_of(dataset: Any) -> Array:
    if isinstance(dataset, ConcatDataset):
        return np.concatenate(list(map(_lengths_of, dataset.datasets)))
    if isinstance(dataset, Subset):
        return np.asarray(_lengths_of(dataset.dataset)[np.asarray(dataset.indices)])
    require(hasattr(dataset, "lengths"), f"A {type(dataset).__name__} has no `lengths`. Pack first, and then mix.")
    return np.asarray(dataset.lengths)


def _passes_of(dataset: Any) -> Array:
    """Each row's pass, where selections repeat rows. Packing each pass by itself keeps a row's copies apart."""
    if isinstance(dataset, ConcatDataset):
        return np.concatenate(list(map(_passes_of, dataset.datasets)))
    if isinstance(dataset, Subset):
        return np.asarray(_passes_of(dataset.dataset)[np.asarray(dataset.indices)])
    if isinstance(dataset, RowDataset):
        return dataset.passes_of(np.arange(len(dataset))).astype(np.uint8)
    return np.zeros(len(dataset), np.uint8)


class _Packs(NamedTuple):
    offsets: Array  # where each pack begins among the pieces
    row_lengths: Array  # of all rows, also those that are dropped
    pieces: Pieces  # in the order of their packs


class Packed(SharesArrays, MapDataset[Pack]):
    """Sequence packing: examples, records or documents, laid end to end in packs of up to `capacity` tokens.

        packs = Packed(SftExamples("sft"), capacity=4096)

    `[i]` has `input_ids`, `labels` (-100 at each sequence's first position), `position_ids` and `cu_seqlens`. Records'
    loss masks go into the labels, and their other arrays that are as long as the ids are packed too. `fill` is the
    share of the capacity that is used, and `dropped` counts the rows that are in no pack.

    A document that is longer than the capacity is split. An example never is: it is an error, unless
    `too_long="drop"`. Above two million documents, packing happens in chunks, each when one of its packs is read.
    `in_stretches` turns that on or off.
    """

    is_packed = True
    _shared_property = "_arrays_of_packs"

    def __init__(
        self,
        dataset: Any,
        capacity: int,
        too_long: Literal["error", "drop", "split"] | None = None,
        *,
        in_stretches: bool | None = None,
        allow_mixed_formats: bool = False,
    ) -> None:
        are_documents = all(isinstance(part, TokenDocuments) for part in parts_of(dataset))
        too_long = too_long or ("split" if are_documents else "error")
        capacity = whole_number("capacity", capacity)
        require(
            too_long in ("error", "drop") or (too_long == "split" and are_documents),
            'too_long is "error" or "drop", or "split" for TokenDocuments.',
        )
        require(
            not any(getattr(part, "is_packed", None) for part in parts_of(dataset)),
            "These are packs already. Packing them again would join the examples within each: pack the examples.",
        )
        if not allow_mixed_formats:
            require_alike_parts(dataset)
        self._inner = inner = adapted(dataset)
        self.inner_datasets, self.tokenizations = [inner], inner.tokenizations
        self.dataset, self.capacity, self._splits = dataset, capacity, too_long == "split"
        self.vocabulary, self.cache = getattr(parts_of(dataset)[0], "vocabulary", None), inner.cache
        self.signature = {"dataset": "Packed", "of": inner.signature, "capacity": capacity}
        self._has_plain_documents = self._splits and type(dataset) is TokenDocuments
        require(self._has_plain_documents or not in_stretches, "in_stretches is for TokenDocuments that may be split.")
        if in_stretches is None and self._has_plain_documents:
            in_stretches = len(dataset) + dataset.tokens // capacity > MOST_PACKED_AT_ONCE
        self._chunks = Chunks(dataset, capacity) if in_stretches and dataset.tokens else None
        if self._chunks is not None:
            self.size, self.dropped, tokens = len(self._chunks), 0, dataset.tokens
            self.signature["packs_in_a_stretch"] = self._chunks.packs_each
        else:
            self._note_long_ones(too_long)
            self.size, tokens = len(self._packs.offsets) - 1, int(self.lengths.sum())
        self.tokens_per_item = tokens / max(self.size, 1)
        self.fill = tokens / max(self.size * capacity, 1)

    @property
    def packs_in_a_stretch(self) -> int | None:
        """The packs in each chunk, or None without chunks. It is the best `block_size` for remote data."""
        return None if self._chunks is None else self._chunks.packs_each

    @cached_property
    def lengths(self) -> Array:
        """The number of tokens in each pack."""
        if self._chunks is not None:
            return np.array([self._pieces(index).lengths.sum() for index in range(self.size)])
        return np.diff(offsets_of(self._packs.pieces.lengths)[self._packs.offsets])

    @property
    def state_details(self) -> Settings:
        return self._inner.state_details

    def prepare_for(self, options: OrderOptions) -> None:
        if self._chunks is not None and options.window:
            self._chunks.keep_open(options.window.blocks)

    def members(self, index: int) -> Array:
        """The examples in a pack, or the documents that it has all or a part of."""
        return self._pieces(index).rows

    def count_trained(self, indices: Array, epoch: int) -> int:
        if self._has_plain_documents:
            return sum(int((self._pieces(index).lengths - 1).sum()) for index in indices.tolist())
        if self._splits:
            return count_labels(self.fetch_items(indices, epoch))
        return count_trained_in(self._inner, np.concatenate([self.members(index) for index in indices]), epoch)

    def spans(self, indices: Array, epoch: int) -> list[Span]:
        return self._inner.spans(np.concatenate([self.members(index) for index in indices.tolist()]), epoch)

    def _note_long_ones(self, too_long: str) -> None:
        """Count the rows that are dropped, or refuse those that are too long."""
        lengths = self._packs.row_lengths
        is_long = lengths > self.capacity
        self.dropped = int((lengths == 0).sum()) + (0 if self._splits else int(is_long.sum()))
        if too_long == "error" and is_long.any():
            raise DataError(
                f"Example {lengths.argmax():,} has {lengths.max():,} tokens, more than the capacity of "
                f'{self.capacity:,}, and examples are never split. Raise the capacity, or pass too_long="drop".'
            )
        if self._splits and is_long.any():
            self.signature["split"] = True

    @cached_property
    def _packs(self) -> _Packs:
        offsets, row_lengths, *pieces = self._arrays_of_packs
        return _Packs(offsets, row_lengths, Pieces(*pieces))

    @cached_property
    def _arrays_of_packs(self) -> tuple[Array, ...]:
        """The arrays of `_packs` in one flat tuple, as they are shared with workers."""
        lengths = _lengths_of(self.dataset)
        counts = -(-lengths // self.capacity)
        if not self._splits:
            counts[counts > 1] = 0
        pieces = Pieces.of(np.arange(len(lengths)), lengths, np.zeros_like(counts), counts, self.capacity)
        if any(split.has_repeats for split in self._inner.stored_splits):
            packs = np.full(len(pieces.rows), -1)
            for _, places in groups(_passes_of(self.dataset)[pieces.rows]):
                packs[places] = packs.max() + 1 + best_fit_decreasing(pieces.lengths[places], self.capacity)
        else:
            packs = best_fit_decreasing(pieces.lengths, self.capacity)
        return offsets_of(np.bincount(packs)), lengths, *pieces.take(np.argsort(packs, kind="stable"))

    def _pieces(self, index: int) -> Pieces:
        if self._chunks is not None:
            return self._chunks.pack(int(index))
        offsets = self._packs.offsets
        return self._packs.pieces.take(slice(offsets[index], offsets[index + 1]))

    def _rows_behind(self, index: int, epoch: int) -> list[RowTrace]:
        return [row for sample in self._inner.trace(self.members(index), epoch) for row in sample.rows]

    def _item(self, index: int, epoch: int) -> Pack:
        pieces, pad_id = self._pieces(index), self.vocabulary.pad_id if self.vocabulary else 0
        if self._has_plain_documents:
            ids = np.concatenate(list(map(self.dataset.piece, *(column.tolist() for column in pieces))))
            return Pack.of(ids, ids, pieces.lengths, pad_id)
        examples = self._examples(pieces.rows, epoch)
        further = {
            name for example in examples for name in example if name not in COLLATED_FIELDS and has_items(example[name])
        }
        names = self._names_to_pack(examples, further) if further else []
        arrays = [
            self._arrays_of(example, row, names) for example, row in zip(examples, pieces.rows.tolist(), strict=True)
        ]
        if self._splits:
            cuts = map(slice, pieces.starts, pieces.starts + pieces.lengths)
            arrays = [[values[cut] for values in own] for own, cut in zip(arrays, cuts, strict=True)]
        id_parts, label_parts, *field_parts = zip(*arrays, strict=True)
        pack = Pack.of(np.concatenate(id_parts), np.concatenate(label_parts), pieces.lengths, pad_id)
        for name, own_parts in zip(names, field_parts, strict=True):
            pack.add(name, own_parts)
        return pack

    def _examples(self, rows: Array, epoch: int) -> list[Fields]:
        items = items_of(self._inner, rows, epoch)
        return [item if isinstance(item, Mapping) else {"input_ids": item} for item in items]

    def _names_to_pack(self, examples: list[Fields], further: set[str]) -> list[str]:
        """The per-token ones among a pack's further fields. A field that the sample lacks is judged by the pack."""
        is_per_token = dict.fromkeys(per_token_names(examples), True) if further - self._sampled_fields.keys() else {}
        return [name for name, is_packed in (is_per_token | self._sampled_fields).items() if is_packed]

    @cached_property
    def _sampled_fields(self) -> dict[str, bool]:
        """Whether each field is per-token, judged by a sample: in one example, any list may be as long as the ids."""
        rows = np.unique(np.linspace(0, len(self.dataset) - 1, _SAMPLED_EXAMPLES).astype(np.int64))
        sample = [example for example in self._examples(rows, 0) if example.get("input_ids") is not None]
        names = per_token_names(sample)
        return {name: name in names for example in sample for name, value in example.items() if value is not None}

    def _arrays_of(self, example: Fields, row: int, names: list[str]) -> list[Any]:
        """An example's ids, its labels and the named fields."""
        try:
            ids, labels, length = ids_of(example), labels_of(example), self._packs.row_lengths[row]
            if not len(ids) == len(labels) == length:
                raise DataError(
                    f"It has {len(ids):,} input_ids and {len(labels):,} labels, and its length is {length:,}."
                )
            require_no_padding(example)
            if (positions := example.get("position_ids")) is not None and not np.array_equal(positions, range(length)):
                raise DataError("It has position_ids of its own, as a pack has, and packing would replace them.")
            return [ids, labels, *(required_per_token(example, name) for name in names)]
        except ShardmillError as error:
            raise DataError(f"Record {row:,} cannot be packed. {error}") from None
