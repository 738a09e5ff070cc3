"""The one join by key: a partitioned hash join.

Each side may have hundreds of millions of keys, so no process can hold a hash table of either. Both sides are therefore
shuffled by their keys' 128-bit hashes, which stand for the keys from then on. Equal keys land in the same partition,
and each partition is joined by itself.

The *build side* should have each key once, as a file of scores does. A unit holds its partition of that side in memory,
as a sorted array. The *probe side* may have one key any number of times, so its partition is streamed past that array.
The matches are shuffled once more, into the order of the build side's rows. From there `payloads.py` can send each
build row's value to the probe rows that matched it.

The join refuses nothing. It counts the keys that are unmatched, duplicated or shared, and the job decides what each
means. A job describes each side by a `Side`, and `sides.py` has the usual ones.

A key may have a *qualifier*, which narrows what it can match, as the `laion` of `laion::7` does. The qualifier's hash
is mixed into the key's. The probe side is told which qualifiers the build side has used, and gives its keys under each
one that applies to them.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from shardmill.base.arrays import Array
from shardmill.base.errors import listing
from shardmill.formats.tars.index import encode_name, hash_keys
from shardmill.formats.tars.lookup import KEY_HASH, argsort_hashes
from shardmill.formats.tars.qualifiers import SEPARATOR
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.findings import Finding
from shardmill.jobs.frame.shuffle import ByHash, ByPosition, Partition, Shuffled, row_ranges, shuffle
from shardmill.jobs.frame.stage import Receipt
from shardmill.jobs.frame.workers import Unit
from shardmill.storage.folder import Folder

PAYLOAD_HASH = "payload_hash"  # a build side that carries this tells harmless duplicates from conflicting ones
_FINDINGS = ("unmatched_probe", "unmatched_build", "shared", "duplicates")


class KeyBatch(NamedTuple):
    """Some keys of one side. A row may have several keys, or none."""

    hashes: Array  # of 16 uniform bytes each
    rows: Array
    carried: Mapping[str, Array] = {}  # a column for each name in `Side.carried`
    qualifiers: Sequence[str] = ("",)  # one for all the keys, or one for each. A plain key's is empty

    def take(self, chosen: Array, qualifier: str = "") -> "KeyBatch":
        """The keys that a mask or some indices choose, all under one qualifier."""
        carried = {name: column[chosen] for name, column in self.carried.items()}
        return KeyBatch(self.hashes[chosen], self.rows[chosen], carried, [qualifier])


class Side:
    """The keys of one side of a join. A subclass reads them in `batches`, which runs on the workers."""

    carried: tuple[str, ...] = ()  # the names of 64-bit integers that travel with each key

    def __init__(self, name: str, identity: object, rows: int, keys_per_row: float = 1) -> None:
        """`name` is for stages and messages, as "the files' keys". `identity` is all that decides the keys."""
        self.name, self.identity, self.rows, self.keys_per_row = name, identity, rows, keys_per_row

    def batches(self, unit: Any) -> Iterator[KeyBatch]:
        """The keys of one of the `units`."""
        raise NotImplementedError

    def key(self, row: int) -> str:
        """One row's key, for a message."""
        raise NotImplementedError

    def units(self) -> Sequence[Unit]:
        return row_ranges(self.rows, KEY_HASH.type.itemsize, self.keys_per_row)

    def use_qualifiers(self, qualifiers: list[str]) -> None:
        """Tell a probe side, before it is read, which qualifiers the build side has. Plain keys have the empty one."""

    def examples(self, rows: Sequence[int]) -> str:
        """The keys of some rows, quoted for a message."""
        return listing([self.key(row) for row in rows])


