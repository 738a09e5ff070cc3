"""The join by itself, on sides that are neither a bank nor files, against a dictionary."""

import random
from collections import Counter

import numpy as np
import pytest

from shardmill.formats.dataset.attachments import VALUE_COLUMNS
from shardmill.formats.rows.attributes import Values, read_stored
from shardmill.formats.table import TableReader, write_shards, write_table
from shardmill.formats.tars.index import hash_keys
from shardmill.jobs.attach.join import PAYLOAD_HASH, KeyBatch, Side, hash_join, payloads
from shardmill.jobs.frame import shuffle
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.request import Request
from shardmill.jobs.frame.runner import InlineRunner
from shardmill.jobs.options import JobOptions
from shardmill.jobs.stored.units import Positions
from shardmill.storage.folder import Folder

pytestmark = pytest.mark.usefixtures("small_stages")


class Numbers(Side):
    def __init__(self, name, keys, hash_of=lambda key: hash_keys([b"%d" % key]).tobytes(), **carried):
        super().__init__(name, keys, len(keys))
        self.hashes, self.columns = np.frombuffer(b"".join(map(hash_of, keys)), "S16"), carried
        self.carried = tuple(carried)

    def batches(self, unit):
        rows = np.arange(unit.start, unit.stop)
        yield KeyBatch(self.hashes[rows], rows, {name: np.array(column)[rows] for name, column in self.columns.items()})


@pytest.fixture
def build(tmp_path):
    build = Build(Folder(str(tmp_path / "work")), InlineRunner(), JobOptions(quiet=True))
    with build.running():
        build.name(Request(title="join", kind="records"))
        yield build


def pairs_of(matches):
    return sorted(pair for unit in matches.pairs.units() for pair in matches.pairs.read(unit).tolist())


def sent(build, type_, values, probe_keys, step):
    """The payloads that arrive, where each build row's key is its number."""
    schema = VALUE_COLUMNS[type_]
    table = write_table(build.folder, schema, write_shards(build.folder, schema, Values.of(type_, values).columns))
    matches = hash_join(build, Numbers("build", list(range(len(values)))), Numbers("probe", probe_keys), step)
    [arrived] = payloads.send_payloads(build, "x", matches, table, Positions([len(probe_keys)], step))
    return read_stored(TableReader(build.folder, arrived), type_, 0, arrived.rows).to_list()


@pytest.mark.parametrize("seed", range(2))
def test_the_matches_and_the_counts_are_those_of_a_dictionary(build, seed):
    rng = random.Random(seed)
    built, probed = ([rng.randrange(30) for _ in range(count)] for count in (25, 30))
    matches = hash_join(build, Numbers("build", built), Numbers("probe", probed, twice=[2 * key for key in probed]))
    first_row, uses = {key: built.index(key) for key in built}, Counter(probed)
    assert pairs_of(matches) == sorted((first_row[key], row, 2 * key) for row, key in enumerate(probed) if key in built)
    for finding, rows in (
        (matches.unmatched_probe, [row for row, key in enumerate(probed) if key not in built]),
        (matches.unmatched_build, [row for key, row in first_row.items() if not uses[key]]),
        (matches.shared, [row for key, row in first_row.items() if uses[key] > 1]),
        (matches.duplicates, [row for row, key in enumerate(built) if row != first_row[key]]),
    ):
        assert (finding.count, finding.first_rows) == (len(rows), rows[:3])
    shared = matches.shared.first_rows[-1]
    assert matches.probe_rows_of(shared, 2) == [row for row, key in enumerate(probed) if key == built[shared]][:2]


@pytest.mark.parametrize("byte", [0, 7, 8, 15])
def test_every_byte_of_a_hash_counts(build, byte):
    def hash_of(key):
        return bytes(byte) + bytes([key]) + bytes(15 - byte)

    matches = hash_join(build, Numbers("build", [0, 1, 255], hash_of), Numbers("probe", [255, 2, 0], hash_of))
    assert pairs_of(matches) == [(0, 2), (2, 0)]


@pytest.mark.parametrize(("values", "conflict"), [([5, 6, 5, 6, 5], []), ([5, 6, 5, 7, 8], [1, 3])])
def test_only_duplicates_with_another_payload_conflict(build, values, conflict):
    matches = hash_join(build, Numbers("build", [1, 2, 1, 2, 1], **{PAYLOAD_HASH: values}), Numbers("probe", [1]))
    assert (matches.duplicates.count, matches.conflict) == (3, conflict)


@pytest.mark.parametrize(
    ("type_", "values"),
    [
        ("string", ["", "a" * 23, None, "é" * 12, "b" * 1000]),
        ("integer", [0, -1, None, 2**62, 7]),
        ("float16 vector", [[], [0.5] * 12, None, [1.0], list(range(100))]),
        ("spans", [[], [[0, 1]], None, [[2, 3], [4, 5]], [[n, n + 1] for n in range(9)]]),
    ],
)
def test_payloads_of_any_length_arrive_whole(build, type_, values):
    keys = [4, 9, 0, 1, 2, 3, 4, 0]
    arrived = [np.asarray(value).tolist() for value in sent(build, type_, values, keys, step=3)]
    assert arrived == [values[key] if key < len(values) else None for key in keys]


def test_a_long_payload_that_most_rows_share_is_never_held_for_all_of_them(build, monkeypatch):
    monkeypatch.setattr(shuffle, "UNIT_RECORDS", 64)
    monkeypatch.setattr(shuffle, "MOST_RUNS", 512)
    held, cut, assemble = [], payloads._cut, payloads._AssembleFragments._columns
    monkeypatch.setattr(payloads, "_cut", lambda *given: held.append(len(made := cut(*given))) or made)
    monkeypatch.setattr(
        payloads._AssembleFragments, "_columns", lambda *given: held.append(len(given[1])) or assemble(*given)
    )
    values, keys = ["short", "".join(map(str, range(190)))], [1] * 20 + [0, 2] + [1] * 20  # 20 fragments
    assert sent(build, "string", values, keys, step=32) == [[*values, None][key] for key in keys]
    assert max(held) <= 64 + 20
