"""Which samples make each global batch: a pure function of seed, epoch and position.

A loader turns its arguments into `OrderOptions`, and asks the dataset for an `Order` under them. The order gives the
batches, tells the prefetcher which samples are read together, and says what a saved state must record. So a dataset
with an order of its own overrides `make_order`, and the loader needs to know nothing about it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from shardmill.base.arrays import Array, groups, ranges
from shardmill.base.errors import DataError, require
from shardmill.base.permutation import permute
from shardmill.formats.table.digest import hash_json
from shardmill.loaders.arguments import whole_number, whole_number_or_none
from shardmill.loaders.orders.blocks import BlockWindow, blocks_at
from shardmill.loaders.orders.saved import Extent, SavedOrder, Settings

_PERMUTED_AT_ONCE = 1 << 13  # positions
_MOST_BLOCKS_WITHOUT_A_SHUFFLE = 8  # that are worth prefetching at once


class Buckets:
    """What a loader takes in place of a batch size, to batch samples that are alike."""

    def make_order(self, dataset: Any, options: "OrderOptions") -> "Order":
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class OrderOptions:
    """The arguments of a loader that decide its batches."""

    batch_size: int  # how many positions a step takes. With buckets it is 1, since positions then count batches
    buckets: Buckets | None
    seed: int
    shuffle: bool
    block_size: int | None
    window: BlockWindow | None
    evaluate: bool  # whether each sample must be visited once, so that an epoch's last partial batch is kept

    @classmethod
    def of(
        cls,
        batches: int | Buckets,
        seed: int,
        shuffle: bool | None,
        block_size: int | None,
        block_window: int | None,
        evaluate: bool = False,
    ) -> Self:
        """Check the arguments as a user gives them, and fill in their defaults."""
        require(block_window is None or block_size, "block_window needs a block_size.")
        buckets = batches if isinstance(batches, Buckets) else None
        size = whole_number_or_none("block_size", block_size)
        blocks = whole_number_or_none("block_window", block_window)
        return cls(
            batch_size=1 if buckets else whole_number("global_batch_size", batches),
            buckets=buckets,
            seed=int(seed),
            shuffle=not evaluate if shuffle is None else bool(shuffle),
            block_size=size,
            window=BlockWindow(size, blocks) if size and blocks else None,
            evaluate=evaluate,
        )


class Locality(NamedTuple):
    """How far an order reads neighbouring rows together. The defaults describe a full shuffle."""

    block_size: int = 1  # rows that are worth fetching together
    open_blocks: int = 1  # of each source, that are in use at once
    is_shuffled: bool = True


class Draws(NamedTuple):
    """Where some samples come from: each one's source, its row there, and how often that source was used up before."""

    sources: Array
    rows: Array
    epochs: Array

    @classmethod
    def from_one_source(cls, rows: Array, epoch: int) -> Self:
        return cls(np.zeros_like(rows), rows, np.full_like(rows, epoch))

    def grouped(self) -> Iterator[tuple[int, Array, int, Array]]:
        """Each source and epoch that occurs, as the source, its rows, the epoch, and their places among all."""
        for source, places in groups(self.sources):
            for epoch, within in groups(self.epochs[places]):
                yield source, self.rows[places[within]], epoch, places[within]


