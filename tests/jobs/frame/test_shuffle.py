import random

import numpy as np
import pytest

from shardmill.jobs.frame import shuffle
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.request import Request
from shardmill.jobs.frame.runner import InlineRunner
from shardmill.jobs.frame.shuffle import ByHash, ByPosition
from shardmill.jobs.frame.stage import Receipt
from shardmill.jobs.options import JobOptions
from shardmill.storage.folder import Folder


@pytest.fixture
def build(tmp_path):
    build = Build(Folder(str(tmp_path)), InlineRunner(), JobOptions(quiet=True))
    with build.running():
        build.name(Request(title="test", kind="records"))
        yield build


def shuffled_from(build, partitioning, emitted):
    receipts = [Receipt({"runs": partitioning.write_run(build.folder, records)}) for records in emitted]
    return shuffle.shuffle(build, "records", partitioning, receipts)


def keyed(rng, kind, count):
    """Keys, a partitioning for them, and the partition of each key by plain arithmetic."""
    if kind == "position":
        keys = [rng.randrange(300) for _ in range(count)]
        partitioning = ByPosition.fitting(np.dtype([("key", "<i8"), ("number", "<i8")]), 300)
        return sorted(keys) if rng.random() < 0.5 else keys, partitioning, lambda key: key // shuffle.UNIT_RECORDS
    hashes = rng.choices([rng.getrandbits(64) for _ in range(rng.choice([1, 5, 999]))] + [0, 2**64 - 1], k=count)
    partitioning = ByHash.fitting(np.dtype([("key", kind), ("number", "<i8")]), count)
    if kind == "<u8":
        return hashes, partitioning, lambda key: key * partitioning.partitions >> 64
    keys = [value.to_bytes(8) + bytes(8) for value in hashes]
    return keys, partitioning, lambda key: int.from_bytes(key) * partitioning.partitions >> 128


@pytest.mark.parametrize("kind", ["<u8", "S16", "position"])
@pytest.mark.parametrize("seed", range(6))
def test_each_partition_has_its_records_in_the_order_of_their_emitting(build, monkeypatch, kind, seed):
    rng = random.Random(seed)
    for name, values in {"UNIT_RECORDS": [9, 40], "MOST_RUNS": [2, 5, 99], "RUNS_COMBINED": [2, 3]}.items():
        monkeypatch.setattr(shuffle, name, rng.choice(values))
    keys, partitioning, partition_of = keyed(rng, kind, rng.choice([1, 50, 200]))
    records = np.array(list(zip(keys, range(len(keys)), strict=True)), partitioning.record)
    emitted = np.split(records, sorted(rng.choices(range(len(keys)), k=15)))
    shuffled = shuffled_from(build, partitioning, emitted)
    found = [shuffled.read(unit)["number"].tolist() for unit in shuffled.units()]
    assert found == [[n for n, key in enumerate(keys) if partition_of(key) == part] for part in range(len(found))]
    assert sum(map(len, found)) == shuffled.count == len(keys)


def test_no_unit_visits_many_runs_or_holds_much_more_than_one(build, monkeypatch):
    for name, value in {"UNIT_RECORDS": 200, "MOST_RUNS": 4, "RUNS_COMBINED": 4}.items():
        monkeypatch.setattr(shuffle, name, value)
    by_hash, rng = ByHash.fitting(np.dtype([("key", "<u8")]), 64 * 200), np.random.default_rng(0)
    emitted = rng.integers(2**64, size=(64, 200), dtype="<u8").view(by_hash.record)
    visits, read_run = [], shuffle._read_run
    monkeypatch.setattr(shuffle, "_read_run", lambda *arguments: visits.append(1) or read_run(*arguments))
    shuffled = shuffled_from(build, by_hash, emitted)
    assert max(run.files["records"][1] for run in shuffled.runs) < 400
    assert sum(len(shuffled.read(unit)) for unit in shuffled.units()) == 64 * 200
    assert len(visits) < 64 * 64 / 3  # every partition in every run would be 64 * 64
