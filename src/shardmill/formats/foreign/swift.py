"""`swift`: a store of pickled dicts, which lie end to end in `data-00000.bin` and so on.

`data.idx` is a pickled dict too. Its `idx` has the records' byte offsets, counted through all the files, and its
`shard_offset` the offset at which each file begins. Only plain data is unpickled, so a store cannot run code.
"""

import io
import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NoReturn

import numpy as np

from shardmill.base.arrays import Array
from shardmill.base.errors import DataError
from shardmill.base.faults import raise_if_machine_fault
from shardmill.formats.foreign.checks import require_size
from shardmill.storage.files import Source
from shardmill.storage.folder import Folder


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only plain data is allowed")


def _load(data: bytes, where: str) -> Any:
    """Unpickle one value, which must fill `data` exactly."""
    stream = io.BytesIO(data)
    try:
        value = _PlainUnpickler(stream).load()
    except Exception as error:  # a damaged pickle raises many types
        raise_if_machine_fault(error)
        raise DataError(f"{where} cannot be read: {error}.") from None
    if stream.tell() != len(data):
        raise DataError(f"{where} ends {len(data) - stream.tell():,} bytes before its index says.")
    return value


@dataclass
class DataFile:
    """One `data-*.bin` file of a store, or some consecutive records of it."""

    source: Source
    offsets: Array  # the byte at which each record starts, and the one at which the last stops

    def records(self) -> Iterator[Any]:
        with self.source.open() as file:
            file.seek(int(self.offsets[0]))
            for start, stop in pairwise(self.offsets.tolist()):
                yield _load(file.read(stop - start), f"The record at byte {start:,} of {self.source.url}")


def open_store(folder: Folder) -> list[DataFile]:
    """Read a store's index, and check it against the sizes of the data files."""
    source = Source.at(folder / "data.idx")
    index = _load(source.read(0, source.size), source.url)
    try:
        offsets, starts = np.array(index["idx"], np.int64), [int(start) for start in index["shard_offset"]]
        agrees = (
            len(starts) == index["n_shard"]
            and len(offsets) == len(index["length"]) + 1
            and offsets[0] == starts[0] == 0
            and (np.diff(offsets) > 0).all()
            and np.isin(starts, offsets).all()
            and starts == sorted(starts)
        )
    except (KeyError, TypeError, ValueError, IndexError, OverflowError):
        agrees = False
    if not agrees:
        raise DataError(f"{source.url} is damaged: its idx, length, n_shard and shard_offset are missing or disagree.")
    files = []
    for number, (start, stop) in enumerate(pairwise([*starts, int(offsets[-1])])):
        data = Source.at(folder / f"data-{number:05d}.bin")
        require_size(data, stop - start, source.url)
        files.append(DataFile(data, offsets[offsets.searchsorted(start) : offsets.searchsorted(stop) + 1] - start))
    return files
