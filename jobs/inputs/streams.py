"""From a file to its bytes and text: decoding, and refusing a file that is not what its name says."""

import codecs
import io
import re
from collections.abc import Iterator
from typing import BinaryIO

from xxhash import xxh3_128_hexdigest

from shardmill.base.errors import MachineError
from shardmill.jobs.inputs.archives import decompressed, zstd
from shardmill.jobs.inputs.rows import BATCH_BYTES, Reading, Unreadable
from shardmill.jobs.inputs.units import Part, Piece
from shardmill.storage.folder import Folder

_MAGIC = {b"\x1f\x8b": ".gz", b"\x28\xb5\x2f\xfd": ".zst", b"\xfd7zXZ\x00": ".xz", b"BZh91AY": ".bz2"}


def refuse_failed_download(head: bytes, html: bool = True) -> None:
    """Refuse what a failed download leaves in a file's place: a Git LFS pointer, or an error page."""
    if head.startswith(b"version https://git-lfs"):
        raise Unreadable("this is a Git LFS pointer, not the data. Run `git lfs pull`")
    if html and re.match(rb"(\xef\xbb\xbf)?\s*(<!doctype html|<html|<\?xml[^>]*>\s*<error>)", head, re.IGNORECASE):
        raise Unreadable(
            "this is an HTML page, probably an error that was saved in the data's place. Download it again; "
            "to read it as text, pass --input-format text"
        )


def compressed_as(head: bytes) -> str | None:
    """The extension of the compression that a file's magic bytes show, if any."""
    return next((extension for magic, extension in _MAGIC.items() if head.startswith(magic)), None)


def check_head(piece: Piece, head: bytes, reading: Reading) -> None:
    """Refuse a file whose first bytes contradict its format and compression."""
    refuse_failed_download(head, html=reading.input_format != "text")
    if piece.format in ("parquet", "arrow"):
        if compressed_as(head):
            raise Unreadable(f"this {piece.format.title()} file is compressed as a whole. Decompress it first")
        return
    if piece.compression:
        return
    if extension := compressed_as(head):
        raise Unreadable(f"this file is compressed. Add {extension} to its name")
    if head.startswith(b"PK\x03\x04"):
        raise Unreadable("this is a zip archive or a workbook. Unpack it, or save it as CSV")


def byte_blocks(file: BinaryIO, piece: Piece) -> Iterator[bytes]:
    """The bytes of a piece's whole file, decompressed and in blocks."""
    if piece.compression:
        yield from decompressed(file, piece)
    else:
        file.seek(0)
        yield from iter(lambda: file.read(BATCH_BYTES), b"")


def blocks_of_part(part: Part) -> Iterator[bytes]:
    """What `byte_blocks` would give of a file, for one of its parts."""
    folder = Folder(part.folder)
    data = folder.read(part.name) or b""
    if xxh3_128_hexdigest(data) != part.checksum:  # it was not synced, so a power cut can tear it
        folder.remove([part.name])
        raise MachineError(f"The working file {folder / part.name} is damaged or missing, and must be made again.")
    with zstd.open(io.BytesIO(data)) as stream:
        yield from iter(lambda: stream.read(BATCH_BYTES), b"")
    if part.failure:
        raise Unreadable(part.failure)


def refuse_utf16(head: bytes, reading: Reading) -> None:
    # UTF-16 without a byte-order mark is valid UTF-8, with a NUL after each letter.
    if reading.is_utf8 and (
        head.startswith((b"\xff\xfe", b"\xfe\xff")) or head[:256].count(0) > 2 + len(head[:256]) // 8
    ):
        raise Unreadable("this is UTF-16 or binary data, not UTF-8. Name its encoding, as in --encoding utf-16")


def text_chunks(blocks: Iterator[bytes], reading: Reading) -> Iterator[str]:
    """Decode blocks into text, with universal newlines, no byte-order mark, and a surrogate for each invalid byte."""
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(reading.encoding)("surrogateescape"), True)
    try:
        head = next(blocks, b"")
        refuse_utf16(head, reading)
        yield decoder.decode(head).removeprefix("\ufeff")
        yield from map(decoder.decode, blocks)
        yield decoder.decode(b"", final=True)
    except UnicodeError as error:
        raise Unreadable(f"this is not {reading.encoding} ({error}). Name its encoding with --encoding") from None
