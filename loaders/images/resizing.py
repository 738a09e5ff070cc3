"""Resizing and center-cropping an image by bicubic resampling, and the sizes of aspect buckets.

PyTorch's antialiased kernel for bytes gives Pillow's pixels to within a level or two, several times faster.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image

from shardmill.base.arrays import Array
from shardmill.base.errors import require
from shardmill.formats.images.decoding import Size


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


def resized(pixels: Array, size: Size, crop: bool) -> Image.Image:
    """Resize an image of four bytes a pixel, which is how Pillow holds it too, and what the kernel is fastest on."""
    if crop:
        pixels = np.ascontiguousarray(_center_crop(pixels, size))
    (old_height, old_width, _), (width, height) = pixels.shape, size
    image = torch.from_numpy(pixels)[None].permute(0, 3, 1, 2)
    # Each pass clips its overshoot, so their order shows at sharp edges. This is the order of Pillow 13.
    if old_height - height > max(2 * (old_width - width), 0):
        image = _resampled(image, old_width, height)
    image = _resampled(image, width, height)
    return Image.frombytes("RGB", size, image.permute(0, 2, 3, 1).contiguous().numpy(), "raw", "RGBX")


def _resampled(image: torch.Tensor, width: int, height: int) -> torch.Tensor:
    return torch.nn.functional.interpolate(image, (height, width), mode="bicubic", antialias=True)


def _center_crop(pixels: Array, shape: Size) -> Array:
    whole_height, whole_width, _ = pixels.shape
    scale = min(whole_width / shape[0], whole_height / shape[1])
    width, height = (max(round(side * scale), 1) for side in shape)
    left, top = (whole_width - width) // 2, (whole_height - height) // 2
    return pixels[top : top + height, left : left + width]


def shapes_near(pixels: int, multiple_of: int, max_ratio: float) -> list[Size]:
    """The buckets' shapes, from the tallest to the widest: each short side with the longest other within the area."""
    shapes: set[Size] = set()
    for short in range(multiple_of, math.isqrt(pixels) + 1, multiple_of):
        long = pixels // short // multiple_of * multiple_of
        if long <= short * max_ratio:
            shapes |= {(short, long), (long, short)}
    if side := math.isqrt(pixels) // multiple_of * multiple_of:
        shapes.add((side, side))
    return sorted(shapes, key=lambda shape: shape[0] / shape[1])


def nearest_shapes(shapes: Sequence[Size], widths: Array, heights: Array) -> Array:
    """For each image, which of `shapes_near`'s shapes crops it least. An image without a size counts as a square."""
    ratios = np.array([width / height for width, height in shapes])
    is_known = (widths > 0) & (heights > 0)
    own_ratios = np.divide(widths, heights, out=np.ones(len(widths)), where=is_known)
    return np.asarray(np.sqrt(ratios[:-1] * ratios[1:]).searchsorted(own_ratios))
