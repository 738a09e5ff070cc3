"""Waiting for a Ray that may never answer. Its own calls have no time limit, so they are made on another thread."""

import concurrent.futures
from collections.abc import Callable
from typing import TypeVar

from shardmill.base.errors import NoAnswer
from shardmill.base.heartbeat import say
from shardmill.base.retries import timeout_seconds
from shardmill.base.threads import Background

T = TypeVar("T")
PATIENCES = 5


def await_answer(who: str, comes_within: Callable[[float], bool]) -> None:
    half, limit = timeout_seconds() / 2, PATIENCES * timeout_seconds()
    for halves in range(1, 2 * PATIENCES + 1):
        if comes_within(half):
            return
        if halves % 2:
            say(f"{who} has not answered for {halves * half:,.0f} s. Waiting for up to {limit:,.0f} s.")
    raise NoAnswer(f"{who} has not answered for {limit:,.0f} s.")


def answer_of(who: str, call: Callable[[], T]) -> T:
    future = Background().submit(call)
    await_answer(who, lambda seconds: bool(concurrent.futures.wait([future], seconds).done))
    return future.result()
