"""Decoding images to upright 8-bit RGB, as a viewer shows them, with no change to Pillow's global settings.

Pillow decides every question: what is an image, which pixels it has, and how its EXIF or XMP orientation transposes
it. This module adds what `convert("RGB")` gets wrong, which is transparency and greys of more than 8 bits, and a fast
path through simplejpeg that gives the same pixels for an ordinary JPEG.
"""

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
from shardmill.formats.images.jpeg_metadata import may_need_transposing

Size = tuple[int, int]  # width and height, as Pillow orders them
Colour = str | Sequence[int]

WHITE = (255, 255, 255)
NO_BACKGROUND = "none"  # in place of a colour: drop the alpha channel

# Pillow has no decoder of its own for these. It runs Ghostscript on EPS, which IPTC can wrap, and only names the rest.
_NOT_DECODED = ("EPS", "IPTC", "BUFR", "GRIB", "HDF5", "MPEG", "WMF")
_JPEG_FORMATS = ("JPEG", "MPO")
_DECODING_BYTES_A_PIXEL, _BYTES_FOR_AN_UNKNOWN_SIZE = 16, 1 << 30
_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"
_NOT_UPRIGHT = (2, 3, 4, 5, 6, 7, 8)  # EXIF orientations
_SIDEWAYS = (5, 6, 7, 8)  # those that swap width and height
_ORIENTATION_METADATA = ("exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp")  # keys of `Image.info`


class BadImage(DataError):
    """A member's bytes are no image, or a truncated or corrupt one."""


class Measures(NamedTuple):
    """An image's size as it is stored, before its orientation is applied."""

    width: int
    height: int
    is_sideways: bool  # whether applying the orientation swaps the two


class _ScaledJpeg(NamedTuple):
    pixels: Array  # RGBX, of shape (height, width, 4)
    full_size: Size
    scale: int  # by which each side was divided


@dataclass(frozen=True, kw_only=True)
class Decoding:
    """Decodes images with one set of options. A bad image raises `BadImage`."""

    accept_truncated: bool = False
    upright: bool = True  # whether to apply the orientation
    background: tuple[int, ...] | None = WHITE  # what shows through transparent pixels. None drops the alpha channel

    def decode(self, data: bytes, min_size: Size | None = None) -> Image.Image:
        """Decode to an RGB image. With `min_size`, a JPEG is scaled down by up to 8, but never below that size."""
        if self.accept_truncated and data.startswith(_JPEG_START) and not data.endswith(_JPEG_END):
            data += _JPEG_END
        with _opened(data) as image:
            if min_size and image.format in _JPEG_FORMATS:
                is_sideways = self.upright and _orientation_of(image) in _SIDEWAYS
                image.draft("RGB", min_size[::-1] if is_sideways else min_size)
            self._load(image)
            if self.upright:
                _set_upright(image)
            return self._to_rgb(image)

    def decode_to_array(self, data: bytes, min_size: Size) -> Array:
        """The pixels that `decode` gives, as an RGBX array of shape (height, width, 4), by the fast path if it can."""
        if jpeg := self._by_the_fast_path(data, min_size):
            return jpeg.pixels
        rgb = self.decode(data, min_size)
        return np.frombuffer(bytearray(rgb.tobytes("raw", "RGBX")), np.uint8).reshape(rgb.height, rgb.width, 4)

    def shrink(self, data: bytes, size: Size, oversampling: int) -> tuple[Image.Image, Size]:
        """The whole image as a thumbnail of exactly this size, and the size that `decode` would give.

        A JPEG is decoded at a reduced scale, of at least `oversampling` times the size. Its last row and column then
        may stand for fewer pixels than the others. That is allowed for, so that the thumbnails of two encodings of one
        picture can be compared pixel by pixel.
        """
        if jpeg := self._by_the_fast_path(data, (oversampling * size[0], oversampling * size[1])):
            scaled = Image.frombuffer("RGBX", jpeg.pixels.shape[1::-1], jpeg.pixels, "raw", "RGBX", 0, 1)
            whole = (0, 0, jpeg.full_size[0] / jpeg.scale, jpeg.full_size[1] / jpeg.scale)
            return scaled.resize(size, Image.Resampling.BILINEAR, whole).convert("RGB"), jpeg.full_size
        with _opened(data) as image:
            is_sideways = self.upright and image.format in _JPEG_FORMATS and _orientation_of(image) in _SIDEWAYS
            full, (width, height) = image.size, size[::-1] if is_sideways else size
            if image.format in _JPEG_FORMATS:
                _, box = image.draft("RGB", (oversampling * width, oversampling * height)) or (None, None)
                self._load(image)
                thumbnail = self._to_rgb(image).resize((width, height), Image.Resampling.BILINEAR, box)
                if self.upright:
                    _set_upright(thumbnail)
                return thumbnail, full[::-1] if is_sideways else full
        rgb = self.decode(data)
        return rgb.resize(size, Image.Resampling.BILINEAR), rgb.size

    def _by_the_fast_path(self, data: bytes, min_size: Size) -> _ScaledJpeg | None:
        if data.startswith(_JPEG_START) and not (self.upright and _needs_transposing(data)):
            with contextlib.suppress(ValueError):  # Pillow has the last word on a flawed or unusual file
                return _decode_ordinary_jpeg(data, min_size)
        return None

    def _load(self, image: ImageFile.ImageFile) -> None:
        try:
            image.load()
        except OSError as error:
            if not (self.accept_truncated and "truncated" in str(error).lower()):
                raise
            image.tile = []  # keep what was decoded

    def _to_rgb(self, image: Image.Image) -> Image.Image:
        if _is_high_bit_depth(image):  # converting would clip the values, and not scale them
            grey = Image.fromarray(_to_8_bits(image)).convert("RGB")
            grey.info = {name: image.info[name] for name in _ORIENTATION_METADATA if name in image.info}
            if self.background and "transparency" in image.info:
                grey.paste(self.background, mask=Image.fromarray(np.asarray(image) == image.info["transparency"]))
            return grey
        if self.background and image.has_transparency_data:
            canvas = Image.new("RGBA", image.size, self.background)
            return Image.alpha_composite(canvas, image.convert("RGBA")).convert("RGB")
        if image.mode == "P" and "transparency" in image.info:  # Pillow warns of a direct conversion
            return image.convert("RGBA").convert("RGB")
        return image if image.mode == "RGB" else image.convert("RGB")


