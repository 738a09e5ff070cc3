"""Numbered words that no real text holds. Rendered in place of a text, or beside it, one shows where that text went."""

import re

STAND_IN = re.compile(r"zq7x(\d+)x7qz")
_FIRST_PROBE = 10**9  # no chat has so many texts


def stand_in(number: int) -> str:
    return f"zq7x{number}x7qz"


def probe_word(number: int) -> str:
    return stand_in(_FIRST_PROBE + number)


def holds_stand_in(text: str) -> bool:
    return "x7qz" in text and bool(STAND_IN.search(text))
