"""How often a schedule could serve one row, for `max_epochs`.

A source's own epochs do not tell, since sources can share rows: a split and a selection of it do. Each source shuffles
by itself, so a shared row may be drawn by all of them, even if none finishes a pass. The passes of all sources that
hold a row are therefore added up, first for each item of a dataset, and then for each stored row behind the datasets.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from shardmill.base.arrays import Array, ranges
from shardmill.base.errors import UsageError, listing, require
from shardmill.formats.rows.splits import Split
from shardmill.formats.table.digest import hash_json
from shardmill.loaders.datasets.base import MapDataset
from shardmill.loaders.datasets.composite import unwrapped

_ROWS_AT_ONCE = 1 << 20
Indices = range | Array
Counts = Callable[[int, int], Array]  # for each of a range of rows, how many times something holds it


@dataclass(frozen=True)
class _Passes:
    """The passes that some sources make over one row."""

    mean: Fraction
    most: int  # with each source's last, partial pass counted in full
    sources: tuple[str, ...]

    def __add__(self, other: "_Passes") -> "_Passes":
        return _Passes(
            self.mean + other.mean, self.most + other.most, tuple(dict.fromkeys(self.sources + other.sources))
        )

    def times(self, count: int) -> "_Passes":
        return replace(self, mean=self.mean * count, most=self.most * count)

    def exceed(self, max_epochs: float) -> bool:
        return float(self.mean) > max_epochs or self.most >= max_epochs + 1


_NONE = _Passes(Fraction(0), 0, ())


def refuse_repetition(
    sources: Mapping[str, MapDataset[Any]], epochs: Mapping[str, Fraction], max_epochs: float
) -> None:
    """Raise if so many passes over each source could serve one row more than `max_epochs` times."""
    epochs = {name: own for name, own in epochs.items() if own}
    too_often = [f"{float(own):,.2f} times through {name!r}" for name, own in epochs.items() if float(own) > max_epochs]
    require(
        not too_often,
        f"The schedule goes {', and '.join(too_often[:12])}, and max_epochs is {max_epochs:g}. Lower the weight or "
        "the count of samples.",
    )
    datasets: dict[object, tuple[MapDataset[Any], list[tuple[_Passes, Indices]]]] = {}
    for name, own in epochs.items():
        for dataset, indices in _datasets_in(sources[name], None):
            given = unwrapped(dataset)
            key = hash_json(dataset.signature) if given is dataset else id(given)  # another's signature tells little
            if dataset.passes_over_a_token is None:
                raise UsageError(
                    f"max_epochs cannot hold for the source {name!r}, since a {type(dataset).__name__} may repeat rows "
                    "within one pass. Use TokenWindows and list each source in the schedule itself, or leave out "
                    "max_epochs."
                )
            passes = _Passes(own, math.ceil(own), (name,)).times(dataset.passes_over_a_token)
            datasets.setdefault(key, (dataset, []))[1].append((passes, indices))

    splits: dict[tuple[str, str], list[tuple[_Passes, Split]]] = {}
    for dataset, uses in datasets.values():
        if all(isinstance(indices, range) for _, indices in uses) and len({indices for _, indices in uses}) == 1:
            peak = sum((passes for passes, _ in uses), _NONE)  # the usual case needs no look at each item
        else:
            peak = _peak([(passes, partial(_occurrences, indices)) for passes, indices in uses], len(dataset))
        _require_within(peak, max_epochs)
        for split in dataset.stored_splits:  # all their rows count, since finding those of some items is costly
            splits.setdefault((split.url, split.stored_name), []).append((peak, split))
    for views in splits.values():
        if sum((passes.times(len(split.passes)) for passes, split in views), _NONE).exceed(max_epochs):
            size = max(len(split.stored) for _, split in views)
            _require_within(_peak([(passes, partial(_held, split)) for passes, split in views], size), max_epochs)


def _datasets_in(dataset: MapDataset[Any], indices: Indices | None) -> Iterator[tuple[MapDataset[Any], Indices]]:
    """The datasets inside some of a dataset's items, or inside all, each with its own indices in rising order."""
    given, inside = unwrapped(dataset), dataset.inner_datasets
    if isinstance(given, Subset):
        chosen: Any = given.indices
        if indices is not None or not (isinstance(chosen, range) and chosen.step > 0 and chosen.start >= 0):
            chosen = np.asarray(chosen, np.int64)[slice(None) if indices is None else indices]
            chosen = np.sort(chosen % len(inside[0]))
        yield from _datasets_in(inside[0], chosen)
    elif isinstance(given, ConcatDataset) and indices is not None:
        for part, (start, stop) in zip(inside, pairwise([0, *given.cumulative_sizes]), strict=True):
            yield from _datasets_in(part, _between(indices, start, stop))
    elif inside and indices is None and dataset.passes_over_a_token == 1:  # one pass over it is one over each inside
        for part in inside:
            yield from _datasets_in(part, None)
    else:
        yield dataset, range(len(dataset)) if indices is None else indices


def _between(indices: Indices, start: int, stop: int) -> Array:
    """The rising indices that lie in a range, counted from its start."""
    inside = indices[bisect_left(indices, start) : bisect_left(indices, stop)]
    return (np.arange(inside.start, inside.stop, inside.step) if isinstance(inside, range) else inside) - start


def _occurrences(indices: Indices, start: int, stop: int) -> Array:
    return np.bincount(_between(indices, start, stop), minlength=stop - start)


def _held(split: Split, start: int, stop: int) -> Array:
    """How often a split holds each of a range of stored rows. One that is older than an append lacks the later."""
    return np.asarray(split.repeats(start, stop) * (np.arange(start, stop) < len(split.stored)))


def _peak(uses: Sequence[tuple[_Passes, Counts]], size: int) -> _Passes:
    """The most passes that any row gets."""
    peak = _NONE
    for start, stop in ranges(0, size, _ROWS_AT_ONCE):
        counts = [counts_of(start, stop) for _, counts_of in uses]
        means = sum(float(passes.mean) * own for (passes, _), own in zip(uses, counts, strict=True))
        mosts = sum(passes.most * own for (passes, _), own in zip(uses, counts, strict=True))
        for row in (np.argmax(means), np.argmax(mosts)):
            here = sum(
                (passes.times(int(own[row])) for (passes, _), own in zip(uses, counts, strict=True) if own[row]), _NONE
            )
            if here.mean > peak.mean or here.most > peak.most:
                peak = _Passes(max(here.mean, peak.mean), max(here.most, peak.most), here.sources)
    return peak


def _require_within(passes: _Passes, max_epochs: float) -> None:
    if passes.exceed(max_epochs):
        raise UsageError(
            f"Some rows occur more than once in {listing(list(passes.sources))}, so the schedule could serve a row "
            f"{passes.most:,} times, and max_epochs is {max_epochs:g}. Make the sources disjoint, as a selection "
            "`--where 'not best'` is from `best`, and let no windows overlap. Or raise max_epochs, which also counts "
            "the copies that `select --repeats` gives a row."
        )
