"""A Ray for one job on one machine, held by a child process.

The child starts while the job plans, keeps Ray's settings out of the calling program, and leads a session that ends
with the job: when the job closes it, and when the job is killed.
"""

import contextlib
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Generator, Iterator, Sequence
from multiprocessing import Pipe

from shardmill.base.errors import MachineError
from shardmill.cluster.payload import Event, WorkOrder, results_among
from shardmill.cluster.posix_session import end_session
from shardmill.cluster.quota import default_workers
from shardmill.cluster.runtime_env import PACKAGE
from shardmill.cluster.timeouts import await_answer
from shardmill.jobs.frame.runner import R, U

_QUIET_AND_PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on every system, this means loopback only
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_preload_python_modules": "shardmill.cluster.worker,shardmill.jobs.rows.job",  # while the driver plans
    "OPENBLAS_NUM_THREADS": "1",
}
_FOR_OTHER_RAYS = ("RAY_ADDRESS", "RAY_REDIS_ADDRESS", "RAY_RUNTIME_ENV_HOOK")


class PrivateRay:
    def __init__(self, workers: int | None) -> None:
        self._workers = workers
        self._host: subprocess.Popen[bytes] | None = None

    def warm(self) -> None:
        if self._host:
            return
        # Ray's sockets go here, and a socket's path may have 107 bytes at most.
        self._folder = tempfile.mkdtemp(prefix="shardmill-", dir="/tmp" if len(tempfile.gettempdir()) > 16 else None)
        self._pipe, theirs = Pipe()
        self._is_ready = False
        environment = {name: value for name, value in os.environ.items() if name not in _FOR_OTHER_RAYS}
        environment |= _QUIET_AND_PRIVATE | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
        environment["PYTHONPATH"] = os.pathsep.join([*filter(None, sys.path), os.path.dirname(PACKAGE)])
        arguments = [str(theirs.fileno()), self._folder, str(self._workers or default_workers())]
        with theirs, open(os.path.join(self._folder, "host.log"), "wb") as log:
            self._host = subprocess.Popen(
                [sys.executable, "-P", "-m", "shardmill.cluster.private_host", *arguments],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def run(self, work: Callable[[U], R], units: Sequence[U], gpu: bool = False) -> Generator[tuple[int, R]]:
        self.warm()
        order = WorkOrder.pack(work, units, gpu)
        with self._closing_if_broken():
            if not self._is_ready:
                self._await_the_end()
                self._is_ready = True
            self._pipe.send(order)
            del order  # the host has it now, and with many units it is large
            try:
                yield from results_among(self._events())
            except GeneratorExit:
                self._pipe.send(None)
                with contextlib.suppress(_Failure):  # of a unit that is no longer wanted
                    self._await_the_end()
                raise

    def close(self) -> None:
        if self._host:
            end_session(self._host.pid)  # everything of value is on disk, so nothing needs a graceful end
            self._host.wait()
            self._host = None
            self._pipe.close()
            shutil.rmtree(self._folder, ignore_errors=True)

    def _events(self) -> Iterator[Event]:
        """What the host sends, up to the end of its start or of an order."""
        while True:
            await_answer("The local Ray", self._pipe.poll)
            message = self._pipe.recv()
            if message is None:
                return
            if isinstance(message, Exception):
                raise _Failure from message
            yield message

    def _await_the_end(self) -> None:
        """Of the host's start, or of an order whose events are no longer wanted."""
        for _ in self._events():
            pass

    @contextlib.contextmanager
    def _closing_if_broken(self) -> Iterator[None]:
        try:
            yield
        except GeneratorExit:
            raise
        except _Failure as failure:
            assert failure.__cause__
            if not self._is_ready:
                self.close()
            raise failure.__cause__ from None
        except (EOFError, ConnectionError):
            with open(os.path.join(self._folder, "host.log"), errors="replace") as log:
                last_words = log.read()[-1500:].strip()
            self.close()
            raise MachineError(f"The local Ray stopped. --workers 0 needs no Ray.\n{last_words}".strip()) from None
        except BaseException:
            self.close()
            raise


class _Failure(Exception):
    """The host reports an error, which is this one's cause, and is itself still well."""
