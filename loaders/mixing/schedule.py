"""A run's mix in stages, whose future may change while its past stays.

Each source is an endless sequence: its rows in a shuffled order, and then in another. A stage only decides whose turn
it is. Where a source stands at the start of a stage is the sum of its turns in those before, so any position is found
by arithmetic. A stage has a whole number of turns for each source, and carries the remainders over to the next.
"""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from shardmill.base.arrays import Array, groups, offsets_of
from shardmill.base.errors import DataError, UsageError, listing, printable, require
from shardmill.formats.table.digest import hash_json
from shardmill.loaders.datasets.base import signature_of, tokens_per_item
from shardmill.loaders.mixing.base import Blend, BlendOrder, Draws, exact_shares
from shardmill.loaders.mixing.interleaving import TURN, InterleavingByWeight
from shardmill.loaders.mixing.repetition import refuse_repetition

_WHOLE = 1 << 40  # shares are rounded to so many parts, which keeps the arithmetic within 64 bits
_MOST_AHEAD = 1 << 17  # positions drawn at once


class _Stage:
    """`debts` has, for each source's number, the share of a sample that earlier stages owe it, in parts of `_WHOLE`."""

    def __init__(self, count: int, weights: Mapping[str, float], numbers: Mapping[str, int], debts: list[int]) -> None:
        shares = dict(zip(weights, exact_shares(list(weights.values())), strict=True))
        parts = {name: max(round(share * _WHOLE), 1) for name, share in shares.items() if share}
        names = sorted(parts, key=lambda name: (-parts[name], name))
        self.count, self.shares = count, {name: parts[name] / _WHOLE for name in names}
        self.sources, self._parts = np.array([numbers[name] for name in names]), [parts[name] for name in names]
        own_debts = [(debts[numbers[name]] * TURN + _WHOLE // 2) // _WHOLE for name in names]
        self.interleaving = InterleavingByWeight(self._parts, own_debts)

    def carry_over(self, debts: list[int], turns: Array) -> None:
        """Add to each source's debt its exact share of this stage, less the turns that it has had."""
        total = sum(self._parts)
        for source, part in zip(self.sources.tolist(), self._parts, strict=True):
            debts[source] += self.count * part * _WHOLE // total - int(turns[source]) * _WHOLE

    def turns_of_each(self, count: int, source_count: int) -> Array:
        """Among its first so many samples."""
        turns = np.zeros(source_count, np.int64)
        turns[self.sources] = self.interleaving.counts(count)
        return turns


@dataclass
class _Ahead:
    """Drawing costs as much for each source as for a thousand samples, so a reader in order gets many at once."""

    start: int = 0
    stop: int = 0
    draws: Draws | None = None


class Schedule(Blend):
    """Named sources, and stages of `(samples, {name: weight})`. `print` gives the plan as a table.

    Each source goes on from where the last stage left it, and repeats nothing until it is used up. A loader's state
    fits any schedule that has the same past. `max_epochs` refuses a plan that could serve a row more often.

    What a stage's rounding withholds from a source, later stages repay, unless `carry_rounding=False`.
    `allow_mixed_formats` and `allow_shuffle` are as in a `Mixture`.
    """

    def __init__(
        self,
        sources: Mapping[str, Any],
        stages: Sequence[tuple[int, Mapping[str, float]]],
        seed: int = 0,
        max_epochs: float | None = None,
        *,
        carry_rounding: bool = True,
        allow_mixed_formats: bool = False,
        allow_shuffle: bool = False,
    ) -> None:
        _check_plan(sources, stages)
        names = sorted(sources)
        super().__init__([sources[name] for name in names], names, allow_mixed_formats, allow_shuffle)
        self.sources, self.seed = dict(sources), int(seed)
        self._plan = [(int(count), dict(weights)) for count, weights in stages]
        self._offsets = offsets_of([count for count, _ in self._plan])
        self.size = int(self._offsets[-1])
        self._lay_out_stages(bool(carry_rounding))
        if max_epochs is not None:
            refuse_repetition(self.sources, self.counts, max_epochs)

    def without_carry(self) -> "Schedule":
        """A copy in which each stage is rounded by itself."""
        other = copy.copy(self)
        other._lay_out_stages(carry_rounding=False)
        return other

    def _lay_out_stages(self, carry_rounding: bool) -> None:
        numbers = {str(name): number for number, name in enumerate(self._names)}
        debts, turns = [0] * len(numbers), [np.zeros(len(numbers), np.int64)]
        self.carry_rounding = carry_rounding
        self._stages: list[_Stage] = []
        for count, weights in self._plan:
            self._stages.append(stage := _Stage(count, weights, numbers, debts))
            turns.append(stage.turns_of_each(count, len(numbers)))
            if carry_rounding:
                stage.carry_over(debts, turns[-1])
        self._turns_before = np.cumsum(turns, axis=0)  # each stage, and the end

    @cached_property
    def signature(self) -> dict[str, Any]:  # type: ignore[override]
        return {"dataset": "Schedule", "seed": self.seed, "plan": hash_json(self.past(self.size))}

    @property
    def counts(self) -> dict[str, int]:
        """How many samples each source gives in all."""
        totals = dict(zip(self._names, self._turns_before[-1].tolist(), strict=True))
        return {name: totals[name] for name in self.sources}

    @property
    def epochs(self) -> dict[str, float]:
        """How many times those samples go through each source."""
        return {name: count / max(len(self.sources[name]), 1) for name, count in self.counts.items()}

    def __str__(self) -> str:
        rows = [("stage", "source", "share", "samples", "tokens", "epochs")]
        for number, stage in enumerate(self._stages):
            turns = self._turns_before[number + 1] - self._turns_before[number]
            counts = dict(zip(stage.shares, turns[stage.sources].tolist(), strict=True))
            rows += self._table_rows(str(number + 1), counts)
        rows += self._table_rows("all", self.counts)
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join(
            "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, "<<>>>>", widths, strict=True))
            for row in rows
        )

    def past(self, position: int) -> dict[str, Any]:
        """All that decides the samples before a position, as JSON. A loader's state holds it."""
        begun = [
            (stage, start)
            for stage, start in zip(self._stages, self._offsets.tolist(), strict=False)
            if start < position
        ]
        stages = [{"samples": min(stage.count, position - start), "weights": stage.shares} for stage, start in begun]
        turns = self._turns_before[0]
        if begun:
            last, start = begun[-1]
            turns_in_last = last.turns_of_each(min(last.count, position - start), len(self.datasets))
            turns = self._turns_before[len(begun) - 1] + turns_in_last
        used = np.flatnonzero(turns).tolist()
        return {"stages": stages, "sources": {self._names[source]: self._contents[source] for source in used}}

    def require_past(self, saved: Mapping[str, Any] | None, position: int) -> None:
        if not isinstance(saved, Mapping) or saved.keys() != {"stages", "sources"}:
            raise DataError("The loader state is damaged: it does not hold the schedule's past.")
        if difference := next(self._differences(saved, position), None):
            raise DataError(
                f"The state was saved at sample {position:,} of a schedule with another past: {difference}."
            )

    def _differences(self, saved: Mapping[str, Any], position: int) -> Iterator[str]:
        own = self.past(position)
        if gone := [name for name in saved["sources"] if name not in self.sources]:
            yield f"it has drawn from {listing(gone)}, which must stay among the sources under that name"
        for number, (then, now) in enumerate(zip(saved["stages"], own["stages"], strict=False), 1):
            for name in {**then["weights"], **now["weights"]}:
                if (old := then["weights"].get(name, 0)) != (new := now["weights"].get(name, 0)):
                    yield (
                        f"in stage {number}, {name!r} had a share of {old:.9g}, and has {new:.9g} now. To change the "
                        f"mix, cut that stage to {then['samples']:,} samples, and add a new one"
                    )
            if then["samples"] != now["samples"]:
                count = self._stages[number - 1].count
                yield f"stage {number} had run for {then['samples']:,} samples, and has {count:,} now"
        if position > self.size:
            yield f"this one ends at sample {self.size:,}"
        for name, content in saved["sources"].items():
            if own["sources"].get(name) != content:
                yield f"the source {name!r} had other content or settings. Keep it, and give the new one a new name"

    @cached_property
    def _contents(self) -> list[str]:
        return [hash_json(signature_of(dataset))[:16] for dataset in self.datasets]

    @cached_property
    def _ahead(self) -> _Ahead:
        return _Ahead()

    def _draw(self, indices: Array, epoch: int) -> Draws:
        if not len(indices):
            return Draws.empty(0)
        ahead, low, high = self._ahead, int(indices.min()), int(indices.max()) + 1
        if high - low > _MOST_AHEAD:
            return self.draw(indices, epoch)
        if ahead.draws is None or low < ahead.start or high > ahead.stop:
            goes_on = ahead.start <= low < ahead.stop + _MOST_AHEAD // 8
            reach = min(4 * (ahead.stop - ahead.start), _MOST_AHEAD) if goes_on else 0
            stop = max(high, min(low + reach, self.size))
            ahead.start, ahead.stop, ahead.draws = low, stop, self.draw(np.arange(low, stop), epoch)
        return ahead.draws[indices - ahead.start]

    def _passes(self, indices: Array, epoch: int) -> Iterator[tuple[int, int, Array, Array]]:
        for number, in_stage in groups(self._offsets.searchsorted(indices, "right") - 1):
            stage = self._stages[number]
            for member, turns, within in stage.interleaving.turns(indices[in_stage] - self._offsets[number]):
                source, places = int(stage.sources[member]), in_stage[within]
                epochs, positions = np.divmod(turns + self._turns_before[number, source], len(self.datasets[source]))
                for own_epoch, own in groups(epochs):
                    yield source, own_epoch, positions[own], places[own]

    def _labels(self, source: int, epoch: int) -> tuple[int | str, ...]:
        return "schedule", self.seed, epoch, self._names[source]

    def _table_rows(self, label: str, counts: dict[str, int]) -> Iterator[tuple[str, str, str, str, str, str]]:
        total = sum(counts.values())
        for name, count in counts.items():
            each, epochs = tokens_per_item(self.sources[name]), count / max(len(self.sources[name]), 1)
            tokens = "-" if each is None else f"{round(count * each):,}"
            yield label, printable(name), f"{count / total:.1%}", f"{count:,}", tokens, f"{epochs:,.2f}"


def _check_plan(sources: Mapping[str, Any], stages: Sequence[tuple[int, Mapping[str, float]]]) -> None:
    is_named = isinstance(sources, Mapping) and all(isinstance(name, str) for name in sources)
    require(is_named and sources, 'Give the sources by name, as in {"web": windows}.')
    for name, source in sources.items():
        is_a_dataset = hasattr(source, "__getitem__") and not isinstance(source, str | bytes)
        require(
            is_a_dataset, f"The source {name!r} is a {type(source).__name__}. Give a dataset, such as TokenWindows."
        )
    require(stages, "Give at least one stage.")
    for number, stage in enumerate(stages, 1):
        is_a_pair = isinstance(stage, Sequence) and len(stage) == 2 and isinstance(stage[1], Mapping)
        require(is_a_pair, f'Stage {number} must be a count of samples and weights, as in (1000, {{"web": 1}}).')
        count, weights = stage
        is_whole = isinstance(count, Real) and 0 < count < 2**62 and count == int(count)
        require(is_whole, f"Stage {number} has {count!r} samples, which is no positive whole number.")
        are_numbers = all(isinstance(weight, Real) and 0 <= float(weight) < math.inf for weight in weights.values())
        require(are_numbers and any(weights.values()), f"Stage {number} needs weights: numbers, not negative or all 0.")
        if unknown := [name for name in weights if name not in sources]:
            names = listing(list(map(str, unknown)))
            raise UsageError(f"Stage {number} names {names}. The sources are {listing(list(sources))}.")
        if empty := [name for name, weight in weights.items() if weight and not len(sources[name])]:
            raise UsageError(f"Stage {number} gives a weight to {listing(empty)}, which is empty.")


@dataclass(frozen=True, kw_only=True)
class ScheduleOrder(BlendOrder):
    """A schedule is in order already, and is gone through once."""

    repeats = False

    @property
    def signature(self) -> dict[str, Any]:
        return {"scheduled": True} | (self.blend.window.signature if self.blend.window else {})
