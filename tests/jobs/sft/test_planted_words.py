"""A distinct word in every part of a random chat is found in the ids, or in the ledger."""

import json
import random
import re

import pytest

import shardmill
from tests.jobs.sft.chats import SCHEMA, call_of, say


class Planter:
    """Makes a random chat with a distinct word in every part, and remembers what kind of part each is in."""

    def __init__(self, rng):
        self.rng, self.words = rng, {}

    def word(self, kind):
        self.words[word := f"W{len(self.words)}w"] = kind
        return word

    def content(self, kind):
        if self.rng.random() < 0.7:
            return self.word(kind)
        return [{"type": "text", "text": self.word(kind)} for _ in range(self.rng.randint(1, 2))]

    def message(self, role, content):
        message = say(role, content)
        if self.rng.random() < 0.15:
            key = self.rng.choice(["name", "mood"])
            message[key] = self.word(f"key '{key}'")
        return message

    def answer(self, has_text=True):
        message = self.message("assistant", self.content("answer") if has_text else self.rng.choice(["", None]))
        how = self.rng.choice([None, None, "reasoning_content", "thinking", "reasoning", "inline"])
        if how == "inline" and isinstance(message["content"], str):
            message["content"] = f"<think>{self.word('reasoning')}</think>{message['content']}"
        elif how not in (None, "inline"):
            message[how] = self.word("reasoning")
        return message

    def row(self):
        rng, messages, row = self.rng, [], {}
        if rng.random() < 0.3:
            messages.append(self.message(rng.choice(["system", "developer"]), self.content("context")))
        if rng.random() < 0.2:
            row["system"] = self.word("field 'system'")
        for _ in range(rng.randint(1, 3)):
            messages.append(self.message("user", self.content("context")))
            if rng.random() < 0.3:
                arguments = [{self.word("answer"): self.word("answer")} for _ in range(rng.choice([1, 1, 2]))]
                calls = [call_of(rng.choice([given, json.dumps(given)]), self.word("answer")) for given in arguments]
                messages.append(self.answer(has_text=rng.random() < 0.3) | {"tool_calls": calls})
                messages += [self.message("tool", self.content("context")) for _ in calls]
            messages.append(self.answer())
        if rng.random() < 0.3:
            row["tools"] = [SCHEMA | {"name": self.word("tools"), "description": self.word("tools")}]
        if rng.random() < 0.2:
            row["origin"] = self.word("field 'origin'")
        return row | {"messages": messages}


@pytest.mark.parametrize(
    ("train_on", "accepted"), [("all", ()), ("all", ("tools", "reasoning")), ("each", ("tools", "reasoning"))]
)
@pytest.mark.parametrize(
    "name",
    [
        "qwen3",
        "qwen2_5",
        "llama3_1",
        "gptoss",
        "glm4moe",
        "nemotron_3_nano",
        "gemma4_v5",
        "deepseekv3",
        "mistral_large_4",
        "phi4",
    ],
)
def test_every_word_of_a_random_chat_is_in_the_ids_or_in_the_ledger(stock, name, train_on, accepted):
    template, rng = stock(name), random.Random(name)
    planters = [Planter(rng) for _ in range(40)]
    rows = [planter.row() for planter in planters]
    summary = template.sft(rows, train_on=train_on, accept_loss=accepted, skip_errors=True)
    refused = {
        int(loss.split("line ")[1].split(":")[0]) - 1 for loss in shardmill.info(summary.path, losses=True).losses
    }
    seen, trained, examples = ({number: kind() for number in range(len(rows))} for kind in (str, str, int))
    lines = re.findall(r"line (\d+);", shardmill.show(summary.path, slice(None)))
    for line, text, runs in zip(lines, template.texts(summary), template.trained(summary), strict=True):
        number = int(line) - 1
        seen[number], trained[number] = seen[number] + text, trained[number] + "".join(runs)
        examples[number] += 1

    lacking = {}  # how many examples lack a word of each kind
    for number in sorted(set(range(len(rows))) - refused):
        words = planters[number].words
        for word, kind in words.items():
            may_be_lost = kind in accepted or kind.startswith(("key", "field"))
            assert word in seen[number] or may_be_lost, (rows[number], word)
            if kind in ("answer", "context", "reasoning"):
                assert (word in trained[number]) == (word in seen[number] and kind != "context"), (rows[number], word)
        for kind in {kind for word, kind in words.items() if word not in seen[number]}:
            lacking[kind] = lacking.get(kind, 0) + examples[number]
    for kind, count in lacking.items():
        noted = [n for note, n in summary.ledger["notes"].items() if kind in note]
        assert max(noted, default=0) <= count <= sum(noted), (kind, summary.ledger["notes"])
    assert len(refused) < (30 if accepted else 40)
    assert summary.ledger["dropped"].get("error", 0) == len(refused)
