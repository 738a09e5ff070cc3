"""`select --max-tokens`, against sorting in plain Python."""

from collections import Counter, defaultdict
from itertools import accumulate

import pytest

import shardmill
from shardmill import DataError, UsageError
from shardmill.commands import cli
from shardmill.loaders import Records, TarSamples
from tests.helpers import HERE, file_hashes, stored, write_rows, write_samples
from tests.jobs.scored import select, values

pytestmark = pytest.mark.usefixtures("small_stages")


def within_budget(ids, lengths, budget, group_of=lambda n: 0):
    """Of each group's rows, which come in their order, those up to the first that would pass the budget."""
    groups = defaultdict(list)
    for n in ids:
        groups[group_of(n)].append(n)
    sums = (zip(own, accumulate(lengths[n] for n in own), strict=True) for own in groups.values())
    return sorted(n for own in sums for n, total in own if total <= budget)


@pytest.mark.parametrize("budget", [150, 777, 10**9])
@pytest.mark.parametrize("per", [(), "lang", ["LANG", "score"], "id"])
def test_the_best_rows_fill_the_budget_of_each_group(web, rows, budget, per):
    lengths = list(map(len, stored(web)))
    group_of = {
        "()": lambda n: 0,
        "lang": lambda n: rows[n]["meta"]["lang"],
        "['LANG', 'score']": lambda n: (rows[n]["meta"]["lang"], rows[n]["score"]),
        "id": lambda n: n,
    }[str(per)]
    passing = [n for n in range(90) if n % 11]
    best_first = sorted(passing, key=lambda n: (rows[n]["score"] is None, -(rows[n]["score"] or 0), n * 37 % 90))
    found = select(web, "s", "id % 11 > 0", max_tokens=budget, best="score desc, id * 37 % 90 asc", per=per).findings
    assert values(web, "id", "s") == within_budget(best_first, lengths, budget, group_of)
    totals = defaultdict(int)
    for n in passing:
        totals[group_of(n)] += lengths[n]
    short = sorted((total for total in totals.values() if total < budget), reverse=True)
    assert (found["groups"], found["short_groups"]) == (len(totals), len(short))
    assert [each["has"] for each in found["short"]] == short
    assert found["rows"] + sum(found["dropped"].values()) == 90


def test_an_order_by_text_of_any_length(web, rows):
    select(web, "s", max_tokens=2000, best="repeat(lang, id % 5) desc, id asc")
    best_first = sorted(range(90), key=lambda n: (rows[n]["meta"]["lang"] * (n % 5)).encode(), reverse=True)
    assert values(web, "id", "s") == within_budget(best_first, list(map(len, stored(web))), 2000)


def test_a_budget_that_is_met_to_the_token_keeps_that_row(web):
    select(web, "s", max_tokens=sum(map(len, stored(web)[:40])), best="id asc")
    assert values(web, "id", "s") == list(range(40))


def test_the_groups_that_fall_short_are_named(web, rows):
    has = {lang: sum(map(len, stored(web)[n::3])) for n, lang in enumerate(("en", "fr", "日本"))}
    smallest = min(has, key=has.get)
    summary = select(web, "s", max_tokens=has[smallest] + 1, per="lang")
    assert summary.findings["short"] == [{"group": {"lang": smallest}, "has": has[smallest]}]
    assert f"1 of 3 groups: '{smallest}' ({has[smallest]:,})." in str(summary)
    assert f"there are only {sum(has.values()):,}" in str(select(web, "all", max_tokens=10**9))
    assert "hort of" not in str(select(web, "met", max_tokens=has[smallest], per="lang"))


def test_without_an_order_the_text_and_the_seed_decide(web, rows, tokenize, tmp_path, monkeypatch):
    def drawn(path, budget, **options):
        select(path, "s", max_tokens=budget, overwrite=True, **options)
        return set(values(path, "id", "s"))

    small, large, lengths = drawn(web, 1000), drawn(web, 2500), list(map(len, stored(web)))
    assert small < large
    assert 2500 - max(lengths) < sum(lengths[n] for n in large) <= 2500
    assert 30 < sum(large) / len(large) < 60, "not the first rows"
    assert drawn(web, 2500, seed=1) != large
    tied = drawn(web, 2500, best="score desc")
    monkeypatch.setattr("shardmill.jobs.frame.shuffle.UNIT_RECORDS", 1 << 21)
    other = tokenize(write_rows(tmp_path / "reversed.jsonl", rows[::-1]), keep=["id", "score"]).path
    assert drawn(other, 2500) == large
    assert drawn(other, 2500, best="score desc") == tied


@pytest.fixture
def sites(tokenize, rows, tmp_path):
    """Row n is of the site n % 9, which decides its split."""
    rows = write_rows(tmp_path / "sites.jsonl", [row | {"site": row["id"] % 9} for row in rows])
    return tokenize(rows, keep=["id", "site"], split_by="site").path


