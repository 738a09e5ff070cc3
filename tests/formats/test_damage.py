import json
import os
import random
import resource
import shutil
from pathlib import Path

import numpy as np
import pytest

import shardmill
from shardmill import DataError, ShardmillError
from shardmill.formats.table.column import Column, Ragged, Segment
from shardmill.loaders import TokenDocuments
from shardmill.storage.files import Source
from tests.helpers import file_hashes, resign, run


@pytest.fixture
def dataset(tokenize, texts):
    return Path(tokenize(texts[:40], val_ratio=0.2).path)


def test_verify_names_any_changed_cut_or_missing_file(dataset):
    assert "all is whole" in shardmill.verify(dataset, quiet=True)
    for file in (path for path in dataset.rglob("*") if path.is_file()):
        data = file.read_bytes()
        for damaged in (data[:-9] + bytes([data[-9] ^ 1]) + data[-8:], data[:-9], None):
            file.write_bytes(damaged) if damaged else file.unlink()
            with pytest.raises(DataError, match=file.name):
                shardmill.verify(dataset, quiet=True)
        file.write_bytes(data)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda body: body.update(version=4), "version 4.*Upgrade"),
        (lambda body: body["tokenizer"].update(id_limit=9), "outside the vocabulary"),
        (lambda body: body["ledger"].update(read=41), "ledger does not balance"),
        (lambda body: body.update(fingerprint="0"), "fingerprint"),
        (lambda body: body["splits"]["val"].update(rows=1), "not the list of shards"),
    ],
)
def test_a_manifest_that_disagrees_is_refused(dataset, change, message):
    resign(dataset / "manifest.json", change)
    with pytest.raises(DataError, match=message):
        shardmill.verify(dataset, quiet=True)


def test_no_edit_of_a_manifest_gives_a_stray_exception(dataset):
    def places(value):
        for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
            yield value, key
            yield from places(value[key])

    def mutate(body):
        holder, key = rng.choice(list(places(body)))
        holder[key] = rng.choice([None, -1, 0, 2**61, "../x", "<i4", "ends", [], {}, 1.5])

    rng, original, refused = random.Random(0), (dataset / "manifest.json").read_bytes(), 0
    for _ in range(400):
        resign(dataset / "manifest.json", mutate)
        try:
            str(shardmill.info(dataset)), TokenDocuments(dataset)[0], shardmill.verify(dataset, workers=1, quiet=True)
        except DataError as error:
            refused += str(dataset) in str(error)
        (dataset / "manifest.json").write_bytes(original)
    assert refused > 300


def test_a_huge_or_deep_manifest_is_refused_under_a_memory_cap(dataset):
    (dataset / "manifest.json").write_text("[" * 10**6)
    with pytest.raises(DataError, match="manifest.json is damaged"):
        shardmill.info(dataset)
    os.truncate(dataset / "manifest.json", 50 << 30)
    assert "larger than 16 MiB" in run("info", dataset, status=1, limits={resource.RLIMIT_DATA: 1 << 30}).stderr


@pytest.mark.parametrize(
    "change",
    [
        lambda body: body["tokenizer"]["files"].update({"../../mine/a.npy": {"sha256": "0" * 64, "size": 1}}),
        lambda body: body.update(superseded=["../../mine/a"]),
        lambda body: body["sources"]["shards"].update(sha256="../../mine/a"),
        lambda body: body["splits"].update({"../mine/a": body["splits"]["val"]}),
    ],
)
def test_no_path_in_a_manifest_reaches_outside(dataset, tokenize, tmp_path, change):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/a.npy").write_text("mine")
    before = file_hashes(tmp_path / "mine")
    resign(dataset / "manifest.json", change)
    for act in (
        shardmill.info,
        lambda path: shardmill.pull(path, tmp_path / "copy"),
        lambda path: shardmill.export(path, format="npy", out=tmp_path / "x"),
    ):
        with pytest.raises(DataError, match="manifest.json is damaged"):
            act(dataset)
    tokenize(["new"], overwrite=True)
    assert file_hashes(tmp_path / "mine") == before


@pytest.mark.parametrize("pattern", ["arrays", "arrays/*"])
def test_a_linked_folder_is_not_written_through(dataset, tokenize, tmp_path, pattern):
    folder = next(dataset.glob(pattern))
    folder.symlink_to(shutil.move(folder, tmp_path / "elsewhere"))
    assert shardmill.info(dataset).status == "complete"
    with pytest.raises(DataError, match="is a link"):
        tokenize(["new"], overwrite=True)


def test_another_tools_manifest_is_never_replaced(tokenize, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/manifest.json").write_text(json.dumps({"name": "mine"}))
    with pytest.raises(ShardmillError, match="not a shardmill manifest"):
        tokenize(["a"], overwrite=True)


def test_offsets_are_64_bit(tmp_path):
    """Two shards of 2**32 + 2 documents each, in sparse files: all empty but a long one and a last one."""
    rows, values = 2**32 + 2, 2**33 + 3

    def sparse(name, count, tail):
        with open(tmp_path / name, "wb") as file:
            file.seek((count - len(tail)) * tail.itemsize)
            file.write(tail.tobytes())
        return Column.of([Segment(Source.at(str(tmp_path / name)), tail.dtype, 0, count)] * 2)

    ragged = Ragged(sparse("ids", values, np.uint16([7, 8, 9])), sparse("ends", rows, np.int64([values - 3, values])))
    assert (len(ragged), ragged[2 * rows - 1].tolist()) == (2 * rows, [7, 8, 9])
    assert [int(bound[0]) for bound in ragged.bounds(np.array([2 * rows - 1]))] == [2 * values - 3, 2 * values]
    assert ragged.row_at(2 * values - 1) == 2 * rows - 1
    assert ragged.values.windows([values - 2], 4).tolist() == [[8, 9, 0, 0]]
