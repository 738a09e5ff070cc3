"""The cache of remote data: one file of a fixed size, which all processes of a machine share.

A cache of separate files needs accounting, eviction and clean-up, which go wrong when a process is killed among them.
This cache is a ring buffer instead: each new page overwrites the oldest, so the file cannot outgrow its limit. The file
holds a *clock*, which counts the pages written so far; a hash table, which gives each page's *turn*, the value of the
clock when it was written; and the pages. A page lies in the slot `turn % capacity`.

Readers take no lock and trust nothing. A page is served only if it has the checksum in its entry, which is seeded with
the page's own key. So a page that was overwritten, torn by a kill or damaged in any other way is just a cache miss.
"""

import contextlib
import fcntl
import functools
import os
import re
import shutil
import struct
import threading
import time
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest, xxh3_128_intdigest

from shardmill.base.arrays import Array, expand_ranges, offsets_of
from shardmill.base.errors import MachineError, require
from shardmill.base.faults import explain
from shardmill.storage.files import is_local, locate
from shardmill.storage.mapping import map_descriptor

FOLDER, LIMIT = "SHARDMILL_CACHE", "SHARDMILL_CACHE_BYTES"
PAGE = 16 << 10
_DEFAULT_LIMIT, _LEAST_LIMIT = 32 * 10**9, 1 << 18
_FILE_NAME = re.compile(r"shardmill-\d+\.pages")
_ENTRY = np.dtype([("tag", "<u8"), ("turn", "<u8"), ("checksum", "<u8")])
_ENTRIES_IN_A_BUCKET = 8  # with a bucket for each page, about one in a million overflows
_ENTRY_SIZE = _ENTRY.itemsize
_BUCKET = _ENTRIES_IN_A_BUCKET * _ENTRY_SIZE
_TURN_AND_CHECKSUM = struct.Struct("<8xQQ")
_PAGES_READ_AT_ONCE = 16
_WRITING, _IN_USE, _FIRST_FETCHING = range(3)  # the bytes that serve as locks. The system frees those of a dead process
_MOST_WAIT_SECONDS, _POLL_SECONDS = 5, 0.005
_NETWORK_FILE_SYSTEM = re.compile(
    r"nfs|cifs|smb|lustre|gpfs|ceph|gluster|beegfs|weka|panfs|juicefs|sshfs|s3|gcsfuse|blobfuse"
)


class Page(NamedTuple):
    """A page, or several that were written together, with the turn of the first."""

    turn: int
    data: memoryview


class Key(NamedTuple):
    """An object's key in the cache. A page adds its number to both parts, so neighbours get neighbouring buckets."""

    tag: int  # chooses the bucket, and is stored in the entry
    seed: int  # of the checksum

    @classmethod
    def of(cls, name: str) -> "Key":
        tag, seed = divmod(xxh3_128_intdigest(name.encode(errors="surrogatepass")), 2**64)
        return cls(tag >> 1, seed >> 1)  # so that adding a page's number stays within 64 bits


@dataclass(frozen=True)
class _Circle:
    """A region of the cache's file, divided into slots whose numbers wrap around."""

    descriptor: int
    start: int
    slots: int
    slot_size: int

    def read(self, first: int, count: int) -> bytes:
        """The bytes of some slots, or fewer bytes where the file has not yet grown that far."""
        slot = first % self.slots
        before_the_end = min(count, self.slots - slot)
        data = os.pread(self.descriptor, before_the_end * self.slot_size, self.start + slot * self.slot_size)
        if before_the_end == count:
            return data
        return data.ljust(before_the_end * self.slot_size, b"\0") + self.read(0, count - before_the_end)

    def write(self, first: int, data: bytes) -> None:
        size = self.slots * self.slot_size
        at = first % self.slots * self.slot_size
        rest = memoryview(data)
        while rest:
            written = os.pwrite(self.descriptor, rest[: size - at], self.start + at)
            at, rest = (at + written) % size, rest[written:]


