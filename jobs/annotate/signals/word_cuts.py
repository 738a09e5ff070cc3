"""Word tokenization as spaCy does it for English, since the filters' thresholds were tuned on its words.

Splitting at white space will not do. To spaCy a punctuation mark is a word, so `(see below).` has five, of which two
have letters, and Gopher's rule on words with letters is the one that drops the most prose.

Each *chunk*, which is a run of characters without white space, is cut in three steps:

1. Prefixes are cut from its start, such as quotes, brackets and currency signs.
2. Suffixes are cut from its end, such as commas, `n't`, a unit after a number, and a point that ends no abbreviation.
3. The rest is cut around infixes, such as a hyphen or a slash between letters, unless it is a URL.

spaCy also has a list of exceptions. Its abbreviations and contractions are covered, and its emoticons are not.
"""

import string

import numpy as np

from shardmill.base.arrays import Array
from shardmill.jobs.annotate.signals.characters import (
    ALONE,
    APOSTROPHE,
    BEFORE_POINT,
    CURRENCY,
    DIGIT,
    LOWER,
    MAY_BE_INFIX,
    MAY_CUT,
    OPERATOR,
    PREFIX,
    QUOTE,
    REPEATS,
    SEPARATOR,
    SPACE,
    SUFFIX,
    UPPER,
    Characters,
)
from shardmill.jobs.text.compiled import compiled, get, inlined

_POINT, _COMMA, _PLUS, _HYPHEN, _COLON, _SLASH, _AT, _APOSTROPHE, _UNDERSCORE = b".,+-:/@'_"
_QUESTION_MARK, _HASH, _CURLY_APOSTROPHE = map(ord, "?#\u2019")
_ALPHA = LOWER | UPPER
_LONGEST_LISTED, _LONGEST_ENDING = 7, 3


def _packed(words: str) -> Array:
    """Each of some short ASCII words as one integer: a 1, and then its bytes."""
    return np.array([int.from_bytes(b"\1" + word.encode()) for word in words.split()])


_ABBREVIATIONS = _packed(
    ". ".join(string.ascii_lowercase) + ". a.m. p.m. e.g. E.g. i.e. I.e. vs. co. Co. Corp. Inc. Ltd. Bros. "
    "Adm. Dr. Gen. Gov. Jr. Messrs. Mr. Mrs. Ms. Mt. Ph.D. Prof. Rep. Rev. Sen. St. "
    "Jan. Feb. Mar. Apr. Jun. Jul. Aug. Sep. Sept. Oct. Nov. Dec. "
    "Ala. Ariz. Ark. Calif. Colo. Conn. Del. Fla. Ga. Ill. Ind. Kan. Ky. La. Mass. Md. Mich. Minn. Miss. Mo. Mont. "
    "Neb. Nev. Okla. Ore. Pa. Tenn. Va. Wash. Wis."
)
_CONTRACTIONS = _packed("'s 'S 'd 'm n't 'll 're 've")
_UNITS = _packed("nm mm cm dm m km in ft yd ha mg g kg t oz lb mph K M G T kb KB mb MB gb GB tb TB am pm")


def word_cuts(characters: Characters) -> Array:
    """For each character, whether a word ends just before it."""
    cuts = np.zeros(len(characters.text), np.bool_)
    _cut_chunks(characters.text, characters.classes, cuts)
    return cuts


@compiled
def _cut_chunks(text: Array, classes: Array, cuts: Array) -> None:
    at = 0
    while at < len(text):
        if get(classes, get(text, at)) & SPACE:
            at += 1
            continue
        start, in_chunk = at, 0
        while not get(classes, get(text, at)) & SPACE:
            in_chunk |= get(classes, get(text, at))
            at += 1
        stop, cuts[at] = at, True
        at += 1
        if not in_chunk & MAY_CUT:  # most chunks are only letters
            continue
        while start < stop:
            length = _prefix(text, classes, start, stop)
            if not length:
                break
            start += length
            cuts[start] = True
        while start < stop:
            length = _suffix(text, classes, start, stop)
            if not length:
                break
            stop -= length
            cuts[stop] |= stop > start
        if in_chunk & MAY_BE_INFIX:
            _cut_infixes(text, classes, cuts, start, stop)


@inlined
def _prefix(text: Array, classes: Array, start: int, stop: int) -> int:
    """The length of the prefix with which the rest of a chunk begins, or 0."""
    first = get(text, start)
    if get(classes, first) & PREFIX or (first == _PLUS and not get(classes, get(text, start + 1)) & DIGIT):
        return 1
    length = 0
    while start + length < stop and get(text, start + length) == _POINT:
        length += 1
    return length if length > 1 else 0


