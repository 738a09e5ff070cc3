"""The loader's order as a plain sampler."""

from collections.abc import Iterator, Sized
from dataclasses import replace

import numpy as np
from torch.utils.data import Sampler

from shardmill.base.errors import require
from shardmill.loaders.arguments import whole_number
from shardmill.loaders.datasets.base import MapDataset
from shardmill.loaders.datasets.composite import parts_of, unwrapped
from shardmill.loaders.orders.order import OrderOptions
from shardmill.loaders.orders.ranks import Group, Rank
from shardmill.loaders.plan import NO_SECOND_EPOCH, RankPlan


class ResumableSampler(Sampler[int]):
    """`ResumableLoader`'s order as a plain sampler, for frameworks that build their own DataLoader.

        sampler = ResumableSampler(dataset, global_batch_size=512)
        sampler.resume_at(steps_done)
        loader = DataLoader(dataset, batch_size=sampler.batch_size, sampler=sampler)

    The arguments mean what the loader's do. `batch_size` is this rank's share of a global batch. Where the framework
    divides batches among ranks itself, as Accelerate and the Hugging Face Trainer do, pass `rank=0, world_size=1`.
    """

    def __init__(
        self,
        dataset: Sized,
        global_batch_size: int,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        *,
        group: Group | None = None,
        shuffle: bool | None = None,
        block_size: int | None = None,
        block_window: int | None = None,
        allow_mixed_formats: bool = False,
    ) -> None:
        options = OrderOptions.of(global_batch_size, seed, shuffle, block_size, block_window)
        require(not options.buckets, "Buckets need a ResumableLoader.")
        self._plan = plan = RankPlan.of(dataset, options, Rank(rank, world_size, group), allow_mixed_formats)
        require(
            not (plan.order.dataset.sets_batch_sizes or getattr(dataset, "changes_shape", False)),
            "Stages with batch sizes, or with samples of different lengths, need a ResumableLoader.",
        )
        require(  # the caller's DataLoader reads the dataset itself, and not a copy that the order has made
            unwrapped(plan.order.dataset) is dataset, "block_window on a schedule or a mixture needs a ResumableLoader."
        )
        plan.set_up_prefetching(steps_in_workers=0)
        if plan.prefetcher:
            plan.prefetcher.warn_of_costs()
        self._parts = parts_of(dataset)
        self._our_parts = [part for part in self._parts if isinstance(part, MapDataset)]
        for part in self._our_parts:
            if part.runs_user_code:
                part.share_epoch()  # a user's code within it may read the epoch
        self.batch_size = len(plan.rank.share(np.arange(options.batch_size)))
        self.epoch = 0
        self._finished_epoch: int | None = None  # unless `set_epoch` has been called since

    def __len__(self) -> int:
        """This rank's samples in a whole epoch."""
        return self._plan.order.steps_left(0) * self.batch_size

    def __iter__(self) -> Iterator[int]:
        resumed = self._plan  # its epoch and position are those of `resume_at`
        resumed.rank.require_unchanged()
        self.set_epoch(self.epoch + 1 if self._finished_epoch == self.epoch else self.epoch)
        require(resumed.order.repeats or not self.epoch, NO_SECOND_EPOCH)
        require(
            self.epoch >= resumed.epoch,
            f"The sampler was resumed in epoch {resumed.epoch}, and has since been set to epoch {self.epoch}, "
            "which is done. If a framework counts the epochs, as a DataLoader that Accelerate has prepared does, call "
            "its set_epoch with the sampler's epoch after resume_at. To begin again, call resume_at(0).",
        )
        epoch = self.epoch
        for _, share in resumed if epoch == resumed.epoch else replace(resumed, epoch=epoch, position=0):
            for part in self._our_parts:
                part.set_epoch(epoch)  # another sampler of the same dataset may have changed it
            yield from share.tolist()
        self._finished_epoch = epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch, for the dataset too. Otherwise the next epoch follows each whole pass."""
        self.epoch, self._finished_epoch = whole_number("epoch", epoch, least=0), None
        for part in self._parts:
            if hasattr(part, "set_epoch"):
                part.set_epoch(self.epoch)

    def resume_at(self, step: int) -> None:
        """Go on after `step` global batches, counted from the start of training."""
        plan, steps_done = self._plan, whole_number("step", step, least=0)
        last = plan.order.steps_left(0)
        require(plan.order.repeats or steps_done <= last, f"The schedule ends at step {last:,}, before {steps_done:,}.")
        plan.epoch, plan.position = plan.order.advance(0, 0, steps_done)
        self.set_epoch(plan.epoch)
