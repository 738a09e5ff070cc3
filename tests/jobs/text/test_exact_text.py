"""The text that comes back from the ids is the text that was given, or differs only as the reader's remark says."""

import json
import random
import unicodedata

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers
from xxhash import xxh3_64, xxh3_64_intdigest

import shardmill
from shardmill import DataError
from shardmill.formats.dataset import Dataset
from shardmill.jobs.stored.tokens import TokenReader
from shardmill.jobs.text.fidelity import Fidelity
from shardmill.jobs.text.token_text import TokenText
from shardmill.jobs.tokenizer.guard import SPLIT_PATTERNS
from tests import families
from tests.helpers import EOS, HERE, ROOT, hard_text, make_texts, save_tokenizer, stored, train_bpe, write_rows

WITH_METASPACES = "<|end\u2581of\u2581turn|>"  # as DeepSeek's are


def hard_texts(count=150):
    rng = random.Random(0)
    edges = ["", "", " ", "  ", "\n", " \n", "<tool>", " <tool> ", EOS, WITH_METASPACES, "\ufeff", "\ufffd"]
    return [f"{rng.choice(edges)}{hard_text(rng, 12)}{rng.choice(edges)}x{rng.choice(edges)}" for _ in range(count)]


def with_added_tokens(backend, normalized=False):
    backend.add_tokens([AddedToken("<tool>", normalized=normalized)])
    backend.add_special_tokens([WITH_METASPACES])
    return backend


def byte_level(normalizer=None, pre_tokenizer=None):
    backend = train_bpe()
    backend.normalizer, backend.pre_tokenizer = normalizer, pre_tokenizer or backend.pre_tokenizer
    return with_added_tokens(backend)


def sentencepiece(family, normalized=False):
    return with_added_tokens(families.trained(family, make_texts(50, random.Random(0)), 1000), normalized)


def without(backend, *tokens):
    """The same tokenizer, with these tokens renamed so that no text has them."""
    config = json.loads(backend.to_str())
    model = config["model"]
    model["vocab"] = {f"<no {id_}>" if token in tokens else token: id_ for token, id_ in model["vocab"].items()}
    model["merges"] = [pair for pair in model["merges"] if set(tokens).isdisjoint(pair)]
    return Tokenizer.from_str(json.dumps(config))


def reader_of(path):
    return TokenReader(Dataset.open(getattr(path, "path", path)), "train")


def batches_of(path, batch_values=1 << 17):
    reader = reader_of(path)
    reader.batch_values = batch_values
    return [rows for unit in reader.units() for rows in reader.batches(unit)]


def text_of(path):
    """All the texts, which must not depend on where batches and their chunks end."""
    texts = [text for rows in batches_of(path) for text in rows.text]
    assert [text for rows in batches_of(path, 7) for text in rows.text] == texts
    return texts


def fidelity_of(backend, finds_special_tokens=False):
    config = json.loads(backend.to_str())
    return Fidelity.of(config, dict(config["model"]["vocab"]), finds_special_tokens)


@pytest.fixture
def tokenize_with(tokenize, tmp_path):
    def run(backend, texts, **options):
        return tokenize(texts, tokenizer=save_tokenizer(backend, tmp_path / "tokenizer"), engine="reference", **options)

    return run


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (byte_level, {"special_as_text": True, "bos": True}),
        (byte_level, {"special_as_tokens": True}),
        (byte_level, {"special_as_tokens": True, "eos": False}),
        (lambda: byte_level(*families.pipeline("deepseek")), {"special_as_text": True}),
        (lambda: byte_level(*families.pipeline("phi-4")), {"special_as_text": True}),
    ],
    ids=["BOS", "special tokens", "no EOS", "deepseek", "phi-4"],
)
def test_a_byte_level_tokenizer_gives_the_very_text_and_no_remark(tokenize_with, make, options):
    summary = tokenize_with(make(), hard_texts(), **options)
    assert text_of(summary) == hard_texts()
    assert reader_of(summary).remark_on_text() is None


