"""Files that would leak or repeat rows are refused, and a stored dataset goes on as it was read."""

import bz2
import gzip
import os
import shutil

import pytest

import shardmill
from shardmill import DataError
from shardmill.loaders import Records
from tests.helpers import HERE, resign, run, write_texts


def write_files(folder, names):
    return [write_texts(folder / name, [name]) for name in names]


@pytest.mark.parametrize(
    "names",
    [
        ("train.jsonl", "test.jsonl"),
        ("c4-train.0.json", "c4-validation.0.json"),
        ("train/0.jsonl", "dev/0.jsonl"),
        ("Train.jsonl", "Test.jsonl"),
        ("TRAIN/0.jsonl", "TEST/0.jsonl"),
        ("trainset.jsonl", "testset.jsonl"),
        ("split=train/0.jsonl", "split=val/0.jsonl"),
    ],
)
def test_held_out_files_become_training_rows_only_under_split_all(tokenize, tmp_path, names):
    files = write_files(tmp_path / "in", names)
    for inputs in (tmp_path / "in", files):
        with pytest.raises(DataError, match=f"held out.*{names[1]}.*--split train.*--split all"):
            tokenize(inputs)
    assert [tokenize(tmp_path / "in", split, split=split).ledger["read"] for split in ("train", "all")] == [1, 2]


def test_a_split_has_every_file_with_its_name(tokenize, tmp_path):
    write_files(tmp_path / "in", ["train-0.jsonl", "c4-train.1.jsonl", "test/from-train.jsonl", "c4-test.jsonl"])
    assert [tokenize(tmp_path / "in", split, split=split).ledger["read"] for split in ("train", "test")] == [2, 2]


@pytest.mark.parametrize("name", ["test.jsonl", "data_test.jsonl"])
def test_the_train_split_of_a_folder_without_one_has_no_test_file(tokenize, tmp_path, name):
    write_files(tmp_path / "in", ["data.jsonl", name])
    with pytest.raises(DataError, match="held out.*test.jsonl"):
        tokenize((), dataset=tmp_path / "in")


@pytest.mark.parametrize(
    "names", [["test.jsonl"], ["train.jsonl", "contest.jsonl"], ["train/a.jsonl", "train/test.jsonl"]]
)
def test_other_names_are_read(tokenize, tmp_path, names):
    write_files(tmp_path / "in", names)
    assert tokenize(tmp_path / "in").ledger["read"] == len(names)


def test_a_file_beside_its_archive_is_refused(tokenize, tmp_path):
    unpacked = write_texts(tmp_path / "in/a.jsonl", ["a"])
    (tmp_path / "in/a.jsonl.gz").write_bytes(gzip.compress(unpacked.read_bytes()))
    with pytest.raises(DataError, match="both .*a.jsonl and .*a.jsonl.gz"):
        tokenize(tmp_path / "in")


def test_so_are_two_archives_of_one_file(tokenize, tmp_path):
    for ending, module in (("gz", gzip), ("bz2", bz2)):
        (tmp_path / f"a.jsonl.{ending}").write_bytes(module.compress(b'{"text": "a"}'))
    with pytest.raises(DataError, match="both .*a.jsonl.bz2 and .*a.jsonl.gz"):
        tokenize(tmp_path / "a.*")


@pytest.mark.parametrize(("log", "kind"), [(".hoodie/1.commit", "Hudi"), ("metadata/v1.metadata.json", "Iceberg")])
def test_a_table_that_keeps_its_old_rows_is_refused(tokenize, tmp_path, log, kind):
    write_files(tmp_path / "in/table", ["data/a.jsonl", log])
    with pytest.raises(DataError, match=f"in/table is an? {kind} table"):
        tokenize(tmp_path / "in")


def test_a_dataset_that_holds_such_files_takes_its_command_and_an_append(tokenize, tmp_path):
    write_files(tmp_path / "in", ["train.jsonl", "test.jsonl"])
    tokenize(tmp_path / "in", split="all")
    assert tokenize(tmp_path / "in").status == "unchanged"
    write_files(tmp_path / "in", ["train-2.jsonl"])
    assert tokenize(tmp_path / "in", append=True).ledger["written"] == 3


def write_spaced(path, *cells):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("n, text\n" + "".join(f"1, {cell}\n" for cell in cells))


def as_if_before_the_option(path):
    resign(path / "manifest.json", lambda manifest: manifest["command"].pop("as_written"))


def test_a_dataset_from_before_as_written_goes_on_with_it(tmp_path):
    write_spaced(tmp_path / "in/lang=en/a.csv", "rye")
    run("records", tmp_path / "in", "--out", out := tmp_path / "out", "--as-written", "--workers", 0)
    as_if_before_the_option(out)
    assert shardmill.records(tmp_path / "in", out=out, **HERE).status == "unchanged"
    moved = shutil.move(tmp_path / "in", tmp_path / "moved")
    for name in ("oats", "spelt"):
        write_spaced(moved / f"lang=fr/{name}.csv", name)
        shardmill.records(moved, out=out, append=True, **HERE)
    assert list(Records(out)) == [{"n": "1", "text": text} for text in (" rye", " oats", " spelt")]
    shardmill.records(moved, out=out, overwrite=True, **HERE)
    assert Records(out)[0] == {"n": "1", "text": "rye", "lang": "en"}


def test_one_to_which_it_made_no_difference_does_not(tmp_path):
    shardmill.records(write_texts(tmp_path / "a.jsonl", ["rye"]), out=(out := tmp_path / "out"), **HERE)
    as_if_before_the_option(out)
    write_spaced(tmp_path / "b.csv", "oats")
    shardmill.records(tmp_path / "b.csv", out=out, append=True, **HERE)
    assert Records(out)[1]["text"] == "oats"


def test_units_that_were_read_in_the_other_way_are_not_resumed(tmp_path, small_units, worked):
    for name in "ab":
        write_spaced(tmp_path / f"in/{name}.csv", *[name * 99] * 30)
    worked.most = 1
    with pytest.raises(KeyboardInterrupt):
        shardmill.records(tmp_path / "in", out=tmp_path / "out", as_written=True, **HERE)
    worked.most = None
    assert shardmill.records(tmp_path / "in", out=tmp_path / "out", **HERE).resumed_units == 0


def test_appends_do_not_map_the_files_again_that_an_earlier_kind_of_hash_covers(tokenize, tmp_path, monkeypatch):
    def augment(row):
        return {"text": row["text"] + os.urandom(8).hex()}

    write_files(tmp_path / "in", ["a.jsonl"])
    with monkeypatch.context() as patch:
        patch.setattr("shardmill.jobs.functions.user_code.SOURCE_HASH", "")
        tokenize(tmp_path / "in", map=augment)
    for count, name in enumerate(["b.jsonl", "c.jsonl"], 2):
        write_files(tmp_path / "in", [name])
        assert tokenize(tmp_path / "in", map=augment, append=True).ledger["written"] == count
