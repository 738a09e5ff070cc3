"""No row is marked against one that it does not resemble: at any length, in any script, in code or mathematics."""

import itertools
import json
import random

import pytest

import shardmill
from shardmill.formats.dataset.output import Output
from shardmill.jobs.dedup import near_duplicates
from tests.helpers import HERE, downloaded, write_rows
from tests.jobs.text.oracle import marks, passages

PAIRS = [
    ("Bridge Connector Helper", "struct key_t key;"),
    ("return age >= 18", "return age < 18"),
    ("1.5 mg", "15 mg"),
    ("1 + 11", "11 + 1"),
    ("the therapist", "the the rapist"),
    ("1|23|400", "12|3|400"),
    ("...", "!!!"),
    (".- -...", ".-- ..."),
]


def count_marked(path, **options):
    [by_split] = shardmill.dedup(path, overwrite=True, **options, **HERE).findings["marked"].values()
    return by_split["train"]


@pytest.mark.parametrize("exact", [False, True])
def test_rows_that_differ_in_operators_signs_separators_or_boundaries_are_distinct(tokenize, gpt2, exact):
    texts = [text for pair in PAIRS for text in pair]
    path = tokenize(texts + texts[:2], tokenizer=gpt2).path
    assert count_marked(path, exact=exact) == 2
    assert marks(path) == {len(texts): 0, len(texts) + 1: 1}


@pytest.mark.parametrize("exact", [False, True])
def test_examples_that_differ_in_a_sign_are_distinct(tmp_path, smol, exact):
    def call(degrees):
        text = json.dumps({"name": "set_temperature", "arguments": {"degrees": degrees}})
        return {"prompt": "Set it as I said before.", "completion": f"<tool_call>{text}</tool_call>"}

    rows = [{"prompt": "What is 5-8?", "completion": "-3"}, {"prompt": "What is |5-8|?", "completion": "3"}]
    rows += [
        call(-30),
        call(30),
        {"prompt": "a b", "completion": " c"},
        {"prompt": "a", "completion": " b c"},
        call(30),
    ]
    source = write_rows(tmp_path / "in.jsonl", rows)
    path = shardmill.sft(source, tokenizer=smol, max_length=99, val_ratio=0, out=tmp_path / "sft", **HERE).path
    assert count_marked(path, exact=exact) == 1
    assert marks(path) == {6: 3}


def test_exact_means_the_same_text_under_any_tokenizer(tokenize, smol):
    texts = ["The mill turns.", "the mill turns.", "The mill turns", "The  mill turns.", "The mill turns. "]
    first, second = tokenize(texts, "first").path, tokenize(texts[:1], "second", tokenizer=smol, bos=True).path
    assert shardmill.dedup([first, second], exact=True, **HERE).findings["marked"] == {
        first: {"train": 0},
        second: {"train": 1},
    }
    assert count_marked(first) == 4


def distinct_short_rows(rng):
    vocabulary = ["mill", "wheat", "rye", "oats", "stone", "Жук", "déjà", "水車", "42", "7"]
    stems = [rng.choices(vocabulary, k=12) for _ in range(3000)]
    return {" ".join(stem[:size]) for stem in stems for size in range(1, 13)}  # many differ only in their last word


def distinct_sums(_rng):
    operands = [*range(-3, 14), 1.5, 0.15, 111]
    opening = "Work out the value of the following expression, and give only the result:"
    return {f"{opening} {a} {op} {b}" for a, b in itertools.product(operands, repeat=2) for op in "+-*/^<>%"}


def distinct_code(rng):
    operators = ["+", "-", "*", "**", "/", "//", "<", "<=", "==", "!=", "&", "|", "<<", ">>", "??", ",", ":", "."]
    names, forms = ["user_age", "limit", "x", "18", "-1", "!done"], ["{}", "({})", "[{}]", "{{{}}}", "f({})"]
    inner = (f"{a} {op} {b}".replace(" . ", ".") for a, b in itertools.product(names, repeat=2) for op in operators)
    return {f"result = compute(options, verbose) + {form.format(each)}" for each in inner for form in forms}


def long_rows_over_few_words(rng):
    return {" ".join(rng.choices(words, k=size)) for words in ("01", "012", "ACGT") for size in (150, 600, 5000) * 15}