@pytest.mark.parametrize(
    ("family", "normalized"), [("gemma", False), ("llama2-as-saved", False), ("llama2-as-saved", True)]
)
def test_sentencepiece_changes_only_its_own_sign_for_a_space(tokenize_with, family, normalized):
    texts = hard_texts()
    summary = tokenize_with(sentencepiece(family, normalized), [*texts, "a\u2581b"], special_as_tokens=True)
    assert text_of(summary) == [*texts, "a b"]
    assert reader_of(summary).remark_on_text().endswith("except that U+2581 has become a space.")


@pytest.mark.parametrize(
    "make",
    [
        lambda: sentencepiece("llama2"),
        lambda: sentencepiece("llama2-legacy"),
        lambda: byte_level(None, pre_tokenizers.ByteLevel(add_prefix_space=True)),
    ],
    ids=["llama2", "llama2-legacy", "add_prefix_space"],
)
def test_a_space_that_is_added_only_if_missing_is_removed_where_the_ids_stay_the_same(tokenize_with, make):
    backend, texts = make(), ["a", " a", "  a", "\na", " <tool>a", *hard_texts()]
    summary = tokenize_with(backend, texts, special_as_tokens=True, bos=True)
    found = text_of(summary)
    assert found[:4] == ["a", "a", "  a", "\na"]
    assert [text.replace(" ", "") for text in found] == [text.removeprefix("<s>").replace(" ", "") for text in texts]
    unchanged = [n for n, text in enumerate(texts) if "<" not in text and not text.startswith(" ")]
    assert [found[n] for n in unchanged] == [texts[n] for n in unchanged]
    ids = [row[1:-1] for row, text in zip(stored(summary), texts, strict=True) if not text.startswith("<s>")]
    assert [
        backend.encode(own).ids for own, text in zip(found, texts, strict=True) if not text.startswith("<s>")
    ] == ids
    assert "a single space at its start is lost; " in reader_of(summary).remark_on_text()


def test_nfc_and_missing_bytes_are_the_only_changes_and_are_named(tokenize_with):
    texts = [*hard_texts(), "a\U00040000b"]
    summary = tokenize_with(without(byte_level(normalizers.NFC()), "\u0104", "\xf1"), texts, special_as_text=True)
    assert text_of(summary) == [unicodedata.normalize("NFC", text).translate({4: "", 0x40000: ""}) for text in texts]
    assert (
        reader_of(summary)
        .remark_on_text()
        .endswith("NFC; the characters that the vocabulary lacks are lost (U+0004, U+40000-7FFFF).")
    )


def test_a_token_that_strips_spaces_is_named_only_where_it_is_looked_for():
    backend = train_bpe()
    backend.add_special_tokens([AddedToken("<mask>", lstrip=True, special=True)])
    assert fidelity_of(backend).changes == []
    assert fidelity_of(backend, finds_special_tokens=True).changes == ["the white space beside '<mask>' may differ"]


def test_unigram_with_byte_fallback_gives_text(tokenize_with):
    pieces = ["<unk>", "\u2581", "\u2581mill", "\t", *(f"<0x{byte:02X}>" for byte in range(256) if byte != 9)]
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0, byte_fallback=True))
    backend.normalizer, _ = families.pipeline("llama2-as-saved")
    summary = tokenize_with(backend, [" a mill\t水車", "<0x41>"])
    assert text_of(summary) == [" a mill\t水車", "A"]
    assert "such as <0x41>" in reader_of(summary).remark_on_text()


def splitting(*steps, add_prefix_space=False):
    return byte_level(None, pre_tokenizers.Sequence([*steps, pre_tokenizers.ByteLevel(add_prefix_space)]))


