"""A tokenizer that the machine has seen before: what is spared, and what must never be taken from memory."""

import json
import os
import pickle
import shutil
import subprocess
import sys

import pytest
from tokenizers import Tokenizer, normalizers

import shardmill
from shardmill.jobs.tokenizer import memo
from shardmill.jobs.tokenizer.engine import Engine
from shardmill.jobs.tokenizer.loading import LoadedTokenizer
from shardmill.jobs.tokenizer.tokenizer_json import is_run_as_written
from tests import families
from tests.helpers import HERE, file_hashes, save_tokenizer, stored, train_bpe, write_rows, write_texts

TEXTS = ["The Mill turns", "wheat and RYE"]


@pytest.fixture
def loads(monkeypatch, unseen_tokenizers):
    """The names that transformers has been asked to load."""
    from shardmill.jobs.tokenizer import reference

    names, load = [], reference.load_auto_tokenizer
    monkeypatch.setattr(reference, "load_auto_tokenizer", lambda name, code: names.append(name) or load(name, code))
    return names


def by_the_file(folder):
    backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return [backend.encode(text).ids for text in TEXTS]


def lowercase(folder):
    (backend := Tokenizer.from_file(str(folder / "tokenizer.json"))).normalizer = normalizers.Lowercase()
    before = (folder / "tokenizer.json").stat()
    backend.save(str(folder / "tokenizer.json"))
    os.utime(folder / "tokenizer.json", ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("family", ["llama3", "digits", "llama2"])
def test_a_second_job_writes_the_same_bytes_without_transformers(tokenize, tmp_path, texts, loads, family):
    folder, source = save_tokenizer(families.trained(family, texts, 1500), tmp_path / "t"), tmp_path / "a.jsonl"
    first = tokenize(write_texts(source, texts), "first", tokenizer=folder, eos_token="<s>")
    assert first.engine != "reference", first.engine_reason
    loads.clear()
    second = tokenize(source, "second", tokenizer=folder, eos_token="<s>")
    assert not loads
    assert file_hashes(second.path) == file_hashes(first.path)


def test_a_hub_name_follows_its_branch_and_imports_no_transformers_when_that_has_not_moved(tmp_path, unseen_tokenizers):
    repository, commits = tmp_path / "hub/models--mill--tiny", ["a" * 40, "b" * 40]
    (repository / "snapshots").mkdir(parents=True)
    (repository / "refs").mkdir()
    old, new = (save_tokenizer(train_bpe(), repository / "snapshots" / commit) for commit in commits)
    lowercase(new)
    for folder in (old, new):
        (folder / "config.json").write_text("{}")
    script = f"""
import pathlib, shardmill, sys
def run(commit, out):
    pathlib.Path({str(repository / "refs/main")!r}).write_text(commit)
    shardmill.tokenize("a.jsonl", tokenizer="mill/tiny", out=out, eos=False, val_ratio=0, workers=0, quiet=True)
    print("transformers" in sys.modules)
sys.modules["torch"] = None
for step in sys.argv[1:]:
    run(*step.split())
"""
    write_texts(tmp_path / "a.jsonl", TEXTS)
    options = {"cwd": tmp_path, "env": os.environ | {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}}
    steps = [[f"{commits[0]} first"], [f"{commits[0]} again", f"{commits[1]} moved"]]
    printed = [subprocess.check_output([sys.executable, "-c", script, *each], text=True, **options) for each in steps]
    assert "".join(printed).split() == ["True", "False", "True"]
    assert stored(tmp_path / "again") == by_the_file(old) != by_the_file(new) == stored(tmp_path / "moved")


def test_an_edited_or_added_file_is_noticed(tokenize, tmp_path, loads):
    folder = save_tokenizer(train_bpe(), tmp_path / "t", eos_token=None)
    before = stored(tokenize(TEXTS, "first", tokenizer=folder, eos=False))
    lowercase(folder)
    assert stored(tokenize(TEXTS, "edited", tokenizer=folder, eos=False)) == by_the_file(folder) != before
    (folder / "special_tokens_map.json").write_text('{"eos_token": "</s>"}')
    assert stored(tokenize(TEXTS, "added", tokenizer=folder)) == [[*ids, 2] for ids in by_the_file(folder)]
    assert len(loads) == 3
    (folder / "model.safetensors").write_bytes(b"weights")
    tokenize(TEXTS, "beside weights", tokenizer=folder)
    assert len(loads) == 3


def test_another_release_of_a_library_checks_again(tokenize, loads, monkeypatch):
    tokenize(TEXTS, "first")
    monkeypatch.setitem(memo.versions(), "tokenizers", "9")
    tokenize(TEXTS, "second")
    assert len(loads) == 2


def test_each_choice_of_engine_has_a_verdict_of_its_own(tokenize, unseen_tokenizers):
    for attempt in range(2):
        assert tokenize(["a</s>"], f"text {attempt}", special_as_text=True).engine == "fastokens"
        assert 2 not in stored(tokenize(["a</s>"], f"slow {attempt}", engine="reference", special_as_text=True))[0]
        assert 2 in stored(tokenize(["a</s>"], f"token {attempt}", special_as_tokens=True))[0]


@pytest.mark.parametrize("damage", ["flip", "cut", "swap"])
def test_damage_only_costs_time(tokenize, loads, unseen_tokenizers, damage):
    first = tokenize(TEXTS, "first")
    contents = {path: path.read_bytes() for path in unseen_tokenizers.iterdir()}
    for (path, data), other in zip(contents.items(), reversed(contents.values()), strict=True):
        path.write_bytes({"flip": data.replace(b"mill", b"mall"), "cut": data[:-1], "swap": other}[damage])
    assert tokenize(TEXTS, "second").fingerprint == first.fingerprint
    tokenize(TEXTS, "third")
    assert len(loads) == 2


def test_a_cache_that_cannot_be_written_is_done_without(tokenize, loads, unseen_tokenizers):
    unseen_tokenizers.parent.write_text("no folder")
    assert tokenize(TEXTS, "first").fingerprint == tokenize(TEXTS, "second").fingerprint
    assert len(loads) == 2


def test_a_stored_result_cannot_call_a_function(tiny, unseen_tokenizers):
    for payload in (os.getcwd, memo.cache_folder, memo._folder_of):
        (remembered := memo.Memo(str(tiny), None, is_enabled=True)).keep(payload, "label")
        with pytest.raises(pickle.UnpicklingError, match="may not hold"):
            remembered.recall("label")


def test_the_results_that_were_used_longest_ago_make_room(tiny, unseen_tokenizers, monkeypatch):
    monkeypatch.setattr(memo, "_MOST_BYTES", 2500)
    remembered = memo.Memo(str(tiny), None, is_enabled=True)
    for label in "ab":
        remembered.keep(bytes(1000), label)
    for age, path in enumerate(unseen_tokenizers.iterdir()):
        os.utime(path, (age, age))
    remembered.recall("a")
    remembered.keep(bytes(1000), "c")
    assert [label for label in "abc" if remembered.recall(label)] == ["a", "c"]


def test_a_verdict_that_one_jobs_texts_caused_is_not_kept(tokenize, unseen_tokenizers, monkeypatch):
    encode = Engine._fast_or_reference
    with monkeypatch.context() as patch:
        patch.setattr(Engine, "_fast_or_reference", lambda self, texts: encode(self, [t.lower() for t in texts]))
        assert tokenize(TEXTS, "first").engine == "reference"
    assert tokenize(TEXTS, "second").engine == "fastokens"


def test_a_tokenizer_that_may_depart_from_its_file_is_compared_with_it_on_each_jobs_texts(tokenize, loads, monkeypatch):
    monkeypatch.setattr("shardmill.jobs.tokenizer.inspection.is_run_as_written", lambda saved, run: False)
    tokenize(TEXTS, "first")
    tokenize(TEXTS, "second")
    assert len(loads) == 2


@pytest.mark.parametrize(
    ("edit", "is_alike"),
    [
        (lambda config: config["model"].update(merges=[" ".join(pair) for pair in config["model"]["merges"]]), True),
        (lambda config: [config["model"].pop(name) for name in ("type", "ignore_merges", "dropout")], True),
        (lambda config: config["added_tokens"].pop(), True),
        (lambda config: config["added_tokens"].append({"id": 600, "content": "rye"}), False),
        (lambda config: config["model"]["merges"].pop(), False),
        (lambda config: config["model"]["merges"].reverse(), False),
        (lambda config: config["model"]["vocab"].update(a=599), False),
        (lambda config: config["model"].update(unk_token="<s>"), False),
        (lambda config: config["model"].update(dropout=0.1), False),
        (lambda config: config.update(normalizer={"type": "NFC"}), False),
    ],
)
def test_only_a_files_spelling_may_differ_from_what_is_run(edit, is_alike):
    edit(saved := json.loads(train_bpe().to_str()))
    assert is_run_as_written(saved, json.loads(train_bpe().to_str())) == is_alike


def test_one_jobs_chat_template_does_not_reach_the_next(tokenize, tiny, tmp_path, unseen_tokenizers):
    (template := tmp_path / "own.jinja").write_text("{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}")
    source = write_rows(tmp_path / "pairs.jsonl", [{"prompt": "wheat?", "completion": "flour"}])
    options = {"tokenizer": tiny, "max_length": 99, "val_ratio": 0, **HERE}
    shardmill.sft(source, out=tmp_path / "chats", chat_template=template, **options)
    second = tokenize(TEXTS, "second")
    shutil.rmtree(unseen_tokenizers)
    assert file_hashes(second.tokenizer["folder"]) == file_hashes(tokenize(TEXTS, "afresh").tokenizer["folder"])


def test_nothing_is_remembered_where_a_models_own_code_may_run(tiny, unseen_tokenizers):
    LoadedTokenizer(tiny, trust_remote_code=True).choose_engine("auto", [])
    assert not unseen_tokenizers.exists()
