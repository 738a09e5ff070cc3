"""Static analysis of the user's modules: which variables a function could read, and which it could change.

`settings.py` sends a module's variables to the workers, but must leave out those that the function never reads or
changes itself, such as a cache. Running the function would show that for one row only, so the syntax trees are read
instead.

The analysis goes by names alone, and so errs towards too much. Code is *reachable* if reachable code mentions its name.
Whatever runs on import is reachable too, since it can register callbacks.
"""

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from shardmill.jobs.functions.sources import ModuleSource

# The way from a module to a value, with each key in a tuple of its own: `CONFIG.limits["en"]` is
# ("CONFIG", "limits", ("en",)).
ValuePath = tuple[str | tuple[object], ...]
Function = ast.FunctionDef | ast.AsyncFunctionDef
_MUTATING_METHODS = {"add", "append", "clear", "discard", "extend", "insert", "pop", "remove", "setdefault", "update"}
_CONSTRUCTORS = ("__init__", "__post_init__")


@dataclass
class Reach:
    """What the code that is reachable from some names mentions, and the values that it assigns or mutates."""

    mentioned: set[str]  # every name, attribute and string
    changed: set[ValuePath] = field(default_factory=set)  # a path through `self` begins with the class's name


class ModuleAnalysis:
    """The top-level statements of some modules, sorted into definitions, assignments and what runs on import."""

    def __init__(self, sources: Iterable[ModuleSource]) -> None:
        self.expressions: dict[tuple[str, str], ast.expr] = {}  # by module and variable: the last one assigned to it
        self.assignments: list[tuple[str, str, ast.expr]] = []  # all of them, in order, also those within statements
        self.functions: set[tuple[str, str]] = set()  # by module and name: those without a decorator
        self.bound_again: set[str] = set()  # the names that other statements bind on import, as in a `try`
        self._on_import: list[ast.AST] = []
        self._set_up_calls: list[ast.AST] = []  # statements such as `setup(0)`, whose work is done after the import
        self._definitions: dict[str, list[ast.AST]] = defaultdict(list)
        self._module_names: set[str] = set()
        for source in sources:
            self._module_names.update(source.name.split("."))
            for statement in source.parse().body:
                self._add(source.name, statement)
                if not isinstance(statement, Function | ast.ClassDef):
                    self.assignments += [(source.name, *each) for each in _assignments_in(statement)]

    def _add(self, module: str, statement: ast.stmt) -> None:
        match statement:
            case ast.If(test=ast.Compare(left=ast.Name("__name__"))):
                pass
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                self._definitions[name].append(statement)
                self._on_import += statement.decorator_list
                if not (statement.decorator_list or isinstance(statement, ast.ClassDef)):
                    self.functions.add((module, name))
            case ast.ImportFrom(names=aliases):
                for alias in aliases:
                    self._definitions[alias.asname or alias.name].append(alias)
            case ast.Expr(ast.Call(ast.Name(), arguments, keywords)):
                self._set_up_calls.append(statement)
                self._on_import += [*arguments, *keywords]
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                self.expressions[module, name] = value
                self.functions.discard((module, name))
                self._on_import.append(value)
            case _:
                self._on_import.append(statement)
                stored = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
                self.bound_again.update(node.id for node in stored if isinstance(node.ctx, ast.Store))

    def reach(self, names: set[str], with_set_up: bool = False) -> Reach:
        """Follow the code that these names define. `with_set_up` adds what a module calls only to set itself up."""
        found = Reach(set(names))
        waiting = [*self._on_import, *self._set_up_calls * with_set_up]
        waiting += [node for name in names for node in self._definitions[name]]
        while waiting:
            node = waiting.pop()
            found.changed.update(self._changed_in(node, of_set_up=with_set_up))
            for name in mentioned_in(node) - found.mentioned:
                found.mentioned.add(name)
                waiting += self._definitions[name]
        return found

    def _changed_in(self, definition: ast.AST, of_set_up: bool) -> Iterator[ValuePath]:
        """The values that a definition's code changes.

        A constructor changes nothing that exists already. A function that only stores its argument in a global is a
        setter, so it counts only `of_set_up`.
        """
        for function in ast.walk(definition):
            if not isinstance(function, Function | ast.Lambda) or getattr(function, "name", "") in _CONSTRUCTORS:
                continue
            parameters = [each.arg for each in ast.walk(function.args) if isinstance(each, ast.arg)]
            yield from ((name,) for name in _globals_assigned_in(function, unless_from=[] if of_set_up else parameters))
            for first, *rest in _mutated_in(function):
                if isinstance(definition, ast.ClassDef) and first in parameters[:1]:
                    yield definition.name, *rest
                elif first in self._module_names and rest:
                    yield from ((first, *rest), tuple(rest))
                elif first not in parameters:
                    yield first, *rest


def mentioned_in(tree: ast.AST) -> set[str]:
    """Every name, attribute and string in a syntax tree."""
    names = set()
    for node in ast.walk(tree):
        match node:
            case ast.Name(name) | ast.Attribute(attr=name) | ast.alias(name) | ast.Constant(str(name)):
                names.add(name)
    return names


def _assignments_in(statement: ast.stmt) -> Iterator[tuple[str, ast.expr]]:
    """Each variable that is assigned, with the expression that its value comes from."""
    for node in ast.walk(statement):
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            names = (part for target in targets for part in ast.walk(target) if isinstance(part, ast.Name))
            yield from ((name.id, node.value) for name in names if isinstance(name.ctx, ast.Store))


def _globals_assigned_in(function: ast.AST, unless_from: list[str]) -> set[str]:
    """The globals that a function assigns, except by copying one of the variables `unless_from`."""
    declared, stores, copies = set(), set(), set()
    for node in ast.walk(function):
        match node:
            case ast.Global(names):
                declared.update(names)
            case ast.Assign([ast.Name() as target], ast.Name(source)) if source in unless_from:
                copies.add(target)
            case ast.Name(ctx=ast.Store() | ast.Del()):
                stores.add(node)
    return declared & {node.id for node in stores - copies}


def _mutated_in(function: ast.AST) -> Iterator[ValuePath]:
    """The values that a function changes in place: by item, by attribute, or by a method such as `append`."""
    for node in ast.walk(function):
        match node:
            case ast.Subscript(ctx=ast.Store() | ast.Del()) | ast.Attribute(ctx=ast.Store() | ast.Del()):
                path = _path_of(node)
            case ast.Call(ast.Attribute(whole, method)) if method in _MUTATING_METHODS:
                path = _path_of(whole)
            case _:
                continue
        if path:
            yield path


def _path_of(node: ast.expr) -> ValuePath:
    """The path of an expression, as far as it is constant: for `STATE.models[language]`, that of `STATE.models`."""
    steps: ValuePath = ()
    while isinstance(node, ast.Attribute | ast.Subscript):
        if isinstance(node, ast.Attribute):
            steps = (node.attr, *steps)
        else:
            steps = ((node.slice.value,), *steps) if isinstance(node.slice, ast.Constant) else ()
        node = node.value
    return (node.id, *steps) if isinstance(node, ast.Name) else ()
