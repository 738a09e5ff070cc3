import random

import pytest

from shardmill.jobs.spans.sentences import without_sentences


def cut_marked(marked):
    """Cuts the ranges that stand in angle brackets."""
    text, ranges = "", []
    for piece in marked.split("<"):
        inside, bracket, after = piece.partition(">")
        if bracket:
            ranges.append((len(text), len(text) + len(inside)))
        text += inside + after
    return without_sentences(text, ranges)


@pytest.mark.parametrize(
    ("marked", "remains"),
    [
        ("One<. Two. Three. Fo>ur.", "One. Four."),
        ("One t<wo. Three fo>ur.", "One two. Three four."),
        ("<One. Two.> Three.", "Three."),
        ("One.< Two. Three>", "One."),
        ("\n<One. Two.>\n", ""),
        ("One. <Two.>\nThree", "One.\nThree"),
        ("One\n<Two.> Three", "One\nThree"),
        ("One\n<Two>\n\nThree", "One\n\nThree"),
        ("One\r\n\r\n<Two\r\n>Three", "One\r\n\r\nThree"),
        ("if x:\n        <a()\n        b()>\n    c()\n", "if x:\n    c()\n"),
        ("<// licence>\n    code", "    code"),
        ("One. <Two thr><ee.> Four.", "One. Two three. Four."),
        ("One. <Two.>< Three.> Four. <Five.> Six.", "One. Four. Six."),
        ('He said: "Go." <"No!"> She left.', 'He said: "Go." She left.'),
        ("Ask Dr. <Who, e.g.> today.", "Ask Dr. Who, e.g. today."),
        ("Pi is 3.<14 or so.> Yes.", "Pi is 3.14 or so. Yes."),
        ("1. <First>\n2. Second", "1. First\n2. Second"),
        ("水車<。風が吹く。「雨だ。」雪>が降る。", "水車。雪が降る。"),
        ("One. <水車が回る。>Two", "One. Two"),
        ("एक<। दो तीन। चा>र", "एक। चार"),
        ("هل هذا؟ <نعم هو؟> لا", "هل هذا؟ لا"),
        ("สวัสดี<ครับ ขอบคุณ มา>ก", "สวัสดีครับ มาก"),
    ],
)
def test_whole_sentences_go_and_one_gap_stays(marked, remains):
    assert cut_marked(marked) == remains


def test_what_is_cut_does_not_depend_on_which_lines_are_searched():
    rng = random.Random(0)
    for _ in range(1000):
        text = "".join(rng.choices(["ab", "c", ". ", ".", "\n", "\n", " ", "。", '"', "ก"], k=30))
        low, high = sorted(rng.choices(range(len(text) + 1), k=2))
        around = [(place, place) for place in range(len(text))]  # empty ranges, by which every line is searched
        everywhere = [*around[: low + 1], (low, high), *around[high:]]
        assert without_sentences(text, [(low, high)]) == without_sentences(text, everywhere)


def test_no_word_is_cut_glued_or_taken_from_outside_the_ranges():
    rng, removed = random.Random(0), 0
    for _ in range(1000):
        text, words = rng.choice(["", " ", "\n"]), {}
        for number in range(rng.randint(1, 12)):
            word = f"w{number}x" + rng.choice(["", ".", "?", '."', "।", ","])
            words[word] = len(text), len(text) + len(word)
            text += word + rng.choice([" ", " ", "\n", "\n\n  ", " \r\n", "\u00a0", "\t"])
        bounds = sorted(rng.choices(range(len(text) + 1), k=4))
        ranges = [tuple(bounds[:2]), tuple(bounds[2:])]
        left = without_sentences(text, ranges).split()
        assert left == [word for word in words if word in left]
        for start, stop in (place for word, place in words.items() if word not in left):
            assert any(low <= start and stop <= high for low, high in ranges)
            removed += 1
    assert removed > 500
