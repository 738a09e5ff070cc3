"""Finding the rows that a dataset of images had before its index or its banks grew, among today's rows.

They are mostly the first ones. But a row that was dropped for lack of its sample or of a vector may be complete now,
and a selection deals its repeats anew.
"""

from collections.abc import Sequence

import numpy as np

from shardmill.base.arrays import Array, first_indices, ranges
from shardmill.formats.rows.earlier import EarlierSplit
from shardmill.loaders.images.bank_reader import BankReader
from shardmill.loaders.images.rows import ImageRows

_BLOCK_ROWS = 1 << 18


def earlier_rows(
    rows: ImageRows, split: EarlierSplit, banks: Sequence[BankReader], vectors: Sequence[int], size: int | None
) -> Array | range:
    """Today's number of each earlier row. `vectors` has each bank's size then, and `size` is the dataset's if known."""
    if not split.is_a_prefix:
        numbers = _rows_of_samples(rows, split.stored_rows(np.arange(len(split))))
    elif (count := rows.count_among(len(split), vectors)) == size:
        return range(count)
    else:
        numbers = np.arange(count)
    samples, was_complete = np.empty_like(numbers), np.ones(len(numbers), bool)
    for block in (slice(*bounds) for bounds in ranges(0, len(numbers), _BLOCK_ROWS)):
        samples[block], _, members = rows.locate(numbers[block])
        for bank, count in zip(banks, vectors, strict=True):
            was_complete[block] &= bank.rows_of(members) < count
    if not split.selection:
        was_complete &= samples < len(split)
    if size is not None and banks and was_complete.sum() > size:  # a bank had not been linked to the latest tars yet
        was_complete &= samples < np.sort(samples[was_complete])[size]
    numbers = numbers[was_complete]
    return range(len(numbers)) if np.array_equal(numbers, np.arange(len(numbers))) else numbers


def _rows_of_samples(rows: ImageRows, samples: Array) -> Array:
    """A row for each of these samples that has one."""
    blocks = ranges(0, len(rows), _BLOCK_ROWS)
    held = np.concatenate([rows.locate(np.arange(*block))[0] for block in blocks])
    return first_indices(held, samples[np.isin(samples, held)])
