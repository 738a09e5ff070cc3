"""A Ray that someone else started: a cluster, or the one that the calling program already uses."""

import atexit
import contextlib
import logging
import os
import socket
import sys
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from queue import Empty, Queue

from shardmill.base.errors import MachineError, NoAnswer
from shardmill.base.threads import Background
from shardmill.cluster.payload import Event, WorkOrder, results_among
from shardmill.cluster.runtime_env import inside_ray_job, with_our_code
from shardmill.cluster.timeouts import answer_of, await_answer
from shardmill.jobs.frame.runner import R, U


class JoinedRay:
    def __init__(self, address: str, workers: int | None) -> None:
        self._address, self._workers = address, workers
        self._who = f"The Ray cluster at {address}"
        self._connected_here = False

    def warm(self) -> None:
        os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
        import ray

        if not ray.is_initialized():
            self._connected_here = True
            with self._abandoning_a_silent_ray():
                answer_of(self._who, self._connect)

    def run(self, work: Callable[[U], R], units: Sequence[U], gpu: bool = False) -> Generator[tuple[int, R]]:
        self.warm()
        with (
            self._abandoning_a_silent_ray(),
            contextlib.closing(self._events(WorkOrder.pack(work, units, gpu))) as events,
        ):
            yield from results_among(events)

    def close(self) -> None:
        if self._connected_here:
            self._connected_here = False
            with contextlib.suppress(NoAnswer), self._abandoning_a_silent_ray():
                answer_of(self._who, sys.modules["ray"].shutdown)

    def _connect(self) -> None:
        import ray

        try:
            host, _, port = self._address.rpartition(":")
            if port.isdecimal():  # Ray itself tries a closed port for many minutes
                socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
            # A submitted job already has the code, and Ray refuses to ship it twice.
            shipped = None if inside_ray_job() else with_our_code({})
            ray.init(self._address, runtime_env=shipped, logging_level=logging.ERROR, log_to_driver=False)
        except Exception as error:
            raise MachineError(f"{self._who} cannot be joined: {error}") from None

    def _events(self, order: WorkOrder) -> Generator[Event]:
        """The scheduler runs on a thread of its own, so that this one can tell when Ray has stopped answering it."""
        from shardmill.cluster.scheduler import Scheduler

        events: Queue[Event | None] = Queue()
        stop = threading.Event()

        def schedule() -> None:
            try:
                with contextlib.closing(Scheduler(order, self._workers).events()) as scheduled:
                    for event in scheduled:
                        if stop.is_set():
                            break
                        events.put(event)
            finally:
                events.put(None)

        ended = Background().submit(schedule)
        try:
            while (event := self._next_of(events)) is not None:
                yield event
        except (GeneratorExit, KeyboardInterrupt):
            stop.set()
            answer_of(self._who, ended.exception)  # it ends the running tasks first
            raise
        finally:
            stop.set()
        ended.result()

    def _next_of(self, events: Queue[Event | None]) -> Event | None:
        taken = []

        def take(seconds: float) -> bool:
            with contextlib.suppress(Empty):
                taken.append(events.get(timeout=seconds))
            return bool(taken)

        await_answer(self._who, take)
        return taken[0]

    @contextlib.contextmanager
    def _abandoning_a_silent_ray(self) -> Iterator[None]:
        """Saying goodbye to it, now or when the program exits, would hang too."""
        try:
            yield
        except NoAnswer:
            self._connected_here = False
            atexit.unregister(sys.modules["ray"].shutdown)
            raise
