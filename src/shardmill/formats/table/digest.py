"""The digest of a column: a hash of its rows in their order, which does not depend on where shards end.

Workers hash their shards apart, and another run may cut the same rows elsewhere, so a hash of hashes would not do. The
digest is a polynomial hash instead: the rows' XXH3-64 hashes, first row lowest, are the digits of one number in base
2**64, taken modulo a prime. The digests of neighbouring shards therefore add up without their data. It guards against
accident, and not against an adversary.
"""

import hashlib
import json
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest

from shardmill.base.arrays import Array
from shardmill.formats.table.column import READ_BYTES, Segment

_PRIME = 2**128 - 15449


class Digest(msgspec.Struct, frozen=True, array_like=True):
    """The digest of some consecutive rows. `earlier + later` is the digest of both."""

    rows: int = 0
    value: str = "0"  # hexadecimal, since many JSON readers round long integers

    @classmethod
    def of(cls, hashes: Array) -> "Digest":
        return cls(len(hashes), f"{int.from_bytes(hashes.astype('<u8').tobytes(), 'little') % _PRIME:x}")

    def __add__(self, later: "Digest") -> "Digest":
        value = int(self.value, 16) + int(later.value, 16) * pow(2, 64 * self.rows, _PRIME)
        return Digest(self.rows + later.rows, f"{value % _PRIME:x}")


def hash_each(items: Iterable[bytes | memoryview]) -> Array:
    """The XXH3-64 of each item."""
    return np.fromiter(map(xxh3_64_intdigest, items), np.uint64)


def digest_rows(values: Segment, ends: Segment) -> Digest:
    """The digest of one shard of a ragged array, in bounded memory."""
    digest, start, size = Digest(), 0, values.dtype.itemsize
    for stops in ends.blocks():
        while len(stops):
            count = int(stops.searchsorted(start + READ_BYTES // size, "right"))
            if count:
                offsets = [0, *((stops[:count] - start) * size).tolist()]
                data = values.source.view(values.offset + start * size, offsets[-1])
                hashes = hash_each(data[low:high] for low, high in pairwise(offsets))
            else:
                count, long_row = 1, xxh3_64()
                for block in values.blocks(start, int(stops[0])):
                    long_row.update(block.data)
                hashes = np.array([long_row.intdigest()], np.uint64)
            digest, start, stops = digest + Digest.of(hashes), int(stops[count - 1]), stops[count:]
    return digest


def digest_values(values: Segment) -> Digest:
    """The digest of one shard of a column of numbers. Each value's own bits are its digit."""
    unsigned = f"<u{values.dtype.itemsize}"
    return sum((Digest.of(block.view(unsigned)) for block in values.blocks()), Digest())


def hash_json(value: Any) -> str:
    """The SHA-256 of a value as compact ASCII JSON with sorted keys."""
    text = json.dumps(value, sort_keys=True, separators=(",", ":"), default=msgspec.to_builtins)
    return hashlib.sha256(text.encode()).hexdigest()
