"""`annotate --model` with tiny transformers models, against each text run alone through the model."""

import json
import os
import random
import shutil

import numpy as np
import pytest
import torch
import transformers
from tokenizers import processors

import shardmill
from shardmill import DataError, ShardmillError
from shardmill.formats.dataset import Dataset
from shardmill.jobs.annotate.classifier import classifier_processor
from shardmill.jobs.annotate.classifier.batching import Batcher, Encoded, Padding, encode
from shardmill.jobs.annotate.classifier.finding import find_classifier
from shardmill.jobs.annotate.classifier.transformers_model import TransformersClassifier
from shardmill.jobs.options import AnnotateOptions
from shardmill.loaders import TokenDocuments
from tests.helpers import EOS, HERE, file_hashes, hard_text, make_texts, reference, save_tokenizer, train_bpe

LENGTH = 48
SIZES = {"vocab_size": 600, "hidden_size": 16, "num_hidden_layers": 1, "initializer_range": 0.3}
ENCODER = SIZES | {"num_attention_heads": 2, "intermediate_size": 16, "max_position_embeddings": LENGTH}
DECODER = SIZES | {"num_attention_heads": 2, "n_positions": LENGTH}
SENTIMENT = {"id2label": {0: "NEGATIVE", 1: "POSITIVE"}}


def saved(folder, kind="Bert", head="ForSequenceClassification", tokenizer=None, **config):
    """The tokenizer's EOS has the id 0, and the two tokens around an encoder's text have 1 and 2."""
    torch.manual_seed(0)
    settings = (DECODER if kind == "GPT2" else ENCODER) | config
    getattr(transformers, kind + head)(getattr(transformers, f"{kind}Config")(**settings)).save_pretrained(folder)
    backend = train_bpe()
    if kind != "GPT2":
        backend.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)])
    return save_tokenizer(backend, folder, **tokenizer or {})


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("bert"), **SENTIMENT)


@pytest.fixture(scope="module")
def rows():
    return make_texts(24, random.Random(0), most=60)


@pytest.fixture
def path(tokenize, rows):
    return tokenize(rows).path


def annotate(path, model, name="score", **options):
    return shardmill.annotate(path, model=model, name=name, **HERE, **options)


def values(path, name="score", split="train"):
    return TokenDocuments(path, split).attribute(name).tolist()


def logits_alone(folder, texts, max_length=LENGTH):
    model, tokenizer = transformers.AutoModelForSequenceClassification.from_pretrained(folder), reference(str(folder))
    inputs = (tokenizer(text, truncation=True, max_length=max_length, return_tensors="pt") for text in texts)
    with torch.no_grad():
        return torch.cat([model(**each).logits for each in inputs])


def close_to(tensor):
    return pytest.approx(tensor.tolist(), abs=2e-5)


def test_the_positive_probability_is_stored_and_truncated_rows_are_counted(path, rows, bert):
    summary = annotate(path, bert)
    assert values(path) == close_to(logits_alone(bert, rows).softmax(1)[:, 1])
    too_long = sum(len(ids) > LENGTH for ids in reference(str(bert))(rows)["input_ids"])
    assert f"truncated to 48 of the model's tokens: {too_long} of 24 rows" in str(summary)
    assert 0 < too_long < 24

    annotate(path, bert, "mood", best_label=True, max_length=9)
    best = logits_alone(bert, rows, 9).softmax(1).max(1)
    assert values(path, "mood") == [SENTIMENT["id2label"][number] for number in best.indices.tolist()]
    assert values(path, "mood_score") == close_to(best.values)


@pytest.mark.parametrize(
    ("config", "label", "score"),
    [
        ({"num_labels": 1}, None, lambda logits: logits[:, 0]),
        ({"num_labels": 3, "problem_type": "regression"}, "LABEL_2", lambda logits: logits[:, 2]),
        ({"num_labels": 3, "problem_type": "multi_label_classification"}, "LABEL_1", lambda x: x[:, 1].sigmoid()),
    ],
)
def test_a_regressor_gives_its_raw_value_and_a_multi_label_head_a_sigmoid(path, rows, tmp_path, config, label, score):
    annotate(path, model := saved(tmp_path / "model", **config), label=label)
    assert values(path) == close_to(score(logits_alone(model, rows)))


