"""Receipts, taken in input order, become the tables of a manifest."""

from itertools import chain
from typing import Any

from shardmill.formats.errors import DataError
from shardmill.formats.manifest import Ledger
from shardmill.formats.provenance import LOSSES, SOURCES, SourceEntry, place, write_sources
from shardmill.formats.storage import Source
from shardmill.formats.table import Schema, Shard, Table, write_table
from shardmill.jobs.build import Build, Receipt


class Merge:
    def __init__(self, build: Build, schema: Schema, splits: list[str], read_as: str = "") -> None:
        self._build, self._schema, self._read_as = build, schema, read_as
        self._before = build.base.manifest if build.base else None
        self._shards: dict[str, list[Shard]] = {name: [] for name in splits}
        self._losses: list[Shard] = []
        self._origin = int(build.base.provenance.edges[-1]) if build.base else 0
        self._first_loss = ""
        self.sources: dict[str, SourceEntry] = {}
        self.ledger = Ledger()

    def add(self, sources: list[Source], receipt: Receipt) -> None:
        """Take the next unit, with the source of each of its pieces."""
        if receipt.first_loss and not self._first_loss:
            piece, position, cause = receipt.first_loss
            url = sources[piece].url
            earlier = self.sources[url].taken.span if url in self.sources else 0
            self._first_loss = f"{place(url, receipt.tallies[piece].position, earlier + position)}: {cause}"
            if not self._build.mode.skip_errors:
                raise DataError(
                    f"{self._first_loss}\nMend it and run the same command again, or pass --skip-errors to go on "
                    "without it. Finished work is kept."
                )
        for shard in chain(*receipt.shards.values(), receipt.losses):
            shard.first_row = self._origin
        for split, shards in receipt.shards.items():
            self._shards[split] += shards
        self._losses += receipt.losses
        for source, tally in zip(sources, receipt.tallies, strict=False):  # a limit can end a unit early
            if source.url in self.sources:
                self.sources[source.url].taken += tally
            else:
                self.sources[source.url] = SourceEntry(source.url, source.size, source.stamp, tally, self._read_as)
            self._origin += tally.span
        self.ledger += receipt.ledger

    def tables(self, counted: str | None = None) -> dict[str, Any]:
        """The manifest's tables and ledger. The ledger counts rows, or the values of the column `counted`."""
        before, folder = self._before, self._build.folder
        if not self.ledger.written and not before:
            dropped = ", ".join(f"{count:,} {reason}" for reason, count in self.ledger.dropped.items())
            raise DataError(
                f"The inputs give nothing to store (dropped: {dropped or 'none'}). {self._first_loss}".strip()
            )
        splits: dict[str, Table] = dict(before.splits) if before else {}
        for name, shards in self._shards.items():
            splits[name] = write_table(folder, self._schema, shards, splits.get(name))
        ledger = before.ledger + self.ledger if before else self.ledger
        ledger.check(sum(table.counts[counted] if counted else table.rows for table in splits.values()))
        sources = write_sources(folder, list(self.sources.values()))
        return {
            "ledger": ledger,
            "splits": splits,
            "sources": write_table(folder, SOURCES, sources, before.sources if before else None),
            "losses": write_table(folder, LOSSES, self._losses, before.losses if before else None),
            "request": self._build.request,
        }
