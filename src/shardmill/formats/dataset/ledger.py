"""The ledger, which accounts for every row of a job's inputs."""

from collections import Counter

import msgspec

from shardmill.base.errors import DataError
from shardmill.formats.table import Count

UNREAD_ENDING = ", which nothing reads"
_MOST_NOTES, _OTHER_NOTES = 200, "with further keys or fields that nothing reads"


class Ledger(msgspec.Struct):
    """Row counts that must balance: each row read was written, or dropped for a reason. Notes count doubtful rows."""

    read: Count = 0
    written: Count = 0
    dropped: dict[str, Count] = {}
    notes: dict[str, Count] = {}

    def __add__(self, other: "Ledger") -> "Ledger":
        def added(first: dict[str, int], second: dict[str, int]) -> dict[str, int]:
            return dict(sorted((Counter(first) + Counter(second)).items())) if second else first

        dropped, notes = added(self.dropped, other.dropped), added(self.notes, other.notes)
        if len(notes) > _MOST_NOTES:  # some are named after users' keys, of which there can be any number
            rare = [name for name in list(notes)[_MOST_NOTES:] if name.endswith(UNREAD_ENDING)]
            rest = {_OTHER_NOTES: sum(notes[name] for name in rare)}
            notes = added({name: count for name, count in notes.items() if name not in rare}, rest)
        return Ledger(self.read + other.read, self.written + other.written, dropped, notes)

    def check(self, stored: int) -> None:
        """Raise unless the ledger balances, and the shards hold as many rows as it says were written."""
        dropped = sum(self.dropped.values())
        if self.read != self.written + dropped or self.written != stored:
            raise DataError(
                f"The ledger does not balance: {self.read:,} rows read, {self.written:,} written, "
                f"{dropped:,} dropped, and {stored:,} in the shards."
            )
