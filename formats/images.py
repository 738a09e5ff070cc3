"""Decoding images to RGB, with no change to Pillow's global settings."""

import functools
import io
import mmap

from PIL import Image, UnidentifiedImageError

from shardmill.formats.errors import DataError
from shardmill.formats.faults import raise_if_machine_fault

# Pillow also knows formats that it hands to other programs, such as EPS.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM")
_DECODING_BYTES_A_PIXEL, _BYTES_FOR_AN_UNKNOWN_SIZE = 16, 1 << 30
_JPEG_END = b"\xff\xd9"


class BadImage(DataError):
    """The bytes are no image, or a cut one."""


def decode_image(data: bytes, min_size: int | None = None, accept_truncated: bool = False) -> Image.Image:
    """With `min_size`, a JPEG is decoded at the smallest scale that leaves both sides at least that long."""
    if accept_truncated and data.startswith(b"\xff\xd8") and not data.endswith(_JPEG_END):
        data += _JPEG_END
    most_bytes = _BYTES_FOR_AN_UNKNOWN_SIZE
    try:
        image = Image.open(io.BytesIO(data), formats=_formats())
        most_bytes = image.width * image.height * _DECODING_BYTES_A_PIXEL
        if min_size:
            image.draft("RGB", (min_size, min_size))
        try:
            image.load()
        except OSError as error:
            if not (accept_truncated and "truncated" in str(error).lower()):
                raise
            image.tile = []  # keep what was decoded
        if image.mode.startswith("I;16"):  # converting would clip all but the darkest greys to white
            return image.convert("I").point(lambda value: value / 256).convert("RGB")
        if image.mode == "P" and "transparency" in image.info:
            return image.convert("RGBA").convert("RGB")
        return image if image.mode == "RGB" else image.convert("RGB")
    except UnidentifiedImageError:
        raise BadImage("it is no image") from None
    except Exception as error:  # decoders raise many types
        raise_if_machine_fault(error)
        # libjpeg and libwebp report a failed allocation as broken data. This raises if that could be the cause.
        mmap.mmap(-1, max(most_bytes, 1)).close()
        raise BadImage(str(error)) from None


def describe_image(data: bytes) -> str | None:
    """As `JPEG image of 640 x 480`, from the header alone. None for bytes that are no image."""
    try:
        with Image.open(io.BytesIO(data), formats=_formats()) as image:
            return f"{image.format} image of {image.width} x {image.height}"
    except Exception as error:
        raise_if_machine_fault(error)
        return None


@functools.cache
def _formats() -> list[str]:
    """Pillow fails on a name that it does not know, and older releases lack AVIF."""
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]
