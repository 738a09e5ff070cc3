"""One order for any number of ranks and workers, resumable at any step."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from shardmill.base.arrays import Array
from shardmill.base.errors import require
from shardmill.loaders.arguments import whole_number
from shardmill.loaders.datasets.base import (
    count_trained_in,
    parts_of,
    require_alike_parts,
    trace_of,
)
from shardmill.loaders.datasets.fetching import _Fetcher
from shardmill.loaders.datasets.traces import BatchTrace
from shardmill.loaders.earlier_states import images_as_released, packed_as_a_whole
from shardmill.loaders.mixing.base import Blend
from shardmill.loaders.mixing.mixture import MixtureOrder
from shardmill.loaders.mixing.schedule import Schedule
from shardmill.loaders.orders.order import Order
from shardmill.loaders.orders.ranks import Rank
from shardmill.loaders.plan import _ONE_PASS, Buckets, Ordering, _Steps
from shardmill.loaders.state import Progress, Run, checked_position, outline_of, state_of


def _substitutes(dataset: Any) -> bool:
    """Whether any dataset within it hands out another sample in place of a bad one."""
    for part in parts_of(dataset):
        if isinstance(part, Blend):
            if any(map(_substitutes, part.datasets)):
                return True
        elif getattr(part, "substitutes", False):
            return True
    return False


def _as_it_is(batch: Any) -> Any:
    return batch


class ResumableLoader:
    """A DataLoader whose ranks' batches, joined in rank order, are the same for any world size and worker count.

    Iterating gives the rest of the current epoch. Training drops an epoch's last partial batch. With
    `evaluate=True` each loop visits each sample exactly once, in order, so a rank may have one step fewer.

    `block_size` shuffles blocks of neighbouring samples, and `block_window` mixes so many of them at once: use both for
    remote data. With `seed_samples=True`, what a transform draws from `random`, NumPy and torch depends only on the
    seed, the epoch and the sample. `allow_mixed_formats` accepts a `ConcatDataset` whose parts were tokenized in
    different ways. Other options go to the DataLoader.
    """

    def __init__(
        self,
        dataset: Any,
        global_batch_size: int | Buckets,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        num_workers: int = 0,
        *,
        shuffle: bool | None = None,
        block_size: int | None = None,
        block_window: int | None = None,
        evaluate: bool = False,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        seed_samples: bool = False,
        allow_mixed_formats: bool = False,
        **options: Any,
    ) -> None:
        if not allow_mixed_formats:
            require_alike_parts(dataset)
        shuffle = not evaluate if shuffle is None else shuffle
        self._rank, self._evaluate = Rank(rank, world_size), evaluate
        self._ordering = Ordering.of(global_batch_size, seed, shuffle, block_size, block_window, evaluate)
        dataset = self._ordering.arranged(dataset)
        self._progress = Progress(self._ordering.order_of(dataset))
        require(
            evaluate or self._order.smallest_batch >= self._rank.world_size,
            f"A global batch of {self._order.smallest_batch} is too small for {self._rank.world_size} ranks.",
        )
        require(
            not (evaluate and _substitutes(dataset)),
            'evaluate=True visits each sample once, and bad_images="substitute" would count some several times and '
            "others never. Leave the bad images out with a selection, or with keys=.",
        )
        ours = options.keys() & {"batch_size", "sampler", "batch_sampler", "drop_last", "in_order"}
        require(not ours, f"ResumableLoader decides {sorted(ours)} itself.")
        # Without a generator of its own, each iteration would draw from the trainer's, and a resumed run would differ.
        options.setdefault("generator", torch.Generator().manual_seed(int(seed) % 2**40 * 2**20 + self._rank.rank))
        self._steps = _Steps(self._order, self._rank)
        self._loader_for = partial(
            DataLoader[Any],
            batch_size=None,
            sampler=self._steps,
            num_workers=whole_number("num_workers", num_workers, least=0),
            collate_fn=_as_it_is,
            **options,
        )
        self._given_dataset, self._collate_fn = dataset, collate_fn
        self._sample_seed = int(seed) if seed_samples else None
        self._outline = outline_of(dataset, self._order)
        self._run = Run.of(dataset, self._order)
        self._use(dataset)
        self._last_indices, self._last_epoch = np.empty(0, np.int64), 0  # of the global batch handed out last
        self._iteration = self._skips = 0
        self._restarts = False  # whether the next loop begins at sample 0, as an evaluation does after another loop
        self._has_ended = False  # whether a schedule has been iterated to its end

    @property
    def epoch(self) -> int:
        return self._progress.epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self._progress.jump_to(epoch)

    @property
    def step(self) -> int:
        """How many batches the run has been handed, which is also the number of the next one."""
        return self._progress.step

    @property
    def steps_left(self) -> int:
        """How many global batches the current epoch still has."""
        return self._order.steps_left(self._progress.position)

    def __len__(self) -> int:
        """This rank's steps in a whole epoch."""
        if self._evaluate:
            return sum(1 for _ in _Steps(self._order, self._rank))
        return self._order.steps_left(0)

    def __iter__(self) -> Iterator[Any]:
        self._rank.require_unchanged()
        require(not self._has_ended, _ONE_PASS)
        if self._restarts:
            self._progress.restart_the_epoch()
        self._restarts = self._evaluate
        iteration = self._iteration = self._iteration + 1
        epoch, skips = self.epoch, None
        while self.epoch == epoch and skips != self._skips:
            skips = self._skips
            for result in self._rest_of_the_epoch():
                yield result
                if self._iteration != iteration:
                    raise RuntimeError("This iteration is over: a state was loaded, or another iteration has begun.")
                if self._skips != skips:  # what the workers have fetched is no longer next
                    break
        self._has_ended = not self._order.repeats

    def _rest_of_the_epoch(self) -> Iterator[Any]:
        progress = self._progress
        epoch, left = progress.epoch, self._order.steps_left(progress.position)
        self._steps.order, self._steps.epoch, self._steps.position = self._order, epoch, progress.position
        # With no workers and no pinning, a DataLoader would only add a fifth to the time of a token batch.
        needs_the_loader = self._loader.num_workers or self._loader.pin_memory or self._steps.read_ahead
        fetched = iter(self._loader) if needs_the_loader else None
        for batch, after in self._order.batches(epoch, progress.position):
            left -= 1
            has_share = len(batch) > self._rank.rank
            if has_share:
                result = self._fetcher[epoch, self._rank.share(batch)] if fetched is None else next(fetched)
            progress.hand_out(after, ends_the_epoch=not left)
            self._last_indices, self._last_epoch = batch, epoch
            if has_share:
                yield result

    def skip(self, steps: int) -> None:
        """Pass over the next so many global batches without reading them. Call it on every rank."""
        require(steps >= 0, "A loader cannot skip backwards. Load an earlier state.")
        if count := whole_number("The number of steps to skip", steps, least=0):
            self._progress.skip(count)
            self._skips += 1
            self._restarts = False

    def trace(self, step: int) -> BatchTrace:
        """Where each sample of a step's global batch came from. Steps count from 0, and skipped batches are none."""
        require(step >= 0, "Steps count from 0. The last one is loader.step - 1.")
        order, epoch, position = self._progress.at(whole_number("step", step, least=0))
        require(order.steps_left(position), f"The run ends before step {step:,}.")
        batch, _ = next(order.batches(epoch, position))
        return BatchTrace(trace_of(self.dataset, batch, epoch))

    @property
    def sources(self) -> list[Any]:
        """For each sample of this rank's last batch: its source's name in a schedule, or its number in a mixture."""
        require(isinstance(self.dataset, Blend), "Only a Schedule or a Mixture has sources.")
        return list(self.dataset.sources_of(self._rank.share(self._last_batch()), self._last_epoch))

    @property
    def loss_weight(self) -> float:
        """Multiply the last batch's mean loss by this, and the ranks' average is the global batch's mean."""
        batch = self._last_batch()
        return len(self._rank.share(batch)) * self._rank.world_size / len(batch)

    @property
    def trained_tokens(self) -> int:
        """How many tokens the loss covers in the last global batch, over all ranks."""
        count = count_trained_in(self.dataset, self._last_batch(), self._last_epoch)
        if self._steps.read_ahead and self._rank.world_size > 1:
            self._steps.read_ahead.counts_tokens = True
        return count

    def state_dict(self) -> dict[str, Any]:
        """The same on every rank. It counts the batches handed out, not those prefetched."""
        return state_of(self._progress, self._run.at(self.dataset, self._progress.position), self._outline)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        saved = Run.saved_in(state)
        # A run goes on with the packs, the images, the rounding and the order with which it began.
        dataset = packed_as_a_whole(self._given_dataset) if saved.packs_as_released else self._given_dataset
        packs_as_released = dataset is not self._given_dataset
        with_todays_images = dataset
        dataset = images_as_released(dataset) if saved.images_as_released else dataset
        has_earlier_images = dataset is not with_todays_images
        if isinstance(dataset, Schedule) and dataset.carry_rounding and not saved.carries_rounding:
            dataset = dataset.without_carry()
        order = self._ordering.order_of(dataset)
        if isinstance(order, MixtureOrder) and "within_sources" not in saved.order:
            order = order.plain()
        run = Run.of(dataset, order, packs_as_released, has_earlier_images)
        saved.require_to_fit(run, dataset, order, checked_position(state))
        self._progress, self._has_ended, self._restarts = Progress.from_state(order, state), False, False
        self._run = run
        if dataset is not self.dataset:
            self._use(dataset)
        self._iteration += 1

    @property
    def _order(self) -> Order:
        return self._progress.order

    def _use(self, dataset: Any) -> None:
        self.dataset = dataset
        self._fetcher = _Fetcher(dataset, self._collate_fn, self._sample_seed)
        self._loader = self._loader_for(dataset=self._fetcher)
        steps_with_workers = self._loader.num_workers * (self._loader.prefetch_factor or 0)
        self._steps.read_ahead = self._ordering.read_ahead_for(dataset, self._order, self._rank, steps_with_workers)

    def _last_batch(self) -> Array:
        require(len(self._last_indices), "No batch has been handed out yet.")
        return self._last_indices
