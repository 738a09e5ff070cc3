"""`index`, `bank` and `export` with units so small that every stage has several, and the shuffle has to combine."""

import json
import pickle
import random
import shutil
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import shardmill
from shardmill import DataError, MachineError
from shardmill.formats.dataset import Dataset
from shardmill.jobs.export import staging
from shardmill.loaders import Records, TarImages, TarSamples
from tests.helpers import HERE, arrays_in, file_hashes, stored, write_rows, write_tar
from tests.small_stages import SMALL, script

KILL_AFTER_ONE_UNIT = """
import os, signal
from shardmill.jobs.frame.workers import Workers
run = Workers.run
def run_until_killed(self, label, *arguments, **options):
    for result in run(self, label, *arguments, **options):
        if label == {stage!r}:
            os.kill(os.getpid(), signal.SIGKILL)
        yield result
Workers.run = run_until_killed
"""


@pytest.fixture(autouse=True)
def small_stages(monkeypatch):
    for name, value in SMALL.items():
        monkeypatch.setattr(name, value)


def write_tars(folder, keys, each=8):
    """An image is its own name, and a JSON has its key backwards."""
    for start in range(0, len(keys), each):
        members = []
        for key in keys[start : start + each]:
            members += [(f"{key}.json", json.dumps({"uid": key[::-1]}).encode()), (f"{key}.jpg", key.encode())]
        write_tar(folder / f"{start:03d}.tar", members)
    return str(folder)


def write_features(folder, keys, each=9):
    """A vector is its row."""
    folder.mkdir()
    for part, start in enumerate(range(0, len(keys), each)):
        own = keys[start : start + each]
        np.savez(folder / f"{part}.npz", keys=own, emb=start + np.arange(len(own), dtype="f4")[:, None])
    return str(folder)


@pytest.mark.parametrize("job", ["index", "bank", "export"])
def test_a_kill_in_each_stage_resumes_to_the_same_bytes(tmp_path, tokenize, texts, job):
    keys = [f"k{n}" for n in range(24)]
    tars, features = write_tars(tmp_path / "tars", keys), write_features(tmp_path / "features", keys[:1:-1])
    tokens = tokenize(texts, "tokens").path if job == "export" else None
    (tmp_path / "killed").mkdir()
    if job == "bank":
        shardmill.index(tars, out=tmp_path / "killed", **HERE)

    def arguments(name):
        out = str(tmp_path / name)
        return (
            HERE
            | {
                "index": {"tars": tars, "out": out},
                "bank": {"index": out, "files": features, "name": "b"},
                "export": {"path": tokens, "format": "freqtok", "shuffle": 1, "out": out},
            }[job]
        )

    def finished_copy(name):
        shutil.copytree(tmp_path / "killed", tmp_path / name)
        return getattr(shardmill, job)(**arguments(name))

    calm = finished_copy("calm")
    assert len(calm.stages) == {"index": 4, "bank": 10, "export": 1}[job]
    for number, stage in enumerate(calm.stages):
        killed = script(job, arguments("killed"), KILL_AFTER_ONE_UNIT.format(stage=stage))
        assert subprocess.run([sys.executable, "-c", killed]).returncode == -signal.SIGKILL
        assert (f"stage {stage!r}" in str(shardmill.info(tmp_path / "killed"))) == (number > 0)
        resumed = finished_copy(f"resumed-{number}")
        assert file_hashes(resumed.path) == file_hashes(calm.path)
        units = [counts["units"] for counts in calm.stages.values()]
        assert [counts["resumed_units"] for counts in resumed.stages.values()][: number + 1] == [*units[:number], 1]
        assert units[number] > 1
        assert "not used" not in str(resumed)


@pytest.mark.parametrize("seed", range(3))
def test_the_look_up_and_the_count_of_duplicates_hold_through_appends(tmp_path, seed):
    rng = random.Random(seed)
    keys = [f"k{n}" for _ in range(6) for n in rng.sample(range(40), 8)]
    tars = sorted(Path(write_tars(tmp_path / "tars", keys)).iterdir())
    for stop in (3, 4, 6):
        summary = shardmill.index(tars[:stop], out=tmp_path / "index", append=True, **HERE)
        counts, samples = Counter(keys[: 8 * stop]), TarSamples(summary.path)
        single = [key for key, count in counts.items() if count == 1]
        assert summary.duplicate_keys == len(counts) - len(single)
        assert [samples.row(key) for key in single] == [keys.index(key) for key in single]
        assert list(map(TarImages(summary.path, keys=single).key, range(len(single)))) == single
        for key in counts.keys() - single:
            with pytest.raises(KeyError, match="ambiguous"):
                samples.row(key)
            with pytest.raises(DataError, match="ambiguous"):
                TarImages(summary.path, keys=[single[0], key])
    shardmill.verify(summary.path, quiet=True)


