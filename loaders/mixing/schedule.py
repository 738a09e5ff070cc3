"""A run's mix in stages, whose future may change while its past stays."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from functools import cached_property
from typing import Any, Self

import numpy as np

from shardmill.base.arrays import Array, groups
from shardmill.base.errors import UsageError, require
from shardmill.formats.table.digest import hash_json
from shardmill.loaders.datasets.base import MapDataset
from shardmill.loaders.datasets.composite import parts_of, unwrapped
from shardmill.loaders.mixing.base import MixedDataset, require_one_length
from shardmill.loaders.mixing.layout import Batching, Layout
from shardmill.loaders.mixing.plan_table import plan_table
from shardmill.loaders.mixing.repetition import refuse_repetition
from shardmill.loaders.mixing.staged_order import ScheduleOrder, StagedOrder
from shardmill.loaders.mixing.stages import CheckedStage, Stage, Unit, checked_stages
from shardmill.loaders.orders.order import Draws, Order, OrderOptions
from shardmill.loaders.orders.saved import Settings
from shardmill.loaders.packing.packed import Packed

_MOST_AHEAD = 1 << 17  # positions drawn at once


class Schedule(MixedDataset):
    """A whole run's data: named sources, mixed by weights that change from stage to stage.

        stages = [(9e9, {"web": 1}), (1e9, {"web": 1, "math": 3})]
        schedule = Schedule({"web": web, "math": math}, stages, unit="tokens")

    A stage is a count and the sources' weights in it, both in samples or in tokens. `Stage` has its other options.
    `print` gives the plan as a table. Each source goes on from where the last stage left it, and repeats nothing until
    it is used up. A loader goes through a schedule once, and its state fits any schedule that has the same past.

    `max_epochs` refuses a plan that could serve a row more often than that. What a stage's rounding withholds from a
    source, later stages make up, unless `carry_rounding=False`. `allow_mixed_formats` and `allow_shuffle` are as in a
    `Mixture`.
    """

    def __init__(
        self,
        sources: Mapping[str, Any],
        stages: Sequence[Stage | tuple[Any, ...]],
        seed: int = 0,
        max_epochs: float | None = None,
        *,
        unit: Unit = "samples",
        carry_rounding: bool = True,
        allow_mixed_formats: bool = False,
        allow_shuffle: bool = False,
    ) -> None:
        self._plan, names = checked_stages(sources, stages, unit), sorted(sources)
        super().__init__([sources[name] for name in names], names, allow_mixed_formats, allow_shuffle)
        self.source_numbers = {name: number for number, name in enumerate(names)}
        self._names_as_given, self.seed, self.unit = list(sources), int(seed), unit
        self.carry_rounding, self._max_epochs, self._batching = bool(carry_rounding), max_epochs, Batching()
        self.sets_batch_sizes = any(stage.batch_size for stage in self._plan)
        require(self.size, "The stages have no samples.")
        self.check_repetition()

    @cached_property
    def layout(self) -> Layout:
        """The stages' positions. A changed copy of the schedule lays them out again."""
        numbers = self.source_numbers
        passes, lengths = list(map(self.passes_of, numbers.values())), None
        if self.unit == "tokens":
            weighted = {name for stage in self._plan if stage.count for name in stage.weights}
            lengths = [
                [_mean_length(name, form) if name in weighted else 1 for form in self.forms_of(number)]
                for name, number in numbers.items()
            ]
        return Layout(self._plan, numbers, passes, lengths, self._widths, self._batching, self.carry_rounding)

    @cached_property
    def size(self) -> int:  # type: ignore[override]
        return self.layout.size

    @cached_property
    def by_name(self) -> dict[Any, MapDataset[Any]]:
        """The sources, each with the interface of our datasets."""
        return dict(zip(self._names, self.inner_datasets, strict=False))

    @cached_property
    def sources(self) -> dict[str, Any]:
        """The sources as they were given."""
        return {name: unwrapped(self.by_name[name]) for name in self._names_as_given}

    @cached_property
    def signature(self) -> Settings:  # type: ignore[override]
        return {"dataset": "Schedule", "seed": self.seed, "plan": hash_json(self.past(self.size))}

    @property
    def state_details(self) -> Settings:
        return super().state_details | {"carry_rounding": self.carry_rounding}

    @property
    def counts(self) -> dict[str, int]:
        """How many samples each source gives in all."""
        totals = dict(zip(self._names, self.layout.samples.tolist(), strict=True))
        return {name: totals[name] for name in self.sources}

    @property
    def epochs(self) -> dict[str, float]:
        """How many times the whole schedule goes through each source."""
        return {name: float(epochs) for name, epochs in self._exact_epochs().items()}

    @property
    def changes_shape(self) -> bool:
        """Whether its stages differ in their own batch sizes, or in the length of their samples."""
        return len({(stage.batch_size, width) for stage, width in zip(self._plan, self._widths, strict=True)}) > 1

    def make_order(self, options: OrderOptions) -> Order:
        require(not options.buckets, "A schedule takes no buckets.")
        require(options.window or not options.block_size, "A schedule takes block_size only with block_window.")
        schedule = self._in_window(options.window, seed=0)  # its order does not depend on the loader's seed
        if options.evaluate:
            return StagedOrder(schedule, options)
        return ScheduleOrder(schedule.in_batches(Batching(options.batch_size)), options)

    def in_batches(self, batching: Batching) -> Self:
        """Itself, or a copy whose stages end with a whole batch before each change of shape."""
        if not (self.changes_shape or any(rounded_to for _, rounded_to in batching.begun)):
            return self
        other = copy.copy(self)
        other._batching = batching
        return other

    def without_carry(self) -> Self:
        """A copy in which each stage is rounded by itself."""
        other = copy.copy(self)
        other.carry_rounding = False
        return other

    def check_repetition(self) -> None:
        if self._max_epochs is not None:
            refuse_repetition(self.by_name, self._exact_epochs(), self._max_epochs)

    def past(self, position: int) -> Settings:
        """All that decides the samples before a position, as JSON. A loader's state holds it."""
        stages = []
        for stage, stop in zip(self.layout.stages, self.layout.stops, strict=True):
            if stage.start < position:
                others = {"once": bool(stage.draws_once), "lengths": stage.lengths_hash, "rounded_to": stage.rounded_to}
                own = {"samples": min(stop, position) - stage.start, "weights": stage.shares}
                stages.append(own | {name: value for name, value in others.items() if value})
        used = (str(self._names[source]) for source in np.flatnonzero(self.layout.draws_before(position)))
        return {"stages": stages, "sources": {name: self._contents[name] for name in used}}

    def content_of(self, name: str) -> str:
        """A hash of a source's content and settings."""
        return self._contents[name]

    def draws_begun(self, epoch: int, position: int) -> dict[int, int]:
        draws, begun = self.layout.draws_before(position).tolist(), dict[int, int]()
        for stage in (stage for stage in self.layout.stages if stage.start < position):
            for source in map(self.source_numbers.__getitem__, stage.shares):
                begun[source] = max(draws[source], begun.get(source, 0), stage.draws_once.get(source, 0))
        return begun

    def __str__(self) -> str:
        """The plan as a table."""
        batch_sizes = [stage.batch_size or self._batching.batch_size for stage in self._plan]
        return plan_table(self, batch_sizes if self.sets_batch_sizes else None)

    def _exact_epochs(self) -> dict[str, Fraction]:
        draws = enumerate(self.layout.draws.tolist())
        epochs = {self._names[source]: self.passes_of(source).epochs_in(count) for source, count in draws}
        return {name: epochs[name] for name in self.sources}

    @cached_property
    def _widths(self) -> list[int | None]:
        """The most tokens in a sample of each stage, where its sources fix that."""
        widths = {name: _width_of(source, self.carry_rounding) for name, source in self.sources.items()}
        return [self._width_in(stage, number, widths) for number, stage in enumerate(self._plan, 1)]

    def _width_in(self, stage: CheckedStage, number: int, widths: dict[str, int]) -> int | None:
        require_one_length([self.sources[name] for name in stage.weights], f"The sources of stage {number}")
        return max(widths[name] for name in stage.weights) or None

    @cached_property
    def _contents(self) -> dict[str, str]:
        return {name: hash_json(source.signature)[:16] for name, source in self.by_name.items()}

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
        for number, in_segment in groups(self.layout.starts.searchsorted(indices, "right") - 1):
            segment = self.layout.segments[number]
            for member, draws, within in segment.interleaving.sources_at(indices[in_segment] - segment.start):
                source = int(segment.members[member])
                yield source, draws + segment.draws_before[source], in_segment[within]

    def _shuffle_labels(self, source: int, epoch: int) -> tuple[int | str, ...]:
        return "schedule", self.seed, self.layout.repeated_orders.get((source, epoch), epoch), self._names[source]


def _mean_length(name: str, source: MapDataset[Any]) -> float:
    if not (length := source.mean_length()):
        raise UsageError(
            f'With unit="tokens", the schedule must know how long the samples of {name!r} are. Give that dataset '
            "`lengths`, with each one's tokens, or their mean as `tokens_per_item`."
        )
    return length


def _width_of(source: Any, of_packs_too: bool) -> int:
    """The most tokens in a sample, or 0 if they have no limit. Earlier releases let any packs share a batch."""
    parts = parts_of(source)
    if not of_packs_too and any(getattr(part, "is_packed", None) for part in parts):
        return 0
    windows = (part.sequence_length + 1 for part in parts if hasattr(part, "sequence_length"))
    return max([*windows, *(part.capacity for part in parts if isinstance(part, Packed))], default=0)
