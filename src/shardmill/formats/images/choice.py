"""Choosing which of a sample's members is its image.

A sample may hold a mask or a depth map beside its photo, and a guess could train on the wrong one in silence. So the
user can name the image's field as `image_field`, and without that the choice is made only where it is beyond doubt:

- A field is an image if Pillow knows its extension. A sample with one such member has that as its image.
- Among several, those with a name of their own, as `a.mask.png`, give way to one without, as `a.jpg`, unless that name
  claims to be the image, as in `a.rgb.jpg`.
- If that does not leave exactly one for each sample, `AmbiguousImage` asks for the field.

The index's column `image` holds one member for each sample, chosen by its extension alone. That column is quick to
read, so it is used wherever it agrees with these rules. `image_field="any"` takes it in any case.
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
    field_ids,
    image_rank,
    split_name,
)
from shardmill.formats.tars.members import extension_of
from shardmill.formats.tars.qualifiers import SEPARATOR

ANY = "any"
IF_NO_IMAGE = "If its extension is not one that Pillow knows, name the field with image_field=, or with --image-field."
_NAMES_OF_THE_IMAGE = ("image.", "img.", "rgb.", "photo.", "color.", "colour.")
_BLOCK_SAMPLES = 1 << 16


class AmbiguousImage(DataError):
    """Samples have several images, and no `image_field` says which is meant."""


def image_fields(fields: Iterable[str]) -> list[str]:
    """The fields whose extension Pillow knows, in the order in which the column `image` prefers them."""
    extensions = image_extensions()
    found = [name for name in fields if image_rank(name) is not None or extension_of(name) in extensions]
    return sorted(found, key=lambda name: ("." in name, image_rank(name) is None, image_rank(name), name))


def parse_image_field(given: str | Sequence[str] | None) -> str | None:
    """Normalize an `image_field` argument: fields in lower case, as an index has them, with commas between."""
    if given is None:
        return None
    names = given.split(",") if isinstance(given, str) else given
    are_names = isinstance(names, Sequence) and names and all(isinstance(name, str) for name in names)
    require(are_names, f"image_field is a field such as 'rgb.png', or several of them, not {given!r}.")
    return ",".join(name.strip().removeprefix(".").lower() for name in names)


@dataclass(frozen=True)
class ImageChoice:
    """Finds each sample's image, as the number of a member of the index, or NONE for a sample that has none.

    Make one with `ImageChoice.of`, and then ask `member` or `members`.
    """

    index: TarIndex
    image_field: str | None  # as `parse_image_field` gives it
    fields: list[str]  # a sample's image is the first of these fields that it has
    is_indexed: bool  # whether the column `image` holds exactly this choice

    @classmethod
    def of(cls, index: TarIndex, image_field: str | None) -> Self:
        """The choice for a user's `image_field`. Raises if no sample has that field, or if None is ambiguous."""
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
        """The choice that an earlier job has made, which was unambiguous for the samples that the index had then."""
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
        """The image of one sample."""
        if self.is_indexed:
            return self.index.image_member(row)
        members = self.index.members_by_field(row)
        return next((members[name] for name in self.fields if name in members), NONE)

    def members(self, rows: Array) -> Array:
        """The image of each of some samples."""
        if self.is_indexed:
            return self.index.image_members(rows)
        owners, members = self.index.members_of(rows)
        ids, images = self.index.members.values.take(members)[:, FIELD], np.full(len(rows), NONE)
        for id_ in reversed(field_ids(self.fields)):  # so that the preferred one is written last
            is_of_the_field = ids == id_
            images[owners[is_of_the_field]] = members[is_of_the_field]
        return images


def named_image(index: TarIndex, name: str) -> tuple[int, int]:
    """Find an image by its name without the extension, as `a.v2` for `a.v2.jpg`. Gives its row and member, or NONEs."""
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
    """The fields that hold the images, by the rules at the top of this module. Raises `AmbiguousImage`.

    The cheap tests come first: the manifest's counts, then the column `image`, and only then a pass over all members.
    """
    counts = index.dataset.manifest.fields
    fields = image_fields(counts)
    is_claimed = any(name.startswith(_NAMES_OF_THE_IMAGE) for name in fields)
    unnamed = [] if is_claimed else [name for name in fields if "." not in name]
    if len(fields) < 2:
        return fields
    if len(unnamed) == 1 and counts[unnamed[0]] == len(index):
        return unnamed
    blocks = list(ranges(0, len(index), _BLOCK_SAMPLES))
    images = sum(counts[name] for name in fields)
    has_an_image = (index.image_members_between(*block) != NONE for block in blocks)
    if images <= len(index) and images == sum(map(np.count_nonzero, has_an_image)):  # then no sample has two
        return fields

    # Taking any image fails if a sample has several. Taking the unnamed one fails if a sample has none, or several.
    with_several = doubtful = None
    for start, stop in blocks:
        owners, _, entries = index.members_in_range(start, stop)
        owners_of = (owners[np.isin(entries[:, FIELD], field_ids(names))] for names in (fields, unnamed))
        in_all, without_name = (np.bincount(each, minlength=stop - start) for each in owners_of)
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
