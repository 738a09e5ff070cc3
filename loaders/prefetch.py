"""Fetching a rank's remote data before it is wanted, since the order is known.

Threads of the rank's own process look some steps ahead, and load each block into the cache when it first comes into
sight. A step is let through, to the trainer or to a worker, once all its blocks are there. The cache overwrites its
oldest pages, so a block that is still in use by then is loaded again, which copies it forward without a request.

That is decided when a step comes into sight, so its pages must outlast all that is fetched until it is read. A small
cache therefore shortens the look-ahead.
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
from functools import cached_property, partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from shardmill.base.arrays import Array
from shardmill.base.errors import DataError, UsageError
from shardmill.base.threads import Background, in_parallel
from shardmill.loaders.datasets.base import cache_of, count_trained_in, spans_of
from shardmill.loaders.mixing.base import Blend, Draws
from shardmill.storage.cached import AGING_SHARE, Span, aging_before, joined, load, noting_reads
from shardmill.storage.page_ring import LIMIT, CacheSettings, PageRing

_USUAL_STEPS_AHEAD = 8
_WINDOW_SHARE_AHEAD = 4  # it looks a quarter of the window ahead, if that is more
_WINDOWS_IN_THE_CACHE = 3  # the open one, the next at worst, and the room in which pages age
_LOOK_AHEADS_TO_OUTLAST = 3  # the one under way, the one that follows, and a margin, since blocks come whole
_DRAWN_AT_ONCE = 1 << 11  # samples
_CHEAPER_THAN_A_REQUEST = 128 << 10  # bytes between two spans
_PROBES = 16
_ADVICE = "See docs/remote.md."


class Step(NamedTuple):
    epoch: int
    share: Array  # this rank's indices
    batch: Array  # those of all ranks


class _Block(NamedTuple):
    source: int
    epoch: int
    number: int
    is_only_counted: bool = False


@dataclass
class ReadAhead:
    dataset: Any
    cache: CacheSettings
    block_size: int  # samples that are fetched together
    window: int  # blocks of each source that are open at once
    batch_size: int  # global
    counts_tokens: bool = False  # whether the trainer asks for `trained_tokens`, which looks at all ranks' samples
    steps_ahead: int = 1

    def paced(self, steps: Iterator[Step]) -> Iterator[Step]:
        """The same steps, each as soon as it can be read without waiting."""
        in_sight: deque[tuple[Step, list[_Load]]] = deque()
        with Background() as background:
            loads = _Loads(self, background)
            for step, blocks in self._with_their_blocks(steps):
                ready = loads.wait_for(*in_sight.popleft()) if len(in_sight) == self.steps_ahead else None
                in_sight.append((step, loads.begin(blocks)))
                if ready:
                    yield ready
            for step, own_loads in in_sight:
                yield loads.wait_for(step, own_loads)

    def spans_of(self, block: _Block) -> list[Span]:
        """Its content, and the parts of indexes that lead there."""
        source, rows, content = self.sources[block.source], self._rows_of(block), []
        with _planning.apart_from_forks(), noting_reads() as read:
            if not block.is_only_counted:
                content = spans_of(source, rows, block.epoch)
            elif cache_of(source):
                count_trained_in(source, rows, block.epoch)
        return joined(read) + joined(content, _CHEAPER_THAN_A_REQUEST)

    def fit_to_the_cache(self, world_size: int, steps_with_workers: int) -> None:
        """Refuse a cache that is too small, and look no further ahead than it has room for."""
        probes = self._probes
        samples = sum(len(self._rows_of(block)) for block in probes)
        spans = joined(span for own in probes.values() for span in own)
        sample_bytes = sum(span.stop - span.start for span in spans) / samples
        machine_share = min(int(os.environ.get("LOCAL_WORLD_SIZE") or 1) / world_size, 1)
        needed = PageRing.limit_for(math.ceil(sample_bytes * self._samples_held(machine_share, steps_with_workers)))
        if needed > self.cache.limit:
            raise UsageError(
                f"{LIMIT} is {self.cache.limit:,}, and this order needs a cache of {needed:,} bytes, at about "
                f"{sample_bytes:,.0f} for each sample. Raise it, or lower block_window or block_size. {_ADVICE}"
            )
        wanted = max(self.window * self.block_size // (_WINDOW_SHARE_AHEAD * self.batch_size), _USUAL_STEPS_AHEAD)
        steps_in_the_cache = self.cache.limit / max(sample_bytes * self.batch_size * machine_share, 1)
        room = int(steps_in_the_cache / AGING_SHARE - steps_with_workers) // _LOOK_AHEADS_TO_OUTLAST
        self.steps_ahead = max(min(wanted, room), 1)

    def warn_of_a_costly_order(self, is_shuffled: bool) -> None:
        requests_for_a_block = sum(map(len, self._probes.values())) / len(self._probes)
        if is_shuffled and self.window == 1:
            cost = "a request for each sample" if self.block_size == 1 else "a copy of each block for every rank"
            warnings.warn(
                f"This shuffle of remote data costs {cost}, unless the cache has it already. Pass block_size and "
                f"block_window to read in large ranges. {_ADVICE}",
                stacklevel=4,
            )
        elif requests_for_a_block > max(self.block_size / 2, 16):
            warnings.warn(
                f"Neighbouring samples of this dataset lie apart in its remote files, so a block "
                f"costs about {int(requests_for_a_block):,} requests, unless the cache has it already. {_ADVICE}",
                stacklevel=4,
            )

    @property
    def sources(self) -> list[Any]:
        return self.dataset.datasets if isinstance(self.dataset, Blend) else [self.dataset]

    @property
    def _remote_sizes(self) -> dict[int, int]:
        return {number: len(source) for number, source in enumerate(self.sources) if cache_of(source) and len(source)}

    def _samples_held(self, machine_share: float, steps_with_workers: int) -> float:
        """By the ranks of this machine. They need no more room than for all the data, and for it to age."""
        sizes = self._remote_sizes.values()
        in_windows = sum(min(max(self.window * machine_share, 1) * self.block_size, size) for size in sizes)
        to_outlast = (_LOOK_AHEADS_TO_OUTLAST + steps_with_workers) * self.batch_size * machine_share
        return min(max(_WINDOWS_IN_THE_CACHE * in_windows, AGING_SHARE * to_outlast), 1.25 * sum(sizes))

    @cached_property
    def _probes(self) -> dict[_Block, list[Span]]:
        """A few blocks that stand for all."""
        sources, spread = list(self._remote_sizes.items()), set()
        for number in range(_PROBES):
            source, size = sources[number * len(sources) // _PROBES]
            spread.add(_Block(source, 0, size * number // _PROBES // self.block_size))
        blocks = sorted(spread)
        return dict(zip(blocks, in_parallel(self.spans_of, blocks), strict=True))

    def _rows_of(self, block: _Block) -> Array:
        first = block.number * self.block_size
        return np.arange(first, min(first + self.block_size, len(self.sources[block.source])))

    def _with_their_blocks(self, steps: Iterator[Step]) -> Iterator[tuple[Step, list[_Block]]]:
        while some := list(islice(steps, _DRAWN_AT_ONCE // self.batch_size + 1)):
            epoch, counts_tokens = some[0].epoch, self.counts_tokens
            own = self._blocks_of([step.share for step in some], epoch, is_only_counted=False)
            counted = self._blocks_of([step.batch for step in some], epoch, is_only_counted=True)
            for step in some:
                yield step, next(own) + (next(counted) if counts_tokens else [])

    def _blocks_of(self, batches: list[Array], epoch: int, is_only_counted: bool) -> Iterator[list[_Block]]:
        """For each batch."""
        indices = np.concatenate(batches)
        if isinstance(self.dataset, Blend):
            draws = self.dataset.draw(indices, epoch)
        else:
            draws = Draws(np.zeros_like(indices), indices, np.full_like(indices, epoch))
        columns = draws.sources, draws.epochs, draws.rows // self.block_size
        samples = zip(*(column.tolist() for column in columns), strict=True)
        for batch in batches:
            distinct = dict.fromkeys(islice(samples, len(batch)))
            yield [_Block(source, own_epoch, number, is_only_counted) for source, own_epoch, number in distinct]


@dataclass(slots=True)
class _Load:
    block: _Block
    done: Future[None] = field(default_factory=Future)
    turn: float | None = None  # of its oldest page, once it is in the cache


class _Loads:
    """The blocks of one pass that are in the cache, or on their way."""

    def __init__(self, plan: ReadAhead, background: Background) -> None:
        self._plan, self._background = plan, background
        self._loads: dict[_Block, _Load] = {}
        self._most_remembered, self._first_turn = 0, plan.cache.ring.clock()

    def begin(self, blocks: list[_Block]) -> list[_Load]:
        aging, loads = aging_before(self._plan.cache), []
        for block in blocks:
            if (known := self._loads.get(block)) is None:
                known = self._loads[block] = self._start(_Load(block))
            elif known.turn is not None and known.turn < aging:
                self._start(known)
            loads.append(known)
        if len(self._loads) > self._most_remembered:
            self._forget_the_earliest()
        return loads

    def wait_for(self, step: Step, loads: list[_Load]) -> Step:
        self._finish(loads)
        oldest = self._plan.cache.ring.oldest_turn()
        lost = {each.block: each.turn for each in loads if each.turn is not None and each.turn < oldest}
        # Opening a window may overwrite what an earlier pass left, which costs no more than an empty cache would.
        if any(turn >= self._first_turn for turn in lost.values()):
            warnings.warn(
                f"Data left the cache before it was used, and is fetched again. Raise {LIMIT}: other ranks or loaders "
                f"need room in it too. {_ADVICE}",
                stacklevel=1,
            )
        if lost:
            self._finish([self._start(each) for each in loads if each.block in lost])
        return step

    def _start(self, block_load: _Load) -> _Load:
        block_load.turn = None
        block_load.done = self._background.submit(partial(self._run, block_load))
        return block_load

    def _run(self, block_load: _Load) -> None:
        turn = load(self._plan.spans_of(block_load.block))
        block_load.turn = math.inf if turn is None else turn

    def _finish(self, loads: list[_Load]) -> None:
        pending = {each.block: each for each in loads if each.turn is None}.values()
        for each in pending:
            if each.done.done() and each.done.exception():  # perhaps long ago, in an outage that is over
                self._start(each)
        for each in pending:
            with contextlib.suppress(DataError):  # the read itself meets this too, and knows more to say
                each.done.result()

    def _forget_the_earliest(self) -> None:
        """One that is still open is then looked up again, which costs no request."""
        plan = self._plan
        self._most_remembered = 8 * (plan.window * len(plan.sources) + plan.batch_size)
        self._loads = dict(list(self._loads.items())[-self._most_remembered // 2 :])


class _Planning:
    """Finding a block's spans can fill a cached property, whose lock a fork would copy while it is held."""

    def __init__(self) -> None:
        self.start_afresh()

    def start_afresh(self) -> None:
        self._changed, self._threads, self._forks = threading.Condition(), 0, 0

    @contextlib.contextmanager
    def apart_from_forks(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._forks)
            self._threads += 1
        try:
            yield
        finally:
            with self._changed:
                self._threads -= 1
                self._changed.notify_all()

    def before_a_fork(self) -> None:
        with self._changed:
            self._forks += 1
            self._changed.wait_for(lambda: not self._threads)

    def after_a_fork(self) -> None:
        with self._changed:
            self._forks -= 1
            self._changed.notify_all()


_planning = _Planning()
os.register_at_fork(
    before=_planning.before_a_fork, after_in_parent=_planning.after_a_fork, after_in_child=_planning.start_afresh
)
