"""`steps`: padded fine-tuning ids, with each example's first trained position and its length."""

import json
import os
from dataclasses import dataclass

import numpy as np

from shardmill.base.arrays import Array
from shardmill.base.errors import DataError
from shardmill.base.faults import raise_if_machine_fault
from shardmill.formats.foreign.npy import open_array
from shardmill.formats.table.column import Segment
from shardmill.storage.files import Source
from shardmill.storage.folder import Folder
from shardmill.storage.location import Location

SPECIAL_TOKENS = "special_tokens.json"
ARRAYS = ("ids", "mask_start", "len")


def read_special_tokens(path: Location) -> dict[str, int]:
    """Names and ids from a `special_tokens.json`, or from the folder that holds one."""
    file = os.path.join(path, SPECIAL_TOKENS) if os.path.isdir(path) else path
    try:
        with open(file, "rb") as stream:
            tokens = json.load(stream)
    except (OSError, ValueError) as error:
        raise_if_machine_fault(error)
        raise DataError(f"{file} cannot be read: {error}") from None
    if not isinstance(tokens, dict) or not all(type(id_) is int and id_ >= 0 for id_ in tokens.values()):
        raise DataError(f"{file} must map names to ids.")
    return tokens


def trained_range(mask: Array) -> tuple[int, int] | None:
    """The first trained position and the one after the last, or None unless they are one stretch."""
    trained = np.flatnonzero(mask)
    if not len(trained):
        return None
    start, stop = int(trained[0]), int(trained[-1]) + 1
    return (start, stop) if stop - start == len(trained) else None


@dataclass
class Steps:
    ids: Segment
    mask_starts: Segment
    lengths: Segment

    def read(self, start: int, stop: int) -> tuple[Array, Array, Array]:
        ids, starts, lengths = (array.read(start, stop) for array in (self.ids, self.mask_starts, self.lengths))
        starts, lengths = starts.astype(np.int64), lengths.astype(np.int64)
        for values, array in ((lengths, self.lengths), (starts, self.mask_starts)):
            if (wrong := (values < 0) | (values > ids.shape[1])).any():
                row = start + wrong.argmax()
                raise DataError(f"{array.source.url}: row {row:,} lies outside 0 to {ids.shape[1]:,}.")
        return ids, starts, lengths


def open_split(folder: Folder, split: str) -> Steps:
    ids, mask_starts, lengths = (
        open_array(Source.at(folder / f"{split}_{name}.npy"), dimensions=2 if name == "ids" else 1) for name in ARRAYS
    )
    for array in (mask_starts, lengths):
        if array.count != ids.count:
            raise DataError(f"{array.source.url} has {array.count:,} rows, and {ids.source.url} has {ids.count:,}.")
    return Steps(ids, mask_starts, lengths)
