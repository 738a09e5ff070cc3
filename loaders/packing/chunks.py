"""Packing more documents than a trainer can wait for: each chunk of them is packed when one of its packs is read.

A pack's number must lead to its chunk without a look at the others, so every chunk has the same number of packs. For
that the chunks must be alike, which runs of neighbouring documents are not. The token stream is therefore cut into 8
regions, and a chunk has an equal part of each. A sample of chunks shows how many packs one needs, and all get a few
more than that. A chunk that still needs more has some documents cut to fill its gaps. No token is ever left out.

Where a transform adds tokens, each document counts for its own and for those, so that many short ones cannot overfill
a chunk.

The public names `in_stretches` and `packs_in_a_stretch` refer to these chunks.
"""

import warnings
from bisect import bisect_left, insort
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from shardmill.base.arrays import Array, Lazy, expand_ranges, offsets_of
from shardmill.base.errors import require
from shardmill.base.threads import in_parallel
from shardmill.loaders.datasets.tokens import TokenDocuments

_REGIONS = 8
_DOCUMENTS, _FEWEST_PACKS, _MOST_PACKS = 8192, 128, 512  # in a chunk, about
_SAMPLED_CHUNKS = 64
_CACHED_CHUNKS = 256
_PACK_BITS = 20
_MOST_RESERVED = 1 / 8  # of a pack, for each piece


class Pieces(NamedTuple):
    """The sequences that go into packs: whole rows, or parts of those that are split."""

    rows: Array
    starts: Array  # within the row
    lengths: Array

    @classmethod
    def of(cls, rows: Array, lengths: Array, first_pieces: Array, stop_pieces: Array, capacity: int) -> "Pieces":
        """Some of the pieces of each row, which is cut after every `capacity` tokens."""
        counts, starts = stop_pieces - first_pieces, expand_ranges(first_pieces, stop_pieces) * capacity
        return cls(np.repeat(rows, counts), starts, np.minimum(np.repeat(lengths, counts) - starts, capacity))

    def take(self, places: Array | slice | list[int]) -> "Pieces":
        return Pieces(self.rows[places], self.starts[places], self.lengths[places])


