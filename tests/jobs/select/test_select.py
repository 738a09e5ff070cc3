import pickle
import random
import shutil

import numpy as np
import pytest
import torch

import shardmill
from shardmill import DataError, UsageError
from shardmill.loaders import (
    Packed,
    RandomWindows,
    Records,
    ResumableLoader,
    SftExamples,
    TarImages,
    TarSamples,
    TokenDocuments,
    TokenWindows,
)
from tests.helpers import HERE, file_hashes, number_of, resign, stored, write_bank, write_rows, write_samples

pytestmark = pytest.mark.usefixtures("small_stages")


def selected(path, where=None, name="s", **options):
    shardmill.select(path, name=name, where=where, overwrite=True, **options, **HERE)
    return TokenDocuments(path, name).attribute("id").tolist()


def assert_same(first, second):
    assert len(first) == len(second) > 0
    for index in range(len(first)):
        torch.testing.assert_close(first[index], second[index], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("where", "keeps"),
    [
        ("score >= 3", lambda row: (row["score"] or 0) >= 3),
        ("SCORE is null or lang in ('fr', '日本')", lambda row: row["score"] is None or row["meta"]["lang"] != "en"),
        ("id % 2 = 0 and source like '%web.jsonl' -- even", lambda row: row["id"] % 2 == 0),
        (None, lambda row: True),
    ],
)
def test_a_condition_keeps_the_rows_that_python_would(web, rows, where, keeps):
    assert selected(web, where) == [row["id"] for row in rows if keeps(row)]


def test_length_is_in_tokens_and_nulls_are_counted_apart(web, rows):
    lengths = list(map(len, stored(web)))
    assert selected(web, "length > 40") == [n for n, length in enumerate(lengths) if length > 40]
    kept, before = [row["id"] for row in rows if (row["score"] or 0) >= 3], file_hashes(web)
    planned = shardmill.select(web, name="s", where="score >= 3", dry_run=True, **HERE)
    del planned.findings["funnel"]
    assert planned.findings == {
        "rows": len(kept),
        "tokens": sum(lengths[n] for n in kept),
        "dropped": {"false under --where": 90 - 13 - len(kept), "null under --where": 13},
    }
    assert f"would keep {len(kept)} of 90 documents" in str(planned)
    assert file_hashes(web) == before


@pytest.mark.parametrize("seed", range(4))
def test_a_selection_reads_as_a_dataset_of_just_those_rows(web, rows, tokenize, tmp_path, seed):
    rng = random.Random(seed)
    chosen = sorted(rng.sample(range(90), rng.choice([3, 30, 85])))
    arrays = sum(file.stat().st_size for file in (tmp_path / "web/arrays").rglob("*.npy"))
    assert selected(web, f"id in {tuple(chosen)}") == chosen
    assert sum(file.stat().st_size for file in (tmp_path / "web/arrays").rglob("*.npy")) - arrays < 8000
    alone, length = tokenize([rows[n]["text"] for n in chosen], "alone").path, rng.randint(1, 40)
    for open_ in (
        lambda path, split: TokenWindows(path, length, split),
        lambda path, split: TokenWindows(path, length, split, stride=7, documents=True),
        lambda path, split: RandomWindows(path, length, 20, split=split),
    ):
        assert_same(pickle.loads(pickle.dumps(open_(web, "s"))), open_(alone, "train"))
    assert_same(*(list(ResumableLoader(TokenWindows(p, length, s), 2)) for p, s in ((web, "s"), (alone, "train"))))
    documents = TokenDocuments(web, "s")
    assert [ids.tolist() for ids in documents] == stored(alone)
    assert documents.lengths.tolist() == list(map(len, stored(alone)))

    format_, shuffle = ["megatron", "npy", "freqtok", "llmc"][seed], seed or None
    exports = [
        shardmill.export(path, format=format_, shuffle=shuffle, split=split, out=tmp_path / f"out/{n}", **HERE).files
        for n, (path, split) in enumerate(((web, "s"), (alone, ())))
    ]
    assert [open(file, "rb").read() for file in exports[0]] == [open(file, "rb").read() for file in exports[1]]  # noqa: SIM115
    assert (
        shardmill.show(web, token=9, split="s").split("\n\n", 1)[1]
        == shardmill.show(alone, token=9).split("\n\n", 1)[1]
    )
    assert f"which is train document {chosen[-1]}, from" in shardmill.show(web, -1, split="s")
    copy = shardmill.pull(web, tmp_path / "copy", quiet=True).path
    shardmill.verify(copy, quiet=True)
    assert TokenDocuments(copy, "s").attribute("id").tolist() == chosen


