"""Linking each vector of a bank to its image: a join, with the bank's keys as the build side.

A bank's key is a sample's key, which means the sample's image, or else a member's name without its extension: `a.v2`
for `a.v2.jpg`, where `v2` is the *stem* of the field `v2.jpg`. The index stores the hashes of keys and of fields. Such
a name's hash is therefore made from those of its key and its stem, and no name has to be read.

With `--key-field`, a key is a value in the sample's JSON instead. The bank stores the hashes of those values, so that
when it grows no tar is read twice.
"""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from shardmill.base.arrays import Array
from shardmill.base.errors import DataError, listing, require
from shardmill.formats.images.choice import image_fields
from shardmill.formats.table import Field, Schema, Table, write_shards, write_table
from shardmill.formats.tars.index import FIELD, NONE, TarIndex, decode_name, hash_keys, short_hash, split_name
from shardmill.formats.tars.lookup import KEY_HASH
from shardmill.formats.tars.members import member_and_path
from shardmill.jobs.attach.bank_links import LINKS
from shardmill.jobs.attach.columns import compute_tables
from shardmill.jobs.attach.join import KeyBatch, Matches, hash_join
from shardmill.jobs.attach.join.by_folder import BY_FOLDER
from shardmill.jobs.attach.join.sides import KeyColumn, SampleKeys, encode_optional_key
from shardmill.jobs.attach.processor import BatchProcessor, Result
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.findings import Finding
from shardmill.jobs.frame.shuffle import Partition, RowRange
from shardmill.jobs.frame.stage import Receipt, shards_in
from shardmill.jobs.inputs.rows import Unreadable, find_field
from shardmill.jobs.stored.samples import SampleReader, SampleRows, name_samples

_BANK_KEYS = "the bank's keys"
_SAMPLE_KEYS: Schema = {"hash": KEY_HASH, "known": Field("|b1")}
_EXAMPLES = 3


@dataclass(kw_only=True)
class KeyField(BatchProcessor):
    """`--key-field`: reads and hashes a value in each sample's JSON."""

    samples: SampleReader
    member: str
    path: str

    @classmethod
    def parse(cls, samples: SampleReader, name: str) -> "KeyField":
        """`json.uid` names the value `uid` in the member `json`."""
        fields = list(samples.dataset.manifest.fields)
        member, path = member_and_path(name, fields) or ("", "")
        usage = "--key-field is a member and a name in its JSON, as json.uid."
        require(path, f"{usage} The samples have {listing(fields)}.")
        return cls(samples=samples, member=member, path=path)

    def read_hashes(self, build: Build, previous: Table | None) -> Table:
        """The table of all the samples' hashes. No tar is read for the samples that `previous` covers."""
        first_row = previous.rows if previous else 0
        field = [self.member, self.path]
        tables, findings = compute_tables(build, "read keys", self, self.samples, field, first_row, {"keys": previous})
        if keyless := findings["keyless"]:
            some = name_samples(self.samples.index, keyless)
            build.outcome.remarks.append(f"Samples without a key in {self.member}.{self.path}: {some}.")
        return tables["keys"]

    def tables(self) -> dict[str, Schema]:
        return {"keys": _SAMPLE_KEYS}

    def __call__(self, rows: SampleRows) -> Result:
        keys = self.keys_of(rows)
        known = np.array(list(map(bool, keys)))
        columns = {"hash": hash_keys(keys), "known": known}
        return Result(tables={"keys": columns}, findings={"keyless": Finding.of(rows.numbers[~known])})

    def keys_of(self, rows: SampleRows) -> list[bytes]:
        """Each sample's key, which is empty if its JSON is missing, is broken, or has no text or integer there."""
        keys = [b""] * len(rows)
        for member in rows.read([self.member]):
            with contextlib.suppress(ValueError, RecursionError, Unreadable):
                keys[member.place] = encode_optional_key(find_field(json.loads(member.data), self.path)) or b""
        return keys


def link_by_name(build: Build, index: TarIndex, vectors: Table) -> tuple[Table, list[str]]:
    """Link vectors by the names of samples and images. Gives the table of links, and remarks for the summary."""
    return _link(build, _BankNames(_BANK_KEYS, index.dataset.read(vectors), index, "names"), _ImageNames(index))


def link_by_field(build: Build, field: KeyField, hashes: Table, vectors: Table) -> tuple[Table, list[str]]:
    """As `link_by_name`, by the `hashes` that `KeyField.read_hashes` gives."""
    index = field.samples.index
    return _link(build, KeyColumn(_BANK_KEYS, index.dataset.read(vectors), index), _FieldKeys(field, hashes))


