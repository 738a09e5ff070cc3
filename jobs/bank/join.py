"""Joining a bank's keys to an index's images: both sides are shuffled by the 128-bit hashes of their names.

A name is a sample's key, which means its image, or a member's name without its extension: `a.v2` for `a.v2.jpg`. With
`--key-field` it is a value in the sample's JSON instead. The matches are shuffled once more, into the bank's order.
A bank keeps the hashes of those values, so that when it grows no tar is read twice.
"""

import json
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from shardmill.base.arrays import Array, ranges
from shardmill.base.errors import DataError, listing
from shardmill.formats.images.choice import image_fields
from shardmill.formats.table import Field, Schema, Table, TableReader, write_shards, write_table
from shardmill.formats.tars.index import FIELD, NONE, TarIndex, hash_keys, short_hash, split_name
from shardmill.formats.tars.lookup import KEY_HASH, order_of_hashes
from shardmill.formats.tars.members import member_and_path
from shardmill.jobs.attach.bank_links import LINKS
from shardmill.jobs.attach.qualified_names import (
    BY_FOLDER,
    QUALIFIERS,
    SEPARATOR_BYTES,
    qualified,
    qualified_copies,
    qualifiers_among,
    split_keys,
)
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.findings import Finding
from shardmill.jobs.frame.shuffle import ByHash, ByPosition, Partition, RowRange, Shuffled, row_ranges, shuffle
from shardmill.jobs.frame.stage import Receipt, shards_in
from shardmill.jobs.inputs.rows import find_field
from shardmill.jobs.stored.samples import SampleRange, sample_ranges

_VECTOR = np.dtype([("name", KEY_HASH.dtype), ("row", "<i8")])
_IMAGE = np.dtype([("name", KEY_HASH.dtype), ("sample", "<i8"), ("member", "<i8")])
_MATCH = np.dtype([("row", "<i8"), ("sample", "<i8"), ("member", "<i8")])
_BLOCK_ROWS = 1 << 16
_JSON_SAMPLES = 1 << 14  # in a unit that reads each one's JSON
_MOST_NAMESAKES = 10
_SAMPLE_KEYS: Schema = {"hash": KEY_HASH, "known": Field("|b1")}


def _hash_names(key_hashes: Array, stem_hashes: Array | int) -> Array:
    """The stem of `a.v2` is `v2`. A name without one, whose stem's hash is 0, has its key's hash."""
    names = key_hashes.copy()
    names.view(np.int64)[1::2] ^= stem_hashes
    return names


@dataclass
class _NameVectors:
    vectors: TableReader
    by_hash: ByHash
    has_stems: bool
    index: TarIndex

    def __call__(self, unit: RowRange) -> Receipt:
        records, all_keys = np.empty(unit.stop - unit.start, _VECTOR), self.vectors.ragged("keys")
        met: set[str] = set()
        records["row"] = np.arange(unit.start, unit.stop)
        for start, stop in ranges(unit.start, unit.stop, _BLOCK_ROWS):
            values, offsets = all_keys.fetch(start, stop)
            names, qualifiers = self._names(values.tobytes(), offsets)
            records["name"][start - unit.start : stop - unit.start] = names
            met.update(qualifiers)
        return Receipt({"runs": self.by_hash.write_run(self.vectors.folder, records)}, facts={QUALIFIERS: sorted(met)})

    def _names(self, text: bytes, offsets: Array) -> tuple[Array, list[str]]:
        keys = [text[low:high] for low, high in pairwise(offsets.tolist())]
        may_have_stems = b"." in text
        if SEPARATOR_BYTES not in text:
            return self._hash(keys, may_have_stems), []
        qualifiers, keys = split_keys(self.index, keys)
        return qualified(self._hash(keys, may_have_stems), qualifiers), qualifiers

    def _hash(self, keys: list[bytes], may_have_stems: bool) -> Array:
        if not (self.has_stems and may_have_stems):
            return hash_keys(keys)
        parts = list(map(split_name, keys))
        stems = np.array([short_hash(stem) if stem else 0 for _, stem in parts], np.int64)
        return _hash_names(hash_keys(key for key, _ in parts), stems)


@dataclass
class _SampleSide:
    index: TarIndex
    by_hash: ByHash
    qualifiers: list[str]

    def _send(self, records: Array) -> Receipt:
        if self.qualifiers:
            records = np.concatenate([records, *qualified_copies(self.index, records, self.qualifiers)])
        return Receipt({"runs": self.by_hash.write_run(self.index.dataset.folder, records)})


