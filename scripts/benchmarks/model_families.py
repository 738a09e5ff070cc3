"""The families of tokenizers that the fast engines take: their speed, and the evidence that they are exact."""

import shutil
from itertools import islice
from pathlib import Path

import numpy as np

import shardmill
from benchmarks.measure import CORES, GPT2, Bench, in_children, report
from benchmarks.text import against_datatrove, texts_of
from tests import families
from tests.helpers import save_tokenizer

# Those that can be had are the real ones. The others get a vocabulary that is trained on a part of the corpus.
_TARGETS = {"qwen3.5": 25, "deepseek": 25, "tekken": 25, "phi-4": 25, "smollm2": 25, "gemma3": 18, "mistral-v1": 18}
_BERT, (_T5, _XLM_R) = families.WORDPIECE[0], families.UNIGRAM
_TARGETS |= {"llama2": 18, _BERT: 20, _T5: 7, _XLM_R: 7}
_EOS_OF_THE_HUBS = {GPT2: "<|endoftext|>", _BERT: "[SEP]", _T5: "</s>", _XLM_R: "</s>"}
_EOS_OF_THE_GATED = {"gemma3": "<eos>", "llama2": "</s>"}
_SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TRAINED_SIZE, _TRAINED_ON_ONE_IN = 64_000, 30
_CODE_POINTS, _POINTS_AT_ONCE = 0x110000, 1 << 14


def _tokenizer(bench: Bench, name: str) -> tuple[Path | str, str]:
    """A Hub name, or a folder whose tokenizer.json, which datatrove reads, is what AutoTokenizer runs; and its EOS."""
    from shardmill.jobs.tokenizer.loading import LoadedTokenizer

    if name in _EOS_OF_THE_HUBS:
        return name, _EOS_OF_THE_HUBS[name]
    if name in _EOS_OF_THE_GATED:
        return bench.gated(name), _EOS_OF_THE_GATED[name]
    folder = bench.scratch / name
    if name in ("tekken", "mistral-v1", "smollm2"):
        given = _SMOLLM2 if name == "smollm2" else families.save_mistrals(bench.scratch / f"{name} files", name)
        loaded = LoadedTokenizer(given, as_saved=None)
        eos = loaded.reference.eos_token
        return save_tokenizer(loaded.engine.backend, folder, eos_token=eos, bos_token=None), eos
    texts = islice(texts_of(bench.files("jsonl")), 0, None, _TRAINED_ON_ONE_IN)
    return save_tokenizer(families.trained(name, texts, _TRAINED_SIZE), folder), families.EOS


def model_families(bench: Bench, names: tuple[str, ...] = tuple(_TARGETS)) -> None:
    for name in names:
        tokenizer, eos = _tokenizer(bench, name)
        against_datatrove(bench, str(tokenizer), eos, least=_TARGETS[name])


def _differing_code_points(tokenizer: Path | str, part: int) -> list[int]:
    from shardmill.cluster.payload import use_one_core
    from shardmill.jobs.tokenizer.loading import LoadedTokenizer

    use_one_core()
    engine, differing = LoadedTokenizer(tokenizer).choose_engine("auto", [], special_as_text=True), []
    assert engine.fast
    for first in range(part * _POINTS_AT_ONCE, _CODE_POINTS, CORES * _POINTS_AT_ONCE):
        texts = families.in_contexts(range(first, first + _POINTS_AT_ONCE))
        ids, lengths = engine.encode(texts)
        found = np.split(ids, lengths.cumsum()[:-1])
        compared = zip(texts, found, engine.reference_ids(texts), strict=True)
        differing += [ord(text[1]) for text, own, wanted in compared if own.tolist() != wanted]
    return differing


def code_points(
    bench: Bench, names: tuple[str, ...] = (*families.BYTE_LEVEL, "gemma3", "llama2", "mistral-v1", _BERT, _T5, _XLM_R)
) -> None:
    for name in names:
        if name in families.BYTE_LEVEL:
            tokenizer = save_tokenizer(families.revealing(name), bench.scratch / name)
        else:
            tokenizer, _ = _tokenizer(bench, name)
        parts = in_children(_differing_code_points, *((tokenizer, part) for part in range(CORES)))
        differing = sorted(point for part in parts for point in part)
        some = " ".join(f"U+{point:04X}" for point in differing[:8])
        report(f"code points that differ from the reference, {name}", len(differing), "", some, most=0)


def whole_corpus(bench: Bench, names: tuple[str, ...] = (GPT2, *_TARGETS)) -> None:
    for name in names:
        (tokenizer, eos), summaries, out = _tokenizer(bench, name), [], bench.scratch / "out"
        for engine in ("auto", "reference"):
            options = {"tokenizer": tokenizer, "eos_token": eos, "engine": engine, "quiet": True}
            summaries.append(shardmill.tokenize(bench.files("jsonl"), out=out, **options))
            shutil.rmtree(out)
        fast, slow = summaries
        assert fast.engine != slow.engine, fast.engine_reason
        detail = f"{sum(split['tokens'] for split in slow.splits.values()):,} tokens"
        report(
            f"fingerprints that differ from the reference's, {name}",
            fast.fingerprint != slow.fingerprint,
            "",
            detail,
            most=0,
        )
