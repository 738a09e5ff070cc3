"""Hashing what a function holds in memory, which no source file tells.

A resumed job must know whether its function has changed. A hash of the function's pickle will not do, since a pickle
differs between runs of one program, as in the order of a set. So values are hashed by their structure.

Whatever can be imported counts by its name alone, since its source files are hashed apart. What is left is a partial's
arguments, a closure, the state of a callable object, and the code of a script or a notebook. A script is often the
trainer too, and a notebook has no file, so of those only the bytecode and the values that the function uses count.
"""

import contextlib
import copyreg
import dis
import functools
import inspect
import sys
import types
from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from dataclasses import dataclass
from typing import Any

import cloudpickle
from xxhash import xxh3_128_hexdigest

from shardmill.base.faults import raise_if_machine_fault
from shardmill.jobs.functions.sources import modules_meant, nested_code

_PLAIN_TYPES = (str, int, bool, float, complex, types.NoneType, types.EllipsisType)
CACHED_FUNCTION = type(functools.cache(len))
_PROTOCOL = 4


@dataclass(frozen=True)
class NamedFunction:
    """The callable that `module:name` stands for. It pickles as that name, so each process imports its own."""

    module: str
    name: str
    function: Callable[..., Any]

    def __call__(self, row: dict[str, Any]) -> Any:
        return self.function(row)

    def __reduce__(self) -> tuple[object, ...]:
        return getattr, (sys.modules[self.module], self.name)


def is_importable(module: object) -> bool:
    """Whether a worker can import this module: not a script, nor one that cloudpickle is told to send by value."""
    by_value = ("__main__", "__mp_main__", *cloudpickle.list_registry_pickle_by_value())
    return module in sys.modules and not any(f"{module}.".startswith(f"{name}.") for name in by_value)


class ValueHasher:
    """Hashes values so that another run of the same program gets the same hash, and records the modules they need."""

    def __init__(self) -> None:
        self.modules: set[str] = set()  # the importable modules that the hashed values need
        self.names: set[str] = set()  # the names that they may use in those modules
        self._hashes: dict[int, tuple[object, str]] = {}  # by id, with the value so that its id stays taken

    def hash(self, value: Any) -> str:
        if type(value) in _PLAIN_TYPES:
            return repr(value)
        if type(value) in (bytes, bytearray):
            return xxh3_128_hexdigest(value)
        if id(value) not in self._hashes:
            self._hashes[id(value)] = value, "itself"
            hashes = list(map(self.hash, self._parts(value)))
            described = [type(value).__name__, sorted(hashes) if isinstance(value, set | frozenset) else hashes]
            self._hashes[id(value)] = value, xxh3_128_hexdigest(ascii(described).encode())
        return self._hashes[id(value)][1]

    def hash_callable(self, function: Callable[..., Any]) -> str:
        """Hash a callable. A module's function has the same hash whether it is given itself or as `module:name`."""
        name = (function.module, function.name) if isinstance(function, NamedFunction) else importable_name(function)
        return self.hash(self._by_name(*name) if name else function)

    def _by_name(self, module: str, name: str) -> list[str]:
        """What stands for an importable value in a hash. This also records that its module is needed."""
        self.modules.add(module)
        self.names.update(name.split("."))
        return [module, name]

    def _parts(self, value: Any) -> Iterable[Any]:
        """The values whose hashes make up the hash of this one."""
        if type(value) in (list, tuple) or isinstance(value, set | frozenset):
            return list(value)
        if type(value) is dict:
            return [*value, *value.values()]
        if name := importable_name(value):
            return self._by_name(*name)
        match value:
            case types.ModuleType() if is_importable(value.__name__):
                return self._by_name(value.__name__, "")
            case types.ModuleType():
                return [{name: member for name, member in vars(value).items() if not name.startswith("__")}]
            case types.FunctionType():
                return self._parts_of_function(value)
            case types.CodeType():
                return [value.co_code, value.co_names, value.co_consts]
            case types.MethodType():
                return [value.__func__, value.__self__]
            case staticmethod() | classmethod() | CACHED_FUNCTION():
                return [value.__wrapped__]
            case property():
                return [value.fget]
            case type():
                members = vars(value).items()
                return [{n: m for n, m in members if not n.startswith("__") or inspect.isfunction(m)}, value.__bases__]
        return _parts_as_pickled(value)

    def _parts_of_function(self, function: types.FunctionType) -> list[Any]:
        names = sorted({name for code in nested_code(function.__code__) for name in code.co_names})
        self.names.update(names)
        parts = [function.__code__, function.__defaults__, function.__kwdefaults__, closure_of(function)]
        if module := defining_module(function):
            return [*parts, self._by_name(module, "")]
        self.modules.update(_imports_in(function))
        return [*parts, {name: function.__globals__[name] for name in names if name in function.__globals__}]


def importable_name(value: Any) -> tuple[str, str] | None:
    """The module and the name by which another process finds a function or a class."""
    if not callable(value):
        return None
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    if not (isinstance(module, str) and isinstance(name, str) and is_importable(module)):
        return None
    found: Any = sys.modules[module]
    for part in name.split("."):
        found = getattr(found, part, None)
    return (module, name) if found is value else None


def defining_module(function: types.FunctionType) -> str | None:
    """The importable module whose variables are a function's globals."""
    name = function.__globals__.get("__name__", "")
    return name if is_importable(name) and vars(sys.modules[name]) is function.__globals__ else None


def closure_of(function: types.FunctionType) -> dict[int, Any]:
    """The values in a function's closure, by the index of their cell."""
    values = {}
    for number, cell in enumerate(function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # the variable has no value yet
            values[number] = cell.cell_contents
    return values


def _imports_in(function: types.FunctionType) -> Iterator[str]:
    """The modules that a function's body imports, from its bytecode, since a notebook has no source file."""
    for code in nested_code(function.__code__):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for dots, members, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                module = "." * dots.argval + step.argval
                yield from modules_meant(module, members.argval or (), function.__globals__.get("__package__"))


def _parts_as_pickled(value: Any) -> list[Any]:
    """The values that pickle would store for an object, or its nearest likeness where it cannot be pickled."""
    try:
        reduce = copyreg.dispatch_table.get(type(value))
        reduced: Any = reduce(value) if reduce else value.__reduce_ex__(_PROTOCOL)
        if isinstance(reduced, str):  # it is a module's variable, which pickle would look up by this name
            return [reduced, getattr(value, "__wrapped__", None)]
        return [list(part) if isinstance(part, Iterator) else part for part in reduced]
    except Exception as error:  # such as a lock. It cannot reach a worker either, which is reported then
        raise_if_machine_fault(error)
    if isinstance(value, Mapping):
        return [dict(value)]
    if isinstance(value, KeysView | ValuesView | ItemsView):
        return list(value)
    return [type(value), getattr(value, "__dict__", None)]
