"""A table as the manifest describes it."""

from typing import Annotated, Any

import msgspec
import numpy as np

from shardmill.formats.table.digest import Digest
from shardmill.storage.array_files import array_name

HEADER_BYTES = 128
PLAIN_NAME = r"\A[^./\\\x00-\x1f][^/\\\x00-\x1f]{0,199}\Z"

PlainName = Annotated[str, msgspec.Meta(pattern=PLAIN_NAME)]
Sha256 = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
Name = Annotated[str, msgspec.Meta(pattern=r"\A[a-z_]{1,40}\Z")]


class File(msgspec.Struct, frozen=True):
    sha256: Sha256
    size: Count


class Field(msgspec.Struct, frozen=True, omit_defaults=True):
    """The type of one column."""

    dtype: Annotated[str, msgspec.Meta(pattern=r"\A(\|[biu]1|<[iuf][248]|\|S16)\Z")]
    width: Annotated[int, msgspec.Meta(ge=0, le=2**24)] = 0  # 0 for scalars
    ends: Name | None = None
    digested: bool = False  # for a column of plain numbers; a ragged one always has a digest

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
Schema = dict[Name, Field]


class Table(msgspec.Struct):
    """A table as the manifest describes it. The list of its shards, which can be long, is in a file."""

    rows: Count
    columns: Schema
    counts: dict[Name, Count]
    digests: dict[Name, Digest]
    shards: File
    # How many of the first shards are flat files. None in version 1, where all are, and their list too.
    flat_shards: Count | None = None

    def __post_init__(self) -> None:
        with_digest = {name for name, field in self.columns.items() if field.has_digest}
        if set(self.counts) != set(self.columns) or set(self.digests) != with_digest:
            raise ValueError("a table's counts and digests do not match its columns")
        if any(field.ends and self.columns.get(field.ends) != INT64 for field in self.columns.values()):
            raise ValueError("a ragged column has no ends")

    @property
    def list_name(self) -> str:
        return array_name(self.shards.sha256, flat=self.flat_shards is None)
