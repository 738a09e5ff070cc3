"""Cutting normalized text into words and the symbols that count between them.

Operators, signs and brackets always count: `age >= 18` is not `age < 18`. Sentence punctuation does not: "Stop!" is
"stop". But the same characters serve both ends, as in `a != b`, `5!`, `x[1:]` and `max(3, -2)`, so each is judged by
its neighbours. A *gap* is all that lies between two words, or between a word and an end of its row.

A strict scan also counts quotes, hyphens, and the commas, colons and semicolons of code. `dedup` is strict, since a
wrong mark loses a text. `decontaminate` is not, since a missed one leaks a test.
"""

import string

import numpy as np

from shardmill.base.arrays import Array
from shardmill.jobs.text.compiled import compiled, inlined

# Kinds of word. One character of a script without spaces is a word of its own.
WORD, NUMBER, SINGLE_LETTER, UNSPACED = range(4)
# Roles of a symbol: when it counts.
_NEVER, _ALWAYS, _IF_STRICT, _IN_CODE, _BETWEEN_NUMBERS = range(5)
_SPACE, _APOSTROPHE, _POINT, _COMMA, _COLON, _SEMICOLON, _BANG, _HYPHEN, _EQUALS, _CLOSING = b" '.,:;!-=)"
_QUESTION_MARK, _UNDERSCORE, _BACKSLASH, _N = b"?_\\n"
_MULTIPLIER, _HALF = np.uint64(0xD6E8FEB86659FD93), np.uint64(32)


def _table(characters: str) -> Array:
    """For each byte, whether it is one of these."""
    return np.isin(np.arange(256), list(characters.encode()))


_IS_DIGIT = _table(string.digits)
_IS_LETTER = _table(string.ascii_lowercase + "_") | (np.arange(256) >= 0x80)
_IS_IN_A_WORD = _IS_DIGIT | _IS_LETTER
_IS_STOP = _table(".,;:!?")
_IS_QUOTE = _table("'\"`")
_IS_OPERATOR = _table("+-*/=<>|&^~\\#@")
_IS_DRAWING = _table(".#*")  # beside a lone point, as in a grid
_IS_OPENING = _table("([{$")


@compiled
def scan(text: Array, row_offsets: Array, strict: bool) -> tuple[Array, Array, Array, Array, Array, Array, Array]:
    """For the words: each one's hash, kind, range in the text, and the rows' offsets among them.

    Then the bytes of the symbols that count, and the gaps' offsets among those. A row of n words has n + 1 gaps.
    """
    rows, most_words = len(row_offsets) - 1, len(text) // 2 + 1
    hashes, kinds = np.empty(most_words, np.uint64), np.empty(most_words, np.uint8)
    starts, stops = np.empty(most_words, np.int64), np.empty(most_words, np.int64)
    symbols, roles = np.empty(len(text), np.uint8), np.empty(len(text), np.uint8)
    offsets, gap_offsets = np.zeros(rows + 1, np.int64), np.zeros(most_words + rows + 1, np.int64)
    has_code = np.zeros(most_words + rows, np.bool_)
    word = symbol = 0
    for row in range(rows):
        own, at = text[row_offsets[row] : row_offsets[row + 1]], 0
        while at < len(own):
            if own[at] == _SPACE:
                at += 1
            elif _IS_IN_A_WORD[own[at]]:
                gap_offsets[word + row + 1] = symbol
                hashes[word], stop = _read_word(own, at)
                kinds[word] = _kind_of(own[at], stop - at)
                starts[word], stops[word] = row_offsets[row] + at, row_offsets[row] + stop
                word, at = word + 1, stop
            else:
                stop = _end_of_run(own, at)
                for place in range(at, stop):
                    role = _role_of_stop(own, place, at, stop) if _IS_STOP[own[at]] else _role_of_symbol(own, place)
                    symbols[symbol], roles[symbol] = own[place], role
                    has_code[word + row] |= role == _ALWAYS
                    symbol += 1
                at = stop
        offsets[row + 1], gap_offsets[word + row + 1] = word, symbol
    counted = _keep_those_that_count(symbols, roles, gap_offsets, has_code, kinds, offsets, strict)
    return (
        hashes[:word],
        kinds[:word],
        starts[:word],
        stops[:word],
        offsets,
        symbols[:counted],
        gap_offsets[: word + rows + 1],
    )


@compiled
def without_markup(text: Array) -> Array:
    """With spaces for the underscores around a word, as in `_emphasis_`, and for the `\\n` of text inside JSON."""
    plain, at = text.copy(), 0
    while at < len(text):
        stop = at + 1
        if text[at] == _BACKSLASH and _byte(text, stop) == _N:
            plain[at], plain[stop] = _SPACE, _SPACE
        elif text[at] == _UNDERSCORE:
            while _byte(text, stop) == _UNDERSCORE:
                stop += 1
            if not (_IS_IN_A_WORD[_byte(plain, at - 1)] and _IS_IN_A_WORD[_byte(text, stop)]):
                plain[at:stop] = _SPACE
        at = stop
    return plain


@compiled
def hash_ranges(data: Array, starts: Array, stops: Array) -> Array:
    """A hash of each range of some bytes. An empty one gives 0."""
    hashes = np.empty(len(starts), np.uint64)
    for number in range(len(starts)):
        value = np.uint64(0)
        for at in range(starts[number], stops[number]):
            value = _hash_on(value, data[at])
        hashes[number] = _hash_on(value, 0)
    return hashes


@inlined
def _hash_on(value: np.uint64, byte: int) -> np.uint64:
    value = (value + np.uint64(byte)) * _MULTIPLIER
    return value ^ (value >> _HALF)


