"""Finding near duplicates by MinHash and LSH. Of two rows, the one at the lower position always wins.

1. Rows are put into buckets, one for each band of their signatures. A row makes a candidate pair with the first in
   its bucket and with the one before it, so a bucket's work is linear in its size.
2. Each row is compared with the few partners that most bands have proposed. A partner that lies in another partition is
   sent there once, however many rows want it. Two rows that are alike make an edge.
3. Rows are settled in order: one is marked if it has an edge to a row that is kept. Nothing is transitive.
4. A row that is marked can have hidden two kept rows of its bucket from each other. So the steps are repeated without
   the marked rows, for the pairs that are new. In a chain of small edits, each new mark frees other rows, and that
   could go on for long. So a small bucket that still gives new pairs in the third pass is compared in full.

The passes after the first share a budget of disk, which is linear in the rows. Only a corpus that is mostly near copies
uses it up. That can leave some of them unmarked, and never makes a mark untrue.
"""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from shardmill.base.arrays import Array, Lazy, expand_ranges, firsts_of_runs, ranges
from shardmill.base.heartbeat import heartbeat
from shardmill.formats.table import Field, Schema, Shard, read_shard, write_shards
from shardmill.jobs.dedup.minhash import Banding
from shardmill.jobs.dedup.order import MARK, ComparisonOrder
from shardmill.jobs.dedup.signatures import similarity
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.shuffle import ByHash, ByPosition, Partition, Partitioning, Shuffled, shuffle
from shardmill.jobs.frame.stage import NumberedUnit, Receipt
from shardmill.jobs.stored.units import PositionRange, Positions
from shardmill.storage.folder import Folder

MOST_PASSES = 8
BUDGET_BYTES_FOR_A_ROW, LEAST_BUDGET_BYTES = 1400, 32 << 20
BAND = np.dtype([("key", "<u8"), ("position", "<i8")])
_PAIR = np.dtype([("later", "<i8"), ("earlier", "<i8")])
_REQUEST = np.dtype([("earlier", "<i8"), ("destination", "<i8")])  # the first position of the partition that wants it
_BITS: Schema = {"bits": Field("|u1")}
_NO_ROW = -1
_MOST_PARTNERS = 4  # of a row in one pass, besides those of buckets that are compared in full
_SMALL_BUCKET = 64
_BYTES_FOR_A_PAIR = 128  # with its share of the signatures that are sent for it
_BATCH = 1 << 16  # members that are paired, and pairs that are compared


def _send_to_buckets(
    comparison: ComparisonOrder, copies: Shuffled, banding: Banding, by_hash: ByHash, unit: PositionRange
) -> Receipt:
    """Sends each row that has a signature, and is not marked already, to the LSH bucket of each of its bands."""
    signatures, (settled, _) = comparison.signatures(unit), comparison.settled_marks(unit)
    takes_part = signatures["words"] > 0
    takes_part[np.append(copies.read(unit)["position"], settled["later"]) - unit.first_position] = False
    keys = banding.keys(signatures["bins"])[takes_part]
    records = by_hash.records(key=keys.ravel(), position=np.repeat(unit.positions[takes_part], keys.shape[1]))
    return Receipt({"runs": by_hash.write_run(comparison.folder, records)})


@dataclass
class _MarkedRows(Lazy):
    """Which rows are marked after some pass, as a bitmap over their positions."""

    folder: Folder
    shard: Shard | None = None  # before the first pass, no row is marked

    @cached_property
    def _bits(self) -> Array:
        assert self.shard
        return read_shard(self.folder, _BITS, self.shard)["bits"]

    def among(self, positions: Array) -> Array:
        return _bits_at(self._bits, positions) if self.shard else np.zeros(len(positions), bool)


def _bits_at(bits: Array, positions: Array) -> Array:
    return np.asarray(((bits[positions >> 3] >> (positions & 7)) & 1) == 1)


@dataclass(frozen=True)
class _Buckets:
    """The LSH buckets. Later passes need only the crowded ones, and read a copy of those where that is small."""

    whole: Shuffled
    crowded: Shuffled | None = None
    copied: frozenset[int] = frozenset()  # the partitions that have such a copy

    def read(self, partition: Partition) -> Array:
        return (self.crowded if self.crowded and partition.number in self.copied else self.whole).read(partition)


