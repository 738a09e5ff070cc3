"""The rows of one piece of a WARC or WET file: one for each record, be it a page, no page, or damaged."""

from collections.abc import Iterator
from typing import BinaryIO

from shardmill.jobs.inputs.rows import Row, Unreadable, bad_row
from shardmill.jobs.inputs.streams import byte_blocks
from shardmill.jobs.inputs.units import Piece
from shardmill.jobs.inputs.warc.members import Members, first_boundary
from shardmill.jobs.inputs.warc.pages import row_of
from shardmill.jobs.inputs.warc.records import Record, RecordStream


def warc_rows(piece: Piece, file: BinaryIO) -> Iterator[tuple[int, Row, int]]:
    """Each record's number in the piece, its row, and a size for `batched`."""
    records = _gzip_records(piece, file) if piece.compression == "gzip" else _records(piece, file)
    for number, record in enumerate(records):
        if isinstance(record, str):
            yield number, bad_row(record), 0
        else:
            row = row_of(record)
            # The markup counts a little too, so that a batch of pages with little text still ends soon.
            yield number, row, (len(row["text"]) if isinstance(row, dict) else 0) + len(record.block) // 8


def _records(piece: Piece, file: BinaryIO) -> Iterator[Record | str]:
    """The records of a whole file, and then the cause of its damage if it has any."""
    if not piece.source.size:
        raise Unreadable("the file is empty. The download is probably incomplete")
    # A compressed file has checksums of its own.
    stream = RecordStream(byte_blocks(file, piece), checks_digests=piece.compression is None)
    try:
        while stream.has_more():
            yield stream.read()
    except Unreadable as error:
        yield f"{error}. No later record can be read"


def _gzip_records(piece: Piece, file: BinaryIO) -> Iterator[Record | str]:
    """A piece's records, with the cause in place of a damaged one. It goes on where another piece could have begun."""
    size = piece.source.size
    start = first_boundary(file, size, piece.start, piece.stop) if piece.start else 0
    while start is not None:
        members = Members(file, size, start)
        stream, record_offset = RecordStream(members.blocks_until(piece.stop), checks_digests=False), None
        try:
            while stream.has_more():
                record_offset = members.offset
                yield stream.read()
                record_offset = None
            return
        except Unreadable as error:
            lost_from = members.offset if record_offset is None else record_offset
            resumed = first_boundary(file, size, lost_from + 1, size) or size
            yield f"{error}. No record can be read in the next {resumed - lost_from:,} bytes"
        start = resumed if resumed < min(piece.stop, size) else None