class PageRing:
    """One process's handle on the cache's file. Get it from `CacheSettings.ring`, and `read` and `write` pages."""

    def __init__(self, folder: str, limit: int) -> None:
        self.path, self.limit = os.path.join(folder, f"shardmill-{limit}.pages"), limit
        self.capacity = (limit - 3 * PAGE) // (PAGE + _BUCKET)  # in pages. The rest is for the clock and alignment
        with self._explaining():
            os.makedirs(folder, exist_ok=True)
            self._descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            weakref.finalize(self, os.close, self._descriptor).atexit = False
            fcntl.lockf(self._descriptor, fcntl.LOCK_SH, 1, _IN_USE)
            _remove_idle_rings(folder, but=self.path)
        self._table = _Circle(self._descriptor, PAGE, self.capacity, _BUCKET)
        self._pages = _Circle(self._descriptor, (2 + self.capacity * _BUCKET // PAGE) * PAGE, self.capacity, PAGE)
        self._among_threads = threading.Lock()
        self._memory: memoryview | None = None
        self._has_other_ranks = os.environ.get("LOCAL_WORLD_SIZE", "1") != "1"

    @staticmethod
    def limit_for(size: int) -> int:
        """The least limit under which the cache holds `size` bytes of data."""
        return max(-(-size // PAGE) * (PAGE + _BUCKET) + 3 * PAGE, _LEAST_LIMIT)

    def drawbacks(self) -> Iterator[str]:
        """A sentence on each way in which the cache's disk does not suit it."""
        folder = os.path.dirname(self.path)
        if file_system := _network_file_system_of(folder):
            yield (
                f"The cache in {folder} lies on a network disk ({file_system}), where it is slow, and where machines "
                f"overwrite each other's pages. Set {FOLDER} to a folder on a local disk."
            )
        if (free := shutil.disk_usage(folder).free + os.fstat(self._descriptor).st_blocks * 512) < self.limit:
            yield (
                f"The cache in {folder} may grow to {self.limit:,} bytes, and its disk has room for {free:,}. Set "
                f"{LIMIT} or {FOLDER}."
            )

    @contextlib.contextmanager
    def fetching(self, key: Key, first: int) -> Iterator[None]:
        """Wait while another of the machine's ranks fetches pages from this one on. Ranks of one replica all want them.

        The wait is short, since that rank may hang. It polls, since the system takes threads that wait for a deadlock.
        """
        byte, deadline = _FIRST_FETCHING + (key.tag + first) % 2**61, time.monotonic() + _MOST_WAIT_SECONDS
        is_locked = False
        while self._has_other_ranks and not is_locked and time.monotonic() < deadline:
            try:
                fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
                is_locked = True
            except (BlockingIOError, PermissionError):
                time.sleep(_POLL_SECONDS)
        try:
            yield
        finally:
            if is_locked:
                fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, byte)

    def clock(self) -> int:
        """The turn of the next page. The clock starts after one round, so that an empty entry counts as the oldest."""
        stored = os.pread(self._descriptor, 7, 0)  # without its top byte, even a damaged clock cannot overflow
        return max(int.from_bytes(stored, "little"), self.capacity + 1)

    def oldest_turn(self) -> int:
        return self.clock() - self.capacity

    def read(self, key: Key, first: int, count: int) -> list[Page | None]:
        """Look up `count` pages of an object, from its page `first` on. A cache miss gives None."""
        buckets = self._table.read(key.tag + first, count)
        pages: list[Page | None] = []
        run_turn, run = 0, memoryview(b"")  # pages that were written together are read together
        for place in range(count):
            at = buckets.find((key.tag + first + place).to_bytes(8, "little"), place * _BUCKET, (place + 1) * _BUCKET)
            page = None
            if 0 <= at <= len(buckets) - _ENTRY_SIZE:
                turn, checksum = _TURN_AND_CHECKSUM.unpack_from(buckets, at)
                if not 0 <= (turn - run_turn) * PAGE < len(run):
                    run_turn, run = turn, memoryview(self._pages.read(turn, min(count - place, _PAGES_READ_AT_ONCE)))
                data = run[(turn - run_turn) * PAGE :][:PAGE]
                if xxh3_64_intdigest(data, key.seed + first + place) == checksum:
                    page = Page(turn, data)
            pages.append(page)
        return pages

    def read_range(self, key: Key, offset: int, size: int) -> memoryview | None:
        """Some bytes of an object, in two system calls. None unless all their pages are there, side by side."""
        first, skipped = divmod(offset, PAGE)
        count, (tag, seed) = (skipped + size - 1) // PAGE + 1, key
        buckets, pages = self._table.read(tag + first, count), None
        for place in range(count):
            at = buckets.find((tag + first + place).to_bytes(8, "little"), place * _BUCKET, (place + 1) * _BUCKET)
            if not 0 <= at <= len(buckets) - _ENTRY_SIZE:
                return None
            turn, checksum = _TURN_AND_CHECKSUM.unpack_from(buckets, at)
            if pages is None:
                pages = memoryview(self._pages.read(turn, count))
            if xxh3_64_intdigest(pages[place * PAGE : (place + 1) * PAGE], seed + first + place) != checksum:
                return None
        return pages and pages[skipped : skipped + size]

    def read_ranges(self, keys: Array, offsets: Array, size: int) -> tuple[Array, Array]:
        """What `read_range` gives for many keys and offsets, as the rows of an array, and which of the rows it found.

        This reads through a memory map, since after each system call the trainer's thread would wait for the GIL.
        Each range is copied from where its first page lies, and then those very slots are checked.
        """
        if (memory := self._mapped()) is None or len(memory) < self._pages.start + size:
            return np.empty((len(offsets), size), np.uint8), np.zeros(len(offsets), bool)
        firsts, skipped = np.divmod(offsets, PAGE)
        counts = (skipped + size - 1) // PAGE + 1
        numbers, bounds = expand_ranges(firsts, firsts + counts), offsets_of(counts)[:-1]
        tags, seeds = (keys.repeat(counts, 0) + numbers.astype(np.uint64)[:, None]).T
        table = np.ndarray((self.capacity, _ENTRIES_IN_A_BUCKET, 3), "<u8", memory, self._table.start)
        buckets = table[tags % np.uint64(self.capacity)]
        _, turns, checksums = buckets[np.arange(len(tags)), (buckets[:, :, 0] == tags[:, None]).argmax(1)].T

        starts = self._pages.start + (turns[bounds] % np.uint64(self.capacity)).astype(np.int64) * PAGE
        from_each_byte = np.ndarray((len(memory) - size + 1, size), np.uint8, memory, strides=(1, 1))
        rows = from_each_byte[np.minimum(starts + skipped, len(from_each_byte) - 1)]
        slots = zip(((starts - firsts * PAGE).repeat(counts) + numbers * PAGE).tolist(), seeds.tolist(), strict=True)
        found = np.array([xxh3_64_intdigest(memory[at : at + PAGE], seed) for at, seed in slots], np.uint64)
        is_intact = (found == checksums) & (turns >= self.oldest_turn())  # a writer moves the clock first
        return rows, np.logical_and.reduceat(is_intact, bounds)

    def _mapped(self) -> memoryview | None:
        """The file as far as it now reaches, since a read past its end would kill the process."""
        if self._memory is None:
            self._memory = map_descriptor(self._descriptor, self.limit, self.path)
        return self._memory and self._memory[: os.fstat(self._descriptor).st_size]

    def write(self, key: Key, first: int, data: bytes) -> int:
        """Store pages of an object, at most `capacity` at once, and give the first one's turn. The last is padded."""
        count = -(-len(data) // PAGE)
        data = data.ljust(count * PAGE, b"\0")
        view, seed, entries = memoryview(data), key.seed + first, np.empty(count, _ENTRY)
        entries["tag"] = np.arange(count, dtype=np.uint64) + np.uint64(key.tag + first)
        entries["checksum"] = [xxh3_64_intdigest(view[n * PAGE : (n + 1) * PAGE], seed + n) for n in range(count)]
        with self._explaining(), self._locked():
            now = self.clock()
            os.pwrite(self._descriptor, (now + count).to_bytes(8, "little"), 0)
            self._pages.write(now, data)
            entries["turn"] = np.arange(now, now + count)
            self._enter(entries, now)
        return now

    def _enter(self, entries: np.ndarray, now: int) -> None:
        """Put entries into the hash table. Each replaces its page's earlier entry, or else its bucket's oldest."""
        first, count = int(entries["tag"][0]), len(entries)
        stored = bytearray(self._table.read(first, count).ljust(count * _BUCKET, b"\0"))
        buckets = np.frombuffer(stored, _ENTRY).reshape(count, _ENTRIES_IN_A_BUCKET)
        ages = np.uint64(now) - buckets["turn"]
        ages[buckets["tag"] == entries["tag"][:, None]] = 2**64 - 1
        buckets[np.arange(count), ages.argmax(1)] = entries
        self._table.write(first, bytes(stored))

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with self._among_threads:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX, 1, _WRITING)
            try:
                yield
            finally:
                fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, _WRITING)

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise MachineError(
                f"The cache {self.path} cannot be written: {explain(error)}. Set {FOLDER} to a folder of your own on a "
                f"local disk with room for {LIMIT}, which is {self.limit:,}."
            ) from error


def _network_file_system_of(folder: str) -> str | None:
    import psutil

    path = Path(folder).resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return innermost.fstype if innermost and _NETWORK_FILE_SYSTEM.search(innermost.fstype) else None


def _remove_idle_rings(folder: str, but: str) -> None:
    """Delete the cache files that were made under another limit, unless a process has them open."""
    for entry in os.scandir(folder):
        if _FILE_NAME.fullmatch(entry.name) and entry.path != but and entry.is_file(follow_symlinks=False):
            with contextlib.suppress(OSError), open(entry.path, "r+b") as file:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, _IN_USE)
                os.unlink(entry.path)


def cache_folder() -> str:
    """The folder for all that this machine caches: pages of remote data, and the checks of tokenizers."""
    usual = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "shardmill")
    folder = locate(os.environ.get(FOLDER) or usual)
    require(is_local(folder), f"{FOLDER} must be a local folder, not {folder}.")
    return folder


@dataclass(frozen=True)
class CacheSettings:
    """Where the cache lies and how many bytes it may take. Unlike its `ring`, this can be sent to workers."""

    folder: str
    limit: int

    @classmethod
    def from_environment(cls) -> "CacheSettings":
        folder, given = cache_folder(), os.environ.get(LIMIT) or str(_DEFAULT_LIMIT)
        is_a_number = re.fullmatch(r"\d{1,18}|\d{1,6}(\.\d+)?[eE]\+?(\d|1[0-2])", given)
        require(is_a_number, f"{LIMIT} must be a number of bytes, as in 500000000000 or 500e9, not {given!r}.")
        limit = int(float(given))
        require(limit >= _LEAST_LIMIT, f"{LIMIT} is {limit:,} bytes, and any cache needs {_LEAST_LIMIT:,}.")
        return cls(folder, limit)

    @property
    def ring(self) -> PageRing:
        return _open_ring(self.folder, self.limit)


@functools.lru_cache(4)
def _open_ring(folder: str, limit: int) -> PageRing:
    return PageRing(folder, limit)


# A forked child inherits no file lock, and could inherit a thread lock that nobody will free.
os.register_at_fork(after_in_child=_open_ring.cache_clear)