@pytest.mark.parametrize("seed", range(3))
def test_a_drawn_budget_divides_no_rows_that_belong_together(sites, seed, monkeypatch):
    monkeypatch.setattr("shardmill.jobs.frame.shuffle.UNIT_RECORDS", 14)  # so that a site spans partitions
    lengths = list(map(len, stored(sites)))
    tokens = select(sites, "held", max_tokens=sum(lengths) // 2, seed=seed).findings["tokens"]
    assert set(Counter(values(sites, "site", "held")).values()) == {10}
    assert 0 <= sum(lengths) // 2 - tokens < max(sum(lengths[site::9]) for site in range(9))


def test_within_a_site_the_seed_still_draws_and_so_does_a_fraction_of_a_repeat(sites):
    for seed in range(2):
        select(sites, f"s{seed}", max_tokens=150, per="site", seed=seed)
    first, second = (values(sites, "id", f"s{seed}") for seed in range(2))
    assert first != second
    assert 30 < sum(first) / len(first) < 60
    select(sites, "many", repeats=1.5)
    assert all(10 < count < 20 for count in Counter(values(sites, "site", "many")).values())


def test_nan_is_not_the_best_and_groups_that_get_nothing_are_counted(web):
    select(web, "s", max_tokens=300, best="case when id < 80 then 'nan'::double else id end desc")
    assert min(values(web, "id", "s")) >= 80
    found = select(web, "each", max_tokens=30, per="id").findings
    assert found["empty_groups"] == sum(len(ids) > 30 for ids in stored(web))


def test_a_budget_counts_copies(web):
    select(web, "s", repeats="id % 4", max_tokens=3000, best="id desc")
    weights = [len(ids) * (n % 4) for n, ids in enumerate(stored(web))]
    wanted = within_budget(range(89, -1, -1), weights, 3000)
    assert sorted(values(web, "id", "s")) == [n for n in wanted for _ in range(n % 4)]


def test_records_and_samples_are_counted(rows, tmp_path):
    path = shardmill.records(write_rows(tmp_path / "a.jsonl", rows), out=tmp_path / "r", keep="meta.lang", **HERE).path
    select(path, "s", max_tokens=7, per="lang")
    assert sorted(row["meta"]["lang"] for row in Records(path, split="s")) == ["en"] * 7 + ["fr"] * 7 + ["日本"] * 7
    tars = [write_samples(tmp_path / f"{n}.tar", range(10 * n, 10 * n + size)) for n, size in enumerate((9, 2))]
    path = shardmill.index(tars, out=tmp_path / "index", **HERE).path
    assert "of 3 samples are 1 of 2 groups" in str(select(path, "s", max_tokens=3, per="source"))
    assert [sample["__key__"][1] for sample in TarSamples(path, split="s")] == list("00011")


def test_a_dry_run_counts_the_same_and_writes_nothing(web):
    before, options = file_hashes(web), {"max_tokens": 500, "per": "lang", "best": "score desc", "repeats": "1.5"}
    planned = select(web, "s", dry_run=True, **options)
    assert file_hashes(web) == before
    assert planned.findings == select(web, "s", **options).findings


def test_better_rows_of_an_append_displace_old_ones_only_under_overwrite(store):
    path = store([(n, "", 2) for n in range(10, 14)])
    options = {"max_tokens": sum(map(len, stored(path))), "best": "score desc"}
    select(path, "s", **options)
    store([(20, "", 1)], append=True)
    assert "no longer load" not in str(select(path, "s", **options))
    store([(21, "", 5)], append=True)
    with pytest.raises(DataError, match="may only grow"):
        select(path, "s", **options)
    select(path, "s", overwrite=True, **options)
    assert values(path, "score", "s")[-1] == 5


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"best": "score desc"}, UsageError, "go with --max-tokens"),
        ({"per": "lang"}, UsageError, "go with --max-tokens"),
        ({"max_tokens": 0}, UsageError, "whole number above 0"),
        ({"max_tokens": 2.5}, UsageError, "whole number above 0"),
        ({"max_tokens": 9, "best": "id desc, score"}, UsageError, "Write 'score desc' to take the highest first"),
        ({"max_tokens": 9, "best": "random() desc"}, UsageError, "--best takes an order"),
        ({"max_tokens": 9, "best": "lang + 1 desc"}, UsageError, "--best 'lang \\+ 1 desc' fails"),
        ({"max_tokens": 9, "per": "topic"}, DataError, "no attribute 'topic'"),
        ({"max_tokens": 1}, DataError, "90 over --max-tokens"),
        ({"max_tokens": 9, "where": "id < 0", "per": "lang"}, DataError, "would have 0 of 90"),
    ],
)
def test_refusals(web, options, error, message):
    before = file_hashes(web)
    with pytest.raises(error, match=message):
        select(web, "s", **options)
    assert file_hashes(web) == before


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("10B", 10**10),
        ("2.5m", 2_500_000),
        ("1e9", 10**9),
        ("1_000", 1000),
        ("1.0001k", None),
        ("nan", None),
        ("", None),
    ],
)
def test_a_budget_may_be_written_short(text, count):
    words = ["web", "--name", "s", "--max-tokens", text]
    if count:
        assert cli.commands["select"].make_context("select", words).params["max_tokens"] == count
    else:
        with pytest.raises(Exception, match="no whole number"):
            cli.commands["select"].make_context("select", words)
