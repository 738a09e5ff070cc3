"""The stages of a schedule as a user gives them, and their checks."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any, Literal

from shardmill.base.errors import UsageError, listing, require
from shardmill.loaders.arguments import whole_number_or_none

ONCE = "once"
Unit = Literal["samples", "tokens"]


@dataclass(frozen=True)
class Stage:
    """One stage of a `Schedule`. A tuple of the first two or three arguments will do in its place.

        Stage(9e9, {"web": 0.7, "code": 0.3}, batch_size=256)
        Stage("once", ["chats", "math"])

    `count` is in the schedule's unit, and `weights` has each source's share of it by name. A count of "once" serves
    each sample of the named sources once, or of all sources. `batch_size` takes the place of the loader's global batch
    size. `until` ends the stage early, at that position of the run, as `state["position"]` gives it.
    """

    count: float | Literal["once"]
    weights: Mapping[str, float] | Collection[str] | None = None
    batch_size: int | None = None
    _: KW_ONLY
    until: int | None = None


@dataclass(frozen=True, kw_only=True)
class CheckedStage:
    """A stage that fits its schedule's sources."""

    count: int | None  # None for "once"
    weights: dict[str, float]  # only those above 0
    batch_size: int | None
    until: int | None


def checked_stages(sources: Mapping[str, Any], stages: Sequence[Any], unit: Unit) -> list[CheckedStage]:
    require(unit in ("samples", "tokens"), f'unit is "samples" or "tokens", not {unit!r}.')
    is_named = isinstance(sources, Mapping) and all(isinstance(name, str) for name in sources)
    require(is_named and sources, 'Give the sources by name, as in {"web": windows}.')
    for name, source in sources.items():
        is_a_dataset = hasattr(source, "__getitem__") and not isinstance(source, str | bytes)
        require(
            is_a_dataset, f"The source {name!r} is a {type(source).__name__}. Give a dataset, such as TokenWindows."
        )
    require(stages, "Give at least one stage.")
    return [_checked(stage, f"Stage {number}", sources, unit) for number, stage in enumerate(stages, 1)]


def _checked(stage: Any, subject: str, sources: Mapping[str, Any], unit: Unit) -> CheckedStage:
    if isinstance(stage, tuple | list) and len(stage) in (2, 3):
        stage = Stage(*stage)
    is_once = isinstance(stage, Stage) and isinstance(stage.count, str) and stage.count == ONCE
    require(
        is_once or (isinstance(stage, Stage) and isinstance(stage.weights, Mapping)),
        f'{subject} must be a count of {unit} and weights, as in (1000, {{"web": 1}}), or ("once", ["web"]).',
    )
    weights = _of_once(stage.weights, subject, sources) if is_once else stage.weights
    count: Any = stage.count
    is_whole = isinstance(stage.count, Real) and 0 < count < 2**62 and count == int(count)
    require(is_once or is_whole, f"{subject} has {count!r} {unit}, which is no positive whole number.")
    are_numbers = all(isinstance(weight, Real) and 0 <= float(weight) < math.inf for weight in weights.values())
    require(are_numbers and any(weights.values()), f"{subject} needs weights: numbers, not negative or all 0.")
    if unknown := [name for name in weights if name not in sources]:
        raise UsageError(
            f"{subject} names {listing(list(map(str, unknown)))}. The sources are {listing(list(sources))}."
        )
    if empty := [name for name, weight in weights.items() if weight and not len(sources[name])]:
        raise UsageError(f"{subject} gives a weight to {listing(empty)}, which is empty.")
    return CheckedStage(
        count=None if is_once else int(count),
        weights={name: weight for name, weight in weights.items() if weight},
        batch_size=whole_number_or_none(f"{subject}'s batch_size", stage.batch_size),
        until=whole_number_or_none(f"{subject}'s until", stage.until, least=0),
    )


def _of_once(names: Any, subject: str, sources: Mapping[str, Any]) -> Mapping[str, float]:
    if isinstance(names, Mapping):
        require(
            all(weight in (0, 1) for weight in names.values()),
            f"{subject} takes each source once, so their sizes are their weights. List their names.",
        )
        return names
    require(names is None or isinstance(names, Collection), f'{subject} needs a list of names beside "once".')
    return dict.fromkeys(sources if names is None else [names] if isinstance(names, str) else names, 1)
