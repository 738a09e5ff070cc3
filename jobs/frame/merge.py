"""Receipts, taken in input order, become the tables of a manifest."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

from shardmill.base.errors import DataError
from shardmill.formats.dataset.ledger import Ledger
from shardmill.formats.dataset.provenance import LOSSES, SOURCES, SourceEntry, Tally, write_sources
from shardmill.formats.table import Schema, Table, TableBuilder, write_table
from shardmill.jobs.frame.build import Build, NothingToStore, UserCodeDataError
from shardmill.jobs.frame.stage import FirstLoss, Receipt
from shardmill.storage.files import Source

# All the files of a job share these, so a cause that names one would come again in the next file.
_NAMES_AN_OPTION = re.compile(r" --([a-z]+-field|delimiter|encoding|chat-template|eos-token)")


@dataclass(frozen=True)
class StagedCopy:
    """Where a source came from that is only a temporary copy of part of an in-memory input."""

    label: str  # the input, as users know it
    rows_before: int  # in the input's earlier copies


class Merge:
    """Gathers a stage's shards, sources, losses and ledger on the driver, after those of the dataset appended to.

    Call `add` with each unit's receipt in order, and then `tables`. A lost row fails the job here, where its file and
    line are known, unless --skip-errors allows it.
    """

    def __init__(
        self, build: Build, schema: Schema, splits: list[str], read_as: str = "", copies: Mapping[str, StagedCopy] = {}
    ) -> None:
        self._build, self._read_as, self._copies = build, read_as, copies
        self._before = build.base.manifest if build.base else None
        tables = self._before.splits if self._before else {}
        self._splits = {name: TableBuilder(build.folder, schema, tables.get(name)) for name in splits}
        self._losses = TableBuilder(build.folder, LOSSES, self._before.losses if self._before else None)
        self._origin = int(build.base.provenance.offsets[-1]) if build.base else 0
        self._first_loss = ""  # its place and cause
        self._is_first_loss_in_user_code = False
        self._last_unit: list[tuple[SourceEntry, int, int]] = []  # each piece's source, first position and span
        self.sources: dict[str, SourceEntry] = {}
        self.ledger = Ledger()

    def add(self, sources: list[Source], receipt: Receipt) -> None:
        """Take the next unit's receipt, with the source of each of the unit's pieces."""
        self._list_shards(receipt, self._origin)
        self._last_unit = []
        for piece, tally in enumerate(receipt.tallies):  # a limit can end a unit before its last source
            entry = self._entry_of(sources[piece])
            positions_before = entry.taken.span
            entry.taken += tally
            self._last_unit.append((entry, positions_before, tally.span))
            self._origin += tally.span
            if (loss := receipt.first_loss) and loss.piece == piece:
                self._note_loss(loss, entry.place(positions_before + loss.position))
        self.ledger += receipt.ledger

    def place_in_last_unit(self, origin: int) -> str:
        """The file and line of a row, by its position in the unit that was added last."""
        for entry, first, span in self._last_unit:
            if origin < span:
                return entry.place(first + origin)
            origin -= span
        raise AssertionError("the origin lies beyond its unit")

    def tables(self, counted: str | None = None) -> dict[str, Any]:
        """The manifest's tables and ledger. The ledger counts rows, or the values of the column `counted`."""
        before = self._before
        if not self.ledger.written and not before:
            dropped = ", ".join(f"{count:,} {reason}" for reason, count in self.ledger.dropped.items())
            error = UserCodeDataError if self._is_first_loss_in_user_code else NothingToStore
            raise error(f"The inputs give nothing to store (dropped: {dropped or 'none'}). {self._first_loss}".strip())
        splits: dict[str, Table] = dict(before.splits) if before else {}
        for name in list(self._splits):  # a builder holds 400 bytes for each shard, which the commit can use
            splits[name] = self._splits.pop(name).write()
        ledger = before.ledger + self.ledger if before else self.ledger
        ledger.check(sum(table.counts[counted] if counted else table.rows for table in splits.values()))
        return {"ledger": ledger, "splits": splits, "sources": self._write_sources(), "losses": self._losses.write()}

    def _list_shards(self, receipt: Receipt, first_origin: int) -> None:
        for shard in chain(*receipt.shards.values(), receipt.losses):
            shard.first_origin = first_origin
        for split, shards in receipt.shards.items():
            self._splits[split].add(shards)
        self._losses.add(receipt.losses)

    def _note_loss(self, loss: FirstLoss, place: str) -> None:
        """Remember the job's first loss, and raise unless --skip-errors allows it."""
        if self._first_loss:
            return
        self._first_loss, self._is_first_loss_in_user_code = f"{place}: {loss.cause}", loss.in_user_code
        if not self._build.options.skip_errors:
            error = UserCodeDataError if loss.in_user_code else DataError
            raise error(self._first_loss + self._advice(loss))

    def _write_sources(self) -> Table:
        shards = write_sources(self._build.folder, list(self.sources.values()))
        return write_table(self._build.folder, SOURCES, shards, self._before.sources if self._before else None)

    def _entry_of(self, source: Source) -> SourceEntry:
        if source.url not in self.sources:
            entry = SourceEntry(source.url, source.size, source.stamp, Tally(), self._read_as)
            if copy := self._copies.get(source.url):
                entry.label, entry.positions_before = copy.label, copy.rows_before
            self.sources[source.url] = entry
        return self.sources[source.url]

    def _advice(self, loss: FirstLoss) -> str:
        """Suggest --skip-errors, unless no row has been sound: then an option is more likely wrong than the data."""
        has_sound_rows = loss.beside_sound_rows or self.ledger.written
        may_have_sound_files = len(self._build.request.sources) > 1 and not _NAMES_AN_OPTION.search(loss.cause)
        if has_sound_rows or may_have_sound_files:
            return "\nMend it, or pass --skip-errors to go on without it."
        return ""
