"""`bank`: feature files are converted into one table of vectors, whose keys are then joined to the index's images.

A bank grows when its command is run again after an append, or with further files. Only the new files are converted, and
their vectors go after the old ones. The join still takes all keys, since a new one can make an old one ambiguous.
"""

from dataclasses import dataclass
from itertools import chain, compress

import numpy as np

from shardmill.base.arrays import Array, pack_bytes
from shardmill.base.errors import DataError, listing
from shardmill.formats.dataset.attachments import Bank
from shardmill.formats.dataset.ledger import Ledger
from shardmill.formats.table import Schema, ShardWriter, Table, write_shards, write_table
from shardmill.formats.table.digest import hash_json
from shardmill.formats.tars.index import encode_name, hash_keys
from shardmill.formats.tars.lookup import KEY_HASH
from shardmill.formats.tars.qualifiers import SEPARATOR
from shardmill.jobs.attach.attaching import PendingAttachment, claim, dataset_to_attach_to
from shardmill.jobs.attach.bank_links import commit_bank, vector_schema
from shardmill.jobs.attach.join.by_folder import qualifiers_by_folder
from shardmill.jobs.attach.join.sides import encode_key
from shardmill.jobs.bank.earlier_versions import rows_of_first_keys
from shardmill.jobs.bank.feature_files import FeatureFile, find_feature_files
from shardmill.jobs.bank.features import FeatureReader
from shardmill.jobs.bank.linking import KeyField, link_by_field, link_by_name
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.outcome import describe_sources
from shardmill.jobs.frame.stage import Receipt, shards_in
from shardmill.jobs.inputs.rows import Unreadable
from shardmill.jobs.options import BankOptions, as_list
from shardmill.jobs.stored.samples import SampleReader
from shardmill.storage.folder import Folder

_BFLOAT16_EXPONENT = 0x7F80  # all ones in NaN and infinity
_FILES: Schema = {"hash": KEY_HASH}
_JSON_SAMPLES = 1 << 14  # in a unit that reads `--key-field`


def attach_bank(build: Build, options: BankOptions) -> None:
    samples = SampleReader(dataset_to_attach_to(build, "tars"), "train", options.root, _JSON_SAMPLES)
    index, files = samples.index, find_feature_files(as_list(options.files), options.expect_files)
    key_field = None if options.key_field is None else KeyField.parse(samples, options.key_field)
    pending = PendingAttachment(build, index.dataset, options.name, Bank, "bank", options.shaping(), inputs=files)
    if not claim([pending]):
        return
    new_files = _new_files(pending, files)
    urls = list(map(str, new_files))
    qualifiers = dict(zip(urls, qualifiers_by_folder(build, index, urls), strict=True)) if options.by_folder else {}
    if build.options.dry_run:
        plan = describe_sources({file.source.url: file.size for file in new_files})
        return build.planned(len(new_files), plan | {"estimated_output_bytes": plan["input_bytes"]})

    work = ConvertWork(build.folder, FeatureReader(options.key_column, options.vector_column), qualifiers)
    vectors, dtype, shape, ledger = _convert(pending, new_files, work)
    if key_field:
        sample_keys = key_field.read_hashes(build, pending.previous.sample_keys if pending.previous else None)
        links, remarks = link_by_field(build, key_field, sample_keys, vectors)
    else:
        sample_keys, (links, remarks) = None, link_by_name(build, index, vectors)
    without_vector = commit_bank(
        pending,
        index,
        vectors,
        links,
        dtype=dtype,
        shape=list(shape) if len(shape) > 1 else [],
        files=write_table(build.folder, _FILES, write_shards(build.folder, _FILES, {"hash": _hashes_of(files)})),
        sample_keys=sample_keys,
        made_from=str(files[0]) if len(files) == 1 else f"{files[0]} and {len(files) - 1:,} more",
        ledger=ledger,
    )
    if without_vector:
        some = listing(list(map(index.key, without_vector.first_rows)))
        build.outcome.remarks.append(f"Samples without a vector: {without_vector.count:,}, such as {some}.")
    build.outcome.remarks += remarks


def _hashes_of(files: list[FeatureFile]) -> Array:
    return hash_keys(hash_json(file).encode() for file in files)


