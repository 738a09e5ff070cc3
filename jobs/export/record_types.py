"""Finding the one Arrow type that fits all of a dataset's records, which have no schema of their own.

Arrow infers a type from Python values, and `unify_schemas` merges the types of several row groups. But the values that
Arrow itself gives for a map or a uint64, as `records` stores them from Parquet files, are beyond its inference. This
module adds those two, and finds the record to blame where no type fits.
"""

import uuid
from bisect import bisect_left
from collections.abc import Iterable
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.base.errors import DataError

NO_ARROW_TYPE = (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError, OverflowError)
ONE_TYPE = "Parquet has one type for each field. Convert it with `records --map`, or export with --format jsonl."


def as_plain(value: Any) -> Any:
    """Replace what Arrow does not take in a record: keys that are no text, NumPy scalars and matrices, and UUIDs."""
    if isinstance(value, dict):
        return {str(name): as_plain(member) for name, member in value.items()}
    if isinstance(value, tuple):
        return tuple(map(as_plain, value))
    if isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim > 1):
        return list(map(as_plain, value))
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and value.ndim == 0):
        return value.item()
    return str(value) if isinstance(value, uuid.UUID) else value


def array_of(values: list[Any], type_: Any = None) -> Any:
    """An Arrow array of some values, of the given type or an inferred one. Raises one of `NO_ARROW_TYPE`."""
    try:
        return pa.array(values, type_)
    except NO_ARROW_TYPE:
        if type_ is not None:
            raise
    return pa.array(values, _type_beyond_inference([value for value in values if value is not None]))


def _type_beyond_inference(values: list[Any]) -> Any:
    """Infer a type that has a map, given as a list of pairs, or an integer beyond int64. None if there is neither."""

    def type_of(members: Iterable[Any]) -> Any:
        return array_of(list(members)).type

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


def first_misfit(records: list[Any], type_: Any) -> tuple[int, Exception | None]:
    """The index of the first record that does not fit those before it, found by bisection, and Arrow's error."""

    def error_up_to(last: int) -> Exception | None:
        try:
            array_of(records[: last + 1], type_)
        except NO_ARROW_TYPE as error:
            return error
        return None

    misfit = bisect_left(range(len(records)), True, key=lambda last: error_up_to(last) is not None)
    return misfit, error_up_to(misfit)


def unified(schemas: list[Any]) -> Any:
    """The schema that holds all of these: every field of any of them, with integers widened to floats and so on."""
    try:
        kinds = list(dict.fromkeys(map(pa.struct, schemas)))
        with_maps = [kind for kind in kinds if "map<" in str(kind)]
        aligned = [pa.schema(reduce(_with_maps_as_in, with_maps, kind)) for kind in kinds]
        return pa.unify_schemas(aligned, promote_options="permissive")
    except NO_ARROW_TYPE as error:
        raise DataError(f"The records differ: {error}. {ONE_TYPE}") from None


def _with_maps_as_in(kind: Any, other: Any) -> Any:
    """Make a type's lists into maps where `other` has maps. Maps that are all empty have been inferred as lists."""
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
