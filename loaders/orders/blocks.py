"""A shuffle that reads neighbouring samples at about the same time, and still mixes every batch.

A full shuffle costs an object store one request for each sample. A shuffle of whole blocks is cheap, but fills a batch
from one block. A shuffle buffer mixes well, but cannot resume without being filled again.

Here the dataset is cut into blocks, which are shuffled, each within itself too, and laid end to end. That sequence is
cut into streams of equal length, as many as the window has blocks, and positions take from the streams round-robin. So
each stream has one block open, and the streams move on to their next blocks at different times.

Which samples make a batch is thus independent of how it is divided. Within the batch they are sorted by their streams,
so a stream keeps its place from one batch to the next, and its blocks go to the same rank in a world of any size.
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
    """A loader's `block_size` and `block_window`, and the shuffle that they make."""

    block_size: int
    blocks: int

    @property
    def signature(self) -> dict[str, Any]:
        return {"block_size": self.block_size, "block_window": self.blocks}

    def streams_in(self, size: int) -> int:
        return min(self.blocks, -(-size // self.block_size))

    def rows_at(self, positions: Array, size: int, *labels: int | str) -> Array:
        """The row at each position of a shuffle of `size` rows, which the labels seed."""
        blocks, offsets = blocks_at(self._places_in_the_sequence(positions, size), size, self.block_size, *labels)
        whole, short = divmod(size, self.block_size)
        for places, length in ((blocks < whole, self.block_size), (blocks == whole, short)):
            if places.any():
                offsets[places] = _shuffled_within(blocks[places], offsets[places], length, *labels)
        return np.asarray(blocks * self.block_size + offsets)

    def sort_keys(self, positions: Array, size: int, source: int | str = "") -> Array:
        """The keys by which to sort a batch: the streams' numbers, bit-reversed so that any run spreads evenly."""
        streams = (positions % self.streams_in(size)).astype("<u8")
        reversed_bits = _REVERSED_BYTES[streams.view(np.uint8)].view(">u8")
        return np.asarray(reversed_bits + derive_keys(1, "seats", source)[0])

    def _places_in_the_sequence(self, positions: Array, size: int) -> Array:
        count = self.streams_in(size)
        rounds, streams = np.divmod(positions, count)
        each, longer = divmod(size, count)  # the first `longer` streams have one more
        starts, lengths = streams * each + np.minimum(streams, longer), each + (streams < longer)
        # Each stream begins at another offset in a block, and ends with what it passed over. Otherwise all could need
        # their next blocks at once.
        passed_over = (streams * self.block_size // count - starts) % self.block_size
        return np.asarray(starts + (passed_over + rounds) % lengths)


def _shuffled_within(blocks: Array, offsets: Array, length: int, *labels: int | str) -> Array:
    """Shuffle each block by one shared permutation, with a rotation of the block's own before and after it."""
    before, after = (
        (mix(blocks, key) % np.uint64(length)).astype(np.int64) for key in derive_keys(2, "turns", *labels)
    )
    return np.asarray((permute((offsets + before) % length, length, "block", *labels) + after) % length)
