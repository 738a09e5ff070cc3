"""A Ray for one job on one machine, held by a child process.

The child starts while the job plans, keeps Ray's settings out of the calling program, and leads a process group
that ends with the job: when the job closes it, and when the job is killed.
"""

import contextlib
import os
import pickle
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Generator, Sequence
from multiprocessing import Pipe
from typing import Any

from shardmill.cluster.connect import PACKAGE
from shardmill.cluster.payload import Order
from shardmill.formats.errors import ShardmillError
from shardmill.jobs.runner import R, U

_QUIET_AND_PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on every system, this means loopback only
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_preload_python_modules": "shardmill.cluster.scheduler,shardmill.jobs.rows.job",  # while the driver plans
    "OPENBLAS_NUM_THREADS": "1",
}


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
        environment = {
            name: value for name, value in os.environ.items() if name not in ("RAY_ADDRESS", "RAY_REDIS_ADDRESS")
        }
        environment |= _QUIET_AND_PRIVATE | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
        environment["PYTHONPATH"] = os.pathsep.join([*filter(None, sys.path), os.path.dirname(PACKAGE)])
        arguments = [str(theirs.fileno()), self._folder, str(self._workers or 0)]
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
        self._talk(self._pipe.send, Order.pack(work, units, gpu))
        try:
            while isinstance(message := self._talk(self._pipe.recv), tuple):
                yield message[0], pickle.loads(message[1])
        except GeneratorExit:
            self._talk(self._pipe.send, None)
            while isinstance(self._talk(self._pipe.recv), tuple):
                pass  # results that were already on their way
            raise
        except BaseException:
            self.close()  # before the output's lock is released
            raise
        if message is not None:
            raise message

    def close(self) -> None:
        if self._host:
            # Everything of value is on disk, so nothing needs a graceful end.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._host.pid, signal.SIGKILL)
            self._host.wait()
            self._host = None
            self._pipe.close()
            shutil.rmtree(self._folder, ignore_errors=True)

    def _talk(self, call: Callable[..., Any], *message: object) -> Any:
        try:
            return call(*message)
        except (EOFError, ConnectionError):
            with open(os.path.join(self._folder, "host.log"), errors="replace") as log:
                last_words = log.read()[-1500:].strip()
            raise ShardmillError(
                f"The local Ray stopped. Run again to resume; --workers 0 needs no Ray.\n{last_words}"
            ) from None
