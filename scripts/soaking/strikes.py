"""Running a command in a forked process, and striking it at its n-th operation on storage."""

import builtins
import errno
import io
import mmap
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

KINDS = ("kill", "ctrl-c", "I/O error", "lasting I/O error", "no permission", "no memory", "disk full")
_CALLS = ("open", "stat", "scandir", "pread", "fsync", "replace", "rename", "unlink", "mkdir", "rmdir")
_FINISHED, _FAILED_CLEANLY, _FAILED_ODDLY = 0, 1, 2


@dataclass(frozen=True)
class Strike:
    kind: str
    operation: int

    def hit(self, number: int) -> None:
        if number != self.operation and not (self.kind == "lasting I/O error" and number > self.operation):
            return
        if self.kind == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.kind == "ctrl-c":
            raise KeyboardInterrupt
        if self.kind == "no memory":
            raise MemoryError
        code = {"no permission": errno.EACCES, "disk full": errno.ENOSPC}.get(self.kind, errno.EIO)
        raise OSError(code, os.strerror(code))


@dataclass(frozen=True)
class Ending:
    finished: bool
    operations: int


def run_forked(command: Callable[[], object], watched: str = "", strike: Strike | None = None) -> Ending:
    """Operations on paths under `watched`, and all requests to S3, are counted."""
    with mmap.mmap(-1, 8) as shared:
        if not (child := os.fork()):
            os._exit(_run(command, watched, strike, shared))
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status not in (_FINISHED, _FAILED_CLEANLY, -signal.SIGKILL):
            raise AssertionError(f"it failed in the wrong way, with status {status}")
        return Ending(status == _FINISHED, int.from_bytes(shared))


def _run(command: Callable[[], object], watched: str, strike: Strike | None, shared: mmap.mmap) -> int:
    def operate() -> None:
        number = int.from_bytes(shared) + 1
        shared[:] = number.to_bytes(8)
        if strike:
            strike.hit(number)

    sys.stderr = io.StringIO()  # a job says that it retries
    signal.alarm(300)
    if watched:
        _watch_storage(watched, operate)
    try:
        command()
    except BaseException as error:
        # A failing machine must never be reported as bad data.
        if strike and isinstance(error, OSError | MemoryError | KeyboardInterrupt):
            return _FAILED_CLEANLY
        traceback.print_exc(file=sys.__stderr__)
        return _FAILED_ODDLY
    return _FINISHED


def _watch_storage(watched: str, operate: Callable[[], None]) -> None:
    import s3fs

    from shardmill.storage import buckets

    def counted(call: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(target: Any, *arguments: Any, **options: Any) -> Any:
            # transformers looks for a model's files with `os.path.isfile`, which hides any failure from its caller.
            is_hidden = call is plain_stat and str(target).startswith(f"{watched}/models")
            if not is_hidden and (isinstance(target, int) or str(target).startswith(watched)):
                operate()
            return call(target, *arguments, **options)

        return wrapper

    class File(io.FileIO):
        def readinto(self, buffer: Any) -> int | None:
            operate()
            return super().readinto(buffer)

        def write(self, data: Any) -> int:
            operate()
            return super().write(data)

    def open_counted(target: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
        if mode not in ("rb", "wb") or not (isinstance(target, int) or str(target).startswith(watched)):
            return plain_open(target, mode, *arguments, **options)
        operate()
        return (io.BufferedReader if mode == "rb" else io.BufferedWriter)(File(target, mode, **options))

    async def request_counted(*arguments: Any, **options: Any) -> Any:
        """Before and after, since a request can take effect and its answer be lost."""
        _operate_off_the_main_thread(operate)
        answer = await plain_request(*arguments, **options)
        _operate_off_the_main_thread(operate)
        return answer

    def range_counted(*arguments: Any) -> Any:
        _operate_off_the_main_thread(operate)
        return plain_range(*arguments)

    plain_range, buckets._get = buckets._get, range_counted
    plain_open, plain_stat, plain_request = builtins.open, os.stat, s3fs.S3FileSystem._call_s3
    builtins.open, s3fs.S3FileSystem._call_s3 = open_counted, request_counted
    for name in _CALLS:
        setattr(os, name, counted(getattr(os, name)))


def _operate_off_the_main_thread(operate: Callable[[], None]) -> None:
    try:
        operate()
    except KeyboardInterrupt:  # raised here, it would end fsspec's event loop
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
