"""A loader's saved state: how far a run has come, and all that decides which samples lie at that position.

`torch.distributed.checkpoint` flattens nested dicts. It loads just the keys that a new loader's state has, and fails
if the checkpoint lacks one. So a new loader's keys must be among those of any checkpoint that it could go on from.
The description of the run is therefore one JSON text, beside the number under `version`. The keys `dataset` and `order`
outline it for people, as the loader was made, and are all that a state of version 1 has.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import msgspec

from shardmill.base.errors import DataError
from shardmill.loaders.orders.epochs import EpochOrders
from shardmill.loaders.orders.order import Order, require_same_settings
from shardmill.loaders.orders.saved import SavedOrder, Settings

VERSION = 2
_KEYS_THAT_MAY_APPEAR = {
    "Packed": ("split", "packs_in_a_stretch"),
    "TarImages": ("fields", "image_field"),
    "TarSamples": ("banks",),
}


def damaged(cause: object) -> DataError:
    return DataError(f"The loader state is damaged: {cause}.")


class RunDescription(SavedOrder, kw_only=True, omit_defaults=True):
    """All that a saved position depends on: what the order gives, and which earlier defaults the run began with."""

    packs_as_released: bool = False
    images_as_released: bool = False

    @classmethod
    def of(cls, order: Order) -> Self:
        """An order's description without its history, as it would come back from a file."""
        return cls(**json.loads(json.dumps(order.describe(), default=int)))

    def encode(self, orders: EpochOrders, position: int) -> list[int | str]:
        """What a state holds under `version`: the number, and this description with the history up to a position."""
        whole = msgspec.structs.replace(self, growth=orders.growth, **orders.latest.history(position))
        return [VERSION, msgspec.json.encode(whole).decode()]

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
        order.require_history(saved, position)


def outline_of(order: Order, run: RunDescription) -> dict[str, Settings]:
    """A state's `dataset` and `order`.

    An append can add a key to a dataset's signature, which an earlier checkpoint then lacks. So such keys are left out
    once the data has grown.
    """
    lasting = _without_keys_that_may_appear(run.dataset)
    has_grown = lasting != run.dataset and any(each.has_grown for each in order.dataset.walk())
    return {"dataset": lasting if has_grown else run.dataset, "order": run.order}


def _without_keys_that_may_appear(signature: Settings) -> Settings:
    inner = {"of": _without_keys_that_may_appear(signature["of"])} if isinstance(signature.get("of"), dict) else {}
    may_appear = _KEYS_THAT_MAY_APPEAR.get(signature["dataset"], ())
    return {name: value for name, value in signature.items() if name not in may_appear} | inner


class _Waypoint(NamedTuple):
    """A step from which on each step took the next batch. A skip, another batch size or an era begins a new one."""

    step: int
    epoch: int
    position: int
    batch_size: int


@dataclass
class Cursor:
    """How far a loader has come, and where it was at any step. A step is a batch that was handed out, from 0."""

    orders: EpochOrders
    step: int = 0
    epoch: int = 0
    position: int = 0
    _waypoints: list[_Waypoint] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._waypoints = self._waypoints or [_Waypoint(0, 0, 0, self.orders.latest.batch_size_at(0))]

    @property
    def order(self) -> Order:
        """That of the current epoch."""
        return self.orders.of(self.epoch)

    @staticmethod
    def place_in(state: Mapping[str, Any]) -> tuple[int, int]:
        """A state's epoch and position."""
        epoch, position = state.get("epoch"), state.get("position")
        if type(epoch) is not int or type(position) is not int or epoch < 0 or not 0 <= position <= 2**62:
            raise damaged(f"epoch {epoch!r}, position {position!r}")
        return epoch, position

    @classmethod
    def from_state(cls, orders: EpochOrders, state: Mapping[str, Any]) -> Self:
        epoch, position = cls.place_in(state)
        order = orders.of(epoch)
        # A state that does not count its steps is taken to have had this batch size all along.
        steps_at_this_size = (epoch + 1) * order.steps_left(0) - order.steps_left(position)
        try:
            step = msgspec.convert(state.get("step", steps_at_this_size), int)
            cursor = cls(orders, step, epoch, position, msgspec.convert(state.get("waypoints", []), list[_Waypoint]))
        except msgspec.ValidationError as error:
            raise damaged(error) from None
        if order.repeats and not order.steps_left(position):
            cursor.epoch, cursor.position = epoch + 1, 0
        if "step" not in state:
            cursor._add_waypoint()
        cursor._note_a_change()
        return cursor

    def state(self) -> dict[str, Any]:
        waypoints = list(map(list, self._waypoints))
        return {"epoch": self.epoch, "position": self.position, "step": self.step, "waypoints": waypoints}

    def count_a_step(self, position_after: int, ends_the_epoch: bool) -> None:
        self.step += 1
        if ends_the_epoch and self.orders.latest.repeats:
            self.epoch, self.position = self.epoch + 1, 0
        else:
            self.position = position_after
        self._note_a_change()

    def skip(self, batches: int) -> None:
        _, self.epoch, self.position = self.orders.advance(self.epoch, self.position, batches)
        self._add_waypoint()

    def restart_the_epoch(self) -> None:
        if self.position:
            self.position = 0
            self._add_waypoint()

    def at(self, step: int) -> tuple[Order, int, int]:
        """The order, epoch and position of a past step, or of a future one if nothing is skipped until then."""
        if step >= self.step:
            return self.orders.advance(self.epoch, self.position, step - self.step)
        last = [waypoint for waypoint in self._waypoints if waypoint.step <= step][-1]
        return self.orders.advance(last.epoch, last.position, step - last.step, last.batch_size)

    def _note_a_change(self) -> None:
        begins_an_era = not self.position and any(era.stop == self.epoch for era in self.orders.eras)
        if begins_an_era or self._waypoints[-1].batch_size != self.orders.latest.batch_size_at(self.position):
            self._add_waypoint()

    def _add_waypoint(self) -> None:
        earlier = [waypoint for waypoint in self._waypoints if waypoint.step < self.step]
        batch_size = self.orders.latest.batch_size_at(self.position)
        self._waypoints = [*earlier, _Waypoint(self.step, self.epoch, self.position, batch_size)]
