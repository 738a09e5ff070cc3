"""Which tokenizers a fast engine may run, and which engine. fastokens is silently wrong outside this list.

Widen the list only with differential evidence: a family in `tests/families.py`, which the tests and
`scripts/bench FOLDER code_points whole_corpus` compare with the reference.
"""

import json
import unicodedata
from importlib.resources import files
from typing import Any

from shardmill.jobs.tokenizer.fast import SPACE_MARK, ByteLevel, Config, FastEngine, SentencePiece, SingleDigits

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
# Its file has the line ends and the ranges as the characters themselves.
DEEPSEEK_PATTERNS = [
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
    "|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
]
_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK}
_PREPEND_A_MARK = {"type": "Prepend", "prepend": SPACE_MARK}
_SPLIT_AT_NO_SPACE = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}


class Unsafe(Exception):
    """Its text says why, as part of a sentence."""


def fast_engine_for(config: Config, special_as_text: bool) -> FastEngine:
    model = config["model"]
    if model["type"] != "BPE":
        raise Unsafe(f"the fast engine is exact only for BPE, and this is {model['type']}")
    if model.get("dropout") or model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise Unsafe("this BPE has dropout, a subword prefix or a word suffix")
    normalizers, splitters = (
        _steps(config["normalizer"], "normalizers"),
        _steps(config["pre_tokenizer"], "pretokenizers"),
    )
    if any(step["type"] == "ByteLevel" for step in splitters):
        return _byte_level(config, normalizers, splitters, special_as_text)
    return _sentencepiece(config, normalizers, splitters, special_as_text)


def _byte_level(
    config: Config, normalizers: list[Config], splitters: list[Config], special_as_text: bool
) -> FastEngine:
    if [step["type"] for step in normalizers] not in ([], ["NFC"]):
        raise Unsafe("it has a normalizer other than NFC")
    match splitters:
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
    config: Config, normalizers: list[Config], splitters: list[Config], special_as_text: bool
) -> FastEngine:
    """All of them mark spaces, and merge over the whole text. They differ in when they put a mark before it."""
    model = config["model"]
    if not model["byte_fallback"] or any(f"<0x{byte:02X}>" not in model["vocab"] for byte in range(256)):
        raise Unsafe("this BPE is not byte-level, and cannot fall back to every byte")
    # fastokens would take a text such as <0x07> for the token of that name, unless it can see that no merges make it.
    if missing := set("".join(model["vocab"])) - model["vocab"].keys():
        raise Unsafe(f"the character {min(missing)!r} is in the name of a token, and is no token itself")
    as_gemma = config | {"normalizer": _MARK_SPACES, "pre_tokenizer": _SPLIT_AT_NO_SPACE}
    if normalizers == [_MARK_SPACES] and splitters in ([], [_SPLIT_AT_NO_SPACE]):
        return SentencePiece(as_gemma, special_as_text, leading_mark="never")
    if normalizers == [_PREPEND_A_MARK, _MARK_SPACES] and not splitters:
        return SentencePiece(as_gemma, special_as_text, leading_mark="always")
    match splitters:
        case [{"type": "Metaspace", "replacement": mark, "split": False, "prepend_scheme": "first" | "always"}] if (
            mark == SPACE_MARK and not normalizers
        ):
            return SentencePiece(as_gemma, special_as_text, leading_mark="if missing")
    raise Unsafe("it treats spaces as none of Gemma, Llama 2 and Mistral do")


def _steps(part: Config | None, members: str) -> list[dict[str, Any]]:
    return [] if part is None else list(part[members]) if part["type"] == "Sequence" else [part]


def probes(added_tokens: list[str]) -> list[str]:
    """Strings on which engines have been seen to differ, and each added token in trying company."""
    texts: list[str] = json.loads(files(__package__).joinpath("probes.json").read_text())
    for token in added_tokens:
        texts.append(f"{token}a{token}b {token} c  {token}\n{token}{token} {unicodedata.normalize('NFD', token)}")
    return texts
