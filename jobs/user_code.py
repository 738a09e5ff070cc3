"""A user's function: knowing whether it has changed, and bringing it to the workers.

Two things make up its identity. One is the source of the user's own modules that it could run: the one that defines
it, and all that these import, at the top or inside a function. The other is what the function holds in memory: its
code, defaults and closure, and the globals that it names, since a notebook has no source file and a program can set a
module's values after importing it. Installed packages, and files that the function reads, are no part of it.

The same sources travel with the function, so a worker runs the code that was hashed, whatever its own disk holds.
"""

import contextlib
import dis
import functools
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import inspect
import os
import pickle
import re
import sys
import sysconfig
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
from xxhash import xxh3_128_hexdigest

from shardmill.formats.digest import hash_json
from shardmill.formats.errors import UsageError, require
from shardmill.formats.faults import raise_if_machine_fault

_PLAIN_VALUES = (str, bytes, int, float, complex, types.NoneType, types.EllipsisType)
_EMPTY_CELL = types.CellType()  # of a variable that has no value yet


@dataclass(frozen=True)
class ModuleSource:
    path: str
    text: bytes
    folders: list[str] | None  # a package's


class UserFunction:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        reach = _Reach()
        held = reach.describe(function)
        self._sources = _with_all_they_import(reach.modules)
        hashes = {name: xxh3_128_hexdigest(source.text) for name, source in self._sources.items()}
        self.identity = hash_json([held, hashes])
        self._held_modules = reach.held_modules

    def __call__(self, row: dict[str, Any]) -> Any:
        return self._function(row)

    def __getstate__(self) -> tuple[dict[str, ModuleSource], bytes]:
        """The user's modules go by value, so that workers see the values that the driver has."""
        registered = cloudpickle.list_registry_pickle_by_value()
        modules = [sys.modules[name] for name in self._held_modules - registered if name in sys.modules]
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        try:
            return self._sources, cloudpickle.dumps(self._function)
        finally:
            for module in modules:
                cloudpickle.unregister_pickle_by_value(module)

    def __setstate__(self, state: tuple[dict[str, ModuleSource], bytes]) -> None:
        self._sources, function = state
        _ShippedModules(self._sources).install()
        self._function = pickle.loads(function)


@contextlib.contextmanager
def function_given(name: str | Callable[..., Any] | None) -> Iterator[Callable[..., Any] | None]:
    """As it is, or by `module:function`. The current folder then stays importable, for the imports in its body."""
    if not isinstance(name, str):
        yield name
        return
    module, _, attribute = name.partition(":")
    require(module and attribute, f"--map takes module:function, not {name!r}.")
    sys.path.insert(0, here := os.getcwd())
    try:
        try:
            function = getattr(importlib.import_module(module), attribute)
        except Exception as error:
            raise UsageError(f"--map {name} cannot be imported: {error!r}") from None
        require(callable(function), f"--map {name} is {function!r:.60}, not a function.")
        yield function
    finally:
        sys.path.remove(here)


class _Reach:
    """Describes what a function holds, as JSON, and notes the user's modules that it meets on the way."""

    def __init__(self) -> None:
        self.modules: set[str] = set()
        self.held_modules: set[str] = set()  # those of them whose objects it refers to
        self._path: list[int] = []

    def describe(self, value: Any, names: frozenset[str] = frozenset()) -> Any:
        """`names` are those that the code at hand uses. Of a module, only they matter."""
        if isinstance(value, _PLAIN_VALUES):
            return repr(value)
        if id(value) in self._path:
            return "itself"
        self._path.append(id(value))
        try:
            parts = self._parts(value, names)
            if parts is None:
                return _describe_installed(value)
            described = [self.describe(part, names) for part in parts]
            if isinstance(value, types.FunctionType):
                described.append(self._describe_surroundings(value))
            return sorted(described, key=str) if isinstance(value, set | frozenset) else described
        finally:
            self._path.pop()

    def _parts(self, value: Any, names: frozenset[str]) -> list[Any] | None:
        """What a value is made of, or None if it belongs to an installed package."""
        if isinstance(value, dict):
            return list(value.items())
        if isinstance(value, list | tuple | set | frozenset):
            return list(value)
        if isinstance(value, types.CodeType):
            return [value.co_code, value.co_names, value.co_consts]
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, types.MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, staticmethod | classmethod | property):
            return [getattr(value, "__func__", None), getattr(value, "fget", None)]
        if not self._note_owner(value):
            return None
        if isinstance(value, types.FunctionType):
            return [value.__code__, value.__defaults__, value.__kwdefaults__]
        members = dict(getattr(value, "__dict__", {}))
        if isinstance(value, types.ModuleType):
            return [{name: members[name] for name in sorted(names) if name in members}]
        if isinstance(value, type):
            own = {name: m for name, m in members.items() if not name.startswith("__") or inspect.isfunction(m)}
            return [own, value.__bases__]
        return [type(value), members, [getattr(value, slot, None) for slot in getattr(value, "__slots__", ())]]

    def _describe_surroundings(self, function: types.FunctionType) -> Any:
        """Its closure, the globals that it names, and the user's modules that its body imports."""
        names = frozenset(name for code in _nested(function.__code__) for name in code.co_names)
        used = {name: function.__globals__[name] for name in sorted(names) if name in function.__globals__}
        closure = [cell.cell_contents for cell in function.__closure__ or () if cell != _EMPTY_CELL]
        described = [self.describe([closure, used], names)]
        held_before = set(self.held_modules)
        for name in sorted(set(_imports_in(function.__code__, function.__globals__.get("__package__")))):
            if _find_own(name):
                self.modules.add(name)
                with contextlib.suppress(ImportError):  # the function will meet that itself, and may expect it
                    described.append(self.describe(importlib.import_module(name), names))
        self.held_modules = held_before  # a worker imports these anew
        return described

    def _note_owner(self, value: object) -> bool:
        """Whether the user's own code defines this value."""
        name = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", None)
        if name == "__main__":  # a script is also the trainer, so only what the function reaches in it counts
            return True
        path = getattr(sys.modules.get(name or ""), "__file__", None)
        if not (name and path and _is_own(name, path)):
            return False
        self.modules.add(name)
        self.held_modules.add(name)
        return True


