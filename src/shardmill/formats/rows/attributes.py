"""Reading attributes: the stored ones, the two that every dataset has, and each selection as true or false."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from shardmill.base.arrays import Array, groups, offsets_of, pack_bytes
from shardmill.base.errors import DataError, listing
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.attachments import VALUE_COLUMNS, ValueType
from shardmill.formats.rows.records import NO_LENGTH
from shardmill.formats.rows.splits import Split
from shardmill.formats.table import TableReader
from shardmill.formats.tars.index import SIZE

BUILT_IN: dict[str, ValueType] = {"length": "integer", "source": "string"}
_BLOCK_ROWS = 1 << 20


@dataclass(frozen=True)
class Values:
    """An attribute's values for some rows."""

    type: ValueType
    known: Array
    data: Array  # one for each row, or the bytes of all strings
    offsets: Array | None = None  # of the strings
    string_of: Array | None = None  # each row's string, where the rows share few

    def to_list(self) -> list[Any]:
        """With None for a null."""
        if self.offsets is None:
            values = self.data.tolist()
        else:
            text = self.data.tobytes()
            values = [text[low:high].decode() for low, high in pairwise(self.offsets.tolist())]
        if self.string_of is not None:
            values = [values[number] for number in self.string_of.tolist()]
        return [value if known else None for value, known in zip(values, self.known.tolist(), strict=True)]

    @classmethod
    def in_shard(cls, type_: ValueType, columns: Mapping[str, Array]) -> "Values":
        offsets = np.concatenate([[0], columns["ends"]]) if "ends" in columns else None
        return cls(type_, columns["known"], columns["value"], offsets)


def attribute_types(dataset: Dataset) -> dict[str, ValueType]:
    manifest = dataset.manifest
    stored = {name: attribute.type for name, attribute in manifest.attributes.items()}
    return BUILT_IN | stored | dict.fromkeys(manifest.selections, "boolean")


def attribute_named(dataset: Dataset, name: str, advice: str = "") -> str:
    """Its stored name, from one in any case, as in SQL."""
    names = list(attribute_types(dataset))
    for known in names:
        if known.lower() == name.lower():
            return known
    raise DataError(f"{dataset.folder.url} has no attribute {name!r}. It has {listing(names, 50)}. {advice}".strip())


def rows_covered(dataset: Dataset, name: str, split: str) -> int:
    """For how many of a stored split's first rows an attribute has values."""
    manifest = dataset.manifest
    if attribute := manifest.attributes.get(name):
        return attribute.splits[split].rows if split in attribute.splits else 0
    selection = manifest.selections.get(name)
    return selection.covers if selection and selection.split == split else manifest.splits[split].rows


def require_attribute(dataset: Dataset, name: str, split: str, rows: int) -> None:
    """It must cover so many rows of a stored split."""
    if (covered := rows_covered(dataset, name, split)) < rows:
        attachment = dataset.manifest.attachments[name]
        raise DataError(
            f"The {attachment.role} {name!r} covers only the first {covered:,} of the {len(dataset.split(split)):,} "
            f"{split} rows of {dataset.folder.url}: the others were appended later. Run its command again to extend "
            f"it. It is from {attachment.made_from}"
        )


def read_values(dataset: Dataset, name: str, split: str, start: int, stop: int) -> Values:
    """For a range of a stored split."""
    require_attribute(dataset, name, split, stop)
    manifest, all_known = dataset.manifest, np.ones(stop - start, bool)
    if attribute := manifest.attributes.get(name):
        return read_stored(dataset.read(attribute.splits[split]), attribute.type, start, stop)
    if selection := manifest.selections.get(name):
        if selection.split != split:
            return Values("boolean", all_known, np.zeros(stop - start, bool))
        return Values("boolean", all_known, Split(dataset, name).holds(start, stop))
    if name == "length":
        return Values("integer", all_known, _lengths(dataset, dataset.split(split), start, stop))
    return _source_names(dataset, dataset.split(split), start, stop)


def read_stored(table: TableReader, type_: ValueType, start: int, stop: int) -> Values:
    known = table.column("known").fetch(start, stop)
    if type_ == "string":
        return Values(type_, known, *table.ragged("value").fetch(start, stop))
    return Values(type_, known, table.column("value").fetch(start, stop))


def attribute_at(dataset: Dataset, name: str, split: str, rows: Array) -> Array:
    """For any rows of a stored split. Strings are objects, with None for a null; others are masked if they have one."""
    name = attribute_named(dataset, name)
    require_attribute(dataset, name, split, rows=int(rows.max(initial=-1)) + 1)
    type_ = attribute_types(dataset)[name]
    array = np.empty(len(rows), object if type_ == "string" else VALUE_COLUMNS[type_]["value"].type)
    is_null = np.zeros(len(rows), bool)
    for _, places in groups(rows // _BLOCK_ROWS):
        wanted = rows[places]
        start, stop = int(wanted.min()), int(wanted.max()) + 1
        values = read_values(dataset, name, split, start, stop)
        data = np.array(values.to_list(), object) if type_ == "string" else values.data
        array[places] = data[wanted - start]
        is_null[places] = ~values.known[wanted - start]
    if type_ == "string" or not is_null.any():
        return array
    return np.ma.masked_array(array, is_null)  # type: ignore[no-untyped-call]


def _source_names(dataset: Dataset, table: TableReader, start: int, stop: int) -> Values:
    """Neighbouring rows from one source share one string."""
    numbers = dataset.provenance.sources_of(table, start, stop)
    is_new = np.diff(numbers, prepend=-1) != 0
    names, lengths = pack_bytes(
        [dataset.provenance.source(number).name.encode() for number in numbers[is_new].tolist()]
    )
    return Values(
        "string", np.ones(stop - start, bool), names, offsets=offsets_of(lengths), string_of=is_new.cumsum() - 1
    )


def _lengths(dataset: Dataset, table: TableReader, start: int, stop: int) -> Array:
    """Tokens; a record's `length` field, or else its bytes; the bytes of a sample's members."""
    traits = dataset.manifest.traits
    content = table.ragged(traits.content_column)
    if traits.is_index:
        members, offsets = content.fetch(start, stop)
        return np.diff(offsets_of(members[:, SIZE])[offsets])
    lengths = np.diff(content.offsets(start, stop))
    if "length" in traits.columns:
        stated = table.column("length").fetch(start, stop)
        return np.where(stated == NO_LENGTH, lengths, stated)
    return lengths
