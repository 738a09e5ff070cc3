"""`parquet`: a row for each row, with its attributes, and a card by which `datasets.load_dataset` finds each split."""

import re
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial, reduce
from itertools import pairwise
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from shardmill.base.arrays import Array, ranges
from shardmill.base.errors import DataError, require
from shardmill.base.heartbeat import heartbeat
from shardmill.formats.dataset import Dataset
from shardmill.formats.rows.attributes import attribute_at, require_attribute
from shardmill.formats.rows.records import decode_record
from shardmill.formats.rows.splits import Split
from shardmill.formats.rows.tokens import IGNORED, check_ids
from shardmill.formats.table.digest import hash_json
from shardmill.jobs.export.parts import DATASET_CARD, Layout, Part
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.stage import NumberedUnit, Receipt

_GROUP_VALUES, _GROUP_ROWS = 1 << 22, 1 << 16
_FILE_ROWS = 1 << 22
_ARROW_TYPES = {"boolean": pa.bool_(), "integer": pa.int64(), "float": pa.float64(), "string": pa.string()}
_NO_ARROW_TYPE = (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError, OverflowError)
_SPLIT_NAME = re.compile(r"\w+(\.\w+)*").fullmatch
_ONE_TYPE = "Parquet has one type for each field. Convert it with `records --map`."


@dataclass(frozen=True)
class _Rows:
    """Those of one file."""

    split: Split
    start: int
    stop: int

    def groups(self) -> Iterator[tuple[int, Array]]:
        """Each row group's first row, and its edges in the content."""
        content = self.split.ragged(self.split.dataset.manifest.traits.content_column)
        for first, edges in content.row_blocks(self.start, self.stop, _GROUP_VALUES, _GROUP_ROWS):
            heartbeat.beat()
            yield first, edges

    def values(self, column: str, edges: Array) -> Array:
        return self.split.column(column).fetch(int(edges[0]), int(edges[-1]))

    def records(self, first: int, edges: Array, type_: Any = None) -> Any:
        data = self.values("data", edges).data
        records = [_plain(decode_record(data[low:high])) for low, high in pairwise((edges - edges[0]).tolist())]
        try:
            return _array_of(records, type_)
        except _NO_ARROW_TYPE:
            row, error = _first_misfit(records, type_)
        place = self.split.dataset.provenance.describe(self.split.stored, self.split.stored_row(first + row))
        raise DataError(f"The record from {place} does not fit the others: {error}. {_ONE_TYPE}")


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(name): _plain(member) for name, member in value.items()}
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    if isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim > 1):
        return list(map(_plain, value))
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and value.ndim == 0):
        return value.item()
    return str(value) if isinstance(value, uuid.UUID) else value


def _array_of(values: list[Any], type_: Any = None) -> Any:
    try:
        return pa.array(values, type_)
    except _NO_ARROW_TYPE:
        if type_ is not None:
            raise
    return pa.array(values, _type_beyond_inference([value for value in values if value is not None]))


def _type_beyond_inference(values: list[Any]) -> Any:
    """Arrow gives Python a map as a list of pairs and a uint64 as an integer, and infers neither type from those."""

    def type_of(members: Iterable[Any]) -> Any:
        return _array_of(list(members)).type

    if all(isinstance(value, dict) for value in values):
        names = dict.fromkeys(name for value in values for name in value)
        return pa.struct({name: type_of(value.get(name) for value in values) for name in names})
    if all(isinstance(value, list | tuple) for value in values):
        members = [member for value in values for member in value]
        if all(isinstance(member, tuple) and len(member) == 2 and member[0] is not None for member in members):
            return pa.map_(*map(type_of, zip(*members, strict=True)))
        return pa.list_(type_of(members))
    if all(type(value) is int for value in values):
        return pa.decimal128(38, 0)  # unlike uint64, it also holds what the other row groups have as int64
    return None


def _first_misfit(records: list[Any], type_: Any) -> tuple[int, Exception | None]:
    """By halving: the shortest beginning that Arrow refuses ends with it."""
    fitting, refused, cause = 0, len(records) + 1, None
    while refused - fitting > 1:
        count = (fitting + refused) // 2
        try:
            _array_of(records[:count], type_)
            fitting = count
        except _NO_ARROW_TYPE as error:
            refused, cause = count, error
    return refused - 1, cause


@dataclass
class _RecordFields:
    """Records have no schema, and all files need the same, so a first stage reads them all."""

    files: list[_Rows]
    schema: Any = None

    def survey(self, build: Build, units: list[NumberedUnit]) -> None:
        receipts = build.receipts("find the fields", self._of_one_file, units, build.request.digest)
        serialized = [bytes.fromhex(receipt.facts["schema"]) for receipt in receipts]
        self.schema = _unified([pa.ipc.read_schema(pa.py_buffer(data)) for data in serialized])

    def _of_one_file(self, unit: NumberedUnit) -> Receipt:
        rows = self.files[unit.number]
        schema = _unified([pa.schema(rows.records(first, edges).type) for first, edges in rows.groups()])
        return Receipt(facts={"schema": schema.serialize().to_pybytes().hex()})


