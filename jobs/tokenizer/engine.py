"""Texts to ids, in a worker. No engine needs transformers, which takes seconds to import and brings torch."""

import unicodedata
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any

import msgspec
import numpy as np

from shardmill.base.arrays import Array, Lazy, offsets_of
from shardmill.base.errors import ShardmillError
from shardmill.jobs.tokenizer.cuts import PIECE_CHARACTERS, Cutter
from shardmill.jobs.tokenizer.fast import FastEngine
from shardmill.jobs.tokenizer.reference import in_a_folder, open_reference
from shardmill.jobs.tokenizer.special_text import aliases_of, renamed
from shardmill.jobs.tokenizer.tokenizer_json import as_json, rebuild_backend

AUDIT_ONE_IN = 1000
_REFERENCE_BATCH = 32


@dataclass
class Engine(Lazy):
    backend: str | None  # the `tokenizers` object that the reference runs, or None if it runs Python code
    files: dict[str, bytes]  # the original files, for the latter case
    trust_remote_code: bool
    special_as_text: bool
    fast: FastEngine | None = None  # one that has been shown to be safe

    @property
    def cutter(self) -> Cutter | None:
        return self.fast.cutter if self.fast else None

    @cached_property
    def aliased(self) -> tuple["Engine", dict[str, str]]:
        """A reference engine that knows the special tokens only by aliases, and the alias of each."""
        if self.backend is None:
            return replace(self, special_as_text=True), {}
        aliases = aliases_of(config := msgspec.json.decode(self.backend))
        return replace(self, backend=as_json(renamed(config, aliases)), fast=None), aliases

    def encode(self, texts: list[str], hashes: Array | None = None) -> tuple[Array, Array]:
        """All the ids end to end, and each text's count. `hashes` choose the texts to audit."""
        if self.fast is None:
            return self._encode_by_reference(texts)
        audited = [] if hashes is None else np.flatnonzero(hashes % AUDIT_ONE_IN == 0).tolist()
        if self.cutter is None or max(map(len, texts), default=0) <= 4 * PIECE_CHARACTERS:
            return self._guarded(texts, audited)
        rows = [self._in_pieces(self.cutter, text, number in audited) for number, text in enumerate(texts)]
        return np.concatenate(rows), np.array([len(row) for row in rows])

    def _in_pieces(self, cutter: Cutter, text: str, is_audited: bool) -> Array:
        audited = [0] if is_audited else []
        return np.concatenate([self._guarded([piece], audited)[0] for piece in cutter.pieces([text])])

    def reference_ids(self, texts: list[str]) -> list[list[int]]:
        if self.backend is None:
            call = self._auto_tokenizer
            return [
                call(text, add_special_tokens=False, split_special_tokens=self.special_as_text)["input_ids"]
                for text in texts
            ]
        return [
            encoding.ids
            for start in range(0, len(texts), _REFERENCE_BATCH)
            for encoding in self._reference.encode_batch_fast(
                texts[start : start + _REFERENCE_BATCH], add_special_tokens=False
            )
        ]

    def overlaps(self, texts: list[str], ids: Array, lengths: Array, spans: list[list[tuple[int, int]]]) -> Array:
        """For each id of `encode(texts)`, whether its token overlaps one of its text's spans of characters.

        The fast engine gives no offsets, but its tokens' bytes lie end to end. `steps` gains one at each span's first
        token and loses one after its last, so its running sum is positive within the spans.
        """
        edges, steps = offsets_of(lengths), np.zeros(len(ids) + 1, np.int8)
        byte_ends = offsets_of(self._token_bytes[ids]) if self.fast and self.fast.tokens_are_the_bytes else None
        bounds: list[int] = []
        text_starts = [] if byte_ends is None else byte_ends[edges].tolist()
        for number, text in enumerate(texts):
            places = _byte_places(text, [*chain.from_iterable(spans[number]), len(text)]) if text_starts else None
            if places and places.pop() == text_starts[number + 1] - text_starts[number]:
                bounds += [text_starts[number] + place for place in places]
                continue
            # Something was normalised or dropped, so the tokens' bytes are not the text's.
            offsets = np.array(self._reference.encode(text, add_special_tokens=False).offsets).reshape(-1, 2)
            inside = np.zeros(len(offsets), bool)
            for start, stop in spans[number]:
                inside |= (offsets[:, 1] > start) & (offsets[:, 0] < stop)
            steps[edges[number] : edges[number + 1]] += inside
            steps[edges[number] + 1 : edges[number + 1] + 1] -= inside
        if byte_ends is not None:
            np.add.at(steps, byte_ends.searchsorted(bounds[0::2], "right") - 1, 1)
            np.add.at(steps, byte_ends.searchsorted(bounds[1::2], "left"), -1)
        return steps[:-1].cumsum(dtype=np.int8) > 0

    def _encode_by_reference(self, texts: list[str]) -> tuple[Array, Array]:
        rows = self.reference_ids(texts)
        lengths = np.fromiter(map(len, rows), np.int64, len(rows))
        return np.fromiter(chain.from_iterable(rows), np.uint32, int(lengths.sum())), lengths

    def _guarded(self, texts: list[str], audited: list[int]) -> tuple[Array, Array]:
        ids, lengths = self._fast_or_reference(texts)
        edges = offsets_of(lengths) if audited else lengths
        for number in audited:
            if ids[edges[number] : edges[number + 1]].tolist() != self.reference_ids([texts[number]])[0]:
                raise ShardmillError(
                    f"The fast engine and the reference differ on the text that begins {texts[number][:80]!r}. "
                    "Run again with --engine reference, and please report the tokenizer and the text."
                )
        return ids, lengths

    def _fast_or_reference(self, texts: list[str]) -> tuple[Array, Array]:
        assert self.fast
        ids, lengths, doubtful = self.fast.encode(texts, self._encode_by_reference)
        if not doubtful:
            return ids, lengths
        edges, doubtful, parts, done = offsets_of(lengths), sorted(set(doubtful)), [], 0
        for number, own in zip(doubtful, self.reference_ids([texts[number] for number in doubtful]), strict=True):
            parts += [ids[done : edges[number]], np.array(own, ids.dtype)]
            done, lengths[number] = edges[number + 1], len(own)
        return np.concatenate([*parts, ids[done:]]), lengths

    @cached_property
    def _reference(self) -> Any:
        backend = rebuild_backend(str(self.backend))
        backend.encode_special_tokens = self.special_as_text
        return backend

    @cached_property
    def _auto_tokenizer(self) -> Any:
        with in_a_folder(self.files) as folder:
            return open_reference(folder, self.trust_remote_code)

    @cached_property
    def _token_bytes(self) -> Array:
        """In byte-level BPE, each character of a token's name is one byte."""
        config = msgspec.json.decode(str(self.backend))
        sizes = {id_: len(token) for token, id_ in config["model"]["vocab"].items()}
        sizes |= {token["id"]: len(token["content"].encode()) for token in config["added_tokens"]}
        table = np.zeros(max(sizes) + 1, np.int32)
        table[list(sizes)] = list(sizes.values())
        return table


def _byte_places(text: str, places: list[int]) -> list[int] | None:
    """Rising character offsets as UTF-8 offsets, or None where NFC might move them."""
    if text.isascii():
        return places
    if not unicodedata.is_normalized("NFC", text):
        return None
    found, previous = [0], 0
    for place in places:
        found.append(found[-1] + len(text[previous:place].encode()))
        previous = place
    return found[1:]
