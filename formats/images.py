"""Decoding images to RGB, with no change to Pillow's global settings."""

import contextlib
import functools
import io
import math
import mmap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, ImageColor, ImageFile, UnidentifiedImageError

from shardmill.formats.arrays import Array
from shardmill.formats.errors import DataError, require
from shardmill.formats.faults import raise_if_machine_fault

Size = tuple[int, int]  # width and height, as Pillow orders them
Colour = str | Sequence[int]

# Pillow also knows formats that it hands to other programs, such as EPS.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM")
_JPEG_FORMATS = ("JPEG", "MPO")
_DECODING_BYTES_A_PIXEL, _BYTES_FOR_AN_UNKNOWN_SIZE = 16, 1 << 30
_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"
# For each EXIF orientation, what sets the image upright. From 5 on, that swaps its sides.
_CORRECTIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)
_HOLDING_AN_ORIENTATION = ("exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp")


class BadImage(DataError):
    """The bytes are no image, or a cut one."""


class Measures(NamedTuple):
    width: int
    height: int
    is_sideways: bool  # whether setting it upright swaps the two


@dataclass(frozen=True, kw_only=True)
class Decoding:
    accept_truncated: bool = False
    upright: bool = False
    background: tuple[int, ...] | None = None  # without one, transparency is dropped

    def decode(self, data: bytes, least: Size | None = None) -> Image.Image:
        """With `least`, a JPEG is decoded at the smallest scale that leaves its sides at least that long."""
        if self.accept_truncated and data.startswith(_JPEG_START) and not data.endswith(_JPEG_END):
            data += _JPEG_END
        with _opened(data) as image:
            if least and image.format in _JPEG_FORMATS:
                will_turn = self.upright and _orientation_of(image) in _SIDEWAYS
                image.draft("RGB", least[::-1] if will_turn else least)
            self._load(image)
            correction = _CORRECTIONS.get(_orientation_of(image)) if self.upright else None
            rgb = self._in_rgb(image)
            return rgb if correction is None else _corrected(rgb, correction)

    def decode_to_array(self, data: bytes, least: Size) -> Array:
        """The same pixels, with an unused fourth byte for each. A usual JPEG takes a shorter way to them."""
        if data.startswith(_JPEG_START) and not (self.upright and _needs_correction(data)):
            with contextlib.suppress(ValueError):  # Pillow has the last word on a flawed or unusual file
                return _decode_usual_jpeg(data, least)
        rgb = self.decode(data, least)
        return np.frombuffer(bytearray(rgb.tobytes("raw", "RGBX")), np.uint8).reshape(rgb.height, rgb.width, 4)

    def _load(self, image: ImageFile.ImageFile) -> None:
        try:
            image.load()
        except OSError as error:
            if not (self.accept_truncated and "truncated" in str(error).lower()):
                raise
            image.tile = []  # keep what was decoded

    def _in_rgb(self, image: Image.Image) -> Image.Image:
        if image.mode.startswith("I;16"):  # converting would clip all but the darkest greys to white
            grey = image.convert("I").point(lambda value: value / 256).convert("RGB")
            if self.background and "transparency" in image.info:
                grey.paste(self.background, mask=Image.fromarray(np.asarray(image) == image.info["transparency"]))
            return grey
        if self.background and image.has_transparency_data:
            canvas = Image.new("RGBA", image.size, self.background)
            return Image.alpha_composite(canvas, image.convert("RGBA")).convert("RGB")
        if image.mode == "P" and "transparency" in image.info:
            return image.convert("RGBA").convert("RGB")
        return image if image.mode == "RGB" else image.convert("RGB")


def parse_colour(given: Colour | None) -> tuple[int, ...] | None:
    if given is None:
        return None
    levels: tuple[int, ...] = ()
    with contextlib.suppress(ValueError, TypeError):
        levels = ImageColor.getrgb(given) if isinstance(given, str) else tuple(given)
    require(
        len(levels) == 3 and all(type(level) is int and 0 <= level <= 255 for level in levels),
        f"A background is a colour such as 'white', '#808080' or (255, 255, 255), not {given!r}.",
    )
    return levels


def measure_image(data: bytes) -> Measures:
    """It decodes the image, a JPEG at its smallest scale, since a sound header says nothing of the rest."""
    with _opened(data) as image:
        size_in_header = image.size
        image.draft("RGB", (1, 1))
        image.load()
        width, height = size_in_header if image.format in _JPEG_FORMATS else image.size  # loading turns a TIFF
        return Measures(width, height, _orientation_of(image) in _SIDEWAYS)


def describe_image(data: bytes) -> str | None:
    """As `JPEG image of 640 x 480`, from the header alone. None for bytes that are no image."""
    try:
        with Image.open(io.BytesIO(data), formats=_formats()) as image:
            return f"{image.format} image of {image.width} x {image.height}"
    except Exception as error:
        raise_if_machine_fault(error)
        return None


def _decode_usual_jpeg(data: bytes, least: Size) -> Array:
    """At the scale that Pillow would choose. simplejpeg has the same decoder, with less work around it."""
    height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
    is_tiny = max(width, height) < 8  # then its size would not tell simplejpeg which eighth is meant
    if colours != "YCbCr" or is_tiny or width * height > (Image.MAX_IMAGE_PIXELS or math.inf):
        raise ValueError("it is no usual JPEG")
    scale = next((scale for scale in (8, 4, 2) if width // least[0] >= scale and height // least[1] >= scale), 1)
    width, height = -(-width // scale), -(-height // scale)
    return np.asarray(simplejpeg.decode_jpeg(data, "RGBX", min_width=width, min_height=height))


def _needs_correction(data: bytes) -> bool:
    with _opened(data) as image:
        return _orientation_of(image) in _CORRECTIONS


@contextlib.contextmanager
def _opened(data: bytes) -> Iterator[ImageFile.ImageFile]:
    """What goes wrong inside is a `BadImage`, unless it is the machine's fault."""
    most_bytes = _BYTES_FOR_AN_UNKNOWN_SIZE
    try:
        image = Image.open(io.BytesIO(data), formats=_formats())
        most_bytes = image.width * image.height * _DECODING_BYTES_A_PIXEL
        yield image
    except UnidentifiedImageError:
        raise BadImage("it is no image") from None
    except Exception as error:  # decoders raise many types
        raise_if_machine_fault(error)
        # libjpeg and libwebp report a failed allocation as broken data. This raises if that could be the cause.
        mmap.mmap(-1, max(most_bytes, 1)).close()
        raise BadImage(str(error)) from None


def _orientation_of(image: Image.Image) -> int:
    """Damaged EXIF data is common on the web, and viewers show such an image as it is stored."""
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception as error:
        raise_if_machine_fault(error)
        return 1


def _corrected(image: Image.Image, correction: Image.Transpose) -> Image.Image:
    upright = image.transpose(correction)
    for name in _HOLDING_AN_ORIENTATION:  # so that no transform turns it again
        upright.info.pop(name, None)
    return upright


@functools.cache
def _formats() -> list[str]:
    """Pillow fails on a name that it does not know, and older releases lack AVIF."""
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]
