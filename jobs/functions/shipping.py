"""Bringing a user's function to the workers, so that they run the code that the driver hashed.

Pickle sends a module's function by name, and a worker's disk may hold another version of that module, or none.
cloudpickle can send it by value, but then copies its globals, which may be a lock or a loaded model. So the modules'
sources travel instead, and an import hook on the worker serves them. Only what no module holds is pickled by value.
"""

import functools
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import io
import pickle
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cloudpickle

from shardmill.jobs.functions.hashing import CACHED_FUNCTION, closure_of, defining_module, importable_name
from shardmill.jobs.functions.sources import ModuleSource, own_source


@dataclass(eq=False)
class ShippedModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """In a worker, imports the user's modules from the sources that the driver read."""

    job_id: str
    sources: dict[str, ModuleSource]
    settings: dict[str, bytes]  # by module: the pickled values to give its variables once it is imported

    def install(self) -> None:
        """Put this finder first, and forget the modules of an earlier job, which a worker may have imported."""
        earlier = [finder for finder in sys.meta_path if isinstance(finder, ShippedModules)]
        if any(finder.job_id == self.job_id for finder in earlier):
            return
        for finder in (*earlier, self):
            for name in finder.sources:
                sys.modules.pop(name, None)
        sys.meta_path[:] = [self, *(finder for finder in sys.meta_path if not isinstance(finder, ShippedModules))]

    def find_spec(self, name: str, path: object, target: object = None) -> importlib.machinery.ModuleSpec | None:
        if not (source := self.sources.get(name)):
            return None
        return importlib.util.spec_from_file_location(
            name, source.path, loader=self, submodule_search_locations=source.folders
        )

    def exec_module(self, module: types.ModuleType) -> None:
        name = module.__name__
        exec(self.sources[name].compile(), vars(module))
        settings = pickle.loads(self.settings[name]) if name in self.settings else {}
        for path, value in settings.items():
            _put(module, path, value)


def _put(holder: Any, path: tuple[Any, ...], value: object) -> None:
    """Set the value at a `ValuePath` (see `reach.py`) within a module."""
    *leading, last = path
    for step in leading:
        holder = getattr(holder, step) if isinstance(step, str) else holder[step[0]]
    if not isinstance(last, str):
        holder[last[0]] = value
    elif isinstance(holder, type):
        setattr(holder, last, value)
    else:
        vars(holder)[last] = value  # also of a frozen dataclass


def pickled(value: object) -> bytes:
    """Pickle a function, or the values that it needs, for a worker."""
    if script := sys.modules.get("__mp_main__"):  # as a script is named in a process that `multiprocessing` has spawned
        cloudpickle.register_pickle_by_value(script)
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends a lambda or an inner function without a copy of its globals, so that it shares its module's on a worker."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CACHED_FUNCTION) and not importable_name(value):
            return _cached, (value.__wrapped__, value.cache_parameters())
        is_unnamed = isinstance(value, types.FunctionType) and not importable_name(value)
        if not (is_unnamed and (module := defining_module(value)) and own_source(module)):
            return super().reducer_override(value)
        attributes = {name: getattr(value, name) for name in ("__defaults__", "__kwdefaults__", "__dict__")}
        return _new_function, (module, value.__code__), (attributes, closure_of(value)), None, None, _fill_function


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _new_function(module: str, code: types.CodeType) -> types.FunctionType:
    cells = tuple(types.CellType() for _ in code.co_freevars)
    return types.FunctionType(code, vars(importlib.import_module(module)), closure=cells)


def _fill_function(function: types.FunctionType, state: tuple[dict[str, Any], dict[int, Any]]) -> None:
    """Set a function's attributes and closure. This follows its creation, since a closure may hold its own function."""
    attributes, closure = state
    for name, value in attributes.items():
        setattr(function, name, value)
    for number, cell in enumerate(function.__closure__ or ()):
        if number in closure:
            cell.cell_contents = closure[number]
