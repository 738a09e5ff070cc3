"""`npy`: `train.npy` and `val.npy`, each one flat array of ids. Also any `.npy` file, as a segment."""

import math
from typing import Any

import numpy as np

from shardmill.base.errors import DataError
from shardmill.base.faults import raise_if_machine_fault
from shardmill.formats.table.column import Segment
from shardmill.storage.files import Source

_FORMAT: Any = np.lib.format  # it has types only from NumPy 2.4


def open_array(source: Source, dimensions: int, kinds: str = "iu", or_more: bool = False) -> Segment:
    """An array of that many dimensions and NumPy kinds, with one value for each of its rows."""
    try:
        with source.open(block_size=1 << 16) as file:
            first_version = _FORMAT.read_magic(file) == (1, 0)
            read_header = _FORMAT.read_array_header_1_0 if first_version else _FORMAT.read_array_header_2_0
            (shape, by_column, dtype), offset = read_header(file), file.tell()
    except DataError:
        raise
    except Exception as error:  # the header's parser raises many types
        raise_if_machine_fault(error)
        raise DataError(f"{source.url} is no .npy file: {error}") from None
    if or_more:
        dimensions = max(dimensions, len(shape))
    if len(shape) != dimensions or dtype.kind not in kinds or (by_column and dimensions > 1) or 0 in shape[1:]:
        order = " in Fortran order" if by_column else ""
        raise DataError(
            f"{source.url} holds {dtype} of shape {shape}{order}. "
            f"It must be {dimensions}-dimensional, of {'integers' if kinds == 'iu' else 'numbers'}, in C order."
        )
    if (expected := offset + math.prod(shape) * dtype.itemsize) != source.size:
        raise DataError(
            f"{source.url} has {source.size:,} bytes, and its header calls for {expected:,}: it is cut or damaged."
        )
    return Segment(source, (dtype, shape[1:]) if dimensions > 1 else dtype, offset, shape[0])
