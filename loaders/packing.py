"""Best-fit-decreasing packing."""

from bisect import bisect_left, insort
from collections import deque
from functools import cached_property
from typing import Any, Literal

import numpy as np

from shardmill.formats.arrays import Array, edges_of, groups
from shardmill.formats.errors import DataError, require
from shardmill.loaders.base import MapDataset, count_trained_in, items_of, lengths_of, parts_of, signature_of
from shardmill.loaders.collators import Pack
from shardmill.loaders.handover import HandsOver


def best_fit_decreasing(lengths: Array, capacity: int) -> Array:
    """Each item's pack. Equal items go in index order, and equal gaps are filled in the order in which they arose.

    All the items of one length are placed at once: the tightest pack stays the tightest until it is too full.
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


class Packed(HandsOver, MapDataset[Pack]):
    """Whole examples or records, end to end, up to `capacity` tokens. None is ever split.

    `[i]` has `input_ids`, `labels` (-100 at each example's first position), `position_ids` and `cu_seqlens`.
    """

    is_packed = True
    _costly = "_packs"

    def __init__(self, dataset: Any, capacity: int, too_long: Literal["error", "drop"] = "error") -> None:
        require(
            capacity > 0 and too_long in ("error", "drop"), 'capacity must be positive, and too_long "error" or "drop".'
        )
        require(
            not any(getattr(part, "is_packed", None) for part in parts_of(dataset)),
            "These are packs already. Packing them again would join the examples within each: pack the examples.",
        )
        self.dataset, self.capacity = dataset, capacity
        self.vocabulary = getattr(parts_of(dataset)[0], "vocabulary", None)
        lengths = self._example_lengths
        self.dropped = int(((lengths > capacity) | (lengths == 0)).sum())
        if too_long == "error" and (lengths > capacity).any():
            raise DataError(
                f"Example {lengths.argmax():,} has {lengths.max():,} tokens, more than the capacity of {capacity:,}, "
                'and examples are never split. Raise the capacity, or pass too_long="drop".'
            )
        self.size = len(self._packs[1]) - 1
        self.fill = int(self.lengths.sum()) / max(self.size * capacity, 1)
        self.signature = {"dataset": "Packed", "of": signature_of(dataset), "capacity": capacity}

    @cached_property
    def lengths(self) -> Array:
        members, edges, _ = self._packs
        return np.diff(edges_of(self._example_lengths[members])[edges])

    @property
    def _example_lengths(self) -> Array:
        return self._packs[2]

    @cached_property
    def _packs(self) -> tuple[Array, Array, Array]:
        """The examples in the order of their packs, where each pack begins among them, and every example's length."""
        lengths = lengths_of(self.dataset)
        fitting = np.flatnonzero((lengths > 0) & (lengths <= self.capacity))
        packs = best_fit_decreasing(lengths[fitting], self.capacity)
        return fitting[np.argsort(packs, kind="stable")], edges_of(np.bincount(packs)), lengths

    def members(self, index: int) -> Array:
        """The examples in a pack."""
        members, edges, _ = self._packs
        return members[edges[index] : edges[index + 1]]

    def count_trained(self, indices: Array, epoch: int) -> int:
        return count_trained_in(self.dataset, np.concatenate([self.members(index) for index in indices]), epoch)

    def _item(self, index: int, epoch: int) -> Pack:
        members = self.members(index)
        examples = [
            {"input_ids": e} if isinstance(e, np.ndarray) else e for e in items_of(self.dataset, members, epoch)
        ]
        ids, labels = ([np.asarray(e.get(name, e["input_ids"])) for e in examples] for name in ("input_ids", "labels"))
        for member, own_ids, own_labels in zip(members, ids, labels, strict=True):
            if not len(own_ids) == len(own_labels) == self._example_lengths[member]:
                raise DataError(
                    f"Record {member:,} has {len(own_ids):,} input_ids and {len(own_labels):,} labels, "
                    f"and its length is {self._example_lengths[member]:,}."
                )
        pad_id = self.vocabulary.pad_id if self.vocabulary else 0
        return Pack.of(np.concatenate(ids), np.concatenate(labels), np.array([len(row) for row in ids]), pad_id)
