"""Encoding each distinct word once.

A *word* here is what lies between two places at which a tokenizer's pipeline is known to split, so that a text's ids
are its words' ids end to end. Such places are told by the two bytes around them. The words of a batch are looked up in
a hash table, the new ones go to the tokenizer's model together, and then each word's ids are copied into place.
"""

from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import pairwise

import numpy as np

from shardmill.base.arrays import Array, Lazy, offsets_of
from shardmill.jobs.text.compiled import compiled, get, inlined
from shardmill.jobs.tokenizer.words.trie import MULTIPLIER

# Takes words as their UTF-8 end to end and their offsets in that. Gives their ids end to end, and each word's count.
EncodeWords = Callable[[Array, Array], tuple[Array, Array]]
_FEWEST_SLOTS, _MOST_SLOTS = 1 << 12, 1 << 21  # a small job is spared the time to clear a large table
_MOST_BYTES = 16 << 20  # of the words
_FIRST_BYTES = np.array([(1 << 8 * count) - 1 for count in range(8)] + [-1])  # masks, by the number of bytes
_PADDING = 8  # so that eight bytes, or four ids, can be read at any place
_LOW_HALF = (1 << 32) - 1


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
        parts, id_offsets = [], np.zeros(len(word_offsets), np.int64)
        first = 0
        while first < len(word_offsets) - 1:
            store = self._store
            del self._store  # an error would leave words in it without their ids
            block = slice(first, first + store.words_at_once + 1)
            entries = store.entries_of(data, word_offsets[block], encode_new)
            parts.append(_gather(entries, store.ids, store.id_offsets, id_offsets[block]))
            self._store = _Store(min(8 * store.slots, _MOST_SLOTS)) if store.is_full else store
            first += len(entries)
        return np.concatenate([np.empty(0, np.uint32), *parts]), np.diff(id_offsets[first_words])

    @cached_property
    def _store(self) -> "_Store":
        return _Store(_FEWEST_SLOTS)


class _Store:
    """Words and their ids, as two ragged arrays in the order of their arrival, and a hash table of those *entries*.

    A slot holds a key, and then a word's length and entry. The key of a word of up to eight bytes is the word itself.
    """

    def __init__(self, slots: int) -> None:
        self.slots, self.words_at_once, self.count = slots, slots // 16, 0
        self._table = np.zeros(2 * slots, np.int64)
        self._words, self.ids = np.empty(0, np.uint8), np.empty(0, np.uint32)
        self._word_offsets, self.id_offsets = np.zeros((2, slots // 2 + self.words_at_once + 1), np.int32)

    @property
    def is_full(self) -> bool:
        return bool(self.count > self.slots // 2 or self._word_offsets[self.count] > _MOST_BYTES)

    def entries_of(self, data: Array, offsets: Array, encode_new: EncodeWords) -> Array:
        """The entry of each word. New words get one, with their ids."""
        known, entries = self.count, np.empty(len(offsets) - 1, np.int32)
        bytes_held, ids_held = int(self._word_offsets[known]), int(self.id_offsets[known])
        words = self._words = _with_room(self._words, bytes_held, int(offsets[-1] - offsets[0]))
        self.count = _look_up(
            data, _eights(data), offsets, self._table, words, _eights(words), self._word_offsets, known, entries
        )
        if self.count > known:
            ids, lengths = encode_new(words, self._word_offsets[known : self.count + 1].astype(np.int64))
            self.ids = _with_room(self.ids, ids_held, len(ids))
            self.ids[ids_held : ids_held + len(ids)] = ids
            self.id_offsets[known + 1 : self.count + 1] = ids_held + lengths.cumsum()
        return entries


def _with_room(array: Array, used: int, more: int) -> Array:
    """The array, or a longer copy of its first values."""
    if used + more + _PADDING <= len(array):
        return array
    longer = np.empty(2 * used + more + _PADDING, array.dtype)
    longer[:used] = array[:used]
    return longer


def _eights(data: Array) -> Array:
    """A view whose value at each offset is the eight bytes from there on."""
    return np.ndarray(len(data) - 7, "<i8", data, strides=(1,))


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
    slots: Array,
    words: Array,
    eights_of_words: Array,
    word_offsets: Array,
    count: int,
    entries: Array,
) -> int:
    """Find each word's entry, or append the word to the `count` that are stored. Gives the number of entries."""
    for word in range(len(entries)):
        start, length = offsets[word], offsets[word + 1] - offsets[word]
        key = _piece(eights, start, length)
        for done in range(8, length, 8):
            key = (key ^ key >> 29) * MULTIPLIER + _piece(eights, start + done, length - done)
        slot = (key ^ key >> 29) * MULTIPLIER >> 40
        while True:
            slot &= len(slots) // 2 - 1
            stored = get(slots, 2 * slot + 1)
            if get(slots, 2 * slot) == key and stored >> 32 == length:
                entry = stored & _LOW_HALF
                if length <= 8 or _are_equal(eights, start, eights_of_words, get(word_offsets, entry), length):
                    break
            if not stored:
                entry, end = count, get(word_offsets, count)
                for at in range(length):
                    words[np.uint64(end + at)] = get(data, start + at)
                slots[2 * slot], slots[2 * slot + 1] = key, length << 32 | entry
                count += 1
                word_offsets[count] = end + length
                break
            slot += 1
        entries[word] = entry
    return count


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
def _gather(entries: Array, stored: Array, stored_offsets: Array, offsets: Array) -> Array:
    """The ids of some entries, end to end. Their `offsets` are filled in, going on from the first."""
    total = 0
    for word in range(len(entries)):
        total += get(stored_offsets, entries[word] + 1) - get(stored_offsets, entries[word])
        offsets[word + 1] = offsets[0] + total
    ids = np.empty(total + _PADDING, np.uint32)
    for word in range(len(entries)):
        source, target = get(stored_offsets, entries[word]), offsets[word] - offsets[0]
        for each in range(4):  # most words have fewer, and the next word overwrites the rest. That spares a branch
            ids[np.uint64(target + each)] = get(stored, source + each)
        for each in range(4, offsets[word + 1] - offsets[word]):
            ids[np.uint64(target + each)] = get(stored, source + each)
    return ids[:total]
