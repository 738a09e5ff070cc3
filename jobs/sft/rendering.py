"""From a chat to its examples' texts, with the spans to train and notes on all that was left out."""

import contextlib
import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from shardmill.base.arrays import Lazy
from shardmill.jobs.inputs.rows import Unreadable
from shardmill.jobs.options import TrainOn
from shardmill.jobs.sft import notes
from shardmill.jobs.sft.adapting import Adapter
from shardmill.jobs.sft.conversation import Chat, Message, Turn
from shardmill.jobs.sft.dropped_content import LostFromEarlierTurn, Tracer
from shardmill.jobs.sft.edges import unknown_mask
from shardmill.jobs.sft.masking import Masker
from shardmill.jobs.sft.message_format import Forms
from shardmill.jobs.sft.placeholders import Layout, Span, Spans
from shardmill.jobs.sft.sentinels import holds_stand_in
from shardmill.jobs.sft.template import Template

_MOST_CACHED = 4096
_MOST_CHARACTERS = 256 << 20  # in all the examples of one chat


@dataclass(slots=True)
class Rendered:
    text: str
    spans: list[Span]


@dataclass(frozen=True)
class _Shape:
    """What is the same for every plain chat with the same roles and tools."""

    layout: Layout | None
    notes: set[str]


@dataclass(frozen=True, kw_only=True)
class Training:
    """What a command says about the examples of a chat."""

    train_on: TrainOn
    end_token: str | None  # for a last answer that the template leaves open; by default, the one that ends the others
    accepted: frozenset[str]  # the losses that are only counted


