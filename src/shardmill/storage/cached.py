"""Remote files as loaders read them: through the machine's cache, and only while they stay what they were.

Any read works, and fetches the pages that it lacks. To spare it the wait, `load` fetches spans beforehand, in few
requests that run at the same time.
"""

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from shardmill.base.arrays import ranges
from shardmill.base.errors import DataError
from shardmill.base.threads import MOST_THREADS, Background
from shardmill.storage.array_files import hash_in
from shardmill.storage.files import Source, is_local, missing_file, read_range
from shardmill.storage.folder import Folder
from shardmill.storage.page_ring import PAGE, CacheSettings, Key, Page
from shardmill.storage.remote import is_s3, read_s3_range

_MOST_PAGES = 256  # in a request
_FEW_PAGES = 12  # any ring has more, so they are looked up at once
AGING_SHARE = 6  # `load` copies forward a page in the oldest sixth of the ring, which could be gone before its use


@dataclass(frozen=True)
class Opening:
    """When a loader first saw a dataset, and which cache it was given. Its workers go by the same."""

    cache: CacheSettings = field(default_factory=CacheSettings.from_environment)
    time: float = field(default_factory=time.time)


@dataclass(frozen=True, slots=True, kw_only=True)
class CachedSource(Source):
    opening: Opening
    key: Key
    sha256_in_name: str | None = None

    @classmethod
    def of(cls, source: Source, opening: Opening, sha256_in_name: str | None = None) -> Source:
        """A local file stays as it is. One that nothing tells from an earlier file is cached for this opening only."""
        if is_local(source.url):
            return source
        key = Key.of(f"{source.size} {source.stamp or sha256_in_name or opening.time} {source.url}")
        return cls(source.url, source.size, source.stamp, opening=opening, key=key, sha256_in_name=sha256_in_name)

    def read(self, offset: int, size: int) -> bytes:
        offset, size = int(offset), int(size)  # NumPy's integers would overflow beside a key
        if offset + size > self.size:
            raise DataError(f"{self.url} is cut short: it has no {size:,} bytes at {offset:,}.")
        if not size:
            return b""
        if _process.noting.spans is not None:
            _process.noting.spans.append(Span(self, offset, offset + size))
        first, skipped = divmod(offset, PAGE)
        count = (skipped + size - 1) // PAGE + 1
        pages = self.opening.cache.ring.read(self.key, first, count) if count <= _FEW_PAGES else []
        found = [page.data for page in pages if page]
        if len(found) < count:
            found = [page.data for run in _runs_of(Span(self, offset, offset + size)) for page in run.pages()]
        found[-1] = found[-1][: (skipped + size - 1) % PAGE + 1]
        found[0] = found[0][skipped:]
        return b"".join(found)

    def fetch(self, start: int, stop: int) -> bytes:
        """From the store itself."""
        if not is_s3(self.url):
            with _process.requests, self.open(block_size=1) as file:
                return read_range(file, start, stop)
        try:
            with _process.requests:
                answer = read_s3_range(self.url, start, stop)
        except FileNotFoundError:
            raise missing_file(self.url) from None
        if answer is None or answer.object_size != self.size:
            raise DataError(f"{self.url} no longer has {self.size:,} bytes: it was cut or replaced.")
        self._refuse_a_replacement(answer.etag, answer.modified)
        return answer.data

    def _refuse_a_replacement(self, etag: str, modified: float) -> None:
        """A job may write an array again with the same bytes, so its name has the last word."""
        etags = _process.etags
        may_be_rewritten = self.sha256_in_name and modified > self.opening.time  # then its hash must vouch for it
        if not may_be_rewritten:
            etags.setdefault(self, self.stamp or etag)
        with _process.lock_of(self):
            if etags.get(self) != etag:
                if not self.sha256_in_name or Source(self.url, self.size, etag).sha256() != self.sha256_in_name:
                    raise DataError(f"{self.url} was replaced after it was first seen.")
                etags[self] = etag


@dataclass(frozen=True)
class CachedFolder(Folder):
    opening: Opening

    def source(self, name: str, size: int) -> Source:
        return CachedSource.of(super().source(name, size), self.opening, sha256_in_name=hash_in(name))


class Span(NamedTuple):
    source: CachedSource
    start: int
    stop: int


