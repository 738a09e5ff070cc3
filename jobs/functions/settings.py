"""The module variables that a program has set before it starts a job, as in `filters.LIMIT = 5`.

A worker imports `filters` afresh, and would use the limit that the file gives. So a *setting* travels with the
function: a variable that its file sets to a literal, and that now has another value; or a configuration object, such as
a dataclass without methods. A variable that the function's own code changes, such as a cache or a model that is loaded
on first use, is no setting. Each process fills that for itself.
"""

import argparse
import ast
import dataclasses
import enum
import inspect
import os
import sys
import types
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from shardmill.jobs.functions.contents import Contents
from shardmill.jobs.functions.sources import ModuleSource

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_PLAIN_TYPES = (str, int, float, types.NoneType, list, tuple, set, frozenset, dict, os.PathLike, enum.Enum)
_MUTATING_METHODS = {"add", "append", "clear", "discard", "extend", "insert", "pop", "remove", "setdefault", "update"}


def settings_of(sources: dict[str, ModuleSource], names: set[str]) -> dict[str, dict[str, Any]]:
    """By module. `names` are those that the function is known by, or uses."""
    code = _Code(sources)
    mentioned, changed = code.reach(names)
    literals = {place: value for place, value in code.literals.items() if place not in changed}
    is_read = {name for _, name in literals} & mentioned
    found = {
        (module, name)
        for (module, name), literal in literals.items()
        if name in is_read and _differs(_variables_of(module).get(name, literal), literal)
    }
    found |= {
        (module, name)
        for module, name in code.assigned - changed
        if name in mentioned and _is_a_configuration(_variables_of(module).get(name))
    }
    # `from filters import LIMIT` makes a second variable, which may have been set in place of the first.
    for module, alias, name in code.aliases:
        originals = [place for place in literals if place[1] == name] if name in is_read else []
        if originals and alias in _variables_of(module) and (module, alias) not in changed:
            value = _variables_of(module)[alias]
            if found.intersection(originals) or all(_differs(value, literals[place]) for place in originals):
                found.add((module, alias))
    settings: dict[str, dict[str, Any]] = defaultdict(dict)
    for module, name in sorted(found):
        settings[module][name] = _variables_of(module)[name]
    return settings


def _variables_of(module: str) -> dict[str, Any]:
    return vars(sys.modules[module]) if module in sys.modules else {}


def _differs(value: object, literal: object) -> bool:
    return type(value) is not type(literal) or Contents().hash(value) != Contents().hash(literal)


def _is_a_configuration(value: object) -> bool:
    """An object that only holds plain values under names. No source tells what those were after the import."""
    has_methods = any(inspect.isfunction(m) and not n.endswith("__") for n, m in vars(type(value)).items())
    is_a_record = dataclasses.is_dataclass(type(value)) and not has_methods and not callable(value)
    if not (is_a_record or type(value) in (types.SimpleNamespace, argparse.Namespace)):
        return False
    members = getattr(value, "__dict__", {}).values()
    return all(isinstance(member, _PLAIN_TYPES) or _is_a_configuration(member) for member in members)


class _Code:
    """The top-level statements of some modules, sorted by when they run."""

    def __init__(self, sources: dict[str, ModuleSource]) -> None:
        self.literals: dict[tuple[str, str], object] = {}  # by module and variable
        self.assigned: set[tuple[str, str]] = set()  # the variables that are set to anything else
        self.aliases: list[tuple[str, str, str]] = []  # a module, its variable, and the name that it imports as that
        self._on_import: list[tuple[str, ast.AST]] = []
        self._on_use: dict[str, list[tuple[str, ast.AST]]] = defaultdict(list)  # by the name that they define
        for module, source in sources.items():
            for statement in source.parse().body:
                self._add(module, statement)

    def _add(self, module: str, statement: ast.stmt) -> None:
        match statement:
            case ast.If(test=ast.Compare(left=ast.Name("__name__"))):
                return
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                self._on_use[statement.name].append((module, statement))
                self._on_import += [(module, decorator) for decorator in statement.decorator_list]
                return
            case ast.ImportFrom(names=imported) if any(alias.name != "*" for alias in imported):
                for alias in imported:
                    self.aliases.append((module, alias.asname or alias.name, alias.name))
                    self._on_use[alias.asname or alias.name].append((module, alias))
                return
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                self.literals.pop((module, name), None)  # the last assignment counts
                try:
                    self.literals[module, name] = ast.literal_eval(value)
                except (ValueError, TypeError):
                    self.assigned.add((module, name))
                    self._on_import.append((module, value))
                return
        self._on_import.append((module, statement))

    def reach(self, names: set[str]) -> tuple[set[str], set[tuple[str, str]]]:
        """Of all the code that these names can lead to: the names that it mentions, and the variables it changes."""
        mentioned, changed = set(names), set()
        waiting = self._on_import + [each for name in names for each in self._on_use[name]]
        while waiting:
            module, node = waiting.pop()
            parts = list(ast.walk(node))
            changed |= {(module, name) for name in _changed_by(parts, is_local=isinstance(node, _DEFINITIONS))}
            for name in set(_mentioned_by(parts)) - mentioned:
                mentioned.add(name)
                waiting += self._on_use[name]
        return mentioned, changed


def _mentioned_by(nodes: Iterable[ast.AST]) -> Iterator[str]:
    for node in nodes:
        match node:
            case ast.Name(name) | ast.Attribute(attr=name) | ast.alias(name) | ast.Constant(str(name)):
                yield name


def _changed_by(nodes: Iterable[ast.AST], is_local: bool) -> Iterator[str]:
    """With `is_local`, the nodes are a function's or a class's, where a plain assignment changes no module variable."""
    for node in nodes:
        match node:
            case ast.Global(names):
                yield from names
            case ast.Name(name, ast.Store()) if not is_local:
                yield name
            case ast.Subscript(whole, ctx=ast.Store() | ast.Del()) | ast.Attribute(whole, ctx=ast.Store()):
                yield from _variable_under(whole)
            case ast.Attribute(whole, method) if method in _MUTATING_METHODS:
                yield from _variable_under(whole)


def _variable_under(node: ast.expr) -> Iterator[str]:
    """`STATE` in `STATE.models["en"]`."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    if isinstance(node, ast.Name):
        yield node.id
