"""The compiled models behind the word cache, against the `tokenizers` library, on vocabularies made to trip them."""

import json
import random
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers

from shardmill.jobs.tokenizer.engine import Engine, split_rows
from shardmill.jobs.tokenizer.guard import Unsafe, fast_engine_for
from shardmill.jobs.tokenizer.tokenizer_json import as_json
from shardmill.jobs.tokenizer.words import cache
from tests import families
from tests.helpers import downloaded

BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
SEEDS = range(40)
# Marks that are reordered, stripped or joined to a cluster, and characters that a normalizer replaces or removes.
AWKWARD = (
    "aE1. \t\r\n\u00aa\u00a8\u0130\u00df\u03a3\u0301\u0327\u0345\u0600\u0627\u064b\u093f\u0915\u0d4e\u0e33\u1100\u1161"
    "\u11a8\uac00\u200b\u200d\u2581\u2460\u302e\u304b\u3099\uff76\uff9e\ufdfa\ufe0f\ufffd\x00\x1e\u6c34\U0001d165"
    "\U0001d16d\U0001f3fb\U0001f1e9\U000110bd"
)


def engine_of(backend, special_as_text=False):
    config = json.loads(backend.to_str())
    return Engine(as_json(config), {}, False, special_as_text, fast_engine_for(config, special_as_text))


def assert_exact(engine, texts):
    """Gives the share of the texts' characters that the compiled model left to the reference."""
    left = []
    encode = engine._encode_by_reference
    engine._encode_by_reference = lambda some: left.extend(some) or encode(some)
    found = [row.tolist() for row in split_rows(*engine.encode(texts))]
    for text, own, wanted in zip(texts, found, engine.reference_ids(texts), strict=True):
        assert own == wanted, ascii(text)
    return sum(map(len, left)) / sum(map(len, texts))


def strings(rng, alphabet, count, longest):
    return ["".join(rng.choices(alphabet, k=rng.randint(1, longest))) for _ in range(count)]


def random_bpe(rng, family, tokens=BYTES):
    """Its merges are in no order that training would give, and several may make one token."""
    tokens, made, merges = [*tokens, *"\u2581ab\u00e9\n<>"], list("\u2581ab\u00e9\n"), []
    for _ in range(60):
        if len("".join(pair := (rng.choice(made), rng.choice(made)))) < 6 and pair not in merges:
            merges.append(pair)
            made.append("".join(pair))
    rng.shuffle(merges)
    vocabulary = {token: id_ for id_, token in enumerate(dict.fromkeys(tokens + made))}
    backend = Tokenizer(models.BPE(vocabulary, merges, fuse_unk=True, byte_fallback=True))
    backend.normalizer, backend.pre_tokenizer = families.pipeline(family)
    return backend


@pytest.mark.parametrize("family", families.SENTENCEPIECE)
def test_bpe_merges_in_the_librarys_order(family):
    for rng in map(random.Random, SEEDS):
        texts = [*strings(rng, "aabb \u00e9\n\u2581\u6c34", 100, 30), "a" * 3000, "ab " * 1000, "<0x61>"]
        assert assert_exact(engine_of(random_bpe(rng, family)), texts) == 0


@pytest.mark.parametrize("special_as_text", [False, True])
@pytest.mark.parametrize("family", ["gemma", "llama2", "llama2-as-saved"])
def test_added_tokens_that_overlap_are_found_as_the_library_finds_them(family, special_as_text):
    shares = []
    for rng in map(random.Random, SEEDS):
        backend = random_bpe(rng, family)
        for content in {each + rng.choice("<>\n") for each in strings(rng, "ab<>\n \u2581", 5, 2)}:
            flags = {name: rng.random() < 0.1 for name in ("normalized", "lstrip", "rstrip", "single_word")}
            (backend.add_special_tokens if rng.random() < 0.4 else backend.add_tokens)([AddedToken(content, **flags)])
        shares.append(assert_exact(engine_of(backend, special_as_text), strings(rng, "ab<>\n \u2581", 200, 12)))
    assert family != "gemma" or min(shares) == 0


