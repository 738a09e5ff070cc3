"""Documents and text pairs are framed as the tokenizer frames a text at inference."""

import random

import pytest
from tokenizers import processors

import shardmill
from shardmill import DataError, UsageError
from tests import families
from tests.helpers import (
    EOS,
    HERE,
    downloaded,
    expected_ids,
    hard_text,
    reference,
    save_tokenizer,
    stored,
    train_bpe,
    write_rows,
    write_texts,
)
from tests.loaders.fixtures import CHAT, TEMPLATE

BOS = 1


def adding(*tokens, backend=None):
    backend = backend or train_bpe()
    special = [(token, backend.token_to_id(token)) for token in tokens]
    backend.post_processor = processors.TemplateProcessing(single=[*tokens, "$A"], special_tokens=special)
    return backend


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """Puts BOS before each text, as Llama 3's and Gemma's do."""
    return save_tokenizer(adding("<s>"), tmp_path_factory.mktemp("llama"))


@pytest.fixture
def pairs(tmp_path):
    def run(rows, tokenizer, out="out", **options):
        source = write_rows(
            tmp_path / f"{len(list(tmp_path.iterdir()))}.jsonl",
            [{"prompt": prompt, "completion": completion} for prompt, completion in rows],
        )
        return shardmill.sft(
            source, tokenizer=tokenizer, out=tmp_path / out, max_length=999, val_ratio=0, **HERE, **options
        )

    return run


class TestBos:
    def test_it_comes_where_the_tokenizer_adds_it(self, tokenize, llama, tiny, texts):
        assert stored(tokenize(texts, tokenizer=llama)) == [[*reference(llama)(text)["input_ids"], 0] for text in texts]
        assert stored(tokenize(texts, "without", tokenizer=tiny)) == expected_ids(tiny, texts)

    @pytest.mark.parametrize(
        ("options", "before", "eos"),
        [({"bos": False}, [], True), ({"eos": False}, [], False), ({"eos": False, "bos": True}, [BOS], False)],
    )
    def test_flags_leave_it_out(self, tokenize, llama, texts, options, before, eos):
        summary = tokenize(texts, tokenizer=llama, **options)
        assert stored(summary) == [before + ids for ids in expected_ids(llama, texts, eos)]

    def test_formatted_text_that_has_its_own_gets_no_second(self, tokenize, llama, pairs, tmp_path, monkeypatch):
        wanted = [[BOS, *ids] for ids in expected_ids(llama, ["rye", "oats<s>"])]
        assert stored(tokenize(["<s>rye", "oats<s>"], tokenizer=llama, special_as_tokens=True)) == wanted
        examples = pairs([("<s>r", f"ye{EOS}"), ("oats", "<s>")], llama, "pairs", special_as_tokens=True)
        assert stored(examples) == wanted
        monkeypatch.setattr("shardmill.jobs.inputs.text_rows._STREAM_FROM_CHARACTERS", 1000)
        (tmp_path / "long.txt").write_text("<s>" + "rye " * 400_000)
        assert (
            stored(tokenize(tmp_path / "long.txt", "long", tokenizer=llama, special_as_tokens=True))[0].count(BOS) == 1
        )

    def test_berts_is_cls(self, tokenize):
        bert = downloaded(families.WORDPIECE[0])
        assert stored(tokenize(["a mill"], tokenizer=bert, eos_token="[SEP]")) == [
            reference(bert)("a mill")["input_ids"]
        ]

    @pytest.mark.parametrize("bos_token", [None, "<s>"])
    def test_several_leading_tokens_are_refused(self, tokenize, pairs, tmp_path, bos_token):
        glm = save_tokenizer(adding("[INST]", "<s>"), tmp_path / "t", bos_token=bos_token)
        with pytest.raises(UsageError, match=r"puts \[INST\]<s> before each text.*--no-bos"):
            tokenize(["a"], tokenizer=glm)
        with pytest.raises(UsageError, match="before each text"):
            pairs([("a", "b")], glm, skip_errors=True)
        assert stored(tokenize(["a"], "bare", tokenizer=glm, bos=False)) == expected_ids(glm, ["a"])

    def test_several_leading_tokens_stop_no_chat_and_still_stop_an_appended_pair(self, pairs, tmp_path):
        glm = save_tokenizer(adding("[INST]", "<s>"), tmp_path / "t")
        (template := tmp_path / "t.jinja").write_text(TEMPLATE)
        chats = write_rows(tmp_path / "chats.jsonl", [{"messages": CHAT}])
        settings = {"chat_template": template, "append": True}
        shardmill.sft(chats, tokenizer=glm, out=tmp_path / "out", max_length=999, val_ratio=0, **settings, **HERE)
        with pytest.raises(UsageError, match="before each text"):
            pairs([("a", "b")], glm, **settings)
        assert stored(pairs([("a", "b")], glm, bos=False, **settings))[1:] == expected_ids(glm, ["ab"])

    def test_a_dataset_without_it_stays_so_until_it_is_overwritten(self, tokenize, llama, tmp_path):
        source = write_texts(tmp_path / "a.jsonl", ["rye"])
        tokenize(source, tokenizer=llama, bos=False)
        assert tokenize(source, tokenizer=llama).status == "unchanged"
        with pytest.raises(DataError, match="bos_id = None"):
            tokenize(["oats"], tokenizer=llama, bos=True, append=True)
        assert stored(tokenize(["oats"], tokenizer=llama, append=True)) == expected_ids(llama, ["rye", "oats"])
        assert stored(tokenize(source, tokenizer=llama, overwrite=True))[0][0] == BOS

    @pytest.mark.parametrize("bos", [False, True])
    def test_an_append_to_an_import_follows_its_first_document(self, tokenize, llama, tmp_path, bos):
        shardmill.export(
            tokenize(["rye"], "first", tokenizer=llama, bos=bos).path, format="megatron", out=tmp_path / "m", **HERE
        )
        shardmill.import_(tmp_path / "m", format="megatron", tokenizer=llama, out=tmp_path / "out", **HERE)
        tokenize(["oats"], tokenizer=llama, append=True)
        grown = tokenize(["spelt"], tokenizer=llama, append=True)
        assert stored(grown) == [[BOS] * bos + ids for ids in expected_ids(llama, ["rye", "oats", "spelt"])]


