"""The allowlist of tokenizers that a fast engine may run, and the engine for each.

fastokens loads many tokenizers on which it gives wrong ids without an error, and a few probe strings do not show that.
So a tokenizer's normalizer, pre-tokenizer and model must be exactly those of a family that has been compared with the
reference.

Widen the list only with differential evidence: a family in `tests/families.py`, which the tests and `scripts/bench
FOLDER code_points whole_corpus` compare with the reference.
"""

import hashlib
import json
import string
import unicodedata
from importlib.resources import files
from itertools import chain

from shardmill.jobs.tokenizer.fast import ByteLevel, FastEngine, SingleDigits
from shardmill.jobs.tokenizer.tokenizer_json import METASPACE, Config, steps_in, without_vocabulary
from shardmill.jobs.tokenizer.words.cache import Boundaries
from shardmill.jobs.tokenizer.words.engines import NormalizedWords, SentencePiece
from shardmill.jobs.tokenizer.words.trie import ID_LIMIT
from shardmill.jobs.tokenizer.words.unigram import Unigram
from shardmill.jobs.tokenizer.words.wordpiece import WordPiece

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
SPLIT_PATTERNS = {
    "llama3": rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",
    "qwen2": rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",
    "qwen3.5": rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}",
    "o200k": rf"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?"
    rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",
    "tekken": rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",
}
# DeepSeek's tokenizer.json has line ends and ranges as the characters themselves, and not as escapes.
DEEPSEEK_PATTERNS = [
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
    "|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
]
_REPLACE_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": METASPACE}
_PREPEND_METASPACE = {"type": "Prepend", "prepend": METASPACE}
_SPLIT_AT_NO_SPACE = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}
_BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
_METASPACE_PER_WORD = [
    {"type": "WhitespaceSplit"},
    {"type": "Metaspace", "replacement": METASPACE, "prepend_scheme": "always", "split": True},
]
# The SHA-256 of SentencePiece's default table, nmt_nfkc, as T5 and XLM-R have it. Another might join across a space.
_NMT_NFKC = "ce10d747170c5e102c99b841d1cdea976d54405ebc44791f9c3636741a894d8f"
_WHITE_SPACE = b" \t\n\r"
_VISIBLE_ASCII = range(0x21, 0x7F)


class Unsafe(Exception):
    """No fast engine may run this tokenizer. The message says why, as a clause for the job's summary."""


def fast_engine_for(config: Config, special_as_text: bool) -> FastEngine:
    """The engine for a tokenizer.json. Raises `Unsafe` if the tokenizer is of no known family."""
    model = config["model"]
    normalizers = steps_in(config["normalizer"], "normalizers")
    pre_tokenizers = steps_in(config["pre_tokenizer"], "pretokenizers")
    ids = model["vocab"].values() if isinstance(model["vocab"], dict) else [len(model["vocab"])]
    if max([0, *ids, *(token["id"] for token in config["added_tokens"])]) >= ID_LIMIT:
        raise Unsafe("it has ids above 16 million")
    if model["type"] == "WordPiece":
        return _wordpiece(config, normalizers, pre_tokenizers)
    if model["type"] == "Unigram":
        return _unigram(config, normalizers, pre_tokenizers)
    if model["type"] != "BPE":
        raise Unsafe(f"no fast engine runs a {model['type']} model")
    if model.get("dropout") or model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise Unsafe("this BPE has dropout, a subword prefix or a word suffix")
    if any(step["type"] == "ByteLevel" for step in pre_tokenizers):
        return _byte_level(config, normalizers, pre_tokenizers, special_as_text)
    return _sentencepiece(config, normalizers, pre_tokenizers, special_as_text)


def _byte_level(
    config: Config, normalizers: list[Config], pre_tokenizers: list[Config], special_as_text: bool
) -> FastEngine:
    if [step["type"] for step in normalizers] not in ([], ["NFC"]):
        raise Unsafe("it has a normalizer other than NFC")
    match pre_tokenizers:
        case [{"type": "ByteLevel", "use_regex": True, "add_prefix_space": prefix_space}]:
            return ByteLevel(config, special_as_text, prefix_space)
        case [
            {"type": "Digits", "individual_digits": True},
            {"type": "ByteLevel", "use_regex": True, "add_prefix_space": False} as gpt2,
        ] if not normalizers and not any(token["single_word"] for token in config["added_tokens"]):
            return SingleDigits(config | {"pre_tokenizer": gpt2}, special_as_text)
        case [*splits, {"type": "ByteLevel", "use_regex": False, "add_prefix_space": False} as to_bytes]:
            if patterns := _known_patterns(splits):
                steps = {"type": "Sequence", "pretokenizers": [*map(_isolating, patterns), to_bytes]}
                return ByteLevel(config | {"pre_tokenizer": steps}, special_as_text, prefix_space=False)
    raise Unsafe("its pre-tokenizer is none of those that were compared with the reference")


def _known_patterns(splits: list[Config]) -> list[str]:
    """The regexes of these `Split` pre-tokenizers if they are a known family's, and else none."""
    if splits == list(map(_isolating, DEEPSEEK_PATTERNS)):
        return DEEPSEEK_PATTERNS
    for pattern in SPLIT_PATTERNS.values():
        # Phi-4 and OLMo 2 remove what does not match. Each of these patterns matches everything, so that is the same.
        if splits in ([_isolating(pattern)], [_isolating(pattern) | {"behavior": "Removed", "invert": True}]):
            return [pattern]
    return []


