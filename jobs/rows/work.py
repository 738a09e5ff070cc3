"""One unit of a row job: read, parse, encode, cut at a limit, split, write."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from shardmill.base.arrays import Array, offsets_of, pack_bytes
from shardmill.base.errors import printable
from shardmill.formats.dataset.ledger import Ledger
from shardmill.formats.dataset.provenance import LOSSES, Tally
from shardmill.formats.table import Schema, ShardWriter
from shardmill.formats.table.digest import Digest
from shardmill.jobs.frame.stage import FirstLoss, Receipt
from shardmill.jobs.inputs.archives import rereading_damaged
from shardmill.jobs.inputs.reader import PieceReader
from shardmill.jobs.inputs.rows import Batch, Cells, Reading, Rejected
from shardmill.jobs.inputs.units import RowUnit
from shardmill.jobs.rows.entries import Entries
from shardmill.jobs.rows.filters import RowChoices
from shardmill.jobs.rows.kept import FieldWriter
from shardmill.jobs.rows.named_fields import fields_among
from shardmill.jobs.rows.recipe import Encoded, Parsed, Recipe
from shardmill.jobs.rows.splitting import Splitting
from shardmill.jobs.rows.values import values_after_map
from shardmill.storage.folder import Folder


@dataclass
class RowWork:
    """What a worker runs for each unit of a row job. It writes the unit's shards, and gives its receipt."""

    recipe: Recipe
    reading: Reading
    folder: Folder
    splitting: Splitting
    skip_errors: bool
    choices: RowChoices

    def __call__(self, unit: RowUnit) -> Receipt:
        return rereading_damaged(self._run, unit)

    def _run(self, unit: RowUnit) -> Receipt:
        with contextlib.ExitStack() as writers:
            return UnitRun(self, unit, writers).run()


def tally_of(hashes: Array) -> Tally:
    """The digest of some rows, and the first one's hash, by which an append recognises their source."""
    return Tally(digest=Digest.of(hashes), first=int(hashes[0]) if len(hashes) else 0)


class BatchReader(Protocol):
    """Gives the batches of one piece of a unit, as a `PieceReader` does."""

    position: str  # what messages call a row's position

    def __iter__(self) -> Iterator[Batch]: ...

    def bytes_covered(self, positions: int) -> float:
        """About how many bytes of the input the batches so far take."""


