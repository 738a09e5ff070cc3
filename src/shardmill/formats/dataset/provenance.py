"""Where rows came from, and which were lost.

The lines or rows of all sources are numbered in one sequence, in which each source has a range. The *origin* of a
stored row, or of a loss, is its number in that sequence. A worker does not know where its unit begins there, so the
column `origin` counts from the shard's first origin, which the driver sets.
"""

from collections.abc import Iterator
from functools import cached_property

import msgspec
import numpy as np

from shardmill.base.arrays import Array, Lazy, offsets_of, pack_bytes
from shardmill.base.errors import DataError
from shardmill.formats.table import INT64, Field, Schema, Shard, TableReader, write_shards
from shardmill.formats.table.column import Ragged
from shardmill.formats.table.digest import Digest
from shardmill.storage.folder import Folder

SOURCES: Schema = {"json": Field("|u1", ends="ends"), "ends": INT64, "span": INT64}
LOSSES: Schema = {"message": Field("|u1", ends="ends"), "ends": INT64, "origin": INT64}


class Tally(msgspec.Struct):
    """Counts and hashes of what a job has taken from one source, or from a piece of it. Pieces add up."""

    span: int = 0  # how many lines or rows were passed, blank lines too
    position: str = "row"  # what messages call one of those
    rows: int = 0
    tokens: int = 0
    lost: int = 0
    digest: Digest = Digest()  # of the rows as read, to know the source again under another name
    first: int = 0  # the first row's hash, for the same purpose where only a part was read
    complete: bool = True

    def __add__(self, later: "Tally") -> "Tally":
        return Tally(
            span=self.span + later.span,
            position=self.position if self.span else later.position,
            rows=self.rows + later.rows,
            tokens=self.tokens + later.tokens,
            lost=self.lost + later.lost,
            digest=self.digest + later.digest,
            first=self.first if self.digest.rows else later.first,
            complete=later.complete,
        )


class SourceEntry(msgspec.Struct, omit_defaults=True):
    """One input file as a dataset remembers it, so that an append can tell whether it holds the file already."""

    url: str
    size: int
    stamp: str
    taken: Tally
    read_as: str = ""  # a hash of the reading options
    relative: str | None = None  # tars: the path from the index, so that both can move together
    label: str | None = None  # what users call it, where `url` was only a copy for the job
    positions_before: int = 0  # in what the label names, which may have been copied to several files

    @property
    def name(self) -> str:
        return self.label or self.url

    def place(self, number: int) -> str:
        """Name a position of this source for a message, as in `a.jsonl, line 7`."""
        if not self.taken.position:
            return self.name
        return f"{self.name}, {self.taken.position} {self.positions_before + number + 1:,}"


def write_sources(folder: Folder, entries: list[SourceEntry]) -> list[Shard]:
    values, lengths = pack_bytes([msgspec.json.encode(entry) for entry in entries])
    return write_shards(folder, SOURCES, {"json": values, "ends": lengths, "span": [e.taken.span for e in entries]})


def origins_of(table: TableReader, start: int, stop: int) -> Array:
    """The origin of each of a range of rows. An index has no column for it, since each of its shards is one source."""
    firsts = table.bases[offsets_of(table.shards["rows"]).searchsorted(np.arange(start, stop), "right") - 1]
    return firsts + table.column("origin").fetch(start, stop) if "origin" in table.table.columns else firsts


class Provenance(Lazy):
    """A dataset's sources and losses. Iterate over it for the sources, or ask where a row came from."""

    def __init__(self, sources: TableReader, losses: TableReader) -> None:
        self._sources, self._losses = sources, losses

    def __len__(self) -> int:
        return len(self._sources)

    def __iter__(self) -> Iterator[SourceEntry]:
        return map(self.source, range(len(self)))

    @cached_property
    def _entries(self) -> Ragged:
        return self._sources.ragged("json")

    @cached_property
    def offsets(self) -> Array:
        """The first origin of each source, and the number of all origins."""
        return offsets_of(self._sources.column("span").read(0, len(self)))

    def source(self, number: int) -> SourceEntry:
        try:
            return msgspec.json.decode(self._entries[number].tobytes(), type=SourceEntry)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise DataError(f"The list of sources in {self._sources.folder.url} is damaged: {error}") from None

    def sources_of(self, table: TableReader, start: int, stop: int) -> Array:
        """The number of the source of each of a range of rows."""
        return np.asarray(self.offsets.searchsorted(origins_of(table, start, stop), "right") - 1)

    def describe(self, table: TableReader, row: int) -> str:
        """The file and line that a row of `table` came from."""
        source, position = self.locate(table, row)
        return source.place(position)

    def locate(self, table: TableReader, row: int) -> tuple[SourceEntry, int]:
        """The source that a row of `table` came from, and the row's position in it."""
        [origin] = origins_of(table, row, row + 1).tolist()
        number = int(self.offsets.searchsorted(origin, "right")) - 1
        return self.source(number), origin - int(self.offsets[number])

    def losses(self) -> Iterator[str]:
        """A message for each error that `--skip-errors` has passed over."""
        messages = self._losses.ragged("message")
        for row in range(len(messages)):
            yield f"{self.describe(self._losses, row)}: {messages[row].tobytes().decode()}"
