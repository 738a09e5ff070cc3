"""One copy of a passage is always kept: where a selection drops the row with the first copy, the next stands in.

No token is read for this. A stored span's source is the first copy of each of its windows, so the position of that copy
names a window for all the rows that have it. Each span is sent to its source as a *claim* on a range of such names.
There a window stays repeated if a row that counts has it earlier, and the spans are written again from what is left.

Held-out text must not come back in this way. So a held-out row counts although it is not read, and it comes before all
the rows that were appended together with it. Later appends change nothing for a row.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from shardmill.base.arrays import Array, expand_ranges, ranges
from shardmill.formats.dataset import Dataset
from shardmill.formats.rows.spans import SOURCE, SOURCE_PART, START, STOP, SpanFacts, stored_spans
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.shuffle import RunWriter, Shuffled, shuffle
from shardmill.jobs.frame.stage import Receipt
from shardmill.jobs.spans.order import MATCH, TokenOrder, TokenRange, unit_tokens
from shardmill.jobs.spans.tables import SpanTables, write_spans
from shardmill.jobs.stored.units import partition_rows
from shardmill.jobs.text.compiled import compiled
from shardmill.storage.folder import Folder

# `turn` orders the rows. It is never 0, and it is odd for a held-out row.
_CLAIM = np.dtype(
    [("source", "<i8"), ("position", "<i8"), ("turn", "<i8"), ("count", "<i4"), ("asks", "?"), ("holds", "?")]
)


class Roles(NamedTuple):
    """For each of some rows, what it has to do with the choice of stand-ins."""

    asks: Array  # whether its copies may stand in. Any other row keeps its spans
    holds: Array  # whether its copies count as kept
    is_held_out: Array  # whether they count although it is not kept


RolesOf = Callable[[str, int, int], Roles]  # of a range of a stored split's rows


@dataclass(frozen=True)
class SpanStandIns:
    """The search for stand-ins among the rows of one stored split, given the attribute `name`."""

    order: TokenOrder
    name: str
    split: str
    roles_of: RolesOf

    @classmethod
    def of(cls, dataset: Dataset, name: str, facts: SpanFacts, split: str, roles_of: RolesOf) -> "SpanStandIns":
        last = max((number for number, part in enumerate(facts.parts) if part.split == split), default=-1)
        order = TokenOrder(dataset, facts.parts[: last + 1], facts.min_tokens, step=2 * unit_tokens())
        return cls(order, name, split, roles_of)

    def run(self, build: Build, label: str, roles_identity: object) -> tuple[SpanTables, int]:
        """Gives the split's spans without the stand-ins, and how many spans a held-out row keeps from standing in."""
        order, units, turns = self.order, self.order.units(), self._append_bounds()
        content = order.dataset.manifest.attributes[self.name].content
        settings = [order.identity, content, self.split, turns.tolist(), roles_identity]
        sent = list(build.receipts(f"{label}: send spans", partial(self._send, build.folder, turns), units, settings))
        claims = shuffle(build, f"{label}: claims", order.by_position(_CLAIM), sent)
        settle = partial(self._settle, claims)
        settled = list(build.receipts(f"{label}: find stand-ins", settle, units, [settings, claims.identity]))
        matches = shuffle(build, f"{label}: matches", order.by_position(MATCH), [*sent, *settled], "matches")
        own = [unit for unit in units if order.parts[unit.part].split == self.split]
        written = write_spans(build, f"{label}: write spans", order, matches, own, {self.split: None})
        return written[self.split], sum(receipt.facts["barred"] for receipt in settled)

    def _append_bounds(self) -> Array:
        """The positions at which the rows of an append or of a part begin, and the position after the last."""
        order, bounds = self.order, [np.array([len(self.order.positions)])]
        for number, part in enumerate(order.parts):
            ids, history = order.ids[part.split], order.dataset.split(part.split).history()
            rows = [count for count, _ in history if part.first_row < count < part.stop_row]
            tokens = ids.values.offsets[ids.ends.offsets.searchsorted(rows)]  # an append begins a shard
            bounds.append(order.position_of(number, np.append(part.first_token, tokens)))
        return np.unique(np.concatenate(bounds))

    def _roles(self, split: str, start: int, stop: int) -> Roles:
        blocks = [np.array(self.roles_of(split, *block)) for block in ranges(start, stop, partition_rows())]
        return Roles(*np.concatenate([np.empty((3, 0), bool), *blocks], axis=1))

    def _send(self, folder: Folder, appends: Array, unit: TokenRange) -> Receipt:
        """Sends the spans of the rows that start in a unit to their sources. Those that cannot change are matches."""
        order, split, (start, stop) = self.order, self.order.parts[unit.part].split, self.order.rows_starting_in(unit)
        claims, matches = RunWriter(folder, order.by_position(_CLAIM)), RunWriter(folder, order.by_position(MATCH))
        roles, row_starts = self._roles(split, start, stop), order.row_bounds(unit.part, start, stop)[:-1]
        append = appends.searchsorted(row_starts, "right").clip(max=len(appends) - 1)
        turns = 2 * (row_starts + appends[append - roles.is_held_out]) + 2 - roles.is_held_out
        stored = stored_spans(order.dataset, self.name, split)
        offsets = stored.offsets(start, stop)
        for low, high in ranges(int(offsets[0]), int(offsets[-1]), partition_rows()):
            spans, rows = stored.values.fetch(low, high), offsets.searchsorted(np.arange(low, high), "right") - 1
            first_sources = order.position_of(spans[:, SOURCE_PART], spans[:, SOURCE])
            all_counts = spans[:, STOP] - spans[:, START] - order.min_tokens + 1
            whole, sources, counts = _cut_at_multiples(first_sources, all_counts, order.step)
            rows, is_in_its_row = rows[whole], (first_sources >= row_starts[rows])[whole]
            positions = row_starts[rows] + spans[whole, START] + sources - first_sources[whole]
            asks, holds = roles.asks[rows] & ~is_in_its_row, (roles.holds | roles.is_held_out)[rows] & ~is_in_its_row
            fields = {"source": sources, "position": positions, "count": counts}
            claimed = fields | {"turn": turns[rows], "asks": asks, "holds": holds}
            claims.add(**{name: values[asks | holds] for name, values in claimed.items()})
            if split == self.split:
                matches.add(**{name: values[~asks] for name, values in fields.items()})
        return Receipt({"runs": claims.finish(), "matches": matches.finish()})

    def _settle(self, all_claims: Shuffled, unit: TokenRange) -> Receipt:
        """Gives back, as matches, the windows of each claim on this unit that stay repeated."""
        order, (start, stop) = self.order, self.order.rows_touching(unit)
        roles, bounds = self._roles(order.parts[unit.part].split, start, stop), order.row_bounds(unit.part, start, stop)
        first_turns, last_turns = np.zeros((2, len(unit)), np.int64)  # for each window: of its holders, of its askers

        def source_rows(claims: Array) -> Array:
            return np.asarray(bounds.searchsorted(claims["source"], "right") - 1)

        is_vacant = ~(roles.holds | roles.is_held_out)
        for claims in all_claims.blocks(unit):
            claims = claims.compress(claims["holds"] & is_vacant[source_rows(claims)])
            _note_holders(*_columns(claims, unit), first_turns)
        matches, barred = RunWriter(all_claims.folder, order.by_position(MATCH)), 0
        for claims in all_claims.blocks(unit):
            claims = claims.compress(claims["asks"])
            rows = source_rows(claims)
            lost, undecided = claims.compress(~is_vacant[rows]), claims.compress(is_vacant[rows])
            matches.add(position=lost["position"], source=lost["source"], count=lost["count"])
            runs, barred_by_a_copy = _taken_windows(*_columns(undecided, unit), first_turns, last_turns)
            (whole, skipped, counts), barred = runs.T, barred + barred_by_a_copy + int(roles.is_held_out[rows].sum())
            positions, sources = (undecided[name][whole] + skipped for name in ("position", "source"))
            matches.add(position=positions, source=sources, count=counts)
        return Receipt({"matches": matches.finish()}, facts={"barred": barred})


