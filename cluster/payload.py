"""The messages between a job and the scheduler.

A stage's function and units travel as bytes that only a worker unpickles, so the scheduler needs none of their imports.
"""

import contextlib
import os
import pickle
import traceback
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar

import cloudpickle

from shardmill.base.errors import ShardmillError
from shardmill.base.heartbeat import say
from shardmill.base.retries import timeout_seconds

# What a job sends, besides a `SerializedStage`.
CANCEL, END_OF_JOB = None, "end of job"
# What the scheduler sends: a unit's number with its pickled result, or a notice for the user.
Event = tuple[int, bytes] | str
KEEPALIVE = ""  # an empty notice, which shows that the scheduler still hears from Ray
_BLOCK_ITEMS = 256
T = TypeVar("T")


class CompressedList(Sequence[T]):
    """A list that is read nearly in order. A stage's units are so alike that they take a tenth of the memory in it."""

    def __init__(self, items: Iterable[T]) -> None:
        self._blocks, self._length, remaining = list[bytes](), 0, iter(items)
        while block := list(islice(remaining, _BLOCK_ITEMS)):
            self._blocks.append(zlib.compress(pickle.dumps(block), level=1))
            self._length += len(block)
        self._open: tuple[int, list[T]] = -1, []

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        number, place = divmod(range(self._length)[index], _BLOCK_ITEMS)
        if self._open[0] != number:
            self._open = number, pickle.loads(zlib.decompress(self._blocks[number]))
        return self._open[1][place]


@dataclass
class SerializedStage:
    """A request to run one function on some units."""

    job_id: str
    work: bytes
    units: Sequence[bytes]
    names: Sequence[str]  # of the units, for messages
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
        pickled_units, names = CompressedList(map(pickle.dumps, units)), CompressedList(map(str, units))
        return cls(job_id, pickled, pickled_units, names, gpu, timeout_seconds(), import_path)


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
