"""The shapes in which fine-tuning rows come, read into one."""

import json
from dataclasses import dataclass
from typing import Any

from shardmill.formats.errors import listing
from shardmill.jobs.inputs.rows import MISSING, Unreadable, as_text, find_field, no_such_field

Message = dict[str, Any]
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")},
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "observation": "tool",
    "function": "tool",
    "function_response": "tool",
    "function_call": "assistant",
}
_CONTEXT = ("system", "tools", "functions")
_REASONING = ("reasoning_content", "thinking", "reasoning")


@dataclass
class Chat:
    messages: list[Message]
    tools: list[Any] | None
    trained: list[bool]  # for each assistant turn


@dataclass
class Pair:
    prompt: str
    completion: str


@dataclass(frozen=True, kw_only=True)
class RowShapes:
    messages_field: str | None = None
    prompt_field: str | None = None
    completion_field: str | None = None
    has_template: bool = False

    @property
    def fields(self) -> tuple[str, ...]:
        if self.messages_field:
            return self.messages_field, *_CONTEXT
        pair = self.prompt_field or "prompt", self.completion_field or "completion"
        if self.prompt_field or self.completion_field:
            return *pair, *_CONTEXT
        return "messages", *pair, "conversations", "instruction", "input", "output", "history", *_CONTEXT

    def read(self, row: dict[str, Any]) -> Chat | Pair:
        def get(name: str) -> Any:
            value = find_field(row, name) if name in self.fields else None
            return None if value is MISSING else as_text(value)

        system, tools = get("system"), _as_list(get("tools") or [], "tools")
        tools = tools or [_wrapped(function) for function in _as_list(get("functions") or [], "functions")]
        for name in [self.messages_field] if self.messages_field else ["messages", "conversations"]:
            if (turns := get(name)) is not None:
                return _chat(_as_list(turns, name), tools, system)
        prompt_field, completion_field = self.prompt_field or "prompt", self.completion_field or "completion"
        prompt, completion = get(prompt_field), get(completion_field)
        if isinstance(prompt, list) and isinstance(completion, list):
            return _chat(prompt + completion, tools, system, untrained=len(prompt))
        if get("instruction") is not None and get("output") is not None and completion is None:
            return self._alpaca(
                {name: get(name) for name in ("instruction", "input", "output", "history")}, tools, system
            )
        if prompt is None and completion is None:
            raise Unreadable(no_such_field(self.fields, {name: v for name, v in row.items() if v is not None}))
        if (system or tools) and not (self.prompt_field or self.completion_field):
            raise Unreadable(
                "a prompt that is text has no place for the row's system text or tools. Use `messages`, or pass "
                "--prompt-field prompt to leave them out"
            )
        return Pair(_text(prompt, prompt_field), _text(completion, completion_field))

    def _alpaca(self, row: dict[str, Any], tools: list[Any], system: Any) -> Chat | Pair:
        parts = _text(row["instruction"], "instruction"), _text(row["input"] or "", "input")
        request, answer = "\n\n".join(filter(None, parts)), _text(row["output"], "output")
        history = _as_list(row["history"] or [], "history")
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise Unreadable("the field 'history' is not a list of [request, answer] pairs")
        if not (self.has_template or history or tools):
            return Pair("".join(f"{part}\n\n" for part in (system, request) if part), answer)
        texts = [text for pair in (*history, (request, answer)) for text in pair]
        turns = [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]
        return _chat(turns, tools, system)


def _text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise Unreadable(f"the field {name!r} is {'missing or null' if value is None else repr(value)[:60]}, not text")
    return value


def _from_json(value: Any, name: str) -> Any:
    """Tables often hold nested values as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise Unreadable(f"the field {name!r} is text, and not valid JSON") from None


def _as_list(value: Any, name: str) -> list[Any]:
    if not isinstance(value := _from_json(value, name), list):
        raise Unreadable(f"the field {name!r} is not a list")
    return value


def _chat(turns: list[Any], tools: list[Any], system: Any, untrained: int = 0) -> Chat:
    messages = list(map(_message, turns))
    trained = [
        number >= untrained and message.get("weight") != 0 and _says_something(message)
        for number, message in enumerate(messages)
        if message["role"] == "assistant"
    ]
    if system and messages and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": _text(system, "system")})
    return Chat(messages, tools or None, trained)


def _wrapped(function: Any) -> dict[str, Any]:
    return {"type": "function", "function": function}


def _says_something(message: Message) -> bool:
    content = message.get("content", "")
    return bool(content.strip() if isinstance(content, str) else content) or bool(message.get("tool_calls"))


def _message(turn: Any) -> Message:
    """As `apply_chat_template` shows it to a template: without nulls, and with its reasoning under both names."""
    if not isinstance(turn, dict):
        raise Unreadable(f"a message is {turn!r:.60}, not an object")
    if len(turn) == 2 and turn.get("role") in ("user", "assistant", "system") and type(turn.get("content")) is str:
        return turn
    message = {key: value for key, value in turn.items() if value is not None}
    speaker = str(message.pop("role" if "role" in message else "from", None)).lower()
    if speaker not in _ROLES:
        raise Unreadable(f"a message's role is {speaker!r:.60}, which is none of {listing(list(_ROLES), 20)}")
    if "value" in message and "content" not in message:
        message["content"] = message.pop("value")
    if speaker == "function_call":
        calls = _from_json(message.get("content"), "function_call")
        calls = calls if isinstance(calls, list) else [calls]
        message |= {"content": "", "tool_calls": list(map(_wrapped, calls))}
    if "function_call" in message:  # OpenAI's older form
        message.setdefault("tool_calls", [_wrapped(message.pop("function_call"))])
    if not isinstance(message.get("content", "" if message.get("tool_calls") else None), str | list):
        raise Unreadable(f"a message's content is {message.get('content')!r:.60}, not text")
    if (reasoning := next((message[key] for key in _REASONING if key in message), None)) is not None:
        message = {"thinking": reasoning, **message, "reasoning_content": reasoning}
    return {"role": _ROLES[speaker], **message}
