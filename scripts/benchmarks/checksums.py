"""What checksums cost, against the last commit without them: in writing tokens, and in reading each block first."""

import shutil
import statistics
import sys
from functools import partial
from pathlib import Path

import shardmill
from benchmarks.loading import BATCH, WINDOW, memmap_loop
from benchmarks.measure import GPT2, HERE, ROOT, Bench, cli, quietly, report, seconds, with_code_of

_BEFORE_CHECKSUMS = "30d80af"
_ROUNDS = 9


def _first_pass_seconds(path: str) -> float:
    """For each batch of a whole epoch, in a process that has read nothing yet: of a dataset, or of a flat file."""
    import numpy as np

    from shardmill.loaders import ResumableLoader, TokenWindows

    if path.endswith(".npy"):
        ids = np.load(path, mmap_mode="r")
        steps = len(ids) // (BATCH * WINDOW)
        return seconds(partial(memmap_loop, ids, steps)) / steps
    loader = ResumableLoader(TokenWindows(path, WINDOW - 1), BATCH)
    steps = len(loader)
    return seconds(lambda: sum(1 for _ in loader)) / steps


def checksums(bench: Bench, rounds: int = _ROUNDS) -> None:
    source, before = bench.files("jsonl")[0].parent, bench.checkout(_BEFORE_CHECKSUMS)
    datasets = {ROOT: bench.scratch / "checked", before: bench.scratch / "unchecked"}

    def tokenize(root: Path) -> float:
        shutil.rmtree(datasets[root], ignore_errors=True)
        command = cli("tokenize", source, "--tokenizer", GPT2, "--val-ratio", 0, "--out", datasets[root])
        return seconds(partial(quietly, with_code_of(root, command)))

    def first_pass(root: Path, path: object) -> float:
        return float(quietly(with_code_of(root, [sys.executable, "-m", __name__, str(path)])))

    tokenize(ROOT)  # downloads the tokenizer
    own, old = map(statistics.median, zip(*((tokenize(ROOT), tokenize(before)) for _ in range(rounds)), strict=True))
    cost, times = 100 * (own / old - 1), f"{own:.1f} s, {old:.1f} s"
    report(f"the cost of tokenize, against {_BEFORE_CHECKSUMS}", cost, "%", times, most=3)

    [flat] = shardmill.export(datasets[ROOT], format="npy", out=bench.scratch / "flat", **HERE).files
    passes = [[first_pass(*each) for each in (*datasets.items(), (ROOT, flat))] for _ in range(rounds)]
    own, old, loop = map(statistics.median, zip(*passes, strict=True))
    rate = f"{BATCH * WINDOW / own / 1e6:,.0f} million tokens/s"
    report("a first pass of shuffled batches against a memmap loop", loop / own, "times", rate, least=3)
    report(f"  the same at {_BEFORE_CHECKSUMS}", loop / old, "times")


if __name__ == "__main__":
    print(_first_pass_seconds(sys.argv[1]))
