"""The check that makes a silent loss impossible: whatever a chat holds reaches a rendering, or is reported.

Looking for a text in the rendering would be fooled by a second copy of it, and by escaping. So the chat is rendered
once more with a numbered tracer at both ends of every text. The texts stay in place, and the template treats them as it
did before. A tracer that does not come out marks something that was dropped.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import msgspec

from shardmill.base.arrays import Lazy
from shardmill.jobs.inputs.rows import Unreadable
from shardmill.jobs.sft import notes
from shardmill.jobs.sft.conversation import REASONING_CLOSERS, Call, Chat, Json, Message, Part, ToolData, Turn
from shardmill.jobs.sft.message_format import Forms, unwritten_part
from shardmill.jobs.sft.sentinels import STAND_IN, probe_word, stand_in
from shardmill.jobs.sft.template import Template
from shardmill.jobs.sft.turns import RESULT_ROLES

Kind = Literal["text", "call", "tool", "reasoning", "reasoning in text"]
_MARKER = re.compile(r"<[^<>\s'\"]{1,40}>|\[/?[A-Z_]{1,40}\]")


class LostFromEarlierTurn(Unreadable):
    """The template leaves out some text of an answer, but would write it if the chat ended with that answer."""


@dataclass(frozen=True)
class _Traced:
    kind: Kind
    turn: int
    text: str


class Tracer(Lazy):
    def __init__(self, template: Template, forms: Forms) -> None:
        self._template, self._forms = template, forms

    def check(self, chat: Chat, stops: list[int]) -> set[str]:
        """Notes on what no rendering of the first `stop` turns shows. Raises where that is text or a call."""
        turns = chat.turns[: stops[-1]]
        tagger = _Tagger(self._template_markers)
        messages = self._forms.messages([tagger.turn(number, turn) for number, turn in enumerate(turns)])
        tools = chat.tools and [tagger.tool(tool) for tool in chat.tools]
        seen = {int(n) for stop in stops for n in STAND_IN.findall(self._template.render(messages[:stop], tools))}
        found = {self._note_of(chat, stops, lost) for number, lost in enumerate(tagger.traced) if number not in seen}
        self._check_other_parts(chat, turns, stops)
        return found | set(self._unread_keys(chat, turns, stops))

    def _note_of(self, chat: Chat, stops: list[int], lost: _Traced) -> str:
        if lost.kind == "tool":
            return notes.IGNORED_TOOLS
        turn, is_earlier = chat.turns[lost.turn], lost.turn + 1 not in stops
        each_would_help = is_earlier and turn.trained and self._shows_when_last(chat, lost)
        if lost.kind.startswith("reasoning"):
            if not turn.trained:
                return notes.UNTRAINED_REASONING
            return notes.EARLIER_REASONING if each_would_help else notes.DROPPED_REASONING
        if lost.kind == "call":
            self._forms.refuse_unwritable_calls(chat.turns)
        text = f"the text of message {lost.turn + 1}, the {turn.role}'s"
        what = "this chat's tool calls" if lost.kind == "call" else text
        error = LostFromEarlierTurn if each_would_help else Unreadable
        raise error(f"the template does not write {what}: {lost.text!r:.60} would be lost")

    def _shows_when_last(self, chat: Chat, lost: _Traced) -> bool:
        """Asked of the template with a probe, since a long chat can lose reasoning in every turn."""
        with_call = bool(chat.turns[lost.turn].calls)
        # gpt-oss takes text beside a call as reasoning.
        if lost.kind == "call" or (lost.kind == "text" and not with_call):
            return False
        if (key := (lost.kind, with_call)) not in self._last_turn_answers:
            word, calls = probe_word(0), chat.turns[lost.turn].calls
            if lost.kind == "reasoning":
                answer = Turn("assistant", "" if calls else "a", reasoning=word, calls=calls)
            elif lost.kind == "reasoning in text":
                answer = Turn("assistant", f"<think>{word}</think>a", calls=calls)
            else:
                answer = Turn("assistant", word, calls=calls)
            probe = self._forms.messages([Turn("user", "a"), answer])
            self._last_turn_answers[key] = word in self._template.try_render(probe)
        return self._last_turn_answers[key]

    def _check_other_parts(self, chat: Chat, turns: list[Turn], stops: list[int]) -> None:
        """An image has no text to trace. It is written if leaving it out changes the rendering."""
        for number, turn in enumerate(turns):
            parts = turn.content if isinstance(turn.content, list) else []
            for place, part in enumerate(parts):
                if not isinstance(part, str):
                    without = msgspec.structs.replace(turn, content=[*parts[:place], "", *parts[place + 1 :]])
                    if self._renders_alike(chat, turns, [*turns[:number], without, *turns[number + 1 :]], stops):
                        raise unwritten_part(part)

    def _unread_keys(self, chat: Chat, turns: list[Turn], stops: list[int]) -> Iterable[str]:
        """A tracer in an id could break the template's look-up by it, so these too are left out instead."""
        calls = [call for turn in turns for call in turn.calls or ()]
        for role, key in {(turn.role, key) for turn in turns for key in _keys_beyond_its_call(turn, calls)}:
            without = [_without_key(turn, key) if turn.role == role else turn for turn in turns]
            if not self._could_read(key) or self._renders_alike(chat, turns, without, stops):
                yield notes.unread_key(key)

    def _could_read(self, key: str) -> bool:
        return key in self._template.source or self._writes_any_key

    def _renders_alike(self, chat: Chat, turns: list[Turn], others: list[Turn], stops: list[int]) -> bool:
        first, second = self._forms.messages(turns), self._forms.messages(others)
        return all(
            self._template.render(first[:stop], chat.tools) == self._template.try_render(second[:stop], chat.tools)
            for stop in reversed(stops)
        )

    @cached_property
    def _writes_any_key(self) -> bool:
        probe: list[Message] = [
            message | {"unknown": probe_word(9)} for message in self._forms.probe("user", "assistant")
        ]
        return probe_word(9) in self._template.try_render(probe)

    @cached_property
    def _last_turn_answers(self) -> dict[tuple[Kind, bool], bool]:
        return {}

    @cached_property
    def _template_markers(self) -> re.Pattern[str]:
        """Those that it could look for within a text."""
        markers = sorted(set(_MARKER.findall(self._template.source)), key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, markers)) or '(?!)'})")