class Renderer(Lazy):
    """For one template with one set of arguments."""

    def __init__(self, template: Template, special_tokens: list[str], training: Training) -> None:
        """Raises if answers cannot be found."""
        self.template, self._special_tokens, self._training = template, special_tokens, training
        self.forms = Forms(template)
        self._adapter = Adapter(template, self.forms)
        self._masker = Masker(template, self.forms, special_tokens)
        self._tracer = Tracer(template, self.forms)

    def for_chat(self, chat: Chat) -> "Renderer":
        """A row's own arguments can change all that was learned of the template."""
        used = {name: value for name, value in (chat.template_args or {}).items() if self.template.reads(name)}
        if not used:
            return self
        if (key := json.dumps(used)) not in self._variants:
            variant = Renderer(self.template.with_arguments(used), self._special_tokens, self._training)
            _remember(self._variants, key, variant)
        return self._variants[key]

    def examples(self, chat: Chat) -> tuple[list[Rendered], set[str]]:
        """The chat as one example, or as one for each answer where the template would lose a part of an earlier one."""
        chat = self._adapter.adapt(chat)
        if self._training.train_on == "each":
            return self._examples(chat, turn_by_turn=True)
        if self._training.train_on == "last":
            return self._examples(_with_only_the_last_answer_trained(chat), turn_by_turn=False)
        with contextlib.suppress(LostFromEarlierTurn):
            examples, found = self._examples(chat, turn_by_turn=False)
            if notes.EARLIER_REASONING not in found or notes.EARLIER_REASONING in self._training.accepted:
                return examples, found
        examples, found = self._examples(chat, turn_by_turn=True)
        return examples, found | {notes.TURN_BY_TURN}

    def _examples(self, chat: Chat, turn_by_turn: bool) -> tuple[list[Rendered], set[str]]:
        messages = self.messages(chat)
        # How many turns each example has.
        stops = [n + 1 for n, turn in enumerate(chat.turns) if turn.trained] if turn_by_turn else [len(chat.turns)]
        texts = self._texts(messages, chat, stops)
        found = {notes.unread_argument(name) for name in chat.template_args or () if not self.template.reads(name)}
        if stops[-1] < len(messages):
            found.add(notes.TRAILING_MESSAGES)

        spans = [
            self._spans_by_shape(chat, messages[:stop], text, found) for stop, text in zip(stops, texts, strict=True)
        ]
        if None in spans:
            found |= self._tracer.check(chat, stops)
        examples = []
        for stop, text, known in zip(stops, texts, spans, strict=True):
            own = self._masker.spans(text, messages[:stop], chat.tools) if known is None else known
            example = Rendered(text, own[-1] if turn_by_turn else _trained_among(own, chat))
            self._close_last_answer(example, chat.turns[stop - 1], found)
            examples.append(example)
        return examples, found

    def messages(self, chat: Chat) -> list[Message]:
        if chat.is_plain and self.forms.takes_plain_messages:
            return [{"role": turn.role, "content": turn.content} for turn in chat.turns]
        return self.forms.messages(chat.turns)

    def _texts(self, messages: list[Message], chat: Chat, stops: list[int]) -> list[str]:
        try:
            longest = self.template.render(messages[: stops[-1]], chat.tools)
        except Unreadable:
            self.forms.refuse_unwritable_calls(chat.turns)  # a likelier cause than the template's own words
            raise
        if holds_stand_in(longest):
            raise unknown_mask("the chat holds a string that shardmill reserves")
        if len(longest) * len(stops) > 2 * _MOST_CHARACTERS:  # the mean example is half the longest
            raise Unreadable(f"its {len(stops):,} examples would pass the limit of {_MOST_CHARACTERS >> 20} MiB")
        return [*(self.template.render(messages[:stop], chat.tools) for stop in stops[:-1]), longest]

    def _spans_by_shape(self, chat: Chat, messages: list[Message], text: str, found: set[str]) -> Spans | None:
        """The usual case: the text is a known layout filled with the chat's texts, so nothing of them is lost."""
        if not chat.is_plain:
            return None
        key = (*[message["role"] for message in messages], chat.tools and json.dumps(chat.tools))
        if key not in self._shapes:
            _remember(self._shapes, key, self._shape_of(chat, messages))
        shape, texts = self._shapes[key], [turn.content for turn in chat.turns]
        if shape.layout is None or self._may_repeat_the_prompt(chat):
            return None
        spans = shape.layout.spans_in(text, texts)  # type: ignore[arg-type]
        if spans is not None:
            found |= shape.notes
        return spans

    def _shape_of(self, chat: Chat, messages: list[Message]) -> _Shape:
        turns = [Turn(turn.role, "text", turn.trained) for turn in chat.turns[: len(messages)]]
        try:
            found = self._tracer.check(Chat(turns, chat.tools), [len(turns)])
        except Unreadable:  # each such chat is traced by itself, and named with its own text
            return _Shape(None, set())
        return _Shape(self._masker.layout_for(messages, chat.tools), found)

    def _may_repeat_the_prompt(self, chat: Chat) -> bool:
        """An answer that opens its reasoning itself, where the generation prompt would, starts later than others."""
        edges = self._masker.edges
        if not (edges and edges.supplies_more_than_header):
            return False
        return any(turn.trained and str(turn.content).lstrip().startswith(("<", "[")) for turn in chat.turns)

    def _close_last_answer(self, example: Rendered, last: Turn, found: set[str]) -> None:
        """GLM's model stops by beginning the next message, so its template writes nothing after the last answer."""
        edges, training = self._masker.edges, self._training
        if not (edges and edges.ends_by_next_header and last.trained):
            return
        if training.end_token is None and notes.UNCLOSED_ANSWER in training.accepted:
            found.add(notes.UNCLOSED_ANSWER)
            return
        example.text += edges.before_result.closer if last.calls else training.end_token or edges.middle.closer
        example.spans = [*example.spans[:-1], (example.spans[-1][0], len(example.text))]

    @cached_property
    def _shapes(self) -> dict[tuple[Any, ...], _Shape]:
        return {}

    @cached_property
    def _variants(self) -> dict[str, "Renderer"]:
        return {}


def _with_only_the_last_answer_trained(chat: Chat) -> Chat:
    last = max(number for number, turn in enumerate(chat.turns) if turn.role == "assistant")
    return replace(chat, turns=[*(replace(turn, trained=False) for turn in chat.turns[:last]), *chat.turns[last:]])


def _trained_among(spans: Spans, chat: Chat) -> list[Span]:
    answers = [turn for turn in chat.turns if turn.role == "assistant"]
    return [span for own, turn in zip(spans, answers, strict=True) if turn.trained for span in own]


def _remember(cache: dict[Any, Any], key: Any, value: Any) -> None:
    if len(cache) >= _MOST_CACHED:
        cache.clear()
    cache[key] = value
