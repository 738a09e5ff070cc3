"""What an `annotate --map` function gets and gives: a dict of lists that notes what is read, and plain values back."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardmill.base.errors import DataError
from shardmill.jobs.rows.values import as_plain

Columns = dict[str, list[Any]]


class CannotRead(DataError):
    """The function has asked for an attribute that it may not have. That is no fault of one row."""


@dataclass
class Inputs:
    """What a batch has and what it lacks. A function that asks for the latter must fail, and not take a default."""

    columns: Columns
    withheld: dict[str, str] = field(default_factory=dict)  # those that the command itself makes, each with a message
    out_of_date: dict[str, str] = field(default_factory=dict)  # those that lack some of these rows, likewise


class Batch(dict[str, list[Any]]):
    """The dict that the user's function gets. It adds each key that is read to `read`."""

    def __init__(self, inputs: Inputs, rows: slice, read: set[str]) -> None:
        super().__init__({name: values[rows] for name, values in inputs.columns.items()})
        self._inputs, self._read = inputs, read

    def __getitem__(self, key: str) -> list[Any]:
        self._note(key)
        return super().__getitem__(key)

    def __contains__(self, key: object) -> bool:
        self._note(str(key))
        return super().__contains__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self._note(key)
        return super().get(key, default)

    def pop(self, key: str, *default: Any) -> Any:
        self._note(key)
        return super().pop(key, *default)

    def __iter__(self) -> Iterator[str]:
        """With this overridden, `dict(batch)` and `**batch` go through `keys` and `__getitem__`."""
        self.keys()
        return super().__iter__()

    def keys(self) -> Any:
        for message in self._inputs.out_of_date.values():
            raise CannotRead(f"The map function takes every attribute of its batch. {message}")
        return super().keys()

    def items(self) -> Any:
        self._read.update(self.keys())
        return super().items()

    def values(self) -> Any:
        self._read.update(self.keys())
        return super().values()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (list(self.items()),)

    def _note(self, key: str) -> None:
        if super().__contains__(key):
            self._read.add(key)
        elif message := self._inputs.withheld.get(key) or self._inputs.out_of_date.get(key):
            raise CannotRead(message)


def as_values(column: Any) -> list[Any] | None:
    """A list, an array, a tensor or a series as a list of plain values. None if it is no sequence of values."""
    if isinstance(column, str | bytes | Mapping | set) or not hasattr(column, "__len__"):
        return None
    if isinstance(column := _as_array(column), np.ndarray) and not column.ndim:
        return None
    if isinstance(column, np.ma.MaskedArray):
        column = [None if value is np.ma.masked else value for value in column]
    elif hasattr(column, "isna") and column.ndim == 1:  # pandas has nulls of its own
        column = [None if is_null else value for value, is_null in zip(column, column.isna(), strict=True)]
    if isinstance(column, list) and set(map(type, column)) <= {type(None), bool, int, float, str}:
        return as_plain(column)
    return [_as_value(_as_array(value)) for value in column]


def _as_value(value: Any) -> Any:
    """One row's value. A vector keeps its NaNs, and any other NaN is a null."""
    if isinstance(value, np.ndarray):
        return value.tolist() if value.ndim else _as_value(value[()])
    return value if isinstance(value, list) else as_plain([value])[0]


def _as_array(value: Any) -> Any:
    """A PyTorch tensor as a NumPy array, an Arrow array or a tuple as a list, and any other value as it is."""
    if hasattr(value, "to_pylist"):
        return value.to_pylist()
    if not hasattr(value, "detach"):
        return list(value) if isinstance(value, tuple) else value
    tensor = value.detach().cpu()
    return (tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor).numpy()
