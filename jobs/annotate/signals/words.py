"""One pass over each row's words, line by line: what Gopher's quality rules and C4's rules count.

Here a line ends wherever Python's `splitlines` ends one. A loop for each word would stall at every word's end, which a
processor cannot predict. So a loop without branches reads a line's words into a buffer, and another counts them.
"""

from dataclasses import dataclass

import numpy as np

from shardmill.base.arrays import Array
from shardmill.jobs.annotate.signals.c4 import (
    FEWEST_CHUNKS,
    JAVASCRIPT,
    LOREM_IPSUM,
    POLICY,
    begins_a_sentence,
    ends_a_sentence,
    has_a_long_chunk,
    may_have_a_phrase,
    phrases_in,
)
from shardmill.jobs.annotate.signals.characters import CONTENT, CURLY, LETTER, LINE_BREAK, SPACE, TERMINAL, Characters
from shardmill.jobs.annotate.signals.hashing import extend, hash_of
from shardmill.jobs.annotate.signals.word_cuts import word_cuts
from shardmill.jobs.text.compiled import compiled, get, inlined

MOST_HASHED = 1_000_000  # of a row's words. Gopher passes no row that has more than 125,000
_BUFFERED = 256
_POINT, _HYPHEN, _BULLET, _ELLIPSIS = map(ord, ".-\u2022\u2026")

_STOP_WORDS = np.array([hash_of(word) for word in ("the", "be", "to", "of", "and", "that", "have", "with")])
_STOP_WORD_OF_BYTE = np.zeros(256, np.uint8)  # the one that a word can be, by the top byte of its hash
_STOP_WORD_OF_BYTE[_STOP_WORDS >> 56 & 255] = range(len(_STOP_WORDS))

_OF_WORDS = "words", "content_words", "content_chars", "alpha_words", "stop_word_bits", "hashed_words", "hashed_chars"
_OF_LINES = "lines", "bullet_lines", "ellipsis_lines", "sentences", "lorem_ipsum_lines", "curly_lines"
_COUNTS = np.dtype([(name, np.int64) for name in _OF_WORDS + _OF_LINES])
_WORD = np.dtype([(name, np.int64) for name in ("hash", "classes", "length", "stop")])


@dataclass(frozen=True)
class Words:
    """The counts of each row, and the first `MOST_HASHED` words of all rows, end to end."""

    counts: Array  # `hashed_chars` is the length of the text that holds the row's `hashed_words`
    hashes: Array
    offsets: Array  # the total length of the words before each one

    @classmethod
    def of(cls, characters: Characters) -> "Words":
        text, starts, stops, cuts = characters.text, characters.starts, characters.stops, word_cuts(characters)
        most = int(np.minimum(stops - starts, MOST_HASHED).sum())
        counts, hashes, offsets = np.zeros(len(starts), _COUNTS), np.empty(most, np.int64), np.empty(most + 1, np.int64)
        _scan(text, starts, stops, characters.classes, cuts, np.empty(_BUFFERED, _WORD), counts, hashes, offsets)
        return cls(counts, hashes, offsets)


@compiled
def _scan(
    text: Array,
    starts: Array,
    stops: Array,
    classes: Array,
    cuts: Array,
    words: Array,
    rows: Array,
    hashes: Array,
    offsets: Array,
) -> None:
    hashed = offsets[0] = 0
    for row in range(len(starts)):
        counts, at = rows[row], starts[row]
        counts["hashed_chars"] = stops[row] - at
        row_may_have_a_phrase = may_have_a_phrase(text, at, stops[row])
        while at < stops[row]:
            first = last = at  # these become the bounds of the line without its margins
            chunks, in_line, sentences, has_ended = 0, 0, 1, False
            while not get(classes, get(text, at)) & LINE_BREAK:  # only a long line fills the buffer more than once
                at, count = _read_words(text, classes, cuts, at, words)
                if not count:
                    break
                first = first if in_line else words[0]["stop"] - words[0]["length"]
                last = words[count - 1]["stop"]
                hashed = _keep_hashes(words, count, starts[row], counts, hashes, offsets, hashed)
                new_chunks, in_words = _count_words(text, classes, words, count, counts)
                chunks, in_line = chunks + new_chunks, in_line | in_words
                for each in range(count if in_line & TERMINAL else 0):
                    stop, length, in_word = words[each]["stop"], words[each]["length"], words[each]["classes"]
                    if has_ended and begins_a_sentence(text, classes, stop - length, in_word):
                        sentences, has_ended = sentences + 1, False
                    has_ended |= ends_a_sentence(text, classes, stop - length, stop, in_word)
            at += 1
            _count_line(text, first, last, counts)
            if chunks >= FEWEST_CHUNKS and not has_a_long_chunk(text, classes, first, last):
                is_suspect = row_may_have_a_phrase and may_have_a_phrase(text, first, last)
                _count_for_c4(phrases_in(text, first, last) if is_suspect else 0, in_line, sentences, counts)


