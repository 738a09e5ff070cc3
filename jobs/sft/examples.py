"""The recipe of `sft`, and its preparation on the driver."""

import datetime
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

import msgspec
import numpy as np

from shardmill.formats.arrays import Array, edges_of
from shardmill.formats.digest import hash_json
from shardmill.formats.errors import DataError, require
from shardmill.formats.storage import Location
from shardmill.formats.table import Schema
from shardmill.formats.tokens import sft_schema
from shardmill.jobs.inputs.rows import Rejected, Row, Unreadable, bad, not_text
from shardmill.jobs.rows.job import Prepared
from shardmill.jobs.rows.recipe import Encoded, Parsed, parse_each
from shardmill.jobs.sft.conversations import Chat, Pair, RowShapes
from shardmill.jobs.sft.masking import Masker, Span
from shardmill.jobs.sft.template import Template
from shardmill.jobs.tokenizer.cuts import MAX_UNCUT_CHARACTERS
from shardmill.jobs.tokenizer.engine import Engine
from shardmill.jobs.tokenizer.loading import EngineChoice, LoadedTokenizer

TrainOn = Literal["all", "last"]
TooLong = Literal["drop", "truncate", "error"]
_NOTHING_TO_TRAIN = Rejected("nothing to train")
_canonical = msgspec.json.Encoder(order="sorted", enc_hook=str).encode
_PROBE_TURNS = (("system", " Be brief. "), ("user", "D\u00e9j\u00e0 <b>?\n"), ("assistant", "\n1 & 'two'"))


@dataclass(frozen=True, kw_only=True)
class Shaping:
    max_length: int
    too_long: TooLong
    train_on: TrainOn

    def __post_init__(self) -> None:
        require(self.max_length >= 2, "--max-length must be at least 2.")
        require(self.too_long in get_args(TooLong), f"--too-long is one of {get_args(TooLong)}.")
        require(self.train_on in get_args(TrainOn), f"--train-on is one of {get_args(TrainOn)}.")


