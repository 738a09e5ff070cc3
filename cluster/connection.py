"""A job's side of the pipe to the scheduler, and the `Runner` that stands on it.

Ray's calls have no timeout, so a job that made them itself would hang with a frozen Ray. The scheduler therefore runs
elsewhere, behind a pipe on which the job can time out: in a child process for a private Ray, and on a thread for a
joined one. `cluster/payload.py` has the messages, and `cluster/server.py` the other side.
"""

import abc
import contextlib
import os
import sys
import uuid
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from multiprocessing.connection import Connection

from shardmill.base.errors import MachineError, NoAnswer
from shardmill.cluster.payload import CANCEL, END_OF_JOB, Event, SerializedStage, results_among
from shardmill.cluster.timeouts import wait_with_timeout
from shardmill.jobs.frame.runner import R, U


class RayConnection(abc.ABC):
    """A way to one Ray. It starts closed, closes itself on any error, and can always be opened again."""

    name: str  # as messages call it
    is_private = False  # whether its workers run on this machine, as part of this program

    def __init__(self) -> None:
        self._pipe: Connection | None = None  # while it is open
        self._has_started = False  # whether the scheduler has said that Ray is up
        _connections.add(self)

    @property
    def is_open(self) -> bool:
        return self._pipe is not None

    def open(self) -> None:
        """Make it ready for a new job. A Ray that an earlier job opened is kept, unless it has become unfit."""
        if not (self._pipe and self._is_reusable()):
            self.close()
            self._pipe, self._has_started = self._start(), False

    def close(self, is_unresponsive: bool = False) -> None:
        """When this returns, none of its tasks is running."""
        if pipe := self._pipe:
            self._pipe = None
            self._stop(pipe, is_unresponsive)

    def request(self, message: SerializedStage | str) -> Generator[Event]:
        """Send a request, and yield the scheduler's events until it ends. Closing the generator cancels it."""
        pipe = self._pipe
        assert pipe
        with self._closing_on_error():
            if not self._has_started:
                yield from self._events(pipe)
                self._has_started = True
            pipe.send(message)
            del message  # with many units it is large
            try:
                yield from self._events(pipe)
            except GeneratorExit:
                if pipe is self._pipe:
                    pipe.send(CANCEL)
                    while isinstance(self._receive(pipe), tuple | str):  # a cancelled unit's error is dropped too
                        pass

    @abc.abstractmethod
    def _start(self) -> Connection:
        """Start the scheduler, and give this side of the pipe to it."""

    @abc.abstractmethod
    def _stop(self, pipe: Connection, is_unresponsive: bool) -> None:
        """End all tasks, the scheduler and the pipe."""

    @abc.abstractmethod
    def _is_reusable(self) -> bool:
        """Whether the open Ray would run a new job as a newly opened one would."""

    def _last_log(self) -> str:
        """What the scheduler printed last, to explain its death."""
        return ""

    def _receive(self, pipe: Connection) -> Event | Exception | None:
        wait_with_timeout(self.name, pipe.poll)
        message: Event | Exception | None = pipe.recv()
        return message

    def _events(self, pipe: Connection) -> Iterator[Event]:
        while (message := self._receive(pipe)) is not None:
            if isinstance(message, Exception):
                raise message
            yield message

    @contextlib.contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        """After an error or Ctrl-C, the pipe may be in the middle of a message."""
        try:
            yield
        except (EOFError, ConnectionError):
            log = self._last_log()
            self.close()
            raise MachineError(f"{self.name} stopped. --workers 0 needs no Ray.\n{log}".strip()) from None
        except BaseException as error:
            self.close(is_unresponsive=isinstance(error, NoAnswer))
            raise


def _forget_the_parents_connections() -> None:
    """A forked child must neither close its parent's Ray, nor keep it alive by holding its pipe open."""
    for connection in _connections:
        if connection._pipe:
            connection._pipe.close()
            connection._pipe = None


_connections: weakref.WeakSet[RayConnection] = weakref.WeakSet()
os.register_at_fork(after_in_child=_forget_the_parents_connections)


class RayRunner:
    """The `Runner` of one job, on a connection that other jobs may use before and after it."""

    def __init__(self, connection: RayConnection) -> None:
        self._connection, self._job_id = connection, uuid.uuid4().hex
        self._is_warm = self._has_run = False

    def warm(self) -> None:
        if not (self._is_warm and self._connection.is_open):
            self._connection.open()
            self._is_warm = True

    def run(self, work: Callable[[U], R], units: Sequence[U], gpu: bool = False) -> Generator[tuple[int, R]]:
        self.warm()
        import_path = list(filter(None, sys.path)) if self._connection.is_private else []
        events = self._connection.request(SerializedStage.of(self._job_id, work, units, gpu, import_path))
        self._has_run = True
        with contextlib.closing(events):
            yield from results_among(events)

    def close(self) -> None:
        """Closing the connection is the sure way to stop every worker. The next job opens it again."""
        if self._has_run:
            self._connection.close()

    def finish(self) -> None:
        """End a job that has succeeded, and leave the workers fit for the next one."""
        if self._has_run and self._connection.is_open:
            with contextlib.suppress(MachineError):  # the connection has closed itself, and the job's result stands
                list(self._connection.request(END_OF_JOB))
