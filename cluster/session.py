"""Sessions: which Ray a job runs on, and for how long that Ray lives.

Starting Ray takes seconds, which is most of a small job. So a Ray is shared, and counts its users: the sessions that
are open on it, and the jobs that are running on it. The last user to leave closes it. A job outside any session is
its Ray's only user, so there is one path for both.

A setting that a job or a nested session leaves out is that of the enclosing session. If all settings then agree, it
shares that session's Ray. If not, it gets a Ray of its own, so no setting is ever ignored.
"""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Self

from shardmill.base.errors import require
from shardmill.cluster.runtime_env import inside_ray_job

if TYPE_CHECKING:
    from shardmill.cluster.connection import RayConnection
    from shardmill.jobs.frame.runner import Runner

_open_sessions: list["Session"] = []  # of all threads, in the order in which they were opened


class Session:
    """One Ray for all the jobs of a `with` block. The first job that needs it starts it, and the block's end closes it.

        with shardmill.Session(workers=8):
            shardmill.tokenize("corpus", tokenizer="openai-community/gpt2", out="web")
            shardmill.dedup("web")

    `address` and `workers` mean what they mean to a job, and are the defaults of the jobs in the block.
    """

    def __init__(self, *, address: str | None = None, workers: int | None = None) -> None:
        self._address, self._workers = address, workers

    def __enter__(self) -> Self:
        require(self not in _open_sessions, "This session is already open. To nest sessions, make another one.")
        self._thread, self._ray = threading.current_thread(), _SharedRay.join(self._address, self._workers)
        _open_sessions.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _open_sessions.remove(self)
        self._ray.leave()


class _SharedRay:
    """A connection to Ray, which stays closed until a job opens it, and the count of those who may use it."""

    def __init__(self, address: str | None, workers: int | None) -> None:
        require(workers is None or workers >= 0, "--workers must not be negative.")
        require(not (address and workers == 0), "--workers 0 uses no Ray, so it excludes --address.")
        require(
            not (address and "://" in address),
            "--address takes a head node's HOST:PORT, or auto, on a machine of the cluster. From outside, use "
            "`shardmill submit --address http://HOST:8265`.",
        )
        self.address, self.workers, self.users = address, workers, 0
        self.connection = None if workers == 0 else _connection_to(address, workers)
        self.job_lock = threading.RLock()  # a connection serves one job at a time
        self._pid = os.getpid()

    @classmethod
    def join(cls, address: str | None, workers: int | None) -> "_SharedRay":
        """Become a user of the Ray for these settings. A forked child inherits settings, but never shares a Ray."""
        shared = _enclosing_ray()
        if shared and address in (None, shared.address):
            address = None if workers == 0 and not address else shared.address
            workers = shared.workers if workers is None else workers
        if not shared or (shared.address, shared.workers, shared._pid) != (address, workers, os.getpid()):
            shared = cls(address, workers)
        shared.users += 1
        return shared

    def leave(self) -> None:
        self.users -= 1
        if self.connection and not self.users:
            with self.job_lock:
                self.connection.close()


def _enclosing_ray() -> _SharedRay | None:
    """The Ray of this thread's innermost session. A thread without one, as in a pool, takes the newest session."""
    own = [session for session in _open_sessions if session._thread is threading.current_thread()]
    return next((session._ray for session in reversed(own or _open_sessions)), None)


def _connection_to(address: str | None, workers: int | None) -> "RayConnection":
    from shardmill.cluster.joined import JoinedRay
    from shardmill.cluster.private import PrivateRay

    if address or inside_ray_job() or ("ray" in sys.modules and sys.modules["ray"].is_initialized()):
        return JoinedRay(address or "auto", workers)
    return PrivateRay(workers)


def session_address() -> str | None:
    """The address of the cluster that the enclosing session names, if there is one."""
    return shared.address if (shared := _enclosing_ray()) else None


@contextlib.contextmanager
def job_runner(address: str | None, workers: int | None, threads: int = 1) -> Iterator["Runner"]:
    """The runner for one job. With 0 workers, the job's units run in this process, on `threads` threads."""
    from shardmill.cluster.connection import RayRunner
    from shardmill.jobs.frame.runner import InlineRunner

    shared = _SharedRay.join(address, workers)
    try:
        if shared.connection is None:
            yield InlineRunner(threads)
            return
        with shared.job_lock:
            runner = RayRunner(shared.connection)
            try:
                yield runner
            except BaseException:
                runner.close()
                raise
            if shared.users > 1:
                runner.finish()
    finally:
        shared.leave()
