"""Which sample and which image each row of `TarImages` and `TarSamples` is.

The candidates for rows come from a split, a bank or a list of keys, each of which has a class here. A candidate that
lacks its image, a vector or a field is dropped. An array of the rest would grow with the index in every worker, so they
are kept as a bitmap with a count before each group of bits. Where the manifest tells how many are complete, opening
reads no row at all.

A candidate has a sample, an image among that sample's members, and the member under which banks list its vector. The
last two differ only where the image is not the one in the index's column `image`. A key is "named" if it names one of a
sample's several images, as `a.v2` does `a.v2.jpg`.
"""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from shardmill.base.arrays import Array, offsets_of, ranges
from shardmill.base.errors import DataError, listing
from shardmill.formats.images.choice import ANY, IF_NO_IMAGE, AmbiguousImage, ImageChoice, named_image
from shardmill.formats.rows.splits import Split
from shardmill.formats.tars.index import NONE, TarIndex, image_rank
from shardmill.loaders.datasets.shared_arrays import SharesArrays
from shardmill.loaders.images.bank_reader import BankReader

_CHECK_ROWS = 1 << 18
_GROUP_ROWS = 256


class ImageRows(SharesArrays):
    """The candidates that have an image, a vector in each bank, and each field. Unless `drop`, all must have them.

    A subclass sets `_candidates` to their number, and gives `_links`.
    """

    _shared_property = "_kept"
    _candidates: int
    _leading_banks = 0  # how many of the first banks have a vector for every candidate
    chosen: Array | None = None  # the sample and member of each candidate, where the user has listed them

    def __init__(
        self, index: TarIndex, banks: Sequence[BankReader], fields: list[str], image_field: str | None, drop: bool
    ) -> None:
        self._index, self._banks, self._other_banks = index, banks, banks[self._leading_banks :]
        self._scarce_fields = [name for name in fields if index.dataset.manifest.fields[name] < len(index)]
        self.dropped_for_fields = 0
        try:
            self.choice = ImageChoice.of(index, image_field)
        except AmbiguousImage:
            if not self._keys_name_the_images():
                raise
            self.choice = ImageChoice.of(index, ANY)
        self._have_named_rows = [not self.choice.is_indexed and bank.has_named_rows() for bank in banks]
        known_size = self._size_by_the_manifest() if self._can_only_lack_images() else None
        self._is_scanned = known_size is None
        self._size = int(self._kept[1][-1]) if known_size is None else known_size
        if self._size < self._candidates and not drop:
            raise self._missing_error()

    def __len__(self) -> int:
        return self._size

    def locate(self, rows: Array) -> tuple[Array, Array, Array]:
        """Each row's sample, its image among the members, and the member under which banks list its vector."""
        return self._candidate(self._numbers_of(rows))

    def locate_one(self, row: int) -> tuple[int, int]:
        """One row's sample and image."""
        samples, images, _ = self.locate(np.array([row]))
        return int(samples[0]), int(images[0])

    def row_of(self, number: int) -> int | None:
        """The row of the candidate with this number, or None if that was dropped."""
        if self._size == self._candidates:
            return number
        (bits, counts), (group, place) = self._kept, divmod(number, _GROUP_ROWS)
        is_kept = np.unpackbits(bits[group])
        return int(counts[group]) + int(is_kept[:place].sum()) if is_kept[place] else None

    def count_among(self, samples: int, vectors: Sequence[int]) -> int:
        """How many rows have a candidate that was there when the split and the banks had so many rows."""
        candidates = self._candidates_among(samples, vectors)
        return bisect_left(range(self._size), candidates, key=lambda row: self._numbers_of(np.array([row]))[0])

    def _candidates_among(self, samples: int, vectors: Sequence[int]) -> int:
        return self._candidates

    @property
    def differ_from_the_indexed(self) -> bool:
        """Whether `image_field="any"` could give other rows, or gives other images in the index's first samples."""
        if self.choice.is_indexed:
            return False
        if self._size < self._candidates or any(image_rank(name) is None for name in self.choice.fields):
            return True
        first = np.arange(min(len(self._index), _CHECK_ROWS))
        return not np.array_equal(self.choice.members(first), self._index.image_members(first))

    def _links(self, numbers: Array) -> tuple[Array, Array]:
        """Each candidate's sample, with the member that its key names, or else with the one in the column `image`."""
        raise NotImplementedError

    def _are_named(self, numbers: Array) -> Array:
        """Which of these candidates have a named key."""
        return np.zeros(len(numbers), bool)

    def _keys_name_the_images(self) -> bool:
        """Whether the candidates' keys say which image is meant, so that no `image_field` is needed."""
        return False

    def _size_by_the_manifest(self) -> int | None:
        """How many candidates have an image, if the manifest's counts tell."""
        return None

    def _can_only_lack_images(self) -> bool:
        """Whether the manifest shows that every candidate with an image has all its vectors and fields too."""
        # Where a sample has further images, as `a.v2.jpg`, two banks can cover it and mean different ones.
        has_named_images = any(
            "." in name and image_rank(name) is not None for name in self._index.dataset.manifest.fields
        )
        banks_may_differ = self.choice.is_indexed and has_named_images and self._other_banks
        banks_cover_all = all(reader.bank.samples_with_vector == len(self._index) for reader in self._other_banks)
        return banks_cover_all and not (banks_may_differ or self._scarce_fields or any(self._have_named_rows))

    def _numbers_of(self, rows: Array) -> Array:
        """Each row's number among the candidates."""
        if self._size == self._candidates:
            return rows
        bits, counts = self._kept
        group = counts.searchsorted(rows, "right") - 1
        kept_so_far = np.unpackbits(bits[group], axis=1).cumsum(1, dtype=np.int16)
        return np.asarray(group * _GROUP_ROWS + (kept_so_far > (rows - counts[group])[:, None]).argmax(1))

    def _candidate(self, numbers: Array) -> tuple[Array, Array, Array]:
        """Each candidate's sample, its image, and the member under which banks list it. Both are NONE without one."""
        samples, members = self._links(numbers)
        if self.choice.is_indexed:
            return samples, members, members
        images, listed, known = np.full(len(samples), NONE), np.full(len(samples), NONE), samples != NONE
        images[known] = self.choice.members(samples[known])
        if any(self._have_named_rows) and not self._leading_banks:
            listed[known] = images[known]
        else:
            listed[known] = self._index.primary_members(samples[known])
        named = self._are_named(numbers)
        listed[named] = members[named]
        if self.choice.image_field is None:
            images[named] = members[named]
        else:  # a row that names another of its sample's images has none
            images[named & (images != members)] = NONE
        return samples, images, np.where(images == NONE, NONE, listed)

    @cached_property
    def _kept(self) -> tuple[Array, Array]:
        """The bitmap of the complete candidates, in groups, and how many are complete before each group."""
        bits = np.zeros(-(-self._candidates // _GROUP_ROWS) * _GROUP_ROWS // 8, np.uint8)
        dropped_for_fields = 0
        for low, high in ranges(0, self._candidates, _CHECK_ROWS):
            members = self._listed_between(low, high)
            complete = members != NONE
            for bank in self._other_banks:
                complete &= bank.rows_of(members) != NONE
            if self._scarce_fields:
                rows = np.flatnonzero(complete)
                lacking = ~self._index.have_fields(self._candidate(low + rows)[0], self._scarce_fields)
                complete[rows[lacking]] = False
                dropped_for_fields += int(lacking.sum())
            bits[low // 8 : -(-high // 8)] = np.packbits(complete)
        self.dropped_for_fields = dropped_for_fields
        grouped = bits.reshape(-1, _GROUP_ROWS // 8)
        return grouped, offsets_of(np.bitwise_count(grouped).sum(1))

    def _listed_between(self, low: int, high: int) -> Array:
        """For a range of candidates, the members under which banks list them."""
        _, _, listed = self._candidate(np.arange(low, high))
        return listed

    def _missing_error(self) -> DataError:
        bits, _ = self._kept
        number = int(np.unpackbits(bits).argmin())  # the first candidate that is not kept
        samples, _, members = self._candidate(np.array([number]))
        key = self._banks[0].key(number) if samples[0] == NONE else self._index.key(int(samples[0]))
        lacking = [bank.name for bank in self._banks if bank.rows_of(members)[0] == NONE]
        remedy = 'Pass missing="drop" to leave them out, which renumbers the rows.'
        if members[0] == NONE:
            what = "no image"
            if samples[0] != NONE:
                what += f" among its {listing(list(self._index.members_by_field(int(samples[0]))))}"
                remedy += f" {IF_NO_IMAGE}" if self.choice.image_field is None else ""
        elif lacking:
            what = f"no vector in the bank {lacking[0]!r}"
        else:
            field = next(name for name in self._scarce_fields if not self._index.have_fields(samples, [name])[0])
            what = f"no {field!r}"
            remedy += " To take a field only where it is, name it in optional_fields=."
        return DataError(
            f"{self._candidates - self._size:,} of {self._candidates:,} rows lack an image, a vector or a field. "
            f"The first is row {number:,}: {key!r} has {what}. {remedy}"
        )


class SplitRows(ImageRows):
    """The images of a split's or a selection's samples, in the order of the tars."""

    def __init__(self, split: Split, *others: Any) -> None:
        self._split, self._candidates = split, len(split)
        super().__init__(*others)

    def locate_one(self, row: int) -> tuple[int, int]:
        if self._size < self._candidates:
            return super().locate_one(row)
        sample = self._split.stored_row(row)  # the same, without the cost of arrays
        return sample, self.choice.member(sample)

    def _links(self, numbers: Array) -> tuple[Array, Array]:
        samples = self._split.stored_rows(numbers)
        return samples, self._index.image_members(samples)

    def _size_by_the_manifest(self) -> int | None:
        return self._candidates if self.choice.covers_all else None

    def _candidates_among(self, samples: int, vectors: Sequence[int]) -> int:
        return samples


class AllSamples(SplitRows):
    """A split's or a selection's samples, with or without an image."""

    def _links(self, numbers: Array) -> tuple[Array, Array]:
        samples = self._split.stored_rows(numbers)
        return samples, self._index.primary_members(samples)

    def _size_by_the_manifest(self) -> int | None:
        return self._candidates


class BankRows(ImageRows):
    """The images of the first bank's vectors, in that bank's order."""

    _leading_banks = 1

    def __init__(self, first: BankReader, *others: Any) -> None:
        self._first, self._candidates = first, first.bank.vectors.rows
        super().__init__(*others)

    def _links(self, numbers: Array) -> tuple[Array, Array]:
        samples, members = self._first.links
        return samples.take(numbers), members.take(numbers)

    def _are_named(self, numbers: Array) -> Array:
        return self._first.are_named(numbers) if self._have_named_rows[0] else super()._are_named(numbers)

    def _keys_name_the_images(self) -> bool:
        return self._first.has_named_rows()

    def _candidates_among(self, samples: int, vectors: Sequence[int]) -> int:
        return vectors[0]

    def _size_by_the_manifest(self) -> int | None:
        bank = self._first.bank
        all_have_samples = bank.matched == self._candidates
        if not self.choice.is_indexed:
            return self._candidates if all_have_samples and self.choice.covers_all else None
        if bank.with_image:
            return bank.with_image.rows
        return self._candidates if bank.all_have_images or (all_have_samples and self._index.all_have_images) else None

    def _numbers_of(self, rows: Array) -> Array:
        if self._size < self._candidates and not self._is_scanned:
            return self._first.rows_with_image.take(rows)
        return super()._numbers_of(rows)

    def _listed_between(self, low: int, high: int) -> Array:
        _, members = self._first.links
        return members.read(low, high) if self.choice.is_indexed else super()._listed_between(low, high)


class KeyRows(ImageRows):
    """The images of a list of keys, in that list's order."""

    chosen: Array

    def __init__(self, given: Iterable[str], index: TarIndex, *others: Any) -> None:
        keys = list(map(str, given))
        places, samples = index.matches(keys)
        counts = np.bincount(places, minlength=len(keys))
        if (counts > 1).any():
            at = int(counts.argmax())
            raise DataError(index.ambiguity(keys[at], samples[places == at][:10].tolist()))
        self._candidates, self.chosen, self._named = len(keys), np.full((len(keys), 2), NONE), counts == 0
        self.chosen[places, 0], self.chosen[places, 1] = samples, index.image_members(samples)
        for at in np.flatnonzero(self._named).tolist():
            self.chosen[at] = named_image(index, keys[at])
        if unknown := [keys[at] for at in np.flatnonzero(self.chosen[:, 0] == NONE)]:
            raise DataError(f"{index.dataset.folder.url} has no sample for the keys {listing(unknown, 5)}.")
        super().__init__(index, *others)

    def _links(self, numbers: Array) -> tuple[Array, Array]:
        return self.chosen[numbers, 0], self.chosen[numbers, 1]

    def _are_named(self, numbers: Array) -> Array:
        return np.asarray(self._named[numbers])

    def _keys_name_the_images(self) -> bool:
        return bool(self._named.all())
