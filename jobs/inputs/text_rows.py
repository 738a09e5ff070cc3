"""Plain text files, as one row or split into rows at a separator."""

from collections.abc import Callable, Iterator

from shardmill.jobs.inputs.rows import MAX_ROW_BYTES, TOO_LARGE, LongText, Reading, Row, Unreadable, bad_row

_STREAM_FROM_CHARACTERS = 8 << 20


def _split(chunks: Iterator[str], separator: str) -> Iterator[tuple[int, str | None]]:
    """The texts between separators, each with the number of its first line.

    A text over the size limit is never held. None comes in its place, as soon as the limit is passed.
    """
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
    """Each text between separators as a row, with its line and size."""
    for line, text in _split(chunks, separator):
        yield (line, bad_row(TOO_LARGE), MAX_ROW_BYTES) if text is None else (line, {"text": text}, len(text))


def whole_text_row(chunks: Callable[[], Iterator[str]], reading: Reading) -> Iterator[tuple[int, Row, int]]:
    """The whole file as one row. A long one becomes a `LongText`, which calls `chunks` again, if the job can stream."""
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


def lines_of(chunks: Iterator[str]) -> Iterator[str]:
    """Each line with its newline, for `csv.reader`."""
    for _, line in _split(chunks, "\n"):
        if line is None:
            raise Unreadable(TOO_LARGE)
        yield line + "\n"