def test_a_character_may_stand_in_for_its_byte_as_in_gemma_1():
    rng = random.Random(0)
    backend = random_bpe(rng, "gemma", [name.replace("<0x09>", "\t") for name in BYTES])
    assert assert_exact(engine_of(backend), strings(rng, "ab\t\x08 ", 100, 9)) == 0
    for lacking, other in (("<0x09>", "x"), ("<0xE9>", "\u00e9")):
        with pytest.raises(Unsafe, match="every byte"):
            engine_of(random_bpe(rng, "gemma", [name.replace(lacking, other) for name in BYTES]))


def random_unigram(rng, scores, **options):
    pieces = ["<unk>", *strings(rng, "ab-\u00e9", 25, 4), *(f"\u2581{each}"[:3] for each in strings(rng, "ab-", 5, 2))]
    pieces += ["\u2581"] * rng.randrange(2)
    backend = Tokenizer(models.Unigram([(piece, rng.choice(scores)) for piece in pieces], **{"unk_id": 0} | options))
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    return backend


@pytest.mark.parametrize("scores", [[-1.0, -2.0, -3.0], [-0.1, -0.2, -0.3, -0.7], [0.0, -10.0, -40.0]])
def test_unigram_breaks_ties_as_the_library_does(scores):
    for rng in map(random.Random, SEEDS):
        texts = [*strings(rng, "aab--\u00e9 \u6c34", 100, 30), *("-" * n for n in range(1, 40)), "x<unk>x <unk>"]
        assert assert_exact(engine_of(random_unigram(rng, scores)), texts) == 0


@pytest.mark.parametrize(("score", "options"), [(30.0, {}), (-1.0, {"byte_fallback": True}), (-1.0, {"unk_id": None})])
def test_other_ways_with_unknown_characters_stay_on_the_reference(score, options):
    with pytest.raises(Unsafe, match="unknown characters"):
        engine_of(random_unigram(random.Random(0), [score], **options))


@pytest.mark.parametrize("prefix", ["##", "", "b", "missing"])
def test_wordpiece_takes_the_longest_token_or_gives_up_on_the_word(prefix):
    for rng in map(random.Random, SEEDS):
        tokens = ["[UNK]", "#", *strings(rng, "ab\u00e9", 8, 3)]
        tokens += [prefix + each for each in strings(rng, "ab\u00e9", 12, 2) if prefix != "missing"]
        vocabulary = {token: id_ for id_, token in enumerate(dict.fromkeys(tokens))}
        backend = Tokenizer(models.WordPiece(vocabulary, continuing_subword_prefix=prefix, max_input_chars_per_word=6))
        backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        assert assert_exact(engine_of(backend), strings(rng, "aaabbb\u00e9\u00e9 #\u3001\u00a0", 100, 20)) == 0


def spelling_out(name, **switches):
    """A real pipeline, with a token for each character that it can give, so that any slip changes the ids."""
    backend = Tokenizer.from_file(str(Path(downloaded(name), "tokenizer.json")))
    if switches:
        backend.normalizer = normalizers.BertNormalizer(**switches)
    pairs = (backend.normalizer.normalize_str(a + b) for a in AWKWARD for b in AWKWARD)
    characters = sorted({*"".join(pairs), *AWKWARD})
    if name in families.UNIGRAM:
        spelled = Tokenizer(models.Unigram([(each, -1.0) for each in ["<unk>", *characters]], 0))
        splits = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
        spelled.pre_tokenizer = pre_tokenizers.Sequence(splits)
    else:
        tokens = ["[UNK]", *characters, *(f"##{each}" for each in characters)]
        spelled = Tokenizer(models.WordPiece({token: id_ for id_, token in enumerate(tokens)}))
        spelled.pre_tokenizer = backend.pre_tokenizer
    spelled.normalizer = backend.normalizer
    return spelled


@pytest.mark.parametrize(
    ("name", "switches"),
    [
        (families.UNIGRAM[0], {}),
        *((families.WORDPIECE[0], {"lowercase": a, "strip_accents": b}) for a in (True, False) for b in (True, False)),
        (families.WORDPIECE[0], {"clean_text": False, "handle_chinese_chars": False}),
    ],
)
def test_characters_whose_neighbours_matter_are_normalized_alike(name, switches):
    texts = [a + b for a in AWKWARD for b in AWKWARD] + strings(random.Random(0), AWKWARD, 5000, 7)
    assert_exact(engine_of(spelling_out(name, **switches)), texts)


