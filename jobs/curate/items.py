"""Test items, and the index of their patterns: each run of 13 words, or the whole of a shorter item."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from shardmill.formats.arrays import Array, Lazy, pack_bytes, spread
from shardmill.formats.errors import DataError, listing
from shardmill.formats.evidence import ITEMS
from shardmill.formats.folder import Folder
from shardmill.formats.permutation import derive_keys
from shardmill.formats.table import Field, Schema, Shard, read_shard, write_shards
from shardmill.formats.waiting import pulse
from shardmill.jobs.curate.folding import UNSPACED, RoundTrip
from shardmill.jobs.curate.side_rows import SideRows
from shardmill.jobs.curate.words import Words, scramble
from shardmill.jobs.frame.stage import NumberedUnit, Receipt
from shardmill.jobs.inputs.rows import MISSING, Rejected, Row, Unreadable, as_text, find_field, no_such_field, utf8
from shardmill.jobs.rows.recipe import Encoded, Parsed, parse_each

RUN_WORDS = 13
MOST_ITEM_BYTES = 128 << 20
TOO_MANY_ITEMS = (
    f"The test items have more than {MOST_ITEM_BYTES >> 20} MiB of text, the limit. Name fewer with --field."
)
_PATTERNS: Schema = {"hash": Field("<u8"), "item": Field("<i4"), "source": Field("<i4")}
_SIEVE: Schema = {"slots": Field("<u4")}
_BLOCK_BYTES, _BLOCK_ITEMS = 1 << 19, 1 << 13
_LISTED_SHORT_ITEMS = 3
# One sieve holds the patterns' openings, those of patterns that have not 13 words, and the whole patterns.
_OF_A_RARE_LENGTH, _WHOLE = derive_keys(2, "sieve")


@dataclass
class ItemRecipe:
    """Each text in the named fields, or anywhere in the row, is an item of its own."""

    fields: list[str]
    schema: Schema = field(default_factory=lambda: ITEMS)

    def parse(self, rows: list[Row]) -> Parsed:
        return parse_each(rows, self._parse_row)

    def encode(self, parsed: Parsed) -> Encoded:
        text, lengths = pack_bytes([text for texts in parsed.items for text in texts])
        owners = np.repeat(np.arange(len(parsed.items)), list(map(len, parsed.items)))
        return Encoded({"text": text, "ends": lengths}, items=owners)

    def _parse_row(self, row: dict[str, Any]) -> tuple[list[bytes], bytes] | Rejected:
        values = [find_field(row, name) for name in self.fields] if self.fields else [row]
        if all(value is MISSING for value in values):
            raise Unreadable(no_such_field(self.fields, row, "--field"))
        texts = [utf8(text) for text in _texts_in(values) if text.strip()]
        return (texts, b"".join(texts)) if texts else Rejected("no text")


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list | tuple):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(member)
    elif isinstance(text := as_text(value), str):
        yield text


@dataclass
class IndexItems:
    items: SideRows
    min_words: int
    round_trip: RoundTrip

    def __call__(self, _unit: NumberedUnit) -> Receipt:
        table = self.items.rows
        sources = self.items.provenance.sources_of(table, 0, len(table))
        hashes, owners, openings, lengths, too_short = [], [], [], set(), []
        for first, written in self._blocks():
            texts = self.round_trip(written)
            words = Words.of(texts)
            # A character of a script without spaces is about half a word.
            scale = np.where(2 * _unspaced_characters(texts) > words.counts, 2, 1)
            length = np.minimum(words.counts, RUN_WORDS * scale)
            counts = np.where(words.counts >= self.min_words * scale, words.counts + 1 - length, 0)
            starts = spread(words.edges[:-1], words.edges[:-1] + counts)
            hashes.append(words.runs(starts, np.repeat(length, counts)))
            opening, is_rare = words.runs(starts, self.min_words), np.repeat(length, counts) != RUN_WORDS
            openings += [opening, opening[is_rare] ^ _OF_A_RARE_LENGTH]
            owners.append(np.repeat(np.arange(first, first + len(texts), dtype=np.int32), counts))
            lengths |= set(length[counts > 0].tolist())
            too_short.append(first + np.flatnonzero(counts == 0))

        short = np.concatenate(too_short)
        if len(short) == len(table):
            _, first_texts = next(self._blocks())
            some = listing(first_texts[:_LISTED_SHORT_ITEMS], _LISTED_SHORT_ITEMS)
            raise DataError(
                f"Every item has fewer than {self.min_words} words, such as {some}. See --field and --min-words."
            )
        sieve = _Sieve.sized_for(2 * sum(map(len, hashes)))
        while openings:
            sieve.add(openings.pop())
        for block in hashes:
            sieve.add(block ^ _WHOLE)
        shards = {
            "patterns": write_shards(table.folder, _PATTERNS, _sorted_patterns(hashes, owners, sources)),
            "sieve": write_shards(table.folder, _SIEVE, {"slots": sieve.slots}),
        }
        file_count = len(self.items.provenance)
        facts = {
            "lengths": sorted(lengths),
            "items": np.bincount(sources, minlength=file_count).tolist(),
            "too short": np.bincount(sources[short], minlength=file_count).tolist(),
            "first too short": short[:_LISTED_SHORT_ITEMS].tolist(),
        }
        return Receipt(shards, facts=facts)

    def _blocks(self) -> Iterator[tuple[int, list[str]]]:
        items = self.items.rows.ragged("text")
        for first, edges in items.row_blocks(0, len(items), _BLOCK_BYTES, _BLOCK_ITEMS):
            pulse.beat()
            data = items.values.fetch(int(edges[0]), int(edges[-1])).tobytes()
            yield first, [data[low:high].decode() for low, high in pairwise((edges - edges[0]).tolist())]


def _unspaced_characters(texts: list[str]) -> Array:
    return np.array([0 if text.isascii() else len(UNSPACED.findall(text)) for text in texts])


def _sorted_patterns(hashes: list[Array], owners: list[Array], sources: Array) -> dict[str, Array]:
    """Of the items that share a pattern, each file's first one stands for all."""
    all_hashes = np.concatenate(hashes)
    hashes.clear()
    order = np.argsort(all_hashes)
    all_hashes, items = all_hashes[order], np.concatenate(owners)[order]
    is_repeat = np.zeros(len(items) + 1, bool)
    is_repeat[1:-1] = all_hashes[1:] == all_hashes[:-1]
    shared = np.flatnonzero(is_repeat[1:] | is_repeat[:-1])
    items[shared] = items[shared][np.lexsort((items[shared], all_hashes[shared]))]
    files = sources.astype(np.int32)[items]
    is_needed = ~is_repeat[:-1] | (files != np.roll(files, 1))
    return {"hash": all_hashes[is_needed], "item": items[is_needed], "source": files[is_needed]}


