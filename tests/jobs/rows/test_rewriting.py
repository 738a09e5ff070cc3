"""`tokenize DATASET`: the text, the splits, the attributes and the way back come along."""

import shutil

import numpy as np
import pytest

import shardmill
from shardmill import DataError, UsageError
from shardmill.formats.dataset import Dataset
from tests.helpers import HERE, expected_ids, file_hashes, stored, write_rows
from tests.jobs.rows.rewriting import (
    TEXTS,
    column,
    make_source,
    measure,
    numbers,
    other_tokenizer,
    places,
    said,
    shout,
    write_part,
)
from tests.jobs.scored import select


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return other_tokenizer(tmp_path_factory.mktemp("other"))


@pytest.fixture(scope="module")
def source(tmp_path_factory, tiny):
    """Two files, with attributes of each sort and some selections. No test changes it."""
    path = make_source(tmp_path_factory.mktemp("source"), tiny, (0, 50), (50, 90), bos=True)
    select(path, "clean", "score >= 2")
    select(path, "held", "n % 2 = 0", split="clean")
    select(path, "rest", "clean and not held")
    shardmill.annotate(path, map=measure, split="clean", **HERE)
    shardmill.dedup(path, **HERE)
    return path


@pytest.fixture(scope="module")
def whole(source, other, tmp_path_factory):
    return shardmill.tokenize(source, tokenizer=other, out=tmp_path_factory.mktemp("whole"), **HERE)


@pytest.fixture
def copy(source, tmp_path):
    return shutil.copytree(source, tmp_path / "copy")


def test_the_result_is_that_of_tokenizing_the_files(source, whole, other, tmp_path):
    direct = make_source(tmp_path, other, (0, 50), (50, 90))
    assert whole.fingerprint == Dataset.open(direct).manifest.fingerprint
    assert stored(whole, "val") == expected_ids(other, [TEXTS[n] for n in column(source, "n", "val")])
    assert whole.options["val_ratio"] == 0.25
    shardmill.verify(whole.path, **HERE)


def test_the_result_does_not_depend_on_units_batches_or_windows(source, whole, tokenize, other, monkeypatch):
    monkeypatch.setattr("shardmill.jobs.inputs.units.unit_bytes", lambda total: 6000)
    monkeypatch.setattr("shardmill.jobs.rows.rewriting.source._BATCH_BYTES", 1000)
    monkeypatch.setattr("shardmill.jobs.rows.rewriting.reading._WINDOW_ROWS", 7)
    small = tokenize(source, tokenizer=other)
    assert small.units > whole.units
    assert small.fingerprint == whole.fingerprint
    contents = [{k: a.content for k, a in Dataset.open(s.path).manifest.attributes.items()} for s in (small, whole)]
    assert contents[0] == contents[1]
    assert places(small) == places(whole)


def test_rows_keep_their_split_and_their_fraction_whatever_the_options(source, copy, tokenize):
    out = tokenize(source, map=shout, val_ratio=0.9, seed=7, split_by="lang")
    assert numbers(out) == {name: [n for n in own if n % 5] for name, own in numbers(source).items()}
    assert "--val-ratio and --seed and --split-by changed nothing" in said(out)
    for path in (copy, out.path):
        select(path, "half", fraction=0.5)
    assert column(out, "n", "half") == [n for n in column(copy, "n", "half") if n % 5]


def test_a_selection_alone_reads_no_validation_row_and_says_so(source, tokenize):
    out = tokenize(source, split="clean")
    assert numbers(out) == {"train": column(source, "n", "clean")}
    assert out.findings["not_read"] == {"val": len(numbers(source)["val"])}
    assert "Not read: the split 'val'" in said(out)


