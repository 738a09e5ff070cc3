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
    """Read the `special_tokens.json` of a `steps` export, which maps each special token to its id.

    `path` is that file, or the folder that holds it.
    """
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
    """The start and stop of a loss mask's trained positions. None unless there are some, and they are contiguous."""
    trained = np.flatnonzero(mask)
    is_contiguous = len(trained) > 0 and trained[-1] + 1 - trained[0] == len(trained)
    return (int(trained[0]), int(trained[-1]) + 1) if is_contiguous else None


@dataclass
class StepsArrays:
    """The three arrays of one split, opened by `open_split`."""

    ids: Segment
    mask_starts: Segment
    lengths: Segment

    def read(self, start: int, stop: int) -> tuple[Array, Array, Array]:
        """The padded ids, mask starts and lengths of a range of examples. Raises for a position outside its row."""
        ids, starts, lengths = (array.read(start, stop) for array in (self.ids, self.mask_starts, self.lengths))
        starts, lengths = starts.astype(np.int64), lengths.astype(np.int64)
        for values, array in ((lengths, self.lengths), (starts, self.mask_starts)):
            if (wrong := (values < 0) | (values > ids.shape[1])).any():
                row = start + wrong.argmax()
                raise DataError(f"{array.source.url}: row {row:,} lies outside 0 to {ids.shape[1]:,}.")
        return ids, starts, lengths


def open_split(folder: Folder, split: str) -> StepsArrays:
    """Open the three `.npy` files of a split, which must have the same number of rows."""
    ids, mask_starts, lengths = (
        open_array(Source.at(folder / f"{split}_{name}.npy"), dimensions=2 if name == "ids" else 1) for name in ARRAYS
    )
    for array in (mask_starts, lengths):
        if array.count != ids.count:
            raise DataError(f"{array.source.url} has {array.count:,} rows, and {ids.source.url} has {ids.count:,}.")
    return StepsArrays(ids, mask_starts, lengths)
