"""Decoding images to upright 8-bit RGB, as a viewer shows them, with no change to Pillow's global settings."""

import contextlib
import functools
import io
import math
import mmap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, ImageColor, ImageFile, ImageOps, TiffImagePlugin, UnidentifiedImageError

from shardmill.base.arrays import Array
from shardmill.base.errors import DataError, require
from shardmill.base.faults import raise_if_machine_fault
from shardmill.formats.images.jpeg_metadata import may_be_turned

Size = tuple[int, int]  # width and height, as Pillow orders them
Colour = str | Sequence[int]

WHITE = (255, 255, 255)
NO_BACKGROUND = "none"  # in place of a colour: drop the alpha channel

# Pillow has no decoder of its own for these. It runs Ghostscript on EPS, which IPTC can wrap, and only names the rest.
_NOT_DECODED = ("EPS", "IPTC", "BUFR", "GRIB", "HDF5", "MPEG", "WMF")
_JPEG_FORMATS = ("JPEG", "MPO")
_DECODING_BYTES_A_PIXEL, _BYTES_FOR_AN_UNKNOWN_SIZE = 16, 1 << 30
_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"
_NOT_UPRIGHT, _SIDEWAYS = (2, 3, 4, 5, 6, 7, 8), (5, 6, 7, 8)  # EXIF orientations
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
    upright: bool = True
    background: tuple[int, ...] | None = WHITE  # without one, the alpha channel is dropped

    def decode(self, data: bytes, least: Size | None = None) -> Image.Image:
        """With `least`, a JPEG is decoded at the smallest scale that leaves its sides at least that long."""
        if self.accept_truncated and data.startswith(_JPEG_START) and not data.endswith(_JPEG_END):
            data += _JPEG_END
        with _opened(data) as image:
            if least and image.format in _JPEG_FORMATS:
                will_turn = self.upright and _orientation_of(image) in _SIDEWAYS
                image.draft("RGB", least[::-1] if will_turn else least)
            self._load(image)
            if self.upright:
                _set_upright(image)
            return self._in_rgb(image)

    def decode_to_array(self, data: bytes, least: Size) -> Array:
        """The same pixels, with an unused fourth byte for each. A usual JPEG takes a shorter way to them."""
        if data.startswith(_JPEG_START) and not (self.upright and _is_turned_jpeg(data)):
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
        if _is_deep(image):  # converting would clip the values, and not scale them
            grey = Image.fromarray(_in_8_bits(image)).convert("RGB")
            grey.info = {name: image.info[name] for name in _HOLDING_AN_ORIENTATION if name in image.info}
            if self.background and "transparency" in image.info:
                grey.paste(self.background, mask=Image.fromarray(np.asarray(image) == image.info["transparency"]))
            return grey
        if self.background and image.has_transparency_data:
            canvas = Image.new("RGBA", image.size, self.background)
            return Image.alpha_composite(canvas, image.convert("RGBA")).convert("RGB")
        if image.mode == "P" and "transparency" in image.info:
            return image.convert("RGBA").convert("RGB")
        return image if image.mode == "RGB" else image.convert("RGB")


def parse_background(given: Colour) -> tuple[int, ...] | None:
    """The levels of red, green and blue, or None for "none"."""
    if isinstance(given, str) and given.lower() == NO_BACKGROUND:
        return None
    levels: tuple[int, ...] = ()
    with contextlib.suppress(ValueError, TypeError):
        levels = ImageColor.getrgb(given) if isinstance(given, str) else tuple(given)
    require(
        len(levels) == 3 and all(type(level) is int and 0 <= level <= 255 for level in levels),
        f"A background is a colour such as 'white', '#808080' or (255, 255, 255), or else 'none', not {given!r}.",
    )
    return levels


def measure_image(data: bytes) -> Measures:
    """It decodes the image, a JPEG at its smallest scale, since a sound header says nothing of the rest."""
    with _opened(data) as image:
        size_in_header = image.size
        image.draft("RGB", (1, 1))
        image.load()
        if _is_deep(image):
            _in_8_bits(image)  # it refuses what a loader would refuse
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


def image_extensions() -> set[str]:
    """The file endings, without their dots, of all that Pillow decodes. Those of an imported plugin count too."""
    formats = {*_formats(), *_JPEG_FORMATS}
    return {ending[1:] for ending, format_ in Image.registered_extensions().items() if format_ in formats}


def _is_deep(image: Image.Image) -> bool:
    """Whether it is grey with more than 8 bits. Pillow itself reduces deep colour images."""
    return image.mode.startswith(("I", "F"))


def _in_8_bits(image: Image.Image) -> Array:
    """Scaled by the range of its type, since scaling by each image's own extremes would make greys incomparable."""
    values = np.asarray(image)
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        [bits, *_] = getattr(image, "tag_v2", {}).get(TiffImagePlugin.BITSPERSAMPLE, [16])  # a TIFF may have 12
        return np.asarray(values >> (bits - 8), np.uint8)
    low, high = values.min(), values.max()
    if image.mode == "F" and 0 <= low <= high <= 1:
        return np.asarray(np.rint(values * 255), np.uint8)
    kind = "floats" if image.mode == "F" else "signed or 32-bit integers"
    raise ValueError(
        f"its pixels are {kind} from {low:g} to {high:g}, so which value is white is unknown. Store 8 or 16 unsigned "
        "bits or floats from 0 to 1, or decode it yourself from TarSamples"
    )


def _decode_usual_jpeg(data: bytes, least: Size) -> Array:
    """At the scale that Pillow would choose. simplejpeg has the same decoder, with less work around it."""
    height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
    is_tiny = max(width, height) < 8  # then its size would not tell simplejpeg which eighth is meant
    if colours != "YCbCr" or is_tiny or width * height > (Image.MAX_IMAGE_PIXELS or math.inf):
        raise ValueError("it is no usual JPEG")
    scale = next((scale for scale in (8, 4, 2) if width // least[0] >= scale and height // least[1] >= scale), 1)
    width, height = -(-width // scale), -(-height // scale)
    return np.asarray(simplejpeg.decode_jpeg(data, "RGBX", min_width=width, min_height=height))


def _is_turned_jpeg(data: bytes) -> bool:
    """Asking Pillow adds a fifth to the decoding of a small photo, so one that is plainly upright is spared that."""
    if not may_be_turned(data):
        return False
    with _opened(data) as image:
        return _orientation_of(image) in _NOT_UPRIGHT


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


def _orientation_of(image: Image.Image) -> Any:
    """Damaged EXIF data is common on the web, and viewers show such an image as it is stored."""
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except Exception as error:
        raise_if_machine_fault(error)
        return 1


def _set_upright(image: Image.Image) -> None:
    """Pillow turns the pixels and then writes the EXIF data again without the orientation, which damage can prevent."""
    try:
        ImageOps.exif_transpose(image, in_place=True)
    except Exception as error:
        raise_if_machine_fault(error)
        for name in _HOLDING_AN_ORIENTATION:  # so that no transform turns it again
            image.info.pop(name, None)


def _formats() -> list[str]:
    Image.init()
    return _decoded_among(tuple(Image.OPEN))  # a plugin may add to them at any time


@functools.cache
def _decoded_among(formats: tuple[str, ...]) -> list[str]:
    """JPEG comes first for speed, and the formats without a signature last, since they can claim another's file."""
    decoded = (name for name in formats if name not in _NOT_DECODED)
    return sorted(decoded, key=lambda name: (name != "JPEG", Image.OPEN[name][1] is None))
