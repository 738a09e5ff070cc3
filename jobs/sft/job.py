"""What `sft` does on the driver: load the tokenizer and its templates, and show that they render as in transformers."""

import dataclasses
import datetime
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from shardmill.base.errors import DataError, UsageError, listing, require
from shardmill.base.faults import raise_if_machine_fault
from shardmill.formats.dataset.steps import TEMPLATE_DATE
from shardmill.formats.rows.tokens import sft_schema
from shardmill.formats.table.digest import hash_json
from shardmill.jobs.inputs.rows import Unreadable, normalized_name, utf8
from shardmill.jobs.options import Labelled, SftOptions, as_list
from shardmill.jobs.rows.filters import RowChoices
from shardmill.jobs.rows.job import Planning, Prepared, RowJob
from shardmill.jobs.sft import ledger_notes
from shardmill.jobs.sft.conversation import Chat, Json, Pair, Turn
from shardmill.jobs.sft.dialects import FIELD_FLAGS, LABELS, Dialects
from shardmill.jobs.sft.escaping import SpecialTokenEscaper
from shardmill.jobs.sft.examples import ExampleRecipe
from shardmill.jobs.sft.rendering import Renderer, Training
from shardmill.jobs.sft.template import Template, check_arguments
from shardmill.jobs.sft.turn_boundaries import UnknownMask
from shardmill.jobs.sft.turns import MEDIA_FIELDS
from shardmill.jobs.tokenizer.loading import LoadedTokenizer
from shardmill.jobs.tokenizer.settings import SeveralLeadingTokens, TokenizerSettings
from shardmill.jobs.tokenizer.special_text import SPECIAL_TEXT

REVISION = 2
TemplateArguments = Mapping[str, Json] | Sequence[str]
_PYTHON_WORDS = {"True": True, "False": False, "None": None}
_PROBE_TURNS = (("system", " Be brief. "), ("user", "D\u00e9j\u00e0 <b>?\n"), ("assistant", "\n1 & 'two'"))


def parse_template_arguments(given: TemplateArguments) -> dict[str, Json]:
    """The template's variables, from a mapping or from `NAME=VALUE` texts. A value that is no JSON is text."""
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


def sft_job(options: SftOptions) -> RowJob:
    preparation = _Preparation(options, RowChoices.of(options))
    reading = {
        "fields": preparation.dialects.fields,
        "other_fields": (*preparation.dialects.other_fields, *MEDIA_FIELDS),
        "as_json": True,
        "flag_for_fields": FIELD_FLAGS,
    }
    return RowJob(options, "sft", "sft", preparation, reading)


def _labelled(options: SftOptions, choices: RowChoices) -> Labelled:
    """The policy for labelled rows. A condition on the label has already said which of them to take."""
    in_the_condition = {normalized_name(path[0]) for path in choices.where.paths} if choices.where else set()
    return "all" if options.labelled == "refuse" and in_the_condition.intersection(LABELS) else options.labelled


def _accepted_losses(options: SftOptions, settings: TokenizerSettings) -> frozenset[str]:
    """The losses that the command accepts, and those that the followed dataset's examples have already."""
    accepted = {note for loss in as_list(options.accept_loss) for note in ledger_notes.ACCEPTED_BY[loss]}
    if options.completion_field:
        accepted.add(ledger_notes.MESSAGES_AS_TEXT)
    held = settings.followed.manifest.ledger.notes.keys() if settings.followed else set()
    return frozenset(accepted) | ledger_notes.LOSSES.intersection(held)


