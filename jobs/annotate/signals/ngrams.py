"""The characters in each row's repeated n-grams of words, for Gopher's repetition rules.

Counting all n-grams for nine sizes would take most of the job's time. But an n-gram can only repeat where its first
n - 1 words do. So the sizes are taken in rising order, and each looks only at the places that the last one has left.
"""

import numpy as np

from shardmill.base.arrays import Array
from shardmill.jobs.annotate.signals.hashing import extend, slot_for
from shardmill.jobs.annotate.signals.words import Words
from shardmill.jobs.text.compiled import compiled, get, inlined

TOP_SIZES, DUPLICATE_SIZES = range(2, 5), range(5, 11)
_FIRST, _FIRST_DUPLICATE, _STOP = TOP_SIZES.start, DUPLICATE_SIZES.start, DUPLICATE_SIZES.stop
_SLOTS_EACH = 4  # so few n-grams collide that the processor predicts the search


def repeated_characters(words: Words) -> Array:
    """By row and n: the characters of the commonest n-gram, or for larger n those of all that repeat an earlier one."""
    counts = np.ascontiguousarray(words.counts["hashed_words"])
    found, most = np.zeros((len(counts), _STOP), np.int64), int(counts.max(initial=0))
    keys, tallies = np.zeros(most * _SLOTS_EACH, np.int64), np.zeros(most * _SLOTS_EACH, np.int32)
    places, grams, slots = (np.empty(most, np.int64) for _ in range(3))
    _scan(words.hashes, words.offsets, counts, found, places, grams, slots, keys, tallies)
    return found


@compiled
def _scan(
    hashes: Array,
    offsets: Array,
    counts: Array,
    found: Array,
    places: Array,
    grams: Array,
    slots: Array,
    keys: Array,
    tallies: Array,
) -> None:
    """By candidate, `places` has the first word, `grams` the hash, and `slots` the slot in `keys` and `tallies`."""
    stop = 0
    for row in range(len(counts)):
        start, stop = stop, stop + counts[row]
        candidates = max(counts[row] - 1, 0)
        for each in range(candidates):
            places[each], grams[each] = start + each, extend(0, get(hashes, start + each))

        for n in range(_FIRST, min(_STOP, counts[row] + 1)):
            for each in range(candidates):
                grams[each] = extend(grams[each], get(hashes, places[each] + n - 1))
                slot = slot_for(keys, candidates * _SLOTS_EACH, grams[each] | 1)
                tallies[slot] = tallies[slot] * (keys[slot] != 0) + 1
                slots[each], keys[slot] = slot, grams[each] | 1

            if n < _FIRST_DUPLICATE:
                found[row, n] = _in_the_commonest(offsets, start, n, places, slots, tallies, candidates)
            else:
                found[row, n] = _in_duplicates(offsets, n, places, slots, tallies, candidates)

            kept = 0
            for each in range(candidates):
                places[np.uint64(kept)], grams[np.uint64(kept)] = places[each], grams[each]
                kept += (abs(get(tallies, slots[each])) > 1) & (places[each] + n < stop)
                keys[np.uint64(slots[each])] = 0
            candidates = kept


@inlined
def _in_the_commonest(
    offsets: Array, start: int, n: int, places: Array, slots: Array, tallies: Array, candidates: int
) -> int:
    """The length of the commonest n-gram with blanks between its words, times its count. Of equals, the first wins."""
    place, most = start, 1
    for each in range(candidates):
        if get(tallies, slots[each]) > most:
            place, most = places[each], get(tallies, slots[each])
    return (get(offsets, place + n) - get(offsets, place) + n - 1) * most


@inlined
def _in_duplicates(offsets: Array, n: int, places: Array, slots: Array, tallies: Array, candidates: int) -> int:
    """The length of the words in n-grams that were seen before. The search goes on behind each, so none overlap.

    An n-gram is noted as seen by making its tally negative.
    """
    length = free_from = 0
    for each in range(candidates):
        place, slot = places[each], np.uint64(slots[each])
        if place >= free_from:
            if tallies[slot] < 0:
                length, free_from = length + get(offsets, place + n) - get(offsets, place), place + n
            tallies[slot] = -abs(tallies[slot])
    return length
