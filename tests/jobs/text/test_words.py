"""Words from stored ids: which differences between texts count, and the hashes of n-grams."""

import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from xxhash import xxh3_64, xxh3_64_intdigest

from shardmill.base.errors import DamagedData
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.manifest import AS_RUN
from shardmill.jobs.stored.tokens import LONGEST_NGRAM, TokenReader
from shardmill.jobs.text.token_text import TokenText, token_bytes
from shardmill.jobs.text.words import Words
from tests import helpers

SAME = [
    ("Stop!", "stop"),
    ("Hello, world.", "hello   world"),
    ("Hello , world !", "hello,world"),
    ("Well... really?!", "well really"),
    ("don't stop", "DONT  STOP"),
    ("It’s “fine” — isn’t it", "it's \"fine\" - isn't it"),
    ("What is 3 + 1?", "what is 3+1"),
    ("(1 + 2) * 3", "(1+2)*3"),
    ("f(a, b)", "F( a,b )"),
    ("7 − 3", "7-3"),
    ("Straße ＡＢ ﬁn", "strasse ab fin"),
    ("déjà", "de\u0301ja\u0300"),
    ("水車が回る。", "水車 が 回る!"),
    ("你好，世界？", "你好, 世界"),
    ("نعم، حقا؟", "نعم حقا"),
    ("¿Qué tal?", "qué tal"),
    ("१२ ३", "12 3"),
]
DIFFERENT = [
    ["return age >= 18", "return age < 18", "return age 18", "return age != 18", "return age = 18", "return age ≥ 18"],
    ["1.5 mg", "15 mg", "1 5 mg", "1,5 mg", ".15 mg", "-15 mg", "1-5 mg", "1:5 mg", "1/5 mg", "1..5 mg", "1...5 mg"],
    ["1 + 11", "11 + 1", "111", "1 11", "1 - 11", "1 * 11", "1 × 11", "1 ÷ 11"],
    ["the therapist", "the the rapist"],
    ["1|23|400", "12|3|400"],
    ["is 5!", "is 5", "is 5!!", "is 5%", "is 5²", "is 52", "is 5₂", "is 5½", "is |5|", "is √5", "is $5", "is €5"],
    ["solve n! now", "solve n now", "solve n' now", "solve n'' now", "solve !n now", "solve !!n now", "solve -n now"],
    ["f'(x)", "f(x)", "f[x]", "f(x)!", "f.x", "f?.x", "f::x", "f->x", "f-x", "f x", "f_x", "fx", "f'x"],
    ["a[1:]", "a[:1]", "a[1]", "a[::1]", "a[-1]"],
    ["x in ℝ", "x in R"],
    ["good 🙂", "good 🙁", "good"],
    ["\ue000\ue001", "\ue002\ue003", "\U00031350\U000e1000", "\U00031350"],
    ["déjà vu", "deja vu"],
    ["๑๒ ๓", "๑ ๒๓"],
    ["cd ..", "cd ."],
    ["from . import a", "from .. import a"],
    ["if (! ok) return", "if (ok) return"],
    ["echo $?", "echo $!", "echo $"],
    ["foo()?;", "foo();"],
    ["return aa ?? bb", "return aa ?: bb", "return aa bb"],
]
DIFFERENT_IF_STRICT = [
    ["max(3, -2)", "max(3 - 2)"],
    ["{aa: bb}", "{aa, bb}", "{aa; bb}", "{aa bb}"],
    ["aa, bb = cc", "aa: bb = cc", "aa; bb = cc"],
    ["(aa,)", "(aa)"],
    ["1, 2", "1 2", "1. 2", "1; 2"],
    ['return "aa"', "return aa", "return 'aa'"],
    ["call _init_ now", "call init now", "call __init__ now", "call\\ninit now"],
    ["grid . # on", "grid # . on"],
    ["return total-tax", "return total tax"],
]


def contents(texts, strict):
    words = Words.of(texts, strict)
    return [tuple(terms) for terms in np.split(words.terms, words.gap_row_offsets[1:-1])]


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("pair", SAME)
def test_case_white_space_typography_and_sentence_punctuation_do_not_count(pair, strict):
    first, second = contents(pair, strict)
    assert first == second


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("texts", DIFFERENT, ids=lambda texts: texts[0])
def test_operators_signs_separators_and_word_boundaries_count(texts, strict):
    assert list(dict(zip(contents(texts, strict), texts, strict=True)).values()) == texts


@pytest.mark.parametrize("texts", DIFFERENT_IF_STRICT, ids=lambda texts: texts[0])
def test_quotes_hyphens_and_the_separators_of_code_count_only_in_a_strict_scan(texts):
    assert len(set(contents(texts, strict=True))) == len(texts)
    assert len(set(contents(texts, strict=False))) == 1


@pytest.mark.parametrize("strict", [False, True])
def test_a_rows_words_do_not_depend_on_its_neighbours(strict):
    rng = random.Random(0)
    texts = ["".join(rng.choices("ab1 '.,;:!?=-(", k=rng.randint(0, 6))) for _ in range(3000)]
    assert contents(texts, strict) == [contents([text], strict)[0] for text in texts]


def batches_of(path):
    reader = TokenReader(Dataset.open(path), "train")
    return [rows for unit in reader.units() for rows in reader.batches(unit)]


def pieces_of(path):
    return [chunk.words for rows in batches_of(path) for chunk in rows.words(strict=True)]


def stored_contents(path):
    return [tuple(terms) for words in pieces_of(path) for terms in np.split(words.terms, words.gap_row_offsets[1:-1])]


