"""Records as JSON values, and the types under which `datasets` loads those."""

import math
from collections import Counter
from collections.abc import Iterable
from functools import reduce
from typing import Any

import msgspec
import numpy as np

from shardmill.jobs.export.card import Feature

NOT_FINITE, BINARY = "not finite", "binary"  # the values that JSON cannot hold as they are
_DTYPES = {type(None): "null", bool: "bool", int: "int64", float: "float64", str: "string"}
_PLAIN_DTYPES = {"f": float, "c": complex, "M": str, "m": str}  # NumPy's kinds that may have no Python value


def as_json(value: Any, changes: Counter[str]) -> Any:
    """A value of a record, made of JSON's types alone. `changes` counts what becomes null or base64."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.astype(_PLAIN_DTYPES.get(value.dtype.kind, value.dtype)).tolist()
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        if math.isfinite(value):
            return value
        changes[NOT_FINITE] += 1
        return None
    if isinstance(value, dict):
        return {str(name): as_json(member, changes) for name, member in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(member, changes) for member in value]
    if isinstance(value, complex):
        return as_json([value.real, value.imag], changes)
    if isinstance(value, bytes):
        changes[BINARY] += 1
    return msgspec.to_builtins(value)  # bytes, dates and times, decimals and UUIDs all become text


def feature_of(value: Any) -> Feature:
    """The type of a JSON value."""
    if isinstance(value, dict):
        return {name: feature_of(member) for name, member in value.items()}
    if isinstance(value, list):
        return [widest(map(feature_of, value))]
    return "float64" if type(value) is int and not -(2**63) <= value < 2**63 else _DTYPES[type(value)]


def widest(features: Iterable[Feature]) -> Any:
    """The one type for the values of all these. Where there is none, `datasets` keeps each value as JSON."""
    no_value: Feature = "null"
    return reduce(_widened, features, no_value)


def _widened(first: Feature, second: Feature) -> Feature:
    if first == second or second == "null":
        return first
    if first == "null":
        return second
    if isinstance(first, dict) and isinstance(second, dict):
        return first | {name: _widened(first.get(name, "null"), member) for name, member in second.items()}
    if isinstance(first, list) and isinstance(second, list):
        return [_widened(first[0], second[0])]
    return "float64" if first in ("int64", "float64") and second in ("int64", "float64") else "json"
