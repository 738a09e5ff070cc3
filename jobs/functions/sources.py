"""The source files of the user's own modules: finding them, and checking that they are what was imported.

A module is the user's own if it is neither installed nor part of Python.
"""

import ast
import contextlib
import importlib.machinery
import importlib.util
import inspect
import os
import re
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from shardmill.base.errors import require

# Each imported module's spec and source, as a job first saw them. Reloading a module gives it a new spec.
_first_seen: dict[str, tuple[object, bytes]] = {}


@dataclass(frozen=True)
class ModuleSource:
    """The source file of one of the user's modules, as the driver read it."""

    name: str
    path: str
    text: bytes
    folders: list[str] | None  # where a package's submodules lie; None for a plain module

    def parse(self) -> ast.Module:
        try:
            return ast.parse(self.text, self.path)
        except SyntaxError:  # it cannot be imported then, and so does nothing
            return ast.Module([], [])

    def compile(self) -> types.CodeType:
        return compile(self.text, self.path, "exec", dont_inherit=True)

    def imports(self) -> Iterator[str]:
        """The module's parent, and the modules that its import statements could mean, also inside a function."""
        package = self.name if self.folders else self.name.rpartition(".")[0]
        yield self.name.rpartition(".")[0]
        for node in ast.walk(self.parse()):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                members = [alias.name for alias in node.names]
                yield from modules_meant("." * node.level + (node.module or ""), members, package)


def modules_meant(module: str, members: Iterable[str], package: str | None) -> Iterator[str]:
    """The absolute names that an import could mean: `from a import b` gives `a` and `a.b`."""
    with contextlib.suppress(ImportError):  # relative, outside any package
        yield (absolute := importlib.util.resolve_name(module, package))
        yield from (f"{absolute}.{member}" for member in members if member != "*")


def own_source(name: str) -> ModuleSource | None:
    """The source of a module, found without running any code, or None if the module is not the user's own."""
    parent = name.rpartition(".")[0]
    if name in sys.modules:
        spec = getattr(sys.modules[name], "__spec__", None)
    elif not parent:
        spec = importlib.util.find_spec(name)
    elif (package := own_source(parent)) and package.folders:
        spec = importlib.machinery.PathFinder.find_spec(name.rpartition(".")[2], package.folders)
    else:
        return None
    if spec is None:
        return None
    folders = None if spec.submodule_search_locations is None else list(spec.submodule_search_locations)
    if spec.origin is None and folders and _is_own(name, f"{folders[0]}/"):  # a package with no __init__.py
        return ModuleSource(name, f"{folders[0]}/__init__.py", b"", folders)
    if spec.origin and spec.origin.endswith(".py") and _is_own(name, spec.origin) and os.path.exists(spec.origin):
        return ModuleSource(name, spec.origin, Path(spec.origin).read_bytes(), folders)
    return None


def _is_own(name: str, path: str) -> bool:
    is_installed = path.startswith(sysconfig.get_path("stdlib")) or re.search(r"/(site|dist)-packages/", path)
    return not is_installed and name.partition(".")[0] != "shardmill"


def own_sources(modules: Iterable[str]) -> dict[str, ModuleSource]:
    """The sources of the user's own modules among these, and of all such that they import, directly or not."""
    sources, waiting, seen = {}, list(modules), {"", "__main__"}
    while waiting:
        if (name := waiting.pop()) not in seen:
            seen.add(name)
            if source := own_source(name):
                sources[name] = source
                waiting += source.imports()
    return sources


def refuse_edits_since_import(source: ModuleSource) -> None:
    """Refuse a file that has changed since its import. The old code's rows would get the new code's hash."""
    if not (module := sys.modules.get(source.name)):
        return
    spec, text = _first_seen.get(source.name, (None, b""))
    require(
        text == source.text if spec is module.__spec__ else _has_the_functions_of(module, source),
        f"{source.path} has changed since it was imported, so the map function is not what its source says. "
        f"Restart Python, or call importlib.reload({source.name}).",
    )
    _first_seen[source.name] = module.__spec__, source.text


def _has_the_functions_of(module: types.ModuleType, source: ModuleSource) -> bool:
    """Whether compiling the source again gives the functions that the imported module has."""
    if type(module.__loader__) is not importlib.machinery.SourceFileLoader:  # another may rewrite the code
        return True
    try:
        written = list(nested_code(source.compile()))
    except SyntaxError:
        return False
    members = list(vars(module).values())
    members += [method for member in members if isinstance(member, type) for method in vars(member).values()]
    loaded = [getattr(inspect.unwrap(member), "__code__", None) for member in members if inspect.isfunction(member)]
    names = {code.co_qualname for code in written}  # a reload leaves behind the functions that were deleted
    return all(
        code in written for code in loaded if code and code.co_filename == source.path and code.co_qualname in names
    )


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    """A code object, and those of the functions and classes that it defines."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_code(constant)
