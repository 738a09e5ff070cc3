"""A batch of texts as one array of code points, with a table that gives each character's classes and script.

Classifying all of Unicode takes seconds, and a corpus uses little of it. So the table is filled as characters are met.
"""

import string
import sys
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from shardmill.base.arrays import Array
from shardmill.formats.rows.signals import LATIN, NO_LETTERS
from shardmill.jobs.text.compiled import compiled, get

# What the filters ask of a character. CONTENT makes a word more than punctuation, and OPENS lets it begin a sentence.
# SPACE is 1, which some loops add up.
SPACE, LINE_BREAK, VISIBLE, LETTER, CONTENT, OPENS, TERMINAL, BRACKET, CURLY = (1 << bit for bit in range(9))
# What the word tokenizer asks. A letter of a script without case is both LOWER and UPPER.
LOWER, UPPER, DIGIT, QUOTE, CURRENCY, APOSTROPHE, OPERATOR, SEPARATOR = (1 << bit for bit in range(9, 17))
PREFIX, SUFFIX, ALONE, BEFORE_POINT, REPEATS, MAY_CUT, MAY_BE_INFIX = (1 << bit for bit in range(17, 24))
_SCRIPT_SHIFT = 24  # the bits from here on hold a letter's number among `_SCRIPTS`
NEWLINE, _HASH, _POINT, _A, _Z, _ELLIPSIS = map(ord, "\n#.az\u2026")

_MARKS = ",:;!?()[]{}<>_#*&\xa1\xbf\xb7\u2026\u060c\u061b\u061f\u066a\u06d4\u0964\u3001\u3002"
_MARKS += "\uff01\uff0c\uff1a\uff1b\uff1f\uff5e"
_QUOTES = "'\"`,\xab\xb4\xbb\u2018\u2019\u201a\u201c\u201d\u201e\u2329\u232a\u27e6\u27e7\u3014\u3015\uff08\uff09"
_QUOTES += "".join(map(chr, range(0x3008, 0x3012)))  # CJK brackets
_DASHES = "\u2013\u2014"
_TERMINAL_NAMES = ("FULL STOP", "QUESTION MARK", "EXCLAMATION MARK", "DANDA")  # as a character's name ends
_OTHER_TERMINALS = "\u104a\u104b\u17d4\u17d5\u203d"  # of Myanmar and Khmer, and the interrobang
_NOT_TERMINALS = "\xa1\xbf\u037e\u055c\u055e"  # inverted marks, and those of Greek and Armenian

_SCRIPTS = [
    *(NO_LETTERS, LATIN, "Han", "Japanese", "Hangul", "Arabic", "Armenian", "Bengali", "Cyrillic", "Devanagari"),
    *("Ethiopic", "Georgian", "Greek", "Gujarati", "Gurmukhi", "Hebrew", "Kannada", "Khmer", "Lao", "Malayalam"),
    *("Myanmar", "Oriya", "Sinhala", "Tamil", "Telugu", "Thaana", "Thai", "Tibetan", "other"),
]
_LATIN, _HAN, _JAPANESE, _HANGUL = map(_SCRIPTS.index, (LATIN, "Han", "Japanese", "Hangul"))
_SCRIPT_OF_NAME = {name.upper(): name for name in _SCRIPTS}
_SCRIPT_OF_NAME |= {"CJK": "Han", "IDEOGRAPHIC": "Han", "HIRAGANA": "Japanese", "KATAKANA": "Japanese"}
_LETTERS_PER_SYLLABLE = 3
_ASCII = 128
_COUNTS = np.dtype([(name, np.int64) for name in ("newlines", "line_ends", "hash_signs", "ellipses")])
_SLICE = 1 << 20  # characters that are converted at once, so that a long row needs no second copy


def _classes_of(character: str) -> int:
    if character.isspace():
        return SPACE | LINE_BREAK * (character.splitlines() != [character])
    category, name = unicodedata.category(character), unicodedata.name(character, "")
    is_uncased = category == "Lo" or (category in ("Lm", "Mn", "Mc") and character >= "\u0590")
    is_lower, is_upper = category == "Ll" or is_uncased, category == "Lu" or is_uncased
    is_mark, is_icon = character in _MARKS + _QUOTES, category == "So"
    is_terminal = category == "Po" and name.endswith(_TERMINAL_NAMES) and character not in _NOT_TERMINALS
    holds = {
        LETTER: character.isalpha(),
        CONTENT: not (category[0] == "P" or category == "Cc" or character in string.punctuation),
        OPENS: category[0] != "P",
        TERMINAL: is_terminal or character in _OTHER_TERMINALS,
        BRACKET: character == "[",
        CURLY: character == "{",
        LOWER: is_lower,
        UPPER: is_upper,
        DIGIT: character in string.digits,
        QUOTE: character in _QUOTES,
        CURRENCY: category == "Sc" or character in "%+",  # these are cut from a number as a currency is
        PREFIX: is_mark or is_icon or category == "Sc" or character in "\xa7%=" + _DASHES,
        SUFFIX: is_mark or is_icon or character in _DASHES,
        ALONE: is_icon or character == "\u2026",
        BEFORE_POINT: is_mark or is_lower or character in string.digits + "%\xb2-+|",
        APOSTROPHE: character in "'\u2019",
        OPERATOR: character in "+-*^",  # an infix between numbers
        SEPARATOR: character in "-~:<>=/" + _DASHES,  # an infix before a letter
        REPEATS: character in ".-\u2014",  # several in a row are one infix
        MAY_CUT: category[0] not in "LM",
        MAY_BE_INFIX: is_icon or character in ".,+-*^~:<>=/\u2026" + _DASHES,
    }
    script = _script_of(name) if category in ("Ll", "Lu", "Lo") else 0
    return VISIBLE | sum(flag for flag, is_so in holds.items() if is_so) | script << _SCRIPT_SHIFT


