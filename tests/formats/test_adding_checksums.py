"""`checksum` on the datasets that versions 1 and 2 stored."""

import json
import pickle
import shutil

import pytest

import shardmill
from shardmill import DataError
from shardmill.base.errors import DamagedData
from shardmill.formats.dataset import Dataset
from shardmill.jobs import checksum as job
from shardmill.loaders import TokenDocuments
from shardmill.storage.remote import filesystem
from tests.formats.flips import damaged, file_of
from tests.formats.test_stored_versions import STORED, loaders
from tests.helpers import HERE, array_file, file_hashes, write_texts


def checksum(path):
    return shardmill.checksum(path, **HERE)


def copy_of(name, tmp_path):
    return shutil.copytree(STORED / name, tmp_path / name)


def append(path, text):
    tokenizer, source = shardmill.info(path).tokenizer["folder"], write_texts(path.with_name(f"{text}.jsonl"), [text])
    shardmill.tokenize(source, tokenizer=tokenizer, out=path, val_ratio=0.3, append=True, **HERE)


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_it_changes_no_array_no_fingerprint_and_no_batch(version, tmp_path):
    copy = copy_of(version, tmp_path)
    opened_before, saved = loaders(copy), json.loads((copy / "loader-states.json").read_text())
    for kind in ("tokens", "sft", "records", "tars"):
        path, fingerprint = copy / kind, shardmill.info(copy / kind).fingerprint
        inodes = {path / name: (path / name).stat().st_ino for name in Dataset.open(path).files()}
        assert "shardmill checksum" in shardmill.verify(path, quiet=True)
        assert "shardmill checksum" in str(shardmill.info(path))
        assert checksum(path).status == "written"
        assert {file: file.stat().st_ino for file in inodes} == inodes
        assert (shardmill.info(path).version, shardmill.info(path).fingerprint) == (3, fingerprint)
        assert shardmill.verify(path, quiet=True).endswith("all is whole.")
        assert checksum(path).status == "unchanged"
    for name, loader in [*opened_before.items(), *loaders(copy).items()]:
        loader.load_state_dict(saved[name]["state"])
        assert [*loader, *loader] == saved[name]["rest of this epoch and the next"]


@pytest.mark.parametrize("name", ["v1/tokens", "v2/chosen", "v2/pictures"])
def test_damage_in_any_array_is_noticed_afterwards(name, tmp_path):
    checksum(path := copy_of(name, tmp_path))
    dataset = Dataset.open(path)
    for table in map(dataset.read, dataset.manifest.tables()):
        for column in table.table.columns if len(table) else ():
            segment = table.segment(column, 0)
            with damaged(path / segment.source.url, segment.source.size - 1), pytest.raises(DamagedData):
                segment.read(0, segment.count)


def test_it_never_vouches_for_a_damaged_file(tmp_path):
    path = copy_of("v2/tokens", tmp_path)
    manifest = (path / "manifest.json").read_bytes()
    with damaged(file := file_of(path)), pytest.raises(DamagedData, match=f"{file.name} is damaged: its SHA-256"):
        checksum(path)
    file.rename(tmp_path / "away")
    with pytest.raises(DataError, match=f"{file.name} is missing"):
        checksum(path)
    assert (path / "manifest.json").read_bytes() == manifest


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_it_resumes_to_the_same_bytes(version, tmp_path, monkeypatch):
    checksum(calm := copy_of(f"{version}/tokens", tmp_path / "calm"))
    path, work, units = copy_of(f"{version}/tokens", tmp_path), job._WriteChecksums.__call__, []

    def stop_at_the_third(self, unit):
        units.append(unit)
        if len(units) == 3:
            raise KeyboardInterrupt
        return work(self, unit)

    monkeypatch.setattr(job, "_UNIT_SHARDS", 1)
    monkeypatch.setattr(job._WriteChecksums, "__call__", stop_at_the_third)
    with pytest.raises(KeyboardInterrupt):
        checksum(path)
    assert checksum(path).resumed_units == 2
    assert file_hashes(path) == file_hashes(calm)


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_old_and_new_shards_share_a_table_and_open_loaders_outlast_all_changes(version, tmp_path):
    path = copy_of(f"{version}/tokens", tmp_path)
    opened = []
    for change in (
        lambda: append(path, "spelt"),
        lambda: checksum(path),
        lambda: append(path, "maize"),
        lambda: append(path, "millet"),
    ):
        opened.append((pickle.dumps(TokenDocuments(path)), [ids.tolist() for ids in TokenDocuments(path)]))
        change()
        assert ("no checksums" in shardmill.verify(path, quiet=True)) == (len(opened) == 1)
    shardmill.prune(path, quiet=True)
    for pickled, documents in opened:
        assert [ids.tolist() for ids in pickle.loads(pickled)] == documents
    with damaged(file_of(path)), pytest.raises(DamagedData):
        pickle.loads(opened[2][0])[0]  # its own lists are gone, and it still checks


@pytest.mark.parametrize("lost", ["checksums", "extras"])
def test_it_makes_lost_checksums_again(tokenize, texts, tmp_path, lost):
    before = file_hashes(path := tokenize(texts[:9]).path)
    extras = Dataset.open(path).manifest.splits["train"].extras
    (file_of(path, "checksums") if lost == "checksums" else array_file(path, extras.sha256)).unlink()
    checksum(path)
    assert file_hashes(path) == before


def test_it_works_on_a_bucket(s3, tmp_path):
    filesystem(s3.url).put(f"{STORED}/v1/tokens/", s3.url, recursive=True)
    checksum(s3.url)
    checksum(local := copy_of("v1/tokens", tmp_path))
    assert Dataset.open(s3.url).manifest == Dataset.open(local).manifest
    assert shardmill.verify(s3.url, quiet=True).endswith("all is whole.")


@pytest.mark.parametrize(("name", "format"), [("chosen", "parquet"), ("tars", "npz")])
def test_an_export_is_still_known_as_that_of_the_same_content(tmp_path, name, format):
    job = {"path": copy_of("v2", tmp_path) / name, "format": format, "out": tmp_path / "export", **HERE}
    shardmill.export(**job)
    checksum(job["path"])
    assert shardmill.export(**job).status == "unchanged"
