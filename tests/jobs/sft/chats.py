"""Running `sft` on TRL's templates, which are read from its installed package."""

import importlib.util
import re
from itertools import groupby
from pathlib import Path

import shardmill
from tests.helpers import HERE, SAMPLES, reference, save_tokenizer, stored, train_bpe, write_rows

FOLDER = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
FAILING = SAMPLES / "failing"
SCHEMA = {
    "name": "tide",
    "description": "Look it up",
    "parameters": {"type": "object", "properties": {"bay": {"type": "string", "description": "Where"}}},
}
TOOLS = [{"type": "function", "function": SCHEMA}]


def say(role, content, **more):
    return {"role": role, "content": content, **more}


CHAT = [say("user", "a"), say("assistant", "one"), say("user", "b"), say("assistant", "two")]


def call_of(arguments, name="tide"):
    return {"id": "call12345", "type": "function", "function": {"name": name, "arguments": arguments}}


def save_tokenizer_for(name, folder):
    """A small tokenizer in which a template's markers are single tokens, as in its model's."""
    backend, source = train_bpe(), (FOLDER / f"{name}.jinja").read_text()
    markers = sorted(set(re.findall(r"<[^<>\s'\"{}%]+>|\[/?[A-Z_]{3,}\]", source)))
    backend.add_special_tokens([marker for marker in markers if "think" not in marker])
    backend.add_tokens([marker for marker in markers if "think" in marker])
    return save_tokenizer(backend, folder, eos_token="</s>")


class Stock:
    """One template with its tokenizer. The fixture `stock` makes one, whose datasets go into `folder`."""

    def __init__(self, name, tokenizer, folder):
        self.name, self.source, self._folder, self._runs = name, (FOLDER / f"{name}.jinja").read_text(), folder, 0
        self.tokenizer, self.reference = tokenizer, reference(str(tokenizer))

    def sft(self, rows, **options):
        """Of rows, or of a file."""
        self._runs += 1
        source = rows if isinstance(rows, Path) else write_rows(self._folder / f"{self._runs}.jsonl", rows)
        template, out = FOLDER / f"{self.name}.jinja", self._folder / f"out-{self._runs}"
        settings = {"chat_template": template, "out": out, "max_length": 99_999, "val_ratio": 0, **HERE, **options}
        return shardmill.sft(source, tokenizer=self.tokenizer, **settings)

    def applied(self, messages, **options):
        return self.reference.apply_chat_template(messages, chat_template=self.source, **options)["input_ids"]

    def texts(self, summary, split="train"):
        return [self.decode(ids) for ids in stored(summary, split)]

    def trained(self, summary):
        """For each example, the texts of its runs of trained tokens."""
        examples = zip(stored(summary), stored(summary, column="mask"), strict=True)
        runs = (groupby(zip(ids, mask, strict=True), key=lambda pair: pair[1]) for ids, mask in examples)
        return [[self.decode([id_ for id_, _ in run]) for is_trained, run in own if is_trained] for own in runs]

    def decode(self, ids):
        return self.reference.backend_tokenizer.decode(ids, skip_special_tokens=False)
