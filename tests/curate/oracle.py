"""Words, shingles and similarity in plain Python, and real text to try them on."""

import functools
import re
import unicodedata
from pydoc_data.topics import topics

from shardmill.formats.dataset import Dataset
from shardmill.formats.evidence import kept_row

UNSPACED_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "COMBINING KATAKANA", "THAI")


def words(text):
    plain = re.sub("['’\u200d]", "", unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", text).casefold()))
    return "".join(map(_spaced, plain)).split()


@functools.cache
def _spaced(character):
    if unicodedata.category(character)[0] not in "LNM":
        return " "
    return f" {character} " if unicodedata.name(character, "").startswith(UNSPACED_SCRIPTS) else character


def shingles(text):
    found = words(text)
    return {tuple(found[start : start + 5]) for start in range(max(len(found) - 4, 1))}


def jaccard(first, second):
    shared = len(first & second)
    return shared / (len(first) + len(second) - shared)


@functools.cache
def passages(length):
    """Stretches of the Python language reference, of so many words. It repeats some of itself."""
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


def marks(path, split="train"):
    """Each marked row, with the row that it names."""
    dataset = Dataset.open(path)
    found = {row: kept_row(dataset, split, row) for row in range(len(dataset.split(split)))}
    return {row: match[1] for row, match in found.items() if match}