def _link(build: Build, vectors: KeyColumn, images: SampleKeys) -> tuple[Table, list[str]]:
    matches = hash_join(build, vectors, images)
    if duplicates := matches.duplicates:
        advice = f" {BY_FOLDER}" if images.index.dataset.manifest.duplicate_keys else ""
        raise DataError(
            f"The bank has {duplicates.count:,} duplicate keys: {vectors.examples(duplicates.first_rows)}. "
            f"{_first_keys(vectors, images)}{advice}"
        )
    images.refuse_ambiguous_keys(vectors, matches)
    if not matches.pairs.count:
        raise DataError(f"No key of the bank matches a sample. {_first_keys(vectors, images)} See --key-field.")
    write = partial(_write_links, matches)
    receipts = build.receipts("write links", write, matches.pairs.units(), matches.pairs.identity)
    links, unmatched = write_table(build.folder, LINKS, shards_in(receipts, "links")), matches.unmatched_build
    remark = f"Vectors without a sample: {unmatched.count:,}, such as {vectors.examples(unmatched.first_rows)}."
    return links, [remark] if unmatched else []


def _first_keys(vectors: KeyColumn, images: SampleKeys) -> str:
    of_bank, of_samples = (side.examples(range(min(_EXAMPLES, side.rows))) for side in (vectors, images))
    return f"The bank's keys begin {of_bank}; the samples' begin {of_samples}."


def _hash_names(key_hashes: Array, stem_hashes: Array | int) -> Array:
    """The hashes of names such as `a.v2`. Where the stem's hash is 0, for no stem, that is the key's own hash."""
    hashes = key_hashes.copy()
    hashes.view(np.int64)[1::2] ^= stem_hashes
    return hashes


class _BankNames(KeyColumn):
    """A bank's keys as names, which may have stems."""

    def hash(self, keys: list[bytes]) -> Array:
        if b"." not in b"".join(keys):
            return hash_keys(keys)
        names = list(map(split_name, keys))
        stem_hashes = np.array([short_hash(stem) if stem else 0 for _, stem in names], np.int64)
        return _hash_names(hash_keys(key for key, _ in names), stem_hashes)


class _ImageNames(SampleKeys):
    """Each sample's key, with its image's member, and the name of each of its images that has a stem."""

    carried = ("member",)

    def __init__(self, index: TarIndex) -> None:
        counts = index.dataset.manifest.fields
        with_stems = image_fields(name for name in counts if "." in name)
        super().__init__(index, keys_per_row=1 + sum(counts[name] for name in with_stems) / len(index))
        self._fields_of_stem: dict[str, list[str]] = {}  # the best format first
        for name in with_stems:
            self._fields_of_stem.setdefault(name.rpartition(".")[0], []).append(name)

    def plain_keys(self, start: int, stop: int) -> Iterator[KeyBatch]:
        [samples] = super().plain_keys(start, stop)
        yield samples._replace(carried={"member": self.index.image_members_between(start, stop)})
        if not self._fields_of_stem:
            return
        owners, members, entries = self.index.members_in_range(start, stop)
        for stem, fields in self._fields_of_stem.items():
            images = np.full(stop - start, NONE)
            for field in reversed(fields):  # so that the best is written last
                has_field = entries[:, FIELD] == short_hash(field.encode())
                images[owners[has_field]] = members[has_field]
            names = _hash_names(samples.hashes, short_hash(stem.encode()))
            yield KeyBatch(names, samples.rows, {"member": images}).take(images != NONE)


class _FieldKeys(SampleKeys):
    """The value of `--key-field` in each sample that has one, with its image's member."""

    carried = ("member",)

    def __init__(self, field: KeyField, hashes: Table) -> None:
        super().__init__(field.samples.index, hashes)
        self._field, self._hashes = field, self.index.dataset.read(hashes)

    def plain_keys(self, start: int, stop: int) -> Iterator[KeyBatch]:
        hashes, known = (self._hashes.column(name).fetch(start, stop) for name in ("hash", "known"))
        members = self.index.image_members_between(start, stop)
        yield KeyBatch(hashes, np.arange(start, stop), {"member": members}).take(known)

    def key(self, row: int) -> str:
        [rows] = self._field.samples.batches(RowRange(row, row + 1, size=0))
        return decode_name(self._field.keys_of(rows)[0])


def _write_links(matches: Matches, unit: Partition) -> Receipt:
    """Runs on a worker: writes the sample and the image member of each vector in a partition."""
    start, stop = matches.by_build_row.rows_of(unit.number)
    pairs, links = matches.pairs.read(unit), {name: np.full(stop - start, NONE) for name in LINKS}
    links["sample"][pairs["build_row"] - start] = pairs["probe_row"]
    links["member"][pairs["build_row"] - start] = pairs["member"]
    return Receipt({"links": write_shards(matches.pairs.folder, LINKS, links)})
