"""Heartbeats, by which the scheduler tells a slow unit from a stuck one.

Long loops call `heartbeat.beat()`. In a Ray worker, a thread sends the count of beats and the last message to the
scheduler.
"""

import sys
from dataclasses import dataclass

from shardmill.base.errors import printable


@dataclass
class Heartbeat:
    """The progress of this process. Use the one instance, `heartbeat`."""

    beats: int = 0
    last_said: str = ""

    def beat(self) -> None:
        self.beats += 1


heartbeat = Heartbeat()


def say(message: str) -> None:
    """Tell the user now, even under --quiet: a job that waits in silence looks like one that hangs."""
    heartbeat.last_said = message
    erase_progress_bar = "\r\x1b[K" if sys.stderr.isatty() else ""
    print(erase_progress_bar + printable(message), file=sys.stderr, flush=True)
