"""CSV and TSV files. The first line tells the delimiter, and whether a space follows it."""

import csv
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from shardmill.jobs.inputs.rows import (
    MAX_ROW_BYTES,
    Cells,
    Reading,
    Row,
    Unreadable,
    bad_row,
    has_a_field,
    unread_columns,
    wanted_columns,
)
from shardmill.jobs.inputs.text_rows import lines_of
from shardmill.jobs.inputs.units import Piece

_DELIMITERS = ",;\t|"
_EXCEL_SEP_LINE = re.compile(r"sep=(.)\n").fullmatch
_HINT = ". If the file has another delimiter, a title or no header, pass --delimiter, --skip-lines or --no-header"


def csv_rows(chunks: Iterator[str], piece: Piece, reading: Reading) -> Iterator[tuple[int, Row, int]]:
    """Each row with its line and size. Every cell stays text, whatever it looks like."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    lines, lines_before = islice(lines_of(chunks), reading.skip_lines, None), reading.skip_lines
    while (first_line := next(lines, "")) and not first_line.strip(f"{_DELIMITERS} \n"):
        lines_before += 1
    if (declared := _EXCEL_SEP_LINE(first_line)) and not reading.as_written:
        reading, first_line, lines_before = replace(reading, delimiter=declared[1]), next(lines, ""), lines_before + 1
    dialect = _dialect_of(first_line, piece, reading)
    records = csv.reader(chain([first_line], lines), **dialect)
    may_be_unquoted = dialect["delimiter"] == "\t" and reading.quoting is None
    first_row = "the header" if reading.header else "the first row"
    names: list[str] = []
    indices: dict[str, int] = {}
    unread: dict[str, object] = {}
    while True:
        line = lines_before + records.line_num
        try:
            cells = next(records, None)
        except csv.Error as error:
            spanned = lines_before + records.line_num - line
            cause = f"its quotes do not pair up over {spanned:,} lines ({error}). If they are text, pass --no-quoting"
            if not names:
                raise Unreadable(f"in {first_row}, {cause}{_HINT}") from None
            yield line, bad_row(cause), 0
            continue
        if cells is None:
            return
        if not any(map(str.strip, cells)):
            continue
        if not names:
            names = _column_names(cells, reading)
            indices = {name: names.index(name) for name in wanted_columns(names, reading, _HINT)}
            unread = unread_columns(names, list(indices), reading)
            if reading.header:
                continue
        if len(names) > 1 and cells[-1].strip() == names[-1] and _stripped(cells) == names:
            yield line, bad_row("the header stands here again, as where files were joined"), 0
        elif may_be_unquoted and _swallows_rows(cells):
            yield line, bad_row("a quoted cell spans lines that look like rows. Pass --quoting or --no-quoting"), 0
        elif len(cells) == len(names) or (len(cells) > len(names) > 1 and not any(cells[len(names) :])):
            yield line, Cells({name: cells[index] for name, index in indices.items()} | unread), sum(map(len, cells))
        else:
            yield line, bad_row(f"the row has {len(cells)} cells and {first_row} has {len(names)}{_HINT}"), 0


def _dialect_of(first_line: str, piece: Piece, reading: Reading) -> dict[str, Any]:
    """The arguments of `csv.reader` for a file that begins with this line.

    `csv.Sniffer` guesses from the rows, and can take a letter for the delimiter. Here the delimiter is the one that
    splits the header into names among which the job finds its field.
    """
    quoting = csv.QUOTE_NONE if reading.quoting is False else csv.QUOTE_MINIMAL

    def cells_under(delimiter: str, **more: Any) -> list[str]:
        return next(csv.reader([first_line], delimiter=delimiter, quoting=quoting, **more), [])  # type: ignore[arg-type]

    delimiter = reading.delimiter or ("\t" if piece.format == "tsv" else ",")
    may_be_one_column_of_prose = piece.format == "tsv" and not reading.header
    if not (reading.delimiter or may_be_one_column_of_prose):
        names = {each: _column_names(cells_under(each, skipinitialspace=True), reading) for each in _DELIMITERS}
        splitting = [each for each in names if len(names[each]) > 1]
        fitting = [each for each in splitting if has_a_field(names[each], reading)]
        if len(fitting) == 1 or (len(splitting) == 1 and not fitting):  # the latter, to say which fields there are
            [delimiter] = fitting or splitting
        elif splitting and not all(len(names[each]) < len(names[delimiter]) for each in splitting if each != delimiter):
            raise Unreadable(f"it is not clear where the line {first_line.strip()!r:.200} is cut. Pass --delimiter")
    # A cell of text may begin with a space of its own. A column's name does not.
    spaces = [cell.startswith(" ") for cell in cells_under(delimiter)[1:] if cell]
    is_spaced = any(spaces) and (reading.header or all(spaces)) and not reading.as_written
    return {"delimiter": delimiter, "quoting": quoting, "skipinitialspace": is_spaced, "strict": True}


def _column_names(first_cells: list[str], reading: Reading) -> list[str]:
    """The header's names, or `column0`, `column1` and so on: DuckDB's names, but with no leading zeros."""
    return _stripped(first_cells) if reading.header else [f"column{number}" for number in range(len(first_cells))]


def _stripped(names: list[str]) -> list[str]:
    return [name.removeprefix("\ufeff").strip() for name in names]


def _swallows_rows(cells: list[str]) -> bool:
    """Whether quoted cells hold whole rows. Many TSV files have no quoting, so two stray quotes would join rows."""
    text = "".join(cells)
    return text.count("\t") == text.count("\n") * (len(cells) - 1) > 0
