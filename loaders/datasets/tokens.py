"""Token datasets: by document, in regular windows, and in random windows."""

from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from xxhash import xxh3_128_hexdigest

from shardmill.base.arrays import Array
from shardmill.base.errors import DataError, require
from shardmill.base.permutation import derive_keys, mix
from shardmill.base.threads import in_parallel
from shardmill.formats.dataset.manifest import Vocabulary
from shardmill.formats.foreign import freqtok, npy
from shardmill.formats.rows.earlier import EarlierSplit
from shardmill.formats.rows.splits import Split
from shardmill.formats.rows.tokens import check_ids
from shardmill.formats.table.column import Column, Ragged, Segment
from shardmill.loaders.arguments import whole_number
from shardmill.loaders.datasets.base import MapDataset, RowDataset, cache_for, open_dataset
from shardmill.loaders.datasets.collators import Pack
from shardmill.loaders.datasets.tokenization import Tokenization
from shardmill.loaders.datasets.traces import RowTrace
from shardmill.loaders.orders.saved import Settings
from shardmill.storage.cached import CachedSource, Opening, Span
from shardmill.storage.files import Source, is_local, kind_of, locate
from shardmill.storage.location import Location
from shardmill.storage.ranges import coalesce


class TokenDocuments(RowDataset[Array]):
    """The documents that `shardmill tokenize` has made. `split` may name a selection.

    `[i]` is document i's ids, with its EOS, as a read-only NumPy array. A batch is a list of such arrays.
    """

    vocabulary: Vocabulary

    def __init__(self, path: Location, split: str = "train") -> None:
        dataset = open_dataset(path, "tokens")
        dataset.need_boundaries("TokenDocuments")
        super().__init__("TokenDocuments", dataset, split)
        self.tokens = self._split.value_count

    @cached_property
    def lengths(self) -> Array:
        """The number of tokens in each document."""
        return self.ids.lengths()[: self.size]

    @cached_property
    def ids(self) -> Ragged:
        return self._split.ragged("ids")

    def piece(self, index: int, start: int, length: int) -> Array:
        """Some ids of a document, without a look at the rest."""
        return check_ids(self.ids[index][start : start + length], self.vocabulary.id_limit, self._split.url)

    def spans(self, indices: Array, epoch: int) -> list[Span]:
        return self.ids.spans(indices)

    def collate(self, items: list[Array]) -> list[Array]:
        return items

    def _on(self, split: EarlierSplit) -> Self:
        other = super()._on(split)
        other.tokens = split.value_count
        return other

    def _item(self, index: int, epoch: int) -> Array:
        return check_ids(self.ids[index], self.vocabulary.id_limit, self._split.url)


def _open_file(path: str) -> tuple[Segment, Vocabulary]:
    source = Source.at(path)
    if not is_local(path):
        source = CachedSource.of(source, Opening())
    if source.read(0, min(source.size, 6)) == b"\x93NUMPY":
        return npy.open_array(source, 1), Vocabulary(2**32, 2**32)
    ids, size = freqtok.open_ids(source)
    return ids, Vocabulary(size, size)


