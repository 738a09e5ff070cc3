"""`tokenize` on a dataset, against the same command on the JSON Lines that the dataset was made from."""

from functools import partial
from itertools import islice
from pathlib import Path

import shardmill
from benchmarks.measure import GPT2, Bench, alternating, cli, quietly, report, watched
from benchmarks.text import texts_of, write_jsonl


def _tokenize(bench: Bench, source: Path, *flags: str) -> list[str]:
    return cli("tokenize", source, "--tokenizer", GPT2, "--out", bench.scratch / f"{source.name}-out", *flags)


def retokenizing(bench: Bench) -> None:
    """Each row needs an `id`, which both sides store as an attribute."""
    files, whole, tenth = bench.files("jsonl"), bench.scratch / "whole", bench.scratch / "tenth"
    rows = shardmill.tokenize(files, tokenizer=GPT2, out=whole, keep="id", quiet=True).ledger["read"]
    commands = _tokenize(bench, whole, "--overwrite"), _tokenize(bench, files[0].parent, "--keep", "id", "--overwrite")
    of_the_dataset, of_the_files = alternating(*(partial(quietly, command) for command in commands), rounds=3)
    detail = f"{of_the_dataset:.1f} s, {of_the_files:.1f} s"
    report("tokenize a dataset, against its JSON Lines", of_the_files / of_the_dataset, "times", detail, least=0.8)

    every_tenth = write_jsonl(bench.scratch / "every-tenth", islice(texts_of(files), 0, rows, 10))
    shardmill.tokenize(every_tenth, tokenizer=GPT2, out=tenth, quiet=True)
    small, large = (watched(_tokenize(bench, source, "--overwrite")) for source in (tenth, whole))
    report("  peak memory of the driver", large.driver, "MB", f"{small.driver:.0f} MB on a tenth", most=500)
    report("  peak memory of a worker", large.worker, "MB", f"{small.worker:.0f} MB on a tenth", most=1000)