@dataclass(frozen=True, kw_only=True)
class Matches:
    """The result of a join. Each of the `pairs` has a `build_row`, a `probe_row`, and what the probe side carries."""

    pairs: Shuffled
    by_build_row: ByPosition  # the partitioning of the pairs
    probe_keys: int  # how many keys the probe side has given
    unmatched_probe: Finding
    unmatched_build: Finding
    shared: Finding  # build rows that several probe keys match
    duplicates: Finding  # build rows that have an earlier row's key. Only the first row with a key is matched
    conflict: list[int]  # the first two build rows that have one key and different payload hashes, or none

    def probe_rows_of(self, build_row: int, most: int) -> list[int]:
        """The first probe rows that match one build row, for a message."""
        blocks = self.pairs.blocks(Partition(build_row // self.by_build_row.step, size=0))
        rows = (int(row) for block in blocks for row in block["probe_row"][block["build_row"] == build_row])
        return list(islice(rows, most))


def hash_join(build: Build, build_side: Side, probe_side: Side, partition_rows: int | None = None) -> Matches:
    """Match each probe key with the build row that has it. `partition_rows` build rows make a partition of the result.

    `build` is the running job, as everywhere, and has nothing to do with the build side.
    """
    most_keys = max(round(side.rows * side.keys_per_row) for side in (build_side, probe_side))
    build_keys, qualifiers = _partition(build, build_side, most_keys, [])
    probe_side.use_qualifiers(qualifiers)
    probe_keys, _ = _partition(build, probe_side, most_keys, qualifiers)

    pair = np.dtype([(name, "<i8") for name in ("build_row", "probe_row", *probe_side.carried)])
    step = partition_rows or ByPosition.fitting(pair, build_side.rows).step
    by_build_row = ByPosition(pair, partitions=-(-build_side.rows // step), rows=build_side.rows, step=step)
    work = partial(_join_partition, build_keys, probe_keys, by_build_row)
    settings = [build_keys.identity, probe_keys.identity, by_build_row.identity]
    receipts = list(build.receipts("join", work, build_keys.units(), settings))
    conflicts = [rows for receipt in receipts for rows in receipt.facts["conflicts"]]
    return Matches(
        pairs=shuffle(build, "matches", by_build_row, receipts),
        by_build_row=by_build_row,
        probe_keys=probe_keys.count,
        conflict=min(conflicts, key=max, default=[]),
        **{name: Finding.among(receipts, name) for name in _FINDINGS},
    )


def _partition(build: Build, side: Side, most_keys: int, settings: object) -> tuple[Shuffled, list[str]]:
    """Shuffle one side's keys by their hashes. Also gives the qualifiers that they have."""
    record = np.dtype([("hash", KEY_HASH.dtype), *((name, "<i8") for name in ("row", *side.carried))])
    by_hash = ByHash.fitting(record, most_keys)
    work, settings = partial(_partition_keys, build.folder, side, by_hash), [side.identity, by_hash.identity, settings]
    receipts = list(build.receipts(f"partition {side.name}", work, side.units(), settings))
    qualifiers = sorted({qualifier for receipt in receipts for qualifier in receipt.facts["qualifiers"]})
    return shuffle(build, side.name, by_hash, receipts), qualifiers


def _partition_keys(folder: Folder, side: Side, by_hash: ByHash, unit: Unit) -> Receipt:
    """Runs on a worker: writes the keys of one unit of a side as a run of the shuffle."""
    parts, qualifiers = [np.empty(0, by_hash.record)], set[str]()
    for batch in side.batches(unit):
        parts.append(by_hash.records(hash=_qualified_hashes(batch), row=batch.rows, **batch.carried))
        qualifiers.update(batch.qualifiers)
    runs = by_hash.write_run(folder, np.concatenate(parts))
    return Receipt({"runs": runs}, facts={"qualifiers": sorted(qualifiers)})


def _qualified_hashes(batch: KeyBatch) -> Array:
    """Each key's hash, XORed with its qualifier's if it has one."""
    if not any(batch.qualifiers):
        return batch.hashes
    masks = hash_keys(encode_name(qualifier + SEPARATOR) for qualifier in batch.qualifiers)
    is_qualified = np.array(list(map(bool, batch.qualifiers)), np.uint64)[:, None]
    words, mask_words = (np.ascontiguousarray(each).view(np.uint64).reshape(-1, 2) for each in (batch.hashes, masks))
    return np.asarray((words ^ (mask_words * is_qualified)).view(KEY_HASH.dtype).ravel())


def _join_partition(build_keys: Shuffled, probe_keys: Shuffled, by_build_row: ByPosition, unit: Partition) -> Receipt:
    """Runs on a worker: joins the keys of one partition."""
    hashes, build_rows, facts = _distinct_keys(_sorted_by_hash(build_keys.read(unit)))
    _, _, *carried_names = by_build_row.record.names or ()  # after `build_row` and `probe_row`
    match_counts, runs, unmatched = np.zeros(len(hashes), np.int64), [], Finding()
    for probes in map(_sorted_by_hash, probe_keys.blocks(unit)):  # a search is faster for sorted keys
        places, after = (hashes.searchsorted(probes["hash"], side) for side in ("left", "right"))
        is_matched = places < after
        unmatched += Finding.of(probes["row"][~is_matched])
        places, carried = places[is_matched], {name: probes[name][is_matched] for name in carried_names}
        match_counts += np.bincount(places, minlength=len(hashes))
        pairs = by_build_row.records(build_row=build_rows[places], probe_row=probes["row"][is_matched], **carried)
        runs += by_build_row.write_run(build_keys.folder, pairs)
    facts["unmatched_probe"] = unmatched
    facts["unmatched_build"] = Finding.of(build_rows[match_counts == 0])
    facts["shared"] = Finding.of(build_rows[match_counts > 1])
    return Receipt({"runs": runs}, facts=facts)


def _sorted_by_hash(records: Array) -> Array:
    return np.asarray(records[argsort_hashes(records["hash"])])


def _distinct_keys(records: Array) -> tuple[Array, Array, dict[str, Any]]:
    """From sorted build records: the distinct hashes, the first row of each, and facts about the other rows."""
    hashes, rows = records["hash"], records["row"]
    is_duplicate = np.zeros(len(records), bool)
    is_duplicate[1:] = hashes[1:] == hashes[:-1]
    facts: dict[str, Any] = {"duplicates": Finding.of(rows[is_duplicate]), "conflicts": []}
    if PAYLOAD_HASH in (records.dtype.names or ()):
        differing = np.flatnonzero(is_duplicate & (records[PAYLOAD_HASH] != np.roll(records[PAYLOAD_HASH], 1)))
        if len(differing):
            first = differing[rows[differing].argmin()]
            facts["conflicts"].append(rows[first - 1 : first + 1].tolist())
    return hashes[~is_duplicate], rows[~is_duplicate], facts
