"""Work is reused only where it is the same work, and nothing expensive is destroyed unannounced."""

import copy
import os
import pickle
import shutil
from pathlib import Path

import pytest

import shardmill
from shardmill import DataError
from shardmill.formats.dataset import Dataset
from shardmill.jobs.bank.job import ConvertWork
from shardmill.jobs.frame import stage
from shardmill.jobs.frame.build import UserCodeMachineError
from shardmill.loaders import Records, RecordWriter, TarImages
from tests.helpers import (
    HERE,
    ROOT,
    arrays_in,
    file_hashes,
    resign,
    run,
    write_bank,
    write_rows,
    write_samples,
    write_texts,
)


def largest_array(folder):
    return max(arrays_in(folder), key=lambda path: path.stat().st_size)


@pytest.mark.parametrize("append", [False, True])
def test_a_repetition_without_skip_errors_reports_the_losses(tokenize, tmp_path, append):
    source = write_rows(tmp_path / "a.jsonl", [{"text": "a"}, {"text": None}])
    tokenize(source, skip_errors=True)
    if append:
        tokenize(["later"], append=True)
    with pytest.raises(DataError, match="lost 1 rows.*a.jsonl.*--overwrite to try them again"):
        tokenize(source, append=append)
    assert tokenize(source, append=append, skip_errors=True).status == "unchanged"


FAILURES = {
    "old": KeyError(290),
    "old, and another file is missing": FileNotFoundError("late.txt"),
    "old, and a package is missing": ImportError("late"),
    "old, and too large": MemoryError(),
}


class TestAFunctionThatReadsAFile:
    @pytest.fixture
    def job(self, tmp_path, small_units, short_timeouts):
        def convert(row):
            value = (tmp_path / "value").read_text()
            if value.startswith("old") and row["n"] == 290:
                raise copy.copy(FAILURES[value])
            return {"value": value}

        source = write_rows(tmp_path / "a.jsonl", [{"n": n, "padding": "x" * 50} for n in range(300)])

        def run_with(value, **options):
            (tmp_path / "value").write_text(value)
            return shardmill.records(source, map=convert, out=tmp_path / "out", **HERE, **options)

        return run_with

    @pytest.mark.parametrize("value", FAILURES)
    @pytest.mark.parametrize(("overwrite", "outlook"), [(False, "reads, pass --overwrite"), (True, "starts afresh")])
    def test_overwrite_after_a_failure_starts_afresh(self, job, value, overwrite, outlook):
        with pytest.raises(shardmill.ShardmillError, match=outlook) as error:
            job(value, overwrite=overwrite)
        assert ("Finished work is kept" in str(error.value)) != overwrite
        summary = job("new", overwrite=True)
        assert {record["value"] for record in Records(summary.path)} == {"new"}
        assert (summary.resumed_units, "starts afresh" in str(summary)) == (0, True)

    def test_an_interrupted_overwrite_resumes(self, job, worked):
        job("first")
        worked.most = len(worked) + 3
        with pytest.raises(KeyboardInterrupt):
            job("new", overwrite=True)
        worked.most = None
        summary = job("new", overwrite=True)
        assert (summary.resumed_units, {record["value"] for record in Records(summary.path)}) == (3, {"new"})


@pytest.mark.parametrize("changed", ["shardmill's code", "tokenizers"])
def test_units_of_two_releases_never_mix(tokenize, texts, tmp_path, small_units, worked, monkeypatch, changed):
    source, worked.most = write_texts(tmp_path / "a.jsonl", texts), 4
    with pytest.raises(KeyboardInterrupt):
        tokenize(source)
    worked.most, versions = None, stage.versions()
    assert changed in versions
    monkeypatch.setattr(stage, "versions", lambda: versions | {changed: "next"})
    summary = tokenize(source)
    assert (summary.resumed_units, "finished 4 units with other inputs, options or code" in str(summary)) == (0, True)


