"""`load_data` and `TokenStream`, as trainers of the `int32` format call them."""

import operator
from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property
from typing import Any, SupportsIndex

import numpy as np
import torch

from shardmill.base.arrays import Array, offsets_of
from shardmill.base.errors import DataError
from shardmill.formats.dataset.manifest import Vocabulary
from shardmill.formats.foreign.int32 import TokenRange, open_description, open_entry
from shardmill.formats.rows.tokens import check_ids
from shardmill.formats.table.column import Column, Segment
from shardmill.formats.table.digest import hash_json
from shardmill.loaders.arguments import whole_number
from shardmill.loaders.datasets.base import MapDataset
from shardmill.storage.cached import CachedSource, Opening, Span
from shardmill.storage.files import is_local, locate
from shardmill.storage.location import Location


class TokenStream(MapDataset[torch.Tensor]):
    """One split of a dataset in the `int32` format, as `load_data` opens it.

    `[i]` and `window(i)` are an int64 tensor of `sequence_length + 1` ids. Windows are disjoint, and none crosses from
    one of `entries` into the next.
    """

    vocabulary: Vocabulary

    def __init__(self, entries: Sequence[Any], root: Location, sequence_length: int, vocab_size: int) -> None:
        sequence_length = whole_number("sequence_length", sequence_length)
        folder = locate(root)
        self._entries = [entry if isinstance(entry, TokenRange) else open_entry(entry, folder) for entry in entries]
        self._opening = None if all(is_local(entry.ids.source.url) for entry in self._entries) else Opening()
        self.cache = self._opening.cache if self._opening else None
        self.sequence_length, self.vocab_size = sequence_length, vocab_size
        self.vocabulary, self.tokens_per_item = Vocabulary(vocab_size, vocab_size), sequence_length
        self._offsets: list[int] = offsets_of([e.ids.count // (sequence_length + 1) for e in self._entries]).tolist()
        self.windows = self.size = self._offsets[-1]
        if not self.windows:
            raise DataError(f"The entries in {folder} hold no complete window of {sequence_length + 1:,} tokens.")
        self.identity = [
            {
                "path": entry.ids.source.url,
                "tokens": entry.ids.count,
                "offset_tokens": entry.offset_tokens,
                "size": entry.ids.source.size,
                "mtime_ns": int(entry.ids.source.stamp) if is_local(entry.ids.source.url) else None,
                "sha256": entry.sha256,
            }
            for entry in self._entries
        ]
        content = hash_json([(e.sha256 or e.ids.source.url, e.offset_tokens, e.ids.count) for e in self._entries])
        self.signature = {"dataset": "TokenStream", "content": content, "sequence_length": sequence_length}

    def window(self, index: SupportsIndex) -> torch.Tensor:
        return self.batch(operator.index(index), 1)[0]

    def batch(self, start: int, size: int) -> torch.Tensor:
        """Windows `start` to `start + size`, stacked."""
        if not 0 <= start <= start + size <= self.windows:
            raise IndexError(f"Windows {start:,} to {start + size:,} are outside a stream of {self.windows:,}.")
        return self.fetch_batch(np.arange(start, start + size), 0)

    def verify_hashes(self) -> None:
        """Read every file, and raise if one does not have the SHA-256 that its entry gives."""
        for entry in {(entry.ids.source, entry.sha256): entry for entry in self._entries}.values():
            entry.verify()

    def fetch_batch(self, indices: Array, epoch: int) -> torch.Tensor:
        numbers, starts = self._entries_and_starts(indices)
        windows = self._ids.windows(starts, self.sequence_length + 1)
        if windows.size and windows.view(np.uint32).max() >= self.vocab_size:
            for number, window in zip(numbers, windows, strict=True):
                check_ids(window, self.vocab_size, self._entries[number].ids.source.url)
        return torch.from_numpy(windows.astype(np.int64))

    def spans(self, indices: Array, epoch: int) -> list[Span]:
        starts = np.array(self._entries_and_starts(indices)[1])
        return self._ids.spans(starts, starts + self.sequence_length + 1)

    def _entries_and_starts(self, indices: Array) -> tuple[list[int], list[int]]:
        length = self.sequence_length + 1
        numbers = [bisect_right(self._offsets, index) - 1 for index in indices.tolist()]
        starts = [
            self._ids.offset_list[number] + (index - self._offsets[number]) * length
            for number, index in zip(numbers, indices.tolist(), strict=True)
        ]
        return numbers, starts

    @cached_property
    def _ids(self) -> Column:
        segments = [entry.ids for entry in self._entries]
        if opening := self._opening:
            segments = [Segment(CachedSource.of(s.source, opening), s.dtype, s.offset, s.count) for s in segments]
        return Column.of(segments)

    def _item(self, index: int, epoch: int) -> torch.Tensor:
        return self.window(index)


def load_data(path: Location, config: Any) -> tuple[TokenStream, TokenStream | None]:
    """The train and validation streams of a `dataset.json`, for a model with `vocab_size` and `block_size`."""
    description = open_description(locate(path))
    for name, wanted in (("vocab_size", config.vocab_size), ("context_length", config.block_size)):
        if description.settings.get(name) not in (None, wanted):
            raise DataError(f"{path} has {name} {description.settings[name]!r}, and the model has {wanted}.")
    streams = {
        split: TokenStream(entries, description.root, config.block_size, config.vocab_size)
        for split, entries in description.splits.items()
    }
    return streams["train"], streams.get("validation")
