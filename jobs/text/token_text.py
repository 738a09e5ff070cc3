"""Decoding: the bytes that each token id stands for, read from the dataset's own `tokenizer.json`.

A tokenizer's `decode` is far slower than reading the ids, and cannot give a token that holds part of a character.
But every family's decoder is, or is close to, a table from ids to bytes. This module builds that table once, so that
decoding is a gather. It knows byte-level BPE, SentencePiece with or without byte fallback, WordPiece, WordLevel, and
BPE with an end-of-word suffix.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.manifest import AS_RUN
from shardmill.jobs.text.byte_strings import ByteStrings

_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
_SENTENCEPIECE_SPACE = "\u2581"
_ADDS_A_SPACE = re.compile(r'"prepend_scheme": "(always|first)"|"type": "Prepend"|"add_prefix_space": true')
_FOLLOW_THEIR_WORD = set(".,;:!?")  # WordPiece keeps no spaces, and its own decoder puts none before these
# Byte-level tokenizers spell a byte as its Latin-1 character, and the unprintable ones as characters from U+0100 on.
_BYTE_OF_CHARACTER = dict(enumerate([*range(0x21), *range(0x7F, 0xA1), 0xAD], start=0x100))


@dataclass
class TokenText:
    """A dataset's decoding table. `TokenText.of(dataset).strings.take(ids)` gives the bytes of any ids.

    After the vocabulary's last id comes one more, `nothing`, which decodes to no bytes. It can mask other ids.
    """

    strings: ByteStrings
    special_ids: list[int]
    unknown_id: int | None = None  # the token for text that the vocabulary lacks, if the tokenizer ever needs one
    adds_a_space: bool = False  # whether encoding puts a space before the text, as SentencePiece does
    is_lossless: bool = False  # whether any text comes back from its ids. BERT drops accents, and T5 most scripts

    @classmethod
    def of(cls, dataset: Dataset) -> "TokenText":
        """Build a dataset's table. If it has no `tokenizer.json`, each id decodes to a made-up word of its own."""
        vocabulary = dataset.vocabulary
        if AS_RUN not in vocabulary.files:
            return cls(ByteStrings.of([*(b" id%x " % id_ for id_ in range(vocabulary.id_limit)), b""]), special_ids=[])
        config = json.loads(vocabulary.read_file(dataset.folder, AS_RUN))
        before_the_model = json.dumps([config["normalizer"], config["pre_tokenizer"]])
        return cls(
            ByteStrings.of([*token_bytes(config, vocabulary.id_limit), b""]),
            special_ids=[added["id"] for added in config["added_tokens"] if added["special"]],
            unknown_id=_unknown_id(config),
            adds_a_space=_has_whole_words(config["model"]) or bool(_ADDS_A_SPACE.search(before_the_model)),
            is_lossless=_is_byte_level(config) and config["normalizer"] in (None, {"type": "NFC"}),
        )

    @property
    def nothing(self) -> int:
        """The extra id that decodes to no bytes."""
        return len(self.strings) - 1


def token_bytes(config: dict[str, Any], id_limit: int) -> list[bytes]:
    """Decode each id below `id_limit` by itself, given a parsed `tokenizer.json`. An unused id gives no bytes."""
    tokens, bytes_of = [b""] * id_limit, _decoding_rule(config)
    for token, id_ in _ids_of(config["model"]).items():
        tokens[id_] = bytes_of(token)
    for added in config["added_tokens"]:
        tokens[added["id"]] = added["content"].replace(_SENTENCEPIECE_SPACE, " ").encode()
    return tokens


def _ids_of(model: dict[str, Any]) -> dict[str, int]:
    """A model's vocabulary. Unigram stores it as a list of tokens and scores."""
    vocab = model["vocab"]
    return vocab if isinstance(vocab, dict) else {token: id_ for id_, (token, _score) in enumerate(vocab)}


def _unknown_id(config: dict[str, Any]) -> int | None:
    """The id of the unknown token. None if the tokenizer has none, or can encode any byte without it."""
    model = config["model"]
    if _is_byte_level(config) or model.get("byte_fallback"):
        return None
    return _ids_of(model).get(model["unk_token"]) if "unk_token" in model else model.get("unk_id")


def _is_byte_level(config: dict[str, Any]) -> bool:
    return '"type": "ByteLevel"' in json.dumps([config["pre_tokenizer"], config["decoder"]])


def _has_whole_words(model: dict[str, Any]) -> bool:
    """Whether a token begins a word unless it says otherwise, as in WordPiece."""
    return bool(model.get("continuing_subword_prefix")) or model["type"] == "WordLevel"


def _decoding_rule(config: dict[str, Any]) -> Callable[[str], bytes]:
    """The function that decodes one token of this tokenizer, as its vocabulary spells it."""
    model, is_byte_level = config["model"], _is_byte_level(config)
    subword_prefix, word_suffix = model.get("continuing_subword_prefix"), model.get("end_of_word_suffix")
    has_whole_words = _has_whole_words(model)

    def bytes_of(token: str) -> bytes:
        before = after = b""
        if subword_prefix and token.startswith(subword_prefix):
            token = token.removeprefix(subword_prefix)
        elif has_whole_words and token not in _FOLLOW_THEIR_WORD:
            before = b" "
        if word_suffix and token.endswith(word_suffix):
            token, after = token.removesuffix(word_suffix), b" "
        if is_byte_level:
            return before + token.translate(_BYTE_OF_CHARACTER).encode("latin-1", "replace") + after
        if byte := _BYTE_TOKEN.fullmatch(token):
            return bytes.fromhex(byte[1])
        return before + token.replace(_SENTENCEPIECE_SPACE, " ").encode() + after

    return bytes_of
