"""Joining a dataset's rows to those of other files, by a key that is text or an integer.

Each row of the files offers its key, and each row of the dataset wants one. Both are shuffled by the key's hash. Where
they meet, the want becomes a request for that row of the files, and is shuffled into their order.
"""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np

from shardmill.base.arrays import Array, pack_bytes
from shardmill.base.errors import DataError, listing, require
from shardmill.formats.dataset import Dataset
from shardmill.formats.rows.attributes import attribute_named, attribute_types, read_values, require_attribute
from shardmill.formats.table import INT64, Field, Schema
from shardmill.formats.tars.index import TarIndex, encode_name, hash_keys
from shardmill.formats.tars.lookup import KEY_HASH, order_of_hashes
from shardmill.jobs.attach.qualified_names import (
    BY_FOLDER,
    QUALIFIERS,
    SEPARATOR_BYTES,
    qualified,
    qualifiers_among,
    qualifiers_by_folder,
    split_keys,
)
from shardmill.jobs.attach.side_rows import SideRows
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.findings import Finding
from shardmill.jobs.frame.shuffle import ByHash, ByPosition, Partition, RowRange, Shuffled, row_ranges, shuffle
from shardmill.jobs.frame.stage import Receipt
from shardmill.jobs.inputs.rows import MISSING, Rejected, Row, Unreadable, find_field, no_such_field, not_text
from shardmill.jobs.rows.recipe import Encoded, Parsed, parse_each
from shardmill.jobs.rows.values import as_plain, whole_if_it_is
from shardmill.jobs.stored.units import PositionRange, Positions
from shardmill.storage.location import Location

_SIDE_ROWS: Schema = {
    "key": Field("|u1", ends="ends"),
    "ends": INT64,
    "key_hash": KEY_HASH,
    "values_hash": Field("<u8"),  # to tell a harmless repetition of a key from a contradiction
    "origin": INT64,
}
_OFFER = np.dtype([("key", KEY_HASH.dtype), ("side_row", "<i8"), ("values", "<u8")])
_WANT = np.dtype([("key", KEY_HASH.dtype), ("position", "<i8")])
_REQUEST = np.dtype([("side_row", "<i8"), ("position", "<i8")])
_MOST_NAMESAKES = 10


@dataclass
class KeyRecipe:
    key_field: str
    value_fields: list[str]
    schema: Schema = field(default_factory=lambda: _SIDE_ROWS)

    def parse(self, rows: list[Row]) -> Parsed:
        return parse_each(rows, self._parse_row)

    def encode(self, parsed: Parsed) -> Encoded:
        keys, lengths = pack_bytes(parsed.items)
        return Encoded(
            {"key": keys, "ends": lengths, "key_hash": hash_keys(parsed.items), "values_hash": parsed.hashes}
        )

    def _parse_row(self, row: dict[str, Any]) -> tuple[bytes, bytes] | Rejected:
        if (found := find_field(row, self.key_field)) is MISSING:
            raise Unreadable(no_such_field([self.key_field], row, "--on"))
        cells = [found, *(find_field(row, name) for name in self.value_fields)]
        key, *values = map(whole_if_it_is, as_plain(cells))
        if key is None or key == "":
            return Rejected("no key")
        if type(key) not in (str, int):
            raise Unreadable(f"the key {key!r:.60} is neither text nor an integer")
        try:
            return encode_name(str(key)), repr(values).encode()
        except UnicodeEncodeError as error:
            raise not_text(str(key), error.start) from None


@dataclass(frozen=True)
class DatasetKeys:
    dataset: Dataset
    attribute: str | None
    index: TarIndex | None = None  # instead, for its own keys

    @classmethod
    def named_by(cls, dataset: Dataset, on: str, root: Location | None) -> tuple["DatasetKeys", str]:
        """From `FIELD` or `ATTRIBUTE=FIELD`. Gives the field too."""
        name, equals, key_field = on.partition("=")
        if not equals:
            name, key_field = on.rpartition(".")[2], on
        require(name and key_field, f"--on takes FIELD or ATTRIBUTE=FIELD, not {on!r}.")
        types = attribute_types(dataset)
        if dataset.manifest.traits.is_index and not equals and name not in types:
            return cls(dataset, None, TarIndex(dataset, root)), key_field
        advice = "A key must be stored with the rows, by --keep. If it has another name here, pass --on NAME=FIELD."
        name = attribute_named(dataset, name, advice)
        require(types[name] in ("integer", "string"), f"A key is text or an integer, and {name!r} is a {types[name]}.")
        for split, table in dataset.manifest.splits.items():
            require_attribute(dataset, name, split, table.rows)
        return cls(dataset, name), key_field

    @property
    def identity(self) -> object:
        manifest = self.dataset.manifest
        return [manifest.fingerprint, self.attribute, manifest.attributes.get(self.attribute or "")]

    def read(self, part: int, start: int, stop: int) -> list[bytes | None]:
        split = list(self.dataset.manifest.splits)[part]
        if self.attribute:
            values = read_values(self.dataset, self.attribute, split, start, stop).to_list()
            return [None if value is None else encode_name(str(value)) for value in values]
        text, offsets = self.dataset.split(split).ragged("keys").fetch(start, stop)
        return list(_keys_in(text.tobytes(), offsets))


