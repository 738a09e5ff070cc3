"""The module variables that a program has set before it starts a job, as in `filters.LIMIT = 5`.

A worker imports `filters` afresh, and would use the limit that the file gives. So a *setting* travels with the
function. It is a variable or a class attribute that its file sets to a constant, and that now has another value; a
function that has been replaced; or a configuration object, such as a dataclass without methods. A variable that the
function's own code changes, such as a cache or a model that is loaded on first use, is no setting. Each process fills
that for itself.
"""

import argparse
import ast
import dataclasses
import enum
import inspect
import os
import re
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
# What a constant may be made with, as in `re.compile("a|b")` or `set("a b".split())`.
_PURE = {each.__name__: each for each in (dict, float, frozenset, int, list, range, re, set, tuple)}


@dataclasses.dataclass(frozen=True)
class _Definition:
    """Stands for the value that a `def` gives its name."""

    path: str
    name: str


def settings_of(sources: dict[str, ModuleSource], names: set[str]) -> dict[str, dict[str, Any]]:
    """By module. `names` are those that the function is known by, or uses."""
    code = _Code(sources)
    mentioned, changed = code.reach(names)
    constants = {
        (module, name): value
        for (module, name), value in code.constants.items()
        if changed.isdisjoint({(module, name), (module, f".{name.partition('.')[2]}")})
    }
    is_read = {name for _, name in constants if name.rpartition(".")[2] in mentioned}
    found = {
        (module, name)
        for (module, name), constant in constants.items()
        if name in is_read and _differs(_value_of(module, name, constant), constant)
    }
    found |= {
        (module, name)
        for module, name in code.assigned - changed
        if name in mentioned and _is_a_configuration(_variables_of(module).get(name))
    }
    # `from filters import LIMIT` makes a second variable, which may have been set in place of the first.
    for module, alias, name in code.aliases:
        originals = [place for place in constants if place[1] == name] if name in is_read else []
        if originals and alias in _variables_of(module) and (module, alias) not in changed:
            value = _variables_of(module)[alias]
            if found.intersection(originals) or all(_differs(value, constants[place]) for place in originals):
                found.add((module, alias))
    settings: dict[str, dict[str, Any]] = defaultdict(dict)
    for module, name in sorted(found):
        settings[module][name] = _value_of(module, name)
    return settings


def _variables_of(module: str) -> dict[str, Any]:
    return vars(sys.modules[module]) if module in sys.modules else {}


def _value_of(module: str, name: str, default: object = None) -> Any:
    """Of a variable, or of `Class.attribute` unless the class has made something else of that, as an enum does."""
    variable, _, attribute = name.partition(".")
    if not attribute:
        return _variables_of(module).get(variable, default)
    value = getattr(_variables_of(module).get(variable), "__dict__", {}).get(attribute, default)
    return value if isinstance(value, (*_PLAIN_TYPES, re.Pattern)) and not isinstance(value, enum.Enum) else default


def _differs(value: object, constant: object) -> bool:
    if isinstance(constant, _Definition) and value is not constant:
        code = value.__code__ if inspect.isfunction(value) else None
        return code is None or _Definition(code.co_filename, code.co_qualname) != constant
    return type(value) is not type(constant) or Contents().hash(value) != Contents().hash(constant)


def _constant(node: ast.expr, variables: dict[str, Any]) -> object:
    """The value of an expression that is the same in every process. Raises `ValueError` for any other."""
    names = {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}
    is_pure = all(name in _PURE and variables.get(name, _PURE[name]) is _PURE[name] for name in names)
    if not is_pure or any(isinstance(part, ast.Lambda | ast.GeneratorExp) for part in ast.walk(node)):
        raise ValueError
    return eval(compile(ast.Expression(node), "<constant>", "eval"), dict(_PURE))  # as the import has done already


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
        self.constants: dict[tuple[str, str], object] = {}  # by module, and variable or `Class.attribute`
        self.assigned: set[tuple[str, str]] = set()  # the variables that are set to anything else
        self.aliases: list[tuple[str, str, str]] = []  # a module, its variable, and the name that it imports as that
        self._on_import: list[tuple[str, ast.AST]] = []
        self._on_use: dict[str, list[tuple[str, ast.AST]]] = defaultdict(list)  # by the name that they define
        for source in sources.values():
            for statement in source.parse().body:
                self._add(source, statement)

    def _add(self, source: ModuleSource, statement: ast.stmt) -> None:
        module = source.name
        match statement:
            case ast.If(test=ast.Compare(left=ast.Name("__name__"))):
                return
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                self._on_use[statement.name].append((module, statement))
                self._on_import += [(module, decorator) for decorator in statement.decorator_list]
                self._add_definition(source, statement)
                return
            case ast.ImportFrom(names=imported) if any(alias.name != "*" for alias in imported):
                for alias in imported:
                    self.aliases.append((module, alias.asname or alias.name, alias.name))
                    self._on_use[alias.asname or alias.name].append((module, alias))
                return
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                if not self._add_constant(module, name, value):
                    self.assigned.add((module, name))
                    self._on_import.append((module, value))
                return
        self._on_import.append((module, statement))

    def _add_definition(
        self, source: ModuleSource, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
    ) -> None:
        self.constants.pop((source.name, node.name), None)
        if not isinstance(node, ast.ClassDef):
            if not node.decorator_list:
                self.constants[source.name, node.name] = _Definition(source.path, node.name)
            return
        for statement in node.body:
            match statement:
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                    self._add_constant(source.name, f"{node.name}.{name}", value)

    def _add_constant(self, module: str, name: str, value: ast.expr) -> bool:
        self.constants.pop((module, name), None)  # the last assignment counts
        try:
            self.constants[module, name] = _constant(value, _variables_of(module))
        except (ValueError, TypeError):
            return False
        return True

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
            case ast.Subscript(ctx=ast.Store() | ast.Del()) | ast.Attribute(ctx=ast.Store()):
                yield from _names_along(node)
            case ast.Attribute(whole, method) if method in _MUTATING_METHODS:
                yield from _names_along(whole)


def _names_along(node: ast.expr) -> Iterator[str]:
    """`.models` and `STATE` in `STATE.models["en"]`."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        if isinstance(node, ast.Attribute):
            yield f".{node.attr}"
        node = node.value
    if isinstance(node, ast.Name):
        yield node.id
