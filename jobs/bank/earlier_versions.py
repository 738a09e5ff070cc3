"""Keeping the rows of a bank from format version 1 or 2, whose command converts all its files again.

A bank that has grown has its files in the order in which they came, which need not be the order of their names. It does
not store that order. But each file begins a shard of the vectors, so a file's first key tells its place.
"""

from shardmill.formats.dataset.attachments import Bank
from shardmill.jobs.attach.attaching import PendingAttachment


def rows_of_first_keys(pending: PendingAttachment[Bank]) -> dict[bytes, int]:
    """The key and the row that begin each shard of such a bank. Empty for any other, or if files are missing."""
    stored = pending.stored
    if not isinstance(stored, Bank) or stored.options or pending.build.options.overwrite:
        return {}
    if not pending.dataset.damage([stored.vectors]):
        keys = pending.dataset.read(stored.vectors).ragged("keys")
        return {keys[row].tobytes(): row for row in keys.ends.offset_list[:-1]}
    return {}
