"""What `Mixture` and `Schedule` share: each index stands for a row of one of several datasets, the sources."""

import copy
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cached_property
from typing import Any, Self, SupportsFloat

import numpy as np
from numpy.typing import ArrayLike
from torch.utils.data import Subset

from shardmill.base.arrays import Array, offsets_of
from shardmill.base.errors import DataError, require
from shardmill.base.permutation import permute
from shardmill.formats.dataset.manifest import Vocabulary
from shardmill.loaders.datasets.base import MapDataset, checked_indices
from shardmill.loaders.datasets.collators import MIXED_PACKS
from shardmill.loaders.datasets.composite import Composite, parts_of, unwrapped
from shardmill.loaders.datasets.tokenization import require_one_format, require_one_tokenizer
from shardmill.loaders.datasets.tokens import TokenWindows, windows_across
from shardmill.loaders.datasets.traces import SampleTrace
from shardmill.loaders.images.targets import JoinedTargets, Targets
from shardmill.loaders.mixing.passes import Passes
from shardmill.loaders.orders.blocks import BlockWindow
from shardmill.loaders.orders.order import Draws, Locality, OrderOptions, SampleOrder, require_same_settings
from shardmill.loaders.orders.saved import Era, Extent, Growth, SavedOrder, Settings


def exact_shares(weights: Sequence[float]) -> list[Fraction]:
    """Each weight's share of their sum, from their decimal digits, so that 0.7 and 0.3 are the same as 7 and 3."""
    are_numbers = all(isinstance(weight, SupportsFloat) and 0 <= float(weight) < math.inf for weight in weights)
    require(are_numbers and any(weights), "Weights must be numbers, and not negative or all 0.")
    exact = [Fraction(repr(float(weight))) for weight in weights]
    total = sum(exact)
    return [weight / total for weight in exact]


def require_one_length(datasets: Sequence[Any], subject: str) -> None:
    """Raise unless the windows of these datasets can share a batch."""
    parts = (part for dataset in datasets for part in parts_of(dataset))
    lengths = {part.sequence_length for part in parts if hasattr(part, "sequence_length")}
    require(len(lengths) < 2, f"{subject} have different sequence lengths: {sorted(lengths)}.")


def _the_one(values: list[Any], message: str) -> Any:
    """The value on which all agree that are not None, or None if there is none."""
    known = set(values) - {None}
    require(len(known) < 2, message)
    return next(iter(known), None)


def _common_vocabulary(parts: list[Any]) -> Vocabulary | None:
    vocabularies = [part.vocabulary for part in parts if isinstance(part, MapDataset) and part.vocabulary]
    if len(vocabularies) > 1 and any(vocabulary.identity is None for vocabulary in vocabularies):
        raise DataError("A source's tokenizer is unknown, so it cannot be mixed. Use `shardmill import --tokenizer`.")
    require_one_tokenizer(vocabularies)
    return vocabularies[0] if vocabularies else None


def _has_known_items(part: Any) -> bool:
    return isinstance(part, MapDataset) and not part.has_own_getitem


def _passes_items_on(source: Any) -> bool:
    return _passes_items_on(source.dataset) if type(source) is Subset else isinstance(source, MapDataset)


def _joined_targets(datasets: Sequence[Any]) -> tuple[dict[str, Targets], list[int]]:
    """The vectors of the banks that all sources have, and where each source's rows begin in them."""
    parts = [part for dataset in datasets for part in parts_of(dataset)]
    behind: list[Mapping[str, Targets]] = [part.item_targets if _has_known_items(part) else {} for part in parts]
    if not any(behind):
        return {}, []
    if len(behind) == 1:
        return dict(behind[0]), []
    names = [name for name in behind[0] if all(name in targets for targets in behind)]
    require(
        names and all(map(_passes_items_on, datasets)),
        "In this mixture, `i` would not say whose `targets` it means. Give all sources a bank of the same name, and "
        "list each by itself; or pass map= to each, so that it returns the vector.",
    )
    joined: dict[str, Targets] = {name: JoinedTargets(name, [targets[name] for targets in behind]) for name in names}
    return joined, offsets_of([len(targets[names[0]]) for targets in behind]).tolist()


