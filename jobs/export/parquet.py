"""`parquet`: each row with its attributes, and a dataset card by which `datasets.load_dataset` finds the splits."""

import re
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from shardmill.base.arrays import ranges
from shardmill.base.errors import DataError, require
from shardmill.formats.dataset import Dataset
from shardmill.formats.rows.attributes import require_attribute
from shardmill.formats.rows.records import decode_record
from shardmill.formats.rows.splits import Split
from shardmill.formats.rows.tokens import IGNORED, check_ids
from shardmill.formats.table.digest import hash_json
from shardmill.jobs.export.outputs import ExportLayout, OutputFile
from shardmill.jobs.export.record_types import NO_ARROW_TYPE, ONE_TYPE, array_of, as_plain, first_misfit, unified
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.export_record import DATASET_CARD
from shardmill.jobs.frame.shuffle import RowRange
from shardmill.jobs.frame.stage import NumberedUnit, Receipt
from shardmill.jobs.stored.rows import RowReader, Rows

_FILE_ROWS = 1 << 22
_ARROW_TYPES = {
    "boolean": pa.bool_(),
    "integer": pa.int64(),
    "float": pa.float64(),
    "string": pa.string(),
    "float32 vector": pa.list_(pa.float32()),
    "float16 vector": pa.list_(pa.float16()),
    "spans": pa.list_(pa.list_(pa.int64())),
}
_SPLIT_NAME = re.compile(r"\w+(\.\w+)*").fullmatch


class _RowGroupReader(RowReader[Rows]):
    """Reads a split of any kind in batches that each become a row group."""

    rows_type = Rows
    batch_values, batch_rows = 1 << 22, 1 << 16


def _record_array(rows: Rows, type_: Any = None) -> Any:
    """A row group's records as an Arrow array of structs, of the given type or an inferred one."""
    data, offsets = rows.reader.content.fetch(rows.start, rows.stop)
    records = [as_plain(decode_record(data[low:high].data)) for low, high in pairwise(offsets.tolist())]
    try:
        return array_of(records, type_)
    except NO_ARROW_TYPE:
        row, error = first_misfit(records, type_)
    place = rows.reader.place_of(int(rows.numbers[row]))
    raise DataError(f"The record from {place} does not fit the others: {error}. {ONE_TYPE}")


@dataclass
class _RecordSchema:
    """The one schema of all the files. Records have none, so `survey`, a stage of its own, reads them all first."""

    files: list[tuple[_RowGroupReader, RowRange]]
    schema: Any = None

    def survey(self, build: Build, units: list[NumberedUnit]) -> None:
        receipts = build.receipts("find the fields", self._of_one_file, units, build.request.digest)
        serialized = [bytes.fromhex(receipt.facts["schema"]) for receipt in receipts]
        self.schema = unified([pa.ipc.read_schema(pa.py_buffer(data)) for data in serialized])

    def _of_one_file(self, unit: NumberedUnit) -> Receipt:
        reader, file_rows = self.files[unit.number]
        schema = unified([pa.schema(_record_array(rows).type) for rows in reader.batches(file_rows)])
        return Receipt(facts={"schema": schema.serialize().to_pybytes().hex()})


