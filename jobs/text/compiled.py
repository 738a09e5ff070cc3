"""Loops that numba compiles, for work on each byte or word of a corpus.

numba takes a quarter of a second to import, so import a module that uses this only where its job runs. Its cache
notices a change only in the file of the function itself: keep a compiled function, the functions that it calls and the
constants that it reads in one module.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

from shardmill.base.arrays import Array

Function = TypeVar("Function", bound=Callable[..., Any])


def compiled(function: Function) -> Function:
    """Compile a function with numba when it is first called. It then runs without the GIL.

    The machine code is cached beside the module, or else in the user's cache folder, or else not at all.
    """
    try:
        return cast(Function, numba.njit(function, cache=True, nogil=True))
    except RuntimeError:  # no such folder can be written
        return cast(Function, numba.njit(function, nogil=True))


def inlined(function: Function) -> Function:
    """Compile a helper that only compiled functions call. It is inlined into them, and cached with them.

    Such a helper cannot make an array. Reference counting is off in it, since that costs more than a small helper.
    """
    options = {"forceinline": True, "_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Function, numba.njit(function, **options))


def read_only(array: Array) -> Array:
    """A read-only view of an array. numba compiles a function anew for writable arrays, which this avoids."""
    view = array.view()
    view.flags.writeable = False
    return view
