"""`dedup --prefer`: the rows' signatures, sorted by the user's order, as one new table."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from shardmill.base.arrays import Array
from shardmill.base.errors import DataError
from shardmill.formats.rows.attributes import attribute_types
from shardmill.formats.table import INT64, Schema, TableReader, write_shards, write_table
from shardmill.jobs.dedup.order import SignatureRange
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.shuffle import Partition, Shuffled
from shardmill.jobs.frame.sorting import RowsWithKeys, argsort_keys, shuffle_by_key
from shardmill.jobs.frame.stage import Receipt, shards_in
from shardmill.jobs.sql.expression import Path
from shardmill.jobs.sql.ordering import Ordering
from shardmill.jobs.stored.attribute_columns import AttributeColumns
from shardmill.jobs.stored.units import PositionRange, Positions, partition_rows


@dataclass(frozen=True)
class RowsToSort:
    """The new rows of one split, and the attributes by which they are sorted."""

    signatures: SignatureRange
    columns: AttributeColumns
    split: str


@dataclass
class SortKeys:
    """Each row's key: whether it is a training row, the user's order, and the row's origin, which breaks ties."""

    ordering: Ordering
    parts: Sequence[RowsToSort]

    def __post_init__(self) -> None:
        self._as_floats = [path for path in self.ordering.paths if self._mixes_integers_and_floats(path)]

    def __call__(self, unit: PositionRange) -> RowsWithKeys:
        import pyarrow as pa

        part = self.parts[unit.part]
        signatures, origins = part.signatures, part.signatures.origins(unit)
        columns = part.columns.read(part.split, signatures.start + unit.start, signatures.start + unit.stop)
        columns |= {path: columns[path].cast(pa.float64(), safe=False) for path in self._as_floats}

        def payload() -> dict[str, Array]:
            return {name: signatures.fetch(name, unit) for name in signatures.table.table.columns} | {"origin": origins}

        is_training = np.full(len(unit), part.split == "train", np.uint8)
        return RowsWithKeys([is_training], self.ordering.sort_keys(columns, len(unit)), [], origins, payload)

    def _mixes_integers_and_floats(self, path: Path) -> bool:
        """Whether an attribute must be read as floats, so that its keys compare across datasets. Other mixes raise."""
        types = {attribute_types(part.columns.dataset)[part.columns.names[path]] for part in self.parts}
        if len(types) > 1 and types != {"integer", "float"}:
            raise DataError(f"--prefer cannot compare {'.'.join(path)!r}, which is {' and '.join(sorted(types))}.")
        return len(types) > 1


def _sort_partition(sent: Shuffled, schema: Schema, unit: Partition) -> Receipt:
    """Writes the signatures of one range of keys, in order."""
    records = sent.read(unit)
    order = argsort_keys(records["key"])
    columns = {name: records[name][order] for name in schema}
    return Receipt({"rows": write_shards(sent.folder, schema, columns)})


def sort_by_preference(build: Build, keys: SortKeys, settings: Any) -> SignatureRange:
    """Run the sample sort. `settings` identifies the order and the attributes that it reads."""
    step = partition_rows()
    units = Positions([len(part.signatures) for part in keys.parts], step).units()
    settings = [settings, [(part.signatures.table.table, part.signatures.first_origin) for part in keys.parts]]
    schema = keys.parts[0].signatures.table.table.columns | {"origin": INT64}
    payload = [(name, field.type) for name, field in schema.items()]
    sent = shuffle_by_key(build, "order", keys, units, settings, payload=payload, partition_rows=step, flag="--prefer")
    written = build.receipts("sort", partial(_sort_partition, sent, schema), sent.units(), sent.identity)
    table = write_table(build.folder, schema, shards_in(written, "rows"))
    return SignatureRange(TableReader(build.folder, table), 0, table.rows, first_origin=None)
