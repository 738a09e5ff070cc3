"""Banks from format versions 1 and 2, which do not say what their options were."""

import shutil

import numpy as np
import pytest

import shardmill
from shardmill import DataError
from shardmill.formats.dataset import Dataset
from shardmill.loaders import TarImages
from tests.helpers import HERE, ROOT, file_hashes, write_bank, write_samples

# The dataset, the bank's name, its numbers in order, how its keys spell them, each vector's shape, and the options.
STORED = {
    "v1": ("v1/tars", "teacher", [2, 0, 1], "{:03d}", (4,), {}),
    "v2 by a field": ("v2/pictures", "latents", [3, 1, 0, 2], "u{}", (2, 3), {"key_field": "json.uid"}),
}


class StoredBank:
    def __init__(self, folder, dataset, name, numbers, key, shape, options):
        version, _, index = dataset.partition("/")
        self.index = shutil.copytree(ROOT / "tests/stored" / version, folder / version) / index
        self.name, self.numbers, self.key, self.shape, self.options = name, numbers, key, shape, options

    def file(self, name, numbers, values=None):
        vectors = [np.full(self.shape, value, np.float16) for value in values or numbers]
        np.savez(path := self.index.with_name(f"{name}.npz"), keys=list(map(self.key.format, numbers)), emb=vectors)
        return path

    def run(self, files, **options):
        return shardmill.bank(self.index, files, name=self.name, **self.options | options, **HERE)

    def pairs(self):
        return pairs(self.index, self.name)


def pairs(index, name):
    images = TarImages(index, banks=[name], missing="drop")
    return [(int(images.key(row)), images.targets[name][row].max().item()) for row in range(len(images))]


@pytest.fixture(params=STORED)
def bank(request, tmp_path):
    return StoredBank(tmp_path, *STORED[request.param])


def test_a_repeat_keeps_the_values_and_a_second_one_does_nothing(bank):
    file = bank.file("old", bank.numbers)
    assert "Its values have not changed" in str(bank.run(file))
    assert bank.pairs() == [(n, n) for n in bank.numbers]
    assert bank.run(file).status == "unchanged"


def test_it_grows_after_an_append_and_its_old_rows_stay_first(bank, tmp_path):
    shardmill.index(write_samples(tmp_path / "more.tar", [7, 8]), out=bank.index, append=True, **HERE)
    files = [bank.file("old", bank.numbers), bank.file("new", [8, 7])]  # the new one is first by name
    bank.run(files)
    assert bank.pairs() == [(n, n) for n in [*bank.numbers, 8, 7]]
    assert bank.run(files).status == "unchanged"


@pytest.mark.parametrize("change", ["values", "order", "fewer"])
def test_other_files_are_refused_and_change_nothing(bank, change):
    numbers = {"order": bank.numbers[::-1], "fewer": bank.numbers[:-1]}.get(change, bank.numbers)
    file, before = (
        bank.file("other", numbers, [*numbers[:-1], 9] if change == "values" else None),
        file_hashes(bank.index),
    )
    with pytest.raises(DataError, match="does not give the same values. Pass --overwrite"):
        bank.run(file)
    assert before.items() <= file_hashes(bank.index).items()
    bank.run(file, overwrite=True)
    assert [key for key, _ in bank.pairs()] == numbers


def forget_the_options(index):
    manifest = Dataset.open(index).manifest
    manifest.banks["b"].options = {}
    (index / "manifest.json").write_bytes(manifest.encode())


def test_one_that_grew_against_the_order_of_its_files_names_keeps_its_order(tmp_path):
    shardmill.index(write_samples(tmp_path / "a.tar", range(5)), out=(index := tmp_path / "index"), **HERE)
    for name, numbers in (("c", [4, 0]), ("a", [2]), ("b", [3, 1])):
        write_bank(tmp_path / f"f/features_{name}.pt", numbers)
        shardmill.bank(index, tmp_path / "f", name="b", **HERE)
    forget_the_options(index)
    assert "Its values have not changed" in str(shardmill.bank(index, tmp_path / "f", name="b", **HERE))
    assert pairs(index, "b") == [(n, n) for n in (4, 0, 2, 3, 1)]


def test_an_old_sample_may_get_a_new_files_vector_but_not_an_old_one(tmp_path):
    shardmill.index(write_samples(tmp_path / "a.tar", range(3)), out=(index := tmp_path / "index"), **HERE)
    np.savez(old := tmp_path / "old.npz", keys=["002", "u1"], emb=np.float16([[2] * 4, [1] * 4]))
    shardmill.bank(index, old, name="b", **HERE)
    forget_the_options(index)
    with pytest.raises(DataError, match="does not give the same values"):
        shardmill.bank(index, old, name="b", key_field="json.uid", **HERE)
    shardmill.bank(index, [old, write_bank(tmp_path / "new.pt", [0])], name="b", **HERE)
    assert pairs(index, "b") == [(2, 2), (0, 0)]
