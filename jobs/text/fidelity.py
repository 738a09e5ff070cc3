"""Whether a tokenizer's ids hold the text that they were made from, judged by the steps of its `tokenizer.json`.

A round trip of some strings cannot show that, since a normalizer may change one rare character. So the steps are
compared with an allowlist. Two families pass: byte-level BPE, and SentencePiece with byte fallback. Either may apply
NFC, put a space before the text, and split it in any way that drops nothing. What those steps can change is small and
known, and is listed for the user. Any other step, such as NFKC or lowercasing, loses the text.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from shardmill.base.errors import listing

Config = dict[str, Any]  # a tokenizer.json, or a part of one
# When encoding puts a space before a text. SentencePiece calls that space the dummy prefix.
DummyPrefix = Literal["never", "if missing", "always"]

METASPACE = "\u2581"  # how SentencePiece writes a space
# Byte-level tokenizers spell a byte as its Latin-1 character, and the unprintable ones as characters from U+0100 on.
BYTE_OF_CHARACTER = dict(enumerate([*range(0x21), *range(0x7F, 0xA1), 0xAD], start=0x100))
_CHARACTER_OF_BYTE = {byte: chr(byte) for byte in range(256)} | {b: chr(c) for c, b in BYTE_OF_CHARACTER.items()}
_BYTES_OF_UTF8 = [*range(0xC0), *range(0xC2, 0xF5)]
# A vocabulary may lack these, as SmolLM2's does, since no prose or code needs them.
_CONTROL_BYTES = {*range(0x20), 0x7F} - set(b"\t\n\r")
_UNUSED_PLANES = {0xF1: "U+40000-7FFFF", 0xF2: "U+80000-BFFFF", 0xF4: "U+100000-10FFFF"}  # by their first byte
_REPLACE_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": METASPACE}
_PREPEND_METASPACE = {"type": "Prepend", "prepend": METASPACE}


class _TextIsLost(Exception):
    """The message says why, as a clause about the dataset."""


@dataclass
class Fidelity:
    """What becomes of a text on its way to ids and back. `loss` is None if it comes back, but for the `changes`."""

    loss: str | None = None
    changes: list[str] = field(default_factory=list)  # each a clause
    dummy_prefix: DummyPrefix = "never"
    added_text: dict[int, str] = field(default_factory=dict)  # what each added token stands for, by its id
    # The added tokens that are cut out of a text before the dummy prefix is put, so that none of them has one.
    separators: list[int] = field(default_factory=list)

    @classmethod
    def of(cls, config: Config, vocabulary: Collection[str], finds_special_tokens: bool) -> "Fidelity":
        """`vocabulary` has the model's tokens. Unless `finds_special_tokens`, their text was kept as plain text."""
        try:
            pipeline = _Pipeline(config, vocabulary, finds_special_tokens)
            return cls(
                changes=[*pipeline.changed_characters(), *pipeline.changed_spaces(), *pipeline.missing_characters()],
                dummy_prefix=pipeline.dummy_prefix,
                added_text={token["id"]: pipeline.text_of(token) for token in config["added_tokens"]},
                separators=[token["id"] for token in pipeline.found_tokens if pipeline.separates(token)],
            )
        except _TextIsLost as reason:
            return cls(loss=str(reason))


