"""The loader's order as a plain sampler."""

from collections.abc import Iterator, Sized

import numpy as np
from torch.utils.data import Sampler

from shardmill.base.errors import require
from shardmill.loaders.arguments import whole_number
from shardmill.loaders.datasets.base import (
    MapDataset,
    parts_of,
    require_alike_parts,
)
from shardmill.loaders.mixing.base import Blend
from shardmill.loaders.orders.ranks import Rank
from shardmill.loaders.plan import _ONE_PASS, Buckets, Ordering, _Steps


class ResumableSampler(Sampler[int]):
    """`ResumableLoader`'s order as a plain sampler, for frameworks that build their own DataLoader.

    `batch_size` is this rank's share of a global batch. Where the framework divides batches among ranks itself, as
    Accelerate and the Hugging Face Trainer do, pass `rank=0, world_size=1`: see docs/loaders.md.
    """

    def __init__(
        self,
        dataset: Sized,
        global_batch_size: int,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        *,
        shuffle: bool = True,
        block_size: int | None = None,
        block_window: int | None = None,
        allow_mixed_formats: bool = False,
    ) -> None:
        if not allow_mixed_formats:
            require_alike_parts(dataset)
        require(
            not (block_window and isinstance(dataset, Blend)),
            "block_window on a schedule or a mixture needs a ResumableLoader.",
        )
        require(not isinstance(global_batch_size, Buckets), "Buckets need a ResumableLoader.")
        self._dataset, self._rank = dataset, Rank(rank, world_size)
        ordering = Ordering.of(global_batch_size, seed, shuffle, block_size, block_window)
        self._order = ordering.order_of(dataset)
        self._read_ahead = ordering.read_ahead_for(dataset, self._order, self._rank, steps_with_workers=0)
        self.batch_size = len(self._rank.share(np.arange(self._order.batch_size)))
        require(
            self._order.batch_size >= self._rank.world_size, "The global batch is smaller than the number of ranks."
        )
        self.epoch = self._resumed_epoch = self._resumed_step = 0
        self._finished_epoch: int | None = None  # unless `set_epoch` has been called since

    def __len__(self) -> int:
        return self._order.steps_left(0) * self.batch_size

    def __iter__(self) -> Iterator[int]:
        self._rank.require_unchanged()
        if self._finished_epoch == self.epoch:
            self.set_epoch(self.epoch + 1)
        require(self._order.repeats or not self.epoch, _ONE_PASS)
        require(
            self.epoch >= self._resumed_epoch,
            f"The sampler was resumed in epoch {self._resumed_epoch}, and has since been set to epoch {self.epoch}, "
            "which is done. If a framework counts the epochs, as a DataLoader that Accelerate has prepared does, call "
            "its set_epoch with the sampler's epoch after resume_at. To begin again, call resume_at(0).",
        )
        epoch = self.epoch
        position = self._resumed_step * self._order.batch_size if epoch == self._resumed_epoch else 0
        for _, share in _Steps(self._order, self._rank, epoch, position, self._read_ahead):
            yield from share.tolist()
        self._finished_epoch = epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. Without a call, a whole pass is followed by the next epoch."""
        self.epoch, self._finished_epoch = whole_number("epoch", epoch, least=0), None
        for part in parts_of(self._dataset):
            if isinstance(part, MapDataset):
                part.set_epoch(self.epoch)

    def resume_at(self, step: int) -> None:
        """Go on after `step` global batches, counted from the start of training."""
        steps_done = whole_number("step", step, least=0)
        self._resumed_epoch, self._resumed_step = divmod(steps_done, self._order.steps_left(0))
        self.set_epoch(self._resumed_epoch)
