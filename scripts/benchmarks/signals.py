"""`annotate --signals`."""

import json
import random
import statistics
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import shardmill
from benchmarks.measure import CORES, GPT2, Bench, cli, quietly, report, seconds, watched
from benchmarks.text import texts_of, write_jsonl
from shardmill.formats.rows.signals import FILTERS
from shardmill.loaders import TokenDocuments

_UNIFORM_BYTES, _PROSE_BYTES = 4e6, 6e6


def samples(texts: Iterable[str], total_bytes: int, seed: int = 0) -> tuple[list[str], list[str]]:
    """Rows drawn evenly, on which datatrove is timed, and rows that look like prose, of which many more pass."""
    rng, uniform, prose = random.Random(seed), [], []
    for text in texts:
        if rng.random() < _UNIFORM_BYTES / total_bytes:
            uniform.append(text)
        elif rng.random() < 50 * _PROSE_BYTES / total_bytes and _looks_like_prose(text):
            prose.append(text)
    rng.shuffle(prose)
    return uniform, prose[: int(len(prose) * _PROSE_BYTES / max(sum(map(len, prose)), 1))]


def _looks_like_prose(text: str) -> bool:
    chunks = text.split()
    return 3 * sum(chunk.isalpha() for chunk in chunks) > 2 * len(chunks)


def _datatrove(bench: Bench, files: list[Path]) -> tuple[list[dict[str, Any]], float]:
    """Its failed rules for each row, and its bytes a second with a process on each core and without start-up."""
    command = bench.peer("filters")
    with ThreadPoolExecutor(len(files)) as pool:
        results = list(pool.map(lambda file: json.loads(quietly([*command, str(file)])), files))
    rate = sum(file.stat().st_size / result["seconds"] for file, result in zip(files, results, strict=True))
    return [row for result in results for row in result["rows"]], rate


def _tokenized(files: list[Path], out: Path) -> Path:
    shardmill.tokenize(files, tokenizer=GPT2, out=out, val_ratio=0, quiet=True)
    return out


def signals(bench: Bench) -> None:
    files = bench.files("jsonl")
    size, whole = sum(file.stat().st_size for file in files), _tokenized(files, bench.scratch / "whole")
    uniform, prose = (
        write_jsonl(bench.scratch / name, (text for text in texts if text.strip()))
        for name, texts in zip(("uniform", "prose"), samples(texts_of(files), size), strict=True)
    )
    sample = _tokenized(uniform + prose, bench.scratch / "sample")
    shardmill.annotate(sample, signals=True, workers=0, quiet=True)  # this also compiles the loops

    ours = partial(quietly, cli("annotate", whole, "--signals", "--overwrite"))
    before = seconds(ours)
    their_rows, their_rate = _datatrove(bench, uniform)
    own = statistics.median([before, seconds(ours), seconds(ours)])
    detail = f"{own:.1f} s, {size / own / 1e6:.0f} MB/s and {their_rate / 1e6:.2f} MB/s on {CORES} cores"
    report("annotate --signals against datatrove's four filters", size / own / their_rate, "times", detail, least=150)
    report_agreement(sample, their_rows + _datatrove(bench, prose)[0])

    tenth = _tokenized(files[: max(len(files) // 10, 1)], bench.scratch / "tenth")
    for name, dataset in (("a tenth of the corpus or less", tenth), ("the corpus", whole)):
        usage = watched(cli("annotate", dataset, "--signals", "--overwrite"))
        report(f"  the driver, on {name}", usage.driver, "MB", most=500)
        report(f"  a worker, on {name}", usage.worker, "MB", most=1000)


def report_agreement(dataset: Path, their_rows: list[dict[str, Any]]) -> None:
    """For each verdict, the share of rows on which both agree, and by which rules one alone drops the others."""
    documents = TokenDocuments(dataset)
    for verdict, rules in FILTERS.items():
        holds = {rule.name: rule.holds(documents.attribute(rule.name)) for rule in rules}
        passes, reasons = documents.attribute(verdict), Counter[str]()
        for row, (own, theirs) in enumerate(zip(passes.tolist(), their_rows, strict=True)):
            if own and theirs[verdict]:
                reasons[f"its {theirs[verdict]}"] += 1
            elif not own and not theirs[verdict]:
                reasons[f"our {next(name for name in holds if not holds[name][row])}"] += 1
        detail = f"{passes.sum():,} of {len(passes):,} pass; rules that differ: {dict(reasons.most_common())}"
        report(f"  agreement on {verdict}", 100 - 100 * reasons.total() / len(passes), "%", detail, least=97)
