"""The text of a special token stays text in documents."""

import pytest
import sentencepiece
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, models, pre_tokenizers

import shardmill
from shardmill import DataError, UsageError
from tests.helpers import (
    EOS,
    HERE,
    SPECIAL,
    downloaded,
    expected_ids,
    save_tokenizer,
    stored,
    train_bpe,
    write_rows,
    write_texts,
)

NOTE = "with special-token text"
PLAIN = ["wheat", "rye < oats |> barley", "<|im_start", "<S>"]
FORMATTED = [f"<|im_start|>user\n{n}<|im_end|>" for n in range(70)]


class TestDocuments:
    @pytest.mark.parametrize("engine", ["auto", "reference"])
    def test_a_page_that_mentions_one_plants_none_and_is_counted(self, tokenize, tiny, engine):
        texts = [*PLAIN, f"one{EOS}two", "<|im_start|>system", "[INST] a"]
        summary = tokenize(texts, engine=engine)
        assert stored(summary) == expected_ids(tiny, texts, split_special_tokens=True)
        assert [id_ for ids in stored(summary) for id_ in ids if id_ < len(SPECIAL)] == [0] * len(texts)
        assert summary.ledger["notes"] == {NOTE: 3}

    def test_a_long_text_file_is_counted_too(self, tokenize, tiny, tmp_path):
        text = "wheat and rye\n" * 700_000 + EOS
        for name, content in (("a.txt", text), ("b.txt", "oats"), ("c.txt", "barley")):
            (tmp_path / name).write_text(content)
        summary = tokenize(tmp_path / "*.txt")
        assert (stored(summary)[0].count(0), summary.ledger["notes"]) == (1, {NOTE: 1})

    def test_a_flag_says_what_formatted_rows_mean(self, tokenize, tiny):
        assert stored(tokenize(FORMATTED, special_as_tokens=True)) == expected_ids(tiny, FORMATTED)
        as_text = tokenize(FORMATTED, "text", special_as_text=True)
        assert stored(as_text) == expected_ids(tiny, FORMATTED, split_special_tokens=True)
        with pytest.raises(UsageError, match="exclude each other"):
            tokenize(FORMATTED, "both", special_as_text=True, special_as_tokens=True)

    @pytest.mark.parametrize(
        ("texts", "options"), [(FORMATTED, {"dry_run": True}), (FORMATTED[:1], {}), (FORMATTED, {"skip_errors": True})]
    )
    def test_without_one_they_are_refused(self, tokenize, tmp_path, texts, options):
        with pytest.raises(DataError, match="input-0.jsonl.* formatted .* --special-as-tokens .* --special-as-text"):
            tokenize(texts, **options)
        assert not (tmp_path / "out/manifest.json").exists()

    def test_a_formatted_file_is_refused_among_plain_ones(self, tokenize, texts, tmp_path, small_units):
        sources = [write_texts(tmp_path / "web.jsonl", texts), write_texts(tmp_path / "chats.jsonl", FORMATTED)]
        with pytest.raises(DataError, match="chats.jsonl.* formatted"):
            tokenize(sources)

    def test_a_text_file_with_delimiters_between_its_stories_is_refused(self, tokenize, tmp_path):
        (tmp_path / "train.txt").write_text(f"Once\nupon\na time\n{EOS}\n" * 9000)
        with pytest.raises(DataError, match="--special-as-tokens"):
            tokenize((), files=[tmp_path / "train.txt"])

    def test_an_append_follows_the_dataset(self, tokenize, tiny):
        tokenize(FORMATTED[:30], special_as_tokens=True)
        assert stored(tokenize(FORMATTED[30:], append=True)) == expected_ids(tiny, FORMATTED)
        with pytest.raises(DataError, match="special_as_text = False"):
            tokenize(["a"], append=True, special_as_text=True)

    @pytest.mark.parametrize("engine", ["auto", "reference"])
    def test_unigram_gives_the_ids_of_sentencepiece_itself(self, tokenize, engine):
        own = sentencepiece.SentencePieceProcessor(hf_hub_download("google-t5/t5-small", "spiece.model"))
        texts = ["a </s> b", "strike</s>", "x <extra_id_0> y<pad>", "full width \uff1c/s\uff1e"]
        t5 = downloaded("google-t5/t5-small")
        assert 1 in expected_ids(t5, texts[:1], eos=False, split_special_tokens=True)[0], "transformers plants it"
        assert stored(tokenize(texts, tokenizer=t5, eos=False, special_as_text=True, engine=engine)) == own.encode(
            texts
        )

    def test_merges_that_spell_one_are_not_taken(self, tokenize, tmp_path):
        vocabulary = {token: id_ for id_, token in enumerate(["<s>", EOS, "<", "s", ">", "<s", "!"])}
        backend = Tokenizer(models.BPE(vocabulary, [("<", "s"), ("<s", ">")]))
        backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        tokenizer = save_tokenizer(backend, tmp_path / "t", pad_token="!")
        assert stored(tokenize(["s <s>!"], tokenizer=tokenizer, special_as_text=True)) == [[3, 5, 4, 6, 1]]


def test_a_tokenizer_whose_own_code_plants_them_refuses_such_rows(tokenize, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    classes = {"tokenizer_class": "Eager", "auto_map": {"AutoTokenizer": [None, "eager.Eager"]}}
    folder = save_tokenizer(train_bpe(), tmp_path / "t", **classes)
    (folder / "eager.py").write_text(
        "import transformers\nclass Eager(transformers.TokenizersBackend):\n"
        "    def __call__(self, text, **named):\n"
        "        return super().__call__(text, **named | {'split_special_tokens': False})\n"
    )
    options, texts = {"tokenizer": folder, "trust_remote_code": True}, [*PLAIN, FORMATTED[0]]
    with pytest.raises(DataError, match="line 5: .* own code would make that the token"):
        tokenize(texts, **options)
    pairs = write_rows(tmp_path / "pairs.jsonl", [{"prompt": text, "completion": "a"} for text in texts])
    with pytest.raises(DataError, match="line 5: .* own code would make that the token"):
        shardmill.sft(pairs, out=tmp_path / "sft", max_length=99, **options, **HERE)
    assert tokenize(texts, special_as_tokens=True, **options).ledger["written"] == 5
