"""The scheduler's side of the pipe from a job. This module imports Ray, which a job on a private Ray never does."""

import contextlib
from multiprocessing.connection import Connection

from shardmill.cluster.payload import END_OF_JOB
from shardmill.cluster.retiring import UsedWorkers
from shardmill.cluster.scheduler import Scheduler


def serve(pipe: Connection, max_in_flight: int | None, used: UsedWorkers) -> None:
    """Answer each request with its events, and then with None or an error. Returns when the other side closes."""
    with contextlib.suppress(EOFError, ConnectionError):
        pipe.send(None)  # Ray is up
        while True:
            if (request := pipe.recv()) is None:
                continue  # a cancellation, whose stage has ended by now
            ending: Exception | None = None
            try:
                if request == END_OF_JOB:
                    used.retire_if_spent()
                else:
                    with contextlib.closing(Scheduler(request, max_in_flight, used).events()) as events:
                        for event in events:
                            if pipe.poll():
                                break
                            pipe.send(event)
            except Exception as error:
                ending = error
            del request  # it can hold a tokenizer, and the next one may be hours away
            pipe.send(ending)