@inlined
def _read_words(text: Array, classes: Array, cuts: Array, at: int, words: Array) -> tuple[int, int]:
    """Read up to the line's end, or until the buffer is full. Gives where that is, and the number of words."""
    count = value = in_word = length = 0
    while count < _BUFFERED:
        code = get(text, at)
        own = get(classes, code)
        if own & LINE_BREAK:
            break
        at += 1
        value, in_word, length = extend(value, code), in_word | own, length + 1
        word = words[np.uint64(count)]  # written at each character, so it is right after the last
        word["hash"], word["classes"], word["length"], word["stop"] = value, in_word, length, at
        count += get(cuts, at)
        goes_on = (get(cuts, at) | own & SPACE) - 1  # all bits or none
        value, in_word, length = value & goes_on, in_word & goes_on, length & goes_on
    return at, count


@inlined
def _keep_hashes(
    words: Array, count: int, row_start: int, counts: Array, hashes: Array, offsets: Array, hashed: int
) -> int:
    """Add the buffer's words to the `hashed` ones of the batch, as far as the row may have more. Gives their number."""
    taken, length = min(count, MOST_HASHED - counts["hashed_words"]), get(offsets, hashed)
    for each in range(taken):
        length += words[each]["length"]
        hashes[np.uint64(hashed + each)], offsets[np.uint64(hashed + each + 1)] = words[each]["hash"], length
    if taken < count and counts["words"] <= MOST_HASHED:
        counts["hashed_chars"] = words[taken]["stop"] - words[taken]["length"] - row_start
    counts["hashed_words"] += taken
    return hashed + taken


@inlined
def _count_words(text: Array, classes: Array, words: Array, count: int, counts: Array) -> tuple[int, int]:
    """Add the buffer's words to a row's counts. Gives how many of them end a chunk, and all their classes."""
    chunks = in_words = content_words = content_chars = alpha_words = stop_word_bits = 0
    for each in range(count):
        word = words[each]
        has_content, stop_word = word["classes"] & CONTENT != 0, get(_STOP_WORD_OF_BYTE, word["hash"] >> 56 & 255)
        chunks += get(classes, get(text, word["stop"])) & SPACE
        in_words |= word["classes"]
        content_words += has_content
        content_chars += has_content * word["length"]
        alpha_words += word["classes"] & LETTER != 0
        stop_word_bits |= (get(_STOP_WORDS, stop_word) == word["hash"]) << np.int64(stop_word)
    counts["words"] += count
    counts["content_words"] += content_words
    counts["content_chars"] += content_chars
    counts["alpha_words"] += alpha_words
    counts["stop_word_bits"] |= stop_word_bits
    return chunks, in_words


@inlined
def _count_line(text: Array, first: int, last: int, counts: Array) -> None:
    counts["lines"] += 1
    if first < last:
        has_points = last - first > 2 and get(text, last - 1) == get(text, last - 2) == get(text, last - 3) == _POINT
        counts["bullet_lines"] += get(text, first) == _HYPHEN or get(text, first) == _BULLET
        counts["ellipsis_lines"] += has_points or get(text, last - 1) == _ELLIPSIS


@inlined
def _count_for_c4(phrases: int, in_line: int, sentences: int, counts: Array) -> None:
    """C4 asks in this order, so a line about JavaScript may hold a curly bracket, and one about cookies may not."""
    counts["lorem_ipsum_lines"] += phrases & LOREM_IPSUM != 0
    if not phrases & JAVASCRIPT:
        counts["curly_lines"] += in_line & CURLY != 0
        counts["sentences"] += 0 if phrases & POLICY else sentences
