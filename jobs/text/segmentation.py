"""Word segmentation: splitting normalized text into words, and the symbols between them that change its meaning.

The usual way to compare texts drops all punctuation, which makes `age >= 18` the same as `age < 18`. Keeping all of it
makes "Stop!" differ from "stop". So operators, signs and brackets *count*, and sentence punctuation does not. The same
characters serve both ends, as in `a != b`, `5!`, `x[1:]` and `max(3, -2)`, so each is judged by its neighbours.

- A *word* is a run of letters, digits and underscores. Its *kind* says how much it tells about a text: a number or a
  single letter tells less than a real word.
- A *symbol* is any other byte but the space. Its *role* says when it counts.
- A *gap* is what lies between two words, or between a word and an end of its row, so a row of n words has n + 1 gaps.
  Words and gaps are each numbered through all the rows: word `w` of row `r` lies between gaps `w + r` and `w + r + 1`.

So `f(x) >= 1, ok!` has the words `f`, `x`, `1` and `ok`. Of its five gaps, the second keeps `(` and the third `)>=`.

A *strict* scan also counts quotes, hyphens, punctuation between numbers, and the commas, colons and semicolons of code,
such as the comma above. `dedup` is strict, since a wrong mark loses a text. `decontaminate` is not, since a missed one
leaks a test.
"""

import string

import numpy as np

from shardmill.base.arrays import Array
from shardmill.jobs.text.compiled import compiled, inlined

# The kinds of word. A NUMBER begins with a digit. UNSPACED is one character of a script without spaces, such as Han.
WORD, NUMBER, SINGLE_LETTER, UNSPACED = range(4)
# The roles of a symbol. The last three count only in a strict scan, where any of them counts between two numbers.
# Elsewhere _IF_STRICT counts, _IN_CODE counts near a symbol that always does, and _BETWEEN_NUMBERS does not.
_NEVER, _ALWAYS, _IF_STRICT, _IN_CODE, _BETWEEN_NUMBERS = range(5)
_SPACE, _APOSTROPHE, _POINT, _COMMA, _COLON, _SEMICOLON, _BANG, _HYPHEN, _EQUALS, _CLOSING = b" '.,:;!-=)"
_QUESTION_MARK, _UNDERSCORE, _BACKSLASH, _N = b"?_\\n"
_MULTIPLIER, _HALF = np.uint64(0xD6E8FEB86659FD93), np.uint64(32)


def _byte_set(characters: str) -> Array:
    """A look-up table that says for each byte whether it is one of these characters."""
    return np.isin(np.arange(256), list(characters.encode()))


_IS_DIGIT = _byte_set(string.digits)
_IS_LETTER = _byte_set(string.ascii_lowercase + "_") | (np.arange(256) >= 0x80)  # normalized symbols are all ASCII
_IS_IN_A_WORD = _IS_DIGIT | _IS_LETTER
_IS_MARK = _byte_set(".,;:!?")  # the punctuation marks of sentences
_IS_QUOTE = _byte_set("'\"`")
_IS_OPERATOR = _byte_set("+-*/=<>|&^~\\#@")
_IS_DRAWING = _byte_set(".#*")  # a lone point beside one of these is part of ASCII art, such as a grid
_IS_OPENING = _byte_set("([{$")


@compiled
def scan(text: Array, row_offsets: Array, strict: bool) -> tuple[Array, Array, Array, Array, Array, Array, Array]:
    """Segment rows of normalized text, each of which begins with a space. Gives the fields of `Words` after `text`.

    One pass hashes the words and gives each symbol its role. A second keeps the symbols that count, since that can
    depend on the next word and the next gap.
    """
    rows, max_words = len(row_offsets) - 1, len(text) // 2 + 1
    hashes, kinds = np.empty(max_words, np.uint64), np.empty(max_words, np.uint8)
    starts, stops = np.empty(max_words, np.int64), np.empty(max_words, np.int64)
    symbols, roles = np.empty(len(text), np.uint8), np.empty(len(text), np.uint8)
    offsets, gap_offsets = np.zeros(rows + 1, np.int64), np.zeros(max_words + rows + 1, np.int64)
    has_code = np.zeros(max_words + rows, np.bool_)  # for each gap, whether it has a symbol that always counts
    word = symbol = 0  # how many of each have been found
    for row in range(rows):
        chars, at = text[row_offsets[row] : row_offsets[row + 1]], 0
        while at < len(chars):
            if chars[at] == _SPACE:
                at += 1
            elif _IS_IN_A_WORD[chars[at]]:
                gap_offsets[word + row + 1] = symbol
                hashes[word], stop = _read_word(chars, at)
                kinds[word] = _kind_of(chars[at], stop - at)
                starts[word], stops[word] = row_offsets[row] + at, row_offsets[row] + stop
                word, at = word + 1, stop
            else:
                stop = _end_of_run(chars, at)
                for each in range(at, stop):
                    role = _role_of_mark(chars, each, at, stop) if _IS_MARK[chars[at]] else _role_of_symbol(chars, each)
                    symbols[symbol], roles[symbol] = chars[each], role
                    has_code[word + row] |= role == _ALWAYS
                    symbol += 1
                at = stop
        offsets[row + 1], gap_offsets[word + row + 1] = word, symbol
    counted = _keep_counting_symbols(symbols, roles, gap_offsets, has_code, kinds, offsets, strict)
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
    """Copy a text, with spaces for underscores around a word, as in `_emphasis_`, and for an escaped newline, `\\n`."""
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
    """Hash each range of some bytes, with the hash that words have. An empty range gives 0."""
    hashes = np.empty(len(starts), np.uint64)
    for number in range(len(starts)):
        value = np.uint64(0)
        for at in range(starts[number], stops[number]):
            value = _add_to_hash(value, data[at])
        hashes[number] = _add_to_hash(value, 0)
    return hashes


