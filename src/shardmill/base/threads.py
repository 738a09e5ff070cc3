"""A thread pool for calls that wait for the network.

Python joins the threads of `concurrent.futures` at exit, so one request that hangs would keep the process from ending,
even after Ctrl-C. These are daemon threads, which start when there is work and end soon after it.
"""

import contextlib
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from queue import Empty, SimpleQueue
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
        self._calls = SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]()  # None ends a thread
        self._threads, self._unfinished, self._lock = 0, 0, threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(Empty):
            while True:
                self._calls.get_nowait()
        for _thread in range(self._threads):
            self._calls.put(None)

    def submit(self, call: Callable[[], R]) -> Future[R]:
        future: Future[R] = Future()
        with self._lock:
            self._calls.put((future, call))
            self._unfinished += 1
            if self._threads >= min(self._unfinished, MAX_THREADS):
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
            del task, future, call  # an idle thread must not keep a result alive
            with self._lock:
                self._unfinished -= 1

    def _next_call(self) -> tuple[Future[Any], Callable[[], Any]] | None:
        """Take a call from the queue. If none comes soon, count the calling thread out."""
        while True:
            with contextlib.suppress(Empty):
                return self._calls.get(timeout=_IDLE_SECONDS)
            with self._lock:
                if self._unfinished < self._threads:
                    self._threads -= 1
                    return None


def interruptibly(call: Callable[[], R]) -> R:
    """Make a call that waits in compiled code. The main thread waits for it in Python instead, where Ctrl-C works."""
    if threading.current_thread() is not threading.main_thread():
        return call()
    with Background() as background:
        return background.submit(call).result()


def in_parallel(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Map a function over items in threads, and give the results in order."""
    if len(items) < 2:
        return list(map(function, items))
    with Background() as background:
        futures = [background.submit(partial(function, item)) for item in items]
        return [future.result() for future in futures]
