"""From a schedule's stages to its positions: how many samples each stage has, and which source each is drawn from.

A stage only decides which source is drawn next. Where a source stands at the start of a stage is the sum of its draws
in the stages before, so any position is found by arithmetic. A stage draws each source a whole number of times, and
carries the rounding errors over to the next as deficits.

A plan in tokens becomes one in samples through each source's mean length. That changes when a source goes on to a form
that has grown, so a stage may consist of several *segments*, each with one interleaving.

A stage's *shape* is its batch size and its samples' length. Before a change of shape, the stages end with their last
whole batch. What they leave is not drawn, so the sources go on with it later.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np

from shardmill.base.arrays import Array
from shardmill.formats.table.digest import hash_json
from shardmill.loaders.mixing.base import exact_shares
from shardmill.loaders.mixing.interleaving import ONE_DRAW, InterleavingByWeight
from shardmill.loaders.mixing.passes import Passes
from shardmill.loaders.mixing.stages import CheckedStage

_WHOLE = 1 << 40  # shares are rounded to so many parts, which keeps the arithmetic within 64 bits
_SAME_LENGTH = 0.001  # a mean length that changes by less is not worth a new segment


@dataclass(frozen=True)
class Batching:
    """What a loader knows of where batches begin."""

    batch_size: int | None = None  # for the stages without their own
    position: int = 0  # at which a batch begins
    begun: tuple[tuple[int, int], ...] = ()  # each earlier stage's start, and its `rounded_to`


@dataclass(frozen=True)
class Segment:
    """Consecutive positions with one interleaving. `members` are the numbers of its sources, by falling `parts`."""

    start: int
    members: Array
    parts: list[int]
    interleaving: InterleavingByWeight
    draws_before: Array  # of each of the schedule's sources
    skipped: Array  # how many of those draws were passed over
    deficits_before: list[int]  # what rounding has withheld from each, in parts of `_WHOLE`
    carries_over: bool

    def draws_after(self, count: int) -> Array:
        """How often each of the schedule's sources has been drawn after this segment's first `count` samples."""
        draws = self.draws_before.copy()
        draws[self.members] += self.interleaving.counts(count)
        return draws

    def deficits_after(self, count: int, draws: Array) -> list[int]:
        """Adds to each source's deficit its exact share of so many samples, less the draws that it has had."""
        deficits, total, own_draws = self.deficits_before.copy(), sum(self.parts), (draws - self.draws_before).tolist()
        for source, part in zip(self.members.tolist(), self.parts, strict=True) if self.carries_over else ():
            deficits[source] += count * part * _WHOLE // total - own_draws[source] * _WHOLE
        return deficits


@dataclass
class LaidStage:
    """What became of one stage."""

    start: int
    rounded_to: int  # the batch size to whose multiple the stages before it were cut, or 0
    shares: dict[str, float]  # in the schedule's unit, or of the samples for "once"
    lengths_hash: str | None = None  # of its sources' mean lengths, in a plan in tokens
    draws_once: dict[int, int] = field(default_factory=dict)  # for "once": each source's draws when it is through


