"""What a fast engine is, and those for byte-level BPE. Each takes only a tokenizer that `guard.py` has accepted.

An engine need not be right on every text, but it must say on which it may be wrong. Those fall back to the reference.
"""

import unicodedata
from collections.abc import Callable
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from shardmill.base.arrays import Array, Lazy, expand_ranges, offsets_of
from shardmill.jobs.tokenizer.cuts import Cutter
from shardmill.jobs.tokenizer.tokenizer_json import Config, as_json

EncodeAll = Callable[[list[str]], tuple[Array, Array]]  # gives all the ids end to end, and each text's count
_PLANES_WITH_NUMERALS = 0x20000


class FastResult(NamedTuple):
    """What a fast engine makes of a batch of texts."""

    ids: Array  # of all texts, end to end
    lengths: Array
    fallbacks: list[int]  # the indices of the texts whose ids may be wrong, and must come from the reference


class FastEngine(Lazy):
    """A faster way to the reference's ids, for one family of tokenizers. `guard.py` chooses among the subclasses."""

    name: str  # as a job's summary shows it
    cutter: Cutter | None = None  # where a long text can be encoded in pieces
    tokens_are_the_bytes = False  # whether the tokens' bytes, end to end, are the bytes of the normalized text

    def warm(self) -> None:
        """Build what `encode` needs, so far as that can be done while another thread runs the reference."""

    def encode(self, texts: list[str], reference: EncodeAll) -> FastResult:
        raise NotImplementedError


class ByteLevel(FastEngine):
    """Byte-level BPE, as in GPT-2, Llama 3 and Qwen, through the fastokens library."""

    name = "fastokens"

    def __init__(self, config: Config, special_as_text: bool, prefix_space: bool) -> None:
        self._serialized, self._special_as_text = as_json(_with_merges_as_text(config)), special_as_text
        self.cutter, self.tokens_are_the_bytes = cutter_for(config, only_at_spaces=prefix_space), not prefix_space

    def encode(self, texts: list[str], reference: EncodeAll) -> FastResult:
        """The regex engines of fastokens and the reference differ on U+017F and U+180E, so such texts fall back."""
        attempt = self._run(texts)
        attempt.fallbacks.extend(number for number, text in enumerate(texts) if "\u017f" in text or "\u180e" in text)
        return attempt

    def warm(self) -> None:
        self._run([])

    def _run(self, texts: list[str]) -> FastResult:
        """Encode a batch. One text that fastokens cannot encode fails the batch, so bisection finds it."""
        try:
            ids, offsets = self._tokenizer.encode_batch_flat(texts, split_special_tokens=self._special_as_text)
            return FastResult(np.frombuffer(ids, "<u4"), np.diff(np.frombuffer(offsets, "<i8")), [])
        except ValueError:  # the vocabulary lacks one of the bytes
            if len(texts) == 1:
                return FastResult(np.empty(0, "<u4"), np.zeros(1, np.int64), [0])
        middle = len(texts) // 2
        first, second = self._run(texts[:middle]), self._run(texts[middle:])
        fallbacks = first.fallbacks + [middle + number for number in second.fallbacks]
        return FastResult(np.append(first.ids, second.ids), np.append(first.lengths, second.lengths), fallbacks)

    @cached_property
    def _tokenizer(self) -> Any:
        import fastokens

        try:
            return fastokens.Tokenizer.from_json_str(self._serialized)
        except ValueError as error:  # which `_run` would take for a fault of the texts
            raise RuntimeError(str(error)) from None


