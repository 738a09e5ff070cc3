"""Seeded permutations and samples, from integer arithmetic alone.

NumPy does not promise the same random stream in each release, and its shuffle needs the whole order in memory. Here a
permutation is a Feistel network, so any position can be computed by itself, and no library upgrade can change it.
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
    """Derive independent 64-bit keys from labels, such as a purpose, a seed and an epoch."""
    return np.frombuffer(hashlib.shake_128("/".join(map(str, labels)).encode()).digest(8 * count), "<u8")


def mix(values: Array, key: np.uint64 | Array) -> Array:
    """SplitMix64's output function: a bijection of 64-bit values that looks random."""
    mixed = values.astype(np.uint64) * _GOLDEN + key
    mixed = (mixed ^ (mixed >> 30)) * _FIRST
    mixed = (mixed ^ (mixed >> 27)) * _SECOND
    return np.asarray(mixed ^ (mixed >> 31))


def in_validation(hashes: Array, seed: int, ratio: float) -> Array:
    """For each row's hash, whether the row belongs to the validation split."""
    return in_share(hashes, ratio, "split", seed)


def in_share(hashes: Array, share: float, *labels: int | str) -> Array:
    """For each hash, whether it falls into a random sample of that share of all hashes.

    With the same labels, a smaller sample is a subset of a larger one.
    """
    return mix(hashes, derive_keys(1, *labels)[0]) >> 11 < int(share * 2**53)


def permute(positions: Array, size: int, *labels: int | str) -> Array:
    """The values at `positions` of a shuffled `range(size)`, in memory that does not grow with `size`."""
    keys = derive_keys(_ROUNDS, *labels)
    if size <= _SMALL:
        return np.argsort(mix(np.arange(size), keys[0]))[positions]
    values = _feistel(positions.astype(np.uint64), size, keys)
    while len(outside := np.flatnonzero(values >= size)):  # cycle walking: permute those again until they are inside
        values[outside] = _feistel(values[outside], size, keys)
    return values.astype(np.int64)


def _feistel(values: Array, size: int, keys: Array) -> Array:
    """Permute `range(side**2)`, for the smallest square number that is `size` or more."""
    side = np.uint64(math.isqrt(size - 1) + 1)
    left, right = np.divmod(values, side)
    for key in keys:
        left, right = right, (left + (mix(right, key) >> 1)) % side
    return np.asarray(left * side + right)
