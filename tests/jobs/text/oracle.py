"""Words, shingles and similarity in plain Python, and real text to try them on."""

import functools
import re
import unicodedata
from pydoc_data.topics import topics

from shardmill.formats.dataset import Dataset
from shardmill.formats.rows.evidence import kept_row

UNSPACED_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "COMBINING KATAKANA", "THAI")


def words(text):
    """The words, each with the symbols after it. Punctuation, quotes and hyphens are left out, wherever they stand."""
    plain = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", text).casefold())
    spaced = "".join(map(_spaced, re.sub(r"(?<=[a-z]{2})['’](?=[a-z])", "", plain)))
    found = re.findall(r"((?:\w|(?<=\d)[.,](?=\d))+)(\W*)", spaced)
    return [(word, re.sub(r"[\s.,;:!?'\"`‘’“”–—，。、-]", "", gap)) for word, gap in found]


@functools.cache
def _spaced(character):
    if unicodedata.category(character) == "Cf":  # invisible, as a byte-order mark is
        return ""
    if unicodedata.category(character)[0] == "M":  # which a regular expression takes for no part of a word
        return f"m{ord(character)}m"
    return f" {character} " if unicodedata.name(character, "").startswith(UNSPACED_SCRIPTS) else character


def ngrams(text, length):
    """The symbols between their words belong to them."""
    found = words(text)
    spans = (found[start : start + length] for start in range(len(found) + 1 - length))
    return {(*span[:-1], span[-1][0]) for span in spans}


def shingles(text):
    return ngrams(text, 5) or ngrams(text, len(words(text)) or 1) or {text}


def jaccard(first, second):
    shared = len(first & second)
    return shared / (len(first) + len(second) - shared)


@functools.cache
def passages(length):
    """Passages of the Python language reference, of so many words. It repeats some of itself."""
    text = " ".join(topic for _, topic in sorted(topics.items())).split()
    return [" ".join(text[start : start + length]) for start in range(0, len(text) - length, length)]


def edited(text, rng, changes):
    parts = text.split()
    for _ in range(changes):
        place = rng.randrange(len(parts))
        parts[place : place + rng.randint(0, 1)] = [f"edit{rng.randrange(10**6)}"] * rng.randint(0, 1) or ["gap"]
    return " ".join(parts)


def restyled(text):
    return text.upper().replace(" ", " ,\n\t").replace("。", "!")


def marks(path, split="train", name="duplicate"):
    """Each marked row, with the row that it names."""
    dataset = Dataset.open(path)
    found = {row: kept_row(dataset, split, row, name) for row in range(len(dataset.split(split)))}
    return {row: match[1] for row, match in found.items() if match}
