"""The child process that holds a private Ray and runs orders on it."""

import contextlib
import os
import select
import shutil
import sys
import threading
from multiprocessing.connection import Connection

from shardmill.base.errors import ShardmillError
from shardmill.cluster.posix_session import end_session
from shardmill.cluster.quiet_ray import start_quiet_ray
from shardmill.cluster.scheduler import Scheduler


def end_with_the_job(pipe: Connection, folder: str) -> None:
    hang_up = select.poll()
    hang_up.register(pipe.fileno(), select.POLLHUP)
    hang_up.poll()
    end_session(os.getpid())
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def serve(pipe: Connection) -> None:
    """Each order is answered with its events, then None or an error. A None from the job stops it early."""
    while True:
        if (order := pipe.recv()) is None:
            continue  # that order had ended already
        ending: Exception | None = None
        try:
            with contextlib.closing(Scheduler(order, None).events()) as events:
                for event in events:
                    if pipe.poll():
                        break
                    pipe.send(event)
        except Exception as error:
            ending = error
        pipe.send(ending)


def main(descriptor: str, folder: str, workers: str) -> None:
    os.set_inheritable(int(descriptor), False)
    pipe = Connection(int(descriptor))
    watcher = threading.Thread(target=end_with_the_job, args=(pipe, folder), daemon=True)
    watcher.start()
    with contextlib.suppress(EOFError, BrokenPipeError, ConnectionResetError):
        try:
            start_quiet_ray(folder, int(workers))
        except ShardmillError as refusal:
            pipe.send(refusal)
        else:
            pipe.send(None)
            serve(pipe)
    watcher.join()


if __name__ == "__main__":
    main(*sys.argv[1:])