def parquet_layout(dataset: Dataset, splits: dict[str, Split], file_values: int) -> ExportLayout:
    """Cut each split into Parquet files with about `file_values` tokens, bytes of records or members."""
    dataset.need_boundaries("parquet")
    fields, outputs = _RecordSchema([]), []
    data_files = _data_files(list(splits))
    for name, split in splits.items():
        for attribute in dataset.manifest.attributes:
            require_attribute(dataset, attribute, split.stored_name, split.extent)
        step = min(max(len(split) * file_values // max(split.value_count, 1), 1), _FILE_ROWS)
        reader, cuts = _RowGroupReader(dataset, split.name), list(ranges(0, len(split), step))
        for number, (start, stop) in enumerate(cuts):
            rows = RowRange(start, stop, size=2 * split.value_count * (stop - start) // len(split))
            fields.files.append((reader, rows))
            file_name = f"{name}-{number:05d}-of-{len(cuts):05d}.parquet"
            outputs.append(OutputFile(file_name, rows.size, partial(_write, reader, rows, fields), hashed=True))
    layout = ExportLayout(outputs, sharded=len(outputs) > len(splits), describe=partial(_dataset_card, data_files))
    if dataset.manifest.traits.content_column == "data":
        units = [NumberedUnit(number, output.size, output.name) for number, output in enumerate(outputs)]
        layout.survey = partial(fields.survey, units=units)
    return layout


def _dataset_card(data_files: list[dict[str, str]], hashes: dict[str, str]) -> dict[str, bytes]:
    """The card that tells `datasets` which files belong to which split.

    Without a card it knows a few names, such as train and test, and takes any other file for `train`. With one, it
    keys its cache by the card and not by the files, so the card includes a hash of those.
    """
    config = {"config_name": "default", "data_files": data_files, "description": f"Export {hash_json(hashes)}"}
    return {DATASET_CARD: yaml.safe_dump({"configs": [config]}).encode()}


def _data_files(splits: list[str]) -> list[dict[str, str]]:
    """The card's list of splits. Raises for a name that `datasets` would refuse."""
    data_files = []
    for name in splits:
        require(
            _SPLIT_NAME(name) and name.lower() != "all",
            f"`datasets` cannot load a split named {name!r}. Give it a name of letters, digits and underscores, as in "
            f"--split my_name={name}.",
        )
        loaded_as = "validation" if name == "val" and "validation" not in splits else name
        data_files.append({"split": loaded_as, "path": f"{name}-*-of-*.parquet"})
    return data_files


def _write(reader: _RowGroupReader, file_rows: RowRange, fields: _RecordSchema, file: BinaryIO) -> None:
    tables = (_row_group(rows, fields.schema) for rows in reader.batches(file_rows))
    first_table = next(tables)
    try:
        writer = pq.ParquetWriter(file, first_table.schema, compression="zstd")
    except pa.ArrowNotImplementedError as error:
        raise DataError(f"Parquet cannot hold these records: {error}") from None
    with writer:
        for table in chain([first_table], tables):
            writer.write_table(table)


def _row_group(rows: Rows, record_schema: Any) -> Any:
    """One row group as an Arrow table: the columns of the dataset's kind, and then one for each attribute."""
    split, dataset = rows.reader.split, rows.reader.dataset
    if dataset.manifest.traits.has_ids:
        columns = _token_columns(rows)
    elif dataset.manifest.traits.is_index:
        keys, tars = split.stored.ragged("keys"), rows.attribute("source")
        names = [keys[row].tobytes().decode(errors="backslashreplace") for row in rows.numbers.tolist()]
        columns = {"key": pa.array(names), "tar": pa.array(tars, pa.string())}
    else:
        records = _record_array(rows, pa.struct(record_schema))
        columns = dict(zip(record_schema.names, records.flatten(), strict=True))
    for name, attribute in dataset.manifest.attributes.items():
        values: Any = rows.attribute(name)
        if attribute.type == "spans":  # Arrow takes no matrices
            values = [None if spans is None else spans.tolist() for spans in values]
        while name in columns:
            name = f"attribute_{name}"
        columns[name] = pa.array(values, _ARROW_TYPES[attribute.type])
    return pa.table(columns)


def _token_columns(rows: Rows) -> dict[str, Any]:
    split, dataset, low, high = rows.reader.split, rows.reader.dataset, int(rows.offsets[0]), int(rows.offsets[-1])
    list_offsets = pa.array(rows.offsets - low, pa.int32())
    limit = dataset.vocabulary.id_limit
    dtype = np.int32 if limit <= 2**31 else np.int64
    ids = check_ids(split.column("ids").fetch(low, high), limit, dataset.folder.url).astype(dtype)
    columns = {"input_ids": ids}
    if dataset.manifest.traits.has_masks:
        columns["labels"] = np.where(split.column("mask").fetch(low, high), ids, IGNORED)
    return {name: pa.ListArray.from_arrays(list_offsets, values) for name, values in columns.items()}
