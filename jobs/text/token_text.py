"""The text that stored ids stand for, read from the dataset's own `tokenizer.json` without running the tokenizer."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from shardmill.base.errors import DataError
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.manifest import AS_RUN
from shardmill.jobs.text.byte_strings import ByteStrings

_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
_SENTENCEPIECE_SPACE = "\u2581"
_ADDS_A_SPACE = re.compile(r'"prepend_scheme": "(always|first)"|"type": "Prepend"|"add_prefix_space": true')
_FOLLOW_THEIR_WORD = set(".,;:!?")  # WordPiece keeps no spaces, and its own decoder puts none before these


@dataclass
class TokenText:
    """The bytes of each id, and of one more, `nothing`, which has none."""

    strings: ByteStrings
    special_ids: list[int]
    unknown_id: int | None = None  # the token for text that the vocabulary lacks, if the tokenizer ever needs one
    adds_a_space: bool = False  # before a text, as SentencePiece does
    is_lossless: bool = False  # whether any text comes back from its ids. BERT drops accents, and T5 most scripts

    @classmethod
    def of(cls, dataset: Dataset) -> "TokenText":
        """Without a `tokenizer.json`, each id is a word of its own."""
        vocabulary = dataset.vocabulary
        if AS_RUN not in vocabulary.files:
            return cls(ByteStrings.of([*(b" id%x " % id_ for id_ in range(vocabulary.id_limit)), b""]), special_ids=[])
        name = f"{vocabulary.folder}/{AS_RUN}"
        try:
            config = json.loads(dataset.folder.read(name) or b"")
            before_the_model = json.dumps([config["normalizer"], config["pre_tokenizer"]])
            return cls(
                ByteStrings.of([*token_bytes(config, vocabulary.id_limit), b""]),
                special_ids=[added["id"] for added in config["added_tokens"] if added["special"]],
                unknown_id=_unknown_id(config),
                adds_a_space=_has_whole_words(config["model"]) or bool(_ADDS_A_SPACE.search(before_the_model)),
                is_lossless=_is_byte_level(config) and config["normalizer"] in (None, {"type": "NFC"}),
            )
        except (ValueError, LookupError, TypeError) as error:
            raise DataError(f"{dataset.folder / name} is damaged: {error}") from None

    @property
    def nothing(self) -> int:
        return len(self.strings) - 1


def token_bytes(config: dict[str, Any], id_limit: int) -> list[bytes]:
    """What each id adds to a text, from a `tokenizer.json`."""
    tokens, bytes_of = [b""] * id_limit, _decoding_rule(config)
    for token, id_ in _ids_of(config["model"]).items():
        tokens[id_] = bytes_of(token)
    for added in config["added_tokens"]:
        tokens[added["id"]] = added["content"].replace(_SENTENCEPIECE_SPACE, " ").encode()
    return tokens


def _ids_of(model: dict[str, Any]) -> dict[str, int]:
    vocab = model["vocab"]
    return vocab if isinstance(vocab, dict) else {token: id_ for id_, (token, _score) in enumerate(vocab)}


def _unknown_id(config: dict[str, Any]) -> int | None:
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
    model, is_byte_level = config["model"], _is_byte_level(config)
    joining, ending = model.get("continuing_subword_prefix"), model.get("end_of_word_suffix")
    has_whole_words, byte_of = _has_whole_words(model), _byte_level_alphabet()

    def bytes_of(token: str) -> bytes:
        before = after = b""
        if joining and token.startswith(joining):
            token = token.removeprefix(joining)
        elif has_whole_words and token not in _FOLLOW_THEIR_WORD:
            before = b" "
        if ending and token.endswith(ending):
            token, after = token.removesuffix(ending), b" "
        if is_byte_level:
            return before + token.translate(byte_of).encode("latin-1", "replace") + after
        if byte := _BYTE_TOKEN.fullmatch(token):
            return bytes.fromhex(byte[1])
        return before + token.replace(_SENTENCEPIECE_SPACE, " ").encode() + after

    return bytes_of


def _byte_level_alphabet() -> dict[int, int]:
    """Byte-level tokenizers write the bytes that Latin-1 cannot print as the characters from U+0100 on."""
    unprintable = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
    return {0x100 + number: byte for number, byte in enumerate(unprintable)}
