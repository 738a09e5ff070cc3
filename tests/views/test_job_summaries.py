"""A job's summary says what that job did. The fields, and the text of `info`, keep the whole dataset."""

import dataclasses
import json

import pytest

import shardmill
from tests.helpers import HERE, picture, write_bank, write_rows, write_texts


def body(summary):
    """The labelled lines, with single spaces."""
    return [" ".join(line.split()) for line in str(summary).splitlines() if line.startswith("  ")]


def labels(summary):
    return [" ".join(line.split()[:2]) for line in body(summary)]


def test_an_append_counts_its_own_rows_drops_and_losses_beside_the_total(tokenize, tmp_path):
    old = write_rows(tmp_path / "old.jsonl", [{"text": "\x01"}, {"text": ""}, *[{"no": "text"}] * 6])
    new = write_rows(tmp_path / "new.jsonl", [{"no": "text"}, {"text": "\x01\x01"}, {"text": "\x01\x01\x01"}])
    first = body(tokenize(old, skip_errors=True))
    assert "ledger 8 read = 1 written + 1 dropped (blank) + 6 dropped (error)" in first
    assert first[-1] == "lost 1 more: see `shardmill info --losses`"

    summary = tokenize(new, append=True, skip_errors=True)
    *lines, loss = (line for line in body(summary) if not line.startswith(("val", "engine")))
    assert lines == [
        "train 2 documents, 7 tokens added; now 3 documents, 9 tokens",
        "ledger 3 read = 2 written + 1 dropped (error)",
    ]
    assert loss.startswith(f"lost {new}, line 1")
    facts = json.loads(json.dumps(dataclasses.asdict(summary)))
    assert facts["splits"]["train"] == {"rows": 3, "tokens": 9}
    assert facts["ledger"]["dropped"] == {"blank": 1, "error": 7}
    assert facts["changes"]["splits"]["train"] == {"rows": 2, "tokens": 7}


def test_a_repetition_says_only_that_and_an_overwrite_counts_every_row(tokenize, tmp_path):
    source = write_texts(tmp_path / "a.jsonl", ["a", "b"])
    first = tokenize(source)
    assert str(tokenize(source)).splitlines()[1:] == ["Nothing to do. This command has already been run."]
    assert body(tokenize(source, overwrite=True)) == body(first)


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_job_that_attaches_names_its_own_attachments_alone(tokenize, tmp_path, overwrite):
    rows = [{"text": f"row {n}", "id": n, "a": n, "b": n} for n in range(4)]
    path = tokenize(source := write_rows(tmp_path / "a.jsonl", rows), keep="id").path
    funnel = "documents tokens", "0 0"
    jobs = {
        ("attribute a:", "attribute b:"): (shardmill.annotate, {"from_": source, "on": "id", "keep": ["a", "b"]}),
        ("selection low:", *funnel): (shardmill.select, {"name": "low", "where": "a < 9"}),
        ("selection all:", *funnel): (shardmill.select, {"name": "all", "where": "b < 9"}),
    }
    if overwrite:
        for job, options in jobs.values():
            job(path, **options, **HERE)
    for expected, (job, options) in jobs.items():
        assert tuple(labels(summary := job(path, **options, overwrite=overwrite, **HERE))) == expected
    assert summary.attributes.keys() == {"id", "a", "b"}
    assert {"attribute id:", "attribute a:", "selection low:", "train 4"} <= set(labels(shardmill.info(path)))
    assert body(shardmill.prune(path, "all", quiet=True)) == []


def test_a_bank_is_given_without_the_index_or_the_other_banks(index_of, tmp_path):
    index, file = index_of([(f"00{n}.jpg", picture()) for n in range(3)]), write_bank(tmp_path / "b.pt", [0, 1, 7])
    shardmill.bank(index, file, name="first", **HERE)
    assert body(shardmill.bank(index, file, name="second", **HERE)) == [
        "bank second: 3 x 4 float16; 1 samples without a vector; 1 vectors without a sample"
    ]
