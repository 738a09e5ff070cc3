"""A thread pool for calls that wait for the network.

Python joins the threads of `concurrent.futures` at exit, so one request that hangs would keep the process from ending,
even after Ctrl-C. These are daemon threads, which start when there is work and end soon after it.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, Self, TypeVar

T = TypeVar("T")
R = TypeVar("R")
MAX_THREADS = 32
_IDLE_SECONDS = 0.05  # a thread waits so long for another call, since its start holds up the caller


class Background:
    """A pool of daemon threads that starts calls in the order in which they were submitted.

    As a context manager, it drops the calls that have not started when the block ends, and waits for none.
    """

    def __init__(self) -> None:
        self.start_afresh()

    def start_afresh(self) -> None:
        """Forget all calls and threads, as a forked child must."""
        self._calls: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._threads, self._idle_threads, self._submitted = 0, 0, threading.Condition(threading.Lock())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._calls.clear()

    def submit(self, call: Callable[[], R]) -> Future[R]:
        future: Future[R] = Future()
        with self._submitted:
            self._calls.append((future, call))
            self._submitted.notify()
            if self._idle_threads >= len(self._calls) or self._threads >= MAX_THREADS:
                return future
            self._threads += 1
        threading.Thread(target=self._work, name="shardmill-background", daemon=True).start()
        return future

    def _work(self) -> None:
        while task := self._next_call():
            future, call = task
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)

    def _next_call(self) -> tuple[Future[Any], Callable[[], Any]] | None:
        """Take a call from the queue. If none comes soon, count the calling thread out."""
        with self._submitted:
            self._idle_threads += 1
            self._submitted.wait_for(lambda: self._calls, _IDLE_SECONDS)
            self._idle_threads -= 1
            try:
                return self._calls.popleft()
            except IndexError:
                self._threads -= 1
                return None


def interruptibly(call: Callable[[], R]) -> R:
    """Make a call that waits in compiled code. The main thread waits for it in Python instead, where Ctrl-C works."""
    is_main = threading.current_thread() is threading.main_thread()
    return _for_the_main_thread.submit(call).result() if is_main else call()


_for_the_main_thread = Background()
os.register_at_fork(after_in_child=_for_the_main_thread.start_afresh)


def in_parallel(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Map a function over items in threads, and give the results in order."""
    if len(items) < 2:
        return list(map(function, items))
    with Background() as background:
        futures = [background.submit(partial(function, item)) for item in items]
        return [future.result() for future in futures]
