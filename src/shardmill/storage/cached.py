"""Remote files as loaders read them: through the machine's cache, and only while they stay what they were.

Any read works: on a cache miss it fetches the pages that it lacks. To spare it the wait, a prefetcher gives `load` the
spans that will be read, which it fetches in a few concurrent requests.

An array with checksums is checked as it is fetched, so no damaged page enters the cache, and a cache hit costs nothing
more.
"""

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import numpy as np

from shardmill.base.arrays import Array, ranges
from shardmill.base.errors import DamagedData
from shardmill.base.threads import MAX_THREADS, Background
from shardmill.storage.array_files import hash_in
from shardmill.storage.checksums import CheckedSource, Checksums
from shardmill.storage.files import Source, is_local, read_range
from shardmill.storage.folder import Folder
from shardmill.storage.page_ring import PAGE, CacheSettings, Key, Page
from shardmill.storage.ranges import coalesce

_MOST_PAGES = 256  # in one request
_FEW_PAGES = 12  # even the smallest cache holds more, so this many can be looked up at once
AGING_SHARE = 6  # `load` copies forward a page in the oldest sixth of the ring, which could be gone before its use


@dataclass(frozen=True)
class Opening:
    """When a loader opened a dataset, and which cache it uses. The loader's workers get a copy."""

    cache: CacheSettings = field(default_factory=CacheSettings.from_environment)
    time: float = field(default_factory=time.time)


@dataclass(frozen=True, slots=True, kw_only=True)
class CachedSource(Source):
    """A remote file that is read through the cache. Make one with `CachedSource.of`."""

    opening: Opening
    key: Key
    sha256_in_name: str | None = None
    checksums: Checksums | None = None
    fault = DamagedData

    @classmethod
    def of(cls, source: Source, opening: Opening, sha256_in_name: str | None = None) -> Source:
        """Put a remote file behind the cache. A local file is returned as it is.

        A file with neither a stamp nor a hash could differ from an earlier one at its URL, so its pages serve only
        this opening.
        """
        if is_local(source.url):
            return source
        checksums = source.checksums if isinstance(source, CheckedSource) else None
        version = source.stamp or sha256_in_name or opening.time
        # Pages that were cached before the array had checksums were never checked, so they have another key.
        key = Key.of(f"{source.size} {version} {source.url}{' checked' if checksums else ''}")
        return cls(
            source.url,
            source.size,
            source.stamp,
            opening=opening,
            key=key,
            sha256_in_name=sha256_in_name,
            checksums=checksums,
        )

    def read(self, offset: int, size: int) -> bytes:
        return self.view(offset, size).tobytes()

    def view(self, offset: int, size: int) -> memoryview:
        offset, size = int(offset), int(size)  # NumPy's integers would overflow beside a key
        if offset + size > self.size:
            raise DamagedData(f"{self.url} is cut short: it has no {size:,} bytes at {offset:,}.")
        if not size:
            return memoryview(b"")
        if _process.noting.spans is not None:
            _process.noting.spans.append(Span(self, offset, offset + size))
        if size <= _FEW_PAGES * PAGE and (found := self.opening.cache.ring.read_range(self.key, offset, size)):
            return found
        pages = [page.data for run in _runs_of(Span(self, offset, offset + size)) for page in run.pages()]
        return memoryview(b"".join(pages))[offset % PAGE :][:size]

    def fetch(self, start: int, stop: int) -> bytes:
        with _process.requests:
            if not self._is_read_by_obstore():
                with self.open(block_size=1) as file:
                    return read_range(file, start, stop)
            answers = self._answers_for(start, stop)
        for answer in answers:
            self._refuse_a_replacement(answer.stamp, answer.modified)
        return b"".join(answer.data for answer in answers)

    def _refuse_a_replacement(self, etag: str, modified: float) -> None:
        """Raise if the object's ETag has changed, unless it is an array that still has the hash in its name."""
        etags, key = _process.etags, (self.key, self.opening.time)
        may_be_rewritten = self.sha256_in_name and modified > self.opening.time  # by a job, with the same bytes
        if not may_be_rewritten:
            etags.setdefault(key, self.stamp or etag)
        if etags.get(key) == etag:
            return
        with _process.lock_of(key):  # one thread hashes it for all
            if etags.get(key) != etag:
                if not self.sha256_in_name or Source(self.url, self.size, etag).sha256() != self.sha256_in_name:
                    raise DamagedData(f"{self.url} was replaced after it was first seen.")
                etags[key] = etag


def read_ranges(sources: list[CachedSource], numbers: Array, offsets: Array, size: int) -> tuple[Array, Array]:
    """Look up ranges of one size at once, each in the source with its number. They must have one cache.

    Gives their bytes as the rows of an array, and which rows were found. The others must be read one by one.
    """
    keys = np.array([source.key for source in sources], np.uint64)[numbers]
    rows, is_found = sources[0].opening.cache.ring.read_ranges(keys, offsets, size)
    return rows, is_found & (_process.noting.spans is None)  # only `view` notes a read


