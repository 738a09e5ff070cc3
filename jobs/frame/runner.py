"""What a job needs from whatever runs its units, and the runner that needs no Ray."""

from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Protocol, TypeVar

from shardmill.base.retries import with_retries

U = TypeVar("U")
R = TypeVar("R")


class Runner(Protocol):
    """Runs the units of one job: on Ray, or in this process. `cluster/session.py` gives each job its runner."""

    def warm(self) -> None:
        """Start up in the background, because work is coming."""

    def run(self, work: Callable[[U], R], units: Sequence[U], gpu: bool = False) -> Generator[tuple[int, R]]:
        """Yield each unit's number and result as it finishes. Closing the generator stops the work.

        A worker keeps one copy of `work` for all its units, so `work` may cache what is slow to load.
        A unit that meets a retryable failure runs again, after a backoff.
        """

    def close(self) -> None:
        """Stop after a failure: when this returns, no worker writes any more. Calling it twice does no harm."""


class InlineRunner:
    """Runs units in this process; on several threads for work that mostly waits or hashes."""

    def __init__(self, threads: int = 1) -> None:
        self._threads = threads

    def warm(self) -> None:
        """There is nothing to start."""

    def run(self, work: Callable[[U], R], units: Sequence[U], gpu: bool = False) -> Generator[tuple[int, R]]:
        def attempt(unit: U) -> R:
            return with_retries(f"The unit {unit}", partial(work, unit))

        if self._threads == 1:
            yield from enumerate(map(attempt, units))
            return
        pool = ThreadPoolExecutor(self._threads)
        try:
            yield from enumerate(pool.map(attempt, units))
        finally:
            pool.shutdown(cancel_futures=True)

    def close(self) -> None:
        """There is nothing to stop."""