def with_token(backend, token):
    backend.add_tokens([token])
    return backend


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: byte_level(normalizers.Sequence([normalizers.NFC(), normalizers.Lowercase()])), "Lowercase"),
        (lambda: byte_level(normalizers.NFKC()), "NFKC"),
        (lambda: splitting(pre_tokenizers.WhitespaceSplit()), "WhitespaceSplit"),
        (lambda: splitting(pre_tokenizers.Punctuation("removed")), "Punctuation"),
        (lambda: splitting(pre_tokenizers.Split(Regex(r"[\p{L}\p{N}\p{P}\s]+"), "removed", invert=True)), "Split"),
        (lambda: splitting(pre_tokenizers.Split(Regex(SPLIT_PATTERNS["llama3"]), "removed")), "Split"),
        (lambda: splitting(pre_tokenizers.Digits(True), add_prefix_space=True), "a space before each"),
        (lambda: without(train_bpe(), "\xd8"), "such as 0xD8"),
        (lambda: with_token(train_bpe(), "é"), "the id of some other bytes"),
        (lambda: byte_level(None, pre_tokenizers.Metaspace()), "neither byte-level nor"),
    ],
)
def test_a_pipeline_that_loses_text_is_known_by_its_cause(make, cause):
    backend, text = make(), "The \ufb01rst  1789, \u0639 + déjà 黑"
    assert backend.decode(backend.encode(text).ids) != text
    assert cause in fidelity_of(backend).loss


def test_a_long_row_comes_in_pieces_that_split_no_character(tokenize):
    [rows] = batches_of(tokenize([text := "水車が回る 🙂 déjà " * 20], bos=True), batch_values=3)
    assert max(map(len, pieces := list(rows.text_pieces()))) < 20
    assert "".join(pieces) == text


def test_hashes_keep_the_bytes_that_earlier_runs_have_hashed(tokenize_with):
    summary = tokenize_with(sentencepiece("llama2-as-saved"), [f"a<tool>b{WITH_METASPACES}"], special_as_tokens=True)
    [hasher] = batches_of(summary)[0].hash_text(xxh3_64)
    assert hasher.intdigest() == xxh3_64_intdigest(b"a<tool> b<|end of turn|>")


def test_an_import_gives_text_without_its_delimiters_or_says_what_it_lacks(tokenize, tiny, texts, tmp_path):
    path = tokenize(texts[:20], bos=True).path

    def imported(format, name, **options):
        shardmill.export(path, format=format, out=tmp_path / format, **HERE)
        return shardmill.import_(tmp_path / format, format=format, out=tmp_path / name, **options, **HERE)

    assert text_of(imported("megatron", "whole", tokenizer=tiny)) == texts[:20]
    assert "taken for BOS or EOS" in reader_of(tmp_path / "whole").remark_on_text()
    with pytest.raises(DataError, match="Import it again, with the --tokenizer"):
        reader_of(imported("megatron", "bare")).require_text()
    with pytest.raises(DataError, match="without document boundaries"):
        reader_of(imported("npy", "flat", tokenizer=tiny)).require_text()


def test_a_truncated_example_gives_the_start_of_its_text(tiny, tmp_path):
    rows = [{"prompt": "a" + "\x01" * n, "completion": "\u9ed1" * 9} for n in range(3)]
    options = {"tokenizer": tiny, "max_length": 12, "too_long": "truncate", "val_ratio": 0}
    summary = shardmill.sft(write_rows(tmp_path / "in.jsonl", rows), out=tmp_path / "out", **options, **HERE)
    assert text_of(summary) == [row["prompt"] + "\u9ed1" * 3 for row in rows]


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_datasets_of_earlier_versions_give_what_their_tokenizer_decodes(version):
    path = ROOT / "tests/stored" / version / "tokens"
    backend = Tokenizer.from_file(str(next(path.glob("tokenizer-*/tokenizer.json"))))
    rows = [ids.tolist() for batch in batches_of(path) for ids in batch.ids]
    assert text_of(path) == [backend.decode(ids[:-1], skip_special_tokens=False) for ids in rows] != []


def test_a_process_builds_a_datasets_table_once_and_again_for_another_tokenizer(tokenize, tokenize_with):
    path = tokenize(["a"]).path
    table = TokenText.of(Dataset.open(path))
    assert TokenText.of(Dataset.open(path)) is table
    assert text_of(tokenize_with(train_bpe(seed=1), ["the mill"], overwrite=True)) == ["the mill"]
