"""Prefetching a rank's remote data, which is possible because the order is known.

Threads of the rank's own process look some steps ahead, and load each block into the cache when it first appears. A
step is let through, to the trainer or to a worker, once all its blocks are there. The cache overwrites its oldest
pages, so a block that is still in use by then is loaded again, which copies it forward without a request.

That is decided when a step enters the look-ahead, so its pages must outlast all that is fetched until it is read. A
small cache therefore shortens the look-ahead.
"""

import contextlib
import math
import os
import threading
import warnings
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from itertools import islice, repeat
from typing import NamedTuple

import numpy as np

from shardmill.base.arrays import Array
from shardmill.base.errors import DataError, UsageError
from shardmill.base.threads import Background, in_parallel
from shardmill.loaders.datasets.composite import count_trained_in
from shardmill.loaders.orders.order import Order
from shardmill.loaders.orders.ranks import Rank
from shardmill.storage.cached import AGING_SHARE, Span, aging_before, joined, load, noting_reads
from shardmill.storage.page_ring import LIMIT, CacheSettings, PageRing

_USUAL_STEPS_AHEAD = 8
_WINDOW_SHARE_AHEAD = 4  # the look-ahead is a quarter of the window, if that is more
_WINDOWS_IN_THE_CACHE = 3  # the open one, the next at worst, and the room in which pages age
_LOOK_AHEADS_TO_OUTLAST = 3  # the one under way, the one that follows, and a margin, since blocks come whole
_DRAWN_AT_ONCE = 1 << 11  # samples
_CHEAPER_THAN_A_REQUEST = 128 << 10  # a gap of so many bytes between two ranges is fetched with them
_PROBES = 16
_ADVICE = "See docs/remote.md."


class Step(NamedTuple):
    epoch: int
    share: Array  # this rank's indices
    batch: Array  # those of all ranks


class _RowBlock(NamedTuple):
    """Neighbouring rows of one source, which are fetched together."""

    source: int
    epoch: int
    number: int
    is_only_counted: bool = False  # whether only the rows' counts of trained tokens are needed, and not their content


_BlockKey = tuple[int, int, int, bool]  # equal to a `_RowBlock`, and much cheaper to make for each sample