def test_byte_level_ids_give_the_words_of_their_text(tokenize):
    rng = random.Random(0)
    texts = ["a" + helpers.hard_text(rng, 60) + " Straße ＡＢ ﬁn ภาษาไทย がぎ 한국어 ≥ 🙂" for _ in range(300)]
    without_special_tokens = [text.replace(helpers.EOS, " ").replace("<s>", " ") for text in texts]
    assert stored_contents(tokenize(texts, special_as_tokens=True).path) == contents(
        without_special_tokens, strict=True
    )


@pytest.mark.parametrize("name", ["google-bert/bert-base-uncased", "google-t5/t5-small"])
def test_other_families_give_the_same_words_and_keep_operators_apart(tokenize, name):
    texts = ["Unbelievably, the miller ground 1789 sacks.", "Tokenization  (of x=y) is\nlossless!"]
    others = ["age != 18", "age = 18", "age > 18", "1.5 mg", "15 mg", "1 5 mg", "1,5 mg", "max(3, -2)", "max(3 - 2)"]
    found = stored_contents(tokenize(texts + others, tokenizer=helpers.downloaded(name), eos=False).path)
    assert found[:2] == contents(texts, strict=True)
    assert len(set(found)) == len(found)


def test_a_damaged_tokenizer_file_gives_no_text(tokenize):
    dataset = Dataset.open(tokenize(["The mill turns."]).path)
    file = Path(dataset.folder / f"{dataset.vocabulary.folder}/{AS_RUN}")
    file.write_bytes(file.read_bytes().replace(b'"m"', b'"l"', 1))  # it is still a tokenizer
    with pytest.raises(DamagedData, match=f"{AS_RUN} is damaged"):
        TokenText.of(dataset)


def test_byte_fallback_and_word_endings_are_decoded():
    def config(vocab, **model):
        model = {"type": "BPE", "vocab": {token: id_ for id_, token in enumerate(vocab)}, **model}
        return {"model": model, "pre_tokenizer": None, "decoder": None, "added_tokens": []}

    assert token_bytes(config(["<0xE6>", "▁a"]), 3) == [b"\xe6", b" a", b""]
    assert token_bytes(config(["mi", "ll</w>"], end_of_word_suffix="</w>"), 2) == [b"mi", b"ll "]
    assert token_bytes(config(["mill"], type="WordLevel"), 1) == [b" mill"]


@pytest.mark.parametrize(("tokenizer", "bos"), [("tiny", False), ("tiny", True), ("t5", False)])
def test_the_hash_of_a_rows_text_is_that_of_the_text_as_it_was_given(tokenize, tiny, monkeypatch, tokenizer, bos):
    monkeypatch.setattr(TokenReader, "batch_values", 40)
    texts = ["The mill turns.", "a", "Wheat and rye, " * 30 + "and oats."]
    if tokenizer == "tiny":
        texts += [" a", "a ", f"a{helpers.EOS}", *helpers.make_texts(50, random.Random(0))]
    name = tiny if tokenizer == "tiny" else helpers.downloaded("google-t5/t5-small")
    batches = batches_of(tokenize(texts, tokenizer=name, bos=bos).path)
    hashers = [hasher for rows in batches for hasher in rows.hash_text(xxh3_64)]
    assert [hasher.intdigest() for hasher in hashers] == [xxh3_64_intdigest(text.encode()) for text in texts]


def test_ngrams_have_equal_hashes_only_if_their_words_and_the_symbols_between_them_are_equal():
    rng = random.Random(1)
    pool = ["x" * size + ending for size in (1, 7, 8, 40) for ending in ("a", "ab", "ba")]
    rows = [[(rng.choice(pool), rng.choice(["", "", "+", "+-"])) for _ in range(size)] for size in (3000, 0, 2, 700)]
    words = Words.of([" ".join(word + gap for word, gap in row) for row in rows], strict=True)
    for length in (1, 2, 5):
        places = [(row, start) for row, own in enumerate(rows) for start in range(len(own) + 1 - length)]
        ngrams = [(*rows[row][start : start + length - 1], rows[row][start + length - 1][0]) for row, start in places]
        row_numbers, starts = np.array(places).T
        hashes = words.all_ngrams(length)[words.offsets[row_numbers] + starts].tolist()
        assert len(set(hashes)) == len(set(ngrams)) == len(set(zip(hashes, ngrams, strict=True)))
        assert words.ngrams(row_numbers, words.offsets[row_numbers] + starts, length).tolist() == hashes


@pytest.mark.parametrize("size", [37, 80, 333])
def test_a_row_read_in_pieces_has_every_ngram_of_the_whole_and_no_other(tokenize, monkeypatch, size):
    def ngrams(pieces):
        return {each for words in pieces for each in words.all_ngrams(LONGEST_NGRAM).tolist() if each}

    path = tokenize([" ".join(helpers.make_texts(40, random.Random(size))).replace(",", "").replace(";", "")]).path
    whole = pieces_of(path)
    monkeypatch.setattr(TokenReader, "batch_values", size)
    assert len(whole) == 1
    assert len(pieces := pieces_of(path)) > 2
    assert ngrams(pieces) == ngrams(whole) != set()


def test_a_loop_is_compiled_even_where_no_folder_can_hold_the_cache(tmp_path):
    for name in ("__pycache__", "home"):
        (tmp_path / name).write_text("A file is in the way, which even root cannot write into.")
    (tmp_path / "loop.py").write_text(
        "from shardmill.jobs.text.compiled import compiled\nprint(compiled(lambda n: n + 1)(1))"
    )
    environment = {"HOME": str(tmp_path / "home"), "XDG_CACHE_HOME": str(tmp_path / "home")}
    assert subprocess.check_output([sys.executable, tmp_path / "loop.py"], env=environment) == b"2\n"
