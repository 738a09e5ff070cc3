"""The fast engines. Each takes a pipeline that the guard has passed, in a spelling that fastokens runs quickly.

An engine need not be right on every text, but it must say on which it may be wrong. Those go to the reference.
"""

import json
import unicodedata
from functools import cached_property
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from shardmill.formats.arrays import Array, Lazy, edges_of, spread
from shardmill.jobs.tokenizer.cuts import Cutter

Config = dict[str, Any]  # a tokenizer.json, or a part of one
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

    def encode(self, texts: list[str]) -> Attempt: ...


class _Fastokens(Lazy):
    name = "fastokens"

    def __init__(self, config: Config, special_as_text: bool) -> None:
        self._serialized, self._special_as_text = json.dumps(config, ensure_ascii=False), special_as_text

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
        self.cutter, self.tokens_are_the_bytes = _cutter_for(config, prefix_space), not prefix_space

    def encode(self, texts: list[str]) -> Attempt:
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
        self.cutter = _cutter_for(config, prefix_space=False)
        self._spelled = np.array([id_ for ids in spelled for id_ in ids], "<u4")
        self._spelled_edges = edges_of(list(map(len, spelled)))

    def encode(self, texts: list[str]) -> Attempt:
        attempt = super().encode(texts)
        if not len(places := np.flatnonzero(attempt.ids >= self._first_spare)):
            return attempt
        spares = attempt.ids[places] - self._first_spare
        starts, stops = self._spelled_edges[spares], self._spelled_edges[spares + 1]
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
        self._leading_mark = leading_mark
        self._added_ids = np.array([token["id"] for token in config["added_tokens"]], "<u4")

    def encode(self, texts: list[str]) -> Attempt:
        if self._leading_mark == "never":
            return self._run(texts)
        attempt = self._run(list(map(self._with_its_mark, texts)))
        added = np.flatnonzero(np.isin(attempt.ids, self._added_ids))
        attempt.doubtful.extend(np.unique(_texts_at(added, attempt.lengths)).tolist())
        return attempt

    def _with_its_mark(self, text: str) -> str:
        has_one = self._leading_mark == "if missing" and text.startswith((" ", SPACE_MARK))
        return text if has_one or not text else f" {text}"


def _texts_at(places: Array, lengths: Array) -> Array:
    return np.asarray(lengths.cumsum().searchsorted(places, "right"))


def _cutter_for(config: Config, prefix_space: bool) -> Cutter:
    return Cutter(tuple(token["content"] for token in config["added_tokens"] if token["content"]), prefix_space)


def _ids_of_numerals(config: Config) -> dict[str, list[int]]:
    """The reference's library decides what a numeral is. Its Unicode may be newer than Python's."""
    from tokenizers import Tokenizer, pre_tokenizers

    characters = map(chr, range(_PLANES_WITH_NUMERALS))
    candidates = [each for each in characters if unicodedata.category(each) in ("Nd", "Nl", "No", "Cn")]
    parts = pre_tokenizers.Digits(individual_digits=True).pre_tokenize_str(f"aa{'aa'.join(candidates)}aa")
    numerals = [part for part, _ in parts if len(part) == 1]
    reference = Tokenizer.from_str(json.dumps(config | {"added_tokens": []}))
    return {numeral: reference.encode(numeral, add_special_tokens=False).ids for numeral in numerals}
