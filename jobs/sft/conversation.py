"""The one form that every fine-tuning row takes, whichever tool's dialect it came in.

`dialects.py` and `turns.py` read rows into it, and `forms.py` writes it as a template expects it.
"""

from typing import Any

import msgspec

Json = Any
Message = dict[str, Any]  # as a template sees it
Part = str | dict[str, Any]  # text, or something else such as an image, as it was given
canonical = msgspec.json.Encoder(order="sorted", enc_hook=str).encode
# By the marker that opens a reasoning block. Templates cut an answer at these to find its reasoning.
REASONING_CLOSERS = {"<think>": "</think>", "[THINK]": "[/THINK]", "<|channel>": "<channel|>"}


class Call(msgspec.Struct):
    """A call of a tool."""

    name: str
    arguments: Json  # parsed, where they were JSON text
    arguments_text: str | None  # that text, for templates that write it as it is
    given: dict[str, Any]  # in OpenAI's shape, with its id and whatever else it had

    @property
    def has_invalid_json(self) -> bool:
        """The arguments are then that text itself."""
        return self.arguments_text is not None and self.arguments == self.arguments_text


class ToolData(msgspec.Struct):
    """A tool's result that is a JSON value and not text."""

    value: Json


class Turn(msgspec.Struct):
    role: str
    content: str | list[Part] | ToolData | None  # None only beside calls
    trained: bool = False
    reasoning: str | None = None
    calls: list[Call] | None = None
    extras: dict[str, Json] | None = None  # any other keys, which some template may read

    @property
    def texts(self) -> list[str]:
        if isinstance(self.content, list):
            return [part for part in self.content if isinstance(part, str)]
        return [self.content] if isinstance(self.content, str) else []


class Chat(msgspec.Struct):
    turns: list[Turn]
    tools: list[Json] | None = None
    template_args: dict[str, Json] | None = None
    is_plain: bool = False  # every turn is just a role and some text


class Pair(msgspec.Struct):
    """A prompt and its completion, which no template touches."""

    prompt: str
    completion: str