@dataclass(frozen=True)
class Order:
    """The global batches of a dataset. A subclass gives `signature`, `smallest_batch`, `steps_left` and `batches`.

    A position says how far an epoch has come. It counts batches, unless a subclass says otherwise.
    """

    dataset: Any  # the `MapDataset` that the indices refer to. It may be a changed copy of the one that made the order
    options: OrderOptions
    repeats = True  # whether another epoch follows the first

    @cached_property
    def size(self) -> int:
        return len(self.dataset)

    def smallest_batch(self, position: int) -> int:
        """The fewest samples in a global batch of training, from a position on."""
        raise NotImplementedError

    def require_a_batch_in_each_stage(self) -> None:
        """Raise if a part of the rest of the run would be left out whole. Call it once any state has been loaded."""

    def batch_size_at(self, position: int) -> int:
        """How many positions the step from there takes."""
        return self.options.batch_size

    def steps_left(self, position: int) -> int:
        raise NotImplementedError

    def batches(self, epoch: int, position: int) -> Iterator[tuple[Array, int]]:
        """The rest of an epoch: each global batch, and the position after it."""
        raise NotImplementedError

    def position_after(self, position: int, steps: int) -> int:
        return position + steps

    def advance(self, epoch: int, position: int, steps: int) -> tuple[int, int]:
        """The epoch and position so many steps later. An order that does not repeat stops at its end."""
        left = self.steps_left(position)
        if steps < left or not self.repeats:
            return epoch, self.position_after(position, min(steps, left))
        epochs, steps = divmod(steps - left, max(self.steps_left(0), 1))
        return epoch + 1 + epochs, self.position_after(0, steps)

    def with_batch_size(self, size: int) -> Self:
        """The order if every step took so many positions, as some earlier ones of the run did."""
        return (
            self if size == self.options.batch_size else replace(self, options=replace(self.options, batch_size=size))
        )

    # What the prefetcher asks.

    @property
    def sources(self) -> list[Any]:
        """The datasets within which `locality` holds."""
        return [self.dataset]

    @property
    def concurrent_sources(self) -> list[Any]:
        """The first of `sources`, without those that are others as they were before they grew."""
        return self.sources

    @property
    def samples_in_a_step(self) -> int:
        """The size of a global batch, by which to plan the cache."""
        return max(self.size // self.steps_left(0), 1)

    def draw(self, indices: Array, epoch: int) -> Draws:
        """Where these samples lie among `sources`."""
        return Draws.from_one_source(indices, epoch)

    def locality(self, world_size: int) -> Locality:
        return Locality()

    # What a loader's state records. Stored states hold these keys and values, so they cannot change.

    @property
    def signature(self) -> Settings:
        """The options that decide which samples lie at a position."""
        return {"seed": self.options.seed, "shuffle": self.options.shuffle}

    def describe(self) -> dict[str, Settings]:
        """What must be the same in a loader that goes on from a state: `dataset`, `order` and `details`."""
        return {"dataset": self.dataset.signature, "order": self.signature, "details": self.dataset.state_details}

    def history(self, position: int) -> Settings:
        """For a dataset of several sources, the other parts of a `SavedOrder`, which describe it up to a position."""
        return {}

    def require_history(self, saved: SavedOrder, position: int) -> None:
        """Raise unless this order could have come to a saved position, with that history."""
        if saved.growth and saved.growth.extent.size != self.dataset.extent.size:
            require_same_settings("dataset", {"the length": saved.growth.extent.size}, {"the length": self.size})
        if position > self.size:
            raise DataError(f"The loader state is damaged: its position, {position:,}, is beyond the dataset.")

    # Going on after the data has grown.

    @property
    def finishes_epochs_by_source(self) -> bool:
        """Whether each source has epochs of its own, so that `going_on_from` deals with growth."""
        return False

    def as_saved(self, saved: SavedOrder, position: int) -> Self:
        """The order as the loader had it that saved a state. That is this one unless the data has grown since."""
        then = self.dataset.as_saved(saved.growth, hash_json(saved.dataset))
        return self if then is self.dataset else self._on(then)

    def as_it_was(self, extent: Extent) -> Self | None:
        """The order when its dataset had that extent, or None unless the dataset has only grown since."""
        then = self.dataset.as_it_was(extent)
        return None if then is None else self._on(then)

    def going_on_from(self, as_saved: Self, epoch: int, position: int) -> Self:
        """This order, but with each source's begun epoch on the rows that it has in `as_saved`."""
        raise NotImplementedError

    def _on(self, earlier: Any) -> Self:
        """The same order on this dataset as it was earlier."""
        for each in earlier.walk():
            each.prepare_for(self.options)
        return replace(self, dataset=earlier)


def require_same_settings(subject: str, saved: Settings, own: Settings) -> None:
    for name in saved | own:
        if saved.get(name) != own.get(name):
            raise DataError(
                f"The state is for another {subject}: it has {name} {saved.get(name)!r}, and this loader has "
                f"{own.get(name)!r}."
            )


class SampleOrder(Order):
    """Batches of one size, shuffled in full, by blocks or not at all.

    Positions count samples, so the batch size may change between runs.
    """

    @property
    def signature(self) -> Settings:
        return super().signature | {"block_size": self.options.block_size}

    def smallest_batch(self, position: int) -> int:
        return self.options.batch_size

    def steps_left(self, position: int) -> int:
        return self._steps_between(position, self.size, self.options.batch_size)

    def position_after(self, position: int, steps: int) -> int:
        return min(position + steps * self.options.batch_size, self.size)

    def batches(self, epoch: int, position: int) -> Iterator[tuple[Array, int]]:
        return self._batches_between(position, self.size, self.options.batch_size, epoch)

    def _steps_between(self, start: int, end: int, batch_size: int) -> int:
        whole_batches, left_over = divmod(max(end - start, 0), batch_size)
        return whole_batches + 1 if self.options.evaluate and left_over else whole_batches

    def _batches_between(self, start: int, end: int, batch_size: int, epoch: int) -> Iterator[tuple[Array, int]]:
        end = min(start + self._steps_between(start, end, batch_size) * batch_size, end)
        for first, stop in ranges(start, end, (_PERMUTED_AT_ONCE // batch_size + 1) * batch_size):
            positions = np.arange(first, stop)
            samples, keys = self.samples(positions, epoch), self.sort_keys(positions, epoch)
            for low, high in ranges(0, len(samples), batch_size):
                batch = samples[low:high]
                yield batch if keys is None else batch[np.argsort(keys[low:high], kind="stable")], first + high

    def samples(self, positions: Array, epoch: int) -> Array:
        """The dataset's index at each of these positions."""
        seed, block_size = self.options.seed, self.options.block_size
        if not self.options.shuffle:
            return positions
        if block_size is None:
            return permute(positions, self.size, "order", seed, epoch)
        blocks, offsets = blocks_at(positions, self.size, block_size, seed, epoch)
        for block, places in groups(blocks):
            length = min(block_size, self.size - block * block_size)
            offsets[places] = permute(offsets[places], length, "block", seed, epoch, block)
        return np.asarray(blocks * block_size + offsets)

    def sort_keys(self, positions: Array, epoch: int) -> Array | None:
        """The keys by which the samples are sorted within each batch, or None to leave them as they are."""
        return None

    def locality(self, world_size: int) -> Locality:
        block_size, window = self.options.block_size, self.options.window
        if self.options.shuffle:
            return Locality(block_size or 1)
        if block_size and world_size == 1:
            return Locality(block_size, min(window.blocks if window else 1, _MOST_BLOCKS_WITHOUT_A_SHUFFLE), False)
        share_of_a_rank = self.size // self.steps_left(0) // world_size  # its samples lie together only within a batch
        return Locality(max(share_of_a_rank, 1), is_shuffled=False)


@dataclass(frozen=True)
class WindowOrder(SampleOrder):
    """A shuffle by blocks, in which each batch draws from a window of many."""

    window: BlockWindow

    @property
    def signature(self) -> Settings:
        return super().signature | self.window.signature

    def samples(self, positions: Array, epoch: int) -> Array:
        return self.window.rows_at(positions, self.size, self.options.seed, epoch)

    def sort_keys(self, positions: Array, epoch: int) -> Array:
        return self.window.sort_keys(positions, self.size)

    def locality(self, world_size: int) -> Locality:
        return Locality(self.window.block_size, self.window.blocks)
