"""Which tokenizer the ids are those of."""

import json
import shutil
from importlib.metadata import version
from importlib.resources import files

import pytest
from tokenizers import Tokenizer, normalizers

import shardmill
from shardmill import DataError
from tests import families
from tests.helpers import HERE, SAMPLES, expected_ids, reference, save_tokenizer, stored, train_bpe, write_rows

SOURCE = SAMPLES / "failing/rebuilt-tokenizer.jsonl"
TEXT = json.loads(SOURCE.read_text())["text"]


@pytest.fixture(scope="module")
def own_ids(smol):
    ids = Tokenizer.from_file(f"{smol}/tokenizer.json").encode(TEXT, add_special_tokens=False).ids
    assert [ids] != expected_ids(smol, [TEXT], eos=False)
    return ids


def test_autotokenizers_pipeline_is_run_on_request_and_an_append_follows_it(tokenize, smol, own_ids):
    assert stored(tokenize(SOURCE, tokenizer=smol, tokenizer_as_saved=False)) == expected_ids(smol, [TEXT])
    assert tokenize(SOURCE, tokenizer=smol).status == "unchanged"
    with pytest.raises(DataError, match="tokenizer_as_saved = False"):
        tokenize(["more"], tokenizer=smol, tokenizer_as_saved=True, append=True)
    assert stored(tokenize([f"{TEXT}!"], tokenizer=smol, append=True)) == expected_ids(smol, [TEXT, f"{TEXT}!"])


def test_the_file_is_run_where_autotokenizer_drops_a_step_and_the_stored_tokenizer_does_too(
    tokenize, smol, own_ids, tmp_path
):
    summary = tokenize(SOURCE, tokenizer=smol)
    assert (stored(summary), summary.remarks) == ([[*own_ids, reference(smol).eos_token_id]], [])
    assert expected_ids(summary.tokenizer["folder"], [TEXT]) == stored(summary)
    assert reference(summary.tokenizer["folder"]).chat_template == reference(smol).chat_template
    with pytest.raises(DataError, match="tokenizer_as_saved = True"):
        tokenize(["more"], tokenizer=smol, tokenizer_as_saved=False, append=True)

    chat = write_rows(tmp_path / "chat.jsonl", [{"instruction": "Depth?", "output": TEXT}])
    options = {"max_length": 99, "val_ratio": 0, **HERE}
    examples = shardmill.sft(chat, tokenizer=smol, out=tmp_path / "sft", **options)
    [ids], [mask] = stored(examples), stored(examples, column="mask")
    assert [id_ for id_, trained in zip(ids, mask, strict=True) if trained] == stored(summary)[0]


def test_a_step_that_no_probe_shows_is_run_too(tokenize, tmp_path):
    backend = train_bpe()
    backend.normalizer = normalizers.Replace("qq", "z")
    folder = save_tokenizer(backend, tmp_path / "t", tokenizer_class="GPT2Tokenizer")
    assert expected_ids(folder, ["qq"]) != expected_ids(folder, ["z"])
    assert stored(tokenize(["a", "qq"], tokenizer=folder)) == expected_ids(folder, ["a", "z"])


def test_the_copy_that_runs_the_file_pads_as_the_models_class_does(tokenize, tmp_path):
    backend = families.trained("llama2-as-saved", ["the mill turns"], 400)
    folder = save_tokenizer(backend, tmp_path / "t", tokenizer_class="LlamaTokenizer")
    summary = tokenize(["a"], tokenizer=folder)
    assert summary.options["tokenizer_as_saved"]
    assert reference(summary.tokenizer["folder"]).padding_side == reference(folder).padding_side == "left"


def test_an_append_refuses_files_with_other_steps_though_the_identity_is_the_same(tokenize, smol):
    copy_as_saved = tokenize(["a"], "first", tokenizer=smol).tokenizer["folder"]
    tokenize(["a"], tokenizer=copy_as_saved)
    with pytest.raises(DataError, match="splits text in another way"):
        tokenize(["b"], tokenizer=smol, append=True)


def test_a_tokenizer_that_is_run_as_written_gives_the_same_ids_either_way(tokenize, gpt2, texts):
    default = tokenize(texts, tokenizer=gpt2)
    assert "tokenizer_as_saved" not in default.options
    assert tokenize(texts, "saved", tokenizer=gpt2, tokenizer_as_saved=True).fingerprint == default.fingerprint


def test_an_edit_that_the_identity_misses_is_still_no_repetition(tokenize, tiny, tmp_path):
    folder, source = shutil.copytree(tiny, tmp_path / "t"), write_rows(tmp_path / "a.jsonl", [{"text": "qq"}])
    tokenize(source, tokenizer=folder)
    config = json.loads((folder / "tokenizer.json").read_text())
    config["normalizer"] = {"type": "Replace", "pattern": {"String": "qq"}, "content": "z"}
    (folder / "tokenizer.json").write_text(json.dumps(config))
    with pytest.raises(DataError, match="other tokenizer files"):
        tokenize(source, tokenizer=folder)


def test_mistrals_tokenizer_works_where_mistral_common_is_installed(tokenize, texts, tmp_path):
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer
    from transformers import AutoTokenizer

    tekken = json.loads((files("mistral_common") / "data/tekken_240911.json").read_text())
    tekken["config"] |= {"default_vocab_size": 4000, "num_vocab_tokens": 3000}  # the whole takes long to load
    tekken["vocab"] = tekken["vocab"][:3000]
    tekken["special_tokens"] = list(Tekkenizer.DEPRECATED_SPECIAL_TOKENS)  # later files list them
    (folder := tmp_path / "mistral").mkdir()
    (folder / "tekken.json").write_text(json.dumps(tekken))
    (folder / "config.json").write_text('{"model_type": "mistral"}')
    (folder / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    assert type(AutoTokenizer.from_pretrained(folder)).__name__ == "MistralCommonBackend"
    own = Tekkenizer.from_file(folder / "tekken.json")
    if version("transformers").startswith("5.6."):
        with pytest.raises(DataError, match="misreads the tekken.json"):
            tokenize(texts, tokenizer=folder)
        return
    assert stored(tokenize(texts, tokenizer=folder)) == [own.encode(text, bos=False, eos=True) for text in texts]
