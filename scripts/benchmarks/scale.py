"""What one dataset can carry: jobs of 10 and 64 TB whose units do no work, and a thousand appends."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import msgspec
import numpy as np

import shardmill
from benchmarks.measure import GPT2, HERE, Bench, in_child, report, seconds, usage_of
from benchmarks.text import write_jsonl
from shardmill.cli import hide_unneeded_modules
from shardmill.formats.dataset.kinds import SPLIT_HASH
from shardmill.formats.dataset.ledger import Ledger
from shardmill.formats.dataset.manifest import Vocabulary
from shardmill.formats.dataset.provenance import Tally
from shardmill.formats.rows.tokens import token_schema
from shardmill.formats.table import Shard, write_shards
from shardmill.jobs.frame.stage import Receipt
from shardmill.jobs.inputs.units import MAX_UNIT_BYTES, RowUnit
from shardmill.jobs.rows.splitting import Splitting
from shardmill.storage.folder import WORK, Folder
from tests.helpers import ROOT

_UNITS_EACH, _TOKENS = 4, 300


@dataclass
class _TrivialWork:
    folder: Folder

    def __call__(self, unit: RowUnit) -> Receipt:
        [piece] = unit.pieces
        number = int(Path(piece.source.url).stem) * _UNITS_EACH + piece.start // MAX_UNIT_BYTES
        shards = msgspec.msgpack.decode(self.folder.read(str(number)) or b"", type=list[Shard])
        return Receipt({"train": shards}, Ledger(1, 1), [Tally(1, "line", 1, _TOKENS)])


def _prepare(scratch: Path, units: int) -> None:
    """Sparse inputs, and each unit's small shard, written beforehand."""
    for folder in ("in", "shards", f"out/{WORK}"):
        os.makedirs(scratch / folder)
    for number in range(units // _UNITS_EACH):
        (path := scratch / f"in/{number}.jsonl").write_text('{"text": "a"}\n' * 64)
        os.truncate(path, _UNITS_EACH * MAX_UNIT_BYTES)
    out, schema = Folder(str(scratch / "out")), token_schema(Vocabulary(50257, 50257))
    schema |= Splitting(stores_hashes=True).columns
    with mock.patch.object(Folder, "syncing", lambda *_: contextlib.nullcontext()):
        for number in range(units):
            ids = np.resize(divmod(number, 50_000), _TOKENS)
            shards = write_shards(
                out, schema, {"ids": ids, "ends": [_TOKENS], "origin": [number], SPLIT_HASH: [2**63 + number]}
            )
            (scratch / f"shards/{number}").write_bytes(msgspec.msgpack.encode(shards))


def _drive(scratch: Path, killed: bool) -> None:
    """A killed run stops just before it would swap the manifest."""
    hide_unneeded_modules(["tokenize"])  # as the command does
    with contextlib.ExitStack() as stack:
        work = _TrivialWork(Folder(str(scratch / "shards")))
        stack.enter_context(mock.patch("shardmill.jobs.rows.job.RowWork", lambda *_: work))
        if killed:
            stack.enter_context(contextlib.suppress(KeyboardInterrupt))
            stack.enter_context(mock.patch.object(Folder, "swap", side_effect=KeyboardInterrupt))
        shardmill.tokenize(scratch / "in", tokenizer=GPT2, out=scratch / "out", val_ratio=0, quiet=True)


def _opening(out: Path) -> float:
    from shardmill.loaders import ResumableLoader, TokenWindows

    return seconds(lambda: next(iter(ResumableLoader(TokenWindows(out, 2048), 32))))


def _measure(scratch: Path, units: int) -> None:
    _prepare(scratch, units)
    first = usage_of(_drive, scratch, True)
    cpu = f"{1000 * first.driver_cpu_seconds / units:.2f} ms of the driver's CPU each"
    report(f"{units:,} units: rate, start-up included", units / first.seconds, "units/s", cpu, least=300)
    report("  peak memory of the driver", first.driver, "MB", most=1000)
    resumed = usage_of(_drive, scratch, False)
    report("  resuming: plan, merge and tidy", resumed.seconds, "s", most=units * 30 / 40_000)
    report("  peak memory of the driver that resumes", resumed.driver, "MB", most=1000)
    report("  opening, to the first batch", in_child(_opening, scratch / "out"), "s", most=2)


def many_units(bench: Bench) -> None:
    for units in (40_000, 240_000):
        _measure(bench.scratch / str(units), units)


def many_appends(bench: Bench) -> None:
    """Each adds one file of about 11 KB of ids. The tokenizer is tiny, so that it loads quickly."""
    [tokenizer] = (ROOT / "tests/stored/v2/tokens").glob("tokenizer-*")
    out, sizes = bench.scratch / "out", {}
    for number in range(1, 1001):
        texts = (f"append {number}, row {row}: " + "wheat and rye, " * 18 for row in range(20))
        files = write_jsonl(bench.scratch / str(number), texts, parts=1)
        shardmill.tokenize(files, tokenizer=tokenizer, out=out, val_ratio=0, append=number > 1, **HERE)
        if number in (100, 1000):
            sizes[number] = sum(file.stat().st_size for file in (out / "arrays").rglob("*.npy"))
    detail = f"{sizes[1000] / 1e6:.1f} MB, {sizes[100] / 1e6:.1f} MB"
    report("the disk after 1,000 appends, against 100", sizes[1000] / sizes[100], "times", detail, most=11)
