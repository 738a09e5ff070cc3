"""The order of a mixture or a schedule, whose sources shuffle themselves."""

from dataclasses import replace
from typing import Any, Self

from shardmill.base.arrays import Array
from shardmill.loaders.mixing.base import MixedDataset
from shardmill.loaders.orders.order import Draws, Locality, SampleOrder
from shardmill.loaders.orders.saved import SavedOrder, Settings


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
