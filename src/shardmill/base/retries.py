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
from shardmill.base.faults import TOO_MANY_REQUESTS, Fault, explain, http_status, machine_fault, retry_after_seconds
from shardmill.base.heartbeat import heartbeat, say

T = TypeVar("T")
TIMEOUT_VARIABLE = "SHARDMILL_PATIENCE"
MAX_FAILURES = 4
_RATE_LIMIT_TIMEOUTS = 60  # the longest total wait for a rate limit, in timeouts


def timeout_seconds() -> float:
    """The timeout: the seconds without a heartbeat or an answer after which something counts as stuck."""
    given = os.environ.get(TIMEOUT_VARIABLE) or "60"
    try:
        seconds = float(given)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise UsageError(f"{TIMEOUT_VARIABLE} must be a positive number of seconds, not {given!r}.")
    return seconds


def pause(seconds: float) -> None:
    """Sleep and keep the heartbeat going, so that the scheduler does not take the wait for a stall."""
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        heartbeat.beat()
        time.sleep(min(left, timeout_seconds() / 12))


@dataclass(frozen=True)
class RetryableFailure:
    """A failed attempt that is worth a retry, as plain data that a worker can send to the scheduler."""

    cause: str
    retry_after: float | None = None  # the seconds to wait, if the failure is a rate limit
    ends_job_as: type[MachineError] = MachineError  # what to raise if no retry helps

    @classmethod
    def of(cls, error: BaseException) -> "RetryableFailure":
        asked = retry_after_seconds(error)
        if asked is None and http_status(error) == TOO_MANY_REQUESTS:
            asked = timeout_seconds() / 2
        return cls(explain(error), asked, _error_class_for(error))


@dataclass
class Backoff:
    """The retry schedule of one operation. After each failure, call `after` and wait as long as it says.

    A rate limit does not count towards `MAX_FAILURES`, but the total wait for it is bounded too.
    """

    what: str  # the operation, as the subject of a sentence
    failures: int = 0
    waited: float = 0  # seconds, for rate limits

    def after(self, failure: RetryableFailure) -> float:
        """Record a failure, and give the seconds before the next attempt. Raises when it is time to give up."""
        if failure.retry_after is None:
            self.failures += 1
            if self.failures >= MAX_FAILURES:
                raise failure.ends_job_as(f"{self.what} failed {self.failures} times. The last time: {failure.cause}")
            return timeout_seconds() / 60 * 4.0 ** (self.failures - 1)
        seconds = failure.retry_after + timeout_seconds() / 60  # servers round down
        self.waited += seconds
        if self.waited > _RATE_LIMIT_TIMEOUTS * timeout_seconds():
            raise MachineError(f"{self.what} is held up by a rate limit for {self.waited:,.0f} s: {failure.cause}")
        return seconds

    def announcement(self, failure: RetryableFailure, seconds: float) -> str:
        """The message that tells the user of a failure and of the wait that follows it."""
        if failure.retry_after is not None:
            return f"{self.what} met a rate limit. Waiting {seconds:,.0f} s, as the server asks."
        return f"{self.what} failed: {failure.cause}. Trying again in {seconds:,.0f} s."


def with_retries(what: str, call: Callable[[], T]) -> T:
    """Call a function, and retry it after each transient fault of the machine. Other errors are not retried."""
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
            if fault is Fault.PERMANENT:
                raise permanent_failure(what, error) from error
            failure = RetryableFailure.of(error)
        seconds = backoff.after(failure)
        say(backoff.announcement(failure, seconds))
        pause(seconds)


def permanent_failure(what: str, error: BaseException) -> MachineError:
    """The error for a fault that no retry can mend. It names this machine, and keeps the errno."""
    advice = ""
    if isinstance(error, ImportError):
        advice = "\nInstall the package there. On a cluster, see --runtime-env."
    elif http_status(error) in (401, 403):
        advice = "\nCheck the credentials on that machine, and what they may access."
    failure = _error_class_for(error)(f"{what} failed on {os.uname().nodename}: {explain(error)}{advice}")
    failure.errno = getattr(error, "errno", None)
    return failure


def _error_class_for(error: BaseException) -> type[MachineError]:
    """The class that a fault ends a job with. Code on its way up may have set a subclass as `ends_job_as`."""
    return getattr(error, "ends_job_as", MachineError)
