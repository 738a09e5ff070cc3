"""Sources that grow during a run. Each finishes its pass in the *form* that it had when the pass began."""

import copy
import math
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, NamedTuple, Self

from shardmill.base.errors import DataError
from shardmill.loaders.datasets.base import MapDataset
from shardmill.loaders.datasets.composite import Composite, unwrapped
from shardmill.loaders.mixing.passes import Passes
from shardmill.loaders.orders.order import OrderOptions, require_same_settings
from shardmill.loaders.orders.saved import Era, Extent, Growth


class _Forms(NamedTuple):
    """All the forms of one source."""

    latest: MapDataset[Any]
    earlier: list[tuple[int, MapDataset[Any]]]  # each with the epoch after its last


class GrowingSources(Composite):
    """A dataset of named sources, each of which may have earlier forms.

    A form is known by its number among `inner_datasets`: first come the sources as they are, and then the earlier ones.
    """

    _names: list[str | int]
    _eras: Mapping[int, list[tuple[int, int]]] = {}  # by source: the epoch after each earlier form, and its number
    _source_of_form: Mapping[int, int] = {}

    def forms_of(self, source: int) -> list[MapDataset[Any]]:
        """A source as it was in each of its eras, and last as it is."""
        latest, earlier = self._forms(source)
        return [*(form for _, form in earlier), latest]

    def passes_of(self, source: int) -> Passes:
        return self._passes[source]

    def draws_begun(self, epoch: int, position: int) -> dict[int, int]:
        """For each source whose size has shaped the samples before a position, the draws that depend on that size."""
        raise NotImplementedError

    def growth_of(self, sources: Iterable[int]) -> dict[str, Growth]:
        """What a state records of some sources, by their names."""
        extents, growth = self._extents, {}
        for source in (source for source in sources if extents[source] != Extent()):
            eras = [Era(stop, extents[form]) for stop, form in self._eras.get(source, ())]
            growth[str(self._names[source])] = Growth(extents[source], eras)
        return growth

    def as_saved_with(self, growth: Mapping[str, Growth], hashes: Mapping[str, str], options: OrderOptions) -> Self:
        """Itself, or a copy with the sources and their eras as a state records them, in `growth` or by `hashes`."""
        changed = {}
        for source, (name, today) in enumerate(zip(map(str, self._names), self.inner_datasets, strict=False)):
            if name in growth or name in hashes:
                eras = growth[name].eras if name in growth else []
                earlier = [(era.stop, _as_it_was(name, today, era.extent)) for era in eras]
                if (then := today.as_saved(growth.get(name), hashes.get(name, ""))) is not today or earlier:
                    changed[source] = _Forms(then, earlier)
        other = self._with_forms(changed)
        for each in other.walk() if changed else ():
            each.prepare_for(options)
        return other

    def after_growth(self, as_saved: Self, begun: Mapping[int, int]) -> Self:
        """`as_saved` with today's sources, each taking over after the pass that its `begun` draws reach into."""
        changed = {}
        for source, today in enumerate(self.inner_datasets[: len(self.datasets)]):
            then, earlier = as_saved._forms(source)
            if then is not today and source in begun:
                stop = math.ceil(as_saved.passes_of(source).epochs_in(begun[source]))
                if not earlier or stop > earlier[-1][0]:
                    earlier.append((stop, then))
            if then is not today or earlier:
                changed[source] = _Forms(today, earlier)
        return as_saved._with_forms(changed)

    def require_the_saved_sizes(self, growth: Mapping[str, Growth]) -> None:
        for name, extent in zip(map(str, self._names), self._extents, strict=False):
            if name in growth:
                sizes = ({"the length": each.size} for each in (growth[name].extent, extent))
                require_same_settings(f"source {name!r}", *sizes)

    def _forms(self, source: int) -> _Forms:
        inner = self.inner_datasets
        return _Forms(inner[source], [(stop, inner[form]) for stop, form in self._eras.get(source, ())])

    def _with_forms(self, changed: Mapping[int, _Forms]) -> Self:
        """A copy in which some sources have other forms, and the rest have only their latest."""
        if not changed:
            return self
        other, inner = copy.copy(self), list(self.inner_datasets[: len(self.datasets)])
        eras: dict[int, list[tuple[int, int]]] = {}
        for source, (latest, earlier) in changed.items():
            inner[source] = latest
            eras[source] = [(stop, len(inner) + number) for number, (stop, _) in enumerate(earlier)]
            inner += [form for _, form in earlier]
        other.datasets, other.inner_datasets = list(map(unwrapped, inner[: len(self.datasets)])), inner
        other._eras, other._source_of_form = eras, {form: source for source, own in eras.items() for _, form in own}
        return other

    def _source_of(self, form: int) -> int:
        return self._source_of_form.get(form, form)

    def _form_in(self, source: int, epoch: int) -> int:
        """The number among `inner_datasets` of a source as it is in one of its epochs."""
        return next((form for stop, form in self._eras.get(source, ()) if epoch < stop), source)

    @cached_property
    def _passes(self) -> list[Passes]:
        return [
            Passes(list(map(len, self.forms_of(source))), [stop for stop, _ in self._eras.get(source, ())])
            for source in range(len(self.datasets))
        ]

    @cached_property
    def _extents(self) -> list[Extent]:
        return [each.extent for each in self.inner_datasets]


def _as_it_was(name: str, today: MapDataset[Any], extent: Extent) -> MapDataset[Any]:
    if (form := today.as_it_was(extent)) is None:
        raise DataError(f"The source {name!r} no longer begins with the rows that the run has drawn from it.")
    return form
