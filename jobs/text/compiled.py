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
    """The machine code is cached beside the module, or else in the user's cache folder, or else not at all."""
    try:
        return cast(Function, numba.njit(function, cache=True, nogil=True))
    except RuntimeError:  # no such folder can be written
        return cast(Function, numba.njit(function, nogil=True))


def inlined(function: Function) -> Function:
    """For a step of a compiled function. It is compiled and cached as a part of its callers.

    It cannot make an array: counting the references to arrays is turned off, since that costs more than a small step.
    """
    options = {"forceinline": True, "_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Function, numba.njit(function, **options))


def read_only(array: Array) -> Array:
    """numba compiles a function once for writable arrays and once for others. With this, a caller needs only one."""
    view = array.view()
    view.flags.writeable = False
    return view
