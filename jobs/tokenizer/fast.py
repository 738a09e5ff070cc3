"""The fast engines. Each takes a pipeline that the guard has passed.

An engine need not be right on every text, but it must say on which it may be wrong. Those go to the reference.
"""

import unicodedata
from functools import cached_property
from itertools import pairwise, product
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from shardmill.base.arrays import Array, Lazy, offsets_of, spread
from shardmill.jobs.tokenizer.cuts import Cutter
from shardmill.jobs.tokenizer.tokenizer_json import Config, as_json
from shardmill.jobs.tokenizer.word_cache import Boundaries, EncodeAll, WordCache

SPACE_MARK = "\u2581"
_PLANES_WITH_NUMERALS = 0x20000


class Attempt(NamedTuple):
    ids: Array  # of all texts, end to end
    lengths: Array
    doubtful: list[int]  # the texts whose ids are not to be trusted


class FastEngine(Protocol):
    name: str
    cutter: Cutter | None  # if a long text can be encoded in pieces
    tokens_are_the_bytes: bool  # whether the tokens' bytes lie end to end as the text's do, short of normalising

    def warm(self) -> None:
        """Build what `encode` needs, so far as that can be done beside another thread."""

    def encode(self, texts: list[str], reference: EncodeAll) -> Attempt: ...


class _Fastokens(Lazy):
    name = "fastokens"

    def __init__(self, config: Config, special_as_text: bool) -> None:
        self._serialized, self._special_as_text = as_json(_with_merges_as_text(config)), special_as_text

    def warm(self) -> None:
        self._run([])

    def _run(self, texts: list[str]) -> Attempt:
        try:
            ids, offsets = self._tokenizer.encode_batch_flat(texts, split_special_tokens=self._special_as_text)
            return Attempt(np.frombuffer(ids, "<u4"), np.diff(np.frombuffer(offsets, "<i8")), [])
        except ValueError:  # the vocabulary lacks one of the bytes
            if len(texts) == 1:
                return Attempt(np.empty(0, "<u4"), np.zeros(1, np.int64), [0])
        middle = len(texts) // 2
        first, second = self._run(texts[:middle]), self._run(texts[middle:])
        doubtful = first.doubtful + [middle + number for number in second.doubtful]
        return Attempt(np.append(first.ids, second.ids), np.append(first.lengths, second.lengths), doubtful)

    @cached_property
    def _tokenizer(self) -> Any:
        import fastokens

        try:
            return fastokens.Tokenizer.from_json_str(self._serialized)
        except ValueError as error:  # which `_run` would take for a fault of the texts
            raise RuntimeError(str(error)) from None


class ByteLevel(_Fastokens):
    cutter: Cutter | None

    def __init__(self, config: Config, special_as_text: bool, prefix_space: bool) -> None:
        super().__init__(config, special_as_text)
        self.cutter, self.tokens_are_the_bytes = _cutter_for(config, only_at_spaces=prefix_space), not prefix_space

    def encode(self, texts: list[str], reference: EncodeAll) -> Attempt:
        """The two libraries' regular expressions differ on the long s and the Mongolian vowel separator."""
        attempt = self._run(texts)
        attempt.doubtful.extend(number for number, text in enumerate(texts) if "\u017f" in text or "\u180e" in text)
        return attempt


class SingleDigits(ByteLevel):
    """GPT-2's pattern after a step that sets each numeral apart, which fastokens runs slowly.

    An added token is set apart in the same way, and quickly. So each numeral becomes one: under its own id if it is
    an ASCII digit, and else under a spare id, which is then replaced.
    """

    def __init__(self, config: Config, special_as_text: bool) -> None:
        taken = {token["content"]: token["id"] for token in config["added_tokens"]}
        self._first_spare = max(*config["model"]["vocab"].values(), *taken.values()) + 1
        tokens, spelled = list(config["added_tokens"]), list[list[int]]()
        for numeral, ids in _ids_of_numerals(config).items():
            if numeral not in taken:
                if len(ids) == 1 and numeral.isascii():
                    id_ = ids[0]
                else:
                    id_ = self._first_spare + len(spelled)
                    spelled.append(ids)
                flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "special"), False)
                tokens.append({"id": id_, "content": numeral, "normalized": True, **flags})
        super().__init__(config | {"added_tokens": tokens}, special_as_text, prefix_space=False)
        self.cutter = _cutter_for(config, only_at_spaces=False)
        self._spelled = np.array([id_ for ids in spelled for id_ in ids], "<u4")
        self._spelled_offsets = offsets_of(list(map(len, spelled)))

    def encode(self, texts: list[str], reference: EncodeAll) -> Attempt:
        attempt = super().encode(texts, reference)
        if not len(places := np.flatnonzero(attempt.ids >= self._first_spare)):
            return attempt
        spares = attempt.ids[places] - self._first_spare
        starts, stops = self._spelled_offsets[spares], self._spelled_offsets[spares + 1]
        before = np.repeat(places - np.arange(len(places)), stops - starts)
        ids = np.insert(np.delete(attempt.ids, places), before, self._spelled[spread(starts, stops)])
        gained = np.bincount(_texts_at(places, attempt.lengths), stops - starts - 1, len(texts))
        return Attempt(ids, attempt.lengths + gained.astype(np.int64), attempt.doubtful)


