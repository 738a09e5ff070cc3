"""`tokenize` on compressed JSON Lines, against the same rows uncompressed."""

import gzip
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import shardmill
from benchmarks.measure import CORES, GPT2, Bench, alternating, cli, quietly, report
from shardmill.jobs.inputs.archives import zstd


def _write_inputs(files: list[Path], folder: Path) -> dict[str, Path]:
    """The corpus in four more forms, at the compressors' usual levels."""
    (many := folder / "many").mkdir()
    with open(one := folder / "one.jsonl", "wb") as joined:
        joined.writelines(path.read_bytes() for path in files)

    def compress(source: Path, target: Path) -> None:
        create = zstd.open if target.suffix == ".zst" else partial(gzip.open, compresslevel=6)
        with open(source, "rb") as plain, create(target, "wb") as packing:
            shutil.copyfileobj(plain, packing, 1 << 20)

    large = {ending: folder / f"one.jsonl{ending}" for ending in (".gz", ".zst")}
    tasks = [*((one, path) for path in large.values()), *((path, many / f"{path.name}.gz") for path in files)]
    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(compress, *zip(*tasks, strict=True)))
    os.sync()
    return {"many": many, "one": one, **large}


def compressed(bench: Bench) -> None:
    files, out, fingerprints = bench.files("jsonl"), bench.scratch / "out", set()
    inputs = {"plain": files[0].parent} | _write_inputs(files, bench.scratch)

    def tokenize(source: Path) -> None:
        quietly(cli("tokenize", source, "--tokenizer", GPT2, "--out", out))
        fingerprints.add(shardmill.info(out).fingerprint)
        shutil.rmtree(out)

    tokenize(inputs["plain"])
    times = dict(
        zip(inputs, alternating(*(partial(tokenize, each) for each in inputs.values()), rounds=3), strict=True)
    )
    for what, name, plain, least in (
        (f"{len(files)} .jsonl.gz files, against plain ones", "many", "plain", 92),
        ("one large .gz, against the plain file", ".gz", "one", 75),
        ("one large .zst, likewise", ".zst", "one", 75),
    ):
        report(what, 100 * times[plain] / times[name], "%", f"{times[name]:.1f} s, {times[plain]:.1f} s", least)
    report("  different fingerprints among all five", len(fingerprints), "", most=1)
