"""The funnel of a selection: how many rows and tokens each step of its rule removes, with a few of those rows.

A row counts once, however many copies it has, so the steps add up to what the selection lacks of its split.
"""

from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from shardmill.base.arrays import Array
from shardmill.base.permutation import mix
from shardmill.formats.dataset.attachments import Selection
from shardmill.formats.dataset.kinds import Traits

_EXAMPLES = 3


class Removed(msgspec.Struct):
    """What one step removes from the rows that the earlier steps have left. Those of two units add up."""

    step: str  # a term of the condition, or a flag
    rows: int
    values: int  # tokens, bytes or members
    nulls: int  # among the rows: those for which the term is null
    examples: list[int]  # stored rows

    def __add__(self, other: "Removed") -> "Removed":
        examples = examples_among(np.array(self.examples + other.examples, np.int64))
        return Removed(
            self.step, self.rows + other.rows, self.values + other.values, self.nulls + other.nulls, examples
        )


def examples_among(rows: Array) -> list[int]:
    """The few rows with the least hashes, which are the same however the rows were cut into units."""
    if len(rows) > _EXAMPLES:
        rows = rows[np.argpartition(mix(rows, np.uint64(0)), _EXAMPLES)[:_EXAMPLES]]
    return sorted(rows.tolist())


def funnel_of(selection: Selection) -> list[Removed]:
    """The steps of a stored selection. One from version 2 has none."""
    return msgspec.convert(selection.facts.get("funnel", []), list[Removed])


def named_counts(removed: Removed, traits: Traits) -> dict[str, Any]:
    """A step as a summary's findings have it."""
    tokens = {"tokens": removed.values} if traits.has_ids else {}
    return {"step": removed.step, "rows": removed.rows, **tokens, "nulls": removed.nulls, "examples": removed.examples}


def funnel_table(steps: list[dict[str, Any]], traits: Traits) -> Iterator[str]:
    """The lines of a table of some steps, given as by `named_counts`."""
    titles = {"rows": traits.rows_name} | ({"tokens": "tokens"} if traits.has_ids else {})
    lines = [[*titles.values(), "removed by"]] if steps else []
    for step in steps:
        nulls = f"  ({step['nulls']:,} of them null)" if step["nulls"] else ""
        lines.append([*(f"{step[count]:,}" for count in titles), step["step"] + nulls])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for *counts, label in lines:
        yield "  ".join([*map(str.rjust, counts, widths), label])
