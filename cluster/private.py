"""A Ray on this machine for this program alone, held by a child process: the host.

The host starts while the job plans, and keeps Ray's settings and imports out of the calling program. It leads a POSIX
session, all of whose processes are killed when the connection closes, and also when the program is killed.
"""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from shardmill.cluster.connection import RayConnection
from shardmill.cluster.posix_session import kill_posix_session
from shardmill.cluster.quota import default_workers
from shardmill.cluster.runtime_env import PACKAGE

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


class PrivateRay(RayConnection):
    name, is_private = "The local Ray", True

    def __init__(self, workers: int | None) -> None:
        super().__init__()
        self._workers = workers

    def _start(self) -> Connection:
        # Ray's sockets go here, and a socket's path may have 107 bytes at most.
        self._folder = tempfile.mkdtemp(prefix="shardmill-", dir="/tmp" if len(tempfile.gettempdir()) > 16 else None)
        self._inherited = os.getcwd(), dict(os.environ)
        ours, theirs = Pipe()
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
        return ours

    def _is_reusable(self) -> bool:
        """Libraries read the environment once, and clients keep their credentials, so a change needs new processes."""
        return self._host.poll() is None and self._inherited == (os.getcwd(), dict(os.environ))

    def _stop(self, pipe: Connection, is_unresponsive: bool) -> None:
        kill_posix_session(self._host.pid)  # everything of value is on disk, so nothing needs a graceful end
        self._host.wait()
        pipe.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _last_log(self) -> str:
        return Path(self._folder, "host.log").read_text(errors="replace")[-1500:].strip()
