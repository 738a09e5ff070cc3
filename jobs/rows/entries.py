"""What the ledger counts in one batch.

A batch has *rows*. Those that parse are *items*, and each item is encoded as one *output* or several. An *entry* is an
output, or a row that did not parse. So every entry is stored or dropped for a reason, and the ledger balances even
where one chat gives many examples.
"""

import dataclasses
from dataclasses import dataclass

import numpy as np

from shardmill.base.arrays import Array
from shardmill.jobs.inputs.rows import Rejected
from shardmill.jobs.rows.recipe import Encoded, Parsed


@dataclass(frozen=True)
class Entries:
    """A batch's entries, in order, and how its rows, items and outputs map to them."""

    count: int
    rows: Array  # of each entry
    rejected: dict[int, Rejected]  # by entry, in order
    outputs: Array  # each output's entry
    items: Array  # of each output
    lengths: Array  # of each output
    is_stored: Array  # for each output

    @classmethod
    def of(cls, row_count: int, parsed: Parsed, encoded: Encoded) -> "Entries":
        items = np.arange(len(parsed.items)) if encoded.items is None else encoded.items
        is_item = np.ones(row_count, bool)
        is_item[list(parsed.rejected)] = False
        entries_of_row = np.ones(row_count, np.int64)
        entries_of_row[is_item] = np.bincount(items, minlength=len(parsed.items))
        rows = np.repeat(np.arange(row_count), entries_of_row)
        outputs, unparsed = np.flatnonzero(is_item[rows]), np.flatnonzero(~is_item[rows])

        rejected = {entry: parsed.rejected[int(rows[entry])] for entry in unparsed.tolist()}
        rejected |= {int(outputs[output]): why for output, why in encoded.rejected.items()}
        is_stored = np.ones(len(outputs), bool)
        is_stored[list(encoded.rejected)] = False
        return cls(len(rows), rows, dict(sorted(rejected.items())), outputs, items, encoded.columns["ends"], is_stored)

    def first(self, count: int) -> "Entries":
        """The same batch, cut off after `count` entries."""
        rejected = {entry: why for entry, why in self.rejected.items() if entry < count}
        return dataclasses.replace(
            self, count=count, rejected=rejected, is_stored=self.is_stored & (self.outputs < count)
        )

    @property
    def item_count(self) -> int:
        """How many items have an entry."""
        outputs = int(self.outputs.searchsorted(self.count))
        return int(self.items[outputs - 1]) + 1 if outputs else 0
