"""The widths and heights that `annotate --images` has stored, as a loader will see the images.

The stored sizes are either those of the upright images or those in the files, and a loader may have the other setting.
So the attribute `width` comes with a table that marks the images whose orientation swaps the two, and such a loader
swaps them back. Sizes of another member than the loader's image cannot be converted, and are refused.
"""

from functools import cached_property

import numpy as np

from shardmill.base.arrays import Array, Lazy
from shardmill.base.errors import DataError
from shardmill.formats.dataset import Dataset
from shardmill.formats.images.choice import ImageChoice
from shardmill.formats.images.settings import ImageSettings, settings_of_sizes
from shardmill.formats.rows.attributes import require_attribute
from shardmill.formats.table.column import Column
from shardmill.formats.tars.index import NONE, TarIndex

WIDTH, HEIGHT, READABLE = "width", "height", "readable"
SIDEWAYS = "sideways"  # the name of that table among the evidence of `width`


def has_sizes(dataset: Dataset) -> bool:
    """Whether a dataset has numeric attributes `width` and `height`, from any source."""
    sides = map(dataset.manifest.attributes.get, (WIDTH, HEIGHT))
    return all(side and side.type in ("integer", "float") for side in sides)


class ImageSizes(Lazy):
    """Reads an index's image sizes for a loader with the setting `upright`. With None they are given as stored."""

    def __init__(self, index: TarIndex, upright: bool | None) -> None:
        dataset = index.dataset
        if not has_sizes(dataset):
            raise DataError(
                f"{dataset.folder.url} has no numbers `width` and `height`. Store them with `shardmill annotate "
                f"{dataset.folder.url} --images`."
            )
        self._index, self._dataset, self._upright = index, dataset, upright
        # None for sizes that came from elsewhere, such as the samples' JSON.
        self.measured_with: ImageSettings | None = settings_of_sizes(dataset.manifest.attributes[WIDTH])

    def at(self, samples: Array) -> tuple[Array, Array]:
        """The widths and heights of some samples, with 0 for a null."""
        for name in (WIDTH, HEIGHT):
            require_attribute(self._dataset, name, "train", int(samples.max(initial=-1)) + 1)
        widths, heights = (column.take(samples) for column in self._sides)
        swapped = self.are_swapped(samples)
        return np.where(swapped, heights, widths), np.where(swapped, widths, heights)

    def are_swapped(self, samples: Array) -> Array:
        """For each sample, whether the loader sees its stored width as the height."""
        return np.zeros(len(samples), bool) if self._to_swap is None else self._to_swap.take(samples)

    def require_images(self, samples: Array, members: Array) -> None:
        """Raise if the stored sizes of these samples are known to be those of other members than `members`."""
        if self.measured_with is None:
            return
        measured = ImageChoice.unchecked(self._index, self.measured_with.image_field).members(samples)
        if (differs := (measured != members) & (measured != NONE)).any():
            at, url = int(differs.argmax()), self._dataset.folder.url
            theirs, ours = (self._index.field_of(int(each[at])) for each in (measured, members))
            raise DataError(
                f"For the sample {self._index.key(int(samples[at]))!r}, {url} has the width and height of its "
                f"{theirs!r}, and the image here is its {ours!r}. Pass "
                f"image_field={self.measured_with.image_field or theirs!r}, or run `shardmill annotate {url} --images "
                f"--image-field {ours} --overwrite`."
            )

    @cached_property
    def _sides(self) -> list[Column]:
        attributes = self._dataset.manifest.attributes
        return [self._dataset.read(attributes[name].splits["train"]).column("value") for name in (WIDTH, HEIGHT)]

    @cached_property
    def _to_swap(self) -> Column | None:
        """The column that marks the sideways images, if the loader's setting is not the stored one."""
        if self.measured_with is None or self._upright in (None, self.measured_with.upright):
            return None
        return self._dataset.read(self._dataset.manifest.attributes[WIDTH].evidence[SIDEWAYS]).column("value")