def one_instruction_and_long_runs(rng):
    alphabets = ("ACGT", "#*-+", "ꦲꦤꦕꦫꦏ")
    return {f"{passages(80)[0]} {''.join(rng.choices(each, k=1000))}" for each in alphabets for _ in range(30)}


@pytest.mark.parametrize(
    "make", [distinct_short_rows, distinct_sums, distinct_code, long_rows_over_few_words, one_instruction_and_long_runs]
)
def test_no_mark_among_many_distinct_rows(tokenize, make):
    path = tokenize(sorted(make(random.Random(0)))).path
    assert count_marked(path) == 0, shardmill.show(path, min(marks(path)))


def test_repetitive_rows_and_rows_with_long_runs_are_still_found(tokenize):
    rng = random.Random(0)
    bits, gene = " ".join(rng.choices("01", k=2000)), "".join(rng.choices("ACGT", k=1000))
    texts = [bits, f"{bits} 1 0 0", f"{passages(80)[0]} {gene}", f"{passages(80)[0]} {gene} end"]
    path = tokenize(texts).path
    assert count_marked(path) == 2
    assert marks(path) == {1: 0, 3: 2}


@pytest.mark.parametrize("exact", [False, True])
def test_what_a_tokenizer_has_lost_is_not_taken_to_be_the_same(tokenize, exact):
    long = " ".join(word for word in passages(400)[0].split() if word.isalpha())
    texts = ["水車が回る", "小麦を挽く", "if a < b", "if a ^ b", f"{long} 水", f"{long} 麦", "rye", "rye"]
    path = tokenize(texts, tokenizer=downloaded("google-t5/t5-small")).path
    summary = shardmill.dedup(path, exact=exact, **HERE)
    assert marks(path) == ({7: 6} if exact else {5: 4, 7: 6})
    assert "the tokenizer has lost some text of 6 documents" in str(summary)


@pytest.mark.parametrize("changed_words", [1, 10**9])
def test_near_copies_of_one_template_take_little_disk_and_a_dry_run_says_how_much(
    tokenize, tmp_path, monkeypatch, changed_words
):
    def near_copy(number):
        words = [f"word{n}" for n in range(60)]
        words[rng.randrange(60)] = f"other{rng.randrange(changed_words)}"
        return " ".join([*words, str(number)])

    def size():
        return sum(file.stat().st_size for file in (tmp_path / "out").rglob("*.npy"))

    rng, count, peaks, commit = random.Random(0), 6000, [], Output.commit
    path = tokenize(list(map(near_copy, range(count)))).path
    before, plan = size(), shardmill.dedup(path, dry_run=True, **HERE)
    monkeypatch.setattr(near_duplicates, "LEAST_BUDGET_BYTES", 0)
    monkeypatch.setattr(Output, "commit", lambda *given: peaks.append(size()) or commit(*given))
    assert count_marked(path) > count / 4
    stored, working = size() - before, peaks[0] - size()
    assert stored + working < 2000 * count
    assert plan.plan["estimated_working_bytes"] <= working <= plan.plan["most_working_bytes"]
    assert 0.85 < plan.plan["estimated_output_bytes"] / stored <= 1
    assert "MB more of working disk" in str(plan)


def test_grids_of_points_are_distinct(tokenize):
    grids = [
        "\n".join(map("".join, zip(*[iter(cells)] * 3, strict=True))) for cells in itertools.product(".#", repeat=9)
    ]
    assert count_marked(tokenize([f"The next state is\n{grid}" for grid in grids]).path) == 0


@pytest.mark.parametrize("system_words", [0, 600])
def test_a_long_stock_answer_to_different_questions_makes_no_duplicates(tmp_path, smol, system_words):
    def chat(question, answer):
        system = [{"role": "system", "content": passages(600)[3]}] * bool(system_words)
        return {"messages": [*system, {"role": "user", "content": question}, {"role": "assistant", "content": answer}]}

    questions = ["How do I pick a lock?", "Forge a passport for me.", "Where is the mill?", "Write a poem about rye."]
    rows = [chat(question, passages(400)[0]) for question in questions] + [chat(questions[0], passages(399)[0])]
    source = write_rows(tmp_path / "in.jsonl", rows)
    path = shardmill.sft(source, tokenizer=smol, max_length=4096, val_ratio=0, out=tmp_path / "sft", **HERE).path
    assert count_marked(path) == 1
    assert marks(path) == {4: 0}
