"""What today's jobs do with the marks and selections that version 2 stored.

`chain` has 40 texts numbered `n`. `top` is `rank >= 10`, `half` a fraction of `top`, and `third` a fraction of `train`.
`even` is `tier = 0`, and is stale: `tier` was `n % 2`, and then became `n // 20`.
"""

import shutil

import pytest

import shardmill
from shardmill import DataError
from shardmill.loaders import ResumableLoader, TokenWindows
from tests.helpers import HERE, ROOT, file_hashes, write_rows
from tests.jobs.scored import select, values


@pytest.fixture
def stored(tmp_path):
    return lambda name: shutil.copytree(ROOT / "tests/stored/v2" / name, tmp_path / name)


def append(path, rows, keep):
    file, tokenizer = write_rows(path.parent / "more.jsonl", rows), shardmill.info(path).tokenizer["folder"]
    shardmill.tokenize(file, tokenizer=tokenizer, out=path, val_ratio=0, keep=keep, append=True, **HERE)


def annotate(path, name, value_of, **options):
    file = write_rows(path.parent / f"{name}.jsonl", [{"n": n, name: value_of(n)} for n in range(40)])
    return shardmill.annotate(path, from_=file, on="n", keep=name, **options, **HERE)


def test_repeating_a_command_notices_that_its_marks_are_from_the_faulty_method(stored, tmp_path):
    path, items = stored("chosen"), write_rows(tmp_path / "tests.jsonl", [{"q": "mill turns all night long"}])
    before = file_hashes(path)
    for command in (shardmill.dedup, lambda *a, **options: shardmill.decontaminate(*a, against=items, **options)):
        with pytest.raises(DataError, match="faulty method of an earlier release.* --overwrite"):
            command(path, **HERE)
    assert file_hashes(path) == before

    state = ResumableLoader(TokenWindows(path, 2, "clean"), 1).state_dict()
    shardmill.dedup(path, overwrite=True, **HERE)
    shardmill.decontaminate(path, against=items, overwrite=True, **HERE)
    assert values(path, "copies") == [2, 2, 1, 1]
    assert values(path, "contaminated") == [False, False, True, False]
    assert "faulty" not in str(shardmill.info(path))
    ResumableLoader(TokenWindows(path, 2, "clean"), 1).load_state_dict(state)
    assert shardmill.dedup(path, **HERE).status == "unchanged"


def test_the_old_signatures_are_not_used_again(stored):
    path = stored("chosen")
    append(path, [{"text": "WHEAT AND RYE", "score": 1.0, "lang": "en"}], ["score", "lang"])
    shardmill.dedup(path, overwrite=True, **HERE)
    assert values(path, "duplicate") == [False, True, False, False, True]


def test_a_selection_on_old_marks_has_stand_ins_and_says_where_the_marks_are_from(stored):
    path = stored("chosen")
    summary = select(path, "unscored", "score is null and not duplicate")
    assert values(path, "lang", "unscored") == ["en"]
    assert summary.findings["stand_ins"] == 1
    assert "faulty method" in str(summary)


def test_repeating_an_old_selection_changes_nothing(stored):
    path = stored("chain")
    before = file_hashes(path)
    assert select(path, "top", "rank >= 10").status == "unchanged"
    assert select(path, "half", split="top", fraction=0.5).status == "unchanged"
    assert file_hashes(path) == before


def test_an_old_fraction_grows_by_its_own_rule_until_it_is_overwritten(stored):
    path = stored("chain")
    before = values(path, "n", "third")
    append(path, [{"text": f"sack {n}", "n": n} for n in range(40, 80)], "n")
    select(path, "third", fraction=0.3, seed=2)
    grown = values(path, "n", "third")
    assert [n for n in grown if n < 40] == before
    assert len(grown) > len(before)
    select(path, "new", fraction=0.3, seed=2)
    select(path, "third", fraction=0.3, seed=2, overwrite=True)
    assert values(path, "n", "third") == values(path, "n", "new") != grown


def test_an_old_chain_is_made_again_from_its_description(stored):
    path = stored("chain")
    half = values(path, "n", "half")
    summary = annotate(path, "rank", lambda n: n - 10, overwrite=True)
    assert values(path, "n", "top") == list(range(20, 40))
    assert values(path, "n", "half") == [n for n in half if n >= 20]
    assert "The selections 'top' (from 30 to 20 rows), 'half'" in str(summary)


def test_a_selection_that_version_2_left_stale_opens_but_nothing_is_built_on_it(stored):
    path = stored("chain")
    assert values(path, "n", "even") == list(range(0, 40, 2))
    for options in ({"split": "even", "fraction": 0.5}, {"where": "not even"}):
        with pytest.raises(DataError, match="'even' .* is stale: it was made before 'tier' changed"):
            select(path, "next", **options)
    with pytest.raises(DataError, match="may only grow"):
        select(path, "even", "tier = 0")
    select(path, "even", "tier = 0", overwrite=True)
    select(path, "next", "not even")
    assert values(path, "n", "next") == list(range(20, 40))
