"""One order for any number of ranks and workers, resumable at any step."""

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader

from shardmill.base.arrays import Array
from shardmill.base.errors import UsageError, require
from shardmill.loaders import earlier_states
from shardmill.loaders.arguments import whole_number
from shardmill.loaders.datasets.composite import unwrapped
from shardmill.loaders.datasets.fetching import BatchFetcher
from shardmill.loaders.datasets.traces import BatchTrace
from shardmill.loaders.orders.epochs import EpochOrders
from shardmill.loaders.orders.order import Buckets, Order, OrderOptions
from shardmill.loaders.orders.ranks import Group, Rank
from shardmill.loaders.plan import NO_SECOND_EPOCH, RankPlan
from shardmill.loaders.state import Cursor, RunDescription, outline_of


def _already_collated(batch: Any) -> Any:
    return batch


class ResumableLoader:
    """A DataLoader whose ranks' batches, joined in rank order, are the same for any world size and worker count.

        loader = ResumableLoader(dataset, global_batch_size=512)
        loader.load_state_dict(saved)  # what `state_dict()` gave, on any number of ranks
        for batch in loader:  # the rest of the current epoch
            ...

    `dataset` is any map-style dataset. `global_batch_size` counts the samples of all ranks in one step, and may be
    `LengthBuckets` or `AspectBuckets` instead. `rank` and `world_size` default to those of the process group. Under
    tensor, context or pipeline parallelism, give the data-parallel `group`, as in `group=mesh["dp"]`.

    Training drops an epoch's last partial batch. With `evaluate=True` each loop visits each sample exactly once, in
    order, so a rank may have one step fewer.

    `block_size` shuffles blocks of neighbouring samples, and `block_window` mixes so many blocks at once: use both for
    remote data. With `seed_samples=True`, what a transform draws from `random`, NumPy and torch depends only on the
    seed, the epoch and the sample. That is the default where `group` shows that several ranks take the same samples.
    `allow_mixed_formats` accepts a `ConcatDataset` whose parts were tokenized in different ways. Other options go to
    the DataLoader.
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
        group: Group | None = None,
        shuffle: bool | None = None,
        block_size: int | None = None,
        block_window: int | None = None,
        evaluate: bool = False,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        seed_samples: bool | None = None,
        allow_mixed_formats: bool = False,
        **options: Any,
    ) -> None:
        self._rank = Rank(rank, world_size, group)
        ordering = OrderOptions.of(global_batch_size, seed, shuffle, block_size, block_window, evaluate)
        self._plan = RankPlan.of(dataset, ordering, self._rank, allow_mixed_formats)
        ours = options.keys() & {"batch_size", "sampler", "batch_sampler", "drop_last", "in_order"}
        require(not ours, f"ResumableLoader decides {sorted(ours)} itself.")
        # Without a generator of its own, each iteration would draw from the trainer's, and a resumed run would differ.
        options.setdefault("generator", torch.Generator().manual_seed(ordering.seed % 2**40 * 2**20 + self._rank.rank))
        options |= {"batch_size": None, "num_workers": whole_number("num_workers", num_workers, least=0)}
        self._make_loader = partial(DataLoader[Any], sampler=self._plan, collate_fn=_already_collated, **options)
        if seed_samples is None and self._rank.shares_its_replica:
            seed_samples = bool(collate_fn) or self._plan.order.dataset.runs_user_code
        self._make_fetcher = partial(BatchFetcher, collate_fn=collate_fn, seed=ordering.seed if seed_samples else None)
        self._set_up_fetching()
        if self._plan.prefetcher:
            self._plan.prefetcher.warn_of_costs()
        self._given_order, self._cursor = self._plan.order, Cursor(EpochOrders(self._plan.order))
        self._run = RunDescription.of(self._given_order)
        self._outline = outline_of(self._given_order, self._run)
        self._last: tuple[Order, int, Array] | None = None  # the global batch handed out last, its order and its epoch
        self._iteration = self._skips = 0
        self._size_when_measured: int | None = None  # of the dataset, when `len` was last called
        self._restarts = False  # whether the next loop begins at sample 0, as an evaluation does after another loop
        self._has_ended = False  # whether an order that does not repeat has been iterated to its end

    @property
    def dataset(self) -> Any:
        return unwrapped(self._cursor.orders.latest.dataset)

    @property
    def epoch(self) -> int:
        """The epoch of the next batch, from 0."""
        return self._cursor.epoch

    @property
    def step(self) -> int:
        """How many batches the run has been handed, which is also the number of the next one."""
        return self._cursor.step

    @property
    def steps_left(self) -> int:
        """How many global batches the current epoch still has."""
        return self._order.steps_left(self._cursor.position)

    def __len__(self) -> int:
        """This rank's steps in the whole of the current epoch."""
        order = self._order
        self._size_when_measured = order.size
        return sum(1 for _ in RankPlan(order, self._rank)) if order.options.evaluate else order.steps_left(0)

    def steps_in(self, epoch: int) -> int:
        """How many global batches an epoch has. Epochs differ only where the data has grown."""
        return self._cursor.orders.of(whole_number("epoch", epoch, least=0)).steps_left(0)

    def __iter__(self) -> Iterator[Any]:
        self._rank.require_unchanged()
        require(not self._has_ended, NO_SECOND_EPOCH)
        if self._restarts:
            self._cursor.restart_the_epoch()
        self._restarts = self._order.options.evaluate
        self._warn_of_an_outdated_length()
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
        cursor, left, order = self._cursor, self.steps_left, self._order
        self._plan_for(order)
        self._plan.require_samples_for_each_rank(cursor.position)
        order.require_a_batch_in_each_stage()
        epoch, position = self._plan.epoch, self._plan.position = cursor.epoch, cursor.position
        # With no workers and no pinning, a DataLoader would only add a fifth to the time of a token batch.
        fetched: Iterator[Any] | None = None
        if self._loader.num_workers or self._loader.pin_memory:
            fetched = iter(self._loader)
        elif self._plan.prefetcher:
            fetched = map(self._fetcher.__getitem__, self._plan)
        for batch, after in order.batches(epoch, position):
            left -= 1
            has_share = len(batch) > self._rank.rank
            if has_share:
                result = self._fetcher[epoch, self._rank.share(batch)] if fetched is None else next(fetched)
            cursor.count_a_step(after, ends_the_epoch=not left)
            self._last = order, epoch, batch
            if has_share:
                yield result

    def skip(self, steps: int) -> None:
        """Pass over the next so many global batches without reading them. Call it on every rank."""
        require(steps >= 0, "A loader cannot skip backwards. Load an earlier state.")
        if count := whole_number("The number of steps to skip", steps, least=0):
            self._cursor.skip(count)
            self._skips += 1
            self._restarts = False

    def trace(self, step: int) -> BatchTrace:
        """Where each sample of a step's global batch came from. Steps count from 0, without the skipped batches."""
        require(step >= 0, "Steps count from 0. The last one is loader.step - 1.")
        order, epoch, position = self._cursor.at(whole_number("step", step, least=0))
        require(order.steps_left(position), f"The run ends before step {step:,}.")
        batch, _ = next(order.batches(epoch, position))
        return BatchTrace(order.dataset.trace(batch, epoch))

    @property
    def sources(self) -> list[Any]:
        """For each sample of this rank's last batch: its source's name in a schedule, or its number in a mixture."""
        require(hasattr(self.dataset, "sources_of"), "Only a Schedule or a Mixture has sources.")
        order, epoch, batch = self._last_batch()
        return list(unwrapped(order.dataset).sources_of(self._rank.share(batch), epoch))

    @property
    def loss_weight(self) -> float:
        """The factor for this rank's mean loss on the last batch, so that the ranks' average is the global mean."""
        _, _, batch = self._last_batch()
        return len(self._rank.share(batch)) * self._rank.world_size / len(batch)

    @property
    def trained_tokens(self) -> int:
        """How many tokens the loss covers in the last global batch, over all ranks."""
        order, epoch, batch = self._last_batch()
        count = self._make_fetcher(order.dataset).count_trained(batch, epoch)
        if self._plan.prefetcher and self._rank.world_size > 1:
            self._plan.prefetcher.counts_tokens = True
        return count

    def state_dict(self) -> dict[str, Any]:
        """The run's state, as small JSON that is the same on every rank. Prefetched batches do not count as seen."""
        version = self._run.encode(self._cursor.orders, self._cursor.position)
        return {"version": version, **self._cursor.state(), **copy.deepcopy(self._outline)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved state. Raises `DataError` if this loader would give other samples than that run did.

        If rows have been appended since, the epoch ends on the old rows, and the next has them all.
        """
        saved = earlier_states.description_of_version_1(state) or RunDescription.decode(state.get("version"))
        order, run = earlier_states.as_the_run_began(self._given_order, saved)
        epoch, position = Cursor.place_in(state)
        as_saved = order.as_saved(saved, position)
        with earlier_states.checking_changed_defaults(as_saved, saved):
            then = run if as_saved is order else RunDescription.of(as_saved)
            then.require_to_continue(saved, as_saved, position)
        cursor = Cursor.from_state(EpochOrders.resumed(order, as_saved, saved, epoch, position), state)
        self._cursor, self._run, self._has_ended, self._restarts = cursor, run, False, False
        self._iteration += 1
        self._plan_for(self._order)

    @property
    def _order(self) -> Order:
        return self._cursor.order

    def _warn_of_an_outdated_length(self) -> None:
        if self._order.repeats and self._size_when_measured not in (None, self._order.size) and self._rank.is_first:
            warnings.warn(
                f"The data has grown, and len(loader) is {len(self):,} in this epoch. A framework that has kept the "
                "earlier length ends its epochs in the wrong places. For Lightning, see docs/trainers.md.",
                stacklevel=3,
            )

    def _plan_for(self, order: Order) -> None:
        """Get ready to fetch in this order."""
        previous, self._plan.order = self._plan.order, order
        if order.dataset is not previous.dataset:
            self._set_up_fetching()

    def _set_up_fetching(self) -> None:
        self._fetcher = self._make_fetcher(self._plan.order.dataset)
        self._loader = self._make_loader(dataset=self._fetcher)
        self._plan.set_up_prefetching(self._loader.num_workers * (self._loader.prefetch_factor or 0))

    def _last_batch(self) -> tuple[Order, int, Array]:
        if self._last is None:
            raise UsageError("No batch has been handed out yet.")
        return self._last
