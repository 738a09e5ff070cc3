"""Encoding each distinct word once.

A *word* here is what lies between two places at which a tokenizer's pipeline is known to split, so that a text's ids
are its words' ids end to end. Such places are told by the two bytes around them. NumPy finds them, Arrow finds the
distinct words and puts their ids back in order, and only a cache miss reaches the tokenizer.
"""

from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import pairwise

import numpy as np

from shardmill.base.arrays import Array, Lazy, offsets_of, pack_bytes

EncodeAll = Callable[[list[str]], tuple[Array, Array]]  # all the ids end to end, and each text's count
_ID = np.dtype("<u4")
_MAX_WORDS = 1_000_000  # about 170 MB
_MAX_CACHED_WORD_CHARACTERS = 48  # a longer one seldom comes again


class Boundaries:
    """The pairs of adjacent UTF-8 bytes between which one word ends and the next begins. A new one has none."""

    def __init__(self) -> None:
        self._is_allowed = np.zeros((256, 256), bool)

    def allow(self, before: Iterable[int], after: Iterable[int]) -> None:
        begins_a_character = [byte for byte in after if not 0x80 <= byte < 0xC0]
        self._is_allowed[np.ix_(list(before), begins_a_character)] = True

    def forbid_within(self, text: str) -> None:
        for before, after in pairwise(text.encode()):
            self._is_allowed[before, after] = False

    def word_offsets(self, data: Array, text_offsets: Array) -> Array:
        """Where each word begins in some texts that lie end to end, and where the last one ends."""
        is_boundary = np.zeros(len(data) + 1, bool)
        is_boundary[1:-1] = self._is_allowed.ravel().take(data[:-1].astype(np.uint16) << 8 | data[1:])
        is_boundary[text_offsets] = True
        return np.flatnonzero(is_boundary)


class WordCache(Lazy):
    """The ids of the words that this process has seen. The cache is emptied when it is full."""

    def __init__(self, boundaries: Boundaries) -> None:
        self._boundaries = boundaries

    def encode(self, texts: list[str], encode_misses: EncodeAll) -> tuple[Array, Array]:
        """All the texts' ids end to end, and each text's count. `encode_misses` encodes the words that are new."""
        import pyarrow as pa  # it is slow to import

        data, sizes = pack_bytes([text.encode() for text in texts])
        text_offsets = offsets_of(sizes)
        offsets = self._boundaries.word_offsets(data, text_offsets)
        words = pa.LargeStringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(data))
        numbered = words.dictionary_encode()
        packed_ids = self._packed_ids(numbered.dictionary.to_numpy(zero_copy_only=False).tolist(), encode_misses)
        _, byte_offsets, ids = pa.array(packed_ids, pa.large_binary()).take(numbered.indices).buffers()
        id_offsets = np.frombuffer(byte_offsets, np.int64)[offsets.searchsorted(text_offsets)] // _ID.itemsize
        return np.frombuffer(ids, _ID, id_offsets[-1]), np.diff(id_offsets)

    def _packed_ids(self, words: list[str], encode_misses: EncodeAll) -> list[bytes | None]:
        """Each word's ids as bytes, which Arrow can gather as one binary column."""
        if len(self._cache) > _MAX_WORDS:
            self._cache.clear()
        packed = list(map(self._cache.get, words))
        misses = [number for number, ids in enumerate(packed) if ids is None]
        ids, lengths = encode_misses([words[number] for number in misses])
        data, offsets = ids.astype(_ID).tobytes(), (offsets_of(lengths) * _ID.itemsize).tolist()
        for number, (start, stop) in zip(misses, pairwise(offsets), strict=True):
            packed[number] = own = data[start:stop]
            if len(words[number]) <= _MAX_CACHED_WORD_CHARACTERS:
                self._cache[words[number]] = own
        return packed

    @cached_property
    def _cache(self) -> dict[str, bytes]:
        return {}
