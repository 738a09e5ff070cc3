"""Decompressing a file as a stream, so that a cut one gives all that is there and a damaged one gives no altered byte.

An archive is one or more members, and a member's checksum stands at its end. So a flipped bit may show only after
gigabytes of altered text have been passed on. That is rare, and to check each file first would slow every job. Instead
the reader raises `LateDamage`, and `rereading_damaged` does the unit again with only the members that were sound. The
libraries' file objects would not do: they hide where members end, and isal's drops what it has decoded before an error.
"""

import bz2
import lzma
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, BinaryIO, TypeVar

from isal import igzip_lib

from shardmill.base.errors import DataError
from shardmill.base.faults import raise_if_machine_fault
from shardmill.jobs.inputs.rows import BATCH_BYTES, Unreadable
from shardmill.jobs.inputs.units import Piece, RowUnit
from shardmill.storage.files import Source

if sys.version_info >= (3, 14):
    from compression import zstd as zstd
else:
    from backports import zstd as zstd

T = TypeVar("T")
_READ_BYTES = 128 << 10
_EMPTY = "is missing: the file is empty. The download is probably incomplete"
_CUT = "is cut or damaged, and the rest of the file is lost. The download is probably incomplete"
_DAMAGED = "is damaged. The file is left out from here on, since any of that may be altered. Download it again"
_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "gzip": partial(igzip_lib.IgzipDecompressor, igzip_lib.DECOMP_GZIP),
    "zstd": partial(zstd.ZstdDecompressor, options={zstd.DecompressionParameter.window_log_max: 31}),  # for `--long`
    "bz2": bz2.BZ2Decompressor,
    "xz": lzma.LZMADecompressor,
}


class LateDamage(DataError):
    """Of the bytes that a file has given, only the first `sound_bytes` can be trusted."""

    def __init__(self, source: Source, sound_bytes: int) -> None:
        super().__init__(source, sound_bytes)
        self.source, self.sound_bytes = source, sound_bytes

    def __str__(self) -> str:
        return f"{self.source}: the compressed data is damaged"


def rereading_damaged(read: Callable[[RowUnit], T], unit: RowUnit) -> T:
    """Read a unit, and begin again whenever one of its files turns out to have given altered bytes."""
    while True:
        try:
            return read(unit)
        except LateDamage as damage:
            pieces = [
                replace(piece, sound_bytes=damage.sound_bytes) if piece.source == damage.source else piece
                for piece in unit.pieces
            ]
        unit = replace(unit, pieces=tuple(pieces))


def decompressed(file: BinaryIO, piece: Piece) -> Iterator[bytes]:
    """The piece's file from its start, in blocks. All that can be trusted comes before an error."""
    held: list[bytes] = []
    size = given = sound = 0  # how many bytes have been decompressed, passed on, and checked
    failure = _DAMAGED
    try:
        for data, ends_a_member in _members(file, str(piece.compression)):
            size += len(data)
            if piece.sound_bytes is not None and size > piece.sound_bytes:
                break
            held.append(data)
            sound = size if ends_a_member else sound
            if size - given >= BATCH_BYTES:
                yield b"".join(held)
                held, given = [], size
        else:
            failure = ""
    except EOFError:
        failure = _CUT if file.tell() else _EMPTY
    except (OSError, igzip_lib.IsalError, lzma.LZMAError, zstd.ZstdError) as error:  # type: ignore[misc]
        raise_if_machine_fault(error)
        if given > sound:
            raise LateDamage(piece.source, sound) from None
        held = [b"".join(held)[: sound - given]]
    if rest := b"".join(held):
        yield rest
    if failure:
        raise Unreadable(f"the {piece.compression} data {failure}")


def _members(file: BinaryIO, compression: str) -> Iterator[tuple[bytes, bool]]:
    """Decompressed bytes, and whether they end a member. Zeros may pad the members."""
    file.seek(0)
    data = file.read(_READ_BYTES)
    while True:
        decompressor = _DECOMPRESSORS[compression]()
        while not decompressor.eof:
            has_ended = decompressor.needs_input and not (data := data or file.read(_READ_BYTES))
            block, data = decompressor.decompress(data, BATCH_BYTES), b""
            if has_ended and not block and not decompressor.eof:
                raise EOFError
            yield block, decompressor.eof
        data = decompressor.unused_data
        while not (data := data.lstrip(b"\0")):
            if not (data := file.read(_READ_BYTES)):
                return
