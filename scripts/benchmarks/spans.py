"""`dedup --spans`: its time against `dedup`, what it finds, its memory, and its worst inputs."""

import json
import random
from collections.abc import Iterable
from pathlib import Path

import numpy as np

import shardmill
from benchmarks.measure import GPT2, Bench, Usage, cli, report, watched
from shardmill.formats.dataset import Dataset
from shardmill.formats.rows.attributes import attribute_at
from shardmill.formats.rows.spans import stored_spans
from shardmill.jobs.text.token_text import TokenText

_PLANTED, _PASSAGE_TOKENS = 2000, 100
_FOUND_TOKENS = 90  # of a passage. In its new place, the words at its ends can be tokenized in another way
_BANNER_ROWS = 1_000_000
_BANNER = (
    "This site uses cookies to remember your settings and to count its visitors. By going on you agree to that, and to "
    "our terms of use. You can change your mind at any time on the page about your privacy, where you will also find "
    "the list of all our partners and what each of them stores."
)


def _tokenized(inputs: object, out: Path, **options: object) -> Dataset:
    shardmill.tokenize(inputs, tokenizer=GPT2, out=out, val_ratio=0, quiet=True, **options)  # type: ignore[arg-type]
    return Dataset.open(out)


def _written(path: Path, texts: Iterable[str]) -> Path:
    with open(path, "w") as file:
        file.writelines(json.dumps({"text": text}) + "\n" for text in texts)
    return path


def _find_spans(path: Path) -> Usage:
    return watched(cli("dedup", path, "--spans", "--overwrite"))


def _report_memory(what: str, usage: Usage) -> None:
    report(f"  {what}: driver", usage.driver, "MB", most=500)
    report(f"  {what}: worker", usage.worker, "MB", most=1000)


def _with_planted_passages(dataset: Dataset) -> Iterable[str]:
    """Texts that each have a passage from the dataset between random numbers."""
    rng, ids, strings = random.Random(0), dataset.split("train").ragged("ids"), TokenText.of(dataset).strings
    for row in rng.choices(np.flatnonzero(ids.lengths() > _PASSAGE_TOKENS + 1).tolist(), k=_PLANTED):
        start = rng.randrange(len(ids[row]) - _PASSAGE_TOKENS - 1)
        passage = strings.take(ids[row][start : start + _PASSAGE_TOKENS])[0].tobytes().decode(errors="ignore")
        yield f"{rng.getrandbits(256)};{passage};{rng.getrandbits(256)}"


def _false_spans(dataset: Dataset) -> tuple[int, int]:
    """How many spans differ from their source or do not come after it, and how many there are."""
    ids, stored = dataset.split("train").ragged("ids"), stored_spans(dataset, "repeated", "train")
    spans, offsets = stored.fetch(0, len(stored))
    spans[:, :2] += np.repeat(ids.offsets(0, len(ids))[:-1], np.diff(offsets))[:, None]
    read = ids.values.read
    false = sum(
        source >= start or read(start, stop).data != read(source, source + stop - start).data
        for start, stop, _, source in spans.tolist()
    )
    return false, len(spans)


def spans(bench: Bench) -> None:
    files, whole, tenth = bench.files("jsonl"), bench.scratch / "whole", bench.scratch / "tenth"
    planted = _written(bench.scratch / "planted.jsonl", _with_planted_passages(_tokenized(files, whole)))
    dataset = _tokenized(planted, whole, append=True)
    train = dataset.manifest.splits["train"]
    _tokenized(files, tenth, max_tokens=train.counts["ids"] // 10)
    for flags in ([], ["--spans"]):  # numba compiles here
        watched(cli("dedup", tenth, *flags))

    plain = cli("dedup", whole, "--overwrite")
    before, large, after = watched(plain), _find_spans(whole), watched(plain)
    other = (before.seconds + after.seconds) / 2
    detail = f"{large.seconds:.1f} s, {other:.1f} s"
    report("dedup --spans: time against dedup", large.seconds / other, "times", detail, most=4)
    dataset, rows = Dataset.open(whole), np.arange(train.rows - _PLANTED, train.rows)
    shares, lengths = (attribute_at(dataset, name, "train", rows) for name in ("repeated", "length"))
    found = 100 * np.mean((shares * lengths).round() >= _FOUND_TOKENS)
    report("  planted passages of 100 tokens that are found", found, "%", f"of {_PLANTED:,}", least=99)
    false, count = _false_spans(dataset)
    report("  spans that do not occur earlier", false, "", f"of {count:,}", most=0)
    _report_memory("a tenth of the corpus", _find_spans(tenth))
    _report_memory("the corpus", large)

    hard = {
        "a banner in every row": (f"Page {number}. {_BANNER} {number * 7919}" for number in range(_BANNER_ROWS)),
        "one row of one token": [" the" * (20 * _BANNER_ROWS)],
    }
    for name, texts in hard.items():
        dataset = _tokenized(_written(bench.scratch / "hard.jsonl", texts), bench.scratch / name)
        usage, tokens = _find_spans(bench.scratch / name), dataset.manifest.splits["train"].counts["ids"]
        slower = usage.seconds / tokens / (large.seconds / train.counts["ids"])
        report(f"  {name}: time a token, against the corpus", slower, "times", f"{tokens:,} in {usage.seconds:.1f} s")
        _report_memory(name, usage)
