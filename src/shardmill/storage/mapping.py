"""Memory maps that hold no file descriptor.

Python's `mmap` keeps a descriptor for each map before 3.13, so `ulimit -n` would cap the shards of a dataset.
"""

import contextlib
import ctypes
import errno
import mmap
import os
import weakref

from shardmill.storage.files import Source

MAX_MAPPINGS = 40_000  # Linux allows a process 65,530, and the trainer needs its share
_ZEROS_IN_A_MAP = 16 << 20
_unused_zeros: list[memoryview] = []

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_FAILED = ctypes.c_void_p(-1).value
_addresses: set[int] = set()


def map_file(source: Source) -> memoryview | None:
    """Map a local file. None means that the caller must use `pread`: past the cap, or if the system refuses."""
    if len(_addresses) >= MAX_MAPPINGS or not source.size:
        return None
    with source.descriptor() as descriptor:
        return map_descriptor(descriptor, source.size, source.url)


def map_descriptor(descriptor: int, size: int, path: str) -> memoryview | None:
    """Map `size` bytes of an open file, which may grow into them later. None if the system refuses."""
    address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
    if address == _FAILED:
        if (code := ctypes.get_errno()) in (errno.ENODEV, errno.ENOMEM):
            return None
        raise OSError(code, os.strerror(code), path)
    # ctypes caches an array type for each size for ever, so sizes are rounded up to a power of two.
    memory = (ctypes.c_ubyte * (1 << size.bit_length())).from_address(address)
    _addresses.add(address)
    weakref.finalize(memory, _unmap, address, size).atexit = False
    return memoryview(memory).cast("B")[:size].toreadonly()


def _unmap(address: int, size: int) -> None:
    _addresses.discard(address)
    _libc.munmap(address, size)


def untouched_zeros(count: int) -> memoryview:
    """Bytes that take memory only where they are written. Many calls share one anonymous map, since maps are scarce."""
    space = memoryview(b"")
    with contextlib.suppress(IndexError):
        space = _unused_zeros.pop()  # so that no other thread can cut the same bytes off
    if len(space) < count:
        space = memoryview(mmap.mmap(-1, max(count, _ZEROS_IN_A_MAP), mmap.MAP_PRIVATE))
    _unused_zeros.append(space[count:])
    return space[:count]
