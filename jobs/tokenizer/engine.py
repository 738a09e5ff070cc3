"""Texts to ids in a worker, with a fast engine where there is one and the reference behind it.

A fast engine names the texts on which it may be wrong, and the reference encodes those. To catch what nobody foresaw,
about one text in 1,000 is also *audited*: encoded by both, and compared. The text's hash chooses it, so a rerun audits
the same ones.

A worker needs transformers, which takes seconds to import and brings torch, only for a tokenizer with its own code.
"""

import unicodedata
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, chain, pairwise
from typing import Any

import msgspec
import numpy as np

from shardmill.base.arrays import Array, Lazy, offsets_of
from shardmill.base.errors import ShardmillError
from shardmill.jobs.tokenizer.cuts import PIECE_CHARACTERS, Cutter
from shardmill.jobs.tokenizer.fast import FastEngine, spliced
from shardmill.jobs.tokenizer.reference import ids_of, open_from_files
from shardmill.jobs.tokenizer.special_text import aliases_of, renamed
from shardmill.jobs.tokenizer.tokenizer_json import as_json, rebuild_backend

AUDIT_ONE_IN = 1000
_REFERENCE_BATCH = 32


@dataclass
class Engine(Lazy):
    """A picklable tokenizer with the reference's ids. `LoadedTokenizer.choose_engine` makes one."""

    backend: str | None  # the tokenizer.json that the reference runs, or None if its class has Python code of its own
    files: dict[str, bytes]  # without a backend, the files from which transformers loads that class
    trust_remote_code: bool
    special_as_text: bool
    fast: FastEngine | None = None  # one that has agreed with the reference while planning
    aliases: dict[str, str] = field(default_factory=dict)  # by special token, in an engine that `aliased` has made

    @property
    def cutter(self) -> Cutter | None:
        return self.fast.cutter if self.fast else None

    @cached_property
    def aliased(self) -> "Engine":
        """A reference engine that knows the special tokens only by their aliases (see `special_text.py`)."""
        if self.backend is None:
            return replace(self, special_as_text=True)
        aliases = aliases_of(config := msgspec.json.decode(self.backend))
        return replace(self, backend=as_json(renamed(config, aliases)), fast=None, aliases=aliases)

    def encode(self, texts: list[str], hashes: Array | None = None) -> tuple[Array, Array]:
        """All the texts' ids end to end, and each text's count. The texts' `hashes` choose which ones to audit."""
        if self.fast is None:
            return self._encode_by_reference(texts)
        audited = [] if hashes is None else np.flatnonzero(hashes % AUDIT_ONE_IN == 0).tolist()
        if self.cutter is None or max(map(len, texts), default=0) <= 4 * PIECE_CHARACTERS:
            return self._encode_and_audit(texts, audited)
        rows = [self._in_pieces(self.cutter, text, number in audited) for number, text in enumerate(texts)]
        return np.concatenate(rows), np.array([len(row) for row in rows])

    def _in_pieces(self, cutter: Cutter, text: str, is_audited: bool) -> Array:
        audited = [0] if is_audited else []
        return np.concatenate([self._encode_and_audit([piece], audited)[0] for piece in cutter.pieces([text])])

    def reference_ids(self, texts: list[str]) -> list[list[int]]:
        """Each text's ids from the reference, whatever fast engine there is."""
        if self.backend is None:
            return ids_of(self._auto_tokenizer, texts, self.special_as_text)
        batches = (texts[start : start + _REFERENCE_BATCH] for start in range(0, len(texts), _REFERENCE_BATCH))
        encoded = (self._reference.encode_batch_fast(batch, add_special_tokens=False) for batch in batches)
        return [encoding.ids for encoding in chain.from_iterable(encoded)]

    def token_mask(self, texts: list[str], ids: Array, lengths: Array, spans: list[list[tuple[int, int]]]) -> Array:
        """For each id of `encode(texts)`, whether its token overlaps one of its text's spans of characters.

        The reference gives each token's character offsets, but slowly. A fast engine gives none, but in byte-level BPE
        the tokens' bytes lie end to end, so their sizes give the offsets. `steps` gains one at each span's first token
        and loses one after its last, so its running sum is positive within the spans.
        """
        id_offsets, steps = offsets_of(lengths), np.zeros(len(ids) + 1, np.int8)
        byte_offsets = offsets_of(self._token_bytes[ids]) if self.fast and self.fast.tokens_are_the_bytes else None
        text_starts = [] if byte_offsets is None else byte_offsets[id_offsets].tolist()
        byte_spans: list[int] = []  # the start and the stop of each, among all the tokens' bytes
        for number, text in enumerate(texts):
            in_bytes = _utf8_offsets(text, [*chain.from_iterable(spans[number]), len(text)]) if text_starts else None
            if in_bytes and in_bytes[-1] == text_starts[number + 1] - text_starts[number]:
                byte_spans += [text_starts[number] + offset for offset in in_bytes[:-1]]
                continue
            # There is no fast engine, or something was normalized or dropped, so the tokens' bytes are not the text's.
            offsets = np.array(self._reference.encode(text, add_special_tokens=False).offsets).reshape(-1, 2)
            inside = np.zeros(len(offsets), bool)
            for start, stop in spans[number]:
                inside |= (offsets[:, 1] > start) & (offsets[:, 0] < stop)
            steps[id_offsets[number] : id_offsets[number + 1]] += inside
            steps[id_offsets[number] + 1 : id_offsets[number + 1] + 1] -= inside
        if byte_offsets is not None:
            np.add.at(steps, byte_offsets.searchsorted(byte_spans[0::2], "right") - 1, 1)
            np.add.at(steps, byte_offsets.searchsorted(byte_spans[1::2], "left"), -1)
        return steps[:-1].cumsum(dtype=np.int8) > 0

    def _encode_by_reference(self, texts: list[str]) -> tuple[Array, Array]:
        rows = self.reference_ids(texts)
        lengths = np.fromiter(map(len, rows), np.int64, len(rows))
        return np.fromiter(chain.from_iterable(rows), np.uint32, int(lengths.sum())), lengths

    def _encode_and_audit(self, texts: list[str], audited: list[int]) -> tuple[Array, Array]:
        """Encode with the fast engine, and compare the texts whose indices are `audited` with the reference."""
        ids, lengths = self._fast_or_reference(texts)
        for number in audited:
            start = int(lengths[:number].sum())
            if [ids[start : start + lengths[number]].tolist()] != self.reference_ids([texts[number]]):
                raise ShardmillError(
                    f"The fast engine and the reference differ on the text that begins {texts[number][:80]!r}. "
                    "Run again with --engine reference, and please report the tokenizer and the text."
                )
        return ids, lengths

    def _fast_or_reference(self, texts: list[str]) -> tuple[Array, Array]:
        """The fast engine's ids, with the reference's spliced in for the texts that must fall back."""
        assert self.fast
        ids, lengths, fallbacks = self.fast.encode(texts, self._encode_by_reference)
        if not fallbacks:
            return ids, lengths
        fallbacks = sorted(set(fallbacks))
        return spliced(ids, lengths, fallbacks, *self._encode_by_reference([texts[number] for number in fallbacks]))

    @cached_property
    def _reference(self) -> Any:
        backend = rebuild_backend(str(self.backend))
        backend.encode_special_tokens = self.special_as_text
        return backend

    @cached_property
    def _auto_tokenizer(self) -> Any:
        return open_from_files(self.files, self.trust_remote_code)

    @cached_property
    def _token_bytes(self) -> Array:
        """By id, how many bytes of text a token stands for. In byte-level BPE, each character of its name is one."""
        config = msgspec.json.decode(str(self.backend))
        sizes = {id_: len(token) for token, id_ in config["model"]["vocab"].items()}
        sizes |= {token["id"]: len(token["content"].encode()) for token in config["added_tokens"]}
        table = np.zeros(max(sizes) + 1, np.int32)
        table[list(sizes)] = list(sizes.values())
        return table


def split_rows(values: Array, lengths: Array) -> list[Array]:
    """Each text's part of some values that lie end to end, as the ids of `Engine.encode` do."""
    return [values[start:stop] for start, stop in pairwise(offsets_of(lengths).tolist())]


def _utf8_offsets(text: str, offsets: list[int]) -> list[int] | None:
    """Rising character offsets as byte offsets in UTF-8, or None where NFC might move them."""
    if text.isascii():
        return offsets
    if not unicodedata.is_normalized("NFC", text):
        return None
    return list(accumulate(len(text[start:stop].encode()) for start, stop in pairwise([0, *offsets])))
