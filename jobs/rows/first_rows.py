"""A look at the first rows while a job is planned."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

from shardmill.jobs.frame.build import Build
from shardmill.jobs.inputs.reader import PieceReader
from shardmill.jobs.inputs.rows import Reading, Row
from shardmill.jobs.inputs.units import Piece
from shardmill.jobs.rows.filters import RowChoices
from shardmill.storage.files import is_local

SAMPLE_ROWS = 64
U = TypeVar("U")


def first_rows(build: Build, piece: Piece, reading: Reading, choices: RowChoices | None = None) -> list[Row]:
    """A piece's first few rows, after `choices` if given."""
    return read_sample(build, partial(_read, reading, choices), piece, piece.source.url, choices)


def read_sample(
    build: Build, read: Callable[[U], list[Row]], piece: U, url: str, choices: RowChoices | None
) -> list[Row]:
    """Call `read` on a piece of the input at `url`. The user's function runs on a worker, except in a dry run."""
    if build.options.dry_run or (is_local(url) and not (choices and choices.function)):
        return read(piece)
    return dict(build.workers.runner.run(read, [piece]))[0]  # the driver downloads no data


def _read(reading: Reading, choices: RowChoices | None, piece: Piece) -> list[Row]:
    reading = replace(reading, stream_text=False)
    if piece.format == "text" and reading.separator is None and piece.source.size > 1 << 16:
        reading = replace(reading, separator="\n")
    rows = next((batch.rows[:SAMPLE_ROWS] for batch in PieceReader(piece, reading, only_start=True) if batch.rows), [])
    return choices.apply(rows) if choices else rows
