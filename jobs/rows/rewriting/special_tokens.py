"""Special tokens that a source dataset holds as tokens, beyond the BOS and EOS that its options name.

An import has them, and so does a dataset made with --special-as-tokens. Decoding spells them out, and the new tokenizer
would encode the spelling. So one at either end of a row is taken for its BOS or EOS, and left out unless it is to stay
a token. One inside a row may be a separator or part of a chat, and only the user can say what it is to become.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shardmill.base.arrays import groups, ranges
from shardmill.formats.dataset import Dataset
from shardmill.jobs.inputs.rows import Rejected, bad_row
from shardmill.jobs.stored.rows import Rows
from shardmill.jobs.tokenizer.special_text import SPECIAL_TEXT

_BLOCK_IDS = 1 << 22


def holds_special_tokens(source: Dataset) -> bool:
    """Whether the rows may have special tokens that were meant as tokens.

    Before version 3 every mention of one became the token. Where few rows have any, they are such mentions.
    """
    manifest = source.manifest
    if not manifest.traits.has_ids or manifest.options.get("special_as_text"):
        return False
    if "eos_id" not in manifest.options:  # an import
        return True
    holding = manifest.ledger.notes.get(SPECIAL_TEXT, 0)
    return 2 * holding > manifest.ledger.written if manifest.version < 3 else holding > 0


class Ends(NamedTuple):
    """The special tokens to remove from the two ends of a decoded row, and those to put back there."""

    remove_first: str = ""
    remove_last: str = ""
    restore_first: str = ""
    restore_last: str = ""

    def apply(self, pieces: Iterable[str]) -> Iterator[str]:
        """Mend a text that comes in pieces. No token lies in two of them."""
        filled = filter(None, pieces)
        held = self.restore_first + next(filled, "").removeprefix(self.remove_first)
        for piece in filled:
            yield held
            held = piece
        yield held.removesuffix(self.remove_last) + self.restore_last


@dataclass(frozen=True)
class SpecialTokenRule:
    """What becomes of a source's special tokens. `judge` applies it to a batch."""

    texts: dict[int, str]  # of the source's special tokens, by id
    bos_id: int | None  # that the source put around each row, and that decoding leaves out
    eos_id: int | None
    is_import: bool  # whose decoding leaves out any special token at either end
    as_text: bool  # whether the user lets those inside a row become text
    as_tokens: tuple[str, ...]  # those that become the new tokenizer's tokens
    new_eos: str | None  # which the job puts after each row

    def judge(self, rows: Rows) -> dict[int, Ends | Rejected]:
        """For each row that has special tokens: what to do at its ends, or why it is bad."""
        found_places, found_ids, offsets = [np.empty(0, np.int64)], [np.empty(0, np.int64)], rows.offsets
        for start, stop in ranges(int(offsets[0]), int(offsets[-1]), _BLOCK_IDS):
            block = rows.reader.content.values.fetch(start, stop)
            is_special = np.isin(block, list(self.texts))
            found_places.append(start + np.flatnonzero(is_special))
            found_ids.append(block[is_special])
        places, ids = np.concatenate(found_places), np.concatenate(found_ids)
        return {
            row: self._judge_row(dict(zip(places[own].tolist(), ids[own].tolist(), strict=True)), *offsets[row:][:2])
            for row, own in groups(offsets.searchsorted(places, "right") - 1)
        }

    def _judge_row(self, id_at: dict[int, int], start: int, stop: int) -> Ends | Rejected:
        start += start in id_at and id_at[start] == self.bos_id
        stop -= stop - 1 in id_at and id_at[stop - 1] == self.eos_id
        inside = {place: self.texts[id_] for place, id_ in id_at.items() if start <= place < stop}
        suffix, prefix = inside.pop(stop - 1, ""), inside.pop(start, "")
        if not self.as_text and (undecided := set(inside.values()).difference(self.as_tokens)):
            return bad_row(
                f"the stored row has the special token {min(undecided)} inside it. Pass --special-as-text to make "
                "that text, or --special-as-tokens if the new tokenizer has it too"
            )
        kept_prefix = prefix if prefix in self.as_tokens else ""
        kept_suffix = suffix if suffix in self.as_tokens and suffix != self.new_eos else ""
        removed = ("", "") if self.is_import else (prefix, suffix)
        return Ends(*removed, kept_prefix, kept_suffix)
