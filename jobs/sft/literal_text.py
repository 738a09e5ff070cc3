"""Keeping special tokens' text within a chat as text, while the template's own special tokens stay tokens.

A rendered chat is one string, in which the two look alike. So before rendering, the first character of each such text
in the chat is put between two guard words, which break it up. Whatever special token the rendering then holds is the
template's. Those are replaced by their aliases, the guards are taken out, and the text goes to a tokenizer that knows
special tokens by their aliases alone (see `jobs/tokenizer/special_text.py`).
"""

import re
from bisect import bisect_right
from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from shardmill.jobs.inputs.rows import Unreadable
from shardmill.jobs.sft.conversation import REASONING_CLOSERS, Chat, Turn, canonical
from shardmill.jobs.sft.rendering import Rendered
from shardmill.jobs.tokenizer.special_text import SpecialTextFinder, any_of

_OPENS, _CLOSES = "zq7y", "y7qz"
_REASONING_BLOCK = re.compile(
    "|".join(
        rf"(\s*{re.escape(opener)})(.*?)({re.escape(closer)})(.*)" for opener, closer in REASONING_CLOSERS.items()
    ),
    re.DOTALL,
)


class LiteralText:
    def __init__(self, special_tokens: Iterable[str]) -> None:
        tokens = sorted(special_tokens)
        self.finder = SpecialTextFinder(tokens)
        self._in_json = re.compile(any_of(canonical(token)[1:-1].decode() for token in tokens).pattern.encode())
        self._first_characters = re.compile(f"(?={any_of(tokens).pattern}).", re.DOTALL)
        self._guards_and_tokens = re.compile(f"{_OPENS}(.+?){_CLOSES}|{any_of(tokens).pattern}", re.DOTALL)

    def is_in(self, chat: Chat) -> bool:
        """Whether the chat holds a special token's text, other than around an answer's reasoning."""
        if chat.is_plain and not (chat.tools or chat.template_args):
            may_be = self.finder.holds("\n".join([str(turn.content) for turn in chat.turns]))
        elif any(map(self._is_cut_by_parts, chat.turns)):
            return True
        else:
            may_be = bool(self._in_json.search(canonical(chat)))
        return may_be and self._guarded_chat(chat) != chat

    def guarded(self, chat: Chat) -> Chat:
        if any(map(self._is_cut_by_parts, chat.turns)):
            raise Unreadable("the text of a special token runs from one part of a message into the next. Join them")
        if re.search(f"{_OPENS}|{_CLOSES}".encode(), canonical(chat)):
            raise Unreadable("the chat holds a string that shardmill reserves")
        return self._guarded_chat(chat)

    def with_aliases(self, rendered: Rendered, aliases: dict[str, str]) -> Rendered:
        """The rendering of a guarded chat, without the guards, and with the template's tokens under their aliases."""
        ends, shifts = [0], [0]  # after each replacement: where the old text goes on, and by how much it has moved

        def replacement(found: re.Match[str]) -> str:
            text = found[1] or aliases.get(found[0], found[0])
            ends.append(found.end())
            shifts.append(shifts[-1] + len(text) - len(found[0]))
            return text

        def moved(place: int) -> int:
            return place + shifts[bisect_right(ends, place) - 1]

        text = self._guards_and_tokens.sub(replacement, rendered.text)
        return Rendered(text, [(moved(start), moved(stop)) for start, stop in rendered.spans])

    def _is_cut_by_parts(self, turn: Turn) -> bool:
        """Templates join a message's parts, and some trim each first."""
        if len(parts := [text.strip() for text in turn.texts]) < 2:
            return False
        within_parts = sum(len(self._first_characters.findall(part)) for part in parts)
        return len(self._first_characters.findall("".join(parts))) > within_parts

    def _guarded_chat(self, chat: Chat) -> Chat:
        tools, arguments = self._guarded(chat.tools), self._guarded(chat.template_args)
        return replace(chat, turns=list(map(self._guarded_turn, chat.turns)), tools=tools, template_args=arguments)

    def _guarded_turn(self, turn: Turn) -> Turn:
        """A reasoning block that opens an answer is the chat's format, so its two markers stay as they are."""
        guarded: Turn = self._guarded(turn)
        first = turn.content[0] if isinstance(turn.content, list) and turn.content else turn.content
        if turn.role == "assistant" and isinstance(first, str) and (block := _REASONING_BLOCK.fullmatch(first)):
            opener, reasoning, closer, answer = (part for part in block.groups() if part is not None)
            text = f"{opener}{self._guarded(reasoning)}{closer}{self._guarded(answer)}"
            guarded.content = [text, *guarded.content[1:]] if isinstance(guarded.content, list) else text
        return guarded

    def _guarded(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._first_characters.sub(rf"{_OPENS}\g<0>{_CLOSES}", value)
        if isinstance(value, list):
            return list(map(self._guarded, value))
        if isinstance(value, dict):
            return {self._guarded(key): self._guarded(member) for key, member in value.items()}
        if isinstance(value, msgspec.Struct):
            return replace(value, **{name: self._guarded(member) for name, member in asdict(value).items()})
        return value
