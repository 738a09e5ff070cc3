"""`dedup --prefer`: the rows' signatures, sorted by the user's order, as one new table.

It is a sample sort. A first stage measures the sort keys and samples them. The samples cut the keys into ranges of
about one partition, a shuffle brings each range together, and a last stage sorts it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from shardmill.base.arrays import Array, expand_ranges
from shardmill.base.errors import DataError
from shardmill.base.permutation import mix
from shardmill.formats.rows.attributes import attribute_types
from shardmill.formats.table import INT64, Schema, TableReader, write_shards, write_table
from shardmill.jobs.dedup.order import SignatureRange
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.shuffle import ByRange, Partition, Shuffled, shuffle
from shardmill.jobs.frame.stage import Receipt, shards_in
from shardmill.jobs.sql.expression import CannotEvaluate, Path
from shardmill.jobs.sql.ordering import Ordering
from shardmill.jobs.stored.attribute_columns import AttributeColumns
from shardmill.jobs.stored.units import PositionRange, Positions, partition_rows
from shardmill.storage.folder import Folder

_MOST_KEY_BYTES = 256
_SAMPLES_PER_PARTITION = 32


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

    def user_keys(self, unit: PositionRange) -> tuple[Array, Array]:
        """The bytes of the keys of the user's order, and their offsets."""
        import pyarrow as pa

        part = self.parts[unit.part]
        columns = part.columns.read(part.split, part.signatures.start + unit.start, part.signatures.start + unit.stop)
        columns |= {path: columns[path].cast(pa.float64(), safe=False) for path in self._as_floats}
        try:
            keys = self.ordering.sort_keys(columns, len(unit)).cast(pa.large_binary())
        except CannotEvaluate as error:
            raise CannotEvaluate(f"--prefer {self.ordering.text!r} fails: {error}") from None
        _, offsets, data = keys.buffers()
        return np.frombuffer(data, np.uint8), np.frombuffer(offsets, np.int64)[keys.offset :][: len(keys) + 1]

    def full_keys(self, unit: PositionRange, width: int) -> Array:
        """The rows' sort keys, as strings of one length, in which the user's part has `width` bytes."""
        data, offsets = self.user_keys(unit)
        keys = np.zeros((len(unit), 1 + width + 8), np.uint8)
        keys[:, 0] = self.parts[unit.part].split == "train"
        firsts = np.arange(len(unit)) * keys.shape[1] + 1
        keys.reshape(-1)[expand_ranges(firsts, firsts + np.diff(offsets))] = data[offsets[0] : offsets[-1]]
        keys[:, -8:] = self.parts[unit.part].signatures.origins(unit).astype(">u8").view(np.uint8).reshape(-1, 8)
        return keys.view(f"S{keys.shape[1]}").ravel()

    def _mixes_integers_and_floats(self, path: Path) -> bool:
        """Whether an attribute must be read as floats, so that its keys compare across datasets. Other mixes raise."""
        types = {attribute_types(part.columns.dataset)[part.columns.names[path]] for part in self.parts}
        if len(types) > 1 and types != {"integer", "float"}:
            raise DataError(f"--prefer cannot compare {'.'.join(path)!r}, which is {' and '.join(sorted(types))}.")
        return len(types) > 1


def _sample_keys(keys: SortKeys, one_in: int, unit: PositionRange) -> Receipt:
    """Gives the length of a unit's longest key, and a sample of its keys."""
    data, offsets = keys.user_keys(unit)
    if (width := int(np.diff(offsets).max())) > _MOST_KEY_BYTES:
        raise DataError(f"--prefer orders by over {_MOST_KEY_BYTES} bytes of text, the limit. Shorten it with left().")
    origins = keys.parts[unit.part].signatures.origins(unit)
    rows = np.flatnonzero(mix(origins, np.uint64(0)) % np.uint64(one_in) == 0).tolist()
    is_training = keys.parts[unit.part].split == "train"
    samples = [(is_training, data[offsets[row] : offsets[row + 1]].tobytes().hex(), int(origins[row])) for row in rows]
    return Receipt(facts={"width": width, "samples": samples})


def _shuffle_by_key(folder: Folder, keys: SortKeys, width: int, by_key: ByRange, unit: PositionRange) -> Receipt:
    """Sends each row's signature to the partition of its sort key."""
    signatures = keys.parts[unit.part].signatures
    columns = {name: signatures.fetch(name, unit) for name in signatures.table.table.columns}
    records = by_key.records(key=keys.full_keys(unit, width), origin=signatures.origins(unit), **columns)
    return Receipt({"runs": by_key.write_run(folder, records)})


def _sort_partition(sent: Shuffled, schema: Schema, unit: Partition) -> Receipt:
    """Writes the signatures of one range of keys, in order."""
    records = sent.read(unit)
    order = np.argsort(records["key"])
    columns = {name: records[name][order] for name in schema}
    return Receipt({"rows": write_shards(sent.folder, schema, columns)})


def sort_by_preference(build: Build, keys: SortKeys, settings: Any) -> SignatureRange:
    """Run the sample sort. `settings` identifies the order and the attributes that it reads."""
    step = partition_rows()
    units = Positions([len(part.signatures) for part in keys.parts], step).units()
    settings = [settings, [(part.signatures.table.table, part.signatures.first_origin) for part in keys.parts]]
    one_in = max(step // _SAMPLES_PER_PARTITION, 1)
    sampled = list(build.receipts("sample the order", partial(_sample_keys, keys, one_in), units, settings))
    width = max(receipt.facts["width"] for receipt in sampled)
    samples = sorted(
        bytes([is_training]) + bytes.fromhex(key).ljust(width, b"\0") + origin.to_bytes(8)
        for receipt in sampled
        for is_training, key, origin in receipt.facts["samples"]
    )
    splitters = tuple(samples[step // one_in :: step // one_in])

    schema = keys.parts[0].signatures.table.table.columns | {"origin": INT64}
    record = np.dtype([("key", f"S{1 + width + 8}"), *((name, field.type) for name, field in schema.items())])
    by_key = ByRange(record, len(splitters) + 1, splitters)
    send = partial(_shuffle_by_key, build.folder, keys, width, by_key)
    sent = shuffle(build, "the order", by_key, build.receipts("send in order", send, units, settings))
    written = build.receipts("sort", partial(_sort_partition, sent, schema), sent.units(), sent.identity)
    table = write_table(build.folder, schema, shards_in(written, "rows"))
    return SignatureRange(TableReader(build.folder, table), 0, table.rows, first_origin=None)