@dataclass
class _Offer:
    side: SideRows
    by_hash: ByHash
    index: TarIndex | None  # if the keys are its samples'
    qualifier_of_file: list[str]  # with --by-folder

    def __call__(self, unit: RowRange) -> Receipt:
        rows = self.side.rows
        hashes, values = (rows.column(name).fetch(unit.start, unit.stop) for name in ("key_hash", "values_hash"))
        qualifiers = [""]
        if self.qualifier_of_file:
            files = self.side.provenance.sources_of(rows, unit.start, unit.stop)
            qualifiers = [self.qualifier_of_file[file] for file in files.tolist()]
        elif self.index:
            key_bytes, offsets = rows.ragged("key").fetch(unit.start, unit.stop)
            if SEPARATOR_BYTES in (text := key_bytes.tobytes()):
                qualifiers, bare_keys = split_keys(self.index, _keys_in(text, offsets))
                hashes = hash_keys(bare_keys)
        side_rows = np.arange(unit.start, unit.stop)
        offers = self.by_hash.records(key=qualified(hashes, qualifiers), side_row=side_rows, values=values)
        return Receipt(
            {"runs": self.by_hash.write_run(rows.folder, offers)}, facts={QUALIFIERS: sorted(set(qualifiers))}
        )


def _keys_in(text: bytes, offsets: Array) -> list[bytes]:
    return [text[low:high] for low, high in pairwise(offsets.tolist())]


@dataclass
class _Want:
    keys: DatasetKeys
    by_hash: ByHash
    qualifier_of_shard: dict[int, str]

    def __call__(self, unit: PositionRange) -> Receipt:
        keys = self.keys.read(unit.part, unit.start, unit.stop)
        has_key = np.array([key is not None for key in keys], bool)
        hashes = hash_keys(key for key in keys if key is not None)
        if self.keys.index and self.qualifier_of_shard:
            shards = self.keys.index.shards_of(np.arange(unit.start, unit.stop)).tolist()
            hashes = qualified(hashes, [self.qualifier_of_shard.get(shard, "") for shard in shards])
        wants = self.by_hash.records(key=hashes, position=unit.positions[has_key])
        runs = self.by_hash.write_run(self.keys.dataset.folder, wants)
        return Receipt({"runs": runs}, facts={"keyless": len(keys) - len(hashes)})


@dataclass
class _Match:
    offers: Shuffled
    wants: Shuffled
    by_side_row: ByPosition

    def __call__(self, unit: Partition) -> Receipt:
        offers = self.offers.read(unit)
        offers = offers[order_of_hashes(offers["key"])]
        keys = np.ascontiguousarray(offers["key"])
        is_repeat = np.zeros(len(keys), bool)
        is_repeat[1:] = keys[1:] == keys[:-1]
        differs = np.flatnonzero(is_repeat & (offers["values"] != np.roll(offers["values"], 1)))
        contradictions = np.stack([offers["side_row"][differs - 1], offers["side_row"][differs]], 1)
        keys, side_rows = keys[~is_repeat], offers["side_row"][~is_repeat]

        takers, runs, unmatched = np.zeros(len(keys), np.int64), [], Finding()
        for wants in self.wants.blocks(unit):
            wants = wants[order_of_hashes(wants["key"])]
            places = keys.searchsorted(wants["key"], "left")
            is_found = places < keys.searchsorted(wants["key"], "right")
            takers += np.bincount(places[is_found], minlength=len(keys))
            unmatched += Finding.of(wants["position"][~is_found])
            requests = self.by_side_row.records(
                side_row=side_rows[places[is_found]], position=wants["position"][is_found]
            )
            runs += self.by_side_row.write_run(self.offers.folder, requests)
        facts = {
            "unmatched": unmatched,
            "unused": Finding.of(side_rows[takers == 0]),
            "shared": Finding.of(side_rows[takers > 1]),
            "repeats": int(is_repeat.sum()),
            "contradiction": contradictions[contradictions[:, 1].argsort()[:1]].tolist(),
        }
        return Receipt({"runs": runs}, facts=facts)