def test_a_loader_that_was_open_through_several_appends_still_finds_its_keys(tmp_path):
    tars = sorted(Path(write_tars(tmp_path / "tars", [f"k{n}" for n in range(24)])).iterdir())
    samples = TarSamples(shardmill.index(tars[0], out=tmp_path / "index", **HERE).path)
    for tar in tars[1:]:
        shardmill.index(tar, out=tmp_path / "index", append=True, **HERE)
    assert (samples.row("k7"), len(pickle.loads(pickle.dumps(samples)))) == (7, 8)
    manifest = Dataset.open(tmp_path / "index").manifest
    kept = [np.load(file) for file in arrays_in(tmp_path / "index") if file.stem in manifest.outgrown]
    assert not manifest.superseded
    assert sorted(array.dtype.names[0] for array in kept) == ["checksums"] * 3 + ["rows"] * 3  # lists, and no data


def test_the_disk_grows_linearly_with_the_appends_and_open_loaders_keep_their_rows(tmp_path):
    out, sizes, pickled = tmp_path / "out", {}, {}
    for count in range(1, 61):
        source = write_rows(tmp_path / f"{count}.jsonl", [{"n": count}])
        shardmill.records(source, out=out, keep="n", append=True, **HERE)
        sizes[count], pickled[count] = sum(file.stat().st_size for file in out.rglob("*.*")), pickle.dumps(Records(out))
    assert sizes[60] - sizes[40] < 1.05 * (sizes[40] - sizes[20])
    shardmill.prune(out, quiet=True)
    for count in (1, 30, 59):
        records = pickle.loads(pickled[count])
        assert [record["n"] for record in records] == records.attribute("n").tolist() == list(range(1, count + 1))


@pytest.mark.parametrize("key_field", [None, "json.uid"])
@pytest.mark.parametrize("seed", range(3))
def test_the_join_is_that_of_a_dictionary(tmp_path, seed, key_field):
    rng = random.Random(seed)
    keys, wanted = ([f"k{n}" for n in rng.sample(range(50), 30)] for _ in range(2))
    index = shardmill.index(write_tars(tmp_path / "tars", keys), out=tmp_path / "index", **HERE).path
    features = write_features(tmp_path / "features", [key[::-1] if key_field else key for key in wanted])
    summary = shardmill.bank(index, features, name="b", key_field=key_field, **HERE)
    images = TarImages(index, banks=["b"], missing="drop")
    found = [(images.key(row), images.targets["b"][row].item()) for row in range(len(images))]
    assert found == [(key, row) for row, key in enumerate(wanted) if key in keys]
    lacking = [key for key in keys if key not in wanted]
    assert f"Samples without a vector: {len(lacking)}, such as {str(lacking[:3])[1:-1]}." in summary.remarks
    assert summary.banks["b"]["vectors_without_sample"] == len(wanted) - len(found)


def test_named_images_are_joined_in_every_unit(tmp_path):
    names = [f"{n}.{field}" for n in range(20) for field in ("v2.png", "jpg", "v2.jpg")[: 1 + n % 3]]
    index = shardmill.index(write_tar(tmp_path / "a.tar", [(n, n.encode()) for n in names]), out=tmp_path / "i", **HERE)
    shardmill.bank(index.path, write_features(tmp_path / "f", [f"{n}.v2" for n in range(20)]), name="b", **HERE)
    dataset = Dataset.open(index.path)
    members = dataset.read(dataset.manifest.banks["b"].links).column("member").fetch(0, 20)
    assert [names[member] for member in members] == [f"{n}.v2.{'jpg' if n % 3 == 2 else 'png'}" for n in range(20)]
    with pytest.raises(DataError, match="'0' and '0.v2' are duplicates: they name one image"):
        shardmill.bank(index.path, write_features(tmp_path / "g", ["0", "0.v2"]), name="c", **HERE)


@pytest.mark.parametrize("shuffle", [None, 3])
@pytest.mark.parametrize("format", ["freqtok", "npy", "megatron"])
def test_a_file_written_in_chunks_is_the_one_written_whole(tokenize, texts, tmp_path, monkeypatch, format, shuffle):
    job = {"path": tokenize(texts).path, "format": format, "shuffle": shuffle, **HERE}
    assert shardmill.export(**job, out=tmp_path / "cut").units > 3
    monkeypatch.setattr(staging, "CHUNK_BYTES", 1 << 30)
    assert shardmill.export(**job, out=tmp_path / "whole").units < 3
    assert file_hashes(tmp_path / "cut") == file_hashes(tmp_path / "whole")


def test_a_disk_that_loses_a_chunk_fails_the_export(tokenize, texts, tmp_path, monkeypatch):
    write = staging._InSharedFile.write

    def last_writer_wins(self, folder):
        folder.remove([self.name])
        return write(self, folder)

    job = {"path": tokenize(texts).path, "format": "npy", "out": tmp_path / "export", **HERE}
    with monkeypatch.context() as patch, pytest.raises(MachineError, match=r"not kept .* train.npy \(bytes 0 to"):
        patch.setattr(staging._InSharedFile, "write", last_writer_wins)
        shardmill.export(**job)
    assert not (tmp_path / "export").exists()
    assert shardmill.export(**job).resumed_units == 0
    assert np.load(tmp_path / "export/train.npy").tolist() == np.concatenate(stored(job["path"])).tolist()
