"""A loader's saved state: how far a run has come, and all that decides which samples lie at that position.

`torch.distributed.checkpoint` flattens nested dicts. It loads just the keys that a new loader's state has, and fails
if the checkpoint lacks one. So a state's keys must not vary during a run, nor from those of checkpoints that exist.
The description of the run is therefore one JSON text, beside the number under `version`. `dataset` and `order` outline
it for people, and are all that a state of version 1 has.
"""

import copy
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import msgspec
from torch.utils.data import ConcatDataset, Subset

from shardmill.base.errors import DataError
from shardmill.formats.table.digest import hash_json
from shardmill.loaders.datasets.base import parts_of, signature_of
from shardmill.loaders.datasets.tokens import RandomWindows, TokenWindows
from shardmill.loaders.images.aspect_buckets import AspectOrder
from shardmill.loaders.images.tar_images import TarImages
from shardmill.loaders.images.tar_samples import TarSamples
from shardmill.loaders.mixing.base import Blend
from shardmill.loaders.mixing.schedule import Schedule, ScheduleOrder
from shardmill.loaders.orders.buckets import BucketOrder
from shardmill.loaders.orders.order import Order
from shardmill.loaders.packing.packed import Packed

VERSION = 2
Settings = dict[str, Any]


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


def outline_of(dataset: Any, order: Order) -> dict[str, Settings]:
    """The signatures of both, as they come back from a file. A schedule's plan may change, so it is left out."""
    is_scheduled = isinstance(order, ScheduleOrder)
    signature = {"dataset": "Schedule", "seed": dataset.seed} if is_scheduled else signature_of(dataset)
    return dict(json.loads(json.dumps({"dataset": signature, "order": order.signature}, default=int)))


def _details_of(dataset: Any) -> Settings:
    """What shapes a dataset's items and is not in its signature, which must stay as stored states have it."""
    if isinstance(dataset, TokenWindows | RandomWindows):
        return {"documents": bool(dataset.is_packed)}
    if isinstance(dataset, TarImages | TarSamples):
        vectors = {"vectors": [targets.fingerprint for targets in dataset._targets.values()]}
        return vectors | (dataset.preparation if isinstance(dataset, TarImages) else {})
    if isinstance(dataset, Subset | Packed):
        return _details_of(dataset.dataset)
    if isinstance(dataset, ConcatDataset | Blend):
        details = {
            "sources' documents=, vectors, upright= or background=": hash_json(
                list(map(_details_of, dataset.datasets))
            )[:16]
        }
        return details | ({"carry_rounding": dataset.carry_rounding} if isinstance(dataset, Schedule) else {})
    return {}


