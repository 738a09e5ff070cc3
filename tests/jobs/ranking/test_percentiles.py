"""`annotate --percentile`, against sums in plain Python."""

import random

import pytest

import shardmill
from shardmill import DataError, UsageError
from shardmill.loaders import Records
from tests.helpers import HERE, file_hashes, stored, write_rows
from tests.jobs.scored import select, values

pytestmark = pytest.mark.usefixtures("small_stages")


def rank(path, attribute="score", **options):
    return shardmill.annotate(path, percentile=attribute, **options, **HERE)


def assert_ranked(path, groups=None, split="train", name="score_percentile"):
    """The rows of each group lie end to end from 0 to 100, each as wide as its tokens, in the order of their scores."""
    scores, percentiles, lengths = (values(path, each, split) for each in ("score", name, "length"))
    groups = groups or [0] * len(scores)
    assert [value is None for value in percentiles] == [score is None for score in scores]
    for group in set(groups):
        rows = [row for row, own in enumerate(groups) if own == group and scores[row] is not None]
        rows.sort(key=lambda row: (scores[row], percentiles[row]))
        before, total = 0, sum(lengths[row] for row in rows)
        for row in rows:
            assert percentiles[row] == pytest.approx(100 * (before + lengths[row] / 2) / total, rel=1e-12)
            before += lengths[row]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("groups", [0, 1, 4, 200])
def test_ranks_are_exact_within_groups_and_splits(tokenize, texts, tmp_path, seed, groups):
    rng = random.Random(seed)
    scores = [[None, 1, 2, 3], [-1e300, -2.5, -0.0, 0.0, 1e-9, None, 7.0], range(-(2**62), 2**62, 2**55 + 1)][seed]
    topics = [None, "", *(f"topic {n}" for n in range(groups))][: groups or 1]
    rows = [{"text": text, "score": rng.choice(scores), "topic": rng.choice(topics)} for text in texts]
    rows[0]["topic"] = "alone"
    path = tokenize(write_rows(tmp_path / "a.jsonl", rows), keep=["score", "topic"], val_ratio=0.2).path
    summary = rank(path, per="topic" if groups else ())
    for split in ("train", "val"):
        assert_ranked(path, groups and values(path, "topic", split), split)
    assert summary.findings["nulls"] == sum(row["score"] is None for row in rows)


def test_a_cut_takes_its_share_of_the_tokens_even_of_equal_scores(tokenize, texts, tmp_path, monkeypatch):
    rows = [{"text": text, "score": 3, "n": n} for n, text in enumerate(texts)]
    path = tokenize(write_rows(tmp_path / "a.jsonl", rows), keep=["score", "n"]).path
    rank(path)
    kept, lengths = select(path, "best", "score_percentile >= 70").findings["tokens"], list(map(len, stored(path)))
    assert abs(kept - 0.3 * sum(lengths)) <= max(lengths) / 2
    assert 120 < sum(chosen := values(path, "n", "best")) / len(chosen) < 180, "ties go by the text, not by the place"
    monkeypatch.setattr("shardmill.jobs.frame.shuffle.UNIT_RECORDS", 1 << 21)
    other = tokenize(write_rows(tmp_path / "b.jsonl", rows[::-1]), "other", keep="score").path
    rank(other)
    assert values(other, "score_percentile")[::-1] == values(path, "score_percentile")


def test_records_weigh_the_same(tmp_path):
    rows = write_rows(tmp_path / "a.jsonl", [{"n": n, "text": "a" * n * n} for n in (3, 1, 4, 2, 9)])
    rank(path := shardmill.records(rows, out=tmp_path / "r", keep="n", **HERE).path, "n", name="p")
    assert Records(path).attribute("p").tolist() == [50, 10, 70, 30, 90]


def test_among_a_selection_and_again_when_that_changes(web):
    select(web, "clean", "id % 2 = 0", repeats="1 + id % 3")
    rank(web, split="clean")
    select(web, "best", "score_percentile >= 50")
    for condition in ("id % 2 = 0", "id > 20"):
        select(web, "clean", condition, overwrite=True)
        assert_ranked(web, split="clean")
        ranks = values(web, "score_percentile")
        assert {n for n, value in enumerate(ranks) if value is not None} <= set(values(web, "id", "clean"))
        assert values(web, "id", "best") == [n for n, value in enumerate(ranks) if (value or 0) >= 50]
    assert rank(web, split="clean").status == "unchanged"


def test_an_overwritten_score_is_ranked_again_with_what_depends_on_it(tokenize, texts):
    path = tokenize(texts[:40]).path
    shardmill.annotate(path, map=lambda batch: {"score": list(map(len, batch["text"]))}, **HERE)
    rank(path)
    select(path, "best", "score_percentile >= 50")
    before = values(path, "score", "best")
    said = shardmill.annotate(
        path, map=lambda batch: {"score": [-len(t) for t in batch["text"]]}, overwrite=True, **HERE
    )
    assert "'score_percentile' were computed again" in str(said)
    assert_ranked(path)
    assert min(before) >= -min(values(path, "score", "best"))


def test_after_an_append_all_rows_are_ranked_again(store):
    path = store([(n, "", n) for n in range(10)])
    rank(path)
    select(path, "best", "score_percentile >= 50")
    store([(n, "", n) for n in range(10, 20)], append=True)
    with pytest.raises(DataError, match="covers only the first 10"):
        select(path, "other", "score_percentile > 1")
    with pytest.raises(DataError, match="would change the selections 'best'"):
        rank(path)
    shardmill.prune(path, "best")
    assert "old rows were ranked again" in str(rank(path))
    assert_ranked(path)


def test_a_percentile_does_not_come_along_into_another_dataset(web, tokenize, tmp_path):
    rank(web)
    assert "score_percentile" not in shardmill.info(tokenize(tmp_path / "web", "again").path).attributes


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"attribute": "lang"}, UsageError, "ranks numbers"),
        ({"attribute": "quality"}, DataError, "no attribute 'quality'"),
        ({"per": "topic"}, DataError, "no attribute 'topic'"),
        ({"signals": True}, UsageError, "a command of its own"),
        ({"name": "score"}, UsageError, "cannot be made from itself"),
        ({"split": "unscored"}, DataError, "null for all 13 documents"),
    ],
)
def test_refusals(web, options, error, message):
    select(web, "unscored", "score is null")
    before = file_hashes(web)
    with pytest.raises(error, match=message):
        rank(web, **options)
    assert file_hashes(web) == before