@dataclass
class _FindCandidates:
    """Makes the candidate pairs of one partition of buckets, leaving out those of the pass before."""

    buckets: _Buckets
    first_new: int
    marked: _MarkedRows
    marked_before: _MarkedRows | None  # in the pass before, whose pairs need no repetition
    by_later: ByPosition
    most_pairs_in_full: int  # of this partition's small buckets

    def __call__(self, unit: Partition) -> Receipt:
        records, folder = self.buckets.read(unit), self.marked.folder
        members = _in_buckets(records)
        positions, firsts = members["position"], firsts_of_runs(members["key"])
        partners = _partners(members, self.marked)
        is_new = (partners != _NO_ROW) & (positions >= self.first_new)
        is_new[1] &= partners[1] != partners[0]
        if self.marked_before:
            old = _partners(members, self.marked_before)
            is_new &= (partners != old[0]) & (partners != old[1])
        pairs = self.by_later.records(
            later=np.broadcast_to(positions, partners.shape)[is_new], earlier=partners[is_new]
        )
        sizes = np.bincount(firsts, minlength=len(firsts))  # at each bucket's first member
        in_full = self._pair_in_full(positions, np.unique(firsts[is_new.any(0)]), sizes)
        receipt = Receipt({"proposed": self.by_later.write_run(folder, pairs), "in full": in_full, "crowded": []})
        if self.marked_before is None and 2 * len(crowded := members[sizes[firsts] > 3]) <= len(records):
            receipt.shards["crowded"] = self.buckets.whole.partitioning.write_run(folder, crowded)
            receipt.facts["is copied"] = True
        return receipt

    def _pair_in_full(self, positions: Array, buckets: Array, sizes: Array) -> list[Shard]:
        """Write all pairs of the smallest `buckets` that the budget allows. A bucket is its first member's place."""
        buckets = buckets[sizes[buckets] <= _SMALL_BUCKET]
        buckets = buckets[np.argsort(sizes[buckets], kind="stable")]
        buckets = buckets[(sizes[buckets] * (sizes[buckets] - 1) // 2).cumsum() <= self.most_pairs_in_full]
        places, firsts = expand_ranges(buckets, buckets + sizes[buckets]), np.repeat(buckets, sizes[buckets])
        is_new = positions[places] >= self.first_new
        places, firsts, runs = places[is_new], firsts[is_new], []
        for low, high in ranges(0, len(places), _BATCH):
            own, first = places[low:high], firsts[low:high]
            later = np.repeat(positions[own], own - first)
            pairs, _ = _distinct(self.by_later.records(later=later, earlier=positions[expand_ranges(first, own)]))
            runs += self.by_later.write_run(self.marked.folder, pairs)
        return runs


def _in_buckets(records: Array) -> Array:
    """The records that share their bucket with another, by key and position. A plain sort rules out most quickly."""
    order = np.argsort(records["key"])
    keys = records["key"][order]
    is_repeat = np.zeros(len(keys) + 1, bool)
    is_repeat[1:-1] = keys[1:] == keys[:-1]
    members = records[order[is_repeat[1:] | is_repeat[:-1]]]
    return np.asarray(members[np.lexsort((members["position"], members["key"]))])


def _partners(members: Array, marked: _MarkedRows) -> Array:
    """Two positions for each member that is not marked: the first such one of its bucket, and the nearest before it."""
    unmarked = np.flatnonzero(~marked.among(members["position"]))
    positions, firsts = members["position"][unmarked], firsts_of_runs(members["key"][unmarked])
    later = np.flatnonzero(firsts != np.arange(len(unmarked)))
    partners = np.full((2, len(members)), _NO_ROW)
    partners[:, unmarked[later]] = positions[firsts[later]], positions[later - 1]
    return partners


def _distinct(pairs: Array) -> tuple[Array, Array]:
    """The distinct pairs, sorted by their first two fields, and how often each occurs."""
    major, minor = (pairs[name] for name in (pairs.dtype.names or ())[:2])
    pairs = pairs[np.lexsort((minor, major))]
    major, minor = (pairs[name] for name in (pairs.dtype.names or ())[:2])
    is_first = np.ones(len(pairs), bool)
    is_first[1:] = (np.diff(major) != 0) | (np.diff(minor) != 0)
    return pairs[is_first], np.diff(np.flatnonzero(is_first), append=len(pairs))


def _most_proposed(proposed: Array) -> Array:
    """For each later row, the pairs that most bands have proposed. Of equals, those with the earliest partners."""
    pairs, votes = _distinct(proposed)
    pairs = pairs[np.lexsort((-votes, pairs["later"]))]
    return np.asarray(pairs[np.arange(len(pairs)) - firsts_of_runs(pairs["later"]) < _MOST_PARTNERS])


def _edges(pairs: Array, earlier: Array, earlier_at: Array, own: Array, unit: PositionRange, threshold: float) -> Array:
    """The pairs that are alike. `earlier[earlier_at]` are their earlier signatures, and `own` are the partition's."""
    edges = np.empty(len(pairs), MARK)
    edges["later"], edges["earlier"] = pairs["later"], pairs["earlier"]
    is_alike = np.empty(len(pairs), bool)
    for low, high in ranges(0, len(pairs), _BATCH):
        heartbeat.beat()
        alike = similarity(earlier[earlier_at[low:high]], own[pairs["later"][low:high] - unit.first_position])
        edges["similarity"][low:high], is_alike[low:high] = alike, alike >= threshold
    return np.asarray(edges[is_alike])


def _compare_within(
    comparison: ComparisonOrder, proposed: Shuffled, in_full: Shuffled, threshold: float, unit: PositionRange
) -> Receipt:
    """Chooses each row's partners, and compares it with those in its own partition. The others are requested."""
    folder, by_position = comparison.folder, comparison.positions.partitioning
    pairs, _ = _distinct(np.concatenate([_most_proposed(proposed.read(unit)), in_full.read(unit)]))
    is_near = pairs["earlier"] >= unit.first_position
    near, far, edges = pairs[is_near], pairs[~is_near], np.empty(0, MARK)
    if len(near):
        own = comparison.signatures(unit)
        edges = _edges(near, own, near["earlier"] - unit.first_position, own, unit, threshold)
    requests = by_position(_REQUEST).records(earlier=np.unique(far["earlier"]), destination=unit.first_position)
    records = {"edges": edges, "far": far, "requests": requests}
    return Receipt({name: by_position(each.dtype).write_run(folder, each) for name, each in records.items()})


def _send_signatures(
    comparison: ComparisonOrder, all_requests: Shuffled, by_destination: ByPosition, unit: PositionRange
) -> Receipt:
    """Sends each requested signature to the partitions that want to compare a row with it."""
    runs, signatures = [], None
    for requests in all_requests.blocks(unit):
        signatures = comparison.signatures(unit) if signatures is None else signatures
        for low, high in ranges(0, len(requests), max(by_destination.step // 2, 1)):
            earlier, destination = requests["earlier"][low:high], requests["destination"][low:high]
            sent = by_destination.records(
                destination=destination, earlier=earlier, signature=signatures[earlier - unit.first_position]
            )
            runs += by_destination.write_run(comparison.folder, sent)
    return Receipt({"runs": runs})


def _compare_across(
    comparison: ComparisonOrder, far_pairs: Shuffled, signatures: Shuffled, threshold: float, unit: PositionRange
) -> Receipt:
    """Compares a partition's rows with the signatures that earlier partitions have sent it."""
    pairs, edges, own = far_pairs.read(unit), [np.empty(0, MARK)], None
    for sent in signatures.blocks(unit):
        own = comparison.signatures(unit) if own is None else own
        order, served = np.argsort(sent["earlier"]), pairs[np.isin(pairs["earlier"], sent["earlier"])]
        places = order[sent["earlier"][order].searchsorted(served["earlier"])]
        edges.append(_edges(served, sent["signature"], places, own, unit, threshold))
    by_later = comparison.positions.partitioning(MARK)
    return Receipt({"edges": by_later.write_run(comparison.folder, np.concatenate(edges))})


def _settle(all_edges: Shuffled, positions: Positions, _: NumberedUnit) -> Receipt:
    """Marks each row that has an edge to a kept row, greedily and in order. It is one unit, with a bit a row."""
    folder, runs = all_edges.folder, []
    bits = np.zeros(len(positions) // 8 + 1, np.uint8)
    for unit in positions.units():
        heartbeat.beat()
        edges = _distinct(all_edges.read(unit))[0]
        edges = edges[~_bits_at(bits, edges["earlier"])]
        edge_of_marked: dict[int, int] = {}
        ends = zip(edges["later"].tolist(), edges["earlier"].tolist(), strict=True)
        for number, (later, earlier) in enumerate(ends):
            if later not in edge_of_marked and earlier not in edge_of_marked:
                edge_of_marked[later] = number
        marks = edges[list(edge_of_marked.values())]
        np.bitwise_or.at(bits, marks["later"] >> 3, (1 << (marks["later"] & 7)).astype(np.uint8))
        runs += all_edges.partitioning.write_run(folder, marks)
    return Receipt({"runs": runs, "bits": write_shards(folder, _BITS, {"bits": bits})})


class NearDuplicates:
    """Runs the passes of the search for near duplicates, from the driver."""

    def __init__(self, build: Build, comparison: ComparisonOrder, threshold: float) -> None:
        self._build, self._comparison, self._threshold = build, comparison, threshold
        self._positions = comparison.positions
        self._budget = max(BUDGET_BYTES_FOR_A_ROW * sum(comparison.positions.counts), LEAST_BUDGET_BYTES)
        self._spent = 0  # bytes that the stages have written
        self._ending = ""  # of the labels of this pass's stages

    def find(self, copies: Shuffled) -> Shuffled:
        """The marks of the new rows, by their positions. `copies` are the positions that take no part."""
        folder, by_later = self._build.folder, self._positions.partitioning(MARK)
        buckets, marks, edges = _Buckets(self._fill_buckets(copies)), Shuffled(folder, by_later, []), []
        marked, marked_before = _MarkedRows(folder), None
        for pass_ in range(1, MOST_PASSES + 1):
            self._ending, spent_before = f", pass {pass_}" if pass_ > 1 else "", self._spent
            paired = self._pair(buckets, marked, marked_before, in_full=pass_ > 2)
            if not (found := self._compare(paired)):
                break
            if pass_ == 1:
                crowded = self._shuffle("crowded buckets", buckets.whole.partitioning, paired, "crowded")
                copied = frozenset(number for number, receipt in enumerate(paired) if receipt.facts.get("is copied"))
                buckets = _Buckets(buckets.whole, crowded, copied)

            edges += found
            all_edges = Shuffled(folder, by_later, edges)
            settle, unit = partial(_settle, all_edges, self._positions), NumberedUnit(0, all_edges.size, "all pairs")
            [settled] = self._build.receipts(f"settle{self._ending}", settle, [unit], all_edges.identity)
            marks = Shuffled(folder, by_later, settled.shards["runs"])
            marked, marked_before = _MarkedRows(folder, settled.shards["bits"][0]), marked
            self._spent += marks.size
            if pass_ > 1 and self._spent + (self._spent - spent_before) > self._budget:  # if the next costs the same
                break
        return marks

    def _shuffle(self, label: str, partitioning: Partitioning, receipts: list[Receipt], name: str) -> Shuffled:
        shuffled = shuffle(self._build, label + self._ending, partitioning, receipts, name)
        self._spent += shuffled.size
        return shuffled

    def _fill_buckets(self, copies: Shuffled) -> Shuffled:
        comparison, banding = self._comparison, Banding.for_threshold(self._threshold)
        by_hash = ByHash.fitting(BAND, (sum(self._positions.counts) - copies.count) * banding.bands)
        send = partial(_send_to_buckets, comparison, copies, banding, by_hash)
        units = self._positions.units(comparison.signature.itemsize)
        receipts = self._build.receipts("fill buckets", send, units, [comparison.identity, copies.identity, banding])
        return self._shuffle("buckets", by_hash, list(receipts), "runs")

    def _pair(
        self, buckets: _Buckets, marked: _MarkedRows, marked_before: _MarkedRows | None, in_full: bool
    ) -> list[Receipt]:
        units = buckets.whole.units()
        most_in_full = max(self._budget - self._spent, 0) // _BYTES_FOR_A_PAIR // len(units) if in_full else 0
        by_later, first_new = self._positions.partitioning(_PAIR), self._comparison.first_new
        work = _FindCandidates(buckets, first_new, marked, marked_before, by_later, most_in_full)
        shards = [marked.shard, marked_before and marked_before.shard]
        settings = [buckets.whole.identity, self._positions, first_new, shards, most_in_full]
        return list(self._build.receipts(f"pair{self._ending}", work, units, settings))

    def _compare(self, paired: list[Receipt]) -> list[Shard]:
        """Compare the candidate pairs. Gives the runs of those that are alike, which are the edges."""
        build, comparison, by_position = self._build, self._comparison, self._positions.partitioning
        proposed = self._shuffle("pairs", by_position(_PAIR), paired, "proposed")
        in_full = self._shuffle("pairs in full", by_position(_PAIR), paired, "in full")
        if not proposed.count:
            return []
        units = self._positions.units(comparison.signature.itemsize)
        new_units = [unit for unit in units if unit.first_position >= comparison.first_new]
        within = partial(_compare_within, comparison, proposed, in_full, self._threshold)
        settings = [comparison.identity, proposed.identity, in_full.identity, self._threshold]
        compared = list(build.receipts(f"compare{self._ending}", within, new_units, settings))
        requests = self._shuffle("requests", by_position(_REQUEST), compared, "requests")
        if requests.count:
            far = self._shuffle("far pairs", by_position(_PAIR), compared, "far")
            record = np.dtype([("destination", "<i8"), ("earlier", "<i8"), ("signature", comparison.signature)])
            send = partial(_send_signatures, comparison, requests, by_position(record))
            receipts = list(build.receipts(f"send signatures{self._ending}", send, units, settings))
            signatures = self._shuffle("signatures", by_position(record), receipts, "runs")
            across = partial(_compare_across, comparison, far, signatures, self._threshold)
            compared += build.receipts(f"compare across{self._ending}", across, new_units, settings)
        return self._shuffle("edges", by_position(MARK), compared, "edges").runs
