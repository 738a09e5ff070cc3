"""The child process that starts a private Ray and runs the scheduler on it."""

import contextlib
import os
import select
import shutil
import sys
import threading
from multiprocessing.connection import Connection

from shardmill.base.errors import ShardmillError
from shardmill.cluster.posix_session import kill_posix_session
from shardmill.cluster.quiet_ray import start_quiet_ray
from shardmill.cluster.retiring import UsedWorkers
from shardmill.cluster.server import serve


def exit_with_the_parent(pipe: Connection, folder: str) -> None:
    """Wait until the other side of the pipe closes, as it does when its process is killed, and then leave nothing."""
    hang_up = select.poll()
    hang_up.register(pipe.fileno(), select.POLLHUP)
    hang_up.poll()
    kill_posix_session(os.getpid())
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def main(descriptor: str, folder: str, workers: str) -> None:
    os.set_inheritable(int(descriptor), False)
    pipe = Connection(int(descriptor))
    watchdog = threading.Thread(target=exit_with_the_parent, args=(pipe, folder), daemon=True)
    watchdog.start()
    try:
        start_quiet_ray(folder, int(workers))
    except ShardmillError as refusal:
        with contextlib.suppress(ConnectionError):
            pipe.send(refusal)
    else:
        serve(pipe, None, UsedWorkers())
    watchdog.join()


if __name__ == "__main__":
    main(*sys.argv[1:])