@dataclass
class KeyJoin:
    build: Build
    keys: DatasetKeys
    positions: Positions
    side: SideRows
    side_positions: Positions
    by_folder: bool

    def run(self) -> Shuffled:
        """Each match's row of the files and position in the dataset, by the partitions of the files."""
        build, side_rows = self.build, self.side.rows
        count = max(len(side_rows), sum(self.positions.counts))
        offer = _Offer(self.side, ByHash.fitting(_OFFER, count), self.keys.index, self._qualifier_of_file())
        settings = [side_rows.table, self.keys.identity, offer.qualifier_of_file, offer.by_hash.identity]
        units = row_ranges(len(side_rows), _OFFER.itemsize)
        offered = list(build.receipts("sort the files' keys", offer, units, settings))
        offers = shuffle(build, "the files' keys", offer.by_hash, offered)

        want = _Want(self.keys, ByHash.fitting(_WANT, count), self._qualifier_of_shard(offered))
        settings = [self.keys.identity, sorted(want.qualifier_of_shard.items()), want.by_hash.identity]
        wanted = list(build.receipts("sort the rows' keys", want, self.positions.units(), settings))
        wants = shuffle(build, "the rows' keys", want.by_hash, wanted)

        match = _Match(offers, wants, self.side_positions.partitioning(_REQUEST))
        settings = [offers.identity, wants.identity, match.by_side_row.identity]
        matched = list(build.receipts("join", match, offers.units(), settings))
        self._refuse_contradictions(matched)
        self._refuse_ambiguous_keys(matched)
        requests = shuffle(build, "matches", match.by_side_row, matched)
        self._report(requests.count, sum(receipt.facts["keyless"] for receipt in wanted), matched)
        return requests

    def _qualifier_of_file(self) -> list[str]:
        if not self.by_folder:
            return []
        assert self.keys.index
        return qualifiers_by_folder(self.build, self.keys.index, [entry.url for entry in self.side.provenance])

    def _qualifier_of_shard(self, offered: list[Receipt]) -> dict[int, str]:
        """A sample takes one value, so it goes by one name."""
        index, qualifiers = self.keys.index, qualifiers_among(offered)
        if not (index and qualifiers):
            return {}
        if any("" in receipt.facts[QUALIFIERS] for receipt in offered):
            raise DataError(
                f"Some keys of the files name a folder or tar of the index, as {qualifiers[0]!r}, and some name none. "
                "Qualify all of them."
            )
        of_shard: dict[int, str] = {}
        for qualifier in qualifiers:
            for shard in index.qualifiers.shards(qualifier).tolist():
                if (other := of_shard.setdefault(shard, qualifier)) != qualifier:
                    raise DataError(f"The files' keys call {index.tar(shard).url} both {other!r} and {qualifier!r}.")
        return of_shard

    def _refuse_ambiguous_keys(self, matched: list[Receipt]) -> None:
        """Rows may share an attribute's value on purpose, but samples share a key by accident."""
        if self.keys.index and (shared := Finding.among(matched, "shared")):
            key = self.side.rows.ragged("key")[shared.first_rows[0]].tobytes().decode(errors="surrogateescape")
            _, samples = self.keys.index.matches([key])
            message = self.keys.index.ambiguity(key, samples[:_MOST_NAMESAKES].tolist())
            raise DataError(f"{message} {shared.count:,} of the files' keys are duplicates in the index. {BY_FOLDER}")

    def _refuse_contradictions(self, matched: list[Receipt]) -> None:
        if found := [pair for receipt in matched for pair in receipt.facts["contradiction"]]:
            first, second = min(found, key=lambda pair: pair[1])
            advice = f" {BY_FOLDER}" if self.keys.index and self.keys.dataset.manifest.duplicate_keys else ""
            raise DataError(
                f"{self.side.place(second)}: the key {self._side_keys([second])} has other values than in "
                f"{self.side.place(first)}. A key may be repeated only with the same values.{advice}"
            )

    def _report(self, matches: int, keyless: int, matched: list[Receipt]) -> None:
        rows_name, remarks = self.keys.dataset.manifest.traits.rows_name, self.build.outcome.remarks
        unmatched, unused = Finding.among(matched, "unmatched"), Finding.among(matched, "unused")
        repeats = sum(receipt.facts["repeats"] for receipt in matched)
        ours = self._own_keys(unmatched.first_rows)
        if not matches:
            raise DataError(
                f"No key of the files matches one of the {rows_name}. The files have "
                f"{self._side_keys(unused.first_rows)}; the {rows_name} have {ours}. Is --on right?"
            )
        remarks.append(f"Matched {matches:,} of {sum(self.positions.counts):,} {rows_name}.")
        if unmatched:
            remarks.append(f"Null, since the files lack their keys: {unmatched.count:,} {rows_name}, such as {ours}.")
        if keyless:
            remarks.append(f"Null, since they have no key: {keyless:,} {rows_name}.")
        if unused:
            some = self._side_keys(unused.first_rows)
            usual_cause = " Downloads that failed leave such keys." if self.keys.index else ""
            remarks.append(f"Keys that only the files have: {unused.count:,}, such as {some}.{usual_cause}")
        if repeats:
            remarks.append(f"Rows of the files that repeat a key and its values: {repeats:,}.")
        self.build.outcome.findings = {
            "matched": matches,
            "unmatched": unmatched.count,
            "without_key": keyless,
            "unused_keys": unused.count,
            "repeated_keys": repeats,
        }

    def _side_keys(self, rows: list[int]) -> str:
        keys = self.side.rows.ragged("key")
        return listing([keys[row].tobytes().decode(errors="replace") for row in rows])

    def _own_keys(self, positions: list[int]) -> str:
        parts, rows = self.positions.parts_and_rows(np.array(positions, np.int64))
        places = zip(parts.tolist(), rows.tolist(), strict=True)
        keys = [self.keys.read(part, row, row + 1)[0] or b"" for part, row in places]
        return listing([key.decode(errors="replace") for key in keys])
