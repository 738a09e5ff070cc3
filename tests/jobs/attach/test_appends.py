"""An append changes no old row's mark, and lets a selection only grow. No selection is ever stale."""

import contextlib
import os
import shutil

import numpy as np
import pytest

import shardmill
from shardmill import DataError, UsageError
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.output import Output
from shardmill.loaders import ResumableLoader, SftExamples, TokenDocuments, TokenWindows
from tests.helpers import HERE, downloaded, file_hashes, write_rows
from tests.jobs.scored import select, text_of, values
from tests.jobs.text.oracle import marks

pytestmark = pytest.mark.usefixtures("small_stages")


@pytest.mark.parametrize("later_score", [0, 2])
def test_mending_damaged_marks_changes_none(store, later_score):
    path = store([(n, "", 1) for n in range(5)])
    shardmill.dedup(path, prefer="score desc", **HERE)
    store([(n, "", later_score) for n in range(3)], append=True)
    shardmill.dedup(path, prefer="score desc", **HERE)
    dataset = Dataset.open(path)
    os.remove(
        dataset.read(dataset.manifest.attributes["duplicate"].evidence["signatures of train"])
        .segment("minhash", 1)
        .source.url
    )
    with pytest.raises(DataError, match="does not give the same values") if later_score else contextlib.nullcontext():
        shardmill.dedup(path, prefer="score desc", **HERE)
    assert values(path, "duplicate") == [False] * 5 + [True] * 3


def test_after_an_append_the_new_validation_rows_get_the_mark_and_the_selection_grows(store):
    path = store([(n, "", 1) for n in range(60)], val_ratio=0.3)
    shardmill.dedup(path, **HERE)
    select(path, "clean", "not duplicate")
    trained, held_out, opened = values(path, "n", "clean"), values(path, "n", "val"), TokenDocuments(path, "clean")
    store([(n, " more", 1) for n in range(70)], val_ratio=0.3, append=True)
    summary = shardmill.dedup(path, **HERE)
    for split, old in (("train", trained), ("val", held_out)):
        numbers, flags = values(path, "n", split), values(path, "duplicate", split)
        assert flags == [row >= len(old) and n < 60 for row, n in enumerate(numbers)]
        assert values(path, "copies", split) == [2 if n < 60 else 1 for n in numbers]
    leaked = sum(n in trained for n in values(path, "n", "val"))
    assert leaked > 5
    assert f"{leaked} val documents duplicate training rows that came before them" in str(summary)

    assert values(path, "n", "clean") == trained
    select(path, "clean", "not duplicate")
    select(path, "fair", "not duplicate", split="val")
    grown = values(path, "n", "clean")
    assert grown[: len(trained)] == trained
    assert min(grown[len(trained) :]) >= 60
    assert sorted(grown + values(path, "n", "fair")) == list(range(70))
    assert opened.attribute("n").tolist() == trained
    shardmill.verify(path, quiet=True)


def test_a_later_dataset_changes_no_mark_of_an_earlier_one(store):
    first = store([(n, "", 1) for n in range(20)], "a")
    shardmill.dedup(first, **HERE)
    second = store([(n, " more", 1) for n in range(30)], "b", val_ratio=0.4)
    shardmill.dedup([first, second], **HERE)
    assert not marks(first)
    assert values(first, "copies") == [2] * 20
    for split in ("train", "val"):
        assert values(second, "duplicate", split) == [n < 20 for n in values(second, "n", split)]

    before = [values(second, "duplicate", split) for split in ("train", "val")]
    store([(n, " again", 1) for n in range(20, 35)], "a", append=True)
    shardmill.dedup([first, second], **HERE)
    assert [values(second, "duplicate", split) for split in ("train", "val")] == before
    assert values(first, "duplicate") == [20 <= n < 30 for n in range(35)]


def test_a_comparison_that_would_change_marks_needs_overwrite(store):
    first, second, third = (store([(n, "", 1) for n in numbers], f"{numbers[0]}") for numbers in ([0, 1], [1, 2], [7]))
    for path in (first, second, third):
        shardmill.dedup(path, **HERE)
    before = file_hashes(first), file_hashes(second)
    with pytest.raises(DataError, match=f"would change the marks that 1 rows of {second} have.* Pass --overwrite"):
        shardmill.dedup([first, second], **HERE)
    assert all(old.items() <= file_hashes(path).items() for old, path in zip(before, (first, second), strict=True))
    assert shardmill.dedup([first, third], **HERE).status == "written"
    shardmill.dedup([first, second], overwrite=True, **HERE)
    assert marks(second) == {0: 1}


