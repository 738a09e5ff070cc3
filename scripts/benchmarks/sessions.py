"""What a session saves on a chain of small jobs, each of which would start its own Ray."""

import contextlib
import shutil
import statistics
import time
from itertools import islice
from pathlib import Path

import shardmill
from benchmarks.measure import GPT2, Bench, in_child, report
from benchmarks.text import texts_of, write_jsonl


def _chain_seconds(folder: Path, has_session: bool) -> float:
    shutil.rmtree(out := folder / "out", ignore_errors=True)
    start = time.perf_counter()
    with shardmill.Session() if has_session else contextlib.nullcontext():
        shardmill.tokenize(folder / "first", tokenizer=GPT2, out=out, quiet=True)
        shardmill.dedup(out, quiet=True)
        shardmill.tokenize(folder / "second", tokenizer=GPT2, out=out, append=True, quiet=True)
        shardmill.dedup(out, quiet=True)
        shardmill.decontaminate(out, against=folder / "tests", quiet=True)
    return time.perf_counter() - start


def session(bench: Bench, rounds: int = 3) -> None:
    texts = texts_of(bench.files("jsonl"))
    for name, count in (("tests", 10), ("first", 500), ("second", 500)):
        write_jsonl(bench.scratch / name, islice(texts, count))
    times = [[in_child(_chain_seconds, bench.scratch, has) for has in (True, False)] for _ in range(rounds)]
    shared, apart = map(statistics.median, zip(*times, strict=True))
    report("five small jobs in a session, against without", apart / shared, "times", f"{shared:.1f} s, {apart:.1f} s")
