"""A chat with a stand-in for each text, and the way from places in its rendering to places in the real one."""

import json
import re
from bisect import bisect_right
from dataclasses import dataclass, field
from typing import Any

from shardmill.jobs.sft.conversation import Message
from shardmill.jobs.sft.sentinels import STAND_IN, stand_in

Span = tuple[int, int]
Spans = list[list[Span]]  # for each answer; a template may write one in two stretches


@dataclass
class Skeleton:
    messages: list[Message] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)  # by stand-in
    owners: list[int] = field(default_factory=list)  # each stand-in's message

    @classmethod
    def of(cls, messages: list[Message], keep_answers: bool, mark_empty: bool = False) -> "Skeleton":
        """Templates look into answers, for their reasoning. Those can be left as they are."""
        skeleton = cls()
        for message in messages:
            is_answer, content = message["role"] == "assistant", message.get("content")
            has_text = content or (mark_empty and content == "" and not is_answer)
            if has_text and not (keep_answers and is_answer):
                message = message | {"content": skeleton._replace_in(message["content"])}
            skeleton.messages.append(message)
        return skeleton

    def owner_of(self, found: re.Match[str]) -> int:
        """The message of a match of `STAND_IN`."""
        return self.owners[int(found[1])]

    def _replace_in(self, content: Any) -> Any:
        if isinstance(content, str):
            return self._replace(content)
        if isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content):
            return [part | {"text": self._replace(part["text"])} if part.get("text") else part for part in content]
        return content

    def _replace(self, text: str) -> str:
        self.texts.append(text)
        self.owners.append(len(self.messages))
        return stand_in(len(self.texts) - 1)


class Layout:
    """A rendered skeleton: the template's own text around each stand-in, and the spans within it."""

    def __init__(self, text: str, spans: Spans) -> None:
        self._first, *rest = STAND_IN.split(text)
        self._slots = list(zip(map(int, rest[0::2]), rest[1::2], strict=True))
        literal_starts = [0, *(found.end() for found in STAND_IN.finditer(text))]

        def anchored(place: int) -> tuple[int, int]:
            """The number of the literal text that holds a place, and how far into it that is."""
            literal = bisect_right(literal_starts, place) - 1
            return literal, place - literal_starts[literal]

        self._spans = [[(*anchored(start), *anchored(stop)) for start, stop in own] for own in spans]

    def spans_in(self, text: str, texts: list[str]) -> Spans | None:
        """The spans in the real rendering, if that is this layout filled with these texts."""
        if not text.startswith(self._first):
            return None
        starts, at = [0], len(self._first)
        for number, literal in self._slots:
            written: str | None = texts[number]
            if not (text.startswith(texts[number], at) and text.startswith(literal, at + len(texts[number]))):
                written = next(
                    (form for form in _spellings(texts[number]) if text.startswith(form + literal, at)), None
                )
            if written is None:
                return None
            starts.append(at + len(written))
            at += len(written) + len(literal)
        if at != len(text):
            return None
        return [
            [(starts[first] + start, starts[last] + stop) for first, start, last, stop in own] for own in self._spans
        ]


def _spellings(text: str) -> list[str]:
    """What templates do to a text without losing any of it: they trim it, or write it as a JSON string."""
    escaped = [json.dumps(text, ensure_ascii=only_ascii)[1:-1] for only_ascii in (False, True)]
    return [text.strip(), text.lstrip(), text.rstrip(), text.strip("\n"), text.lstrip("\n"), *escaped]
