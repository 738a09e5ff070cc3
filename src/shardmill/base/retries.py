"""Retries with exponential backoff, for the failures of a machine, a network or a server.

Every time limit and every pause is a multiple of one timeout, so that users of slow machines have one thing to raise.
"""

import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from shardmill.base.errors import MachineError, ShardmillError, UsageError
from shardmill.base.faults import TOO_MANY_REQUESTS, Fault, explain, http_status, machine_fault, seconds_asked
from shardmill.base.heartbeat import heartbeat, say

T = TypeVar("T")
TIMEOUT_VARIABLE = "SHARDMILL_PATIENCE"
MAX_FAILURES = 4
_RATE_LIMIT_TIMEOUTS = 60


def timeout_seconds() -> float:
    """Seconds without a sign of life, after which something is taken to be stuck."""
    given = os.environ.get(TIMEOUT_VARIABLE) or "60"
    try:
        seconds = float(given)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise UsageError(f"{TIMEOUT_VARIABLE} must be a positive number of seconds, not {given!r}.")
    return seconds


def pause(seconds: float) -> None:
    """Sleep on purpose, which is no stall."""
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        heartbeat.beat()
        time.sleep(min(left, timeout_seconds() / 12))


@dataclass(frozen=True)
class RetryableFailure:
    """Why an attempt failed, where another may not."""

    cause: str
    seconds_asked: float | None = None  # by a server that limits our rate

    @classmethod
    def of(cls, error: BaseException) -> "RetryableFailure":
        asked = seconds_asked(error)
        if asked is None and http_status(error) == TOO_MANY_REQUESTS:
            asked = timeout_seconds() / 2
        return cls(explain(error), asked)


@dataclass
class Backoff:
    """The attempts at one thing. Being asked to wait is no failure, but that has an end too."""

    what: str
    failures: int = 0
    seconds_held: float = 0

    def after(self, failure: RetryableFailure) -> float:
        """The seconds before the next attempt. Raises if there is to be none."""
        if failure.seconds_asked is None:
            self.failures += 1
            if self.failures >= MAX_FAILURES:
                raise MachineError(f"{self.what} failed {self.failures} times. The last time: {failure.cause}")
            return timeout_seconds() / 60 * 4.0 ** (self.failures - 1)
        seconds = failure.seconds_asked + timeout_seconds() / 60  # servers round down
        self.seconds_held += seconds
        if self.seconds_held > _RATE_LIMIT_TIMEOUTS * timeout_seconds():
            raise MachineError(
                f"{self.what} is held up by a rate limit for {self.seconds_held:,.0f} s: {failure.cause}"
            )
        return seconds

    def announcement(self, failure: RetryableFailure, seconds: float) -> str:
        if failure.seconds_asked is not None:
            return f"{self.what} met a rate limit. Waiting {seconds:,.0f} s, as the server asks."
        return f"{self.what} failed: {failure.cause}. Trying again in {seconds:,.0f} s."


def with_retries(what: str, call: Callable[[], T]) -> T:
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
            failure = RetryableFailure.of(error)
        seconds = backoff.after(failure)
        say(backoff.announcement(failure, seconds))
        pause(seconds)


def lasting_failure(what: str, error: BaseException) -> MachineError:
    advice = ""
    if isinstance(error, ImportError):
        advice = "\nInstall the package there. On a cluster, see --runtime-env."
    failure = MachineError(f"{what} failed on {os.uname().nodename}: {explain(error)}{advice}")
    failure.errno = getattr(error, "errno", None)
    return failure
