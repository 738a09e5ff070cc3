"""Orientation, transparency and sizes. The oracle is Pillow's own way."""

import io
import random
import struct

import numpy as np
import pytest
from PIL import Image, ImageOps, PngImagePlugin

import shardmill
from shardmill import DataError, UsageError
from shardmill.formats.images.decoding import BadImage, Decoding, measure_image
from shardmill.formats.images.jpeg_metadata import may_need_transposing
from shardmill.loaders import TarImages
from tests.downloads import encoded, photo
from tests.helpers import HERE


def levels_apart(first, second):
    assert first.size == second.size
    return np.abs(np.asarray(first, int) - np.asarray(second, int)).max()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("annotated_upright", [False, True])
def test_each_orientation_is_applied_once_and_the_sizes_agree(index_of, format, annotated_upright):
    stored = [encoded(photo((60, 36)), format, orientation) for orientation in range(1, 9)]
    index = index_of([(f"{n}.jpg", data) for n, data in enumerate(stored)])
    shardmill.annotate(index, images=True, upright=annotated_upright, **HERE)
    upright, plain = TarImages(index), TarImages(index, upright=False)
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


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_an_orientation_in_xmp_counts_for_pixels_and_sizes_alike(format, orientation):
    xmp, text = f'<x tiff:Orientation="{orientation}"/>', PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", xmp)
    data = encoded(photo((40, 37)), format, xmp=xmp.encode(), pnginfo=text)  # at an eighth of its size it is square
    wanted = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert wanted.size == ((37, 40) if orientation > 4 else (40, 37))
    assert np.array_equal(Decoding().decode_to_array(data, wanted.size)[..., :3], wanted)
    assert measure_image(data) == (40, 37, orientation > 4)


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("exif", [b"Exif\0\0nonsense", b"Exif\0\0II*\0\xff\xff\xff\x7f"])
def test_damaged_exif_data_leaves_the_image_as_stored(index_of, exif):
    assert TarImages(index_of([("a.jpg", encoded(photo((60, 36)), exif=exif))]))[0][0].size == (60, 36)


@pytest.mark.parametrize(
    ("mode", "format"),
    [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "WEBP"), ("P", "GIF"), ("RGB", "PNG"), ("I;16", "PNG")],
)
def test_the_background_shows_through(index_of, mode, format):
    options = {"RGB": {"transparency": (0, 0, 0)}, "P": {"transparency": 0}, "I;16": {"transparency": 0}}.get(
        mode, {"lossless": True}
    )
    index = index_of([("a.png", encoded(Image.new(mode, (8, 8)), format, **options))])
    assert TarImages(index)[0][0].getpixel((0, 0)) == (255, 255, 255)
    for background in (None, "none"):
        assert TarImages(index, background=background)[0][0].getpixel((0, 0)) == (0, 0, 0)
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
        for (image, _), data in zip(TarImages(index, size=size), stored, strict=True):
            opened = Image.open(io.BytesIO(data))
            opened.draft("RGB", (width, height) if opened.getexif()[0x0112] == 1 else (height, width))
            whole = ImageOps.exif_transpose(opened)
            across = min(whole.width, round(whole.height * width / height))
            down = min(whole.height, round(whole.width * height / width))
            left, top = (whole.width - across) // 2, (whole.height - down) // 2
            wanted = whole.crop((left, top, left + across, top + down)).resize(
                (width, height), Image.Resampling.BICUBIC
            )
            assert image.mode == "RGB"
            assert levels_apart(image, wanted) <= 3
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
def test_the_fast_path_gives_the_same_pixels_and_the_same_refusals(options):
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


@pytest.mark.parametrize(
    "metadata",
    [{"orientation": 6}, {"xmp": b'<x tiff:Orientation="6"/>'}, {"orientation": 6, "icc_profile": bytes(200_000)}],
)
@pytest.mark.parametrize("before", [b"", b"\xff\xfe\x00\x04hi", b"\xff\xff"], ids=["nothing", "a comment", "padding"])
def test_the_fast_path_finds_the_orientation_wherever_pillow_does(metadata, before):
    data = encoded(photo((60, 36)), **metadata)
    data = data[:2] + before + data[2:]
    wanted = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert wanted.size == (36, 60)
    assert np.array_equal(Decoding().decode_to_array(data, (36, 60))[..., :3], wanted)