@dataclass
class _Sieve:
    """Tells with one look at memory that most hashes are not among those added: a Bloom filter."""

    slots: Array

    @classmethod
    def sized_for(cls, count: int) -> "_Sieve":
        return cls(np.zeros(1 << max(count // 3, 1 << 12).bit_length(), np.uint32))

    def add(self, hashes: Array) -> None:
        np.bitwise_or.at(self.slots, *self._slots_and_bits(hashes))

    def may_hold(self, hashes: Array) -> Array:
        """The places of those that pass."""
        slots, bits = self._slots_and_bits(hashes)
        return np.flatnonzero((self.slots.take(slots) & bits) == bits)

    def _slots_and_bits(self, hashes: Array) -> tuple[Array, Array]:
        """The top of a hash chooses its slot, and its lower half two of that slot's 32 bits."""
        mixed = scramble(hashes.copy())
        slot_bits = (len(self.slots) - 1).bit_length()
        slots = (mixed >> (64 - slot_bits)).view(np.int64)
        low = mixed.astype(np.uint32)
        return slots, (np.uint32(1) << (low >> 27)) | (np.uint32(1) << ((low >> 22) & 31))


@dataclass(frozen=True)
class Hits:
    """One for each row, distinct pattern in it, and file that has the pattern."""

    rows: Array
    items: Array
    sources: Array


@dataclass
class Patterns(Lazy):
    folder: Folder
    shards: dict[str, list[Shard]]
    lengths: list[int]
    min_words: int

    def find(self, words: Words) -> Hits:
        """Every pattern opens with the fewest words that any may have, so few places need a closer look."""
        openings = words.all_runs(self.min_words)
        starts = self._sieve.may_hold(openings)
        rows = words.edges.searchsorted(starts, "right") - 1
        rare = self._sieve.may_hold(openings[starts] ^ _OF_A_RARE_LENGTH)
        room = words.edges[rows + 1] - starts
        found_rows, found = [], []
        for length in self.lengths:
            fitting = np.flatnonzero(room >= length) if length == RUN_WORDS else rare[room[rare] >= length]
            hashes = words.runs(starts[fitting], length)
            passed = self._sieve.may_hold(hashes ^ _WHOLE)
            found_rows.append(rows[fitting[passed]])
            found.append(hashes[passed])

        rows, hashes = np.concatenate(found_rows), np.concatenate(found)
        order = np.lexsort((rows, hashes))
        rows, hashes = rows[order], hashes[order]
        is_first = (np.diff(rows, prepend=-1) != 0) | (hashes != np.roll(hashes, 1))
        first, after = (self._table["hash"].searchsorted(hashes[is_first], side) for side in ("left", "right"))
        places = spread(first, after)
        return Hits(
            np.repeat(rows[is_first], after - first), self._table["item"][places], self._table["source"][places]
        )

    @cached_property
    def _table(self) -> dict[str, Array]:
        return read_shard(self.folder, _PATTERNS, self.shards["patterns"][0])

    @cached_property
    def _sieve(self) -> _Sieve:
        return _Sieve(read_shard(self.folder, _SIEVE, self.shards["sieve"][0])["slots"])
