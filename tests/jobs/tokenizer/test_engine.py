import json
import random
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers

from shardmill import DataError, ShardmillError
from shardmill.jobs.tokenizer.engine import Engine
from shardmill.jobs.tokenizer.guard import probes
from shardmill.jobs.tokenizer.loading import LoadedTokenizer
from shardmill.jobs.tokenizer.special_text import any_of
from shardmill.jobs.tokenizer.tokenizer_json import rebuild_backend
from tests import families
from tests.helpers import (
    downloaded,
    expected_ids,
    hard_text,
    reference,
    run,
    save_tokenizer,
    stored,
    train_bpe,
    write_texts,
)

revealing = cache(families.revealing)
LOOKING_AROUND = [
    AddedToken("wheat", rstrip=True),
    AddedToken("flour", lstrip=True),
    AddedToken("rye", single_word=True),
]


@pytest.fixture(
    params=[
        *("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-70m"),
        *("prefix", "SmolLM2 as saved", "mistral-v1", *families.BYTE_LEVEL, *families.SENTENCEPIECE),
        # XLM-R takes half a minute here. It is compared in a whole job below, and in the benchmark `code_points`.
        *(*families.WORDPIECE, families.UNIGRAM[0], f"{families.WORDPIECE[0]} added", f"{families.UNIGRAM[0]} added"),
    ]
)
def fast_tokenizer(request, tmp_path):
    if request.param.endswith(" added"):
        backend = rebuild_backend(reference(request.param.split()[0]).backend_tokenizer.to_str())
        backend.add_tokens(["178", "C++", "\u00c9.", AddedToken("mill turns", normalized=False), *LOOKING_AROUND])
        return save_tokenizer(backend, tmp_path / "t")
    if "/" in request.param:
        return downloaded(request.param)
    if request.param == "SmolLM2 as saved":
        saved = Path(downloaded("HuggingFaceTB/SmolLM2-135M-Instruct"), "tokenizer.json")
        return save_tokenizer(saved.read_text(), tmp_path / "t", bos_token=None)
    if request.param == "mistral-v1":
        return families.save_mistrals(tmp_path / "t", request.param)
    if request.param == "prefix":
        backend = train_bpe(size=1500)
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    else:
        rng = random.Random(0)
        backend = families.trained(request.param, [hard_text(rng) for _ in range(800)], 1500)
    backend.add_tokens(["mill turns", "178", *LOOKING_AROUND[:2]])
    return save_tokenizer(backend, tmp_path / "t")


def rows_of(ids, lengths):
    return [row.tolist() for row in np.split(ids, lengths.cumsum()[:-1])]


def test_the_fast_engine_gives_the_references_ids_whole_and_in_pieces(fast_tokenizer):
    tokenizer = LoadedTokenizer(fast_tokenizer)
    for special_as_text in (False, True):
        assert_the_references_ids(fast_tokenizer, tokenizer, special_as_text)


def assert_the_references_ids(fast_tokenizer, tokenizer, special_as_text):
    rng = random.Random(special_as_text)
    plain = tokenizer.choose_engine("reference", []).backend
    engine = tokenizer.choose_engine("auto", [], special_as_text)
    assert engine.fast, tokenizer.engine_reason
    assert engine.backend, "workers would need transformers"
    texts = [
        hard_text(rng) + rng.choice(["", "", "\u2581", "<|step_12|>", "\u00bd"]) + hard_text(rng, 2) for _ in range(600)
    ]
    texts += [
        "".join(chr(rng.choice([rng.randrange(0xD800), rng.randrange(0xE000, 0x32000), 32])) for _ in range(20))
        for _ in range(400)
    ]
    names = sorted(tokenizer.reference.get_vocab())
    for name in [*rng.sample(names, 200), "<0x07>", "<|step_12|>", "rye", "c++", "C+\x00+", "E\u0301.", "-------"]:
        texts += [name, f"wheat{name}flour", f"q{name}q"]
    if special_as_text and engine.backend != plain:  # its tokens were renamed: test_special_text.py has the oracle
        texts = [any_of(tokenizer.special_ids).sub("", text) for text in texts]
    expected = partial(expected_ids, fast_tokenizer, eos=False, split_special_tokens=special_as_text)
    wanted = expected(texts)
    assert rows_of(*engine.encode(texts)) == wanted
    assert engine.reference_ids(texts) == wanted
    assert len(engine.fast.encode(texts, engine._encode_by_reference).fallbacks) < 0.8 * len(texts)
    assert [len(part) for part in engine.encode([])] == [0, 0]
    assert rows_of(*engine.encode(["", " ", ""])) == expected(["", " ", ""])

    if engine.cutter:
        pieces = list(engine.cutter.pieces(texts, size=1))
        assert len(pieces) > 2000
        assert [engine.encode(pieces)[0].tolist()] == expected(["".join(texts)])


