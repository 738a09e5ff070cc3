"""Collating decoded samples, whose values may be text, JSON, images and arrays of any shape."""

from collections.abc import Collection, Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate


def collate_columns(items: list[Any], optional: Collection[str] = ()) -> Any:
    """Items as a dict or a tuple of columns. An optional field is always a list, whatever the batch holds."""
    if isinstance(items[0], dict):
        names = dict.fromkeys(name for item in items for name in item)
        columns = {name: [item.get(name) for item in items] for name in names}
        return {name: values if name in optional else _column(values) for name, values in columns.items()}
    if isinstance(items[0], tuple):
        return tuple(_column(list(values)) for values in zip(*items, strict=True))
    return _column(items)


def _column(values: list[Any]) -> Any:
    """Stack numbers, or arrays of one shape. Anything else stays a list, as do integers that are too large."""
    if all(isinstance(value, Real) for value in values):
        numbers = np.array(values)
        is_rounded = numbers.dtype.kind == "f" and any(isinstance(v, Integral) and abs(int(v)) > 2**53 for v in values)
        if is_rounded or numbers.dtype.kind == "O" or numbers.dtype == np.uint64:
            return values
        return torch.from_numpy(numbers)
    if all(map(_is_numeric_array, values)) and len({tuple(value.shape) for value in values}) == 1:
        return default_collate(list(map(torch.as_tensor, values)))
    if all(isinstance(value, Mapping) and value and all(map(_is_numeric_array, value.values())) for value in values):
        return collate_columns(list(map(dict, values)))
    return values


def _is_numeric_array(value: object) -> bool:
    return isinstance(value, torch.Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind in "biufc")
