"""How far a loader has come, and where it was at any step. A step is a batch that was handed out, from 0."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from shardmill.base.errors import DataError
from shardmill.loaders.orders.order import Order


class _Waypoint(NamedTuple):
    """From here on, each step took the next batch. A skip or another batch size begins a new one."""

    step: int
    epoch: int
    position: int
    batch_size: int


@dataclass
class Progress:
    order: Order
    step: int = 0
    epoch: int = 0
    position: int = 0
    _waypoints: list[_Waypoint] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._waypoints = self._waypoints or [_Waypoint(0, 0, 0, self.order.batch_size)]

    @classmethod
    def from_state(cls, order: Order, state: Mapping[str, Any]) -> "Progress":
        epoch, position = state["epoch"], state["position"]
        # A state without steps is taken to have had this batch size all along.
        steps_at_this_size = (epoch + 1) * order.steps_left(0) - order.steps_left(position)
        try:
            step = msgspec.convert(state.get("step", steps_at_this_size), int)
            progress = cls(order, step, epoch, position, msgspec.convert(state.get("waypoints", []), list[_Waypoint]))
        except msgspec.ValidationError as error:
            raise DataError(f"The loader state is damaged: {error}.") from None
        if order.repeats and not order.steps_left(position):
            progress.epoch, progress.position = epoch + 1, 0
        if "step" not in state or progress._waypoints[-1].batch_size != order.batch_size:
            progress._add_waypoint()
        return progress

    def state(self) -> dict[str, Any]:
        waypoints = list(map(list, self._waypoints))
        return {"epoch": self.epoch, "position": self.position, "step": self.step, "waypoints": waypoints}

    def hand_out(self, position_after: int, ends_the_epoch: bool) -> None:
        self.step += 1
        if ends_the_epoch and self.order.repeats:
            self.epoch, self.position = self.epoch + 1, 0
        else:
            self.position = position_after

    def skip(self, batches: int) -> None:
        self.epoch, self.position = _after(self.order, self.epoch, self.position, batches)
        self._add_waypoint()

    def restart_the_epoch(self) -> None:
        if self.position:
            self.position = 0
            self._add_waypoint()

    def jump_to(self, epoch: int) -> None:
        if epoch != self.epoch:
            self.epoch = epoch
            self._add_waypoint()

    def at(self, step: int) -> tuple[Order, int, int]:
        """The order, epoch and position of a step that was, or will be if nothing is skipped."""
        last = [waypoint for waypoint in self._waypoints if waypoint.step <= step][-1]
        order = self.order.with_batch_size(last.batch_size)
        return order, *_after(order, last.epoch, last.position, step - last.step)

    def _add_waypoint(self) -> None:
        earlier = [waypoint for waypoint in self._waypoints if waypoint.step < self.step]
        self._waypoints = [*earlier, _Waypoint(self.step, self.epoch, self.position, self.order.batch_size)]


def _after(order: Order, epoch: int, position: int, batches: int) -> tuple[int, int]:
    left = order.steps_left(position)
    if batches < left or not order.repeats:
        return epoch, order.position_after(position, min(batches, left))
    epochs, batches = divmod(batches - left, max(order.steps_left(0), 1))
    return epoch + 1 + epochs, order.position_after(0, batches)
