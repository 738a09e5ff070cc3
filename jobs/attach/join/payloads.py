"""Sending each build row's payload, which may have any length, to the probe rows that have matched it.

A probe row could fetch its payload by the build row's number, but that is a random read for each row, and on a remote
store a request. Sending payloads through the join would copy them three times, the unmatched ones too. So the matches
go to the payloads, which are read in their own order, and each payload then makes one trip to its probe rows. A
shuffle's records have a fixed size, so a payload travels as *fragments*, which the shuffle keeps in order.

Payloads are a table with a row for each build row: the column `value`, which may be ragged, and the column `known`,
which is false for a null.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from shardmill.base.arrays import Array, expand_ranges, groups
from shardmill.formats.table import Schema, Shard, ShardWriter, Table, TableReader, write_table
from shardmill.jobs.attach.join import Matches
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.shuffle import ByPosition, Partition, Shuffled, shuffle
from shardmill.jobs.frame.stage import Receipt
from shardmill.jobs.stored.units import PositionRange, Positions, partition_rows

_FRAGMENT_BYTES = 23  # with its header, a fragment has the 32 bytes of a usual record
_FRAGMENT = np.dtype([("probe_row", "<i8"), ("size", "u1"), ("bytes", "u1", _FRAGMENT_BYTES)])
_PARTITION_BYTES = 16 << 20
_FRAGMENTS_PER_ROW = 8  # a unit holds at most this many times `partition_rows`, unless one payload has more


def partition_rows_for(payloads: Iterable[Table]) -> int:
    """How many rows a partition of either side should have, so that their payloads fit a unit on average."""
    sizes = ((table.rows, table.counts["value"] * table.columns["value"].type.itemsize) for table in payloads)
    return max(min(partition_rows(), *(_PARTITION_BYTES * rows // max(size, 1) for rows, size in sizes)), 1)


def send_payloads(build: Build, name: str, matches: Matches, payloads: Table, probe_rows: Positions) -> list[Table]:
    """Gives a table like `payloads` for each part of the probe side, with a null for each unmatched row.

    No probe row may have more than one match. `name` is for the stages.
    """
    by_probe_row, most_fragments = probe_rows.partitioning(_FRAGMENT), _FRAGMENTS_PER_ROW * partition_rows()
    send = partial(_send_fragments, TableReader(build.folder, payloads), matches, by_probe_row, most_fragments)
    settings = [payloads, matches.pairs.identity, by_probe_row.identity]
    sent = build.receipts(f"send {name}", send, matches.pairs.units(), settings)
    fragments, units = shuffle(build, name, by_probe_row, sent), probe_rows.units()

    write = _AssembleFragments(fragments, payloads.columns, most_fragments)
    written = build.receipts(f"write {name}", write, units, [payloads.columns, fragments.identity])
    shards_of_part: list[list[Shard]] = [[] for _ in probe_rows.counts]
    for unit, receipt in zip(units, written, strict=True):
        shards_of_part[unit.part] += receipt.shards["payloads"]
    return [write_table(build.folder, payloads.columns, shards) for shards in shards_of_part]


def _send_fragments(
    payloads: TableReader, matches: Matches, by_probe_row: ByPosition, most_fragments: int, unit: Partition
) -> Receipt:
    """Runs on a worker: for each match of a partition of build rows, writes the fragments of its payload."""
    start, stop = matches.by_build_row.rows_of(unit.number)
    known, runs = payloads.column("known").fetch(start, stop), []
    data, offsets = _read_bytes(payloads, start, stop)
    padded = np.concatenate([data, np.zeros(_FRAGMENT_BYTES, np.uint8)])
    # A null has no fragment, so an empty payload needs one.
    counts = np.maximum(-(-np.diff(offsets) // _FRAGMENT_BYTES), 1) * known
    for pairs in matches.pairs.blocks(unit):  # one build row can have very many matches
        build_rows = pairs["build_row"] - start
        for _, batch in groups(counts[build_rows].cumsum() // most_fragments):
            rows, probe_rows = build_rows[batch], pairs["probe_row"][batch]
            fragments = _cut(padded, offsets[rows], offsets[rows + 1], counts[rows], probe_rows)
            runs += by_probe_row.write_run(payloads.folder, fragments)
    return Receipt({"runs": runs})


def _read_bytes(payloads: TableReader, start: int, stop: int) -> tuple[Array, Array]:
    """The bytes of some rows' payloads, and each payload's offset among them."""
    field = payloads.table.columns["value"]
    if field.ends:
        values, offsets = payloads.ragged("value").fetch(start, stop)
    else:
        values, offsets = payloads.column("value").fetch(start, stop), np.arange(stop - start + 1)
    return values.ravel().view(np.uint8), offsets * field.type.itemsize


def _cut(padded: Array, starts: Array, stops: Array, counts: Array, probe_rows: Array) -> Array:
    """Cut each of some ranges of bytes into its count of fragments, addressed to its probe row."""
    number_in_payload = expand_ranges(np.zeros_like(counts), counts)
    firsts = np.repeat(starts, counts) + _FRAGMENT_BYTES * number_in_payload
    fragments = np.empty(len(firsts), _FRAGMENT)
    fragments["probe_row"] = np.repeat(probe_rows, counts)
    fragments["size"] = np.minimum(np.repeat(stops, counts) - firsts, _FRAGMENT_BYTES)
    fragments["bytes"] = np.lib.stride_tricks.sliding_window_view(padded, _FRAGMENT_BYTES)[firsts]
    return fragments


@dataclass
class _AssembleFragments:
    """Runs on a worker: writes the payloads of a partition of probe rows."""

    fragments: Shuffled
    schema: Schema
    most_fragments: int

    def __call__(self, unit: PositionRange) -> Receipt:
        with ShardWriter(self.fragments.folder, self.schema) as writer:
            for columns in self._batches(unit, unit.first_position, unit.first_position + len(unit)):
                writer.append(columns)
            return Receipt({"payloads": writer.finish()})

    def _batches(self, unit: PositionRange, start: int, stop: int) -> Iterator[dict[str, Array]]:
        """The columns of some probe rows. Where many of them share a long payload, each half is read by itself."""
        if (fragments := self._read(unit, start, stop)) is not None:
            yield self._columns(fragments, start, stop)
        else:
            yield from self._batches(unit, start, (start + stop) // 2)
            yield from self._batches(unit, (start + stop) // 2, stop)

    def _read(self, unit: PositionRange, start: int, stop: int) -> Array | None:
        """The fragments of some probe rows, or None if they are too many to hold."""
        parts = [np.empty(0, _FRAGMENT)]
        for block in self.fragments.blocks(unit):
            parts.append(block[(start <= block["probe_row"]) & (block["probe_row"] < stop)])
            if stop - start > 1 and sum(map(len, parts)) > self.most_fragments:
                return None
        return np.concatenate(parts)

    def _columns(self, fragments: Array, start: int, stop: int) -> dict[str, Array]:
        fragments, field = fragments[np.argsort(fragments["probe_row"], kind="stable")], self.schema["value"]
        rows, is_filled = fragments["probe_row"] - start, np.arange(_FRAGMENT_BYTES) < fragments["size"][:, None]
        values = np.frombuffer(fragments["bytes"][is_filled], field.type)
        known = np.bincount(rows, minlength=stop - start) > 0
        if field.ends:
            sizes = np.bincount(rows, weights=fragments["size"], minlength=stop - start)
            return {"known": known, "value": values, field.ends: sizes // field.type.itemsize}
        column = np.zeros(stop - start, field.type)
        column[known] = values
        return {"known": known, "value": column}
