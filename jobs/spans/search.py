"""Finding every window of `min_tokens` tokens that occurs earlier, and its first copy, with no table of the corpus.

To shuffle a hash of each window would be exact, but costs a record for each token. To shuffle a sample is cheap, but
misses short passages and the ends of long ones. So this borrows from k-mer counting in genomics. A window's
*minimizer* is one of its shorter n-grams, the *seeds*, which is chosen by hashes of the window's own tokens. So equal
windows have the same one. Neighbouring windows mostly share theirs, and then form a *super-k-mer*.

1. Each super-k-mer is sent to the partition of its minimizer, with a hash of its tokens.
2. If all that have a minimizer are equal, each repeats the first, window for window. That settles unique text, and the
   inside of most copies. Otherwise they are *contested*, as at the end of a passage, where its copies part ways.
3. Only the windows of contested super-k-mers are shuffled one by one, by a hash of 122 bits.
4. Each of those is matched with the first that has its hash.

The result is exact, but for collisions of those hashes. Every stage reads in order, and a partition holds each of its
keys once, however many rows share one.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from shardmill.base.arrays import expand_ranges, ranges
from shardmill.base.heartbeat import heartbeat
from shardmill.formats.rows.tokens import check_ids
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.shuffle import ByHash, Partition, RunWriter, Shuffled, join_records, shuffle
from shardmill.jobs.frame.stage import Receipt
from shardmill.jobs.spans.order import MATCH, TokenOrder, TokenRange
from shardmill.jobs.spans.windows import Block, first_equal, super_kmers_per_token
from shardmill.jobs.text.token_text import TokenText

BLOCK_TOKENS = 1 << 16
_SUPER_KMER = np.dtype([("seed", "<u8"), ("content", "<u8"), ("position", "<i8"), ("count", "<i2")])
_CONTESTED = np.dtype([("position", "<i8"), ("count", "<i2")])
_WINDOW = np.dtype([("hash", "<u8"), ("check", "<u8"), ("position", "<i8")])


def working_bytes(tokens: int, min_tokens: int) -> tuple[int, int]:
    """The disk that the search needs where nothing is repeated, and where every window is contested."""
    super_kmers = round(tokens * super_kmers_per_token(min_tokens))
    least = super_kmers * _SUPER_KMER.itemsize
    return least, least + super_kmers * _CONTESTED.itemsize + tokens * (_WINDOW.itemsize + MATCH.itemsize)


@dataclass(frozen=True)
class Search:
    """The stages of one search. Only windows from the position `first_new` on get matches."""

    order: TokenOrder
    first_new: int

    def run(self, build: Build) -> Shuffled:
        """Gives the matches, by position."""
        order, units, settings = self.order, self.order.units(), [self.order.identity, self.first_new]
        expected = round(sum(order.positions.counts) * super_kmers_per_token(order.min_tokens))
        by_seed = ByHash.fitting(_SUPER_KMER, expected)
        scanned = list(build.receipts("find minimizers", partial(self._scan, by_seed), units, settings))
        seeds = shuffle(build, "minimizers", by_seed, scanned)
        compare = partial(self._compare_super_kmers, seeds)
        compared = list(build.receipts("compare minimizers", compare, seeds.units(), [settings, seeds.identity]))

        contested = shuffle(build, "contested", order.by_position(_CONTESTED), compared)
        by_hash = ByHash.fitting(_WINDOW, sum(receipt.facts["windows"] for receipt in compared))
        send = partial(self._send_windows, contested, by_hash)
        sent = build.receipts("hash windows", send, units if contested.runs else [], [settings, contested.identity])
        windows = shuffle(build, "windows", by_hash, sent)
        compare = partial(self._compare_windows, windows)
        matched = build.receipts("compare windows", compare, windows.units(), [settings, windows.identity])
        return shuffle(build, "matches", order.by_position(MATCH), [*scanned, *compared, *matched], "matches")

    def _scan(self, by_seed: ByHash, unit: TokenRange) -> Receipt:
        """Sends each super-k-mer to the partition of its minimizer. What repeats nearby in its row is matched here."""
        super_kmers, matches = RunWriter(self.order.dataset.folder, by_seed), self._match_writer()
        for block in self._blocks(unit):
            nearby, others = block.scan()
            super_kmers.add(**others)
            if unit.first_position >= self.first_new:
                matches.add(**nearby)
        return Receipt({"runs": super_kmers.finish(), "matches": matches.finish()})

    def _compare_super_kmers(self, sent: Shuffled, unit: Partition) -> Receipt:
        """Matches the super-k-mers of each minimizer that has only equal ones, and asks for the others' windows."""
        originals, is_contested, is_wanted = np.empty(0, _SUPER_KMER), np.empty(0, bool), np.empty(0, bool)
        for block in sent.blocks(unit):  # in rising positions. Only the first with each minimizer is carried along
            records = join_records([originals, block])
            firsts = first_equal(records["seed"], records["seed"])
            is_first = firsts == np.arange(len(records))
            is_contested, is_wanted = (np.append(old, np.zeros(len(block), bool)) for old in (is_contested, is_wanted))
            is_contested[firsts[records["content"] != records["content"][firsts]]] = True
            is_wanted[firsts[~is_first & (records["position"] >= self.first_new)]] = True
            originals, is_contested, is_wanted = records.compress(is_first), is_contested[is_first], is_wanted[is_first]
        originals, is_contested = originals.compress(is_wanted), is_contested[is_wanted]

        asked, matches = RunWriter(sent.folder, self.order.by_position(_CONTESTED)), self._match_writer()
        windows = 0
        for block in sent.blocks(unit) if len(originals) else ():
            seeds = np.concatenate([originals["seed"], block["seed"]])
            firsts = first_equal(seeds, seeds)[len(originals) :]
            block, firsts = block.compress(firsts < len(originals)), firsts[firsts < len(originals)]
            contested = block.compress(is_contested[firsts])
            asked.add(position=contested["position"], count=contested["count"])
            windows += int(contested["count"].sum())
            positions, sources = block["position"], originals["position"][firsts]
            is_a_copy = ~is_contested[firsts] & (positions > sources) & (positions >= self.first_new)
            matches.add(position=positions[is_a_copy], source=sources[is_a_copy], count=block["count"][is_a_copy])
        return Receipt({"runs": asked.finish(), "matches": matches.finish()}, facts={"windows": windows})

    def _send_windows(self, contested: Shuffled, by_hash: ByHash, unit: TokenRange) -> Receipt:
        """Sends each contested window to the partition of its hash."""
        asked, windows = contested.read(unit), RunWriter(contested.folder, by_hash)
        asked = asked.take(np.argsort(asked["position"]))
        for block in self._blocks(unit) if len(asked) else ():
            low, high = asked["position"].searchsorted([block.position, block.position + BLOCK_TOKENS])
            if low < high:
                starts = asked["position"][low:high] - block.position
                windows.add(**block.hash_windows(expand_ranges(starts, starts + asked["count"][low:high])))
        return Receipt({"runs": windows.finish()})

    def _compare_windows(self, sent: Shuffled, unit: Partition) -> Receipt:
        """Matches each new window with the first that has its hash."""
        originals, matches = np.empty(0, _WINDOW), self._match_writer()
        for block in sent.blocks(unit):  # in rising positions
            records = join_records([originals, block])
            firsts, positions = first_equal(records["hash"], records["check"]), records["position"]
            is_first = firsts == np.arange(len(records))
            copies = np.flatnonzero(~is_first & (positions >= self.first_new))
            matches.add(position=positions[copies], source=positions[firsts[copies]], count=1)
            originals = records.compress(is_first)
        return Receipt({"matches": matches.finish()})

    def _match_writer(self) -> RunWriter:
        return RunWriter(self.order.dataset.folder, self.order.by_position(MATCH))

    def _blocks(self, unit: TokenRange) -> Iterator[Block]:
        """A unit's tokens in blocks, each with the further tokens that its last window needs."""
        order, part, length = self.order, self.order.parts[unit.part], self.order.min_tokens
        stop = min(part.first_token + unit.stop + length - 1, part.stop_token)
        ids = order.ids[part.split].values.fetch(part.first_token + unit.start, stop)
        check_ids(ids, order.dataset.vocabulary.id_limit, order.dataset.folder.url)
        # A window that crosses the end of a later row has crossed the end of one of these.
        row_ends = order.row_bounds(unit.part, *order.rows_touching(unit))[1:] - unit.first_position
        unknown_id = TokenText.of(order.dataset).unknown_id
        for low, high in ranges(0, len(ids) - length + 1, BLOCK_TOKENS):
            heartbeat.beat()
            first, last = row_ends.searchsorted([low, high + length - 1], "right")
            own_ids = ids[low : high + length - 1].astype(np.uint32)
            yield Block(unit.first_position + low, own_ids, row_ends[first:last] - low, length, unknown_id)
