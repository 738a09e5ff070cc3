"""Keeping the rows of a bank from format version 1 or 2, whose command converts all its files again.

A bank that has grown has its files in the order in which they came, which need not be the order of their names. It does
not store that order. But each file begins a shard of the vectors, so a file's first key tells its place.
"""

import contextlib

from shardmill.base.errors import DataError
from shardmill.formats.dataset.attachments import Bank
from shardmill.jobs.attach.attaching import PendingAttachment


def rows_of_first_keys(pending: PendingAttachment[Bank]) -> dict[bytes, int]:
    """The key and the row that begin each shard of such a bank. Empty for any other, and for one that is damaged."""
    stored = pending.stored
    if isinstance(stored, Bank) and not stored.options and not pending.build.mode.overwrite:
        with contextlib.suppress(DataError):
            keys = pending.dataset.read(stored.vectors).ragged("keys")
            return {keys[row].tobytes(): row for row in keys.ends.offset_list[:-1]}
    return {}
