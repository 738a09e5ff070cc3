"""One copy of a passage is kept: by `--cut`, and by a condition on the shares."""

import random
import re

import pytest

import shardmill
from shardmill import DataError
from shardmill.formats.dataset import Dataset
from shardmill.formats.rows.splits import Split
from shardmill.jobs.spans.cutting import check_cut
from tests.helpers import HERE, write_rows
from tests.jobs.scored import select
from tests.jobs.spans.oracle import (
    cut,
    find_spans,
    ids_of,
    patchwork,
    repeated_starts,
    sentence,
    share_of,
    starts_in,
    windows_of,
)

A, B, C, D, E = (sentence(number) for number in range(5))


def lines(*sentences):
    return "\n".join(sentences)


def rows_in(path, name):
    split = Split(Dataset.open(path), name)
    return [split.stored_row(number) for number in range(len(split))]


def sentences_of(texts):
    return [each.strip() for text in texts for each in re.split(r"\n|(?<=mill\.) ", text) if each.strip()]


@pytest.mark.parametrize("seed", range(2))
def test_the_spans_of_a_selection_are_those_of_brute_force_on_its_rows(scored, small_blocks, seed):
    rng = random.Random(seed)
    texts = patchwork(rng, 70)
    scores = rng.choices([0, 1, 2], [4, 5, 1], k=len(texts))
    path = scored(texts, scores, val_ratio=0.1)
    find_spans(path)
    select(path, "held", "score = 2")
    select(path, "clean", "score > 0 and not held")
    rows, read = ids_of(path), rows_in(path, "clean")
    in_val = {window for ids in ids_of(path, "val") for window in windows_of(ids)}
    held = {window for row in rows_in(path, "held") for window in windows_of(rows[row])}
    anywhere, counted, expected, stand_ins = set(in_val), in_val | held, [], 0
    for row, ids in enumerate(rows):
        marked = repeated_starts(ids, anywhere)
        anywhere.update(windows_of(ids))
        if row in read:
            expected.append(marked & repeated_starts(ids, counted))
            counted.update(windows_of(ids))
            stand_ins += len(marked - expected[-1])
    _, spans, _ = cut(path, "clean")
    assert stand_ins > 0
    assert starts_in([spans[row] for row in read]) == expected


@pytest.mark.parametrize("seed", range(2))
def test_every_sentence_that_is_cut_remains_somewhere(scored, seed):
    rng = random.Random(seed)
    texts = patchwork(rng, 150)
    scores = rng.choices([0, 1], k=len(texts))
    path = scored(texts, scores)
    find_spans(path)
    select(path, "clean", "score = 1")
    [remaining], _, _ = cut(path, "clean")
    before = sentences_of(text for text, score in zip(texts, scores, strict=True) if score)
    assert len(sentences_of(remaining)) < 0.9 * len(before)
    assert set(sentences_of(remaining)) <= set(before)
    # A window has at least a dozen bytes. Of a sentence that is longer than a window, every such piece remains.
    all_text = "\n".join(remaining).encode()
    pieces = {each[start : start + 12] for each in map(str.encode, before) for start in range(max(len(each) - 11, 1))}
    assert [piece for piece in pieces if piece not in all_text] == []


def test_the_next_row_stands_in_for_just_what_the_dropped_row_alone_had(scored):
    path = scored([lines(A, B), lines(A, C), lines(D, A, B), lines(E, A, B), lines(A, B)], [0, 1, 1, 1, 1])
    find_spans(path)
    select(path, "clean", "score = 1")
    assert cut(path, "train")[0] == [[lines(A, B), C, D, E, ""]]
    assert cut(path, "clean")[0] == [[lines(A, C), lines(D, B), E, ""]]


def test_a_sentence_made_of_two_repeated_halves_stays(scored):
    first, second = A.removesuffix("."), B.removesuffix(".")
    path = scored([f"{first} vu", f"stone {second}", f"{first} {second}"])
    assert find_spans(path).findings["rows"]["train"] == 1
    assert cut(path, "train")[0][0][2] == f"{first} {second}"


def test_a_span_that_begins_within_a_character_leaves_its_line(scored, monkeypatch):
    monkeypatch.setattr("shardmill.jobs.stored.rows.RowReader.batch_values", 7)
    first, second = "\u0a85", "\u0b85"  # they end in the same byte, and are several tokens each
    path = scored([lines(f"{first} {A}", B, f"{C} {first}"), lines(f"{second} {A}", B, f"{C[:-1]}{second}")])
    find_spans(path)
    assert cut(path, "train")[0][0][1] == lines(f"{second} {A}", f"{C[:-1]}{second}")


def test_held_out_text_does_not_come_back(scored):
    texts = [lines(A, B), lines(C, A, B), lines(D, B), lines(E, D)]
    path = scored(texts, [0, 1, 2, 1])
    find_spans(path)
    select(path, "held", "score = 2")
    select(path, "rest", "not held")
    select(path, "clean", "score = 1", split="rest")
    texts, _, remarks = cut(path, "clean")
    assert texts == [[lines(C, A), E]]
    assert "'held', which counts as held out" in remarks[0]


