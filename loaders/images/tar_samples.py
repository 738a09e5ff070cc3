"""Samples straight from their tars."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any, Generic, Literal, SupportsIndex

import numpy as np

from shardmill.base.arrays import Array
from shardmill.base.errors import require
from shardmill.formats.rows.attributes import attribute_at
from shardmill.formats.rows.splits import Split
from shardmill.formats.tars.members import BadMember, decode_members
from shardmill.loaders.datasets.base import MapDataset, T, checked_index
from shardmill.loaders.datasets.traces import RowTrace
from shardmill.loaders.images.bank_reader import BankReader
from shardmill.loaders.images.cached_index import CachedIndex
from shardmill.loaders.images.collating import collate_columns
from shardmill.loaders.images.rows import ImageRows, SampleRows
from shardmill.loaders.images.targets import BankTargets
from shardmill.storage.cached import Span
from shardmill.storage.location import Location

Missing = Literal["error", "drop"]


def _names(given: Sequence[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


def _drops(missing: Missing) -> bool:
    require(missing in ("error", "drop"), 'missing is "error" or "drop".')
    return missing == "drop"


def _require_distinct(names: list[str]) -> None:
    for name in names:
        require(names.count(name) == 1, f"A sample would hold two things named {name!r}: a bank, a field or its image.")


class _TarDataset(MapDataset[T], Generic[T]):
    """Rows that each stand for a sample of an index, and have a vector in each of some banks."""

    targets: dict[str, BankTargets]

    def __init__(self, index: Location, root: Location | None, split: str) -> None:
        self._index = CachedIndex(index, root)
        self._split, self.cache = Split(self._index.dataset, split), self._index.cache

    def attribute(self, name: str) -> Array:
        """A value for each row. Strings are objects, with None for a null; other arrays are masked if they have one."""
        return attribute_at(self._index.dataset, name, "train", self._rows.locate(np.arange(self.size))[0])

    def key(self, index: SupportsIndex) -> str:
        return self._index.key(self._rows.locate_one(checked_index(index, self.size))[0])

    def _use_rows(self, rows: ImageRows, banks: Sequence[BankReader]) -> None:
        self._rows, self.size = rows, len(rows)
        # Items are made from the private one, since a subclass may give `targets` a meaning of its own.
        self.targets = self._targets = {bank.name: BankTargets(rows, bank) for bank in banks}

    @property
    def _content(self) -> str:
        return self._split.content if self._split.selection else self._index.dataset.manifest.fingerprint

    def _vectors_of(self, index: int) -> dict[str, Any]:
        return {name: targets[index] for name, targets in self._targets.items()}

    def _spans_of_vectors(self, members: Array) -> list[Span]:
        return [span for targets in self._targets.values() for span in targets.spans(members)]

    def _rows_behind(self, index: int, epoch: int) -> list[RowTrace]:
        return [RowTrace.of(self._split, self._rows.locate_one(index)[0])]

    def _bad_sample(self, sample: int, cause: Exception) -> str:
        return f"{self._index.key(sample)!r} in {self._index.tar_of(sample).url} is bad ({cause})"


class TarSamples(_TarDataset[dict[str, Any]]):
    """`[i]` or `[key]` is `{"__key__": key, "jpg": bytes, ...}`. A batch is a list of them.

    `banks` adds each sample's vectors under the banks' names. One that lacks a vector is an error, unless
    `missing="drop"`. With `decode=True`, text, classes, JSON and arrays are decoded, and a batch is a dict of columns.
    """

    def __init__(
        self,
        index: Location,
        root: Location | None = None,
        split: str = "train",
        *,
        banks: Sequence[str] = (),
        missing: Missing = "error",
        decode: bool = False,
    ) -> None:
        super().__init__(index, root, split)
        readers = [BankReader(self._index, name) for name in _names(banks)]
        if readers:
            _require_distinct([*_names(banks), *self._index.dataset.manifest.fields])
        self._use_rows(SampleRows(self._index, self._split, readers, drop=_drops(missing)), readers)
        self._decodes = decode
        self.signature = {"dataset": "TarSamples", "content": self._content}
        if self.size < len(self._split):
            self.signature["banks"] = [reader.content for reader in readers]

    def __getitem__(self, index: SupportsIndex | str) -> dict[str, Any]:
        return super().__getitem__(self.row(index) if isinstance(index, str) else index)

    def row(self, key: str) -> int:
        """Raises `KeyError` for a key that no sample has, or that several have."""
        sample = self._index.row(key)
        if (row := self._split.number_of(sample)) is None:
            raise KeyError(f"The selection {self._split.name!r} does not hold the key {key!r}.")
        if self.size < len(self._split):
            row = bisect_left(range(self.size), sample, key=lambda row: self._rows.locate_one(row)[0])
            if row == self.size or self._rows.locate_one(row)[0] != sample:
                raise KeyError(f"The sample {key!r} was dropped, since it lacks a vector.")
        return row

    def collate(self, items: list[dict[str, Any]]) -> Any:
        if not self._decodes:
            return items
        scarce = [name for name, count in self._index.dataset.manifest.fields.items() if count < len(self._index)]
        return collate_columns(items, optional=scarce)

    def spans(self, indices: Array, epoch: int) -> list[Span]:
        samples, members = self._rows.locate(indices)
        return self._index.keys.spans(samples) + self._index.spans_of_fields(samples) + self._spans_of_vectors(members)

    def _item(self, index: int, epoch: int) -> dict[str, Any]:
        sample = self._rows.locate_one(index)[0] if self._targets else self._split.stored_row(index)
        fields = self._index.fields(sample)
        if self._decodes:
            try:
                fields = decode_members(fields, self._index.dataset.manifest.fields)
            except BadMember as error:
                raise BadMember(f"The sample {self._bad_sample(sample, error)}.") from None
        return {"__key__": self._index.key(sample), **fields, **self._vectors_of(index)}
