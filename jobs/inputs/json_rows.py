"""JSON files. JSON Lines is read here, by byte range and with msgspec. `json_stream.py` reads any other JSON."""

import io
import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any, BinaryIO

import msgspec

from shardmill.jobs.inputs.json_stream import JSON_TOO_LARGE, TOO_DEEP, streamed_rows
from shardmill.jobs.inputs.rows import BATCH_BYTES, MAX_ROW_BYTES, Batch, Reading, Row, bad_row, batched
from shardmill.jobs.inputs.streams import byte_blocks, refuse_utf16, text_chunks
from shardmill.jobs.inputs.units import Piece

_BOM = b"\xef\xbb\xbf"
_decode_object = msgspec.json.Decoder(dict).decode
# How a file that is not JSON Lines begins: with an array, or with an object that goes on past its first line.
_NOT_LINES = re.compile(rb"\s*(\[|\{\s*?\n|\{[^\n]*[,\[{][ \r]*\n[ \t]+[\"{])")


def read_json(piece: Piece, file: BinaryIO, head: bytes, reading: Reading) -> tuple[str, Iterator[Batch]]:
    """What a position in this file is called in messages, "line" or "item", and the batches of the piece."""
    blocks = byte_blocks(file, piece)
    if piece.compression or not reading.is_utf8:
        if not reading.is_utf8:
            blocks = (chunk.encode(errors="surrogateescape") for chunk in text_chunks(blocks, reading))
        head = next(blocks, b"")
        blocks = chain([head], blocks)
    refuse_utf16(head, reading)
    if reading.rows_field is not None or not is_json_lines(head):
        if piece.start:  # the plan took the file for JSON Lines and cut it, but the first piece must read it all
            return "item", iter(())
        rows = enumerate(streamed_rows(text_chunks(blocks, Reading()), reading.rows_field))
        return "item", batched((number, _as_row(value), size) for number, (value, size) in rows)
    if not piece.compression and reading.is_utf8:
        blocks = _lines_beginning_in(file, piece.start, piece.stop)
    return "line", line_batches(blocks)


def is_json_lines(head: bytes) -> bool:
    """Whether a JSON file that begins with these bytes has a row on each line."""
    return not _NOT_LINES.match(head[:4096].removeprefix(_BOM))


def _lines_beginning_in(file: BinaryIO, start: int, stop: int) -> Iterator[bytes]:
    """The bytes of the lines that begin within a byte range, in blocks. The last line may end beyond it."""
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


def line_batches(blocks: Iterator[bytes]) -> Iterator[Batch]:
    """Parse blocks of bytes into lines. A line may span blocks, and one over the limit is rejected, not held."""
    count, partial_line, partial_size = 0, [b""], 0
    for block in chain(filter(None, blocks), [None]):
        if block is None and not partial_size:
            return
        lines = io.BytesIO(block or b"\n").readlines()  # five times as fast as `split`
        if lines[-1].endswith(b"\n"):
            lines.append(b"")
        if partial_size <= MAX_ROW_BYTES < (partial_size + len(lines[0])):
            yield Batch([bad_row(JSON_TOO_LARGE)], [count], count + 1)
        partial_size += len(lines[0])
        partial_line = [*partial_line, lines[0]] if partial_size <= MAX_ROW_BYTES else []
        if len(lines) > 1:
            lines[0], partial_line = b"".join(partial_line), [lines.pop()]
            partial_size = len(partial_line[0])
            yield _parse_lines(lines, count)
            count += len(lines)


def _parse_lines(lines: list[bytes], first: int) -> Batch:
    """Parse lines, of which the first has the number `first`: all at once, or one by one if any is blank or bad."""
    end = first + len(lines)
    try:
        return Batch(list(map(_decode_object, lines)), range(first, end), end)
    except (ValueError, RecursionError, msgspec.DecodeError):
        nonblank = [
            (first + number, line.rstrip(b"\n")) for number, line in enumerate(lines) if line.removeprefix(_BOM).strip()
        ]
        return Batch([_parse_line(line) for _, line in nonblank], [position for position, _ in nonblank], end)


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
