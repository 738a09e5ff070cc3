"""Seeded orders from integer arithmetic alone, so that no library upgrade can change them.

Loader states and validation splits depend on these values: the tests pin them.
"""

import hashlib
import math

import numpy as np

from shardmill.base.arrays import Array

_SMALL = 4096  # up to here an order is sorted outright: a Feistel network mixes few values poorly
_ROUNDS = 6
_GOLDEN, _FIRST, _SECOND = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)


def derive_keys(count: int, *labels: int | str) -> Array:
    """Independent 64-bit keys for a purpose, a seed and whatever else tells one order from another."""
    return np.frombuffer(hashlib.shake_128("/".join(map(str, labels)).encode()).digest(8 * count), "<u8")


def mix(values: Array, key: np.uint64 | Array) -> Array:
    """SplitMix64's output function: a bijection of 64-bit values that looks random."""
    mixed = values.astype(np.uint64) * _GOLDEN + key
    mixed = (mixed ^ (mixed >> 30)) * _FIRST
    mixed = (mixed ^ (mixed >> 27)) * _SECOND
    return np.asarray(mixed ^ (mixed >> 31))


def in_validation(hashes: Array, seed: int, ratio: float) -> Array:
    return in_share(hashes, ratio, "split", seed)


def in_share(hashes: Array, share: float, *labels: int | str) -> Array:
    """Under the same labels, a smaller share lies within a larger one."""
    return mix(hashes, derive_keys(1, *labels)[0]) >> 11 < int(share * 2**53)


def permute(positions: Array, size: int, *labels: int | str) -> Array:
    """What stands at `positions` in a shuffled `range(size)`, in memory that does not grow with `size`."""
    keys = derive_keys(_ROUNDS, *labels)
    if size <= _SMALL:
        return np.argsort(mix(np.arange(size), keys[0]))[positions]
    values = _feistel(positions.astype(np.uint64), size, keys)
    while len(outside := np.flatnonzero(values >= size)):
        values[outside] = _feistel(values[outside], size, keys)
    return values.astype(np.int64)


def _feistel(values: Array, size: int, keys: Array) -> Array:
    """A permutation of the smallest square that holds `size` values; the few that land past it go round again."""
    side = np.uint64(math.isqrt(size - 1) + 1)
    left, right = np.divmod(values, side)
    for key in keys:
        left, right = right, (left + (mix(right, key) >> 1)) % side
    return np.asarray(left * side + right)
