"""The patterns by which test items are found in a corpus, and the search for them.

A pattern is a 13-gram of an item, or the whole of a shorter item. Numbers alone are no evidence, since any page can
count from 1 to 13: an n-gram without a word is no pattern, and neither is a part of the alphabet. An item without a
word is one only as a whole, and only if it has an operator. A whole item that begins or ends with an operand is not
found inside a longer expression.

Looking up every n-gram of a corpus, at every length, would be slow. But every pattern has a prefix of `--min-words`
words. A Bloom filter of those prefixes rules out nearly every place in the corpus, and only the rest are looked up.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from shardmill.base.arrays import Array, Lazy, expand_ranges, offsets_of
from shardmill.base.errors import DataError, listing
from shardmill.base.heartbeat import heartbeat
from shardmill.base.permutation import derive_keys, mix
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.manifest import AS_RUN
from shardmill.formats.table import Field, Schema, Shard, read_shard, write_shards
from shardmill.jobs.attach.auxiliary_files import AuxiliaryRows
from shardmill.jobs.frame.stage import NumberedUnit, Receipt
from shardmill.jobs.stored.tokens import LONGEST_NGRAM, TokenReader
from shardmill.jobs.text.compiled import compiled, inlined
from shardmill.jobs.text.normalizing import normalize
from shardmill.jobs.text.segmentation import NUMBER, SINGLE_LETTER, UNSPACED, WORD
from shardmill.jobs.text.words import Words
from shardmill.jobs.tokenizer.engine import Engine
from shardmill.jobs.tokenizer.special_text import any_of
from shardmill.storage.folder import Folder

NGRAM_WORDS = 13
# `check` is a second hash, of the prefix and of the symbols that must stand `before` and `after` the words. Those two
# are numbers of bytes, or -1 at an end of the pattern that is no operand at an end of its item.
_PATTERNS: Schema = {
    "hash": Field("<u8"),
    "check": Field("<u8"),
    "before": Field("|i1"),
    "after": Field("|i1"),
    "item": Field("<i4"),
    "source": Field("<i4"),
}
_OPEN_END, _MOST_OUTER_BYTES = -1, 100
_FILTER: Schema = {"slots": Field("<u4")}
_BLOCK_BYTES, _BLOCK_ITEMS = 1 << 19, 1 << 13
_LISTED_SHORT_ITEMS = 3
# One filter holds the patterns' prefixes, those of patterns that have not 13 words, and the whole patterns.
_OF_A_RARE_LENGTH, _WHOLE = derive_keys(2, "sieve")
_MULTIPLIER = np.uint64(0xD6E8FEB86659FD93)
_OPERATOR = b"(%s)" % b"|".join(re.escape(normalize(operator)) for operator in ("+", "-", "**", *"*/^×÷·"))
_GOES_ON_FROM_A_NUMBER = re.compile(rb"[0-9][ )]*%s[ (-]*\Z" % _OPERATOR).search
_GOES_ON_TO_A_NUMBER = re.compile(rb"[ )]*%s[ (-]*[0-9]" % _OPERATOR).match
_CONTEXT_BYTES = 24


@dataclass
class ItemWords(Lazy):
    """The words of texts, as a dataset's rows would hold them: without what its tokenizer drops."""

    dataset: Dataset

    def __call__(self, texts: list[str]) -> Words:
        if not self.dataset.manifest.traits.has_ids:
            return Words.of(texts, strict=False)
        if self._reader.token_text.is_lossless:
            return Words.of((self._special_tokens.sub(" ", text) for text in texts), strict=False)
        ids, lengths = self._engine.encode(texts)
        return Words.in_text(*self._reader.normalized.decode(ids, offsets_of(lengths)), strict=False)

    @cached_property
    def _reader(self) -> TokenReader:
        return TokenReader(self.dataset, next(iter(self.dataset.manifest.splits)))

    @property
    def _special_as_text(self) -> bool:
        return bool(self.dataset.manifest.options.get("special_as_text"))

    @cached_property
    def _special_tokens(self) -> re.Pattern[str]:
        """Finds the special tokens' text, unless the rows hold that as plain text too."""
        return any_of(() if self._special_as_text else self.dataset.vocabulary.special_tokens)

    @cached_property
    def _engine(self) -> Engine:
        backend = self.dataset.vocabulary.read_file(self.dataset.folder, AS_RUN).decode()
        return Engine(backend, {}, trust_remote_code=False, special_as_text=self._special_as_text)