class Prefetcher:
    """Loads the blocks of an order's coming steps into the cache. Making one raises if the cache is too small."""

    def __init__(self, order: Order, rank: Rank, steps_in_workers: int) -> None:
        self._order, self.rank, self.sources = order, rank, order.sources
        self.cache: CacheSettings = order.dataset.cache
        self._block_size, self.open_blocks, self._is_shuffled = order.locality(rank.world_size)
        self.batch_size = order.samples_in_a_step
        self.counts_tokens = False  # whether the trainer asks for `trained_tokens`, which looks at all ranks' samples
        self.has_lost_data = False  # whether pages were overwritten before their use
        numbered = enumerate(order.concurrent_sources)
        self._remote_sizes = {number: len(each) for number, each in numbered if each.cache and len(each)}
        self._probes = self._probe()
        self._steps_ahead = self._fit_to_the_cache(rank.machine_share, steps_in_workers)

    def when_cached(self, steps: Iterator[Step]) -> Iterator[Step]:
        """The same steps, each as soon as it can be read without waiting."""
        ahead: deque[tuple[Step, list[_Load]]] = deque()
        with Background() as background:
            loads = _Loads(self, background)
            for step, blocks in self._with_their_blocks(steps):
                ready = loads.wait_for(*ahead.popleft()) if len(ahead) == self._steps_ahead else None
                ahead.append((step, loads.begin(blocks)))
                if ready:
                    yield ready
            for step, own_loads in ahead:
                yield loads.wait_for(step, own_loads)

    def spans_of(self, block: _RowBlock) -> list[Span]:
        """The byte ranges that a block needs: its content, and the parts of indexes that lead there."""
        source, rows, content = self.sources[block.source], self._rows_of(block), []
        with _fork_guard.holding_off_forks(), noting_reads() as read:
            if source.cache and block.is_only_counted:
                count_trained_in(source, rows, block.epoch)
            elif source.cache:
                content = source.spans(rows, block.epoch)
        return joined(read) + joined(content, _CHEAPER_THAN_A_REQUEST)

    def warn_of_costs(self) -> None:
        """Say in one warning, from one rank, all that will make reading slow.

        Call it from a public constructor, so that the warning points at the user's line.
        """
        if self.rank.is_first and (costs := [*self._costs_of_the_order(), *self.cache.ring.drawbacks()]):
            warnings.warn(" ".join([*costs, _ADVICE]), stacklevel=3)

    def _costs_of_the_order(self) -> Iterator[str]:
        requests_for_a_block = sum(map(len, self._probes.values())) / len(self._probes)
        if self._is_shuffled and self.open_blocks == 1:
            cost = "a request for each sample" if self._block_size == 1 else "a copy of each block for every rank"
            yield (
                f"This shuffle of remote data costs {cost}, unless the cache has it already. Pass block_size and "
                "block_window to read in large ranges."
            )
        elif requests_for_a_block > max(self._block_size / 2, 16):
            yield (
                "Neighbouring samples of this dataset lie apart in its remote files, so a block costs about "
                f"{int(requests_for_a_block):,} requests, unless the cache has it already."
            )

    def _probe(self) -> dict[_RowBlock, list[Span]]:
        """The byte ranges of a few blocks from all over the remote sources, from which costs are estimated."""
        sources, spread = list(self._remote_sizes.items()), set()
        for number in range(_PROBES):
            source, size = sources[number * len(sources) // _PROBES]
            spread.add(_RowBlock(source, 0, size * number // _PROBES // self._block_size))
        blocks = sorted(spread)
        return dict(zip(blocks, in_parallel(self.spans_of, blocks), strict=True))

    def _fit_to_the_cache(self, machine_share: float, steps_in_workers: int) -> int:
        """How many steps ahead the cache has room for, up to as many as are useful."""
        samples = sum(len(self._rows_of(block)) for block in self._probes)
        spans = joined(span for own in self._probes.values() for span in own)
        sample_bytes = sum(span.stop - span.start for span in spans) / samples
        needed = PageRing.limit_for(math.ceil(sample_bytes * self._samples_held(machine_share, steps_in_workers)))
        if needed > self.cache.limit:
            raise UsageError(
                f"{LIMIT} is {self.cache.limit:,}, and this order needs a cache of {needed:,} bytes, at about "
                f"{sample_bytes:,.0f} for each sample. Raise it, or lower block_window or block_size. {_ADVICE}"
            )
        wanted = max(self.open_blocks * self._block_size // (_WINDOW_SHARE_AHEAD * self.batch_size), _USUAL_STEPS_AHEAD)
        steps_in_the_cache = self.cache.limit / max(sample_bytes * self.batch_size * machine_share, 1)
        room = int(steps_in_the_cache / AGING_SHARE - steps_in_workers) // _LOOK_AHEADS_TO_OUTLAST
        return max(min(wanted, room), 1)

    def _samples_held(self, machine_share: float, steps_in_workers: int) -> float:
        """The most samples that this machine's ranks keep in the cache at once."""
        sizes = self._remote_sizes.values()
        in_windows = sum(min(max(self.open_blocks * machine_share, 1) * self._block_size, size) for size in sizes)
        to_outlast = (_LOOK_AHEADS_TO_OUTLAST + steps_in_workers) * self.batch_size * machine_share
        all_with_room_to_age = 1.25 * sum(sizes)
        return min(max(_WINDOWS_IN_THE_CACHE * in_windows, AGING_SHARE * to_outlast), all_with_room_to_age)

    def _rows_of(self, block: _RowBlock) -> Array:
        first = block.number * self._block_size
        return np.arange(first, min(first + self._block_size, len(self.sources[block.source])))

    def _with_their_blocks(self, steps: Iterator[Step]) -> Iterator[tuple[Step, list[_BlockKey]]]:
        while some := list(islice(steps, _DRAWN_AT_ONCE // self.batch_size + 1)):
            epoch, counts_tokens = some[0].epoch, self.counts_tokens
            own = self._blocks_of([step.share for step in some], epoch, is_only_counted=False)
            counted = self._blocks_of([step.batch for step in some], epoch, is_only_counted=True)
            for step in some:
                yield step, next(own) + (next(counted) if counts_tokens else [])

    def _blocks_of(self, batches: list[Array], epoch: int, is_only_counted: bool) -> Iterator[list[_BlockKey]]:
        """For each batch, the distinct blocks that its samples lie in."""
        draws = self._order.draw(np.concatenate(batches), epoch)
        columns = np.stack([draws.sources, draws.epochs, draws.rows // self._block_size])
        samples = zip(*columns.tolist(), repeat(is_only_counted))
        for batch in batches:
            yield list(dict.fromkeys(islice(samples, len(batch))))


@dataclass(slots=True)
class _Load:
    """The loading of one block into the cache."""

    block: _RowBlock
    done: Future[None] = field(default_factory=Future)
    written_at: float | None = None  # the cache's clock when its oldest page was written; None until it is loaded


class _Loads:
    """The blocks of one pass that are in the cache, or on their way."""

    def __init__(self, prefetcher: Prefetcher, background: Background) -> None:
        self._prefetcher, self._background = prefetcher, background
        self._loads: dict[_BlockKey, _Load] = {}
        self._most_remembered, self._started_at = 0, prefetcher.cache.ring.clock()

    def begin(self, blocks: list[_BlockKey]) -> list[_Load]:
        """Start to load those blocks that are not in the cache, or soon will not be."""
        aging, loads = aging_before(self._prefetcher.cache), []
        for block in blocks:
            if (known := self._loads.get(block)) is None:
                known = self._loads[block] = self._start(_Load(_RowBlock(*block)))
            elif known.written_at is not None and known.written_at < aging:
                self._start(known)
            loads.append(known)
        if len(self._loads) > self._most_remembered:
            self._forget_the_earliest()
        return loads

    def wait_for(self, step: Step, loads: list[_Load]) -> Step:
        """Return the step once its blocks are in the cache, after loading again any that were overwritten."""
        self._finish(loads)
        oldest = self._prefetcher.cache.ring.oldest_turn()
        lost = {each.block: at for each in loads if (at := each.written_at) is not None and at < oldest}
        # Opening a window may overwrite what an earlier pass left, which costs no more than an empty cache would.
        is_news = self._prefetcher.rank.is_first and not self._prefetcher.has_lost_data
        if is_news and any(written_at >= self._started_at for written_at in lost.values()):
            self._prefetcher.has_lost_data = True
            warnings.warn(
                f"Data left the cache before it was used, and is fetched again. Raise {LIMIT}: other ranks or loaders "
                f"need room in it too. {_ADVICE}",
                stacklevel=1,
            )
        if lost:
            self._finish([self._start(each) for each in loads if each.block in lost])
        return step

    def _start(self, block_load: _Load) -> _Load:
        block_load.written_at = None
        block_load.done = self._background.submit(partial(self._run, block_load))
        return block_load

    def _run(self, block_load: _Load) -> None:
        written_at = load(self._prefetcher.spans_of(block_load.block))
        block_load.written_at = math.inf if written_at is None else written_at

    def _finish(self, loads: list[_Load]) -> None:
        pending = {each.block: each for each in loads if each.written_at is None}.values()
        for each in pending:
            if each.done.done() and each.done.exception():  # perhaps long ago, in an outage that is over
                self._start(each)
        for each in pending:
            with contextlib.suppress(DataError):  # the read itself meets this too, and knows more to say
                each.done.result()

    def _forget_the_earliest(self) -> None:
        """Bound the memory. A forgotten block that is still in use is looked up again, which costs no request."""
        prefetcher = self._prefetcher
        self._most_remembered = 8 * (prefetcher.open_blocks * len(prefetcher.sources) + prefetcher.batch_size)
        self._loads = dict(list(self._loads.items())[-self._most_remembered // 2 :])


class _ForkGuard:
    """Keeps a DataLoader from forking while a thread finds a block's byte ranges.

    That work can fill a cached property, and a fork would copy the property's lock while it is held.
    """

    def __init__(self) -> None:
        self._start_afresh()
        os.register_at_fork(
            before=self._close, after_in_parent=lambda: self._entrance.release(), after_in_child=self._start_afresh
        )

    @contextlib.contextmanager
    def holding_off_forks(self) -> Iterator[None]:
        with self._entrance, self._changed:
            self._threads_inside += 1
        try:
            yield
        finally:
            with self._changed:
                self._threads_inside -= 1
                self._changed.notify_all()

    def _close(self) -> None:
        """Let no further thread in, and wait until those inside have left."""
        self._entrance.acquire()
        with self._changed:
            self._changed.wait_for(lambda: not self._threads_inside)

    def _start_afresh(self) -> None:
        self._entrance, self._changed, self._threads_inside = threading.Lock(), threading.Condition(), 0


_fork_guard = _ForkGuard()
