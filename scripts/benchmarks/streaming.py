"""Loaders and `index` on a bucket that answers after 30 ms, with a cache of a tenth of the data."""

import itertools
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import shardmill
from benchmarks.bucket import Bucket, serving_a_bucket
from benchmarks.measure import CORES, HERE, Bench, in_child, in_children, quietly, report, seconds
from shardmill.formats.dataset import Dataset

_BATCH, _WINDOW, _WINDOWS, _SHARDS = 256, 2049, 640_000, 20
_TOKEN_BYTES = 2 * _WINDOW * _WINDOWS
_TOKEN_ORDER = {"block_size": 128, "block_window": 128}
_IMAGE_ORDER = {"block_size": 16, "block_window": 48}
_IMAGE_BATCH, _IMAGE_STEPS = 64, 150
_RANKS = 4
_numbers = itertools.count()


@dataclass(frozen=True)
class _Cache:
    folder: Path
    limit: int

    @classmethod
    def empty(cls, bench: Bench, data_bytes: int) -> "_Cache":
        return cls(bench.scratch / f"cache-{next(_numbers)}", data_bytes // 10)

    def use(self) -> None:
        os.environ.update(SHARDMILL_CACHE=str(self.folder), SHARDMILL_CACHE_BYTES=str(self.limit))


class _Epoch(NamedTuple):
    first_batch: float  # seconds from opening the dataset
    times: list[float]  # of each step
    fewest_blocks: int


def _write_tokens(bench: Bench) -> Path:
    """Random ids, since copies of the corpus would be stored and cached only once."""
    (bench.scratch / "flat").mkdir()
    ids = np.lib.format.open_memmap(bench.scratch / "flat/train.npy", "w+", np.uint16, (_WINDOW * _WINDOWS,))
    for number, part in enumerate(np.split(ids, _SHARDS)):
        part[:] = np.random.default_rng(number).integers(50_000, size=len(part), dtype=np.uint16)
    ids.flush()
    shardmill.import_(bench.scratch / "flat", format="npy", out=bench.scratch / "tokens", vocab_size=50_000, **HERE)
    return bench.scratch / "tokens"


def _token_epoch(url: str, cache: _Cache, skipped: int = 0, steps: int | None = None) -> _Epoch:
    from shardmill.loaders import ResumableLoader, TokenWindows

    cache.use()
    start = time.perf_counter()
    loader = ResumableLoader(TokenWindows(url, _WINDOW - 1), _BATCH, **_TOKEN_ORDER)
    loader.load_state_dict(loader.state_dict() | {"position": skipped * _BATCH, "step": skipped})
    times = [time.perf_counter() - start for _ in islice(loader, steps)]
    indices = ResumableLoader(range(_WINDOWS), _BATCH, collate_fn=np.array, **_TOKEN_ORDER)
    return _Epoch(
        times[0], times, min(len(set(batch // _TOKEN_ORDER["block_size"])) for batch in islice(indices, steps))
    )


def _rank(url: str, cache: _Cache, rank: int, local_ranks: int, workers: int, barrier: Any) -> None:
    """The ranks keep step, as they do in training."""
    from shardmill.loaders import ResumableLoader, TokenWindows

    cache.use()
    os.environ["LOCAL_WORLD_SIZE"] = str(local_ranks)
    options = {"multiprocessing_context": "fork" if workers else None, **_TOKEN_ORDER}
    for step, _ in enumerate(
        ResumableLoader(TokenWindows(url, _WINDOW - 1), _BATCH, 0, rank, _RANKS, workers, **options)
    ):
        if step % 4 == 0:
            barrier.wait(120)


def _plain_seconds(url: str, piece: int, client: str = "obstore") -> float:
    """Every byte once, by a client alone, in shuffled ranges of a block's size and 32 at a time. They are not kept."""
    import obstore
    from s3fs import S3FileSystem

    keys = {name: os.environ[f"AWS_{name.upper()}"] for name in ("access_key_id", "secret_access_key")}
    store, s3fs = obstore.store.from_url(url, client_options={"allow_http": True}, **keys), S3FileSystem()

    def fetch(name: str, at: int) -> int:
        if client == "s3fs":
            return len(s3fs.cat_file(f"{url}/{name}", start=at, end=at + piece))
        return len(store.get_range(name, start=at, length=piece))

    wanted = [(name, at) for name, file in Dataset.open(url).files().items() for at in range(0, file.size, piece)]
    np.random.default_rng(0).shuffle(wanted)
    with ThreadPoolExecutor(32) as pool:
        return seconds(lambda: sum(pool.map(fetch, *zip(*wanted, strict=True))))


def _with_traffic(bucket: Bucket, function: Callable[..., Any], *arguments: Any) -> tuple[Any, Any]:
    before = bucket.traffic()
    return function(*arguments), bucket.traffic().since(before)


def remote_tokens(bench: Bench) -> None:
    local = _write_tokens(bench)
    with serving_a_bucket(bench.scratch / "server") as bucket:
        url = bucket.upload(local, "tokens")
        shutil.rmtree(local)
        plain_times, epochs, block_bytes = [], [], 2 * _WINDOW * _TOKEN_ORDER["block_size"]
        for _ in range(3):
            plain_times.append(in_child(_plain_seconds, url, block_bytes))
            epochs.append(_with_traffic(bucket, in_child, _token_epoch, url, _Cache.empty(bench, _TOKEN_BYTES)))
        plain, (epoch, traffic) = statistics.median(plain_times), sorted(epochs, key=lambda run: run[0].times[-1])[1]
        resumed = in_child(_token_epoch, url, _Cache.empty(bench, _TOKEN_BYTES), len(epoch.times) // 2 + 7, 1)
        report("first batch of remote tokens", epoch.first_batch, "s", most=3)
        report("  on resume", resumed.first_batch, "s", most=3)
        report("  fewest distinct blocks in a batch of 256", epoch.fewest_blocks, "", least=100)
        rates = f"{_TOKEN_BYTES / epoch.times[-1] / 1e6:.0f} and {_TOKEN_BYTES / plain / 1e6:.0f} MB/s"
        detail = f"{rates}; the server took {traffic.cpu_seconds:.0f} s of CPU in {epoch.times[-1]:.0f} s"
        report("an epoch against plain parallel ranged requests", 100 * plain / epoch.times[-1], "%", detail, least=60)
        by_s3fs = in_child(_plain_seconds, url, block_bytes, "s3fs")
        detail = f"{_TOKEN_BYTES / by_s3fs / 1e6:.0f} MB/s"
        report("  against the same requests through s3fs", 100 * by_s3fs / epoch.times[-1], "%", detail, least=60)
        _report_slowdown(epoch.times)
        _report_bytes(bench, bucket, url)
        _against_litdata(bench, bucket, epoch)


def _report_slowdown(times: list[float]) -> None:
    """The cache is full once a tenth has been fetched, which is after less than a tenth of the steps."""
    early, late = len(times) // 20, len(times) // 10
    before, after = (times[early] - times[0]) / early, (times[-late] - times[late]) / (len(times) - 2 * late)
    report("  rate with a full cache, against the rate before", 100 * before / after, "%", least=90)


def _report_bytes(bench: Bench, bucket: Bucket, url: str) -> None:
    shared = [_Cache.empty(bench, _TOKEN_BYTES)] * _RANKS
    own = [_Cache.empty(bench, _TOKEN_BYTES // _RANKS) for _ in range(_RANKS)]
    for what, caches, workers, most in (
        ("of 2 workers on one cache", shared, 2, 1.15),
        ("with a cache each", own, 0, 1.3),
    ):
        with multiprocessing.get_context("spawn").Manager() as manager:
            barrier, local_ranks = manager.Barrier(_RANKS), _RANKS // len(set(caches))
            calls = [(url, cache, rank, local_ranks, workers, barrier) for rank, cache in enumerate(caches)]
            _, traffic = _with_traffic(bucket, in_children, _rank, *calls)
        report(f"bytes fetched against used: 4 ranks {what}", traffic.bytes / _TOKEN_BYTES, "times", most=most)


def _against_litdata(bench: Bench, bucket: Bucket, ours: _Epoch) -> None:
    """It gets the better of two worker counts, on a cache of our size and on one that holds everything."""
    chunks = bench.scratch / "chunks"
    quietly(bench.peer("litdata_write", bench.scratch / "flat/train.npy", chunks, _WINDOW))
    url = bucket.upload(chunks, "litdata")
    for what, data_bytes in (("a cache of a tenth", _TOKEN_BYTES), ("room for all the data", 20 * _TOKEN_BYTES)):
        tries = [_litdata_epoch(bench, url, _Cache.empty(bench, data_bytes), workers) for workers in (0, CORES)]
        runs = list(filter(None, tries))
        report(f"litdata with {what}: runs that crashed", len(tries) - len(runs), "", f"of {len(tries)}")
        if runs:
            _, whole, most_cached = min(runs, key=lambda run: run[1])
            first = min(run[0] for run in runs)
            report("  first batch: its time against ours", first / ours.first_batch, "times", f"{first:.2f} s", least=1)
            detail = f"{_TOKEN_BYTES / whole / 1e6:.0f} MB/s; its cache reached {most_cached / 1e6:.0f} MB"
            report("  an epoch: its time against ours", whole / ours.times[-1], "times", detail, least=1.2)


def _litdata_epoch(bench: Bench, url: str, cache: _Cache, workers: int) -> list[float] | None:
    command = bench.peer("litdata_read", url, cache.folder, cache.limit, _WINDOW, _BATCH, workers)
    done = subprocess.run(command, capture_output=True, text=True)
    shutil.rmtree(cache.folder)
    if done.returncode:
        print(done.stderr.strip().splitlines()[-1], file=sys.stderr)
        return None
    return [float(word) for word in done.stdout.split()[-3:]]


def _to_224(image: Any) -> Any:
    return np.array(image.resize((224, 224)))


def _image_times(index: Path | str, cache: _Cache) -> tuple[float, float]:
    """To the first batch, and from there to the last."""
    from shardmill.loaders import ResumableLoader, TarImages

    cache.use()
    start = time.perf_counter()
    images = TarImages(index, _to_224, decode_size=224)
    loader = ResumableLoader(images, _IMAGE_BATCH, num_workers=CORES, multiprocessing_context="fork", **_IMAGE_ORDER)
    times = [time.perf_counter() - start for _ in islice(loader, _IMAGE_STEPS)]
    return times[0], times[-1] - times[0]


def _index(tars: str, out: str) -> int:
    return len(Dataset.open(shardmill.index(tars, out=out, **HERE).path).split("train"))


def remote_images(bench: Bench) -> None:
    tars = bench.files("tars")
    size = sum(tar.stat().st_size for tar in tars)
    local = shardmill.index(tars, out=bench.scratch / "local", **HERE).path
    with serving_a_bucket(bench.scratch / "server") as bucket:
        url = bucket.upload(tars[0].parent, "tars")
        samples, traffic = _with_traffic(bucket, in_child, _index, url, bench.scratch / "index")
        detail = f"{traffic.requests:,} for {samples:,} samples of {size / samples / 1000:.0f} KB"
        report("indexing remote tars: samples for each request", samples / traffic.requests, "", detail, least=50)
        index, here, runs = bucket.upload(bench.scratch / "index", "index"), [], []
        for _ in range(3):
            here.append(in_child(_image_times, local, _Cache.empty(bench, size))[1])
            runs.append(_with_traffic(bucket, in_child, _image_times, index, _Cache.empty(bench, size)))
        (first, there), traffic = sorted(runs, key=lambda run: run[0][1])[1]
        report("first batch of remote images", first, "s", most=3)
        rate, share = _IMAGE_BATCH * _IMAGE_STEPS / there, statistics.median(here) / there
        detail = f"{rate:.0f} images/s; the server took {traffic.cpu_seconds:.0f} s of CPU in {there:.0f} s"
        report("  rate against the same loader on local files", 100 * share, "%", detail, least=85)
