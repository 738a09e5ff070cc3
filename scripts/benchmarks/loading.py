"""Token batches and exports."""

import os
import resource
import shutil
import subprocess
from itertools import islice
from pathlib import Path
from unittest import mock

import numpy as np

import shardmill
from benchmarks.measure import GPT2, HERE, Bench, alternating, cli, in_child, quietly, report

BATCH, WINDOW, _STEPS = 32, 2049, 2000


def tokenized(bench: Bench, name: str, shards: int) -> Path:
    files = bench.files("jsonl")
    with mock.patch("shardmill.jobs.inputs.units.unit_bytes", lambda total: total // shards + 1):
        shardmill.tokenize(files, tokenizer=GPT2, out=bench.scratch / name, val_ratio=0, quiet=True)
    return bench.scratch / name


def memmap_loop(ids: np.ndarray, steps: int) -> None:
    """The usual hand-written loader: it slices, checks and stacks windows, in order."""
    import torch

    def window(number: int) -> torch.Tensor:
        values = np.array(ids[number * WINDOW : (number + 1) * WINDOW], np.int64)
        if values.min() < 0 or values.max() >= 50257:
            raise ValueError("outside the vocabulary")
        return torch.from_numpy(values)

    for step in range(steps):
        torch.stack([window(step * BATCH + row) for row in range(BATCH)])


def _batch_seconds(dataset: Path, flat: Path, open_files: int, workers: int) -> list[float]:
    from shardmill.loaders import ResumableLoader, TokenWindows

    resource.setrlimit(resource.RLIMIT_NOFILE, (open_files, open_files))
    ids, loader = (
        np.load(flat, mmap_mode="r"),
        ResumableLoader(
            TokenWindows(dataset, WINDOW - 1),
            BATCH,
            num_workers=workers,
            multiprocessing_context="fork" if workers else None,
        ),
    )
    steps = min(_STEPS, len(loader))

    times = alternating(lambda: sum(1 for _ in islice(loader, steps)), lambda: memmap_loop(ids, steps), rounds=7)
    return [taken / steps for taken in times]


def windows(bench: Bench) -> None:
    few, many = tokenized(bench, "few", 16), tokenized(bench, "many", 300)
    [flat] = shardmill.export(few, format="npy", out=bench.scratch / "flat", **HERE).files
    for name, dataset, open_files, workers, least in (
        ("shuffled batches against a memmap loop", few, 1024, 0, 3),
        ("  on 300 shards under ulimit -n 64", many, 64, 0, 1.5),
        ("  with 2 worker processes", few, 1024, 2, None),
    ):
        ours, loop = in_child(_batch_seconds, dataset, flat, open_files, workers)
        report(name, loop / ours, "times", f"{BATCH * WINDOW / ours / 1e6:,.0f} million tokens/s", least)


def export(bench: Bench) -> None:
    dataset, count = tokenized(bench, "set", 16), iter(range(99))
    [file] = shardmill.export(dataset, format="freqtok", out=bench.scratch / "first", **HERE).files

    def copy() -> None:
        subprocess.run(["cp", "--reflink=never", file, target := bench.scratch / f"out{next(count)}"], check=True)
        subprocess.run(["sync", target], check=True)

    os.sync()
    ours, plain = alternating(
        lambda: quietly(cli("export", dataset, "--format", "freqtok", "--out", bench.scratch / f"out{next(count)}")),
        copy,
    )
    report(
        "freqtok export against cp and sync",
        ours / plain,
        "times",
        f"{ours:.2f} s, {plain:.2f} s, {os.path.getsize(file) / 1e6:,.0f} MB",
        most=2,
    )
    shutil.rmtree(dataset)
