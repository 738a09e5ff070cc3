"""Which image each row of `TarImages` is. Nothing here grows with the index by more than a bit for each row."""

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from shardmill.base.arrays import Array, offsets_of, ranges
from shardmill.base.errors import DataError, listing
from shardmill.formats.images.choice import ANY, IF_NO_IMAGE, AmbiguousImage, ImageChoice, named_image
from shardmill.formats.rows.splits import Split
from shardmill.formats.tars.index import NONE, TarIndex, image_rank
from shardmill.loaders.datasets.shared_arrays import HandsOver
from shardmill.loaders.images.bank_reader import BankReader

_CHECK_ROWS = 1 << 18
_GROUP_ROWS = 256


class ImageRows(HandsOver):
    """Rows are the first bank's, or else the samples; or those of `keys` or of a selection; less the ones dropped.

    A row has a sample, an image among that sample's members, and the member under which banks list its vector. The last
    two differ only where the image is not the one in the index's column `image`.
    """

    _costly = "_kept"
    _are_images = True

    def __init__(
        self,
        index: TarIndex,
        split: Split,
        banks: Sequence[BankReader],
        fields: list[str],
        keys: Iterable[str] | None,
        image_field: str | None,
        drop: bool,
    ) -> None:
        self._index, self._split, self._banks = index, split, banks
        self._scarce_fields = [name for name in fields if index.dataset.manifest.fields[name] < len(index)]
        self.dropped_for_fields = 0
        self.chosen: Array | None = None
        if keys is not None:
            self.chosen, self._are_keys_named = self._look_up(list(keys))
        self._are_the_banks = self._are_images and bool(banks) and keys is None and not split.selection
        self.choice = self._choose_images(image_field)
        self._have_named_rows = [not self.choice.is_indexed and bank.has_named_rows() for bank in banks]
        if self.chosen is not None:
            self._candidates = len(self.chosen)
        else:
            self._candidates = banks[0].bank.vectors.rows if self._are_the_banks else len(split)
        known_size = self._size_by_the_manifest() if self.chosen is None else None
        self._is_scanned = known_size is None
        if known_size is None:
            _, kept_before = self._kept
            known_size = int(kept_before[-1])
        self._size = known_size
        if self._size < self._candidates and not drop:
            raise self._missing_error()

    def __len__(self) -> int:
        return self._size

    def locate(self, rows: Array) -> tuple[Array, Array]:
        """Each row's sample, and the member under which banks list its vector."""
        samples, _, listed = self._candidate(self._numbers_of(rows))
        return samples, listed

    def locate_images(self, rows: Array) -> tuple[Array, Array]:
        """Each row's sample, and its image among the members."""
        samples, images, _ = self._candidate(self._numbers_of(rows))
        return samples, images

    def locate_one(self, row: int) -> tuple[int, int]:
        """One row's sample and image."""
        if self._are_images and self._size == self._candidates and self.chosen is None and not self._are_the_banks:
            sample = self._split.stored_row(row)  # the same, but sooner
            return sample, self.choice.member(sample)
        samples, images = self.locate_images(np.array([row]))
        return int(samples[0]), int(images[0])

    @property
    def differ_from_the_indexed(self) -> bool:
        """Whether `image_field="any"` could give other rows, or gives other images in the index's first samples."""
        if self.choice.is_indexed:
            return False
        if self._size < self._candidates or any(image_rank(name) is None for name in self.choice.fields):
            return True
        first = 0, min(len(self._index), _CHECK_ROWS)
        return not np.array_equal(self.choice.members_between(*first), self._index.image_members_between(*first))

    def _choose_images(self, image_field: str | None) -> ImageChoice:
        try:
            return ImageChoice.of(self._index, image_field)
        except AmbiguousImage:
            keys_name_images = self.chosen is not None and self._are_keys_named.all()
            if keys_name_images or (self._are_the_banks and self._banks[0].has_named_rows()):
                return ImageChoice.of(self._index, ANY)
            raise

    def _numbers_of(self, rows: Array) -> Array:
        """Among the candidates."""
        if self._size < self._candidates and not self._is_scanned:
            rows = self._banks[0].rows_with_image.take(rows)
        elif self._size < self._candidates:
            bits, counts = self._kept
            group = counts.searchsorted(rows, "right") - 1
            kept_so_far = np.unpackbits(bits[group], axis=1).cumsum(1, dtype=np.int16)
            rows = group * _GROUP_ROWS + (kept_so_far > (rows - counts[group])[:, None]).argmax(1)
        return rows

    def _size_by_the_manifest(self) -> int | None:
        """How many rows are whole, where the manifest's counts tell. That spares the usual cases a pass over all."""
        fields, samples = self._index.dataset.manifest.fields, len(self._index)
        all_samples_have_images = self._index.all_have_images
        if self._scarce_fields:
            return None
        others = [reader.bank for reader in self._other_banks]
        if not self.choice.is_indexed:
            first_is_matched = not self._are_the_banks or self._banks[0].bank.matched == self._candidates
            others_cover_all = all(bank.samples_with_vector == samples for bank in others)
            are_whole = self.choice.covers_all and first_is_matched and others_cover_all
            return self._candidates if are_whole and not any(self._have_named_rows) else None
        # Where a sample has further images, as `a.v2.jpg`, two banks can cover it and mean different ones.
        has_named_images = any("." in field and image_rank(field) is not None for field in fields)
        if others and (has_named_images or any(bank.samples_with_vector < samples for bank in others)):
            return None
        if not self._are_the_banks:
            return self._candidates if all_samples_have_images or not self._are_images else None
        first = self._banks[0].bank
        if first.with_image:
            return first.with_image.rows
        is_whole = first.all_have_images or (all_samples_have_images and first.matched == first.vectors.rows)
        return first.vectors.rows if is_whole else None

    @property
    def _other_banks(self) -> Sequence[BankReader]:
        """Those that may lack a row."""
        return self._banks[1:] if self._are_the_banks else self._banks

    def _candidate(self, numbers: Array) -> tuple[Array, Array, Array]:
        """Their samples, their images, and the members under which banks list them. One without an image has NONE."""
        samples, members = self._indexed_candidate(numbers)
        if self.choice.is_indexed:
            return samples, members, members
        images, listed, known = np.full(len(samples), NONE), np.full(len(samples), NONE), samples != NONE
        images[known] = self.choice.members(samples[known])
        if any(self._have_named_rows) and not self._are_the_banks:
            listed[known] = images[known]
        else:
            listed[known] = self._index.chief_members(samples[known])
        named = self._are_named(numbers)
        listed[named] = members[named]
        if self.choice.image_field is None:
            images[named] = members[named]
        else:  # a row that names another of its sample's images has none
            images[named & (images != members)] = NONE
        return samples, images, np.where(images == NONE, NONE, listed)

    def _indexed_candidate(self, numbers: Array) -> tuple[Array, Array]:
        """Their samples, each with the member that its key names, or else with the one in the column `image`."""
        if self.chosen is not None:
            return self.chosen[numbers, 0], self.chosen[numbers, 1]
        if self._are_the_banks:
            samples, members = self._banks[0].links
            return samples.take(numbers), members.take(numbers)
        rows = self._split.stored_rows(numbers)
        return rows, self._index.image_members(rows) if self._are_images else self._index.chief_members(rows)

    def _are_named(self, numbers: Array) -> Array:
        """Which candidates have a key that names one of their sample's images."""
        if self.chosen is not None:
            return np.asarray(self._are_keys_named[numbers])
        if self._are_the_banks and self._have_named_rows[0]:
            return self._banks[0].are_named(numbers)
        return np.zeros(len(numbers), bool)

    @cached_property
    def _kept(self) -> tuple[Array, Array]:
        """One bit for each candidate, in groups, and how many are kept before each group."""
        bits = np.zeros(-(-self._candidates // _GROUP_ROWS) * _GROUP_ROWS // 8, np.uint8)
        dropped_for_fields = 0
        for low, high in ranges(0, self._candidates, _CHECK_ROWS):
            members = self._members_between(low, high)
            whole = members != NONE
            for bank in self._other_banks:
                whole &= bank.rows_of(members) != NONE
            if self._scarce_fields:
                rows = np.flatnonzero(whole)
                lacking = ~self._index.have_fields(self._candidate(low + rows)[0], self._scarce_fields)
                whole[rows[lacking]] = False
                dropped_for_fields += int(lacking.sum())
            bits[low // 8 : -(-high // 8)] = np.packbits(whole)
        self.dropped_for_fields = dropped_for_fields
        grouped = bits.reshape(-1, _GROUP_ROWS // 8)
        return grouped, offsets_of(np.bitwise_count(grouped).sum(1))

    def _members_between(self, low: int, high: int) -> Array:
        if self._are_the_banks and self.choice.is_indexed:
            _, linked_members = self._banks[0].links
            return linked_members.read(low, high)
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

    def _look_up(self, keys: list[str]) -> tuple[Array, Array]:
        """Each key's sample and image, and which keys are a member's name without its extension, and no sample's."""
        places, rows = self._index.matches(list(map(str, keys)))
        counts = np.bincount(places, minlength=len(keys))
        if (counts > 1).any():
            at = int(counts.argmax())
            raise DataError(self._index.ambiguity(keys[at], rows[places == at][:10].tolist()))
        chosen, found = np.full((len(keys), 2), NONE), counts > 0
        chosen[places, 0], chosen[places, 1] = rows, self._index.image_members(rows)
        for at in np.flatnonzero(~found).tolist():
            chosen[at] = named_image(self._index, str(keys[at]))
        if unknown := [str(keys[at]) for at in np.flatnonzero(chosen[:, 0] == NONE)]:
            raise DataError(f"{self._index.dataset.folder.url} has no sample for the keys {listing(unknown, 5)}.")
        return chosen, ~found


class SampleRows(ImageRows):
    """Rows are the samples of a split, with or without an image, less the ones dropped."""

    _are_images = False

    def __init__(self, index: TarIndex, split: Split, banks: Sequence[BankReader], drop: bool) -> None:
        super().__init__(index, split, banks, fields=[], keys=None, image_field=ANY, drop=drop)