class Chunks(Lazy):
    """The packs of a `TokenDocuments`, `packs_each` in every chunk. The chunks that were packed last are cached."""

    def __init__(self, documents: TokenDocuments, capacity: int, reserve: int) -> None:
        """`reserve` is the room that each piece needs beyond its own tokens."""
        self._documents, self._capacity, self._tokens = documents, capacity, documents.tokens
        self._reserve, self._longest = reserve, capacity - reserve
        self._room = self._tokens + reserve * len(documents)  # that all the documents take, if none is split
        packs = min(max(_DOCUMENTS * self._room // (len(documents) * capacity), _FEWEST_PACKS), _MOST_PACKS)
        self._most_cached = _CACHED_CHUNKS
        self._count = max(self._room // (packs * capacity), 1)
        sample = sorted({self._count * number // _SAMPLED_CHUNKS for number in range(_SAMPLED_CHUNKS)})
        sampled = in_parallel(self._pieces, sample) if documents.cache else map(self._pieces, sample)
        needed = sorted(len(self._fitted(pieces)) for pieces in sampled)
        self.packs_each = needed[-1]
        if len(sample) < self._count:
            self.packs_each = max(2 * needed[-1] - needed[len(needed) // 2] + 1, self._packs_for_any_chunk())

    def _packs_for_any_chunk(self) -> int:
        """The number of packs that holds any chunk, once its documents are cut to fill the gaps."""
        require(
            self._reserve <= self._capacity * _MOST_RESERVED,
            f"So many documents are packed in chunks, where added_tokens may be an eighth of the capacity, and not "
            f"{self._reserve:,} of {self._capacity:,}. Raise the capacity, or pass in_stretches=False.",
        )
        room = self._room * self._capacity // (self._count * self._longest)  # each piece of a long row has a reserve
        filled = self._capacity - 2 * self._reserve  # one reserve's room can stay empty, and a cut takes another
        overhang = _REGIONS * (self._capacity + self._reserve)  # a part's last piece reaches beyond it
        return -(-(room + overhang) // filled) + 1

    def __len__(self) -> int:
        return self._count * self.packs_each

    def keep_open(self, count: int) -> None:
        """Make room in the cache for a reader that alternates among so many chunks, or each read would pack one."""
        if (needed := count * 3 // 2) > self._most_cached:
            self._most_cached = needed
            vars(self).pop("_packed", None)

    def pack(self, index: int) -> Pieces:
        chunk, number = divmod(index, self.packs_each)
        pieces, offsets = self._packed(chunk)
        return pieces.take(slice(offsets[number], offsets[number + 1]))

    @cached_property
    def _packed(self) -> Callable[[int], tuple[Pieces, Array]]:
        return lru_cache(self._most_cached)(self._pack_chunk)

    def _pieces(self, chunk: int) -> Pieces:
        """A chunk's pieces: those that begin in its part of any region."""
        ids, parts = self._documents.ids, _REGIONS * self._count
        own_parts = range(chunk, parts, self._count)  # one in each region
        edges = np.array([self._room * edge // parts for part in own_parts for edge in (part, part + 1)])
        cuts = [(low, high) for low, high in self._tokens_before(edges).reshape(-1, 2).tolist() if low < high]
        firsts, lasts = np.array([[ids.row_at(low), ids.row_at(high - 1)] for low, high in cuts]).T
        rows = expand_ranges(firsts, lasts + 1)
        lows, highs = np.repeat(cuts, lasts + 1 - firsts, axis=0).T  # of each row's part
        starts, stops = ids.bounds(rows)
        first_pieces = -(-np.maximum(lows - starts, 0) // self._longest)
        stop_pieces = -(-(np.minimum(highs, stops) - starts) // self._longest)
        return Pieces.of(rows, stops - starts, first_pieces, stop_pieces, self._longest)

    def _tokens_before(self, places: Array) -> Array:
        """The tokens before some places in a stream where each row has its reserve in front of it."""
        if not self._reserve:
            return places
        ids = self._documents.ids
        rows, beyond = np.zeros_like(places), np.full_like(places, len(self._documents))
        while (beyond - rows > 1).any():  # a binary search for the rows that hold the places
            middles = (rows + beyond) // 2
            has_begun = ids.bounds(middles)[0] + self._reserve * middles <= places
            rows, beyond = np.where(has_begun, middles, rows), np.where(has_begun, beyond, middles)
        return np.asarray(np.maximum(places - self._reserve * (rows + 1), ids.bounds(rows)[0]))

    def _fitted(self, pieces: Pieces) -> list[list[int]]:
        return _best_fit((pieces.lengths + self._reserve).tolist(), self._capacity, self._originals(pieces))

    def _originals(self, pieces: Pieces) -> list[int] | None:
        """Each piece's stored row, if the documents are a selection with repeats."""
        [split] = self._documents.stored_splits
        return split.stored_rows(pieces.rows).tolist() if split.has_repeats else None

    def _pack_chunk(self, chunk: int) -> tuple[Pieces, Array]:
        """A chunk's pieces in the order of their packs, and where each pack begins among them."""
        pieces = self._pieces(chunk)
        packs = self._fitted(pieces)
        if not len(packs) <= self.packs_each <= len(pieces.rows):
            pieces, packs = self._cut_to_fit(pieces, packs)
        for pack in reversed(list(packs)):  # the packs that are not needed take a piece from those with several
            while len(pack) > 1 and len(packs) < self.packs_each:
                packs.append([pack.pop(0)])
        return pieces.take([piece for pack in packs for piece in pack]), offsets_of(list(map(len, packs)))

    def _cut_to_fit(self, pieces: Pieces, packs: list[list[int]]) -> tuple[Pieces, list[list[int]]]:
        """Cut pieces until they fit `packs_each` packs, and leave none of those empty."""
        starts, stops = self._documents.ids.bounds(pieces.rows)
        cutter = _Cutter(pieces, stops - starts > self._longest, self._capacity, self._originals(pieces))
        packs, surplus = packs[: self.packs_each], packs[self.packs_each :]
        unplaced = [piece for pack in surplus for piece in pack]
        cutter.fill_gaps(packs, unplaced, self._reserve)
        assert not unplaced, "see _packs_for_any_chunk"
        packs += [[piece] for piece in cutter.halve_until(self.packs_each)]
        if cutter.has_cut_a_short_row:
            warnings.warn(
                "A chunk of documents is so unlike the others that some were cut to fit it into its packs. No token "
                "is lost. With in_stretches=False, none that fits the capacity is cut.",
                stacklevel=2,
            )
        return cutter.pieces, packs


def _best_fit(lengths: list[int], capacity: int, originals: list[int] | None = None) -> list[list[int]]:
    """Each pack's items, by best fit decreasing. For so few, a plain loop is faster than `best_fit_decreasing`.

    Items with the same number among `originals` are copies, and get different packs.
    """
    packs: list[list[int]] = []
    gaps: list[int] = []  # rising, each with its pack in the low bits
    for item in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        length = lengths[item] << _PACK_BITS
        at = bisect_left(gaps, length)
        while originals and at < len(gaps) and _has_a_copy(packs[gaps[at] % (1 << _PACK_BITS)], item, originals):
            at += 1
        if at < len(gaps):
            gap = gaps.pop(at)
            packs[gap % (1 << _PACK_BITS)].append(item)
        else:
            gap = capacity << _PACK_BITS | len(packs)
            packs.append([item])
        if (gap - length) >> _PACK_BITS:
            insort(gaps, gap - length)
    return packs


def _has_a_copy(pack: list[int], item: int, originals: list[int]) -> bool:
    return originals[item] in map(originals.__getitem__, pack)


class _Cutter:
    """Makes a chunk's pieces fit its number of packs, where they do not as they are."""

    def __init__(self, pieces: Pieces, are_of_long_rows: Array, capacity: int, originals: list[int] | None) -> None:
        self._originals = originals
        self._rows, self._starts, self._lengths = (column.tolist() for column in pieces)
        self._are_of_long_rows, self._capacity = are_of_long_rows.tolist(), capacity
        self.has_cut_a_short_row = False

    @property
    def pieces(self) -> Pieces:
        return Pieces(np.array(self._rows), np.array(self._starts), np.array(self._lengths))

    def fill_gaps(self, packs: list[list[int]], unplaced: list[int], reserve: int) -> None:
        """Move pieces into the gaps, which must leave `reserve` free for each piece.

        One joins a copy of itself only if no other pack has room left.
        """
        emptiest_first = sorted(packs, key=self._tokens_in)
        for originals in (self._originals, None):
            for pack in emptiest_first:
                while unplaced and (gap := self._capacity - self._tokens_in(pack) - reserve * (len(pack) + 1)) > 0:
                    if originals and _has_a_copy(pack, unplaced[-1], originals):
                        break
                    fits = self._lengths[unplaced[-1]] <= gap
                    pack.append(unplaced.pop() if fits else self._cut(unplaced[-1], gap))

    def halve_until(self, count: int) -> list[int]:
        """Halve pieces until there are so many, and give the new ones. Rows that are split anyway are cut first."""
        new = []
        while len(self._rows) < count:
            divisible = (piece for piece, length in enumerate(self._lengths) if length > 1)
            best = max(divisible, key=lambda piece: (self._are_of_long_rows[piece], self._lengths[piece]))
            new.append(self._cut(best, self._lengths[best] // 2))
        return new

    def _tokens_in(self, pack: list[int]) -> int:
        return sum(self._lengths[piece] for piece in pack)

    def _cut(self, piece: int, size: int) -> int:
        """Cut so many tokens off the end of a piece, and give the new piece that they make."""
        self.has_cut_a_short_row |= not self._are_of_long_rows[piece]
        self._lengths[piece] -= size
        self._rows.append(self._rows[piece])
        self._starts.append(self._starts[piece] + self._lengths[piece])
        self._lengths.append(size)
        self._are_of_long_rows.append(self._are_of_long_rows[piece])
        if self._originals:
            self._originals.append(self._originals[piece])
        return len(self._rows) - 1
