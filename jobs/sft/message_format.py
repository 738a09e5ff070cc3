"""Writing a conversation in the form that one template expects.

Templates disagree. One wants content as a string and drops a list of parts in silence; the next wants only parts. One
quotes arguments that are JSON text a second time; the next fails on anything else. None says which it is, so each is
asked: a small chat is rendered both ways, and the one that comes out right is taken. Where both do, a message stays as
it was given.
"""

import json
from functools import cached_property
from typing import Any

from shardmill.base.arrays import Lazy
from shardmill.jobs.inputs.rows import Unreadable
from shardmill.jobs.sft.conversation import Call, Json, Message, Part, ToolData, Turn
from shardmill.jobs.sft.sentinels import probe_word
from shardmill.jobs.sft.template import Template
from shardmill.jobs.sft.turns import wrapped

_NEAREST_ROLE = {"developer": "system", "ipython": "tool"}
_WORD, _OTHER_WORD, _UNWRITTEN, _KEY, _FILLER = map(probe_word, range(5))
_CALL_ID = "call12345"  # Mistral's templates want nine characters


class Forms(Lazy):
    def __init__(self, template: Template) -> None:
        self._template = template
        self._answers: dict[tuple[str, str], bool] = {}

    def messages(self, turns: list[Turn]) -> list[Message]:
        return [self._message(turn) for turn in turns]

    def probe(self, *roles: str) -> list[Message]:
        """A chat whose n-th message is the n-th probe word."""
        return self.messages([Turn(role, probe_word(number)) for number, role in enumerate(roles)])

    def call_probe(self) -> list[Message]:
        """A question, a call and its result."""
        return self._chat_around("tool", self._content(Turn("tool", probe_word(2))))[:3]

    def refuse_unwritable_calls(self, turns: list[Turn]) -> None:
        most = max(len(turn.calls or ()) for turn in turns)
        if most and not (self._writes_call("") or self._writes_call(None)):
            raise Unreadable("the template does not write this chat's tool calls, or any. Use one that has tools")
        if most > 1 and not self._writes_parallel_calls:
            raise Unreadable(f"the template writes one tool call for each message, and a message has {most:,}")

    @cached_property
    def takes_plain_messages(self) -> bool:
        return not any(map(self._needs_parts, ("system", "user", "assistant")))

    def _message(self, turn: Turn) -> Message:
        message: Message = {"role": self._role(turn.role)}
        if (content := self._content(turn)) is not None:
            message["content"] = content
        if turn.reasoning is not None:
            message |= dict.fromkeys(("thinking", "reasoning_content", "reasoning"), turn.reasoning)
        if turn.calls is not None:
            message["tool_calls"] = [self._call(call) for call in turn.calls]
        return message | (turn.extras or {})

    def _role(self, role: str) -> str:
        if role not in _NEAREST_ROLE or self._writes(role, "text") or self._writes(role, "parts"):
            return role
        return _NEAREST_ROLE[role]

    def _content(self, turn: Turn) -> Any:
        role, content = self._role(turn.role), turn.content
        if isinstance(content, ToolData):
            if self._writes(role, "data"):
                return content.value
            content = json.dumps(content.value, ensure_ascii=False)
        if turn.calls and not content:
            return self._nothing_beside_calls(content)
        if isinstance(content, str):
            return [_as_part(content)] if self._needs_parts(role) else content
        parts = content or []
        if self._writes(role, "parts") and parts:
            return list(map(_as_part, parts))
        if other := next((part for part in parts if not isinstance(part, str)), None):
            raise unwritten_part(other)
        return "".join(turn.texts)

    def _nothing_beside_calls(self, given: str | list[Part] | None) -> str | None:
        """Some templates write calls only if there is no content at all, and others fail without it."""
        preferred, other = (None, "") if given is None else ("", None)
        return other if not self._writes_call(preferred) and self._writes_call(other) else preferred

    def _call(self, call: Call) -> Json:
        if call.arguments_text is not None and self._takes_arguments_as_text:
            arguments = call.arguments_text
        elif call.has_invalid_json:
            raise Unreadable(f"the arguments of a call of {call.name!r} are not valid JSON: {call.arguments!r:.60}")
        elif self._takes_arguments_as_object:
            arguments = call.arguments
        else:
            arguments = json.dumps(call.arguments, ensure_ascii=False)
        return call.given | {"function": call.given["function"] | {"name": call.name, "arguments": arguments}}

    # Asking the template

    def _needs_parts(self, role: str) -> bool:
        return not self._writes(role, "text") and self._writes(role, "parts")

    def _writes(self, role: str, form: str) -> bool:
        """Whether a message of this role comes out right with its content as `text`, `parts` or `data`."""
        if (role, form) not in self._answers:
            self._answers[role, form] = self._ask(role, form)
        return self._answers[role, form]

    def _ask(self, role: str, form: str) -> bool:
        if form == "text":
            return _WORD in self._render_around(role, _WORD)
        if form == "data":
            return json.dumps({_KEY: _WORD}) in self._render_around(role, {_KEY: _WORD})
        # A template that prints the list itself also prints a key that means nothing.
        text = self._render_around(role, [_as_part(_WORD) | {"unwritten": _UNWRITTEN}, _as_part(_OTHER_WORD)])
        return _WORD in text and _OTHER_WORD in text and _UNWRITTEN not in text

    def _render_around(self, role: str, content: Any) -> str:
        return self._template.try_render(self._chat_around(role, content))

    def _chat_around(self, role: str, content: Any) -> list[Message]:
        """The shortest chat in which a message of this role is in its usual place."""
        message = {"role": role, "content": content}
        question, answer = self._filler("user"), self._filler("assistant")
        if role == "user":
            return [message, answer]
        if role == "assistant":
            return [question, message]
        if role in ("system", "developer"):
            return [message, question, answer]
        arguments = {_KEY: _KEY} if self._takes_arguments_as_object else json.dumps({_KEY: _KEY})
        result = message | {"name": "probe", "tool_call_id": _CALL_ID}
        return [question, _calling(arguments, self._nothing_beside_calls("")), result, answer]

    def _filler(self, role: str) -> Message:
        return {"role": role, "content": [_as_part(_FILLER)] if self._has_only_parts else _FILLER}

    @cached_property
    def _has_only_parts(self) -> bool:
        chat = [{"role": "user", "content": _WORD}, {"role": "assistant", "content": _WORD}]
        return _WORD not in self._template.try_render(chat)

    @cached_property
    def _takes_arguments_as_object(self) -> bool:
        as_object, as_text = self._call_both_ways(self._nothing_beside_calls(""))
        return _WORD not in as_text or (_WORD in as_object and repr({_KEY: _WORD}) not in as_object)

    @cached_property
    def _takes_arguments_as_text(self) -> bool:
        as_object, as_text = self._call_both_ways(self._nothing_beside_calls(""))
        return _WORD in as_text and (as_text == as_object or not self._takes_arguments_as_object)

    @cached_property
    def _writes_parallel_calls(self) -> bool:
        calls = [probe_call({_KEY: word}) for word in (_WORD, _OTHER_WORD)]
        text = self._template.try_render(self.messages([Turn("user", _FILLER), Turn("assistant", "", calls=calls)]))
        return _WORD in text and _OTHER_WORD in text

    def _writes_call(self, content: str | None) -> bool:
        if (key := ("call", repr(content))) not in self._answers:
            self._answers[key] = any(_WORD in text for text in self._call_both_ways(content))
        return self._answers[key]

    def _call_both_ways(self, content: str | None) -> list[str]:
        """The renderings of a call whose arguments are an object, and of one whose arguments are JSON text."""
        return [
            self._template.try_render([self._filler("user"), _calling(arguments, content)])
            for arguments in ({_KEY: _WORD}, json.dumps({_KEY: _WORD}))
        ]


def probe_call(arguments: Json) -> Call:
    return Call("probe", arguments, None, wrapped({}) | {"id": _CALL_ID})


def unwritten_part(part: dict[str, Any]) -> Unreadable:
    return Unreadable(f"a message has a part of the type {part.get('type')!r:.60}, which the template does not write")


def _as_part(part: Part) -> dict[str, Any]:
    return {"type": "text", "text": part} if isinstance(part, str) else part


def _calling(arguments: Json, content: str | None) -> Message:
    message = {
        "role": "assistant",
        "tool_calls": [wrapped({"name": "probe", "arguments": arguments}) | {"id": _CALL_ID}],
    }
    return message if content is None else message | {"content": content}
