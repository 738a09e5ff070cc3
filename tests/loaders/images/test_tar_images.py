import io
import pickle
import random

import numpy as np
import pytest
from PIL import Image, ImageFile

import shardmill
from shardmill import DataError
from shardmill.loaders import ResumableLoader, TarImages
from tests.helpers import HERE, number_of, picture, write_bank, write_samples, write_tar


@pytest.fixture
def index_of(tmp_path):
    return lambda members: shardmill.index(write_tar(tmp_path / "a.tar", members), out=tmp_path / "index", **HERE).path


def test_every_mode_becomes_rgb(index_of):
    forms = [("CMYK", "JPEG"), ("L", "JPEG"), ("P", "PNG"), ("RGBA", "PNG"), ("LA", "PNG"), ("RGB", "WEBP")]
    Image.fromarray(np.full((8, 8), 0x8000, "u2")).save(deep := io.BytesIO(), "PNG")
    images = TarImages(
        index_of([*((f"{n}.jpg", picture(9, *form)) for n, form in enumerate(forms)), ("deep.png", deep.getvalue())])
    )
    assert {image.mode for image, _ in images} == {"RGB"}
    assert [number_of(images[n][0]) for n in (0, 3, 5)] == [9, 9, 9]
    assert images[6][0].getpixel((0, 0)) == (128, 128, 128)


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_bad_images_follow_the_callers_policy(index_of, format):
    Image.frombytes("RGB", (64, 64), random.Random(0).randbytes(64 * 64 * 3)).save(noise := io.BytesIO(), format)
    index = index_of([("good.jpg", picture(7)), ("cut.jpg", noise.getvalue()[:-900]), ("page.jpg", b"<html>")])
    for row, key in ((1, "cut"), (2, "page")):
        with pytest.raises(DataError, match=f"'{key}' in .*a.tar is bad"):
            TarImages(index)[row]
    accepted, _ = TarImages(index, bad_images="accept_truncated")[1]
    assert accepted.getpixel((3, 3)) == Image.open(noise).getpixel((3, 3))
    image, row = TarImages(index, bad_images="substitute")[1]
    assert (number_of(image), row) == (7, 0)
    assert not ImageFile.LOAD_TRUNCATED_IMAGES


@pytest.mark.parametrize(
    ("wanted", "size"), [(None, (512, 400)), (100, (128, 100)), (101, (256, 200)), (999, (512, 400))]
)
def test_reduced_decoding_never_goes_below_the_size(index_of, wanted, size):
    assert TarImages(index_of([("a.jpg", picture(size=(512, 400)))]), decode_size=wanted)[0][0].size == size


def test_workers_give_each_image_with_its_vector_and_caption(tmp_path):
    index = shardmill.index(write_samples(tmp_path / "a.tar", range(600)), out=tmp_path / "index", **HERE).path
    numbers = random.Random(0).sample(range(700), 650)
    shardmill.bank(index, write_bank(tmp_path / "b.pt", numbers), name="b", **HERE)
    images, seen = TarImages(index, np.array, ["b"], "drop", fields=["txt"]), []
    for pixels, rows, fields in ResumableLoader(images, 50, num_workers=2, evaluate=True):
        found = images.targets["b"][rows][:, 0].long()
        assert [field["txt"] for field in fields] == [b"caption %d" % n for n in found]
        assert (pixels[:, 5, 5, 0] - found * 10 % 256).abs().max() < 4
        seen += found.tolist()
    assert seen == [n for n in numbers if n < 600]
    assert len(pickle.dumps(images)) < 6000
