"""Global batches of examples of similar length."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from xxhash import xxh3_64_hexdigest

from shardmill.base.arrays import Array, offsets_of
from shardmill.base.errors import UsageError, require
from shardmill.base.permutation import derive_keys, mix, permute
from shardmill.loaders.arguments import whole_number, whole_number_or_none
from shardmill.loaders.orders.order import Buckets, Order, OrderOptions
from shardmill.loaders.orders.saved import Settings


def _checked_lengths(lengths: ArrayLike) -> Array:
    values = np.asarray(lengths)
    require(values.ndim == 1 and values.dtype.kind in "iuf", "LengthBuckets takes one number for each example.")
    is_null = lengths.mask if isinstance(lengths, np.ma.MaskedArray) else False
    if (is_bad := ~((values >= 0) & (values < 2.0**62)) | is_null).any():
        first = int(is_bad.argmax())
        found = "null" if np.broadcast_to(is_null, values.shape)[first] else values[first]
        raise UsageError(f"The length of example {first:,} is {found}. Each needs a number of 0 or more.")
    return values


class LengthBuckets(Buckets):
    """Batches of examples of similar length, which need little padding. Give it to a loader in place of a batch size.

        loader = ResumableLoader(examples, LengthBuckets(examples.lengths, max_tokens=65536))

    Examples are sorted by length and cut into buckets of about `bucket_size`. Each epoch shuffles within the buckets,
    and then shuffles all the batches. A global batch has `batch_size` examples, or as many as fit `max_tokens` when
    padded to a multiple of `multiple_of`. Lengths with a fraction, such as seconds of audio, are rounded up.
    """

    def __init__(
        self,
        lengths: ArrayLike,
        batch_size: int | None = None,
        max_tokens: int | None = None,
        bucket_size: int = 512,
        multiple_of: int = 8,
    ) -> None:
        require((batch_size is None) != (max_tokens is None), "Give either batch_size or max_tokens.")
        batch_size = whole_number_or_none("batch_size", batch_size)
        max_tokens = whole_number_or_none("max_tokens", max_tokens)
        bucket_size, multiple_of = whole_number("bucket_size", bucket_size), whole_number("multiple_of", multiple_of)
        given = _checked_lengths(lengths)
        self.lengths = (np.ceil(given) if given.dtype.kind == "f" else given).astype(np.int64, copy=False)
        self.has_rounded = given.dtype.kind == "f" and bool((self.lengths != given).any())
        self.settings = {
            "batch_size": batch_size,
            "max_tokens": max_tokens,
            "bucket_size": bucket_size,
            "multiple_of": multiple_of,
        }
        padded = np.maximum(-(-np.sort(self.lengths)[::-1] // multiple_of), 1) * multiple_of
        self.batch_sizes: list[int] = []  # from the longest examples down
        self.bucket_sizes: list[int] = []
        at = 0
        while at < len(padded):
            size = batch_size or (max_tokens or 0) // int(padded[at])
            require(size, f"max_tokens is {max_tokens}, and the longest example takes {padded[at]:,} when padded.")
            count = min(max(bucket_size // size, 1), (len(padded) - at) // size)
            if not count:
                break
            self.batch_sizes += [size] * count
            self.bucket_sizes.append(size * count)
            at += size * count

    def make_order(self, dataset: Any, options: OrderOptions) -> Order:
        require(
            len(self.lengths) == len(dataset) and options.block_size is None,
            "Buckets need the dataset's lengths, and no block_size.",
        )
        return BucketOrder(dataset, options, self)


@dataclass(frozen=True)
class BucketOrder(Order):
    """The batches of `LengthBuckets`."""

    buckets: LengthBuckets

    @property
    def signature(self) -> Settings:
        return super().signature | {"buckets": self.buckets.settings}

    def describe(self) -> dict[str, Settings]:
        lengths = xxh3_64_hexdigest(self.buckets.lengths.astype("<i8").tobytes())
        details = self.dataset.state_details | {"lengths for its buckets, with the hash": lengths}
        return super().describe() | {"details": details}

    def smallest_batch(self, position: int) -> int:
        return min(self.buckets.batch_sizes, default=0)

    def _on(self, earlier: Any) -> Self:
        """The earlier lengths are among today's. For packs, which are made anew, the dataset's own must do."""
        indices = earlier.indices_in(self.dataset)
        lengths = earlier.item_lengths() if indices is None else self.buckets.lengths[indices]
        settings: dict[str, Any] = self.buckets.settings
        return replace(super()._on(earlier), buckets=LengthBuckets(lengths, **settings))

    @property
    def _left_over(self) -> int:
        return len(self.buckets.lengths) - sum(self.buckets.bucket_sizes)

    def steps_left(self, position: int) -> int:
        steps = len(self.buckets.batch_sizes)
        if self.options.evaluate and self._left_over:
            steps += 1
        return max(steps - position, 0)

    def batches(self, epoch: int, position: int) -> Iterator[tuple[Array, int]]:
        lengths, sizes = self.buckets.lengths, self.buckets.batch_sizes
        ties, within = derive_keys(2, "buckets", self.options.seed, epoch)
        examples = np.arange(len(lengths))
        if self.options.shuffle:
            examples = np.argsort(mix(examples, ties))
        if not self.options.evaluate:  # random examples are left out, which can only shorten the example at any place
            examples = examples[self._left_over :]
        examples = examples[np.argsort(-lengths[examples], kind="stable")]
        steps = np.arange(position, position + self.steps_left(position))
        if self.options.shuffle:
            in_buckets = [*self.buckets.bucket_sizes, self._left_over if self.options.evaluate else 0]
            examples = examples[np.lexsort((mix(examples, within), np.repeat(np.arange(len(in_buckets)), in_buckets)))]
            steps = permute(steps, self.steps_left(0), "batches", self.options.seed, epoch)
        offsets = offsets_of([*sizes, self._left_over])
        for after, step in enumerate(steps.tolist(), position + 1):
            yield examples[offsets[step] : offsets[step + 1]], after
