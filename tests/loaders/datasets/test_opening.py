"""What a rank or a worker is spared when it opens a dataset."""

import pickle

import numpy as np
import pytest
from torch.utils.data import DataLoader, get_worker_info

import shardmill
from shardmill.loaders import Packed, TarImages
from shardmill.loaders.datasets.shared_arrays import _ArrayFile
from shardmill.loaders.images.bank_reader import BankReader
from tests.helpers import HERE, picture, write_bank, write_samples, write_tar


class Rows:
    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        return np.full(index % 7 + 1, index)

    @property
    def lengths(self):
        assert get_worker_info() is None, "a worker packs again"
        return np.arange(len(self)) % 7 + 1


@pytest.mark.parametrize("start", ["spawn", "forkserver"])
def test_a_new_worker_takes_the_packs_that_the_rank_has_made(start):
    packed = Packed(Rows(), 16)
    rows = [0, 1234, len(packed) - 1]
    loader = DataLoader(packed, None, sampler=rows, num_workers=1, multiprocessing_context=start)
    assert [pack["input_ids"].tolist() for pack in loader] == [packed[row]["input_ids"].tolist() for row in rows]
    assert len(saved := pickle.dumps(packed)) < 1000
    assert b"/proc" not in saved
    assert pickle.loads(saved).members(1234).tolist() == packed.members(1234).tolist()


def test_arrays_whose_owner_is_gone_are_not_mistaken_for_later_ones():
    owner = Rows()
    shared = _ArrayFile.of((np.arange(3, dtype="u1"), np.ones((2, 2))), owner)
    assert [array.tolist() for array in shared.open()] == [[0, 1, 2], [[1, 1], [1, 1]]]
    owner = Rows()
    assert shared.open() is None
    later = _ArrayFile.of((np.zeros(3, dtype="u1"), np.zeros((2, 2))), owner)
    assert later.source == shared.source
    assert shared.open() is None


def with_banks(folder, tar, **numbers_by_name):
    index = shardmill.index(tar, out=folder / "index", **HERE).path
    for name, (numbers, key) in numbers_by_name.items():
        shardmill.bank(index, write_bank(folder / f"{name}.pt", numbers, key), name=name, **HERE)
    return index


def test_banks_that_cover_their_rows_are_not_read_on_opening(tmp_path, monkeypatch):
    tar = write_samples(tmp_path / "a.tar", range(4))
    index = with_banks(tmp_path, tar, some=([3, 1], "{:03d}"), every=(range(4), "{:03d}"))
    with monkeypatch.context() as patch:
        patch.delattr(BankReader, "links")
        images = TarImages(index, banks=["some", "every"])
    assert images.targets["every"][:][:, 0].tolist() == [3, 1]
    with pytest.raises(shardmill.DataError, match="2 of 4 rows lack"):
        TarImages(index, banks=["every", "some"])


def test_nor_is_one_whose_vectors_lack_their_images(tmp_path, monkeypatch):
    index = with_banks(tmp_path, write_samples(tmp_path / "a.tar", range(4)), b=([9, 3, 8, 7, 1], "{:03d}"))
    with monkeypatch.context() as patch:
        patch.delattr(BankReader, "links")
        images = TarImages(index, banks=["b"], missing="drop")
    assert images.targets["b"][:][:, 0].tolist() == [3, 1] == [int(images.key(row)) for row in range(len(images))]


def test_banks_of_different_images_of_the_same_samples_do_not_pass_for_whole(tmp_path):
    tar = write_tar(tmp_path / "a.tar", [("1.jpg", picture(1)), ("1.v2.jpg", picture(2))])
    index = with_banks(tmp_path, tar, plain=([1], "{}"), named=([1], "{}.v2"))
    with pytest.raises(shardmill.DataError, match="no vector in the bank 'named'"):
        TarImages(index, banks=["plain", "named"])
