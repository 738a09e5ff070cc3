"""The compiled loops of the search for repeated windows: Karp-Rabin hashes, minimizers, and a hash table.

The hashes are polynomials modulo the prime 2**61 - 1. Modulo 2**64 they would be quicker, but there the Thue-Morse
sequence collides with its complement under every base.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from shardmill.base.arrays import Array, offsets_of
from shardmill.jobs.text.compiled import compiled, inlined

_PRIME = np.uint64((1 << 61) - 1)
_BASES = (0x0B5AD4ECEDA1CE2B, 0x1C3F6A5D72E94B17)  # two independent hashes
_LOW_30, _LOW_31 = np.uint64((1 << 30) - 1), np.uint64((1 << 31) - 1)
_ODD = np.uint64(0x9E3779B97F4A7C15)
_RECENT_BITS = 13  # of the table of windows that a row has lately had


def _seeds_in_a_window(min_tokens: int) -> int:
    """A seed has about two thirds of a window's tokens. Longer ones give more super-k-mers, and fewer are contested."""
    return (min_tokens + 1) // 3


def super_kmers_per_token(min_tokens: int) -> float:
    """The density of the minimizers in random text."""
    return 3 / (2 * _seeds_in_a_window(min_tokens) + 1)


@dataclass
class Block:
    """Some tokens of consecutive rows, few enough for the processor's cache, and the windows that start in them."""

    position: int  # of the first token
    ids: Array  # uint32
    row_ends: Array  # counted from the first token
    min_tokens: int
    unknown_id: int | None  # a window with this token equals no other, since what stood there is lost

    def scan(self) -> tuple[dict[str, Array], dict[str, Array]]:
        """The runs of windows that repeat one nearby in their row, and the super-k-mers that hold all the others."""
        length, choices = self.min_tokens, _seeds_in_a_window(self.min_tokens)
        prefixes, powers = _hash_prefixes(self.ids, np.uint64(_BASES[0])), _powers(_BASES[0], 2 * length)
        unknown = np.flatnonzero(self.ids == self.unknown_id) if self.unknown_id is not None else self.row_ends[:0]
        is_left = _whole_windows(len(self.ids) - length + 1, length, self.row_ends, unknown)
        starts, sources, counts = _take_nearby_repeats(_hash_ngrams(prefixes, powers, length), is_left, self.row_ends)
        nearby = {"position": self.position + starts, "source": self.position + sources, "count": counts}
        places, starts, counts = _super_kmers(
            _hash_ngrams(prefixes, powers, length + 1 - 2 * choices), is_left, choices
        )
        seeds = _hash_ranges(prefixes, powers, places, np.full(len(places), length + 1 - choices))
        contents = _hash_ranges(prefixes, powers, starts, counts + length - 1)
        return nearby, {"seed": seeds, "content": contents, "position": self.position + starts, "count": counts}

    def hash_windows(self, starts: Array) -> dict[str, Array]:
        """Two independent hashes of each of the windows at these rising starts."""
        length, steps = self.min_tokens, np.diff(starts).clip(max=self.min_tokens)
        packed_starts = offsets_of(steps)  # among just the tokens that those windows have
        ids = self.ids[np.repeat(starts - packed_starts, np.append(steps, length)) + np.arange(steps.sum() + length)]
        lengths = np.full(len(starts), length)
        hashes, checks = (
            _hash_ranges(_hash_prefixes(ids, np.uint64(base)), _powers(base, length), packed_starts, lengths)
            for base in _BASES
        )
        return {"hash": hashes, "check": checks, "position": self.position + starts}


@cache
def _powers(base: int, highest: int) -> Array:
    return np.array([pow(base, exponent, int(_PRIME)) for exponent in range(highest + 1)], np.uint64)


@inlined
def _reduced(value: np.uint64) -> np.uint64:
    value = (value >> np.uint64(61)) + (value & _PRIME)
    return value - _PRIME if value >= _PRIME else value


@inlined
def _product(first: np.uint64, second: np.uint64) -> np.uint64:
    """A number below 2**63 + 2**32 that is congruent to the product, from halves that cannot overflow."""
    first_high, first_low = first >> np.uint64(31), first & _LOW_31
    second_high, second_low = second >> np.uint64(31), second & _LOW_31
    middle = first_low * second_high + first_high * second_low
    wrapped = ((first_high * second_high) << np.uint64(1)) + (middle >> np.uint64(30))
    return wrapped + ((middle & _LOW_30) << np.uint64(31)) + first_low * second_low


@inlined
def _scrambled(value: np.uint64) -> np.uint64:
    """A bijection after which the top bits depend on all the others."""
    value *= _ODD
    return (value ^ (value >> np.uint64(32))) * _ODD


@inlined
def _hash_between(before: np.uint64, after: np.uint64, power: np.uint64) -> np.uint64:
    """The hash of the tokens between two prefixes, given the base to the power of their number."""
    return _scrambled(_reduced(after + _PRIME - _reduced(_product(before, power))))


