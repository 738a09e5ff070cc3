"""A Ray that someone else started: a cluster, or the one that the calling program already uses."""

import atexit
import contextlib
import ipaddress
import logging
import os
import socket
import sys
import threading
from concurrent.futures import Future
from multiprocessing.connection import Connection, Pipe

from shardmill.base.errors import MachineError, NoAnswer, require
from shardmill.base.threads import Background
from shardmill.cluster.connection import RayConnection
from shardmill.cluster.runtime_env import inside_ray_job, with_our_code
from shardmill.cluster.timeouts import call_with_timeout

# A process has one Ray client. If shardmill connected it, these are its users, each with the id of its process, and
# the last of them disconnects it. A client that the calling program connected is left alone.
_client_users: dict["JoinedRay", int] = {}
_client_lock = threading.Lock()


class JoinedRay(RayConnection):
    def __init__(self, address: str, workers: int | None) -> None:
        super().__init__()
        self._address, self._workers, self.name = address, workers, f"The Ray cluster at {address}"
        self._served: Future[None] | None = None

    def _start(self) -> Connection:
        require(
            set(_client_users.values()) <= {os.getpid()},
            "This process was forked from one that has joined a Ray cluster, and Ray does not survive a fork. Start "
            "it with multiprocessing's spawn method, or pass workers=0.",
        )
        os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
        import ray  # noqa: F401  (not on another thread, where it could deadlock with this one's imports)

        try:
            call_with_timeout(self.name, self._connect)
        except BaseException as error:
            self._leave(is_unresponsive=isinstance(error, NoAnswer))
            raise
        ours, theirs = Pipe()
        self._served = Background().submit(lambda: self._serve(theirs))
        return ours

    def _connect(self) -> None:
        import ray

        host, _, port = self._address.rpartition(":")
        with _client_lock:
            if _client_users or not ray.is_initialized():
                _client_users[self] = os.getpid()
            try:
                ip = None
                if port.isdecimal():  # Ray itself tries a closed port for many minutes
                    with socket.create_connection((host.strip("[]"), int(port)), timeout=10) as probe:
                        ip = probe.getpeername()[0]
                if not ray.is_initialized():
                    # A submitted job already has the code, and Ray refuses to ship it twice.
                    shipped = None if inside_ray_job() else with_our_code({})
                    ray.init(self._address, runtime_env=shipped, logging_level=logging.ERROR, log_to_driver=False)
                    return
            except Exception as error:
                raise MachineError(f"{self.name} cannot be joined: {error}") from None
        joined = ray.get_runtime_context().gcs_address
        joined_ip, _, joined_port = joined.rpartition(":")
        is_same_host = ip and (ip == joined_ip.strip("[]") or ipaddress.ip_address(ip).is_loopback)
        require(
            self._address == "auto" or (is_same_host and port == joined_port),
            f"This process has joined the Ray cluster at {joined}, so it cannot also join {self._address}. Leave out "
            "the address, or run this job in another process.",
        )

    def _serve(self, pipe: Connection) -> None:
        with pipe:
            from shardmill.cluster.retiring import UsedWorkers
            from shardmill.cluster.server import serve

            serve(pipe, self._workers, used := UsedWorkers())
        if self not in _client_users:  # the calling program stays connected, and so keeps its workers
            used.retire_if_spent()

    def _is_reusable(self) -> bool:
        return bool(sys.modules["ray"].is_initialized())

    def _stop(self, pipe: Connection, is_unresponsive: bool) -> None:
        pipe.close()  # at which the scheduler ends its tasks
        self._leave(is_unresponsive)

    def _leave(self, is_unresponsive: bool) -> None:
        """Disconnect, unless Ray is unresponsive: that would hang, now or when the program exits."""
        if not is_unresponsive:
            with contextlib.suppress(NoAnswer):
                return call_with_timeout(self.name, self._disconnect)
        _client_users.pop(self, None)
        atexit.unregister(sys.modules["ray"].shutdown)

    def _disconnect(self) -> None:
        if self._served:
            self._served.exception()  # waits for the scheduler's end
        with _client_lock:
            if _client_users.pop(self, None) and not _client_users:
                sys.modules["ray"].shutdown()
