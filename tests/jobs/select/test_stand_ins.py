"""Removing duplicates never removes a text, `--prefer` chooses the copy that is kept, and `copies` counts them."""

import random
import shutil
from collections import Counter

import pytest

import shardmill
from shardmill import DataError, UsageError
from tests.helpers import HERE, file_hashes, write_rows
from tests.jobs.scored import select, text_of, values
from tests.jobs.text.oracle import marks

pytestmark = pytest.mark.usefixtures("small_stages")
GOOD = "score >= 3 and not duplicate"


def random_rows(seed, count=120):
    rng = random.Random(seed)
    return [
        (rng.randrange(count // 3), rng.choice(["", " more", " and more"]), rng.randint(0, 5)) for _ in range(count)
    ]


def pairs(path, split):
    return list(zip(values(path, "n", split), values(path, "score", split), strict=True))


def test_a_text_whose_kept_copy_scores_low_is_kept_by_its_first_good_copy(store):
    path = store([(0, "", 1), (0, "", 5), (0, "", 4), (1, "", 3), (1, "", 5), (2, "", 1), (2, "", 2)])
    shardmill.dedup(path, **HERE)
    before, planned = file_hashes(path), select(path, "good", GOOD, dry_run=True)
    assert file_hashes(path) == before
    summary = select(path, "good", GOOD)
    assert pairs(path, "good") == [(0, 5), (1, 3)]
    assert summary.findings == planned.findings
    assert summary.findings["stand_ins"] == 1
    assert "Of those, 1 are marked, and stand in" in str(summary)
    select(path, "marked", "duplicate")
    assert values(path, "score", "marked") == [5, 4, 5, 2]


@pytest.mark.parametrize("seed", range(2))
def test_a_selection_has_the_first_passing_copy_of_every_text_also_after_appends(store, seed):
    rows, grown = random_rows(seed), []
    for part in (rows[:50], rows[50:90], rows[90:]):
        path = store(part, append=True)
        shardmill.dedup(path, **HERE)
        select(path, "good", GOOD)
        assert pairs(path, "good")[: len(grown)] == grown
        grown = pairs(path, "good")
    first_good = {}
    for number, _, score in rows:
        if score >= 3:
            first_good.setdefault(number, score)
    sizes = Counter(number for number, _, _ in rows)
    assert grown == list(first_good.items())
    assert values(path, "copies") == [sizes[number] for number, _, _ in rows]


@pytest.mark.parametrize("exact", [False, True])
def test_prefer_keeps_the_best_copy_and_the_next_best_stands_in(store, exact):
    rows = [
        (number, "" if exact else ending, None if score == 0 else score) for number, ending, score in random_rows(0)
    ]
    path = store(rows)
    shardmill.dedup(path, prefer="score desc", exact=exact, **HERE)
    for name, most in (("best", 5), ("modest", 3)):
        select(path, name, f"coalesce(score, 0) <= {most} and not duplicate")
        expected = {}
        for number, _, score in rows:
            if (score or 0) <= most:
                expected[number] = max(expected.get(number, 0), score or 0)
        assert sorted((number, score or 0) for number, score in pairs(path, name)) == sorted(expected.items())
    assert all((rows[row][2] or 0, -row) < (rows[kept][2] or 0, -kept) for row, kept in marks(path).items())


def test_prefer_orders_by_text_and_several_terms_across_datasets(tokenize, tmp_path):
    def dataset(name, rows):
        source = write_rows(
            tmp_path / f"{name}.jsonl", [{"text": "rye", "day": day, "score": score} for day, score in rows]
        )
        return tokenize(source, name, keep=["day", "score"]).path

    first = dataset("a", [("2024-01-09", 9), (None, 9), ("2024-01-10", 3)])
    second = dataset("b", [("2024-01-10", 2.5), ("2024-01-10", 3.5), ("2024-01", 9)])
    for prefer, kept in (("day desc, score desc", 4), ("day desc, score", 3), ("day nulls first", 1), ("-len(day)", 0)):
        shardmill.dedup([first, second], prefer=prefer, overwrite=True, **HERE)
        assert values(first, "duplicate") + values(second, "duplicate") == [row != kept for row in range(6)]


@pytest.mark.parametrize(
    ("prefer", "error", "message"),
    [
        ("scor desc", DataError, "no attribute 'scor'"),
        ("score desc limit 1", UsageError, "takes an order of attributes"),
        ("1", UsageError, "takes an order of attributes"),
        ("score downwards", UsageError, "is no valid SQL"),
        ("score + random()", UsageError, "--prefer must give the same answer"),
        ("lower(score)", UsageError, "--prefer 'lower.score.' fails"),
        ("repeat('a', 300 * score)", DataError, "over 256 bytes"),
    ],
)
def test_a_bad_order_is_refused(store, prefer, error, message):
    path = store([(0, "", 1)])
    with pytest.raises(error, match=message):
        shardmill.dedup(path, prefer=prefer, **HERE)
    assert "duplicate" not in shardmill.info(path).attributes


def test_no_training_row_stands_in_for_a_validation_row_or_the_other_way(store):
    path = store([(n, f" {k}", k) for n in range(30) for k in range(6)], val_ratio=0.15)
    shardmill.dedup(path, prefer="score desc", **HERE)
    store([(n, " late", 4) for n in range(30)], val_ratio=0.15, append=True)
    shardmill.dedup(path, prefer="score desc", **HERE)
    held_out = {
        n
        for n, is_marked in zip(values(path, "n", "val"), values(path, "duplicate", "val"), strict=True)
        if not is_marked
    }
    select(path, "good", "score in (3, 4) and not duplicate")
    select(path, "fair", "score in (3, 4) and not duplicate", split="val")
    assert sorted(values(path, "n", "good")) == sorted(set(range(30)) - held_out)
    assert 10 < len(held_out) < 25
    assert set(values(path, "n", "fair")) <= held_out


@pytest.mark.parametrize(
    "options", [{"where": "not duplicate and not held"}, {"where": "not duplicate", "split": "pool"}]
)
def test_no_row_stands_in_for_a_group_that_is_held_out_by_a_selection(store, options):
    path = store(random_rows(0))
    shardmill.dedup(path, **HERE)
    select(path, "held", GOOD, fraction=0.4)
    select(path, "pool", "not held")
    select(path, "rest", **options | {"where": f"score >= 3 and {options['where']}"})
    select(path, "good", GOOD)
    held, rest, good = (values(path, "n", name) for name in ("held", "rest", "good"))
    assert sorted(held + rest) == sorted(good)
    assert len(held) > 5


def test_two_sets_of_marks_that_keep_different_copies_still_leave_one(store):
    rows = random_rows(1)
    path = store(rows)
    shardmill.dedup(path, name="first", **HERE)
    shardmill.dedup(path, name="best", prefer="score desc", **HERE)
    select(path, "good", 'not "first" and not best and score > 0')
    assert sorted(values(path, "n", "good")) == sorted({number for number, _, score in rows if score})


def test_the_same_selection_on_two_datasets_keeps_each_text_once(store, tokenize, tmp_path):
    rows = random_rows(2)
    paths = [store(rows[:60], "a"), store(rows[60:], "b")]
    for prefer in (None, "score"):
        shardmill.dedup(paths, prefer=prefer, overwrite=True, **HERE)
        for path in paths:
            select(path, "good", GOOD)
        found = [number for path in paths for number in values(path, "n", "good")]
        assert set(found) == {number for number, _, score in rows if score >= 3}
        assert prefer or len(found) == len(set(found))

    unscored = tokenize([text_of(rows[0][0])], "unscored").path
    shardmill.dedup([unscored, paths[0]], name="in_books", **HERE)
    select(paths[0], "new", "score >= 0 and not in_books")
    assert set(values(paths[0], "n", "new")) == {number for number, _, _ in rows[:60]} - {rows[0][0]}


def test_marks_that_rely_on_a_dataset_that_is_gone_or_replaced_are_refused(store, tmp_path):
    first, second = store([(n, "", 5) for n in range(50)], "a"), store([(n, "", 5) for n in range(60)], "b")
    shardmill.dedup([first, second], **HERE)
    shutil.move(second, tmp_path / "moved")
    assert select(first, "good", GOOD).findings["rows"] == 50, "it relies on no row of the other"
    second = tmp_path / "moved"
    shutil.rmtree(first)
    with pytest.raises(DataError, match=f"marked as duplicate because {first} held their text.* is not a shardmill"):
        select(second, "good", GOOD)
    store([(99, "", 5)], "a")
    with pytest.raises(DataError, match=f"{first} holds other rows now"):
        select(second, "good", GOOD)
    assert select(second, "all", "score > 0").findings["rows"] == 60
    shardmill.dedup(second, overwrite=True, **HERE)
    assert select(second, "good", GOOD).findings["rows"] == 60


def test_what_a_selection_that_is_kept_out_does_to_the_groups_is_counted(store):
    path = store([(0, "", 1), (0, " a", 5), (1, "", 5), (1, " a", 1), (2, "", 5)])
    shardmill.dedup(path, **HERE)
    select(path, "low", "score < 3")
    said = str(select(path, "rest", "not low and not duplicate"))
    assert values(path, "n", "rest") == [1, 2]
    assert "1 texts get no stand-in, since they have a copy in 'low'" in said
    assert "1 of the rows that pass have a duplicate in 'low'" in said
    assert "'low'" not in " ".join(select(path, "good", "score >= 3 and not duplicate").remarks)


def test_stand_ins_that_another_dataset_has_made_stale_are_named_and_not_built_on(store, tmp_path):
    def rank(path, ranks):
        rows = write_rows(tmp_path / f"{ranks}.jsonl", [{"score": n, "rank": rank} for n, rank in enumerate(ranks)])
        return shardmill.annotate(path, from_=rows, on="score", keep="rank", overwrite=True, **HERE)

    first, second = store([(0, "", 0)], "a"), store([(0, " b", 1), (1, "", 1)], "b")
    shardmill.dedup([first, second], **HERE)
    rank(first, [5, 5]), rank(second, [5, 5])
    select(second, "clean", "rank >= 3 and not duplicate")
    assert values(second, "n", "clean") == [1]
    assert f"The selection 'clean' of {second} depends on 'rank'" in str(rank(first, [1, 5]))
    assert shardmill.info(second).selections["clean"]["changed_since"] == [f"rank of {first}"]
    with pytest.raises(DataError, match="'clean' .* is stale"):
        select(second, "next", split="clean", fraction=0.99)
    select(second, "clean", "rank >= 3 and not duplicate", overwrite=True)
    assert values(second, "n", "clean") == [0, 1]
    assert not shardmill.info(second).selections["clean"]["changed_since"]
