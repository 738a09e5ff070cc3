"""Samples and images straight from their tars, each image beside its own vectors."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, SupportsIndex

import numpy as np
import torch
from numpy.typing import ArrayLike
from PIL import Image
from torch.utils.data import default_collate
from xxhash import xxh3_128_hexdigest

from shardmill.formats.arrays import Array
from shardmill.formats.attributes import attribute_at
from shardmill.formats.cached import Span
from shardmill.formats.errors import listing, require
from shardmill.formats.images import BadImage, decode_image
from shardmill.formats.location import Location
from shardmill.formats.splits import Split
from shardmill.formats.tars import TarIndex
from shardmill.loaders.base import MapDataset, RowDataset, checked_index, checked_indices
from shardmill.loaders.cached_index import CachedIndex
from shardmill.loaders.image_rows import BankReader, ImageRows
from shardmill.loaders.traces import RowTrace

_MAX_SUBSTITUTES = 1000


def _content_of(split: Split) -> str:
    return split.content if split.selection else split.dataset.manifest.fingerprint


def _names(given: Sequence[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


def _warn_of_samples_left_out(index: TarIndex, first_bank: BankReader) -> None:
    if (covered := first_bank.bank.samples_with_vector) < len(index):
        warnings.warn(
            f"The bank {first_bank.name!r} covers {covered:,} of the {len(index):,} samples in "
            f"{index.dataset.folder.url}, and the rows are the bank's, so {len(index) - covered:,} samples are left "
            "out. If tars were appended, run `bank` or `embed` again.",
            stacklevel=3,
        )


def _collate_column(values: list[Any]) -> Any:
    first = values[0]
    is_fields = isinstance(first, dict) and all(isinstance(member, bytes) for member in first.values())
    return values if is_fields or isinstance(first, Image.Image) else default_collate(values)


class TarSamples(RowDataset[dict[str, Any]]):
    """`[i]` or `[key]` is `{"__key__": key, "jpg": bytes, ...}`. A batch is a list of them."""

    def __init__(self, index: Location, root: Location | None = None, split: str = "train") -> None:
        self._index = CachedIndex(index, root)
        self._open("TarSamples", self._index.dataset, split)
        self.signature["content"], self.cache = _content_of(self._split), self._index.cache

    def __getitem__(self, index: SupportsIndex | str) -> dict[str, Any]:
        return super().__getitem__(self.row(index) if isinstance(index, str) else index)

    def row(self, key: str) -> int:
        """Raises `KeyError` for a key that no sample has, or that several have."""
        if (row := self._split.number_of(self._index.row(key))) is None:
            raise KeyError(f"The selection {self._split.name!r} does not hold the key {key!r}.")
        return row

    def collate(self, items: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return items

    def spans(self, indices: Array, epoch: int) -> list[Span]:
        samples = self._split.stored_rows(indices)
        return self._index.keys.spans(samples) + self._index.spans_of_fields(samples)

    def _item(self, index: int, epoch: int) -> dict[str, Any]:
        sample = self._split.stored_row(index)
        return {"__key__": self._index.key(sample), **self._index.fields(sample)}


class Targets:
    """One bank's vectors in the dataset's row order, by an int or a batch of ints."""

    def __init__(self, rows: ImageRows, bank: BankReader) -> None:
        self._rows, self._bank = rows, bank
        self.shape = len(rows), bank.width

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, indices: ArrayLike | torch.Tensor | slice) -> torch.Tensor:
        if isinstance(indices, slice):
            indices = range(len(self))[indices]
        given = np.asarray(indices.cpu() if isinstance(indices, torch.Tensor) else indices)
        _, members = self._rows.locate(checked_indices(given.ravel(), len(self)))
        vectors = torch.from_numpy(self._bank.vectors.take(self._bank.rows_of(members)))
        if self._bank.dtype == "bfloat16":
            vectors = vectors.view(torch.bfloat16)
        return vectors.reshape(*given.shape, self.shape[1])

    def spans(self, members: Array) -> list[Span]:
        return self._bank.vectors.spans_at(self._bank.rows_of(members))


class TarImages(MapDataset[tuple[Any, ...]]):
    """`[i]` is `(transform(image), i)`, and `targets[name][i]` is that image's vector in a bank.

    With `banks`, row `i` is the first bank's row `i`; else it is sample `i`. `keys` picks and orders rows, and a
    selection as `split` gives its samples in their order.
    A row that lacks its image, a vector or one of `fields` is an error, unless `missing="drop"`.
    `fields` adds a third element: those members' bytes, by name. `optional_fields` are there where a sample has them.
    `decode_size` decodes JPEGs at a reduced scale, never below that size.
    `bad_images` is "error", "accept_truncated", or "substitute": the next good image, with its own `i`.
    """

    def __init__(
        self,
        index: Location,
        transform: Callable[[Image.Image], Any] | None = None,
        banks: Sequence[str] = (),
        missing: Literal["error", "drop"] = "error",
        decode_size: int | None = None,
        *,
        keys: Iterable[str] | None = None,
        fields: Sequence[str] = (),
        optional_fields: Sequence[str] = (),
        bad_images: Literal["error", "accept_truncated", "substitute"] = "error",
        root: Location | None = None,
        split: str = "train",
    ) -> None:
        require(missing in ("error", "drop"), 'missing is "error" or "drop".')
        require(
            bad_images in ("error", "accept_truncated", "substitute"),
            'bad_images is "error", "accept_truncated" or "substitute".',
        )
        banks, required, fields = _names(banks), _names(fields), [*_names(fields), *_names(optional_fields)]
        self._index, self.transform = CachedIndex(index, root), transform
        self._decode_size, self._fields, self._bad_images = decode_size, fields, bad_images
        known = list(self._index.field_names.values())
        require(
            set(fields) <= set(known), f"The samples have the fields {listing(known)}, not all of {listing(fields)}."
        )
        readers = [BankReader(self._index.dataset, name) for name in banks]
        self._split = Split(self._index.dataset, split)
        require(keys is None or not self._split.selection, "Give either keys or a selection as split.")
        self._rows = ImageRows(self._index, self._split, readers, required, keys, drop=missing == "drop")
        if readers and keys is None and not self._split.selection:
            _warn_of_samples_left_out(self._index, readers[0])
        self.size, self.cache = len(self._rows), self._index.cache
        self.targets = {reader.name: Targets(self._rows, reader) for reader in readers}
        self.signature = {
            "dataset": "TarImages",
            "content": _content_of(self._split),
            "banks": [reader.content for reader in readers],
            "keys": None if self._rows.chosen is None else xxh3_128_hexdigest(self._rows.chosen.tobytes()),
        }
        if self._rows.dropped_for_fields:
            self.signature["fields"] = sorted(required)

    @property
    def substitutes(self) -> bool:
        return self._bad_images == "substitute"

    def attribute(self, name: str) -> Array:
        """A value for each row, as `TarSamples.attribute` gives them."""
        samples, _ = self._rows.locate(np.arange(self.size))
        return attribute_at(self._index.dataset, name, "train", samples)

    def key(self, index: SupportsIndex) -> str:
        return self._index.key(self._locate(checked_index(index, self.size))[0])

    def collate(self, items: list[tuple[Any, ...]]) -> Any:
        """Images that are still Pillow's, and fields, stay lists."""
        if not isinstance(items[0], tuple):  # a subclass's own
            return _collate_column(items)
        return tuple(_collate_column(list(column)) for column in zip(*items, strict=True))

    def spans(self, indices: Array, epoch: int) -> list[Span]:
        samples, members = self._rows.locate(indices)
        spans = self._index.spans(samples, members)
        if self._fields:
            spans += self._index.spans_of_fields(samples, self._fields)
        return spans + [span for targets in self.targets.values() for span in targets.spans(members)]

    def _rows_behind(self, index: int, epoch: int) -> list[RowTrace]:
        return [RowTrace.of(self._split, self._locate(index)[0])]

    def _locate(self, index: int) -> tuple[int, int]:
        samples, members = self._rows.locate(np.array([index]))
        return int(samples[0]), int(members[0])

    def _item(self, index: int, epoch: int) -> tuple[Any, ...]:
        tries = min(self.size, _MAX_SUBSTITUTES) if self.substitutes else 1
        for number in range(index, index + tries):
            sample, member = self._locate(number % self.size)
            data = self._index.read_numbered(sample, member)
            try:
                image = decode_image(data, self._decode_size, self._bad_images == "accept_truncated")
            except BadImage as error:
                cause = error
                continue
            item = image if self.transform is None else self.transform(image), number % self.size
            return (*item, self._index.fields(sample, self._fields)) if self._fields else item
        others = f", like the {tries - 1:,} before it" if tries > 1 else ". See bad_images="
        raise BadImage(
            f"The image {self._index.key(sample)!r} in {self._index.tar_of(sample).url} is bad ({cause}){others}."
        )
