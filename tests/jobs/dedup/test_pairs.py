"""`dedup`, `decontaminate` and `annotate` on preference pairs."""

import random

import numpy as np
import pytest

import shardmill
from shardmill import DataError
from shardmill.jobs.stored.tokens import TokenReader
from shardmill.loaders import Pairs
from tests.helpers import HERE, write_rows
from tests.jobs.pairs.preferences import TEMPLATE, chat_row, make_pairs
from tests.jobs.text.oracle import edited, passages

QUESTION, OTHER_QUESTION = "Explain how names are bound.", "What does the assert statement do?"
GOOD, BAD, WORSE = passages(200)[:3]


def marked(path, name="duplicate"):
    return np.flatnonzero(Pairs(path).attribute(name)).tolist()


@pytest.fixture
def store(tmp_path, tiny):
    return lambda rows: make_pairs([chat_row(*row) for row in rows], tmp_path, tiny, chat_template=TEMPLATE).path


@pytest.mark.parametrize("exact", [False, True])
def test_a_pair_is_a_duplicate_only_if_its_prompt_and_both_its_sides_are(store, exact):
    rng = random.Random(0)
    nearly_good = edited(GOOD, rng, 1)
    copies = [(QUESTION, GOOD, BAD), (QUESTION.upper(), GOOD, BAD), (QUESTION, nearly_good, edited(BAD, rng, 1))]
    others = [
        (QUESTION, BAD, GOOD),
        (QUESTION, GOOD, WORSE),
        (QUESTION, WORSE, BAD),
        (OTHER_QUESTION, GOOD, BAD),
        (QUESTION, GOOD, "No."),
        (QUESTION, GOOD, "Yes."),
        (QUESTION, GOOD, nearly_good),
        (QUESTION, nearly_good, GOOD),
        ("Go on", "a b", "c"),
        ("Go on", "a", "b c"),
    ]
    shardmill.dedup(path := store([(QUESTION, GOOD, BAD), *copies, *others]), exact=exact, **HERE)
    assert marked(path) == ([1] if exact else [1, 2, 3])
    assert "the kept row" in shardmill.show(path, 1)
    with pytest.raises(DataError, match="pairs dataset"):
        shardmill.dedup(path, spans=True, **HERE)


def test_a_test_item_is_found_in_any_part_and_select_keeps_pairs_whole(store, tmp_path):
    item = "What is the value of 7 - 3 in base ten?"
    path = store(
        [(item, "4", "5"), ("Ask me.", item, "No."), ("Ask me.", "No.", item), (item.replace("-", "+"), "10", "4")]
    )
    shardmill.decontaminate(path, against=write_rows(tmp_path / "tests.jsonl", [{"question": item}]), **HERE)
    assert marked(path, "contaminated") == [0, 1, 2]
    shardmill.select(path, name="clean", where="not contaminated", **HERE)
    assert list(Pairs(path, split="clean")) == [Pairs(path)[3]]


@pytest.mark.parametrize("batch_values", [TokenReader.batch_values, 7])
def test_each_side_is_searched_after_its_prompt_and_not_after_the_other(tmp_path, tiny, monkeypatch, batch_values):
    monkeypatch.setattr(TokenReader, "batch_values", batch_values)
    start, end = "The capital of the", " country lies far inland"
    pairs = [(start, end, f" {BAD}"), (start, f" {BAD}", end), ("Go on.", f" {start}", end), ("Go on.", end, start)]
    rows = [dict(zip(("prompt", "chosen", "rejected"), pair, strict=True)) for pair in pairs]
    path = make_pairs(rows, tmp_path, tiny).path
    shardmill.decontaminate(path, against=write_rows(tmp_path / "tests.jsonl", [{"text": start + end}]), **HERE)
    assert marked(path, "contaminated") == [0, 1]


def test_an_item_in_the_prompt_counts_once_towards_the_best_match(store, tmp_path):
    shorter, longer = " ".join(GOOD.split()[:40]), " ".join(BAD.split()[:55])
    path = store([(shorter, longer, "No.")])
    items = write_rows(tmp_path / "tests.jsonl", [{"text": shorter}, {"text": longer}])
    shardmill.decontaminate(path, against=items, **HERE)
    assert "tests.jsonl, line 2" in shardmill.show(path, 0)


def test_a_function_and_a_model_read_the_part_that_is_named(store):
    path = store([("Why?", "Because.", "No idea at all.")])
    shardmill.annotate(path, map=lambda batch: {"said": batch["text"]}, text_field="rejected", **HERE)
    shardmill.embed(
        path, map=lambda batch: [[len(text)] for text in batch["text"]], text_field="chosen", name="e", **HERE
    )
    assert (Pairs(path).attribute("said")[0], Pairs(path).attribute("e")[0].tolist()) == ("No idea at all.", [8])
    assert "token 3" in shardmill.show(path, token=3)
