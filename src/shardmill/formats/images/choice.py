"""Which of a sample's members is its image.

`image_field` names that member's field. Without it, a field is an image if Pillow knows its ending, and a sample's
image is its only such member. Where samples have several, those with a name of their own, as `a.mask.png`, give way to
one without, as `a.jpg`, unless that name claims to be the image, as in `a.rgb.jpg`. If that does not leave exactly one
for each, any choice could be a mask or a depth map, so the caller must name the field.

The index's column `image` holds one member for each sample, chosen by its ending alone. It is the quick answer wherever
it is the right one, and `image_field="any"` takes it in any case.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from shardmill.base.arrays import Array, ranges
from shardmill.base.errors import DataError, listing, require
from shardmill.formats.images.decoding import image_extensions
from shardmill.formats.tars.index import (
    FIELD,
    NONE,
    TarIndex,
    decode_name,
    encode_name,
    image_rank,
    short_hash,
    split_name,
)
from shardmill.formats.tars.members import extension_of
from shardmill.formats.tars.qualifiers import SEPARATOR

ANY = "any"
IF_NO_IMAGE = "If its ending is not one that Pillow knows, name the field with image_field=, or with --image-field."
_NAMES_OF_THE_IMAGE = ("image.", "img.", "rgb.", "photo.", "color.", "colour.")
_BLOCK_SAMPLES = 1 << 16


class AmbiguousImage(DataError):
    """Samples have several images, and no `image_field` says which is meant."""


def image_fields(fields: Iterable[str]) -> list[str]:
    """Those with an ending that Pillow knows, in the order in which the column `image` prefers them."""
    extensions = image_extensions()
    found = [name for name in fields if image_rank(name) is not None or extension_of(name) in extensions]
    return sorted(found, key=lambda name: ("." in name, image_rank(name) is None, image_rank(name), name))


def parse_image_field(given: str | Sequence[str] | None) -> str | None:
    """One spelling for each choice: fields in lower case, as an index has them, with commas between."""
    if given is None:
        return None
    names = given.split(",") if isinstance(given, str) else given
    are_names = isinstance(names, Sequence) and names and all(isinstance(name, str) for name in names)
    require(are_names, f"image_field is a field such as 'rgb.png', or several of them, not {given!r}.")
    return ",".join(name.strip().removeprefix(".").lower() for name in names)


@dataclass(frozen=True)
class ImageChoice:
    """Finds the samples' images, as numbers among all of an index's members, with NONE for a sample that has none."""

    index: TarIndex
    image_field: str | None  # as `parse_image_field` gives it
    fields: list[str]  # the image is of the first of these that a sample has
    is_indexed: bool  # whether the column `image` gives the same

    @classmethod
    def of(cls, index: TarIndex, image_field: str | None) -> Self:
        """Raises for a field that no sample has, and where `image_field` is needed."""
        counts = index.dataset.manifest.fields
        if image_field is None:
            fields = _unambiguous_fields(index)
            return cls(index, None, fields, is_indexed=all(image_rank(name) is not None for name in fields))
        choice = cls.unchecked(index, image_field)
        for name in choice.fields:
            require(name in counts, f"No sample has the image_field {name!r}. They have {listing(list(counts))}.")
        return choice

    @classmethod
    def unchecked(cls, index: TarIndex, image_field: str | None) -> Self:
        """The choice that an earlier job has made. It was clear for the samples that the index had then."""
        known = image_fields(index.dataset.manifest.fields)
        indexed = [name for name in known if image_rank(name) is not None]
        if image_field == ANY:
            return cls(index, ANY, indexed, is_indexed=True)
        fields = known if image_field is None else image_field.split(",")
        return cls(index, image_field, fields, is_indexed=fields == indexed and len(fields) < 2)

    @property
    def covers_all(self) -> bool:
        """Whether every sample has an image, as far as the manifest tells."""
        return any(self.index.dataset.manifest.fields.get(name) == len(self.index) for name in self.fields)

    def is_known_to_be(self, image_field: str | None) -> bool:
        """Whether a job with that `image_field` has certainly taken the same members."""
        return image_field == self.image_field or (image_field == ANY and self.is_indexed)

    def member(self, row: int) -> int:
        if self.is_indexed:
            return self.index.image_member(row)
        members = self.index.members_by_field(row)
        return next((members[name] for name in self.fields if name in members), NONE)

    def members(self, rows: Array) -> Array:
        if self.is_indexed:
            return self.index.image_members(rows)
        owners, members = self.index.members_of(rows)
        return self._preferred(len(rows), owners, members, self.index.members.values.take(members)[:, FIELD])

    def members_between(self, start: int, stop: int) -> Array:
        """The same for a range of samples, read rather than mapped."""
        if self.is_indexed:
            return self.index.image_members_between(start, stop)
        return self._preferred(stop - start, *_members_between(self.index, start, stop))

    def _preferred(self, count: int, owners: Array, members: Array, field_ids: Array) -> Array:
        images = np.full(count, NONE)
        for id_ in reversed(_ids_of(self.fields)):  # so that the preferred one is written last
            is_of_the_field = field_ids == id_
            images[owners[is_of_the_field]] = members[is_of_the_field]
        return images


def named_image(index: TarIndex, name: str) -> tuple[int, int]:
    """The sample and member that `a.v2` means by `a.v2.jpg`, or NONE twice."""
    qualifier, name = index.split_key(name)
    key, stem = map(decode_name, split_name(encode_name(name)))
    try:
        row = index.row(f"{qualifier}{SEPARATOR}{key}" if qualifier else key)
    except KeyError:
        return NONE, NONE
    members = index.members_by_field(row)
    fields = image_fields(field for field in members if field.rpartition(".")[0] == stem)
    return (row, members[fields[0]]) if fields else (NONE, NONE)


def _unambiguous_fields(index: TarIndex) -> list[str]:
    """The fields that hold the images, if each sample's is beyond doubt. The manifest's counts often tell."""
    counts = index.dataset.manifest.fields
    fields = image_fields(counts)
    is_claimed = any(name.startswith(_NAMES_OF_THE_IMAGE) for name in fields)
    unnamed = [] if is_claimed else [name for name in fields if "." not in name]
    if len(fields) < 2:
        return fields
    if len(unnamed) == 1 and counts[unnamed[0]] == len(index):
        return unnamed
    blocks = list(ranges(0, len(index), _BLOCK_SAMPLES))
    # Reading the column `image` costs a small part of the search below, and can show that no sample has two.
    images = sum(counts[name] for name in fields)
    with_image = (index.image_members_between(*each) != NONE for each in blocks)
    if images <= len(index) and images == sum(map(np.count_nonzero, with_image)):
        return fields

    with_several = doubtful = None
    for start, stop in blocks:
        owners, _, ids = _members_between(index, start, stop)
        in_all, without_name = (
            np.bincount(owners[np.isin(ids, _ids_of(names))], minlength=stop - start) for names in (fields, unnamed)
        )
        if with_several is None and (in_all > 1).any():
            with_several = start + int((in_all > 1).argmax())
        if doubtful is None and (is_doubtful := (in_all > 0) & (without_name != 1)).any():
            doubtful = start + int(is_doubtful.argmax())
        if with_several is not None and doubtful is not None:
            raise _ambiguity(index, [with_several, doubtful])
    return fields if with_several is None else unnamed


def _ambiguity(index: TarIndex, rows: list[int]) -> AmbiguousImage:
    images = {row: image_fields(index.members_by_field(row)) for row in rows}
    examples = [f"{index.key(row)!r} in {index.tar_of(row).url} has {listing(own)}" for row, own in images.items()]
    likeliest = min(images[rows[0]], key=lambda name: not name.startswith(_NAMES_OF_THE_IMAGE))
    return AmbiguousImage(
        f"It is unclear which member is a sample's image: {', and '.join(examples)}. Name its field, as in "
        f"image_field={likeliest!r} for a loader or --image-field for a command. A run that began without "
        f"it goes on with image_field={ANY!r}. If these are separate samples, rename them: a key ends at the first dot."
    )


def _members_between(index: TarIndex, start: int, stop: int) -> tuple[Array, Array, Array]:
    """All members of a range of samples: each one's sample within the range, its number, and its field's id."""
    offsets = index.members.offsets(start, stop)
    first, last = int(offsets[0]), int(offsets[-1])
    owners = np.repeat(np.arange(stop - start), np.diff(offsets))
    return owners, np.arange(first, last), index.members.values.fetch(first, last)[:, FIELD]


def _ids_of(fields: list[str]) -> list[int]:
    return [short_hash(name.encode()) for name in fields]
