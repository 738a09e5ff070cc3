"""`npy`: `train.npy` and `val.npy`, each one flat array of ids. `open_array` reads any user's `.npy` file."""

import math
from typing import Any

import numpy as np

from shardmill.base.errors import DataError
from shardmill.base.faults import raise_if_machine_fault
from shardmill.formats.foreign.checks import require_size
from shardmill.formats.table.column import Segment
from shardmill.storage.files import Source

_FORMAT: Any = np.lib.format  # it has types only from NumPy 2.4


def open_array(source: Source, dimensions: int, kinds: str = "iu", or_more: bool = False) -> Segment:
    """Open a `.npy` file as a segment whose values are the array's rows. Only the header is read.

    The array must have so many `dimensions`, or with `or_more` at least so many, and a `dtype.kind` among `kinds`.
    """
    try:
        with source.open(block_size=1 << 16) as file:
            first_version = _FORMAT.read_magic(file) == (1, 0)
            read_header = _FORMAT.read_array_header_1_0 if first_version else _FORMAT.read_array_header_2_0
            (shape, is_fortran_order, dtype), offset = read_header(file), file.tell()
    except DataError:
        raise
    except Exception as error:  # the header's parser raises many types
        raise_if_machine_fault(error)
        raise DataError(f"{source.url} is no .npy file: {error}") from None
    if or_more:
        dimensions = max(dimensions, len(shape))
    if len(shape) != dimensions or dtype.kind not in kinds or (is_fortran_order and dimensions > 1) or 0 in shape[1:]:
        order = " in Fortran order" if is_fortran_order else ""
        raise DataError(
            f"{source.url} holds {dtype} of shape {shape}{order}. "
            f"It must be {dimensions}-dimensional, of {'integers' if kinds == 'iu' else 'numbers'}, in C order."
        )
    require_size(source, offset + math.prod(shape) * dtype.itemsize, "its header")
    return Segment(source, (dtype, shape[1:]) if dimensions > 1 else dtype, offset, shape[0])