@dataclass
class _NameImages(_SampleSide):
    def __call__(self, unit: RowRange) -> Receipt:
        keys = self.index.table.column("key_hash").fetch(unit.start, unit.stop)
        rows, members = np.arange(unit.start, unit.stop), self.index.image_members_between(unit.start, unit.stop)
        parts = [self.by_hash.records(name=keys, sample=rows, member=members)]
        if _named_image_fields(self.index):
            for start, stop in ranges(unit.start, unit.stop, _BLOCK_ROWS):
                parts += self._named_images(start, stop, keys[start - unit.start : stop - unit.start])
        return self._send(np.concatenate(parts))

    def _named_images(self, start: int, stop: int, keys: Array) -> list[Array]:
        offsets = self.index.members.offsets(start, stop)
        fields = self.index.members.values.fetch(int(offsets[0]), int(offsets[-1]))[:, FIELD]
        owners, found = np.repeat(np.arange(stop - start), np.diff(offsets)), []
        for stem, names in _named_image_fields(self.index).items():
            member_of = np.full(stop - start, NONE)
            for name in reversed(names):  # so that the best is written last
                places = np.flatnonzero(fields == short_hash(name.encode()))
                member_of[owners[places]] = offsets[0] + places
            rows = np.flatnonzero(member_of != NONE)
            hashes = _hash_names(keys[rows], short_hash(stem.encode()))
            found.append(self.by_hash.records(name=hashes, sample=start + rows, member=member_of[rows]))
        return found


def _named_image_fields(index: TarIndex) -> dict[str, list[str]]:
    """For each stem, as `v2`, the fields that are its images, the best first."""
    by_stem: dict[str, list[str]] = {}
    for name in image_fields(name for name in index.dataset.manifest.fields if "." in name):
        by_stem.setdefault(name.rpartition(".")[0], []).append(name)
    return by_stem


@dataclass
class _NameImagesByField(_SampleSide):
    key_field: str
    read_before: Table | None

    def __call__(self, unit: SampleRange) -> Receipt:
        rows, members = np.arange(unit.start, unit.stop), self.index.image_members_between(unit.start, unit.stop)
        shards = []
        if self.read_before and unit.stop <= self.read_before.rows:
            stored = self.index.dataset.read(self.read_before)
            columns = {name: stored.column(name).fetch(unit.start, unit.stop) for name in _SAMPLE_KEYS}
        else:
            columns = self._read(rows)
            shards = write_shards(self.index.dataset.folder, _SAMPLE_KEYS, columns)
        images = self.by_hash.records(name=columns["hash"], sample=rows, member=members)
        receipt = self._send(images[columns["known"]])
        receipt.shards["keys"] = shards
        return receipt

    def _read(self, rows: Array) -> dict[str, Array]:
        values = _field_values(self.index, rows, self.key_field)
        texts = (values.get(row, "").encode(errors="surrogatepass") for row in rows.tolist())
        return {"hash": hash_keys(texts), "known": np.isin(rows, list(values))}


def _field_values(index: TarIndex, rows: Array, key_field: str) -> dict[int, str]:
    """For the rows that have one. `json.uid` is the value `uid` in the sample's member `json`."""
    field, path = member_and_path(key_field, list(index.field_names.values())) or ("", "")
    owners, members = index.members_of(rows, [field])
    values = (_value_in(data, path) for data in index.read_in_order(rows[owners], members))
    return {row: value for row, value in zip(rows[owners].tolist(), values, strict=True) if value is not None}


def _value_in(data: bytes, path: str) -> str | None:
    try:
        value = find_field(json.loads(data), path)
    except (ValueError, RecursionError):
        return None
    return str(value) if type(value) in (str, int) else None


@dataclass
class _Match:
    vectors: Shuffled
    images: Shuffled
    by_row: ByPosition

    def __call__(self, unit: Partition) -> Receipt:
        vectors, images = self.vectors.read(unit), self.images.read(unit)
        vectors, images = vectors[order_of_hashes(vectors["name"])], images[order_of_hashes(images["name"])]
        wanted, known = np.ascontiguousarray(vectors["name"]), np.ascontiguousarray(images["name"])
        first, after = known.searchsorted(wanted, "left"), known.searchsorted(wanted, "right")

        found, ambiguous = np.flatnonzero(after > first), np.flatnonzero(after - first > 1)
        matches = self.by_row.records(
            row=vectors["row"][found], sample=images["sample"][first[found]], member=images["member"][first[found]]
        )
        namesakes = []
        if len(ambiguous):
            at = ambiguous[vectors["row"][ambiguous].argmin()]
            namesakes = images["sample"][first[at] : after[at]][:_MOST_NAMESAKES].tolist()
        facts = {
            "repeated": Finding.of(vectors["row"][1:][wanted[1:] == wanted[:-1]]),
            "ambiguous": Finding.of(vectors["row"][ambiguous]),
            "namesakes": namesakes,  # the samples that the first ambiguous key could mean
        }
        return Receipt({"runs": self.by_row.write_run(self.vectors.folder, matches)}, facts=facts)


