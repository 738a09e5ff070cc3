"""From a loader's arguments to its order, its rank's share of each batch, and what it reads ahead."""

from collections.abc import Iterator, Sized
from dataclasses import dataclass
from typing import Any, Self

from shardmill.base.arrays import Array
from shardmill.base.errors import require
from shardmill.loaders.arguments import whole_number, whole_number_or_none
from shardmill.loaders.datasets.base import cache_of, parts_of
from shardmill.loaders.images.aspect_buckets import AspectBuckets, AspectOrder
from shardmill.loaders.images.tar_images import TarImages
from shardmill.loaders.mixing.base import Blend, BlendOrder, refuse_to_shuffle_blends_in
from shardmill.loaders.mixing.mixture import Mixture, MixtureOrder
from shardmill.loaders.mixing.schedule import Schedule, ScheduleOrder
from shardmill.loaders.orders.blocks import BlockWindow
from shardmill.loaders.orders.buckets import BucketOrder, LengthBuckets
from shardmill.loaders.orders.order import Order, SampleOrder, WindowOrder
from shardmill.loaders.orders.ranks import Rank
from shardmill.loaders.packing.packed import Packed
from shardmill.loaders.prefetch import ReadAhead, Step

Buckets = LengthBuckets | AspectBuckets
_BLOCKS_IN_ORDER = 8


@dataclass(frozen=True, kw_only=True)
class Ordering:
    """The arguments that decide a run's batches."""

    batches: int | Buckets
    seed: int
    shuffle: bool
    block_size: int | None
    block_window: int | None
    evaluate: bool

    @classmethod
    def of(
        cls,
        batches: int | Buckets,
        seed: int,
        shuffle: bool,
        block_size: int | None,
        block_window: int | None,
        evaluate: bool = False,
    ) -> Self:
        """From the arguments as a user gives them."""
        require(block_window is None or block_size, "block_window needs a block_size.")
        return cls(
            batches=batches if isinstance(batches, Buckets) else whole_number("global_batch_size", batches),
            seed=int(seed),
            shuffle=bool(shuffle),
            block_size=whole_number_or_none("block_size", block_size),
            block_window=whole_number_or_none("block_window", block_window),
            evaluate=evaluate,
        )

    def arranged(self, dataset: Any) -> Any:
        """Images are given their buckets' shapes. A blend shuffles its sources itself, so it is given the window."""
        if isinstance(self.batches, AspectBuckets):
            require(
                isinstance(dataset, TarImages) and dataset.has_the_rows_of(self.batches.images) and not self.block_size,
                "AspectBuckets need the images that they were made from, and no block_size.",
            )
            return dataset.in_shapes(self.batches.shapes)
        if (window := self._window_for(dataset)) is None:
            return dataset
        for source in dataset.datasets if isinstance(dataset, Blend) else [dataset]:
            for part in parts_of(source):
                if isinstance(part, Packed):
                    part.expect_blocks(window.blocks)
        if not isinstance(dataset, Blend):
            return dataset
        return dataset.in_window(window, 0 if isinstance(dataset, Schedule) else self.seed)

    def order_of(self, dataset: Sized) -> Order:
        if self.shuffle and not isinstance(dataset, Blend):
            refuse_to_shuffle_blends_in(dataset)
        if isinstance(self.batches, LengthBuckets):
            require(not isinstance(dataset, Schedule), "A schedule takes no buckets.")
            if not self.evaluate:
                refuse_to_shuffle_blends_in(dataset)
            require(
                len(self.batches.lengths) == len(dataset) and self.block_size is None,
                "Buckets need the dataset's lengths, and no block_size.",
            )
            order: Order = BucketOrder(
                buckets=self.batches, seed=self.seed, shuffle=self.shuffle, keep_partial=self.evaluate
            )
        elif isinstance(self.batches, AspectBuckets):
            order = AspectOrder(buckets=self.batches, seed=self.seed, shuffle=self.shuffle, keep_partial=self.evaluate)
        else:
            order = self._sample_order_of(dataset, self.batches)
        require(
            self.evaluate or order.steps_left(0),
            f"The dataset's {len(dataset):,} samples do not fill one global batch.",
        )
        return order

    def read_ahead_for(self, dataset: Any, order: Order, rank: Rank, steps_with_workers: int) -> ReadAhead | None:
        if not ((cache := cache_of(dataset)) and len(dataset)):
            return None
        batch_size = max(len(dataset) // order.steps_left(0), 1)
        is_shuffled = self.shuffle or isinstance(dataset, Blend) or isinstance(self.batches, Buckets)
        if window := self._window_for(dataset):
            block_size, blocks = window.block_size, window.blocks
        elif isinstance(dataset, Blend):  # without a window, each source is shuffled in full
            block_size, blocks = 1, 1
        elif is_shuffled:
            block_size, blocks = self.block_size or 1, 1
        elif self.block_size and rank.world_size == 1:
            block_size, blocks = self.block_size, min(self.block_window or 1, _BLOCKS_IN_ORDER)
        else:  # a rank's samples lie together only within a batch
            block_size, blocks = max(batch_size // rank.world_size, 1), 1
        read_ahead = ReadAhead(dataset, cache, block_size, blocks, batch_size)
        read_ahead.fit_to_the_cache(rank.world_size, steps_with_workers)
        read_ahead.warn_of_a_costly_order(is_shuffled)
        return read_ahead

    def _window_for(self, dataset: Any) -> BlockWindow | None:
        if self.block_size and self.block_window and (self.shuffle or isinstance(dataset, Blend)):
            return BlockWindow(self.block_size, self.block_window)
        return None

    def _sample_order_of(self, dataset: Sized, batch_size: int) -> SampleOrder:
        window = self._window_for(dataset)
        common: dict[str, Any] = {
            "size": len(dataset),
            "batch_size": batch_size,
            "seed": self.seed,
            "keep_partial": self.evaluate,
        }
        if isinstance(dataset, Schedule):
            require(window or not self.block_size, "A schedule takes block_size only with block_window.")
            if self.evaluate:  # which may be done again and again
                return BlendOrder(**common, blend=dataset)
            return ScheduleOrder(**common, blend=dataset)
        if window and isinstance(dataset, Blend):
            return BlendOrder(**common, blend=dataset)
        common |= {"shuffle": self.shuffle, "block_size": self.block_size}
        if window:
            return WindowOrder(**common, window=window)
        if self.shuffle and isinstance(dataset, Mixture):
            return MixtureOrder(**common, mixture=dataset)
        return SampleOrder(**common)


_ONE_PASS = "The schedule is over, and has no second epoch. To go on, make its last stage longer or add one."


@dataclass
class _Steps:
    order: Order
    rank: Rank
    epoch: int = 0
    position: int = 0
    read_ahead: ReadAhead | None = None

    def __iter__(self) -> Iterator[tuple[int, Array]]:
        epoch, batches = self.epoch, self.order.batches(self.epoch, self.position)
        steps = (Step(epoch, share, batch) for batch, _ in batches if len(share := self.rank.share(batch)))
        return ((epoch, step.share) for step in (self.read_ahead.paced(steps) if self.read_ahead else steps))
