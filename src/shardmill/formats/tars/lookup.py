"""Finding an index's samples by the hashes of their keys.

The look-up is one table of hashes and rows, made of sorted runs. The first `index` command writes one run and each
append adds another, so nothing is written twice, and a search bisects each run. A shard's `first_row` is the first
sample of its run. The look-up has one entry for each sample, so that is also the entry at which the run begins.
"""

from bisect import bisect_left
from itertools import pairwise

import numpy as np

from shardmill.base.arrays import Array, expand_ranges
from shardmill.formats.table import INT64, Field, Schema, TableReader

KEY_HASH = Field("|S16")
LOOKUP: Schema = {"key_hash": KEY_HASH, "row": INT64}


def argsort_hashes(hashes: Array) -> Array:
    """A stable argsort of 16-byte hashes. Presorting them by their first 8 bytes makes it several times faster."""
    hashes = np.ascontiguousarray(hashes)
    order = np.argsort(hashes.view(">u8")[::2].astype(np.uint64), kind="stable")
    return np.asarray(order[np.argsort(hashes[order], kind="stable")])


class Lookup:
    """Searches the look-up table of an index."""

    def __init__(self, table: TableReader) -> None:
        self._hashes, self._rows = table.column("key_hash"), table.column("row")
        self._run_offsets = [*np.unique(table.bases).tolist(), len(table)]

    def rows_with(self, key_hash: bytes, limit: int) -> list[int]:
        """Up to `limit` rows whose key has this hash. Only a few values are read, which suits a remote index."""
        found: list[int] = []
        for start, stop in pairwise(self._run_offsets):
            at = bisect_left(self._hashes, key_hash, start, stop)
            while at < stop and len(found) < limit and self._hashes[at] == key_hash:
                found.append(int(self._rows[at]))
                at += 1
        return found

    def matches(self, wanted: Array) -> tuple[Array, Array]:
        """Join many hashes with the table, shard by shard. Gives each match's index in `wanted`, and its row."""
        order = argsort_hashes(wanted)
        in_order = wanted[order]
        indices, rows = [], []
        for start, stop in pairwise(self._hashes.offset_list):
            known = self._hashes.read(start, stop)
            low, high = in_order.searchsorted(known[0], "left"), in_order.searchsorted(known[-1], "right")
            first, after = (known.searchsorted(in_order[low:high], side) for side in ("left", "right"))
            indices.append(np.repeat(order[low:high], after - first))
            rows.append(self._rows.read(start, stop)[expand_ranges(first, after)])
        return np.concatenate(indices), np.concatenate(rows)