def test_a_kill_between_the_commits_of_two_datasets_resumes_to_the_same_bytes(store, tmp_path, monkeypatch):
    paths = [store([(n, name, 1) for n in range(12)], name.strip()) for name in (" a", " b")]
    shardmill.dedup(paths, **HERE)
    for name in "ab":
        store([(n, f" {name}", 1) for n in range(8, 20)], name, append=True)
        shutil.copytree(tmp_path / name, tmp_path / f"{name}-before")
    shardmill.dedup(paths, **HERE)
    calm = list(map(file_hashes, paths))
    for name in "ab":
        shutil.rmtree(tmp_path / name)
        shutil.move(tmp_path / f"{name}-before", tmp_path / name)

    def commit_all_but_the_first(self, *arguments, commit=Output.commit):
        if self.folder.url == paths[0]:
            raise KeyboardInterrupt
        commit(self, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Output, "commit", commit_all_but_the_first)
        shardmill.dedup(paths, **HERE)
    assert len(values(paths[1], "duplicate")) == 24
    shardmill.dedup(paths, **HERE)
    assert list(map(file_hashes, paths)) == calm


def test_prefer_chooses_among_new_rows_and_only_overwrite_lets_it_displace_an_old_one(store):
    path = store([(0, "", 1), (0, " a", 2)])
    shardmill.dedup(path, prefer="score desc", **HERE)
    select(path, "clean", "not duplicate")
    store([(0, " b", 5), (1, "", 1), (1, " a", 3)], append=True)
    assert "With --overwrite, --prefer chooses among all" in str(shardmill.dedup(path, prefer="score desc", **HERE))
    assert marks(path) == {0: 1, 2: 1, 3: 4}
    with pytest.raises(DataError, match="another attribute named .* from dedup --threshold 0.8 --prefer 'score desc'"):
        shardmill.dedup(path, prefer="score", **HERE)
    summary = shardmill.dedup(path, prefer="score desc", overwrite=True, **HERE)
    assert marks(path) == {0: 2, 1: 2, 3: 4}
    assert values(path, "score", "clean") == [5, 3]
    assert "The selections 'clean' (from 1 to 2 rows) were made again. Loader states" in str(summary)


def test_other_values_of_the_preferred_attribute_are_noticed(store, tmp_path):
    def annotate(ranks):
        rows = write_rows(tmp_path / f"{ranks}.jsonl", [{"score": n, "rank": rank} for n, rank in enumerate(ranks)])
        shardmill.annotate(path, from_=rows, on="score", keep="rank", overwrite=True, **HERE)

    path = store([(0, "", 0), (0, "", 1)])
    annotate([1, 2])
    shardmill.dedup(path, prefer="rank", **HERE)
    annotate([2, 1])
    with pytest.raises(DataError, match="would change the marks that 2 rows"):
        shardmill.dedup(path, prefer="rank", **HERE)


def test_a_selection_on_copies_cannot_shrink_without_overwrite(store):
    path = store([(0, "", 1), (1, "", 1)])
    shardmill.dedup(path, **HERE)
    select(path, "rare", "copies = 1")
    store([(0, "", 1)], append=True)
    with pytest.raises(DataError, match=r"would change the selections 'rare' \(from 2 to 1 rows\).* Pass --overwrite"):
        shardmill.dedup(path, **HERE)
    assert values(path, "n", "rare") == [0, 1]
    shardmill.dedup(path, overwrite=True, **HERE)
    assert values(path, "n", "rare") == [1]


def test_a_selection_that_gains_no_row_keeps_its_loader_states(store):
    path = store([(0, "", 5), (1, "", 1)])
    select(path, "good", "score > 3")
    state = ResumableLoader(TokenWindows(path, 8, "good"), 2).state_dict()
    store([(2, "", 1)], append=True)
    assert "Loader states" not in str(select(path, "good", "score > 3"))
    ResumableLoader(TokenWindows(path, 8, "good"), 2).load_state_dict(state)
    assert not shardmill.info(path).selections["good"]["newer_rows"]


@pytest.fixture
def chain(store, tmp_path):
    path = store([(n, "", n % 5) for n in range(30)])
    items = [write_rows(tmp_path / f"t{n}.jsonl", [{"q": text_of(n)}]) for n in (3, 4)]
    shardmill.decontaminate(path, against=items[:1], **HERE)
    select(path, "u", "not contaminated")
    select(path, "final", "score > 2", split="u")
    select(path, "all", "true", split="final")
    select(path, "low", "u and score < 2")
    select(path, "other", "score > 2")
    return path, items


