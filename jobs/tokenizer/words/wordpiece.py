"""WordPiece on normalized text: from the left, always the longest token. A word that this fails on is unknown."""

import numpy as np

from shardmill.base.arrays import Array
from shardmill.jobs.text.compiled import compiled, get
from shardmill.jobs.tokenizer.tokenizer_json import Config
from shardmill.jobs.tokenizer.words.trie import NONE, ROOT, Trie, child, longest_match
from shardmill.jobs.tokenizer.words.utf8 import is_continuation

_SPACE = ord(" ")


class WordPiece:
    """The model of a tokenizer.json that `guard.py` has accepted."""

    def __init__(self, model: Config) -> None:
        self._tokens = Trie({token.encode(): id_ for token, id_ in model["vocab"].items()})
        self._prefix: bytes = model["continuing_subword_prefix"].encode()
        self._unknown, self._most_characters = model["vocab"][model["unk_token"]], model["max_input_chars_per_word"]

    def encode(self, text: Array, offsets: Array) -> tuple[Array, Array]:
        """The ids of some texts that lie end to end, with spaces between their words, and each text's count."""
        prefix = np.frombuffer(self._prefix, np.uint8)
        return _encode(text, offsets, self._tokens.table, prefix, self._unknown, min(self._most_characters, len(text)))


@compiled
def _encode(
    text: Array, offsets: Array, tokens: Array, prefix: Array, unknown: int, most_characters: int
) -> tuple[Array, Array]:
    after_the_prefix = ROOT
    for byte in prefix:
        after_the_prefix = NONE if after_the_prefix == NONE else child(tokens, after_the_prefix, byte)
    ids, lengths, count = np.empty(len(text), np.uint32), np.zeros(len(offsets) - 1, np.int64), 0
    for each in range(len(lengths)):
        start = offsets[each]
        while start < offsets[each + 1]:
            first, stop, characters = count, start, 0
            while stop < offsets[each + 1] and get(text, stop) != _SPACE:
                stop, characters = stop + 1, characters + (not is_continuation(get(text, stop)))
            node = ROOT if characters <= most_characters else NONE
            while start < stop:
                token = NONE
                if node != NONE:
                    token, start = longest_match(tokens, node, text, start, stop)
                if token == NONE:
                    token, start, count = unknown, stop, first
                ids[count] = token
                count, node = count + 1, after_the_prefix
            lengths[each] += count - first
            start += 1
    return ids[:count], lengths
