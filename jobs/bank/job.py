"""`bank`: units convert feature files, whose keys are then joined to the index's images.

A bank grows when its command is run again after an append, or with further files. Only those are converted, and
their vectors go after the old ones. The join still takes all keys, since a new one can make an old one ambiguous.
"""

from dataclasses import dataclass
from itertools import chain

import numpy as np

from shardmill.base.arrays import Array, pack_bytes
from shardmill.base.errors import DataError, listing, require
from shardmill.formats.dataset.attachments import Bank
from shardmill.formats.dataset.ledger import Ledger
from shardmill.formats.table import Schema, ShardWriter, Table, write_shards, write_table
from shardmill.formats.table.digest import hash_json
from shardmill.formats.tars.index import TarIndex, encode_name, hash_keys
from shardmill.formats.tars.lookup import KEY_HASH
from shardmill.formats.tars.members import member_and_path
from shardmill.formats.tars.qualifiers import SEPARATOR
from shardmill.jobs.attach.attaching import PendingAttachment, claim, dataset_to_attach_to
from shardmill.jobs.attach.bank_links import LinkedVectors, attach, vector_schema
from shardmill.jobs.attach.qualified_names import qualifiers_by_folder
from shardmill.jobs.bank.feature_files import FeatureFile, find_feature_files
from shardmill.jobs.bank.features import FeatureReader
from shardmill.jobs.bank.join import Join
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.stage import Receipt, shards_in
from shardmill.jobs.options import BankOptions, as_list
from shardmill.jobs.rows.estimate import describe_sources
from shardmill.storage.folder import Folder

_BFLOAT16_EXPONENT = 0x7F80  # all ones in NaN and infinity
_FILES: Schema = {"hash": KEY_HASH}


@dataclass
class ConvertWork:
    folder: Folder
    reader: FeatureReader
    qualifiers: dict[str, str]  # by a file's URL, for all its keys

    def __call__(self, file: FeatureFile) -> Receipt:
        blocks = self.reader.blocks(file)
        if (first := next(blocks, None)) is None:
            return Receipt()
        _, vectors, dtype = first
        if vectors.ndim < 2 or vectors.dtype.kind not in "fiu" or not vectors[0].size:
            raise DataError(f"{file} holds {dtype} of shape {vectors.shape}, not a matrix of numbers.")
        shape, rows = vectors.shape[1:], 0
        prefix = encode_name(self.qualifiers[str(file)] + SEPARATOR) if self.qualifiers else b""
        with ShardWriter(self.folder, vector_schema(dtype, vectors[0].size)) as writer:
            for keys, vectors, _ in chain([first], blocks):
                key_bytes, lengths = pack_bytes([prefix + _key_bytes(key, file) for key in keys])
                if vectors.shape[1:] != shape:
                    raise DataError(f"{file}: the vector of {str(keys[0])!r} is not of {_describe(shape)}.")
                flat = vectors.reshape(len(vectors), -1)
                if not (finite := _are_finite(flat, dtype)).all():
                    raise DataError(f"{file}: the vector of {str(keys[finite.argmin()])!r} has NaN or infinity.")
                writer.append({"vector": flat, "keys": key_bytes, "key_ends": lengths})
                rows += len(keys)
            shards = {"vectors": writer.finish()}
        return Receipt(shards, Ledger(read=rows, written=rows), facts={"dtype": dtype, "shape": shape})


def _describe(shape: tuple[int, ...]) -> str:
    return f"width {shape[0]}" if len(shape) == 1 else f"shape {shape}"


def _are_finite(vectors: Array, dtype: str) -> Array:
    if dtype == "bfloat16":
        return np.asarray(((vectors & _BFLOAT16_EXPONENT) != _BFLOAT16_EXPONENT).all(1))
    return np.asarray(np.isfinite(vectors).all(1))


def _key_bytes(key: object, file: FeatureFile) -> bytes:
    if isinstance(key, bytes):
        return bytes(key)
    if not isinstance(key, str | int | np.integer):
        raise DataError(f"{file} has the key {key!r:.60}, which is neither text nor an integer.")
    try:
        return encode_name(str(key))
    except UnicodeEncodeError:
        raise DataError(f"{file} has the key {str(key)!r:.60}, with a lone surrogate, which is no character.") from None