@pytest.mark.parametrize(
    "family", ["qwen3.5", "tekken", "deepseek", "digits", families.WORDPIECE[0], families.UNIGRAM[0]]
)
def test_a_sample_of_code_points_is_split_alike(family, tmp_path):
    """`scripts/bench FOLDER code_points` takes them all."""
    folder = downloaded(family) if "/" in family else save_tokenizer(revealing(family), tmp_path / "t")
    texts = families.in_contexts([*range(0x300), *random.Random(0).sample(range(0x300, 0x20000), 1500)])
    engine = LoadedTokenizer(folder).choose_engine("auto", [])
    assert engine.fast
    assert rows_of(*engine.encode(texts)) == expected_ids(folder, texts, eos=False)


def test_the_revealing_vocabulary_tells_near_patterns_apart():
    texts = families.in_contexts([ord("\u0301"), ord("s"), ord("7"), ord("/")])
    names = [name for name in families.BYTE_LEVEL if not name.startswith("phi")]
    ids = [[encoding.ids for encoding in revealing(name).encode_batch(texts)] for name in names]
    assert len(set(map(repr, ids))) == len(names)


@pytest.mark.parametrize(
    ("name", "choice", "engine"),
    [
        *((name, "auto", "word cache") for name in (families.WORDPIECE[0], *families.UNIGRAM)),
        *((name, "reference", "reference") for name in (families.WORDPIECE[0], families.UNIGRAM[0])),
    ],
)
def test_wordpiece_and_unigram_store_the_references_ids(tokenize, texts, name, choice, engine):
    texts = [f"x {text}" for text in probes([])] + ["-------"] + texts
    summary = tokenize(texts, tokenizer=downloaded(name), eos=False, engine=choice, special_as_tokens=True)
    assert summary.engine == engine
    assert stored(summary) == expected_ids(name, texts, eos=False)


def test_fastokens_gives_the_same_ids_on_several_threads(tiny, tmp_path, monkeypatch):
    """All other tests give it one thread, as a Ray worker does."""
    monkeypatch.setenv("FASTOKENS_BPE_THREADS", "4")
    rng = random.Random(0)
    texts = [hard_text(rng) for _ in range(2000)] + [hard_text(rng, 40_000) for _ in range(4)]
    texts = [text for text in texts if text.strip()]  # a blank row is dropped
    options = "--tokenizer", tiny, "--special-as-tokens", "--val-ratio", 0, "--workers", 0, "--json"
    done = run("tokenize", write_texts(tmp_path / "a.jsonl", texts), "--out", tmp_path / "out", *options)
    assert json.loads(done.stdout)["engine"] == "fastokens"
    assert stored(tmp_path / "out") == expected_ids(tiny, texts)


def with_a_phrase(backend):
    backend.add_tokens(["mill turns"])


def with_nfkc(backend):
    backend.normalizer = normalizers.NFKC()


def with_whole_words(backend):
    backend.model = models.WordLevel({"[UNK]": 0, "the": 1, "mill": 2, "a": 3, "b": 4, "c": 5, "d": 6}, "[UNK]")


@pytest.mark.parametrize(
    ("name", "change", "reason"),
    [
        (families.WORDPIECE[0], with_a_phrase, "holds white space"),
        (families.UNIGRAM[0], with_a_phrase, "holds white space"),
        (families.WORDPIECE[0], with_nfkc, "as BERT does"),
        (families.UNIGRAM[0], with_nfkc, "as T5 and XLM-R do"),
        (families.WORDPIECE[0], with_whole_words, "a WordLevel model"),
    ],
)
def test_other_pipelines_use_the_reference_and_say_why(tokenize, tmp_path, name, change, reason):
    change(backend := Tokenizer.from_file(str(Path(downloaded(name), "tokenizer.json"))))
    summary = tokenize(["the mill turns"], tokenizer=(folder := save_tokenizer(backend, tmp_path / "t")), eos=False)
    assert summary.engine == "reference"
    assert reason in str(summary)
    assert stored(summary) == expected_ids(folder, ["the mill turns"], eos=False)


def test_a_sentencepiece_that_takes_whole_words_unmerged_is_not_trusted(tokenize, tmp_path):
    config = json.loads(families.trained("gemma", ["a mill"], 1000).to_str())
    config["model"]["ignore_merges"] = True
    summary = tokenize(["mill"], tokenizer=save_tokenizer(json.dumps(config), tmp_path / "t"))
    assert "other ways than by merging" in summary.engine_reason


def test_an_unknown_pattern_is_not_trusted(tokenize, tmp_path, texts):
    tokenizer = save_tokenizer(train_bpe(pattern=r"\w+|\W+$|\W"), tmp_path / "t")
    summary = tokenize(texts, tokenizer=tokenizer)
    assert "pre-tokenizer" in summary.engine_reason
    assert stored(summary) == expected_ids(tokenizer, texts)


def test_the_name_of_a_byte_token_is_ordinary_text(tokenize, tmp_path):
    config = json.loads(families.trained("gemma", ["a mill"], 1000).to_str())
    config["model"]["vocab"]["\u00e9"] = config["model"]["vocab"].pop("x")
    summary = tokenize(["a<0x07>b"], tokenizer=(folder := save_tokenizer(json.dumps(config), tmp_path / "t")))
    assert summary.engine == "word cache"
    assert stored(summary) == expected_ids(folder, ["a<0x07>b"])


