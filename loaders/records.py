"""Reading a record store."""

from functools import cached_property
from typing import Any

from shardmill.formats.arrays import Array
from shardmill.formats.column import Ragged
from shardmill.formats.errors import DataError
from shardmill.formats.location import Location
from shardmill.formats.records import NO_LENGTH, decode_record
from shardmill.loaders.base import MapDataset, count_labels, open_local, split_content

Record = dict[Any, Any]


class Records(MapDataset[Record]):
    """`[i]` is a dict. A batch is a list of them."""

    def __init__(self, path: Location) -> None:
        dataset = open_local(path, "records")
        self._table = dataset.split("train")
        self.size = len(self._table)
        self.signature = {"dataset": "Records", "content": split_content(dataset, "train")}

    @cached_property
    def lengths(self) -> Array:
        """Each record's `length` field, without reading the records."""
        lengths = self._table.column("length").fetch(0, self.size)
        if (lengths == NO_LENGTH).any():
            raise DataError(
                f"Record {lengths.argmin():,} of {self._table.folder.url} has no whole number under `length`."
            )
        return lengths

    @cached_property
    def length_list(self) -> list[int]:
        return list(self.lengths.tolist())

    @cached_property
    def _data(self) -> Ragged:
        return self._table.ragged("data")

    def collate(self, items: list[Record]) -> list[Record]:
        return items

    def count_trained(self, indices: Array, epoch: int) -> int:
        return count_labels(self.fetch_items(indices, epoch))

    def _item(self, index: int, epoch: int) -> Record:
        try:
            record: Record = decode_record(self._data[index].data)
        except DataError:
            raise
        except (ValueError, TypeError, ArithmeticError, RecursionError) as error:
            raise DataError(f"Record {index:,} of {self._table.folder.url} is damaged: {error}") from None
        return record
