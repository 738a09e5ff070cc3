"""Bringing an image, or the middle of it that has the right shape, to a size by bicubic resampling.

PyTorch's antialiased kernel for bytes gives Pillow's pixels to within a level or two, several times faster.
"""

import numpy as np
import torch
from PIL import Image

from shardmill.formats.errors import require
from shardmill.formats.images import Size


def parse_size(given: int | Size | None) -> Size | None:
    if given is None:
        return None
    sides = np.asarray(given)
    require(
        sides.shape in ((), (2,)) and sides.dtype.kind in "iu" and (sides > 0).all(),
        f"size is a positive number of pixels, or (width, height), not {given!r}.",
    )
    width, height = np.broadcast_to(sides, 2).tolist()
    return width, height


def fitted(image: Image.Image, size: Size, crop: bool) -> Image.Image:
    if crop and (box := _middle_of(image.size, size)) != (0, 0, *image.size):
        image = image.crop(box)
    if image.size == size:
        return image
    # Pillow keeps four bytes for each pixel, and the kernel is fastest on four channels, so nothing is repacked.
    pixels = torch.frombuffer(bytearray(image.tobytes("raw", "RGBX")), dtype=torch.uint8)
    channels_last = pixels.view(1, image.height, image.width, 4).permute(0, 3, 1, 2)
    resized = torch.nn.functional.interpolate(channels_last, size[::-1], mode="bicubic", antialias=True)
    return Image.frombytes("RGB", size, resized.permute(0, 2, 3, 1).contiguous().numpy(), "raw", "RGBX")


def _middle_of(whole: Size, shape: Size) -> tuple[int, int, int, int]:
    scale = min(whole[0] / shape[0], whole[1] / shape[1])
    width, height = (max(round(side * scale), 1) for side in shape)
    left, top = (whole[0] - width) // 2, (whole[1] - height) // 2
    return left, top, left + width, top + height
