"""A hash of each stored row's text, by which jobs draw rows and break ties the same way on any cluster."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from xxhash import xxh3_64

from shardmill.base.arrays import Array
from shardmill.formats.dataset.kinds import SPLIT_HASH
from shardmill.formats.rows.splits import Split
from shardmill.formats.table.digest import hash_each
from shardmill.jobs.frame.shuffle import RowRange

_HASHED_VALUES, _HASHED_ROWS = 1 << 22, 1 << 16  # read at once


@dataclass(frozen=True)
class RowHashes:
    """The hash that decided each row's split. Where that is not stored, it is computed again as far as possible."""

    split: Split  # the hashes are those of its stored split
    of_ids: bool = False  # whether to hash the ids in place of the text, as version 2 did

    @property
    def read_content(self) -> bool:
        """Whether the hashes must be computed, which takes a pass over the rows' content."""
        if self.split.dataset.manifest.traits.is_index:
            return False
        return self.of_ids or SPLIT_HASH not in self.split.stored.table.columns

    def fetch(self, start: int, stop: int) -> Array:
        stored, traits = self.split.stored, self.split.dataset.manifest.traits
        if traits.is_index:
            return stored.column("key_hash").fetch(start, stop).view("<u8")[::2]  # half of each
        if not self.read_content:
            return stored.column(SPLIT_HASH).fetch(start, stop)
        return self._of_text(start, stop) if traits.has_ids and not self.of_ids else self._of_content(start, stop)

    def _of_content(self, start: int, stop: int) -> Array:
        content, hashes = self.split.stored_content, []
        for _, offsets in content.row_blocks(start, stop, _HASHED_VALUES, _HASHED_ROWS):
            # The beginning of a very long row will do.
            values = content.values.fetch(int(offsets[0]), int(min(offsets[-1], offsets[0] + _HASHED_VALUES)))
            hashes.append(
                hash_each(values[low:high].tobytes() for low, high in pairwise((offsets - offsets[0]).tolist()))
            )
        return np.concatenate(hashes)

    def _of_text(self, start: int, stop: int) -> Array:
        from shardmill.jobs.stored.tokens import RowPart, TokenReader  # it imports numba

        dataset = self.split.dataset
        part: RowPart = "untrained" if dataset.manifest.traits.has_masks else "all"
        batches = TokenReader(dataset, self.split.stored_name).batches(RowRange(start, stop, size=0))
        return np.fromiter((each.intdigest() for rows in batches for each in rows.hash_text(xxh3_64, part)), np.uint64)
