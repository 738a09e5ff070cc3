import datetime
import random

import numpy as np
import pytest

import shardmill
from shardmill import DataError, UsageError
from shardmill.formats.table import ShardWriter
from shardmill.loaders import Records, RecordWriter
from tests.helpers import arrays_in


def random_value(rng, depth=0):
    scalars = [None, True, -1, 2**64, -(2**70), 1.5, float("nan"), "é\0", b"\xff", np.float16(2), np.bool_(True)]
    arrays = [np.arange(6, dtype=">i2").reshape(2, 3).T, np.zeros((0, 2)), np.array(["ab", "é"]), np.array(3)]
    if depth == 3 or rng.random() < 0.5:
        return rng.choice(scalars + arrays)
    items = [random_value(rng, depth + 1) for _ in range(rng.randint(0, 3))]
    return rng.choice([items, tuple(items), dict(zip(["a", 1, (2, b"x")], items, strict=False))])


def test_records_come_back_with_their_types_across_files(tmp_path):
    rng = random.Random(0)
    records = [{"value": random_value(rng), "length": n} for n in range(600)]
    with RecordWriter(tmp_path, shard_bytes=2000) as writer:
        for start in range(0, 600, 7):
            writer.add_items(records[start : start + 7])
    store = Records(tmp_path)
    assert repr(list(store)) == repr(records)
    assert (store[-1]["length"], store.length_list) == (599, list(range(600)))
    assert len(arrays_in(tmp_path)) > 40
    with pytest.raises(IndexError):
        store[-601]
    shardmill.verify(tmp_path)


@pytest.mark.parametrize("value", [{1}, datetime.UTC, np.array([None]), object(), "\ud800"])
def test_another_type_is_a_clear_error_and_nothing_else_is_lost(tmp_path, value):
    with RecordWriter(tmp_path) as writer, pytest.raises(DataError, match="a record cannot"):
        writer.add_items([{"a": 1}, {"a": [value]}])
    assert list(Records(tmp_path)) == [{"a": 1}]
    with pytest.raises(DataError, match="no whole number under `length`"):
        _ = Records(tmp_path).lengths


@pytest.mark.parametrize("count", [1, 500])
def test_a_background_failure_reaches_the_caller_and_leaves_no_index(tmp_path, monkeypatch, count):
    monkeypatch.setattr(ShardWriter, "_publish", lambda self: 1 / 0)
    with pytest.raises(ZeroDivisionError), RecordWriter(tmp_path / "store", shard_bytes=100) as writer:
        writer.add_items([{"a": 1}] * count)
    assert not (tmp_path / "store").exists()
    with pytest.raises(UsageError, match="failed"):
        writer.finalize()


def test_a_store_is_replaced_only_on_request(tmp_path):
    RecordWriter(tmp_path).finalize()
    assert len(Records(tmp_path)) == 0
    with pytest.raises(DataError, match="overwrite=True"):
        RecordWriter(tmp_path)
    with RecordWriter(tmp_path, overwrite=True) as writer:
        writer.add_items([{}])
    assert list(Records(tmp_path)) == [{}]
