"""What `tokenize DATASET` makes of each sort of source, and which folders it takes for a dataset."""

import json
import shutil

import fsspec
import pytest

import shardmill
from shardmill import DataError, UsageError
from tests.helpers import EOS, HERE, ROOT, expected_ids, save_tokenizer, stored, write_texts
from tests.jobs.rows.rewriting import TEXTS, other_tokenizer, places

AS_TEXT = {"split_special_tokens": True}


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return other_tokenizer(tmp_path_factory.mktemp("other"))


@pytest.fixture
def web(tokenize, tmp_path):
    tokenize(TEXTS[:5], "web")
    return tmp_path / "web"


@pytest.mark.parametrize("framing", [{}, {"eos": False}, {"bos": True}])
def test_text_that_was_kept_as_text_stays_so(tokenize, other, framing):
    texts = [f"<s>a {EOS} b</s>{EOS}", EOS, " c\n"]
    source = tokenize(texts, "web", special_as_text=True, **framing).path
    assert stored(tokenize(source, tokenizer=other)) == expected_ids(other, texts, **AS_TEXT)


@pytest.mark.parametrize("is_imported", [False, True])
def test_a_rows_own_bos_and_eos_never_become_text(tokenize, tiny, other, tmp_path, is_imported):
    source = tokenize([f"<s>{text}{EOS}" for text in TEXTS[:30]], "web", special_as_tokens=True, eos=False).path
    if is_imported:
        exported = shardmill.export(source, format="megatron", out=tmp_path / "megatron", **HERE).path
        source = shardmill.import_(exported, format="megatron", tokenizer=tiny, out=tmp_path / "imported", **HERE).path
    assert stored(tokenize(source, tokenizer=other)) == expected_ids(other, TEXTS[:30])
    assert stored(tokenize(source, "same", special_as_tokens=True, eos=False)) == stored(source)
    assert stored(tokenize(source, "one-eos", special_as_tokens=True)) == stored(source)


def test_a_special_token_inside_a_row_needs_the_users_word(tokenize, other):
    texts = ["a", f"b{EOS}c"]
    source = tokenize(texts, "web", special_as_tokens=True).path
    with pytest.raises(DataError, match=r"line 2: the stored row has the special token <\|endoftext\|> inside"):
        tokenize(source, tokenizer=other)
    assert stored(tokenize(source, "tokens", tokenizer=other, special_as_tokens=True)) == expected_ids(other, texts)
    as_text = tokenize(source, "text", tokenizer=other, special_as_text=True)
    assert stored(as_text) == expected_ids(other, texts, **AS_TEXT)


def test_an_append_makes_no_token_of_text_unasked(tokenize):
    tokenize(["a"], special_as_tokens=True)
    with pytest.raises(DataError, match="has kept such text as text"):
        tokenize(tokenize([f"b{EOS}c", "d", "e"], "web").path, append=True)


def test_whole_files_keep_their_splits_and_are_streamed(tokenize, other, tmp_path, monkeypatch):
    texts = {"wiki": "\n".join(TEXTS), "dev": TEXTS[0]}
    for name, text in texts.items():
        (tmp_path / f"{name}.txt").write_text(text + EOS)
    files = [tmp_path / f"{name}.txt" for name in texts]
    source = tokenize((), "web", files=files, eos=False, special_as_tokens=True).path
    monkeypatch.setattr("shardmill.jobs.rows.rewriting.source._BATCH_BYTES", 1000)
    monkeypatch.setattr("shardmill.jobs.rows.rewriting.reading._LONG_ROW_TOKENS", 250)
    monkeypatch.setattr("shardmill.jobs.rows.rewriting.reading._MOST_ROW_TOKENS", 250)
    out = tokenize(source, tokenizer=other, val_ratio=0.5)
    assert {name: stored(out, name) for name in out.splits} == {k: expected_ids(other, [v]) for k, v in texts.items()}
    with pytest.raises(DataError, match=r"wiki\.txt: the row has more than"):
        tokenize(source, "chosen", where="text <> ''")


