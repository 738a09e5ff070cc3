"""The stored attributes that a SQL expression names, as the Arrow arrays on which it is evaluated."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardmill.formats.dataset import Dataset
from shardmill.formats.rows.attributes import Values, attribute_named, read_values, require_attribute, rows_covered
from shardmill.formats.rows.partial import require_values
from shardmill.jobs.sql.expression import Path, RowExpression

_QUOTING = "Text stands in 'single quotes', and a name with a dash or a space in \"double quotes\"."


@dataclass(frozen=True)
class AttributeColumns:
    """The attributes of one dataset that one expression names."""

    dataset: Dataset
    names: dict[Path, str]  # the stored name for each path in the expression

    @classmethod
    def named_in(cls, expression: RowExpression | None, dataset: Dataset) -> "AttributeColumns":
        paths = expression.paths if expression else []
        return cls(dataset, {path: attribute_named(dataset, ".".join(path), _QUOTING) for path in paths})

    @classmethod
    def of(cls, dataset: Dataset, names: Iterable[str]) -> "AttributeColumns":
        """Attributes by their stored names."""
        return cls(dataset, {(name,): name for name in names})

    @property
    def contents(self) -> dict[str, str]:
        """A hash of the content of each attribute or selection that the expression names."""
        stored = self.dataset.manifest.attributes | self.dataset.manifest.selections
        return {name: stored[name].content for name in self.names.values() if name in stored}

    def covered(self, split: str) -> int:
        """For how many of a stored split's first rows all the named attributes have values."""
        counts = (rows_covered(self.dataset, name, split) for name in self.names.values())
        return min(counts, default=len(self.dataset.split(split)))

    def require(self, split: str, rows: int) -> None:
        """Raise unless all the named attributes cover the first `rows` rows of a stored split."""
        for name in self.names.values():
            require_attribute(self.dataset, name, split, rows)

    def read(self, split: str, start: int, stop: int) -> dict[Path, Any]:
        """An Arrow array for each path in the expression, over a range of a stored split's rows."""
        for name in self.names.values():
            require_values(self.dataset, name, split, start, stop)
        return {
            path: as_arrow(read_values(self.dataset, name, split, start, stop)) for path, name in self.names.items()
        }


def as_arrow(values: Values) -> Any:
    import pyarrow as pa

    if values.offsets is None:
        return pa.array(values.data, mask=~values.known)
    if values.type != "string":
        items = pa.array(values.data.ravel())
        if values.data.ndim > 1:
            items = pa.FixedSizeListArray.from_arrays(items, values.data.shape[1])
        return pa.LargeListArray.from_arrays(values.offsets, items, mask=pa.array(~values.known))
    buffers = pa.py_buffer(values.offsets), pa.py_buffer(values.data)
    if values.string_of is not None:
        strings = pa.LargeStringArray.from_buffers(len(values.offsets) - 1, *buffers)
        return pa.DictionaryArray.from_arrays(values.string_of, strings)
    known = pa.py_buffer(np.packbits(values.known, bitorder="little"))
    return pa.LargeStringArray.from_buffers(len(values.known), *buffers, known)
