"""Banks that grow, that hold latents, that belong to audio, and that are mixed."""

import random
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset

import shardmill
from shardmill import DataError, UsageError
from shardmill.formats.dataset import Dataset
from shardmill.formats.table import write_shards, write_table
from shardmill.formats.tars import index as tars
from shardmill.loaders import Mixture, ResumableLoader, Schedule, TarImages, TarSamples
from tests.downloads import write_download, write_vectors
from tests.helpers import HERE, number_of, picture, write_bank, write_samples, write_tar
from tests.small_stages import SMALL


def vectors_by_key(index):
    images = TarImages(index, banks=["b"], missing="drop")
    return [(int(images.key(row)), images.targets["b"][row][0].item()) for row in range(len(images))]


@pytest.mark.parametrize("key_field", [None, "json.uid"])
@pytest.mark.parametrize("seed", range(3))
def test_a_bank_grows_by_its_new_files_and_tars(tmp_path, monkeypatch, seed, key_field):
    for name, value in SMALL.items():
        monkeypatch.setattr(name, value)
    reads, read = [], tars._content
    monkeypatch.setattr(tars, "_content", lambda *arguments: reads.append(data := read(*arguments)) or data)
    rng, index, samples, vectors = random.Random(seed), tmp_path / "index", [], []
    arriving, embedded = rng.sample(range(30), 30), rng.sample(range(30), 30)
    embedded.sort(key=lambda number: number != arriving[0])
    for step, (has_tar, has_file) in enumerate([(True, True), (True, False), (False, True), (True, True)]):
        old_samples = len(samples)
        if has_tar:
            samples += (new := arriving[len(samples) :][:9])
            shardmill.index(write_samples(tmp_path / f"{step}.tar", new), out=index, append=True, **HERE)
        if has_file:  # later files come first by name
            vectors += (new := embedded[len(vectors) :][:9])
            write_bank(tmp_path / f"f/features_{'dcba'[step]}.pt", new, "u{}" if key_field else "{:03d}")
        reads.clear()
        summary = shardmill.bank(index, tmp_path / "f", name="b", key_field=key_field, **HERE)
        assert summary.units == has_file
        assert len(reads) == (len(samples) - old_samples if key_field else 0)
        assert vectors_by_key(index) == [(n, n) for n in vectors if n in samples]
        assert summary.banks["b"]["samples_without_vector"] == len(set(samples) - set(vectors))
    assert "all is whole" in shardmill.verify(index)
    assert shardmill.bank(index, tmp_path / "f", name="b", key_field=key_field, **HERE).status == "unchanged"


def test_growth_takes_no_changed_file_and_no_other_width(tmp_path):
    index = shardmill.index(write_samples(tmp_path / "a.tar", range(4)), out=tmp_path / "index", **HERE).path
    files = [write_bank(tmp_path / f"features_{n}.pt", [n]) for n in range(2)]
    shardmill.bank(index, files, name="b", **HERE)
    with pytest.raises(DataError, match="width 5, and the bank so far has float16 of width 4"):
        shardmill.bank(index, [*files, write_bank(tmp_path / "features_2.pt", [2], width=5)], name="b", **HERE)
    write_bank(files[1], [1, 3])
    for changed in (files, files[:1]):
        with pytest.raises(DataError, match="--overwrite"):
            shardmill.bank(index, changed, name="b", **HERE)
    assert vectors_by_key(index) == [(0, 0), (1, 1)]


@pytest.mark.parametrize("by_folder", [False, True])
def test_a_second_download_with_the_same_keys_never_takes_the_firsts_vectors(tmp_path, by_folder):
    """Each lacks an image whose vector it has, so that the other's would be free for the taking."""
    index, files, keys = tmp_path / "index", [], [f"{n:09d}" for n in range(3)]
    job = {"name": "b", "by_folder": by_folder, **HERE}
    for folder, numbers, failed in (("a", [1, 2, 3], [3]), ("b", [11, 12, 13], [11])):
        tar = write_download(tmp_path / folder / "shards", numbers, failed=failed)
        files.append(write_vectors(tmp_path / folder / "emb/f.npz", keys, numbers))
        if by_folder and folder == "b":
            with pytest.raises(DataError, match="cannot tell which tars"):
                shardmill.bank(index, files, **job)
        shardmill.index(tar, out=index, append=True, **HERE)
        for some in (files[:1], files):
            if folder == "b" and not by_folder:
                with pytest.raises(DataError, match="--by-folder"):
                    shardmill.bank(index, some, **job)
            else:
                shardmill.bank(index, some, **job)
    images = TarImages(index, number_of, banks=["b"], missing="drop")
    wanted = [1, 2, 12, 13] if by_folder else [1, 2]
    assert [(number, images.targets["b"][row].item()) for number, row in images] == [(n, n) for n in wanted]


