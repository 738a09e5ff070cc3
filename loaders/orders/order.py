"""Which samples make each global batch: a pure function of seed, epoch and position."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import numpy as np

from shardmill.base.arrays import Array, groups, ranges
from shardmill.base.permutation import permute
from shardmill.loaders.orders.blocks import BlockWindow, blocks_at

_AHEAD = 1 << 13  # positions permuted at once


class Order(Protocol):
    @property
    def signature(self) -> dict[str, Any]:
        """All that a saved position depends on."""

    @property
    def smallest_batch(self) -> int: ...

    @property
    def batch_size(self) -> int:
        """How many positions a step takes."""

    @property
    def repeats(self) -> bool:
        """Whether another epoch follows the first."""

    def with_batch_size(self, size: int) -> "Order": ...

    def steps_left(self, position: int) -> int: ...

    def position_after(self, position: int, steps: int) -> int: ...

    def batches(self, epoch: int, position: int) -> Iterator[tuple[Array, int]]:
        """The rest of an epoch: each global batch, and the position after it."""


@dataclass(frozen=True, kw_only=True)
class BatchOrder:
    """What the orders of buckets share. Those decide the size of a batch themselves, so positions count batches."""

    seed: int
    shuffle: bool
    keep_partial: bool
    batch_size = 1
    repeats = True

    def with_batch_size(self, size: int) -> Self:
        return self

    def position_after(self, position: int, steps: int) -> int:
        return position + steps


@dataclass(frozen=True, kw_only=True)
class SampleOrder:
    """Positions count samples, so the batch size may change between runs."""

    size: int
    batch_size: int
    seed: int
    keep_partial: bool
    shuffle: bool = False
    block_size: int | None = None
    repeats = True

    @property
    def signature(self) -> dict[str, Any]:
        return {"seed": self.seed, "shuffle": self.shuffle, "block_size": self.block_size}

    @property
    def smallest_batch(self) -> int:
        return self.batch_size

    def steps_left(self, position: int) -> int:
        whole_batches, left_over = divmod(max(self.size - position, 0), self.batch_size)
        return whole_batches + 1 if self.keep_partial and left_over else whole_batches

    def with_batch_size(self, size: int) -> "SampleOrder":
        return replace(self, batch_size=size)

    def position_after(self, position: int, steps: int) -> int:
        return min(position + steps * self.batch_size, self.size)

    def batches(self, epoch: int, position: int) -> Iterator[tuple[Array, int]]:
        end = self.position_after(position, self.steps_left(position))
        for first, stop in ranges(position, end, (_AHEAD // self.batch_size + 1) * self.batch_size):
            positions = np.arange(first, stop)
            samples, seats = self.samples(positions, epoch), self.seats(positions, epoch)
            for low, high in ranges(0, len(samples), self.batch_size):
                batch = samples[low:high]
                yield batch if seats is None else batch[np.argsort(seats[low:high], kind="stable")], first + high

    def samples(self, positions: Array, epoch: int) -> Array:
        if not self.shuffle:
            return positions
        if self.block_size is None:
            return permute(positions, self.size, "order", self.seed, epoch)
        blocks, offsets = blocks_at(positions, self.size, self.block_size, self.seed, epoch)
        for block, places in groups(blocks):
            size = min(self.block_size, self.size - block * self.block_size)
            offsets[places] = permute(offsets[places], size, "block", self.seed, epoch, block)
        return np.asarray(blocks * self.block_size + offsets)

    def seats(self, positions: Array, epoch: int) -> Array | None:
        """Numbers by which each batch is sorted, if it is."""
        return None


@dataclass(frozen=True, kw_only=True)
class WindowOrder(SampleOrder):
    window: BlockWindow

    @property
    def signature(self) -> dict[str, Any]:
        return super().signature | self.window.signature

    def samples(self, positions: Array, epoch: int) -> Array:
        return self.window.rows_at(positions, self.size, self.seed, epoch)

    def seats(self, positions: Array, epoch: int) -> Array:
        return self.window.seats(positions, self.size)
