"""Which unit goes next, and what becomes of one that has failed. These decisions know nothing of Ray."""

import heapq
from collections import Counter, deque
from collections.abc import Iterator, Sequence

from shardmill.base.errors import MachineError
from shardmill.base.retries import Backoff, RetryableFailure

MAX_NODE_LOSSES = 50
_MIN_IN_FLIGHT = 8  # waiting tasks are what makes an autoscaler add the first nodes
_TIMEOUT_GROWTH = 4  # a factor for each stall of a unit, in case it was only one very slow step


class UnitQueue:
    """The units that are not running, by their numbers. Times are seconds on any one clock."""

    def __init__(self, names: Sequence[str], workers: int | None) -> None:
        self._names, self._workers = names, workers
        self._waiting = deque(range(len(names)))
        self._backing_off: list[tuple[float, int]] = []  # a heap of failed units, by when to try them again
        self._backoffs: dict[int, Backoff] = {}
        self._stalls: Counter[int] = Counter()
        self._node_losses: Counter[int] = Counter()

    def __bool__(self) -> bool:
        return bool(self._waiting or self._backing_off)

    def to_start(self, in_flight: int, slots: int, now: float) -> Iterator[int]:
        """Take as many units as there is room for, on a cluster that can run `slots` at once."""
        while self._backing_off and self._backing_off[0][0] <= now:
            self._waiting.appendleft(heapq.heappop(self._backing_off)[1])
        capacity = self._workers or max(_MIN_IN_FLIGHT, 2 * slots)
        # A unit in backoff keeps its slot, so that a fault which strikes every unit does not run through them all.
        room = capacity - in_flight - len(self._backing_off)
        for _ in range(min(room, len(self._waiting))):
            yield self._waiting.popleft()

    def put_back(self, unit: int) -> None:
        """Queue a unit again whose task never started. That counts as no failure."""
        self._waiting.appendleft(unit)

    def lost_its_node(self, unit: int) -> None:
        """Queue a unit again at once. Spot nodes come and go, so this has a far higher limit than failures have."""
        self._node_losses[unit] += 1
        if self._node_losses[unit] >= MAX_NODE_LOSSES:
            raise MachineError(f"The unit {self._names[unit]} lost its node {MAX_NODE_LOSSES} times.")
        self.put_back(unit)

    def failed(self, unit: int, failure: RetryableFailure, now: float) -> str:
        """Queue a unit again after a backoff, and give the notice that says so. Raises after too many failures."""
        backoff = self._backoffs.setdefault(unit, Backoff(f"The unit {self._names[unit]}"))
        seconds = backoff.after(failure)
        heapq.heappush(self._backing_off, (now + seconds, unit))
        return backoff.announcement(failure, seconds)

    def note_stall(self, unit: int) -> None:
        self._stalls[unit] += 1

    def timeout_for(self, unit: int, timeout: float) -> float:
        return timeout * float(_TIMEOUT_GROWTH ** self._stalls[unit])
