"""`Schedule`, and `Packed` on very many documents."""

import os
import time
from itertools import islice
from pathlib import Path

import msgspec

from benchmarks.loading import tokenized
from benchmarks.measure import Bench, alternating, in_child, private_megabytes, report, seconds
from shardmill.formats.dataset import Dataset
from shardmill.formats.table import Shard, write_table

_BATCH, _STEPS = 32, 8000
_DOCUMENTS = 10**9


def _batch_seconds(dataset: Path) -> list[float]:
    """All sources open the same files, so that both sides read from the same pages."""
    from shardmill.loaders import ResumableLoader, Schedule, TokenWindows

    sources = {f"source {number}": TokenWindows(dataset, 2048) for number in range(100)}
    many = Schedule(sources, [(10**9, {name: 1 + number % 7 for number, name in enumerate(sources)})])

    def read(dataset: object) -> None:
        loader = ResumableLoader(dataset, _BATCH)
        while loader.step < _STEPS:
            sum(1 for _ in islice(loader, _STEPS - loader.step))

    return alternating(lambda: read(many), lambda: read(sources["source 0"]))


def _resuming_seconds(datasets: list[Path]) -> float:
    from shardmill.loaders import ResumableLoader, Schedule, TokenWindows

    def opened() -> ResumableLoader:
        sources = {dataset.name: TokenWindows(dataset, 2048) for dataset in datasets}
        weights = ({name: 1 + number % cycle for number, name in enumerate(sources)} for cycle in (7, 3))
        return ResumableLoader(Schedule(sources, [(6 * 10**9, stage) for stage in weights]), _BATCH)

    (first := opened()).skip(10**10 // _BATCH)
    state, start = first.state_dict(), time.perf_counter()
    (resumed := opened()).load_state_dict(state)
    next(iter(resumed))
    return time.perf_counter() - start


def schedule(bench: Bench) -> None:
    dataset = tokenized(bench, "set", 16)
    many, one = in_child(_batch_seconds, dataset)
    report("token batches from 100 sources, against one", 100 * one / many, "%", least=50)
    links = [bench.scratch / f"source-{number}" for number in range(2000)]
    for link in links:
        os.symlink(dataset, link)
    report("opening 2,000 sources and resuming at sample 10^10", in_child(_resuming_seconds, links), "s", most=1)


def _repeat_shards(path: Path) -> None:
    """Lists the dataset's shards again and again."""
    dataset = Dataset.open(path)
    table = dataset.split("train")
    shards = [msgspec.structs.replace(table.shard(n), digests=table.table.digests) for n in range(len(table.shards))]
    repeated: list[Shard] = shards * -(-_DOCUMENTS // len(table))
    dataset.manifest.splits["train"] = write_table(dataset.folder, table.table.columns, repeated)
    (path / "manifest.json").write_bytes(dataset.manifest.encode())


def _packing(path: Path) -> tuple[float, float, float, float]:
    from shardmill.loaders import Packed, ResumableLoader, TokenDocuments

    before, start = private_megabytes(), time.perf_counter()
    packs = Packed(TokenDocuments(path), 8192)
    loader = iter(ResumableLoader(packs, 8))
    next(loader)
    opening = time.perf_counter() - start
    each = seconds(lambda: sum(1 for _ in islice(loader, 500))) / 4000
    return opening, packs.fill, each, private_megabytes() - before


def packed_documents(bench: Bench) -> None:
    _repeat_shards(dataset := tokenized(bench, "set", 2))
    opening, fill, each, grown = in_child(_packing, dataset)
    report("Packed on a billion documents: opening, to the first batch", opening, "s", most=1)
    report("  how full its packs of 8,192 are", 100 * fill, "%")
    report("  a pack at a random place", 1000 * each, "ms", f"{8192 * fill / each / 1e6:.1f} million tokens/s")
    report("  growth of private memory over 4,000 packs", grown, "MB", most=100)
