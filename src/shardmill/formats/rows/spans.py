"""What `dedup --spans` stores beside its attribute: each row's repeated spans, and the order that says what is earlier.

A *window* is any `min_tokens` consecutive tokens of a row. A span is a run of windows whose earlier copies are
consecutive too, so it occurs as a whole at its *source*. A source in another row is always the first copy in the
dataset. No two spans share a window, but neighbours can share tokens.
"""

import msgspec
import numpy as np

from shardmill.base.arrays import Array
from shardmill.base.errors import DataError
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.attachments import SPANS
from shardmill.formats.table import INT64, Count, Field, Schema
from shardmill.formats.table.column import Ragged

REPEATED = "repeated"
# Of a span's four numbers, the first two count tokens in its row. The last counts them in the split of that part.
START, STOP, SOURCE_PART, SOURCE = range(4)
SPAN_COLUMNS: Schema = {"span": Field("<i8", 4, ends="ends"), "ends": INT64}


class SpanPart(msgspec.Struct, frozen=True):
    """The rows of one split that one run of the command has added, and their tokens."""

    split: str
    first_row: Count
    stop_row: Count
    first_token: Count
    stop_token: Count


class SpanFacts(msgspec.Struct):
    """What `dedup --spans` stores about its runs."""

    min_tokens: Count
    parts: list[SpanPart]  # a place in an earlier part is earlier
    rows: dict[str, Count]  # that have a span, by split
    tokens: dict[str, Count]  # that lie in a span, by split


def spans_of(split: str) -> str:
    """The name of a split's spans among the attribute's evidence."""
    return SPANS + split


def span_facts(dataset: Dataset, name: str) -> SpanFacts | None:
    """The facts of an attribute from `dedup --spans`. None for any other name."""
    attribute = dataset.manifest.attributes.get(name)
    if not (attribute and any(table.startswith(SPANS) for table in attribute.evidence)):
        return None
    try:
        return msgspec.convert(attribute.facts, SpanFacts)
    except msgspec.ValidationError as error:
        raise DataError(f"The attribute {name!r} of {dataset.folder.url} is damaged: {error}") from None


def span_attributes(dataset: Dataset) -> dict[str, SpanFacts]:
    """The facts of each attribute that `dedup --spans` has made, by its name. The usual name comes first."""
    names = sorted(dataset.manifest.attributes, key=lambda name: name != REPEATED)
    return {name: facts for name in names if (facts := span_facts(dataset, name))}


def stored_spans(dataset: Dataset, name: str, split: str) -> Ragged:
    """The spans of each row of a stored split that the attribute covers."""
    return dataset.read(dataset.manifest.attributes[name].evidence[spans_of(split)]).ragged("span")


def unbroken_runs(spans: Array, min_tokens: int) -> Array:
    """Join the spans whose windows follow each other. Gives a start and a stop for each run.

    Any `min_tokens` tokens of a run occur earlier. That does not hold across two spans that only touch or overlap.
    """
    is_first, is_last = np.ones((2, len(spans)), bool)
    is_first[1:] = is_last[:-1] = spans[1:, START] != spans[:-1, STOP] - min_tokens + 1
    return np.column_stack([spans[is_first, START], spans[is_last, STOP]])
