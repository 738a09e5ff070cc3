"""The counts of a selection, which add up over its units."""

from functools import reduce
from operator import add

import msgspec

from shardmill.formats.rows.funnel import Removed
from shardmill.formats.table.digest import Digest
from shardmill.jobs.frame.stage import Receipt


class Totals(msgspec.Struct, kw_only=True):
    """How many rows and values some units have selected, and why they dropped the others."""

    digest: Digest = Digest()  # of the distinct rows' numbers
    copies_digest: Digest = Digest()
    rows: int = 0  # with their copies
    values: int = 0
    distinct_values: int = 0
    most_copies: int = 0
    stand_ins: int = 0
    dropped: dict[str, int] = {}
    funnel: list[Removed] = []

    @classmethod
    def of(cls, receipts: list[Receipt]) -> "Totals":
        return reduce(add, (msgspec.convert(receipt.facts, cls) for receipt in receipts)) if receipts else cls()

    @property
    def distinct_rows(self) -> int:
        return self.digest.rows

    def __add__(self, later: "Totals") -> "Totals":
        return Totals(
            digest=self.digest + later.digest,
            copies_digest=self.copies_digest + later.copies_digest,
            rows=self.rows + later.rows,
            values=self.values + later.values,
            distinct_values=self.distinct_values + later.distinct_values,
            most_copies=max(self.most_copies, later.most_copies),
            stand_ins=self.stand_ins + later.stand_ins,
            dropped={reason: count + later.dropped[reason] for reason, count in self.dropped.items()},
            funnel=list(map(add, self.funnel, later.funnel)),
        )