class _Tagger:
    """Makes a copy of a chat with tracers, and remembers what each stands for."""

    def __init__(self, markers: re.Pattern[str]) -> None:
        self._markers = markers
        self._turn = 0
        self.traced: list[_Traced] = []

    def turn(self, number: int, turn: Turn) -> Turn:
        self._turn = number
        content = turn.content
        if isinstance(content, ToolData):
            content = ToolData({self._tracer("text", json.dumps(content.value)): content.value})
        elif isinstance(content, list):
            content = [self._part(part, turn.role) for part in content]
        elif content:
            content = self._text(content, turn.role)
        return msgspec.structs.replace(
            turn,
            content=content,
            reasoning=turn.reasoning and self._around(turn.reasoning, "reasoning"),
            calls=turn.calls and [self._call(call) for call in turn.calls],
        )

    def tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        function = tool.get("function")
        if not isinstance(function, dict):
            return tool | {"type": self._around(str(tool.get("type", "tool")), "tool")}
        named = {key: function[key] for key in ("name", "description") if isinstance(function.get(key), str)}
        traced: dict[str, Json] = {key: self._around(text, "tool") for key, text in named.items()}
        parameters = function.get("parameters")
        if isinstance(parameters, dict) and isinstance(properties := parameters.get("properties"), dict):
            renamed = {self._tracer("tool", name) + name: schema for name, schema in properties.items()}
            traced["parameters"] = parameters | {"properties": renamed}
        return tool | {"function": function | traced}

    def _part(self, part: Part, role: str) -> Part:
        return self._text(part, role) if isinstance(part, str) else part

    def _text(self, text: str, role: str) -> str:
        """Each stretch between the template's markers is traced by itself, since it may keep only some."""
        pieces = self._markers.split(text)
        if len(pieces) == 1:
            return self._around(text, "text")
        reasoning = _reasoning_among(pieces) if role == "assistant" else set()
        for place in range(0, len(pieces), 2):
            pieces[place] = self._around(pieces[place], "reasoning in text" if place in reasoning else "text")
        return "".join(pieces)

    def _call(self, call: Call) -> Call:
        name = self._tracer("call", call.name) + call.name
        arguments = self._within(call.arguments)
        if call.has_invalid_json:
            return Call(name, arguments, arguments, call.given)
        return Call(name, arguments, call.arguments_text and json.dumps(arguments), call.given)

    def _within(self, value: Json) -> Json:
        if isinstance(value, dict):
            return {self._tracer("call", key) + key: self._within(member) for key, member in value.items()}
        if isinstance(value, list):
            return list(map(self._within, value))
        return self._around(value, "call") if isinstance(value, str) else value

    def _around(self, text: str, kind: Kind) -> str:
        """White space stays outside, where the template can still trim it."""
        if not (core := text.strip()):
            return text
        start = text.index(core)
        return f"{text[:start]}{self._tracer(kind, core)}{core}{self._tracer(kind, core)}{text[start + len(core) :]}"

    def _tracer(self, kind: Kind, text: str) -> str:
        self.traced.append(_Traced(kind, self._turn, text))
        return stand_in(len(self.traced) - 1)


def _keys_beyond_its_call(turn: Turn, calls: list[Call]) -> list[str]:
    """A message's extra keys, without those by which a result only names one of the chat's calls."""
    extras = turn.extras or {}
    if turn.role not in RESULT_ROLES:
        return list(extras)
    naming: dict[str, list[Json]] = {
        "tool_call_id": [call.given.get("id") for call in calls],
        "name": [call.name for call in calls],
    }
    return [key for key, value in extras.items() if value not in naming.get(key, ())]


def _without_key(turn: Turn, key: str) -> Turn:
    return msgspec.structs.replace(turn, extras={k: v for k, v in (turn.extras or {}).items() if k != key})


def _reasoning_among(pieces: list[str]) -> set[int]:
    """The places of the texts within a reasoning block. The first may have been opened by the generation prompt."""
    places: set[int] = set()
    start: int | None = 0
    for place in range(1, len(pieces), 2):
        if pieces[place] in REASONING_CLOSERS:
            start = place + 1
        elif pieces[place] in REASONING_CLOSERS.values() and start is not None:
            places.update(range(start, place, 2))
            start = None
    return places