class Layout:
    """The positions of a schedule. Sources go by their numbers, and `passes` and `lengths` have an entry for each.

    `lengths` are the mean tokens of a sample in each of a source's forms, if the plan is in tokens. `widths` has the
    length of each stage's samples, where they have one.
    """

    def __init__(
        self,
        stages: Sequence[CheckedStage],
        numbers: Mapping[str, int],
        passes: Sequence[Passes],
        lengths: Sequence[Sequence[float]] | None,
        widths: Sequence[int | None],
        batching: Batching,
        carry_rounding: bool,
    ) -> None:
        self._numbers, self._passes, self._carries_over = numbers, passes, carry_rounding
        self._lengths = lengths and [list(accumulate(own, _length_to_use)) for own in lengths]
        self.size, self.draws, self._deficits = 0, np.zeros(len(numbers), np.int64), [0] * len(numbers)
        self._skipped = self.draws
        self.segments: list[Segment] = []
        self.stages: list[LaidStage] = []
        self.too_short: list[tuple[int, int, int]] = []  # later stages that fill no batch: number, size, batch size
        self.repeated_orders: dict[tuple[int, int], int] = {}  # by source and epoch, the epoch whose order it has
        shapes = [(stage.batch_size or batching.batch_size, width) for stage, width in zip(stages, widths, strict=True)]
        first_of_its_shape = 0
        for number, stage in enumerate(stages):
            changes_shape, rounded_to = shapes[number] != shapes[first_of_its_shape], 0
            if number < len(batching.begun):
                start, rounded_to = batching.begun[number]
                if 0 < self.size - start < 2 * rounded_to:  # a plan in tokens moves a little with its sources' growth
                    self._cut_to(start)
            elif changes_shape and (batch_size := shapes[number - 1][0]):
                rounded_to = self._end_with_a_batch(stages[number - 1], first_of_its_shape, batch_size, batching)
            first_of_its_shape = number if changes_shape else first_of_its_shape
            self._add(stage, rounded_to)
        self.starts = np.array([segment.start for segment in self.segments])
        self.stops = [*(stage.start for stage in self.stages[1:]), self.size]  # of each stage
        # Where each run of stages with one shape stops, and its batch size.
        self.shapes = [(self.stops[n], own[0]) for n, own in enumerate(shapes) if shapes[n + 1 : n + 2] != [own]]

    def draws_before(self, position: int) -> Array:
        """How far each source has come through its passes before a position."""
        segment = self.segments[max(int(self.starts.searchsorted(min(position, self.size))) - 1, 0)]
        return self.draws if position >= self.size else segment.draws_after(position - segment.start)

    def draws_in(self, start: int, stop: int) -> Iterator[tuple[Array, Array]]:
        """For each segment within a range of positions, each source's first draw and the one after its last."""
        for segment, end in zip(self.segments, [*self.starts[1:].tolist(), self.size], strict=True):
            if start <= segment.start < stop:
                yield segment.draws_before, segment.draws_after(end - segment.start)

    @property
    def samples(self) -> Array:
        """How many each source gives in all."""
        return np.asarray(self.draws - self._skipped)

    def _end_with_a_batch(self, last: CheckedStage, first: int, batch_size: int, batching: Batching) -> int:
        start = self.stages[first].start
        if 0 < self.size - start < batch_size and start >= batching.position and last.until != self.size:
            self.too_short.append((first, self.size - start, batch_size))
        self._cut_to(self.size - max(self.size - max(start, batching.position), 0) % batch_size)
        return batch_size

    def _cut_to(self, size: int) -> None:
        if size < self.size:
            del self.segments[max(bisect_left(self.segments, size, key=lambda segment: segment.start), 1) :]
            self._end_the_segment(size - self.segments[-1].start)
            for stage in self.stages:
                stage.start = min(stage.start, size)

    def _add(self, stage: CheckedStage, rounded_to: int) -> None:
        most = math.inf if stage.until is None else max(stage.until - self.size, 0)
        if stage.count is None:
            counts = {name: self._begin_each_row_once(self._numbers[name], most > 0) for name in stage.weights}
            total, begins = sum(counts.values()), self.draws.tolist()
            through = {self._numbers[name]: begins[self._numbers[name]] + own for name, own in counts.items()}
            shares = {name: own / total for name, own in counts.items()}
            self.stages.append(LaidStage(self.size, rounded_to, shares, draws_once=through))
            self._begin_a_segment(counts, carries_over=False)
            return self._end_the_segment(int(min(total, most)))
        parts = _parts_of(stage.weights)
        self.stages.append(LaidStage(self.size, rounded_to, {name: part / _WHOLE for name, part in parts.items()}))
        if self._lengths:
            return self._add_in_tokens(stage.count, parts, self.size + most)
        self._begin_a_segment(parts, self._carries_over)
        self._end_the_segment(int(min(stage.count, most)))

    def _add_in_tokens(self, tokens: float, parts: dict[str, int], until: float) -> None:
        assert self._lengths
        while True:
            drawn, lengths = self.draws.tolist(), []
            for source in map(self._numbers.__getitem__, parts):
                latest_form = self._passes[source].form_of_draw(drawn[source] - 1) if drawn[source] else 0
                lengths.append(self._lengths[source][latest_form])
            self.stages[-1].lengths_hash = self.stages[-1].lengths_hash or hash_json(lengths)[:16]
            weights = {name: part / length for (name, part), length in zip(parts.items(), lengths, strict=True)}
            total = math.fsum(weights.values())
            samples_for_a_token = total / sum(parts.values())
            count = int(min(max(round(tokens * samples_for_a_token), 1), until - self.size))
            in_samples = {name: max(round(weight / total * _WHOLE), 1) for name, weight in weights.items()}
            segment = self._begin_a_segment(in_samples, self._carries_over)
            cut = min(count, self._samples_until_a_new_length(segment))
            self._end_the_segment(int(cut))
            if cut == count:
                return
            tokens -= cut / samples_for_a_token

    def _samples_until_a_new_length(self, segment: Segment) -> float:
        """Up to and including the first sample of a form whose mean length is not its predecessor's."""
        assert self._lengths
        fewest = math.inf
        for member, source in enumerate(segment.members.tolist()):
            lengths, drawn = self._lengths[source], int(segment.draws_before[source])
            for form, first_draw in enumerate(self._passes[source].first_draws[1:], 1):
                if first_draw >= drawn and lengths[form] != lengths[form - 1]:
                    fewest = min(fewest, segment.interleaving.position_of(member, first_draw - drawn) + 1)
        return fewest

    def _begin_each_row_once(self, source: int, is_drawn: bool) -> int:
        """Get a source ready to give each of its rows in its next draws, and give their number.

        From the middle of a pass, those are the rest of it, and then the beginning of the next in the same order. If
        the source has grown by then, the next pass begins at once. That has the rows which this one leaves.
        """
        passes, drawn = self._passes[source], int(self.draws[source])
        epoch = int(passes.epochs_in(drawn))
        start, stop = passes.bounds_of(epoch)
        if drawn > start and is_drawn and passes.form_of_epoch(epoch + 1) != passes.form_of_epoch(epoch):
            self.draws, self._skipped = self.draws.copy(), self._skipped.copy()
            self.draws[source], self._skipped[source] = stop, self._skipped[source] + stop - drawn
            start, stop = passes.bounds_of(epoch + 1)
        elif drawn > start and is_drawn:
            self.repeated_orders[source, epoch + 1] = self.repeated_orders.get((source, epoch), epoch)
        return stop - start

    def _begin_a_segment(self, parts: Mapping[str, int], carries_over: bool) -> Segment:
        names = sorted(parts, key=lambda name: (-parts[name], name))
        members, falling = [self._numbers[name] for name in names], [parts[name] for name in names]
        deficits = [(self._deficits[source] * ONE_DRAW + _WHOLE // 2) // _WHOLE for source in members]
        interleaving = InterleavingByWeight(falling, deficits)
        segment = Segment(
            self.size, np.array(members), falling, interleaving, self.draws, self._skipped, self._deficits, carries_over
        )
        self.segments.append(segment)
        return segment

    def _end_the_segment(self, count: int) -> None:
        segment = self.segments[-1]
        self.size, self.draws = segment.start + count, segment.draws_after(count)
        self._skipped, self._deficits = segment.skipped, segment.deficits_after(count, self.draws)


def _parts_of(weights: Mapping[str, float]) -> dict[str, int]:
    """Each weight's share in parts of `_WHOLE`, from the largest down."""
    shares = zip(weights, exact_shares(list(weights.values())), strict=True)
    parts = {name: max(round(share * _WHOLE), 1) for name, share in shares}
    return dict(sorted(parts.items(), key=lambda item: (-item[1], item[0])))


def _length_to_use(in_use: float, new: float) -> float:
    return in_use if abs(new - in_use) <= _SAME_LENGTH * in_use else new
