"""fastText's inference as compiled loops, for models of words and word n-grams under a softmax.

The quality models of the open recipes are of that kind. The library runs them so fast that decoding the stored ids and
starting the workers would add a third to its time. Its own time goes into reading a stream one character at a time and
into waiting for rows of weights, which these loops ask for ahead.

Every sum is taken in the library's order and in its types, so that the probabilities are the same to the last bit.
"""

import math
from typing import Any

import numpy as np

from shardmill.base.arrays import Array
from shardmill.jobs.text.compiled import compiled, inlined, prefetch

_IS_SEPARATOR = np.isin(np.arange(256), list(b" \n\r\t\v\f\0"))
_LABEL_PREFIX = np.frombuffer(b"__label__", np.uint8)
_FNV_BASIS, _FNV_PRIME, _NGRAM_FACTOR = 2166136261, 16777619, 116049371
_AFTER_A_WORD = 10  # the bytes of a dictionary's entry that follow its word
_ROWS_AHEAD, _FLOATS_IN_A_CACHE_LINE = 12, 16
_ADDED_TO_EACH = 1e-5  # by the library, before it takes a probability's logarithm


@compiled
def index_dictionary(dictionary: Array, entries: int) -> tuple[Array, Array]:
    """Where each entry starts in the dictionary's bytes, and an open-addressing table of (hash, entry) pairs."""
    slots = 2
    while slots < 2 * entries:
        slots *= 2
    starts, table = np.zeros(entries + 1, np.int64), np.full((slots, 2), -1, np.int32)
    for entry in range(entries):
        stop = starts[entry]
        while dictionary[stop]:
            stop += 1
        starts[entry + 1], hash_ = stop + _AFTER_A_WORD, _hash(dictionary, starts[entry], stop)
        slot = hash_ & (slots - 1)
        while table[slot, 1] >= 0:
            slot = (slot + 1) & (slots - 1)
        table[slot, 0], table[slot, 1] = hash_, entry
    return starts, table


@compiled
def rows_of_line(
    line: Array, dictionary: Array, starts: Array, table: Array, words: int, ngram: int, buckets: int
) -> Array:
    """The input rows of a line that ends in a separator: those of its known words, and then those of all n-grams."""
    hashes, rows = np.empty(len(line) // 2, np.int32), np.empty(len(line) // 2 * max(ngram, 1), np.int32)
    word_count = row_count = start = 0
    for stop in range(len(line)):
        if _IS_SEPARATOR[line[stop]]:
            if stop > start:
                hash_ = _hash(line, start, stop)
                entry = _entry_of(line, start, stop, hash_, dictionary, starts, table)
                if 0 <= entry < words:
                    rows[row_count] = entry
                    row_count += 1
                if entry < words and (entry >= 0 or not _is_like_a_label(line, start, stop)):
                    hashes[word_count] = hash_
                    word_count += 1
            start = stop + 1
    for first in range(word_count):
        combined = np.uint64(np.int64(hashes[first]))
        for last in range(first + 1, min(first + ngram, word_count)):
            combined = combined * np.uint64(_NGRAM_FACTOR) + np.uint64(np.int64(hashes[last]))
            rows[row_count] = words + np.int64(combined % np.uint64(buckets))
            row_count += 1
    return rows[:row_count]


@inlined
def _hash(data: Array, start: int, stop: int) -> Any:
    """FNV-1a, but on signed bytes and with a signed result."""
    hash_ = np.uint32(_FNV_BASIS)
    for place in range(start, stop):
        hash_ = np.uint32((hash_ ^ np.uint32(np.int8(data[place]))) * np.uint32(_FNV_PRIME))
    return np.int32(hash_)


@inlined
def _entry_of(line: Array, start: int, stop: int, hash_: int, dictionary: Array, starts: Array, table: Array) -> int:
    """A word's number in the dictionary, or -1."""
    slot = hash_ & (len(table) - 1)
    while table[slot, 1] >= 0:
        entry = table[slot, 1]
        is_alike = table[slot, 0] == hash_ and starts[entry + 1] - starts[entry] - _AFTER_A_WORD == stop - start
        if is_alike and _are_equal(line, start, dictionary, starts[entry], stop - start):
            return int(entry)
        slot = (slot + 1) & (len(table) - 1)
    return -1


@inlined
def _is_like_a_label(line: Array, start: int, stop: int) -> bool:
    return stop - start >= len(_LABEL_PREFIX) and _are_equal(line, start, _LABEL_PREFIX, 0, len(_LABEL_PREFIX))


@inlined
def _are_equal(data: Array, start: int, other: Array, other_start: int, length: int) -> bool:
    place = 0
    while place < length and data[start + place] == other[other_start + place]:
        place += 1
    return place == length


@compiled
def probabilities(rows: Array, inputs: Array, outputs: Array) -> Array:
    """Each label's probability, given at least one input row."""
    hidden, scores = np.zeros(inputs.shape[1], np.float32), np.zeros(len(outputs), np.float32)
    for place in range(len(rows)):
        later_row = rows[min(place + _ROWS_AHEAD, len(rows) - 1)]
        for column in range(0, len(hidden) + _FLOATS_IN_A_CACHE_LINE - 1, _FLOATS_IN_A_CACHE_LINE):
            prefetch(inputs.ctypes.data + inputs.itemsize * (later_row * len(hidden) + column))
        _add_row(inputs, rows[place], hidden)
    share, highest, total = np.float32(1 / len(rows)), np.float32(-np.inf), np.float32(0)
    for label in range(len(outputs)):
        for column in range(len(hidden)):
            scores[label] += outputs[label, column] * (hidden[column] * share)
        highest = max(highest, scores[label])
    for label in range(len(scores)):
        scores[label] = math.exp(np.float64(scores[label] - highest))
        total += scores[label]
    for label in range(len(scores)):
        scores[label] = math.exp(np.float32(math.log(np.float64(scores[label] / total) + _ADDED_TO_EACH)))
    return scores


@inlined
def _add_row(matrix: Array, row: int, sums: Array) -> None:
    for column in range(len(sums)):
        sums[column] += matrix[row, column]
