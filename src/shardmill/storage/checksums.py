"""Block checksums, which keep a damaged byte of an array from being served.

An array file is named by its SHA-256, but a loader cannot hash a gigabyte to serve a window of 4 KB. So each block of
4,096 bytes has a checksum of its own, the low 32 bits of its XXH3-64, in a separate *checksum file*. A block is one
page of the operating system, so a check brings in nothing that the read would not. There are three ways to read:

- `CheckedSource` widens each read to whole blocks, and checks them every time.
- `CheckedMap` checks each block of a memory map on its first use, and remembers that in one byte.
- The cache checks what it fetches before it stores it. From then on its own page checksums guard the bytes.

A read that fails its check is repeated before the file is blamed, since bytes can also be damaged in transit.
"""

import contextlib
import functools
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from xxhash import xxh3_64_intdigest

from shardmill.base.arrays import Array
from shardmill.base.errors import DamagedData
from shardmill.storage.files import Source, is_local
from shardmill.storage.mapping import map_file, untouched_zeros

T = TypeVar("T")
Size = TypeVar("Size", int, Array)
BLOCK = 4096
CHECKSUM = np.dtype("<u4")
HOW_TO_MEND = (
    "Restore it from a copy; in a pulled dataset, `shardmill pull` does that. Or delete it and run the command that "
    "wrote it again, which `shardmill verify` names."
)
_MEND_CHECKSUMS = "It holds only checksums: in a finished dataset, delete it and run `shardmill checksum`. Otherwise:"
_ATTEMPTS = 3
_REMOTE_PAGE = 64 << 10  # bytes of a remote checksum file that one request fetches. They cover 64 MiB of data


