"""`records`: each row, or what the user's function makes of it, becomes one record."""

import contextlib
import dis
import functools
import importlib.util
import inspect
import re
import sys
import sysconfig
import traceback
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
from xxhash import xxh3_128_hexdigest

from shardmill.formats.digest import hash_json
from shardmill.formats.errors import DataError, UsageError, require
from shardmill.formats.records import RECORDS, encode_record, record_columns
from shardmill.formats.table import Schema
from shardmill.jobs.inputs.rows import Rejected, Row, bad
from shardmill.jobs.rows.job import Prepared
from shardmill.jobs.rows.recipe import Encoded, Parsed, parse_each

MapFunction = Callable[[dict[str, Any]], dict[str, Any] | None]


@dataclass
class RecordRecipe:
    function: MapFunction | None
    schema: Schema = field(default_factory=lambda: RECORDS)

    def parse(self, rows: list[Row]) -> Parsed:
        # A row may hold what a record cannot, such as a date that the function converts, so its repr is hashed.
        return parse_each(rows, lambda row: (row, repr(row).encode()))

    def encode(self, parsed: Parsed) -> Encoded:
        results = [self._encode_row(row) for row in parsed.items]
        rejected = {number: result for number, result in enumerate(results) if isinstance(result, Rejected)}
        return Encoded(record_columns([(b"", 0) if isinstance(r, Rejected) else r for r in results]), rejected)

    def _encode_row(self, row: dict[str, Any]) -> tuple[bytes, int] | Rejected:
        try:
            record = self.function(row) if self.function else row
        except MemoryError:
            raise
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            return bad(f"the map function raised {error!r} at {frame.filename}, line {frame.lineno}")
        try:
            return Rejected("filtered") if record is None else encode_record(record)
        except DataError as error:
            return bad(str(error))


def prepare_records(function: MapFunction | str | None, _first_rows: object) -> Prepared:
    if isinstance(function, str):
        function = _import_function(function)
    require(function is None or callable(function), "--map must be a function.")
    return Prepared(RecordRecipe(function), {}, hash_json(_describe(function, [])))


def _import_function(name: str) -> MapFunction:
    module, _, attribute = name.partition(":")
    require(module and attribute, f"--map takes module:function, not {name!r}.")
    sys.path.insert(0, "")
    try:
        function: MapFunction = getattr(importlib.import_module(module), attribute)
    except Exception as error:
        raise UsageError(f"--map {name} cannot be imported: {error!r}") from None
    finally:
        sys.path.pop(0)
    return function


def _own_module(value: object) -> types.ModuleType | None:
    """The module that defines `value`, if it is the user's own rather than an installed one."""
    module = value if isinstance(value, types.ModuleType) else sys.modules.get(getattr(value, "__module__", None) or "")
    path = getattr(module, "__file__", None)
    if module is None or module.__name__.partition(".")[0] == "shardmill":
        return None
    if path is None:
        return module if module.__name__ == "__main__" else None
    return None if _is_installed(path) else module


def _is_installed(path: str) -> bool:
    return path.startswith(sysconfig.get_path("stdlib")) or bool(re.search(r"/(site|dist)-packages/", path))


def _imported_by(code: types.CodeType) -> list[types.ModuleType]:
    """The user's own modules that a function imports in its body."""
    modules = []
    for name in (step.argval for step in dis.get_instructions(code) if step.opname == "IMPORT_NAME"):
        with contextlib.suppress(Exception):  # the function will meet that failure itself, on a row
            spec = importlib.util.find_spec(name.partition(".")[0])
            if spec and not _is_installed(spec.origin or ""):
                modules.append(importlib.import_module(name))
    return modules


def _describe(value: Any, path: list[int]) -> Any:
    """What a function does, as JSON: its code and all that it refers to. Its modules are marked to travel with it."""
    if isinstance(value, str | bytes | int | float | complex | types.NoneType | types.EllipsisType):
        return repr(value)
    if id(value) in path:
        return "itself"
    describe = functools.partial(_describe, path=[*path, id(value)])
    if isinstance(value, list | tuple | dict):
        return [describe(item) for item in (value.items() if isinstance(value, dict) else value)]
    if isinstance(value, set | frozenset):
        return sorted(map(describe, value), key=str)
    if isinstance(value, types.CodeType):
        return [value.co_code.hex(), value.co_names, describe([value.co_consts, _imported_by(value)])]
    if isinstance(value, functools.partial):
        return describe([value.func, value.args, value.keywords])
    if isinstance(value, types.MethodType):
        return describe([value.__func__, value.__self__])
    if module := _own_module(value):
        if module.__name__ != "__main__":
            cloudpickle.register_pickle_by_value(module)
        return describe(_parts(value))
    if isinstance(value, types.ModuleType):
        return value.__name__
    with contextlib.suppress(Exception):  # what cannot be pickled cannot reach a worker either, which is reported then
        return xxh3_128_hexdigest(cloudpickle.dumps(value))
    return type(value).__qualname__


def _parts(value: Any) -> list[Any]:
    if isinstance(value, types.FunctionType):
        used = {name: value.__globals__[name] for name in sorted(_names(value.__code__)) if name in value.__globals__}
        defaults, closure = (value.__defaults__, value.__kwdefaults__), inspect.getclosurevars(value).nonlocals
        return [value.__code__, defaults, closure, used]
    members = dict(getattr(value, "__dict__", {}))
    if isinstance(value, types.ModuleType | type):
        own = {n: m for n, m in members.items() if not n.startswith("__") or inspect.isfunction(m)}
        return [
            {name: getattr(member, "__func__", member) for name, member in own.items()},
            getattr(value, "__bases__", ()),
        ]
    return [type(value), members, [getattr(value, slot, None) for slot in getattr(value, "__slots__", ())]]


def _names(code: types.CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, types.CodeType)))
