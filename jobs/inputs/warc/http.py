"""An HTTP response as a crawler recorded it, and its body without the chunks and the compression.

The headers often lie. Some crawlers store a decoded body under the original headers, and all of them cut long ones.
fastwarc's own decoding fails on the former, and either loses a cut body or does not say that it was cut.
"""

import re
import sys
import zlib
from dataclasses import dataclass
from typing import Any

import brotli
from fastwarc.warc import WarcRecord

from shardmill.base.faults import raise_if_machine_fault
from shardmill.jobs.inputs.rows import BATCH_BYTES
from shardmill.jobs.inputs.warc.content_types import is_binary
from shardmill.jobs.inputs.warc.records import MAX_BLOCK_BYTES

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_INTERIM_RESPONSES = re.compile(rb"(HTTP/\S+ 1\d\d\b(?>.*?\n\r?\n)(?=HTTP/))*", re.DOTALL)  # such as 100 Continue
_CHUNK_SIZE = re.compile(rb"(?:\r?\n)?([0-9a-fA-F]{1,16})[ \t]*(?:;.*)?\r?\n")
_CUT_CHUNK_SIZE = re.compile(rb"\r?\n?[0-9a-fA-F]*[ \t]*(;.*)?\r?")
_MAX_HEADER_BYTES = 256 << 10
_GZIP, _ZSTD = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"
TOO_LARGE, _UNDECODABLE = "page too large", "undecodable body"


class NotAPage(Exception):
    """A sound record gives no row. The message is the reason under which the ledger counts it."""


@dataclass(frozen=True, slots=True)
class Response:
    """A response whose body is still as it was sent."""

    status: int
    headers: Any  # a fastwarc `HeaderMap`
    stored_body: bytes

    @classmethod
    def parse(cls, block: bytes) -> "Response":
        interim = _INTERIM_RESPONSES.match(block, 0, _MAX_HEADER_BYTES)
        record = WarcRecord()
        record.set_bytes_content(block[interim.end() if interim else 0 :])
        record.is_http = True
        try:
            record.parse_http("none", _MAX_HEADER_BYTES, quirks_mode=True)
        except OSError as error:
            raise_if_machine_fault(error)
            raise NotAPage("malformed HTTP") from None
        if record.http_headers.status_code is None:
            raise NotAPage("malformed HTTP")
        return cls(record.http_headers.status_code, record.http_headers, record.reader.read())

    def body(self) -> tuple[bytes, bool]:
        """The decoded body, and whether it is whole."""
        applied = [*self.headers.get_multiple("Content-Encoding"), *self.headers.get_multiple("Transfer-Encoding")]
        codings = re.findall(r"[\w-]+", ",".join(applied).lower())
        body, is_whole = self.stored_body, True
        if not codings and re.fullmatch("[0-9]{1,18}", length := self.headers.get("Content-Length", "")):
            is_whole = len(body) >= int(length)
        for coding in reversed(codings):
            body, has_ended = _join_chunks(body) if coding == "chunked" else _decompress(body, coding)
            is_whole &= has_ended
        return body, is_whole


def _join_chunks(body: bytes) -> tuple[bytes, bool]:
    joined, position = bytearray(), 0
    while size_line := _CHUNK_SIZE.match(body, position):
        if not (size := int(size_line[1], 16)):
            return bytes(joined), True
        position = min(size_line.end() + size, len(body))
        joined += body[size_line.end() : position]
    # The crawler has joined them already if there is none, or if a first line such as 2024 has only passed for a size.
    if not (first_line := _CHUNK_SIZE.match(body)) or not first_line[0].endswith(b"\r\n"):
        return body, True
    if not _CUT_CHUNK_SIZE.fullmatch(body, position):
        raise NotAPage(_UNDECODABLE)
    return bytes(joined), False


def _decompress(body: bytes, coding: str) -> tuple[bytes, bool]:
    """Undo one compression, and say whether all of its stream was there."""
    if coding not in ("br", "deflate", "gzip", "x-gzip", "zstd"):  # `identity`, or nonsense such as `utf-8`
        return body, True
    try:
        data, has_ended = _brotli(body) if coding == "br" else _zlib_or_zstd(body)
    except (zlib.error, zstd.ZstdError, brotli.error) as error:
        raise_if_machine_fault(error)
        data, has_ended = b"", False
    if len(data) > MAX_BLOCK_BYTES:
        raise NotAPage(TOO_LARGE)
    if has_ended:
        return data, True
    if not (body.startswith((_GZIP, _ZSTD)) or is_binary(body)):  # the crawler has decompressed it already
        return body, True
    if not data:
        raise NotAPage(_UNDECODABLE)
    return data, False


def _brotli(body: bytes) -> tuple[bytes, bool]:
    stream = brotli.Decompressor()
    data = bytearray(stream.process(body, output_buffer_limit=BATCH_BYTES))
    while len(data) <= MAX_BLOCK_BYTES and (more := stream.process(b"", output_buffer_limit=BATCH_BYTES)):
        data += more
    return bytes(data), stream.is_finished()


def _zlib_or_zstd(body: bytes) -> tuple[bytes, bool]:
    is_zstd, bits = body.startswith(_ZSTD), _window_bits(body)
    stream = zstd.ZstdDecompressor() if is_zstd else zlib.decompressobj(bits)
    data = stream.decompress(body, MAX_BLOCK_BYTES + 1)
    # Browsers ignore what follows a stream. But raw deflate has no checksum, and a text may pass for a short one.
    has_more = stream.unused_data.startswith((_GZIP, _ZSTD)) if is_zstd or bits > 0 else stream.unused_data.strip()
    return data, stream.eof and not has_more


def _window_bits(body: bytes) -> int:
    """What tells zlib to expect gzip's or zlib's wrapper, or none. Servers send all three under either name."""
    has_zlib_header = len(body) > 1 and body[0] & 0x0F == 8 and int.from_bytes(body[:2]) % 31 == 0
    return zlib.MAX_WBITS | 32 if has_zlib_header or body.startswith(_GZIP) else -zlib.MAX_WBITS