@compiled
def _hash_prefixes(ids: Array, base: np.uint64) -> Array:
    prefixes, value = np.zeros(len(ids) + 1, np.uint64), np.uint64(0)
    for place in range(len(ids)):
        value = _reduced(_product(value, base) + np.uint64(ids[place]) + np.uint64(1))
        prefixes[place + 1] = value
    return prefixes


@compiled
def _hash_ngrams(prefixes: Array, powers: Array, length: int) -> Array:
    afters, power = prefixes[length:], powers[length]
    hashes = np.empty(len(afters), np.uint64)
    for start in range(len(hashes)):
        hashes[start] = _hash_between(prefixes[start], afters[start], power)
    return hashes


@compiled
def _hash_ranges(prefixes: Array, powers: Array, starts: Array, lengths: Array) -> Array:
    hashes = np.empty(len(starts), np.uint64)
    for number in range(len(starts)):
        start, length = starts[number], lengths[number]
        hashes[number] = _hash_between(prefixes[start], prefixes[start + length], powers[length])
    return hashes


@compiled
def _whole_windows(count: int, length: int, row_ends: Array, unknown: Array) -> Array:
    """For each start, whether a window there lies within one row and has no unknown token."""
    is_whole = np.ones(count, np.bool_)
    for end in row_ends:
        is_whole[max(end - length + 1, 0) : end] = False
    for place in unknown:
        is_whole[max(place - length + 1, 0) : place + 1] = False
    return is_whole


@compiled
def _take_nearby_repeats(windows: Array, is_left: Array, row_ends: Array) -> tuple[Array, Array, Array]:
    """Find runs of windows that their row has lately had, and clear them in `is_left`. Some may be overlooked.

    So periodic text, such as one token over and over, is one run, and does not reach the shuffle.
    """
    recent = np.full(1 << _RECENT_BITS, -1, np.int64)
    starts, sources, counts = np.empty((3, len(windows)), np.int64)
    runs = distance = row = row_start = 0
    for start in range(len(windows)):
        if not is_left[start]:
            distance = 0
            continue
        while row < len(row_ends) and row_ends[row] <= start:
            row_start, row = row_ends[row], row + 1
        slot = windows[start] >> np.uint64(64 - _RECENT_BITS)
        source, recent[slot] = recent[slot], start
        if distance and windows[start - distance] == windows[start]:
            counts[runs - 1] += 1
        elif windows[source] == windows[start] and source >= row_start:
            starts[runs], sources[runs], counts[runs] = start, source, 1
            runs, distance = runs + 1, start - source
        else:
            distance = 0
        is_left[start] = distance == 0
    return starts[:runs].copy(), sources[:runs].copy(), counts[:runs].copy()


@compiled
def _super_kmers(ngrams: Array, is_left: Array, choices: int) -> tuple[Array, Array, Array]:
    """Group neighbouring windows that choose the same seed. Gives each group's seed, first window and count of windows.

    A window has `choices` seeds, and twice as many shorter n-grams. It finds the first of those with the least hash,
    and takes the seed at that offset modulo `choices`. This is the mod-minimizer of Groot Koerkamp and Pibiri. For long
    seeds it changes less often than the least seed would.
    """
    seeds, starts, counts = np.empty((3, len(is_left)), np.int64)
    groups, place, least, last_seed = 0, -1, np.uint64(0), -1
    for start in range(len(is_left)):
        last = start + 2 * choices - 1
        if not is_left[start]:
            place = last_seed = -1
            continue
        if place < start:
            place, least = start, ngrams[start]
            for other in range(start + 1, last + 1):
                if ngrams[other] < least:
                    place, least = other, ngrams[other]
        elif ngrams[last] < least:
            place, least = last, ngrams[last]
        seed = place if place < start + choices else place - choices
        if seed != last_seed:
            seeds[groups], starts[groups], counts[groups] = seed, start, 0
            groups, last_seed = groups + 1, seed
        counts[groups - 1] += 1
    return seeds[:groups].copy(), starts[:groups].copy(), counts[:groups].copy()


@compiled
def first_equal(hashes: Array, checks: Array) -> Array:
    """For each pair of a uniform hash and a check, the index of the first pair that equals it."""
    size = 1
    while size < 2 * len(hashes):
        size *= 2
    slots, firsts = np.full(size, -1, np.int32), np.empty(len(hashes), np.int32)
    for index in range(len(hashes)):
        slot = np.int64(hashes[index] >> np.uint64(8)) & (size - 1)  # a partition's hashes share their top bits
        while slots[slot] >= 0 and (hashes[slots[slot]] != hashes[index] or checks[slots[slot]] != checks[index]):
            slot = (slot + 1) & (size - 1)
        if slots[slot] < 0:
            slots[slot] = index
        firsts[index] = slots[slot]
    return firsts