def attach_bank(build: Build, options: BankOptions) -> None:
    index, key_field = TarIndex(dataset_to_attach_to(build, "tars"), options.root), options.key_field
    reader = FeatureReader(options.key_column, options.vector_column)
    files = find_feature_files(as_list(options.files), options.expect_files)
    if key_field is not None:
        _check_key_field(index, key_field)
    held = _files_held(index, options.name, files)
    pending = PendingAttachment(
        build=build,
        dataset=index.dataset,
        name=options.name,
        kind=Bank,
        command="bank",
        options={name: getattr(options, name) for name in ("key_field", "key_column", "vector_column", "by_folder")},
        inputs=files,
    )
    if not claim([pending]):
        return
    before = pending.previous
    if before and before.files and len(held) < before.files.rows:
        pending.refuse("has read files that have changed, or that this command does not name")
    new_files = [file for file in files if not (before and file in held)]
    urls = list(map(str, new_files))
    qualifiers = dict(zip(urls, qualifiers_by_folder(build, index, urls), strict=True)) if options.by_folder else {}
    if build.mode.dry_run:
        plan = describe_sources({file.source.url: file.size for file in new_files})
        return build.planned(len(new_files), plan | {"estimated_output_bytes": plan["input_bytes"]})

    converted = _convert(build, new_files, ConvertWork(build.folder, reader, qualifiers), before)
    join = Join(build, index, index.dataset.read(converted.vectors), key_field, before.sample_keys if before else None)
    links, without_sample = join.links()
    linked = LinkedVectors(
        vectors=converted.vectors,
        links=links,
        dtype=converted.dtype,
        shape=converted.shape,
        files=write_table(build.folder, _FILES, write_shards(build.folder, _FILES, {"hash": _hashes_of(files)})),
        sample_keys=join.sample_keys,
        made_from=str(files[0]) if len(files) == 1 else f"{files[0]} and {len(files) - 1:,} more",
        ledger=converted.ledger,
    )
    if without_vector := attach(pending, index, linked):
        some = listing(list(map(index.key, without_vector.first_rows)))
        build.outcome.remarks.append(f"Samples without a vector: {without_vector.count:,}, such as {some}.")
    if without_sample:
        some = listing(join.keys_at(without_sample.first_rows))
        build.outcome.remarks.append(f"Vectors without a sample: {without_sample.count:,}, such as {some}.")


def _check_key_field(index: TarIndex, key_field: str) -> None:
    fields = list(index.field_names.values())
    _, path = member_and_path(key_field, fields) or ("", "")
    require(path, f"--key-field is a member and a name in its JSON, as json.uid. The samples have {listing(fields)}.")


def _hashes_of(files: list[FeatureFile]) -> Array:
    return hash_keys(hash_json(file).encode() for file in files)


def _files_held(index: TarIndex, name: str, files: list[FeatureFile]) -> set[FeatureFile]:
    """Those that the bank of this name has read, and that have not changed since."""
    bank = index.dataset.manifest.banks.get(name)
    if not (bank and bank.files) or index.dataset.damage([bank.files]):
        return set()
    known = index.dataset.read(bank.files).column("hash").fetch(0, bank.files.rows)
    return {file for file, is_held in zip(files, np.isin(_hashes_of(files), known), strict=True) if is_held}


@dataclass(frozen=True)
class _Converted:
    vectors: Table
    dtype: str
    shape: tuple[int, ...]
    ledger: Ledger


def _convert(build: Build, files: list[FeatureFile], work: ConvertWork, before: Bank | None) -> _Converted:
    receipts = build.receipts("convert", work, files, [work.reader, work.qualifiers])
    filled = {str(file): receipt for file, receipt in zip(files, receipts, strict=True) if receipt.shards}
    forms = {"the bank so far": (before.dtype, tuple(before.vector_shape))} if before else {}
    forms |= {file: (receipt.facts["dtype"], tuple(receipt.facts["shape"])) for file, receipt in filled.items()}
    if not forms:
        raise DataError(f"There are no vectors in {listing([str(file) for file in files])}.")
    first, (dtype, shape) = next(iter(forms.items()))
    for file, (own_dtype, own_shape) in forms.items():
        if (own_dtype, own_shape) != (dtype, shape):
            raise DataError(
                f"{file} has {own_dtype} vectors of {_describe(own_shape)}, and {first} has {dtype} of "
                f"{_describe(shape)}."
            )
    schema = vector_schema(dtype, int(np.prod(shape)))
    vectors = write_table(
        build.folder, schema, shards_in(filled.values(), "vectors"), before.vectors if before else None
    )
    ledger = sum((receipt.ledger for receipt in filled.values()), before.ledger if before else Ledger())
    return _Converted(vectors, dtype, shape, ledger)
