"""A schedule's global batches, and what a loader's state records of a schedule."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING, Self

import msgspec

from shardmill.base.arrays import Array
from shardmill.base.errors import DataError, UsageError, listing
from shardmill.loaders.mixing.layout import Batching
from shardmill.loaders.mixing.order import MixedOrder
from shardmill.loaders.orders.order import require_same_settings
from shardmill.loaders.orders.saved import SavedOrder, Settings

if TYPE_CHECKING:
    from shardmill.loaders.mixing.schedule import Schedule


@dataclass(frozen=True)
class StagedOrder(MixedOrder):
    """Batches of each stage's own size. None spans two stages that differ in that, or in their samples' length."""

    dataset: "Schedule"
    fixed_batch_size: int | None = None  # with which earlier steps are found again, whatever the stages say now

    @property
    def samples_in_a_step(self) -> int:
        return max(size for _, size in self._runs)

    def smallest_batch(self, position: int) -> int:
        return min((size for _, _, size in self._runs_from(position)), default=self._runs[-1][1])

    def batch_size_at(self, position: int) -> int:
        return self._runs[bisect_right(self._runs, position, hi=len(self._runs) - 1, key=lambda run: run[0])][1]

    def with_batch_size(self, size: int) -> Self:
        return replace(self, fixed_batch_size=size)

    def steps_left(self, position: int) -> int:
        return sum(self._steps_between(*run) for run in self._runs_from(position))

    def position_after(self, position: int, steps: int) -> int:
        for start, stop, size in self._runs_from(position):
            if steps <= (own := self._steps_between(start, stop, size)):
                return min(start + steps * size, stop)
            steps -= own
        return max(position, self.size)

    def batches(self, epoch: int, position: int) -> Iterator[tuple[Array, int]]:
        return (batch for run in self._runs_from(position) for batch in self._batches_between(*run, epoch))

    @cached_property
    def _runs(self) -> list[tuple[int, int]]:
        """Where each run of stages with one shape stops, and its batch size."""
        runs = [
            (stop, self.fixed_batch_size or size or self.options.batch_size)
            for stop, size in self.dataset.layout.shapes
        ]
        return runs[-1:] if self.fixed_batch_size and not self.options.evaluate else runs

    def _runs_from(self, position: int) -> Iterator[tuple[int, int, int]]:
        for stop, size in self._runs:
            if position < stop:
                yield position, stop, size
                position = stop


class _SavedStage(msgspec.Struct):
    samples: int
    weights: dict[str, float]
    once: bool = False
    lengths: str | None = None
    rounded_to: int = 0


class _Past(msgspec.Struct):
    """What `Schedule.past` gives."""

    stages: list[_SavedStage]
    sources: dict[str, str]

    @classmethod
    def of(cls, past: Settings | None) -> Self:
        try:
            return msgspec.convert(past, cls)
        except msgspec.ValidationError:
            raise DataError("The loader state is damaged: it does not hold the schedule's past.") from None


class ScheduleOrder(StagedOrder):
    """One pass through a schedule. A state records the schedule's past and not its plan, so the rest may change."""

    repeats = False

    def require_a_batch_in_each_stage(self) -> None:
        for number, samples, batch_size in self.dataset.layout.too_short:
            raise UsageError(
                f"Stage {number + 1} has {samples:,} samples before the batch size or the length changes, which do not "
                f"fill one global batch of {batch_size:,}. Make the stage longer, or its batch smaller."
            )

    def describe(self) -> dict[str, Settings]:
        unit = {"unit": "tokens"} if self.dataset.unit == "tokens" else {}
        return {
            "dataset": {"dataset": "Schedule", "seed": self.dataset.seed},
            "order": {"scheduled": True} | self._window_signature,
            "details": {"carry_rounding": self.dataset.carry_rounding, **unit},
        }

    def history(self, position: int) -> Settings:
        past = self.dataset.past(position)
        details = {name: own for name in past["sources"] if (own := self.dataset.by_name[name].state_details)}
        return {
            "past": past,
            "source_details": details,
            "source_growth": self.dataset.growth_of(self.dataset.draws_begun(0, position)),
        }

    def as_saved(self, saved: SavedOrder, position: int) -> Self:
        if not saved.order.get("scheduled"):
            return self
        past = _Past.of(saved.past)
        starts = accumulate((stage.samples for stage in past.stages), initial=0)
        begun = tuple(zip(starts, (stage.rounded_to for stage in past.stages), strict=False))
        schedule = self.dataset.in_batches(Batching(self.options.batch_size, position, begun))
        return replace(self, dataset=schedule.as_saved_with(saved.source_growth, past.sources, self.options))

    def going_on_from(self, as_saved: Self, epoch: int, position: int) -> Self:
        order = super().going_on_from(as_saved, epoch, position)
        if order.dataset is not self.dataset:
            order.dataset.check_repetition()
        return order

    def require_history(self, saved: SavedOrder, position: int) -> None:
        saved_past = _Past.of(saved.past)
        if difference := next(self._differences_from(saved_past, position), None):
            raise DataError(
                f"The state was saved at sample {position:,} of a schedule with another past: {difference}."
            )
        for name in saved_past.sources if saved.details is not None else ():
            require_same_settings(
                f"source {name!r}", saved.source_details.get(name, {}), self.dataset.by_name[name].state_details
            )
        self.dataset.require_the_saved_sizes(
            {name: own for name, own in saved.source_growth.items() if name in saved_past.sources}
        )

    def _differences_from(self, saved: _Past, position: int) -> Iterator[str]:
        """In words, how a saved past differs from this schedule's."""
        schedule = self.dataset
        own = _Past.of(schedule.past(position))
        if gone := [name for name in saved.sources if name not in schedule.sources]:
            yield f"it has drawn from {listing(gone)}, which must stay among the sources under that name"
        for name, content in saved.sources.items():
            if schedule.content_of(name) != content:
                yield f"the source {name!r} had other content or settings. Keep it, and give the new one a new name"
        for number, (then, now) in enumerate(zip(saved.stages, own.stages, strict=False), 1):
            cut = f"cut that stage to {then.samples:,} samples"
            if schedule.unit == "tokens" or then.once:
                cut = f"give that stage until={position}"
            if then.once != now.once:
                yield f'only one of the two has "once" in stage {number}'
            for name in then.weights | now.weights:
                if (old := then.weights.get(name, 0)) != (new := now.weights.get(name, 0)):
                    yield (
                        f"in stage {number}, {name!r} had a share of {old:.9g}, and has {new:.9g} now. To change the "
                        f"mix, {cut}, and add a new one"
                    )
            if then.lengths != now.lengths:
                yield f"the samples of a source of stage {number} had another mean length"
            if then.samples != now.samples:
                count = schedule.layout.stops[number - 1] - schedule.layout.stages[number - 1].start
                yield f"stage {number} had run for {then.samples:,} samples, and has {count:,} now"
        if position > self.size:
            yield f"this one ends at sample {self.size:,}"
        if own.sources != saved.sources:
            yield "it has drawn from other sources"
