"""The fast engines. Each takes only a tokenizer that `guard.py` has found to be of its family.

An engine need not be right on every text, but it must say on which it may be wrong. Those fall back to the reference.
"""

import unicodedata
from functools import cached_property
from itertools import pairwise, product
from typing import Any, Literal, NamedTuple

import numpy as np

from shardmill.base.arrays import Array, Lazy, expand_ranges, offsets_of
from shardmill.jobs.tokenizer.cuts import Cutter
from shardmill.jobs.tokenizer.tokenizer_json import Config, as_json
from shardmill.jobs.tokenizer.word_cache import Boundaries, EncodeAll, WordCache

METASPACE = "\u2581"  # how SentencePiece writes a space
DummyPrefix = Literal["never", "if missing", "always"]  # when SentencePiece puts a space before a text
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


class _Fastokens(FastEngine):
    """An engine that runs BPE through the fastokens library."""

    name = "fastokens"

    def __init__(self, config: Config, special_as_text: bool) -> None:
        self._serialized, self._special_as_text = as_json(_with_merges_as_text(config)), special_as_text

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


class ByteLevel(_Fastokens):
    """Byte-level BPE, as in GPT-2, Llama 3 and Qwen."""

    def __init__(self, config: Config, special_as_text: bool, prefix_space: bool) -> None:
        super().__init__(config, special_as_text)
        self.cutter, self.tokens_are_the_bytes = _cutter_for(config, only_at_spaces=prefix_space), not prefix_space

    def encode(self, texts: list[str], reference: EncodeAll) -> FastResult:
        """The regex engines of fastokens and the reference differ on U+017F and U+180E, so such texts fall back."""
        attempt = self._run(texts)
        attempt.fallbacks.extend(number for number, text in enumerate(texts) if "\u017f" in text or "\u180e" in text)
        return attempt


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
        self.cutter = _cutter_for(config, only_at_spaces=False)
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
        gained = np.bincount(_texts_at(positions, attempt.lengths), stops - starts - 1, len(texts))
        return FastResult(ids, attempt.lengths + gained.astype(np.int64), attempt.fallbacks)


class SentencePiece(_Fastokens):
    """SentencePiece BPE, as in Gemma and Llama 2: merges of characters, with a metaspace for each space.

    fastokens cannot add the dummy prefix, the space before a text, so this class does. The text after an added token
    may get such a space too, by rules that vary, so texts with added tokens then fall back to the reference.
    """

    def __init__(self, config: Config, special_as_text: bool, dummy_prefix: DummyPrefix) -> None:
        super().__init__(config, special_as_text)
        self._dummy_prefix, self._words = dummy_prefix, WordCache(_boundaries_no_merge_crosses(config))
        added = config["added_tokens"]
        self._fallback_ids = [
            token["id"] for token in added if dummy_prefix != "never" or _depends_on_neighbours(token)
        ]

    def encode(self, texts: list[str], reference: EncodeAll) -> FastResult:
        ids, lengths = self._words.encode(list(map(self._with_dummy_prefix, texts)), self._encode_words)
        return FastResult(ids, lengths, _texts_with(self._fallback_ids, ids, lengths))

    def _encode_words(self, words: list[str]) -> tuple[Array, Array]:
        ids, lengths, failed = self._run(words)
        assert not failed, "the guard has seen a token for every byte"
        return ids, lengths

    def _with_dummy_prefix(self, text: str) -> str:
        has_one = self._dummy_prefix == "if missing" and text.startswith((" ", METASPACE))
        return text if self._dummy_prefix == "never" or has_one or not text else f" {text}"


class CachedReference(FastEngine):
    """WordPiece and Unigram, which no other library runs exactly: the reference, on each distinct word once."""

    name = "word cache"

    def __init__(self, config: Config, boundaries: Boundaries) -> None:
        for token in config["added_tokens"]:
            boundaries.forbid_within(token["content"])
        self._words, self.cutter = WordCache(boundaries), _cutter_for(config, only_at_spaces=True)
        self._fallback_ids = [token["id"] for token in config["added_tokens"] if _depends_on_neighbours(token)]

    def encode(self, texts: list[str], reference: EncodeAll) -> FastResult:
        ids, lengths = self._words.encode(texts, reference)
        return FastResult(ids, lengths, _texts_with(self._fallback_ids, ids, lengths))


def _with_merges_as_text(config: Config) -> Config:
    """Write each merge in the older form "a b", which loads in a quarter less time, unless a token holds a space."""
    model = config["model"]
    merges = list(map(" ".join, model["merges"]))
    if "".join(merges).count(" ") != len(merges):
        return config
    return config | {"model": model | {"merges": merges}}


def _boundaries_no_merge_crosses(config: Config) -> Boundaries:
    """Where BPE never joins two characters: no merge meets between them, and no added token holds them."""
    pairs = {left[-1] + right[0] for left, right in config["model"]["merges"]}
    for token in config["added_tokens"]:
        pairs.update(map("".join, pairwise(token["content"].replace(" ", METASPACE))))
    boundaries = Boundaries()
    boundaries.allow(range(256), range(256))
    for first, second in pairs:
        for before, after in product(_sources_of(first), _sources_of(second)):
            boundaries.forbid_within(before + after)
    return boundaries


def _sources_of(character: str) -> str:
    """The characters of a text that the normalizer turns into this character of a token."""
    return f" {METASPACE}" if character == METASPACE else character


def _depends_on_neighbours(added_token: Config) -> bool:
    """Whether a word that holds this added token may have other ids alone than within its text."""
    return any(added_token[flag] for flag in ("single_word", "lstrip", "rstrip"))


def _texts_with(wanted: list[int], ids: Array, lengths: Array) -> list[int]:
    """The indices of the texts that hold any of the `wanted` ids."""
    return list(np.unique(_texts_at(np.flatnonzero(np.isin(ids, wanted)), lengths)).tolist())


def _texts_at(positions: Array, lengths: Array) -> Array:
    """For each position among a batch's ids, the index of the text that holds it."""
    return np.asarray(lengths.cumsum().searchsorted(positions, "right"))


def _cutter_for(config: Config, only_at_spaces: bool) -> Cutter:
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