@inlined
def _byte(row: Array, at: int) -> np.uint8:
    """Outside a row there are only spaces."""
    return np.uint8(row[at] if 0 <= at < len(row) else _SPACE)


@inlined
def _read_word(row: Array, at: int) -> tuple[np.uint64, int]:
    """Its hash, and where it stops. `1.5` and `1,000` are one word each, and `don't` is `dont`."""
    value = np.uint64(0)
    while at < len(row):
        byte = row[at]
        if _IS_IN_A_WORD[byte] or (byte in (_POINT, _COMMA) and _joins_digits(row, at)):
            value = _hash_on(value, byte)
        elif not (byte == _APOSTROPHE and _joins_words(row, at) and not _is_a_single_letter(row, at - 1)):
            break
        at += 1
    return _hash_on(value, 0), at


@inlined
def _kind_of(first_byte: int, size: int) -> int:
    if _IS_DIGIT[first_byte]:
        return NUMBER
    if size == 1:
        return SINGLE_LETTER
    return UNSPACED if first_byte >= 0xE0 and size <= 4 else WORD


@inlined
def _joins_digits(row: Array, at: int) -> bool:
    return bool(_IS_DIGIT[_byte(row, at - 1)] and _IS_DIGIT[_byte(row, at + 1)])


@inlined
def _joins_words(row: Array, at: int) -> bool:
    return bool(_IS_LETTER[_byte(row, at - 1)] and _IS_LETTER[_byte(row, at + 1)])


@inlined
def _is_a_single_letter(row: Array, at: int) -> bool:
    """As a variable is, and the t of `don't` is not."""
    before = _byte(row, at - 1)
    is_first = not _IS_LETTER[before] and not (before == _APOSTROPHE and _IS_LETTER[_byte(row, at - 2)])
    return bool(_IS_LETTER[_byte(row, at)] and is_first and not _IS_LETTER[_byte(row, at + 1)])


@inlined
def _end_of_run(row: Array, at: int) -> int:
    """A run of `. , ; : ! ?`, such as `?.` or `...`, is judged as a whole. Any other symbol is a run by itself."""
    stop = at + 1
    while _IS_STOP[row[at]] and _IS_STOP[_byte(row, stop)]:
        stop += 1
    return stop


@inlined
def _role_of_stop(row: Array, at: int, start: int, stop: int) -> int:
    """For one of `. , ; : ! ?`, in a run of them from `start` to `stop`."""
    byte, before, after = row[at], _byte(row, start - 1), _byte(row, stop)
    is_a_separator = byte in (_COMMA, _SEMICOLON)
    if not is_a_separator and after != _SPACE and not _IS_QUOTE[after]:  # a.b, !x, x[1:]
        return _ALWAYS
    if _IS_OPERATOR[before] or (before == _SPACE and stop - start > 1 and row[stop - 1] != _POINT):  # *?, a ?? b
        return _ALWAYS
    if _IS_OPENING[before] and not is_a_separator:  # (! ok), $?
        return _ALWAYS
    if byte == _QUESTION_MARK and _byte(row, at + 1) == _SEMICOLON:
        return _ALWAYS
    if byte == _POINT and before == _SPACE:
        if stop - start == 2:  # cd ..
            return _ALWAYS
        if _IS_DRAWING[_byte(row, start - 2)] or _IS_DRAWING[_byte(row, stop + 1)]:
            return _IN_CODE
    if byte == _BANG:
        is_a_factorial = _IS_DIGIT[before] or before == _CLOSING or _is_a_single_letter(row, start - 1)
        if is_a_factorial or _byte(row, stop + 1) == _EQUALS:  # WordPiece gives `!=` back as `! =`
            return _ALWAYS
    if byte == _COMMA and before == _SPACE and after == _SPACE:
        return _NEVER
    return _IN_CODE if is_a_separator or byte == _COLON else _BETWEEN_NUMBERS


@inlined
def _role_of_symbol(row: Array, at: int) -> int:
    """Prose has quotes and hyphens too. The prime in `f'(x)` and the minus in `x-y` or `7-3` are neither."""
    byte = row[at]
    if byte == _APOSTROPHE and (_is_a_single_letter(row, at - 1) or _byte(row, at - 1) == _APOSTROPHE):
        return _ALWAYS
    if byte == _HYPHEN and _joins_words(row, at):
        return _ALWAYS if _is_a_single_letter(row, at - 1) and _is_a_single_letter(row, at + 1) else _IF_STRICT
    return _IF_STRICT if _IS_QUOTE[byte] else _ALWAYS


@inlined
def _keep_those_that_count(
    symbols: Array, roles: Array, gap_offsets: Array, has_code: Array, kinds: Array, offsets: Array, strict: bool
) -> int:
    """Move them to the front, with the gaps' offsets. A gap is in code if it or its neighbour has an operator."""
    kept = start = 0
    for row in range(len(offsets) - 1):
        first, last = offsets[row] + row, offsets[row + 1] + row
        for gap in range(first, last + 1):
            stop = gap_offsets[gap + 1]
            if start < stop:
                is_between_numbers = first < gap < last and kinds[gap - row - 1] == NUMBER == kinds[gap - row]
                is_in_code = has_code[max(gap - 1, first)] or has_code[gap] or has_code[min(gap + 1, last)]
                for at in range(start, stop):
                    role = roles[at]
                    counts_if_strict = role == _IF_STRICT or is_between_numbers or (role == _IN_CODE and is_in_code)
                    if role == _ALWAYS or (strict and role != _NEVER and counts_if_strict):
                        symbols[kept] = symbols[at]
                        kept += 1
            gap_offsets[gap + 1], start = kept, stop
    return kept
