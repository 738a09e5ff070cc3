"""From signatures to marks: which rows are duplicates, and of which kept row. The lower position always wins.

1. Copies, which have the same letters, go to the first of them and take no further part.
2. The other rows are put into buckets, one for each band of their sketches. A row is paired with the first in its
   bucket and with the one before it, so a bucket's work is linear in its size.
3. The two sketches of each pair meet, and are compared. Those that are alike make an edge.
4. Rows are settled in order: one is marked if it has an edge to a row that is kept. Nothing is transitive.
5. A row that is marked can have hidden two kept rows of its bucket from each other. So steps 2 to 4 are repeated
   without the marked rows, for the pairs that are new. In a chain of small edits, each new mark frees other rows, and
   that could go on for long. So a small bucket that still gives new pairs in the third pass is compared in full.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from shardmill.formats.arrays import Array, Lazy, ranges, spread
from shardmill.formats.folder import Folder
from shardmill.formats.lookup import KEY_HASH, order_of_hashes
from shardmill.formats.table import Field, Schema, Shard, TableReader, read_shard, write_shards
from shardmill.formats.waiting import pulse
from shardmill.jobs.curate.signatures import Banding, similarity
from shardmill.jobs.curate.units import Positions, Stretch
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.shuffle import ByHash, ByPosition, Partition, Shuffled, shuffle
from shardmill.jobs.frame.stage import NumberedUnit, Receipt

MOST_PASSES = 8
_SMALL_BUCKET = 64
MARK = np.dtype([("later", "<i8"), ("earlier", "<i8"), ("similarity", "<f4")])
GROUP = np.dtype([("kept", "<i8"), ("count", "<i8")])
_LETTERS = np.dtype([("hash", KEY_HASH.dtype), ("position", "<i8")])
_POSITION = np.dtype([("position", "<i8")])
_BAND = np.dtype([("key", "<u8"), ("position", "<i8")])
_PAIR = np.dtype([("earlier", "<i8"), ("later", "<i8")])
_BITS: Schema = {"bits": Field("|u1")}
_NO_ROW = -1
_MEMBERS_PAIRED_AT_ONCE = 1 << 16


@dataclass(frozen=True)
class Signed:
    """The rows of all datasets and splits, with their signatures."""

    folder: Folder  # for what lies between the stages
    positions: Positions
    tables: list[TableReader]  # of each part
    sketch: np.dtype[Any]

    @property
    def identity(self) -> object:
        return [self.positions, [table.table for table in self.tables]]

    def letters(self, stretch: Stretch) -> Array:
        return self.tables[stretch.part].column("letters").fetch(stretch.start, stretch.stop)

    def sketches(self, stretch: Stretch) -> Array:
        values = self.tables[stretch.part].column("sketch").fetch(stretch.start, stretch.stop)
        return values.reshape(-1).view(self.sketch)


def _firsts_of_groups(keys: Array) -> Array:
    """For sorted keys: the place of the first that equals each."""
    is_first = np.ones(len(keys), bool)
    is_first[1:] = keys[1:] != keys[:-1]
    return np.maximum.accumulate(np.where(is_first, np.arange(len(keys)), 0))


# Copies


@dataclass
class _SortLetters:
    signed: Signed
    by_hash: ByHash

    def __call__(self, unit: Stretch) -> Receipt:
        records = self.by_hash.records(hash=self.signed.letters(unit), position=unit.positions)
        return Receipt({"runs": self.by_hash.write_run(self.signed.folder, records)})


@dataclass
class _FindCopies:
    letters: Shuffled
    by_copy: ByPosition
    by_original: ByPosition

    def __call__(self, unit: Partition) -> Receipt:
        folder, receipt = self.letters.folder, Receipt({"copies": [], "by original": []})
        originals = np.empty(0, _LETTERS)
        for block in self.letters.blocks(unit):  # in rising positions. Only one of each text is carried along
            records = np.concatenate([originals, block])
            records = records[order_of_hashes(records["hash"])]
            firsts = _firsts_of_groups(records["hash"])
            is_copy = firsts != np.arange(len(records))
            copies, originals = records["position"][is_copy], records[~is_copy]
            pairs = self.by_original.records(earlier=records["position"][firsts[is_copy]], later=copies)
            receipt.shards["copies"] += self.by_copy.write_run(folder, self.by_copy.records(position=copies))
            receipt.shards["by original"] += self.by_original.write_run(folder, pairs)
        return receipt


# Near duplicates


@dataclass
class _Band:
    signed: Signed
    copies: Shuffled
    banding: Banding
    by_hash: ByHash

    def __call__(self, unit: Stretch) -> Receipt:
        sketches = self.signed.sketches(unit)
        takes_part = sketches["words"] > 0
        takes_part[self.copies.read(unit)["position"] - unit.first_position] = False
        keys = self.banding.keys(sketches)[takes_part]
        records = self.by_hash.records(key=keys.ravel(), position=np.repeat(unit.positions[takes_part], keys.shape[1]))
        return Receipt({"runs": self.by_hash.write_run(self.signed.folder, records)})


@dataclass
class _MarkedRows(Lazy):
    """One bit for each position."""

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


@dataclass
class _Pair:
    buckets: Shuffled
    marked: _MarkedRows
    marked_before: _MarkedRows | None  # in the pass before, whose pairs need no repetition
    by_earlier: ByPosition
    exhausts_small_buckets: bool

    def __call__(self, unit: Partition) -> Receipt:
        members = _in_buckets(self.buckets.read(unit))
        partners = _partners(members, self.marked)
        is_new = partners != _NO_ROW
        is_new[1] &= partners[1] != partners[0]
        if self.marked_before:
            old = _partners(members, self.marked_before)
            is_new &= (partners != old[0]) & (partners != old[1])
        later = np.broadcast_to(members["position"], partners.shape)
        pairs = self.by_earlier.records(earlier=partners[is_new], later=later[is_new])
        shards = {"runs": self.by_earlier.write_run(self.buckets.folder, _distinct(pairs))}
        firsts = _firsts_of_groups(members["key"])
        sizes = np.bincount(firsts)[firsts]
        if self.exhausts_small_buckets:
            places = np.flatnonzero(np.isin(firsts, firsts[is_new.any(0)]) & (sizes <= _SMALL_BUCKET))
            shards["runs"] += self._pair_with_all_before(members["position"], places, firsts[places])
        if self.marked_before is None:  # later passes need only the buckets that have further pairs to give
            shards["crowded"] = self.buckets.partitioning.write_run(self.buckets.folder, members[sizes > 3])
        return Receipt(shards)

    def _pair_with_all_before(self, positions: Array, places: Array, firsts: Array) -> list[Shard]:
        runs = []
        for low, high in ranges(0, len(places), _MEMBERS_PAIRED_AT_ONCE):
            own, first = places[low:high], firsts[low:high]
            later = np.repeat(positions[own], own - first)
            pairs = self.by_earlier.records(earlier=positions[spread(first, own)], later=later)
            runs += self.by_earlier.write_run(self.buckets.folder, _distinct(pairs))
        return runs


def _in_buckets(records: Array) -> Array:
    """Those that are not alone in theirs, by key and position. Most are alone, which a plain sort shows quickly."""
    order = np.argsort(records["key"])
    keys = records["key"][order]
    is_repeat = np.zeros(len(keys) + 1, bool)
    is_repeat[1:-1] = keys[1:] == keys[:-1]
    members = records[order[is_repeat[1:] | is_repeat[:-1]]]
    return np.asarray(members[np.lexsort((members["position"], members["key"]))])


def _partners(members: Array, marked: _MarkedRows) -> Array:
    """Two positions for each member that is not marked: the first such one of its bucket, and the nearest before it."""
    unmarked = np.flatnonzero(~marked.among(members["position"]))
    positions, firsts = members["position"][unmarked], _firsts_of_groups(members["key"][unmarked])
    later = np.flatnonzero(firsts != np.arange(len(unmarked)))
    partners = np.full((2, len(members)), _NO_ROW)
    partners[:, unmarked[later]] = positions[firsts[later]], positions[later - 1]
    return partners


def _distinct(pairs: Array) -> Array:
    pairs = pairs[np.lexsort((pairs["earlier"], pairs["later"]))]
    is_first = np.ones(len(pairs), bool)
    is_first[1:] = (np.diff(pairs["later"]) != 0) | (np.diff(pairs["earlier"]) != 0)
    return np.asarray(pairs[is_first])


@dataclass
class _SendSketches:
    signed: Signed
    pairs: Shuffled
    by_later: ByPosition

    def __call__(self, unit: Stretch) -> Receipt:
        runs, sketches = [], None
        for pairs in map(_distinct, self.pairs.blocks(unit)):
            sketches = self.signed.sketches(unit) if sketches is None else sketches
            for low, high in ranges(0, len(pairs), max(self.by_later.step // 2, 1)):
                earlier, later = pairs["earlier"][low:high], pairs["later"][low:high]
                sent = self.by_later.records(
                    later=later, earlier=earlier, sketch=sketches[earlier - unit.first_position]
                )
                runs += self.by_later.write_run(self.signed.folder, sent)
        return Receipt({"runs": runs})


@dataclass
class _Compare:
    signed: Signed
    sent: Shuffled
    threshold: float
    by_later: ByPosition

    def __call__(self, unit: Stretch) -> Receipt:
        edges, sketches = [np.empty(0, MARK)], None
        for sent in self.sent.blocks(unit):
            sketches = self.signed.sketches(unit) if sketches is None else sketches
            alike = similarity(sent["sketch"], sketches[sent["later"] - unit.first_position])
            compared = self.by_later.records(later=sent["later"], earlier=sent["earlier"], similarity=alike)
            edges.append(compared[alike >= self.threshold])
        return Receipt({"runs": self.by_later.write_run(self.signed.folder, np.concatenate(edges))})


@dataclass
class _Settle:
    """The one step that is done in order, by one unit. It holds a stretch's edges, and a bit for each row."""

    edges: Shuffled
    positions: Positions

    def __call__(self, _: NumberedUnit) -> Receipt:
        folder, runs = self.edges.folder, []
        bits = np.zeros(len(self.positions) // 8 + 1, np.uint8)
        for stretch in self.positions.stretches():
            pulse.beat()
            edges = _distinct(self.edges.read(stretch))
            edges = edges[~_bits_at(bits, edges["earlier"])]
            edge_of_marked: dict[int, int] = {}
            ends = zip(edges["later"].tolist(), edges["earlier"].tolist(), strict=True)
            for number, (later, earlier) in enumerate(ends):
                if later not in edge_of_marked and earlier not in edge_of_marked:
                    edge_of_marked[later] = number
            marks = edges[list(edge_of_marked.values())]
            np.bitwise_or.at(bits, marks["later"] >> 3, (1 << (marks["later"] & 7)).astype(np.uint8))
            runs += self.edges.partitioning.write_run(folder, marks)
        return Receipt({"runs": runs, "bits": write_shards(folder, _BITS, {"bits": bits})})


# Both together


@dataclass
class _Inherit:
    """Copies of a row that is itself marked name the row that was kept in its place."""

    copies: Shuffled
    near: Shuffled
    by_kept: ByPosition

    def __call__(self, unit: Stretch) -> Receipt:
        near, folder = self.near.read(unit), self.near.folder
        kept, alike = unit.positions, np.ones(len(unit), np.float32)
        kept[near["later"] - unit.first_position] = near["earlier"]
        alike[near["later"] - unit.first_position] = near["similarity"]
        marked_for_it = (kept != unit.positions).astype(np.int64)

        runs = self.near.partitioning.write_run(folder, near)
        for copies in self.copies.blocks(unit):
            originals = copies["earlier"] - unit.first_position
            marks = self.near.partitioning.records(
                later=copies["later"], earlier=kept[originals], similarity=alike[originals]
            )
            runs += self.near.partitioning.write_run(folder, marks)
            marked_for_it += np.bincount(originals, minlength=len(unit))
        groups = self.by_kept.records(kept=kept, count=marked_for_it)[marked_for_it > 0]
        return Receipt({"runs": runs, "groups": self.by_kept.write_run(folder, groups)})


@dataclass(frozen=True)
class Marks:
    marks: Shuffled  # by the marked row
    groups: Shuffled  # by the kept row. Its counts add up
    copies: int


@dataclass
class Matching:
    build: Build
    signed: Signed
    threshold: float | None  # None for copies alone

    def run(self) -> Marks:
        build, positions = self.build, self.signed.positions
        copies, by_original = self._find_copies()
        near = Shuffled(build.folder, positions.partitioning(MARK), [])
        if self.threshold is not None:
            near = self._find_near_duplicates(copies, self.threshold, near)
        inherit = _Inherit(by_original, near, positions.partitioning(GROUP))
        settings = [by_original.identity, near.identity]
        receipts = list(build.receipts("gather marks", inherit, positions.stretches(), settings))
        return Marks(
            marks=shuffle(build, "marks", near.partitioning, receipts),
            groups=shuffle(build, "groups", inherit.by_kept, receipts, "groups"),
            copies=copies.count,
        )

    def _find_copies(self) -> tuple[Shuffled, Shuffled]:
        build, positions = self.build, self.signed.positions
        sort = _SortLetters(self.signed, ByHash.fitting(_LETTERS, sum(positions.counts)))
        receipts = build.receipts("sort hashes", sort, positions.stretches(_LETTERS.itemsize), self.signed.identity)
        letters = shuffle(build, "hashes", sort.by_hash, receipts)
        find = _FindCopies(letters, positions.partitioning(_POSITION), positions.partitioning(_PAIR))
        found = list(build.receipts("find copies", find, letters.units(), [letters.identity, positions]))
        return (
            shuffle(build, "copies", find.by_copy, found, "copies"),
            shuffle(build, "originals", find.by_original, found, "by original"),
        )

    def _find_near_duplicates(self, copies: Shuffled, threshold: float, near: Shuffled) -> Shuffled:
        build, positions = self.build, self.signed.positions
        buckets = self._fill_buckets(copies, Banding.for_threshold(threshold))
        edges = []
        marked, marked_before = _MarkedRows(build.folder), None
        for pass_ in range(1, MOST_PASSES + 1):
            ending = f", pass {pass_}" if pass_ > 1 else ""
            pair = _Pair(
                buckets, marked, marked_before, positions.partitioning(_PAIR), exhausts_small_buckets=pass_ > 2
            )
            settings = [buckets.identity, positions, marked.shard, marked_before.shard if marked_before else None]
            paired = list(build.receipts(f"pair{ending}", pair, buckets.units(), settings))
            pairs = shuffle(build, f"pairs{ending}", pair.by_earlier, paired)
            if not pairs.count:
                break
            found = self._compare(pairs, threshold, ending)
            if not found.count:
                break
            if pass_ == 1:
                buckets = shuffle(build, "crowded buckets", buckets.partitioning, paired, "crowded")

            edges += found.runs
            settle = _Settle(Shuffled(build.folder, near.partitioning, edges), positions)
            unit = NumberedUnit(0, settle.edges.count * MARK.itemsize, "all pairs")
            [settled] = build.receipts(f"settle{ending}", settle, [unit], settle.edges.identity)
            near = Shuffled(build.folder, near.partitioning, settled.shards["runs"])
            marked, marked_before = _MarkedRows(build.folder, settled.shards["bits"][0]), marked
        return near

    def _fill_buckets(self, copies: Shuffled, banding: Banding) -> Shuffled:
        signed = self.signed
        by_hash = ByHash.fitting(_BAND, (sum(signed.positions.counts) - copies.count) * banding.bands)
        units = signed.positions.stretches(signed.sketch.itemsize)
        settings = [signed.identity, copies.identity, banding]
        receipts = self.build.receipts("fill buckets", _Band(signed, copies, banding, by_hash), units, settings)
        return shuffle(self.build, "buckets", by_hash, receipts)

    def _compare(self, pairs: Shuffled, threshold: float, ending: str) -> Shuffled:
        build, signed, positions = self.build, self.signed, self.signed.positions
        units = positions.stretches(signed.sketch.itemsize)
        with_sketch = np.dtype([("later", "<i8"), ("earlier", "<i8"), ("sketch", signed.sketch)])
        send = _SendSketches(signed, pairs, positions.partitioning(with_sketch))
        receipts = build.receipts(f"send sketches{ending}", send, units, [signed.identity, pairs.identity])
        sent = shuffle(build, f"sketches{ending}", send.by_later, receipts)
        compare = _Compare(signed, sent, threshold, positions.partitioning(MARK))
        receipts = build.receipts(f"compare{ending}", compare, units, [signed.identity, sent.identity, threshold])
        return shuffle(build, f"edges{ending}", compare.by_later, receipts)
