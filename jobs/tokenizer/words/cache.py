"""Encoding each distinct word once.

A *word* here is what lies between two places at which a tokenizer's pipeline is known to split, so that a text's ids
are its words' ids end to end. Such places are told by the two bytes around them. The words of a batch are looked up in
a hash table, whose slots hold up to four ids, so that most words cost one read from memory. The others are *deferred*:
the new ones among them go to the tokenizer's model together, and then their ids are spliced in.
"""

from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import pairwise

import numpy as np

from shardmill.base.arrays import Array, Lazy, offsets_of
from shardmill.jobs.text.compiled import compiled, get, inlined, prefetch
from shardmill.jobs.tokenizer.words.trie import MULTIPLIER

# Takes words as their UTF-8 end to end and their offsets in that. Gives their ids end to end, and each word's count.
EncodeWords = Callable[[Array, Array], tuple[Array, Array]]
_FEWEST_SLOTS, _MOST_SLOTS = 1 << 12, 1 << 21  # a small job is spared the time to clear a large table
_MOST_BYTES = 16 << 20  # of the words
_FIRST_BYTES = np.array([(1 << 8 * count) - 1 for count in range(8)] + [-1])  # masks, by the number of bytes
_PADDING = 8  # so that eight bytes, or four ids, can be read at any place
_LOW_HALF = (1 << 32) - 1
_KEY, _FACTS, _IDS, _SLOT = 0, 1, 2, 4  # the places in a slot, and its size, in eight bytes
_IDS_IN_A_SLOT = 4
_COUNT_MASK, _IS_DEFERRED, _ENTRY_SHIFT = 7, 8, 4  # a slot's facts are those three fields, below the word's length
_CACHE_LINE = 64
_WORDS_AHEAD = 256  # whose slots are asked for before the first is read


class Boundaries:
    """The pairs of adjacent UTF-8 bytes between which one word ends and the next begins. A new one has none."""

    def __init__(self) -> None:
        self._is_allowed = np.zeros((256, 256), np.uint8)

    def allow(self, before: Iterable[int], after: Iterable[int]) -> None:
        begins_a_character = [byte for byte in after if not 0x80 <= byte < 0xC0]
        self._is_allowed[np.ix_(list(before), begins_a_character)] = True

    def forbid_within(self, text: str) -> None:
        for before, after in pairwise(text.encode()):
            self._is_allowed[before, after] = False

    def cut(self, data: Array, text_offsets: Array) -> tuple[Array, Array]:
        """The offsets of the words of some texts that lie end to end, and the offsets of the texts among the words."""
        word_offsets, first_words = np.empty(len(data) + 1, np.int64), np.empty_like(text_offsets)
        _cut(data, text_offsets, self._is_allowed.flatten(), word_offsets, first_words)
        return word_offsets[: first_words[-1] + 1], first_words


class WordCache(Lazy):
    """The ids of the words that this process has seen. A full cache starts afresh, larger up to a limit."""

    def __init__(self, boundaries: Boundaries) -> None:
        self._boundaries = boundaries

    def encode(self, texts: list[str], encode_new: EncodeWords) -> tuple[Array, Array]:
        """All the texts' ids end to end, and each text's count."""
        encoded = [text.encode() for text in texts]
        data = np.frombuffer(b"".join([*encoded, bytes(_PADDING)]), np.uint8)
        word_offsets, first_words = self._boundaries.cut(data, offsets_of(list(map(len, encoded))))
        parts, id_offsets = [], np.zeros_like(first_words)
        first = 0
        while first < len(word_offsets) - 1:
            store = self._store
            del self._store  # an error would leave words in it without their ids
            block = word_offsets[first : first + store.words_at_once + 1]
            ids, ids_before = store.encode(data, block, (first_words - first).clip(0, len(block) - 1), encode_new)
            parts.append(ids)
            id_offsets += ids_before
            self._store = _Store(min(8 * store.slots, _MOST_SLOTS)) if store.is_full else store
            first += len(block) - 1
        return np.concatenate([np.empty(0, np.uint32), *parts]), np.diff(id_offsets)

    @cached_property
    def _store(self) -> "_Store":
        return _Store(_FEWEST_SLOTS)


