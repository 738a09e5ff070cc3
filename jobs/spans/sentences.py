"""Removing from a text the lines and sentences that lie wholly within some ranges of it.

A repeated span begins and ends wherever its copies part ways, often within a word. To cut it as it is would leave half
sentences, and to widen it would remove text that is not repeated. So it shrinks. A text is read as sentences, with
*gaps* of white space between them. A line's end is also a sentence's. Of the two gaps around a cut, one remains.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence

_WHITE = " \n\t\r\f\v\u00a0\u3000"
# Full stops of the Latin, Greek, Armenian, Arabic, Indic, Tibetan, Myanmar, Ethiopic and Khmer scripts.
_STOPS = ".!?\u2026\u037e\u0589\u061f\u06d4\u0964\u0965\u0f0d\u104b\u1362\u1367\u17d4"
_UNSPACED_STOPS = "\u3002\uff01\uff1f\uff61"  # of Chinese and Japanese, which need no space after them
_CLOSERS = "\"')\\]\u00bb\u2019\u201d\u300d\u300f\uff09"
_THAI_AND_LAO = "\u0e01-\u0eff"  # which have no full stop, and put a space only between sentences or clauses
# Each match ends with a gap, which is the last group that takes part. The class in front lets `re` skip ahead quickly.
_GAP = re.compile(
    rf"""[\n{_STOPS}{_UNSPACED_STOPS}{_THAI_AND_LAO}] (?:
        (?<=\n) [{_WHITE}]*
      | (?<=[{_UNSPACED_STOPS}]) [{_UNSPACED_STOPS}{_CLOSERS}]* ([{_WHITE}]*)
      | (?<=[{_THAI_AND_LAO}]) ([{_WHITE}]+) (?=[{_THAI_AND_LAO}])
      | (?<=[{_STOPS}])
        (?<!\b[A-Za-z]\.) (?<!\b(?:Dr|Mr|Ms|St|vs)\.) (?<!\bMrs\.)  # an initial, "e.g." or a title
        (?<!^\d\.) (?<!^\d\d\.)  # the number of an item in a list
        [{_CLOSERS}]* ([{_WHITE}]+)
    )""",
    re.VERBOSE | re.MULTILINE,
)


def without_sentences(text: str, ranges: Sequence[tuple[int, int]]) -> str:
    """The text without each sentence that lies within one range of characters. The ranges' starts and stops rise."""
    starts, stops = _sentences(text, sorted(place for bounds in ranges for place in bounds))
    remaining, at = [], 0
    for first, stop in _merged((bisect_left(starts, low), bisect_right(stops, high)) for low, high in ranges):
        if stop - first == len(starts):
            return ""
        before = stops[first - 1] if first else 0
        after = starts[stop] if stop < len(starts) else len(text)
        gaps = text[before : starts[first]], text[stops[stop - 1] : after]
        remaining += [text[at:before], _joint(*gaps, is_first=first == 0, is_last=stop == len(starts))]
        at = after
    return "".join([*remaining, text[at:]])


def _sentences(text: str, places: list[int]) -> tuple[list[int], list[int]]:
    """Where each sentence starts, and where each stops. No sentence begins or ends with white space.

    Only the lines of some rising places are searched. Whatever lies between those counts as one sentence.
    """
    starts, stops, end = [len(text) - len(text.lstrip(_WHITE))], [], len(text.rstrip(_WHITE))
    for place in places:
        if place < starts[-1]:
            continue
        for gap in _GAP.finditer(text, max(text.rfind("\n", starts[-1], place), starts[-1]), end):
            if gap.end() == end:
                continue
            stop = gap.start(gap.lastindex or 0)
            while text[stop - 1] in _WHITE:
                stop -= 1
            stops.append(stop)
            starts.append(gap.end())
            if gap.end() > place:
                break
        else:
            break  # the last sentence has all the other places
    return (starts, [*stops, end]) if end else ([], [])


def _merged(ranges: Iterable[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """Merge rising ranges that touch or overlap, and leave out the empty ones."""
    first = stop = 0
    for low, high in ranges:
        if low < high:
            if low > stop:
                if first < stop:
                    yield first, stop
                first = low
            stop = high
    if first < stop:
        yield first, stop


def _joint(before: str, after: str, is_first: bool, is_last: bool) -> str:
    """What replaces a cut and its two gaps: the one with more line breaks, and the next line's indentation."""
    _, has_a_line_break, indentation = after.rpartition("\n")
    if is_first:
        return indentation if has_a_line_break else before
    if is_last or after.count("\n") > before.count("\n"):
        return after
    if has_a_line_break:
        return before[: before.rindex("\n") + 1] + indentation
    return before or after