@dataclass
class _Ngrams:
    """Some n-grams among the words of some rows."""

    words: Words
    rows: Array
    starts: Array
    lengths: Array

    def __getitem__(self, places: Array) -> "_Ngrams":
        return _Ngrams(self.words, self.rows[places], self.starts[places], self.lengths[places])

    @property
    def lasts(self) -> Array:
        return np.asarray(self.starts + self.lengths - 1)

    def hashes(self, length: int | None = None) -> Array:
        """The hash of each n-gram, or of its first `length` words."""
        return self.words.ngrams(self.rows, self.starts, length or self.lengths)

    def outer_gaps(self) -> tuple[Array, Array, Array, Array]:
        """Among the symbols: where the gap before each n-gram starts and stops, and the same for the gap after it."""
        offsets, before, after = self.words.gap_offsets, self.starts + self.rows, self.lasts + self.rows + 1
        return offsets[before], offsets[before + 1], offsets[after], offsets[after + 1]

    def checks(self, prefix_words: int, before: Array, after: Array) -> Array:
        """Each n-gram's second hash: of its prefix, and of up to `before` and `after` bytes of adjacent symbols."""
        low, first, last, high = self.outer_gaps()
        symbols_before = self.words.hash_symbols(np.maximum(first - before.clip(0), low), first)
        symbols_after = self.words.hash_symbols(last, np.minimum(last + after.clip(0), high))
        return mix(mix(symbols_before, symbols_after), self.hashes(prefix_words))


@dataclass
class IndexItems:
    """The one unit that writes the sorted table of all items' patterns, and their Bloom filter."""

    items: AuxiliaryRows
    min_words: int
    words_of: ItemWords

    def __call__(self, _unit: NumberedUnit) -> Receipt:
        table = self.items.rows
        sources = self.items.provenance.sources_of(table, 0, len(table))
        blocks, prefixes, lengths, has_a_pattern = [], [], set(), np.zeros(len(table), bool)
        for first, texts in self._blocks():
            ngrams = self._ngrams_in(self.words_of(texts))
            prefix = ngrams.hashes(self.min_words)
            prefixes += [prefix, prefix[ngrams.lengths != NGRAM_WORDS] ^ _OF_A_RARE_LENGTH]
            blocks.append(self._patterns_of(ngrams) | {"item": (first + ngrams.rows).astype(np.int32)})
            lengths.update(np.unique(ngrams.lengths).tolist())
            has_a_pattern[first + ngrams.rows] = True

        if not has_a_pattern.any():
            _, first_texts = next(self._blocks())
            some = listing(first_texts[:_LISTED_SHORT_ITEMS], _LISTED_SHORT_ITEMS)
            raise DataError(
                f"Every item has fewer than {self.min_words} words, or only numbers, such as {some}. See --field and "
                "--min-words."
            )
        bloom = _BloomFilter.sized_for(2 * sum(len(block["hash"]) for block in blocks))
        while prefixes:
            bloom.add(prefixes.pop())
        for block in blocks:
            bloom.add(block["hash"] ^ _WHOLE)
        shards = {
            "patterns": write_shards(table.folder, _PATTERNS, _sorted_patterns(blocks, sources)),
            "filter": write_shards(table.folder, _FILTER, {"slots": bloom.slots}),
        }
        short, file_count = np.flatnonzero(~has_a_pattern), len(self.items.provenance)
        facts = {
            "lengths": sorted(lengths),
            "items": np.bincount(sources, minlength=file_count).tolist(),
            "too short": np.bincount(sources[short], minlength=file_count).tolist(),
            "first too short": short[:_LISTED_SHORT_ITEMS].tolist(),
        }
        return Receipt(shards, facts=facts)

    def _blocks(self) -> Iterator[tuple[int, list[str]]]:
        items = self.items.rows.ragged("text")
        for first, offsets in items.row_blocks(0, len(items), _BLOCK_BYTES, _BLOCK_ITEMS):
            heartbeat.beat()
            data = items.values.fetch(int(offsets[0]), int(offsets[-1])).tobytes()
            yield first, [data[low:high].decode() for low, high in pairwise((offsets - offsets[0]).tolist())]

    def _ngrams_in(self, words: Words) -> _Ngrams:
        """The n-grams of some items that are patterns. A character of a script without spaces is about half a word."""
        scale = np.where(2 * words.count_in_rows(words.kinds == UNSPACED) > words.counts, 2, 1)
        words_before = offsets_of(words.kinds != NUMBER)
        has_a_word = np.diff(words_before[words.offsets]) > 0
        length = np.minimum(words.counts, np.where(has_a_word, NGRAM_WORDS * scale, LONGEST_NGRAM))
        counts = np.where(has_a_word, words.counts + 1 - length, 1) * (words.counts >= self.min_words * scale)
        rows = np.repeat(np.arange(len(counts)), counts)
        ngrams = _Ngrams(words, rows, expand_ranges(words.offsets[:-1], words.offsets[:-1] + counts), length[rows])

        _, symbols_start, symbols_stop, _ = ngrams.outer_gaps()
        holds_a_word = words_before[ngrams.lasts + 1] > words_before[ngrams.starts]
        has_symbols, longer_before = symbols_stop > symbols_start, offsets_of(np.isin(words.kinds, [WORD, UNSPACED]))
        is_only_letters = (longer_before[ngrams.lasts + 1] == longer_before[ngrams.starts]) & ~has_symbols
        is_an_alphabet = is_only_letters & (longer_before[words.offsets[rows + 1]] > longer_before[words.offsets[rows]])
        return ngrams[np.where(has_a_word[rows], holds_a_word & ~is_an_alphabet, has_symbols)]

    def _patterns_of(self, ngrams: _Ngrams) -> dict[str, Array]:
        words, (low, first, last, high) = ngrams.words, ngrams.outer_gaps()
        is_whole = ngrams.lengths == words.counts[ngrams.rows]
        is_an_operand = np.isin(words.kinds, [NUMBER, SINGLE_LETTER])
        before, after = (
            np.where(is_whole & is_an_operand[word], np.minimum(size, _MOST_OUTER_BYTES), _OPEN_END).astype(np.int8)
            for word, size in ((ngrams.starts, first - low), (ngrams.lasts, high - last))
        )
        return {
            "hash": ngrams.hashes(),
            "check": ngrams.checks(self.min_words, before, after),
            "before": before,
            "after": after,
        }


