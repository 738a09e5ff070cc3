"""The shapes of aspect buckets, and which of them is nearest to an image."""

import math
from collections.abc import Sequence

import numpy as np

from shardmill.base.arrays import Array
from shardmill.formats.images.decoding import Size


def shapes_near(pixels: int, multiple_of: int, max_ratio: float) -> list[Size]:
    """For each short side, the longest other side within the area. They come from the tallest to the widest."""
    shapes: set[Size] = set()
    for short in range(multiple_of, math.isqrt(pixels) + 1, multiple_of):
        long = pixels // short // multiple_of * multiple_of
        if long <= short * max_ratio:
            shapes |= {(short, long), (long, short)}
    if side := math.isqrt(pixels) // multiple_of * multiple_of:
        shapes.add((side, side))
    return sorted(shapes, key=lambda shape: shape[0] / shape[1])


def nearest_shapes(shapes: Sequence[Size], widths: Array, heights: Array) -> Array:
    """The one that crops least, among shapes in that order. An image without a size counts as a square."""
    ratios = np.array([width / height for width, height in shapes])
    is_known = (widths > 0) & (heights > 0)
    own_ratios = np.divide(widths, heights, out=np.ones(len(widths)), where=is_known)
    return np.asarray(np.sqrt(ratios[:-1] * ratios[1:]).searchsorted(own_ratios))
