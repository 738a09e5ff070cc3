"""The files of an export, described before any is written: their names and sizes, and the functions that fill them."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import BinaryIO

import numpy as np

from shardmill.base.arrays import Array
from shardmill.base.heartbeat import heartbeat
from shardmill.jobs.frame.build import Build

Blocks = Iterable[bytes | Array]


@dataclass(frozen=True)
class FileChunk:
    """A chunk of a long file, which one unit writes while others write the rest."""

    name: str  # of the file
    offset: int  # in bytes
    size: int
    blocks: Callable[[], Blocks]

    def write(self, file: BinaryIO) -> None:
        write_blocks(self.blocks, file)

    def __str__(self) -> str:
        return f"{self.name} (bytes {self.offset:,} to {self.offset + self.size:,})"


@dataclass(frozen=True)
class OutputFile:
    """One file of an export. `write` fills it, unless it is long and `cut` lets it be written in chunks."""

    name: str
    size: int  # in bytes. An estimate will do, unless the file has a `cut`
    write: Callable[[BinaryIO], Counter[str] | None]  # it may count what the summary should tell
    hashed: bool = False  # whether the format lists its SHA-256
    cut: Callable[[int], list[FileChunk]] | None = None  # gives its chunks, of about so many bytes each

    def __str__(self) -> str:
        return self.name


@dataclass
class ExportLayout:
    """All the files of one export, as its format lays them out."""

    outputs: list[OutputFile]
    sharded: bool = False  # whether its splits are cut into several files
    needs_much_memory: bool = False  # whether writing it takes more than the driver should
    # Takes the files' SHA-256 by name, and gives the small files that describe them and are written last.
    describe: Callable[[dict[str, str]], dict[str, bytes]] = lambda hashes: {}
    survey: Callable[[Build], None] | None = None  # a stage that must run before the files can be written
    remarks: list[str] = field(default_factory=list)  # for the summary, also of a dry run
    remarks_on: Callable[[Counter[str]], list[str]] = lambda counts: []  # further ones, from what the files counted


def write_blocks(blocks: Callable[[], Blocks], file: BinaryIO) -> None:
    for block in blocks():
        heartbeat.beat()
        file.write(as_bytes(block))


def as_bytes(block: bytes | Array) -> bytes | memoryview:
    return block if isinstance(block, bytes) else np.ascontiguousarray(block).data
