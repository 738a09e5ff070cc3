"""`bank`: units convert feature files; the merge joins their keys to the samples by 128-bit hashes."""

import json
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from shardmill.formats.arrays import Array, pack_bytes
from shardmill.formats.errors import DataError, listing, require
from shardmill.formats.folder import Folder
from shardmill.formats.manifest import Ledger
from shardmill.formats.table import INT64, Schema, ShardWriter, TableReader, write_shards, write_table
from shardmill.formats.tars import (
    FIELD,
    KEY_HASH,
    NONE,
    TarIndex,
    encode_name,
    hash_keys,
    image_rank,
    short_hash,
    sort_hashes,
    split_name,
)
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.stage import Receipt
from shardmill.jobs.inputs.rows import MISSING, find_field
from shardmill.jobs.options import BankOptions, as_list
from shardmill.jobs.rows.estimate import describe_sources
from shardmill.jobs.tars.attach import attach, begin_bank, open_index, vector_schema
from shardmill.jobs.tars.features import FeatureFile, FeatureReader, find_feature_files
from shardmill.jobs.tars.samples import SampleRange, sample_ranges

# The key `a.v2` names the member `a.v2.jpg` of the sample `a`: `stem` is the hash of `v2`, or 0.
_NAMES: Schema = {"key_hash": KEY_HASH, "stem": INT64}
_HASHES: Schema = {"key_hash": KEY_HASH}


@dataclass
class ConvertWork:
    folder: Folder
    reader: FeatureReader
    by_member_name: bool

    def __call__(self, file: FeatureFile) -> Receipt:
        blocks = self.reader.blocks(file)
        if (first := next(blocks, None)) is None:
            return Receipt()
        _, vectors, dtype = first
        if vectors.ndim != 2 or vectors.dtype.kind not in "fiu" or not vectors.shape[1]:
            raise DataError(f"{file} holds {dtype} of shape {vectors.shape}, not a matrix of numbers.")
        width, rows = vectors.shape[1], 0
        with ShardWriter(self.folder, vector_schema(dtype, width)) as out, ShardWriter(self.folder, _NAMES) as names:
            for given, vectors, _ in chain([first], blocks):
                keys = [_key_bytes(key, file) for key in given]
                finite = (vectors & 0x7F80 != 0x7F80 if dtype == "bfloat16" else np.isfinite(vectors)).all(1)
                if vectors.shape[1] != width or not finite.all():
                    problem = "NaN or infinity" if vectors.shape[1] == width else f"a width other than {width}"
                    raise DataError(f"{file}: the vector of {str(given[finite.argmin()])!r} has {problem}.")
                key_bytes, lengths = pack_bytes(keys)
                out.append({"vector": vectors, "keys": key_bytes, "key_ends": lengths})
                parts = [split_name(key) if self.by_member_name else (key, b"") for key in keys]
                stems = [short_hash(stem) if stem else 0 for _, stem in parts]
                names.append({"key_hash": hash_keys(key for key, _ in parts), "stem": stems})
                rows += len(keys)
            shards = {"vectors": out.finish(), "names": names.finish()}
        return Receipt(shards, Ledger(rows, rows), facts={"dtype": dtype, "width": width})


def _key_bytes(key: object, file: FeatureFile) -> bytes:
    if isinstance(key, bytes):
        return bytes(key)
    if not isinstance(key, str | int | np.integer):
        raise DataError(f"{file} has the key {key!r:.60}, which is neither text nor an integer.")
    return encode_name(str(key))


def _field_value(index: TarIndex, row: int, key_field: str) -> str | None:
    """`json.uid` is the value `uid` in the sample's member `json`."""
    member = max((name for name in index.field_names.values() if key_field.startswith(f"{name}.")), key=len)
    data = index.fields(row, [member]).get(member)
    try:
        value = MISSING if data is None else find_field(json.loads(data), key_field[len(member) + 1 :])
    except (ValueError, RecursionError):
        return None
    return str(value) if type(value) in (str, int) else None


@dataclass
class FieldWork:
    index: TarIndex
    key_field: str

    def __call__(self, unit: SampleRange) -> Receipt:
        values = [_field_value(self.index, row, self.key_field) for row in range(unit.start, unit.stop)]
        hashes = hash_keys((value or "").encode(errors="surrogatepass") for value in values).copy()
        hashes[[value is None for value in values]] = b""
        return Receipt({"hashes": write_shards(self.index.dataset.folder, _HASHES, {"key_hash": hashes})})


def attach_bank(build: Build, options: BankOptions) -> None:
    name, key_field, reader = options.name, options.key_field, FeatureReader(options.key_column, options.vector_column)
    index, units = open_index(build, options.root), find_feature_files(as_list(options.files), options.expect_files)
    fields = list(index.field_names.values())
    require(
        key_field is None or any(key_field.startswith(f"{field}.") for field in fields),
        f"--key-field is a member and a name in its JSON, as json.uid. The samples have {listing(fields)}.",
    )
    if not begin_bank(build, index, "bank", name, [units, reader, key_field]):
        return
    if build.mode.dry_run:
        plan = describe_sources({unit.source.url: unit.size for unit in units})
        return build.planned(len(units), plan | {"estimated_output_bytes": plan["input_bytes"]})
    work = ConvertWork(build.folder, reader, by_member_name=key_field is None)
    done = zip(units, build.receipts("convert", work, units, ["bank", reader, key_field is None]), strict=True)
    receipts = {unit: receipt for unit, receipt in done if receipt.facts}
    if not receipts:
        raise DataError(f"There are no vectors in {listing([str(unit) for unit in units])}.")
    first, shape = next((unit, receipt.facts) for unit, receipt in receipts.items())
    for unit, receipt in receipts.items():
        if receipt.facts != shape:
            raise DataError(
                "{} has {dtype} vectors of width {width}, ".format(unit, **receipt.facts)
                + "and {} has {dtype} of width {width}.".format(first, **shape)
            )
    vectors = _table_of(build, vector_schema(**shape), list(receipts.values()), "vectors")
    links = _Join(build, index, vectors, key_field).links(_table_of(build, _NAMES, list(receipts.values()), "names"))
    made_from = f"{first}" + (f" and {len(units) - 1:,} more" if len(units) > 1 else "")
    ledger = sum((receipt.ledger for receipt in receipts.values()), Ledger())
    attach(build, index, name, vectors.table, links, shape["dtype"], made_from, ledger)


