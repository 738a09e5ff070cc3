"""`embed --map` on images, and latents whose shapes differ by aspect bucket."""

import io
import random

import numpy as np
import pytest
import torch
from PIL import Image

import shardmill
from shardmill import DataError, UsageError
from shardmill.loaders import AspectBuckets, ResumableLoader, TarImages, TarSamples
from tests.downloads import encoded, photo
from tests.helpers import HERE, write_tar
from tests.jobs.resuming import resume_from_each_stage

SIZES = [(90, 90), (120, 70), (70, 120), (100, 96)]
BUCKETS = {"pixels": 64 * 64, "multiple_of": 16}


def samples(numbers):
    for number in numbers:
        yield f"{number}.jpg", encoded(photo(SIZES[number % 4], number), orientation=6 if number == 1 else None)
        yield f"{number}.txt", b"caption %d" % number


@pytest.fixture
def index(index_of):
    return index_of(samples(range(24)))


def latents(batch):
    """As a VAE would: it takes only images of one shape, and gives a tensor an eighth as wide."""
    pixels = torch.stack([torch.from_numpy(np.array(image)) for image in batch["image"]]).permute(0, 3, 1, 2)
    return torch.nn.functional.avg_pool2d(pixels.float(), 8)


def test_the_function_gets_upright_images_with_their_fields_and_each_meets_its_own_array(index):
    def describe(batch):
        assert batch.keys() == {"__key__", "image", "txt"}
        assert len(batch["image"]) <= 5
        rows = zip(batch["__key__"], batch["txt"], batch["image"], strict=True)
        return [[[int(key), int(text.split()[1])], image.size] for key, text, image in rows]

    shardmill.embed(index, map=describe, name="e", batch_size=5, dtype="float16", **HERE)
    targets = TarImages(index, banks=["e"]).targets["e"]
    assert (targets.shape, targets[:].dtype) == ((24, 2, 2), torch.float16)
    assert targets[:].tolist() == [[[n, n], [*SIZES[2 if n == 1 else n % 4]]] for n in range(24)]
    assert targets[[]].shape == (0, 2, 2)
    assert shardmill.embed(index, map=describe, name="e", dtype="float16", **HERE).status == "unchanged"
    with pytest.raises(DataError, match="another --map function"):
        shardmill.embed(index, map=latents, name="e", dtype="float16", **HERE)


def test_latents_are_those_of_the_images_that_the_loader_gives(index):
    shardmill.annotate(index, images=True, **HERE)
    summary = shardmill.embed(index, map=latents, name="latents", batch_size=4, **BUCKETS, **HERE)
    assert "24 of several shapes" in str(summary)
    images, shapes = TarImages(index, banks=["latents"]), set()
    for batch, rows in ResumableLoader(images, AspectBuckets(images, 4)):
        torch.testing.assert_close(images.targets["latents"][rows], latents({"image": batch}), atol=1.5, rtol=0)
        shapes.add(images.targets["latents"][rows].shape)
    assert shapes == {(4, 3, 8, 8), (4, 3, 6, 10), (4, 3, 10, 6)}
    assert AspectBuckets(images, 4, **BUCKETS).shapes == AspectBuckets(images, 4).shapes
    for other in ({"pixels": 64 * 64, "multiple_of": 32}, {"pixels": 512 * 512}):
        with pytest.raises(UsageError, match="latents of other crops"):
            AspectBuckets(images, 4, **other)
    with pytest.raises(UsageError, match="Give the loader AspectBuckets"):
        images.targets["latents"][:]
    with pytest.raises(DataError, match="differ in length"):
        shardmill.dedup(index, bank="latents", **HERE)
    shardmill.verify(index, quiet=True)


def test_a_trainer_on_latents_alone_needs_no_sizes_and_resumes_after_an_append(index, tmp_path):
    def loader():
        dataset = TarSamples(index, banks=["latents"], decode=True)
        return ResumableLoader(dataset, AspectBuckets(dataset, 2))

    shardmill.embed(index, map=latents, name="latents", **BUCKETS, **HERE)
    whole, stopped = list(loader()), loader()
    assert all(batch["latents"].ndim == 4 for batch in whole)
    assert len({key for batch in whole for key in batch["__key__"]}) == 22  # two buckets have an odd number
    next(batches := iter(stopped)), next(batches)
    state = stopped.state_dict()

    shardmill.index(write_tar(tmp_path / "b.tar", samples(range(24, 32))), out=index, append=True, **HERE)
    assert shardmill.embed(index, map=latents, name="latents", **BUCKETS, **HERE).units == 1
    (resumed := loader()).load_state_dict(state)
    rest = list(resumed)
    assert [batch["__key__"] for batch in rest] == [batch["__key__"] for batch in whole[2:]]
    assert all(torch.equal(ours["latents"], theirs["latents"]) for ours, theirs in zip(rest, whole[2:], strict=True))
    assert len(list(resumed)) == 15