@dataclass(frozen=True)
class CachedFolder(Folder):
    """A remote dataset's folder, whose arrays are read through the cache."""

    opening: Opening

    def source(self, name: str, size: int, checksums: Checksums | None = None) -> Source:
        return CachedSource.of(super().source(name, size, checksums), self.opening, sha256_in_name=hash_in(name))


class Span(NamedTuple):
    """A range of bytes in a remote file, which a prefetcher can `load`."""

    source: CachedSource
    start: int
    stop: int


class _PageRun(NamedTuple):
    """Consecutive pages of one file, few enough for one request."""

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
        # Several prefetch threads can need the same page of an index. They take turns, so only one fetches it.
        with _process.lock_of((source.key, self.first)), source.opening.cache.ring.fetching(source.key, self.first):
            pages = self.stored()
            if missing := [place for place, page in enumerate(pages) if page is None]:
                low, high = missing[0], missing[-1] + 1
                start, stop = (self.first + low) * PAGE, min((self.first + high) * PAGE, source.size)
                checksums = source.checksums
                data = checksums.fetch_checked(source, start, stop) if checksums else source.fetch(start, stop)
                # Cached pages at the ends are written again too, since a run lasts only as long as its oldest page.
                before, after = ([page.data for page in part if page] for part in (pages[:low], pages[high:]))
                return [self._write(b"".join([*before, data, *after]))]
        return list(filter(None, pages))

    def load(self) -> int:
        return self.keep_fresh(self.fetch_the_missing())

    def keep_fresh(self, pages: list[Page]) -> int:
        """Copy the pages forward if the oldest would soon be overwritten. Gives the oldest page's turn after that."""
        oldest = min(page.turn for page in pages)
        if oldest >= aging_before(self.source.opening.cache):
            return oldest
        return self._write(b"".join(page.data for page in pages)).turn

    def _write(self, data: bytes) -> Page:
        return Page(self.source.opening.cache.ring.write(self.source.key, self.first, data), memoryview(data))


def aging_before(cache: CacheSettings) -> int:
    """The turn below which a page is so old that it could be overwritten before its use."""
    return cache.ring.oldest_turn() + cache.ring.capacity // AGING_SHARE


def _runs_of(span: Span) -> list[_PageRun]:
    most = min(_MOST_PAGES, span.source.opening.cache.ring.capacity // AGING_SHARE)
    parts = ranges(span.start // PAGE, -(-span.stop // PAGE), most)
    return [_PageRun(span.source, first, stop - first) for first, stop in parts]


def joined(spans: Iterable[Span], max_gap: int = 0) -> list[Span]:
    """Widen spans to whole pages, and coalesce those of one file that lie at most `max_gap` bytes apart."""
    result: list[Span] = []
    for _, group in groupby(sorted(spans, key=_key_of), _key_of):
        of_one_file = list(group)
        starts, stops = [span.start // PAGE for span in of_one_file], [-(-span.stop // PAGE) for span in of_one_file]
        for first, stop, _ in coalesce(starts, stops, max_gap // PAGE):
            result.append(Span(of_one_file[0].source, first * PAGE, stop * PAGE))
    return result


def _key_of(span: Span) -> Key:
    return span.source.key


def load(spans: Iterable[Span]) -> int | None:
    """Bring spans into the cache. Gives the turn of their oldest page: they are there until that is overwritten."""
    runs = [run for span in spans for run in _runs_of(span)]
    if len(runs) == 1:  # as most loads are
        return runs[0].load()
    turns, lacking = [], []
    for run in runs:
        pages = list(filter(None, run.stored()))
        if len(pages) == run.length:
            turns.append(run.keep_fresh(pages))
        else:
            lacking.append(run)
    if lacking:
        others = [_process.fetchers.submit(run.load) for run in lacking[1:]]
        turns += [lacking[0].load(), *(fetching.result() for fetching in others)]
    return min(turns, default=None)


@contextlib.contextmanager
def noting_reads() -> Iterator[list[Span]]:
    """Record, in the list that this yields, each span that this thread reads through the cache."""
    spans: list[Span] = []
    _process.noting.spans = spans
    try:
        yield spans
    finally:
        _process.noting.spans = None


class _NotedReads(threading.local):
    spans: list[Span] | None = None


class _Process:
    """The state that the threads of one process share: the ETags seen, the fetching threads, and their locks."""

    def __init__(self) -> None:
        self.etags: dict[tuple[Key, float], str] = {}  # by a file's key and the time of its opening
        self.noting = _NotedReads()
        self.renew_locks()

    def renew_locks(self) -> None:
        self.requests, self.fetchers = threading.Semaphore(MAX_THREADS), Background()
        self._locks = weakref.WeakValueDictionary[Hashable, threading.Lock]()

    def lock_of(self, subject: Hashable) -> threading.Lock:
        return self._locks.setdefault(subject, threading.Lock())


_process = _Process()
os.register_at_fork(after_in_child=_process.renew_locks)
