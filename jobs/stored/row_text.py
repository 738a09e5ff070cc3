"""The text of a split's stored rows, in blocks of bounded size: as words to compare, or exactly, to hash."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal

import numpy as np

from shardmill.base.arrays import Array, Lazy, ranges
from shardmill.base.heartbeat import heartbeat
from shardmill.formats.dataset import Dataset
from shardmill.formats.rows.tokens import check_ids
from shardmill.formats.table.column import Column, Ragged
from shardmill.jobs.text.normalizing import NormalizedTokens
from shardmill.jobs.text.token_text import TokenText
from shardmill.jobs.text.words import Words

LONGEST_NGRAM = 64  # words. The pieces of a long row overlap by so many
BLOCK_TOKENS = 1 << 17  # their arrays stay near the processor
_BLOCK_ROWS = 1 << 11
_MOST_OVERLAP_BYTES = 1 << 16
RowPart = Literal["all", "trained", "untrained"]


@dataclass(frozen=True)
class Piece:
    """Some whole rows, or a piece of one long row. A later piece's words begin with the last of the one before."""

    words: Words
    ids: Array
    id_offsets: Array


@dataclass
class RowText(Lazy):
    """For examples, it can be just the part that is trained, or just the rest."""

    dataset: Dataset
    split: str
    part: RowPart = "all"

    def words(self, start: int, stop: int, tokens: NormalizedTokens, strict: bool) -> Iterator[Iterator[Piece]]:
        """The pieces of each block of rows. Only a block of one long row has several."""
        for offsets in self._blocks(start, stop):
            low, high = int(offsets[0]), int(offsets[-1])
            if high - low > BLOCK_TOKENS:
                yield self._pieces_of_long_row(low, high, tokens, strict)
            else:
                ids = self._fetch(low, high)
                yield iter([Piece(Words.in_text(*tokens.decode(ids, offsets - low), strict), ids, offsets - low)])

    def hashes(self, start: int, stop: int, tokens: TokenText, new_hasher: Callable[[], Any]) -> Iterator[Any]:
        """For each row, a hasher that has had its text as it was given: without BOS, EOS or a space that was added."""
        for offsets in self._blocks(start, stop):
            hashers, is_first = [new_hasher() for _ in offsets[1:]], True
            for low, high in ranges(int(offsets[0]), int(offsets[-1]), BLOCK_TOKENS):
                ids = self._fetch(low, high).astype(np.int32)
                self._blank_the_markers(ids, offsets - low)
                data, id_offsets = tokens.strings.take(ids)
                text, text_offsets = data.data, id_offsets[(offsets - low).clip(0, len(ids))].tolist()
                for hasher, (first, last) in zip(hashers, pairwise(text_offsets), strict=True):
                    has_added_space = is_first and tokens.adds_a_space and first < last and text[first] == ord(" ")
                    hasher.update(text[first + has_added_space : last])
                is_first = False
            yield from hashers

    def count_of(self, id_: int, start: int, stop: int) -> Array:
        """How often each row has an id."""
        counts = []
        for offsets in self._blocks(start, stop):
            blocks = ranges(int(offsets[0]), int(offsets[-1]), BLOCK_TOKENS)
            places = [low + np.flatnonzero(self._fetch(low, high) == id_) for low, high in blocks]
            counts.append(np.diff(np.concatenate([np.empty(0, np.int64), *places]).searchsorted(offsets)))
        return np.concatenate(counts)

    def _blocks(self, start: int, stop: int) -> Iterator[Array]:
        """The offsets of each block's rows among the split's ids."""
        return (offsets for _, offsets in self._ids.row_blocks(start, stop, BLOCK_TOKENS, _BLOCK_ROWS))

    def _pieces_of_long_row(self, low: int, high: int, tokens: NormalizedTokens, strict: bool) -> Iterator[Piece]:
        carried = b" "
        while low < high:
            ids = self._fetch(low, min(low + BLOCK_TOKENS, high))
            if low + len(ids) < high:
                ids = ids[: tokens.whole_characters(ids)]
            low += len(ids)
            id_offsets = np.array([0, len(ids)])
            after_a_space, _ = tokens.decode(ids, id_offsets)
            text = carried + after_a_space.tobytes()[1:]
            finished, _, unfinished = text.rpartition(b" ")
            if low == high or len(unfinished) > _MOST_OVERLAP_BYTES:
                finished, unfinished = text, b""
            words = Words.in_text(np.frombuffer(finished, np.uint8), np.array([0, len(finished)]), strict)
            carried = b" ".join([_overlap_of(words), unfinished])
            yield Piece(words, ids, id_offsets)

    def _blank_the_markers(self, ids: Array, row_offsets: Array) -> None:
        options = self.dataset.manifest.options
        for marker, places in ((options.get("bos_id"), row_offsets[:-1]), (options.get("eos_id"), row_offsets[1:] - 1)):
            places = places[(places >= 0) & (places < len(ids))]
            ids[places[ids[places] == marker]] = self._blank

    def _fetch(self, low: int, high: int) -> Array:
        heartbeat.beat()
        ids = check_ids(self._ids.values.fetch(low, high), self._blank, self.dataset.folder.url)
        if self.part == "all":
            return ids
        is_wanted = (self._mask.fetch(low, high) > 0) == (self.part == "trained")
        return np.where(is_wanted, ids, np.uint32(self._blank))

    @property
    def _blank(self) -> int:
        """The id after the vocabulary's last, which has no text."""
        return self.dataset.vocabulary.id_limit

    @cached_property
    def _ids(self) -> Ragged:
        return self.dataset.split(self.split).ragged("ids")

    @cached_property
    def _mask(self) -> Column:
        return self.dataset.split(self.split).column("mask")


def _overlap_of(words: Words) -> bytes:
    """The end of a piece's text, from a space on, with which the next piece begins."""
    text, starts = words.text.tobytes(), words.starts
    first = int(starts[-LONGEST_NGRAM - 1]) if len(starts) > LONGEST_NGRAM else 0
    earliest = max(len(text) - _MOST_OVERLAP_BYTES, 0)
    return b" " + text[max(text.rfind(b" ", earliest, first + 1), earliest) :]
