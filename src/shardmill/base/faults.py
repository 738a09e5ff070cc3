"""Deciding whether an exception is the fault of the machine or of the data. No other module decides that.

A job may skip a row or a file only if that row or file is itself bad. An exception's type does not tell: decoders and
users' functions report a full memory or a dropped connection with the same types as bad input, and a job that skipped
those would lose sound rows in silence.

So `machine_fault` looks through an exception and all that it wraps for signs of the machine: an HTTP status, an errno,
a class name such as `ReadTimeout`, or a message about memory. Any code that turns an exception into a verdict on the
data calls `raise_if_machine_fault` first. In doubt the machine is blamed, because that fails a job and loses nothing.
A damaged dataset counts as the machine's fault too: the row that was being processed did not cause it.
"""

import dis
import enum
import errno
import os
import re
import subprocess
import traceback
from collections.abc import Iterator
from pathlib import Path

from shardmill.base.errors import DamagedData, MachineError, ShardmillError

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# A bad name or offset in the data can cause these, so they prove nothing about the machine.
_BAD_ARGUMENT = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG, errno.EINVAL)
_REFUSED = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSYS, *DISK_FULL)

# zstd, zlib, Arrow, Pillow, PyTorch and threading each report a failed allocation under a general type.
_NO_MEMORY = re.compile(
    r"out of memory|not enough memory|insufficient memory|memory_allocation|allocation (error|failed)|bad_alloc"
    r"|(can't|cannot|could not|unable to|failed to) allocate|[mr]e?alloc of size|Error -4 while|can't start new thread",
    re.IGNORECASE,
)
# Clients derive their errors from no common type, and are too slow to import, so they are known by name. The telling
# word must end the name, or that of a base class: `NetworkXError` and `ForbiddenWordError` are about something else.
_ENDING = r"(Error|Exception|Failure|Failed|Exceeded|Expired|Reached)?\b"
_NETWORK_TYPE = re.compile(
    r"(Timed?[oO]ut|Connect(ion|or)?(Refused|Reset|Aborted|Closed|Lost|NotAvailable|State)?|RateLimit(ed)?"
    r"|Throttl(e|ed|ing)|TooManyRequests|Transport|Proxy(URL|Scheme\w+)?|SSL|\bURL|gaierror|IncompleteRead"
    r"|(\b|Service|Server|Backend|Resource|Temporarily|Actor|Replica|Deployment)Unavailable"
    r"|(\b|API|Api|Client|Socket)Network|ChunkedEncoding|ClientPayload|ProtocolError|MaxRetry|HTTPClient|Rpc)" + _ENDING
)
_CREDENTIALS_TYPE = re.compile(
    r"(Credentials?(Retrieval|NotFound|Unavailable)?|Authenticat(ion|ed)(Required)?|Unauthenticated|PermissionDenied"
    rf"|Forbidden|Unauthorized(Access|SSOToken)?){_ENDING}"
)
_PATH = re.compile(r"[^\s'\"]+\.\w+|/[^\s'\"]+")
_KILLED, _NO_SUCH_PROGRAM = (-9, 137), 127  # how a child process ends; the out-of-memory killer sends signal 9
_FORBIDDEN, TOO_MANY_REQUESTS = 403, 429


class Fault(enum.Enum):
    """Whether a fault of the machine is worth a retry."""

    TRANSIENT = "another attempt may succeed"
    PERMANENT = "someone must mend the machine first"


# AWS gives these a status that blames the request. An answer to a HEAD has no body, so an expired token is just "400".
_AWS_CODES = {
    **dict.fromkeys(("400", "ExpiredToken", "ExpiredTokenException", "InvalidToken"), Fault.PERMANENT),
    **dict.fromkeys(("TokenRefreshRequired", "AuthorizationHeaderMalformed"), Fault.PERMANENT),
    **dict.fromkeys(("RequestTimeout", "IncompleteBody", "ConditionalRequestConflict"), Fault.TRANSIENT),
    **dict.fromkeys(("Throttling", "ThrottlingException"), Fault.TRANSIENT),
}


def machine_fault(error: BaseException) -> Fault | None:
    """The kind of machine fault that an error shows, or that one of its causes shows. None if there is no sign."""
    for link in _chain(error):
        if isinstance(link, ShardmillError):  # our own errors say by their class whose fault they are
            return Fault.PERMANENT if isinstance(link, MachineError | DamagedData) else None
        if status := _status_of(link):
            return _fault_in_status(status) or _AWS_CODES.get(_aws_code_of(link))
        if fault := _fault_in_type(link):
            return fault
    return None


def raise_if_machine_fault(error: BaseException) -> None:
    """Raise the error again unless the data can be blamed for it. Call this before skipping or rejecting anything."""
    if machine_fault(error):
        raise error


def lacks_a_file(error: BaseException, row: object) -> bool:
    """Whether a user's function failed on `row` because this machine lacks a file, such as a model or a word list.

    A missing file is the row's own fault only if one of the row's values names it and its folder exists.
    """
    missing = next((link for link in _chain(error) if isinstance(link, FileNotFoundError)), None)
    if missing is None:
        return False
    # NumPy and Arrow name the file only in their message.
    names = [missing.filename] if isinstance(missing.filename, str | os.PathLike) else _PATH.findall(str(missing))
    return not any(path.parent.is_dir() and _is_named_by(path, row) for path in map(Path, names))