@inlined
def _suffix(text: Array, classes: Array, start: int, stop: int) -> int:
    """The length of the suffix with which the rest of a chunk ends, or 0."""
    last, before = get(classes, get(text, stop - 1)), get(classes, get(text, stop - 2))
    if last & SUFFIX:
        return 1
    if stop - start < 2:
        return 0
    if get(text, stop - 1) == _POINT:
        length = 1
        while stop - length > start and get(text, stop - length - 1) == _POINT:
            length += 1
        if length > 1:
            return length
        follows_capitals = stop - start > 2 and before & get(classes, get(text, stop - 3)) & UPPER
        return int(bool(before & BEFORE_POINT or follows_capitals) and not _is_among(_ABBREVIATIONS, text, start, stop))
    if last & CURRENCY and before & DIGIT:
        return 1
    if last & _ALPHA:
        for length in range(1, min(_LONGEST_ENDING + 1, stop - start)):
            is_after_a_digit = get(classes, get(text, stop - length - 1)) & DIGIT
            if is_after_a_digit and _is_among(_UNITS, text, stop - length, stop):
                return length
            has_an_apostrophe = (before | get(classes, get(text, stop - length))) & APOSTROPHE
            if has_an_apostrophe and _is_among(_CONTRACTIONS, text, stop - length, stop):
                return length
    return 0


@inlined
def _is_among(words: Array, text: Array, start: int, stop: int) -> bool:
    """Whether a range of the text is one of some packed words."""
    if stop - start > _LONGEST_LISTED:
        return False
    packed = 1
    for at in range(start, stop):
        code = get(text, at)
        packed = packed << 8 | (_APOSTROPHE if code == _CURLY_APOSTROPHE else min(code, 255))
    for number in range(len(words)):  # noqa: SIM110
        if get(words, number) == packed:
            return True
    return False


@inlined
def _cut_infixes(text: Array, classes: Array, cuts: Array, start: int, stop: int) -> None:
    at, is_first = start + 1, True
    while at < stop:
        length = _infix(text, classes, at, stop) if get(classes, get(text, at)) & MAY_BE_INFIX else 0
        if length:
            if is_first and _is_a_url(text, classes, start, stop):
                return
            cuts[at], cuts[at + length], is_first = True, True, False
        at += max(length, 1)


@inlined
def _infix(text: Array, classes: Array, at: int, stop: int) -> int:
    """The length of the infix that begins at `at`, or 0."""
    code, own, length = get(text, at), get(classes, get(text, at)), 1
    if own & ALONE:
        return 1
    if own & REPEATS:
        longest = stop - at if code == _POINT else min(stop - at, 3)
        while length < longest and get(text, at + length) == code:
            length += 1
    if code == _POINT and length > 1:
        return length
    before = get(classes, get(text, at - 1))
    after = get(classes, get(text, at + length)) if at + length < stop else 0
    if code == _POINT:
        return int(bool(before & (LOWER | QUOTE) and after & (UPPER | QUOTE)))
    if code == _COMMA:
        return int(bool(before & _ALPHA and after & _ALPHA))
    if own & OPERATOR and before & DIGIT and at + 1 < stop:
        following = get(text, at + 1)
        if following == _HYPHEN or get(classes, following) & DIGIT:
            return 1
    return length if own & SEPARATOR and before & (_ALPHA | DIGIT) and after & _ALPHA else 0


@inlined
def _is_a_url(text: Array, classes: Array, start: int, stop: int) -> bool:
    """Whether a domain name stands at the start or after `://` or `@`, with at most a port and a path behind it."""
    at = start
    while at < stop:
        labels, label_start, is_lower = 1, at, True
        while at < stop:
            code = get(text, at)
            if code == _POINT and at > label_start:
                labels, label_start, is_lower = labels + 1, at + 1, True
            elif get(classes, code) & (_ALPHA | DIGIT) or (at > label_start and code in (_HYPHEN, _UNDERSCORE)):
                is_lower &= get(classes, code) & LOWER != 0
            else:
                break
            at += 1
        if labels > 1 and is_lower and at - label_start > 1:
            end = at
            if get(text, at) == _COLON and get(classes, get(text, at + 1)) & DIGIT:
                end += 1
                while get(classes, get(text, end)) & DIGIT:
                    end += 1
            if end >= stop or get(text, end) in (_SLASH, _QUESTION_MARK, _HASH):
                return True
        while at < stop and get(text, at) != _AT:
            if at > start + 1 and get(text, at) == _SLASH == get(text, at - 1) and get(text, at - 2) == _COLON:
                break
            at += 1
        at += 1
    return False