def parse_background(given: Colour) -> tuple[int, ...] | None:
    """Turn a `background` argument into the levels of red, green and blue, or into None for "none"."""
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
    """An image's size and orientation. Raises `BadImage` for whatever `Decoding` would refuse.

    A sound header says nothing of the rest, so the image is decoded: a JPEG at its smallest scale.
    """
    with _opened(data) as image:
        size_in_header = image.size
        image.draft("RGB", (1, 1))
        image.load()
        if _is_high_bit_depth(image):
            _to_8_bits(image)  # raises for greys of an unknown range
        width, height = size_in_header if image.format in _JPEG_FORMATS else image.size  # loading transposes a TIFF
        return Measures(width, height, _orientation_of(image) in _SIDEWAYS)


def describe_image(data: bytes) -> str | None:
    """Describe an image from its header alone, as in `JPEG image of 640 x 480`. None for bytes that are no image."""
    with contextlib.suppress(BadImage), _opened(data) as image:
        return f"{image.format} image of {image.width} x {image.height}"
    return None


def image_extensions() -> set[str]:
    """The extensions, without their dots, of all the formats that Pillow or an imported plugin decodes."""
    formats = {*_formats(), *_JPEG_FORMATS}
    return {suffix[1:] for suffix, format_ in Image.registered_extensions().items() if format_ in formats}


def _is_high_bit_depth(image: Image.Image) -> bool:
    """Whether an image is grey with more than 8 bits a pixel. Pillow itself reduces colour images to 8 bits."""
    return image.mode.startswith(("I", "F"))


def _to_8_bits(image: Image.Image) -> Array:
    """Scale greys by the range of their type. Scaling by each image's own extremes would make images incomparable."""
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


def _decode_ordinary_jpeg(data: bytes, min_size: Size) -> _ScaledJpeg:
    """Decode with simplejpeg, at the scale that Pillow would choose. Raises `ValueError` where Pillow should decide.

    Both use libjpeg-turbo, and simplejpeg does less work around it.
    """
    height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
    is_tiny = max(width, height) < 8  # then its size would not tell simplejpeg which eighth is meant
    if colours != "YCbCr" or is_tiny or width * height > (Image.MAX_IMAGE_PIXELS or math.inf):
        raise ValueError("it is no ordinary JPEG")
    scale = next((scale for scale in (8, 4, 2) if width // min_size[0] >= scale and height // min_size[1] >= scale), 1)
    pixels = simplejpeg.decode_jpeg(data, "RGBX", min_width=-(-width // scale), min_height=-(-height // scale))
    return _ScaledJpeg(pixels, (width, height), scale)


def _needs_transposing(jpeg: bytes) -> bool:
    """Whether a JPEG has an orientation to apply. Pillow is asked only if a look at the headers leaves a doubt."""
    if not may_need_transposing(jpeg):
        return False
    with _opened(jpeg) as image:
        return _orientation_of(image) in _NOT_UPRIGHT


@contextlib.contextmanager
def _opened(data: bytes) -> Iterator[ImageFile.ImageFile]:
    """Open an image. Any error in the `with` block becomes a `BadImage`, unless it is the machine's fault."""
    memory_needed = _BYTES_FOR_AN_UNKNOWN_SIZE
    try:
        image = Image.open(io.BytesIO(data), formats=_formats())
        memory_needed = image.width * image.height * _DECODING_BYTES_A_PIXEL
        yield image
    except UnidentifiedImageError:
        raise BadImage("it is no image") from None
    except Exception as error:  # decoders raise many types
        raise_if_machine_fault(error)
        # libjpeg and libwebp report a failed allocation as broken data. This raises if that could be the cause.
        mmap.mmap(-1, max(memory_needed, 1)).close()
        raise BadImage(str(error)) from None


def _orientation_of(image: Image.Image) -> Any:
    """An image's EXIF or XMP orientation. Damaged metadata is common on the web, and means 1, as it does to viewers."""
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except Exception as error:
        raise_if_machine_fault(error)
        return 1


def _set_upright(image: Image.Image) -> None:
    """Apply the orientation in place, and remove it from the metadata.

    On damaged EXIF data `exif_transpose` raises, either before it transposes the pixels or after. The pixels are right
    in both cases.
    """
    try:
        ImageOps.exif_transpose(image, in_place=True)
    except Exception as error:
        raise_if_machine_fault(error)
        for name in _ORIENTATION_METADATA:  # so that no transform transposes it again
            image.info.pop(name, None)


def _formats() -> list[str]:
    """The formats that `Image.open` is to try, in order."""
    Image.init()
    return _decoded_among(tuple(Image.OPEN))  # a plugin may add to them at any time


@functools.cache
def _decoded_among(formats: tuple[str, ...]) -> list[str]:
    """Filter and sort formats: JPEG first for speed, and last those without a magic number, which claim any file."""
    decoded = (name for name in formats if name not in _NOT_DECODED)
    return sorted(decoded, key=lambda name: (name != "JPEG", Image.OPEN[name][1] is None))
