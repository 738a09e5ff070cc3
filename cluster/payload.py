"""Work and units travel as bytes that only the worker opens, so Ray's processes need none of their imports."""

import os
import pickle
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import cloudpickle

from shardmill.formats.errors import ShardmillError
from shardmill.formats.waiting import patience, say

# What a scheduler gives: a unit's number with its pickled result, or something to tell the user.
Event = tuple[int, bytes] | str
ALIVE = ""  # there is nothing to tell, but the scheduler still hears from Ray


@dataclass
class WorkOrder:
    work: bytes
    units: list[bytes]
    names: list[str]
    gpu: bool
    patience: float

    @classmethod
    def pack(cls, work: Callable[[Any], Any], units: Sequence[Any], gpu: bool) -> "WorkOrder":
        try:
            packed = cloudpickle.dumps(work)
        except (pickle.PicklingError, TypeError) as error:
            raise ShardmillError(f"The job cannot be sent to Ray's workers: {error}. Try --workers 0.") from None
        return cls(packed, [pickle.dumps(unit) for unit in units], [str(unit) for unit in units], gpu, patience())


def results_among(events: Iterator[Event]) -> Generator[tuple[int, Any]]:
    for event in events:
        if isinstance(event, tuple):
            yield event[0], pickle.loads(event[1])
        elif event != ALIVE:
            say(event)


def use_one_core() -> None:
    """Ray gives each task one core. The tokenizers would each start a thread for every core of the machine."""
    os.environ.update(RAYON_NUM_THREADS="1", FASTOKENS_BPE_THREADS="1", TOKENIZERS_PARALLELISM="false")
