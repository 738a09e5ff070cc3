"""`megatron`: the pair of files that Megatron's `IndexedDataset` reads.

The `.bin` file holds the ids alone. The `.idx` file has a header and three arrays: each sequence's length, each
sequence's byte offset in the `.bin` file, and the number of each document's first sequence. A document may span
several sequences.
"""

import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from shardmill.base.arrays import Array, offsets_of, ranges
from shardmill.base.errors import DataError
from shardmill.formats.foreign.checks import require_size
from shardmill.formats.table.column import Segment
from shardmill.storage.files import Source

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, sequences, documents + 1
_TYPES = {1: "|u1", 2: "|i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_CODES = {dtype: code for code, dtype in _TYPES.items()}
_BLOCK = 1 << 19


def id_type(id_limit: int) -> str:
    """The dtype of the ids, by Megatron's own rule."""
    return "<u2" if id_limit < 65500 else "<i4"


def index_blocks(documents: int, dtype: str, length_blocks: Callable[[], Iterator[Array]]) -> Iterator[bytes | Array]:
    """The content of an `.idx` file with one sequence for each document, in blocks.

    `length_blocks` is called twice, and must give the documents' lengths each time.
    """
    yield _HEADER.pack(_MAGIC, 1, _CODES[dtype], documents, documents + 1)
    for lengths in length_blocks():
        if lengths.max() >= 2**31:
            raise DataError(f"A document has {lengths.max():,} tokens, and megatron holds fewer than 2**31.")
        yield lengths.astype("<i4")
    start = 0
    for lengths in length_blocks():
        offsets = start + offsets_of(lengths)
        yield (offsets[:-1] * np.dtype(dtype).itemsize).astype("<i8")
        start = offsets[-1]
    for low, high in ranges(0, documents + 1, _BLOCK):
        yield np.arange(low, high, dtype="<i8")


@dataclass
class Indexed:
    """A `.bin` file and its `.idx` file, opened and checked by `open_pair`."""

    ids: Segment
    byte_offsets: Segment  # of each sequence in the `.bin` file
    first_sequences: Segment  # of each document, and at the end the number of sequences

    @property
    def documents(self) -> int:
        return self.first_sequences.count - 1

    def token_offsets(self, start: int, stop: int) -> Array:
        """Where each of a range of documents starts among the ids, and where the last one stops."""
        sequences = self.first_sequences.read(start, stop + 1)
        exists = sequences < self.byte_offsets.count  # the one after the last has no offset in the file
        offsets = np.full(len(sequences), self.ids.count)
        if exists.any():
            offsets[exists] = self.byte_offsets.take(sequences[exists]) // self.ids.dtype.itemsize
        return offsets


def open_pair(index: Source, data: Source) -> Indexed:
    """Open an `.idx` file and its `.bin` file. The whole index is checked, and none of the ids is read."""
    head = index.read(0, min(index.size, _HEADER.size))
    if len(head) < _HEADER.size or not head.startswith(_MAGIC):
        raise DataError(f"{index.url} is no Megatron index: it does not begin with MMIDIDX.")
    _, version, code, sequences, boundaries = _HEADER.unpack(head)
    if version != 1 or code not in _TYPES:
        raise DataError(
            f"{index.url} has version {version} and dtype code {code}; only version 1 with integer ids is known."
        )
    require_size(index, _HEADER.size + 12 * sequences + 8 * boundaries, "its header")
    lengths = Segment(index, "<i4", _HEADER.size, sequences, mapped=False)
    offsets = Segment(index, "<i8", _HEADER.size + 4 * sequences, sequences, mapped=False)
    first_sequences = Segment(index, "<i8", _HEADER.size + 12 * sequences, boundaries, mapped=False)
    width = np.dtype(_TYPES[code]).itemsize
    require_size(data, _end_of_sequences(lengths, offsets, width), index.url)
    if not _rises_from_0_to(first_sequences, sequences):
        raise DataError(f"{index.url} is damaged: its documents do not run from the first sequence to the last.")
    return Indexed(Segment(data, _TYPES[code], 0, data.size // width), offsets, first_sequences)


def _end_of_sequences(lengths: Segment, offsets: Segment, width: int) -> int:
    """The byte at which the last sequence ends. Raises unless each begins where the one before it ends."""
    end = 0
    for low, high in ranges(0, lengths.count, _BLOCK):
        bounds = end + offsets_of(lengths.read(low, high)) * width
        if (np.diff(bounds) < 0).any() or (bounds[:-1] != offsets.read(low, high)).any():
            raise DataError(
                f"{offsets.source.url} is damaged: its sequences' offsets do not follow from their lengths."
            )
        end = int(bounds[-1])
    return end


def _rises_from_0_to(values: Segment, highest: int) -> bool:
    last = values.count - 1
    if last < 0 or values.read(0, 1)[0] != 0 or values.read(last, last + 1)[0] != highest:
        return False
    return all((np.diff(values.read(low, high + 1)) >= 0).all() for low, high in ranges(0, last, _BLOCK))