def _sampled_hash(source: Source) -> str:
    """A hash of 64 pages from all over a file, which has no stored digest and may be too large to read."""
    places = range(0, source.size, source.size // 64 + 1)
    return xxh3_128_hexdigest(b"".join(in_parallel(lambda at: source.read(at, min(4096, source.size - at)), places)))


class _Windows(MapDataset[Any]):
    """Windows of `sequence_length + 1` consecutive ids, from a split or from a FREQTOK1 or `.npy` file."""

    vocabulary: Vocabulary
    is_packed: bool  # whether each window is a pack of the documents in it
    _split: Split

    def __init__(self, path: Location, sequence_length: int, split: str, documents: bool) -> None:
        sequence_length = whole_number("sequence_length", sequence_length)
        self.sequence_length, self._path = sequence_length, locate(path)
        self.is_packed, self.tokens_per_item = bool(documents), sequence_length
        self._file: Segment | None = None
        if kind_of(self._path) == "file":
            require(split == "train" and not documents, f"{self._path} is one file, with no splits or documents.")
            self._file, self.vocabulary = _open_file(self._path)
            self.tokens, source = self._file.count, self._file.source
            self.cache = source.opening.cache if isinstance(source, CachedSource) else None
            content = _sampled_hash(source)
        else:
            dataset = open_dataset(self._path, "tokens")
            if documents:
                dataset.need_boundaries("documents=True")
            self._split, self.vocabulary = Split(dataset, split), dataset.vocabulary
            self.tokens, content = self._split.value_count, self._split.content
            self.cache, self.tokenizations = cache_for(dataset), (Tokenization.of(dataset),)
        if self.tokens <= sequence_length:
            raise DataError(
                f"{self._path} has {self.tokens:,} {split} tokens: no complete window of {sequence_length + 1:,}."
            )
        self.signature = {
            "dataset": type(self).__name__,
            "content": content,
            "tokens": self.tokens,
            "sequence_length": sequence_length,
        }

    @property
    def state_details(self) -> Settings:
        return {"documents": self.is_packed}

    @cached_property
    def _ids(self) -> Column:
        return Column.of([self._file]) if self._file else self._documents.values

    @cached_property
    def _documents(self) -> Ragged:
        return self._split.ragged("ids")

    def fetch_items(self, indices: Array, epoch: int) -> list[Any]:
        starts = self._starts(indices, epoch)
        if self.is_packed:
            return [self._pack(start, ids) for start, ids in zip(starts, self._read(starts), strict=True)]
        return [self._shape(window) for window in torch.from_numpy(self._read(starts))]

    def fetch_batch(self, indices: Array, epoch: int) -> Any:
        if self.is_packed:
            return super().fetch_batch(indices, epoch)
        return self._shape(torch.from_numpy(self._read(self._starts(indices, epoch))))

    def count_trained(self, indices: Array, epoch: int) -> int:
        if self.is_packed:
            # Nothing predicts a document's first token.
            documents = sum(np.count_nonzero(self._lengths_in(start)) for start in self._starts(indices, epoch))
            return len(indices) * (self.sequence_length + 1) - int(documents)
        return len(indices) * self.sequence_length

    def spans(self, indices: Array, epoch: int) -> list[Span]:
        starts = np.array(self._starts(indices, epoch))
        stops = starts + self.sequence_length + 1
        spans = self._ids.spans(starts, stops)
        if self.is_packed:
            for start, stop, _ in coalesce(starts, stops):
                first, last = self._documents.row_at(start), self._documents.row_at(stop - 1)
                spans += self._documents.ends.spans(np.array([max(first - 1, 0)]), np.array([last + 1]))
        return spans

    def _on(self, split: EarlierSplit) -> Self:
        other = super()._on(split)
        other.tokens = other.signature["tokens"] = split.value_count
        return other

    def _rows_behind(self, index: int, epoch: int) -> list[RowTrace]:
        if self._file:
            return []
        [start] = self._starts(np.array([index]), epoch)
        rows = self._split.stored_rows(self._rows_in(start))
        return [RowTrace.of(self._split, row) for row in rows.tolist()]

    def _rows_in(self, start: int) -> Array:
        return np.arange(self._documents.row_at(start), self._documents.row_at(start + self.sequence_length) + 1)

    def _starts(self, indices: Array, epoch: int) -> list[int]:
        raise NotImplementedError

    def _shape(self, windows: torch.Tensor) -> Any:
        return windows

    def _read(self, starts: list[int]) -> Array:
        windows = self._ids.windows(starts, self.sequence_length + 1)
        return check_ids(windows, self.vocabulary.id_limit, self._path).astype(np.int64)

    def _lengths_in(self, start: int) -> Array:
        """How many of a window's tokens belong to each document in it."""
        stops = np.minimum(self._documents.bounds(self._rows_in(start))[1] - start, self.sequence_length + 1)
        return np.diff(stops, prepend=0)

    def _pack(self, start: int, ids: Array) -> Any:
        return Pack.of(ids, ids, self._lengths_in(start), self.vocabulary.pad_id)


class TokenWindows(_Windows):
    """Fixed-length windows for pretraining, cut from a token dataset's documents laid end to end.

    `[i]` is an int64 tensor of `sequence_length + 1` ids. Windows are disjoint unless `stride` is given. With
    `documents=True`, `[i]` is a dict of `input_ids`, `labels`, `position_ids` and `cu_seqlens`, so that attention can
    stay within each document. `path` may also be one FREQTOK1 or `.npy` file.
    """

    def __init__(
        self,
        path: Location,
        sequence_length: int,
        split: str = "train",
        stride: int | None = None,
        documents: bool = False,
    ) -> None:
        super().__init__(path, sequence_length, split, documents)
        self.stride = self.sequence_length + 1 if stride is None else whole_number("stride", stride)
        self.size = self._count_windows()
        self.signature["stride"] = self.stride
        self.passes_over_a_token = -(-self.sequence_length // self.stride)

    def batch(self, start: int, size: int) -> Any:
        """Windows `start` to `start + size`, stacked."""
        size = whole_number("size", size, least=0)
        if not 0 <= start <= start + size <= self.size:
            raise IndexError(f"Windows {start:,} to {start + size:,} are outside a dataset of {self.size:,}.")
        return self.fetch_batch(np.arange(start, start + size), 0)

    def _count_windows(self) -> int:
        return max((self.tokens - self.sequence_length - 1) // self.stride + 1, 0)

    def _on(self, split: EarlierSplit) -> Self:
        other = super()._on(split)
        other.size = other._count_windows()
        return other

    def _starts(self, indices: Array, epoch: int) -> list[int]:
        return [index * self.stride for index in indices.tolist()]


def windows_across(datasets: list[TokenWindows], indices: list[int]) -> torch.Tensor:
    """One batch with a window from each of these datasets, which must have one length and one vocabulary."""
    length, id_limit = datasets[0].sequence_length + 1, datasets[0].vocabulary.id_limit
    rows = [own._ids.window(index * own.stride, length) for own, index in zip(datasets, indices, strict=True)]
    windows = np.concatenate(rows)
    if windows.dtype.kind != "u" or windows.max() >= id_limit:
        for own, row in zip(datasets, rows, strict=True):
            check_ids(row, id_limit, own._path)
    return torch.from_numpy(windows.astype(np.int64).reshape(-1, length))


class RandomWindows(_Windows):
    """`count` windows in each epoch, drawn with replacement from a token dataset or a FREQTOK1 or `.npy` file.

    `[i]` is `(inputs, targets)`, each of `sequence_length` ids, from a place that depends only on the seed, the epoch
    and `i`. `documents=True` is as in `TokenWindows`.
    """

    passes_over_a_token = None

    def __init__(
        self,
        path: Location,
        sequence_length: int,
        count: int,
        seed: int = 0,
        split: str = "train",
        documents: bool = False,
    ) -> None:
        count = whole_number("count", count)
        super().__init__(path, sequence_length, split, documents)
        self.size, self.seed = count, seed
        self.signature |= {"count": count, "seed": seed}
        self.share_epoch()

    def _on(self, split: EarlierSplit) -> Self:
        other = super()._on(split)
        other.is_a_prefix = False  # the windows' places depend on the number of tokens
        return other

    def _starts(self, indices: Array, epoch: int) -> list[int]:
        draws = mix(indices, derive_keys(1, "windows", self.seed, epoch)[0])
        return list((draws % np.uint64(self.tokens - self.sequence_length)).tolist())

    def _shape(self, windows: torch.Tensor) -> Any:
        return windows[..., :-1].contiguous(), windows[..., 1:].clone(memory_format=torch.contiguous_format)