@dataclass
class ExampleRecipe:
    schema: Schema
    engine: Engine
    shapes: RowShapes
    shaping: Shaping
    maskers: dict[str, Masker | str]  # by the template's name; a string says why chats cannot be taken
    special_text: re.Pattern[bytes]
    bos_id: int | None
    eos_id: int | None

    def parse(self, rows: list[Row]) -> Parsed:
        return parse_each(rows, self._parse_row)

    def encode(self, parsed: Parsed) -> Encoded:
        rejected: dict[int, Rejected] = {}
        marked: dict[int, tuple[str, list[Span]]] = {}
        ids, masks = [np.empty(0, np.uint32)] * len(parsed.items), [np.empty(0, bool)] * len(parsed.items)
        pairs = {number: item for number, (item, _) in enumerate(parsed.items) if isinstance(item, Pair)}
        for number, (item, _) in enumerate(parsed.items):
            try:
                if number not in pairs:
                    marked[number] = self._mark(item)
            except Unreadable as error:
                rejected[number] = bad(str(error))
        for numbers, examples in (
            (marked, self._encode_chats(list(marked.values()), parsed.hashes[list(marked)])),
            (pairs, self._encode_pairs(list(pairs.values()), parsed.hashes[list(pairs)])),
        ):
            for number, example in zip(numbers, examples, strict=True):
                ids[number], masks[number] = example
        special = np.array([holds_special for _, holds_special in parsed.items])
        encoded = self._fit(ids, masks, rejected)
        encoded.notes["with special-token text"] = special
        encoded.notes["with tools that the template ignores"] = np.array(
            [self._loses_tools(i) for i, _ in parsed.items]
        )
        return encoded

    def masker_for(self, chat: Chat) -> Masker | str:
        return self.maskers["tool_use" if chat.tools and "tool_use" in self.maskers else "default"]

    def _loses_tools(self, item: Chat | Pair) -> bool:
        masker = isinstance(item, Chat) and item.tools and self.masker_for(item)
        return isinstance(masker, Masker) and "tools" not in masker.template.source

    def _parse_row(self, row: dict[str, Any]) -> tuple[tuple[Chat | Pair, bool], bytes] | Rejected:
        item = self.shapes.read(row)
        if not (item.completion.strip() if isinstance(item, Pair) else any(item.trained)):
            return _NOTHING_TO_TRAIN
        if isinstance(item, Pair) and self.eos_id is None:
            raise Unreadable("the tokenizer has no EOS token to end a completion with. Name one with --eos-token")
        try:
            content = _canonical(
                [item.prompt, item.completion] if isinstance(item, Pair) else [item.messages, item.tools]
            )
        except UnicodeEncodeError as error:
            raise not_text(error.object, error.start) from None
        if len(content) > MAX_UNCUT_CHARACTERS:
            raise Unreadable(f"the example is larger than {MAX_UNCUT_CHARACTERS >> 20} MiB, the limit")
        return (item, bool(self.special_text.search(content))), content

    def _mark(self, chat: Chat) -> tuple[str, list[Span]]:
        if isinstance(masker := self.masker_for(chat), str):
            raise Unreadable(masker)
        text, spans = masker.mark(chat.messages, chat.tools)
        first = len(spans) - 1 if self.shaping.train_on == "last" else 0
        return text, [span for span, trained in zip(spans[first:], chat.trained[first:], strict=True) if trained]

    def _encode_chats(self, marked: list[tuple[str, list[Span]]], hashes: Array) -> list[tuple[Array, Array]]:
        if not marked:
            return []
        texts = [text for text, _ in marked]
        ids, lengths = self.engine.encode(texts, hashes)
        mask = self.engine.overlaps(texts, ids, lengths, [spans for _, spans in marked])
        edges = edges_of(lengths).tolist()
        return [(ids[edges[n] : edges[n + 1]], mask[edges[n] : edges[n + 1]]) for n in range(len(texts))]

    def _encode_pairs(self, pairs: list[Pair], hashes: Array) -> list[tuple[Array, Array]]:
        if not pairs:
            return []
        ids, lengths = self.engine.encode([text for p in pairs for text in (p.prompt, p.completion)], hashes.repeat(2))
        before, after = (np.array([] if id_ is None else [id_], np.uint32) for id_ in (self.bos_id, self.eos_id))
        edges, examples = edges_of(lengths).tolist(), []
        for start, middle, stop in zip(edges[0:-1:2], edges[1::2], edges[2::2], strict=True):
            example = np.concatenate([before, ids[start:stop], after])
            examples.append((example, np.arange(len(example)) >= len(before) + middle - start))
        return examples

    def _fit(self, ids: list[Array], masks: list[Array], rejected: dict[int, Rejected]) -> Encoded:
        most, policy = self.shaping.max_length, self.shaping.too_long
        lengths = np.array([len(example) for example in ids])
        trained = np.array([np.count_nonzero(mask[1:most]) for mask in masks])
        for number in np.flatnonzero((lengths > most) | (trained == 0)).tolist():
            if lengths[number] > most and policy != "truncate":
                cause = f"the example has {lengths[number]:,} tokens, and --max-length is {most:,}. See --too-long"
                rejected[number] = bad(cause) if policy == "error" else Rejected("too long")
            elif not trained[number]:
                rejected.setdefault(number, _NOTHING_TO_TRAIN)
            ids[number], masks[number] = ids[number][:most], masks[number][:most]
        columns = {
            "ids": np.concatenate(ids).astype(self.schema["ids"].dtype),
            "mask": np.concatenate(masks).view(np.uint8),
            "ends": np.minimum(lengths, most),
            "trained": trained,
        }
        return Encoded(columns, rejected, {"truncated": lengths > most})


