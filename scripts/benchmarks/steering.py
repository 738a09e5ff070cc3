"""`Schedule`, and `Packed` on very many documents."""

import os
import statistics
import time
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

import shardmill
from benchmarks.loading import tokenized
from benchmarks.measure import GPT2, HERE, Bench, alternating, in_child, private_megabytes, report, seconds
from shardmill.formats.dataset import Dataset
from shardmill.formats.table import Shard, write_table
from shardmill.storage.folder import WORK

_BATCH, _STEPS, _GLOBAL_BATCH = 32, 8000, 512
_DOCUMENTS = 10**9


def _batch_seconds(dataset: Path, parts: list[Path]) -> list[float]:
    from shardmill.loaders import ResumableLoader, Schedule, TokenWindows

    whole, sources = TokenWindows(dataset, 2048), {part.name: TokenWindows(part, 2048) for part in parts}
    many = Schedule(sources, [(10**9, {name: 1 + number % 7 for number, name in enumerate(sources)})])

    def read(dataset: object) -> None:
        loader = ResumableLoader(dataset, _BATCH)
        while loader.step < _STEPS:
            sum(1 for _ in islice(loader, _STEPS - loader.step))

    return alternating(lambda: read(many), lambda: read(whole))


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


def _in_parts(path: Path, count: int) -> list[Path]:
    """The same tokens as so many datasets, so that both sides map as much memory."""
    dataset, flat = Dataset.open(path), path.with_name("flat")
    ids, parts = dataset.split("train").column("ids"), [path.with_name(f"part-{number}") for number in range(count)]
    flat.mkdir()
    for number, part in enumerate(parts):
        np.save(flat / "train.npy", ids.fetch(len(ids) * number // count, len(ids) * (number + 1) // count))
        shardmill.import_(flat, format="npy", out=part, tokenizer=GPT2, **HERE)
    return parts


def schedule(bench: Bench) -> None:
    dataset = tokenized(bench, "set", 16)
    many, one = in_child(_batch_seconds, dataset, _in_parts(dataset, 100))
    report("token batches from 100 sources, against one", 100 * one / many, "%", least=50)
    links = [bench.scratch / f"source-{number}" for number in range(2000)]
    for link in links:
        os.symlink(dataset, link)
    taken = statistics.median(in_child(_resuming_seconds, links) for _ in range(3))
    report("opening 2,000 sources and resuming at sample 10^10", taken, "s", most=1)


def _in_tokens(datasets: list[Path], kind: str, tokens: float) -> Any:
    """Half of the sources have short documents, and half have long ones."""
    from shardmill.loaders import Schedule, TokenDocuments, TokenWindows

    def opened(path: Path, split: str) -> Any:
        return TokenDocuments(path, split) if kind == "documents" else TokenWindows(path, 2048, split)

    sources = {path.name: opened(path, ("short", "long")[number % 2]) for number, path in enumerate(datasets)}
    weights = ({name: 1 + number // 2 % cycle for number, name in enumerate(sources)} for cycle in (7, 3))
    return Schedule(sources, [(tokens, stage) for stage in weights], unit="tokens")


def _resuming_in_tokens(datasets: list[Path], batch_size: int) -> float:
    """To the first batch, which opens the files of as many sources as it has samples."""
    from shardmill.loaders import ResumableLoader

    first = ResumableLoader(_in_tokens(datasets, "documents", 6e12), batch_size)
    first.skip(len(first) * 10 // 12)
    state, start = first.state_dict(), time.perf_counter()
    (resumed := ResumableLoader(_in_tokens(datasets, "documents", 6e12), batch_size)).load_state_dict(state)
    next(iter(resumed))
    return time.perf_counter() - start


def _worst_shares(datasets: list[Path], kind: str) -> tuple[float, float]:
    """Over any thousand of 5,000 batches, in points: the worst error of a source's share, and of the long half's."""
    schedule, batches = _in_tokens(datasets, kind, 6e12), 5000
    draws = schedule.draw(len(schedule) * 10 // 12 + np.arange(batches * _GLOBAL_BATCH), 0)
    lengths, numbers = np.full(len(draws.rows), 2048), np.argsort(list(schedule.sources))[draws.sources]
    for half in (0, 1) if kind == "documents" else ():
        lengths[numbers % 2 == half] = schedule.sources[datasets[half].name].lengths[draws.rows[numbers % 2 == half]]
    tokens = np.zeros((batches + 1, len(datasets)))
    np.add.at(tokens, (1 + np.arange(len(lengths)) // _GLOBAL_BATCH, numbers), lengths)
    in_a_thousand = (so_far := tokens.cumsum(0))[1000:] - so_far[:-1000]
    weights = 1 + np.arange(len(datasets)) // 2 % 3
    errors = 100 * (in_a_thousand / in_a_thousand.sum(1, keepdims=True) - weights / weights.sum())
    return np.abs(errors).max(), np.abs(errors[:, 1::2].sum(1)).max()


def token_schedule(bench: Bench) -> None:
    dataset = tokenized(bench, "set", 16)
    for name, condition in (("short", "length < 500"), ("long", "length >= 500")):
        shardmill.select(dataset, name=name, where=condition, **HERE)
    links = [bench.scratch / f"source-{number}" for number in range(2000)]
    for link in links:
        os.symlink(dataset, link)
    small, large = (
        statistics.median(in_child(_resuming_in_tokens, links, size) for _ in range(3))
        for size in (_BATCH, _GLOBAL_BATCH)
    )
    detail = f"{large:.2f} s to a first batch of {_GLOBAL_BATCH}"
    report("opening 2,000 sources and resuming at token 10^13", small, "s", detail, most=2)
    for kind, count in (("documents", 2000), ("documents", 2), ("windows", 2000)):
        of_one, of_the_long = in_child(_worst_shares, links[:count], kind)
        detail = f"all those of long documents together: {of_the_long:.3f}"
        report(f"  worst error of a share, {count:,} sources of {kind}", of_one, "points", detail, most=1)


def _repeat_shards(path: Path) -> None:
    """Lists the dataset's shards again and again."""
    dataset = Dataset.open(path)
    (path / WORK).mkdir(exist_ok=True)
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