class SentencePiece(_Fastokens):
    """BPE over characters, with a mark for each space. fastokens runs it only without a leading mark, so we add that.

    What follows an added token may get such a mark too, by rules that vary. Those texts are left to the reference.
    """

    cutter: Cutter | None = None
    tokens_are_the_bytes = False

    def __init__(
        self, config: Config, special_as_text: bool, leading_mark: Literal["never", "if missing", "always"]
    ) -> None:
        super().__init__(config, special_as_text)
        self._leading_mark, self._words = leading_mark, WordCache(_between_merges(config))
        added = config["added_tokens"]
        self._doubtful_ids = [token["id"] for token in added if leading_mark != "never" or _looks_around(token)]

    def encode(self, texts: list[str], reference: EncodeAll) -> Attempt:
        ids, lengths = self._words.encode(list(map(self._with_its_mark, texts)), self._encode_words)
        return Attempt(ids, lengths, _texts_with(self._doubtful_ids, ids, lengths))

    def _encode_words(self, words: list[str]) -> tuple[Array, Array]:
        ids, lengths, failed = self._run(words)
        assert not failed, "the guard has seen a token for every byte"
        return ids, lengths

    def _with_its_mark(self, text: str) -> str:
        has_one = self._leading_mark == "if missing" and text.startswith((" ", SPACE_MARK))
        return text if self._leading_mark == "never" or has_one or not text else f" {text}"


class CachedReference:
    """For WordPiece and Unigram, which no other library runs exactly: the reference, on each distinct word once."""

    name = "word cache"
    cutter: Cutter | None
    tokens_are_the_bytes = False

    def __init__(self, config: Config, boundaries: Boundaries) -> None:
        for token in config["added_tokens"]:
            boundaries.forbid_within(token["content"])
        self._words, self.cutter = WordCache(boundaries), _cutter_for(config, only_at_spaces=True)
        self._doubtful_ids = [token["id"] for token in config["added_tokens"] if _looks_around(token)]

    def warm(self) -> None:
        """The reference is all that it needs."""

    def encode(self, texts: list[str], reference: EncodeAll) -> Attempt:
        ids, lengths = self._words.encode(texts, reference)
        return Attempt(ids, lengths, _texts_with(self._doubtful_ids, ids, lengths))


def _with_merges_as_text(config: Config) -> Config:
    """The format's older spelling, "a b", which loads in a quarter less time. It cannot spell a token with a space."""
    model = config["model"]
    merges = list(map(" ".join, model["merges"]))
    if "".join(merges).count(" ") != len(merges):
        return config
    return config | {"model": model | {"merges": merges}}


def _between_merges(config: Config) -> Boundaries:
    """BPE joins two characters only by a merge whose halves end and begin with them, or within an added token."""
    pairs = {left[-1] + right[0] for left, right in config["model"]["merges"]}
    for token in config["added_tokens"]:
        pairs.update(map("".join, pairwise(token["content"].replace(" ", SPACE_MARK))))
    boundaries = Boundaries()
    boundaries.allow(range(256), range(256))
    for first, second in pairs:
        for before, after in product(_spellings(first), _spellings(second)):
            boundaries.forbid_within(before + after)
    return boundaries


def _spellings(character: str) -> str:
    return f" {SPACE_MARK}" if character == SPACE_MARK else character


def _looks_around(added_token: Config) -> bool:
    """Then a word that holds it may have other ids alone than in its text."""
    return any(added_token[flag] for flag in ("single_word", "lstrip", "rstrip"))


def _texts_with(wanted: list[int], ids: Array, lengths: Array) -> list[int]:
    return list(np.unique(_texts_at(np.flatnonzero(np.isin(ids, wanted)), lengths)).tolist())


def _texts_at(places: Array, lengths: Array) -> Array:
    return np.asarray(lengths.cumsum().searchsorted(places, "right"))


def _cutter_for(config: Config, only_at_spaces: bool) -> Cutter:
    return Cutter(tuple(token["content"] for token in config["added_tokens"] if token["content"]), only_at_spaces)


def _ids_of_numerals(config: Config) -> dict[str, list[int]]:
    """The reference's library decides what a numeral is. Its Unicode may be newer than Python's."""
    from tokenizers import Tokenizer, pre_tokenizers

    characters = map(chr, range(_PLANES_WITH_NUMERALS))
    candidates = [each for each in characters if unicodedata.category(each) in ("Nd", "Nl", "No", "Cn")]
    parts = pre_tokenizers.Digits(individual_digits=True).pre_tokenize_str(f"aa{'aa'.join(candidates)}aa")
    numerals = [part for part, _ in parts if len(part) == 1]
    reference = Tokenizer.from_str(as_json(config | {"added_tokens": []}))
    return {numeral: reference.encode(numeral, add_special_tokens=False).ids for numeral in numerals}