def test_a_function_may_choose_the_shapes_itself_and_rare_ones_are_never_left_out_unasked(index, tmp_path):
    def by_number(batch):
        return [np.full(3 if int(key) < 24 else (2, 2), int(key)) for key in batch["__key__"]]

    shardmill.embed(index, map=by_number, name="e", **HERE)
    assert shardmill.info(index).banks["e"]["shape"] == [3]
    shardmill.index(write_tar(tmp_path / "b.tar", samples([24])), out=index, append=True, **HERE)
    shardmill.embed(index, map=by_number, name="e", **HERE)
    dataset = TarSamples(index, banks=["e"])
    assert (dataset[23]["e"].tolist(), dataset[24]["e"].tolist()) == ([23] * 3, [[24, 24]] * 2)
    with pytest.raises(DataError, match="1 of 25 samples have latents whose shapes are too rare"):
        ResumableLoader(dataset, AspectBuckets(dataset, 4))
    assert len(list(ResumableLoader(dataset, AspectBuckets(dataset, 4, rare_shapes="drop")))) == 6
    assert len(list(ResumableLoader(dataset, AspectBuckets(dataset, 4), evaluate=True))) == 7


def test_every_sample_without_a_vector_is_counted(index_of):
    def picky(batch):
        if "3" in batch["__key__"]:
            raise ValueError("not this one")
        return [None if key == "4" else [int(key)] for key in batch["__key__"]]

    index = index_of([*samples(range(6)), ("6.jpg", b"broken"), ("7.txt", b"\xff")])
    with pytest.raises(DataError, match="sample '3': the map function raised ValueError"):
        shardmill.embed(index, map=picky, name="e", **HERE)
    summary = shardmill.embed(index, map=picky, name="e", skip_errors=True, **HERE)
    assert summary.banks["e"]["dropped"] == {"no image": 1, "none from the function": 2, "unreadable image": 1}
    assert "could not be decoded, and was None: 1, namely '7'" in str(summary)
    assert TarImages(index, banks=["e"]).targets["e"][:].ravel().tolist() == [0, 1, 2, 5]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda batch: np.zeros((3, 4)), "3 values for 24 rows"),
        (lambda batch: {"e": np.zeros((24, 4))}, "a dict for 24 rows"),
        (lambda batch: None, "a NoneType for 24 rows"),
        (lambda batch: np.zeros(24), "which is no array of 1 to 6 dimensions"),
        (lambda batch: batch["txt"], "which is no array"),
        (lambda batch: [[np.nan if key == "5" else 0] for key in batch["__key__"]], "sample '5': .* NaN"),
        (lambda batch: np.ma.masked_all((24, 2)), "masked values"),
        (lambda batch: np.full((24, 1), 1e6), "--dtype float16 cannot hold"),
        (lambda batch: np.full((24, 1), 4097), "--dtype float16 cannot hold"),
        (lambda batch: batch["pixels"], "A batch has '__key__', 'txt', 'image'"),
        (lambda batch: [None] * 24, "No sample gets a vector"),
    ],
)
def test_a_wrong_result_is_refused_and_nothing_is_stored(index, function, message):
    with pytest.raises(DataError, match=message):
        shardmill.embed(index, map=function, name="e", dtype="float16", **HERE)
    assert not shardmill.info(index).banks


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"model": "m", "map": "a:b"},
        {"model": "m", "pixels": 4096},
        {"map": "a:b", "multiple_of": 8},
        {"map": "a:b", "max_length": 9},
    ],
)
def test_flags_that_do_not_fit_together_are_refused(options):
    with pytest.raises(UsageError):
        shardmill.embed("index", name="e", **options)


def test_buckets_crop_the_middle_of_any_image(index_of):
    rng = random.Random(0)
    sizes = [(rng.randint(8, 300), rng.randint(8, 300)) for _ in range(30)]
    index = index_of([(f"{n}.png", encoded(photo(size, n), "PNG")) for n, size in enumerate(sizes)])
    shardmill.embed(index, map=lambda batch: np.stack(batch["image"]), name="e", **BUCKETS, **HERE)
    for sample in TarSamples(index, banks=["e"]):
        height, width, _ = sample["e"].shape
        image = Image.open(io.BytesIO(sample["png"]))
        scale = min(image.width / width, image.height / height)
        left, top = (image.width - scale * width) / 2, (image.height - scale * height) / 2
        wanted = image.resize(
            (width, height), box=(max(left, 0), max(top, 0), image.width - max(left, 0), image.height - max(top, 0))
        )
        assert np.abs(sample["e"].numpy() - np.asarray(wanted)).mean() < 8


def test_an_end_in_each_stage_resumes_to_the_same_bytes(index, monkeypatch):
    resume_from_each_stage(
        lambda path: shardmill.embed(path, map=latents, name="e", **BUCKETS, **HERE), index, monkeypatch
    )
