"""For each row, the weight of the rows that come before it in its group. A budget and a percentile follow from that.

All rows are sorted by their group, their order, a hash that breaks ties, and their number. No two such keys are equal,
so the result is the same on any cluster. A group may span several partitions of the sort. So a first pass over the
partitions weighs the groups at their two ends, from which the driver tells each how much of those groups lies before it
and after it. The second pass sorts a partition, sums the weights, and sends each row's result back to the row.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np

from shardmill.base.arrays import Array, offsets_of
from shardmill.formats.rows.splits import Split
from shardmill.jobs.frame import shuffle as shuffling
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.shuffle import ByPosition, Partition, RowRange, Shuffled, shuffle
from shardmill.jobs.frame.sorting import RowsWithKeys, argsort_keys, key_words, shuffle_by_key
from shardmill.jobs.frame.stage import Receipt
from shardmill.jobs.ranking.groups import Groups
from shardmill.jobs.stored.units import partition_rows

_GROUP_BYTES = 16


class Candidates(NamedTuple):
    """The rows of one unit that are ranked. Only the first field has an entry for the unit's other rows too."""

    is_ranked: Array
    weights: Array
    sort_keys: Any  # Arrow bytes, or None where the hash alone decides
    hashes: Array


class Ranks(NamedTuple):
    """Some rows in their order, group after group."""

    rows: Array
    weights: Array
    before: Array  # the weight of the earlier rows of its group
    total: Array  # the weight of its whole group
    is_first: Array  # of its group


@dataclass(frozen=True)
class Ranking:
    """A job's ranking of one stored split. A subclass says which rows are ranked, and what it makes of their ranks."""

    flag: ClassVar[str]  # the option that gives the order
    result: ClassVar[np.dtype[Any]]  # a record that begins with a stored row

    split: Split
    groups: Groups

    def candidates(self, unit: RowRange) -> Candidates:
        raise NotImplementedError

    def results(self, ranks: Ranks) -> tuple[dict[str, Array], dict[str, Any]]:
        """The fields of the records to send back to some of these rows, and facts for the driver."""
        raise NotImplementedError

    def run(
        self, build: Build, label: str, units: Sequence[RowRange], settings: object
    ) -> tuple[Shuffled, list[dict[str, Any]]]:
        """Rank the rows of some ranges of the stored split. Gives the results by row, and each partition's facts."""
        payload, rows_at_once = [("weight", "<i8")], shuffling.UNIT_RECORDS // 2
        sent = shuffle_by_key(
            build, label, self._with_keys, units, settings, payload=payload, partition_rows=rows_at_once, flag=self.flag
        )
        weighed = build.receipts(f"weigh {label}", partial(self._weigh_ends, sent), sent.units(), sent.identity)
        partitions = _with_neighbours(sent.units(), [receipt.facts["ends"] for receipt in weighed])
        rows, step = units[-1].stop, partition_rows()
        by_row = ByPosition(self.result, -(-rows // step), rows, step)
        work = partial(self._rank, sent, by_row)
        ranked = list(build.receipts(f"rank {label}", work, partitions, [settings, sent.identity, by_row.identity]))
        return shuffle(build, f"ranks of {label}", by_row, ranked), [receipt.facts for receipt in ranked]

    def _with_keys(self, unit: RowRange) -> RowsWithKeys:
        is_ranked, weights, sort_keys, hashes = self.candidates(unit)
        groups = self.groups.hashes(self.split.stored_name, unit.start, unit.stop, is_ranked)
        rows = unit.start + np.flatnonzero(is_ranked)
        return RowsWithKeys(groups, sort_keys, [hashes], rows, lambda: {"weight": weights})

    def _groups_of(self, keys: Array) -> tuple[Array, Array]:
        if not self.groups.names:
            return np.zeros(len(keys), np.uint64), np.zeros(len(keys), np.uint64)
        return key_words(keys, 0), key_words(keys, _GROUP_BYTES // 2)

    def _weigh_ends(self, sent: Shuffled, unit: Partition) -> Receipt:
        """Gives a partition's first and last group, each with its weight there, or nothing if it has no rows."""
        records = sent.read(unit)
        (high, low), ends = self._groups_of(records["key"]), []
        for extreme in (np.min, np.max) if len(records) else ():
            is_near = high == (own_high := extreme(high))
            is_in_it = is_near & (low == (own_low := extreme(low[is_near])))
            ends.append((f"{own_high:016x}{own_low:016x}", int(records["weight"][is_in_it].sum())))
        return Receipt(facts={"ends": ends})

    def _rank(self, sent: Shuffled, by_row: ByPosition, unit: "_RankedPartition") -> Receipt:
        records = sent.read(unit)
        keys, order = records["key"], argsort_keys(records["key"])
        weights, (high, low) = records["weight"][order], (half[order] for half in self._groups_of(keys))
        is_first = np.append(True, (high[1:] != high[:-1]) | (low[1:] != low[:-1]))
        group_of, running = is_first.cumsum() - 1, offsets_of(weights)
        bounds = running[np.append(np.flatnonzero(is_first), len(order))]
        bounds[0] -= unit.weight_before or 0
        bounds[-1] += unit.weight_after or 0
        is_first[0] = unit.weight_before is None
        rows = key_words(keys, -8)[order].astype(np.int64)
        fields, facts = self.results(
            Ranks(rows, weights, running[:-1] - bounds[group_of], np.diff(bounds)[group_of], is_first)
        )
        return Receipt({"runs": by_row.write_run(sent.folder, by_row.records(**fields))}, facts=facts)


@dataclass(frozen=True)
class _RankedPartition(Partition):
    """A partition, with the weight that its first group has in earlier ones and its last group in later ones."""

    weight_before: int | None  # None if the group begins here
    weight_after: int | None = None


End = tuple[str, int]  # the group at one end of a partition, and its weight in that partition


def _with_neighbours(partitions: list[Partition], ends: list[list[End]]) -> list[_RankedPartition]:
    """The partitions that have rows. `ends` has the two ends of each, or none."""
    filled = [(partition, own) for partition, own in zip(partitions, ends, strict=True) if own]
    before = _carried([(first, last) for _, (first, last) in filled])
    after = reversed(list(_carried([(last, first) for _, (first, last) in reversed(filled)])))
    ranked = (_RankedPartition(each.number, each.size, own) for (each, _), own in zip(filled, before, strict=True))
    return [replace(each, weight_after=own) for each, own in zip(ranked, after, strict=True)]


def _carried(ends: list[tuple[End, End]]) -> Iterator[int | None]:
    """Walk through partitions by their near and far ends. Yields the weight so far of the group at each near end."""
    group, weight = None, 0
    for (near_group, _), (far_group, far_weight) in ends:
        yield weight if near_group == group else None
        group, weight = far_group, far_weight + (weight if far_group == group else 0)


def weights_of(split: Split, start: int, stop: int) -> Array:
    """What each of a range of stored rows weighs: its tokens, or 1 in a dataset without tokens."""
    if split.dataset.manifest.traits.has_ids:
        return np.diff(split.stored_content.offsets(start, stop))
    return np.ones(stop - start, np.int64)
