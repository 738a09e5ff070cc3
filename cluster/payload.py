"""The messages between a job and the scheduler.

A stage's function and units travel as bytes that only a worker unpickles, so the scheduler needs none of their imports.
"""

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

# What a job sends, besides a `SerializedStage`.
CANCEL, END_OF_JOB = None, "end of job"
# What the scheduler sends: a unit's number with its pickled result, or a notice for the user.
Event = tuple[int, bytes] | str
KEEPALIVE = ""  # an empty notice, which shows that the scheduler still hears from Ray


@dataclass
class SerializedStage:
    """A request to run one function on some units."""

    job_id: str
    work: bytes
    units: list[bytes]
    names: list[str]  # of the units, for messages
    gpu: bool
    timeout: float
    import_path: list[str]  # folders to put first in the workers' `sys.path`

    @classmethod
    def of(
        cls, job_id: str, work: Callable[[Any], Any], units: Sequence[Any], gpu: bool, import_path: list[str]
    ) -> "SerializedStage":
        try:
            pickled = cloudpickle.dumps(work)
        except (pickle.PicklingError, TypeError) as error:
            raise ShardmillError(f"The job cannot be sent to Ray's workers: {error}. Try --workers 0.") from None
        names = [str(unit) for unit in units]
        return cls(job_id, pickled, list(map(pickle.dumps, units)), names, gpu, timeout_seconds(), import_path)


@dataclass(frozen=True)
class Raised:
    """An exception that no retry would avoid. A worker returns it in place of a result, and the driver raises it."""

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
    """Give each unit's number and result. Notices are printed, and a unit's exception is raised."""
    for event in events:
        if isinstance(event, tuple):
            if isinstance(result := pickle.loads(event[1]), Raised):
                raise result.error()
            yield event[0], result
        elif event != KEEPALIVE:
            say(event)


def use_one_core() -> None:
    """Keep the tokenizers to the one core that Ray gives a task. Each would start a thread for every core."""
    os.environ.update(RAYON_NUM_THREADS="1", FASTOKENS_BPE_THREADS="1", TOKENIZERS_PARALLELISM="false")
