"""Orientation, transparency and sizes. The oracle is Pillow's own way."""

import io
import random

import numpy as np
import pytest
from PIL import Image, ImageOps

import shardmill
from shardmill import UsageError
from shardmill.formats.images import BadImage, Decoding
from shardmill.loaders import TarImages
from tests.helpers import HERE
from tests.images.downloads import encoded, photo


def levels_apart(first, second):
    assert first.size == second.size
    return np.abs(np.asarray(first, int) - np.asarray(second, int)).max()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("annotated_upright", [False, True])
def test_each_orientation_is_applied_once_and_the_sizes_agree(index_of, format, annotated_upright):
    stored = [encoded(photo((60, 36)), format, orientation) for orientation in range(1, 9)]
    index = index_of([(f"{n}.jpg", data) for n, data in enumerate(stored)])
    shardmill.annotate(index, images=True, upright=annotated_upright, **HERE)
    upright, plain = TarImages(index, upright=True), TarImages(index)
    for row, data in enumerate(stored):
        assert levels_apart(plain[row][0], Image.open(io.BytesIO(data)).convert("RGB")) == 0
        assert levels_apart(upright[row][0], ImageOps.exif_transpose(Image.open(io.BytesIO(data)))) == 0
        assert levels_apart(ImageOps.exif_transpose(upright[row][0]), upright[row][0]) == 0
    for images in (upright, plain):
        assert list(zip(images.attribute("width"), images.attribute("height"), strict=True)) == [
            i.size for i, _ in images
        ]
    tall = shardmill.select(index, name="tall", where="height > width", dry_run=True, **HERE).findings["rows"]
    assert tall == (4 if annotated_upright or format == "TIFF" else 0)


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("exif", [b"Exif\0\0nonsense", b"Exif\0\0II*\0\xff\xff\xff\x7f"])
def test_damaged_exif_data_leaves_the_image_as_stored(index_of, exif):
    assert TarImages(index_of([("a.jpg", encoded(photo((60, 36)), exif=exif))]), upright=True)[0][0].size == (60, 36)


@pytest.mark.parametrize(
    ("mode", "format"),
    [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "WEBP"), ("P", "GIF"), ("RGB", "PNG"), ("I;16", "PNG")],
)
def test_the_background_shows_through(index_of, mode, format):
    options = {"RGB": {"transparency": (0, 0, 0)}, "P": {"transparency": 0}, "I;16": {"transparency": 0}}.get(
        mode, {"lossless": True}
    )
    index = index_of([("a.png", encoded(Image.new(mode, (8, 8)), format, **options))])
    assert TarImages(index)[0][0].getpixel((0, 0)) == (0, 0, 0)
    for background in ("red", "#ff0000", (255, 0, 0), [255, 0, 0]):
        assert TarImages(index, background=background)[0][0].getpixel((0, 0)) == (255, 0, 0)


def test_half_transparent_pixels_are_blended_and_bad_arguments_refused(index_of):
    index = index_of([("a.png", encoded(Image.new("RGBA", (8, 8), (0, 100, 200, 51)), "PNG"))])
    assert TarImages(index, background="white", size=4)[0][0].getpixel((0, 0)) == (204, 224, 244)
    for background in ("whit", 255, (1.0, 1.0, 1.0), (0, 0, 256), "#ffffff80"):
        with pytest.raises(UsageError, match="background is a colour"):
            TarImages(index, background=background)
    for size in (0, 2.5, (1, 2, 3), "224", (4, -1)):
        with pytest.raises(UsageError, match="size is a positive"):
            TarImages(index, size=size)


def test_size_gives_pillows_pixels_of_the_middle(index_of):
    rng = random.Random(0)
    sides = [(rng.randint(20, 700), rng.randint(20, 700)) for _ in range(12)] + [(512, 512), (3, 9000)]
    stored = [encoded(photo(size, n), orientation=rng.choice([1, 6])) for n, size in enumerate(sides)]
    index = index_of([(f"{n}.jpg", data) for n, data in enumerate(stored)])
    for size, (width, height) in ((224, (224, 224)), ((96, 32), (96, 32))):
        for (image, _), data in zip(TarImages(index, size=size, upright=True), stored, strict=True):
            opened = Image.open(io.BytesIO(data))
            opened.draft("RGB", (width, height) if opened.getexif()[0x0112] == 1 else (height, width))
            whole = ImageOps.exif_transpose(opened)
            across = min(whole.width, round(whole.height * width / height))
            down = min(whole.height, round(whole.width * height / width))
            left, top = (whole.width - across) // 2, (whole.height - down) // 2
            wanted = whole.crop((left, top, left + across, top + down)).resize(
                (width, height), Image.Resampling.BICUBIC
            )
            assert image.mode == "RGB" and levels_apart(image, wanted) <= 3
    for (stretched, _), (drafted, _) in zip(
        TarImages(index, size=99, crop=False), TarImages(index, decode_size=99), strict=True
    ):
        assert levels_apart(stretched, drafted.resize((99, 99), Image.Resampling.BICUBIC)) <= 3


def test_sharp_edges_are_resized_as_pillow_does(index_of):
    pytest.importorskip("PIL", "13")
    rng = np.random.default_rng(0)
    noise = [Image.fromarray(rng.integers(2, size=(*rng.integers(20, 200, 2), 3), dtype="u1") * 255) for _ in range(30)]
    index = index_of([(f"{n}.png", encoded(image, "PNG")) for n, image in enumerate(noise)])
    for (image, _), whole in zip(TarImages(index, size=(70, 50), crop=False), noise, strict=True):
        assert levels_apart(image, whole.resize((70, 50), Image.Resampling.BICUBIC)) <= 3


@pytest.mark.parametrize(
    "options", [{}, {"subsampling": 0}, {"subsampling": 1}, {"progressive": True}, {"keep_rgb": True}]
)
def test_the_short_way_gives_the_same_pixels_and_the_same_refusals(options):
    rng, decoding = random.Random(0), Decoding()
    for _ in range(100):
        data = bytearray(encoded(photo([rng.randint(1, rng.choice([12, 200])) for _ in "wh"]), **options))
        least = rng.randint(1, 60), rng.randint(1, 60)
        if rng.random() < 0.3:
            data[rng.randrange(len(data) // 2, len(data))] = rng.randrange(256)
        data = bytes(data[: rng.choice([None, None, -1, -20])])
        try:
            wanted = np.asarray(decoding.decode(data, least))
        except BadImage:
            with pytest.raises(BadImage):
                decoding.decode_to_array(data, least)
        else:
            assert np.array_equal(decoding.decode_to_array(data, least)[..., :3], wanted)
