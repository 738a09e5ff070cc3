"""Counts of noteworthy rows, which units send in their receipts for the driver to add up and report."""

from collections.abc import Iterable

import msgspec
import numpy as np

from shardmill.base.arrays import Array
from shardmill.jobs.frame.stage import Receipt

_SHOWN = 3


class Finding(msgspec.Struct, frozen=True):
    """A count of rows, with the lowest few of their numbers as examples for a message. `+` combines two."""

    count: int = 0
    first_rows: list[int] = []

    @classmethod
    def of(cls, rows: Array) -> "Finding":
        lowest = np.partition(rows, _SHOWN)[:_SHOWN] if len(rows) > _SHOWN else rows
        return cls(len(rows), sorted(lowest.tolist()))

    @classmethod
    def among(cls, receipts: Iterable[Receipt], name: str) -> "Finding":
        """The sum of what each receipt holds under this name."""
        return sum((msgspec.convert(receipt.facts[name], cls) for receipt in receipts), cls())

    def __add__(self, other: "Finding") -> "Finding":
        return Finding(self.count + other.count, sorted(self.first_rows + other.first_rows)[:_SHOWN])

    def __bool__(self) -> bool:
        return self.count > 0
