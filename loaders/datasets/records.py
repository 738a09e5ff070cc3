"""Reading a record store."""

from functools import cached_property
from typing import Any

from shardmill.base.arrays import Array
from shardmill.base.errors import DamagedData, DataError
from shardmill.formats.rows.records import NO_LENGTH, decode_record
from shardmill.formats.table.column import Ragged
from shardmill.loaders.datasets.base import RowDataset, open_dataset
from shardmill.loaders.datasets.token_fields import count_labels
from shardmill.storage.cached import Span
from shardmill.storage.location import Location

Record = dict[Any, Any]


class Records(RowDataset[Record]):
    """A record store, made by `shardmill records` or `RecordWriter`. `[i]` is a dict, and a batch a list of dicts."""

    def __init__(self, path: Location, split: str = "train") -> None:
        super().__init__("Records", open_dataset(path, "records"), split)

    @cached_property
    def lengths(self) -> Array:
        """Each record's `length` field, without reading the records."""
        lengths = self._split.column("length").fetch(0, self.size)
        if (lengths == NO_LENGTH).any():
            raise DataError(f"Record {lengths.argmin():,} of {self._split.url} has no whole number under `length`.")
        return lengths

    @cached_property
    def length_list(self) -> list[int]:
        """`lengths` as a Python list."""
        return list(self.lengths.tolist())

    @cached_property
    def _data(self) -> Ragged:
        return self._split.ragged("data")

    def mean_length(self) -> float | None:
        return self.tokens_per_item or self._mean_length

    @cached_property
    def _mean_length(self) -> float | None:
        try:
            return float(self.lengths.mean()) if self.size else None
        except DamagedData:
            raise
        except DataError:  # some record has no length
            return None

    def collate(self, items: list[Record]) -> list[Record]:
        return items

    def count_trained(self, indices: Array, epoch: int) -> int:
        return count_labels(self.fetch_items(indices, epoch))

    def spans(self, indices: Array, epoch: int) -> list[Span]:
        return self._data.spans(indices)

    def _item(self, index: int, epoch: int) -> Record:
        try:
            record: Record = decode_record(self._data[index].data)
        except DataError:
            raise
        except (ValueError, TypeError, ArithmeticError, RecursionError) as error:
            raise DataError(f"Record {index:,} of {self._split.url} is damaged: {error}") from None
        return record
