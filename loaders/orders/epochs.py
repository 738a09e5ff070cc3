"""The order of each epoch of a run whose dataset grows. An epoch ends on the rows with which it began."""

from dataclasses import dataclass, field
from typing import Self

from shardmill.base.errors import DataError
from shardmill.loaders.orders.order import Order
from shardmill.loaders.orders.saved import Era, Growth, SavedOrder


@dataclass(frozen=True)
class EpochOrders:
    """The order on today's dataset, and before that the `eras` on less of it. An era's order is made when needed."""

    latest: Order
    eras: tuple[Era, ...] = ()
    _made: dict[int, Order] = field(default_factory=dict)  # by an era's stop

    @classmethod
    def resumed(cls, order: Order, as_saved: Order, saved: SavedOrder, epoch: int, position: int) -> Self:
        """The orders of a run that goes on from a saved position. `as_saved` is what `order.as_saved` has given."""
        eras, stop = list(saved.growth.eras) if saved.growth else [], epoch + 1 if position else epoch
        if order.finishes_epochs_by_source:
            return cls(order.going_on_from(as_saved, epoch, position))
        if as_saved is order or stop <= (eras[-1].stop if eras else 0):
            return cls(order, tuple(eras))
        return cls(order, (*eras, Era(stop, as_saved.dataset.extent)), {stop: as_saved})

    @property
    def growth(self) -> Growth:
        return Growth(self.latest.dataset.extent, list(self.eras))

    def of(self, epoch: int) -> Order:
        if (era := next((era for era in self.eras if epoch < era.stop), None)) is None:
            return self.latest
        if era.stop not in self._made:
            if (order := self.latest.as_it_was(era.extent)) is None:
                raise DataError(f"The dataset no longer begins with the rows that it had in epoch {epoch:,}.")
            self._made[era.stop] = order
        return self._made[era.stop]

    def advance(self, epoch: int, position: int, steps: int, batch_size: int | None = None) -> tuple[Order, int, int]:
        """The order, epoch and position so many steps later. With a `batch_size`, all the steps have that size."""

        def order_of(epoch: int) -> Order:
            return self.of(epoch) if batch_size is None else self.of(epoch).with_batch_size(batch_size)

        for era in self.eras:
            if epoch < era.stop:
                order = order_of(epoch)
                left = order.steps_left(position) + (era.stop - epoch - 1) * order.steps_left(0)
                if steps < left:
                    break
                epoch, position, steps = era.stop, 0, steps - left
        order = order_of(epoch)
        return order, *order.advance(epoch, position, steps)