def _isolating(pattern: str) -> Config:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _sentencepiece(
    config: Config, normalizers: list[Config], pre_tokenizers: list[Config], special_as_text: bool
) -> FastEngine:
    """Gemma, Llama 2 and Mistral replace spaces and merge over the whole text. They differ in the dummy prefix."""
    model = config["model"]
    vocabulary = model["vocab"]
    # Gemma 1 and 2 have a tab in place of <0x09>.
    lacking = [chr(byte) for byte, name in enumerate(_BYTE_TOKENS) if name not in vocabulary]
    if not (model["byte_fallback"] and "".join(lacking).isascii() and {*lacking, METASPACE} <= vocabulary.keys()):
        raise Unsafe("this BPE is not byte-level, and cannot fall back to every byte")
    if model["ignore_merges"] or not set(_BYTE_TOKENS).isdisjoint(chain.from_iterable(model["merges"])):
        raise Unsafe("this BPE makes tokens in other ways than by merging characters")
    if normalizers == [_REPLACE_SPACES] and pre_tokenizers in ([], [_SPLIT_AT_NO_SPACE]):
        return SentencePiece(config, special_as_text, dummy_prefix="never")
    if normalizers == [_PREPEND_METASPACE, _REPLACE_SPACES] and not pre_tokenizers:
        return SentencePiece(config, special_as_text, dummy_prefix="always")
    match pre_tokenizers:
        case [{"type": "Metaspace", "replacement": space, "split": False, "prepend_scheme": "first" | "always"}] if (
            space == METASPACE and not normalizers
        ):
            return SentencePiece(config, special_as_text, dummy_prefix="if missing")
    raise Unsafe("it treats spaces as none of Gemma, Llama 2 and Mistral do")


def _wordpiece(config: Config, normalizers: list[Config], pre_tokenizers: list[Config]) -> FastEngine:
    """BERT isolates each punctuation mark, and its normalizer changes nothing across one, or across white space."""
    is_berts = [step["type"] for step in normalizers] in ([], ["BertNormalizer"])
    if not is_berts or pre_tokenizers != [{"type": "BertPreTokenizer"}]:
        raise Unsafe("this WordPiece does not normalize and split as BERT does")
    if config["model"]["unk_token"] not in config["model"]["vocab"]:
        raise Unsafe("this WordPiece has no token for unknown words")
    in_added_tokens = _characters_of_added_tokens(config)
    punctuation = bytes(ord(mark) for mark in string.punctuation if mark not in in_added_tokens)
    boundaries = _around_white_space(in_added_tokens)
    boundaries.allow(punctuation, range(256))
    boundaries.allow(range(256), punctuation)
    return NormalizedWords(config, boundaries, WordPiece(config["model"]))


def _unigram(config: Config, normalizers: list[Config], pre_tokenizers: list[Config]) -> FastEngine:
    tables = [hashlib.sha256(step.get("precompiled_charsmap", "").encode()).hexdigest() for step in normalizers]
    if tables not in ([], [_NMT_NFKC]) or pre_tokenizers != _METASPACE_PER_WORD:
        raise Unsafe("this Unigram does not normalize and split as T5 and XLM-R do")
    model = config["model"]
    # With positive scores, a run of unknown characters could win over the piece that spells it.
    if model["unk_id"] is None or model["byte_fallback"] or max(score for _, score in model["vocab"]) > 0:
        raise Unsafe("this Unigram does not treat unknown characters as T5 and XLM-R do")
    return NormalizedWords(config, _around_white_space(_characters_of_added_tokens(config)), Unigram(model))


def _around_white_space(in_added_tokens: set[str]) -> Boundaries:
    """Word boundaries before a run of white space, and after one unless a combining character might follow."""
    if any(map(str.isspace, in_added_tokens)):
        raise Unsafe("one of its added tokens holds white space, and is found only after normalizing")
    boundaries = Boundaries()
    boundaries.allow(set(range(256)) - set(_WHITE_SPACE), _WHITE_SPACE)
    boundaries.allow(_WHITE_SPACE, _VISIBLE_ASCII)
    return boundaries


def _characters_of_added_tokens(config: Config) -> set[str]:
    """The characters of the added tokens that are matched after normalizing.

    Many raw texts normalize to such a token, so its own bytes do not tell where a text must not be cut.
    """
    normalizer = without_vocabulary(config).normalizer
    contents = [token["content"] for token in config["added_tokens"] if token["normalized"]]
    return set("".join(map(normalizer.normalize_str, contents) if normalizer else contents))


def probes(added_tokens: list[str]) -> list[str]:
    """Strings on which engines have been seen to differ, and each added token between awkward neighbours."""
    texts: list[str] = json.loads(files(__package__).joinpath("probes.json").read_text())
    for token in added_tokens:
        texts.append(f"{token}a{token}b {token} c  {token}\n{token}{token} {unicodedata.normalize('NFD', token)}")
    return texts
