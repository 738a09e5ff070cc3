"""Flipping one bit in a file of a dataset."""

import contextlib
from pathlib import Path

from shardmill.formats.dataset import Dataset
from shardmill.formats.table import HEADER_BYTES
from shardmill.storage import checksums


def flipped(data, at=HEADER_BYTES):
    """The lowest bit is the worst case: the value stays plausible, so that only a checksum can tell."""
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def replace(file, data):
    """Give a name other bytes, and leave the file's other hard links alone."""
    file.unlink()
    file.write_bytes(data)
    checksums._page_of.cache_clear()  # as in a new process


@contextlib.contextmanager
def damaged(file, at=HEADER_BYTES):
    sound = file.read_bytes()
    replace(file, flipped(sound, at))
    try:
        yield
    finally:
        replace(file, sound)


def file_of(path, column="ids", table=lambda manifest: manifest.splits["train"]):
    """A column's file in a table's first shard. The column "checksums" gives that shard's checksum file."""
    dataset = Dataset.open(path)
    reader = dataset.read(table(dataset.manifest))
    if column == "checksums":
        return Path(reader.segment(min(reader.table.columns), 0).source.checksums.file.url)
    return Path(reader.segment(column, 0).source.url)