def _cut_at_multiples(starts: Array, counts: Array, step: int) -> tuple[Array, Array, Array]:
    """Cut ranges at each multiple of `step`. Gives, for each piece, the index of its range, its start and its count."""
    firsts, stops = starts // step, (starts + counts - 1) // step + 1
    whole, steps = np.repeat(np.arange(len(starts)), stops - firsts), expand_ranges(firsts, stops)
    lows = np.maximum(starts[whole], steps * step)
    return whole, lows, np.minimum((starts + counts)[whole], (steps + 1) * step) - lows


def _columns(claims: Array, unit: TokenRange) -> tuple[Array, Array, Array]:
    return claims["source"] - unit.first_position, claims["count"].astype(np.int64), claims["turn"].copy()


@compiled
def _note_holders(starts: Array, counts: Array, turns: Array, first_turns: Array) -> None:
    for claim in range(len(starts)):
        for window in range(starts[claim], starts[claim] + counts[claim]):
            if first_turns[window] == 0 or turns[claim] < first_turns[window]:
                first_turns[window] = turns[claim]


@compiled
def _taken_windows(
    starts: Array, counts: Array, turns: Array, first_turns: Array, last_turns: Array
) -> tuple[Array, int]:
    """The windows of some claims that an earlier holder has, or an earlier claim of the same row.

    Gives runs of them, each as its claim, its start in that and its count; and how many claims meet a held-out row.
    """
    runs: list[int] = []
    barred = 0
    for claim in range(len(starts)):
        turn, taken, is_barred = turns[claim], 0, False
        for offset in range(counts[claim]):
            window = starts[claim] + offset
            has_a_holder = 0 < first_turns[window] < turn
            if has_a_holder or last_turns[window] == turn:
                taken += 1
            elif taken:
                runs.extend((claim, offset - taken, taken))
                taken = 0
            is_barred |= has_a_holder and first_turns[window] % 2 == 1
            last_turns[window] = turn
        if taken:
            runs.extend((claim, counts[claim] - taken, taken))
        barred += is_barred
    return np.array(runs, np.int64).reshape(-1, 3), barred
