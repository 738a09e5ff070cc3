"""`--per`: the rows that have the same values of some attributes are a group. A null is a value like any other."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from xxhash import xxh3_128_digest

from shardmill.base.arrays import Array
from shardmill.base.errors import require
from shardmill.base.permutation import derive_keys, mix
from shardmill.formats.dataset import Dataset
from shardmill.formats.rows.attributes import attribute_at, attribute_named, attribute_types
from shardmill.jobs.stored.attribute_columns import AttributeColumns

_GROUPED_TYPES = ("boolean", "integer", "float", "string")
Value = bool | int | float | str | None


@dataclass(frozen=True)
class Groups:
    """The groups of a dataset's rows. Without attributes, all rows are one group.

    There may be as many groups as rows, as with sites, so no list of them is ever made. A group is known by a 128-bit
    hash of its values.
    """

    columns: AttributeColumns

    @classmethod
    def by(cls, dataset: Dataset, given: Sequence[str]) -> "Groups":
        names = [attribute_named(dataset, name, "--per takes an attribute's name.") for name in given]
        for name in names:
            type_ = attribute_types(dataset)[name]
            require(type_ in _GROUPED_TYPES, f"--per cannot group by {name!r}, which has the type {type_}.")
        return cls(AttributeColumns.of(dataset, names))

    @property
    def names(self) -> list[str]:
        return list(self.columns.names.values())

    def hashes(self, split: str, start: int, stop: int, is_wanted: Array) -> list[Array]:
        """The two halves of the hash of each wanted row's group, among a range of a stored split, or no array."""
        import pyarrow.compute as pc

        halves = [np.zeros(int(is_wanted.sum()), np.uint64)] * 2 if self.names else []
        for column in self.columns.read(split, start, stop).values():
            encoded = pc.dictionary_encode(column.filter(is_wanted), null_encoding="encode")
            # Adding 0 makes -0.0 the same as 0.0.
            values = (value + 0 if isinstance(value, float) else value for value in encoded.dictionary.to_pylist())
            of_values = np.frombuffer(
                b"".join(xxh3_128_digest(repr(value).encode()) for value in values), "<u8"
            ).reshape(-1, 2)
            keys, indices = derive_keys(2, "groups"), encoded.indices.to_numpy()
            halves = [mix(halves[half] ^ of_values[indices, half], keys[half]) for half in (0, 1)]
        return halves

    def values_at(self, split: str, rows: Array) -> list[dict[str, Value]]:
        """For some rows of a stored split, the values that make their groups, by the attributes' names."""
        columns = [attribute_at(self.columns.dataset, name, split, rows).tolist() for name in self.names]
        return [dict(zip(self.names, values, strict=True)) for values in zip(*columns, strict=True)]
