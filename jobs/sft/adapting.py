"""Changes to a whole chat that one template needs, where it would otherwise write the chat wrongly or not at all.

Each applies only to a template that needs it, so a chat that came out right as given keeps its ids.
"""

import re
from collections.abc import Iterator
from functools import cached_property
from itertools import groupby

from msgspec.structs import replace

from shardmill.base.arrays import Lazy
from shardmill.jobs.sft.conversation import Call, Chat, Json, Turn
from shardmill.jobs.sft.message_format import Forms, probe_call
from shardmill.jobs.sft.sentinels import probe_word
from shardmill.jobs.sft.template import Template
from shardmill.jobs.sft.turns import RESULT_ROLES, wrapped

_LEADING_REASONING = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)
_CALL_ID_KEY = "tool_call_id"


class Adapter(Lazy):
    def __init__(self, template: Template, forms: Forms) -> None:
        self._template, self._forms = template, forms

    def adapt(self, chat: Chat) -> Chat:
        if any(self._takes_reasoning_only_apart.values()) and any(map(self._misplaces_reasoning, chat.turns)):
            turns = [_with_reasoning_apart(turn) if self._misplaces_reasoning(turn) else turn for turn in chat.turns]
            chat = replace(chat, turns=turns, is_plain=False)
        if chat.tools and self._needs_descriptions:
            chat = replace(chat, tools=list(map(_described, chat.tools)))
        if not chat.is_plain:
            chat = replace(chat, turns=list(self._with_results_tied_to_calls(chat.turns)))
        return chat

    def _with_results_tied_to_calls(self, turns: list[Turn]) -> Iterator[Turn]:
        """A template ties them by id or by order, and a row may have only the other."""
        tie = _with_ids if _CALL_ID_KEY in self._template.source else _in_order
        calls: list[Call] = []
        for are_results, run in groupby(turns, key=lambda turn: turn.role in RESULT_ROLES):
            stretch = list(run)
            if are_results and len(stretch) == len(calls):
                yield from tie(stretch, calls)
            else:
                yield from stretch
            calls = stretch[-1].calls or []

    def _misplaces_reasoning(self, turn: Turn) -> bool:
        return self._takes_reasoning_only_apart[bool(turn.calls)] and bool(_opens_with_reasoning(turn))

    @cached_property
    def _takes_reasoning_only_apart(self) -> dict[bool, bool]:
        """By whether the answer has calls. Gemma 4 writes reasoning only beside those."""
        return {False: self._ask_about_reasoning(None), True: self._ask_about_reasoning([probe_call({})])}

    def _ask_about_reasoning(self, calls: list[Call] | None) -> bool:
        """Whether it writes reasoning, and would not make the same of `<think>` in an answer's text."""
        word, text = probe_word(0), "" if calls else "b"
        answer = Turn("assistant", text, reasoning=word, calls=calls)
        apart, within = (
            self._template.try_render(self._forms.messages([Turn("user", "a"), turn]))
            for turn in (answer, replace(answer, content=f"<think>{word}</think>{text}", reasoning=None))
        )
        return word in apart and "".join(apart.split()) != "".join(within.split())

    @cached_property
    def _needs_descriptions(self) -> bool:
        """OpenAI's API lets a tool go without one."""
        tool, chat = wrapped({"name": "probe", "parameters": {"properties": {}}}), self._forms.probe("user")
        return not self._template.try_render(chat, [tool]) and bool(self._template.try_render(chat, [_described(tool)]))


def _opens_with_reasoning(turn: Turn) -> re.Match[str] | None:
    first = turn.content[0] if isinstance(turn.content, list) and turn.content else turn.content
    if turn.role == "assistant" and not turn.reasoning and isinstance(first, str):
        return _LEADING_REASONING.match(first)
    return None


def _with_reasoning_apart(turn: Turn) -> Turn:
    if not (found := _opens_with_reasoning(turn)):
        return turn
    rest = found.string[found.end() :]
    content = [rest, *turn.content[1:]] if isinstance(turn.content, list) else rest
    return replace(turn, content=content, reasoning=found[1].strip() or None)


def _described(tool: Json) -> Json:
    function = tool.get("function")
    return tool | {"function": {"description": ""} | function} if isinstance(function, dict) else tool


def _id_of(result: Turn) -> Json:
    return (result.extras or {}).get(_CALL_ID_KEY)


def _with_ids(results: list[Turn], calls: list[Call]) -> list[Turn]:
    if any(map(_id_of, results)) or not all(call.given.get("id") for call in calls):
        return results
    return [
        replace(result, extras={**(result.extras or {}), _CALL_ID_KEY: call.given["id"]})
        for result, call in zip(results, calls, strict=True)
    ]


def _in_order(results: list[Turn], calls: list[Call]) -> list[Turn]:
    ids = [call.given.get("id") for call in calls]
    if not all(_id_of(result) and ids.count(_id_of(result)) == 1 for result in results):
        return results
    return sorted(results, key=lambda result: ids.index(_id_of(result)))
