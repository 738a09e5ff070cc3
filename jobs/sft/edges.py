"""Where each answer starts and ends in a rendered skeleton.

An answer starts after whatever of the generation prompt stands before it, since the model is never asked to write that.
It ends with the token that stops generation. Both are learned from the template's rendering of small probe chats, and
then found from the neighbouring stand-ins, so that nothing an answer says can move them.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from shardmill.base.arrays import Lazy
from shardmill.jobs.inputs.rows import Unreadable
from shardmill.jobs.sft.conversation import Message
from shardmill.jobs.sft.message_format import Forms
from shardmill.jobs.sft.placeholders import Skeleton, Span, Spans
from shardmill.jobs.sft.sentinels import STAND_IN, probe_word
from shardmill.jobs.sft.template import Template, Tools
from shardmill.jobs.sft.turns import RESULT_ROLES

# A generation prompt may go on to open a reasoning block, or to close one, where a finished answer does neither.
_REASONING_MARKER = re.compile(r"[<\[][^<>\[\]\s]*(think|thought|reason|channel)", re.IGNORECASE)


class UnknownMask(Unreadable):
    """The template renders the chat, but where its answers lie cannot be told."""


def unknown_mask(why: str) -> UnknownMask:
    return UnknownMask(f"the loss mask cannot be established: {why}")


@dataclass(frozen=True)
class Ending:
    """What follows an answer's text, up to the next message's."""

    closer: str  # the token that stops generation; empty where the template writes none
    gap: str


class TurnEdges(Lazy):
    def __init__(self, template: Template, forms: Forms, special_tokens: list[str]) -> None:
        """Raises if the template's answers have no end that can be told."""
        self._template, self._forms, self._special_tokens = template, forms, special_tokens
        known = "".join(f"{re.escape(token)}|" for token in sorted(special_tokens, key=len, reverse=True))
        self._marker = re.compile(rf"{known}<[^<>\s]+>|\[/?[A-Z_]+\]")
        opening, before_answer, after_answer, _, after_last = self._gaps("user", "assistant", "user", "assistant")
        self.middle, self.last = self._endings(opening, before_answer, after_answer, after_last)
        asked, prompted = (template.render(forms.probe("user"), prompt=prompt) for prompt in (False, True))
        header = _without_reasoning(prompted[len(asked) :]).lstrip() if prompted.startswith(asked) else ""
        self._header = header if header in before_answer else ""
        self.supplies_more_than_header = header != prompted[len(asked) :].lstrip()

    @property
    def ends_by_next_header(self) -> bool:
        """As in GLM, where the model stops by beginning the user's turn, or a tool's."""
        return not self.last.closer

    @cached_property
    def before_result(self) -> Ending:
        """For such a template: the header of a tool's result, which ends a call."""
        question, answer = self._forms.probe("user", "assistant")
        _, _, result = self._forms.call_probe()
        text = self._template.try_render([question, answer, result])
        gap = text.partition(probe_word(1))[2].partition(probe_word(2))[0]
        return Ending(found[0], gap) if probe_word(2) in text and (found := self._marker.match(gap)) else self.middle

    def spans(self, skeleton: Skeleton, tools: Tools, text: str) -> Spans:
        spans: dict[int, list[Span]] = {}
        end = 0
        for number, message in enumerate(skeleton.messages):
            if message["role"] == "assistant":
                start = self._start(skeleton.messages[:number], message, tools, text, after=end)
                end = self._end(skeleton, number, tools, text, start)
                inside = {skeleton.owner_of(found) for found in STAND_IN.finditer(text, start, end)}
                expected = {number} if number in skeleton.owners else set()
                if inside != expected:
                    raise unknown_mask("the template moves text into or out of an answer")
                spans[number] = [(start, end)]
        for number, own in spans.items():
            if skeleton.messages[number].get("tool_calls") and self._writes_text_after_results:
                next_start = min((other[0][0] for later, other in spans.items() if later > number), default=len(text))
                own += self._text_after_results(skeleton, number, text, own[0][1], next_start)
        return list(spans.values())

    # Learning

    def _gaps(self, *roles: str) -> list[str]:
        """The template's own text around the messages of a probe."""
        text = self._template.render(self._forms.probe(*roles))
        if [found[0] for found in STAND_IN.finditer(text)] != list(map(probe_word, range(len(roles)))):
            raise unknown_mask("the template drops, repeats or reorders messages")
        return _between_stand_ins(text)

    def _endings(self, opening: str, before_answer: str, middle: str, last: str) -> tuple[Ending, Ending]:
        in_middle, at_last = self._leading_markers(middle), self._leading_markers(last)
        is_users_header = self._marker.match(middle) and in_middle[0] in opening and in_middle[0] not in before_answer
        if is_users_header and not last.strip():
            return Ending(in_middle[0], middle), Ending("", last)
        if not (in_middle and at_last):
            raise unknown_mask("no end-of-turn token follows each answer directly")
        if shared := in_middle[: common_length(in_middle, at_last)]:
            closer = self._closer_among(shared, before_answer)
            return Ending(closer, middle), Ending(closer, last)
        # As in gpt-oss, the last answer has a token of its own. The other must be followed by a header, or it is one.
        if in_middle[0] not in last and len(self._marker.findall(middle)) > 1:
            return Ending(in_middle[0], middle), Ending(at_last[0], last)
        raise unknown_mask("the template ends the last answer differently from the others")

    def _closer_among(self, shared: list[str], before_answer: str) -> str:
        """Of the markers that follow every answer, the one that stops generation."""
        if (eos := self._template.special_tokens.get("eos_token")) in shared:
            return str(eos)  # a server stops there
        # Else they close the answer from the inside out, and any after the first may be the next turn's header.
        header = self._marker.findall(before_answer)[1:]  # the first ends the question
        closing = [marker for marker in shared[1:] if marker not in header]
        return closing[-1] if closing else shared[0]

    def _leading_markers(self, gap: str) -> list[str]:
        markers: list[str] = []
        while found := self._marker.match(gap := gap.lstrip()):
            markers.append(found[0])
            gap = gap[found.end() :]
        return markers

    # The start of an answer

    def _start(self, before: list[Message], answer: Message, tools: Tools, text: str, after: int) -> int:
        if before and before[-1]["role"] == "assistant":
            return self._start_after_an_answer(text, after)
        prompted = self._template.try_render(before, tools, prompt=True)  # some insist on a question, unlike a greeting
        anchors = [found[0] for found in STAND_IN.finditer(prompted)]
        if anchors and (at := text.find(anchors[-1], after)) >= 0:
            at += len(anchors[-1])
            return at + self._lead_length(before, tools, anchors[-1], prompted, text[at:])
        at = text.find(self._header, after)
        if at < 0 or not self._header or repr(self._header)[1:-1] in repr(answer):
            raise unknown_mask("an answer follows no message, and its header cannot be told")
        return at + len(self._header)

    def _start_after_an_answer(self, text: str, after: int) -> int:
        probe = self._forms.probe("user", "assistant", "assistant", "user")
        gaps = _between_stand_ins(self._template.render(probe))
        between_answers = gaps[2] if len(gaps) > 2 else ""
        _, closer, header = between_answers.partition(self.middle.closer)
        if closer and text.startswith(header := _without_reasoning(header).rstrip(" "), after):
            return after + len(header)
        raise unknown_mask("an answer follows another, and its header cannot be told")

    def _lead_length(self, before: list[Message], tools: Tools, anchor: str, prompted: str, rest: str) -> int:
        """How much of `rest`, which follows the last text before an answer, the model is given and does not write."""
        lead = prompted.rpartition(anchor)[2]
        if prompted == self._template.render(before, tools):  # no generation prompt: take what precedes a plain answer
            answered = self._template.render([*before, *self._forms.probe("assistant")], tools)
            lead = answered.rpartition(anchor)[2].partition(probe_word(0))[0].rstrip(" ")
        if rest.startswith(lead):
            return len(lead)
        header = _without_reasoning(lead)
        if not rest.startswith(header) or header == lead:
            raise unknown_mask("an answer does not begin with the template's generation prompt")
        shared = common_length(lead, rest)
        # `<think>` and `</think>` share a character, and a token is never half supplied.
        for marker in self._marker.finditer(lead):
            if marker.start() < shared < marker.end():
                return marker.start()
        return shared

    # The end of an answer

    def _end(self, skeleton: Skeleton, number: int, tools: Tools, text: str, start: int) -> int:
        messages = skeleton.messages
        is_last = number == len(messages) - 1
        ending = self._ending_of(messages, number, tools)
        if not ending.closer:
            return len(text) - len(ending.gap) if text.endswith(ending.gap) else len(text)
        following = next((f for f in STAND_IN.finditer(text, start) if skeleton.owner_of(f) != number), None)
        stop = following.start() if following else len(text)
        ends = [found.end() for found in re.compile(re.escape(ending.closer)).finditer(text, start, stop)]
        from_the_back = max(ending.gap.count(ending.closer), 1)
        # Counting back from the next message is safe whatever the answer holds; counting from the start is not.
        next_is_known = is_last or (following is not None and _is_next(skeleton, number, skeleton.owner_of(following)))
        if next_is_known and len(ends) >= from_the_back and ending.closer not in str(tools):
            return ends[-from_the_back]
        if ends and ending.closer not in str(messages[number]):
            return ends[0]
        raise unknown_mask(f"the end of an answer, {ending.closer}, is missing or ambiguous")

    def _ending_of(self, messages: list[Message], number: int, tools: Tools) -> Ending:
        following = messages[number + 1]["role"] if number + 1 < len(messages) else None
        if self.ends_by_next_header and following:
            return self.middle if following == "user" else self._header_of(following)
        usual = self.middle if following else self.last
        if self.ends_by_next_header or not messages[number].get("tool_calls"):
            return usual
        # Some templates end a call with a token of its own.
        ended = self._template.render(messages[: number + 1], tools).rstrip()
        for marker in self._marker.finditer(ended, max(len(ended) - 200, 0)):
            if marker.end() == len(ended) and marker[0] not in self.middle.gap + self.last.gap:
                return Ending(marker[0], "")
        return usual

    def _header_of(self, role: str) -> Ending:
        if role in RESULT_ROLES:
            return self.before_result
        raise unknown_mask(f"a message of the {role} follows an answer, and nothing ends that answer")

    # Gemma 4 writes the text of a turn with calls after their results

    @cached_property
    def _writes_text_after_results(self) -> bool:
        question, calling, result = self._forms.call_probe()
        _, answer = self._forms.probe("user", "assistant")
        text = self._template.try_render([question, calling | answer, result])
        return probe_word(1) in text.partition(probe_word(2))[2]

    def _text_after_results(self, skeleton: Skeleton, number: int, text: str, start: int, stop: int) -> list[Span]:
        """It lies between the end of the calls and the start of the next answer, and before any closer."""
        has_results = number + 1 < len(skeleton.messages) and skeleton.messages[number + 1]["role"] == "tool"
        if not (has_results and (said := _texts_of(skeleton.messages[number]))):
            return []
        for found in STAND_IN.finditer(text, start, stop):
            if skeleton.messages[skeleton.owner_of(found)]["role"] != "tool":
                stop = found.start()
                break
            start = found.end()
        closer_at = text.rfind(self.middle.closer, start, stop)
        first = stop if closer_at < 0 else closer_at
        for part in reversed(said):
            if (first := text.rfind(part, start, first)) < 0:
                raise unknown_mask("the template rewrites the text beside a tool call")
        if closer_at >= 0:
            return [(first, closer_at + len(self.middle.closer))]
        return [(first, text.rfind(said[-1], start, stop) + len(said[-1]))]


def _between_stand_ins(text: str) -> list[str]:
    return STAND_IN.split(text)[0::2]  # the others are the stand-ins' numbers


def _without_reasoning(lead: str) -> str:
    """A generation prompt up to where it begins to steer the reasoning."""
    found = _REASONING_MARKER.search(lead)
    return lead[: found.start()] if found else lead


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    differences = (place for place, (ours, theirs) in enumerate(zip(first, second, strict=False)) if ours != theirs)
    return next(differences, min(len(first), len(second)))


def _is_next(skeleton: Skeleton, number: int, owner: int) -> bool:
    """Whether the first stand-in after an answer, which is `owner`'s, stands in the message that follows it."""
    messages = skeleton.messages
    is_moved_system_text = owner < number and messages[owner]["role"] == "system"
    has_stand_in = messages[number + 1]["role"] != "assistant" and number + 1 in skeleton.owners
    return has_stand_in and (owner == number + 1 or is_moved_system_text)


def _texts_of(message: Message) -> list[str]:
    content = message.get("content") or ""
    texts = [content] if isinstance(content, str) else [part.get("text", "") for part in content]
    return [text.strip() for text in texts if text.strip()]
