"""What the parts of the page share."""

import html

from shardmill.formats.errors import printable


def escaped(text: str) -> str:
    return html.escape(printable(text))


def evenly_among(size: int, most: int) -> list[int]:
    return [size * number // min(size, most) for number in range(min(size, most))]
