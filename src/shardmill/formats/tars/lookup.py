"""Finding an index's samples by their keys' hashes.

The look-up is one table of hashes and rows, made of sorted runs. The first command writes one run and each append adds
another, so nothing is written twice. Each shard names the first sample of its run, which is also where the run begins.
"""

from bisect import bisect_left
from functools import cached_property
from itertools import pairwise

import numpy as np

from shardmill.base.arrays import Array, Lazy, spread
from shardmill.formats.table import INT64, Field, Schema, TableReader
from shardmill.formats.table.column import Column

KEY_HASH = Field("|S16")
LOOKUP: Schema = {"key_hash": KEY_HASH, "row": INT64}


def order_of_hashes(hashes: Array) -> Array:
    """A stable argsort. Sorting by the first half first is several times faster than by the bytes alone."""
    hashes = np.ascontiguousarray(hashes)
    order = np.argsort(hashes.view(">u8")[::2].astype(np.uint64), kind="stable")
    return np.asarray(order[np.argsort(hashes[order], kind="stable")])


class Lookup(Lazy):
    def __init__(self, table: TableReader) -> None:
        self._table = table

    @cached_property
    def _columns(self) -> tuple[Column, Column]:
        return self._table.column("key_hash"), self._table.column("row")

    def rows_with(self, key_hash: bytes, most: int) -> list[int]:
        """For one hash. It reads a few values, so it suits a remote index too."""
        hashes, rows = self._columns
        found: list[int] = []
        run_starts = np.unique(self._table.shards["first_row"]).tolist()
        for start, stop in pairwise([*run_starts, len(hashes)]):
            at = bisect_left(hashes, key_hash, start, stop)
            while at < stop and len(found) < most and hashes[at] == key_hash:
                found.append(int(rows[at]))
                at += 1
        return found

    def matches(self, wanted: Array) -> tuple[Array, Array]:
        """For many hashes: each pair of a place in `wanted` and a row that has its hash."""
        hashes, rows = self._columns
        order = order_of_hashes(wanted)
        in_order = wanted[order]
        places, found = [], []
        for start, stop in pairwise(hashes.offset_list):
            known = hashes.read(start, stop)
            low, high = in_order.searchsorted(known[0], "left"), in_order.searchsorted(known[-1], "right")
            first, after = (known.searchsorted(in_order[low:high], side) for side in ("left", "right"))
            places.append(np.repeat(order[low:high], after - first))
            found.append(rows.read(start, stop)[spread(first, after)])
        return np.concatenate(places), np.concatenate(found)