@pytest.mark.parametrize(
    ("kind", "config", "tokenizer", "length", "side"),
    [
        ("Roberta", {"pad_token_id": 3}, {"truncation_side": "left"}, LENGTH - 4, "right"),
        ("GPT2", {"pad_token_id": 0}, {"padding_side": "left", "pad_token": EOS}, LENGTH, "right"),
        ("GPT2", {}, {"pad_token": EOS}, LENGTH, None),
        ("FNet", {}, {"model_max_length": 20, "model_input_names": ["input_ids"]}, 20, None),
    ],
)
def test_padding_changes_no_score_in_any_architecture(rows, tmp_path, kind, config, tokenizer, length, side):
    folder, texts = saved(tmp_path, kind, tokenizer=tokenizer, num_labels=1, **config), [*rows, f"mill{EOS}"]
    model = find_classifier(AnnotateOptions("unused", model=folder, name="score"))
    assert model.predict(texts, 0).scores.tolist() == close_to(logits_alone(folder, texts, length)[:, 0])
    assert getattr(model._loaded.batcher.padding, "side", None) == side
    assert model.predict([""], 0).labels.tolist() == [-1 if kind == "GPT2" else 0]


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_long_text_is_truncated_as_its_tokenizer_would(bert, side):
    tokenizer, rng = transformers.AutoTokenizer.from_pretrained(bert, truncation_side=side), random.Random(0)
    texts = ["", "<|endoftext|>" * 999, *(hard_text(rng, rng.choice([9, 30, 2000])) for _ in range(40))]
    encoded = encode(tokenizer, texts, 20)
    assert [row.is_truncated for row in encoded] == [len(ids) > 20 for ids in tokenizer(texts)["input_ids"]]
    assert [row.inputs for row in encoded] == [dict(tokenizer(text, truncation=True, max_length=20)) for text in texts]


@pytest.mark.parametrize(("batch_tokens", "least_step"), [(256, 8), (8192, 32)], ids=["core", "gpu"])
def test_a_texts_own_length_decides_the_shape_of_its_batch(batch_tokens, least_step):
    def shapes(lengths):
        batches = batcher.batches(Encoded({"input_ids": [7] * length}, False) for length in lengths)
        return sorted((lengths[number], each.arrays["input_ids"].shape) for each in batches for number in each.numbers)

    padding = Padding("right", 0)
    batcher = Batcher(batch_tokens=batch_tokens, least_step=least_step, max_length=300, padding=padding, eos_id=2)
    lengths = random.Random(0).choices(range(1, 301), k=300)
    assert shapes(lengths) == sorted(shapes([length])[0] for length in lengths)
    assert all(length <= width <= max(1.25 * length, length + least_step) for length, (_, width) in shapes(lengths))


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_row_gets_the_same_score_in_a_selection_and_in_any_unit(path, bert, monkeypatch, precision):
    annotate(path, bert, precision=precision)
    shardmill.select(path, name="few", where="length % 3 = 0", **HERE)
    monkeypatch.setattr("shardmill.jobs.annotate.classifier.processor._SMALLEST_UNIT", 100)
    assert annotate(path, bert, "again", split="few", precision=precision).units > 1
    assert values(path, "again", "few") == values(path, "score", "few")


def test_a_gpu_is_asked_for_and_its_batches_and_threads_give_the_same_scores(path, rows, bert, monkeypatch):
    options = AnnotateOptions(path, model=bert, name="score", precision="float32")
    processor, devices = classifier_processor(Dataset.open(path), options), []
    assert processor.needs_gpu
    wanted = logits_alone(bert, rows).softmax(1)[:, 1].repeat(5)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(transformers.PreTrainedModel, "to", lambda model, device: devices.append(device) or model)
    monkeypatch.setattr(TransformersClassifier, "_on_the_device", lambda _, array: torch.from_numpy(array))
    assert processor.model.predict(rows * 5, 1).scores.tolist() == close_to(wanted)
    assert devices == ["cuda"]


