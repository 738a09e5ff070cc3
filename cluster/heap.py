"""Returning a worker's freed memory to the system.

glibc keeps what a unit's arrays leave between Ray's own objects, so a worker would grow from unit to unit.
"""

import ctypes

import psutil

_GROWTH_ALLOWED = 32 << 20
_LIBC = ctypes.CDLL(None)


class Heap:
    def __init__(self) -> None:
        self._size_after_trim = 0

    def trim_if_grown(self) -> None:
        """After a trim, the next unit faults its pages in again, which slows small units by several percent."""
        trim = getattr(_LIBC, "malloc_trim", None)
        if trim and private_bytes() > self._size_after_trim + _GROWTH_ALLOWED:
            trim(0)
            self._size_after_trim = private_bytes()


def private_bytes() -> int:
    memory = psutil.Process().memory_info()
    return int(memory.rss - memory.shared)
