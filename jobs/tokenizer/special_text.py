"""Keeping the text of a special token, such as `<|im_start|>`, from becoming that token.

A web page or a message that mentions one must not inject a control token into the training data. `split_special_tokens`
is not enough, for two reasons. A Unigram vocabulary holds `</s>` as a piece, so the model finds it anyway. And in a
rendered chat, the template's own special tokens must stay tokens.

So the special tokens are renamed. Under an *alias* that no real text holds, each keeps its id and its way of treating
the spaces around it, while its old name is ordinary text. A chat template's own tokens are then written as their
aliases.
"""

import os
import re
from collections.abc import Iterable
from itertools import groupby
from operator import itemgetter

from shardmill.base.errors import DataError, listing
from shardmill.jobs.tokenizer.tokenizer_json import Config

SPECIAL_TEXT = "with special-token text"  # the ledger counts such rows under this note
CANNOT_STAY_TEXT = (
    "it holds the text of a special token, and this tokenizer's own code would make that the token. Pass "
    "--special-as-tokens to allow that, or --skip-errors to leave such rows out"
)
ENOUGH_ROWS = 20  # to tell formatted data from chance, before all rows have been seen


class SpecialTextFinder:
    """Finds the texts of special tokens. Most documents are cleared by a search for one character."""

    def __init__(self, tokens: Iterable[str]) -> None:
        by_first_character = groupby(sorted(filter(None, tokens)), key=itemgetter(0))
        groups = [list(group) for _, group in by_first_character]
        self._groups = [(_needles_of(group), any_of(group)) for group in groups]

    def holds(self, text: str) -> bool:
        """Whether a text holds the text of any special token."""
        return any(all(map(text.__contains__, needles)) and pattern.search(text) for needles, pattern in self._groups)

    def among(self, texts: list[str]) -> list[int]:
        """The indices of the texts that hold a special token's text. This is quicker than `holds` on each."""
        found: set[int] = set()
        for needles, pattern in self._groups:
            suspects = list(enumerate(texts))
            for needle in needles:
                suspects = [(number, text) for number, text in suspects if needle in text]
            found.update(number for number, text in suspects if pattern.search(text))
        return sorted(found)


def _needles_of(tokens: list[str]) -> list[str]:
    """The substrings that a text with any of the tokens must hold. Single characters, the fastest, come first."""
    prefix = os.path.commonprefix(tokens)  # noqa: RUF071
    return [*dict.fromkeys(re.findall(r"\W", prefix)), prefix]


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """A regex that matches the longest of these literal strings, and nothing if there are none."""
    longest_first = sorted(tokens, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def refuse_formatted_rows(holding: int, rows: int, sources: list[str]) -> None:
    """Raises if most of some rows hold the text of a special token, since it may then be meant as the token."""
    if 2 * holding > rows:
        raise DataError(
            f"{holding:,} of {rows:,} rows of {listing(sources, 3)} hold the text of a special token, so they seem to "
            "be formatted for the model already. Pass --special-as-tokens to make that text the tokens, "
            "with --no-eos if documents end in their own, or --special-as-text to keep it as text."
        )


def aliases_of(config: Config) -> dict[str, str]:
    """An alias for each special token of a tokenizer.json, except a single character that ordinary text needs too."""
    pieces = dict(config["model"]["vocab"])
    return {
        token["content"]: f"<zq7s{token['id']}s7qz>"
        for token in config["added_tokens"]
        if token["special"] and (len(token["content"]) > 1 or token["content"] not in pieces)
    }


def renamed(config: Config, aliases: dict[str, str]) -> Config:
    """The same tokenizer.json, with these tokens under their aliases."""
    model = dict(config["model"])
    if isinstance(model["vocab"], dict):
        model["vocab"] = {aliases.get(token, token): id_ for token, id_ in model["vocab"].items()}
    else:
        model["vocab"] = [[aliases.get(token, token), score] for token, score in model["vocab"]]
    if model.get("unk_token") in aliases:
        model["unk_token"] = aliases[model["unk_token"]]
    if "merges" in model:
        prefix = model.get("continuing_subword_prefix") or ""
        model["merges"] = [
            [left, right]
            for left, right in model["merges"]
            if aliases.keys().isdisjoint((left, right, left + right.removeprefix(prefix)))
        ]
    added = [token | {"content": aliases.get(token["content"], token["content"])} for token in config["added_tokens"]]
    return config | {"model": model, "added_tokens": added}
