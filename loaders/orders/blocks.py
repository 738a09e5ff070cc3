"""A shuffle that reads neighbouring samples at about the same time, and still mixes every batch.

The dataset is cut into blocks, which are shuffled, each within itself too, and laid end to end. That row is cut into
lanes of equal length, as many as the window has blocks, and positions take from the lanes in turn. So each lane has one
block open, and the lanes move on to their next blocks at different times.

Which samples make a batch is thus independent of how it is divided. Within the batch they are seated by their lanes, so
a lane keeps its place from one batch to the next, and its blocks go to the same rank in a world of any size.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from shardmill.base.arrays import Array
from shardmill.base.permutation import derive_keys, mix, permute

_REVERSED_BYTES = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], np.uint8)


def blocks_at(positions: Array, size: int, block_size: int, *labels: int | str) -> tuple[Array, Array]:
    """Each position's block and offset. Whole blocks are permuted, and the short last one goes in anywhere."""
    whole, short = divmod(size, block_size)
    short_start = int(derive_keys(1, "short block", *labels)[0]) % (whole + 1) * block_size
    in_short = (short_start <= positions) & (positions < short_start + short)
    slots, offsets = np.divmod(positions - short * (positions >= short_start + short), block_size)
    blocks = np.full(len(positions), whole)
    blocks[~in_short] = permute(slots[~in_short], whole, "blocks", *labels)
    return blocks, offsets


@dataclass(frozen=True)
class BlockWindow:
    block_size: int
    blocks: int

    @property
    def signature(self) -> dict[str, Any]:
        return {"block_size": self.block_size, "block_window": self.blocks}

    def lanes_in(self, size: int) -> int:
        return min(self.blocks, -(-size // self.block_size))

    def rows_at(self, positions: Array, size: int, *labels: int | str) -> Array:
        blocks, offsets = blocks_at(self._places_in_the_row(positions, size), size, self.block_size, *labels)
        whole, short = divmod(size, self.block_size)
        for places, length in ((blocks < whole, self.block_size), (blocks == whole, short)):
            if places.any():
                offsets[places] = _shuffled_within(blocks[places], offsets[places], length, *labels)
        return np.asarray(blocks * self.block_size + offsets)

    def seats(self, positions: Array, size: int, source: int | str = "") -> Array:
        """Numbers by which to sort a batch. With its bits reversed, any run of lanes is spread evenly over them."""
        lanes = (positions % self.lanes_in(size)).astype("<u8")
        reversed_bits = _REVERSED_BYTES[lanes.view(np.uint8)].view(">u8")
        return np.asarray(reversed_bits + derive_keys(1, "seats", source)[0])

    def _places_in_the_row(self, positions: Array, size: int) -> Array:
        count = self.lanes_in(size)
        rounds, lanes = np.divmod(positions, count)
        each, longer = divmod(size, count)  # the first `longer` lanes have one more
        starts, lengths = lanes * each + np.minimum(lanes, longer), each + (lanes < longer)
        # Each lane begins at another depth in a block, and ends with what it passed over. Else all could need their
        # next blocks at once.
        passed_over = (lanes * self.block_size // count - starts) % self.block_size
        return np.asarray(starts + (passed_over + rounds) % lengths)


def _shuffled_within(blocks: Array, offsets: Array, length: int, *labels: int | str) -> Array:
    """One permutation serves all blocks. Each turns it by amounts of its own, before and after."""
    before, after = (
        (mix(blocks, key) % np.uint64(length)).astype(np.int64) for key in derive_keys(2, "turns", *labels)
    )
    return np.asarray((permute((offsets + before) % length, length, "block", *labels) + after) % length)
