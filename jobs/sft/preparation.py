"""What `sft` does on the driver: load the tokenizer and its templates, and show that they render as in transformers."""

import dataclasses
import datetime
import json
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from shardmill.formats.digest import hash_json
from shardmill.formats.errors import DataError, UsageError, listing, require
from shardmill.formats.faults import raise_if_machine_fault
from shardmill.formats.tokens import sft_schema
from shardmill.jobs.inputs.named import NamedInputs
from shardmill.jobs.inputs.rows import Reading, Row, Unreadable, folded, utf8
from shardmill.jobs.options import MapFunction, SftOptions
from shardmill.jobs.rows.filters import RowChoices
from shardmill.jobs.rows.job import Prepared, RowJob, SplitAndLimits
from shardmill.jobs.sft.conversation import Chat, Json, Pair, Turn
from shardmill.jobs.sft.dialects import FIELD_FLAGS, Dialects
from shardmill.jobs.sft.edges import UnknownMask
from shardmill.jobs.sft.examples import ExampleRecipe, LengthPolicy, canonical
from shardmill.jobs.sft.rendering import Renderer
from shardmill.jobs.sft.template import Template, check_arguments
from shardmill.jobs.tokenizer.loading import LoadedTokenizer

REVISION = 2
TemplateArguments = Mapping[str, Json] | Sequence[str]
_MATCHES_NOTHING = b"(?!)"
_PYTHON_WORDS = {"True": True, "False": False, "None": None}
_PROBE_TURNS = (("system", " Be brief. "), ("user", "D\u00e9j\u00e0 <b>?\n"), ("assistant", "\n1 & 'two'"))


def parse_template_arguments(given: TemplateArguments) -> dict[str, Json]:
    """From a mapping, or from `NAME=VALUE` texts. A value that is no JSON is text."""
    if isinstance(given, Mapping):
        try:
            return check_arguments(json.loads(json.dumps(dict(given))), UsageError)
        except TypeError as error:
            raise UsageError(f"A template argument must be a JSON value: {error}") from None
    arguments = {}
    for text in [given] if isinstance(given, str) else given:
        name, equals, value = text.partition("=")
        require(equals and name.isidentifier(), f"--template-arg takes NAME=VALUE, not {text!r}.")
        try:
            arguments[name] = json.loads(value)
        except ValueError:
            arguments[name] = _PYTHON_WORDS.get(value, value)
    return check_arguments(arguments, UsageError)


def sft_job(options: SftOptions, function: MapFunction | None) -> RowJob:
    choices = RowChoices.of(options, function)
    preparation = _Preparation(options, choices)
    reading = dataclasses.replace(
        Reading.of(options),
        fields=preparation.dialects.fields,
        other_fields=preparation.dialects.other_fields,
        as_json=True,
        flag_for_fields=FIELD_FLAGS,
    )
    return RowJob(
        title="sft",
        kind="sft",
        inputs=NamedInputs.of(options),
        reading=reading,
        taking=SplitAndLimits(val_ratio=options.val_ratio, seed=options.seed, max_samples=options.max_samples),
        prepare=preparation,
        choices=choices,
    )


def _pattern_in_json(tokens: list[str]) -> re.Pattern[bytes]:
    """Finds any of them as a JSON string spells it."""
    without_quotes = (canonical(token)[1:-1] for token in tokens)
    return re.compile(b"|".join(map(re.escape, without_quotes)) or _MATCHES_NOTHING)