def _is_named_by(path: Path, value: object) -> bool:
    """Whether a string or an integer anywhere in `value` is part of the file's name."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return any(_is_named_by(path, member) for member in value)
    if type(value) not in (str, int):
        return False
    name = os.path.basename(str(value))
    if not name or name not in path.name:
        return False
    return bool(re.search(rf"(?<![^\W_])0*{re.escape(name)}(?![^\W_])", path.name))  # a whole word, or zero-padded


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error reports a failed allocation, by its type, its errno or its message."""
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        return True
    # A ValueError or a KeyError quotes the data, which may hold any words.
    quotes_data = type(error).__module__ == "builtins" and not isinstance(error, OSError | RuntimeError)
    return not quotes_data and bool(_NO_MEMORY.search(str(error)))


def http_status(error: BaseException) -> int | None:
    """The status from 400 to 599 that an error or one of its causes carries, if any."""
    return next(filter(None, map(_status_of, _chain(error))), None)


def retry_after_seconds(error: BaseException) -> float | None:
    """The seconds that a server has asked us to wait, in a `Retry-After` header or in the Hub's `RateLimit`."""
    for link in _chain(error):
        headers = getattr(getattr(link, "response", link), "headers", None) or {}
        if (retry_after := str(headers.get("Retry-After", ""))).isdecimal():
            return float(retry_after)
        if reset := re.search(r"\br=0\s*;\s*t=(\d+)", str(headers.get("RateLimit", ""))):
            return float(reset[1])
    return None


def explain(error: BaseException) -> str:
    """Describe an error as part of a sentence, with the notes that were added to it."""
    cause = "it ran out of memory" if is_out_of_memory(error) else f"{type(error).__name__}: {error}".strip()
    return ", ".join([cause, *getattr(error, "__notes__", [])])


def _chain(error: BaseException) -> Iterator[BaseException]:
    """An error, then its causes and the members of its exception group, breadth first."""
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
        elif link.__context__ and _follows_from(link, link.__context__):
            waiting.append(link.__context__)


def _follows_from(error: BaseException, earlier: BaseException) -> bool:
    """Whether `earlier`, which is the `__context__` of `error`, has caused it.

    Python sets the context of every error that is raised during any `except` block, however unrelated the two are.
    """
    handler = earlier.__traceback__ and earlier.__traceback__.tb_frame
    steps = list(traceback.walk_tb(error.__traceback__))
    if handler not in [frame for frame, _ in steps]:  # a caller far above was handling it, as when it reruns a job
        return False
    if isinstance(earlier, ImportError):
        # Its handler is often a fallback that works. The import is to blame only if that handler has a `raise` here.
        frame, line = steps[-1]
        raises = (s for s in dis.get_instructions(frame.f_code) if s.opname == "RAISE_VARARGS")
        return frame is handler and any(step.positions and step.positions.lineno == line for step in raises)
    return True


def _status_of(error: BaseException) -> int | None:
    """One error's HTTP status, wherever botocore, httpx, requests, aiohttp, urllib, gcsfs or an API client puts it."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        found = [response.get("ResponseMetadata", {}).get("HTTPStatusCode")]
    elif type(error) is OSError and str(error).startswith("Forbidden: "):  # all that gcsfs says of a 403
        found = [_FORBIDDEN]
    else:
        found = [getattr(holder, name, None) for holder in (response, error) for name in ("status_code", "status")]
        found.append(getattr(error, "code", None))
    return next((status for status in found if isinstance(status, int) and 400 <= status < 600), None)


def _aws_code_of(error: BaseException) -> str:
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        return str(response.get("Error", {}).get("Code"))
    return str(getattr(error, "error_code", ""))


def _fault_in_status(status: int) -> Fault | None:
    if status in (401, 402, _FORBIDDEN, 407, 501):
        return Fault.PERMANENT
    if status in (408, 425, TOO_MANY_REQUESTS) or status >= 500:
        return Fault.TRANSIENT
    return None  # the server is well, and what was asked for is bad or gone


def _fault_in_type(error: BaseException) -> Fault | None:
    type_names = " ".join(kind.__name__ for kind in type(error).__mro__)
    if isinstance(error, ImportError | PermissionError) or _CREDENTIALS_TYPE.search(type_names):
        return Fault.PERMANENT
    exit_status = error.returncode if isinstance(error, subprocess.CalledProcessError) else None
    if exit_status == _NO_SUCH_PROGRAM or (isinstance(error, OSError) and "cannot open shared object" in str(error)):
        return Fault.PERMANENT
    if exit_status in _KILLED or "OperationalError" in type_names:  # a database that is locked, or gone
        return Fault.TRANSIENT
    if is_out_of_memory(error) or _NETWORK_TYPE.search(type_names):
        return Fault.TRANSIENT
    # A failed system call has a number. A decoder's OSError has none.
    if isinstance(error, OSError) and error.errno and error.errno not in _BAD_ARGUMENT:
        return Fault.PERMANENT if error.errno in _REFUSED else Fault.TRANSIENT
    return None