class MixedDataset(Composite):
    """Several sources, interleaved by weights. Each is drawn in a shuffled order of its own, epoch after epoch.

    A subclass gives `_interleave`, `_shuffle_labels` and `draws_begun`. Images with banks are numbered through all the
    sources, and `targets` goes by those numbers.

    In a run that has outlasted an append, a source's earlier forms follow the sources among `inner_datasets`.
    """

    passes_over_a_token = None
    window: BlockWindow | None = None  # how each source is shuffled, if not in full
    _window_labels: tuple[int, ...] = ()
    _eras: Mapping[int, list[tuple[int, int]]] = {}  # by source: the epoch after each earlier form, and its number
    _source_of_form: Mapping[int, int] = {}

    def __init__(
        self, datasets: Sequence[Any], names: Sequence[str | int], allow_mixed_formats: bool, allow_shuffle: bool
    ) -> None:
        self._names, self.allow_shuffle = list(names), allow_shuffle
        self.set_datasets(datasets)
        parts = [part for dataset in datasets for part in parts_of(dataset)]
        known = list(filter(_has_known_items, parts))
        _the_one(
            [part.item_form for part in known],
            "The sources' items would differ in form. Give decode= or map= to all of them, or to none.",
        )
        self.is_packed = _the_one([part.is_packed for part in known], MIXED_PACKS)
        self.vocabulary = _common_vocabulary(parts)
        if not allow_mixed_formats:
            require_one_format(self.tokenizations)
        for source in self.inner_datasets:
            source.require_shuffleable()
        self.targets, self._first_rows = _joined_targets(datasets)
        self.item_targets = self.targets

    def require_shuffleable(self) -> None:
        kind = type(self).__name__
        require(
            self.allow_shuffle,
            f"A {kind} is in its final order, and here it would be shuffled again, so that samples repeat while "
            "others go unused. List all sources in one mixture or schedule, and give that to the loader as it is, "
            f"with a batch size. To accept the repeats, give the inner {kind} allow_shuffle=True.",
        )

    def draw(self, indices: Array, epoch: int) -> Draws:
        draws, shuffle = Draws(*np.empty((3, len(indices)), np.int64)), self.window.rows_at if self.window else permute
        for source, own_epoch, positions, places in self._positions_in_sources(indices, epoch):
            form, labels = (
                self._form_in(source, own_epoch),
                (*self._shuffle_labels(source, own_epoch), *self._window_labels),
            )
            rows = shuffle(positions, len(self.inner_datasets[form]), *labels)
            draws.sources[places], draws.rows[places], draws.epochs[places] = form, rows, own_epoch
        return draws

    def sort_keys(self, indices: Array, epoch: int) -> Array | None:
        """Under a block window, the keys by which to sort a batch so that each block goes to one rank."""
        if self.window is None:
            return None
        keys = np.empty(len(indices), np.uint64)
        for source, own_epoch, positions, places in self._positions_in_sources(indices, epoch):
            size = len(self.inner_datasets[self._form_in(source, own_epoch)])
            keys[places] = self.window.sort_keys(positions, size, self._names[source])
        return keys

    def sources_of(self, indices: ArrayLike, epoch: int | None = None) -> list[Any]:
        """The source of each of these samples: its name in a schedule, or its number in a mixture."""
        draws = self._draw_batch(checked_indices(indices, self.size), self.epoch if epoch is None else epoch)
        return [self._names[self._source_of(form)] for form in draws.sources.tolist()]

    def fetch_batch(self, indices: Array, epoch: int) -> Any:
        if not (self._has_only_plain_windows and len(indices)):
            return super().fetch_batch(indices, epoch)
        draws = self._draw_batch(indices, epoch)
        windows: list[Any] = [self.inner_datasets[form] for form in draws.sources.tolist()]
        if len(self._window_lengths) > 1:
            require_one_length(windows, "The samples of this batch come from stages that")
        return windows_across(windows, draws.rows.tolist())

    def collate(self, items: list[Any]) -> Any:
        return self.inner_datasets[0].collate(items)

    def count_trained(self, indices: Array, epoch: int) -> int:
        if self._has_only_plain_windows and len(self._window_lengths) == 1:
            return self.inner_datasets[0].count_trained(indices, epoch)
        return super().count_trained(indices, epoch)

    # Going on after sources have grown.

    def forms_of(self, source: int) -> list[MapDataset[Any]]:
        """A source as it was in each of its eras, and last as it is."""
        return [self.inner_datasets[form] for form in (*(form for _, form in self._eras.get(source, ())), source)]

    def passes_of(self, source: int) -> Passes:
        return self._passes[source]

    def draws_begun(self, epoch: int, position: int) -> dict[int, int]:
        """For each source whose size has shaped the samples before a position, the draws that depend on that size."""
        raise NotImplementedError

    def growth_of(self, sources: Iterable[int]) -> dict[str, Growth]:
        """What a state records of some sources, by their names."""
        extents = self._extents
        return {
            str(self._names[source]): Growth(
                extents[source], [Era(stop, extents[form]) for stop, form in self._eras.get(source, ())]
            )
            for source in sources
            if extents[source] != Extent()
        }

    def as_saved_with(self, growth: Mapping[str, Growth], hashes: Mapping[str, str], options: OrderOptions) -> Self:
        """Itself, or a copy with the sources and their eras as a state records them, in `growth` or by `hashes`."""
        forms = {}
        for source, (name, today) in enumerate(zip(map(str, self._names), self.inner_datasets, strict=False)):
            if name not in growth and name not in hashes:
                continue
            then, eras = (
                today.as_saved(growth.get(name), hashes.get(name, "")),
                growth[name].eras if name in growth else [],
            )
            earlier = [(era.stop, form) for era in eras if (form := today.as_it_was(era.extent)) is not None]
            if len(earlier) < len(eras):
                raise DataError(f"The source {name!r} no longer begins with the rows that the run has drawn from it.")
            if then is not today or earlier:
                forms[source] = then, earlier
                for each in (each for form in (then, *dict(earlier).values()) for each in form.walk()):
                    each.prepare_for(options)
        return self._with_forms(forms)

    def after_growth(self, as_saved: Self, begun: Mapping[int, int]) -> Self:
        """`as_saved` with today's sources, each taking over after the pass that its `begun` draws reach into."""
        forms = {}
        for source in range(len(self.datasets)):
            *earlier, then = as_saved.forms_of(source)
            eras = list(zip((stop for stop, _ in as_saved._eras.get(source, ())), earlier, strict=True))
            if then is not self.inner_datasets[source] and source in begun:
                stop = math.ceil(as_saved.passes_of(source).epochs_in(begun[source]))
                eras += [(stop, then)] if not eras or stop > eras[-1][0] else []
            if eras or then is not self.inner_datasets[source]:
                forms[source] = self.inner_datasets[source], eras
        return as_saved._with_forms(forms)

    def require_the_saved_sizes(self, growth: Mapping[str, Growth]) -> None:
        for name, extent in zip(map(str, self._names), self._extents, strict=False):
            if name in growth:
                sizes = ({"the length": each.size} for each in (growth[name].extent, extent))
                require_same_settings(f"source {name!r}", *sizes)

    def _with_forms(self, forms: Mapping[int, tuple[MapDataset[Any], list[tuple[int, MapDataset[Any]]]]]) -> Self:
        """A copy with other forms of some sources: the latest, and each earlier one with the epoch after it."""
        if not forms:
            return self
        other, inner = copy.copy(self), list(self.inner_datasets[: len(self.datasets)])
        eras: dict[int, list[tuple[int, int]]] = {}
        for source, (latest, earlier) in forms.items():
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

    def _in_window(self, window: BlockWindow | None, seed: int) -> Self:
        """A copy with the same interleaving, in which each source is shuffled by blocks. Without a window, itself."""
        if window is None:
            return self
        other = copy.copy(self)
        other.window, other._window_labels = window, (seed,)
        return other

    def _items_of_source(self, source: int, rows: Array, epoch: int) -> list[Any]:
        items = super()._items_of_source(source, rows, epoch)
        if self._first_rows:
            return [(image, self._first_rows[self._source_of(source)] + row, *fields) for image, row, *fields in items]
        return items

    def _relabelled(self, trace: SampleTrace, source: int, index: int) -> SampleTrace:
        name = self._names[self._source_of(source)]
        return replace(trace, source=name if trace.source is None else f"{name}/{trace.source}")

    def _positions_in_sources(self, indices: Array, epoch: int) -> Iterator[tuple[int, int, Array, Array]]:
        """Each source and epoch of it that occurs, with the positions in that epoch, and their places in `indices`."""
        for source, draws_before, places in self._interleave(indices, epoch):
            for own_epoch, positions, within in self._passes[source].locate(draws_before):
                yield source, own_epoch, positions, places[within]

    def _interleave(self, indices: Array, epoch: int) -> Iterator[tuple[int, Array, Array]]:
        """Each source that occurs, with how often it was drawn before each of its samples, and their places."""
        raise NotImplementedError

    def _shuffle_labels(self, source: int, epoch: int) -> tuple[int | str, ...]:
        """All that seeds the shuffle of one epoch of a source."""
        raise NotImplementedError

    @cached_property
    def _has_only_plain_windows(self) -> bool:
        """Whether a batch can be read in one go, which is several times faster than a fetch from each source."""
        return all(type(dataset) is TokenWindows and not dataset.is_packed for dataset in self.datasets)

    @cached_property
    def _window_lengths(self) -> set[int]:
        return {dataset.sequence_length for dataset in self.datasets}