@pytest.mark.parametrize("key_field", [None, "json.uid"])
def test_growth_refuses_a_key_that_comes_again_on_either_side(tmp_path, key_field):
    index = shardmill.index(write_samples(tmp_path / "a.tar", range(2)), out=tmp_path / "index", **HERE).path
    files = [write_bank(tmp_path / f"features_{n}.pt", [1], "u{}" if key_field else "{:03d}") for n in range(2)]
    job = {"name": "b", "key_field": key_field, **HERE}
    shardmill.bank(index, files[:1], **job)
    with pytest.raises(DataError, match="1 duplicate keys"):
        shardmill.bank(index, files, **job)
    shardmill.index(write_samples(tmp_path / "b.tar", [1, 5, 6]), out=index, append=True, **HERE)
    with pytest.raises(DataError, match="ambiguous"):
        shardmill.bank(index, files[:1], **job)


@pytest.mark.parametrize("form", ["pt", "npz", "npy", "parquet", "tensor column"])
def test_latents_keep_their_shape(tmp_path, form):
    index = shardmill.index(write_samples(tmp_path / "a.tar", range(3)), out=tmp_path / "index", **HERE).path
    keys, latents = ["002", "000", "001"], np.random.default_rng(0).random((3, 4, 8, 8), np.float32)
    file = tmp_path / f"latents.{'parquet' if form == 'tensor column' else form}"
    if form == "pt":
        torch.save({"keys": keys, "z": torch.tensor(latents).to(memory_format=torch.channels_last)}, file)
    elif form == "npz":
        np.savez(file, keys=keys, z=np.asfortranarray(latents))
    elif form == "npy":
        np.save(file, latents)
        (tmp_path / "latents.keys.txt").write_text("\n".join(keys))
    elif form == "parquet":
        pq.write_table(pa.table({"key": keys, "z": latents.tolist()}), file)
    else:
        import datasets

        features = datasets.Features({"key": datasets.Value("string"), "z": datasets.Array3D((4, 8, 8), "float32")})
        datasets.Dataset.from_dict({"key": keys, "z": latents}, features).to_parquet(file)
    assert "3 x 4 x 8 x 8 float" in str(shardmill.bank(index, file, name="b", **HERE))
    targets = TarImages(index, banks=["b"]).targets["b"]
    assert targets.shape == (3, 4, 8, 8)
    assert np.array_equal(targets[:], latents)
    assert np.array_equal(targets[1], latents[1])


def test_a_key_with_half_a_character_is_named_with_its_file(tmp_path):
    index = shardmill.index(write_samples(tmp_path / "a.tar", [1]), out=tmp_path / "index", **HERE).path
    np.savez(tmp_path / "b.npz", keys=["001", "\ud83d"], emb=np.ones((2, 3)))
    with pytest.raises(DataError, match=r"b\.npz: the key '.ud83d' has the lone surrogate U\+D83D"):
        shardmill.bank(index, tmp_path / "b.npz", name="b", **HERE)


@pytest.mark.parametrize("keys", [[True, False], [1.0, 0.0], ["0", None]])
def test_a_key_is_text_or_an_integer(index_of, tmp_path, keys):
    index = index_of([("0.jpg", picture(0)), ("True.jpg", picture(1))])
    pq.write_table(pa.table({"key": keys, "emb": [[1.0], [0.0]]}), tmp_path / "b.parquet")
    with pytest.raises(DataError, match=r"b\.parquet: the key \S+ is neither text nor an integer"):
        shardmill.bank(index, tmp_path / "b.parquet", name="b", **HERE)


def test_a_key_field_is_read_as_annotate_reads_a_key_and_the_samples_without_one_are_counted(index_of, tmp_path):
    uids = [b"10", b'"11"', b"12.0", b'""', b'""', b"null", b"true", b"{"]
    members = [(("jpg", picture(n)), ("json", b'{"uid": %b}' % uid)) for n, uid in enumerate(uids)]
    index = index_of([(f"{n}.{field}", data) for n, own in enumerate(members) for field, data in own])
    file = write_vectors(tmp_path / "b.npz", ["12", "11", "10", "", "True"], [2, 1, 0, 3, 6])
    summary = shardmill.bank(index, file, name="b", key_field="json.uid", **HERE)
    assert vectors_by_key(index) == [(2, 2), (1, 1), (0, 0)]
    assert "Samples without a key in json.uid: 5, such as '3' in" in str(summary)


def test_clip_retrievals_folders(tmp_path):
    index = shardmill.index(write_samples(tmp_path / "a.tar", range(4)), out=tmp_path / "index", **HERE).path
    for name in ("img_emb", "text_emb", "metadata"):
        (tmp_path / "out" / name).mkdir(parents=True)
    for part, numbers in (("00", [3, 1]), ("01", [0, 2])):
        np.save(tmp_path / f"out/img_emb/img_emb_{part}.npy", np.float16(numbers)[:, None])
        np.save(tmp_path / f"out/text_emb/text_emb_{part}.npy", -np.float16(numbers)[:, None])
        table = pa.table({"image_path": [f"{n:03d}" for n in numbers], "id": ["000", "001"]})
        pq.write_table(table, tmp_path / f"out/metadata/metadata_{part}.parquet")
    for folder, sign in (("out", 1), ("out/img_emb", 1), ("out/text_emb", -1)):
        shardmill.bank(index, tmp_path / folder, name="b", overwrite=True, **HERE)
        assert vectors_by_key(index) == [(n, sign * n) for n in (3, 1, 0, 2)]


