"""Cleaning prompts for reinforcement learning: `dedup` and `decontaminate` on a field of records."""

import json
import random

import numpy as np
import pytest

import shardmill
from shardmill import DataError, UsageError
from shardmill.loaders import Records, TokenDocuments
from tests.helpers import HERE, write_rows
from tests.jobs.text.oracle import edited, passages


def store(tmp_path, prompts, **options):
    rows = [{"id": number, "prompt": prompt} for number, prompt in enumerate(prompts)]
    source = write_rows(tmp_path / f"rows-{len(list(tmp_path.iterdir()))}.jsonl", rows)
    return shardmill.records(source, out=tmp_path / "records", **options, **HERE).path


def marked(path, name="duplicate"):
    return np.flatnonzero(Records(path).attribute(name)).tolist()


def chat(question, system=None):
    return [*([{"role": "system", "content": system}] if system else []), {"role": "user", "content": question}]


@pytest.mark.parametrize("exact", [False, True])
def test_a_field_of_text_gets_the_marks_that_the_same_documents_get(tmp_path, tokenize, exact):
    rng, long = random.Random(0), passages(150)[:3]
    texts = [*long, *(edited(text, rng, count) for text in long for count in (1, 40)), long[0].upper(), long[1]]
    texts += [
        "7 - 3",
        "7 + 3",
        "7  -  3",
        "Stop!",
        "stop",
        "?!",
        "!?",
        "?!",
        "水車が回る。",
        "水車が回る",
        "x >= 18",
        "x < 18",
    ]
    shardmill.dedup(path := store(tmp_path, texts), text_field="prompt", exact=exact, **HERE)
    shardmill.dedup(tokens := tokenize(texts).path, exact=exact, **HERE)
    assert marked(path) == np.flatnonzero(TokenDocuments(tokens).attribute("duplicate")).tolist()
    assert len(marked(path)) == (2 if exact else 9)


def test_messages_are_not_alike_by_their_system_prompt(tmp_path):
    system, first, second = passages(600)[9], *passages(40)[:2]
    as_parts = [{"role": "user", "content": [{"type": "text", "text": first}]}]
    prompts = [
        chat(first, system),
        chat(second, system),
        chat(first, system),
        chat(first),
        first,
        as_parts,
        chat("Hi", system),
    ]
    shardmill.dedup(path := store(tmp_path, prompts), text_field="prompt", **HERE)
    assert marked(path) == [2, 4, 5]


def test_records_without_the_text_are_counted_and_are_no_copies(tmp_path):
    summary = shardmill.dedup(
        path := store(tmp_path, [None, None, 7, 7, "", "", "a", "a"]), text_field="prompt", **HERE
    )
    assert (marked(path), summary.findings["without_text"]) == ([7], 6)
    with pytest.raises(DataError, match="The first one has 'id', 'prompt'. Name a field with --text-field"):
        shardmill.dedup(path, name="other", **HERE)
    with pytest.raises(DataError, match="text_field = 'prompt'"):
        shardmill.dedup(path, text_field="id", **HERE)


@pytest.mark.parametrize("exact", [False, True])
def test_a_prompt_with_an_image_is_no_copy_by_its_text_but_is_searched(tmp_path, exact):
    question = "Which of these two mills has the larger wheel?"
    prompts = [chat([{"type": "image"}, {"type": "text", "text": question}])] * 2 + [chat(question)] * 2 + [chat("Hm?")]
    path = store(tmp_path, prompts)
    summary = shardmill.dedup(path, text_field="prompt", exact=exact, **HERE)
    assert marked(path) == [3]
    assert "a message has an image or a sound: 2 records" in str(summary)
    items = write_rows(tmp_path / "items.jsonl", [{"question": question}])
    shardmill.decontaminate(path, text_field="prompt", against=items, **HERE)
    assert marked(path, "contaminated") == [0, 1, 2, 3]


def test_commands_that_read_plain_text_say_what_to_do_with_messages(tmp_path):
    with pytest.raises(DataError, match="where the first one has a list. For messages"):
        shardmill.embed(store(tmp_path, [chat("Hm?")]), map=len, text_field="prompt", name="e", **HERE)


def test_a_text_field_is_only_for_records(tokenize, tmp_path):
    path = tokenize(["a text"]).path
    with pytest.raises(UsageError, match="--text-field is for records"):
        shardmill.dedup(path, text_field="prompt", **HERE)
    with pytest.raises(DataError, match="documents and records"):
        shardmill.dedup([path, store(tmp_path, ["a text"])], **HERE)


def test_prompts_are_cleaned_and_exported_also_after_an_append(tmp_path):
    item = "What is the value of 7 - 3 in base ten?"
    tests = write_rows(tmp_path / "tests.jsonl", [{"question": item}])
    for prompts in (
        [chat("Name a prime."), chat(f"Solve this. {item}"), chat(item.replace("-", "+"))],
        [chat("name a prime"), chat(item), chat("New?")],
    ):
        path = store(tmp_path, prompts, append=True)
        shardmill.dedup(path, text_field="prompt", **HERE)
        shardmill.decontaminate(path, against=tests, text_field="prompt", **HERE)
        shardmill.select(path, name="clean", where="not duplicate and not contaminated", **HERE)
    assert (marked(path), marked(path, "contaminated")) == ([3], [1, 4])
    assert item in shardmill.show(path, 1).rpartition("It holds this test item")[2]
    assert "the kept row" in shardmill.show(path, 3)
    [file] = shardmill.export(path, format="jsonl", split="clean", column="prompt", out=tmp_path / "out", **HERE).files[
        :1
    ]
    with open(file) as lines:
        assert list(map(json.loads, lines)) == [
            {"prompt": chat(text)} for text in ("Name a prime.", item.replace("-", "+"), "New?")
        ]


def calling(name, **arguments):
    call = {"id": f"call-{random.random()}", "type": "function", "function": {"name": name, "arguments": arguments}}
    return [*chat("Do it."), {"role": "assistant", "content": None, "tool_calls": [call]}]


@pytest.mark.parametrize("exact", [False, True])
def test_calls_reasoning_and_roles_tell_records_apart_and_hold_test_items(tmp_path, exact):
    item = "What is the value of 7 - 3 in base ten?"
    prompts = [
        calling("weather", city="Paris"),
        calling("weather", town="Paris"),
        calling("weather", city="Paris", type="image"),
        calling("search", query=item),
        *([*chat("Why?"), {"role": "assistant", "content": "So.", "reasoning_content": why}] for why in ("Hm.", item)),
        [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}],
        [{"role": "assistant", "content": "a"}, {"role": "user", "content": "b"}],
        chat([{"type": "tool_result", "tool_use_id": "x", "content": item}]),
        calling("weather", city="Paris"),
        [{"role": "system", "content": item}],
    ]
    shardmill.dedup(path := store(tmp_path, prompts), text_field="prompt", exact=exact, **HERE)
    tests = write_rows(tmp_path / "tests.jsonl", [{"question": item}])
    assert "Not compared" not in str(shardmill.decontaminate(path, against=tests, text_field="prompt", **HERE))
    assert (marked(path), marked(path, "contaminated")) == ([9], [3, 5, 8, 10])


def test_messages_are_not_alike_by_their_few_shot_examples(tmp_path):
    texts, questions = passages(300), passages(40)[20:50]
    shots = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 3, texts, strict=False)]
    prompts = [[*shots, *chat(question)] for question in [*questions, questions[4].upper()]]
    shardmill.dedup(path := store(tmp_path, prompts), text_field="prompt", **HERE)
    assert marked(path) == [len(questions)]