def test_overwriting_makes_every_selection_behind_it_again_in_one_commit(chain, monkeypatch):
    (path, items), commits, commit = chain, [], Output.commit
    before = shardmill.info(path).selections
    monkeypatch.setattr(Output, "commit", lambda *given: commits.append(given) or commit(*given))
    summary = shardmill.decontaminate(path, against=items, overwrite=True, **HERE)
    assert len(commits) == 1
    assert "'u' (from 29 to 28 rows), 'final' (from 11 to 10 rows), 'all' (from 11 to 10 rows) were made" in str(
        summary
    )
    assert values(path, "n", "all") == [n for n in range(5, 30) if n % 5 > 2]
    after = shardmill.info(path).selections
    assert [name for name in before if before[name]["fingerprint"] == after[name]["fingerprint"]] == ["low", "other"]
    assert not any(selection["changed_since"] for selection in after.values())
    assert (
        select(path, "final", "score > 2", split="u").status
        == select(path, "low", "u and score < 2").status
        == "unchanged"
    )
    shardmill.verify(path, quiet=True)

    select(path, "u", "not contaminated and n < 20", overwrite=True)
    assert values(path, "n", "all") == [8, 9, 13, 14, 18, 19]


def test_a_name_lets_two_results_live_side_by_side(chain):
    path, items = chain
    before = shardmill.info(path).selections
    shardmill.decontaminate(path, against=items, name="in_both", **HERE)
    for name, options in (("same", {"exact": True}), ("near", {})):
        shardmill.dedup(path, name=name, **options, **HERE)
    assert shardmill.info(path).selections == before
    assert {"contaminated", "in_both", "same", "same_copies", "near", "near_copies"} < set(
        shardmill.info(path).attributes
    )
    assert np.flatnonzero(values(path, "in_both")).tolist() == [3, 4]


def test_a_selection_that_cannot_be_made_again_stops_the_commit(chain, tmp_path):
    path, items = chain
    manifest = Dataset.open(path).manifest
    everything = write_rows(tmp_path / "all.jsonl", [{"q": text_of(n)} for n in range(30) if n % 5 > 2])
    with pytest.raises(DataError, match="'final' .* depends on 'u', and cannot be made again. It would have no rows"):
        shardmill.decontaminate(path, against=everything, overwrite=True, **HERE)
    with pytest.raises(UsageError, match="cannot be made from itself"):
        select(path, "u", "score > 0", split="all", overwrite=True)
    assert Dataset.open(path).manifest == manifest

    shardmill.prune(path, "contaminated", quiet=True)
    with pytest.raises(DataError, match="would change the selections 'u'"):
        shardmill.decontaminate(path, against=items, **HERE)
    assert shardmill.decontaminate(path, against=items[:1], **HERE).status == "written"


def test_the_same_rows_with_other_kept_values_or_a_pull_make_the_selections_again(store, tmp_path):
    path = store([(0, "", 1), (1, "", 5)])
    copy = shardmill.pull(path, tmp_path / "copy", quiet=True).path
    for each in (path, copy):
        select(each, "good" if each == path else "own", "score > 3")
    store([(0, "", 5), (1, "", 1)], overwrite=True)
    shardmill.pull(path, copy, overwrite=True, quiet=True)
    assert values(path, "n", "good") == values(copy, "n", "own") == [0]


@pytest.mark.parametrize("tokenizer", ["HuggingFaceTB/SmolLM2-135M-Instruct", "google-bert/bert-base-uncased"])
def test_a_fraction_has_the_same_rows_under_any_tokenizer(tokenize, texts, tmp_path, tokenizer):
    source = write_rows(tmp_path / "in.jsonl", [{"text": text, "n": n} for n, text in enumerate(texts)])
    paths = [
        tokenize(source, "a", keep="n").path,
        tokenize(source, "b", keep="n", tokenizer=downloaded(tokenizer), eos=False).path,
    ]
    for path in paths:
        select(path, "some", fraction=0.1)
    assert values(paths[0], "n", "some") == values(paths[1], "n", "some")
    assert 15 < len(values(paths[0], "n", "some")) < 45


def test_an_imported_dataset_draws_the_same_fraction_from_its_decoded_text(tokenize, texts, tiny, tmp_path):
    path = tokenize(texts, eos=False).path
    files = shardmill.export(path, format="megatron", out=tmp_path / "megatron", **HERE).path
    imported = shardmill.import_(files, format="megatron", tokenizer=tiny, out=tmp_path / "imported", **HERE).path
    fingerprints = [select(each, "some", fraction=0.1).selections["some"]["fingerprint"] for each in (path, imported)]
    assert fingerprints[0] == fingerprints[1]


def test_a_fraction_of_examples_keeps_each_prompt_together_under_any_template(tmp_path, smol, tiny):
    rows = [{"instruction": f"Question {n}", "output": f"Answer {k}", "n": n} for k in range(3) for n in range(60)]
    found = []
    for name, tokenizer in (("a", smol), ("b", tiny)):
        options = {"tokenizer": tokenizer, "max_length": 99, "val_ratio": 0, "keep": "n", **HERE}
        path = shardmill.sft(write_rows(tmp_path / "in.jsonl", rows), out=tmp_path / name, **options).path
        select(path, "held", fraction=0.2)
        found.append(SftExamples(path, "held").attribute("n").tolist())
    assert found[0] == found[1] == sorted(set(found[0])) * 3
