"""For each row, the weight of the rows that come before it in its group. A budget and a percentile follow from that.

All rows are sorted by their group, their order, a hash of their text, a draw of their own, and their number. No two
keys are equal, so the result is the same on any cluster. A *run* is the rows whose keys begin alike: a group, or the
rows of a group that have one hash. A run may span several partitions of the sort. So a first pass over the partitions
weighs the runs at their two ends, from which the driver tells each how much of those lies before it and after it. The
second pass sorts a partition, sums the weights, and sends each row's result back to the row.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any, ClassVar, NamedTuple

import numpy as np

from shardmill.base.arrays import Array, offsets_of
from shardmill.base.permutation import mix
from shardmill.formats.rows.splits import Split
from shardmill.jobs.frame import shuffle as shuffling
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.shuffle import ByPosition, Partition, RowRange, Shuffled, shuffle
from shardmill.jobs.frame.sorting import RowsWithKeys, argsort_keys, key_words, shuffle_by_key
from shardmill.jobs.frame.stage import Receipt
from shardmill.jobs.ranking.groups import Groups
from shardmill.jobs.stored.units import partition_rows

_GROUP_WORDS = 2
End = tuple[str, int]  # the run at one end of a partition, and its weight in that partition


class Candidates(NamedTuple):
    """The rows of one unit that are ranked. Only the first field has an entry for the unit's other rows too."""

    is_ranked: Array
    weights: Array
    sort_keys: Any  # Arrow bytes, or None where the hash alone decides
    hashes: Array


class Sums(NamedTuple):
    """For each of some sorted rows, its place in its run."""

    before: Array  # the weight of the earlier rows of the run
    total: Array  # the weight of the whole run
    is_first: Array


class Ranks(NamedTuple):
    """Some rows in their order, group after group."""

    rows: Array
    weights: Array
    in_group: Sums
    in_hash: Sums | None  # among the rows of its group that have its hash, where the hash alone gives the order


@dataclass(frozen=True)
class Ranking:
    """A job's ranking of one stored split. A subclass says which rows are ranked, and what it makes of their ranks."""

    flag: ClassVar[str]  # the option that gives the order
    result: ClassVar[np.dtype[Any]]  # a record that begins with a stored row

    split: Split
    groups: Groups

    def candidates(self, unit: RowRange) -> Candidates:
        raise NotImplementedError

    @property
    def has_an_order(self) -> bool:
        """Whether the candidates have `sort_keys`."""
        return True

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
        return RowsWithKeys(
            groups, sort_keys, [hashes, mix(rows, hashes).astype(np.uint32)], rows, lambda: {"weight": weights}
        )

    @property
    def _run_words(self) -> list[int]:
        """For each kind of run, by how many 64-bit words at the start of a key it is known."""
        of_a_group = _GROUP_WORDS if self.groups.names else 0
        return [of_a_group] if self.has_an_order else [of_a_group, of_a_group + 1]

    def _weigh_ends(self, sent: Shuffled, unit: Partition) -> Receipt:
        """For each kind of run, gives a partition's first and last with their weights there. No rows give none."""
        records = sent.read(unit)
        words = [key_words(records["key"], 8 * place) for place in range(self._run_words[-1])]

        def end(count: int, extreme: Callable[[Array], np.uint64]) -> End:
            name, is_in_it = "", np.ones(len(records), bool)
            for word in words[:count]:
                value = extreme(word[is_in_it])
                name, is_in_it = f"{name}{value:016x}", is_in_it & (word == value)
            return name, int(records["weight"][is_in_it].sum())

        ends = [(end(count, np.min), end(count, np.max)) for count in self._run_words if len(records)]
        return Receipt(facts={"ends": ends})

    def _rank(self, sent: Shuffled, by_row: ByPosition, unit: "_RankedPartition") -> Receipt:
        records = sent.read(unit)
        keys, order = records["key"], argsort_keys(records["key"])
        words = [key_words(keys, 8 * place)[order] for place in range(self._run_words[-1])]
        rows, weights = key_words(keys, -8)[order].astype(np.int64), records["weight"][order]
        kinds = zip(self._run_words, unit.weights_before, unit.weights_after, strict=True)
        in_group, *in_hash = (_sums(words[:count], weights, before, after) for count, before, after in kinds)
        fields, facts = self.results(Ranks(rows, weights, in_group, next(iter(in_hash), None)))
        return Receipt({"runs": by_row.write_run(sent.folder, by_row.records(**fields))}, facts=facts)


def _sums(words: list[Array], weights: Array, weight_before: int | None, weight_after: int | None) -> Sums:
    """The sums within the runs of sorted rows that have the same `words`."""
    is_first = np.arange(len(weights)) == 0
    for word in words:
        is_first[1:] |= word[1:] != word[:-1]
    run_of, running = is_first.cumsum() - 1, offsets_of(weights)
    bounds = running[np.append(np.flatnonzero(is_first), len(weights))]
    bounds[0] -= weight_before or 0
    bounds[-1] += weight_after or 0
    is_first[0] = weight_before is None
    return Sums(running[:-1] - bounds[run_of], np.diff(bounds)[run_of], is_first)


@dataclass(frozen=True)
class _RankedPartition(Partition):
    """A partition, with the weight that its first run has in earlier ones and its last in later ones, for each kind."""

    weights_before: tuple[int | None, ...]  # None if the run begins here
    weights_after: tuple[int | None, ...]


def _with_neighbours(partitions: list[Partition], ends: list[list[tuple[End, End]]]) -> list[_RankedPartition]:
    """The partitions that have rows. `ends` has the two ends of each for every kind of run, or none."""
    filled, by_kind = list(compress(partitions, ends)), list(zip(*filter(None, ends), strict=True))
    before = zip(*(_carried(own) for own in by_kind), strict=True)
    after = zip(*(_carried([(last, first) for first, last in reversed(own)]) for own in by_kind), strict=True)
    return [
        _RankedPartition(each.number, each.size, *own)
        for each, *own in zip(filled, before, list(after)[::-1], strict=True)
    ]


def _carried(ends: Sequence[tuple[End, End]]) -> Iterator[int | None]:
    """Walk through partitions by their near and far ends. Yields the weight so far of the run at each near end."""
    run, weight = None, 0
    for (near_run, _), (far_run, far_weight) in ends:
        yield weight if near_run == run else None
        run, weight = far_run, far_weight + (weight if far_run == run else 0)


def weights_of(split: Split, start: int, stop: int) -> Array:
    """What each of a range of stored rows weighs: its tokens, or 1 in a dataset without tokens."""
    if split.dataset.manifest.traits.has_ids:
        return np.diff(split.stored_content.offsets(start, stop))
    return np.ones(stop - start, np.int64)
