"""Where the assistant's turns lie in a rendered chat.

Searching the rendered text would be fooled by a user who repeats the answer or types a role header. So the chat
is also rendered as a *skeleton*, with a stand-in for each content. All that lies between stand-ins is the
template's own, and turns are found there: each starts after what the template writes as its generation prompt,
and ends with its end-of-turn token. The spans count only if putting the contents back into the skeleton gives the
real text exactly.

Plain chats of one shape share a skeleton, so they cost one render. Where the template looks into an answer, as for
reasoning or tool calls, the skeleton keeps the assistant's messages as they are.
"""

import json
import re
from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from shardmill.formats.arrays import Lazy
from shardmill.jobs.inputs.rows import Unreadable
from shardmill.jobs.sft.conversations import Message
from shardmill.jobs.sft.template import TAG_CLOSES, TAG_OPENS, Template

Span = tuple[int, int]
Tools = list[Any] | None
_STAND_IN = re.compile(r"zq7x(\d+)x7qz")
_PROBE = 10**6  # a stand-in's number that no message has
_MAX_SHAPES = 4096


def _stand_in(number: int) -> str:
    return f"zq7x{number}x7qz"


def _probe(*roles: str) -> list[Message]:
    return [{"role": role, "content": _stand_in(_PROBE + number)} for number, role in enumerate(roles)]


def _unknown(why: str) -> Unreadable:
    return Unreadable(f"the loss mask cannot be established: {why}")


@dataclass
class _Skeleton:
    messages: list[Message]
    contents: list[str]  # by stand-in
    owners: list[int]  # each stand-in's message

    @classmethod
    def of(cls, messages: list[Message], keep_answers: bool) -> "_Skeleton":
        skeleton = cls([], [], [])

        def replace(text: str) -> str:
            skeleton.contents.append(text)
            skeleton.owners.append(len(skeleton.messages))
            return _stand_in(len(skeleton.contents) - 1)

        for message in messages:
            content = message.get("content")
            if not content or (keep_answers and message["role"] == "assistant"):
                skeleton.messages.append(message)
            elif isinstance(content, str):
                skeleton.messages.append({**message, "content": replace(content)})
            else:
                parts = [
                    {**p, "text": replace(p["text"])} if isinstance(p, dict) and p.get("text") else p for p in content
                ]
                skeleton.messages.append({**message, "content": parts})
        return skeleton


class _Layout:
    """A rendered skeleton: the template's own text around each stand-in, and the spans within it."""

    def __init__(self, text: str, spans: list[Span]) -> None:
        self._first, *rest = _STAND_IN.split(text)
        self._slots = list(zip(map(int, rest[0::2]), rest[1::2], strict=True))
        starts = [0, *(found.end() for found in _STAND_IN.finditer(text))]
        bounds = [(bisect_right(starts, place) - 1, place) for span in spans for place in span]
        self._bounds = [(literal, place - starts[literal]) for literal, place in bounds]

    def spans_in(self, text: str, contents: list[str]) -> list[Span] | None:
        """The spans in the real text, if it is this layout filled with these contents."""
        starts, at = [0], len(self._first)
        for number, literal in self._slots:
            written = contents[number]
            if not (text.startswith(written, at) and text.startswith(literal, at + len(written))):
                escaped = (json.dumps(written, ensure_ascii=only_ascii)[1:-1] for only_ascii in (False, True))
                forms = (written.strip(), written.lstrip(), written.rstrip(), *escaped)
                if (form := next((form for form in forms if text.startswith(form + literal, at)), None)) is None:
                    return None
                written = form
            starts.append(at + len(written))
            at += len(written) + len(literal)
        if at != len(text) or not text.startswith(self._first):
            return None
        places = [starts[literal] + offset for literal, offset in self._bounds]
        return list(zip(places[0::2], places[1::2], strict=True))