@pytest.mark.parametrize("name", ["v1/tokens", "v2/tokens", "v2/chosen"])
def test_earlier_versions_are_read_and_keep_their_fractions(tokenize, tmp_path, name):
    source = shutil.copytree(ROOT / "tests/stored" / name, tmp_path / "old")
    [tokenizer] = source.glob("tokenizer-*")
    out = tokenize(source, tokenizer=tokenizer)
    assert out.fingerprint == shardmill.info(source).fingerprint
    for path in (source, out.path):
        shardmill.select(path, name="most", fraction=0.7, seed=1, **HERE)
    assert places(out, "most") == places(source, "most")


def test_a_dataset_at_a_url(web, tokenize):
    fsspec.filesystem("memory").put(str(web), "/rewriting/web.clean", recursive=True)
    try:
        assert stored(tokenize("memory://rewriting/web.clean")) == stored(web)
    finally:
        fsspec.filesystem("memory").rm("/rewriting", recursive=True)


def test_a_tokenizer_that_has_lost_the_text_is_refused_before_any_work(tokenize, tiny, tmp_path):
    lossy = json.loads((tiny / "tokenizer.json").read_text()) | {"normalizer": {"type": "Lowercase"}}
    source = tokenize(["Text"], "web", tokenizer=save_tokenizer(json.dumps(lossy), tmp_path / "lossy")).path
    with pytest.raises(DataError, match="cannot be had from its ids"):
        tokenize(source, tokenizer=tmp_path / "never-loaded")
    assert not (tmp_path / "out").exists()


def test_inputs_that_cannot_be_read_say_what_to_do(web, tokenize, tiny, tmp_path):
    file = write_texts(tmp_path / "a.jsonl", ["a"])
    (tmp_path / "link").symlink_to(web)
    for inputs, out, message in [
        ([web, file], "out", "only input"),
        ([web, shutil.copytree(web, tmp_path / "second")], "out", "one dataset at a time"),
        (tmp_path / "link", "web", "both the input and --out"),
        (ROOT / "tests/stored/v3/sft", "out", "on the original chats"),
        (ROOT / "tests/stored/v3/tars", "out", "samples in tars"),
    ]:
        with pytest.raises(UsageError, match=message):
            tokenize(inputs, out)
    with pytest.raises(UsageError, match="which `records` cannot read.*--text"):
        shardmill.records(web, out=tmp_path / "out", **HERE)
    with pytest.raises(UsageError, match="which `sft` cannot read"):
        shardmill.sft(web, tokenizer=tiny, max_length=9, out=tmp_path / "out", **HERE)
    with pytest.raises(UsageError, match="--cut needs a dataset"):
        tokenize(file, cut="repeated")
    with pytest.raises(UsageError, match="--split names one split"):
        tokenize(file, split=["train", "test"])


def test_exports_and_notes_inside_a_dataset_are_not_its_rows(web, tokenize):
    shardmill.export(web, format="parquet", out=web, **HERE)
    shardmill.export(web, format="parquet", out=web / "published", **HERE)
    (web / "notes.md").write_text("How this was made.")
    assert stored(tokenize(web)) == stored(web)


def test_a_folder_of_files_stays_one_whatever_manifest_it_has(tokenize, tiny, tmp_path):
    corpus = write_texts(tmp_path / "corpus/a.jsonl", ["a"]).parent
    (corpus / "manifest.json").write_text('{"name": "shardmill"}')
    assert stored(tokenize(corpus)) == expected_ids(tiny, ["a"])
    (corpus / "manifest.json").unlink()
    tokenize(corpus, "corpus")
    assert tokenize(corpus, "corpus").status == "unchanged"
    write_texts(corpus / "b.jsonl", ["b"])
    assert stored(tokenize(corpus, "both")) == expected_ids(tiny, ["a", "b"])


def test_a_shells_pattern_may_name_the_output_too(tokenize, tmp_path):
    file = write_texts(tmp_path / "a.jsonl", ["a"])
    tokenize(file)
    assert tokenize([file, tmp_path / "out"]).status == "unchanged"