def as_version_1_stored_it(index):
    """It listed no vector for a sample without an image."""
    dataset = Dataset.open(index)
    bank = dataset.manifest.banks["b"]
    (index / ".shardmill").mkdir()
    empty = write_shards(dataset.folder, bank.rows.columns, {"row": np.full(bank.rows.rows, -1)})
    bank.rows, bank.all_have_images, bank.with_image = write_table(dataset.folder, bank.rows.columns, empty), None, None
    (index / "manifest.json").write_bytes(dataset.manifest.encode())


@pytest.mark.parametrize("is_old", [False, True])
def test_samples_without_images_meet_their_vectors(tmp_path, is_old):
    tar = write_tar(
        tmp_path / "a.tar", [(f"{n:03d}.{field}", b"%d" % n) for n in range(6) for field in ("flac", "txt")]
    )
    shardmill.index(tar, out=(index := tmp_path / "index"), **HERE)
    shardmill.bank(index, write_bank(tmp_path / "b.pt", [5, 9, 0, 4, 1, 3]), name="b", **HERE)
    shardmill.select(index, name="late", where="source <> '' and length = 2", fraction=0.99, **HERE)
    if is_old:
        as_version_1_stored_it(index)
    with pytest.raises(DataError, match="'002' has no vector in the bank 'b'"):
        TarSamples(index, banks=["b"])
    for split in ("train", "late"):
        samples = TarSamples(index, split=split, banks=["b"], missing="drop", decode=True)
        [batch] = ResumableLoader(samples, 5, shuffle=False, num_workers=1)
        assert batch["b"][:, 0].tolist() == list(map(int, batch["txt"])) == [0, 1, 3, 4, 5]
        assert samples.targets["b"][:][:, 0].tolist() == [0, 1, 3, 4, 5]
        assert samples["004"]["flac"] == b"4"
        with pytest.raises(KeyError, match="dropped"):
            samples.row("002")


@pytest.fixture
def two_sets(tmp_path):
    sets = []
    for name, numbers in (("a", range(7)), ("b", range(10, 21))):
        index = shardmill.index(write_samples(tmp_path / f"{name}.tar", numbers), out=tmp_path / name, **HERE).path
        shardmill.bank(index, write_bank(tmp_path / f"{name}.pt", numbers[::-1]), name="b", **HERE)
        sets.append(TarImages(index, number_of, banks=["b"]))
    return sets


@pytest.mark.parametrize("form", ["mixture", "schedule", "nested", "window"])
def test_in_a_mix_each_image_meets_its_own_vector(two_sets, form):
    first, second = two_sets
    mixed = {
        "schedule": Schedule({"z": first, "a": second}, [(60, {"a": 1, "z": 1})]),
        "nested": Mixture(
            [Subset(second, [3, 4, 9]), Mixture([first, second], [1, 1], 30, allow_shuffle=True)], [1, 3], 60
        ),
    }.get(form) or Mixture(two_sets, [1, 2], 60)
    options, seen = {"block_size": 2, "block_window": 2} if form == "window" else {"num_workers": 1}, set()
    for numbers, rows in ResumableLoader(mixed, 6, **options):
        assert mixed.targets["b"][rows][:, 0].tolist() == numbers.tolist()
        seen.update(numbers.tolist())
    assert len(seen) == 18


def test_a_mix_whose_rows_would_be_unclear_is_refused(two_sets, tmp_path):
    class Relabelled(Subset):
        pass

    first, second = two_sets
    for sources in ([ConcatDataset(two_sets)], [first, Relabelled(second, [0])]):
        with pytest.raises(UsageError, match="whose `targets`"):
            Mixture(sources, [1] * len(sources), 9)
    shutil.copytree(tmp_path / "b", tmp_path / "c")
    shardmill.bank(
        tmp_path / "c", write_bank(tmp_path / "c.pt", range(10, 21), width=2), name="b", overwrite=True, **HERE
    )
    with pytest.raises(UsageError, match="different shapes"):
        Mixture([first, TarImages(tmp_path / "c", banks=["b"])], [1, 1], 9)
    with pytest.raises(UsageError, match="differ in form"):
        Mixture([TarImages(tmp_path / "a", fields=["txt"], decode=decode) for decode in (False, True)], [1, 1], 9)
    mapped = [TarImages(tmp_path / name, number_of, banks=["b"], map=dict) for name in "ab"]
    [batch] = ResumableLoader(Mixture(mapped, [1, 1], 12), 12)
    assert batch["image"].tolist() == batch["b"][:, 0].tolist()


def test_the_keys_of_an_npz_file_do_not_depend_on_the_order_of_its_arrays(tmp_path):
    index = shardmill.index(write_samples(tmp_path / "a.tar", range(2)), out=tmp_path / "index", **HERE).path
    np.savez(tmp_path / "b.npz", id=["000", "001"], keys=["001", "000"], emb=[[1.0], [0.0]])
    shardmill.bank(index, tmp_path / "b.npz", name="b", **HERE)
    assert vectors_by_key(index) == [(1, 1), (0, 0)]
