"""Sharing arrays that took a pass over a dataset to compute with spawned workers, so that none computes them again.

Pickling them would give each worker a copy. So the parent keeps them in a file without a name, which no kill can leave
behind, and each worker maps that file through /proc. A worker that cannot do so computes its own, as any other
unpickled copy does.
"""

import contextlib
import os
import tempfile
import weakref
from dataclasses import dataclass
from functools import cached_property
from multiprocessing.context import get_spawning_popen
from typing import Any, ClassVar

import numpy as np

from shardmill.base.arrays import Array, Lazy
from shardmill.base.errors import DataError
from shardmill.storage.files import Source
from shardmill.storage.mapping import map_file

_WORTH_A_FILE = 1 << 20  # bytes
_ALIGNMENT = 16
_KEY = "_shared_file"


@dataclass(frozen=True)
class _ArrayFile:
    """Some arrays in an unnamed file of the parent process."""

    source: Source
    marker: bytes  # random bytes at its start, which tell the file from a later one under the same descriptor
    places: list[tuple[int, str, tuple[int, ...]]]  # each array's offset, dtype and shape

    @classmethod
    def of(cls, arrays: tuple[Array, ...], owner: object) -> "_ArrayFile":
        """Write the arrays to a file that lasts as long as `owner`."""
        marker, places = os.urandom(_ALIGNMENT), []
        with tempfile.TemporaryFile() as file:
            file.write(marker)
            for array in arrays:
                places.append((file.tell(), array.dtype.str, array.shape))
                file.write(np.ascontiguousarray(array).data)
                file.write(bytes(-file.tell() % _ALIGNMENT))
            file.flush()
            descriptor, size = os.dup(file.fileno()), file.tell()
        weakref.finalize(owner, os.close, descriptor)
        return cls(Source(f"/proc/{os.getpid()}/fd/{descriptor}", size), marker, places)

    def open(self) -> tuple[Array, ...] | None:
        """The arrays, mapped, or None if the file is out of reach or gone."""
        with contextlib.suppress(OSError, DataError):
            memory = map_file(self.source)
            if memory is not None and memory[:_ALIGNMENT] == self.marker:
                return tuple(np.ndarray(shape, dtype, memory, offset) for offset, dtype, shape in self.places)
        return None


class SharesArrays(Lazy):
    """A base class whose spawned workers map the value of one cached property, and do not compute it."""

    _shared_property: ClassVar[str]  # the name of a cached property that is a tuple of arrays

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if get_spawning_popen() is not None and self._array_file:
            state[_KEY] = self._array_file
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        array_file = state.pop(_KEY, None)
        vars(self).update(state)
        if array_file and (arrays := array_file.open()):
            vars(self)[self._shared_property] = arrays

    @cached_property
    def _array_file(self) -> _ArrayFile | None:
        arrays = vars(self).get(self._shared_property, ())
        if sum(array.nbytes for array in arrays) >= _WORTH_A_FILE:
            with contextlib.suppress(OSError):  # a full disk only makes the workers start more slowly
                return _ArrayFile.of(arrays, owner=self)
        return None