def test_a_dataset_of_an_earlier_computation_is_checked_and_not_trusted(tmp_path):
    job = {"inputs": write_rows(tmp_path / "a.jsonl", [{"n": 1}]), "out": tmp_path / "out", **HERE}
    before = file_hashes(shardmill.records(**job).path)

    def as_version_1(body):
        del body["revision"], body["command"]

    resign(tmp_path / "out/manifest.json", as_version_1)
    with pytest.raises(DataError, match="another way. Making it again gave other content"):
        shardmill.records(**job, map=lambda row: {"n": 2})
    assert list(Records(tmp_path / "out")) == [{"n": 1}]
    more = {"inputs": [job["inputs"], write_rows(tmp_path / "b.jsonl", [{"n": 2}])]}
    with pytest.raises(DataError, match="does not hold .*b.jsonl. Pass --append"):
        shardmill.records(**job | more)
    twin = shutil.copytree(tmp_path / "out", tmp_path / "copy")
    assert "made by an earlier release" in str(shardmill.records(**job | more | {"out": twin}, append=True))
    assert "The content is the same" in str(shardmill.records(**job))
    assert (file_hashes(tmp_path / "out"), shardmill.records(**job).status) == (before, "unchanged")


def as_version(version, path):
    """Leave in a manifest only what that version stored about its command."""

    def change(manifest):
        manifest["request"] = "0" * 64
        for name in ("inputs", "header", "as_written", "split_by", "accept_loss"):
            manifest["command"].pop(name, None)
        if version == 1:
            del manifest["command"]

    resign(Path(path, "manifest.json"), change)


class TestTheSameCommand:
    @pytest.fixture
    def files(self, tmp_path):
        return [
            write_rows(tmp_path / f"{name}.jsonl", [{"text": name * n, "body": "x"} for n in (1, 2)]) for name in "abc"
        ]

    @pytest.fixture
    def records(self, tmp_path):
        return lambda inputs, **options: shardmill.records(inputs, out=tmp_path / "out", **options, **HERE)

    @pytest.mark.parametrize("version", [2, 3])
    @pytest.mark.parametrize("limit", [0, 2, 3, 99])
    def test_is_known_without_any_work_and_no_other_is_taken_for_it(self, records, files, worked, version, limit):
        path = records(files[:2], max_samples=limit).path
        if version == 2:
            as_version(2, path)
        worked.clear()
        assert records(files[:2], max_samples=limit).status == "unchanged"
        for inputs, other in [
            (files[1::-1], {}),
            (files[1:], {}),
            (files[:2], {"max_samples": 1}),
            (files[:2], {"header": False}),
            (files[:2], {"where": "true"}),
            (files[:2], {"map": lambda row: row}),
        ]:
            with pytest.raises(DataError, match="made from other inputs or options"):
                records(inputs, **{"max_samples": limit} | other)
        assert not worked

    def test_has_the_default_of_an_option_that_the_dataset_does_not_know(self, records, files):
        resign(Path(records(files).path, "manifest.json"), lambda manifest: manifest["command"].pop("skip_lines"))
        assert records(files).status == "unchanged"
        with pytest.raises(DataError, match="was made with skip_lines = 0, and this command has 1"):
            records(files, skip_lines=1)

    def test_of_version_1_is_checked_by_its_content(self, tokenize, files):
        first = tokenize(files[0])
        as_version(1, first.path)
        with pytest.raises(DataError, match="too little to recognise its command. Making it again gave other content"):
            tokenize(files[0], text_field="body")
        again = tokenize(files[0])
        assert (again.fingerprint, again.remarks[-1]) == (first.fingerprint, "The content is the same as before.")
        assert tokenize(files[0]).status == "unchanged"

    @pytest.mark.parametrize("version", [1, 2])
    def test_appends_each_source_once(self, records, files, version):
        as_version(version, records(files[:1], append=True, max_samples=99).path)
        for count in (1, 2, 2, 3, 3):
            assert records(files[:count], append=True, max_samples=99).ledger["written"] == 2 * count

    def test_is_no_error_as_an_append_that_stopped_inside_a_file(self, records, files):
        as_version(2, records(files, append=True, max_samples=3).path)
        assert records(files, append=True, max_samples=3).status == "unchanged"

    def test_takes_the_key_that_version_1_stored_for_its_reading(self, tmp_path):
        path = shutil.copytree(ROOT / "tests/stored/v1/tokens", tmp_path / "tokens")
        options = {"tokenizer": shardmill.info(path).tokenizer["folder"], "val_ratio": 0.3, "append": True, **HERE}
        for name in ("spelt", "millet"):
            shardmill.tokenize(write_texts(tmp_path / f"{name}.jsonl", [name]), out=path, **options)
        assert len({entry.read_as for entry in Dataset.open(path).provenance}) == 1

    def test_does_not_take_a_new_file_for_one_beyond_the_limit(self, records, files):
        as_version(2, records(files[:1], append=True, max_samples=2).path)
        assert records(files[:2], append=True, max_samples=2).ledger["written"] == 4

    def test_reads_no_source_again_that_an_earlier_release_knew_by_another_key(self, records, files, monkeypatch):
        with monkeypatch.context() as patch:
            patch.setattr("shardmill.jobs.rows.file_input.reading_key", lambda *_, **__: "of version 2")
            as_version(2, records(files[:1]).path)
        status = files[0].stat()
        files[0].write_text(files[0].read_text().replace("x", "y"))  # which only reading it again would show
        os.utime(files[0], ns=(status.st_atime_ns, status.st_mtime_ns))
        for count in (2, 3):
            write_rows(files[count - 1], [{"text": "longer" * count}])
            assert records(files[:count], append=True).ledger["written"] == 1 + count
        with pytest.raises(DataError, match="a.jsonl has changed"):
            records(files, append=True, where="true")


