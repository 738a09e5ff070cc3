"""Global batches of images of one shape.

Each image belongs to the bucket whose shape crops it least. An epoch shuffles each bucket, cuts it into batches, and
shuffles the batches of all. The worker that decodes an image finds its shape again from the annotated size.

Where a bank has latents of several shapes, those decide the buckets too.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
from xxhash import xxh3_128_hexdigest

from shardmill.base.arrays import Array, offsets_of, ranges
from shardmill.base.errors import DataError, require
from shardmill.base.permutation import permute
from shardmill.formats.images.shapes import nearest_shapes, shapes_near
from shardmill.loaders.images.tar_images import TarImages
from shardmill.loaders.images.tar_samples import TarSamples
from shardmill.loaders.images.targets import BankTargets
from shardmill.loaders.orders.order import Buckets, Order, OrderOptions
from shardmill.loaders.orders.saved import Settings

_READ_AT_ONCE, _STEPS_AT_ONCE = 1 << 20, 1 << 10


class AspectBuckets(Buckets):
    """Batches of images of one aspect ratio, which need little cropping. Give it to a loader in place of a batch size.

        loader = ResumableLoader(images, AspectBuckets(images, batch_size=256, pixels=512 * 512))

    The index needs the images' sizes, from `shardmill annotate --images`.

    `shapes` has each bucket's `(width, height)`: multiples of `multiple_of`, with nearly `pixels` and never more,
    and no side above `max_ratio` times the other. Those are 64, 512 * 512 and 4, or as in a bank of latents.
    `counts` has the images in each. A bucket that could not fill a global batch gives its images to its neighbours.

    With a bank whose vectors differ in shape, as latents from `embed --map` can, each batch has one shape of those. A
    `TarSamples` with such a bank will do too, and decodes no image. Its `shapes` are those of the vectors. A latent
    cannot be resized, so a shape that is too rare to fill a batch is an error, unless `rare_shapes="drop"`.
    """

    def __init__(
        self,
        images: TarImages | TarSamples,
        batch_size: int,
        pixels: int | None = None,
        multiple_of: int | None = None,
        max_ratio: float | None = None,
        rare_shapes: Literal["error", "drop"] = "error",
    ) -> None:
        latents = [each for each in getattr(images, "targets", {}).values() if getattr(each, "shapes_differ", False)]
        require(
            isinstance(images, TarImages) or (isinstance(images, TarSamples) and latents),
            f"AspectBuckets take a TarImages, or a TarSamples with latents of several shapes, not this "
            f"{type(images).__name__}.",
        )
        require(batch_size > 0, "batch_size must be positive.")
        require(rare_shapes in ("error", "drop"), 'rare_shapes is "error" or "drop".')
        self.images, self.batch_size, self._rare_shapes = images, int(batch_size), rare_shapes
        self._geometry = pixels, multiple_of, max_ratio
        self._image_shapes = shapes_near(
            512 * 512 if pixels is None else int(pixels),
            64 if multiple_of is None else int(multiple_of),
            4 if max_ratio is None else max_ratio,
        )
        if isinstance(images, TarImages):
            self._follow_the_banks(images)
        self.shapes: list[Any] = self._image_shapes
        if latents:
            self._assign_by(latents)
        elif isinstance(images, TarImages):
            self.bucket_of = self._assign(images)
            self._merge_small_buckets(images)

    def __repr__(self) -> str:
        labels = (" x ".join(f"{side:^5}" for side in shape) for shape in self.shapes)
        return "\n".join(f"{label} {count:>13,} images" for label, count in zip(labels, self.counts, strict=True))

    @property
    def counts(self) -> list[int]:
        return list(np.bincount(self.bucket_of, minlength=len(self.shapes)).tolist())

    def make_order(self, dataset: Any, options: OrderOptions) -> Order:
        if isinstance(self.images, TarImages):
            is_the_same = isinstance(dataset, TarImages) and dataset.has_the_rows_of(self.images)
        else:
            is_the_same = isinstance(dataset, TarSamples) and dataset.signature == self.images.signature
        require(
            is_the_same and not options.block_size,
            "AspectBuckets need the images that they were made from, and no block_size.",
        )
        require(
            not getattr(dataset, "has_a_size", False), "AspectBuckets decide each image's size, so leave out size=."
        )
        if not options.evaluate and self._rare_shapes == "error":
            self._refuse_rare_shapes()
        return AspectOrder(self.resizing(dataset), options, self)

    def resizing(self, dataset: Any) -> Any:
        """A copy of a `TarImages` that brings each image to its bucket's shape. A `TarSamples` stays as it is."""
        return dataset.in_shapes(self._image_shapes) if isinstance(dataset, TarImages) else dataset

    def of_other_images(self, images: TarImages | TarSamples) -> "AspectBuckets":
        return AspectBuckets(images, self.batch_size, *self._geometry, self._rare_shapes)

    def _refuse_rare_shapes(self) -> None:
        """Training drops each bucket's last partial batch, so no epoch would serve the samples of a smaller bucket."""
        rare = [count for count in self.counts if count < self.batch_size]
        if sum(rare) and len(self.images) >= self.batch_size:  # the loader has its own message for too few in all
            raise DataError(
                f"{sum(rare):,} of {len(self.images):,} samples have latents whose shapes are too rare to fill a batch "
                f"of {self.batch_size:,}, so no epoch would serve them. Print the AspectBuckets to see those shapes. "
                'Pass rare_shapes="drop" to leave them out, or compute the latents with a lower --max-ratio.'
            )

    def _follow_the_banks(self, images: TarImages) -> None:
        """An image must get the crop of which `embed` has computed its latent."""
        is_given = any(each is not None for each in self._geometry)
        for name, bank in images.targets.items():
            if shapes := list(bank.image_shapes):
                require(
                    not is_given or shapes == self._image_shapes,
                    f"The bank {name!r} has latents of other crops than these buckets. Leave out pixels, multiple_of "
                    "and max_ratio to follow it, or use a TarSamples.",
                )
                self._image_shapes, is_given = shapes, True

    def _assign_by(self, latents: list[BankTargets]) -> None:
        """Make a bucket for each combination of the vectors' shapes, and of the image's. Such buckets cannot merge."""
        of_images = self._assign(self.images) if isinstance(self.images, TarImages) else None
        numbers, self.shapes = dict[tuple[int, ...], int](), []
        self.bucket_of = np.empty(len(self.images), np.uint32)
        for start, stop in ranges(0, len(self.images), _READ_AT_ONCE):
            rows = self.images.rows_in_targets(np.arange(start, stop))
            shapes = [each.padded_shapes(rows) for each in latents]
            keys = np.column_stack(shapes if of_images is None else [*shapes, of_images[start:stop]])
            distinct, places = np.unique(keys, axis=0, return_inverse=True)
            for key in map(tuple, distinct.tolist()):
                if numbers.setdefault(key, len(numbers)) == len(self.shapes):
                    of_the_vector = tuple(filter(None, key[: shapes[0].shape[1]]))
                    self.shapes.append(of_the_vector if of_images is None else self._image_shapes[key[-1]])
            self.bucket_of[start:stop] = np.array([numbers[tuple(key)] for key in distinct.tolist()])[places.ravel()]

    def _assign(self, images: TarImages) -> Array:
        """Each image's bucket. An image of unknown size is an error, unless bad images are let through."""
        bucket_of = np.empty(len(images), np.uint16)
        unknown = []
        for start, stop in ranges(0, len(images), _READ_AT_ONCE):
            widths, heights = images.sizes_at(np.arange(start, stop))
            bucket_of[start:stop] = nearest_shapes(self.shapes, widths, heights)
            if images.bad_images == "error":
                unknown.append(start + np.flatnonzero((widths <= 0) | (heights <= 0)))
        if count := sum(map(len, unknown)):
            raise DataError(
                f"{count:,} images have no width and height, such as {images.key(np.concatenate(unknown)[0])!r}. "
                'Leave them out with `shardmill select --where readable`, or pass bad_images="substitute".'
            )
        return bucket_of

    def _merge_small_buckets(self, images: TarImages) -> None:
        """Merge each bucket that cannot fill a batch into its neighbours, from the smallest up."""
        counts = self.counts
        while len(counts) > 1 and min(counts) < self.batch_size:
            smallest = counts.index(min(counts))
            del self.shapes[smallest]
            moving = np.flatnonzero(self.bucket_of == smallest) if counts[smallest] else np.empty(0, np.int64)
            self.bucket_of -= self.bucket_of > smallest  # the later buckets move down by one
            self.bucket_of[moving] = nearest_shapes(self.shapes, *images.sizes_at(moving))
            del counts[smallest]
            counts = np.add(counts, np.bincount(self.bucket_of[moving], minlength=len(counts))).tolist()


