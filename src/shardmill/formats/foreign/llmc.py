"""`llmc`: the shards of llm.c and modded-nanogpt, which have a header of 256 int32 words and then the ids."""

import struct


def header(tokens: int, dtype: str) -> bytes:
    """The magic number and version tell llm.c the width of the ids: GPT-2's for 16 bits, and Llama 3's for 32."""
    magic, version = {"<u2": (20240520, 1), "<u4": (20240801, 7)}[dtype]
    return struct.pack("<3i", magic, version, tokens).ljust(1024, b"\0")
