"""Progress on standard error: a bar on a terminal, plain lines in a log."""

import sys
import time
from typing import Self

from tqdm import tqdm

_SECONDS_BETWEEN_LINES = 10


class Progress:
    def __init__(self, label: str, total_bytes: int, done_bytes: int = 0, quiet: bool = False) -> None:
        self._label, self._total, self._initial, self._done = label, total_bytes, done_bytes, done_bytes
        self._lines = not quiet and not sys.stderr.isatty()
        self._started = self._last_line = time.monotonic()
        self._bar = None
        if not quiet and not self._lines:
            self._bar = tqdm(desc=label, total=total_bytes, initial=done_bytes, unit="B", unit_scale=True, leave=False)

    def __enter__(self) -> Self:
        self._write_line()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
        self._write_line()

    def advance(self, size: int) -> None:
        self._done += size
        if self._bar is not None:
            self._bar.update(size)
        elif time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._write_line()

    def _write_line(self) -> None:
        if not self._lines:
            return
        self._last_line = time.monotonic()
        line = f"{self._label}: {self._done / 1e6:,.1f} of {self._total / 1e6:,.1f} MB"
        if self._done > self._initial:
            rate = (self._done - self._initial) / (self._last_line - self._started)
            line += f", {rate / 1e6:,.1f} MB/s, {tqdm.format_interval((self._total - self._done) / rate)} left"
        print(line, file=sys.stderr, flush=True)
