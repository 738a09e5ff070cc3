"""When a worker's freed memory goes back to the system: between units, and not between batches.

glibc returns a batch's large arrays at once, so each batch would fault its pages in again. But it keeps what a unit's
arrays leave between Ray's own objects, so a worker would grow from unit to unit.
"""

import ctypes

import psutil

_GROWTH_ALLOWED = 32 << 20
_LIBC = ctypes.CDLL(None)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def reuse_freed_arrays() -> None:
    """Raise glibc's two thresholds to the values that it would reach by itself after freeing an array of 32 MB."""
    if hasattr(_LIBC, "mallopt"):
        _LIBC.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, 64 << 20)


class Heap:
    def __init__(self) -> None:
        self.size = self._size_after_trim = 0  # private bytes, as last measured

    def trim_if_grown(self) -> None:
        """Trim only after some growth. The next unit faults its pages in again, which slows small units."""
        self.size = private_bytes()
        if self.size > self._size_after_trim + _GROWTH_ALLOWED and hasattr(_LIBC, "malloc_trim"):
            _LIBC.malloc_trim(0)
            self.size = self._size_after_trim = private_bytes()


def private_bytes() -> int:
    memory = psutil.Process().memory_info()
    return int(memory.rss - memory.shared)
