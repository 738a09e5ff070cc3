"""The way from a rewritten row back to its original file and line.

The new dataset lists the source dataset's input files as its own, so it never needs the source again. A row's origin
moves by the distance between its file's places in the two lists, which differ once the new dataset has other inputs.
"""

from dataclasses import dataclass

import msgspec
import numpy as np

from shardmill.base.arrays import Array, offsets_of
from shardmill.base.errors import Conflict
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.provenance import SOURCES, SourceEntry, write_sources
from shardmill.formats.table import Schema, Table, write_table
from shardmill.formats.table.digest import hash_json
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.merge import Merge
from shardmill.jobs.frame.stage import Receipt
from shardmill.storage.files import Source

BY_FILE = "by file"  # among a receipt's facts: for each file, its number, and the rows, tokens and losses that it gave


def key_of(source: Dataset) -> str:
    """What stays the same while a dataset grows or moves: its first input file."""
    first = source.provenance.source(0)
    return hash_json(
        first.taken.digest if first.taken.digest.rows else [_identity(first), first.size or source.folder.url]
    )


def _identity(entry: SourceEntry) -> tuple[object, ...]:
    return entry.name, entry.positions_before, entry.size, entry.taken.span, entry.taken.digest


@dataclass(frozen=True)
class OriginMap:
    """Turns origins in the source dataset into origins in the new one. It travels to the workers."""

    old_starts: Array  # the first origin of each of the source's files
    new_starts: Array
    new_numbers: Array  # of those files

    def apply(self, origins: Array) -> tuple[Array, Array]:
        """Each origin in the new dataset, and the number of its file there."""
        files = self.old_starts.searchsorted(origins, "right") - 1
        return origins - self.old_starts[files] + self.new_starts[files], self.new_numbers[files]


class InheritedFiles:
    """The input files of the new dataset: those of the dataset that is appended to, and then the source's others."""

    def __init__(self, source: Dataset, base: Dataset | None) -> None:
        self._source, self._base = source, base
        self.of_the_source = list(source.provenance)
        self.entries = list(base.provenance) if base else []
        self.first_new = len(self.entries)
        known = {_identity(entry): number for number, entry in enumerate(self.entries)}
        numbers = np.zeros(len(self.of_the_source), np.int64)
        for number, entry in enumerate(self.of_the_source):
            if entry.taken.lost and not entry.taken.rows:  # it failed outright, so a mended copy may yet be appended
                continue
            if (identity := _identity(entry)) not in known:
                known[identity] = len(self.entries)
                taken = msgspec.structs.replace(entry.taken, rows=0, tokens=0, lost=0)
                self.entries.append(msgspec.structs.replace(entry, taken=taken))
            numbers[number] = known[identity]
        self._starts = offsets_of([entry.taken.span for entry in self.entries])
        self.origin_map = OriginMap(source.provenance.offsets[:-1], self._starts[numbers], numbers)

    def place(self, origin: int) -> str:
        """The file and line of an origin in the new dataset."""
        number = int(self._starts.searchsorted(origin, "right")) - 1
        return self.entries[number].place(origin - int(self._starts[number]))

    def first_of_another_input(self, entries: list[SourceEntry]) -> str | None:
        """The name of the first of some files that has given rows, and is no input of the source."""
        known = {entry.name for entry in self.of_the_source} | {entry.taken.digest for entry in self.of_the_source}
        others = (each for each in entries if each.name not in known and each.taken.digest not in known)
        return next((each.name for each in others if each.taken.rows), None)

    def refuse_held_files(self, first_unread: int) -> None:
        """Raise if the dataset that is appended to has rows of a file that is among the source's from that one on."""
        held = [entry for entry in self.entries[: self.first_new] if entry.taken.rows]
        names = {entry.name for entry in held if entry.size}
        digests = {entry.taken.digest for entry in held if entry.taken.digest.rows}
        for entry in self.of_the_source[first_unread:]:
            if self._base and entry.taken.rows and (entry.name in names or entry.taken.digest in digests):
                raise Conflict(
                    f"{self._base.folder.url} already has rows of {entry.name}, from which {self._source.folder.url} "
                    "was made too, so appending that could repeat them.",
                    "Build the dataset again with --overwrite.",
                )


class RewriteMerge(Merge):
    """A `Merge` of units that have read a dataset. Their rows' origins are final, and count from 0."""

    def __init__(self, build: Build, schema: Schema, splits: list[str], files: InheritedFiles, rows: int) -> None:
        """`rows` is how many the units have to read, unless a limit ends them."""
        super().__init__(build, schema, splits)
        self._files, self._rows = files, rows

    @property
    def is_complete(self) -> bool:
        return self.ledger.read == self._rows

    def add(self, sources: list[Source], receipt: Receipt) -> None:
        self._list_shards(receipt, first_origin=0)
        if loss := receipt.first_loss:
            self._note_loss(loss, self._files.place(loss.position))
        for number, rows, tokens, lost in receipt.facts[BY_FILE]:
            taken = self._files.entries[number].taken
            taken.rows, taken.tokens, taken.lost = taken.rows + rows, taken.tokens + tokens, taken.lost + lost
        self.ledger += receipt.ledger

    def place_in_last_unit(self, origin: int) -> str:
        return self._files.place(origin)

    def _write_sources(self) -> Table:
        """The whole table is written again, since an append may add rows of a file that is listed already."""
        for entry in self._files.entries[self._files.first_new :]:
            entry.taken.complete &= self.is_complete
        return write_table(self._build.folder, SOURCES, write_sources(self._build.folder, self._files.entries))
