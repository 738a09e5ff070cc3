import ctypes
import errno
import pickle
import shutil
import subprocess
import sys
from collections import Counter
from itertools import chain
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from shardmill import DataError
from shardmill.loaders import Mixture, RandomWindows, TokenDocuments, TokenWindows
from shardmill.storage import mapping
from tests.helpers import EOS, arrays_in, resign, save_tokenizer, stored, train_bpe


@pytest.fixture(params=["mmap", "ENODEV", "past the cap"])
def any_access(request, monkeypatch):
    def refuse(*_):
        ctypes.set_errno(errno.ENODEV)
        return ctypes.c_void_p(-1).value

    if request.param == "ENODEV":
        monkeypatch.setattr(mapping._libc, "mmap", refuse)
    if request.param == "past the cap":
        monkeypatch.setattr(mapping, "MAX_MAPPINGS", len(mapping._addresses) + 2)


@pytest.mark.parametrize(("length", "stride"), [(7, None), (7, 3), (3000, None)])
def test_windows_run_across_shards_and_never_wrap(tokens, any_access, length, stride):
    stream, windows = list(chain(*stored(tokens))), TokenWindows(tokens, length, stride=stride)
    wanted = [stream[at : at + length + 1] for at in range(0, len(stream) - length, stride or length + 1)]
    assert windows.batch(0, len(windows)).tolist() == wanted
    assert (windows[-1].tolist(), windows[0].dtype) == (wanted[-1], torch.int64)
    with pytest.raises(IndexError):
        windows.batch(len(windows) - 1, 2)


def test_documents_by_index(tokens, any_access):
    documents = TokenDocuments(tokens)
    assert [ids.tolist() for ids in documents] == stored(tokens)
    assert documents.lengths.tolist() == list(map(len, stored(tokens)))
    for outside in (300, -301):
        with pytest.raises(IndexError):
            documents[outside]


def test_the_last_token_can_be_reached(tmp_path):
    np.save(path := tmp_path / "train.npy", np.arange(9, dtype="u2"))
    assert [window.tolist() for window in TokenWindows(path, 8)] == [list(range(9))]
    assert RandomWindows(path, 8, 3)[2][1].tolist() == list(range(1, 9))
    inputs, targets = RandomWindows(path, 2, 7000).take(range(7000))
    assert targets.equal(inputs + 1)
    assert all(900 < Counter(targets[:, 1].tolist())[last] < 1100 for last in range(2, 9))
    with pytest.raises(DataError, match="no complete window"):
        TokenWindows(path, 9)


def test_positions_restart_where_the_index_says(tokenize, texts, small_units):
    path = tokenize([f"{text}{EOS}more" for text in texts], special_as_tokens=True).path
    positions = [place for ids in stored(path) for place in range(len(ids))]
    windows = TokenWindows(path, 99, documents=True)
    batch = windows.batch(0, len(windows))
    starts = [at for at in range(100 * len(windows)) if positions[at] == 0 or at % 100 == 0]
    assert batch["cu_seqlens"].tolist() == [*starts, 100 * len(windows)]
    assert batch["position_ids"].flatten().tolist() == [
        min(p, at % 100) for at, p in enumerate(positions[: 100 * len(windows)])
    ]
    assert batch["labels"].equal(batch["input_ids"].masked_fill(batch["position_ids"] == 0, -100))


def test_an_id_outside_the_vocabulary_is_refused(tokenize):
    path = Path(tokenize(["wheat " * 999]).path)
    resign(path / "manifest.json", lambda body: body["splits"]["train"].update(extras=None))  # as before checksums
    file = max(arrays_in(path), key=lambda file: file.stat().st_size)
    file.write_bytes(file.read_bytes()[:-2] + b"\xff\xff")
    for read in (lambda: TokenDocuments(path)[0], lambda: TokenWindows(path, 1, stride=1)[-1]):
        with pytest.raises(DataError, match="65,535, outside the vocabulary"):
            read()


def test_a_loader_keeps_its_content_through_an_append_but_not_an_overwrite(tokenize):
    path = tokenize(["one"]).path
    opened, first = pickle.dumps(TokenDocuments(path)), stored(path)
    tokenize(["two"], append=True)
    assert [ids.tolist() for ids in pickle.loads(opened)] == first
    tokenize(["six"], overwrite=True)
    with pytest.raises(DataError, match="overwritten"):
        pickle.loads(opened)[0]


def test_spawned_workers_get_paths_and_the_epoch(tokens):
    windows = RandomWindows(tokens, 8, 4)
    loader = DataLoader(windows, 4, num_workers=1, multiprocessing_context="spawn", persistent_workers=True)
    for epoch in range(2):
        windows.set_epoch(epoch)
        assert next(iter(loader))[0].equal(windows.take(range(4), epoch)[0])
    assert len(pickle.dumps(windows)) < sum(file.stat().st_size for file in arrays_in(tokens)) / 5


def test_300_shards_under_a_low_limit_of_open_files(tokenize, texts, monkeypatch):
    monkeypatch.setattr("shardmill.jobs.inputs.units.unit_bytes", lambda total: 20)
    path = tokenize(texts).path
    code = f"""
import resource
from shardmill.loaders import *
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
print(sum(int(batch.sum()) for batch in ResumableLoader(TokenWindows({path!r}, 1), 64, evaluate=True)))
"""
    assert len(arrays_in(path)) > 300
    assert int(subprocess.check_output([sys.executable, "-c", code])) == sum(chain(*stored(path)))


def test_what_cannot_be_opened_says_what_to_do(tmp_path, tokens):
    shutil.copytree(f"{tokens}/arrays", tmp_path / "arrays")
    with pytest.raises(DataError, match="unfinished"):
        TokenDocuments(tmp_path)
    with pytest.raises(DataError, match="no split 'val'. It has 'train'"):
        TokenWindows(tokens, 8, split="val")


def test_a_mixture_holds_its_proportions_over_any_run_of_indices():
    weights, sources = np.array([0.5, 0.3, 0, 0.17, 0.03]), [range(n * 1000, n * 1000 + 70) for n in range(5)]
    mixture = Mixture(sources, weights, 5000)
    drawn = mixture.take(range(5000)).numpy()
    so_far = (drawn[:, None] // 1000 == np.arange(5)).cumsum(0)
    assert np.abs(so_far - np.arange(1, 5001)[:, None] * weights).max() < 2
    assert (mixture.counts, mixture.epochs[0]) == (so_far[-1].tolist(), 2500 / 70)
    first, second = drawn[drawn < 1000][:140].reshape(2, 70).tolist()
    assert sorted(first) == sorted(second) == list(range(70))
    assert sorted(first) != first != second


def test_a_lopsided_mixture_stays_inside_its_sources():
    mixture = Mixture([list(range(10)), list(range(10, 20))], [0.999, 0.001], 10000)
    assert Counter(mixture.take(range(10000)).tolist()) == {n: 999 if n < 10 else 1 for n in range(20)}


def test_a_mixture_refuses_another_tokenizer(tokens, tokenize, tmp_path):
    other = tokenize(["a b c"], tokenizer=save_tokenizer(train_bpe(seed=1), tmp_path / "t")).path
    with pytest.raises(DataError, match="different tokenizers"):
        Mixture([TokenWindows(tokens, 2), TokenWindows(other, 2)], [1, 1], 9)
