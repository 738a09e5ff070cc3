"""Temporary folders that a killed process does not leave behind for good.

A process locks its folder while it uses it, and the kernel drops that lock when the process dies. So a folder whose
lock is free is abandoned, and whoever next needs a folder removes it.
"""

import contextlib
import fcntl
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator


@contextlib.contextmanager
def scratch_folder() -> Iterator[str]:
    """The path of a new folder in the temporary one, which lasts until the block ends."""
    prefix = f"shardmill-scratch-{socket.gethostname()}@"  # another machine's lock on a shared disk may not show here
    _remove_abandoned(prefix)
    with contextlib.ExitStack() as stack:
        while not _try_to_lock(folder := tempfile.mkdtemp(prefix=prefix), stack):
            pass  # another process has taken it for abandoned before it was locked
        stack.callback(shutil.rmtree, folder)
        yield folder


def _remove_abandoned(prefix: str) -> None:
    parent = tempfile.gettempdir()
    for folder in (os.path.join(parent, name) for name in os.listdir(parent) if name.startswith(prefix)):
        with contextlib.suppress(PermissionError, NotADirectoryError), contextlib.ExitStack() as stack:  # not ours
            if _try_to_lock(folder, stack):
                shutil.rmtree(folder)


def _try_to_lock(folder: str, stack: contextlib.ExitStack) -> bool:
    """Lock a folder until the stack closes. False if another process has the lock, or has removed the folder."""
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        stack.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.stat(folder)
    except (BlockingIOError, FileNotFoundError):
        return False
    return True
