"""The fast engines that cut a text into words, and encode each new word with a compiled model."""

from functools import partial
from itertools import pairwise, product
from typing import Literal

import numpy as np

from shardmill.base.arrays import Array
from shardmill.jobs.tokenizer.fast import EncodeAll, FastEngine, FastResult, cutter_for, spliced, texts_at
from shardmill.jobs.tokenizer.tokenizer_json import METASPACE, Config, depends_on_neighbours
from shardmill.jobs.tokenizer.words.bpe import UNSURE, Bpe
from shardmill.jobs.tokenizer.words.cache import Boundaries, WordCache
from shardmill.jobs.tokenizer.words.normalizing import DOUBT, Normalizer
from shardmill.jobs.tokenizer.words.trie import Trie
from shardmill.jobs.tokenizer.words.unigram import Unigram
from shardmill.jobs.tokenizer.words.wordpiece import WordPiece

DummyPrefix = Literal["never", "if missing", "always"]  # when SentencePiece puts a space before a text


class SentencePiece(FastEngine):
    """SentencePiece BPE, as in Gemma and Llama 2: merges of characters, with a metaspace for each space."""

    name = "word cache"

    def __init__(self, config: Config, special_as_text: bool, dummy_prefix: DummyPrefix) -> None:
        self._dummy_prefix, self._words = dummy_prefix, WordCache(_boundaries_no_merge_crosses(config))
        self._model = Bpe(config, special_as_text, has_dummy_prefix=dummy_prefix != "never")

    def encode(self, texts: list[str], reference: EncodeAll) -> FastResult:
        ids, lengths = self._words.encode(list(map(self._with_dummy_prefix, texts)), self._model.encode)
        return FastResult(ids, lengths, _texts_with([UNSURE], ids, lengths))

    def _with_dummy_prefix(self, text: str) -> str:
        has_one = self._dummy_prefix == "if missing" and text.startswith((" ", METASPACE))
        return text if self._dummy_prefix == "never" or has_one or not text else f" {text}"


class NormalizedWords(FastEngine):
    """WordPiece and Unigram. A word with an added token, or one that the normalizer doubts, goes to the reference."""

    name = "word cache"

    def __init__(self, config: Config, boundaries: Boundaries, model: WordPiece | Unigram) -> None:
        added, self._normalizer, self._model = config["added_tokens"], Normalizer(config), model
        for token in added:
            boundaries.forbid_within(token["content"])
        self._words, self.cutter = WordCache(boundaries), cutter_for(config, only_at_spaces=True)
        self._fallback_ids = [token["id"] for token in added if depends_on_neighbours(token)]
        self._in_raw_text = Trie({token["content"].encode(): 0 for token in added})
        normalized = [self._normalizer.of_token(token["content"]) for token in added if token["normalized"]]
        self._in_normalized_text = Trie(dict.fromkeys([DOUBT, *normalized], 0))

    def encode(self, texts: list[str], reference: EncodeAll) -> FastResult:
        ids, lengths = self._words.encode(texts, partial(self._encode_words, reference))
        return FastResult(ids, lengths, _texts_with(self._fallback_ids, ids, lengths))

    def _encode_words(self, reference: EncodeAll, data: Array, offsets: Array) -> tuple[Array, Array]:
        normalized = self._normalizer(data, offsets)
        ids, lengths = self._model.encode(*normalized)
        is_unsure = self._in_raw_text.is_found_in(data, offsets) | self._in_normalized_text.is_found_in(*normalized)
        if not (unsure := np.flatnonzero(is_unsure).tolist()):
            return ids, lengths
        words = [data[offsets[word] : offsets[word + 1]].tobytes().decode() for word in unsure]
        return spliced(ids, lengths, unsure, *reference(words))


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


def _texts_with(wanted: list[int], ids: Array, lengths: Array) -> list[int]:
    """The indices of the texts that hold any of the `wanted` ids."""
    return list(np.unique(texts_at(np.flatnonzero(np.isin(ids, wanted)), lengths)).tolist())
