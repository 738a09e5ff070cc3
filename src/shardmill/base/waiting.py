"""Waiting that has an end and a voice.

Every time limit is a multiple of one number, the patience, so that users of slow machines have one thing to raise.
Work shows that it is alive by `pulse.beat()`. In a Ray worker, a thread sends the pulse to the scheduler.
"""

import math
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from shardmill.base.errors import MachineError, ShardmillError, UsageError, printable
from shardmill.base.faults import TOO_MANY_REQUESTS, Fault, explain, http_status, machine_fault, seconds_asked

T = TypeVar("T")
PATIENCE = "SHARDMILL_PATIENCE"
MAX_FAILURES = 4
_RATE_LIMIT_PATIENCES = 60


def patience() -> float:
    """Seconds without a sign of life, after which something is taken to be stuck."""
    given = os.environ.get(PATIENCE) or "60"
    try:
        seconds = float(given)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise UsageError(f"{PATIENCE} must be a positive number of seconds, not {given!r}.")
    return seconds


@dataclass
class Pulse:
    beats: int = 0
    last_said: str = ""

    def beat(self) -> None:
        self.beats += 1


pulse = Pulse()


def say(message: str) -> None:
    """Tell the user now, even under --quiet: a job that waits in silence looks like one that hangs."""
    pulse.last_said = message
    over_the_bar = "\r\x1b[K" if sys.stderr.isatty() else ""
    print(over_the_bar + printable(message), file=sys.stderr, flush=True)


def pause(seconds: float) -> None:
    """Sleep on purpose, which is no stall."""
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        pulse.beat()
        time.sleep(min(left, patience() / 12))


@dataclass(frozen=True)
class Setback:
    """Why an attempt failed, where another may not."""

    cause: str
    seconds_asked: float | None = None  # by a server that limits our rate

    @classmethod
    def of(cls, error: BaseException) -> "Setback":
        asked = seconds_asked(error)
        if asked is None and http_status(error) == TOO_MANY_REQUESTS:
            asked = patience() / 2
        return cls(explain(error), asked)


@dataclass
class Backoff:
    """The attempts at one thing. Being asked to wait is no failure, but that has an end too."""

    what: str
    failures: int = 0
    seconds_held: float = 0

    def after(self, setback: Setback) -> float:
        """The seconds before the next attempt. Raises if there is to be none."""
        if setback.seconds_asked is None:
            self.failures += 1
            if self.failures >= MAX_FAILURES:
                raise MachineError(f"{self.what} failed {self.failures} times. The last time: {setback.cause}")
            return patience() / 60 * 4.0 ** (self.failures - 1)
        seconds = setback.seconds_asked + patience() / 60  # servers round down
        self.seconds_held += seconds
        if self.seconds_held > _RATE_LIMIT_PATIENCES * patience():
            raise MachineError(
                f"{self.what} is held up by a rate limit for {self.seconds_held:,.0f} s: {setback.cause}"
            )
        return seconds

    def announcement(self, setback: Setback, seconds: float) -> str:
        if setback.seconds_asked is not None:
            return f"{self.what} met a rate limit. Waiting {seconds:,.0f} s, as the server asks."
        return f"{self.what} failed: {setback.cause}. Trying again in {seconds:,.0f} s."


def patiently(what: str, call: Callable[[], T]) -> T:
    """Call again after each passing fault of the machine. Errors that are not the machine's go through as they are."""
    backoff = Backoff(what)
    while True:
        try:
            return call()
        except ShardmillError:
            raise
        except Exception as error:
            fault = machine_fault(error)
            if fault is None:
                raise
            if fault is Fault.LASTING:
                raise lasting_failure(what, error) from error
            setback = Setback.of(error)
        seconds = backoff.after(setback)
        say(backoff.announcement(setback, seconds))
        pause(seconds)


def lasting_failure(what: str, error: BaseException) -> MachineError:
    advice = ""
    if isinstance(error, ImportError):
        advice = "\nInstall the package there. On a cluster, see --runtime-env."
    failure = MachineError(f"{what} failed on {os.uname().nodename}: {explain(error)}{advice}")
    failure.errno = getattr(error, "errno", None)
    return failure
