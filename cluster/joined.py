"""A Ray that someone else started: a cluster, or the one that the calling program already uses."""

import contextlib
import logging
import os
import pickle
import socket
import sys
from collections.abc import Callable, Generator, Sequence

from shardmill.cluster.connect import PACKAGE, inside_ray_job
from shardmill.cluster.payload import Order
from shardmill.formats.errors import ShardmillError
from shardmill.jobs.runner import R, U


class JoinedRay:
    def __init__(self, address: str, workers: int | None) -> None:
        self._address, self._workers = address, workers
        self._connected_here = False

    def warm(self) -> None:
        os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
        import ray

        if ray.is_initialized():
            return
        try:
            host, _, port = self._address.rpartition(":")
            if port.isdecimal():  # Ray itself tries a closed port for many minutes
                socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
            # A submitted job already has the code, and Ray refuses to ship it twice.
            shipped = None if inside_ray_job() else {"py_modules": [PACKAGE], "excludes": ["__pycache__"]}
            ray.init(self._address, runtime_env=shipped, logging_level=logging.ERROR, log_to_driver=False)
        except Exception as error:
            raise ShardmillError(f"The Ray cluster at {self._address} cannot be joined: {error}") from None
        self._connected_here = True

    def run(self, work: Callable[[U], R], units: Sequence[U], gpu: bool = False) -> Generator[tuple[int, R]]:
        self.warm()
        import ray

        from shardmill.cluster.scheduler import Scheduler

        if not ray.cluster_resources().get("CPU"):
            print("The cluster has no workers yet. Waiting for some to join.", file=sys.stderr, flush=True)
        with contextlib.closing(Scheduler(Order.pack(work, units, gpu), self._workers).results()) as results:
            for number, result in filter(None, results):
                yield number, pickle.loads(result)

    def close(self) -> None:
        if self._connected_here:
            sys.modules["ray"].shutdown()