def test_windows_of_a_selection_are_right_where_no_file_can_be_mapped(web, monkeypatch):
    selected(web, "id % 3 = 1")
    stream = [id_ for document in stored(web)[1::3] for id_ in document]
    monkeypatch.setattr("shardmill.storage.mapping.MAX_MAPPINGS", 0)
    windows = TokenWindows(web, 9, "s")
    assert windows.batch(0, len(windows)).flatten().tolist() == stream[: len(stream) // 10 * 10]
    assert windows.batch(0, 0).shape == (0, 10)


def test_examples_and_records_are_selected_too(tmp_path, smol):
    rows = [{"prompt": "Count" + " on" * n, "completion": f"It is {n}.", "n": n, "length": n + 1} for n in range(30)]
    source, options = (
        write_rows(tmp_path / "in.jsonl", rows),
        {"tokenizer": smol, "max_length": 99, "val_ratio": 0, **HERE},
    )
    whole = shardmill.sft(source, out=tmp_path / "whole", keep="n", **options).path
    alone = shardmill.sft(source, out=tmp_path / "alone", where="n % 3 = 1", **options).path
    shardmill.select(whole, name="s", where="n % 3 = 1", **HERE)
    assert_same(SftExamples(whole, "s"), SftExamples(alone))
    assert_same(Packed(SftExamples(whole, "s"), 99), Packed(SftExamples(alone), 99))
    assert SftExamples(whole, "s").count_trained(np.arange(10), 0) == shardmill.info(alone).splits["train"]["trained"]
    shardmill.export(whole, format="steps", split="s", out=tmp_path / "steps-s", **HERE)
    shardmill.export(alone, format="steps", out=tmp_path / "steps", **HERE)
    assert file_hashes(tmp_path / "steps-s")["train_ids.npy"] == file_hashes(tmp_path / "steps")["train_ids.npy"]

    records = shardmill.records(source, out=tmp_path / "records", **HERE).path
    shardmill.select(records, name="long", where="length > 25", **HERE)
    assert list(Records(records, "long")) == rows[25:]
    assert Records(records, "long").length_list == [26, 27, 28, 29, 30]


def test_each_image_of_a_selection_meets_its_own_vector(tmp_path):
    tars = [write_samples(tmp_path / f"{part}.tar", range(8 * part, 8 * part + 8)) for part in range(3)]
    index = shardmill.index(tars, out=tmp_path / "index", **HERE).path
    shardmill.bank(index, write_bank(tmp_path / "b.pt", range(22, -1, -1)), name="b", **HERE)
    shardmill.select(index, name="outer", where="source not like '%1.tar'", **HERE)
    images, numbers = TarImages(index, number_of, ["b"], split="outer", missing="drop"), [*range(8), *range(16, 23)]
    assert [(number, images.targets["b"][row][0]) for number, row in images] == [(n, n) for n in numbers]
    assert images.attribute("source").tolist() == [str(tars[n // 8]) for n in numbers]
    with pytest.raises(DataError, match="023"):
        TarImages(index, banks=["b"], split="outer")
    samples = TarSamples(index, split="outer")
    assert samples["017"] == samples[9]
    assert samples[9]["txt"] == b"caption 17"
    with pytest.raises(KeyError, match="does not hold the key '009'"):
        samples.row("009")
    assert "outer sample 9, which is sample 17" in shardmill.show(index, key="017", split="outer")
    [file] = shardmill.export(index, format="npz", split="outer", out=tmp_path / "npz", **HERE).files
    assert np.load(file)["keys"].tolist() == [f"{n:03d}" for n in (*numbers, 23)]
    assert 4 < shardmill.select(index, name="half", fraction=0.5, **HERE).findings["rows"] < 20


def test_a_fraction_goes_by_content_and_a_selection_can_be_divided_again(web, rows, tokenize, tmp_path):
    small, half = selected(web, fraction=0.2), selected(web, name="half", fraction=0.5)
    assert set(small) < set(half)
    assert 30 < len(half) < 60
    assert selected(web, fraction=0.5, seed=1) != half
    reordered = tokenize(write_rows(tmp_path / "back.jsonl", rows[::-1]), "back", keep="id").path
    assert selected(reordered, fraction=0.5) == half[::-1]
    rest = selected(web, "not half", name="rest")
    assert sorted(half + rest) == list(range(90))
    for options, among in (({"split": "half"}, half), ({"where": "not half"}, rest)):
        quarter = selected(web, fraction=0.5, **options)
        assert set(quarter) < set(among)
        assert 10 < len(quarter) < 35
    summary = shardmill.export(web, format="npy", split=["rest", "val=half"], out=tmp_path / "npy", **HERE)
    assert [len(np.load(file)) for file in summary.files] == [
        TokenWindows(web, 1, name).tokens for name in ("rest", "half")
    ]


def test_a_selection_keeps_its_rows_and_its_states_until_it_is_made_again(web, rows, tokenize, tmp_path):
    whole = ResumableLoader(TokenWindows(web, 8), 2).state_dict()
    old, state = selected(web, "id % 2 = 0"), ResumableLoader(TokenWindows(web, 8, "s"), 2).state_dict()
    ResumableLoader(TokenWindows(web, 8), 2).load_state_dict(whole)
    assert shardmill.select(web, name="s", where="id % 2 = 0", **HERE).status == "unchanged"
    shardmill.dedup(web, **HERE)
    more = write_rows(tmp_path / "more.jsonl", [rows[1] | {"id": 100, "text": "spelt"}])
    assert "the selection 's'" in str(tokenize(more, "web", append=True, keep=["id", "score", "meta.lang"]))
    ResumableLoader(TokenWindows(web, 8, "s"), 2).load_state_dict(state)
    assert selected(web, "not duplicate", name="old", split="s") == old
    for name in ("duplicate", "s", "old"):
        with pytest.raises(DataError, match=f"'{name}' covers only the first 90 of the 91"):
            selected(web, f"not {name}", name="new")
    assert "made before the last 1 rows came" in str(shardmill.info(web))

    assert "It has grown from 45 rows" in str(shardmill.select(web, name="s", where="id % 2 = 0", **HERE))
    assert TokenDocuments(web, "s").attribute("id").tolist() == [*old, 100]
    assert shardmill.info(web).selections["old"]["changed_since"] == [], "the rows that it covers have not changed"
    ResumableLoader(TokenWindows(web, 8, "s"), 2).load_state_dict(state)
    with pytest.raises(DataError, match="another selection named 's', from train where id % 2 = 0"):
        shardmill.select(web, name="s", where="id > 3", **HERE)
    shardmill.select(web, name="s", where="id > 3", overwrite=True, **HERE)
    with pytest.raises(DataError, match="content"):
        ResumableLoader(TokenWindows(web, 8, "s"), 2).load_state_dict(state)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"where": "scor > 1"}, DataError, "no attribute 'scor'. It has 'length', 'source', 'id', 'score', 'lang'"),
        ({"where": "score >"}, UsageError, "is no valid SQL"),
        ({"where": "score"}, UsageError, "not true or false"),
        ({"where": "lang > 3"}, UsageError, "fails: "),
        ({"where": "true) or (true"}, UsageError, "is no valid SQL"),
        ({"where": "id in (from 'web.jsonl')"}, UsageError, "no subquery"),
        ({"where": "score > avg(score)"}, UsageError, "avg"),
        ({"where": "random() < 0.5"}, UsageError, "see `select --fraction`"),
        ({"where": "score > 99"}, DataError, "would have 0 of 90 documents .* 13 null under --where"),
        ({"name": "train"}, DataError, "has a split named 'train'"),
        ({"name": "Length"}, DataError, "already has an attribute 'length'"),
        ({"name": "score"}, DataError, "names the attribute from --keep score"),
        ({"split": "clean"}, DataError, "no split 'clean'"),
        ({"fraction": 0}, UsageError, "above 0"),
    ],
)
def test_a_bad_selection_is_refused_and_leaves_nothing(web, options, error, message):
    before = file_hashes(web)
    with pytest.raises(error, match=message):
        shardmill.select(web, **{"name": "s"} | options, **HERE)
    assert file_hashes(web) == before


