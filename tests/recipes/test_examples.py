"""The two published recipes of docs/examples, on a small crawl."""

import random
from collections import Counter
from pathlib import Path

import fasttext
import pytest

import shardmill
from tests.cluster.test_crawl_to_corpus import GERMAN, NOUNS, SPAM, prose
from tests.helpers import HERE, ROOT, write_rows
from tests.jobs.scored import values
from tests.recipes.corpus import statuses

TOPICS = {"mill": NOUNS[:6], "town": NOUNS[5:]}


def write_part(number):
    """Pages on two topics with more or less spam, then a copy, a German page and a short one."""
    rng = random.Random(number)
    nouns = [TOPICS[topic] + SPAM[: n % 6] for n in range(15) for topic in TOPICS]
    texts = [prose(rng, own) for own in nouns]
    texts += [texts[0], " ".join(map(GERMAN.format, range(4))), "The mill."]
    write_rows(Path(f"crawl/{number}.jsonl"), [{"text": text} for text in texts])


def train(name, nouns_by_label):
    rng = random.Random(0)
    lines = [f"__label__{label} {prose(rng, nouns)}\n" for label, nouns in list(nouns_by_label.items()) * 40]
    Path("train.txt").write_text("".join(lines))
    fasttext.train_supervised("train.txt", dim=10, epoch=30, lr=1, thread=11, verbose=0).save_model(name)
    return name


def run(name, **variables):
    return shardmill.run(ROOT / f"docs/examples/{name}.yaml", set={"tokenizer": "tiny", **variables}, **HERE)


def test_fineweb(here):
    write_part(0)
    funnel = run("fineweb").steps[-1].summary.findings["funnel"]
    removed = {step["step"]: step["rows"] for step in funnel}
    assert removed["not duplicate"] == 1
    assert removed["language = 'en'"] >= 1
    assert len(values("fineweb", "length", "clean")) + len(values("fineweb", "length", "val")) >= 28
    assert min(values("fineweb", "gopher_word_count", "clean")) >= 50


def test_dolma3_also_after_more_of_the_crawl(here):
    models = {"quality": train("q.bin", {"hq": NOUNS, "cc": SPAM}), "good": "hq", "topics": train("t.bin", TOPICS)}
    for part in range(2):
        write_part(part)
        assert statuses(run("dolma3", **models))[:8] == ["ran"] * 8
        topic, quality, length = (values("dolma3", name, "clean") for name in ("topic", "quality", "length"))
        copies = Counter(values("dolma3", "quality", "upsampled"))
        assert set(topic) == set(TOPICS)
        for name in TOPICS:
            own = sorted(
                (score, size) for each, score, size in zip(topic, quality, length, strict=True) if each == name
            )
            kept = [size for score, size in own if copies[score]]
            assert kept == [size for _, size in own[-len(kept) :]]
            assert sum(kept) / sum(size for _, size in own) == pytest.approx(0.6, abs=0.06)
            assert copies[own[-len(kept)][0]] <= 2
            assert 5 <= copies[own[-1][0]] <= 7
    assert set(statuses(run("dolma3", **models))) == {"done"}