def _table_of(build: Build, schema: Schema, receipts: list[Receipt], part: str) -> TableReader:
    return TableReader(build.folder, write_table(build.folder, schema, [s for r in receipts for s in r.shards[part]]))


class _Join:
    def __init__(self, build: Build, index: TarIndex, vectors: TableReader, key_field: str | None) -> None:
        self._build, self._index, self._key_field = build, index, key_field
        self._keys = vectors.ragged("keys")

    def links(self, names: TableReader) -> dict[str, Array]:
        hashes, stems = names.gather("key_hash"), names.gather("stem")
        self._refuse_duplicates(hashes, stems)
        samples = self._samples_of(hashes)
        members = np.full(len(samples), NONE)
        plain = np.flatnonzero((samples != NONE) & (stems == 0))
        members[plain] = self._index.image_members(samples[plain])
        if stems.any():
            self._find_named_members(samples, stems, members)
            samples[(stems != 0) & (members == NONE)] = NONE
        if (samples == NONE).all():
            raise DataError(f"No key of the bank matches a sample. {self._examples()} See --key-field.")
        self._report(samples)
        return {"sample": samples, "member": members}

    def _refuse_duplicates(self, hashes: Array, stems: Array) -> None:
        whole = hashes.copy()
        whole.view(np.int64)[1::2] ^= stems
        whole, order = sort_hashes(whole)
        if (repeated := order[1:][whole[1:] == whole[:-1]]).size:
            raise DataError(
                f"The bank has {len(repeated):,} duplicate keys: {self._bank_keys(repeated)}. {self._examples()}"
            )

    def _samples_of(self, hashes: Array) -> Array:
        known, rows = self._sample_hashes()
        hashes, order = sort_hashes(hashes)  # searching in order is far kinder to the cache
        first, stop = known.searchsorted(hashes, "left"), known.searchsorted(hashes, "right")
        if (ambiguous := np.flatnonzero(stop - first > 1)).size:
            at = ambiguous[0]
            message = self._index.ambiguity(self._bank_key(order[at]), rows[first[at] : stop[at]][:10].tolist())
            raise DataError(f"{message} {len(ambiguous):,} of the bank's keys are duplicates in the index.")
        samples = np.full(len(hashes), NONE)
        samples[order[stop > first]] = rows[first[stop > first]]
        return samples

    def _sample_hashes(self) -> tuple[Array, Array]:
        if self._key_field is None:
            hashes, rows = (column.read(0, len(column)) for column in self._index.lookup)
            return hashes, rows
        settings = ["key field", self._index.dataset.manifest.fingerprint, self._key_field]
        work, units = FieldWork(self._index, self._key_field), sample_ranges(self._index, 1 << 14)
        receipts = list(self._build.receipts("read keys", work, units, settings))
        return sort_hashes(_table_of(self._build, _HASHES, receipts, "hashes").gather("key_hash"))

    def _find_named_members(self, samples: Array, stems: Array, members: Array) -> None:
        index = self._index
        named = {id_: name for id_, name in index.field_names.items() if "." in name and image_rank(name) is not None}
        for id_, name in sorted(named.items(), key=lambda field: image_rank(field[1]) or 0):
            stem = short_hash(name.rpartition(".")[0].encode())
            wanted = np.flatnonzero((stems == stem) & (samples != NONE) & (members == NONE))
            member_of = np.full(len(index), NONE)
            for shard in range(len(index.table.shards) if wanted.size else 0):
                places = np.flatnonzero(index.table.whole("members", shard)[:, FIELD] == id_)
                rows = index.members.ends.edges[shard] + index.table.whole("ends", shard).searchsorted(places, "right")
                member_of[rows] = index.members.values.edges[shard] + places
            members[wanted] = member_of[samples[wanted]]

    def _report(self, samples: Array) -> None:
        remarks, lacking = self._build.outcome.remarks, np.ones(len(self._index), bool)
        lacking[samples[samples != NONE]] = False
        if (rows := np.flatnonzero(lacking)).size:
            some = listing([self._index.key(row) for row in rows[:3].tolist()])
            remarks.append(f"Samples without a vector: {len(rows):,}, such as {some}.")
        if (rows := np.flatnonzero(samples == NONE)).size:
            remarks.append(f"Vectors without a sample: {len(rows):,}, such as {self._bank_keys(rows)}.")

    def _bank_key(self, row: Any) -> str:
        return self._keys[int(row)].tobytes().decode(errors="replace")

    def _bank_keys(self, rows: Array) -> str:
        return listing([self._bank_key(row) for row in rows[:3]])

    def _examples(self) -> str:
        index, field = self._index, self._key_field
        theirs = [
            str(_field_value(index, row, field)) if field else index.key(row) for row in range(min(3, len(index)))
        ]
        ours = self._bank_keys(np.arange(min(3, len(self._keys))))
        return f"The bank's keys begin {ours}; the samples' begin {listing(theirs)}."
