"""The child process that holds a private Ray and runs orders on it. All use of Ray's private start-up code is here."""

import contextlib
import logging
import os
import select
import shutil
import signal
import sys
import threading
from multiprocessing.connection import Connection
from typing import Any

import ray
from ray._private import node, services, utils

from shardmill.cluster.scheduler import Scheduler

_OBJECT_STORE_BYTES = 512 << 20  # it holds one order's work, and no data


def start_ray(folder: str, workers: int | None) -> None:
    def skip(*_: Any, **__: Any) -> tuple[str, None]:
        return "", None

    # The API server asks cloud metadata addresses where it runs, even with usage statistics off.
    services.start_api_server = skip
    # Nothing here scales, forwards logs or exports metrics, and these take seconds to start.
    node.Node.start_monitor = node.Node.start_log_monitor = skip
    utils.get_dashboard_dependency_error = ImportError
    ray.init(
        address="local",
        num_cpus=workers or len(os.sched_getaffinity(0)) if sys.platform == "linux" else workers,
        include_dashboard=False,
        object_store_memory=_OBJECT_STORE_BYTES,
        logging_level=logging.ERROR,
        log_to_driver=False,
        _temp_dir=folder,
    )


def end_with_the_job(pipe: Connection, folder: str) -> None:
    hang_up = select.poll()
    hang_up.register(pipe.fileno(), select.POLLHUP)
    hang_up.poll()
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


def serve(pipe: Connection) -> None:
    """Each order is answered with its results, then None or an error. A None from the job stops it early."""
    while True:
        if (order := pipe.recv()) is None:
            continue  # that order had ended already
        ending: Exception | None = None
        try:
            with contextlib.closing(Scheduler(order, None).results()) as results:
                for result in results:
                    if pipe.poll():
                        break
                    if result:
                        pipe.send(result)
        except Exception as error:
            ending = error
        pipe.send(ending)


def main(descriptor: str, folder: str, workers: str) -> None:
    os.set_inheritable(int(descriptor), False)
    pipe = Connection(int(descriptor))
    watcher = threading.Thread(target=end_with_the_job, args=(pipe, folder), daemon=True)
    watcher.start()
    start_ray(folder, int(workers) or None)
    with contextlib.suppress(EOFError, ConnectionError):
        serve(pipe)
    watcher.join()


if __name__ == "__main__":
    main(*sys.argv[1:])
