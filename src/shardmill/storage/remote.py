"""Requests to object stores and the Hub. Each request is retried, and none reports a failure as a missing file."""

import bisect
import io
import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from shardmill.base.arrays import ranges
from shardmill.base.errors import MachineError, ShardmillError, UsageError
from shardmill.base.faults import http_status
from shardmill.base.heartbeat import heartbeat
from shardmill.base.retries import permanent_failure, with_retries
from shardmill.base.threads import MAX_THREADS
from shardmill.storage.ranges import coalesce

T = TypeVar("T")
Fetch = Callable[[int, int], bytes]  # gives a file's bytes from a start to a stop
LARGEST_REQUEST = 16 << 20
WORTH_A_REQUEST = 1 << 20  # so many bytes arrive in the time that a store takes to begin an answer
_MOST_WASTE = 1 / 8  # the share of the needed bytes that may be fetched only to coalesce requests
# A forked child that let go of its parent's clients would close connections which the parent still uses.
_s3_clients: set[Any] = set()


def _forget_the_parents_event_loop() -> None:
    """The thread of fsspec's event loop does not survive a fork, and older releases would wait for it for ever."""
    if fsspec_loop := sys.modules.get("fsspec.asyn"):
        fsspec_loop.reset_lock()


os.register_at_fork(after_in_child=_forget_the_parents_event_loop)


def filesystem(url: str) -> Any:
    """The fsspec file system for a URL."""
    import fsspec

    # Other processes write to the same bucket, so a cached listing would be stale. The Hub's file system cannot
    # do without its listings, which is right for a commit; for a bucket they end with the instance.
    options: dict[str, Any] = {"use_listings_cache": False}
    if is_on_hub(url):
        options = {"skip_instance_cache": is_hub_bucket(url)}
    elif is_s3(url):
        configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        options["config_kwargs"] = {"max_pool_connections": MAX_THREADS} | configured
    try:
        store = fsspec.core.url_to_fs(url, **options)[0]
    except (ImportError, ValueError) as error:
        hint = " Install shardmill's `s3` extra." if url.startswith("s3") else ""
        raise UsageError(f"{url} cannot be opened: {error}.{hint}") from None
    if is_s3(url):
        _s3_clients.add(store)
    return store


def is_s3(url: str) -> bool:
    return url.startswith(("s3://", "s3a://"))


def is_on_hub(url: str) -> bool:
    return url.startswith("hf://")


def is_hub_bucket(url: str) -> bool:
    return url.startswith("hf://buckets/")


def is_gcs(url: str) -> bool:
    return url.startswith(("gs://", "gcs://"))


def stamps_of(details: dict[str, Any]) -> list[str]:
    """Whatever a remote store offers that changes with an object's content, the best first.

    On GCS that is the generation, since the ETag there changes with the object's metadata too.
    """
    names = ("generation", "ETag", "etag", "blob_id", "xet_hash", "mtime", "created")
    return [str(details[name]).strip('"') for name in names if details.get(name)]


def stamp_of(details: dict[str, Any]) -> str:
    return next(iter(stamps_of(details)), "")


def retried(verb: str, url: str, call: Callable[[], T]) -> T:
    """Call a store, and retry transient failures. An error that does not show whose fault it is goes through."""

    def attempt() -> T:
        heartbeat.beat()
        try:
            return call()
        except Exception as error:
            if is_on_hub(url) and http_status(error) in (401, 403):
                raise not_logged_in(url) from None
            raise

    return with_retries(f"{verb} {url}", attempt)


def request(verb: str, url: str, call: Callable[[], T]) -> T:
    """Call a store, with retries. Unless the object is missing, a failure is the machine's and never the data's."""
    try:
        return retried(verb, url, call)
    except (FileNotFoundError, NotADirectoryError, ShardmillError):
        raise
    except Exception as error:
        raise permanent_failure(f"{verb} {url}", error) from error


def not_logged_in(what: str) -> MachineError:
    """The error for a refusal by the Hub, which answers alike for a private repository and a missing one."""
    return MachineError(
        f"The Hub does not let {os.uname().nodename} read {what}. If the name is right, it is private or gated: log "
        "in on that machine with `hf auth login`, or set HF_TOKEN there. On a cluster, every node needs the token."
    )


@dataclass
class _Request:
    """A range of a `RemoteFile` that one request fetches, and its bytes once they are there."""

    start: int
    stop: int
    unread: int = 0  # how many of the bytes that the reader has announced it has yet to read
    data: bytes = b""


def _plan_requests(wanted: Iterable[tuple[int, int]]) -> list[_Request]:
    """Coalesce wanted ranges into requests. The gaps that are fetched along add up to `_MOST_WASTE` at most."""
    parts = [part for start, stop in wanted for part in ranges(start, stop, LARGEST_REQUEST)]
    if not parts:
        return []
    sizes = [stop - start for start, stop in parts]
    starts, stops = zip(*parts, strict=True)
    reads = coalesce(starts, stops, int(sum(sizes) / len(sizes) * _MOST_WASTE), LARGEST_REQUEST)
    return [_Request(start, stop, unread=sum(sizes[part] for part in members)) for start, stop, members in reads]


class RemoteFile(io.RawIOBase):
    """A seekable file over ranged requests.

    A reader that knows what it will need says so with `expect`, and those ranges come in a few large requests, each
    held until it has been read. Any other read fetches `block_size` bytes or more.
    """

    def __init__(self, fetch: Fetch, size: int, block_size: int) -> None:
        self._fetch, self._size, self._block_size = fetch, size, block_size
        self._position = 0
        self._expected: list[_Request] = []
        self._held: list[_Request] = []

    def expect(self, wanted: Iterable[tuple[int, int]]) -> None:
        """Announce the (start, stop) ranges that will be read."""
        self._expected = _plan_requests((max(start, 0), min(stop, self._size)) for start, stop in wanted)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        if origin + offset < 0:
            raise OSError("the offset lies before the start of the file")
        self._position = origin + offset
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        stop = self._size if size is None or size < 0 else min(self._position + size, self._size)
        parts = []
        while self._position < stop:
            held = self._request_at(self._position, stop)
            parts.append(held.data[self._position - held.start : stop - held.start])
            held.unread -= len(parts[-1])
            self._position += len(parts[-1])
        return b"".join(parts)

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        data = self.read(len(target))
        target[: len(data)] = data
        return len(data)

    def _request_at(self, position: int, stop: int) -> _Request:
        for held in self._held:
            if held.start <= position < held.stop:
                return held
        self._held = [held for held in self._held if held.unread > 0]
        before = bisect.bisect_right(self._expected, position, key=lambda planned: planned.start) - 1
        if before >= 0 and position < self._expected[before].stop:
            plan = self._expected[before]
        else:
            plan = _Request(position, min(max(stop, position + self._block_size), self._size))
        self._held.append(_Request(plan.start, plan.stop, plan.unread, self._fetch(plan.start, plan.stop)))
        return self._held[-1]