def _script_of(name: str) -> int:
    """The number of a letter's script, which its Unicode name has among its first two words."""
    known = (_SCRIPT_OF_NAME[word] for word in name.split()[:2] if word in _SCRIPT_OF_NAME)
    return _SCRIPTS.index(next(known, "other"))


_CLASSES = np.zeros(sys.maxunicode + 1, np.int32)  # by code point, and 0 for one that has not been met
_CLASSES[:_ASCII] = [_classes_of(chr(code)) for code in range(_ASCII)]


@dataclass(frozen=True)
class Characters:
    """Some texts, in which each CR LF has become LF. A newline that belongs to no row stands before and after each."""

    text: Array  # code points
    starts: Array
    stops: Array
    classes: Array  # by code point
    counts: Array  # by row. `line_ends` leaves out the empty lines
    letters: Array  # by row and script

    @classmethod
    def of(cls, texts: list[str]) -> "Characters":
        codes, bounds, at = np.empty(sum(map(len, texts)) + len(texts) + 1, np.int32), [1], 1
        codes[0] = NEWLINE
        for text in texts:
            for piece in _slices(text):
                codes[at : at + len(piece)] = np.frombuffer(piece.encode("utf-32-le", "surrogatepass"), "<i4")
                at += len(piece)
            codes[at] = NEWLINE
            bounds.append(at := at + 1)
        starts, stops = np.array(bounds[:-1], np.int64), np.array(bounds[1:], np.int64) - 1
        counts, letters = np.zeros(len(texts), _COUNTS), np.zeros((len(texts), len(_SCRIPTS)), np.int64)
        for text, start, stop in zip(texts, bounds, bounds[1:], strict=False):
            if not text.isascii():
                _classify(codes[start:stop])
        _survey(codes, starts, stops, _CLASSES, counts, letters)
        return cls(codes[:at], starts, stops, _CLASSES, counts, letters)

    def main_scripts(self) -> list[str]:
        """The script of most of each row's letters. Han with a tenth or more of kana is Japanese."""
        letters = self.letters.copy()
        letters[:, 0] = 0
        is_japanese = 10 * letters[:, _JAPANESE] >= letters[:, _JAPANESE] + letters[:, _HAN]
        letters[is_japanese, _JAPANESE] += letters[is_japanese, _HAN]
        letters[:, [_HAN, _JAPANESE, _HANGUL]] *= _LETTERS_PER_SYLLABLE
        return [_SCRIPTS[number] for number in letters.argmax(axis=1).tolist()]


def _slices(text: str) -> Iterator[str]:
    for start in range(0, len(text), _SLICE):
        stop = start + _SLICE
        piece = text[start : stop - text.startswith("\r\n", stop - 1)]
        yield piece.replace("\r\n", "\n") if "\r" in piece else piece


def _classify(codes: Array) -> None:
    """Add the characters that are new to the table."""
    for start in range(0, len(codes), _SLICE):
        some = codes[start : start + _SLICE]
        rare = some[some >= _ASCII]
        for code in set(rare[_CLASSES[rare] == 0].tolist()):
            _CLASSES[code] = _classes_of(chr(code))


@compiled
def _survey(text: Array, starts: Array, stops: Array, classes: Array, rows: Array, letters: Array) -> None:
    """Count single characters. The first loop has no branch and takes several at once. Few rows need the second."""
    for row in range(len(starts)):
        newlines = line_ends = hash_signs = latin = beyond_ascii = points_in_threes = ellipses = points = 0
        for at in range(starts[row], stops[row]):
            code = get(text, at)
            newlines += code == NEWLINE
            line_ends += (code != NEWLINE) & (get(text, at + 1) == NEWLINE)
            hash_signs += code == _HASH
            latin += (code | 32 >= _A) & (code | 32 <= _Z)
            beyond_ascii += code >= _ASCII
            points_in_threes += (code == _POINT) & (get(text, at - 1) == _POINT) & (get(text, at + 1) == _POINT)
        for at in range(starts[row], stops[row] if beyond_ascii or points_in_threes else 0):
            code = get(text, at)
            points = points + 1 if code == _POINT else 0
            if points == 3 or code == _ELLIPSIS:
                ellipses, points = ellipses + 1, 0
            if code >= _ASCII:
                letters[row, get(classes, code) >> _SCRIPT_SHIFT] += 1
        letters[row, _LATIN] += latin
        rows[row]["newlines"], rows[row]["line_ends"] = newlines, line_ends
        rows[row]["hash_signs"], rows[row]["ellipses"] = hash_signs, ellipses