@pytest.mark.parametrize("name", [families.UNIGRAM[0], families.WORDPIECE[0]])
def test_ordinary_text_of_many_scripts_needs_no_reference(name):
    texts = [
        "Déjà vu, naïve",
        "Мельница мелет",
        "水車が回る。",
        "물레방아",
        "पवनचक्की चलती है।",
        "طاحونة",
        "กังหัน",
        "x\t=\r\n1",
    ]
    assert assert_exact(engine_of(spelling_out(name)), texts) == 0


def test_the_cache_tells_long_and_similar_words_apart_and_forgets_when_it_is_full(monkeypatch):
    monkeypatch.setattr(cache, "_FEWEST_SLOTS", 64)
    monkeypatch.setattr(cache, "_MOST_SLOTS", 512)
    engine, rng = engine_of(spelling_out(families.WORDPIECE[0], clean_text=False)), random.Random(0)
    for _ in range(20):
        words = ["a" * rng.randrange(20) + end for end in strings(rng, "1\x00e", 200, 4)]
        assert_exact(engine, [" ".join(rng.choices(words, k=rng.randrange(30))) for _ in range(30)])
        assert engine.fast._words._store.count <= 256


@pytest.mark.parametrize("seed", range(3))
def test_the_cache_gives_each_word_its_ids_whether_or_not_they_fit_its_slot(monkeypatch, seed):
    def ids_of(word):
        return [2**32 - 1 - sum(word) * (place + 1) for place in range(sum(word) % 8)]

    def encode_new(data, offsets):
        ids = [ids_of(data[start:stop].tobytes()) for start, stop in pairwise(offsets)]
        return np.array([id_ for own in ids for id_ in own], np.uint32), np.array(list(map(len, ids)))

    monkeypatch.setattr(cache, "_FEWEST_SLOTS", 16)
    monkeypatch.setattr(cache, "_MOST_SLOTS", 8192)
    rng, boundaries = random.Random(seed), cache.Boundaries()
    boundaries.allow(range(256), b" ")
    words, known = cache.WordCache(boundaries), [f" {word}" for word in strings(rng, "ab\x00é", 300, 20)]
    for _ in range(30):
        texts = [rng.choices(known, k=rng.choice([0, 1, 2, 90])) for _ in range(rng.randrange(40))]
        expected = [[id_ for word in text for id_ in ids_of(word.encode())] for text in texts]
        ids, lengths = words.encode(list(map("".join, texts)), encode_new)
        assert lengths.tolist() == list(map(len, expected))
        assert ids.tolist() == [id_ for own in expected for id_ in own]


def test_words_whose_keys_collide_are_still_told_apart():
    def key_of(first):
        return (first ^ first >> 29) * cache.MULTIPLIER

    rng, engine = random.Random(0), engine_of(spelling_out(families.WORDPIECE[0]))
    words = cache.WordCache(cache.Boundaries())
    while True:  # the second eight bytes make up for what the first add to the key
        heads = [int.from_bytes(bytes(rng.choices(range(128), k=8)), "little") for _ in range(2)]
        if (tail := ((key_of(heads[0]) - key_of(heads[1])) % 2**64).to_bytes(8, "little")).isascii():
            break
    texts = [(head.to_bytes(8, "little") + end).decode() for head, end in zip(heads, (bytes(8), tail), strict=True)]
    words.encode(texts, lambda data, offsets: engine.encode(["a"] * (len(offsets) - 1)))
    assert len(set(words._store._table[::4].tolist()) - {0}) == 1
    assert words._store.count == 2


def test_an_error_in_the_model_leaves_no_word_without_its_ids():
    engine = engine_of(spelling_out(families.WORDPIECE[0]))
    assert_exact(engine, ["a1 a"])
    with pytest.raises(ZeroDivisionError):
        engine.fast._words.encode(["a1 1a"], lambda data, offsets: 1 / 0)
    assert_exact(engine, ["1a a1"])