class _Store:
    """Words and their ids, as two ragged arrays in the order of their arrival, and a hash table of those *entries*.

    A slot holds a key, the word's length and entry, and its ids with their count. The key of a word of up to eight
    bytes is the word itself. A deferred word's slot counts no ids.
    """

    def __init__(self, slots: int) -> None:
        self.slots, self.words_at_once, self.count = slots, slots // 16, 0
        memory = np.zeros(_SLOT * slots + _CACHE_LINE // 8, np.int64)
        self._table = memory[-memory.ctypes.data % _CACHE_LINE // 8 :][: _SLOT * slots]  # no slot lies in two lines
        self._words, self._ids = np.empty(0, np.uint8), np.empty(0, np.uint32)
        self._word_offsets, self._id_offsets, self._slot_of = np.zeros(
            (3, slots // 2 + self.words_at_once + 1), np.int32
        )

    @property
    def is_full(self) -> bool:
        return bool(self.count > self.slots // 2 or self._word_offsets[self.count] > _MOST_BYTES)

    def encode(self, data: Array, offsets: Array, asked: Array, encode_new: EncodeWords) -> tuple[Array, Array]:
        """The ids of some words end to end, and how many of them come before each of the words that are `asked`."""
        known, count = self.count, len(offsets) - 1
        self._words = _with_room(self._words, int(self._word_offsets[known]), int(offsets[-1] - offsets[0]))
        quick_ids, quick_offsets = np.empty(_IDS_IN_A_SLOT * count, np.uint32), np.empty(count + 1, np.int32)
        deferred = np.empty((count, 2), np.int32)
        stored = self._table, self._words, _eights(self._words), self._word_offsets, self._slot_of
        results = _eights(quick_ids), quick_offsets, deferred
        self.count, deferred_count = _look_up(data, _eights(data), offsets, *stored, known, *results)
        if self.count > known:
            self._learn(known, encode_new)
        words, entries = deferred[:deferred_count].T.copy()
        starts, stops = self._id_offsets[entries], self._id_offsets[entries + 1]
        ids = _splice(quick_ids[: quick_offsets[-1]], quick_offsets[words], self._ids, starts, stops)
        return ids, quick_offsets[asked] + offsets_of(stops - starts)[words.searchsorted(asked)]

    def _learn(self, known: int, encode_new: EncodeWords) -> None:
        """Store the ids of the entries after the first `known`."""
        ids, lengths = encode_new(self._words, self._word_offsets[known : self.count + 1].astype(np.int64))
        held = int(self._id_offsets[known])
        self._ids = _with_room(self._ids, held, len(ids))
        self._ids[held : held + len(ids)] = ids
        self._id_offsets[known + 1 : self.count + 1] = held + lengths.cumsum()
        _fill_slots(self._table, self._slot_of[known : self.count], _eights(self._ids), self._id_offsets[known:])


def _with_room(array: Array, used: int, more: int) -> Array:
    """The array, or a longer copy of its first values."""
    if used + more + _PADDING <= len(array):
        return array
    longer = np.empty(2 * used + more + _PADDING, array.dtype)
    longer[:used] = array[:used]
    return longer


def _eights(array: Array) -> Array:
    """A view whose value at each index is the eight bytes from that element on."""
    return np.ndarray(len(array) + 1 - 8 // array.itemsize, "<i8", array, strides=(array.itemsize,))


@compiled
def _cut(data: Array, text_offsets: Array, is_allowed: Array, word_offsets: Array, first_words: Array) -> None:
    count = 0
    for text in range(len(text_offsets) - 1):
        start, stop = text_offsets[text], text_offsets[text + 1]
        first_words[text], word_offsets[count] = count, start
        count += start < stop
        for at in range(start + 1, stop):
            word_offsets[np.uint64(count)] = at  # this stays only if the count goes up, which spares a branch
            count += get(is_allowed, get(data, at - 1) << 8 | get(data, at))
    first_words[-1], word_offsets[count] = count, text_offsets[-1]


@compiled
def _look_up(
    data: Array,
    eights: Array,
    offsets: Array,
    table: Array,
    words: Array,
    eights_of_words: Array,
    word_offsets: Array,
    slot_of: Array,
    count: int,
    id_pairs: Array,
    id_offsets: Array,
    deferred: Array,
) -> tuple[int, int]:
    """Find each word's slot and copy its ids, or append the word to the `count` that are stored.

    Each deferred word is listed with its entry. Gives the number of entries, and that of the deferred words.
    """
    keys, homes = np.empty(_WORDS_AHEAD, np.int64), np.empty(_WORDS_AHEAD, np.int64)
    last_slot, id_count, deferred_count = len(table) - _SLOT, 0, 0
    for first in range(0, len(offsets) - 1, _WORDS_AHEAD):
        some = min(_WORDS_AHEAD, len(offsets) - 1 - first)
        for each in range(some):
            key = _key_of(eights, get(offsets, first + each), get(offsets, first + each + 1))
            home = _SLOT * ((key ^ key >> 29) * MULTIPLIER >> 40) & last_slot
            keys[np.uint64(each)], homes[np.uint64(each)] = key, home
            prefetch(table.ctypes.data + 8 * home)
        for each in range(some):
            word, key, slot = first + each, get(keys, each), get(homes, each)
            start, length = get(offsets, word), get(offsets, word + 1) - get(offsets, word)
            while True:
                facts = get(table, slot + _FACTS)
                entry = (facts & _LOW_HALF) >> _ENTRY_SHIFT
                may_be_it = get(table, slot + _KEY) == key and facts >> 32 == length
                if may_be_it and (
                    length <= 8 or _are_equal(eights, start, eights_of_words, get(word_offsets, entry), length)
                ):
                    break
                if not facts:
                    entry, end = count, get(word_offsets, count)
                    for at in range(length):
                        words[np.uint64(end + at)] = get(data, start + at)
                    facts = length << 32 | entry << _ENTRY_SHIFT | _IS_DEFERRED
                    table[slot + _KEY], table[slot + _FACTS] = key, facts
                    slot_of[entry], word_offsets[entry + 1], count = slot, end + length, count + 1
                    break
                slot = slot + _SLOT & last_slot
            # All four ids are copied, and the next word overwrites those that do not count. That spares a branch.
            id_offsets[np.uint64(word)] = id_count
            id_pairs[np.uint64(id_count)] = get(table, slot + _IDS)
            id_pairs[np.uint64(id_count + 2)] = get(table, slot + _IDS + 1)
            id_count += facts & _COUNT_MASK
            if facts & _IS_DEFERRED:
                deferred[deferred_count, 0], deferred[deferred_count, 1] = word, entry
                deferred_count += 1
    id_offsets[-1] = id_count
    return count, deferred_count


@inlined
def _key_of(eights: Array, start: int, stop: int) -> int:
    key = _piece(eights, start, stop - start)
    for at in range(start + 8, stop, 8):
        key = (key ^ key >> 29) * MULTIPLIER + _piece(eights, at, stop - at)
    return key


@inlined
def _piece(eights: Array, start: int, length: int) -> int:
    """Up to eight bytes as one integer."""
    return get(eights, start) & get(_FIRST_BYTES, min(length, 8))


@inlined
def _are_equal(one: Array, start: int, other: Array, other_start: int, length: int) -> bool:
    differences = 0
    for done in range(0, length, 8):
        differences |= _piece(one, start + done, length - done) ^ _piece(other, other_start + done, length - done)
    return not differences


@compiled
def _fill_slots(table: Array, slots: Array, id_pairs: Array, id_offsets: Array) -> None:
    """Put new entries' ids into their slots, where they fit. Those words are then no longer deferred."""
    for entry, slot in enumerate(slots):
        start, count = id_offsets[entry], id_offsets[entry + 1] - id_offsets[entry]
        if count <= _IDS_IN_A_SLOT:
            table[slot + _FACTS] += count - _IS_DEFERRED
            table[slot + _IDS], table[slot + _IDS + 1] = id_pairs[start], id_pairs[start + 2]


@compiled
def _splice(ids: Array, places: Array, stored: Array, starts: Array, stops: Array) -> Array:
    """The ids, with a range of the `stored` ones inserted at each of some places, which must not fall."""
    result, copied, count = np.empty(len(ids) + (stops - starts).sum(), np.uint32), 0, 0
    for each, place in enumerate(places):
        count = _copy(ids, copied, place, result, count)
        copied, count = place, _copy(stored, starts[each], stops[each], result, count)
    _copy(ids, copied, len(ids), result, count)
    return result


@inlined
def _copy(source: Array, start: int, stop: int, target: Array, at: int) -> int:
    """Copy a range into a place, and give the place after it."""
    for each in range(stop - start):
        target[np.uint64(at + each)] = get(source, start + each)
    return at + stop - start
