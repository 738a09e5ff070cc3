"""JSON Lines, and JSON that is one array or a run of indented objects."""

import io
import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any, BinaryIO

import msgspec

from shardmill.jobs.inputs.json_stream import JSON_TOO_LARGE, TOO_DEEP, _Cursor, _rows_under, _values
from shardmill.jobs.inputs.rows import BATCH_BYTES, MAX_ROW_BYTES, Batch, Reading, Row, bad_row, batched
from shardmill.jobs.inputs.streams import byte_blocks, refuse_wide_text, text_chunks
from shardmill.jobs.inputs.units import Piece

_BOM = b"\xef\xbb\xbf"
_decode_object = msgspec.json.Decoder(dict).decode
# An array, an object that opens on a line of its own or goes on after a comma, or one that opens a list and breaks.
_NOT_LINES = re.compile(rb"\s*(\[|\{\s*?\n|\{[^\n]*[,\[{][ \r]*\n[ \t]+[\"{])")


def is_lines(head: bytes) -> bool:
    return not _NOT_LINES.match(head.removeprefix(_BOM))


def read_json(piece: Piece, file: BinaryIO, head: bytes, reading: Reading) -> tuple[str, Iterator[Batch]]:
    """What a position is called in this file, and its batches."""
    blocks = byte_blocks(file, piece.compression)
    if piece.compression or not reading.is_utf8:
        if not reading.is_utf8:
            blocks = (chunk.encode(errors="surrogateescape") for chunk in text_chunks(blocks, reading))
        head = next(blocks, b"")
        blocks = chain([head], blocks)
    refuse_wide_text(head, reading)
    if reading.rows_field is not None:
        return "item", batched(_numbered(_rows_under(_Cursor(text_chunks(blocks, Reading())), reading.rows_field)))
    if not is_lines(head[:4096]):
        if piece.start:  # it cannot be cut, which the plan did not know: the first piece takes it all
            return "item", iter(())
        return "item", batched(_numbered(_values(_Cursor(text_chunks(blocks, Reading())))))
    if not piece.compression and reading.is_utf8:
        blocks = _lines_beginning_in(file, piece.start, piece.stop)
    return "line", _line_batches(blocks)


def _lines_beginning_in(file: BinaryIO, start: int, stop: int) -> Iterator[bytes]:
    position = file.seek(max(start - 1, 0))
    in_earlier_line, block = start > 0, b"\n"
    while position < stop and (block := file.read(min(BATCH_BYTES, stop - position))):
        position += len(block)
        if in_earlier_line:
            _, newline, rest = block.partition(b"\n")
            in_earlier_line = not newline
            yield rest
        else:
            yield block
    while not in_earlier_line and not block.endswith(b"\n") and (block := file.read(1 << 16)):
        rest_of_line, newline, _ = block.partition(b"\n")
        yield (block := rest_of_line + newline)


def _line_batches(blocks: Iterator[bytes]) -> Iterator[Batch]:
    """A block's last line stays open for the next block to end. One that passes the limit is reported, and not held."""
    count, open_line, open_size = 0, [b""], 0
    for block in chain(filter(None, blocks), [None]):
        if block is None and not open_size:
            return
        lines = io.BytesIO(block or b"\n").readlines()  # five times as fast as `split`
        if lines[-1].endswith(b"\n"):
            lines.append(b"")
        if open_size <= MAX_ROW_BYTES < (open_size + len(lines[0])):
            yield Batch([bad_row(JSON_TOO_LARGE)], [count], count + 1)
        open_size += len(lines[0])
        open_line = [*open_line, lines[0]] if open_size <= MAX_ROW_BYTES else []
        if len(lines) > 1:
            lines[0], open_line = b"".join(open_line), [lines.pop()]
            open_size = len(open_line[0])
            yield _parse_lines(lines, count)
            count += len(lines)


def _parse_lines(lines: list[bytes], first: int) -> Batch:
    end = first + len(lines)
    try:
        return Batch(list(map(_decode_object, lines)), range(first, end), end)
    except (ValueError, RecursionError, msgspec.DecodeError):
        filled = [
            (first + number, line.rstrip(b"\n")) for number, line in enumerate(lines) if line.removeprefix(_BOM).strip()
        ]
        return Batch([_parse_line(line) for _, line in filled], [position for position, _ in filled], end)


def _parse_line(line: bytes) -> Row:
    try:
        row: Row = _decode_object(line)
    except (ValueError, RecursionError, msgspec.DecodeError):
        # The standard parser allows NaN and surrogates, which matter only in a field that is read.
        try:
            return _as_row(json.loads(line.removeprefix(_BOM).decode(errors="surrogateescape")))
        except RecursionError:
            return bad_row(TOO_DEEP)
        except ValueError as error:
            if b"}\r{" in line:
                return bad_row("its lines end in CR alone, and JSON Lines needs LF or CRLF")
            return bad_row(f"this is not valid JSON ({_cause(error)}): {line[:60].decode(errors='replace')!r}")
    return row


def _cause(error: ValueError) -> str:
    return f"{error.msg}, at column {error.colno:,}" if isinstance(error, json.JSONDecodeError) else str(error)


def _as_row(value: Any) -> Row:
    return value if isinstance(value, dict) else bad_row(f"a row must be a JSON object, and this is {value!r:.60}")


def _numbered(values: Iterator[tuple[Any, int]]) -> Iterator[tuple[int, Row, int]]:
    return ((number, _as_row(value), size) for number, (value, size) in enumerate(values))
