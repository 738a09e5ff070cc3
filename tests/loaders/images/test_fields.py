"""Decoded captions and labels, `map`, and seeded augmentation."""

import io
import random
from itertools import islice

import numpy as np
import pytest
import torch

import shardmill
from shardmill import DataError, UsageError
from shardmill.loaders import Mixture, ResumableLoader, TarImages, TarSamples
from tests.downloads import npy
from tests.helpers import HERE, number_of, picture, write_bank, write_samples


@pytest.fixture
def index(index_of, tmp_path):
    members = []
    for n in range(4):
        own = {
            "jpg": picture(n),
            "txt": b"\xef\xbb\xbf" * (n == 1) + f"n° {n}".encode(),
            "cls": b"%d\r\n" % n,
            "json": b'{"tags": %s}' % str(list(range(n))).encode(),
            "emb.npy": npy(np.full((2, 3), n, "f4")),
            "ids.npy": npy(np.arange(n)),
            "bin": b"\xff",
        }
        members += [(f"{n:03d}.{field}", data) for field, data in (own | ({"cls2": b"7"} if n < 2 else {})).items()]
    path = index_of(members)
    shardmill.bank(path, write_bank(tmp_path / "b.pt", range(4)), name="b", **HERE)
    return path


def first_batch(dataset, size=4):
    return next(iter(ResumableLoader(dataset, size, shuffle=False)))


def check_columns(columns):
    assert columns["txt"] == ["n° 0", "n° 1", "n° 2", "n° 3"]
    assert columns["cls"].tolist() == [0, 1, 2, 3]
    assert columns["cls"].dtype == torch.int64
    assert columns["json"] == [{"tags": list(range(n))} for n in range(4)]
    assert columns["emb.npy"].shape == (4, 2, 3)
    assert columns["emb.npy"][:, 0, 0].tolist() == [0, 1, 2, 3]
    assert [ids.tolist() for ids in columns["ids.npy"]] == [list(range(n)) for n in range(4)]
    assert (columns["bin"], columns["cls2"]) == ([b"\xff"] * 4, [7, 7, None, None])


def test_fields_arrive_decoded_and_collated_only_on_request(index):
    fields = {"fields": ["txt", "cls", "json", "emb.npy", "ids.npy", "bin"], "optional_fields": ["cls2"]}
    decoded = TarImages(index, np.array, decode=True, **fields)
    pixels, rows, columns = first_batch(decoded)
    assert pixels.shape == (4, 40, 48, 3)
    assert rows.tolist() == [0, 1, 2, 3]
    check_columns(columns)
    check_columns(first_batch(TarSamples(index, decode=True)))
    assert first_batch(decoded, 2)[2]["cls2"] == first_batch(TarSamples(index, decode=True), 2)["cls2"] == [7, 7]
    assert first_batch(TarImages(index, **fields))[2][3]["cls"] == b"3\r\n"
    with pytest.raises(UsageError, match="needs fields"):
        TarImages(index, decode=True)


def test_a_caption_saved_on_windows_is_the_same_text(index_of):
    assert (
        TarSamples(index_of([("a.txt", b"\xef\xbb\xbfa cat\r\non a mat")]), decode=True)[0]["txt"] == "a cat\non a mat"
    )


def test_map_sees_the_whole_sample(index):
    columns = first_batch(TarImages(index, number_of, banks=["b"], map=dict))
    check_columns(columns)
    assert columns["image"].tolist() == columns["b"][:, 0].tolist() == list(map(int, columns["__key__"]))
    pairs = TarImages(index, fields=["txt"], size=8, map=lambda sample: (np.array(sample["image"]), sorted(sample)))
    pixels, names = first_batch(pairs)
    assert pixels.shape == (4, 8, 8, 3)
    assert names[0] == ["__key__", "image", "txt"]


