"""Text from stored ids, and the sketches made of it."""

import random
from itertools import pairwise

import numpy as np
import pytest

from shardmill.formats.dataset import Dataset
from shardmill.jobs.curate import words as words_module
from shardmill.jobs.curate.folding import Spelling, token_bytes
from shardmill.jobs.curate.signatures import Banding, least_shingles
from shardmill.jobs.curate.words import RowText, Words
from tests import helpers
from tests.curate.oracle import jaccard, passages, shingles, words


def blocks_of(path):
    dataset = Dataset.open(path)
    return RowText(dataset, "train", Spelling.of(dataset)).blocks(0, len(dataset.split("train")))


def spelled(path):
    found = []
    for _, [piece] in blocks_of(path):
        found += [piece.text[low:high].tobytes().decode().split() for low, high in pairwise(piece.text_edges)]
    return found


def test_byte_level_ids_spell_the_words_of_their_text(tokenize):
    rng = random.Random(0)
    texts = ["a" + helpers.hard_text(rng, 60) + " Straße ＡＢ ﬁn ภาษาไทย がぎ 한국어" for _ in range(300)]
    expected = [words(text.replace(helpers.EOS, " ").replace("<s>", " ").replace("\u180e", "")) for text in texts]
    assert spelled(tokenize(texts).path) == expected


@pytest.mark.parametrize("name", ["google-bert/bert-base-uncased", "google-t5/t5-small"])
def test_other_families_spell_the_same_words(tokenize, name):
    texts = ["Unbelievably, the miller's 1789 wheat-flour wasn't ground.", "Tokenization  (of x=y) is\nlossless!"]
    assert spelled(tokenize(texts, tokenizer=helpers.downloaded(name), eos=False).path) in (
        list(map(words, texts)),
        [words(text.replace("'", " ")) for text in texts],  # WordPiece keeps no trace of where spaces were
    )


def test_byte_fallback_and_word_endings_are_spelled():
    def config(vocab, **model):
        model = {"type": "BPE", "vocab": {token: id_ for id_, token in enumerate(vocab)}, **model}
        return {"model": model, "pre_tokenizer": None, "decoder": None, "added_tokens": []}

    assert token_bytes(config(["<0xE6>", "▁a"]), 3) == [b"\xe6", "▁a".encode(), b" "]
    assert token_bytes(config(["mi", "ll</w>"], end_of_word_suffix="</w>"), 2) == [b"mi", b"ll "]
    assert token_bytes(config(["mill"], type="WordLevel"), 1) == [b" mill"]


def test_words_and_runs_have_equal_hashes_only_if_they_are_equal():
    rng = random.Random(1)
    pool = ["x" * size + ending for size in (0, 7, 8, 15, 16, 40) for ending in ("a", "b", "ab", "ba")]
    text = rng.choices([*pool, "abcdefgh12345678ijklmnop", "abcdefghijklmnop12345678"], k=3000)
    hashed = Words.of([" ".join(text)])
    for length in (1, 2, 5):
        runs = [tuple(text[start : start + length]) for start in range(len(text) + 1 - length)]
        hashes = hashed.all_runs(length).tolist()
        assert len(set(hashes)) == len(set(runs)) == len(set(zip(hashes, runs, strict=True)))
        assert hashed.runs(np.arange(len(runs)), length).tolist() == hashes


@pytest.mark.parametrize("size", [7, 50, 333])
def test_a_row_read_in_pieces_has_the_letters_and_sketch_of_the_whole(tokenize, monkeypatch, size):
    path = tokenize([" ".join(helpers.make_texts(40, random.Random(size)))]).path
    [(_, [whole])] = blocks_of(path)
    monkeypatch.setattr(words_module, "BLOCK_TOKENS", size + 30)
    [(_, pieces)] = blocks_of(path)
    pieces = list(pieces)
    assert len(pieces) > 2
    assert b"".join(piece.text.tobytes() for piece in pieces).split() == whole.text.tobytes().split()
    assert (np.min([least_shingles(piece.words) for piece in pieces], 0) == least_shingles(whole.words)).all()


@pytest.mark.parametrize("length", [8, 30, 150, 1500])
def test_sketches_estimate_the_similarity_at_any_length(length):
    firsts = passages(length)[:40]
    seconds = [" ".join(text.split()[: length * 3 // 4] + ["new"] * 3) for text in firsts]
    first, second = (least_shingles(Words.of(texts)) for texts in (firsts, seconds))
    errors = (first == second).mean(1) - [
        jaccard(shingles(a), shingles(b)) for a, b in zip(firsts, seconds, strict=True)
    ]
    assert abs(errors.mean()) < 0.015 and errors.std() < 0.04


@pytest.mark.parametrize("threshold", [0.5, 0.6, 0.7, 0.8, 0.9, 1])
def test_the_bands_fit_the_sketch_and_find_most_pairs_at_the_threshold(threshold):
    banding = Banding.for_threshold(threshold)
    assert banding.bands * banding.bins_each <= 256
    assert 1 - (1 - threshold**banding.bins_each) ** banding.bands >= 0.92
    assert threshold != 0.8 or banding == Banding(14, 8)
