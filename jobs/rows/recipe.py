"""The part of a row job that differs from job to job."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from shardmill.base.arrays import Array
from shardmill.base.errors import DataError
from shardmill.formats.table import Schema
from shardmill.formats.table.digest import hash_each
from shardmill.jobs.inputs.rows import Rejected, Row, bad_row


@dataclass
class Parsed:
    """A batch of rows after `Recipe.parse`. Each row has become an item, or been rejected."""

    items: list[Any]  # the rows that were not rejected
    hashes: Array  # of each item's content: it tells a source from its copies, and by default decides the split
    rejected: dict[int, Rejected]  # by row
    mapped: list[Any] | None = None  # what --map has made of each item's row
    prompt_hashes: Array | None = None  # of each example without its answers
    groups: list[bytes] | None = None  # each item's value of the field that --split-by names
    notes: Mapping[str, list[int]] = field(default_factory=dict)  # as in `Encoded`, for an item that comes in blocks


@dataclass
class Encoded:
    """What a batch's items become: one output each, unless `items` says otherwise."""

    columns: dict[str, Array]  # for every output, with lengths under "ends"
    rejected: dict[int, Rejected] = field(default_factory=dict)  # by output
    notes: Mapping[str, list[int]] = field(default_factory=dict)  # the outputs that each is about
    items: Array | None = None  # each output's item, in order; every item has at least one
    mapped: list[Any] | None = None  # as in `Parsed`, for a recipe that calls the function itself


class Recipe(Protocol):
    """Turns batches of input rows into the columns of `schema`. It is pickled, and runs on the workers."""

    @property
    def schema(self) -> Schema: ...

    def parse(self, rows: list[Row]) -> Parsed:
        """Check and hash rows. This is cheap: an append runs it alone, to recognise a source."""

    def encode(self, parsed: Parsed) -> Encoded | Iterator[Array]:
        """The items' columns; or, for one item too long to hold, its ids in blocks."""


def parse_each(rows: list[Row], parse: Callable[[dict[str, Any]], tuple[Any, bytes] | Rejected]) -> Parsed:
    """Parse rows one by one, each into an item and the bytes that stand for its content."""
    items, contents, rejected = [], [], {}
    for number, row in enumerate(rows):
        try:
            result = row if isinstance(row, Rejected) else parse(row)
        except DataError as error:
            result = bad_row(str(error))
        if isinstance(result, Rejected):
            rejected[number] = result
        else:
            items.append(result[0])
            contents.append(result[1])
    return Parsed(items, hash_each(contents), rejected)