def _sorted_patterns(blocks: list[dict[str, Array]], sources: Array) -> dict[str, Array]:
    """The patterns, sorted by their hashes. Of the items that share one, each file's first stands for all."""
    columns = {name: np.concatenate([block.pop(name) for block in blocks]) for name in list(blocks[0])}
    order = np.argsort(columns["hash"])
    is_repeat = np.zeros(len(order) + 1, bool)
    is_repeat[1:-1] = np.diff(columns["hash"][order]) == 0
    shared = np.flatnonzero(is_repeat[1:] | is_repeat[:-1])
    order[shared] = order[shared][np.lexsort([columns[name][order[shared]] for name in ("item", "check", "hash")])]
    for name in columns:
        columns[name] = columns[name][order]
    columns["source"] = sources.astype(np.int32)[columns["item"]]
    is_needed = ~is_repeat[:-1]
    for name in ("check", "before", "after", "source"):
        is_needed |= columns[name] != np.roll(columns[name], 1)
    return {name: columns.pop(name)[is_needed] for name in _PATTERNS}


@dataclass
class _BloomFilter:
    """Tells with one look at memory that most hashes are not among those added."""

    slots: Array

    @classmethod
    def sized_for(cls, count: int) -> "_BloomFilter":
        return cls(np.zeros(1 << max(count // 3, 1 << 12).bit_length(), np.uint32))

    def add(self, hashes: Array) -> None:
        _set_bits(self.slots, hashes)

    def may_hold(self, hashes: Array) -> Array:
        """The places of the hashes that may have been added."""
        return np.flatnonzero(_has_bits(self.slots, hashes))


@inlined
def _slot_and_bits(value: np.uint64, slot_count: int) -> tuple[np.uint64, np.uint32]:
    """The upper half of a scrambled hash chooses its slot, and the lower half two of that slot's 32 bits."""
    mixed, one = (value ^ (value >> np.uint64(32))) * _MULTIPLIER, np.uint64(1)
    bits = (one << (mixed >> np.uint64(27) & np.uint64(31))) | (one << (mixed >> np.uint64(22) & np.uint64(31)))
    return (mixed >> np.uint64(32)) & np.uint64(slot_count - 1), np.uint32(bits)


@compiled
def _set_bits(slots: Array, hashes: Array) -> None:
    for value in hashes:
        slot, bits = _slot_and_bits(value, len(slots))
        slots[slot] |= bits


@compiled
def _has_bits(slots: Array, hashes: Array) -> Array:
    has_them = np.empty(len(hashes), np.bool_)
    for number in range(len(hashes)):
        slot, bits = _slot_and_bits(hashes[number], len(slots))
        has_them[number] = slots[slot] & bits == bits
    return has_them


@dataclass(frozen=True)
class Hits:
    """The matches in some rows: one for each row, distinct pattern in it, and file that has the pattern."""

    rows: Array
    items: Array
    sources: Array


@dataclass
class Patterns(Lazy):
    """What `IndexItems` has written, as each worker loads it in order to search rows."""

    folder: Folder
    shards: dict[str, list[Shard]]
    lengths: list[int]
    min_words: int

    def find(self, pieces: Iterable[Words]) -> Hits:
        """The matches in some rows, whose words come in pieces that may overlap. No match runs across two pieces."""
        rows, patterns = np.divmod(np.unique(np.concatenate(list(map(self._matches_in, pieces)))), 1 << 32)
        return Hits(rows, self._table["item"][patterns], self._table["source"][patterns])

    def _matches_in(self, words: Words) -> Array:
        """Each distinct match as one number: its row in the upper half, and its pattern in the lower."""
        ngrams, table = self._candidates(words), self._table
        hashes = ngrams.hashes()
        first, stop = (table["hash"].searchsorted(hashes, side) for side in ("left", "right"))
        ngrams, patterns = ngrams[np.repeat(np.arange(len(hashes)), stop - first)], expand_ranges(first, stop)
        before, after = table["before"][patterns], table["after"][patterns]
        is_a_hit = ngrams.checks(self.min_words, before, after) == table["check"][patterns]
        for place in np.flatnonzero(is_a_hit & ((before != _OPEN_END) | (after != _OPEN_END))).tolist():
            is_a_hit[place] = not _is_in_a_longer_expression(ngrams, place, before[place], after[place])
        return np.unique((ngrams.rows << 32 | patterns)[is_a_hit])

    def _candidates(self, words: Words) -> _Ngrams:
        """The n-grams that pass the Bloom filter."""
        prefixes = words.all_ngrams(self.min_words)
        starts = self._filter.may_hold(prefixes)
        rows = words.offsets.searchsorted(starts, "right") - 1
        room, rare = words.offsets[rows + 1] - starts, self._filter.may_hold(prefixes[starts] ^ _OF_A_RARE_LENGTH)
        fitting = [
            np.flatnonzero(room >= length) if length == NGRAM_WORDS else rare[room[rare] >= length]
            for length in self.lengths
        ]
        places = np.concatenate(fitting)
        ngrams = _Ngrams(words, rows[places], starts[places], np.repeat(self.lengths, list(map(len, fitting))))
        return ngrams[self._filter.may_hold(ngrams.hashes() ^ _WHOLE)]

    @cached_property
    def _table(self) -> dict[str, Array]:
        return read_shard(self.folder, _PATTERNS, self.shards["patterns"][0])

    @cached_property
    def _filter(self) -> _BloomFilter:
        return _BloomFilter(read_shard(self.folder, _FILTER, self.shards["filter"][0])["slots"])


def _is_in_a_longer_expression(ngrams: _Ngrams, place: int, before: int, after: int) -> bool:
    """Whether a match is only part of an expression, as `7 - 3` is of `7 - 3 * 2` and of `-7 - 3`."""
    words, row, first = ngrams.words, ngrams.rows[place], ngrams.starts[place]
    last = first + ngrams.lengths[place] - 1
    start, stop = words.starts[first], words.stops[last]
    if before != _OPEN_END:
        has_a_neighbour = first > words.offsets[row]
        left = words.text[max(start - _CONTEXT_BYTES, 0) : start].tobytes()
        has_gained_a_sign = before == 0 and left.endswith(b" -")
        if has_gained_a_sign or (has_a_neighbour and _GOES_ON_FROM_A_NUMBER(left)):
            return True
    has_a_neighbour = last + 1 < words.offsets[row + 1]
    right = words.text[stop : stop + _CONTEXT_BYTES].tobytes()
    return bool(after != _OPEN_END and has_a_neighbour and _GOES_ON_TO_A_NUMBER(right))
