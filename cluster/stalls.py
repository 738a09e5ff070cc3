"""Telling a stuck unit from a slow one, by what its worker reports.

A unit is alive while heartbeats come. One long step without a beat, such as loading a model, counts too if it uses the
processor, but not for ever, since an endless loop looks the same.
"""

from dataclasses import dataclass

import msgspec

_BUSY = 0.05  # of a core; an idle Ray worker's own threads use less
_TIMEOUTS_WHILE_BUSY = 15


class WorkerReport(msgspec.Struct, frozen=True):
    """What a worker last told the scheduler of itself, and of its attempt at a unit."""

    attempt: int
    node: str
    host: str
    pid: int
    start_time: float  # of the process, which tells the worker from a later process with its id
    time: float
    cpu_seconds: float
    beats: int
    last_said: str
    is_spent: bool = False  # whether it holds more than a later job should find


@dataclass
class Attempt:
    """One task that runs a unit, as the scheduler follows it."""

    unit: int
    number: int  # tasks are numbered in the order of their submission
    report: WorkerReport | None = None  # until it has started
    queued_seconds: float = 0
    overtaken_seconds: float = 0  # queued while later attempts have started
    _idle_seconds: float = 0
    _seconds_since_beat: float = 0

    def update(self, report: WorkerReport | None, seconds: float, latest_started: int) -> None:
        """Take in the latest report, if there is one. `seconds` have passed since the last update."""
        earlier, self.report = self.report, report or self.report
        if self.report is None:
            self.queued_seconds += seconds
            if latest_started > self.number:
                self.overtaken_seconds += seconds
        elif earlier is None or self.report.beats != earlier.beats:
            self._idle_seconds = self._seconds_since_beat = 0
        else:
            is_busy = self.report.cpu_seconds - earlier.cpu_seconds > _BUSY * (self.report.time - earlier.time)
            self._idle_seconds = 0 if is_busy else self._idle_seconds + seconds
            self._seconds_since_beat += seconds

    def stalled_for(self, timeout: float) -> float | None:
        """The seconds without progress if they are too many, and otherwise None."""
        if self._idle_seconds >= timeout or self._seconds_since_beat >= _TIMEOUTS_WHILE_BUSY * timeout:
            return self._seconds_since_beat
        return None
