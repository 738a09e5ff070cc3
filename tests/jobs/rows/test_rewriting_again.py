"""`tokenize DATASET` once more: the same command, an append after the source has grown, and an overwrite."""

import shutil

import pytest

import shardmill
from shardmill import DataError
from tests.helpers import HERE, write_rows
from tests.jobs.rows.rewriting import TEXTS, column, make_source, measure, numbers, places, said, shout, write_part
from tests.jobs.scored import select

KEPT = {"keep": ["n", "score", "lang"], "val_ratio": 0.25}


@pytest.fixture(scope="module")
def made(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("made")
    web = make_source(folder, tiny, (0, 40))
    shardmill.annotate(web, map=measure, **HERE)
    select(web, "clean", "score >= 2")
    shardmill.tokenize(web, tokenizer=tiny, split="clean", out=folder / "out", **HERE)
    return folder


@pytest.fixture
def web(made, tmp_path):
    """A source that has moved since its selection `clean` was read into `out`."""
    shutil.copytree(made / "out", tmp_path / "out")
    return shutil.copytree(made / "web", tmp_path / "web")


@pytest.fixture
def grow(web, tiny, tmp_path):
    def run(start=40, stop=70, is_extended=True):
        make_source(tmp_path, tiny, (start, stop), append=True)
        if is_extended:
            shardmill.annotate(web, map=measure, **HERE)
            select(web, "clean", "score >= 2")

    return run


def test_the_same_command_has_nothing_to_do_whatever_is_attached_since(web, tokenize):
    shardmill.dedup(web, **HERE)
    shardmill.annotate(web, map=lambda batch: {"one": [1] * len(batch["text"])}, **HERE)
    select(web, "few", "n < 9")
    again = tokenize(web, split="clean")
    assert again.status == "unchanged"
    assert "It lacks 'one'" in said(again)
    assert tokenize(web, split="clean", append=True).status == "unchanged"


def test_an_append_adds_just_the_new_rows(web, grow, tokenize):
    grow(is_extended=False)
    assert "The selection 'clean' is older than the last" in said(tokenize(web, split="clean"))
    select(web, "clean", "score >= 2")
    with pytest.raises(DataError, match="has rows that it lacks. Pass --append"):
        tokenize(web, split="clean")
    with pytest.raises(DataError, match="'size' of .* has no values for the new rows"):
        tokenize(web, split="clean", append=True)
    shardmill.annotate(web, map=measure, **HERE)
    out, fresh = tokenize(web, split="clean", append=True), tokenize(web, "fresh", split="clean")
    assert out.changes["ledger"]["read"] == sum(n >= 40 for n in column(web, "n", "clean"))
    assert out.fingerprint == fresh.fingerprint
    assert column(out, "size") == column(web, "size", "clean")
    assert places(out) == places(web, "clean")
    assert shardmill.info(out.path).sources == shardmill.info(fresh.path).sources
    assert tokenize(web, split="clean").status == "unchanged"
    shardmill.verify(out.path, **HERE)


def test_an_append_can_add_the_split_that_was_not_read(web, tokenize):
    out = tokenize(web, split="val", append=True)
    assert numbers(out) == {"train": column(web, "n", "clean"), "val": column(web, "n", "val")}
    assert column(out, "size", "val") == column(web, "size", "val")
    assert places(out, "val") == places(web, "val")
    with pytest.raises(DataError, match="may hold already"):
        tokenize(web, split="test=clean", append=True)


@pytest.mark.parametrize("change", ["selection", "attribute", "rows", "map"])
def test_an_append_is_refused_if_the_old_rows_would_differ(web, tokenize, tiny, tmp_path, change):
    options = {"map": shout} if change == "map" else {}
    if change == "selection":
        select(web, "clean", "score >= 1", overwrite=True)
    elif change == "attribute":
        shardmill.annotate(web, map=lambda batch: {"size": [1] * len(batch["text"])}, overwrite=True, **HERE)
    elif change == "rows":
        shutil.rmtree(web)
        select(make_source(tmp_path, tiny, (0, 40), (40, 70), bos=True), "clean", "score >= 2")
    before = (tmp_path / "out/manifest.json").read_bytes()
    with pytest.raises(DataError, match=r"cannot take more rows.*(had other|another --map)"):
        tokenize(web, split="clean", append=True, **options)
    assert (tmp_path / "out/manifest.json").read_bytes() == before


def test_a_source_that_was_built_again_with_more_files_has_only_grown(web, tokenize, tiny, tmp_path):
    shutil.rmtree(web)
    select(make_source(tmp_path, tiny, (0, 40), (40, 70)), "clean", "score >= 2")
    out = tokenize(web, split="clean", append=True)
    assert column(out, "n") == column(web, "n", "clean")
    assert "The new rows are not in the attributes 'size', 'vector'" in said(out)


def test_a_kept_attribute_may_widen(web, tokenize, tmp_path):
    tokenize(write_rows(tmp_path / "b.jsonl", [{"text": "new", "n": 0.5, "score": 4}]), "web", append=True, **KEPT)
    shardmill.annotate(web, map=measure_sizes, overwrite=True, **HERE)
    shardmill.prune(tmp_path / "out", names="vector", quiet=True)
    select(web, "clean", "score >= 2")
    assert column(tokenize(web, split="clean", append=True), "n") == column(web, "n", "clean")
    assert column(web, "n", "clean")[-1] == 0.5


def measure_sizes(batch):
    return {"size": list(map(len, batch["text"]))}


def repeat_some(path):
    shardmill.select(path, name="repeats", split="clean", repeats="2 - n % 2", **HERE)


def test_a_selection_that_repeats_rows_is_written_out_and_extended(web, grow, tokenize):
    repeat_some(web)
    old = column(web, "n", "repeats")
    assert column(tokenize(web, "repeated", split="repeats"), "n") == old
    grow()
    repeat_some(web)
    out = tokenize(web, "repeated", split="repeats", append=True)
    assert column(out, "n") == old + [n for n in column(web, "n", "repeats") if n >= 40]
    assert column(out, "size") == [len(TEXTS[n]) for n in column(out, "n")]


def test_files_that_are_appended_later_are_split_as_the_source_would(web, tokenize, tiny, tmp_path):
    tokenize(web, "edited", map=shout)
    out = tokenize(write_part(tmp_path, 40, 90), "edited", map=shout, append=True, **KEPT)
    direct = make_source(tmp_path, tiny, (0, 90), out="direct")
    assert numbers(out) == {name: [n for n in own if n % 5] for name, own in numbers(direct).items()}


def test_no_file_comes_twice_by_two_ways(web, grow, made, tokenize, tmp_path):
    assert tokenize(made / "in", append=True, **KEPT).status == "unchanged"
    tokenize(write_part(tmp_path, 40, 70), append=True, **KEPT)
    grow()
    with pytest.raises(DataError, match=r"already has rows of .*40\.jsonl"):
        tokenize(web, split="clean", append=True)


def test_another_dataset_can_be_appended_and_the_first_can_still_grow(web, grow, tokenize, tiny, tmp_path):
    books = make_source(tmp_path, tiny, (100, 120), out="books")
    shardmill.annotate(books, map=measure, **HERE)
    tokenize(books, split="train", append=True)
    grow()
    out = tokenize(web, split="clean", append=True)
    rows = column(out, "n")
    assert sorted(rows) == column(web, "n", "clean") + column(books, "n")
    starts = [100 if n >= 100 else 40 if n >= 40 else 0 for n in rows]
    assert places(out) == [(f"{start}.jsonl", n - start + 1) for n, start in zip(rows, starts, strict=True)]
    assert column(out, "size") == [len(TEXTS[n]) for n in rows]
    with pytest.raises(DataError, match="holds rows of .*100.jsonl"):
        tokenize(web, split="clean")


def test_an_overwrite_replaces_what_came_along_and_spares_what_was_attached(web, tokenize, tmp_path):
    select(tmp_path / "out", "few", "n < 20")
    with pytest.raises(DataError, match="has the selection 'few', which would be lost"):
        tokenize(web, map=shout, overwrite=True)
    shardmill.prune(tmp_path / "out", names="few", quiet=True)
    assert set(tokenize(web, map=shout, overwrite=True).attributes) == {"n", "score", "lang"}
