"""The last stage of a search: from matches to each row's spans, and to the share of its tokens that they cover."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from shardmill.base.arrays import Array
from shardmill.formats.dataset.attachments import VALUE_COLUMNS
from shardmill.formats.rows.attributes import Values
from shardmill.formats.rows.spans import SPAN_COLUMNS
from shardmill.formats.table import ShardWriter, Table, write_shards, write_table
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.shuffle import Partition, Shuffled, join_records
from shardmill.jobs.frame.stage import Receipt, shards_in
from shardmill.jobs.spans.order import TokenOrder, TokenRange

_SHARES = VALUE_COLUMNS["float"]
_RUN = np.dtype([("position", "<i8"), ("source", "<i8"), ("count", "<i8")])  # as a match, but of any length


@dataclass(frozen=True)
class SpanTables:
    """One split's shares and spans, with the counts of the rows that have a span and of the tokens in those."""

    shares: Table
    spans: Table
    rows: int
    tokens: int


def write_spans(
    build: Build,
    label: str,
    order: TokenOrder,
    matches: Shuffled,
    units: Sequence[TokenRange],
    before: dict[str, SpanTables | None],
) -> dict[str, SpanTables]:
    """Write the rows of some units. `before` names the splits, each with the tables that the new rows extend."""
    work = partial(_write_rows, order, matches)
    receipts, written = list(build.receipts(label, work, units, [order.identity, matches.identity])), {}
    for split, old in before.items():
        own = [receipt for unit, receipt in zip(units, receipts, strict=True) if order.parts[unit.part].split == split]
        written[split] = SpanTables(
            shares=write_table(build.folder, _SHARES, shards_in(own, "shares"), old.shares if old else None),
            spans=write_table(build.folder, SPAN_COLUMNS, shards_in(own, "spans"), old.spans if old else None),
            rows=sum(receipt.facts["rows"] for receipt in own) + (old.rows if old else 0),
            tokens=sum(receipt.facts["tokens"] for receipt in own) + (old.tokens if old else 0),
        )
    return written


def _write_rows(order: TokenOrder, matches: Shuffled, unit: TokenRange) -> Receipt:
    """Writes the spans and the shares of the rows that start in a unit."""
    bounds = order.row_bounds(unit.part, *order.rows_starting_in(unit))
    (span_counts, covered), covered_to = np.zeros((2, len(bounds) - 1), np.int64), 0
    with ShardWriter(matches.folder, SPAN_COLUMNS) as writer:
        for runs in _runs_between(order, matches, int(bounds[0]), int(bounds[-1])):
            starts, stops = runs["position"], runs["position"] + runs["count"] + order.min_tokens - 1
            rows = bounds.searchsorted(starts, "right") - 1
            np.add.at(span_counts, rows, 1)
            np.add.at(covered, rows, stops - np.maximum(starts, np.append(covered_to, stops[:-1])))
            covered_to = stops[-1]
            columns = [starts - bounds[rows], stops - bounds[rows], *order.parts_and_tokens(runs["source"])]
            writer.append({"span": np.column_stack(columns)})
        writer.append({"ends": span_counts})
        spans = writer.finish()
    shares = write_shards(matches.folder, _SHARES, Values.of("float", covered / np.diff(bounds).clip(1)).columns)
    facts = {"rows": int(np.count_nonzero(covered)), "tokens": int(covered.sum())}
    return Receipt({"spans": spans, "shares": shares}, facts=facts)


def _runs_between(order: TokenOrder, matches: Shuffled, low: int, high: int) -> Iterator[Array]:
    """The matches that start in a range of positions, in order, each joined with those that continue it."""
    last = np.empty(0, _RUN)  # the next partition may continue it
    for number in order.partitions_between(low, high):
        records = matches.read(Partition(number, size=0))
        records = records.compress((records["position"] >= low) & (records["position"] < high))
        runs = _joined(join_records([last, _joined(records.take(_rising_order(records["position"])))]))
        if len(runs) > 1:
            yield runs[:-1]
        last = runs[-1:]
    if len(last):
        yield last


def _rising_order(positions: Array) -> Array:
    """What `argsort` gives for distinct positions of one partition, in a fraction of its time."""
    if not len(positions):
        return positions
    keys = (positions - positions.min()) << 32 | np.arange(len(positions))
    keys.sort()
    return np.asarray(keys & 0xFFFFFFFF)


def _joined(matches: Array) -> Array:
    """Join each of some sorted matches with the one before it, if it continues both that and its source."""
    positions, sources, counts = matches["position"], matches["source"], matches["count"]
    is_first = np.ones(len(matches), bool)
    is_first[1:] = (np.diff(positions) != counts[:-1]) | (np.diff(sources) != counts[:-1])
    firsts = np.flatnonzero(is_first)
    runs = np.empty(len(firsts), _RUN)
    runs["position"], runs["source"] = positions[firsts], sources[firsts]
    runs["count"] = np.add.reduceat(counts, firsts, dtype=np.int64)
    return runs