class MixedOrder(SampleOrder):
    """A `MixedDataset` from its first index to its last, which needs no shuffle beyond that of its sources."""

    dataset: MixedDataset

    @property
    def signature(self) -> Settings:
        return super().signature | {"shuffle": False} | self._window_signature

    @property
    def sources(self) -> list[Any]:
        return list(self.dataset.inner_datasets)

    @property
    def concurrent_sources(self) -> list[Any]:
        return self.sources[: len(self.dataset.datasets)]

    def draw(self, indices: Array, epoch: int) -> Draws:
        return self.dataset.draw(indices, epoch)

    def history(self, position: int) -> Settings:
        return {"source_growth": self.dataset.growth_of(range(len(self.dataset.datasets)))}

    def require_history(self, saved: SavedOrder, position: int) -> None:
        super().require_history(saved, position)
        self.dataset.require_the_saved_sizes(saved.source_growth)

    @property
    def finishes_epochs_by_source(self) -> bool:
        """An evaluation begins at each source's first draw again, where it would never come to the new rows."""
        return not self.options.evaluate

    def as_saved(self, saved: SavedOrder, position: int) -> Self:
        if not self.finishes_epochs_by_source:
            return self
        return replace(self, dataset=self.dataset.as_saved_with(saved.source_growth, {}, self.options))

    def going_on_from(self, as_saved: Self, epoch: int, position: int) -> Self:
        then = as_saved.dataset
        return replace(self, dataset=self.dataset.after_growth(then, then.draws_begun(epoch, position)))

    def locality(self, world_size: int) -> Locality:
        window = self.dataset.window
        return Locality(window.block_size, window.blocks) if window else Locality()

    def samples(self, positions: Array, epoch: int) -> Array:
        return positions

    def sort_keys(self, positions: Array, epoch: int) -> Array | None:
        return self.dataset.sort_keys(positions, epoch)

    @property
    def _window_signature(self) -> Settings:
        return self.dataset.window.signature if self.dataset.window else {}
