"""Whose fault an error is: the machine's or the data's. This is the one place that decides.

Only a row or a file that is itself bad may be skipped. Decoders and users' functions report a full memory or a dropped
connection with the same types as bad input, so any code that turns an exception into a verdict on the data calls
`raise_if_machine_fault` first. In doubt the machine is blamed, because that fails a job and loses nothing.
"""

import enum
import errno
import os
import re
import traceback
from collections.abc import Iterator
from pathlib import Path

from shardmill.formats.errors import MachineError, ShardmillError

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# A bad name or offset in the data can cause these, so they prove nothing about the machine.
_BAD_ARGUMENT = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG, errno.EINVAL)
_REFUSED = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSYS, *DISK_FULL)

# zstd, zlib, Arrow, Pillow, PyTorch and threading each say this in words, under a general type.
_NO_MEMORY = re.compile(
    r"out of memory|not enough memory|insufficient memory|memory_allocation|allocation (error|failed)|bad_alloc"
    r"|(can't|cannot|could not|unable to|failed to) allocate|[mr]e?alloc of size|Error -4 while|can't start new thread",
    re.IGNORECASE,
)
# Clients derive their errors from no common type, and are too slow to import, so they are known by name.
_NETWORK_TYPE = re.compile(
    r"Timeout|Connect|RateLimit|Throttl|TooManyRequests|Unavailable|Network|Transport|Proxy|SSL|URLError|gaierror"
    r"|IncompleteRead|ChunkedEncoding|ClientPayload|ProtocolError|MaxRetry|HTTPClientError|RpcError"
)
_CREDENTIALS_TYPE = re.compile(r"Credential|Authenticat|PermissionDenied|Forbidden|Unauthorized")
TOO_MANY_REQUESTS = 429


class Fault(enum.Enum):
    PASSING = "another attempt may succeed"
    LASTING = "someone must mend the machine first"


def machine_fault(error: BaseException) -> Fault | None:
    """None if nothing shows that the machine failed, in the error or in those that it wraps."""
    for link in _chain(error):
        if isinstance(link, ShardmillError):  # ours have been judged already
            return Fault.LASTING if isinstance(link, MachineError) else None
        if status := _status_of(link):
            return _fault_in_status(status)
        if fault := _fault_in_type(link):
            return fault
    return None


def raise_if_machine_fault(error: BaseException) -> None:
    if machine_fault(error):
        raise error


def lacks_a_file(error: BaseException, row: object) -> bool:
    """A file that a row names can be the row's own fault, if its folder is there. Any other is the machine's lack."""
    missing = next((link for link in _chain(error) if isinstance(link, FileNotFoundError)), None)
    if missing is None:
        return False
    if not isinstance(missing.filename, str | os.PathLike):
        return True
    path = Path(missing.filename)
    return path.stem not in repr(row) or not path.parent.is_dir()


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        return True
    # These quote the data, which may hold any words.
    quotes_data = type(error).__module__ == "builtins" and not isinstance(error, OSError | RuntimeError)
    return not quotes_data and bool(_NO_MEMORY.search(str(error)))


def http_status(error: BaseException) -> int | None:
    return next(filter(None, map(_status_of, _chain(error))), None)


def seconds_asked(error: BaseException) -> float | None:
    """How long a server has asked us to stay away: by `Retry-After`, or by the Hub's `RateLimit`."""
    for link in _chain(error):
        headers = getattr(getattr(link, "response", link), "headers", None) or {}
        if (retry_after := str(headers.get("Retry-After", ""))).isdecimal():
            return float(retry_after)
        if reset := re.search(r"\br=0\s*;\s*t=(\d+)", str(headers.get("RateLimit", ""))):
            return float(reset[1])
    return None


def explain(error: BaseException) -> str:
    """One error as part of a sentence, with whatever notes were added on its way up."""
    cause = "it ran out of memory" if is_out_of_memory(error) else f"{type(error).__name__}: {error}".strip()
    return ", ".join([cause, *getattr(error, "__notes__", [])])


def _chain(error: BaseException) -> Iterator[BaseException]:
    waiting, seen = [error], set()
    while waiting:
        link = waiting.pop(0)
        if id(link) in seen:
            continue
        seen.add(id(link))
        yield link
        if isinstance(link, BaseExceptionGroup):
            waiting += link.exceptions
        if link.__cause__:
            waiting.append(link.__cause__)
        elif link.__context__ and _caught_within(link.__context__, link):
            waiting.append(link.__context__)


def _caught_within(earlier: BaseException, error: BaseException) -> bool:
    """False for an error that some caller far above was handling anyway, as when it runs a failed job again."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return earlier.__traceback__ is not None and earlier.__traceback__.tb_frame in frames


def _status_of(error: BaseException) -> int | None:
    """As botocore, httpx, requests, the model APIs' clients, aiohttp and urllib keep it."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        found = [response.get("ResponseMetadata", {}).get("HTTPStatusCode")]
    else:
        found = [getattr(holder, name, None) for holder in (response, error) for name in ("status_code", "status")]
    return next((status for status in found if isinstance(status, int) and 400 <= status < 600), None)


def _fault_in_status(status: int) -> Fault | None:
    if status in (401, 402, 403, 407, 501):
        return Fault.LASTING
    if status in (408, 425, TOO_MANY_REQUESTS) or status >= 500:
        return Fault.PASSING
    return None  # the server is well, and what was asked for is bad or gone


def _fault_in_type(error: BaseException) -> Fault | None:
    type_names = " ".join(kind.__name__ for kind in type(error).__mro__)
    if isinstance(error, ImportError | PermissionError) or _CREDENTIALS_TYPE.search(type_names):
        return Fault.LASTING
    if is_out_of_memory(error) or _NETWORK_TYPE.search(type_names):
        return Fault.PASSING
    # A failed system call has a number. A decoder's OSError has none.
    if isinstance(error, OSError) and error.errno and error.errno not in _BAD_ARGUMENT:
        return Fault.LASTING if error.errno in _REFUSED else Fault.PASSING
    return None
