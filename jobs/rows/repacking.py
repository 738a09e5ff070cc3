"""Cutting a large compressed JSON Lines file into parts, so that all workers share it and a job resumes within it.

A compressed stream can only be read from its start. So a stage before the job's own reads it once, cuts it between
lines, and stores the parts among the job's working files, each compressed by itself. That is several times as fast as
the job, but it takes room and some time. It is therefore done only for a file that is a large share of the input.
"""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import chain
from typing import BinaryIO

import msgspec
from xxhash import xxh3_128_hexdigest

from shardmill.base.heartbeat import heartbeat
from shardmill.formats.dataset.work import JobFiles
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.stage import Receipt
from shardmill.jobs.inputs.archives import rereading_damaged, zstd
from shardmill.jobs.inputs.json_rows import is_json_lines
from shardmill.jobs.inputs.rows import MAX_ROW_BYTES, Reading, Unreadable
from shardmill.jobs.inputs.streams import byte_blocks, check_head, refuse_utf16
from shardmill.jobs.inputs.units import EXPANSION, Part, Piece, RowUnit, unit_bytes

_LEAST_FILE_BYTES = 32 << 20
_LEAST_SHARE = 1 / 16  # of the input
_MOST_PART_BYTES = 64 << 20  # a part is held in memory
_LEVEL, _THREADS = -5, 2  # of zstd, which then keeps up with the decompression


def with_large_files_in_parts(build: Build, units: list[RowUnit], reading: Reading) -> list[RowUnit]:
    """The same rows in the same order, with a unit for each part of a large compressed file."""
    total = sum(unit.size for unit in units)
    large = [unit for unit in units if _is_worth_cutting(unit, total, reading)]
    if not large:
        return units
    work = _Repacking(build.output.work, reading, min(unit_bytes(total * EXPANSION), _MOST_PART_BYTES))
    receipts = dict(zip(large, build.receipts("decompress", work, large, build.request.digest), strict=True))
    return [part for unit in units for part in (_parts_of(unit, receipts[unit]) if unit in receipts else [unit])]


def _is_worth_cutting(unit: RowUnit, total: int, reading: Reading) -> bool:
    """A job with a limit is likely to need only the file's beginning."""
    piece, has_a_limit = unit.pieces[0], unit.max_rows or unit.max_tokens
    may_be_lines = piece.format == "json" and reading.is_utf8 and reading.rows_field is None
    is_large = len(unit.pieces) == 1 and unit.size >= max(_LEAST_FILE_BYTES, total * _LEAST_SHARE)
    return bool(piece.compression) and may_be_lines and is_large and not has_a_limit


def _parts_of(unit: RowUnit, receipt: Receipt) -> list[RowUnit]:
    [whole], parts = unit.pieces, msgspec.convert(receipt.facts["parts"], list[Part])
    if not parts:
        return [unit]
    # A piece's range says how much of the file it stands for. Only the last may reach the file's end.
    bounds = [0, *(min(offset, whole.stop - 1) for offset in receipt.facts["offsets"][:-1]), whole.stop]
    pieces = (replace(whole, start=bounds[n], stop=bounds[n + 1], part=part) for n, part in enumerate(parts))
    return [replace(unit, pieces=(piece,)) for piece in pieces]


@dataclass(frozen=True)
class _Repacking:
    """Cuts one file. It gives no parts of a file that does not begin as JSON Lines, which one worker then reads."""

    files: JobFiles
    reading: Reading
    part_bytes: int

    def __call__(self, unit: RowUnit) -> Receipt:
        return rereading_damaged(self._repack, unit)

    def _repack(self, unit: RowUnit) -> Receipt:
        [piece] = unit.pieces
        storing: list[Future[Part]] = []
        offsets = []
        with piece.source.open(block_size=16 << 20) as file, ThreadPoolExecutor(_THREADS) as background:
            for blocks, failure in self._cut(piece, file):
                if len(storing) >= _THREADS:
                    storing[-_THREADS].result()
                storing.append(background.submit(self._store, blocks, failure))
                offsets.append(file.tell())
        parts = [each.result() for each in storing]
        return Receipt(staged={part.name: part.size for part in parts}, facts={"parts": parts, "offsets": offsets})

    def _cut(self, piece: Piece, file: BinaryIO) -> Iterator[tuple[list[bytes], str]]:
        """Each part's bytes. With the last comes the reason why the rest of the file is lost, if it is."""
        try:
            check_head(piece, file.read(4096), self.reading)
            head = next(blocks := byte_blocks(file, piece), b"")
            refuse_utf16(head, self.reading)
        except Unreadable:
            return
        if not is_json_lines(head):
            return
        held: list[bytes] = []
        size = line_size = 0
        try:
            for block in chain([head], blocks):
                heartbeat.beat()
                end = block.rfind(b"\n") + 1
                line_size = len(block) - end if end else line_size + len(block)
                if end and size + end >= self.part_bytes:
                    yield [*held, block[:end]], ""
                    held, size = [block[end:]], line_size
                elif end or line_size - len(block) <= MAX_ROW_BYTES:  # a longer line is rejected, whatever follows
                    held.append(block)
                    size += len(block)
        except Unreadable as error:
            yield held, str(error)
        else:
            yield held, ""

    def _store(self, blocks: list[bytes], failure: str) -> Part:
        compressor = zstd.ZstdCompressor(_LEVEL)
        data = b"".join([*map(compressor.compress, blocks), compressor.flush()])
        name = self.files.staged_name(checksum := xxh3_128_hexdigest(data))
        self.files.folder.write(name, data, durable=False)
        return Part(self.files.folder.url, name, len(data), checksum, failure)
