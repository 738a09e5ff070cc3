"""What the compiled loops share: hashing, and sets of hashes with open addressing."""

import numpy as np

from shardmill.base.arrays import Array
from shardmill.jobs.text.compiled import get, inlined

_MULTIPLIER = -0x61C8864680B583EB
_LOW_HALF = (1 << 32) - 1


@inlined
def extend(value: int, item: int) -> int:
    """The 64-bit hash of a sequence with one more item. That of the empty sequence is 0."""
    return ((value << 23 | value >> 41 & (1 << 23) - 1) ^ (item + 1)) * _MULTIPLIER


def hash_of(word: str) -> int:
    """The hash that `extend` gives for a word's code points."""
    value = 0
    for character in word:
        value = (extend.py_func(value, ord(character)) + 2**63) % 2**64 - 2**63  # type: ignore[attr-defined]
    return value


@inlined
def slot_for(keys: Array, size: int, key: int) -> np.uint64:
    """Where a key is among the first `size` slots, or else where it belongs. No key is 0, which marks a free slot."""
    slot = (key >> 32 & _LOW_HALF) * size >> 32
    while min(np.uint64(get(keys, slot)), np.uint64(get(keys, slot) ^ key)):  # one branch for both ways to stop
        slot = slot + 1 if slot + 1 < size else 0
    return np.uint64(slot)
