"""What a job needs from whatever runs its units, and the runner that needs no Ray."""

import errno
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol, TypeVar

from shardmill.formats.errors import ShardmillError
from shardmill.formats.output import DISK_FULL

U = TypeVar("U")
R = TypeVar("R")


class Runner(Protocol):
    def warm(self) -> None:
        """Start up in the background: work is coming."""

    def run(self, work: Callable[[U], R], units: Sequence[U], gpu: bool = False) -> Generator[tuple[int, R]]:
        """Yield each unit's number and result as it finishes. Closing the generator stops the work.

        A worker keeps one copy of `work` for all its units, so `work` may cache what is slow to load.
        """

    def close(self) -> None: ...


class InlineRunner:
    """Runs units in this process; on several threads for work that mostly waits or hashes."""

    def __init__(self, threads: int = 1) -> None:
        self._threads = threads

    def warm(self) -> None:
        """There is nothing to start."""

    def run(self, work: Callable[[U], R], units: Sequence[U], gpu: bool = False) -> Generator[tuple[int, R]]:
        if self._threads == 1:
            yield from enumerate(map(work, units))
            return
        pool = ThreadPoolExecutor(self._threads)
        try:
            yield from enumerate(pool.map(work, units))
        finally:
            pool.shutdown(cancel_futures=True)

    def close(self) -> None:
        """There is nothing to stop."""


def is_final(error: BaseException) -> bool:
    """Whether another attempt would only fail the same way."""
    if isinstance(error, OSError):
        return isinstance(error, PermissionError) or error.errno in (*DISK_FULL, errno.EROFS)
    return isinstance(error, ShardmillError)