class _Preparation:
    def __init__(self, options: SftOptions, choices: RowChoices) -> None:
        self.options = options
        self.template_arguments = parse_template_arguments(options.template_arg)
        self.lengths = LengthPolicy(max_length=options.max_length, too_long=options.too_long)
        self.dialects = Dialects(
            messages_field=options.messages_field,
            prompt_field=options.prompt_field,
            completion_field=options.completion_field,
            labelled=options.labelled,
            read_elsewhere=frozenset(folded(field).partition(".")[0] for field in choices.fields),
        )

    def __call__(self, first_rows: Callable[[], list[Row]]) -> Prepared:
        tokenizer = LoadedTokenizer(
            self.options.tokenizer, self.options.trust_remote_code, self.options.tokenizer_as_saved
        )
        sources, today = self._template_sources(tokenizer), datetime.date.today()
        if sources and (self.options.chat_template or len(sources) > 1):
            tokenizer.store_templates(sources)
        special_tokens = dict(tokenizer.reference.special_tokens_map)
        templates = {
            name: Template(text, special_tokens, today, self.template_arguments) for name, text in sources.items()
        }
        self._refuse_unread_arguments(list(templates.values()))

        recipe = self._recipe(tokenizer, templates)
        first_texts = self._first_texts(tokenizer, recipe, first_rows())
        recipe.engine = tokenizer.choose_engine(self.options.engine, first_texts, for_masks=True)
        if recipe.engine.backend is None:
            why = f"{self.options.tokenizer} gives no token offsets, so chats cannot be masked"
            recipe.renderers = dict.fromkeys(recipe.renderers, why)

        content_options: dict[str, Json] = {
            "max_length": self.lengths.max_length,
            "too_long": self.lengths.too_long,
            "train_on": self.options.train_on,
            "bos_id": recipe.bos_id,
            "eos_id": recipe.eos_id,
            "chat_template": hash_json([sources, special_tokens]),
        }
        if self.template_arguments:
            content_options["template_arg"] = self.template_arguments
        is_dated = any("strftime_now" in source for source in sources.values())
        run_options = {
            "messages_field": self.dialects.messages_field,
            "prompt_field": self.dialects.prompt_field,
            "completion_field": self.dialects.completion_field,
            "labelled": self.dialects.labelled,
            "template_arg": self.template_arguments,
            "eos_token": self.options.eos_token,
            "the template's date": str(today) if is_dated else None,
            "engine": self.options.engine,
        }
        return Prepared(
            recipe=recipe,
            tokenizer=tokenizer,
            content_options=content_options,
            run_options=run_options,
            run_identity=run_options,
            revision=REVISION,
        )

    @property
    def _template_name(self) -> str:
        return str(self.options.chat_template or self.options.tokenizer)

    def _template_sources(self, tokenizer: LoadedTokenizer) -> dict[str, str]:
        if self.options.chat_template is None:
            stock = tokenizer.reference.chat_template or {}
            if isinstance(stock, str):
                return {"default": stock}
            return {name: stock[name] for name in ("default", "tool_use") if name in stock}
        try:
            return {"default": Path(self.options.chat_template).read_text("utf-8-sig")}
        except (OSError, UnicodeError) as error:
            raise_if_machine_fault(error)
            raise DataError(f"The chat template {self.options.chat_template} cannot be read: {error}") from None

    def _refuse_unread_arguments(self, templates: list[Template]) -> None:
        unread = [name for name in self.template_arguments if not any(template.reads(name) for template in templates)]
        if unread:
            known = sorted({name for template in templates for name in template.argument_names})
            raise UsageError(
                f"The chat template of {self._template_name} does not read {listing(unread)}, so --template-arg would "
                f"change nothing. It reads {listing(known, 30)}."
            )

    def _recipe(self, tokenizer: LoadedTokenizer, templates: dict[str, Template]) -> ExampleRecipe:
        has_eos = self.options.eos_token is not None or tokenizer.reference.eos_token_id is not None
        bos_id, eos_id = tokenizer.marker_ids(has_eos, self.options.bos, self.options.eos_token)
        special = list(tokenizer.vocabulary.special_tokens)
        renderers = {name: self._renderer(template, special) for name, template in templates.items()}
        renderers.setdefault("default", f"{self.options.tokenizer} has no chat template. Give one with --chat-template")
        return ExampleRecipe(
            schema=sft_schema(tokenizer.vocabulary),
            engine=tokenizer.engine,
            dialects=dataclasses.replace(self.dialects, has_template=bool(templates)),
            lengths=self.lengths,
            renderers=renderers,
            special_text=_pattern_in_json(special),
            bos_id=bos_id,
            eos_id=eos_id,
        )

    def _renderer(self, template: Template, special_tokens: list[str]) -> Renderer | str:
        try:
            return Renderer(template, special_tokens, self.options.train_on, closer=self.options.eos_token)
        except Unreadable as error:
            refusal = f"the chat template of {self._template_name} is refused: {error}"
            if not isinstance(error, UnknownMask):
                return refusal
            return (
                f"{refusal}. Give --chat-template a copy that wraps each answer and its end-of-turn token in "
                "{% generation %} tags"
            )

    def _first_texts(self, tokenizer: LoadedTokenizer, recipe: ExampleRecipe, rows: list[Row]) -> list[str]:
        """The first rows as they will be tokenized."""
        examples = [item.example for item in recipe.parse(rows).items]
        texts = [text for pair in examples if isinstance(pair, Pair) for text in (pair.prompt, pair.completion)]
        if chats := [chat for chat in examples if isinstance(chat, Chat)]:
            if getattr(tokenizer.reference, "sanitize_control_tokens", False):
                raise DataError(
                    f"{self.options.tokenizer} sets sanitize_control_tokens, under which masks cannot be found."
                )
            probe = [Turn(role, content) for role, content in _PROBE_TURNS]
            for chat in (*chats, Chat(probe), Chat(probe[1:])):
                texts += self._render_both_ways(tokenizer.reference, recipe, chat)
        return texts

    def _render_both_ways(self, reference: Any, recipe: ExampleRecipe, chat: Chat) -> list[str]:
        """A chat as text, once it is shown that `apply_chat_template` gives the same."""
        if isinstance(renderer := recipe.renderer_for(chat), str):
            raise DataError(f"The input has chats, and {renderer}.")
        try:
            renderer = renderer.for_chat(chat)
            template, messages = renderer.template, renderer.messages(chat)
            text = template.render(messages, chat.tools)
            utf8(text)
        except Unreadable:
            return []  # the worker reports it, with its line
        options = {"tools": chat.tools, "chat_template": template.source, "tokenize": False, **template.arguments}
        if text != reference.apply_chat_template(messages, **options):
            raise DataError(
                f"The chat template of {self._template_name} renders differently from run to run, or in "
                f"transformers, for {json.dumps(messages)[:200]}."
            )
        return [text]