def test_a_selection_can_become_the_validation_split(source, tokenize):
    out = tokenize(source, split=["rest", "val=held", "test=val"])
    names = {"train": "rest", "val": "held", "test": "val"}
    assert numbers(out) == {new: column(source, "n", old) for new, old in names.items()}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": ["clean", "val=held"]}, "are in both 'clean' and 'held'"),
        ({"split": ["rest", "held"]}, "Two splits would be written as 'train'"),
        ({"split": "train=val"}, "training rows of validation rows"),
        ({"split": "nowhere"}, "has no split 'nowhere'"),
        ({"where": "quality > 1"}, "has no attribute 'quality'"),
        ({"keep": "url"}, "has no attribute 'url'"),
        ({"where": "score > 1 and not duplicate"}, "lets another copy stand in"),
        ({"encoding": "latin-1"}, "go with files: --encoding"),
    ],
)
def test_doubtful_options_are_refused_before_any_work(source, tokenize, tmp_path, options, message):
    with pytest.raises((DataError, UsageError), match=message):
        tokenize(source, **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("split", ["train", "val"])
def test_attributes_keep_their_types_and_nulls(source, whole, split):
    for name in ("n", "score", "lang", "size"):
        assert column(whole, name, split) == column(source, name, split)
    vectors = [[v if v is None else v.tobytes() for v in column(each, "vector", split)] for each in (whole, source)]
    assert vectors[0] == vectors[1]
    types = {name: attribute["type"] for name, attribute in whole.attributes.items()}
    assert types == {"n": "integer", "score": "float", "lang": "string", "size": "integer", "vector": "float32 vector"}


def test_marks_are_named_as_left_behind_and_can_be_made_again(whole, tmp_path):
    assert "'duplicate', 'copies'" in said(whole)
    assert shardmill.dedup(shutil.copytree(whole.path, tmp_path / "copy"), **HERE).status == "written"


def test_a_command_replaces_an_attribute_that_came_along(whole, tmp_path):
    out = shutil.copytree(whole.path, tmp_path / "copy")
    assert None in column(out, "size")
    assert "'size' replaces the attribute from annotate --map" in said(shardmill.annotate(out, map=measure, **HERE))
    assert column(out, "size") == [len(TEXTS[n]) for n in column(out, "n")]
    with pytest.raises(DataError, match="already has another attribute"):
        shardmill.annotate(out, map=lambda batch: {"size": [0] * len(batch["text"])}, **HERE)


def test_an_edit_leaves_behind_what_measured_the_old_text(source, tokenize):
    out = tokenize(source, map=shout, keep=["old_size=size", "old_vector=vector", "copies"], split="clean")
    assert set(out.attributes) == {"n", "score", "lang", "old_size", "old_vector", "copies"}
    assert out.findings["left_behind"].keys() == {"size", "vector", "duplicate"}
    assert column(out, "old_size") == [len(TEXTS[n]) for n in column(out, "n")]
    assert out.attributes["old_vector"]["type"] == "float32 vector"
    shardmill.annotate(out.path, map=measure, **HERE)
    assert column(out, "size") == [len(TEXTS[n].upper()) for n in column(out, "n")]


def test_signals_come_along_and_their_command_extends_them(tokenize, tmp_path):
    web = tokenize(TEXTS[:4], "web").path
    shardmill.annotate(web, signals=True, **HERE)
    assert str(tokenize(web)).count("gopher_") == 1  # the statistics share a line
    tokenize(TEXTS[4:6], append=True)
    shardmill.annotate(tmp_path / "out", signals=True, **HERE)
    shardmill.annotate(direct := tokenize(TEXTS[:6], "direct").path, signals=True, **HERE)
    assert column(tmp_path / "out", "gopher_word_count") == column(direct, "gopher_word_count")
    assert tokenize(web, "edited", map=lambda row: {"text": row["text"] + " more"}).attributes == {}


def test_where_and_map_see_the_text_and_the_attributes(source, tokenize, tiny):
    def sign(row):
        return {"text": f"{row['text']} {row['lang']} {row['source'][-8:]}", "lang": None, "twice": row["n"] * 2}

    out = tokenize(source, where="clean and text like '%mill%' and n > 50", map=sign, keep="twice")
    expected = [n for n in column(source, "n", "clean") if "mill" in TEXTS[n] and n > 50]
    assert column(out, "twice") == [n * 2 for n in expected]
    assert stored(out) == expected_ids(tiny, [f"{TEXTS[n]} {('en', '日本', None)[n % 3]} 50.jsonl" for n in expected])
    assert set(column(out, "lang")) == {None}


def test_a_function_that_only_drops_rows_leaves_nothing_behind(source, tokenize):
    out = tokenize(source, split="clean", map=lambda row: row if row["n"] % 2 else None)
    assert column(out, "size") == [len(TEXTS[n]) for n in column(source, "n", "clean") if n % 2]
    assert np.concatenate(column(out, "vector")).dtype == np.float32


def test_a_function_may_not_change_an_attributes_type(source, tokenize):
    n = numbers(source)["train"][3]
    with pytest.raises(DataError, match=rf"0\.jsonl, line {n + 1}: .* gives 'high' as 'score'"):
        tokenize(source, map=lambda row: row | {"score": "high"} if row["n"] == n else row)


def test_the_way_back_outlasts_two_rewritings_and_the_sources(copy, tokenize):
    first = tokenize(copy, "first", split=["clean", "val"], map=shout).path
    shutil.rmtree(copy)
    second = tokenize(first, "second", where="n > 20").path
    shutil.rmtree(first)
    for split, own in numbers(second).items():
        assert places(second, split) == [("0.jsonl", n + 1) if n < 50 else ("50.jsonl", n - 49) for n in own]
    assert column(second, "source")[-1].endswith("/in/50.jsonl")
    assert f"in/0.jsonl, line {numbers(second)['train'][0] + 1}" in shardmill.show(second, 0)
    everything = [n for own in numbers(second).values() for n in own]
    counts = [sum(n < 50 for n in everything), sum(n >= 50 for n in everything)]
    assert [each["rows"] for each in shardmill.info(second).sources] == counts


def test_errors_and_losses_name_the_original_line(source, tokenize):
    def fail(row):
        return {"text": row["text"], "x": 1 / (row["n"] - 60)}

    with pytest.raises(DataError, match=r"50\.jsonl, line 11: .*ZeroDivisionError"):
        tokenize(source, map=fail)
    [loss] = tokenize(source, map=fail, skip_errors=True).losses
    assert "50.jsonl, line 11" in loss
    with pytest.raises(DataError, match="lost 1 rows"):
        tokenize(source, map=fail)


def test_limits_and_a_dry_run(source, whole, tokenize, other, tmp_path):
    plan = tokenize(source, tokenizer=other, dry_run=True).plan
    assert plan["estimated_tokens"] == pytest.approx(sum(each["tokens"] for each in whole.splits.values()), rel=0.05)
    assert not (tmp_path / "out").exists()
    assert numbers(tokenize(source, max_samples=5)) == {"train": numbers(source)["train"][:5]}
    with pytest.raises(DataError, match="up to a limit"):
        tokenize(source, max_samples=50, append=True)


def test_a_killed_job_resumes_to_the_same_files(source, tokenize, tmp_path, monkeypatch):
    from shardmill.jobs.rows.rewriting.work import RewriteWork

    tokenize(source, "calm")
    with monkeypatch.context() as patch:
        work = RewriteWork.__call__
        patch.setattr(RewriteWork, "__call__", lambda self, unit: work(self, unit) if unit.split == "train" else 1 / 0)
        with pytest.raises(ZeroDivisionError):
            tokenize(source)
    assert tokenize(source).resumed_units == 1
    assert file_hashes(tmp_path / "out") == file_hashes(tmp_path / "calm")


def test_a_record_store_is_read_as_its_files_would_be(tokenize, tmp_path):
    file = write_rows(tmp_path / "a.jsonl", [{"doc": {"body": text}, "n": n} for n, text in enumerate(TEXTS[:40])])
    records = shardmill.records(file, out=tmp_path / "records", keep="n", **HERE).path
    options = {"text_field": "doc.body", "val_ratio": 0.3, "where": "n > 3"}
    out, direct = tokenize(records, **options), tokenize(file, "direct", keep="n", **options)
    assert out.fingerprint == direct.fingerprint
    assert numbers(out) == numbers(direct)
    assert places(out, "val") == places(direct, "val")
    with pytest.raises(DataError, match=r"a\.jsonl, line 1: there is no field 'text'"):
        tokenize(records, "none")


def test_cut_removes_repeats_and_drops_the_rows_that_it_empties(tokenize, tiny, tmp_path):
    banner = " ".join(f"notice{n}" for n in range(40)) + ".\n"
    texts = [f"{banner}First page.", f"{banner}Second page.", banner, "Third page."]
    web = tokenize(write_rows(tmp_path / "a.jsonl", [{"text": text} for text in texts]), "web").path
    shardmill.dedup(web, spans=True, **HERE)
    shardmill.annotate(web, map=lambda batch: {"size": list(map(len, batch["text"]))}, **HERE)
    out = tokenize(web, cut="repeated")
    assert stored(out) == expected_ids(tiny, [texts[0], "Second page.", texts[3]])
    assert out.ledger["dropped"] == {"all cut": 1}
    assert out.findings["cut"] == {"rows": 2, "characters": 2 * len(banner), "emptied": 1}
    assert out.attributes == {}
    assert tokenize(web, cut="repeated").status == "unchanged"
    with pytest.raises(UsageError, match="only copy"):
        tokenize(web, "other", cut="repeated", where="size > 1")
    with pytest.raises(UsageError, match="every row that has a repeated passage"):
        tokenize(web, "other", where="Repeated < 0.5")

    def fails_on_the_first(row):
        assert "First" not in row["text"]
        return row

    assert "among the 1 other" in said(tokenize(web, "third", cut="repeated", map=fails_on_the_first, skip_errors=True))


def test_rows_that_a_selection_has_held_out_cannot_come_back_through_an_append(tokenize, tiny, tmp_path):
    def hold_out():
        select(source, "held", "n % 2 = 0")
        select(source, "rest", "not held")

    source, how = make_source(tmp_path, tiny, (0, 20), val_ratio=0), {"split": ["rest", "val=held"]}
    hold_out()
    out, copies = tokenize(source, **how).path, write_part(tmp_path, 10, 30)
    tokenize(out, "again")
    plain = make_source(tmp_path, tiny, (10, 30), out="plain", val_ratio=0)
    for inputs, base, options in [
        (copies, "out", {"keep": ["n", "score", "lang"]}),
        (copies, "again", {"keep": ["n", "score", "lang"]}),
        (plain, "out", {}),
        (source, "plain", how),
        (out, "plain", {}),
    ]:
        with pytest.raises(DataError, match="a copy of a held-out text could land in train"):
            tokenize(inputs, base, append=True, **options)
    make_source(tmp_path, tiny, (40, 44), val_ratio=0, append=True)
    hold_out()
    assert numbers(tokenize(source, append=True, **how))["val"] == [*range(0, 20, 2), 40, 42]


def test_a_function_may_name_an_attribute_in_any_case(source, tokenize):
    assert set(column(tokenize(source, map=lambda row: {"text": row["text"], "LANG": None}), "lang")) == {None}