def test_nothing_stands_in_for_a_validation_row_but_one_stands_in_for_a_dropped_training_row(tokenize, tmp_path):
    def add(name, train, val, **options):
        rows = [{"text": text, "site": site} for site, texts in (("a", train), ("b", val)) for text in texts]
        path = tokenize(write_rows(tmp_path / name, rows), split_by="site", val_ratio=0.5, **options).path
        find_spans(path)
        return path

    path = add("old.jsonl", [lines(A, E), B, D], [A])
    add("new.jsonl", [lines(B, C)], [lines(B, D)], append=True)
    select(path, "clean", f"length > {len(ids_of(path)[1]) + 5}")
    assert rows_in(path, "clean") == [0, 3]
    assert cut(path, "clean")[0] == [[E, C]]
    assert cut(path, "clean", "val")[0] == [[E, C], [A, lines(B, D)]]
    assert cut(path, "train", "val")[0] == [[E, B, D, C], [A, ""]]


def test_an_append_changes_no_old_text_even_if_it_holds_a_passage_out(scored):
    def choose():
        select(path, "held", "score = 2")
        select(path, "clean", "score = 1 and not held")

    path = scored([A, lines(B, A), E], [0, 1, 2])
    find_spans(path, name="before")
    choose()
    scored([lines(C, A), lines(D, A)], [2, 1], append=True)
    find_spans(path)  # in one run over both
    assert cut(path, "clean")[0] == [[lines(B, A)]]
    choose()
    assert cut(path, "clean")[0] == [[lines(B, A), D]]


def test_a_cut_needs_spans_for_all_its_rows(scored):
    path = scored([A, B])
    with pytest.raises(DataError, match=r"First run: shardmill dedup .* --spans"):
        check_cut(Dataset.open(path), "repeated", ["train"])
    find_spans(path)
    with pytest.raises(DataError, match=r"none named 'score'\. It has 'repeated'"):
        check_cut(Dataset.open(path), "score", ["train"])
    scored([C], append=True)
    with pytest.raises(DataError, match="covers only the first 2 of the 3"):
        check_cut(Dataset.open(path), "repeated", ["train"])


def greedy(rows, scores, most):
    """Takes the rows one by one, and measures each against those that it has taken."""
    seen, taken = set(), []
    for row, ids in enumerate(rows):
        if scores[row] and share_of(repeated_starts(ids, seen), ids) < most:
            taken.append(row)
            seen.update(windows_of(ids))
    return taken


@pytest.mark.parametrize(("seed", "unit_records"), [(0, 256), (1, 1 << 21)])
def test_a_condition_on_the_share_measures_rows_against_the_selected_ones(scored, monkeypatch, seed, unit_records):
    monkeypatch.setattr("shardmill.jobs.frame.shuffle.UNIT_RECORDS", unit_records)
    rng = random.Random(seed)
    texts = patchwork(rng, 60)
    scores = rng.choices([0, 1, 1], k=len(texts))
    path = scored(texts, scores)
    find_spans(path)
    where = "score = 1 and repeated < 0.5"
    summary = select(path, "clean", where)
    assert rows_in(path, "clean") == greedy(ids_of(path), scores, 0.5)
    assert "stand in" in str(summary)


def test_a_chain_that_outlasts_the_rounds_loses_no_text(scored, monkeypatch):
    monkeypatch.setattr("shardmill.jobs.select.shares.MOST_ROUNDS", 2)
    path = scored([lines(*map(sentence, range(start, start + 3))) for start in range(10, 18)])
    find_spans(path)
    counted = select(path, "clean", "repeated < 0.5", dry_run=True)
    assert select(path, "clean", "repeated < 0.5").findings == counted.findings
    rows, kept = ids_of(path), rows_in(path, "clean")
    assert greedy(rows, [1] * 8, 0.5) != kept
    for row in set(range(8)) - set(kept):
        seen = {window for earlier in kept if earlier < row for window in windows_of(rows[earlier])}
        assert share_of(repeated_starts(rows[row], seen), rows[row]) >= 0.5


def test_stand_ins_for_duplicates_and_for_spans_work_together_and_outlast_an_append(scored):
    where = "score = 1 and not duplicate and repeated < 0.5"
    path = scored([A, A, A, B], [0, 1, 1, 0])
    for texts in ([], [lines(B, C), lines(B, C, A)]):
        if texts:
            scored(texts, append=True)
        shardmill.dedup(path, **HERE)
        find_spans(path)
        select(path, "clean", where)
    assert rows_in(path, "clean") == [1, 4]


def test_a_condition_that_asks_for_repeated_rows_sees_the_stored_shares(scored):
    path = scored([A, A, B, A])
    find_spans(path)
    select(path, "boilerplate", "repeated > 0.5")
    assert rows_in(path, "boilerplate") == [1, 3]
