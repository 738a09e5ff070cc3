import hashlib
import json
import os
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import shardmill
from shardmill.loaders import TokenStream, TokenWindows, load_data
from tests.helpers import HERE

CONFIG = SimpleNamespace(vocab_size=100, block_size=3)


@pytest.fixture
def load(tmp_path):
    np.arange(10, dtype="<i4").tofile(tmp_path / "a.bin")
    np.arange(50, 59, dtype="<i4").tofile(tmp_path / "b.bin")
    (tmp_path / "odd.bin").write_bytes(bytes(41))
    (tmp_path / "link.bin").symlink_to("a.bin")
    (tmp_path / "READY").write_text("stale")

    def load(**settings):
        (tmp_path / "dataset.json").write_text(json.dumps({"train": ["a.bin"]} | settings))
        return load_data(tmp_path / "dataset.json", CONFIG)

    return load


def test_windows_stay_inside_their_entries(load, tmp_path):
    train, validation = load(
        train=["a.bin", {"bin": "b.bin", "offset_tokens": 1, "tokens": 4}],
        validation=[{"path": "b.bin", "offset_tokens": 5}],
    )
    assert pickle.loads(pickle.dumps(train)).batch(0, train.windows).tolist() == [
        [0, 1, 2, 3],
        [4, 5, 6, 7],
        [51, 52, 53, 54],
    ]
    assert (validation.window(0).tolist(), validation.window(0).dtype) == ([55, 56, 57, 58], torch.int64)
    assert train.identity[1] == {
        "path": str(tmp_path / "b.bin"),
        "tokens": 4,
        "offset_tokens": 1,
        "size": 36,
        "mtime_ns": (tmp_path / "b.bin").stat().st_mtime_ns,
        "sha256": None,
    }
    for outside in (3, -1):
        with pytest.raises(IndexError):
            train.window(outside)
    assert load()[1] is None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train": ["odd.bin"]}, "no multiple of 4"),
        ({"train": [{"path": "a.bin", "offset_tokens": 10}]}, "empty or outside"),
        ({"train": [{"path": "a.bin", "offset_tokens": 5, "tokens": 6}]}, "empty or outside"),
        ({"train": [{"path": "a.bin", "tokens": 8}]}, "no offset_tokens"),
        ({"train": [{"path": "a.bin", "offset_tokens": 7}]}, "no complete window"),
        ({"validation": [{"path": "link.bin", "offset_tokens": 6}]}, "overlap"),
        ({"vocab_size": 99}, "vocab_size 99"),
        ({"context_length": 4}, "context_length 4"),
        ({"train_order": "random"}, "only 'sequential'"),
        ({"ready_marker": "READY"}, "stale"),
        ({"ready_marker": "absent"}, "missing"),
    ],
)
def test_refusals(load, settings, message):
    with pytest.raises(ValueError, match=message):
        load(**settings)


def test_bad_ids_hashes_and_reads_are_refused(load, tmp_path, monkeypatch):
    right = hashlib.sha256((tmp_path / "a.bin").read_bytes()).hexdigest()
    load(train=[{"path": "a.bin", "sha256": right}])[0].verify_hashes()
    for entry, message in (({"path": "b.bin", "sha256": right}, "mismatch"), ("a.bin", "no sha256")):
        with pytest.raises(ValueError, match=message):
            load(train=[entry])[0].verify_hashes()
    np.int32([0, -1]).tofile(tmp_path / "negative.bin")
    for name in ("b.bin", "negative.bin"):
        with pytest.raises(ValueError, match=f"{name} holds the id"):
            TokenStream([name], tmp_path, 1, 51).window(0)
    monkeypatch.setattr("shardmill.storage.mapping.MAX_MAPPINGS", 0)
    train, _ = load()
    assert train.window(1).tolist() == [4, 5, 6, 7]
    os.truncate(tmp_path / "a.bin", 20)
    with pytest.raises(ValueError, match="cut"):
        train.window(1)


def test_an_export_gives_the_native_windows(tokens, tmp_path):
    shardmill.export(tokens, format="int32", out=tmp_path, context_length=16, shard_tokens=999, **HERE)
    train, _ = load_data(tmp_path / "dataset.json", SimpleNamespace(vocab_size=600, block_size=16))
    train.verify_hashes()
    native = TokenWindows(tokens, 16)
    assert train.batch(0, train.windows).equal(native.batch(0, len(native)))