@dataclass(frozen=True)
class AspectOrder(Order):
    """The batches of `AspectBuckets`."""

    buckets: AspectBuckets

    @property
    def signature(self) -> Settings:
        return super().signature | {
            "batch_size": self.buckets.batch_size,
            "shapes": self.buckets.shapes,
            "buckets": xxh3_128_hexdigest(self.buckets.bucket_of.tobytes()),
        }

    def smallest_batch(self, position: int) -> int:
        return self.buckets.batch_size

    def steps_left(self, position: int) -> int:
        return max(int(self._first_batches[-1]) - position, 0)

    def batches(self, epoch: int, position: int) -> Iterator[tuple[Array, int]]:
        for first, stop in ranges(position, self.steps_left(0), _STEPS_AT_ONCE):
            numbers = self._shuffled(np.arange(first, stop), self.steps_left(0), "batches", epoch)
            for after, number in enumerate(numbers.tolist(), first + 1):
                yield self._batch(number, epoch), after

    def _on(self, earlier: TarImages | TarSamples) -> Self:
        buckets = self.buckets.of_other_images(earlier)
        return replace(self, dataset=buckets.resizing(earlier), buckets=buckets)

    def _batch(self, number: int, epoch: int) -> Array:
        bucket = int(self._first_batches.searchsorted(number, "right")) - 1
        rows, start = self._rows[bucket], (number - self._first_batches[bucket]) * self.buckets.batch_size
        places = np.arange(start, min(start + self.buckets.batch_size, len(rows)))
        return rows[self._shuffled(places, len(rows), f"bucket {bucket}", epoch)].astype(np.int64)

    def _shuffled(self, places: Array, size: int, purpose: str, epoch: int) -> Array:
        return permute(places, size, "aspects", purpose, self.options.seed, epoch) if self.options.shuffle else places

    @cached_property
    def _rows(self) -> list[Array]:
        """The rows in each bucket."""
        bucket_of = self.buckets.bucket_of
        narrow = np.min_scalar_type(len(bucket_of))
        return [np.flatnonzero(bucket_of == bucket).astype(narrow) for bucket in range(len(self.buckets.shapes))]

    @cached_property
    def _first_batches(self) -> Array:
        """The number of each bucket's first batch, and last the number of all batches."""
        counts, size = np.array(self.buckets.counts), self.buckets.batch_size
        return offsets_of(-(-counts // size) if self.options.evaluate else counts // size)
