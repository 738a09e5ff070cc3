"""Which image each row of `TarImages` is. Nothing here grows with the index by more than a bit for each row."""

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from shardmill.formats.arrays import Array, Lazy, edges_of, ranges
from shardmill.formats.column import Column, Segment
from shardmill.formats.dataset import Dataset
from shardmill.formats.errors import DataError, listing
from shardmill.formats.splits import Split
from shardmill.formats.tars import NONE, TarIndex, image_rank
from shardmill.loaders.handover import HandsOver

_CHECK_ROWS = 1 << 18
_GROUP_ROWS = 256


class BankReader(Lazy):
    def __init__(self, dataset: Dataset, name: str) -> None:
        if name not in dataset.manifest.banks:
            raise DataError(
                f"{dataset.folder.url} has no bank {name!r}. It has {listing(list(dataset.manifest.banks))}."
            )
        self._dataset, self.name, self.bank = dataset, name, dataset.manifest.banks[name]
        self.dtype, self.shape = self.bank.dtype, self.bank.vector_shape
        self.content = self.bank.vectors.digests["keys"].value

    @cached_property
    def vectors(self) -> Column:
        return self._dataset.read(self.bank.vectors).column("vector")

    @cached_property
    def links(self) -> tuple[Column, Column]:
        table = self._dataset.read(self.bank.links)
        return table.column("sample"), table.column("member")

    @cached_property
    def rows_with_image(self) -> Column:
        assert self.bank.with_image
        return self._dataset.read(self.bank.with_image).column("row")

    @cached_property
    def _rows(self) -> Column:
        return self._dataset.read(self.bank.rows).column("row")

    def rows_of(self, members: Array) -> Array:
        """Members of tars appended after the bank was made have no row."""
        known, rows = (members != NONE) & (members < len(self._rows)), np.full(len(members), NONE)
        rows[known] = self._rows.take(members[known])
        return rows

    def key(self, row: int) -> str:
        return self._dataset.read(self.bank.vectors).ragged("keys")[row].tobytes().decode(errors="replace")


class SampleBankReader(BankReader):
    """For samples that may have no image. Their vectors are listed under their first members."""

    def __init__(self, index: TarIndex, name: str) -> None:
        super().__init__(index.dataset, name)
        self._index = index

    @cached_property
    def _rows(self) -> Column:
        stored = self._dataset.read(self.bank.rows).column("row")
        if self.bank.all_have_images is not None or self._index.all_have_images:
            return stored
        # Version 1 lists only the vectors of images.
        rows = stored.fetch(0, len(stored))
        samples, members = (column.fetch(0, self.bank.vectors.rows) for column in self.links)
        unlisted = np.flatnonzero((samples != NONE) & (members == NONE))
        rows[self._index.chief_members(samples[unlisted])] = unlisted
        return Column.of([Segment.holding(rows)])


class ImageRows(HandsOver):
    """Rows are the first bank's, or else the samples; or those of `keys` or of a selection; less the ones dropped."""

    _costly = "_kept"
    _are_images = True

    def __init__(
        self,
        index: TarIndex,
        split: Split,
        banks: Sequence[BankReader],
        fields: list[str],
        keys: Iterable[str] | None,
        drop: bool,
    ) -> None:
        self._index, self._split, self._banks = index, split, banks
        self._scarce_fields = [name for name in fields if index.dataset.manifest.fields[name] < len(index)]
        self.dropped_for_fields = 0
        self.chosen = None if keys is None else self._look_up(list(keys))
        self._are_the_banks = self._are_images and bool(banks) and keys is None and not split.selection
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
        """Each row's sample, and its image among the members."""
        if self._size < self._candidates and not self._is_scanned:
            rows = self._banks[0].rows_with_image.take(rows)
        elif self._size < self._candidates:
            bits, counts = self._kept
            group = counts.searchsorted(rows, "right") - 1
            kept_so_far = np.unpackbits(bits[group], axis=1).cumsum(1, dtype=np.int16)
            rows = group * _GROUP_ROWS + (kept_so_far > (rows - counts[group])[:, None]).argmax(1)
        return self._candidate(rows)

    def locate_one(self, row: int) -> tuple[int, int]:
        if self._are_images and self._size == self._candidates and self.chosen is None and not self._are_the_banks:
            sample = self._split.stored_row(row)  # the same, but sooner
            return sample, self._index.image_member(sample)
        samples, members = self.locate(np.array([row]))
        return int(samples[0]), int(members[0])

    def _size_by_the_manifest(self) -> int | None:
        """How many rows are whole, where the manifest's counts tell. That spares the usual cases a pass over all."""
        fields, samples = self._index.dataset.manifest.fields, len(self._index)
        all_samples_have_images = self._index.all_have_images
        if self._scarce_fields:
            return None
        others = [reader.bank for reader in self._other_banks]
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

    def _candidate(self, numbers: Array) -> tuple[Array, Array]:
        if self.chosen is not None:
            return self.chosen[numbers, 0], self.chosen[numbers, 1]
        if self._are_the_banks:
            samples, members = self._banks[0].links
            return samples.take(numbers), members.take(numbers)
        rows = self._split.stored_rows(numbers)
        return rows, self._index.image_members(rows) if self._are_images else self._index.chief_members(rows)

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
        return grouped, edges_of(np.bitwise_count(grouped).sum(1))

    def _members_between(self, low: int, high: int) -> Array:
        if self._are_the_banks:
            _, linked_members = self._banks[0].links
            return linked_members.read(low, high)
        _, members = self._candidate(np.arange(low, high))
        return members

    def _missing_error(self) -> DataError:
        bits, _ = self._kept
        number = int(np.unpackbits(bits).argmin())  # the first candidate that is not kept
        samples, members = self._candidate(np.array([number]))
        key = self._banks[0].key(number) if samples[0] == NONE else self._index.key(int(samples[0]))
        lacking = [bank.name for bank in self._banks if bank.rows_of(members)[0] == NONE]
        remedy = 'Pass missing="drop" to leave them out, which renumbers the rows.'
        if members[0] == NONE:
            what = "no image"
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

    def _look_up(self, keys: list[str]) -> Array:
        """Each key's sample and image. A key is a sample's, or a member's name without its extension."""
        places, rows = self._index.matches(list(map(str, keys)))
        counts = np.bincount(places, minlength=len(keys))
        if (counts > 1).any():
            at = int(counts.argmax())
            raise DataError(self._index.ambiguity(keys[at], rows[places == at][:10].tolist()))
        chosen, found = np.full((len(keys), 2), NONE), counts > 0
        chosen[places, 0], chosen[places, 1] = rows, self._index.image_members(rows)
        for at in np.flatnonzero(~found).tolist():
            chosen[at] = self._index.named_image(str(keys[at]))
        if unknown := [str(keys[at]) for at in np.flatnonzero(chosen[:, 0] == NONE)]:
            raise DataError(f"{self._index.dataset.folder.url} has no sample for the keys {listing(unknown, 5)}.")
        return chosen


class SampleRows(ImageRows):
    """Rows are the samples of a split, with or without an image, less the ones dropped."""

    _are_images = False

    def __init__(self, index: TarIndex, split: Split, banks: Sequence[BankReader], drop: bool) -> None:
        super().__init__(index, split, banks, fields=[], keys=None, drop=drop)
