"""Which of a model's labels to store the score of.

A score of the wrong label selects exactly the rows that the user meant to drop, and nothing shows it. So a label is
taken unasked only where the names leave no doubt. Both of a model's two labels must then be known words: 1 is the
positive beside 0, but the negative in the many sentiment models that have 1 and 2.
"""

import re

from shardmill.base.errors import UsageError, listing

FASTTEXT_PREFIX = "__label__"
_POSITIVE = {"hq", "good", "high", "high_quality", "quality", "keep", "positive", "pos", "1", "true", "yes"}
_NEGATIVE = {"lq", "bad", "low", "low_quality", "drop", "negative", "neg", "0", "-1", "false", "no"}
_NEGATIVE |= {"cc", "junk", "other", "random", "spam"}  # what quality models are trained against
# In an attribute's name, these suggest that a high score is meant to be the bad one.
_NAMES_A_FAULT = re.compile(
    r"(^|_)(not?|non|lq|cc|low|bad|neg|drop|poor)(_|$)|(^|_)(un|non)|lowq|badness|negativ|junk|spam|toxic|nsfw|harm|hate"
    r"|nois[ey]|risk|reject|garbage|trash|gibberish|abus|offens|porn|adult|fake"
).search


def label_named(labels: list[str], given: str, model: str) -> int:
    """The number of the label that `--label` names, with or without fastText's prefix, and in any case."""
    name = given.removeprefix(FASTTEXT_PREFIX)
    if name in labels:
        return labels.index(name)
    alike = [number for number, label in enumerate(labels) if label.lower() == name.lower()]
    if len(alike) != 1:
        raise UsageError(f"The model {model} has no label {given!r}. It has {listing(labels, 200)}.")
    return alike[0]


def plain_label(labels: list[str], attribute: str) -> int | None:
    """The number of the label that an attribute of this name plainly asks for, if there is one."""
    words, name = list(map(_as_word, labels)), _as_word(attribute)
    if len(labels) != 2:
        return None
    subject = re.sub(r"^(is|p)_|_(score|prob|probability)$", "", name)
    for asked in (name, subject):
        if words.count(asked) == 1:
            return words.index(asked)
    for number, (word, other) in enumerate((words, words[::-1])):
        is_opposed = other in _NEGATIVE or other in (f"not_{word}", f"non_{word}")
        names_the_other = f"_{other}_" in f"_{name}_"
        if word in _POSITIVE and is_opposed and not (names_the_other or _NAMES_A_FAULT(name)):
            return number
    return None


def _as_word(text: str) -> str:
    return re.sub(r"(?<=\w)[- ]", "_", text.lower())
