import csv
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardmill
from shardmill import DataError
from shardmill.jobs.curate import decontaminate
from shardmill.jobs.curate import words as words_module
from shardmill.loaders import SftExamples, TokenDocuments
from tests.curate.oracle import passages, restyled, words
from tests.helpers import HERE, downloaded, run, write_rows

QUESTION = "How many sacks of flour does the old mill on the river grind in one night, if the wheel never stops?"


def contaminated(path, against, **options):
    summary = shardmill.decontaminate(path, against=against, **HERE, **options)
    return np.flatnonzero(TokenDocuments(path).attribute("contaminated")).tolist(), summary


def holds(text, item):
    own, wanted = f" {' '.join(words(text))} ", words(item)
    length = min(len(wanted), 13)
    runs = (" ".join(wanted[start : start + length]) for start in range(len(wanted) + 1 - length))
    return length >= 5 and any(f" {run} " in own for run in runs)


@pytest.mark.parametrize("block", [None, 100])
def test_the_marks_and_each_files_hits_are_those_of_a_plain_search(
    tokenize, tmp_path, monkeypatch, small_stages, block
):
    if block:
        monkeypatch.setattr(words_module, "BLOCK_TOKENS", block)
    rng, texts = random.Random(block), passages(90)[:60]
    stream, files = " ".join(texts).split(), {}
    for name in ("a", "b"):
        cuts = [(rng.randrange(len(stream)), rng.choice([2, 4, 5, 8, 12, 13, 14, 30])) for _ in range(30)]
        items = [restyled(" ".join(stream[start : start + size])) + rng.choice(["", "", " zz"]) for start, size in cuts]
        files[write_rows(tmp_path / f"{name}.jsonl", [{"q": item} for item in items])] = items
    found, summary = contaminated(tokenize(texts).path, list(files))
    hit = [{row for row, text in enumerate(texts) if any(holds(text, item) for item in own)} for own in files.values()]
    assert found == sorted(set.union(*hit)) and 10 < len(found) < 50
    assert summary.findings["files"] == [
        {"name": str(file), "items": 30, "too_short": sum(len(words(item)) < 5 for item in items), "rows": len(rows)}
        for (file, items), rows in zip(files.items(), hit, strict=True)
    ]


def test_every_format_gives_the_same_marks_and_show_gives_the_item(tokenize, tmp_path):
    path = tokenize(["Clean text about wheat and rye and oats.", f"Quiz! {restyled(QUESTION)} Answer: 7"]).path
    rows = [{"question": "Why?", "answer": "clean text about wheat and rye"}, {"question": QUESTION, "answer": "7"}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "t.parquet")
    with open(tmp_path / "t.csv", "w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([rows[0], *map(dict.values, rows)])
    for file, place in ((tmp_path / "t.parquet", "row 2"), (tmp_path / "t.csv", "line 3")):
        found, summary = contaminated(path, file, field="question", overwrite=True)
        assert found == [1] and "1 items, such as 'Why?'" in str(summary)
        assert shardmill.show(path, 1).endswith(f"from {file}, {place}:\n\n{QUESTION}")
    assert contaminated(path, write_rows(tmp_path / "t.jsonl", [{"nested": rows}]), overwrite=True)[0] == [0, 1]


def test_show_gives_the_item_that_matches_most(tokenize, tmp_path):
    opening = " ".join(QUESTION.split()[2:15])
    path = tokenize([QUESTION]).path
    contaminated(path, write_rows(tmp_path / "t.jsonl", [{"q": f"{opening} or not"}, {"q": QUESTION}]))
    assert "t.jsonl, line 2:" in shardmill.show(path, 0)


def test_a_character_of_an_unspaced_script_counts_as_half_a_word(tokenize, tmp_path):
    text = "".join(map(chr, random.Random(0).sample(range(0x4E00, 0x9000), 100)))
    path = tokenize([text[:25], f"{text[10:20]}，{text[20:36]}", text[60:72], text[90:]]).path
    against = write_rows(tmp_path / "t.jsonl", [{"q": text[:50]}, {"q": text[61:71]}, {"q": text[91:]}])
    found, summary = contaminated(path, against)
    assert found == [1, 2] and summary.findings["files"][0]["too_short"] == 1


def test_an_append_scans_only_the_new_rows(tokenize, tmp_path, monkeypatch):
    path, against = tokenize(["rye", QUESTION]).path, write_rows(tmp_path / "t.jsonl", [{"q": QUESTION}])
    contaminated(path, against)
    assert contaminated(path, against)[1].status == "unchanged"
    tokenize([f"Again: {QUESTION}", "oats"], append=True)
    scanned, scan = [], decontaminate._Scan.__call__
    monkeypatch.setattr(decontaminate._Scan, "__call__", lambda self, unit: scanned.append(unit) or scan(self, unit))
    found, summary = contaminated(path, against)
    assert found == [1, 2] and summary.findings["files"][0]["rows"] == 2
    assert [(unit.start, unit.stop) for unit in scanned] == [(2, 4)] and QUESTION in shardmill.show(path, 2)


def test_prompts_are_searched_too_and_a_shell_pattern_names_several_files(tmp_path, smol):
    source = write_rows(tmp_path / "in.jsonl", [{"prompt": text, "completion": "Seven."} for text in ("Hi", QUESTION)])
    path = shardmill.sft(source, tokenizer=smol, max_length=99, val_ratio=0, out=tmp_path / "sft", **HERE).path
    files = [write_rows(tmp_path / f"{n}.jsonl", [{"q": QUESTION}]) for n in range(2)]
    printed = run("decontaminate", path, "--against", *files, "--workers", 0).stdout
    assert printed.count("found in 1 examples") == 2
    assert SftExamples(path).attribute("contaminated").tolist() == [False, True]


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (
            [{"q": QUESTION}],
            {"field": "question"},
            "line 1: there is no field 'question', only 'q'. Name it with --field",
        ),
        ([{"q": QUESTION}], {"field": ["q", "anser"]}, "No row has the field 'anser' of --field"),
        ([{"q": "Why not?"}], {}, "Every item has fewer than 5 words, such as 'Why not\\?'"),
        ([{"q": 7}], {}, "nothing to store .dropped: 1 no text"),
        ([{"q": QUESTION * 9}], {}, "MiB of text, the limit"),
    ],
)
def test_items_that_could_match_nothing_are_refused(tokenize, tmp_path, monkeypatch, rows, options, message):
    monkeypatch.setattr(decontaminate, "MOST_ITEM_BYTES", 500)
    path = tokenize(["rye"]).path
    with pytest.raises(DataError, match=message):
        contaminated(path, write_rows(tmp_path / "t.jsonl", rows), **options)
    assert not shardmill.info(path).attributes


@pytest.mark.parametrize(
    ("name", "found"), [("google-bert/bert-base-uncased", [0, 1, 2]), ("google-t5/t5-small", [0, 1])]
)
def test_an_item_loses_what_the_tokenizer_has_dropped_from_the_rows(tokenize, tmp_path, name, found):
    items = [
        "Janet's ducks don't lay 16 eggs",
        "Où est passé le vieux moulin à vent ?",
        "물레방아 는 밤새 돌고 또 돈다",
    ]
    path = tokenize([f"Q: {item}" for item in items], tokenizer=downloaded(name), eos=False).path
    marked, summary = contaminated(path, write_rows(tmp_path / "t.jsonl", [{"q": item} for item in items]))
    assert marked == found and summary.findings["files"][0]["too_short"] == 3 - len(found)