class Masker(Lazy):
    def __init__(self, template: Template, special_tokens: list[str]) -> None:
        """Raises if the template's turns have no end that can be told."""
        self.template, self._special_tokens = template, special_tokens
        known = "".join(f"{re.escape(token)}|" for token in sorted(special_tokens, key=len, reverse=True))
        self._marker = re.compile(rf"{known}<[^<>\s]+>|\[/?[A-Z_]+\]")
        self._tags_only = False
        try:
            self._learn_turn_ends()
            self.mark(_probe("user", "assistant", "user", "assistant"), None, probing=True)
        except Unreadable:
            self._tags_only = TAG_OPENS in template.render(_probe("user", "assistant"), None, tags=True)
            if not self._tags_only:
                raise

    def mark(self, messages: list[Message], tools: Tools, probing: bool = False) -> tuple[str, list[Span]]:
        """The rendered chat, and the span of each assistant turn."""
        text = self.template.render(messages, tools)
        if self._tags_only:
            return text, self._tagged_spans(text, messages, tools)
        if not probing and "x7qz" in text and _STAND_IN.search(text):
            raise _unknown("the chat holds a string that shardmill reserves")
        contents = [message.get("content") for message in messages]
        if all(len(message) == 2 for message in messages) and all(type(c) is str and c for c in contents):
            shape = (*[message["role"] for message in messages], tools and json.dumps(tools))
            if shape not in self._layouts:
                self._remember(shape, _Skeleton.of(messages, keep_answers=False), tools)
            if (layout := self._layouts[shape]) and (spans := layout.spans_in(text, contents)):  # type: ignore[arg-type]
                return text, spans
        if probing:
            raise _unknown("the template does not write messages as they are")
        if any(content and isinstance(content, list) and repr(content) in text for content in contents):
            raise Unreadable("a message's content is a list, which the template prints as Python code. Make it text")
        skeleton = _Skeleton.of(messages, keep_answers=True)
        if (spans := self._lay_out(skeleton, tools).spans_in(text, skeleton.contents)) is None:
            raise _unknown("the template rewrites a system, user or tool message of this chat")
        return text, spans

    @cached_property
    def _layouts(self) -> dict[tuple[Any, ...], _Layout | None]:
        return {}

    def _remember(self, shape: tuple[Any, ...], skeleton: _Skeleton, tools: Tools) -> None:
        if len(self._layouts) >= _MAX_SHAPES:
            self._layouts.clear()
        try:
            self._layouts[shape] = self._lay_out(skeleton, tools)
        except Unreadable:
            self._layouts[shape] = None

    def _learn_turn_ends(self) -> None:
        """Find the end-of-turn token of a turn in the middle and of the last one, and the assistant's header."""
        parts = _STAND_IN.split(self.template.render(_probe("user", "assistant", "user", "assistant"), None))
        if parts[1::2] != [str(_PROBE + number) for number in range(4)]:
            raise _unknown("the template drops, repeats or reorders messages")
        self._gaps = middle, last = parts[4], parts[8]
        runs = [self._leading_markers(gap) for gap in self._gaps]
        if not all(runs):
            raise _unknown("no end-of-turn token follows each answer directly")
        shared = [first for first, second in zip(*runs, strict=False) if first == second]
        if shared:
            ending = [m for m in shared if m == self.template.variables.get("eos_token")]
            self._closers = ([*ending, *(m for m in shared if m in self._special_tokens), *shared][0],) * 2
        elif runs[0][0] not in last and len(self._marker.findall(middle)) > 1:
            self._closers = runs[0][0], runs[1][0]
        else:
            raise _unknown("the template ends the last answer differently from the others")
        asked, prompted = (self.template.render(_probe("user"), None, prompt) for prompt in (False, True))
        self._header = prompted[len(asked) :].lstrip() if prompted.startswith(asked) else ""
        self._header = self._header if parts[2].endswith(self._header) else ""

    def _leading_markers(self, gap: str) -> list[str]:
        markers: list[str] = []
        while found := self._marker.match(gap := gap.lstrip()):
            markers.append(found[0])
            gap = gap[found.end() :]
        return markers

    def _lay_out(self, skeleton: _Skeleton, tools: Tools) -> _Layout:
        text, spans = self.template.render(skeleton.messages, tools), []
        end = 0
        for number, message in enumerate(skeleton.messages):
            if message["role"] == "assistant":
                start = self._turn_start(skeleton.messages[:number], message, tools, text, end)
                end = self._turn_end(skeleton, number, tools, text, start)
                inside = {skeleton.owners[int(found)] for found in _STAND_IN.findall(text, start, end)}
                if inside != {number} & set(skeleton.owners):
                    raise _unknown("the template moves text into or out of an answer")
                for call in message.get("tool_calls") or ():
                    name = call.get("function", call).get("name") if isinstance(call, dict) else None
                    if not isinstance(name, str) or name not in text[start:end]:
                        raise _unknown("the template does not write this chat's tool calls")
                spans.append((start, end))
        return _Layout(text, spans)

    def _turn_start(self, before: list[Message], answer: Message, tools: Tools, text: str, after: int) -> int:
        """After the generation prompt, which is found from the stand-in before it."""
        if before and before[-1]["role"] == "assistant":
            gap = _STAND_IN.split(self.template.render(_probe("user", "assistant", "assistant", "user"), None))[4:5]
            _, closer, header = "".join(gap).partition(self._closers[0])
            if closer and text.startswith(header := header.rstrip(" "), after):
                return after + len(header)
            raise _unknown("an answer follows another, and its header cannot be told")
        if before:
            prompted = self.template.render(before, tools, prompt=True)
            anchor = next(reversed(list(_STAND_IN.finditer(prompted))), None)
            if anchor and (at := text.find(anchor[0], after)) >= 0:
                at, lead = at + len(anchor[0]), prompted[anchor.end() :]
                has_prompt = prompted != self.template.render(before, tools)
                if has_prompt and text.startswith(lead, at):
                    return at + len(lead)
                # There is no generation prompt, or it opens a reasoning block: take what precedes a plain answer.
                answered = self.template.render(before + _probe("assistant", "user")[: 1 + has_prompt], tools)
                plain = answered.partition(anchor[0])[2].partition(_stand_in(_PROBE))[0].rstrip(" ")
                if text.startswith(plain, at) and (lead.startswith(plain) or not has_prompt):
                    return at + len(plain)
                raise _unknown("an answer does not begin with the template's generation prompt")
        at = text.find(self._header, after)
        if at < 0 or not self._header or repr(self._header)[1:-1] in repr(answer):
            raise _unknown("an answer follows no message, and its header cannot be told")
        return at + len(self._header)

    def _turn_end(self, skeleton: _Skeleton, number: int, tools: Tools, text: str, start: int) -> int:
        messages = skeleton.messages
        is_last = number == len(messages) - 1
        closer, gap = self._closers[is_last], self._gaps[is_last]
        if messages[number].get("tool_calls"):  # some templates end a call with a token of its own
            ended = self.template.render(messages[: number + 1], tools).rstrip()
            token = next((token for token in self._special_tokens if ended.endswith(token)), closer)
            closer = closer if token in "".join(self._gaps) else token
        following = next((f for f in _STAND_IN.finditer(text, start) if skeleton.owners[int(f[1])] != number), None)
        stop = following.start() if following else len(text)
        ends = [start + found.end() for found in re.finditer(re.escape(closer), text[start:stop])]
        owner = skeleton.owners[int(following[1])] if following else None
        next_is_known = is_last or (
            owner is not None
            and messages[number + 1]["role"] != "assistant"
            and number + 1 in skeleton.owners
            # Some templates move the system text into a later turn.
            and (owner == number + 1 or (owner < number and messages[owner]["role"] == "system"))
        )
        # Counting from the next message is safe whatever the answer holds; counting from the start is not.
        if next_is_known and len(ends) >= max(gap.count(closer), 1) and closer not in str(tools):
            return ends[-max(gap.count(closer), 1)]
        if ends and closer not in str(messages[number]):
            return ends[0]
        raise _unknown(f"the end of an answer, {closer}, is missing or ambiguous")

    def _tagged_spans(self, text: str, messages: list[Message], tools: Tools) -> list[Span]:
        tagged = self.template.render(messages, tools, tags=True).replace(TAG_CLOSES + TAG_OPENS, "")
        places = [
            found.start() - number for number, found in enumerate(re.finditer(f"[{TAG_OPENS}{TAG_CLOSES}]", tagged))
        ]
        answers = sum(message["role"] == "assistant" for message in messages)
        if re.sub(f"[{TAG_OPENS}{TAG_CLOSES}]", "", tagged) != text or len(places) != 2 * answers:
            raise _unknown("the template's generation tags do not mark one stretch for each answer")
        return list(zip(places[0::2], places[1::2], strict=True))
