"""The gzip members of a `.warc.gz` file, by which workers share it.

Crawlers compress each record on its own, so a reader can begin at any member. No index says where those are, and the
magic bytes of gzip also occur in the data: a crawl may even hold another `.warc.gz`, whose members deflate then stores
as they are. But a stored block ends within 64 KiB. So a *boundary* is a member that begins with `WARC/`, and from which
sound members follow one another for more than 64 KiB, or up to the end of the file.

A piece runs from the first boundary in its range of bytes to the first boundary after that range. Neighbours find the
same boundary, and the earlier one checks that a member of its own ends there, so none is lost or read twice. A file
that was compressed as a whole has no boundary inside, and its first piece reads all of it.
"""

import zlib
from collections.abc import Iterator
from typing import BinaryIO

from shardmill.base.faults import raise_if_machine_fault
from shardmill.base.heartbeat import heartbeat
from shardmill.jobs.inputs.rows import BATCH_BYTES, Unreadable

_MAGIC = b"\x1f\x8b\x08"
_LONGEST_STORED_BLOCK = 65535
_READ_BYTES = 64 << 10


class Members:
    """Decompresses members from `start` on. A member's last block comes only once its checksum has been checked."""

    def __init__(self, file: BinaryIO, size: int, start: int) -> None:
        self._file, self._size = file, size
        self.offset = start  # of the member that is being read
        self._position, self._unused = start, b""  # what has been read from the file, and not yet decompressed

    def blocks_until(self, stop: int) -> Iterator[bytes]:
        """The members up to the first boundary at or after `stop`, in blocks that never span two members."""
        yield from self.next_member()
        while self.offset < stop:
            yield from self.next_member()
        boundary = first_boundary(self._file, self._size, stop, self._size) or self._size
        while self.offset < boundary:
            yield from self.next_member()
        if self.offset > boundary:
            raise Unreadable(f"the gzip member at byte {boundary:,} lies inside another one. Decompress the file")
        self._file.seek(boundary)  # a dry run measures by the file's position

    def next_member(self) -> Iterator[bytes]:
        decompressor, held = zlib.decompressobj(wbits=zlib.MAX_WBITS | 16), b""
        while not decompressor.eof:
            data = self._unused or self._read()
            try:
                block = decompressor.decompress(data, BATCH_BYTES)
            except zlib.error as error:
                raise_if_machine_fault(error)
                raise Unreadable(f"the gzip member at byte {self.offset:,} is damaged ({error})") from None
            if not (data or block):
                raise Unreadable(
                    f"the file ends inside the gzip member at byte {self.offset:,}. The download is probably incomplete"
                )
            self._unused = decompressor.unused_data if decompressor.eof else decompressor.unconsumed_tail
            if block and held:
                heartbeat.beat()
                yield held
            held = block or held
        yield held
        self.offset = self._position - len(self._unused)

    def _read(self) -> bytes:
        """Read up to a round offset, so that blocks end in the same places wherever the reading began."""
        self._file.seek(self._position)
        data = self._file.read(_READ_BYTES - self._position % _READ_BYTES)
        self._position += len(data)
        return data


def first_boundary(file: BinaryIO, size: int, start: int, stop: int) -> int | None:
    """The offset of the first boundary within a range of the file's bytes, if there is one."""
    for low in range(start, stop, _READ_BYTES):
        heartbeat.beat()
        file.seek(low)
        data, found = file.read(min(_READ_BYTES, stop - low) + len(_MAGIC) - 1), -1
        while (found := data.find(_MAGIC, found + 1)) >= 0:
            if _is_boundary(file, size, low + found):
                return low + found
    return None


def _is_boundary(file: BinaryIO, size: int, offset: int) -> bool:
    members = Members(file, size, offset)
    try:
        head = b""
        for block in members.next_member():
            if not b"WARC/".startswith(head := (head + block[:5])[:5]):
                return False
        while members.offset < size and members.offset - offset <= _LONGEST_STORED_BLOCK:
            for _ in members.next_member():
                pass
    except Unreadable:
        return False
    return head == b"WARC/"
