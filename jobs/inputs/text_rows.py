"""Plain text, CSV and TSV."""

import csv
from collections.abc import Callable, Iterator
from itertools import islice

from shardmill.jobs.inputs.rows import (
    MAX_ROW_BYTES,
    TOO_LARGE,
    Cells,
    LongText,
    Reading,
    Row,
    Unreadable,
    bad_row,
    unread_columns,
    wanted_columns,
)

_STREAM_FROM_CHARACTERS = 8 << 20
_CSV_HINT = ". If the file has another delimiter, or a title above its header, pass --delimiter or --skip-lines"


def _split(chunks: Iterator[str], separator: str) -> Iterator[tuple[int, str | None]]:
    """The texts between separators, each with its first line. None stands for one past the limit, and comes at once."""
    line, held, size, newlines, tail = 0, [""], 0, 0, ""
    for chunk in chunks:
        *ended, rest = (tail + chunk).split(separator)
        for text in ended:
            if size <= MAX_ROW_BYTES:
                yield line, "".join([*held, text]) if size + len(text) <= MAX_ROW_BYTES else None
            line += newlines + text.count("\n") + separator.count("\n")
            held, size, newlines = [], 0, 0
        cut = max(len(rest) - len(separator) + 1, 0)  # what follows may begin a separator
        if size <= MAX_ROW_BYTES < size + cut:
            yield line, None
        tail, size, newlines = rest[cut:], size + cut, newlines + rest.count("\n", 0, cut)
        held = [*held, rest[:cut]] if size <= MAX_ROW_BYTES else []
    if (size or tail) and size <= MAX_ROW_BYTES:
        yield line, "".join([*held, tail])


def separated_rows(chunks: Iterator[str], separator: str) -> Iterator[tuple[int, Row, int]]:
    for line, text in _split(chunks, separator):
        yield (line, bad_row(TOO_LARGE), MAX_ROW_BYTES) if text is None else (line, {"text": text}, len(text))


def whole_text_row(chunks: Callable[[], Iterator[str]], reading: Reading) -> Iterator[tuple[int, Row, int]]:
    held, size = [], 0
    for chunk in chunks():
        held.append(chunk)
        size += len(chunk)
        if reading.stream_text and size > _STREAM_FROM_CHARACTERS:
            yield 0, {"text": LongText(chunks)}, size
            return
        if size > MAX_ROW_BYTES:
            raise Unreadable(f"{TOO_LARGE}. Cut the file into documents with --separator")
    yield 0, {"text": "".join(held)}, size


def _lines(chunks: Iterator[str]) -> Iterator[str]:
    for _, line in _split(chunks, "\n"):
        if line is None:
            raise Unreadable(TOO_LARGE)
        yield line + "\n"


def _swallows_rows(cells: list[str]) -> bool:
    """Many TSV files have no quoting, and then two stray quotes would join all the rows between them."""
    text = "".join(cells)
    return text.count("\t") == text.count("\n") * (len(cells) - 1) > 0


def _stripped(names: list[str]) -> list[str]:
    return [name.removeprefix("\ufeff").strip() for name in names]


def table_rows(chunks: Iterator[str], delimiter: str, reading: Reading) -> Iterator[tuple[int, Row, int]]:
    """Every cell stays the text that it is."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    quoting = csv.QUOTE_NONE if reading.quoting is False else csv.QUOTE_MINIMAL
    lines = islice(_lines(chunks), reading.skip_lines, None)
    records = csv.reader(lines, delimiter=delimiter, quoting=quoting, strict=True)  # type: ignore[arg-type]
    header: list[str] = []
    places: dict[str, int] = {}
    unread: dict[str, object] = {}
    while True:
        line = reading.skip_lines + records.line_num
        try:
            cells = next(records, None)
        except csv.Error as error:
            spanned = reading.skip_lines + records.line_num - line
            cause = f"its quotes do not pair up over {spanned:,} lines ({error}). If they are text, pass --no-quoting"
            if not header:
                raise Unreadable(f"in the header, {cause}{_CSV_HINT}") from None
            yield line, bad_row(cause), 0
            continue
        if cells is None:
            return
        if not any(map(str.strip, cells)):
            continue
        if not header:
            header = _stripped(cells)
            if len(header) == 1 and reading.delimiter is None and any(mark in header[0] for mark in ",;\t|"):
                raise Unreadable(f"the header {header[0]!r:.200} is one column{_CSV_HINT}")
            places = {name: header.index(name) for name in wanted_columns(header, reading, _CSV_HINT)}
            unread = unread_columns(header, list(places), reading)
        elif len(header) > 1 and cells[-1].strip() == header[-1] and _stripped(cells) == header:
            yield line, bad_row("the header stands here again, as where files were joined"), 0
        elif delimiter == "\t" and reading.quoting is None and _swallows_rows(cells):
            yield line, bad_row("a quoted cell spans lines that look like rows. Pass --quoting or --no-quoting"), 0
        elif len(cells) == len(header) or (len(cells) > len(header) > 1 and not any(cells[len(header) :])):
            yield line, Cells({name: cells[place] for name, place in places.items()} | unread), sum(map(len, cells))
        else:
            yield line, bad_row(f"the row has {len(cells)} cells and the header has {len(header)}{_CSV_HINT}"), 0
