"""Work and units travel as bytes that only the worker opens, so Ray's processes need none of their imports."""

import contextlib
import os
import pickle
import traceback
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import cloudpickle

from shardmill.base.errors import ShardmillError
from shardmill.base.heartbeat import say
from shardmill.base.retries import timeout_seconds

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
        return cls(
            packed, [pickle.dumps(unit) for unit in units], [str(unit) for unit in units], gpu, timeout_seconds()
        )


@dataclass(frozen=True)
class Raised:
    """In place of a unit's result: an exception that no further attempt would avoid, for the driver to raise."""

    pickled: bytes
    traceback: str

    @classmethod
    def of(cls, error: Exception) -> "Raised":
        pickled = b""
        with contextlib.suppress(Exception):  # an exception can hold anything
            pickled = cloudpickle.dumps(error)
        return cls(pickled, f"On {os.uname().nodename}:\n{''.join(traceback.format_exception(error)).rstrip()}")

    def error(self) -> Exception:
        """The exception itself, with the worker's traceback as a note."""
        try:
            error: Exception = pickle.loads(self.pickled)
        except Exception:
            return ShardmillError(f"A unit failed. {self.traceback}")
        error.add_note(self.traceback)
        return error


def results_among(events: Iterator[Event]) -> Generator[tuple[int, Any]]:
    for event in events:
        if isinstance(event, tuple):
            if isinstance(result := pickle.loads(event[1]), Raised):
                raise result.error()
            yield event[0], result
        elif event != ALIVE:
            say(event)


def use_one_core() -> None:
    """Ray gives each task one core. The tokenizers would each start a thread for every core of the machine."""
    os.environ.update(RAYON_NUM_THREADS="1", FASTOKENS_BPE_THREADS="1", TOKENIZERS_PARALLELISM="false")
