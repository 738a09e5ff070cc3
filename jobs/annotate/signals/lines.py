"""One pass over each row's lines and paragraphs: what Gopher's repetition rules and FineWeb's rules count.

Here only a newline ends a line, and two or more end a paragraph. A line or a paragraph is a duplicate if an earlier one
in its row has the same 64-bit hash.
"""

import numpy as np

from shardmill.base.arrays import Array
from shardmill.jobs.annotate.signals.characters import NEWLINE, SPACE, TERMINAL, VISIBLE, Characters
from shardmill.jobs.annotate.signals.hashing import extend, slot_for
from shardmill.jobs.text.compiled import compiled, get, inlined

_LONGEST_SHORT_LINE = 30
_PARAGRAPH = 1 << 62  # starts the hash of a paragraph, which is that of its lines' hashes
_SPARE_SLOTS = 256
_OF_GOPHER = "lines", "dup_lines", "dup_line_chars", "paragraphs", "dup_paragraphs", "dup_paragraph_chars"
_OF_FINEWEB = "visible_lines", "punct_lines", "short_lines", "dup_visible_chars"
_COUNTS = np.dtype([(name, np.int64) for name in _OF_GOPHER + _OF_FINEWEB])


def count_lines(characters: Characters) -> Array:
    """The counts of each row. A visible line is one that has more than white space."""
    text, starts, stops = characters.text, characters.starts, characters.stops
    counts = np.zeros(len(starts), _COUNTS)
    # One set holds a row's lines and paragraphs. Each is followed by a newline of its own, but for the last two.
    slots = np.minimum(characters.counts["newlines"], 2 * characters.counts["line_ends"]) * 5 // 4 + _SPARE_SLOTS
    _scan(text, starts, stops, characters.classes, counts, slots, np.empty(slots.max(initial=0), np.int64))
    return counts


@compiled
def _scan(text: Array, starts: Array, stops: Array, classes: Array, rows: Array, slots: Array, seen: Array) -> None:
    for row in range(len(starts)):
        at, stop, counts = starts[row], stops[row], rows[row]
        for slot in range(slots[row]):
            seen[np.uint64(slot)] = 0
        if at < stop:  # Gopher splits at runs of newlines, which leaves an empty line at either end that has one
            counts["lines"] = int(get(text, at) == NEWLINE) + int(get(text, stop - 1) == NEWLINE)
            counts["dup_lines"] = counts["lines"] == 2
        first, last = _without_margins(text, classes, at, stop)  # paragraphs lie between these
        paragraph_start, paragraph = first, _PARAGRAPH
        while at < stop:
            start, line, in_line = at, 0, 0
            while get(text, at) != NEWLINE:
                line, in_line = extend(line, get(text, at)), in_line | get(classes, get(text, at))
                at += 1
            if at > start:
                _count_line(text, classes, start, at, in_line, _add(seen, slots[row], line), counts)
            if max(start, first) < min(at, last):
                if start < first or at > last:
                    line = _hash_of_range(text, max(start, first), min(at, last))
                paragraph = extend(paragraph, line)
                if at >= last or get(text, at + 1) == NEWLINE:
                    is_a_duplicate = _add(seen, slots[row], paragraph)
                    counts["paragraphs"] += 1
                    counts["dup_paragraphs"] += is_a_duplicate
                    counts["dup_paragraph_chars"] += is_a_duplicate * (min(at, last) - paragraph_start)
                    paragraph = _PARAGRAPH
            elif at == start and at > first:
                paragraph_start = at + 1
            at += 1


@inlined
def _without_margins(text: Array, classes: Array, start: int, stop: int) -> tuple[int, int]:
    while start < stop and get(classes, get(text, stop - 1)) & SPACE:
        stop -= 1
    while start < stop and get(classes, get(text, start)) & SPACE:
        start += 1
    return start, stop


@inlined
def _hash_of_range(text: Array, start: int, stop: int) -> int:
    value = 0
    for at in range(start, stop):
        value = extend(value, get(text, at))
    return value


@inlined
def _count_line(text: Array, classes: Array, start: int, stop: int, in_line: int, repeats: bool, counts: Array) -> None:
    counts["lines"] += 1
    counts["dup_lines"] += repeats
    counts["dup_line_chars"] += repeats * (stop - start)
    if in_line & VISIBLE:
        counts["visible_lines"] += 1
        counts["punct_lines"] += get(classes, get(text, stop - 1)) & TERMINAL != 0
        counts["short_lines"] += stop - start <= _LONGEST_SHORT_LINE
        counts["dup_visible_chars"] += repeats * (stop - start)


@inlined
def _add(seen: Array, slots: int, value: int) -> bool:
    """Add a hash to a set, and say whether it was there."""
    slot = slot_for(seen, slots, value | 1)
    was_there = seen[slot] != 0
    seen[slot] = value | 1
    return bool(was_there)