class _Pipeline:
    """A tokenizer whose steps are all on the allowlist. The constructor and the methods raise `_TextIsLost`."""

    def __init__(self, config: Config, vocabulary: Collection[str], finds_special_tokens: bool) -> None:
        self.model, self.vocabulary = config["model"], vocabulary
        self.normalizers = _steps(config["normalizer"], "normalizers")
        self.pre_tokenizers = _steps(config["pre_tokenizer"], "pretokenizers")
        self.found_tokens = [each for each in config["added_tokens"] if finds_special_tokens or not each["special"]]
        self.is_byte_level = [step["type"] for step in self.pre_tokenizers].count("ByteLevel") == 1
        self.dummy_prefix: DummyPrefix = "never"
        self.prefixes_each_part = False  # whether the text after an added token gets a dummy prefix too
        self._read_normalizers()
        self._read_pre_tokenizers()
        self._check_model()

    def _read_normalizers(self) -> None:
        for step in self.normalizers:
            is_sentencepieces = not self.is_byte_level and step in (_REPLACE_SPACES, _PREPEND_METASPACE)
            if not (step["type"] == "NFC" or (is_sentencepieces and self.normalizers.count(step) == 1)):
                raise _TextIsLost(f"its tokenizer has the normalizer {step['type']}, which changes characters")
        if _PREPEND_METASPACE in self.normalizers:
            self.dummy_prefix, self.prefixes_each_part = "always", True

    def _read_pre_tokenizers(self) -> None:
        for position, step in enumerate(self.pre_tokenizers):
            scheme = "never"
            if step["type"] == "ByteLevel" and self.is_byte_level:
                scheme = "always" if step["add_prefix_space"] else "never"
            elif step["type"] == "Metaspace" and not self.is_byte_level and step["replacement"] == METASPACE:
                scheme = step["prepend_scheme"]
            elif not _only_splits(step):
                raise _TextIsLost(f"its tokenizer has the pre-tokenizer {step['type']}, which drops characters")
            if scheme == "always" and position:
                raise _TextIsLost("its tokenizer puts a space before each of the pieces into which it splits a text")
            if scheme != "never" and self.dummy_prefix == "never":
                self.dummy_prefix, self.prefixes_each_part = "if missing", scheme == "always"

    def _check_model(self) -> None:
        model = self.model
        marks_words = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
        if model["type"] not in ("BPE", "Unigram") or marks_words:
            raise _TextIsLost(f"its tokenizer's {model['type']} model keeps words, and not what stands between them")
        has_metaspaces = _REPLACE_SPACES in self.normalizers or "Metaspace" in (s["type"] for s in self.pre_tokenizers)
        if not (self.is_byte_level or (model.get("byte_fallback") and has_metaspaces and METASPACE in self.vocabulary)):
            raise _TextIsLost("its tokenizer is neither byte-level nor SentencePiece with byte fallback")

    def text_of(self, token: Config) -> str:
        """The text that an added token stands for."""
        content: str = token["content"]
        if self.is_byte_level:
            if content in self.vocabulary and not content.isascii() and set(content) <= {*_CHARACTER_OF_BYTE.values()}:
                raise _TextIsLost(f"its tokenizer gives the added token {content!r} the id of some other bytes")
            return content
        if self._is_also_a_piece(token):  # as Gemma's runs of metaspaces are, which the model makes of spaces
            return content.replace(METASPACE, " ")
        # The normalizer is applied to such a token too, which is then found only together with a space before it.
        return f" {content}" if token["normalized"] and self.dummy_prefix == "always" else content

    def separates(self, token: Config) -> bool:
        return self.dummy_prefix != "always" or not (token["normalized"] or self._is_also_a_piece(token))

    def changed_characters(self) -> Iterator[str]:
        if {"type": "NFC"} in self.normalizers:
            yield "it is in Unicode's normal form NFC"
        if not self.is_byte_level:
            yield "U+2581 has become a space"
        if not self.is_byte_level and (self.model["type"] == "Unigram" or self.model.get("ignore_merges")):
            yield "the name of a byte's token, such as <0x41>, may have become that byte"

    def changed_spaces(self) -> Iterator[str]:
        if self.dummy_prefix == "if missing":
            yield "a single space at its start is lost"
        if unsure := [token["content"] for token in self.found_tokens if self._changes_spaces_around(token)]:
            yield f"the white space beside {listing(unsure, 3)} may differ"

    def missing_characters(self) -> Iterator[str]:
        missing = [byte for byte in _BYTES_OF_UTF8 if not self._has_a_token(byte)]
        if needed := set(missing) - _CONTROL_BYTES - _UNUSED_PLANES.keys():
            raise _TextIsLost(f"its tokenizer has no token for {len(missing)} bytes, such as 0x{min(needed):02X}")
        lost = [f"U+{byte:04X}" for byte in missing if byte in _CONTROL_BYTES]
        lost += [points for byte, points in _UNUSED_PLANES.items() if byte in missing]
        if lost:
            yield f"the characters that the vocabulary lacks are lost ({', '.join(lost)})"

    def _has_a_token(self, byte: int) -> bool:
        if self.is_byte_level:
            return _CHARACTER_OF_BYTE[byte] in self.vocabulary
        is_a_known_character = byte == ord(" ") or (byte < 0x80 and chr(byte) in self.vocabulary)
        return is_a_known_character or f"<0x{byte:02X}>" in self.vocabulary

    def _is_also_a_piece(self, token: Config) -> bool:
        """Whether the model may give an added token's id too, so that the id does not tell which of them did."""
        return not token["special"] and token["content"] in self.vocabulary

    def _changes_spaces_around(self, token: Config) -> bool:
        is_prefix_known = self.dummy_prefix == "always" and not self._is_also_a_piece(token)
        return bool(token["lstrip"] or token["rstrip"] or (self.prefixes_each_part and not is_prefix_known))


def _steps(part: Config | None, members: str) -> list[Config]:
    """A normalizer or a pre-tokenizer as a flat list of steps, whether it is null, one step or a `Sequence`."""
    if part is None:
        return []
    return [step for each in part[members] for step in _steps(each, members)] if part["type"] == "Sequence" else [part]


def _only_splits(step: Config) -> bool:
    """Whether a pre-tokenizer keeps every character."""
    if step["type"] not in ("Split", "Punctuation", "Digits"):
        return False
    if step.get("behavior") != "Removed":
        return True
    return bool(step.get("invert")) and _matches_everything(step["pattern"].get("Regex"))


def _matches_everything(pattern: str | None) -> bool:
    """Phi-4 and OLMo 2 keep only what their regex matches. The sample has characters of every Unicode category."""
    from tokenizers import Regex, pre_tokenizers

    if pattern is None:
        return False
    sample = "".join(map(chr, [*range(0x3100), *range(0x3100, 0xD800, 0x100), *range(0xE000, 0x110000, 0x100)]))
    parts = pre_tokenizers.Split(Regex(pattern), "removed", invert=True).pre_tokenize_str(sample)
    return "".join(part for part, _ in parts) == sample
