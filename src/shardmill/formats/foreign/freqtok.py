"""`freqtok`: a 32-byte header, then the ids."""

import struct

from shardmill.base.errors import DataError
from shardmill.formats.table.column import Segment
from shardmill.storage.files import Source

MAGIC = b"FREQTOK1"
_HEADER = struct.Struct("<8sIQIII")  # magic, version, tokens, sequence length, vocabulary size, reserved


def id_type(vocab_size: int) -> str:
    return "<u2" if vocab_size < 65536 else "<u4"


def header(tokens: int, vocab_size: int) -> bytes:
    return _HEADER.pack(MAGIC, 1, tokens, 0, vocab_size, 0)


def open_ids(source: Source) -> tuple[Segment, int]:
    """The ids and the vocabulary's size."""
    head = source.read(0, min(source.size, _HEADER.size))
    if len(head) < _HEADER.size or not head.startswith(MAGIC):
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
