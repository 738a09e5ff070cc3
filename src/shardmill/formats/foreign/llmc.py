"""`llmc`: the shards of llm.c and modded-nanogpt. 256 int32 words, then the ids."""

import struct

MAX_TOKENS = 2**31 - 1


def header(tokens: int, dtype: str) -> bytes:
    magic, version = {"<u2": (20240520, 1), "<u4": (20240801, 7)}[dtype]
    return struct.pack("<3i", magic, version, tokens).ljust(1024, b"\0")
