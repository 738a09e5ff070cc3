"""The tokenizer that a dataset gives back, and sources that were tokenized in different ways."""

import shutil

import pytest
import transformers
from torch.utils.data import ConcatDataset

import shardmill
from shardmill import DataError, UsageError
from shardmill.loaders import (
    Mixture,
    Packed,
    Records,
    ResumableLoader,
    ResumableSampler,
    Schedule,
    SftExamples,
    TokenDocuments,
    TokenWindows,
)
from tests.helpers import HERE, ROOT, save_tokenizer, train_bpe, write_texts
from tests.loaders.fixtures import CHAT

TEXTS = ["wheat and flour", "the mill turns all night"]
MIXERS = {
    "mixture": lambda parts, **options: Mixture(parts, [1, 1], 9, **options),
    "schedule": lambda parts, **options: Schedule(dict(zip("ab", parts, strict=True)), [(9, {"a": 1})], **options),
    "packs": lambda parts, **options: Packed(ConcatDataset(parts), 200, **options),
    "loader": lambda parts, **options: ResumableLoader(ConcatDataset(parts), 1, **options),
    "sampler": lambda parts, **options: ResumableSampler(ConcatDataset(parts), 1, **options),
}


@pytest.fixture(scope="module")
def documents(tmp_path_factory, tiny):
    folder, settings = tmp_path_factory.mktemp("formats"), {"tokenizer": tiny, "val_ratio": 0, **HERE}
    source = write_texts(folder / "a.jsonl", TEXTS)
    variants = {"plain": {}, "BOS": {"bos": True}, "no EOS": {"eos": False}, "other EOS": {"eos_token": "</s>"}}
    return {
        name: TokenDocuments(shardmill.tokenize(source, out=folder / name, **settings, **options).path)
        for name, options in variants.items()
    }


@pytest.mark.parametrize("mixer", MIXERS)
@pytest.mark.parametrize(("other", "difference"), [("BOS", "BOS ids"), ("no EOS", "EOS ids"), ("other EOS", "EOS ids")])
def test_documents_with_other_markers_are_mixed_only_on_request(documents, mixer, other, difference):
    parts = [documents["plain"], documents[other]]
    with pytest.raises(DataError, match=f"different {difference}: .*plain has .*{other} has .*allow_mixed_formats"):
        MIXERS[mixer](parts)
    assert len(MIXERS[mixer](parts, allow_mixed_formats=True))


@pytest.mark.parametrize("mixer", MIXERS)
@pytest.mark.parametrize(
    ("other", "difference"), [("other", "chat templates"), ("with arguments", "template arguments")]
)
def test_chats_in_other_templates_are_mixed_only_on_request(chats, mixer, other, difference):
    parts = [SftExamples(chats["plain"]), SftExamples(chats[other])]
    with pytest.raises(DataError, match=f"different {difference}"):
        MIXERS[mixer](parts)
    assert len(MIXERS[mixer](parts, allow_mixed_formats=True))


def test_packs_and_windows_carry_their_format(documents):
    windows = TokenWindows(documents["BOS"]._split.url, 3, documents=True)
    with pytest.raises(DataError, match="different BOS ids"):
        Mixture([Packed(documents["plain"], 4), windows], [1, 1], 9)


def test_a_concatenation_of_two_tokenizers_ids_is_refused(documents, tokenize, tmp_path):
    other = tokenize(TEXTS, tokenizer=save_tokenizer(train_bpe(size=500), tmp_path / "other"))
    with pytest.raises(DataError, match="different tokenizers"):
        ResumableLoader(ConcatDataset([documents["plain"], TokenDocuments(other.path)]), 1)


@pytest.mark.parametrize("name", ["plain", "other", "with arguments"])
def test_the_tokenizer_renders_a_chat_as_it_is_stored_also_after_it_is_saved(chats, tmp_path, name):
    examples = SftExamples(chats[name])
    examples.tokenizer().save_pretrained(tmp_path)
    for tokenizer in (examples.tokenizer(), transformers.AutoTokenizer.from_pretrained(tmp_path)):
        assert tokenizer.apply_chat_template(CHAT)["input_ids"] == examples[0]["input_ids"].tolist()


def test_the_tokenizer_stops_at_the_token_that_ends_the_rows(tokenize):
    documents = TokenDocuments(tokenize(TEXTS, eos_token="</s>").path)
    assert documents.tokenizer().eos_token_id == documents[0][-1] == 2


def test_a_caller_can_override_a_template_argument(chats):
    tokenizer = SftExamples(chats["with arguments"]).tokenizer()
    assert "loud" in tokenizer.apply_chat_template(CHAT, tokenize=False, style="loud")


def test_documents_mixed_with_chats_have_the_chats_tokenizer(documents, chats):
    mixture = Mixture([Packed(documents["BOS"], 99), Packed(SftExamples(chats["other"]), 99)], [1, 1], 9)
    assert mixture.tokenizer().chat_template == SftExamples(chats["other"]).tokenizer().chat_template


def test_a_mix_of_templates_has_no_one_tokenizer(chats):
    mixture = MIXERS["mixture"]([SftExamples(chats["plain"]), SftExamples(chats["other"])], allow_mixed_formats=True)
    with pytest.raises(UsageError, match=r"Call tokenizer\(\) on the source"):
        mixture.tokenizer()


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_stored_dataset_gives_its_tokenizer(version):
    stored = TokenDocuments(ROOT / "tests/stored" / version / "tokens")
    assert "rye<|endoftext|>" in map(stored.tokenizer().decode, stored)


def test_data_without_a_tokenizer_says_so():
    with pytest.raises(UsageError, match="holds no tokenizer"):
        Records(ROOT / "tests/stored/v2/records").tokenizer()


def test_a_damaged_tokenizer_file_is_named(chats, tmp_path):
    examples = SftExamples(shutil.copytree(chats["plain"], tmp_path / "copy"))
    path = tmp_path / "copy" / examples.vocabulary.folder / "tokenizer_config.json"
    path.write_text(path.read_text().replace("im_end", "im_END"))
    with pytest.raises(DataError, match="tokenizer_config.json is damaged"):
        examples.tokenizer()


def test_a_tokenizers_code_runs_only_on_request(tokenize, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    classes = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    folder, witness = save_tokenizer(train_bpe(), tmp_path / "own", **classes), tmp_path / "it ran"
    (folder / "own.py").write_text(
        f"import transformers\nopen({str(witness)!r}, 'w').close()\nclass Own(transformers.TokenizersBackend):\n"
        "    def __call__(self, *given, **named):\n        return super().__call__(*given, **named)\n"
    )
    stored = TokenDocuments(tokenize(TEXTS, tokenizer=folder, trust_remote_code=True).path)
    witness.unlink()
    with pytest.raises(DataError, match=r"tokenizer\(trust_remote_code=True\)"):
        stored.tokenizer()
    assert not witness.exists()
    assert type(stored.tokenizer(trust_remote_code=True)).__name__ == "Own"