@inlined
def _add_to_hash(value: np.uint64, byte: int) -> np.uint64:
    value = (value + np.uint64(byte)) * _MULTIPLIER
    return value ^ (value >> _HALF)


@inlined
def _byte(row: Array, at: int) -> np.uint8:
    """A row's byte at an offset, or a space for an offset outside the row."""
    return np.uint8(row[at] if 0 <= at < len(row) else _SPACE)


@inlined
def _read_word(row: Array, at: int) -> tuple[np.uint64, int]:
    """The hash and the end of the word that starts at `at`. `1.5` and `1,000` are one word each. `don't` is `dont`."""
    value = np.uint64(0)
    while at < len(row):
        byte = row[at]
        if _IS_IN_A_WORD[byte] or (byte in (_POINT, _COMMA) and _joins_digits(row, at)):
            value = _add_to_hash(value, byte)
        elif not (byte == _APOSTROPHE and _joins_letters(row, at) and not _is_a_single_letter(row, at - 1)):
            break
        at += 1
    return _add_to_hash(value, 0), at


@inlined
def _kind_of(first_byte: int, size: int) -> int:
    """A word's kind. One that is a single character of 3 or 4 bytes is taken for UNSPACED."""
    if _IS_DIGIT[first_byte]:
        return NUMBER
    if size == 1:
        return SINGLE_LETTER
    return UNSPACED if first_byte >= 0xE0 and size <= 4 else WORD


@inlined
def _joins_digits(row: Array, at: int) -> bool:
    """Whether the byte at `at` stands between two digits."""
    return bool(_IS_DIGIT[_byte(row, at - 1)] and _IS_DIGIT[_byte(row, at + 1)])


@inlined
def _joins_letters(row: Array, at: int) -> bool:
    """Whether the byte at `at` stands between two letters."""
    return bool(_IS_LETTER[_byte(row, at - 1)] and _IS_LETTER[_byte(row, at + 1)])


@inlined
def _is_a_single_letter(row: Array, at: int) -> bool:
    """Whether the byte at `at` is a letter that stands alone, as a variable does. The t of `don't` does not."""
    before = _byte(row, at - 1)
    is_first = not _IS_LETTER[before] and not (before == _APOSTROPHE and _IS_LETTER[_byte(row, at - 2)])
    return bool(_IS_LETTER[_byte(row, at)] and is_first and not _IS_LETTER[_byte(row, at + 1)])


@inlined
def _end_of_run(row: Array, at: int) -> int:
    """The end of the symbols that are judged together: a run of marks, such as `?.` or `...`, or any other one."""
    stop = at + 1
    while _IS_MARK[row[at]] and _IS_MARK[_byte(row, stop)]:
        stop += 1
    return stop


@inlined
def _role_of_mark(row: Array, at: int, start: int, stop: int) -> int:
    """The role of the punctuation mark at `at`, which is part of a run of marks from `start` to `stop`."""
    byte, before, after = row[at], _byte(row, start - 1), _byte(row, stop)
    is_a_separator = byte in (_COMMA, _SEMICOLON)
    if not is_a_separator and after != _SPACE and not _IS_QUOTE[after]:  # a.b, !x, x[1:]
        return _ALWAYS
    if _IS_OPERATOR[before] or (before == _SPACE and stop - start > 1 and row[stop - 1] != _POINT):  # *?, a ?? b
        return _ALWAYS
    if _IS_OPENING[before] and not is_a_separator:  # (! ok), $?
        return _ALWAYS
    if byte == _QUESTION_MARK and _byte(row, at + 1) == _SEMICOLON:  # f()?;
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
    if byte == _COMMA and before == _SPACE and after == _SPACE:  # as pre-tokenized prose has it
        return _NEVER
    return _IN_CODE if is_a_separator or byte == _COLON else _BETWEEN_NUMBERS


@inlined
def _role_of_symbol(row: Array, at: int) -> int:
    """The role of a symbol that is no punctuation mark. All count, but for the quotes and hyphens that prose has too.

    The prime in `f'(x)` is no quote, and the minus in `x-y` or `7-3` is no hyphen.
    """
    byte = row[at]
    if byte == _APOSTROPHE and (_is_a_single_letter(row, at - 1) or _byte(row, at - 1) == _APOSTROPHE):
        return _ALWAYS
    if byte == _HYPHEN and _joins_letters(row, at):
        return _ALWAYS if _is_a_single_letter(row, at - 1) and _is_a_single_letter(row, at + 1) else _IF_STRICT
    return _IF_STRICT if _IS_QUOTE[byte] else _ALWAYS


@inlined
def _keep_counting_symbols(
    symbols: Array, roles: Array, gap_offsets: Array, has_code: Array, kinds: Array, offsets: Array, strict: bool
) -> int:
    """Move the symbols that count to the front of `symbols`, update `gap_offsets` to match, and give their number.

    A gap is taken to lie in code if it, or a gap beside it in its row, has a symbol that always counts.
    """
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
