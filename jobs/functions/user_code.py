"""A user's function: knowing whether it has changed, and bringing it to the workers.

A function is known by the source files of the user's own modules that it could run: the one that defines it, and all
that this imports. Those sources travel with it, and a worker imports them, whatever its own disk holds. So a module may
keep a lock or a loaded model, and a worker still runs the code that was hashed.

The values that no source file shows are hashed and pickled too: see `functions/hashing.py` and
`functions/settings.py`. Installed packages, and files that the function reads when it runs, do not count.
"""

import contextlib
import importlib
import os
import pickle
import sys
import uuid
from collections.abc import Callable, Iterator
from typing import Any

from xxhash import xxh3_128_hexdigest

from shardmill.base.errors import UsageError, require
from shardmill.base.faults import explain, raise_if_machine_fault
from shardmill.formats.table.digest import hash_json
from shardmill.jobs.frame.build import UserCodeMachineError
from shardmill.jobs.frame.earlier_versions import SOURCE_HASH
from shardmill.jobs.functions.hashing import NamedFunction, ValueHasher, is_importable
from shardmill.jobs.functions.settings import settings_of
from shardmill.jobs.functions.shipping import ShippedModules, pickled
from shardmill.jobs.functions.sources import own_sources, refuse_edits_since_import

USER_CODE = "the map function"  # in messages


class UserFunction:
    """A user's function that can be pickled for the workers. `identity` is a hash of all that it could run or read."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._job_id, hasher = function, uuid.uuid4().hex, ValueHasher()
        held = hasher.hash_callable(function)
        self._sources = own_sources(hasher.modules)
        self._settings = settings_of(self._sources, hasher.names)
        settings = hasher.hash(sorted(self._settings.items()))
        self._sources |= own_sources(hasher.modules - self._sources.keys())  # a setting may need further ones
        for source in self._sources.values():
            refuse_edits_since_import(source)
        files = {name: xxh3_128_hexdigest(source.text) for name, source in self._sources.items()}
        self.identity = SOURCE_HASH + hash_json([held, settings, files])

    def __call__(self, row: dict[str, Any]) -> Any:
        return self._function(row)

    def __getstate__(self) -> tuple[ShippedModules, bytes]:
        settings = {module: pickled(values) for module, values in self._settings.items()}
        return ShippedModules(self._job_id, self._sources, settings), pickled(self._function)

    def __setstate__(self, state: tuple[ShippedModules, bytes]) -> None:
        modules, function = state
        modules.install()
        try:
            self._function = pickle.loads(function)
        except Exception as error:
            raise_if_machine_fault(error)
            raise UserCodeMachineError(
                f"Importing {USER_CODE} failed on {os.uname().nodename}: {explain(error)}\nEach worker imports its "
                "module, so every node needs the files that the module reads."
            ) from error


@contextlib.contextmanager
def function_given(name: str | Callable[..., Any] | None) -> Iterator[Callable[..., Any] | None]:
    """The function that `--map` is, or names as `module:function`.

    For a name, the current folder is on `sys.path` inside the block, since the function's body may import from it.
    """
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
        yield NamedFunction(module, attribute, function) if is_importable(module) else function
    finally:
        sys.path.remove(here)