class Run(msgspec.Struct, kw_only=True, omit_defaults=True):
    """All that a saved position depends on."""

    dataset: Settings
    order: Settings
    details: Settings | None = None  # version 1 has none
    packs_as_released: bool = False  # whether documents are packed as a whole, however many they are
    images_as_released: bool = False  # whether a left-out `upright` and `background` are False and None
    past: Settings | None = None  # a schedule's, up to the position
    source_details: dict[str, Settings] = {}  # of the sources that a schedule has drawn from

    @classmethod
    def of(cls, dataset: Any, order: Order, packs_as_released: bool = False, images_as_released: bool = False) -> Self:
        """Without a schedule's past."""
        is_scheduled = isinstance(order, ScheduleOrder)
        details = {"carry_rounding": dataset.carry_rounding} if is_scheduled else _details_of(dataset)
        if isinstance(order, BucketOrder):
            details |= {"lengths for its buckets, with the hash": order.buckets.fingerprint}
        past: Settings | None = {} if is_scheduled else None
        return cls(
            **outline_of(dataset, order),
            details=details,
            packs_as_released=packs_as_released,
            images_as_released=images_as_released,
            past=past,
        )

    @classmethod
    def saved_in(cls, state: Mapping[str, Any]) -> Self:
        version = state.get("version")
        number, text = version if isinstance(version, list | tuple) and len(version) == 2 else (version, None)
        if number != (1 if text is None else VERSION):
            raise DataError(f"The loader state has version {number!r:.80}, in a form that this shardmill cannot read.")
        try:
            if number == VERSION:
                return msgspec.json.decode(str(text), type=cls)
            is_of_the_first_release = "step" not in state
            return msgspec.convert(
                {"packs_as_released": is_of_the_first_release, "images_as_released": True, **state}, cls
            )
        except msgspec.MsgspecError as error:
            raise DataError(f"The loader state is damaged: {error}.") from None

    @property
    def carries_rounding(self) -> bool:
        return bool(self.details and self.details.get("carry_rounding"))

    def at(self, dataset: Any, position: int) -> Self:
        """With a schedule's past up to that position."""
        if self.past is None:
            return self
        past = dataset.past(position)
        details = {name: own for name in past["sources"] if (own := _details_of(dataset.sources[name]))}
        return msgspec.structs.replace(self, past=past, source_details=details)

    def require_to_fit(self, own: "Run", dataset: Any, order: Order, position: int) -> None:
        """Refuse a dataset or an order under which the saved position would mean other samples. `own` is their run."""
        try:
            self._require_to_fit(own, dataset, order, position)
        except DataError as error:
            raise DataError(" ".join([str(error), *self._remedies_for_images(dataset, order)])) from None

    def _remedies_for_images(self, dataset: Any, order: Order) -> Iterator[str]:
        """The arguments that undo the defaults which have changed since the run began."""
        if self.details is None and any("image_field" in each.signature for each in _images_in(dataset)):
            yield "For the rows and images of an earlier release, give TarImages image_field='any'."
        if self.images_as_released and isinstance(order, AspectOrder):
            images = order.buckets.images
            if images.with_earlier_defaults().preparation["upright"] != images.preparation["upright"]:
                yield "For the buckets of an earlier release, give TarImages upright=False."

    def _require_to_fit(self, own: "Run", dataset: Any, order: Order, position: int) -> None:
        _require_equal("dataset", self.dataset, own.dataset)
        _require_equal("order", self.order, own.order)
        if self.details is not None:
            _require_equal("run", self.details, own.details or {})
        else:
            _require_the_defaults_of_version_1(dataset, order)
        if isinstance(order, ScheduleOrder):
            self._require_past(dataset, position)
        elif position > len(dataset):
            raise DataError(f"The loader state is damaged: its position, {position:,}, is beyond the dataset.")

    def _require_past(self, schedule: Schedule, position: int) -> None:
        if self.past is None and self.details is None:
            raise DataError(
                "The state does not hold the schedule's past. torch.distributed.checkpoint cannot load that of an "
                "earlier release into a loader: convert the checkpoint with `dcp_to_torch_save`, and give "
                "load_state_dict the loader's part of the result."
            )
        schedule.require_past(self.past, position)
        for name, details in self.source_details.items():
            _require_equal(f"source {name!r}", details, _details_of(schedule.sources.get(name)))


def _require_the_defaults_of_version_1(dataset: Any, order: Order) -> None:
    """Those that have changed since, and that a loader cannot restore by itself."""
    if isinstance(order, BucketOrder) and order.buckets.has_rounded:
        raise DataError(
            "The state was saved when LengthBuckets rounded lengths down, and it now rounds them up. To go on with the "
            "same batches, give it np.floor(lengths)."
        )
    if _has_a_carrying_schedule(dataset):
        raise DataError(
            "The state was saved when a Schedule rounded each stage by itself. To go on with the same samples, give "
            "the Schedule inside this dataset carry_rounding=False."
        )


def _has_a_carrying_schedule(dataset: Any) -> bool:
    blends = [part for part in parts_of(dataset) if isinstance(part, Blend)]
    return any(
        (isinstance(blend, Schedule) and blend.carry_rounding) or any(map(_has_a_carrying_schedule, blend.datasets))
        for blend in blends
    )


def _images_in(dataset: Any) -> Iterator[TarImages]:
    for part in parts_of(dataset):
        if isinstance(part, TarImages):
            yield part
        for source in part.datasets if isinstance(part, Blend) else ():
            yield from _images_in(source)


def _require_equal(subject: str, saved: Settings, own: Settings) -> None:
    for name in saved | own:
        if saved.get(name) != own.get(name):
            raise DataError(
                f"The state is for another {subject}: it has {name} {saved.get(name)!r}, and this loader has "
                f"{own.get(name)!r}."
            )


def checked_position(state: Mapping[str, Any]) -> int:
    epoch, position = state.get("epoch"), state.get("position")
    if type(epoch) is not int or type(position) is not int or epoch < 0 or not 0 <= position <= 2**62:
        raise DataError(f"The loader state is damaged: epoch {epoch!r}, position {position!r}.")
    return position


def state_of(progress: Progress, run: Run, outline: dict[str, Settings]) -> dict[str, Any]:
    """`outline` is that of the loader as it was made, so that a new one has the same keys."""
    description = msgspec.json.encode(run).decode()
    return {"version": [VERSION, description], **progress.state(), **copy.deepcopy(outline)}
