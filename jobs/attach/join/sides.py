"""What a key is, and the usual sides of a join: a table's column of keys, an attribute, and an index's own keys.

A key is text or an integer, and is compared by its text, so 7 matches "7".
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from shardmill.base.arrays import Array, groups, ranges
from shardmill.base.errors import DataError
from shardmill.formats.dataset import Dataset
from shardmill.formats.rows.attributes import read_values
from shardmill.formats.table import TableReader
from shardmill.formats.tars.index import TarIndex, decode_name, encode_name, hash_keys
from shardmill.formats.tars.qualifiers import SEPARATOR
from shardmill.jobs.attach.join import PAYLOAD_HASH, KeyBatch, Matches, Side
from shardmill.jobs.attach.join.by_folder import BY_FOLDER
from shardmill.jobs.frame.shuffle import RowRange
from shardmill.jobs.inputs.rows import Unreadable
from shardmill.jobs.rows.values import int_if_whole
from shardmill.jobs.stored.units import PositionRange, Positions

_BATCH_ROWS = 1 << 16
_SAMPLES_IN_A_MESSAGE = 10


def encode_key(key: object) -> bytes:
    """The bytes by which a key is compared. Raises `Unreadable` for a value that cannot be a key."""
    if isinstance(key, bytes):
        return bytes(key)
    if not (isinstance(key, str) or type(key) is int or isinstance(key, np.integer)):
        raise Unreadable(f"the key {key!r:.60} is neither text nor an integer")
    try:
        return encode_name(str(key))
    except UnicodeEncodeError as error:
        code = ord(error.object[error.start])
        raise Unreadable(f"the key {str(key)!r:.60} has the lone surrogate U+{code:X}, which is no character") from None


def encode_optional_key(value: object) -> bytes | None:
    """As `encode_key`, for a field that a row may lack: null and "" give None. With gaps, pandas writes 7 as 7.0."""
    return None if value is None else encode_key(int_if_whole(value)) or None


class KeyColumn(Side):
    """A build side from the ragged column `keys` of a table, which carries the table's `payload_hash` if it has one.

    If the probe side is the samples of an `index`, the keys may be qualified with its folders and tars.
    """

    def __init__(self, name: str, table: TableReader, index: TarIndex | None, settings: object = None) -> None:
        """`settings` is whatever else decides the keys of a subclass."""
        super().__init__(name, [table.table, index and index.dataset.manifest.sources, settings], len(table))
        self.table, self.index = table, index
        self.carried = (PAYLOAD_HASH,) if PAYLOAD_HASH in table.table.columns else ()

    def batches(self, unit: RowRange) -> Iterator[KeyBatch]:
        for start, stop in ranges(unit.start, unit.stop, _BATCH_ROWS):
            values, offsets = self.table.ragged("keys").fetch(start, stop)
            text = values.tobytes()
            qualifiers, keys = self.qualify([text[low:high] for low, high in pairwise(offsets.tolist())], start)
            carried = {name: self.table.column(name).fetch(start, stop) for name in self.carried}
            yield KeyBatch(self.hash(keys), np.arange(start, stop), carried, qualifiers)

    def qualify(self, keys: list[bytes], first_row: int) -> tuple[list[str], list[bytes]]:
        """The qualifiers of some consecutive rows' keys, and the keys without them."""
        if not self.index or SEPARATOR.encode() not in b"".join(keys):
            return [""], keys
        parts = [self.index.split_key(decode_name(key)) for key in keys]
        return [qualifier for qualifier, _ in parts], [encode_name(key) for _, key in parts]

    def hash(self, keys: list[bytes]) -> Array:
        return hash_keys(keys)

    def key(self, row: int) -> str:
        return decode_name(self.table.ragged("keys")[row].tobytes())


class AttributeKeys(Side):
    """A probe side from an attribute's values in all the splits of a dataset. Its rows are numbered by `positions`."""

    def __init__(self, dataset: Dataset, attribute: str, positions: Positions) -> None:
        identity = [dataset.manifest.fingerprint, attribute, dataset.manifest.attributes.get(attribute)]
        super().__init__("the rows' keys", identity, sum(positions.counts))
        self.dataset, self.attribute, self.positions = dataset, attribute, positions

    def units(self) -> list[PositionRange]:
        return self.positions.units()

    def batches(self, unit: PositionRange) -> Iterator[KeyBatch]:
        keys = list(map(encode_optional_key, self._values(unit.part, unit.start, unit.stop)))
        yield KeyBatch(hash_keys(filter(None, keys)), unit.positions[list(map(bool, keys))])

    def key(self, row: int) -> str:
        [part], [row_in_split] = self.positions.parts_and_rows(np.array([row]))
        return str(self._values(part, int(row_in_split), int(row_in_split) + 1)[0])

    def _values(self, part: int, start: int, stop: int) -> list[object]:
        split = list(self.dataset.manifest.splits)[part]
        return read_values(self.dataset, self.attribute, split, start, stop).to_list()


class SampleKeys(Side):
    """A probe side from the keys of an index's samples. Each is given under every qualifier that names its tar."""

    def __init__(self, index: TarIndex, settings: object = None, keys_per_row: float = 1) -> None:
        """`settings` is whatever else decides the keys of a subclass."""
        identity = [index.table.table, index.dataset.manifest.sources, settings]
        super().__init__("the samples' keys", identity, len(index), keys_per_row)
        self.index, self.qualifiers_of_shard = index, dict[int, list[str]]()

    def use_qualifiers(self, qualifiers: list[str]) -> None:
        """A tar that no qualifier names keeps its plain keys, so that the join counts them as unmatched."""
        for qualifier in filter(None, qualifiers):
            for shard in self.index.qualifiers.shards(qualifier).tolist():
                self.qualifiers_of_shard.setdefault(shard, [""] if "" in qualifiers else []).append(qualifier)

    def batches(self, unit: RowRange) -> Iterator[KeyBatch]:
        for start, stop in ranges(unit.start, unit.stop, _BATCH_ROWS):
            for batch in self.plain_keys(start, stop):
                for shard, places in groups(self.index.shards_of(batch.rows)):
                    yield from (batch.take(places, each) for each in self.qualifiers_of_shard.get(shard, [""]))

    def plain_keys(self, start: int, stop: int) -> Iterator[KeyBatch]:
        """The keys of some samples, without qualifiers."""
        yield KeyBatch(self.index.table.column("key_hash").fetch(start, stop), np.arange(start, stop))

    def key(self, row: int) -> str:
        return self.index.key(row)

    def refuse_ambiguous_keys(self, build_side: Side, matches: Matches) -> None:
        """Raise if a key matches several samples. Rows may share an attribute on purpose, but samples by accident."""
        if shared := matches.shared:
            first = shared.first_rows[0]
            message = self.index.ambiguity(build_side.key(first), matches.probe_rows_of(first, _SAMPLES_IN_A_MESSAGE))
            raise DataError(f"{message} {shared.count:,} of {build_side.name} are duplicates in the index. {BY_FOLDER}")
