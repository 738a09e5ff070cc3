"""Two downloads that are each numbered from 0, in one index."""

import pytest

import shardmill
from shardmill import DataError
from shardmill.loaders import TarImages, TarSamples
from tests.downloads import write_download, write_vectors
from tests.helpers import HERE, number_of, picture, write_rows, write_tar

KEYS = ["000000000", "000000001"]


@pytest.fixture
def index(tmp_path):
    tars = [write_download(tmp_path / "cats/tars", [1, 2]), write_download(tmp_path / "dogs/tars", [11, 12])]
    return shardmill.index(tars, out=tmp_path / "index", **HERE).path


def pairs(index):
    images = TarImages(index, number_of, banks=["b"])
    return [(number, images.targets["b"][row].item()) for number, row in images]


def test_the_error_gives_a_key_that_works_wherever_keys_are_taken(index, tmp_path):
    samples = TarSamples(index)
    with pytest.raises(KeyError, match="ambiguous.*as in 'cats/tars::000000001'"):
        samples.row(KEYS[1])
    for qualifier in ("dogs/tars", "dogs/tars/00000.tar", tmp_path / "dogs/tars"):
        key = f"{qualifier}::{KEYS[1]}"
        assert samples[key]["txt"].decode() == "n° 12"
        assert "n° 12" in shardmill.show(index, key=key)
        assert [number for number, _ in TarImages(index, number_of, keys=[key, f"cats/tars::{KEYS[0]}"])] == [12, 1]
    for key, message in ((f"tars::{KEYS[0]}", "ambiguous"), (f"ogs/tars::{KEYS[0]}", "no "), ("dogs/tars::7", "no ")):
        with pytest.raises(KeyError, match=message):
            samples.row(key)
        with pytest.raises(DataError, match=message):
            TarImages(index, keys=[key])


def test_a_key_that_only_looks_qualified_is_itself(index_of, tmp_path):
    index = index_of([("std::vector.jpg", picture(3)), ("b.v2.jpg", picture(4))])
    assert TarSamples(index).row("std::vector") == 0
    assert TarImages(index, number_of, keys=["a.tar::b.v2"])[0][0] == 4
    shardmill.bank(index, write_vectors(tmp_path / "b.npz", ["a.tar::b.v2", "std::vector"], [4, 3]), name="b", **HERE)
    assert pairs(index) == [(4, 4), (3, 3)]


def test_a_banks_keys_are_qualified_in_the_files_or_by_their_folders(index, tmp_path):
    files = [
        write_vectors(tmp_path / "cats/f/0.npz", KEYS, [1, 2]),
        write_vectors(tmp_path / "dogs/tars/0.npz", KEYS, [11, 12]),
    ]
    for some in (files, files[:1]):
        with pytest.raises(DataError, match="--by-folder"):
            shardmill.bank(index, some, name="b", **HERE)
    shardmill.bank(index, files, name="b", by_folder=True, **HERE)
    assert pairs(index) == [(1, 1), (2, 2), (11, 11), (12, 12)]

    apart = write_vectors(tmp_path / "0.npz", [f"dogs/tars::{KEYS[0]}", f"cats/tars/00000.tar::{KEYS[1]}"], [11, 2])
    with pytest.raises(DataError, match="cannot tell which tars"):
        shardmill.bank(index, apart, name="b", by_folder=True, overwrite=True, **HERE)
    shardmill.bank(index, apart, name="b", overwrite=True, **HERE)
    with pytest.warns(UserWarning, match="covers 2 of the 4"):
        assert pairs(index) == [(11, 11), (2, 2)]


def test_so_are_those_of_annotate(index, tmp_path):
    for folders in (["cats"], ["cats", "dogs"]):
        with pytest.raises(DataError, match="--by-folder"):
            shardmill.annotate(index, from_=[tmp_path / name for name in folders], keep="similarity", **HERE)
    shardmill.annotate(index, from_=[tmp_path / "dogs", tmp_path / "cats"], keep="similarity", by_folder=True, **HERE)
    assert TarSamples(index).attribute("similarity").tolist() == [0.01, 0.02, 0.11, 0.12]

    def annotate(*keys):
        rows = write_rows(tmp_path / "rows.jsonl", [{"key": key, "n": n} for n, key in enumerate(keys)])
        return shardmill.annotate(index, from_=rows, keep="n", overwrite=True, **HERE)

    assert annotate(f"dogs/tars::{KEYS[1]}", f"cats/tars::{KEYS[0]}").findings["unmatched"] == 2
    assert TarSamples(index).attribute("n").tolist() == [1, None, None, 0]
    for other, message in ((KEYS[0], "Qualify all"), (f"dogs/tars/00000.tar::{KEYS[1]}", "both")):
        with pytest.raises(DataError, match=message):
            annotate(f"dogs/tars::{KEYS[1]}", other)


def test_samples_that_no_qualifier_names_count_as_unmatched(index, tmp_path):
    summary = shardmill.annotate(index, from_=tmp_path / "dogs", keep="similarity", by_folder=True, **HERE)
    assert TarSamples(index).attribute("similarity").tolist() == [None, None, 0.11, 0.12]
    assert (summary.findings["unmatched"], summary.findings["without_key"]) == (2, 0)


def test_a_bank_may_mix_plain_and_qualified_keys(tmp_path):
    tars = [write_download(tmp_path / "cats", [1]), write_download(tmp_path / "dogs", [11, 12])]
    index = shardmill.index(tars, out=tmp_path / "index", **HERE).path
    keys = [KEYS[1], f"dogs::{KEYS[0]}", f"cats/00000.tar::{KEYS[0]}"]
    shardmill.bank(index, write_vectors(tmp_path / "b.npz", keys, [12, 11, 1]), name="b", **HERE)
    assert pairs(index) == [(12, 12), (11, 11), (1, 1)]


def test_an_ambiguous_key_is_blamed_only_on_the_tars_that_its_file_is_for(tmp_path):
    tars = [write_tar(tmp_path / name, [("k.txt", b"1")]) for name in ("cats/0.tar", "dogs/0.tar", "dogs/1.tar")]
    index = shardmill.index(tars, out=tmp_path / "index", **HERE).path
    rows = write_rows(tmp_path / "dogs/rows.jsonl", [{"key": "k", "n": 1}])
    with pytest.raises(DataError, match=r"samples in '\S+dogs/0.tar', '\S+dogs/1.tar' have it"):
        shardmill.annotate(index, from_=rows, keep="n", by_folder=True, **HERE)


def test_the_files_of_a_download_that_is_not_indexed_are_refused(tmp_path):
    tars = [write_download(tmp_path / folder, [1, 2]) for folder in "ab"]
    index = shardmill.index(tars[0], out=tmp_path / "index", **HERE).path
    job = {"keep": "similarity", "by_folder": True, **HERE}
    with pytest.raises(DataError, match="has tars of its own, which are not in the index"):
        shardmill.annotate(index, from_=tmp_path / "b", **job)
    assert f"are for the tars in {tmp_path / 'a'}." in str(shardmill.annotate(index, from_=tmp_path / "a", **job))


def test_a_key_twice_in_one_tar_has_no_remedy_to_offer(tmp_path):
    tar = write_tar(tmp_path / "a.tar", [("a.txt", b"1"), ("a.txt", b"2")])
    with pytest.raises(KeyError, match=r"have it\.\"$"):
        TarSamples(shardmill.index(tar, out=tmp_path / "index", **HERE).path).row("a")