class _Run(NamedTuple):
    """Pages that one request can fetch."""

    source: CachedSource
    first: int
    length: int

    def stored(self) -> list[Page | None]:
        return self.source.opening.cache.ring.read(self.source.key, self.first, self.length)

    def pages(self) -> list[Page]:
        pages = list(filter(None, self.stored()))
        return pages if len(pages) == self.length else self.fetch_the_missing()

    def fetch_the_missing(self) -> list[Page]:
        source = self.source
        # Neighbouring blocks need the same page of an index, so their threads take turns and one of them fetches it.
        with _process.lock_of((source.key, self.first)):
            pages = self.stored()
            if missing := [place for place, page in enumerate(pages) if page is None]:
                low, high = missing[0], missing[-1] + 1
                data = source.fetch((self.first + low) * PAGE, min((self.first + high) * PAGE, source.size))
                # The pages at its ends may be old ones of a neighbour, and a run lasts only as long as its oldest.
                before, after = ([page.data for page in part if page] for part in (pages[:low], pages[high:]))
                return source.opening.cache.ring.write(source.key, self.first, b"".join([*before, data, *after]))
        return list(filter(None, pages))

    def load(self) -> int:
        return self.keep_fresh(self.fetch_the_missing())

    def keep_fresh(self, pages: list[Page]) -> int:
        """Gives the turn of the oldest."""
        cache = self.source.opening.cache
        oldest = min(page.turn for page in pages)
        if oldest >= aging_before(cache):
            return oldest
        copies = cache.ring.write(self.source.key, self.first, b"".join(page.data for page in pages))
        return copies[0].turn


def aging_before(cache: CacheSettings) -> int:
    return cache.ring.oldest_turn() + cache.ring.capacity // AGING_SHARE


def _runs_of(span: Span) -> list[_Run]:
    most = min(_MOST_PAGES, span.source.opening.cache.ring.capacity // AGING_SHARE)
    parts = ranges(span.start // PAGE, -(-span.stop // PAGE), most)
    return [_Run(span.source, first, stop - first) for first, stop in parts]


def joined(spans: Iterable[Span], most_between: int = 0) -> list[Span]:
    """Widened to whole pages. Those with no more than so many bytes between them become one."""
    result: list[Span] = []
    for source, start, stop in sorted(spans, key=lambda span: (span.source.key, span.start)):
        start, stop = start // PAGE * PAGE, -(-stop // PAGE) * PAGE
        if result and result[-1].source.key == source.key and start - result[-1].stop <= most_between:
            result[-1] = Span(source, result[-1].start, max(result[-1].stop, stop))
        else:
            result.append(Span(source, start, stop))
    return result


def load(spans: Iterable[Span]) -> int | None:
    """Have them in the cache. Gives the turn of the oldest page, since they are there until that is overwritten."""
    turns, lacking = [], []
    for run in (run for span in spans for run in _runs_of(span)):
        pages = list(filter(None, run.stored()))
        if len(pages) == run.length:
            turns.append(run.keep_fresh(pages))
        else:
            lacking.append(run)
    if lacking:  # most blocks are one run, which is not worth another thread
        others = [_process.fetchers.submit(run.load) for run in lacking[1:]]
        turns += [lacking[0].load(), *(fetching.result() for fetching in others)]
    return min(turns, default=None)


@contextlib.contextmanager
def noting_reads() -> Iterator[list[Span]]:
    """What this thread reads meanwhile."""
    spans: list[Span] = []
    _process.noting.spans = spans
    try:
        yield spans
    finally:
        _process.noting.spans = None


class _Noting(threading.local):
    spans: list[Span] | None = None


class _Process:
    """What the threads of one process share."""

    def __init__(self) -> None:
        self.etags: dict[CachedSource, str] = {}
        self.noting = _Noting()
        self.renew_locks()

    def renew_locks(self) -> None:
        self.requests, self.fetchers = threading.Semaphore(MOST_THREADS), Background()
        self._locks = weakref.WeakValueDictionary[Hashable, threading.Lock]()

    def lock_of(self, subject: Hashable) -> threading.Lock:
        return self._locks.setdefault(subject, threading.Lock())


_process = _Process()
os.register_at_fork(after_in_child=_process.renew_locks)
