"""Small helpers for the HTML page and its facts: escaping, shortening and sampling."""

import html

from shardmill.base.errors import printable


def escaped(text: str) -> str:
    return html.escape(printable(text))


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]}…"


def evenly_among(size: int, most: int) -> list[int]:
    """Up to `most` row numbers, evenly spaced among `size` rows."""
    return [size * number // min(size, most) for number in range(min(size, most))]
