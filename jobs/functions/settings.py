"""The values in a function's modules that a worker's own import might not give.

A program may run `filters.LIMIT = 5` before it starts a job, and a module may read its limit from a file or from the
environment. A worker that only imported `filters` would then give other rows, and no source file would show the change.
So *settings* travel with the function and are part of its hash. They are:

- the plain data that its code mentions, in a variable or within a class or an object of the user's own;
- an object that the program has put in place of a literal or a function.

Each process keeps its own of all else: locks, clients and models, whatever the function's code itself changes, such as
a cache, and what is taken from the process, such as the time.
"""

import argparse
import ast
import dataclasses
import datetime
import enum
import inspect
import os
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

from shardmill.jobs.functions.reach import ModuleAnalysis, ValuePath, mentioned_in
from shardmill.jobs.functions.sources import ModuleSource

_SCALARS = (str, bytes, int, float, types.NoneType, os.PathLike, enum.Enum, re.Pattern, datetime.date, range)
_COLLECTIONS = (list, tuple, set, frozenset)
# An expression with one of these has another value in each process, or on each machine.
_PROCESS_SPECIFIC_NAMES = {
    *("__file__", "getpid", "getppid", "getcwd", "cwd", "cpu_count", "gethostname", "uname", "cuda", "id"),
    *("time", "monotonic", "perf_counter", "now", "today", "random", "urandom", "uuid1", "uuid4", "mkdtemp"),
}
_MAX_DEPTH = 20


def settings_of(sources: dict[str, ModuleSource], names: set[str]) -> dict[str, dict[ValuePath, Any]]:
    """The settings in each module, by path. `names` are those that the function is known by, or uses."""
    finder = _SettingsFinder(sources, names)
    found = {module: dict(finder.settings_in(source)) for module, source in sources.items() if module in sys.modules}
    return {module: settings for module, settings in found.items() if settings}


class _SettingsFinder:
    """Finds the settings among the current values of the variables in the user's modules."""

    def __init__(self, sources: dict[str, ModuleSource], names: set[str]) -> None:
        self._modules, self._analysis = sources.keys(), ModuleAnalysis(sources.values())
        self._changed = self._analysis.reach(names).changed
        self._partly_changed = {path[:length] for path in self._changed for length in range(1, len(path))}
        self._with_set_up = self._analysis.reach(names, with_set_up=True)
        self._process_specific = self._process_specific_variables()

    def settings_in(self, source: ModuleSource) -> Iterator[tuple[ValuePath, Any]]:
        variables = vars(sys.modules[source.name])
        for name in sorted(self._with_set_up.mentioned.intersection(variables) - self._process_specific):
            if name.startswith("__"):
                continue
            if self._was_replaced(source, name, variables[name]):
                yield (name,), variables[name]
            else:
                yield from self._plain_data_in(variables[name], (name,), [(name,)])

    def _process_specific_variables(self) -> set[str]:
        """The variables that are computed from the process, such as its id, and the scalars computed from those."""
        found: set[str] = set()
        for module, name, expression in self._analysis.assignments:
            named = {node.id for node in ast.walk(expression) if isinstance(node, ast.Name)}
            named |= {node.attr for node in ast.walk(expression) if isinstance(node, ast.Attribute)}
            is_scalar = isinstance(getattr(sys.modules.get(module), name, None), _SCALARS)
            if named & _PROCESS_SPECIFIC_NAMES or (is_scalar and mentioned_in(expression) & found):
                found.add(name)
        return found

    def _was_replaced(self, source: ModuleSource, name: str, value: object) -> bool:
        """Whether the program has set a variable for which the file has a function, or a literal such as None."""
        if (name,) in self._with_set_up.changed or name in self._analysis.bound_again:
            return False
        if (source.name, name) in self._analysis.functions:
            code = value.__code__ if inspect.isfunction(value) else None
            return code is None or (code.co_filename, code.co_qualname) != (source.path, name)
        return (
            _is_a_literal(self._analysis.expressions.get((source.name, name))) and (name,) not in self._partly_changed
        )

    def _plain_data_in(self, value: Any, path: ValuePath, aliases: list[ValuePath]) -> Iterator[tuple[ValuePath, Any]]:
        """The settings within a value. `aliases` are the paths by which code could change it, also through `self`."""
        if len(path) > _MAX_DEPTH or not self._changed.isdisjoint(aliases):
            return
        if self._partly_changed.isdisjoint(aliases) and self._is_plain(value):
            yield path, value
            return
        parts: dict[Any, Any] = {}
        if type(value) is dict and not self._partly_changed.isdisjoint(aliases):
            parts = {(key,): part for key, part in value.items() if isinstance(key, _SCALARS)}
        elif self._has_own_attributes(value):
            mentioned = sorted(self._with_set_up.mentioned.intersection(vars(value)))
            parts = {name: vars(value)[name] for name in mentioned if not name.startswith("__")}
            aliases = [*aliases, *self._class_names_of(value)]
        for step, part in parts.items():
            yield from self._plain_data_in(part, (*path, step), [(*alias, step) for alias in aliases])

    def _is_plain(self, value: Any, depth: int = 0) -> bool:
        """Whether a value is data that none of its methods changes. It may hold functions, as a list of rules does."""
        if isinstance(value, _SCALARS) or (depth and inspect.isfunction(value) and not value.__closure__):
            return True
        if isinstance(value, dict):
            parts = [*value, *value.values()]
        elif isinstance(value, _COLLECTIONS):
            parts = list(value)
        elif isinstance(value, type) or not self._has_own_attributes(value):
            return False
        elif self._partly_changed.isdisjoint(self._class_names_of(value)):
            parts = list(vars(value).values())
        else:
            return False
        return depth < _MAX_DEPTH and all(self._is_plain(part, depth + 1) for part in parts)

    def _has_own_attributes(self, value: object) -> bool:
        """Whether a value is a class of the user's, an instance of one, or a record such as a dataclass."""
        kind = value if isinstance(value, type) else type(value)
        is_a_record = dataclasses.is_dataclass(kind) or kind in (types.SimpleNamespace, argparse.Namespace)
        is_own = kind.__module__ in self._modules or (is_a_record and kind is not value)
        return is_own and hasattr(value, "__dict__") and not issubclass(kind, enum.Enum)

    @staticmethod
    def _class_names_of(value: object) -> list[ValuePath]:
        """The paths under which a change through `self` is recorded for a class or its instance."""
        return [(kind.__name__,) for kind in (value if isinstance(value, type) else type(value)).__mro__]


def _is_a_literal(expression: ast.expr | None) -> bool:
    try:
        ast.literal_eval(expression)  # type: ignore[arg-type]
    except (ValueError, TypeError):
        return False
    return True