class _Preparation:
    """Checks the options at once, and when called loads the tokenizer and its templates and gives the recipe."""

    def __init__(self, options: SftOptions, choices: RowChoices) -> None:
        self.options = options
        self.template_arguments = parse_template_arguments(options.template_arg)
        self.dialects = Dialects(
            messages_field=options.messages_field,
            prompt_field=options.prompt_field,
            completion_field=options.completion_field,
            labelled=_labelled(options, choices),
            read_elsewhere=frozenset(normalized_name(field).partition(".")[0] for field in choices.fields),
        )

    def __call__(self, planning: Planning) -> Prepared:
        settings = TokenizerSettings(self.options, planning.followed)
        begun_on = settings.stored.get(TEMPLATE_DATE) or planning.unfinished_options.get(TEMPLATE_DATE)
        tokenizer, day = settings.load(), self.options.date or begun_on
        today = datetime.date.fromisoformat(day) if day else datetime.date.today()
        sources = self._template_sources(tokenizer)
        if sources and (self.options.chat_template or len(sources) > 1):
            tokenizer.store_templates(sources)
        special_tokens = dict(tokenizer.reference.special_tokens_map)
        templates = {
            name: Template(text, special_tokens, today, self.template_arguments) for name, text in sources.items()
        }
        self._refuse_unread_arguments(list(templates.values()))

        recipe = self._recipe(tokenizer, templates, settings)
        first_items = recipe.parse(planning.first_rows()).items
        first_texts = self._first_texts(tokenizer, recipe, [item.example for item in first_items])
        splits_all = tokenizer.splits_special_tokens  # the template's too, as apply_chat_template then does
        recipe.engine = tokenizer.choose_engine(self.options.engine, first_texts, splits_all, for_masks=True)
        recipe.refuses_special_text = recipe.special_as_text and tokenizer.injects_special_tokens
        if recipe.engine.backend is None:
            why = f"{self.options.tokenizer} gives no token offsets, so chats cannot be masked"
            recipe.renderers = dict.fromkeys(recipe.renderers, why)

        fixed: dict[str, Json] = {
            "eos_id": recipe.eos_id,
            "chat_template": hash_json([sources, special_tokens]),
            "special_as_text": recipe.special_as_text,
            "encode_apart": recipe.encodes_apart,
        }
        if not recipe.refusal_of_pairs:  # else it stays open, for an append of text pairs to decide
            fixed["bos_id"] = recipe.bos_id
        if self.template_arguments:
            fixed["template_arg"] = self.template_arguments
        is_dated = any("strftime_now" in source for source in sources.values())
        resolved: dict[str, Json] = {
            "template_arg": self.template_arguments,
            "eos_token": self.options.eos_token,
            "accept_loss": sorted(set(as_list(self.options.accept_loss))),
            TEMPLATE_DATE: str(today) if is_dated else None,
        }
        has_special_text = [SPECIAL_TEXT in item.notes for item in first_items]
        return Prepared(
            recipe,
            tokenizer=tokenizer,
            fixed=fixed,
            resolved=resolved,
            revision=REVISION,
            has_special_text=has_special_text,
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

    def _recipe(
        self, tokenizer: LoadedTokenizer, templates: dict[str, Template], settings: TokenizerSettings
    ) -> ExampleRecipe:
        options, accepted = self.options, _accepted_losses(self.options, settings)
        has_eos = options.eos_token is not None or tokenizer.reference.eos_token_id is not None
        special = list(tokenizer.vocabulary.special_tokens)
        training = Training(train_on=options.train_on, end_token=options.eos_token, accepted=accepted)
        renderers = {name: self._renderer(template, special, training) for name, template in templates.items()}
        renderers.setdefault("default", f"{options.tokenizer} has no chat template. Give one with --chat-template")
        try:
            bos_id, refusal_of_pairs = settings.bos_id(tokenizer), None
        except SeveralLeadingTokens as error:  # a chat begins as its template says
            bos_id, refusal_of_pairs = None, str(error)
        return ExampleRecipe(
            schema=sft_schema(tokenizer.vocabulary),
            engine=tokenizer.engine,
            dialects=dataclasses.replace(self.dialects, has_template=bool(templates)),
            max_length=options.max_length,
            too_long=options.too_long,
            renderers=renderers,
            escaper=SpecialTokenEscaper(tokenizer.special_ids),
            special_as_text=settings.special_as_text(),
            encodes_apart=options.encode_apart or settings.stored.get("encode_apart", False),
            accepted=accepted,
            bos_id=bos_id,
            refusal_of_pairs=refusal_of_pairs,
            eos_id=tokenizer.eos_id(options.eos_token) if has_eos else None,
        )

    def _renderer(self, template: Template, special_tokens: list[str], training: Training) -> Renderer | str:
        try:
            return Renderer(template, special_tokens, training)
        except Unreadable as error:
            refusal = f"the chat template of {self._template_name} is refused: {error}"
            if not isinstance(error, UnknownMask):
                return refusal
            return (
                f"{refusal}. Give --chat-template a copy that wraps each answer and its end-of-turn token in "
                "{% generation %} tags"
            )

    def _first_texts(self, tokenizer: LoadedTokenizer, recipe: ExampleRecipe, examples: list[Chat | Pair]) -> list[str]:
        """The first examples as rendered text, on which the engine is chosen."""
        texts = [pair.prompt + pair.completion for pair in examples if isinstance(pair, Pair)]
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
        """Render a chat, and raise unless `apply_chat_template` gives the same text. A bad chat gives none."""
        if isinstance(renderer := recipe.renderer_for(chat), str):
            raise DataError(f"The input has chats, and {renderer}.")
        try:
            renderer = renderer.for_chat(chat)
            messages = renderer.messages(chat)
            template = dataclasses.replace(renderer.template, today=datetime.datetime.now().date())  # transformers' day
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
