"""A table and its columns, as a manifest describes them."""

from typing import Annotated, Any

import msgspec
import numpy as np

from shardmill.formats.table.digest import Digest
from shardmill.storage.array_files import array_name

HEADER_BYTES = 128  # of every column's `.npy` file
PLAIN_NAME = r"\A[^./\\\x00-\x1f][^/\\\x00-\x1f]{0,199}\Z"

PlainName = Annotated[str, msgspec.Meta(pattern=PLAIN_NAME)]
Sha256 = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
Name = Annotated[str, msgspec.Meta(pattern=r"\A[a-z_]{1,40}\Z")]


class File(msgspec.Struct, frozen=True):
    """An immutable file of a dataset, known by its hash and its size."""

    sha256: Sha256
    size: Count


class Field(msgspec.Struct, frozen=True, omit_defaults=True):
    """The type of one column."""

    dtype: Annotated[str, msgspec.Meta(pattern=r"\A(\|[biu]1|<[iuf][248]|\|S16)\Z")]
    width: Annotated[int, msgspec.Meta(ge=0, le=2**24)] = 0  # the length of each vector, or 0 for scalars
    ends: Name | None = None  # for a ragged column: the column that holds its rows' end offsets
    digested: bool = False  # whether a column of plain numbers has a digest. A ragged column always has one

    def __post_init__(self) -> None:
        if self.digested and (self.width or self.ends or self.type.itemsize > 8):
            raise ValueError("a column is marked as digested, and holds no plain numbers")

    @property
    def has_digest(self) -> bool:
        return self.digested or self.ends is not None

    @property
    def type(self) -> np.dtype[Any]:
        return np.dtype((self.dtype, (self.width,))) if self.width else np.dtype(self.dtype)

    def file_size(self, count: int) -> int:
        return HEADER_BYTES + count * self.type.itemsize


INT64 = Field("<i8")
Schema = dict[Name, Field]  # a table's columns


class Table(msgspec.Struct):
    """A table as the manifest describes it. Whatever grows with the number of its shards is in two *lists*.

    `shards` lists each shard's rows and files. `extras` has what version 3 adds to each shard: its checksum file, and
    the table's digests at that shard if an append came after it. The lists are apart so that adding checksums leaves
    `shards` as it is, by which open loaders and other datasets recognise the table.
    """

    rows: Count
    columns: Schema
    counts: dict[Name, Count]  # of each column's values
    digests: dict[Name, Digest]
    shards: File
    # How many of the first shards have flat files. None in version 1, where all do, and where the list is flat too.
    flat_shards: Count | None = None
    extras: File | None = None  # None before version 3, and for a table without shards

    def __post_init__(self) -> None:
        with_digest = {name for name, field in self.columns.items() if field.has_digest}
        if set(self.counts) != set(self.columns) or set(self.digests) != with_digest:
            raise ValueError("a table's counts and digests do not match its columns")
        if any(field.ends and self.columns.get(field.ends) != INT64 for field in self.columns.values()):
            raise ValueError("a ragged column has no ends")

    @property
    def list_name(self) -> str:
        return array_name(self.shards.sha256, flat=self.flat_shards is None)

    @property
    def lists(self) -> dict[str, File]:
        """The files of the table's lists, by their names in the dataset's folder."""
        return {self.list_name: self.shards} | ({array_name(self.extras.sha256): self.extras} if self.extras else {})
