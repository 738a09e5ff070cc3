"""From the bytes of a web archive to whole records, or to an error.

fastwarc's `ArchiveIterator` is made to get through damaged files. It ends without a word at a cut gzip member, gives
half a payload or half a header as a record, and takes a missing length for zero. So fastwarc parses each header here,
and this module checks the frame around it: the block has the stated length, two line ends follow, and then another
record or the end.
"""

import base64
import hashlib
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from fastwarc.warc import HeaderMap

from shardmill.base.heartbeat import heartbeat
from shardmill.jobs.inputs.rows import BATCH_BYTES, Unreadable

MAX_BLOCK_BYTES = 16 << 20
_MAX_HEADER_BYTES = 1 << 20
_END = b"\r\n\r\n"
_VERSION_LINE = re.compile(rb"WARC/\d\.\d+\r\n")
_RUNS_INTO_ANOTHER = re.compile(rb"\n(?![\w-]+URI:).*WARC/\d\.\d+\r\n", re.IGNORECASE)  # a URL may end like that
_DIGEST = re.compile(r"(md5|sha1|sha256|sha512):([0-9a-z]+)=*")
_CUT = "the data ends inside this record. The download is probably incomplete"


@dataclass(frozen=True, slots=True)
class Record:
    """A record whose frame is sound."""

    headers: Any  # a fastwarc `HeaderMap`
    block: bytes  # of a longer one, only the first `MAX_BLOCK_BYTES`
    is_too_large: bool


class RecordStream:
    """Reads records from blocks of bytes: call `read` while `has_more`. Either may raise `Unreadable`.

    It takes no block before it needs one, so damage is reported at the record that has it.
    """

    def __init__(self, blocks: Iterator[bytes], checks_digests: bool) -> None:
        self._blocks, self._checks_digests = filter(None, blocks), checks_digests
        self._data, self._position = b"", 0

    def has_more(self) -> bool:
        """Pass over blank lines, and say whether anything follows them."""
        while self._fill():
            if self._data[self._position] not in b"\r\n":
                return True
            self._position += 1
        return False

    def read(self) -> Record:
        headers = self._headers()
        if not (re.fullmatch("[0-9]{1,18}", length := headers.get("Content-Length", "")) and "WARC-Type" in headers):
            raise Unreadable("the record's header is damaged: it lacks a WARC-Type or a valid Content-Length")
        stated = self._checks_digests and _stated_digest(headers)
        digest = hashlib.new(stated[1], usedforsecurity=False) if stated else None
        parts, size = [], 0
        for part in self._parts(int(length)):
            if size < MAX_BLOCK_BYTES:
                parts.append(part)
            size += len(part)
            if digest:
                digest.update(part)
        if b"".join(self._parts(len(_END))) != _END:
            raise Unreadable(
                f"the record does not end after the {size:,} bytes of its Content-Length, so it is damaged"
            )
        if stated and digest and not _is_spelling_of(stated[2], digest.digest()):
            raise Unreadable("the record does not match its WARC-Block-Digest, so it is damaged")
        return Record(headers, b"".join(parts)[:MAX_BLOCK_BYTES], size > MAX_BLOCK_BYTES)

    def _headers(self) -> Any:
        while (end := self._data.find(_END, self._position, self._position + _MAX_HEADER_BYTES)) < 0:
            self._data, self._position = self._data[self._position :], 0
            if b"\n" in self._data or not b"WARC/".startswith(self._data[:5]):
                self._require_version_line()
            if len(self._data) >= _MAX_HEADER_BYTES:
                raise Unreadable(f"the record's header does not end within {_MAX_HEADER_BYTES >> 20} MiB, the limit")
            if not (more := next(self._blocks, b"")):
                raise Unreadable(_CUT)
            self._data += more
        self._require_version_line()
        header, self._position = self._data[self._position : end + len(_END)], end + len(_END)
        if header.count(b"WARC/") > 1 and (_RUNS_INTO_ANOTHER.search(header) or header.count(b"\nWARC-Type:") > 1):
            raise Unreadable("the record's header is cut, and another record begins inside it")
        headers = HeaderMap()
        try:
            headers.parse(io.BytesIO(header))
        except OSError as error:
            raise Unreadable(f"the record's header cannot be read ({error})") from None
        return headers

    def _require_version_line(self) -> None:
        if not _VERSION_LINE.match(self._data, self._position):
            found = self._data[self._position : self._position + 30]
            raise Unreadable(f"a record must begin with a line such as b'WARC/1.0\\r\\n', and here is {found!r}")

    def _parts(self, size: int) -> Iterator[bytes]:
        """Exactly `size` bytes, in parts."""
        while size:
            if not self._fill():
                raise Unreadable(_CUT)
            part = self._data[self._position : self._position + min(size, BATCH_BYTES)]
            self._position += len(part)
            size -= len(part)
            yield part

    def _fill(self) -> bool:
        """Take the next block if this one is used up, and say whether there is a byte to read."""
        if self._position == len(self._data):
            heartbeat.beat()
            self._data, self._position = next(self._blocks, b""), 0
        return bool(self._data)


def _stated_digest(headers: Any) -> re.Match[str] | None:
    if headers["WARC-Type"] == "revisit":  # wget gives these the digest of an empty block, whatever they hold
        return None
    return _DIGEST.fullmatch(headers.get("WARC-Block-Digest", "").lower().replace("sha-", "sha"))


def _is_spelling_of(stated: str, digest: bytes) -> bool:
    return stated in (digest.hex(), base64.b32encode(digest).decode().rstrip("=").lower())