def test_an_image_whose_exif_data_cannot_be_written_again_is_transposed_once():
    entries = struct.pack("<HHII", 0x0112, 3, 1, 6) + struct.pack("<HHI4s", 0x011A, 2, 4, b"abc\0")  # text for a ratio
    data = encoded(photo((60, 36)), exif=b"Exif\0\0II*\0\x08\0\0\0\x02\0" + entries + bytes(4))
    with pytest.raises(TypeError):
        ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert ImageOps.exif_transpose(Decoding().decode(data)).size == (36, 60)


def twelve_bit_tiff():
    """Pillow cannot write one, so the depth of a 16-bit one is edited."""
    packed = np.frombuffer(bytes.fromhex("000100800fff0000"), "<u2")
    depth = struct.pack("<HHIH", 258, 3, 1, 16)
    return encoded(Image.fromarray(packed[None]), "TIFF").replace(depth, depth[:-2] + b"\x0c\0")


GREYS = np.uint16([[0, 0x1000, 0x8000, 0xFFFF]])
DEEP = {
    "pgm": b"P5 4 1 65535\n" + GREYS.astype(">u2").tobytes(),
    "10-bit.pgm": b"P5 4 1 1023\n" + (GREYS >> 6).astype(">u2").tobytes(),
    "png": encoded(Image.fromarray(GREYS), "PNG"),
    "tif": encoded(Image.fromarray(GREYS), "TIFF"),
    "big-endian.tif": encoded(Image.fromarray(GREYS.astype(">u2")), "TIFF"),
    "12-bit.tif": twelve_bit_tiff(),
    "float.tif": encoded(Image.fromarray(np.float32([[0, 16, 128, 255]]) / 255), "TIFF"),
    "jp2": encoded(Image.fromarray(GREYS), "JPEG2000"),
}


@pytest.mark.parametrize("field", DEEP)
def test_deep_greys_are_scaled_to_8_bits(index_of, field):
    image, _ = TarImages(index_of([(f"a.{field}", DEEP[field])]))[0]
    assert np.asarray(image).tolist() == [[[grey] * 3 for grey in (0, 16, 128, 255)]]


@pytest.mark.parametrize(
    "values", [np.float32([0, 1000]), np.float32([-1, 1]), np.float32([0, np.nan]), np.int32([0, 70_000])]
)
def test_greys_of_an_unknown_range_are_refused_and_not_readable(index_of, values):
    index = index_of([("a.tif", encoded(Image.fromarray(values[None]), "TIFF"))])
    with pytest.raises(DataError, match="'a' in .*a.tar is bad .*which value is white is unknown"):
        TarImages(index)[0]
    assert shardmill.annotate(index, images=True, **HERE).findings["unreadable"] == 1


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("byte_order", "<>")
def test_the_quick_look_at_damaged_headers_misses_no_orientation_that_pillow_sees(byte_order):
    rng, exif = random.Random(0), Image.Exif()
    exif.endian, exif[0x010F] = byte_order, "Camera"
    for orientation in (1, 6):
        exif[0x0112] = orientation
        sound = encoded(photo((16, 8)), exif=exif)
        assert may_need_transposing(sound) == (orientation == 6)
        for _ in range(1500):
            data = bytearray(sound)
            data[rng.randrange(2, 90)] = rng.choice([0, 1, 6, 255, rng.randrange(256)])
            if not may_need_transposing(data := bytes(data)):
                try:
                    found = Image.open(io.BytesIO(data)).getexif().get(0x0112)
                except (OSError, SyntaxError, struct.error):
                    continue
                assert found not in range(2, 9)


def test_a_thumbnail_has_the_same_pixels_by_the_fast_path_and_by_pillow(monkeypatch):
    rng = np.random.default_rng(0)
    jpegs = []
    for height, width in rng.integers(20, 700, (30, 2)):
        noise = Image.fromarray(rng.integers(256, size=(height // 4, width // 4, 3), dtype=np.uint8))
        noise.resize((width, height)).save(file := io.BytesIO(), "JPEG", subsampling=int(width % 3))
        jpegs.append(file.getvalue())
    with monkeypatch.context() as patch:
        patch.setattr(Image, "open", None)
        fast = [Decoding().shrink(jpeg, (32, 24), 2) for jpeg in jpegs]
    monkeypatch.setattr(Decoding, "_by_the_fast_path", lambda *_: None)
    for jpeg, (thumbnail, size) in zip(jpegs, fast, strict=True):
        expected, expected_size = Decoding().shrink(jpeg, (32, 24), 2)
        assert (thumbnail.tobytes(), size) == (expected.tobytes(), expected_size)
