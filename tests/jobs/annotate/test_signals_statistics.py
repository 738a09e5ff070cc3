"""The statistics of `annotate --signals`, against an oracle in plain Python."""

import random
from itertools import pairwise

import numpy as np
import pytest

from shardmill.formats.rows.signals import FILTERS, STATISTICS
from shardmill.jobs.annotate.signals.characters import Characters
from shardmill.jobs.annotate.signals.statistics import signals_of
from shardmill.jobs.annotate.signals.word_cuts import word_cuts
from shardmill.jobs.annotate.signals.words import MOST_HASHED
from tests.jobs.annotate import signals_oracle as oracle

SCRIPTS = {
    "Latin": "Tiếng Việt có dấu, und Straße heißt „Weg“.",
    "Cyrillic": "Это руководство описывает, как установить Debian на ПК.",
    "Greek": "Αυτό είναι ένα κείμενο; ΝΑΙ.",
    "Han": "用 apt install 安装软件包，然后重新启动。",
    "Japanese": "設定変更後、再起動します。",
    "Hangul": "패키지를 apt install 명령으로 설치합니다.",
    "Arabic": "هل هذا نص عربي؟ نعم، هو كذلك.",
    "Devanagari": "यह हिंदी का वाक्य है। दूसरा वाक्य॥",
    "Thai": "ภาษาไทยไม่มีช่องว่าง ระหว่างคำ",
    "other": "ᏣᎳᎩ ᎦᏬᏂᎯᏍᏗ",
    "none": "12 + 3 = 15 😀",
}
PIECES = [
    *("the", "be", "to", "of", "and", "that", "have", "with", "The", "word", "words", "HTML", "A", "x", "7", "12"),
    *("2024", "kg", "MB", "pm", "Mr.", "Dr.", "e.g.", "n't", "'s", "’ll", "[1]", "[]", ".[23]"),
    *".,.,;:!?()[]{}<>\"'`-–—~/\\@#$%&*+=^|_•…©€§²。，！؟।😀𝒳é\u0301\ufffd\0\x7f\u200b",
    *["...", "--", "http://", "example.com", ":80", "lorem ipsum", "Lorem IPSUM", "JavaScript", "privacy Policy"],
    *["uses cookies", "terms of use", "cookies", *" ".join(SCRIPTS.values()).split()],
]
GAPS = (
    [""] * 12 + [" "] * 24 + ["\n"] * 3 + ["\n\n", "\n\n\n", "  ", "\t", "\r\n", "\r", "\xa0", "\u2028", "\x0c", "\x1f"]
)
EDGES = [
    "",
    " ",
    "\n",
    "\n\n",
    "\na\n",
    "a",
    ".",
    "a b",
    "a b c",
    "\r\n",
    "\r\r\n",
    " \n \n ",
    " a\n\na\n\na ",
    "\ud800 a",
]
EDGES += [f"{'ab ' * before}{'c' * length} d" for before in (2, 333, 334, 700) for length in (1000, 1001)]
EDGES += ["a " * 40, "a b " * 40, "-\n" * 9, "a b " + "c" * 1000, "a b " + "c" * 1001, "a" * 30 + "\n" + "b" * 31]


def hard_text(rng):
    """Random pieces, of which some runs come again."""
    parts = []
    for _ in range(rng.choice([2, 10, 60, 150])):
        start = rng.randrange(len(parts) + 1)
        is_a_repeat = rng.random() < 0.05
        parts += parts[start : start + rng.randrange(25)] if is_a_repeat else [rng.choice(PIECES) + rng.choice(GAPS)]
    return "".join(parts)


@pytest.fixture(scope="module")
def hard():
    rng = random.Random(0)
    texts = [*EDGES, *SCRIPTS.values(), *(hard_text(rng) for _ in range(150))]
    texts.append(hard_text(rng).replace("\n", " ").join(["So it is. " * 99] * 2))  # more words than a buffer holds
    return texts, signals_of(texts), [oracle.statistics(text) for text in texts]


def words_of(text):
    cuts = np.flatnonzero(word_cuts(Characters.of([text]))[1:]).tolist()
    return [word for start, stop in pairwise([0, *cuts, len(text)]) for word in text[start:stop].split()]


