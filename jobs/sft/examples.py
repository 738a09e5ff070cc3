"""The recipe of `sft`: each row becomes one example of ids with a loss mask, or one for each of its answers."""

import re
from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np

from shardmill.formats.arrays import Array, edges_of
from shardmill.formats.digest import hash_each
from shardmill.formats.table import Schema
from shardmill.formats.waiting import pulse
from shardmill.jobs.inputs.rows import Rejected, Row, Unreadable, bad_row, not_text, utf8
from shardmill.jobs.options import TooLong
from shardmill.jobs.rows.recipe import Encoded, Parsed, parse_each
from shardmill.jobs.sft import notes
from shardmill.jobs.sft.conversation import Chat, Pair
from shardmill.jobs.sft.dialects import Dialects, Item
from shardmill.jobs.sft.rendering import Rendered, Renderer
from shardmill.jobs.sft.turns import RESULT_ROLES
from shardmill.jobs.tokenizer.cuts import MAX_UNCUT_CHARACTERS
from shardmill.jobs.tokenizer.engine import Engine

canonical = msgspec.json.Encoder(order="sorted", enc_hook=str).encode
_NOTHING_TO_TRAIN = Rejected("nothing to train")
_NO_IDS, _NO_MASK = np.empty(0, np.uint32), np.empty(0, bool)


@dataclass(frozen=True, kw_only=True)
class LengthPolicy:
    max_length: int
    too_long: TooLong


class _Example(msgspec.Struct):
    item: int
    source: Rendered | Pair | Rejected
    notes: set[str]
    ids: Array = _NO_IDS
    mask: Array = _NO_MASK


def _prompt_of(example: Chat | Pair) -> bytes:
    """All before the last answer but answers and tools' replies. It is the same in any dialect and template."""
    if isinstance(example, Pair):
        text = example.prompt
    else:
        last = max((place for place, turn in enumerate(example.turns) if turn.role == "assistant"), default=None)
        given = (turn.content for turn in example.turns[:last] if turn.role not in ("assistant", *RESULT_ROLES))
        parts = [part for content in given for part in (content if isinstance(content, list) else [content])]
        parts += example.tools or []
        text = "\n\n".join(part if isinstance(part, str) else canonical(part).decode() for part in parts if part)
    return text.strip().encode(errors="surrogatepass")


