"""Telling a stuck unit from a slow one, by what its worker reports.

A unit is alive while heartbeats come. One long step without a beat, such as loading a model, counts too if it uses the
processor, but not for ever, since an endless loop looks the same.
"""

from dataclasses import dataclass

import msgspec

_BUSY = 0.05  # of a core; an idle Ray worker's own threads use less
_BUSY_PATIENCES = 15


class Report(msgspec.Struct, frozen=True):
    attempt: int
    node: str
    host: str
    pid: int
    born: float  # tells the worker from a later process with its id
    time: float
    cpu_seconds: float
    beats: int
    last_said: str


@dataclass
class Watch:
    """One attempt at a unit."""

    unit: int
    attempt: int
    report: Report | None = None  # until it has started
    queued_seconds: float = 0
    overtaken_seconds: float = 0  # queued while later attempts have started
    _idle_seconds: float = 0
    _beatless_seconds: float = 0

    def update(self, report: Report | None, seconds: float, latest_started: int) -> None:
        """`seconds` have passed since the last update."""
        earlier, self.report = self.report, report or self.report
        if self.report is None:
            self.queued_seconds += seconds
            if latest_started > self.attempt:
                self.overtaken_seconds += seconds
        elif earlier is None or self.report.beats != earlier.beats:
            self._idle_seconds = self._beatless_seconds = 0
        else:
            is_busy = self.report.cpu_seconds - earlier.cpu_seconds > _BUSY * (self.report.time - earlier.time)
            self._idle_seconds = 0 if is_busy else self._idle_seconds + seconds
            self._beatless_seconds += seconds

    def stalled_for(self, patience: float) -> float | None:
        """The seconds without progress, once they are too many."""
        if self._idle_seconds >= patience or self._beatless_seconds >= _BUSY_PATIENCES * patience:
            return self._beatless_seconds
        return None
