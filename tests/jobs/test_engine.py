import json
import random

import numpy as np
import pytest
from tokenizers import AddedToken, normalizers, pre_tokenizers

from shardmill import DataError, ShardmillError
from shardmill.jobs.tokenizer.engine import Engine
from shardmill.jobs.tokenizer.guard import SPLIT_PATTERNS, probes
from shardmill.jobs.tokenizer.loading import LoadedTokenizer
from tests.helpers import downloaded, expected_ids, hard_text, save_tokenizer, stored, train_bpe


@pytest.fixture(
    params=[
        "openai-community/gpt2",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "EleutherAI/pythia-70m",
        "prefix",
        *SPLIT_PATTERNS,
    ]
)
def fast_tokenizer(request, tmp_path):
    if "/" in request.param:
        return downloaded(request.param)
    backend = train_bpe(pattern=SPLIT_PATTERNS.get(request.param), size=1500)
    if request.param == "prefix":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    if request.param == "qwen2":
        backend.normalizer = normalizers.NFC()
    backend.add_tokens(["mill turns", AddedToken("wheat", rstrip=True), AddedToken("flour", lstrip=True)])
    return save_tokenizer(backend, tmp_path / "t")


def rows_of(ids, lengths):
    return [row.tolist() for row in np.split(ids, lengths.cumsum()[:-1])]


def test_the_fast_engine_gives_the_references_ids_whole_and_in_pieces(fast_tokenizer):
    rng = random.Random(7)
    engine = LoadedTokenizer(fast_tokenizer).choose_engine("auto", [])
    assert engine.cutter
    texts = [hard_text(rng) for _ in range(1500)]
    texts += [
        "".join(chr(rng.choice([rng.randrange(0xD800), rng.randrange(0xE000, 0x32000), 32])) for _ in range(20))
        for _ in range(500)
    ]
    assert rows_of(*engine.encode(texts)) == expected_ids(fast_tokenizer, texts, eos=False)

    pieces = list(engine.cutter.pieces(texts, size=1))
    assert len(pieces) > 4000
    assert [engine.encode(pieces)[0].tolist()] == expected_ids(fast_tokenizer, ["".join(texts)], eos=False)


@pytest.mark.parametrize("name", ["google-bert/bert-base-uncased", "google-t5/t5-small", "FacebookAI/xlm-roberta-base"])
def test_other_tokenizers_use_the_reference_and_say_why(tokenize, texts, name):
    texts = [f"x {text}" for text in probes([])] + ["-------"] + texts
    summary = tokenize(texts, tokenizer=downloaded(name), eos=False)
    assert stored(summary) == expected_ids(name, texts, eos=False)
    assert summary.engine == "reference"
    assert (
        LoadedTokenizer(downloaded(name)).choose_engine("auto", texts, special_as_text=True).backend
    )  # no transformers in workers
    assert "only for byte-level BPE" in str(summary)


def test_an_unknown_pattern_is_not_trusted(tokenize, tmp_path, texts):
    tokenizer = save_tokenizer(train_bpe(pattern=r"\w+|\W+$|\W"), tmp_path / "t")
    summary = tokenize(texts, tokenizer=tokenizer)
    assert "pre-tokenizer" in summary.engine_reason
    assert stored(summary) == expected_ids(tokenizer, texts)


def test_random_ids_are_refused(tokenize, tmp_path):
    config = json.loads(train_bpe().to_str())
    config["model"]["dropout"] = 0.5
    with pytest.raises(DataError, match="dropout"):
        tokenize(["a"], tokenizer=save_tokenizer(json.dumps(config), tmp_path / "t"))


@pytest.fixture
def wrong_on_rye(monkeypatch):
    original = Engine._fast_or_reference
    monkeypatch.setattr(
        Engine, "_fast_or_reference", lambda self, texts: original(self, [t.replace("rye", "oat") for t in texts])
    )


def test_a_difference_on_the_first_documents_falls_back(tokenize, tiny, wrong_on_rye):
    summary = tokenize(["rye"])
    assert "differs from the reference on 'rye'" in summary.engine_reason
    assert stored(summary) == expected_ids(tiny, ["rye"])


def test_the_audit_fails_a_job_on_a_later_difference(tokenize, wrong_on_rye):
    with pytest.raises(ShardmillError, match="--engine reference"):
        tokenize(["wheat"] * 100 + [f"rye {n}" for n in range(8000)])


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
    streamed = tokenize(source, bos=True)
    assert stored(streamed) == [[1, *expected_ids(tiny, [text])[0]]]
    assert tokenize([text], "in-one-row", bos=True).fingerprint == streamed.fingerprint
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
