"""Progress on standard error: a bar on a terminal, plain lines in a log. Neither stands still during a long unit."""

import sys
import threading
import time
from typing import Self

from tqdm import tqdm

from shardmill.base.retries import timeout_seconds

_BRIEF_SECONDS = 2


class Progress:
    """The progress of one stage, in bytes of input. Enter it, and call `advance` as each unit finishes."""

    def __init__(
        self, label: str, total_bytes: int, done_bytes: int = 0, quiet: bool = False, is_first: bool = True
    ) -> None:
        """A job can have dozens of stages, so a log gets only its first one and those that take a while."""
        self._label, self._quiet, self._is_first = label, quiet, is_first
        self._total = total_bytes
        self._initial = self._done = done_bytes
        self._seconds_between_lines = timeout_seconds() / 6
        self._started = self._advanced = time.monotonic()
        self._ended = threading.Event()
        self._clock = threading.Thread(target=self._keep_showing, daemon=True)
        self._bar = None
        if not quiet and sys.stderr.isatty():
            self._bar = tqdm(desc=label, total=total_bytes, initial=done_bytes, unit="B", unit_scale=True, leave=False)

    def __enter__(self) -> Self:
        if not self._quiet:
            if self._is_first:
                self._show()
            self._clock.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._quiet:
            return
        self._ended.set()
        self._clock.join()
        if self._bar is not None:
            self._bar.close()
        elif self._is_first or time.monotonic() - self._started > _BRIEF_SECONDS:
            self._show()

    def advance(self, size: int) -> None:
        self._done += size
        self._advanced = time.monotonic()
        if self._bar is not None:
            self._bar.update(size)

    def _keep_showing(self) -> None:
        while not self._ended.wait(self._seconds_between_lines if self._bar is None else 1):
            self._show()

    def _show(self) -> None:
        if self._bar is not None:
            self._bar.refresh()
            return
        now = time.monotonic()
        line = f"{self._label}: {self._done / 1e6:,.1f} of {self._total / 1e6:,.1f} MB"
        if self._done > self._initial:
            rate = (self._done - self._initial) / (now - self._started)
            line += f", {rate / 1e6:,.1f} MB/s, {tqdm.format_interval((self._total - self._done) / rate)} left"
        if now - self._advanced >= self._seconds_between_lines:
            line += f"; no unit has finished for {tqdm.format_interval(now - self._advanced)}"
        print(line, file=sys.stderr, flush=True)