def _new_files(pending: PendingAttachment[Bank], files: list[FeatureFile]) -> list[FeatureFile]:
    """The files that the bank has not read yet. Raises unless all that it has read are among `files`, unchanged."""
    if not (pending.previous and (table := pending.previous.files)):
        return files
    is_old = np.isin(_hashes_of(files), pending.dataset.read(table).column("hash").fetch(0, table.rows))
    if is_old.sum() < table.rows:
        pending.refuse("has read files that have changed, or that this command does not name")
    return list(compress(files, ~is_old))


def _convert(
    pending: PendingAttachment[Bank], files: list[FeatureFile], work: "ConvertWork"
) -> tuple[Table, str, tuple[int, ...], Ledger]:
    """The bank's vectors so far and those of the files, as one table, with their dtype, shape and ledger."""
    build, previous = pending.build, pending.previous
    receipts = build.receipts("convert", work, files, [work.reader, work.qualifiers])
    filled = {str(file): receipt for file, receipt in zip(files, receipts, strict=True) if receipt.shards}
    forms = {"the bank so far": (previous.dtype, tuple(previous.vector_shape))} if previous else {}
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
    old_rows = rows_of_first_keys(pending)
    in_order = sorted(filled.values(), key=lambda each: old_rows.get(bytes.fromhex(each.facts["first key"]), np.inf))
    schema = vector_schema(dtype, int(np.prod(shape)))
    vectors = write_table(build.folder, schema, shards_in(in_order, "vectors"), previous.vectors if previous else None)
    ledger = sum((receipt.ledger for receipt in filled.values()), previous.ledger if previous else Ledger())
    return vectors, dtype, shape, ledger


@dataclass
class ConvertWork:
    """Runs on a worker: checks one feature file, and writes its keys and vectors as shards."""

    folder: Folder
    reader: FeatureReader
    qualifiers: dict[str, str]  # with `--by-folder`, by each file's URL. The bank stores its keys with them

    def __call__(self, file: FeatureFile) -> Receipt:
        blocks = self.reader.blocks(file)
        if (first := next(blocks, None)) is None:
            return Receipt()
        keys, vectors, dtype = first
        if vectors.ndim < 2 or vectors.dtype.kind not in "fiu" or not vectors[0].size:
            raise DataError(f"{file} holds {dtype} of shape {vectors.shape}, not a matrix of numbers.")
        shape, rows = vectors.shape[1:], 0
        facts = {"dtype": dtype, "shape": shape, "first key": self._encode_keys(file, keys[:1])[0].hex()}
        with ShardWriter(self.folder, vector_schema(dtype, vectors[0].size)) as writer:
            for keys, vectors, _ in chain([first], blocks):
                key_bytes, lengths = pack_bytes(self._encode_keys(file, keys))
                if vectors.shape[1:] != shape:
                    raise DataError(f"{file}: the vector of {str(keys[0])!r} is not of {_describe(shape)}.")
                flat = vectors.reshape(len(vectors), -1)
                if not (finite := _are_finite(flat, dtype)).all():
                    raise DataError(f"{file}: the vector of {str(keys[finite.argmin()])!r} has NaN or infinity.")
                writer.append({"vector": flat, "keys": key_bytes, "key_ends": lengths})
                rows += len(keys)
            return Receipt({"vectors": writer.finish()}, Ledger(read=rows, written=rows), facts=facts)

    def _encode_keys(self, file: FeatureFile, keys: list[object]) -> list[bytes]:
        prefix = encode_name(self.qualifiers[str(file)] + SEPARATOR) if self.qualifiers else b""
        try:
            return [prefix + encode_key(key) for key in keys]
        except Unreadable as error:
            raise DataError(f"{file}: {error}.") from None


def _describe(shape: tuple[int, ...]) -> str:
    return f"width {shape[0]}" if len(shape) == 1 else f"shape {shape}"


def _are_finite(vectors: Array, dtype: str) -> Array:
    if dtype == "bfloat16":
        return np.asarray(((vectors & _BFLOAT16_EXPONENT) != _BFLOAT16_EXPONENT).all(1))
    return np.asarray(np.isfinite(vectors).all(1))
