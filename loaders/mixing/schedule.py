"""A run's mix in stages, whose future may change while its past stays.

Each source is an endless sequence: its rows in a shuffled order, and then in another. A stage only decides which source
is drawn next. Where a source stands at the start of a stage is the sum of its draws in the stages before, so any
position is found by arithmetic. A stage draws each source a whole number of times, and carries the rounding errors
over to the next as deficits.
"""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from shardmill.base.arrays import Array, groups, offsets_of
from shardmill.base.errors import DataError, UsageError, listing, printable, require
from shardmill.formats.table.digest import hash_json
from shardmill.loaders.datasets.base import MapDataset
from shardmill.loaders.datasets.composite import parts_of, unwrapped
from shardmill.loaders.mixing.base import MixedDataset, MixedOrder, exact_shares
from shardmill.loaders.mixing.interleaving import ONE_DRAW, InterleavingByWeight
from shardmill.loaders.mixing.repetition import refuse_repetition
from shardmill.loaders.orders.order import Draws, Order, OrderOptions, Settings, require_same_settings

_WHOLE = 1 << 40  # shares are rounded to so many parts, which keeps the arithmetic within 64 bits
_MOST_AHEAD = 1 << 17  # positions drawn at once


class _Stage:
    """One stage. `deficits` has what the rounding of earlier stages withheld from each source, in parts of `_WHOLE`."""

    def __init__(
        self, count: int, weights: Mapping[str, float], numbers: Mapping[str, int], deficits: list[int]
    ) -> None:
        shares = dict(zip(weights, exact_shares(list(weights.values())), strict=True))
        parts = {name: max(round(share * _WHOLE), 1) for name, share in shares.items() if share}
        names = sorted(parts, key=lambda name: (-parts[name], name))
        self.count, self.shares = count, {name: parts[name] / _WHOLE for name in names}
        self.sources, self._parts = np.array([numbers[name] for name in names]), [parts[name] for name in names]
        own_deficits = [(deficits[numbers[name]] * ONE_DRAW + _WHOLE // 2) // _WHOLE for name in names]
        self.interleaving = InterleavingByWeight(self._parts, own_deficits)

    def carry_over(self, deficits: list[int], draws: Array) -> None:
        """Add to each source's deficit its exact share of this stage, less the draws that it has had."""
        total = sum(self._parts)
        for source, part in zip(self.sources.tolist(), self._parts, strict=True):
            deficits[source] += self.count * part * _WHOLE // total - int(draws[source]) * _WHOLE

    def draws_of_each(self, count: int, source_count: int) -> Array:
        """How often each of the schedule's sources is drawn in this stage's first `count` samples."""
        draws = np.zeros(source_count, np.int64)
        draws[self.sources] = self.interleaving.counts(count)
        return draws


class Schedule(MixedDataset):
    """A whole run's data: named sources, mixed by weights that change from stage to stage.

        stages = [(900_000, {"web": 1}), (100_000, {"web": 1, "math": 3})]
        schedule = Schedule({"web": web, "math": math}, stages)

    A stage is a number of samples, and the sources' weights in it. `print` gives the plan as a table. Each source goes
    on from where the last stage left it, and repeats nothing until it is used up. A loader goes through a schedule
    once, and its state fits any schedule that has the same past.

    `max_epochs` refuses a plan that could serve a row more often than that. What a stage's rounding withholds from a
    source, later stages make up, unless `carry_rounding=False`. `allow_mixed_formats` and `allow_shuffle` are as in a
    `Mixture`.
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
        self._names_as_given, self.seed = list(sources), int(seed)
        self._plan = [(int(count), dict(weights)) for count, weights in stages]
        self._offsets = offsets_of([count for count, _ in self._plan])
        self.size = int(self._offsets[-1])
        self._lay_out_stages(bool(carry_rounding))
        if max_epochs is not None:
            refuse_repetition(self.by_name, self.counts, max_epochs)

    @cached_property
    def by_name(self) -> dict[Any, MapDataset[Any]]:
        """The sources, each with the interface of our datasets."""
        return dict(zip(self._names, self.inner_datasets, strict=True))

    @cached_property
    def sources(self) -> dict[str, Any]:
        """The sources as they were given."""
        return {name: unwrapped(self.by_name[name]) for name in self._names_as_given}

    @property
    def state_details(self) -> Settings:
        return super().state_details | {"carry_rounding": self.carry_rounding}

    def make_order(self, options: OrderOptions) -> Order:
        require(not options.buckets, "A schedule takes no buckets.")
        require(options.window or not options.block_size, "A schedule takes block_size only with block_window.")
        schedule = self._in_window(options.window, seed=0)  # its order does not depend on the loader's seed
        return MixedOrder(schedule, options) if options.evaluate else ScheduleOrder(schedule, options)

    def without_carry(self) -> "Schedule":
        """A copy in which each stage is rounded by itself."""
        other = copy.copy(self)
        other._lay_out_stages(carry_rounding=False)
        return other

    def _lay_out_stages(self, carry_rounding: bool) -> None:
        numbers = {str(name): number for number, name in enumerate(self._names)}
        deficits, draws = [0] * len(numbers), [np.zeros(len(numbers), np.int64)]
        self.carry_rounding = carry_rounding
        self._stages: list[_Stage] = []
        for count, weights in self._plan:
            self._stages.append(stage := _Stage(count, weights, numbers, deficits))
            draws.append(stage.draws_of_each(count, len(numbers)))
            if carry_rounding:
                stage.carry_over(deficits, draws[-1])
        self._draws_before = np.cumsum(draws, axis=0)  # each stage, and the end

    @cached_property
    def signature(self) -> Settings:  # type: ignore[override]
        return {"dataset": "Schedule", "seed": self.seed, "plan": hash_json(self.past(self.size))}

    @property
    def counts(self) -> dict[str, int]:
        """How many samples each source gives in all."""
        totals = dict(zip(self._names, self._draws_before[-1].tolist(), strict=True))
        return {name: totals[name] for name in self.sources}

    @property
    def epochs(self) -> dict[str, float]:
        """How many times the whole schedule goes through each source."""
        return {name: count / max(len(self.sources[name]), 1) for name, count in self.counts.items()}

    def __str__(self) -> str:
        rows = [("stage", "source", "share", "samples", "tokens", "epochs")]
        for number, stage in enumerate(self._stages):
            draws = self._draws_before[number + 1] - self._draws_before[number]
            counts = dict(zip(stage.shares, draws[stage.sources].tolist(), strict=True))
            rows += self._table_rows(str(number + 1), counts)
        rows += self._table_rows("all", self.counts)
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join(
            "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, "<<>>>>", widths, strict=True))
            for row in rows
        )

    def past(self, position: int) -> Settings:
        """All that decides the samples before a position, as JSON. A loader's state holds it."""
        begun = [
            (stage, start)
            for stage, start in zip(self._stages, self._offsets.tolist(), strict=False)
            if start < position
        ]
        stages = [{"samples": min(stage.count, position - start), "weights": stage.shares} for stage, start in begun]
        draws = self._draws_before[0]
        if begun:
            last, start = begun[-1]
            draws_in_last = last.draws_of_each(min(last.count, position - start), len(self.datasets))
            draws = self._draws_before[len(begun) - 1] + draws_in_last
        used = np.flatnonzero(draws).tolist()
        return {"stages": stages, "sources": {self._names[source]: self._contents[source] for source in used}}

    def differences_from(self, saved: Settings, position: int) -> Iterator[str]:
        """In words, how a saved `past` differs from this schedule's."""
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
        return [hash_json(source.signature)[:16] for source in self.inner_datasets]

    @cached_property
    def _drawn_ahead(self) -> tuple[int, Draws]:
        """The first index and the draws of the range that was drawn last."""
        return 0, self.draw(np.arange(0), 0)

    def _draw_batch(self, indices: Array, epoch: int) -> Draws:
        """A reader in order gets ever more at once, since a call costs as much for each source as for 1,000 samples."""
        if not len(indices):
            return self.draw(indices, epoch)
        start, draws = self._drawn_ahead
        stop, low, high = start + len(draws.rows), int(indices.min()), int(indices.max()) + 1
        if high - low > _MOST_AHEAD:
            return self.draw(indices, epoch)
        if low < start or high > stop:
            goes_on = start <= low < stop + _MOST_AHEAD // 8
            reach = min(4 * (stop - start), _MOST_AHEAD) if goes_on else 0
            start, draws = low, self.draw(np.arange(low, max(high, min(low + reach, self.size))), epoch)
            self._drawn_ahead = start, draws
        places = indices - start
        return Draws(draws.sources[places], draws.rows[places], draws.epochs[places])

    def _interleave(self, indices: Array, epoch: int) -> Iterator[tuple[int, Array, Array]]:
        for number, in_stage in groups(self._offsets.searchsorted(indices, "right") - 1):
            stage = self._stages[number]
            for member, draws, within in stage.interleaving.sources_at(indices[in_stage] - self._offsets[number]):
                source = int(stage.sources[member])
                yield source, draws + self._draws_before[number, source], in_stage[within]

    def _shuffle_labels(self, source: int, epoch: int) -> tuple[int | str, ...]:
        return "schedule", self.seed, epoch, self._names[source]

    def _table_rows(self, label: str, counts: dict[str, int]) -> Iterator[tuple[str, str, str, str, str, str]]:
        total = sum(counts.values())
        for name, count in counts.items():
            each, epochs = _tokens_per_item(self.sources[name]), count / max(len(self.sources[name]), 1)
            tokens = "-" if each is None else f"{round(count * each):,}"
            yield label, printable(name), f"{count / total:.1%}", f"{count:,}", tokens, f"{epochs:,.2f}"


def _tokens_per_item(source: Any) -> float | None:
    """The mean over the datasets inside a source, if all of them know theirs."""
    parts = parts_of(source)
    if any(getattr(part, "tokens_per_item", None) is None for part in parts):
        return None
    return float(sum(part.tokens_per_item * len(part) for part in parts) / max(sum(map(len, parts)), 1))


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


class ScheduleOrder(MixedOrder):
    """One pass through a schedule. A state records the schedule's past and not its plan, so the rest may change."""

    dataset: Schedule
    repeats = False

    def describe(self) -> dict[str, Settings]:
        return {
            "dataset": {"dataset": "Schedule", "seed": self.dataset.seed},
            "order": {"scheduled": True} | self._window_signature,
            "details": {"carry_rounding": self.dataset.carry_rounding},
        }

    def history(self, position: int) -> Settings:
        past = self.dataset.past(position)
        details = {name: own for name in past["sources"] if (own := self.dataset.by_name[name].state_details)}
        return {"past": past, "source_details": details}

    def require_history(self, past: Settings | None, source_details: Mapping[str, Settings], position: int) -> None:
        if past is None or past.keys() != {"stages", "sources"}:
            raise DataError("The loader state is damaged: it does not hold the schedule's past.")
        if difference := next(self.dataset.differences_from(past, position), None):
            raise DataError(
                f"The state was saved at sample {position:,} of a schedule with another past: {difference}."
            )
        own = self.history(position)["source_details"]
        for name, details in source_details.items():
            require_same_settings(f"source {name!r}", details, own.get(name, {}))