@dataclass(frozen=True, kw_only=True)
class FineTuning:
    tokenizer: Location
    chat_template: Location | None
    shapes: RowShapes
    shaping: Shaping
    bos: bool
    eos_token: str | None
    engine: EngineChoice
    trust_remote_code: bool
    tokenizer_as_saved: bool

    def __call__(self, first_rows: Callable[[], list[Row]]) -> Prepared:
        tokenizer = LoadedTokenizer(self.tokenizer, self.trust_remote_code, self.tokenizer_as_saved)
        has_eos = self.eos_token is not None or tokenizer.reference.eos_token_id is not None
        bos_id, eos_id = tokenizer.marker_ids(has_eos, self.bos, self.eos_token)
        sources, today = self._templates(tokenizer), datetime.date.today()
        variables, special = dict(tokenizer.reference.special_tokens_map), list(tokenizer.vocabulary.special_tokens)
        maskers = {
            name: self._masker(tokenizer, Template(source, variables, today)) for name, source in sources.items()
        }
        maskers.setdefault("default", f"{self.tokenizer} has no chat template. Give one with --chat-template")
        special_text = re.compile(b"|".join(re.escape(_canonical(token)[1:-1]) for token in special) or b"(?!)")
        shapes = RowShapes(**{**vars(self.shapes), "has_template": bool(sources)})
        schema = sft_schema(tokenizer.vocabulary)
        recipe = ExampleRecipe(schema, tokenizer.engine, shapes, self.shaping, maskers, special_text, bos_id, eos_id)

        items = [item for item, _ in recipe.parse(first_rows()).items]
        texts = [text for item in items if isinstance(item, Pair) for text in (item.prompt, item.completion)]
        if chats := [item for item in items if isinstance(item, Chat)]:
            texts += self._compare_renderings(tokenizer, recipe, chats)
        recipe.engine = tokenizer.choose_engine(self.engine, texts)
        if recipe.engine.backend is None:
            maskers.update(
                dict.fromkeys(maskers, f"{self.tokenizer} gives no token offsets, so chats cannot be masked")
            )
        options = {
            **vars(self.shaping),
            "bos_id": bos_id,
            "eos_id": eos_id,
            "chat_template": hash_json([sources, variables]),
        }
        dated = str(today) if any("strftime_now" in source for source in sources.values()) else None
        fields = {name: value for name, value in vars(shapes).items() if name.endswith("_field")}
        other_options = fields | {"the template's date": dated, "engine": self.engine}
        return Prepared(recipe, options, [shapes, dated, self.engine], tokenizer, other_options)

    def _templates(self, tokenizer: LoadedTokenizer) -> dict[str, str]:
        if self.chat_template is None:
            stock = tokenizer.reference.chat_template or {}
            return (
                {"default": stock}
                if isinstance(stock, str)
                else {n: stock[n] for n in ("default", "tool_use") if n in stock}
            )
        try:
            return {"default": Path(self.chat_template).read_text("utf-8-sig")}
        except (OSError, UnicodeError) as error:
            raise DataError(f"The chat template {self.chat_template} cannot be read: {error}") from None

    def _masker(self, tokenizer: LoadedTokenizer, template: Template) -> Masker | str:
        try:
            return Masker(template, list(tokenizer.vocabulary.special_tokens))
        except Unreadable as error:
            return (
                f"the chat template of {self.chat_template or self.tokenizer} is refused: {error}. "
                "Give --chat-template a copy that wraps each answer and its end-of-turn token in {% generation %} tags"
            )

    def _compare_renderings(self, tokenizer: LoadedTokenizer, recipe: ExampleRecipe, chats: list[Chat]) -> list[str]:
        """The first chats as text, once it is shown that `apply_chat_template` gives the same."""
        probe = [{"role": role, "content": content} for role, content in _PROBE_TURNS]
        texts = []
        for chat in (*chats, Chat(probe, None, [True]), Chat(probe[1:], None, [True])):
            if isinstance(masker := recipe.masker_for(chat), str):
                raise DataError(f"The input has chats, and {masker}.")
            try:
                text = masker.template.render(chat.messages, chat.tools)
            except Unreadable:
                continue  # the worker reports it, with its line
            options = {"tools": chat.tools, "chat_template": masker.template.source, "tokenize": False}
            if text != tokenizer.reference.apply_chat_template(chat.messages, **options):
                raise DataError(
                    f"The chat template of {self.chat_template or self.tokenizer} renders differently from run to run, "
                    f"or in transformers, for {json.dumps(chat.messages)[:200]}."
                )
            texts.append(text)
        if getattr(tokenizer.reference, "sanitize_control_tokens", False):
            raise DataError(f"{self.tokenizer} sets sanitize_control_tokens, under which masks cannot be established.")
        return texts