class TestPairs:
    def test_the_space_before_an_answer_belongs_to_its_first_token(self, pairs, gpt2):
        summary = pairs([("The capital is ", "Paris")], gpt2)
        assert reference(gpt2).convert_ids_to_tokens(stored(summary)[0]) == [
            "The",
            "Ġcapital",
            "Ġis",
            "ĠParis",
            "<|endoftext|>",
        ]
        assert stored(summary, column="mask") == [[0, 0, 0, 1, 1]]

    @pytest.mark.parametrize("family", ["llama3", "digits", "llama2", "gemma"])
    def test_the_ids_are_the_joined_texts_and_all_that_touches_the_completion_is_trained(self, pairs, tmp_path, family):
        rng = random.Random(family)
        backend = families.trained(family, [hard_text(rng).replace(">", "") for _ in range(400)], 800)
        tokenizer = save_tokenizer(adding("<s>", backend=backend), tmp_path / "t")
        rows = [(hard_text(rng, 5) * (n % 9 > 0), hard_text(rng, 5) + "x") for n in range(300)]
        summary = pairs(rows, tokenizer, special_as_text=True)
        for (prompt, completion), ids, mask in zip(rows, stored(summary), stored(summary, column="mask"), strict=True):
            joined = reference(tokenizer)(prompt + completion, split_special_tokens=True, return_offsets_mapping=True)
            assert ids == [*joined["input_ids"], 0]
            assert mask == [*(stop > len(prompt) for _, stop in joined["offset_mapping"]), 1]

    def test_a_tokenizer_without_offsets(self, pairs, tmp_path):
        (folder := tmp_path / "byt5").mkdir()
        (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "ByT5Tokenizer"}')
        summary = pairs([("é ", "b"), ("a", "</s>"), ("a", "c")], folder)
        assert stored(summary)[:2] == [[*(byte + 3 for byte in text.encode()), 1] for text in ("é b", "a</s>")]
        assert stored(summary, column="mask")[0] == [0, 0, 0, 1, 1]

    def test_a_dataset_that_has_them_apart_goes_on_so(self, pairs, llama):
        pairs([("the mi", "ll")], llama, encode_apart=True, bos=False)
        prompt, completion = expected_ids(llama, ["whe"], eos=False)[0], expected_ids(llama, ["at"])[0]
        assert stored(pairs([("whe", "at")], llama, append=True))[1] == prompt + completion
        assert stored(pairs([("whe", "at")], llama, "new"))[0] == [BOS, *expected_ids(llama, ["wheat"])[0]]
