"""What C4 asks of a line: whether it counts, which phrases it holds, and where its sentences begin.

C4 drops some lines, and judges the page by the others. Nothing is dropped here: such lines are left out of the counts.
"""

import numpy as np

from shardmill.base.arrays import Array
from shardmill.jobs.annotate.signals.characters import BRACKET, DIGIT, OPENS, SPACE, TERMINAL
from shardmill.jobs.text.compiled import get, inlined

FEWEST_CHUNKS, _LONGEST_CHUNK = 3, 1000  # in a line that counts. A chunk is what stands between white space
LOREM_IPSUM, JAVASCRIPT, POLICY = 1, 2, 4  # kinds of phrase
_POLICIES = "terms of use", "privacy policy", "cookie policy", "uses cookies", "use of cookies", "use cookies"
_KIND_OF_PHRASE = {"lorem ipsum": LOREM_IPSUM, "javascript": JAVASCRIPT} | dict.fromkeys(_POLICIES, POLICY)
_KINDS = np.array(list(_KIND_OF_PHRASE.values()))
_PHRASES = np.array([list(phrase.encode().ljust(16, b"\0")) for phrase in _KIND_OF_PHRASE])
_LETTER = 31  # the bits that tell ASCII's letters apart, in either case
_BEGINS_A_PHRASE = np.zeros(1 << 10, np.uint8)  # by those bits of two characters
_BEGINS_A_PHRASE[(_PHRASES[:, 0] & _LETTER) << 5 | _PHRASES[:, 1] & _LETTER] = 1
# Each phrase has one of these, and little other text does.
_PSUM, _VASC, _F_US, _LICY, _OOKI = np.frombuffer(b"psumvascf uslicyooki", "<i4")
_IN_LOWER_CASE = 0x20202020
_BLANK, _OPENING, _CLOSING, _CAPITAL_A, _CAPITAL_Z = b" []AZ"


@inlined
def has_a_long_chunk(text: Array, classes: Array, start: int, stop: int) -> bool:
    """From as far ahead as a chunk may reach, go back to the last white space, and on from there."""
    while start + _LONGEST_CHUNK < stop:
        at = start + _LONGEST_CHUNK
        while not get(classes, get(text, at)) & SPACE:
            if at == start:
                return True
            at -= 1
        start = at + 1
    return False


@inlined
def may_have_a_phrase(text: Array, start: int, stop: int) -> bool:
    """Rules the phrases out for most text, in a loop that takes several characters at once."""
    clues = 0
    for at in range(start, stop - 3):
        four = get(text, at) | get(text, at + 1) << 8 | get(text, at + 2) << 16 | get(text, at + 3) << 24
        lower = np.int32(four | _IN_LOWER_CASE)
        clues |= (lower == _PSUM) | (lower == _VASC) | (lower == _F_US) | (lower == _LICY) | (lower == _OOKI)
    return clues != 0


@inlined
def phrases_in(text: Array, start: int, stop: int) -> int:
    """The kinds of phrase that a line holds, in upper or lower case, as bits."""
    found = 0
    for at in range(start, stop):
        first, second = get(text, at) & _LETTER, get(text, at + 1) & _LETTER
        for phrase in range(len(_KINDS) * get(_BEGINS_A_PHRASE, first << 5 | second)):
            matched = 0
            while _PHRASES[phrase, matched]:  # the line's break ends any match
                code = get(text, at + matched)
                if _PHRASES[phrase, matched] != code | 32 * (_CAPITAL_A <= code <= _CAPITAL_Z):
                    break
                matched += 1
            found |= _KINDS[phrase] * (_PHRASES[phrase, matched] == 0)
    return found


@inlined
def begins_a_sentence(text: Array, classes: Array, start: int, in_word: int) -> bool:
    """Whether the word at `start` does, given that the last sentence has had its terminal mark.

    Punctuation still belongs to that sentence, unless more than one blank stands before it. That is spaCy's rule.
    """
    before = get(text, start - 1)
    if get(classes, before) & SPACE and (before != _BLANK or get(classes, get(text, start - 2)) & SPACE):
        return True
    return in_word & OPENS != 0 and not _is_a_citation(text, classes, start - 1)


@inlined
def ends_a_sentence(text: Array, classes: Array, start: int, stop: int, in_word: int) -> bool:
    """Whether a word is a terminal mark, or has one before a citation, as `end.[1]` has."""
    if not in_word & TERMINAL:
        return False
    for at in range(start + 1, stop if in_word & BRACKET else start):
        if get(classes, get(text, at - 1)) & TERMINAL and _is_a_citation(text, classes, at):
            return True
    return stop - start == 1


@inlined
def _is_a_citation(text: Array, classes: Array, at: int) -> bool:
    """Whether a number in square brackets begins here. C4 removes those before it counts sentences."""
    if get(text, at) != _OPENING:
        return False
    at += 1
    while get(classes, get(text, at)) & DIGIT:
        at += 1
    return get(text, at) == _CLOSING
