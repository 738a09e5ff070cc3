"""`export --text`."""

import shutil
import statistics
from collections.abc import Iterator
from itertools import cycle, zip_longest
from pathlib import Path

from benchmarks.measure import GPT2, Bench, Usage, cli, report, watched
from benchmarks.text import texts_of

_FORMATS = ("parquet", "jsonl")
_LONG_ROW_BYTES = {"parquet": 130e6, "jsonl": 1e9}  # Parquet's is just below its limit


def _tokenize(bench: Bench, *inputs: Path) -> Usage:
    shutil.rmtree(bench.scratch / "tokens", ignore_errors=True)
    return watched(cli("tokenize", *inputs, "--tokenizer", GPT2, "--val-ratio", 0, "--out", bench.scratch / "tokens"))


def _export(bench: Bench, format_: str, *flags: object) -> Usage:
    shutil.rmtree(out := bench.scratch / format_, ignore_errors=True)
    return watched(cli("export", bench.scratch / "tokens", "--format", format_, "--text", *flags, "--out", out))


def _exported_texts(bench: Bench, format_: str) -> Iterator[str]:
    import pyarrow.parquet as pq

    files = sorted((bench.scratch / format_).glob("train-*"))
    if format_ == "jsonl":
        yield from texts_of(files)
        return
    for file in files:
        for batch in pq.ParquetFile(file).iter_batches(1000):
            yield from batch["text"].to_pylist()


def text_export(bench: Bench) -> None:
    files = bench.files("jsonl")
    rounds = [[_tokenize(bench, *files), *(_export(bench, format_) for format_ in _FORMATS)] for _ in range(3)]
    tokenizing, *exporting = (statistics.median(each.seconds for each in own) for own in zip(*rounds, strict=True))
    for format_, own in zip(_FORMATS, exporting, strict=True):
        times = f"{own:.1f} s, {tokenizing:.1f} s"
        report(f"export --text against tokenize, {format_}", own / tokenizing, "times", times, most=1)
        given = (text for text in texts_of(files) if text.strip())  # blank rows are not stored
        differing = sum(first != second for first, second in zip_longest(given, _exported_texts(bench, format_)))
        report("  texts that are not the input's", differing, "rows", most=0)


def text_export_memory(bench: Bench) -> None:
    first, usages = bench.files("jsonl")[0], {}
    for count in (1, 10):
        _tokenize(bench, *(Path(shutil.copyfile(first, bench.scratch / f"{n}.jsonl")) for n in range(count)))
        # Small files make the smaller input run on Ray too.
        usages[count] = [_export(bench, format_, "--shard-tokens", count * 10**7) for format_ in _FORMATS]
    for format_, once, tenfold in zip(_FORMATS, usages[1], usages[10], strict=True):
        _report_memory(f"{format_}, 10 times the input", tenfold, once)

    for format_, size in _LONG_ROW_BYTES.items():
        with open(path := bench.scratch / "long.txt", "w", encoding="utf-8") as file:
            texts = cycle(texts_of([first]))
            while file.tell() < size:
                file.write(next(texts)[:100_000])
        _tokenize(bench, path)
        _report_memory(f"{format_}, one row of {size / 1e6:,.0f} MB", _export(bench, format_))


def _report_memory(what: str, usage: Usage, once: Usage | None = None) -> None:
    for name, most in (("driver", 500), ("worker", 1000)):
        detail = f"{getattr(once, name):.0f} MB on the input once" if once else ""
        report(f"peak memory of the {name}, {what}", getattr(usage, name), "MB", detail, most=most)
