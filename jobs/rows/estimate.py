"""A dry run's guess at the output, from the beginnings of a few pieces spread over the input."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from shardmill.base.errors import DataError
from shardmill.jobs.frame.outcome import describe_sources
from shardmill.jobs.inputs.reader import PieceReader
from shardmill.jobs.inputs.rows import Reading
from shardmill.jobs.inputs.units import Piece, RowUnit
from shardmill.jobs.rows.recipe import Encoded, Recipe
from shardmill.jobs.rows.work import BatchReader

_PIECES = 6
_BATCHES = 2
T = TypeVar("T")


def some_of(pieces: Sequence[T]) -> Sequence[T]:
    """The few pieces to sample."""
    return pieces[:: math.ceil(len(pieces) / _PIECES)]


def estimate_files(units: list[RowUnit], recipe: Recipe, reading: Reading, skip_errors: bool) -> dict[str, Any]:
    pieces = [piece for unit in units for piece in unit.pieces]
    readers = ((piece.source.url, _start_of(piece, reading)) for piece in some_of(pieces))
    return estimate({piece.source.url: piece.source.size for piece in pieces}, readers, recipe, units[0], skip_errors)


def estimate(
    sizes: dict[str, int],
    readers: Iterable[tuple[str, BatchReader]],
    recipe: Recipe,
    limits: RowUnit,
    skip_errors: bool,
) -> dict[str, Any]:
    """The plan that a dry run prints: the inputs of these sizes, and the output's size scaled up from a few samples."""
    plan = describe_sources(sizes)
    samples = [_sample(url, reader, recipe, skip_errors) for url, reader in readers]
    covered, rows, values, size = map(sum, zip(*samples, strict=True))
    scale = plan["input_bytes"] / max(covered, 1)
    for limit, count in ((limits.max_rows, rows), (limits.max_tokens, values)):
        if limit and count:
            scale = min(scale, limit / count)
    plan["estimated_output_bytes"] = round(size * scale)
    if "ids" in recipe.schema:
        plan["estimated_tokens"] = round(values * scale)
    return plan


def _start_of(piece: Piece, reading: Reading) -> PieceReader:
    if piece.format == "text" and reading.separator is None and piece.source.size > 1 << 20:
        reading = dataclasses.replace(reading, separator="\n\n")
    return PieceReader(piece, reading, only_start=True)


def _sample(url: str, reader: BatchReader, recipe: Recipe, skip_errors: bool) -> tuple[float, int, int, int]:
    """Encode the start of a piece. Gives the input bytes covered, and their rows, values and output bytes."""
    covered, rows, values, size = 0.0, 0, 0, 0
    for number, batch in enumerate(reader, 1):
        parsed = recipe.parse(batch.rows)
        causes = [why.cause for why in parsed.rejected.values() if why.cause]
        if causes and not parsed.items and not skip_errors:
            raise DataError(f"{url}: {causes[0]}")
        if parsed.items and isinstance(encoded := recipe.encode(parsed), Encoded):
            rows += len(encoded.columns["ends"]) - len(encoded.rejected)
            values += int(encoded.columns["ends"].sum())
            size += sum(column.nbytes for column in encoded.columns.values()) + 8 * len(parsed.items)
        covered = reader.bytes_covered(batch.end)
        if number == _BATCHES:
            break
    return covered, rows, values, size
