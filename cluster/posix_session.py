"""Killing a private Ray. Each worker leads a process group of its own, but all share the host's POSIX session."""

import contextlib
import os
import time

import psutil

_MOST_SECONDS = 10  # a process that waits for a dead disk cannot be killed


def kill_posix_session(leader: int) -> None:
    """Kill all its processes but the caller, and wait for their end. One may fork meanwhile, hence the rounds."""
    deadline = time.monotonic() + _MOST_SECONDS
    while _kill_members(leader) and time.monotonic() < deadline:
        time.sleep(0.005)


def _kill_members(leader: int) -> bool:
    found = False
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if pid not in (0, os.getpid()) and os.getsid(pid) == leader:
                process = psutil.Process(pid)
                # A process shows as a zombie once its first thread is gone, and the others may still be writing.
                if process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                    process.kill()
                    found = True
    return found