@dataclass
class ExampleRecipe:
    schema: Schema
    engine: Engine
    dialects: Dialects
    lengths: LengthPolicy
    renderers: dict[str, Renderer | str]  # by the template's name; a string says why chats cannot be taken
    special_text: re.Pattern[bytes]
    bos_id: int | None
    eos_id: int | None

    def parse(self, rows: list[Row]) -> Parsed:
        parsed = parse_each(rows, self._parse_row)
        prompts = [_prompt_of(item.example) for item in parsed.items]
        has_a_prompt = np.array(list(map(bool, prompts)), bool)
        parsed.prompt_hashes = np.where(has_a_prompt, hash_each(prompts), parsed.hashes)
        return parsed

    def encode(self, parsed: Parsed) -> Encoded:
        examples = [example for number, item in enumerate(parsed.items) for example in self._examples(number, item)]
        self._encode_chats([example for example in examples if isinstance(example.source, Rendered)], parsed.hashes)
        self._encode_pairs([example for example in examples if isinstance(example.source, Pair)], parsed.hashes)
        return self._fit(examples)

    def renderer_for(self, chat: Chat) -> Renderer | str:
        return self.renderers["tool_use" if chat.tools and "tool_use" in self.renderers else "default"]

    def _parse_row(self, row: dict[str, Any]) -> tuple[Item, bytes] | Rejected:
        item = self.dialects.read(row)
        if isinstance(item, Rejected):
            return item
        if isinstance(item.example, Pair):
            if not item.example.completion.strip():
                return _NOTHING_TO_TRAIN
            if self.eos_id is None:
                raise Unreadable("the tokenizer has no EOS token to end a completion with. Name one with --eos-token")
        elif not any(turn.trained for turn in item.example.turns):
            return _NOTHING_TO_TRAIN
        try:
            content = canonical(item.content)
        except UnicodeEncodeError as error:
            raise not_text(error.object, error.start) from None
        if len(content) > MAX_UNCUT_CHARACTERS:
            raise Unreadable(f"the example is larger than {MAX_UNCUT_CHARACTERS >> 20} MiB, the limit")
        if self.special_text.search(content):
            item.notes.add(notes.SPECIAL_TEXT)
        return item, content

    def _examples(self, number: int, item: Item) -> list[_Example]:
        if isinstance(item.example, Pair):
            return [_Example(number, item.example, item.notes)]
        pulse.beat()
        try:
            if isinstance(renderer := self.renderer_for(item.example), str):
                raise Unreadable(renderer)
            rendered, found = renderer.for_chat(item.example).examples(item.example)
            if not item.example.is_plain or item.example.template_args:
                utf8(rendered[-1].text)  # JSON text within the row can hide a surrogate from its hash
        except Unreadable as error:
            return [_Example(number, bad_row(str(error)), set())]
        found |= item.notes
        further = [_Example(number, each, found | {notes.FURTHER_EXAMPLE}) for each in rendered[1:]]
        return [_Example(number, rendered[0], found), *further]

    def _encode_chats(self, examples: list[_Example], hashes: Array) -> None:
        if not examples:
            return
        rendered = [example.source for example in examples if isinstance(example.source, Rendered)]
        texts = [chat.text for chat in rendered]
        ids, lengths = self.engine.encode(texts, hashes[[example.item for example in examples]])
        mask = self.engine.overlaps(texts, ids, lengths, [chat.spans for chat in rendered])
        for example, (start, stop) in zip(examples, pairwise(edges_of(lengths).tolist()), strict=True):
            example.ids, example.mask = ids[start:stop], mask[start:stop]

    def _encode_pairs(self, examples: list[_Example], hashes: Array) -> None:
        if not examples:
            return
        pairs = [example.source for example in examples if isinstance(example.source, Pair)]
        texts = [text for pair in pairs for text in (pair.prompt, pair.completion)]
        ids, lengths = self.engine.encode(texts, hashes[[example.item for example in examples]].repeat(2))
        before, after = (np.array([] if id_ is None else [id_], np.uint32) for id_ in (self.bos_id, self.eos_id))
        edges = edges_of(lengths).tolist()
        for example, start, middle, stop in zip(examples, edges[0:-1:2], edges[1::2], edges[2::2], strict=True):
            example.ids = np.concatenate([before, ids[start:stop], after])
            example.mask = np.arange(len(example.ids)) >= len(before) + middle - start

    def _fit(self, examples: list[_Example]) -> Encoded:
        most = self.lengths.max_length
        rejected, trained, noted = {}, [], defaultdict(list)
        for number, example in enumerate(examples):
            trained.append(int(np.count_nonzero(example.mask[1:most])))  # nothing predicts the first token
            if why := self._why_rejected(example, trained[-1]):
                rejected[number] = why
            if len(example.ids) > most:
                example.ids, example.mask = example.ids[:most], example.mask[:most]
                noted[notes.TRUNCATED].append(number)
            for note in example.notes:
                noted[note].append(number)
        columns = {
            "ids": np.concatenate([example.ids for example in examples]).astype(self.schema["ids"].dtype),
            "mask": np.concatenate([example.mask for example in examples]).view(np.uint8),
            "ends": np.array([len(example.ids) for example in examples]),
            "trained": np.array(trained),
        }
        return Encoded(columns, rejected, noted, items=np.array([example.item for example in examples]))

    def _why_rejected(self, example: _Example, trained: int) -> Rejected | None:
        most, length = self.lengths.max_length, len(example.ids)
        if isinstance(example.source, Rejected):
            return example.source
        if length > most and self.lengths.too_long == "error":
            return bad_row(f"the example has {length:,} tokens, and --max-length is {most:,}. See --too-long")
        if length > most and self.lengths.too_long == "drop":
            return Rejected("too long")
        return None if trained else _NOTHING_TO_TRAIN
