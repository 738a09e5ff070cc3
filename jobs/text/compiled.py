"""Loops that numba compiles, for work on each byte or word of a corpus, and the cache of their machine code.

numba takes 60 MB and a quarter of a second to import, so it waits for the first call. A driver often makes none.

numba's own cache (`cache=True`) does not suit a cluster. It is found by the source's path, and code that is shipped to
a node gets a path that lasts for one job. It is not read from a folder that cannot be written. And it numbers its files
through an index, so two workers that compile for different types or processors at once can take the same number.

Here each compiled function is one file, named by a hash of all that shapes it and put in place by a rename. The hash
covers the function's module and those that it imports from its own folder: keep the functions that it calls and the
constants that it reads among them.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import re
import stat
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np

from shardmill.base.arrays import Array

Function = TypeVar("Function", bound=Callable[..., Any])
_SHIPPED = "_ray_pkg_"  # in the path of code that Ray has unpacked on a node, and deletes after the job
_DIGEST_BYTES = 32


def compiled(function: Function) -> Function:
    """Compile a function with numba when it is first called, or load it from the cache. It runs without the GIL."""
    return cast(Function, _Deferred(function, {"nogil": True}, is_cached=True))


def inlined(function: Function) -> Function:
    """Compile a helper that only compiled functions call. It is inlined into them, and cached with them.

    Such a helper cannot make an array. Reference counting is off in it, since that costs more than a small helper.
    """
    options = {"forceinline": True, "_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Function, _Deferred(function, options, is_cached=False))


def read_only(array: Array) -> Array:
    """A read-only view of an array. numba compiles a function anew for writable arrays, which this avoids."""
    view = array.view()
    view.flags.writeable = False
    return view


class _Deferred:
    """Stands for a numba dispatcher, which is made on first use. numba types it as one, by its `_numba_type_`."""

    def __init__(self, function: Callable[..., Any], options: dict[str, bool], is_cached: bool) -> None:
        self.py_func, self._options = function, options
        self._cache = _Cache(function) if is_cached else None  # it hashes the sources now, as they were imported

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return self._dispatcher(*arguments, **named)

    @property
    def _numba_type_(self) -> Any:
        return self._dispatcher._numba_type_

    @property
    def stats(self) -> Any:
        return self._dispatcher.stats

    @functools.cached_property
    def _dispatcher(self) -> Any:
        import numba

        dispatcher = numba.njit(self.py_func, **self._options)
        if self._cache:
            dispatcher._cache = self._cache
        # numba first types a variable that starts at 0 as that constant, and would compile a callee for it as well.
        resolve = dispatcher.get_call_template
        dispatcher.get_call_template = lambda types, named: resolve(tuple(map(numba.types.unliteral, types)), named)
        return dispatcher


class _Cache:
    """The machine code of one function. It is read from any of `_folders`, and written to the first that takes it."""

    cache_path = None  # which numba's statistics ask for

    def __init__(self, function: Callable[..., Any]) -> None:
        self._source = Path(function.__code__.co_filename)
        self._name = f"{self._source.stem}.{function.__name__}"
        sources = _hash_of_sources(self._source), _hash_of_sources(Path(__file__))
        self._identity = function.__module__, function.__code__.co_firstlineno, sources

    def load_overload(self, signature: Any, context: Any) -> Any:
        from numba.core import compiler

        context.refresh()
        for path in self._paths(signature, context.codegen(), to_write=False):
            with contextlib.suppress(OSError):
                content = path.read_bytes()
                digest, data = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
                if hashlib.sha256(data).digest() == digest:
                    return compiler.CompileResult._rebuild(context, *pickle.loads(data))
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        from numba.core import serialize

        if result.library.has_dynamic_globals:  # the code holds addresses of this process
            return
        data = serialize.dumps(result._reduce())
        for path in self._paths(signature, result.codegen, to_write=True):
            unfinished = path.with_suffix(f".{uuid.uuid4().hex}")
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                unfinished.write_bytes(hashlib.sha256(data).digest() + data)
                unfinished.replace(path)
                return
            except OSError:
                with contextlib.suppress(OSError):
                    unfinished.unlink()

    def _paths(self, signature: Any, codegen: Any, to_write: bool) -> Iterator[Path]:
        import numba

        tools = numba.__version__, sys.implementation.cache_tag, numba.config.BOUNDSCHECK
        key = repr([self._identity, str(signature), codegen.magic_tuple(), tools])  # the tuple names the processor
        name = f"{self._name}-{hashlib.sha256(key.encode()).hexdigest()[:32]}.nbc"
        return (folder / name for folder in _folders(self._source, to_write))


def _folders(source: Path, to_write: bool) -> Iterator[Path]:
    """The folders that may hold the machine code of a module, the best first."""
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        yield Path(chosen, "shardmill")
    if _SHIPPED not in str(source):
        yield source.parent / "__pycache__"
    if os.path.isabs(of_the_user := os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")):
        yield Path(of_the_user, "numba", "shardmill")
    with contextlib.suppress(OSError):
        temporary = Path(tempfile.gettempdir(), f"shardmill-numba-{os.getuid()}")
        if to_write:
            temporary.mkdir(0o700, exist_ok=True)
        found = temporary.lstat()  # what is loaded from it runs, so nobody else may be able to write there
        if stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o022:
            yield temporary


@functools.cache
def _hash_of_sources(module: Path) -> str:
    """A hash of a module, and of those in its folder that it imports, directly or through each other."""
    paths, digest = [module], hashlib.sha256()
    for path in paths:
        digest.update(source := path.read_bytes())
        for name in re.findall(rf"(?m)^from (?:\S+\.)?{re.escape(module.parent.name)}\.(\w+) import", source.decode()):
            if (sibling := module.with_name(f"{name}.py")) not in paths and sibling.exists():
                paths.append(sibling)
    return digest.hexdigest()


@inlined
def get(array: Array, index: int) -> int:
    """An array's element, in a compiled loop. An unsigned index spares numba's test for a negative one."""
    return array[np.uint64(index)]  # type: ignore[no-any-return]


class _Prefetch:
    """Stands for a numba intrinsic, which is made on first use."""

    @functools.cached_property
    def _numba_type_(self) -> Any:
        from llvmlite import ir
        from numba import types
        from numba.core.registry import cpu_target
        from numba.extending import intrinsic

        def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
            pointer, number = builder.inttoptr(arguments[0], ir.IntType(8).as_pointer()), ir.IntType(32)
            signature = ir.FunctionType(ir.VoidType(), [pointer.type, number, number, number])
            to_read, into_all_caches, as_data = number(0), number(3), number(1)
            instruction = builder.module.declare_intrinsic("llvm.prefetch", [pointer.type], signature)
            builder.call(instruction, [pointer, to_read, into_all_caches, as_data])
            return context.get_dummy_value()

        self._intrinsic = intrinsic(lambda _typing, address: (types.void(types.uintp), generate))
        cpu_target.typing_context.refresh()
        return cpu_target.typing_context.resolve_value_type(self._intrinsic)


# In a compiled loop, has the processor load an address into its caches without waiting for it. Any address will do.
prefetch = cast(Callable[[int], None], _Prefetch())
