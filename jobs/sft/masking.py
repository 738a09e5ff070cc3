"""Where the assistant's answers lie in a rendered chat.

Searching the rendered text would be fooled by a user who repeats the answer or types a role header. So the chat is also
rendered as a *skeleton*, with a stand-in for each text. All that lies between stand-ins is the template's own, and the
answers' edges are found there. They count only if putting the texts back into the skeleton gives the real rendering
exactly. A template on which that cannot work may say where its answers are by `{% generation %}` tags.
"""

import re

from shardmill.base.arrays import Lazy
from shardmill.jobs.inputs.rows import Unreadable
from shardmill.jobs.sft.conversation import Message
from shardmill.jobs.sft.edges import TurnEdges, unknown_mask
from shardmill.jobs.sft.message_format import Forms
from shardmill.jobs.sft.placeholders import Layout, Skeleton, Spans
from shardmill.jobs.sft.template import TAG_CLOSES, TAG_OPENS, Template, Tools

_TAG = re.compile(f"[{TAG_OPENS}{TAG_CLOSES}]")


class Masker(Lazy):
    def __init__(self, template: Template, forms: Forms, special_tokens: list[str]) -> None:
        """Raises if neither way works for this template."""
        self._template = template
        self.edges: TurnEdges | None
        probe = forms.probe("user", "assistant", "user", "assistant")
        try:
            self.edges = TurnEdges(template, forms, special_tokens)
            self._spans_by(self.edges, template.render(probe), probe, None, keep_answers=False)
        except Unreadable:
            self.edges = None
            if TAG_OPENS not in template.render(probe[:2], tags=True):
                raise

    def spans(self, text: str, messages: list[Message], tools: Tools) -> Spans:
        """`text` is the rendering of the messages."""
        if self.edges is None:
            return self._tagged_spans(text, messages, tools)
        return self._spans_by(self.edges, text, messages, tools, keep_answers=True)

    def layout_for(self, messages: list[Message], tools: Tools) -> Layout | None:
        """One that serves every plain chat with these roles, so that each of those costs a single rendering."""
        if self.edges is None:
            return None
        try:
            return self._lay_out(self.edges, Skeleton.of(messages, keep_answers=False), tools)
        except Unreadable:
            return None

    def _spans_by(
        self, edges: TurnEdges, text: str, messages: list[Message], tools: Tools, keep_answers: bool
    ) -> Spans:
        # A stand-in for an empty message anchors the next answer, unless the template treats that one apart.
        has_empty = any(message.get("content") == "" and message["role"] != "assistant" for message in messages)
        for mark_empty in (True, False) if has_empty else (False,):
            skeleton = Skeleton.of(messages, keep_answers, mark_empty)
            if (spans := self._lay_out(edges, skeleton, tools).spans_in(text, skeleton.texts)) is not None:
                return spans
        raise unknown_mask("the template rewrites a system, user or tool message of this chat")

    def _lay_out(self, edges: TurnEdges, skeleton: Skeleton, tools: Tools) -> Layout:
        text = self._template.render(skeleton.messages, tools)
        return Layout(text, edges.spans(skeleton, tools, text))

    def _tagged_spans(self, text: str, messages: list[Message], tools: Tools) -> Spans:
        tagged = self._template.render(messages, tools, tags=True).replace(TAG_CLOSES + TAG_OPENS, "")
        places = [found.start() - tags_before for tags_before, found in enumerate(_TAG.finditer(tagged))]
        answers = sum(message["role"] == "assistant" for message in messages)
        if _TAG.sub("", tagged) != text or len(places) != 2 * answers:
            raise unknown_mask("the template's generation tags do not mark one stretch for each answer")
        return [[span] for span in zip(places[0::2], places[1::2], strict=True)]
