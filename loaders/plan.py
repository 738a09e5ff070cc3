"""The set-up that `ResumableLoader` and `ResumableSampler` share: from their arguments to one rank's indices."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from shardmill.base.arrays import Array
from shardmill.base.errors import require
from shardmill.loaders.datasets.composite import adapted, require_alike_parts
from shardmill.loaders.orders.order import Order, OrderOptions
from shardmill.loaders.orders.ranks import Rank
from shardmill.loaders.prefetch import Prefetcher, Step

NO_SECOND_EPOCH = "The schedule is over, and has no second epoch. To go on, make its last stage longer or add one."


@dataclass
class RankPlan:
    """One rank's share of an order. Iterating gives each step's epoch and indices, from `epoch` and `position` on."""

    order: Order
    rank: Rank
    epoch: int = 0
    position: int = 0
    prefetcher: Prefetcher | None = None  # for remote data

    @classmethod
    def of(cls, dataset: Any, options: OrderOptions, rank: Rank, allow_mixed_formats: bool) -> Self:
        """Ask the dataset for its order, and refuse one that would leave a rank without samples."""
        if not allow_mixed_formats:
            require_alike_parts(dataset)
        dataset = adapted(dataset)
        for each in dataset.walk():
            each.prepare_for(options)
        require(
            not any(each.sets_batch_sizes for inner in dataset.inner_datasets for each in inner.walk()),
            "The stages of a schedule inside this dataset have batch sizes. Give the schedule itself to the loader.",
        )
        plan = cls(order := dataset.make_order(options), rank)
        if not options.evaluate:
            require(order.steps_left(0), f"The dataset's {len(dataset):,} samples do not fill one global batch.")
        plan.require_samples_for_each_rank(order.size)  # a resumed run may have left a stage of small batches behind
        return plan

    def require_samples_for_each_rank(self, position: int) -> None:
        smallest, ranks = self.order.smallest_batch(position), self.rank.world_size
        require(
            self.order.options.evaluate or smallest >= ranks,
            f"A global batch of {smallest} is too small for {ranks} ranks.",
        )

    def set_up_prefetching(self, steps_in_workers: int) -> None:
        """`steps_in_workers` is how many steps a DataLoader's workers hold at once."""
        is_remote = self.order.dataset.cache and self.order.size
        self.prefetcher = Prefetcher(self.order, self.rank, steps_in_workers) if is_remote else None

    def __iter__(self) -> Iterator[tuple[int, Array]]:
        epoch, batches = self.epoch, self.order.batches(self.epoch, self.position)
        steps = (Step(epoch, share, batch) for batch, _ in batches if len(share := self.rank.share(batch)))
        return ((epoch, step.share) for step in (self.prefetcher.when_cached(steps) if self.prefetcher else steps))
