"""`megatron`: raw ids in `.bin`; sequences' lengths and offsets, and documents' edges, in `.idx`."""

import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from shardmill.base.arrays import Array, offsets_of, ranges
from shardmill.base.errors import DataError
from shardmill.formats.table.column import Segment
from shardmill.storage.files import Source

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, sequences, documents + 1
_TYPES = {1: "|u1", 2: "|i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_CODES = {dtype: code for code, dtype in _TYPES.items()}
_BLOCK = 1 << 19


def id_type(id_limit: int) -> str:
    return "<u2" if id_limit < 65500 else "<i4"


def index_blocks(documents: int, dtype: str, length_blocks: Callable[[], Iterator[Array]]) -> Iterator[bytes | Array]:
    """An `.idx` with one sequence for each document."""
    yield _HEADER.pack(_MAGIC, 1, _CODES[dtype], documents, documents + 1)
    for lengths in length_blocks():
        if lengths.max() >= 2**31:
            raise DataError(f"A document has {lengths.max():,} tokens, and megatron holds fewer than 2**31.")
        yield lengths.astype("<i4")
    start = 0
    for lengths in length_blocks():
        edges = start + offsets_of(lengths)
        yield (edges[:-1] * np.dtype(dtype).itemsize).astype("<i8")
        start = edges[-1]
    for low, high in ranges(0, documents + 1, _BLOCK):
        yield np.arange(low, high, dtype="<i8")


@dataclass
class Indexed:
    ids: Segment
    offsets: Segment  # of each sequence, in bytes
    edges: Segment  # of the documents, in sequences

    @property
    def documents(self) -> int:
        return self.offsets.count - 1

    def token_offsets(self, start: int, stop: int) -> Array:
        """Where documents `start` to `stop`, inclusive, begin among the ids."""
        sequences = self.offsets.read(start, stop + 1)
        inner = sequences < self.offsets.count
        edges = np.full(len(sequences), self.ids.count)
        if inner.any():
            edges[inner] = self.offsets.take(sequences[inner]) // self.ids.dtype.itemsize
        return edges


def open_pair(index: Source, data: Source) -> Indexed:
    head = index.read(0, min(index.size, _HEADER.size))
    if len(head) < _HEADER.size or not head.startswith(_MAGIC):
        raise DataError(f"{index.url} is no Megatron index: it does not begin with MMIDIDX.")
    _, version, code, sequences, edge_count = _HEADER.unpack(head)
    if version != 1 or code not in _TYPES:
        raise DataError(
            f"{index.url} has version {version} and dtype code {code}; only version 1 with integer ids is known."
        )
    if (expected := _HEADER.size + 12 * sequences + 8 * edge_count) != index.size or not edge_count:
        raise DataError(
            f"{index.url} has {index.size:,} bytes, and its header calls for {expected:,}: it is cut or damaged."
        )
    lengths = Segment(index, "<i4", _HEADER.size, sequences, mapped=False)
    offsets = Segment(index, "<i8", _HEADER.size + 4 * sequences, sequences, mapped=False)
    edges = Segment(index, "<i8", _HEADER.size + 12 * sequences, edge_count, mapped=False)
    width = np.dtype(_TYPES[code]).itemsize
    end = _end_of_sequences(lengths, offsets, width)
    if end != data.size:
        raise DataError(f"{data.url} has {data.size:,} bytes, and {index.url} calls for {end:,}: it is cut or damaged.")
    _check_documents(edges, sequences)
    return Indexed(Segment(data, _TYPES[code], 0, end // width), offsets, edges)


def _end_of_sequences(lengths: Segment, offsets: Segment, width: int) -> int:
    """In bytes. Each must begin where the one before it ends."""
    end = 0
    for low, high in ranges(0, lengths.count, _BLOCK):
        bounds = end + offsets_of(lengths.read(low, high)) * width
        if (np.diff(bounds) < 0).any() or (bounds[:-1] != offsets.read(low, high)).any():
            raise DataError(
                f"{offsets.source.url} is damaged: its sequences' offsets do not follow from their lengths."
            )
        end = int(bounds[-1])
    return end


def _check_documents(edges: Segment, sequences: int) -> None:
    documents = edges.count - 1
    in_order = all((np.diff(edges.read(low, high + 1)) >= 0).all() for low, high in ranges(0, documents, _BLOCK))
    first, last = edges.read(0, 1)[0], edges.read(documents, documents + 1)[0]
    if not in_order or first != 0 or last != sequences:
        raise DataError(f"{edges.source.url} is damaged: its documents do not run from the first sequence to the last.")