class SingleDigits(ByteLevel):
    """Byte-level BPE with a `Digits` pre-tokenizer before GPT-2's, as in SmolLM2. fastokens runs that step slowly.

    The step isolates each numeral, and fastokens isolates an added token quickly. So each numeral becomes an added
    token. An ASCII digit keeps its own id. Any other numeral gets a spare id above the vocabulary, which `encode` then
    expands into the numeral's real ids.
    """

    def __init__(self, config: Config, special_as_text: bool) -> None:
        taken = {token["content"]: token["id"] for token in config["added_tokens"]}
        self._first_spare = max(*config["model"]["vocab"].values(), *taken.values()) + 1
        tokens, expansions = list(config["added_tokens"]), list[list[int]]()
        for numeral, ids in _ids_of_numerals(config).items():
            if numeral not in taken:
                if len(ids) == 1 and numeral.isascii():
                    id_ = ids[0]
                else:
                    id_ = self._first_spare + len(expansions)
                    expansions.append(ids)
                flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "special"), False)
                tokens.append({"id": id_, "content": numeral, "normalized": True, **flags})
        super().__init__(config | {"added_tokens": tokens}, special_as_text, prefix_space=False)
        self.cutter = cutter_for(config, only_at_spaces=False)
        self._expansion_ids = np.array([id_ for ids in expansions for id_ in ids], "<u4")
        self._expansion_offsets = offsets_of(list(map(len, expansions)))

    def encode(self, texts: list[str], reference: EncodeAll) -> FastResult:
        attempt = super().encode(texts, reference)
        if not len(positions := np.flatnonzero(attempt.ids >= self._first_spare)):
            return attempt
        spares = attempt.ids[positions] - self._first_spare
        starts, stops = self._expansion_offsets[spares], self._expansion_offsets[spares + 1]
        before = np.repeat(positions - np.arange(len(positions)), stops - starts)
        ids = np.insert(np.delete(attempt.ids, positions), before, self._expansion_ids[expand_ranges(starts, stops)])
        gained = np.bincount(texts_at(positions, attempt.lengths), stops - starts - 1, len(texts))
        return FastResult(ids, attempt.lengths + gained.astype(np.int64), attempt.fallbacks)


def _with_merges_as_text(config: Config) -> Config:
    """Write each merge in the older form "a b", which loads in a quarter less time, unless a token holds a space."""
    model = config["model"]
    merges = list(map(" ".join, model["merges"]))
    if "".join(merges).count(" ") != len(merges):
        return config
    return config | {"model": model | {"merges": merges}}


def spliced(ids: Array, lengths: Array, rows: list[int], new_ids: Array, new_lengths: Array) -> tuple[Array, Array]:
    """Replace the ids of some rows, whose indices rise. Both sets of ids lie end to end, with each row's count."""
    offsets, parts, done = offsets_of(lengths), [], 0
    for row, (start, stop) in zip(rows, pairwise(offsets_of(new_lengths).tolist()), strict=True):
        parts += [ids[done : offsets[row]], new_ids[start:stop]]
        done = offsets[row + 1]
    lengths = lengths.copy()
    lengths[rows] = new_lengths
    return np.concatenate([*parts, ids[done:]]), lengths


def texts_at(positions: Array, lengths: Array) -> Array:
    """For each position among a batch's ids, the index of the text that holds it."""
    return np.asarray(lengths.cumsum().searchsorted(positions, "right"))


def cutter_for(config: Config, only_at_spaces: bool) -> Cutter:
    return Cutter(tuple(token["content"] for token in config["added_tokens"] if token["content"]), only_at_spaces)


def _ids_of_numerals(config: Config) -> dict[str, list[int]]:
    """Each numeral with its ids. `tokenizers` says what a numeral is, since its Unicode may be newer than Python's."""
    from tokenizers import Tokenizer, pre_tokenizers

    characters = map(chr, range(_PLANES_WITH_NUMERALS))
    candidates = [each for each in characters if unicodedata.category(each) in ("Nd", "Nl", "No", "Cn")]
    parts = pre_tokenizers.Digits(individual_digits=True).pre_tokenize_str(f"aa{'aa'.join(candidates)}aa")
    numerals = [part for part, _ in parts if len(part) == 1]
    reference = Tokenizer.from_str(as_json(config | {"added_tokens": []}))
    return {numeral: reference.encode(numeral, add_special_tokens=False).ids for numeral in numerals}