def test_a_moved_folder_extends_the_scores_and_other_weights_do_not(path, tokenize, bert, tmp_path, monkeypatch):
    annotate(path, bert)
    (moved := shutil.copytree(bert, tmp_path / "moved")).joinpath("README.md").write_text("A model card.")
    with monkeypatch.context() as patch:
        patch.delattr(TransformersClassifier, "_loaded")
        assert annotate(path, moved).status == "unchanged"
    tokenize(["wheat"], append=True)
    with pytest.raises(DataError, match="already has another attribute named 'score'"):
        annotate(path, saved(tmp_path / "other", **SENTIMENT, initializer_range=0.2))
    annotate(path, moved)
    assert values(path)[-1:] == close_to(logits_alone(bert, ["wheat"]).softmax(1)[:, 1])


def with_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def without_a_head(folder):
    with_config(saved(folder, head="Model", **SENTIMENT), architectures=None)


def without_a_tokenizer(folder):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink()


def with_code(folder):
    (folder / "own.py").write_text(
        f"import os, transformers\nos.makedirs({str(folder / 'ran')!r}, exist_ok=True)\n"
        "class Own(transformers.BertForSequenceClassification): pass\n"
    )
    with_config(folder, auto_map={"AutoModelForSequenceClassification": "own.Own"})


def with_a_pickled_call(folder):
    class Call:
        def __reduce__(self):
            return os.makedirs, (str(folder / "ran"),)

    (folder / "model.safetensors").unlink()
    torch.save({"classifier.weight": Call()}, folder / "pytorch_model.bin")


def with_nan(folder):
    model = transformers.BertForSequenceClassification.from_pretrained(folder)
    torch.nn.init.constant_(model.classifier.bias, np.nan)
    model.save_pretrained(folder)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: saved(folder, head="ForMaskedLM"), "a BertForMaskedLM, which has no trained head"),
        (lambda folder: saved(folder, head="ForTokenClassification"), "has no trained head"),
        (without_a_head, "lacks 'classifier.bias', 'classifier.weight', so its scores would be random"),
        (without_a_tokenizer, "tokenizer"),
        (lambda folder: saved(folder, vocab_size=99, **SENTIMENT), "another model's: it has 600 tokens"),
        (lambda folder: os.truncate(folder / "model.safetensors", 9000), "cannot be loaded"),
        (lambda folder: (folder / "config.json").write_text("{"), "config.json is not valid JSON"),
        (lambda folder: (folder / "config.json").unlink(), "neither a fastText file nor a transformers model"),
        (lambda folder: with_config(folder, id2label=None), "has the labels 'LABEL_0', 'LABEL_1'"),
        (with_code, "pass --trust-remote-code"),
        (with_a_pickled_call, "a pickle with more than tensors"),
        (with_nan, "gives NaN or infinity"),
    ],
)
def test_a_model_that_cannot_score_is_refused_before_any_work(path, bert, tmp_path, spoil, message):
    spoil(folder := shutil.copytree(bert, tmp_path / "model"))
    before = file_hashes(path)
    with pytest.raises(ShardmillError, match=message):
        annotate(path, folder, language=True)
    assert file_hashes(path) == before
    assert not (folder / "ran").exists()


def test_plain_pickled_weights_and_trusted_code_are_loaded(path, rows, bert, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    with_code(folder := shutil.copytree(bert, tmp_path / "model"))
    (folder / "model.safetensors").unlink()
    weights = transformers.BertForSequenceClassification.from_pretrained(bert).state_dict()
    torch.save(weights, folder / "pytorch_model.bin")
    annotate(path, folder, trust_remote_code=True)
    assert values(path) == close_to(logits_alone(bert, rows).softmax(1)[:, 1])
    assert (folder / "ran").exists()


@pytest.mark.parametrize("length", [2, LENGTH + 1])
def test_a_length_that_the_model_cannot_take_is_refused(path, bert, length):
    with pytest.raises(ShardmillError, match="--max-length is from 3 to 48"):
        annotate(path, bert, max_length=length)