def test_random_ids_are_refused(tokenize, tmp_path):
    config = json.loads(train_bpe().to_str())
    config["model"]["dropout"] = 0.5
    with pytest.raises(DataError, match="dropout"):
        tokenize(["a"], tokenizer=save_tokenizer(json.dumps(config), tmp_path / "t"))


@pytest.fixture
def wrong_on_rye(monkeypatch, unseen_tokenizers):
    original = Engine._fast_or_reference
    monkeypatch.setattr(
        Engine, "_fast_or_reference", lambda self, texts: original(self, [t.replace("rye", "oat") for t in texts])
    )


def test_a_difference_on_the_first_documents_falls_back(tokenize, tiny, wrong_on_rye):
    summary = tokenize(["rye"])
    assert "differs from the reference on 'rye'" in summary.engine_reason
    assert stored(summary) == expected_ids(tiny, ["rye"])


@pytest.mark.parametrize("family", ["llama3", "digits", "gemma", families.WORDPIECE[0], families.UNIGRAM[0]])
def test_the_audit_fails_a_job_on_a_later_difference(tokenize, wrong_on_rye, family, tmp_path):
    folder = (
        downloaded(family) if "/" in family else save_tokenizer(families.trained(family, ["a b"], 1000), tmp_path / "t")
    )
    with pytest.raises(ShardmillError, match="--engine reference"):
        tokenize(["wheat"] * 100 + [f"rye {n}" for n in range(8000)], tokenizer=folder, eos=False)


def test_choosing_an_engine_again_starts_from_the_tokenizer_as_it_was_loaded():
    tokenizer = LoadedTokenizer(t5 := downloaded(families.UNIGRAM[0]))
    tokenizer.choose_engine("auto", [], special_as_text=True)
    engine = tokenizer.choose_engine("auto", [], special_as_text=False)
    assert engine.fast, tokenizer.engine_reason
    assert rows_of(*engine.encode(["a </s> b"])) == expected_ids(t5, ["a </s> b"], eos=False)


def test_a_merge_may_hold_a_space(tokenize, tmp_path):
    config = json.loads(train_bpe().to_str())
    vocabulary = config["model"]["vocab"]
    vocabulary |= {" ": len(vocabulary), "a ": len(vocabulary) + 1}
    config["model"]["merges"].append(["a", " "])
    summary = tokenize(["a mill"], tokenizer=(folder := save_tokenizer(json.dumps(config), tmp_path / "t")))
    assert summary.engine == "fastokens", summary.engine_reason
    assert stored(summary) == expected_ids(folder, ["a mill"])


def test_remote_code_runs_only_when_trusted(tokenize, tmp_path, tiny, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = save_tokenizer(
        train_bpe(), tmp_path / "t", tokenizer_class="Loud", auto_map={"AutoTokenizer": [None, "loud.Loud"]}
    )
    (folder / "loud.py").write_text(
        f"import transformers\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "class Loud(transformers.TokenizersBackend):\n"
        "    def __call__(self, text, **options):\n        return super().__call__(text.upper(), **options)\n"
    )
    with pytest.raises(DataError, match="--trust-remote-code"):
        tokenize(["mill"], tokenizer=folder)
    assert not (tmp_path / "ran").exists()
    assert stored(tokenize(["mill"], tokenizer=folder, trust_remote_code=True)) == expected_ids(tiny, ["MILL"])


def test_a_long_text_file_streams_with_the_ids_of_one_piece(tokenize, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("shardmill.jobs.inputs.text_rows._STREAM_FROM_CHARACTERS", 1000)
    rng = random.Random(3)
    text = "".join(hard_text(rng) for _ in range(30000)).replace("\r", "")
    (source := tmp_path / "long.txt").write_text(text, "utf-8")
    streamed = tokenize(source, bos=True, special_as_tokens=True)
    assert stored(streamed) == [[1, *expected_ids(tiny, [text])[0]]]
    assert tokenize([text], "in-one-row", bos=True, special_as_tokens=True).fingerprint == streamed.fingerprint
    source.write_bytes(b"line\n" * 5000 + b"\xff")
    with pytest.raises(DataError, match="long.txt: the byte 0xFF on line 5,001"):
        tokenize(source, "bad")


def test_the_identity_is_pinned(gpt2):
    assert (
        LoadedTokenizer(gpt2).vocabulary.identity == "eb7abdd135ea3b08d2f92b5269c96093a0d9c3c5d4299204f7a0d744be8707bb"
    )


def test_the_identity_covers_how_added_tokens_match(tmp_path):
    def identity(**flags):
        (backend := train_bpe()).add_tokens([AddedToken("<sack>", **flags)])
        return LoadedTokenizer(save_tokenizer(backend, tmp_path / "t")).vocabulary.identity

    assert len({identity(), identity(lstrip=True), identity(rstrip=True), identity(single_word=True)}) == 4