@dataclass
class _WriteLinks:
    matches: Shuffled
    by_row: ByPosition

    def __call__(self, unit: Partition) -> Receipt:
        start, stop = self.by_row.rows_of(unit.number)
        matches = self.matches.read(unit)
        links = {name: np.full(stop - start, NONE) for name in LINKS}
        for name, column in links.items():
            column[matches["row"] - start] = matches[name]
        unmatched = Finding.of(start + np.flatnonzero(links["sample"] == NONE))
        return Receipt({"links": write_shards(self.matches.folder, LINKS, links)}, facts={"unmatched": unmatched})


@dataclass
class Join:
    build: Build
    index: TarIndex
    vectors: TableReader
    key_field: str | None
    sample_keys: Table | None  # the values of `key_field` so far. `links` extends it to all samples

    def links(self) -> tuple[Table, Finding]:
        """Each vector's sample and image, and the vectors that have no sample."""
        build, by_row = self.build, ByPosition.fitting(_MATCH, len(self.vectors))
        named = sum(self.index.dataset.manifest.fields[name] for names in self._stems.values() for name in names)
        count = max(len(self.vectors), len(self.index) + named)
        vectors, qualifiers = self._shuffled_vectors(ByHash.fitting(_VECTOR, count))
        images = self._shuffled_images(ByHash.fitting(_IMAGE, count), qualifiers, 1 + named / len(self.index))

        settings = [vectors.identity, images.identity]
        receipts = list(build.receipts("join", _Match(vectors, images, by_row), vectors.units(), settings))
        self._refuse_what_is_unclear(receipts)
        matches = shuffle(build, "matches", by_row, receipts)
        if not matches.count:
            raise DataError(f"No key of the bank matches a sample. {self._examples()} See --key-field.")

        receipts = list(build.receipts("write links", _WriteLinks(matches, by_row), matches.units(), matches.identity))
        links = write_table(build.folder, LINKS, shards_in(receipts, "links"))
        return links, Finding.among(receipts, "unmatched")

    def keys_at(self, rows: list[int]) -> list[str]:
        keys = self.vectors.ragged("keys")
        return [keys[row].tobytes().decode(errors="replace") for row in rows]

    @property
    def _stems(self) -> dict[str, list[str]]:
        return {} if self.key_field else _named_image_fields(self.index)

    def _shuffled_vectors(self, by_hash: ByHash) -> tuple[Shuffled, list[str]]:
        """With the qualifiers that their keys have."""
        work = _NameVectors(self.vectors, by_hash, has_stems=self.key_field is None, index=self.index)
        units = row_ranges(len(self.vectors), _VECTOR.itemsize)
        settings = [self.vectors.table, self.index.table.table, self.key_field, by_hash.identity]
        receipts = list(self.build.receipts("sort the bank's keys", work, units, settings))
        return shuffle(self.build, "the bank's keys", by_hash, receipts), qualifiers_among(receipts)

    def _shuffled_images(self, by_hash: ByHash, qualifiers: list[str], records_each: float) -> Shuffled:
        build, index = self.build, self.index
        settings = [index.table.table, self.key_field, qualifiers, self.sample_keys, by_hash.identity]
        if self.key_field:
            by_field = _NameImagesByField(index, by_hash, qualifiers, self.key_field, self.sample_keys)
            receipts = list(build.receipts("read keys", by_field, sample_ranges(index, _JSON_SAMPLES), settings))
            self.sample_keys = write_table(build.folder, _SAMPLE_KEYS, shards_in(receipts, "keys"), self.sample_keys)
        else:
            by_key = _NameImages(index, by_hash, qualifiers)
            units = row_ranges(len(index), _IMAGE.itemsize, records_each)
            receipts = list(build.receipts("sort the samples' keys", by_key, units, settings))
        return shuffle(build, "the samples' keys", by_hash, receipts)

    def _refuse_what_is_unclear(self, receipts: list[Receipt]) -> None:
        if repeated := Finding.among(receipts, "repeated"):
            some = listing(self.keys_at(repeated.first_rows))
            advice = f" {BY_FOLDER}" if self.index.dataset.manifest.duplicate_keys else ""
            raise DataError(f"The bank has {repeated.count:,} duplicate keys: {some}. {self._examples()}{advice}")
        if ambiguous := Finding.among(receipts, "ambiguous"):
            first = ambiguous.first_rows[0]
            receipt = next(each for each in receipts if first in Finding.among([each], "ambiguous").first_rows)
            message = self.index.ambiguity(self.keys_at([first])[0], receipt.facts["namesakes"])
            raise DataError(
                f"{message} {ambiguous.count:,} of the bank's keys are duplicates in the index. {BY_FOLDER}"
            )

    def _examples(self) -> str:
        index, field, rows = self.index, self.key_field, range(min(3, len(self.index)))
        values = _field_values(index, np.array(rows), field) if field else {row: index.key(row) for row in rows}
        of_samples = [str(values.get(row)) for row in rows]
        of_bank = self.keys_at(list(range(min(3, len(self.vectors)))))
        return f"The bank's keys begin {listing(of_bank)}; the samples' begin {listing(of_samples)}."
