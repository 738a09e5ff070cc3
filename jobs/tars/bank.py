"""`bank`: units convert feature files, whose keys are then joined to the index's images."""

from dataclasses import dataclass
from itertools import chain

import numpy as np

from shardmill.formats.arrays import Array, pack_bytes
from shardmill.formats.attachments import Bank
from shardmill.formats.errors import DataError, listing, require
from shardmill.formats.folder import Folder
from shardmill.formats.ledger import Ledger
from shardmill.formats.table import ShardWriter, Table, write_table
from shardmill.formats.tars import TarIndex, encode_name
from shardmill.jobs.frame.attaching import Attaching, dataset_to_attach_to
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.stage import Receipt, shards_in
from shardmill.jobs.options import BankOptions, as_list
from shardmill.jobs.rows.estimate import describe_sources
from shardmill.jobs.tars.attach import LinkedVectors, attach, vector_schema
from shardmill.jobs.tars.features import FeatureFile, FeatureReader, find_feature_files
from shardmill.jobs.tars.join import Join

_BFLOAT16_EXPONENT = 0x7F80  # all set in NaN and infinity


@dataclass
class ConvertWork:
    folder: Folder
    reader: FeatureReader

    def __call__(self, file: FeatureFile) -> Receipt:
        blocks = self.reader.blocks(file)
        if (first := next(blocks, None)) is None:
            return Receipt()
        _, vectors, dtype = first
        if vectors.ndim != 2 or vectors.dtype.kind not in "fiu" or not vectors.shape[1]:
            raise DataError(f"{file} holds {dtype} of shape {vectors.shape}, not a matrix of numbers.")
        width, rows = vectors.shape[1], 0
        with ShardWriter(self.folder, vector_schema(dtype, width)) as writer:
            for keys, vectors, _ in chain([first], blocks):
                key_bytes, lengths = pack_bytes([_key_bytes(key, file) for key in keys])
                if vectors.shape[1] != width:
                    raise DataError(f"{file}: the vector of {str(keys[0])!r} has a width other than {width}.")
                if not (finite := _are_finite(vectors, dtype)).all():
                    raise DataError(f"{file}: the vector of {str(keys[finite.argmin()])!r} has NaN or infinity.")
                writer.append({"vector": vectors, "keys": key_bytes, "key_ends": lengths})
                rows += len(keys)
            shards = {"vectors": writer.finish()}
        return Receipt(shards, Ledger(read=rows, written=rows), facts={"dtype": dtype, "width": width})


def _are_finite(vectors: Array, dtype: str) -> Array:
    if dtype == "bfloat16":
        return np.asarray(((vectors & _BFLOAT16_EXPONENT) != _BFLOAT16_EXPONENT).all(1))
    return np.asarray(np.isfinite(vectors).all(1))


def _key_bytes(key: object, file: FeatureFile) -> bytes:
    if isinstance(key, bytes):
        return bytes(key)
    if not isinstance(key, str | int | np.integer):
        raise DataError(f"{file} has the key {key!r:.60}, which is neither text nor an integer.")
    return encode_name(str(key))


def attach_bank(build: Build, options: BankOptions) -> None:
    index, key_field = TarIndex(dataset_to_attach_to(build, "tars"), options.root), options.key_field
    reader = FeatureReader(options.key_column, options.vector_column)
    files = find_feature_files(as_list(options.files), options.expect_files)
    fields = list(index.field_names.values())
    require(
        key_field is None or any(key_field.startswith(f"{field}.") for field in fields),
        f"--key-field is a member and a name in its JSON, as json.uid. The samples have {listing(fields)}.",
    )
    attaching = Attaching(
        build=build,
        dataset=index.dataset,
        name=options.name,
        kind=Bank,
        title=f"bank --name {options.name}",
        command=[files, reader, key_field],
    )
    if not attaching.begin():
        return
    if build.mode.dry_run:
        plan = describe_sources({file.source.url: file.size for file in files})
        return build.planned(len(files), plan | {"estimated_output_bytes": plan["input_bytes"]})

    vectors, dtype, ledger = _convert(build, files, reader)
    join = Join(build, index, index.dataset.read(vectors), key_field)
    links, without_sample = join.links()
    made_from = str(files[0]) if len(files) == 1 else f"{files[0]} and {len(files) - 1:,} more"
    linked = LinkedVectors(vectors=vectors, links=links, dtype=dtype, made_from=made_from, ledger=ledger)
    if without_vector := attach(attaching, index, linked):
        some = listing(list(map(index.key, without_vector.first_rows)))
        build.outcome.remarks.append(f"Samples without a vector: {without_vector.count:,}, such as {some}.")
    if without_sample:
        some = listing(join.keys_at(without_sample.first_rows))
        build.outcome.remarks.append(f"Vectors without a sample: {without_sample.count:,}, such as {some}.")


def _convert(build: Build, files: list[FeatureFile], reader: FeatureReader) -> tuple[Table, str, Ledger]:
    """The table of vectors, their dtype, and their ledger."""
    receipts = build.receipts("convert", ConvertWork(build.folder, reader), files, reader)
    filled = {file: receipt for file, receipt in zip(files, receipts, strict=True) if receipt.shards}
    if not filled:
        raise DataError(f"There are no vectors in {listing([str(file) for file in files])}.")
    first = next(iter(filled))
    dtype, width = filled[first].facts["dtype"], filled[first].facts["width"]
    for file, receipt in filled.items():
        if receipt.facts != filled[first].facts:
            raise DataError(
                f"{file} has {receipt.facts['dtype']} vectors of width {receipt.facts['width']}, "
                f"and {first} has {dtype} of width {width}."
            )
    shards = shards_in(filled.values(), "vectors")
    ledger = sum((receipt.ledger for receipt in filled.values()), Ledger())
    return write_table(build.folder, vector_schema(dtype, width), shards), dtype, ledger