def test_a_failure_is_not_the_functions_because_its_message_says_so(tokenize, tmp_path, small_units):
    rows = [{"text": "a" * 99}] * 99 + [{"text": ["the map function"]}]
    with pytest.raises(DataError, match="the map function.*\n.*\nFinished work is kept") as error:
        tokenize(write_rows(tmp_path / "a.jsonl", rows), map=lambda row: row, overwrite=True)
    assert "the function reads" not in str(error.value)


def test_the_functions_fault_of_the_machine_is_still_that_after_pickling():
    assert type(pickle.loads(pickle.dumps(UserCodeMachineError("no file")))) is UserCodeMachineError


@pytest.mark.parametrize("harm", ["delete", "cut", "delete the tokenizer", "delete all"])
def test_damage_is_reported_by_info_and_mended_by_the_same_command(tokenize, texts, tmp_path, harm):
    source = write_texts(tmp_path / "a.jsonl", texts)
    before = file_hashes(out := tokenize(source).path)
    file = next(Path(out).glob("tokenizer-*/tokenizer.json")) if "tokenizer" in harm else largest_array(out)
    if harm == "delete all":
        shutil.rmtree(file := Path(out, "arrays"))
    elif harm == "cut":
        os.truncate(file, 200)
    else:
        file.unlink()
    assert (shardmill.info(out).status, str(file) in run("info", out, status=1).stdout) == ("damaged", True)
    if harm != "delete all":
        with pytest.raises(DataError, match="missing or cut"):
            tokenize(["more"], append=True)
    assert "missing or cut" in str(tokenize(source))
    assert file_hashes(out) == before


@pytest.mark.parametrize("left", [b"", b"{\n", bytes(900)])
def test_overwrite_mends_a_manifest_that_a_crash_has_emptied(tokenize, tmp_path, left):
    source = write_texts(tmp_path / "a.jsonl", ["a"])
    before = file_hashes(tokenize(source).path)
    (tmp_path / "out/manifest.json").write_bytes(left)
    with pytest.raises(DataError, match="damaged"):
        tokenize(source)
    assert file_hashes(tokenize(source, overwrite=True).path) == before


def test_a_command_that_gave_only_part_of_a_dataset_is_no_repetition(tokenize, tmp_path):
    first, second = (write_texts(tmp_path / f"{name}.jsonl", [name]) for name in "ab")
    tokenize(first)
    tokenize(second, append=True)
    with pytest.raises(DataError, match="it holds .*a.jsonl, which is not among"):
        tokenize(second)


def test_a_job_that_fails_before_any_unit_leaves_no_folder(tokenize, tmp_path):
    with pytest.raises(DataError):
        tokenize(["a"], text_field="body")
    assert not (tmp_path / "out").exists()


