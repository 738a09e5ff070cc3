"""The families of tokenizers that the fast engines take. The benchmarks use these too.

Many cannot be downloaded everywhere. Of those, Qwen3.5, Gemma and Llama 2 are built by transformers' own classes, and
the others as their tokenizer.json has them. A vocabulary is trained for each.
"""

import itertools
import json
import random
from importlib.resources import files
from string import printable

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from shardmill.jobs.tokenizer.guard import DEEPSEEK_PATTERNS, SPLIT_PATTERNS

EOS = "<|endoftext|>"
BYTE_LEVEL = [*SPLIT_PATTERNS, "deepseek", "phi-4", "phi-4-mini", "digits"]
SENTENCEPIECE = ["gemma", "llama2", "llama2-legacy", "llama2-as-saved"]
WORDPIECE = [f"google-bert/bert-base-{name}" for name in ("uncased", "cased", "multilingual-cased")]
UNIGRAM = ["google-t5/t5-small", "FacebookAI/xlm-roberta-base"]
# A code point stands in for the braces. A regular expression's classes, case and look-ahead all show in these.
CONTEXTS = ["a{}a", "A{}A", "1{}1", ".{}.", "  {} ", "\n{}\n", "'{}", "{0}{0}", "\u6c34{}\u0301", "a{} {}a"]


def _splitting(*patterns, behavior="isolated", invert=False):
    splits = [pre_tokenizers.Split(Regex(pattern), behavior, invert) for pattern in patterns]
    return pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def pipeline(family):
    """Its normalizer and its pre-tokenizer."""
    import transformers

    classes = {
        "qwen3.5": lambda: transformers.Qwen3_5Tokenizer(),
        "gemma": lambda: transformers.GemmaTokenizer(),
        "llama2": lambda: transformers.LlamaTokenizer(),
        "llama2-legacy": lambda: transformers.LlamaTokenizer(legacy=True),
    }
    if family in classes:
        backend = classes[family]().backend_tokenizer
        return backend.normalizer, backend.pre_tokenizer
    if family == "llama2-as-saved":
        return normalizers.Sequence([normalizers.Prepend("\u2581"), normalizers.Replace(" ", "\u2581")]), None
    if family == "deepseek":
        return normalizers.Sequence([]), _splitting(*DEEPSEEK_PATTERNS)
    if family in ("phi-4", "phi-4-mini"):
        return None, _splitting(
            SPLIT_PATTERNS["llama3" if family == "phi-4" else "o200k"], behavior="removed", invert=True
        )
    if family == "digits":
        return None, pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)])
    return normalizers.NFC() if family == "qwen2" else None, _splitting(SPLIT_PATTERNS[family])


def trained(family, texts, size):
    backend, special = Tokenizer(models.BPE()), [EOS, "<s>", "<|step_12|>"]
    backend.normalizer, backend.pre_tokenizer = pipeline(family)
    options = {"vocab_size": size, "special_tokens": special, "show_progress": False}
    if family in BYTE_LEVEL:
        backend.decoder = decoders.ByteLevel()
        backend.train_from_iterator(
            texts, trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), **options)
        )
        return backend
    # SentencePiece learns words with their leading spaces, and leaves rare characters to their bytes.
    backend.normalizer = normalizers.Replace(" ", "\u2581")
    backend.pre_tokenizer = pre_tokenizers.Split(Regex("\u2581*[^\u2581]{0,24}"), "isolated")
    backend.train_from_iterator(
        texts, trainers.BpeTrainer(limit_alphabet=size // 8, initial_alphabet=list(printable), **options)
    )
    model = json.loads(backend.to_str())["model"]
    vocabulary = model["vocab"] | {f"<0x{byte:02X}>": len(model["vocab"]) + byte for byte in range(256)}
    backend.model = models.BPE(vocabulary, list(map(tuple, model["merges"])), fuse_unk=True, byte_fallback=True)
    backend.normalizer, backend.pre_tokenizer = pipeline(family)
    return backend


def revealing(family):
    """Any two bytes merge, and first where one is ASCII. A split in another place then changes the ids."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    of_ascii = set(
        pre_tokenizers.ByteLevel(False, use_regex=False).pre_tokenize_str("".join(map(chr, range(128))))[0][0]
    )
    pairs = list(itertools.product(letters, repeat=2))
    random.Random(0).shuffle(pairs)
    pairs.sort(key=lambda pair: (pair[0] in of_ascii) == (pair[1] in of_ascii))
    backend = Tokenizer(models.BPE({token: n for n, token in enumerate([*letters, *map("".join, pairs)])}, pairs))
    backend.normalizer, backend.pre_tokenizer = pipeline(family)
    backend.add_special_tokens([EOS, "<s>"])
    return backend


def in_contexts(code_points):
    """A text for each."""
    template = "".join(CONTEXTS).replace("{}", "{0}")
    return [template.format(chr(point)) for point in code_points if not 0xD800 <= point < 0xE000]


def save_mistrals(folder, name):
    """A real tokenizer of Mistral's, from its own package: `tekken`, or the SentencePiece model `mistral-v1`."""
    data = files("mistral_common") / "data"
    folder.mkdir()
    if name == "tekken":
        from mistral_common.tokens.tokenizers.tekken import Tekkenizer

        tekken = json.loads((data / "tekken_240911.json").read_text())
        (folder / "tekken.json").write_text(
            json.dumps(tekken | {"special_tokens": Tekkenizer.DEPRECATED_SPECIAL_TOKENS})
        )
        (folder / "config.json").write_text('{"model_type": "mistral"}')
        (folder / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    else:
        (folder / "tokenizer.model").write_bytes((data / "tokenizer.model.v1").read_bytes())
        (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer", "legacy": false}')
    return folder
