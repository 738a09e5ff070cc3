"""Timeouts for a Ray that may never answer. Ray's own calls have none, so they are made on another thread."""

import concurrent.futures
from collections.abc import Callable
from typing import TypeVar

from shardmill.base.errors import NoAnswer
from shardmill.base.heartbeat import say
from shardmill.base.retries import timeout_seconds
from shardmill.base.threads import Background

T = TypeVar("T")
_TIMEOUTS_UNTIL_GIVING_UP = 5


def wait_with_timeout(server: str, poll: Callable[[float], bool]) -> None:
    """Call `poll(seconds)` until it is true. Tells the user of a long wait, and in the end raises `NoAnswer`."""
    half, limit = timeout_seconds() / 2, _TIMEOUTS_UNTIL_GIVING_UP * timeout_seconds()
    for halves in range(1, 2 * _TIMEOUTS_UNTIL_GIVING_UP + 1):
        if poll(half):
            return
        if halves % 2:
            say(f"{server} has not answered for {halves * half:,.0f} s. Waiting for up to {limit:,.0f} s.")
    raise NoAnswer(f"{server} has not answered for {limit:,.0f} s.")


def call_with_timeout(server: str, call: Callable[[], T]) -> T:
    future = Background().submit(call)
    wait_with_timeout(server, lambda seconds: bool(concurrent.futures.wait([future], seconds).done))
    return future.result()