def _describe_installed(value: object) -> str:
    if isinstance(value, types.ModuleType):
        return value.__name__
    try:
        return xxh3_128_hexdigest(cloudpickle.dumps(value))
    except Exception as error:  # what cannot be pickled cannot reach a worker either, which is reported then
        raise_if_machine_fault(error)
        return type(value).__qualname__


def _is_own(name: str, path: str) -> bool:
    is_installed = path.startswith(sysconfig.get_path("stdlib")) or re.search(r"/(site|dist)-packages/", path)
    return not is_installed and name.partition(".")[0] != "shardmill"


def _find_own(name: str) -> ModuleSource | None:
    """The source of one of the user's modules, found without running any."""
    parent = name.rpartition(".")[0]
    if name in sys.modules:
        spec = getattr(sys.modules[name], "__spec__", None)
    elif not parent:
        spec = importlib.util.find_spec(name)
    elif (package := _find_own(parent)) and package.folders:
        spec = importlib.machinery.PathFinder.find_spec(name.rpartition(".")[2], package.folders)
    else:
        return None
    if spec is None:
        return None
    folders = None if spec.submodule_search_locations is None else list(spec.submodule_search_locations)
    if spec.origin is None and folders and _is_own(name, f"{folders[0]}/"):  # a package with no __init__.py
        return ModuleSource(f"{folders[0]}/__init__.py", b"", folders)
    if spec.origin and spec.origin.endswith(".py") and _is_own(name, spec.origin) and os.path.exists(spec.origin):
        return ModuleSource(spec.origin, Path(spec.origin).read_bytes(), folders)
    return None


def _with_all_they_import(modules: set[str]) -> dict[str, ModuleSource]:
    sources, waiting, seen = {}, list(modules), {"", "__main__"}
    while waiting:
        name = waiting.pop()
        if name in seen:
            continue
        seen.add(name)
        if source := _find_own(name):
            sources[name] = source
            parent = name.rpartition(".")[0]
            waiting.append(parent)
            with contextlib.suppress(SyntaxError):  # it cannot be imported then, and so imports nothing
                code = compile(source.text, source.path, "exec", dont_inherit=True)
                waiting += _imports_in(code, name if source.folders else parent)
    return sources


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _imports_in(code: types.CodeType, package: str | None) -> Iterator[str]:
    """All that its import statements could mean: `from a import b` gives `a` and `a.b`."""
    for part in _nested(code):
        steps = [step for step in dis.get_instructions(part) if step.opname != "EXTENDED_ARG"]
        for dots, members, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                with contextlib.suppress(ImportError):  # relative, outside any package
                    module = importlib.util.resolve_name("." * dots.argval + step.argval, package)
                    yield from (module, module.partition(".")[0])
                    yield from (f"{module}.{member}" for member in members.argval or () if member != "*")


class _ShippedModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """In a worker, imports the user's modules from the sources that the driver read."""

    def __init__(self, sources: dict[str, ModuleSource]) -> None:
        self._sources = sources

    def install(self) -> None:
        """A worker outlives a job, so it may have imported an earlier job's version."""
        earlier = [finder for finder in sys.meta_path if isinstance(finder, _ShippedModules)]
        for finder in (*earlier, self):
            for name in finder._sources:
                sys.modules.pop(name, None)
        sys.meta_path[:] = [self, *(finder for finder in sys.meta_path if finder not in earlier)]

    def find_spec(self, name: str, path: object, target: object = None) -> importlib.machinery.ModuleSpec | None:
        if not (source := self._sources.get(name)):
            return None
        return importlib.util.spec_from_file_location(
            name, source.path, loader=self, submodule_search_locations=source.folders
        )

    def exec_module(self, module: types.ModuleType) -> None:
        source = self._sources[module.__name__]
        exec(compile(source.text, source.path, "exec", dont_inherit=True), vars(module))
