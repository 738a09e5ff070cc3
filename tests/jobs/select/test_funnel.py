"""What each term of a condition removes."""

import pytest

import shardmill
from shardmill.jobs.sql.condition import Condition
from tests.helpers import HERE, stored
from tests.jobs.scored import select


@pytest.mark.parametrize(
    "terms",
    [
        ["é = 'ü and x'", "b between 1 and 2", "(c or d and e)", "case when a and b then true end", "android"],
        ["not a", "list_filter(l, lambda x: x and y) = []", '"and"'],
        ["a /* x and y */", "b -- x and y"],
        ["a and b or c"],
        ["(a and b)"],
    ],
)
def test_a_condition_is_cut_into_the_terms_that_were_written(terms):
    assert [term.text for term in Condition("\n AND ".join(terms)).terms()] == terms


@pytest.mark.parametrize("dry_run", [False, True])
def test_each_step_removes_from_what_the_earlier_ones_left(web, rows, small_stages, dry_run):
    lengths, left = list(map(len, stored(web))), list(range(90))
    terms = {
        "lang <> 'fr'": lambda n: n % 3 != 1,
        "score between 1 and 4": lambda n: 1 <= (rows[n]["score"] or 0) <= 4,
        "id < 1000": lambda n: True,
        "(length > 30 or id = 2)": lambda n: lengths[n] > 30 or n == 2,
    }
    summary = select(web, "s", " and ".join(terms), fraction=0.8, repeats="id % 4", max_tokens=900, dry_run=dry_run)
    funnel = summary.findings["funnel"]
    assert [step["step"] for step in funnel] == [*terms, "--fraction 0.8", "--repeats", "--max-tokens"]
    for step, keeps in zip(funnel, terms.values(), strict=False):
        removed, left = [n for n in left if not keeps(n)], [n for n in left if keeps(n)]
        assert (step["rows"], step["tokens"]) == (len(removed), sum(lengths[n] for n in removed))
        assert len(set(step["examples"]) & set(removed)) == min(len(removed), 3)
        assert f"{step['tokens']:,}  {step['step']}" in str(summary)
    assert [step["nulls"] for step in funnel] == [0, len([n for n in range(0, 90, 7) if n % 3 != 1]), 0, 0, 0, 0, 0]
    assert sum(step["rows"] for step in funnel) == 90 - summary.findings["distinct_rows"]


def test_a_stand_in_is_not_counted_as_removed(store):
    path = store([(0, "", 1), (0, "", 5), (0, "", 5), (1, "", 5)])
    shardmill.dedup(path, **HERE)
    funnel = select(path, "s", "not duplicate and score > 2").findings["funnel"]
    assert [step["examples"] for step in funnel] == [[2], [0]]