@pytest.mark.parametrize("name", STATISTICS)
def test_each_statistic_is_the_oracles(hard, name):
    texts, found, expected = hard
    assert len({own[name] for own in expected}) > 1
    assert list(zip(texts, found[name].tolist(), strict=True)) == [
        (text, own[name]) for text, own in zip(texts, expected, strict=True)
    ]


def test_a_row_has_the_same_values_in_any_batch(hard):
    texts, together, _ = hard
    alone = [signals_of([text]) for text in texts]
    assert {name: [own[name][0] for own in alone] for name in together} == {
        name: list(values) for name, values in together.items()
    }


# As spaCy 3.8 gives them.
@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('(see "below").', '( see " below " ) .'),
        ("Don't, it's Mr. O'Neil’s; we'll go", "Do n't , it 's Mr. O'Neil ’s ; we 'll go"),
        ("e.g., the U.S. and NASA. Plan B. x.", "e.g. , the U.S. and NASA . Plan B. x."),
        ("well-known 1990-95 x-1 a--b so...on", "well - known 1990 - 95 x-1 a -- b so ... on"),
        ("$5.50 10% 3km 1,000 +1 2+2 -7", "$ 5.50 10 % 3 km 1,000 +1 2 + 2 -7"),
        ("https://a-b.org/x-y?q=z, me@my-host.com. in/out", "https://a-b.org/x-y?q=z , me@my-host.com . in / out"),
        ("p->next = f(a,b); /* __x__ */", "p->next = f(a , b ) ; / * _ _ x _ _ * /"),
        ("end.Next file.txt 好。很好。 ok😀ok", "end . Next file.txt 好。很好 。 ok 😀 ok"),
    ],
)
def test_words_are_spacys(text, words):
    assert words_of(text) == words.split()


def test_a_row_has_the_script_of_most_of_its_text():
    assert signals_of(list(SCRIPTS.values()))["main_script"] == list(SCRIPTS)


@pytest.mark.parametrize(
    ("line", "verdicts"),
    [
        ("Это руководство описывает установку системы на компьютер номер {}.", [False, True, True]),
        ("本手册介绍如何在第{}台计算机上安装系统。安装之前，请先备份所有重要的数据。", [False, False, False]),
        ("คู่มือนี้อธิบายวิธีติดตั้ง ระบบบนคอมพิวเตอร์ เครื่องที่ {} ของคุณ", [False, True, False]),
    ],
)
def test_other_scripts_fare_as_the_manual_says(line, verdicts):
    found = signals_of(["\n".join(map(line.format, range(9)))])
    assert [found[verdict][0] for verdict in FILTERS] == verdicts


def test_windows_line_ends_change_nothing_also_where_a_long_row_is_sliced(monkeypatch):
    text = "One line.\nAnother line.\n\nOne line.\n"
    expected = signals_of([text])
    monkeypatch.setattr("shardmill.jobs.annotate.signals.characters._SLICE", 10)
    np.testing.assert_equal(signals_of([text.replace("\n", "\r\n")]), expected)


@pytest.mark.parametrize(
    ("piece", "name", "value"),
    [
        ("\n", "gopher_dup_line_frac", 0.5),
        ("a\n", "fineweb_newline_ratio", 1),
        ("a\n\n", "gopher_dup_paragraph_frac", 1),
        ("a", "gopher_word_count", 1),
        (".", "gopher_ellipsis_ratio", 333_333),
        (")", "gopher_word_count", 0),
        ("a-", "gopher_alpha_word_frac", 0.5),
        ("a@a-", "gopher_mean_word_length", 3),
        ("a.[1", "gopher_word_count", 1),
    ],
)
def test_one_piece_over_a_million_characters_takes_no_quadratic_time(piece, name, value):
    assert signals_of([piece * (1_000_000 // len(piece))])[name][0] == pytest.approx(value, rel=1e-4)


def test_ngrams_are_those_of_a_very_long_rows_first_words_and_the_rest_is_of_the_whole():
    found = signals_of(["word " * MOST_HASHED + "other " * 500_000, "a b a b"])
    assert found["gopher_dup_10gram_char_frac"][0] == pytest.approx(0.8, rel=1e-4)
    assert found["gopher_word_count"].tolist() == [MOST_HASHED + 500_000, 4]
    assert found["gopher_top_2gram_char_frac"][1] == 6 / 7
