"""A dry run's guess at the output, from the beginnings of a few pieces spread over the input."""

import dataclasses
import math
from typing import Any

from shardmill.base.errors import DataError
from shardmill.jobs.frame.outcome import describe_sources
from shardmill.jobs.inputs.reader import PieceReader
from shardmill.jobs.inputs.rows import Reading
from shardmill.jobs.inputs.units import Piece, RowUnit
from shardmill.jobs.rows.recipe import Encoded, Recipe

_PIECES = 6
_BATCHES = 2


def estimate(units: list[RowUnit], recipe: Recipe, reading: Reading) -> dict[str, Any]:
    """The plan that a dry run prints: the sources, and the output's size scaled up from a few samples."""
    pieces = [piece for unit in units for piece in unit.pieces]
    plan = describe_sources({piece.source.url: piece.source.size for piece in pieces})
    step = math.ceil(len(pieces) / _PIECES)
    samples = [_sample(piece, recipe, reading) for piece in pieces[::step]]
    covered, rows, values, size = map(sum, zip(*samples, strict=True))
    scale = plan["input_bytes"] / max(covered, 1)
    for limit, count in ((units[0].max_rows, rows), (units[0].max_tokens, values)):
        if limit and count:
            scale = min(scale, limit / count)
    plan["estimated_output_bytes"] = round(size * scale)
    if "ids" in recipe.schema:
        plan["estimated_tokens"] = round(values * scale)
    return plan


def _sample(piece: Piece, recipe: Recipe, reading: Reading) -> tuple[float, int, int, int]:
    """Encode the start of a piece. Gives the input bytes covered, and their rows, values and output bytes."""
    if piece.format == "text" and reading.separator is None and piece.source.size > 1 << 20:
        reading = dataclasses.replace(reading, separator="\n\n")
    reader = PieceReader(piece, reading, only_start=True)
    covered, rows, values, size = 0.0, 0, 0, 0
    for number, batch in enumerate(reader, 1):
        parsed = recipe.parse(batch.rows)
        if not parsed.items and (causes := [why.cause for why in parsed.rejected.values() if why.cause]):
            raise DataError(f"{piece.source.url}: {causes[0]}")
        if parsed.items and isinstance(encoded := recipe.encode(parsed), Encoded):
            rows += len(encoded.columns["ends"]) - len(encoded.rejected)
            values += int(encoded.columns["ends"].sum())
            size += sum(column.nbytes for column in encoded.columns.values()) + 8 * len(parsed.items)
        covered = reader.bytes_covered(batch.end)
        if number == _BATCHES:
            break
    return covered, rows, values, size
