"""A 10 TB job whose units do no work, to find what the driver can carry."""

import contextlib
import os
import time
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import psutil

import shardmill
from benchmarks.measure import GPT2, Bench, in_child, peak_megabytes, report, seconds
from shardmill.formats.folder import WORK, Folder
from shardmill.formats.manifest import Ledger, Vocabulary
from shardmill.formats.provenance import Tally
from shardmill.formats.table import Shard, write_shards
from shardmill.formats.tokens import token_schema
from shardmill.jobs.frame.stage import Receipt
from shardmill.jobs.inputs.units import MAX_UNIT_BYTES, RowUnit

_FILES, _UNITS_EACH, _TOKENS = 10_000, 4, 300


@dataclass
class _TrivialWork:
    shards: list[Shard]

    def __call__(self, unit: RowUnit) -> Receipt:
        [piece] = unit.pieces
        number = int(Path(piece.source.url).stem) * _UNITS_EACH + piece.start // MAX_UNIT_BYTES
        return Receipt({"train": [self.shards[number]]}, Ledger(1, 1), [Tally(1, "line", 1, _TOKENS)])


def _prepare(scratch: Path) -> list[Shard]:
    """Sparse inputs, and each unit's small shard, written beforehand."""
    os.makedirs(scratch / "in"), os.makedirs(scratch / "out" / WORK)
    for number in range(_FILES):
        (path := scratch / f"in/{number}.jsonl").write_text('{"text": "a"}\n' * 64)
        os.truncate(path, _UNITS_EACH * MAX_UNIT_BYTES)
    folder, schema = Folder(str(scratch / "out")), token_schema(Vocabulary(50257, 50257))
    with mock.patch("shardmill.formats.folder.sync"):
        columns = ({"ids": np.full(_TOKENS, n), "ends": [_TOKENS], "origin": [n]} for n in range(_FILES * _UNITS_EACH))
        return [shard for unit in columns for shard in write_shards(folder, schema, unit)]


def _drive(scratch: Path, shards: list[Shard], killed: bool) -> tuple[float, float, float]:
    """Seconds, and the CPU seconds and peak megabytes of the driver together with the process that holds its Ray."""
    used = [0.0, 0.0]

    def stop(*_: object, **__: object) -> None:
        drivers = [psutil.Process(), *psutil.Process().children()]
        used[:] = sum(sum(p.cpu_times()[:2]) for p in drivers), sum(peak_megabytes(p.pid) for p in drivers)
        raise KeyboardInterrupt

    with (
        mock.patch("shardmill.jobs.rows.job.RowWork", lambda *_: _TrivialWork(shards)),
        contextlib.ExitStack() as stack,
    ):
        if killed:
            stack.enter_context(mock.patch("shardmill.jobs.frame.build.Build.commit", stop))
        start = time.perf_counter()
        with contextlib.suppress(KeyboardInterrupt):
            shardmill.tokenize(scratch / "in", tokenizer=GPT2, out=scratch / "out", val_ratio=0, quiet=True)
        return time.perf_counter() - start, used[0], used[1]


def _opening(out: Path) -> float:
    from shardmill.loaders import ResumableLoader, TokenWindows

    return seconds(lambda: next(iter(ResumableLoader(TokenWindows(out, 2048), 32))))


def many_units(bench: Bench) -> None:
    shards = _prepare(bench.scratch)
    taken, cpu, peak = in_child(_drive, bench.scratch, shards, True)
    report(
        "40,000 units: rate, start-up included",
        len(shards) / taken,
        "units/s",
        f"{1000 * cpu / len(shards):.2f} ms of the driver's CPU each",
        least=300,
    )
    report("  peak memory of the driver", peak, "MB", most=1000)
    report("  resuming: plan and merge", in_child(_drive, bench.scratch, shards, False)[0], "s", most=30)
    report("  opening, to the first batch", in_child(_opening, bench.scratch / "out"), "s", most=2)