def test_verify_finds_a_selection_of_other_rows(web, rows, tokenize, tmp_path):
    other = tokenize(write_rows(tmp_path / "back.jsonl", rows[::-1]), "back", keep="id").path
    selected(other, "id < 50")
    shutil.copytree(tmp_path / "back/arrays", tmp_path / "web/arrays", dirs_exist_ok=True)
    foreign = []
    resign(tmp_path / "back/manifest.json", lambda body: foreign.append(body["selections"]))
    resign(tmp_path / "web/manifest.json", lambda body: body.update(selections=foreign[0]))
    with pytest.raises(DataError, match="The selection 's' does not list rows of train as they are stored"):
        shardmill.verify(web, quiet=True)


def test_info_and_its_page_give_distributions_selections_and_groups(tokenize, tmp_path):
    rows = [{"text": f"<b>{n % 40}", "n": n, "odd": n % 2 == 1, "<i>": "<u>" if n else None} for n in range(101)]
    path = tokenize(write_rows(tmp_path / "in.jsonl", rows), keep=["n", "odd", "<i>"]).path
    shardmill.dedup(path, **HERE)
    shardmill.select(path, name="s", where="not duplicate and n < 99", **HERE)
    summary = shardmill.info(path, html=tmp_path / "page.html")
    found = {name: attribute["distribution"] for name, attribute in summary.attributes.items()}
    assert found["n"]["quartiles"] == [0, 25, 50, 75, 100]
    assert sum(found["n"]["counts"].values()) == 101
    assert found["odd"]["counts"] == {"true": 50, "false": 51}
    assert found["duplicate"]["counts"]["true"] == 61
    assert (found["<i>"]["counts"], found["<i>"]["nulls"]) == ({"'<u>'": 100}, 1)
    assert "s: 40 documents (39.6%)" in str(summary)
    assert "2 of train 0: '<b>0" in str(summary)
    page = (tmp_path / "page.html").read_text()
    assert all(title in page for title in ("The attribute odd", "in each selection", "largest groups of duplicates"))
    assert not any(tag in page for tag in ("<b>", "<i>", "<u>"))
