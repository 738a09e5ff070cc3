"""Which tokenizers the fast engine may run. It is silently wrong outside this list.

Widen the list only with a differential test against the reference.
"""

import json
import unicodedata
from importlib.resources import files
from typing import Any

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
SPLIT_PATTERNS = {
    "llama3": rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",
    "qwen2": rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",
    "o200k": rf"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?"
    rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",
}


def why_unsafe(config: dict[str, Any]) -> str | None:
    model = config["model"]
    if model["type"] != "BPE":
        return f"the fast engine is exact only for byte-level BPE, and this is {model['type']}"
    if model.get("dropout") or model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        return "this BPE has dropout, a subword prefix or a word suffix"
    if [step["type"] for step in _steps(config["normalizer"], "normalizers")] not in ([], ["NFC"]):
        return "it has a normalizer other than NFC"
    match _steps(config["pre_tokenizer"], "pretokenizers"):
        case [{"type": "ByteLevel", "use_regex": True}]:
            return None
        case [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False},
            {"type": "ByteLevel", "use_regex": False, "add_prefix_space": False},
        ] if pattern in SPLIT_PATTERNS.values():
            return None
    return "its pre-tokenizer is none of GPT-2's, Llama 3's, Qwen2's and o200k's"


def _steps(part: dict[str, Any] | None, members: str) -> list[dict[str, Any]]:
    return [] if part is None else list(part[members]) if part["type"] == "Sequence" else [part]


def adds_prefix_space(config: dict[str, Any]) -> bool:
    return any(step.get("add_prefix_space") for step in _steps(config["pre_tokenizer"], "pretokenizers"))


def needs_reference(text: str) -> bool:
    """The engines' regular expressions differ on the long s and the Mongolian vowel separator."""
    return "\u017f" in text or "\u180e" in text


def probes(added_tokens: list[str]) -> list[str]:
    """Strings on which engines have been seen to differ, and each added token in trying company."""
    texts: list[str] = json.loads(files(__package__).joinpath("probes.json").read_text())
    for token in added_tokens:
        texts.append(f"{token}a{token}b {token} c  {token}\n{token}{token} {unicodedata.normalize('NFD', token)}")
    return texts