def _unified(schemas: list[Any]) -> Any:
    try:
        kinds = list(dict.fromkeys(map(pa.struct, schemas)))
        with_maps = [kind for kind in kinds if "map<" in str(kind)]
        aligned = [pa.schema(reduce(_with_maps_as_in, with_maps, kind)) for kind in kinds]
        return pa.unify_schemas(aligned, promote_options="permissive")
    except _NO_ARROW_TYPE as error:
        raise DataError(f"The records differ: {error}. {_ONE_TYPE}") from None


def _with_maps_as_in(kind: Any, other: Any) -> Any:
    """Where all of a row group's maps are empty or hold only nulls, they pass for lists."""
    if pa.types.is_list(kind) and pa.types.is_map(other):
        return other
    if pa.types.is_list(kind) and pa.types.is_list(other):
        return pa.list_(_with_maps_as_in(kind.value_type, other.value_type))
    if pa.types.is_struct(kind) and pa.types.is_struct(other):
        others = {field.name: field.type for field in other}
        return pa.struct(
            {field.name: _with_maps_as_in(field.type, others.get(field.name, field.type)) for field in kind}
        )
    return kind


def parquet_layout(dataset: Dataset, splits: dict[str, Split], file_values: int) -> Layout:
    dataset.need_boundaries("parquet")
    fields, parts = _RecordFields([]), []
    data_files = _data_files(list(splits))
    for name, split in splits.items():
        for attribute in dataset.manifest.attributes:
            require_attribute(dataset, attribute, split.stored_name, split.extent)
        step = min(max(len(split) * file_values // max(split.value_count, 1), 1), _FILE_ROWS)
        cuts = list(ranges(0, len(split), step))
        for number, (start, stop) in enumerate(cuts):
            rows = _Rows(split, start, stop)
            fields.files.append(rows)
            size = 2 * split.value_count * (stop - start) // len(split)
            file_name = f"{name}-{number:05d}-of-{len(cuts):05d}.parquet"
            parts.append(Part(file_name, size, partial(_write, rows, fields), hashed=True))
    layout = Layout(parts, sharded=len(parts) > len(splits), describe=partial(_dataset_card, data_files))
    if dataset.manifest.traits.content_column == "data":
        units = [NumberedUnit(number, part.size, part.name) for number, part in enumerate(parts)]
        layout.survey = partial(fields.survey, units=units)
    return layout


def _dataset_card(data_files: list[dict[str, str]], hashes: dict[str, str]) -> dict[str, bytes]:
    """Without one, `datasets` knows a few names, such as train and test, and takes any other file for `train`.

    With one, it keys its cache by the card and not by the files. So the card has a hash of those.
    """
    config = {"config_name": "default", "data_files": data_files, "description": f"Export {hash_json(hashes)}"}
    return {DATASET_CARD: yaml.safe_dump({"configs": [config]}).encode()}


def _data_files(splits: list[str]) -> list[dict[str, str]]:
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


def _write(rows: _Rows, fields: _RecordFields, file: BinaryIO) -> None:
    tables = (_row_group(rows, first, edges, fields.schema) for first, edges in rows.groups())
    first_table = next(tables)
    try:
        writer = pq.ParquetWriter(file, first_table.schema, compression="zstd")
    except pa.ArrowNotImplementedError as error:
        raise DataError(f"Parquet cannot hold these records: {error}") from None
    with writer:
        writer.write_table(first_table)
        for table in tables:
            writer.write_table(table)


def _row_group(rows: _Rows, first: int, edges: Array, record_schema: Any) -> Any:
    split, dataset = rows.split, rows.split.dataset
    stored_rows = split.stored_rows(np.arange(first, first + len(edges) - 1))
    if dataset.manifest.traits.has_ids:
        columns = _token_columns(rows, edges)
    elif dataset.manifest.traits.is_index:
        keys, tars = split.stored.ragged("keys"), attribute_at(dataset, "source", split.stored_name, stored_rows)
        names = [keys[row].tobytes().decode(errors="backslashreplace") for row in stored_rows.tolist()]
        columns = {"key": pa.array(names), "tar": pa.array(tars, pa.string())}
    else:
        records = rows.records(first, edges, pa.struct(record_schema))
        columns = dict(zip(record_schema.names, records.flatten(), strict=True))
    for name, attribute in dataset.manifest.attributes.items():
        values = pa.array(attribute_at(dataset, name, split.stored_name, stored_rows), _ARROW_TYPES[attribute.type])
        while name in columns:
            name = f"attribute_{name}"
        columns[name] = values
    return pa.table(columns)


def _token_columns(rows: _Rows, edges: Array) -> dict[str, Any]:
    dataset, offsets = rows.split.dataset, pa.array(edges - edges[0], pa.int32())
    limit = dataset.vocabulary.id_limit
    dtype = np.int32 if limit <= 2**31 else np.int64
    ids = check_ids(rows.values("ids", edges), limit, dataset.folder.url).astype(dtype)
    columns = {"input_ids": ids}
    if dataset.manifest.traits.has_masks:
        columns["labels"] = np.where(rows.values("mask", edges), ids, IGNORED)
    return {name: pa.ListArray.from_arrays(offsets, values) for name, values in columns.items()}