def block_count(size: Size) -> Size:
    """How many blocks a file of this size has, or files of these sizes."""
    return -(-size // BLOCK)


def checksums_of(data: bytes) -> Array:
    """The checksum of each block of some bytes. The last block may be short."""
    view = memoryview(data)
    hashes = [xxh3_64_intdigest(view[start : start + BLOCK]) for start in range(0, len(view), BLOCK)]
    return np.array(hashes, np.uint64).astype(CHECKSUM)


def hash_file(source: Source) -> tuple[str, Array]:
    """A file's SHA-256 and the checksums of its blocks, both from one pass over the same bytes."""
    digest, checksums = hashlib.sha256(), [checksums_of(b"")]
    for chunk in source.chunks():
        digest.update(chunk)
        checksums.append(checksums_of(chunk))
    return digest.hexdigest(), np.concatenate(checksums)


def with_refetches(read: Callable[[], T]) -> T:
    """Call a function that reads and checks some bytes, and call it again a few times if they arrive damaged."""
    for _ in range(_ATTEMPTS - 1):
        with contextlib.suppress(DamagedData):
            return read()
    return read()


def require_sha256(url: str, found: str, recorded: str) -> None:
    if found != recorded:
        raise DamagedData(f"{url} is damaged: its SHA-256 is not the one recorded. {HOW_TO_MEND}")


def check_file(source: Source, sha256: str) -> Array:
    """Raise unless a file has this SHA-256. Gives the checksums of its blocks, which are thus known to be true."""

    def attempt() -> Array:
        found, checksums = hash_file(source)
        require_sha256(source.url, found, sha256)
        return checksums

    return with_refetches(attempt)


def read_verified(source: Source, sha256: str) -> bytes:
    """All the bytes of a small file, which must have this SHA-256."""

    def verified(data: bytes) -> bytes:
        require_sha256(source.url, hashlib.sha256(data).hexdigest(), sha256)
        return data

    try:
        return verified(source.read(0, source.size))
    except DamagedData:  # `read` may give what a cache has kept of a bad transfer
        return with_refetches(lambda: verified(source.fetch(0, source.size)))


@dataclass(frozen=True, slots=True)
class Checksums:
    """Where the checksums of one array file lie: in `file`, from the byte `offset` on."""

    file: Source
    sha256: str  # of `file`
    offset: int

    def fetch_checked(self, array: Source, start: int, stop: int) -> bytes:
        """Fetch some whole blocks of the array's file, and check them."""

        def attempt() -> bytes:
            data = array.fetch(start, stop)
            found, recorded = checksums_of(data), self.read(start // BLOCK, block_count(len(data)))
            if found.tobytes() == recorded:
                return data
            _page_of.cache_clear()  # it may be the checksums that arrived damaged
            first_wrong = int((found != np.frombuffer(recorded, CHECKSUM)).argmax())
            raise self.blame(array, start + first_wrong * BLOCK)

        return with_refetches(attempt)

    def read(self, first_block: int, count: int) -> bytes:
        """The recorded checksums of some neighbouring blocks."""
        page_size = BLOCK if is_local(self.file.url) else _REMOTE_PAGE
        start, size = self.offset + first_block * CHECKSUM.itemsize, count * CHECKSUM.itemsize
        skipped = start % page_size
        pages = [_page_of(self.file, at, page_size) for at in range(start - skipped, start + size, page_size)]
        return b"".join(pages)[skipped : skipped + size]

    def blame(self, array: Source, at: int) -> DamagedData:
        """The error for a block that fails its check. The checksum file's SHA-256 shows which of the two is wrong."""
        if self.file.sha256() != self.sha256:
            return DamagedData(f"{self.file.url} is damaged. {_MEND_CHECKSUMS} {HOW_TO_MEND}")
        return DamagedData(f"{array.url} is damaged: the block at byte {at:,} fails its checksum. {HOW_TO_MEND}")


@functools.lru_cache(512)  # 32 MiB at most
def _page_of(file: Source, start: int, size: int) -> bytes:
    return file.fetch(start, min(start + size, file.size))


@dataclass(frozen=True, slots=True, kw_only=True)
class CheckedSource(Source):
    """An array file whose `read` and `view` give only bytes that have passed their checksums."""

    checksums: Checksums
    fault = DamagedData  # so that no job takes a missing or cut array for a bad row

    def read(self, offset: int, size: int) -> bytes:
        return self.view(offset, size).tobytes()

    def view(self, offset: int, size: int) -> memoryview:
        skipped = offset % BLOCK
        stop = max(min(block_count(offset + size) * BLOCK, self.size), offset + size)  # past the end, `fetch` raises
        return memoryview(self.checksums.fetch_checked(self, offset - skipped, stop))[skipped : skipped + size]


class CheckedMap:
    """A mapped array whose blocks are checked lazily. `view` gives values, and `check_at` clears single ones for use.

    `memory` is the whole file, and `values` the array that begins at its byte `offset`. The marks of the checked blocks
    take at most a byte for each page of the map, which is an eighth of what the kernel's page tables take for it.
    """

    __slots__ = ("_is_checked", "_itemsize", "_memory", "_offset", "_recorded", "_source", "_values")

    def __init__(self, source: CheckedSource, memory: memoryview, offset: int, values: Array) -> None:
        self._source, self._memory, self._offset = source, memory, offset
        self._values, self._itemsize = values.data, values.strides[0]
        blocks, checksums = block_count(source.size), source.checksums
        self._is_checked = untouched_zeros(blocks)
        # Many checksums are mapped too, so that all processes share them. A page of them is not worth a map.
        start, stop = checksums.offset, checksums.offset + blocks * CHECKSUM.itemsize
        mapped = map_file(checksums.file) if stop - start > BLOCK else None
        recorded = mapped[start:stop] if mapped else memoryview(checksums.file.fetch(start, stop))
        self._recorded = recorded.cast("I")

    def view(self, start: int, stop: int) -> memoryview:
        """The values from `start` to `stop`, if they are sound. A trainer calls this for every window."""
        is_checked, itemsize, offset = self._is_checked, self._itemsize, self._offset
        block, last = (offset + start * itemsize) // BLOCK, (offset + stop * itemsize - 1) // BLOCK
        while block <= last:  # a loop over a `range`, or `bytearray.find`, is measurably slower
            if not is_checked[block]:
                at = block * BLOCK
                if xxh3_64_intdigest(self._memory[at : at + BLOCK]) & 0xFFFFFFFF != self._recorded[block]:
                    raise self._source.checksums.blame(self._source, at)
                is_checked[block] = True
            block += 1
        return self._values[start:stop]

    def check_at(self, indices: Array) -> None:
        """Raise unless the values at these indices are sound."""
        byte_in_each_block = np.array([*range(0, self._itemsize, BLOCK), self._itemsize - 1]) + self._offset
        blocks = (indices.astype(np.int64)[:, None] * self._itemsize + byte_in_each_block) // BLOCK
        is_checked = np.frombuffer(self._is_checked, bool)[blocks]
        if not is_checked.all():
            _, firsts = np.unique(blocks[~is_checked], return_index=True)
            one_index_in_each_block = indices[np.nonzero(~is_checked)[0][firsts]]
            for index in one_index_in_each_block.tolist():
                self.view(index, index + 1)