class UnitRun:
    """The writers and counts of one unit while it runs. `rewriting/work.py` has a subclass that reads a dataset."""

    def __init__(self, work: RowWork, unit: RowUnit, stack: contextlib.ExitStack) -> None:
        self._work, self._unit = work, unit
        self._schema = work.recipe.schema | work.splitting.columns
        splits = [unit.split] if unit.split else ["train", "val"]
        self._writers = {name: stack.enter_context(ShardWriter(work.folder, self._schema)) for name in splits}
        self._losses = stack.enter_context(ShardWriter(work.folder, LOSSES))
        self._receipt = Receipt()
        self._origin = self._tokens = 0
        self._kept = {name: FieldWriter(work.folder, name, self._receipt) for name in work.choices.keep}
        self._unseen_fields = set(work.choices.fields)

    def run(self) -> Receipt:
        receipt = self._receipt
        for reader, is_last in self._pieces():
            receipt.tallies.append(self._take_piece(reader, is_last))
            self._origin += receipt.tallies[-1].span
            if receipt.halted or self._is_full():
                break
        if not receipt.halted:
            receipt.shards = {name: shards for name, w in self._writers.items() if (shards := w.finish())}
            receipt.losses = self._losses.finish()
            for writer in self._kept.values():
                writer.finish()
            if seen := self._work.choices.fields.keys() - self._unseen_fields:
                receipt.facts["fields seen"] = sorted(seen)
        return receipt

    def _pieces(self) -> Iterator[tuple[BatchReader, bool]]:
        """A reader of each piece, and whether that ends its source."""
        return ((PieceReader(piece, self._work.reading), piece.is_last) for piece in self._unit.pieces)

    def _split_hashes(self, batch: Batch, parsed: Parsed) -> Array:
        return self._work.splitting.hashes_of(parsed)

    def _after_batch(self, batch: Batch, parsed: Parsed, taken: Entries, splits: dict[str, Array]) -> None:
        """Called once a batch's rows are written. `splits` has a mask of each split's items."""

    def _is_full(self) -> bool:
        unit = self._unit
        return 0 < unit.max_rows <= self._receipt.ledger.written or 0 < unit.max_tokens <= self._tokens

    def _take_piece(self, reader: BatchReader, is_last: bool) -> Tally:
        tally, span = Tally(), 0
        for batch in reader:
            if self._is_full():  # read on only to learn whether the limit fell on the piece's last row
                if not batch.rows:
                    continue
                tally.complete = False
                break
            tally += self._take_batch(batch)
            span = batch.end
            if self._receipt.halted or not tally.complete:
                break
        tally.span, tally.position = span, reader.position
        tally.complete &= is_last
        return tally

    def _take_batch(self, batch: Batch) -> Tally:
        parsed = self._work.recipe.parse(batch.rows)
        split_hashes = self._split_hashes(batch, parsed)
        splits = self._splits(split_hashes)
        encoded = self._encode(parsed, splits)
        entries = Entries.of(len(batch.rows), parsed, encoded)
        taken = entries.first(self._entries_to_take(entries))
        origins = self._origin + np.asarray(batch.positions, np.int64)[entries.rows]

        columns = {**encoded.columns, "origin": origins[entries.outputs]}
        columns |= dict.fromkeys(self._work.splitting.columns, split_hashes[entries.items])
        mapped = encoded.mapped or parsed.mapped
        for name, in_split in splits.items():
            if (chosen := in_split[entries.items] & taken.is_stored).any():
                self._writers[name].append(_select(self._schema, columns, chosen))
                if self._kept:
                    rows = [batch.rows[row] for row in entries.rows[entries.outputs[chosen]].tolist()]
                    results = mapped and [mapped[item] for item in entries.items[chosen].tolist()]
                    self._keep(name, rows, results, columns["origin"][chosen])
        self._after_batch(batch, parsed, taken, splits)
        if self._unseen_fields:
            self._unseen_fields -= fields_among([*batch.rows, *(mapped or ())], self._unseen_fields)

        errors = {at: why for at, why in taken.rejected.items() if why.cause}
        self._record_losses(errors, origins)
        if self._receipt.first_loss and (self._receipt.ledger.written or entries.is_stored.any()):
            self._receipt.first_loss.beside_sound_rows = True
        ledger = _ledger_of(taken, encoded)
        self._receipt.ledger += ledger

        tally = tally_of(parsed.hashes[: taken.item_count])
        tally.rows, tally.lost, tally.complete = ledger.written, len(errors), taken.count == entries.count
        if "ids" in self._schema:
            tally.tokens = int(entries.lengths[taken.is_stored].sum())
            self._tokens += tally.tokens
        return tally

    def _keep(self, split: str, rows: list[Any], mapped: list[Any] | None, origins: Array) -> None:
        for name, writer in self._kept.items():
            are_cells = isinstance(rows[0], Cells) and name not in self._work.choices.as_text
            writer.append(split, values_after_map(rows, mapped, self._work.choices.keep[name]), origins, are_cells)

    def _encode(self, parsed: Parsed, splits: dict[str, Array]) -> Encoded:
        if not parsed.items:
            return Encoded({"ends": np.empty(0, np.int64)})
        encoded = self._work.recipe.encode(parsed)
        if isinstance(encoded, Encoded):
            return encoded
        [split] = [name for name, in_split in splits.items() if in_split[0]]
        return Encoded({"ends": np.array([self._stream(encoded, split)])}, notes=parsed.notes)

    def _splits(self, hashes: Array) -> dict[str, Array]:
        if self._unit.split:
            return {self._unit.split: np.ones(len(hashes), bool)}
        return self._work.splitting.splits_of(hashes)

    def _stream(self, blocks: Iterator[Array], split: str) -> int:
        """Write one item's ids as they come, and give their count."""
        length = 0
        for ids in blocks:
            self._writers[split].append({"ids": ids})
            length += len(ids)
        return length

    def _entries_to_take(self, entries: Entries) -> int:
        """How many entries count: up to the one that reaches a limit, or to the first error if that ends the job."""
        unit, stored = self._unit, entries.outputs[entries.is_stored]
        needed = len(stored) + 1
        if unit.max_rows:
            needed = min(needed, unit.max_rows - self._receipt.ledger.written)
        if unit.max_tokens:
            tokens_so_far = entries.lengths[entries.is_stored].cumsum()
            needed = min(needed, int(tokens_so_far.searchsorted(unit.max_tokens - self._tokens)) + 1)
        count = int(stored[needed - 1]) + 1 if needed <= len(stored) else entries.count
        first_error = next((at for at, why in entries.rejected.items() if why.cause), count)
        if first_error < count and not self._work.skip_errors:
            self._receipt.halted = True
            return first_error + 1
        return count

    def _record_losses(self, losses: dict[int, Rejected], origins: Array) -> None:
        if not losses:
            return
        causes, places = [printable(why.cause) for why in losses.values()], origins[list(losses)]
        if self._receipt.first_loss is None:
            piece, position = len(self._receipt.tallies), int(places[0]) - self._origin
            in_user_code = next(iter(losses.values())).in_user_code
            self._receipt.first_loss = FirstLoss(piece, position, causes[0], in_user_code=in_user_code)
        messages, lengths = pack_bytes([cause.encode() for cause in causes])
        self._losses.append({"message": messages, "ends": lengths, "origin": places})


def _ledger_of(taken: Entries, encoded: Encoded) -> Ledger:
    return Ledger(
        read=taken.count,
        written=int(taken.is_stored.sum()),
        dropped=Counter(why.reason for why in taken.rejected.values()),
        notes={name: int(taken.is_stored[outputs].sum()) for name, outputs in encoded.notes.items()},
    )


def _select(schema: Schema, columns: dict[str, Array], chosen: Array) -> dict[str, Array]:
    """The rows that a mask chooses. Each ragged column is cut by its own lengths."""
    if chosen.all():
        return columns
    # Chosen rows mostly stand together, so ragged values are copied a run at a time.
    run_bounds = np.flatnonzero(np.diff(chosen, prepend=False, append=False))
    selected = {}
    for name, values in columns.items():
        if lengths := schema[name].ends:
            runs = offsets_of(columns[lengths])[run_bounds].reshape(-1, 2)
            selected[name] = np.concatenate([values[low:high] for low, high in runs.tolist()])
        else:
            selected[name] = values[chosen]
    return selected
