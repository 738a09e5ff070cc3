"""`index` and `bank` on Ray at the size of CC12M and at ten times that. Only the scan of each tar is made up."""

import io
import os
import resource
import shutil
import tarfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from PIL import Image

import shardmill
from benchmarks.images import scanned
from benchmarks.measure import Bench, Usage, in_child, private_megabytes, report, usage_of
from shardmill.formats.dataset.ledger import Ledger
from shardmill.formats.dataset.provenance import Tally
from shardmill.formats.table import write_shards
from shardmill.formats.tars.index import SAMPLES, hash_keys
from shardmill.jobs.frame.stage import Receipt
from shardmill.storage.files import Source
from shardmill.storage.folder import Folder

_TARS, _SAMPLES_EACH, _TARS_IN_A_BANK_FILE = 2176, 5515, 32
_DIGITS = 9


def _keys(numbers: np.ndarray) -> np.ndarray:
    digits = numbers[:, None] // 10 ** np.arange(_DIGITS)[::-1] % 10
    return (digits + ord("0")).astype(np.uint8).view(f"S{_DIGITS}").ravel()


@dataclass
class _ScanUnderOwnKeys:
    """Every tar is a link to one real tar."""

    folder: Folder
    columns: dict[str, Any]
    fields: dict[str, int]

    def __call__(self, tar: Source) -> Receipt:
        keys = _keys(int(Path(tar.url).stem) * _SAMPLES_EACH + np.arange(_SAMPLES_EACH))
        own = {"keys": keys.view(np.uint8), "key_ends": [_DIGITS] * len(keys), "key_hash": hash_keys(keys.tolist())}
        members = len(self.columns["members"])
        return Receipt(
            shards={"train": write_shards(self.folder, SAMPLES, self.columns | own)},
            ledger=Ledger(read=members, written=members),
            tallies=[Tally(span=1, position="", rows=len(keys))],
            facts=self.fields,
        )


def _prepare(folder: Path, tars: int) -> None:
    """The bank's files hold the samples in a scattered order."""
    os.makedirs(folder / "tars"), os.makedirs(folder / "bank")
    Image.new("RGB", (8, 8)).save(jpeg := io.BytesIO(), "JPEG")
    with tarfile.open(folder / "one.tar", "w") as archive:
        for name in (f"{number}.{field}" for number in range(_SAMPLES_EACH) for field in ("jpg", "txt", "json")):
            (member := tarfile.TarInfo(name)).size = jpeg.tell()
            archive.addfile(member, io.BytesIO(jpeg.getvalue()))
    for tar in range(tars):
        os.link(folder / "one.tar", folder / f"tars/{tar}.tar")
    files = tars // _TARS_IN_A_BANK_FILE
    for part in range(files):
        numbers = np.arange(part, tars * _SAMPLES_EACH, files)[::-1]
        np.savez(folder / f"bank/{part}.npz", keys=_keys(numbers), emb=numbers[:, None].astype("i4"))


def _index(folder: Path) -> None:
    work = _ScanUnderOwnKeys(Folder(str(folder / "index")), *scanned(folder / "one.tar"))
    with mock.patch("shardmill.jobs.index.job.IndexWork", lambda *_: work):
        shardmill.index(folder / "tars", out=folder / "index", quiet=True)


def _bank(folder: Path) -> None:
    shardmill.bank(folder / "index", folder / "bank", name="b", quiet=True)


def _served(index: Path) -> tuple[float, float]:
    from shardmill.loaders import ResumableLoader, TarImages, TarSamples

    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    start = time.perf_counter()
    images, samples = TarImages(index, banks=["b"]), TarSamples(index)
    images.targets["b"][images[-1][1]], samples["011000000"]
    opening = time.perf_counter() - start
    for row in np.random.default_rng(0).integers(len(images), size=1000).tolist():
        assert samples.row(images.key(row)) == int(images.key(row)) == images.targets["b"][row].item()
    spawned = {"collate_fn": private_megabytes, "multiprocessing_context": "spawn"}
    loader = iter(ResumableLoader(images, 256, num_workers=2, **spawned))
    after_many = [next(loader) for _ in range(200)][-1]
    idle = next(iter(ResumableLoader(range(1), 1, num_workers=1, **spawned)))
    return opening, after_many - idle


def _measure(folder: Path, tars: int) -> dict[str, Usage]:
    _prepare(folder, tars)
    usages = {"index": usage_of(_index, folder), "bank": usage_of(_bank, folder)}
    for name, usage in usages.items():
        report(f"{name} of {tars * _SAMPLES_EACH / 1e6:.0f} million samples", usage.seconds, "s")
        report("  peak memory of the driver", usage.driver, "MB", most=500)
        report("  peak memory of a worker", usage.worker, "MB", most=1000)
    opening, private = in_child(_served, folder / "index")
    report("opening them with the bank, under ulimit -n 64", opening, "s", most=1)
    report("  a loader worker's private memory above an idle one's", private, "MB", "after 25,600 images", most=100)
    shutil.rmtree(folder)
    return usages


def large_index(bench: Bench) -> None:
    small, large = _measure(bench.scratch / "small", _TARS), _measure(bench.scratch / "large", 10 * _TARS)
    for name in small:
        report(f"{name} of 10 times the samples", large[name].seconds / small[name].seconds, "times", most=12)
