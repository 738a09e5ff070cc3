"""`freqtok`: FREQTOK1 files, which have a 32-byte header and then all the ids of one split."""

import struct

from shardmill.base.errors import DataError
from shardmill.formats.table.column import Segment
from shardmill.storage.files import Source

_MAGIC = b"FREQTOK1"
_HEADER = struct.Struct("<8sIQIII")  # magic, version, tokens, sequence length, vocabulary size, reserved


def id_type(vocab_size: int) -> str:
    """The dtype of the ids. The header does not state it, so it follows from the vocabulary's size."""
    return "<u2" if vocab_size < 65536 else "<u4"


def header(tokens: int, vocab_size: int) -> bytes:
    return _HEADER.pack(_MAGIC, 1, tokens, 0, vocab_size, 0)


def open_ids(source: Source) -> tuple[Segment, int]:
    """Check a file against its header, and give its ids and the size of its vocabulary."""
    head = source.read(0, min(source.size, _HEADER.size))
    if len(head) < _HEADER.size or not head.startswith(_MAGIC):
        raise DataError(f"{source.url} is no FREQTOK1 file: it does not begin with that header.")
    _, version, tokens, _, vocab_size, _ = _HEADER.unpack(head)
    if version != 1:
        raise DataError(f"{source.url} has FREQTOK version {version}, and only version 1 is known.")
    ids = Segment(source, id_type(vocab_size), _HEADER.size, tokens)
    if (held := (source.size - _HEADER.size) / ids.dtype.itemsize) != tokens:
        shown = f"{held:,.1f}".removesuffix(".0")  # a fraction where the file ends inside an id
        raise DataError(
            f"{source.url}: its header counts {tokens:,} tokens, and its {source.size:,} bytes hold {shown}. "
            "Its writer probably crashed."
        )
    return ids, vocab_size