def test_no_value_is_rounded_or_left_in_a_foreign_order(index_of):
    pairs = {"hash": [2**63 + 5, 2**60 + 1], "id": [2**60 + 1, 3], "mixed": [2**60 + 1, 0.5], "score": [1, 0.5]}
    members = [
        (f"{n}.{field}", data)
        for n in range(2)
        for field, data in (("jpg", picture()), ("npy", npy(np.ones(2, ">i4"))))
    ]

    def item(sample):
        return {name: pair[int(sample["__key__"])] for name, pair in pairs.items()} | {"inner": {"ids": sample["npy"]}}

    batch = first_batch(TarImages(index_of(members), map=item), 2)
    assert (batch["hash"], batch["id"].tolist(), batch["mixed"], batch["score"].tolist()) == tuple(pairs.values())
    assert batch["inner"]["ids"].tolist() == [[1, 1], [1, 1]]


def pickled():
    np.save(buffer := io.BytesIO(), np.array([{}], object))
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("field", "good", "bad"),
    [("txt", b"a", "é".encode("utf-16")), ("cls", b"1", b"cat"), ("json", b"{}", b"{"), ("npy", npy(1), pickled())],
)
def test_a_member_that_cannot_be_decoded_is_named_or_substituted(index_of, field, good, bad):
    index = index_of([("a.jpg", picture(1)), (f"a.{field}", bad), ("b.jpg", picture(2)), (f"b.{field}", good)])
    for dataset in (TarImages(index, fields=[field], decode=True), TarSamples(index, decode=True)):
        with pytest.raises(DataError, match=f"'a' in .*a.tar is bad .its '{field}' is no"):
            dataset[0]
    assert TarImages(index, number_of, fields=[field], decode=True, bad_images="substitute")[0][:2] == (2, 1)


def draws(image):
    return torch.tensor([random.random(), np.random.rand(), torch.rand(()).item(), np.random.randn()])


def states():
    return random.getstate(), repr(np.random.get_state()), torch.get_rng_state().tolist()


def draws_by_row(loaders, steps=None):
    return {
        row: tuple(own)
        for loader in loaders
        for values, rows in islice(loader, steps)
        for row, own in zip(rows.tolist(), values.tolist(), strict=True)
    }


def test_seeded_draws_depend_on_seed_epoch_and_sample_alone(tmp_path):
    index = shardmill.index(write_samples(tmp_path / "a.tar", range(24)), out=tmp_path / "index", **HERE).path
    images = TarImages(index, draws)

    def loader(batch_size=6, seed=0, dataset=images, **options):
        return ResumableLoader(dataset, batch_size, seed, seed_samples=True, **options)

    np.random.randn()  # which leaves a second value in NumPy's state
    before, whole = states(), loader()
    first, second = draws_by_row([whole]), draws_by_row([whole])
    assert states() == before
    other_seed = draws_by_row([loader(seed=1)])
    values = [value for epoch in (first, second, other_seed) for own in epoch.values() for value in own]
    assert len(set(values)) == 3 * 24 * 4

    assert draws_by_row([loader(4, num_workers=2)]) == draws_by_row([loader(evaluate=True)]) == first
    stopped, resumed = loader(), [loader(rank=rank, world_size=3) for rank in range(3)]
    begun = draws_by_row([stopped], steps=1)
    for each in resumed:
        each.load_state_dict(stopped.state_dict())
    assert begun | draws_by_row(resumed) == first
    assert draws_by_row(resumed) == second

    mixed = [loader(dataset=Mixture([images, images], [1, 1], 12), num_workers=workers) for workers in (0, 1)]
    assert torch.equal(*(torch.cat([values for values, _ in each]) for each in mixed))
    assert draws_by_row([ResumableLoader(images, 6)]) != first


def test_the_streams_come_back_when_a_transform_fails(index):
    before = states()
    with pytest.raises(ZeroDivisionError):
        next(iter(ResumableLoader(TarImages(index, lambda image: random.random() / 0), 2, seed_samples=True)))
    assert states() == before
