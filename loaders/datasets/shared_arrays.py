"""Arrays that took a pass over a dataset to compute, handed to spawned workers so that none computes them again.

The parent keeps them in a file without a name, which no kill can leave behind, and each worker maps that through /proc.
A worker that cannot do so computes its own, as any other unpickled copy does.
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
_KEY = "_handed_over"


@dataclass(frozen=True)
class _Parcel:
    source: Source
    seal: bytes  # the file begins with it, which tells it from a later one under the same descriptor
    places: list[tuple[int, str, tuple[int, ...]]]  # each array's offset, dtype and shape

    @classmethod
    def of(cls, arrays: tuple[Array, ...], owner: object) -> "_Parcel":
        """The file lasts as long as its owner."""
        seal, places = os.urandom(_ALIGNMENT), []
        with tempfile.TemporaryFile() as file:
            file.write(seal)
            for array in arrays:
                places.append((file.tell(), array.dtype.str, array.shape))
                file.write(np.ascontiguousarray(array).data)
                file.write(bytes(-file.tell() % _ALIGNMENT))
            file.flush()
            descriptor, size = os.dup(file.fileno()), file.tell()
        weakref.finalize(owner, os.close, descriptor)
        return cls(Source(f"/proc/{os.getpid()}/fd/{descriptor}", size), seal, places)

    def open(self) -> tuple[Array, ...] | None:
        with contextlib.suppress(OSError, DataError):
            memory = map_file(self.source)
            if memory is not None and memory[:_ALIGNMENT] == self.seal:
                return tuple(np.ndarray(shape, dtype, memory, offset) for offset, dtype, shape in self.places)
        return None


class HandsOver(Lazy):
    _costly: ClassVar[str]  # the name of a cached property that is a tuple of arrays

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if get_spawning_popen() is not None and self._parcel:
            state[_KEY] = self._parcel
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        parcel = state.pop(_KEY, None)
        vars(self).update(state)
        if parcel and (arrays := parcel.open()):
            vars(self)[self._costly] = arrays

    @cached_property
    def _parcel(self) -> _Parcel | None:
        arrays = vars(self).get(self._costly, ())
        if sum(array.nbytes for array in arrays) >= _WORTH_A_FILE:
            with contextlib.suppress(OSError):  # a full disk only makes the workers start more slowly
                return _Parcel.of(arrays, owner=self)
        return None