def test_rows_of_a_datasets_object_are_known_by_its_fingerprint(tokenize, texts, monkeypatch):
    import datasets

    monkeypatch.setattr("shardmill.jobs.inputs.hub._STAGED_BYTES", 1)
    info = datasets.DatasetInfo(dataset_name="grain")
    chosen = datasets.Dataset.from_dict({"text": texts}, info=info).filter(lambda row: not row["text"].startswith("0"))
    path = tokenize(chosen).path
    assert f"from datasets.Dataset(grain, fingerprint {chosen._fingerprint}), row 299;" in shardmill.show(path, -1)
    assert ".shardmill" not in str(shardmill.info(path))
    assert tokenize(chosen).status == "unchanged"


class TestBanks:
    @pytest.fixture
    def index(self, tmp_path):
        path = shardmill.index(write_samples(tmp_path / "tars/a.tar", range(4)), out=tmp_path / "index", **HERE).path
        shardmill.bank(path, write_bank(tmp_path / "b.pt", [3, 1, 0, 2]), name="teacher", **HERE)
        return path

    def test_an_index_of_the_same_samples_keeps_them(self, index, tmp_path):
        shardmill.index(shutil.move(tmp_path / "tars", tmp_path / "moved"), out=index, overwrite=True, **HERE)
        assert TarImages(index, banks=["teacher"]).targets["teacher"][:][:, 0].tolist() == [3, 1, 0, 2]
        shardmill.verify(index, quiet=True)

    def test_nothing_else_replaces_the_index_until_they_are_pruned(self, index, tokenize, tmp_path):
        other_tar, before = write_samples(tmp_path / "other.tar", [9]), file_hashes(index)
        other = shardmill.index(other_tar, out=tmp_path / "other", **HERE).path
        for replace in (
            lambda: tokenize(["a"], "index", overwrite=True),
            lambda: shardmill.pull(other, index, overwrite=True),
            lambda: RecordWriter(index, overwrite=True),
            lambda: shardmill.index(other_tar, out=index, overwrite=True, **HERE),
        ):
            with pytest.raises(DataError, match="the bank 'teacher', which would be lost.*shardmill prune"):
                replace()
            assert before.items() <= file_hashes(index).items()
        with pytest.raises(DataError, match="no bank, attribute or selection 'techer'. It has 'teacher'"):
            shardmill.prune(index, "techer")
        assert "Dropping the bank 'teacher'" in run("prune", index, "teacher").stdout
        assert shardmill.index(other_tar, out=index, overwrite=True, **HERE).resumed_units == 1
        assert file_hashes(index) == file_hashes(other)

    def test_a_damaged_one_is_made_again(self, index, tmp_path):
        before = file_hashes(index)
        vectors = Dataset.open(index).manifest.banks["teacher"].vectors
        Path(index, vectors.list_name).unlink()
        assert "The bank 'teacher' is damaged" in str(shardmill.index(tmp_path / "tars/a.tar", out=index, **HERE))
        assert "being made again" in str(shardmill.bank(index, tmp_path / "b.pt", name="teacher", **HERE))
        assert file_hashes(index) == before

    def test_finishing_one_leaves_anothers_unfinished_work_until_prune(self, index, tmp_path, monkeypatch):
        def interrupted():
            convert = ConvertWork.__call__

            def first_only(self, file):
                if "_1" in file.source.url:
                    raise KeyboardInterrupt
                return convert(self, file)

            with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
                patch.setattr(ConvertWork, "__call__", first_only)
                shardmill.bank(index, tmp_path / "parts", name="slow", overwrite=True, **HERE)

        for part in range(2):
            write_bank(tmp_path / f"parts/features_{part}.pt", [part], width=9)
        before = file_hashes(index)
        interrupted()
        assert "Dropping the 1 finished units of an unfinished `bank --name slow`" in str(shardmill.prune(index))
        assert (file_hashes(index), shardmill.prune(index).status) == (before, "unchanged")
        interrupted()
        shardmill.bank(index, tmp_path / "b.pt", name="quick", **HERE)
        assert "1 of 2 units: `bank --name slow`" in str(shardmill.info(index))
        assert shardmill.bank(index, tmp_path / "parts", name="slow", **HERE).resumed_units == 1
