"""The attributes that `annotate --images` stores, read as a loader will see the images.

They are either the stored sizes or the upright ones. Beside `width` stands a table of the images for which the two
differ, so a loader with the other setting can swap those.
"""

from functools import cached_property

import numpy as np

from shardmill.formats.arrays import Array, Lazy
from shardmill.formats.attributes import require_attribute
from shardmill.formats.column import Column
from shardmill.formats.dataset import Dataset
from shardmill.formats.errors import DataError

WIDTH, HEIGHT, READABLE = "width", "height", "readable"
SIDEWAYS, UPRIGHT = "sideways", "upright"  # among the evidence of `width`, and among its facts


def has_sizes(dataset: Dataset) -> bool:
    sides = map(dataset.manifest.attributes.get, (WIDTH, HEIGHT))
    return all(side and side.type in ("integer", "float") for side in sides)


class ImageSizes(Lazy):
    def __init__(self, dataset: Dataset, upright: bool) -> None:
        if not has_sizes(dataset):
            raise DataError(
                f"{dataset.folder.url} has no numbers `width` and `height`. Store them with `shardmill annotate "
                f"{dataset.folder.url} --images`."
            )
        self._dataset, self._upright = dataset, upright

    def at(self, samples: Array) -> tuple[Array, Array]:
        """Widths and heights, with 0 for a null."""
        for name in (WIDTH, HEIGHT):
            require_attribute(self._dataset, name, "train", int(samples.max(initial=-1)) + 1)
        widths, heights = (column.take(samples) for column in self._sides)
        swapped = self.are_swapped(samples)
        return np.where(swapped, heights, widths), np.where(swapped, widths, heights)

    def are_swapped(self, samples: Array) -> Array:
        return np.zeros(len(samples), bool) if self._to_swap is None else self._to_swap.take(samples)

    @cached_property
    def _sides(self) -> list[Column]:
        attributes = self._dataset.manifest.attributes
        return [self._dataset.read(attributes[name].splits["train"]).column("value") for name in (WIDTH, HEIGHT)]

    @cached_property
    def _to_swap(self) -> Column | None:
        width = self._dataset.manifest.attributes[WIDTH]
        if SIDEWAYS not in width.evidence or width.facts[UPRIGHT] == self._upright:
            return None
        return self._dataset.read(width.evidence[SIDEWAYS]).column("value")
