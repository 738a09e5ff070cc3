"""SentencePiece BPE on single words: added tokens are split off, and the rest is merged from its characters.

Of the pairs that can merge, the one that is listed first does, and of equal pairs the leftmost.
"""

from functools import cached_property

import numpy as np

from shardmill.base.arrays import Array, Lazy
from shardmill.jobs.text.compiled import compiled, get, inlined
from shardmill.jobs.tokenizer.tokenizer_json import METASPACE, Config, depends_on_neighbours
from shardmill.jobs.tokenizer.words.trie import ID_BITS, ID_LIMIT, MULTIPLIER, NONE, ROOT, Trie, is_found, longest_match
from shardmill.jobs.tokenizer.words.utf8 import CODE_POINTS, character_at

UNSURE = ID_LIMIT  # among a word's ids, this says that its whole text must go to the reference
_ID_MASK, _LOW_HALF = (1 << ID_BITS) - 1, (1 << 32) - 1
_ID, _BEFORE, _AFTER, _MERGE = range(4)  # the columns of a symbol. The last is for the pair that it begins


class Bpe(Lazy):
    """The model and the added tokens of a tokenizer.json that `guard.py` has accepted."""

    def __init__(self, config: Config, special_as_text: bool, has_dummy_prefix: bool) -> None:
        """The text after an added token may get a dummy prefix too, by rules that vary. Any such token is `UNSURE`."""
        ids, merges = config["model"]["vocab"], config["model"]["merges"]
        characters = {ord(token): id_ for token, id_ in ids.items() if len(token) == 1} | {ord(" "): ids[METASPACE]}
        self._characters = np.array(list(characters.items()), np.int32)
        self._bytes = np.array([ids.get(f"<0x{byte:02X}>", UNSURE) for byte in range(256)])
        triples = (ids[token] for left, right in merges for token in (left, right, left + right))
        self._merges = np.fromiter(triples, np.int32, 3 * len(merges)).reshape(-1, 3)

        plain, unsure, as_text = (dict[bytes, int]() for _ in range(3))
        for token in config["added_tokens"]:
            content = token["content"]
            if special_as_text and token["special"]:
                as_text[content.encode()] = 0
            elif token["normalized"]:  # it is looked for once the spaces have become metaspaces
                unsure |= dict.fromkeys([content.replace(METASPACE, " ").encode(), METASPACE.encode()], UNSURE)
            else:
                plain[content.encode()] = UNSURE if has_dummy_prefix or depends_on_neighbours(token) else token["id"]
        self._added, self._as_text = Trie(plain | unsure), Trie(as_text)

    def encode(self, data: Array, offsets: Array) -> tuple[Array, Array]:
        """The ids of words that lie end to end, and each word's count."""
        ids, lengths = np.empty(offsets[-1] - offsets[0], np.uint32), np.empty(len(offsets) - 1, np.int64)
        longest = int(np.diff(offsets).max())
        symbols, heap = np.empty((longest, 4), np.int64), np.empty(3 * longest, np.int64)
        tables = self._added.table, self._as_text.table, *self._tables
        return ids[: _encode(data, offsets, *tables, symbols, heap, ids, lengths)], lengths

    @cached_property
    def _tables(self) -> tuple[Array, Array, Array]:
        """One more than each code point's id, or 0; each byte's id; and the hash table of the merges."""
        characters = np.zeros(CODE_POINTS, np.int32)
        characters[self._characters[:, 0]] = self._characters[:, 1] + 1
        merges = np.zeros((1 << (len(self._merges) * 3 // 2 + 1).bit_length(), 2), np.int64)
        _insert(merges, self._merges.astype(np.int64))
        return characters, self._bytes.copy(), merges


@inlined
def _slot_of(merges: Array, left: int, right: int) -> tuple[np.uint64, int]:
    """Where a pair is in the hash table, or else the free slot where it belongs, and the pair's key."""
    key = (left << ID_BITS | right) + 1
    slot = key * MULTIPLIER >> 40 & len(merges) - 1
    while merges[np.uint64(slot), 0] and merges[np.uint64(slot), 0] != key:
        slot = slot + 1 & len(merges) - 1
    return np.uint64(slot), key


@compiled
def _insert(merges: Array, triples: Array) -> None:
    """A merge is stored as its rank, counted from 1, and then the id of its result."""
    for rank in range(len(triples)):
        slot, key = _slot_of(merges, triples[rank, 0], triples[rank, 1])
        merges[slot, 0], merges[slot, 1] = key, (rank + 1) << ID_BITS | triples[rank, 2]


@compiled
def _encode(
    data: Array,
    offsets: Array,
    added: Array,
    as_text: Array,
    characters: Array,
    byte_ids: Array,
    merges: Array,
    symbols: Array,
    heap: Array,
    ids: Array,
    lengths: Array,
) -> int:
    count = 0
    for word in range(len(lengths)):
        first, at, stop, held = count, offsets[word], offsets[word + 1], 0
        is_checked = False
        while at < stop:
            token, end = longest_match(added, ROOT, data, at, stop)
            if token != NONE:
                # A special token that stays text may still hide an added token with which it overlaps.
                is_hidden = not is_checked and is_found(as_text, data, offsets[word], stop)
                count = _merge(symbols, held, merges, heap, ids, count)
                ids[count] = UNSURE if is_hidden else token
                count, held, at, is_checked = count + 1, 0, end, True
                continue
            point, size = character_at(data, at)
            known = get(characters, point)
            for each in range(1 if known else size):
                symbols[held, _ID] = known - 1 if known else get(byte_ids, get(data, at + each))
                held += 1
            at += size
        count = _merge(symbols, held, merges, heap, ids, count)
        lengths[word] = count - first
    return count


@inlined
def _merge(symbols: Array, held: int, merges: Array, heap: Array, ids: Array, count: int) -> int:
    """Merge the first `held` symbols, and put the result after the first `count` of the ids. Gives their new count."""
    size = 0
    for at in range(held):
        symbols[at, _BEFORE], symbols[at, _AFTER] = at - 1, at + 1
        size = _offer(symbols, at, held, merges, heap, size)
    while size:
        rank, at = heap[0] >> 32, heap[0] & _LOW_HALF
        size = _drop_the_first(heap, size)
        if symbols[at, _MERGE] >> ID_BITS != rank:  # one of the pair has merged with another since
            continue
        gone = symbols[at, _AFTER]
        symbols[at, _ID], symbols[at, _AFTER] = symbols[at, _MERGE] & _ID_MASK, symbols[gone, _AFTER]
        symbols[gone, _MERGE] = 0
        if symbols[at, _AFTER] < held:
            symbols[symbols[at, _AFTER], _BEFORE] = at
        size = _offer(symbols, at, held, merges, heap, size)
        if at:
            size = _offer(symbols, symbols[at, _BEFORE], held, merges, heap, size)
    at = 0
    while at < held:
        ids[count] = symbols[at, _ID]
        count, at = count + 1, symbols[at, _AFTER]
    return count


@inlined
def _offer(symbols: Array, at: int, held: int, merges: Array, heap: Array, size: int) -> int:
    """Look up the pair that begins at a symbol, and push it on the heap if it merges. Gives the heap's size."""
    after, merge = symbols[at, _AFTER], 0
    if after < held:
        merge = merges[_slot_of(merges, symbols[at, _ID], symbols[after, _ID])[0], 1]
    symbols[at, _MERGE] = merge
    if not merge:
        return size
    item, place = merge >> ID_BITS << 32 | at, size
    while place and get(heap, place - 1 >> 1) > item:
        heap[np.uint64(place)], place = get(heap, place - 1 >> 1), place - 1 >> 1
    heap[np.uint64(place)] = item
    return size + 1


@inlined
def _drop_the_first(heap: Array, size: int) -> int:
    """Remove the least item of a binary heap. Gives its new size."""
    size -= 1
    item, place = get(heap, size), 0
    while 2 * place + 1 < size:
        lesser = 2 * place + 1 + (get(heap, 2 * place + 2) < get(heap, 2 * place + 1))
        if get(heap, lesser) >= item:
            break
        heap[np.uint64(place)], place = get(heap, lesser), lesser
    heap[np.uint64(place)] = item
    return size
