"""Encoding a very long text in pieces, with the ids that it would have whole.

A book-sized text takes too much memory to encode at once, and a cut at an arbitrary place changes the tokens around it.
So a text is cut only where every pre-tokenizer that `guard.py` allows must split anyway, and never beside or within an
added token.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from shardmill.jobs.inputs.rows import Unreadable

PIECE_CHARACTERS = 1 << 18
MAX_UNCUT_CHARACTERS = 16 << 20  # the reference needs up to 160 times a text's size in memory

# No pre-tokenizer on the allowlist joins a visible character to a space after it, or a letter or digit to punctuation
# or a line end, and neither does NFC. Both sides use characters that every Unicode version agrees on.
_BEFORE_SPACE = r"(?<=[^\s\u180e])(?= )"
_AFTER_LETTER = r"(?<=[0-9A-Za-z\u0410-\u044f\u3041-\u3096\u4e00-\u9fa5\uac00-\ud7a3])(?=[\n\t,.;:\u3001\u3002\uff0c])"


@dataclass(frozen=True)
class Cutter:
    """Cuts long texts for one tokenizer."""

    added_tokens: tuple[str, ...]
    only_at_spaces: bool  # where each piece must bring its own space, or only white space ends a word

    def pieces(self, chunks: Iterable[str], size: int = PIECE_CHARACTERS) -> Iterator[str]:
        """Regroup the chunks of one text into pieces of at least `size` characters, but for the last."""
        cuts = re.compile(_BEFORE_SPACE if self.only_at_spaces else f"{_BEFORE_SPACE}|{_AFTER_LETTER}")
        margin = 4 * max(map(len, self.added_tokens), default=0) + 1  # a text may hold a token in decomposed form
        text, searched = "", 0
        for chunk in chunks:
            text, start = text + chunk, 0
            while found := cuts.search(text, max(start + size, searched), max(len(text) - margin, 0)):
                at = found.start()
                searched = at + 1
                if at - start <= MAX_UNCUT_CHARACTERS and not self._touches_added_token(text, at, margin):
                    yield text[start:at]
                    start = at
            text, searched = text[start:], max(searched, len(text) - margin) - start
            if len(text) > MAX_UNCUT_CHARACTERS:
                raise Unreadable(
                    f"the text runs for {MAX_UNCUT_CHARACTERS >> 20} million characters with no space or "
                    "punctuation to cut it at, which is the limit"
                )
        yield text

    def _touches_added_token(self, text: str, at: int, margin: int) -> bool:
        sides = text[max(at - margin, 0) : at], text[at : at + margin]
        variants = {sides, (unicodedata.normalize("NFC", sides[0]), unicodedata.normalize("NFC", sides[1]))}
        return any(
            token in before[-len(token) :] + after[: len(token)]
            for before, after in variants
            for token in self.added_tokens
        )
