"""A loader's saved state: how far a run has come, and all that decides which samples lie at that position.

`torch.distributed.checkpoint` flattens nested dicts. It loads just the keys that a new loader's state has, and fails
if the checkpoint lacks one. So a state's keys must not vary during a run, nor from those of checkpoints that exist.
The description of the run is therefore one JSON text, beside the number under `version`. The keys `dataset` and `order`
outline it for people, as the loader was made, and are all that a state of version 1 has.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import msgspec

from shardmill.base.errors import DataError
from shardmill.loaders.orders.order import Order, Settings, require_same_settings

VERSION = 2


def damaged(cause: object) -> DataError:
    return DataError(f"The loader state is damaged: {cause}.")


class RunDescription(msgspec.Struct, kw_only=True, omit_defaults=True):
    """All that a saved position depends on. The order gives each part of it."""

    dataset: Settings
    order: Settings
    details: Settings | None = None  # None in a state of version 1
    packs_as_released: bool = False  # this and the next say which earlier defaults the run began with
    images_as_released: bool = False
    past: Settings | None = None  # this and the next are the order's `history`
    source_details: dict[str, Settings] = {}

    @classmethod
    def of(cls, order: Order) -> Self:
        """An order's description without its history, as it would come back from a file."""
        return cls(**json.loads(json.dumps(order.describe(), default=int)))

    def encode(self, order: Order, position: int) -> list[int | str]:
        """What a state holds under `version`: the number, and this description with the history up to a position."""
        return [VERSION, msgspec.json.encode(msgspec.structs.replace(self, **order.history(position))).decode()]

    @classmethod
    def decode(cls, version: Any) -> Self:
        number, text = version if isinstance(version, list | tuple) and len(version) == 2 else (version, None)
        if number != VERSION or text is None:
            raise DataError(f"The loader state has version {number!r:.80}, in a form that this shardmill cannot read.")
        try:
            return msgspec.json.decode(str(text), type=cls)
        except msgspec.MsgspecError as error:
            raise damaged(error) from None

    def require_to_continue(self, saved: "RunDescription", order: Order, position: int) -> None:
        """Raise if the saved position would mean other samples in this run, whose order is given."""
        require_same_settings("dataset", saved.dataset, self.dataset)
        require_same_settings("order", saved.order, self.order)
        if saved.details is not None:
            require_same_settings("run", saved.details, self.details or {})
        order.require_history(saved.past, saved.source_details, position)


class _Waypoint(NamedTuple):
    """A step from which on each step took the next batch. A skip or another batch size begins a new waypoint."""

    step: int
    epoch: int
    position: int
    batch_size: int


@dataclass
class Cursor:
    """How far a loader has come, and where it was at any step. A step is a batch that was handed out, from 0."""

    order: Order
    step: int = 0
    epoch: int = 0
    position: int = 0
    _waypoints: list[_Waypoint] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._waypoints = self._waypoints or [_Waypoint(0, 0, 0, self.order.options.batch_size)]

    @classmethod
    def from_state(cls, order: Order, state: Mapping[str, Any]) -> Self:
        epoch, position = state.get("epoch"), state.get("position")
        if type(epoch) is not int or type(position) is not int or epoch < 0 or not 0 <= position <= 2**62:
            raise damaged(f"epoch {epoch!r}, position {position!r}")
        # A state that does not count its steps is taken to have had this batch size all along.
        steps_at_this_size = (epoch + 1) * order.steps_left(0) - order.steps_left(position)
        try:
            step = msgspec.convert(state.get("step", steps_at_this_size), int)
            cursor = cls(order, step, epoch, position, msgspec.convert(state.get("waypoints", []), list[_Waypoint]))
        except msgspec.ValidationError as error:
            raise damaged(error) from None
        if order.repeats and not order.steps_left(position):
            cursor.epoch, cursor.position = epoch + 1, 0
        if "step" not in state or cursor._waypoints[-1].batch_size != order.options.batch_size:
            cursor._add_waypoint()
        return cursor

    def state(self) -> dict[str, Any]:
        waypoints = list(map(list, self._waypoints))
        return {"epoch": self.epoch, "position": self.position, "step": self.step, "waypoints": waypoints}

    def count_a_step(self, position_after: int, ends_the_epoch: bool) -> None:
        self.step += 1
        if ends_the_epoch and self.order.repeats:
            self.epoch, self.position = self.epoch + 1, 0
        else:
            self.position = position_after

    def skip(self, batches: int) -> None:
        self.epoch, self.position = self.order.advance(self.epoch, self.position, batches)
        self._add_waypoint()

    def restart_the_epoch(self) -> None:
        if self.position:
            self.position = 0
            self._add_waypoint()

    def at(self, step: int) -> tuple[Order, int, int]:
        """The order, epoch and position of a past step, or of a future one if nothing is skipped until then."""
        last = [waypoint for waypoint in self._waypoints if waypoint.step <= step][-1]
        order = self.order.with_batch_size(last.batch_size)
        return order, *order.advance(last.epoch, last.position, step - last.step)

    def _add_waypoint(self) -> None:
        earlier = [waypoint for waypoint in self._waypoints if waypoint.step < self.step]
        self._waypoints = [*earlier, _Waypoint(self.step, self.epoch, self.position, self.order.options.batch_size)]
