"""A trie of tokens by their UTF-8, for compiled loops.

All its edges lie in one hash table. An entry holds a node's parent and byte, and the value of the token that ends
there. A node's number is the slot of its entry, counted from 1.
"""

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from shardmill.base.arrays import Array, Lazy, offsets_of, pack_bytes
from shardmill.jobs.text.compiled import compiled, get, inlined

ROOT, NONE = 0, -1
ID_BITS = 24
ID_LIMIT = (1 << ID_BITS) - 2
MULTIPLIER = -0x61C8864680B583EB


class Trie(Lazy):
    """Maps byte strings to values of up to `ID_LIMIT`. Compiled loops take its `table`."""

    def __init__(self, values: Mapping[bytes, int]) -> None:
        self._keys, lengths = pack_bytes(list(values))
        self._offsets, self._values = offsets_of(lengths), np.array(list(values.values()), np.int64)

    @cached_property
    def table(self) -> Array:
        table = np.zeros(1 << (len(self._keys) * 3 // 2 + 256).bit_length(), np.int64)
        _insert(table, self._keys.copy(), self._offsets.copy(), self._values.copy())
        return table

    def is_found_in(self, data: Array, offsets: Array) -> Array:
        """For each of some byte strings that lie end to end, whether it holds any of the keys."""
        return _is_found_in_each(self.table, data, offsets)


@inlined
def _slot_of(table: Array, edge: int) -> int:
    """Where an edge is, or else the free slot where it belongs."""
    slot = edge * MULTIPLIER >> 32 & len(table) - 1
    while get(table, slot) and get(table, slot) >> ID_BITS != edge:
        slot = slot + 1 & len(table) - 1
    return slot


@inlined
def child(table: Array, node: int, byte: int) -> int:
    """The node that a byte leads to, or `NONE`."""
    slot = _slot_of(table, (node << 8 | byte) + 1)
    return slot + 1 if get(table, slot) else NONE


@inlined
def value_at(table: Array, node: int) -> int:
    """The value of the key that ends at a node other than the root, or `NONE`."""
    return (get(table, node - 1) & (1 << ID_BITS) - 1) - 1


@inlined
def longest_match(table: Array, node: int, data: Array, start: int, stop: int) -> tuple[int, int]:
    """Walk from a node along some bytes. Gives the value of the last key on the way, or `NONE`, and where it ends."""
    value, end = NONE, start
    for at in range(start, stop):
        node = child(table, node, get(data, at))
        if node == NONE:
            break
        if value_at(table, node) != NONE:
            value, end = value_at(table, node), at + 1
    return value, end


@inlined
def is_found(table: Array, data: Array, start: int, stop: int) -> bool:
    """Whether some bytes hold any of the keys."""
    for at in range(start, stop):  # noqa: SIM110
        if longest_match(table, ROOT, data, at, stop)[0] != NONE:
            return True
    return False


@compiled
def _is_found_in_each(table: Array, data: Array, offsets: Array) -> Array:
    found = np.empty(len(offsets) - 1, np.bool_)
    for each in range(len(found)):
        found[each] = is_found(table, data, offsets[each], offsets[each + 1])
    return found


@compiled
def _insert(table: Array, keys: Array, offsets: Array, values: Array) -> None:
    for key in range(len(values)):
        node = ROOT
        for at in range(offsets[key], offsets[key + 1]):
            edge = (node << 8 | keys[at]) + 1
            node = _slot_of(table, edge) + 1
            table[node - 1] |= edge << ID_BITS
        if node != ROOT:
            table[node - 1] |= values[key] + 1
