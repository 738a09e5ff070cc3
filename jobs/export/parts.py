"""An export's files, as work to be done."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import BinaryIO

import numpy as np

from shardmill.base.arrays import Array
from shardmill.base.heartbeat import heartbeat
from shardmill.jobs.frame.build import Build

DATASET_CARD = ".huggingface.yaml"  # hidden, so that readers of a whole folder of Parquet files pass over it
Blocks = Iterable[bytes | Array]


@dataclass(frozen=True)
class Piece:
    """Some bytes of a long file."""

    name: str
    offset: int
    size: int
    blocks: Callable[[], Blocks]

    def write(self, file: BinaryIO) -> None:
        write_blocks(self.blocks, file)

    def __str__(self) -> str:
        return f"{self.name} (bytes {self.offset:,} to {self.offset + self.size:,})"


@dataclass(frozen=True)
class Part:
    """One file of an export."""

    name: str
    size: int  # an estimate will do, unless it can be cut
    write: Callable[[BinaryIO], None]
    hashed: bool = False
    cut: Callable[[int], list[Piece]] | None = None  # into pieces of about so many bytes

    def __str__(self) -> str:
        return self.name


@dataclass
class Layout:
    parts: list[Part]
    sharded: bool = False  # whether its splits are cut into several files
    # From the parts' hashes to the small files that are written last.
    describe: Callable[[dict[str, str]], dict[str, bytes]] = field(default=lambda hashes: {})
    survey: Callable[[Build], None] | None = None  # a stage that must run before the parts can be written


def write_blocks(blocks: Callable[[], Blocks], file: BinaryIO) -> None:
    for block in blocks():
        heartbeat.beat()
        file.write(as_bytes(block))


def as_bytes(block: bytes | Array) -> bytes | memoryview:
    return block if isinstance(block, bytes) else np.ascontiguousarray(block).data
