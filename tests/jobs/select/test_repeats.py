"""`select --repeats`, and all that reads such a selection."""

import json
import random
from collections import Counter, defaultdict
from itertools import accumulate, chain, pairwise

import numpy as np
import pytest
from torch.utils.data import ConcatDataset, Subset

import shardmill
from shardmill import DataError, UsageError
from shardmill.formats.dataset import Dataset
from shardmill.formats.rows.splits import Split
from shardmill.loaders import (
    Packed,
    Records,
    ResumableLoader,
    Schedule,
    SftExamples,
    TarImages,
    TarSamples,
    TokenDocuments,
    TokenWindows,
)
from shardmill.storage.remote import filesystem
from tests.helpers import (
    HERE,
    file_hashes,
    make_texts,
    number_of,
    resign,
    stored,
    write_bank,
    write_rows,
    write_samples,
)
from tests.jobs.scored import select, values

COPIES = [n % 5 if n % 2 else 0 for n in range(90)]


@pytest.fixture
def many(web, small_stages):
    select(web, "many", repeats="case when id % 2 = 1 then id % 5 else 0 end")
    return values(web, "id", "many")


@pytest.fixture(scope="module")
def large(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("repeats")
    rows = [{"text": text, "n": n} for n, text in enumerate(make_texts(6000, random.Random(0)))]
    inputs = write_rows(folder / "a.jsonl", rows)
    return shardmill.tokenize(inputs, tokenizer=tiny, out=folder / "set", keep="n", val_ratio=0, **HERE).path


def test_each_row_has_its_copies_and_no_token_is_copied(web, many):
    assert Counter(many) == {n: count for n, count in enumerate(COPIES) if count}
    split = Split(dataset := Dataset.open(web), "many")
    assert [split.number_of(row) for row in range(90)] == [many.index(n) if COPIES[n] else None for n in range(90)]
    assert [split.rows_before(row) for row in range(91)] == [sum(COPIES[:row]) for row in range(91)]
    assert split.extent == 90
    for start, stop in ((0, 90), (13, 31), (89, 90), (5, 5)):
        assert split.repeats(start, stop).tolist() == COPIES[start:stop]
    assert all("ids" not in table.columns for table in dataset.manifest.selections["many"].tables())
    assert "all is whole" in shardmill.verify(web, quiet=True)


def test_a_fraction_is_the_chance_of_one_more_copy(large):
    def copies(repeats, **options):
        select(large, "s", repeats=repeats, overwrite=True, **options)
        return np.bincount(values(large, "n", "s"), minlength=6000)

    some, more = copies("0.25"), copies(2.75)
    assert (set(some), set(more)) == ({0, 1}, {2, 3})
    assert (some.mean(), more.mean()) == pytest.approx((0.25, 2.75), abs=0.02)
    assert (copies("0.25", seed=1) != some).any()
    assert copies("0.5", fraction=0.5).mean() == pytest.approx(0.25, abs=0.02), "the two draws are independent"


@pytest.mark.parametrize(
    "repeats",
    ["case when n = 5999 then 7 else 1 end", "case when n < 3 or n > 5996 then 8 else 1 end", "n / 1000", "4", "n % 7"],
)
def test_copies_lie_about_a_pass_apart_and_share_no_pack(large, repeats):
    summary = select(large, "s", repeats=repeats, overwrite=True)
    documents, places = TokenDocuments(large, "s"), defaultdict(list)
    ids, lengths = documents.attribute("n"), documents.lengths.tolist()
    for n, stop, length in zip(ids.tolist(), accumulate(lengths), lengths, strict=True):
        places[n].append((stop - length, stop))
    closest = min(later[0] - earlier[1] for own in places.values() for earlier, later in pairwise(own))
    assert closest > 0.8 * sum(lengths) / max(map(len, places.values()))
    assert f"at least {closest:,} tokens apart" in str(summary)
    for in_stretches in (False, True):
        packs = Packed(documents, 1024, in_stretches=in_stretches)
        members = [packs.members(index) for index in range(len(packs))]
        assert all(len(set(ids[own])) == len(own) for own in members)
        assert sorted(chain(*members)) == list(range(len(documents)))
        assert packs.fill > 0.97


def test_the_layout_does_not_depend_on_the_units(web, many, monkeypatch):
    before = shardmill.info(web).selections["many"]
    monkeypatch.setattr("shardmill.jobs.frame.shuffle.UNIT_RECORDS", 1 << 21)
    shardmill.prune(web, "many")
    select(web, "many", repeats="case when id % 2 = 1 then id % 5 else 0 end")
    assert shardmill.info(web).selections["many"] == before


@pytest.mark.parametrize("place", ["disk", "bucket"])
def test_documents_and_windows(web, many, place, request, tmp_path, monkeypatch):
    documents = [stored(web)[n] for n in many]
    if place == "bucket":
        monkeypatch.setenv("SHARDMILL_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("SHARDMILL_CACHE_BYTES", "8000000")
        url = request.getfixturevalue("s3").url
        filesystem(url).put(f"{web}/", web := url, recursive=True)
    assert [ids.tolist() for ids in TokenDocuments(web, "many")] == documents
    windows, stream = TokenWindows(web, 99, "many"), list(chain(*documents))
    wanted = [stream[at : at + 100] for at in range(0, len(stream) - 99, 100)]
    assert sorted(batch[0].tolist() for batch in ResumableLoader(windows, 1)) == sorted(wanted)


def test_exports_have_the_copies(web, many, rows, tmp_path):
    shardmill.export(web, format="npy", split="many", out=tmp_path / "flat", **HERE)
    assert np.load(tmp_path / "flat/train.npy").tolist() == list(chain(*(stored(web)[n] for n in many)))
    [file] = [
        name
        for name in shardmill.export(web, format="jsonl", text=True, split="many", out=tmp_path / "text", **HERE).files
        if name.endswith(".jsonl")
    ]
    with open(file) as lines:
        assert [(row["id"], row["text"]) for row in map(json.loads, lines)] == [(n, rows[n]["text"]) for n in many]


def test_examples_and_records_are_packed_apart(tiny, tmp_path):
    rows = [
        {"prompt": f"{n:02}", "completion": "wheat " * (n % 3 + 1), "input_ids": [n] * 4, "n": n} for n in range(30)
    ]
    inputs = write_rows(tmp_path / "a.jsonl", rows)
    shardmill.sft(inputs, tokenizer=tiny, max_length=64, val_ratio=0, keep="n", out=tmp_path / "sft", **HERE)
    shardmill.records([inputs], map=lambda row: row | {"length": 4}, keep="n", out=tmp_path / "records", **HERE)
    for kind, path in ((SftExamples, tmp_path / "sft"), (Records, tmp_path / "records")):
        select(path, "many", repeats="1 + n % 4")
        ids = (dataset := kind(path, split="many")).attribute("n")
        assert Counter(ids.tolist()) == {n: 1 + n % 4 for n in range(30)}
        for wrapped in (dataset, ConcatDataset([Subset(dataset, range(40)), Subset(dataset, range(40, len(ids)))])):
            packs = Packed(wrapped, 128)
            assert all(len(set(ids[own])) == len(own) for own in map(packs.members, range(len(packs))))


def test_samples_and_images(tmp_path):
    tars = [write_samples(tmp_path / f"{n}.tar", range(6 * n, 6 * n + 6)) for n in range(2)]
    path = shardmill.index(tars, out=tmp_path / "index", **HERE).path
    shardmill.bank(path, write_bank(tmp_path / "b.pt", range(1, 12)), name="b", **HERE)
    select(path, "many", repeats="case when source like '%0.tar' then 3 else 1 end")
    wanted = Counter({n: 3 if n < 6 else 1 for n in range(1, 12)})
    images = TarImages(path, split="many", banks=["b"], missing="drop")
    assert Counter(number_of(image) for image, _ in images) == wanted
    assert [number_of(image) for image, _ in images] == [images.targets["b"][row][0] for _, row in images]
    samples = TarSamples(path, split="many", banks=["b"], missing="drop")
    assert [samples[f"{n:03}"]["txt"] for n in wanted] == [b"caption %d" % n for n in wanted]
    with pytest.raises(KeyError, match="dropped"):
        samples["000"]
    assert "key '004'" in shardmill.show(path, key="004", split="many")


def test_max_epochs_and_trace_know_of_the_copies(web, many):
    documents = TokenDocuments(web, "many")
    with pytest.raises(UsageError, match="could serve a row 4 times"):
        Schedule({"a": documents}, [(len(documents), {"a": 1})], max_epochs=3)
    loader = ResumableLoader(Schedule({"a": documents}, [(len(documents), {"a": 1})], max_epochs=4), len(documents))
    traced = [row for sample in loader.trace(0) for row in sample.rows]
    assert sorted(row.row for row in traced) == sorted(many)
    assert all(row.copies == COPIES[row.row] and ("copies" in str(row)) == (row.copies > 1) for row in traced)


def test_a_selection_among_it_keeps_the_copies_and_its_name_is_just_true(web, many):
    select(web, "later", "id > 40", split="many")
    assert sorted(values(web, "id", "later")) == sorted(n for n in many if n > 40)
    select(web, "doubled", split="many", repeats=2)
    assert sorted(values(web, "id", "doubled")) == sorted(many * 2)
    select(web, "once", "many")
    assert values(web, "id", "once") == sorted(set(many))


def test_annotate_sees_each_of_its_rows_once(web, many, rows):
    shardmill.annotate(web, map=lambda batch: {"size": list(map(len, batch["text"]))}, split="many", **HERE)
    assert values(web, "size") == [len(row["text"]) if COPIES[n] else None for n, row in enumerate(rows)]


def test_it_grows_with_an_append_and_other_copies_need_overwrite(store):
    path = store([(n, "", 1) for n in range(5)])
    shardmill.dedup(path, **HERE)
    select(path, "s", "not duplicate", repeats="score * copies")
    store([(5, "", 3)], append=True)
    shardmill.dedup(path, **HERE)
    assert "has grown" in str(select(path, "s", "not duplicate", repeats="score * copies"))
    assert sorted(values(path, "n", "s")) == [0, 1, 2, 3, 4, 5, 5, 5]
    store([(0, "", 1)], append=True)
    with pytest.raises(DataError, match="would change the selections 's'"):
        shardmill.dedup(path, **HERE)


@pytest.mark.parametrize(
    ("repeats", "message"),
    [
        ("case when id = 40 then -1 else 1 end", r"gives -1 for train document 40, from .*web.jsonl, line 41\."),
        ("score", r"gives null for train document 0, from .*web.jsonl, line 1\. .*coalesce"),
        ("'nan'::double", "gives null for train document 0"),
        ("case when id = 89 then 1e9 else 1 end", r"gives 1000000000 for train document 89, .* from 0 to 100 copies"),
        ("'inf'::double", "gives inf"),
        ("lang", "--repeats 'lang' fails"),
        ("1) from (select 1", "no valid SQL"),
        ("random()", "the same answer"),
        ("0", "90 with no copy under --repeats"),
    ],
)
def test_a_wrong_number_is_refused(web, repeats, message):
    before = file_hashes(web)
    with pytest.raises((DataError, UsageError), match=message):
        select(web, "s", repeats=repeats)
    assert file_hashes(web) == before


def test_a_row_that_the_condition_drops_needs_no_number(web):
    select(web, "s", "score > 0", repeats="ceil(sqrt(score - 0.5)) + 1")
    assert 0 not in values(web, "id", "s")


@pytest.mark.parametrize("damage", ["passes", "copies"])
def test_verify_refuses_passes_that_do_not_fit(web, many, tmp_path, damage):
    select(web, "other", "many", repeats=2)

    def change(body):
        own, other = (body["selections"][name]["repetition"] for name in ("many", "other"))
        own[damage] = other["copies"] if damage == "copies" else [sum(own["passes"])]

    resign(tmp_path / "web/manifest.json", change)
    with pytest.raises(DataError, match="does not list rows of train"):
        shardmill.verify(web, quiet=True)


def test_a_selection_in_the_repeats_does_not_change_the_fraction(web):
    select(web, "early", "id < 30")
    select(web, "plain", fraction=0.5)
    select(web, "many", fraction=0.5, repeats="1 + early::int")
    assert sorted(set(values(web, "id", "many"))) == values(web, "id", "plain")


def test_a_row_without_a_copy_gets_a_stand_in(store):
    shardmill.dedup(path := store([(0, "", 0), (0, "", 2), (1, "", 1), (1, "", 3)]), **HERE)
    select(path, "s", "not duplicate", repeats="score")
    assert sorted(values(path, "score", "s")) == [1, 2, 2]


@pytest.mark.parametrize(
    "rule",
    [
        {"where": "not duplicate and score_percentile > 0"},
        {"where": "not duplicate and twice > 0"},
        {"where": "not duplicate", "repeats": "case when held then 0 else 1 end"},
    ],
)
def test_a_held_out_text_does_not_come_back_through_a_rank_or_a_repeat(store, rule):
    shardmill.dedup(path := store([(0, "", 1), (0, "", 2), (1, "", 3)]), **HERE)
    select(path, "held", "score = 1")
    select(path, "rest", "not held")
    shardmill.annotate(path, percentile="score", split="rest", **HERE)
    shardmill.annotate(path, map=lambda batch: {"twice": [2 * (p or 0) for p in batch["score_percentile"]]}, **HERE)
    select(path, "s", **rule)
    assert values(path, "n", "s") == [1]
