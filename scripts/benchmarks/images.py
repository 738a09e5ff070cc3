"""Tars, images and a CC12M-sized index."""

import io
import os
import random
import resource
import statistics
import tarfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from PIL import Image

import shardmill
from benchmarks.measure import HERE, Bench, alternating, in_child, peak_megabytes, quietly, report, seconds
from shardmill.formats.arrays import pack_bytes
from shardmill.formats.folder import Folder
from shardmill.formats.manifest import Ledger
from shardmill.formats.provenance import Tally
from shardmill.formats.storage import Source
from shardmill.formats.table import write_shards
from shardmill.formats.tars import SAMPLES, hash_keys
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.merge import Merge
from shardmill.jobs.frame.mode import Mode
from shardmill.jobs.frame.request import Request
from shardmill.jobs.frame.runner import InlineRunner
from shardmill.jobs.frame.stage import Receipt
from shardmill.jobs.tars import scanner
from shardmill.jobs.tars.grouping import group_samples
from shardmill.jobs.tars.index import finish_index

_TARS, _SAMPLES_EACH = 2176, 5515


def _scanned(tar: Path) -> tuple[dict[str, Any], dict[str, int]]:
    with scanner.reading_at(source := Source.at(str(tar))) as read:
        return group_samples(scanner.scan(read, source.size))


def _members(tar: Path) -> list[tarfile.TarInfo]:
    with tarfile.open(tar) as archive:
        return archive.getmembers()


def scan(bench: Bench) -> None:
    tars = bench.files("tars")
    members = sum(len(_scanned(tar)[0]["members"]) for tar in tars)
    ours, theirs = alternating(
        lambda: [_scanned(tar) and None for tar in tars], lambda: [_members(tar) and None for tar in tars], rounds=3
    )
    wids = statistics.median(float(quietly(bench.peer("wids", *tars))) for _ in range(3))
    report("scanning against tarfile", theirs / ours, "times", f"{members / ours:,.0f} members/s", least=10)
    report("scanning against wids", wids / ours, "times", least=1)


def decode(bench: Bench) -> None:
    from shardmill.loaders import TarImages

    def resized(image: Image.Image) -> Image.Image:
        return image.resize((224, 224), Image.Resampling.BICUBIC)

    def plain() -> None:
        for row in rows:
            with open(tar, "rb") as file:
                file.seek(jpegs[row].offset_data)
                resized(Image.open(io.BytesIO(file.read(jpegs[row].size))).convert("RGB"))

    tar = bench.files("tars")[0]
    images = TarImages(shardmill.index(tar, out=bench.scratch / "index", **HERE).path, resized, decode_size=224)
    jpegs, rows = (
        [m for m in _members(tar) if m.name.endswith(".jpg")],
        random.Random(0).choices(range(len(images)), k=500),
    )
    ours, theirs = alternating(lambda: [images[row] and None for row in rows], plain)
    report("images to 224 px against Pillow", theirs / ours, "times", f"{len(rows) / ours:,.0f} images/s", least=2)


def _keys(tar: int) -> list[bytes]:
    return [b"%09d" % number for number in range(tar * _SAMPLES_EACH, (tar + 1) * _SAMPLES_EACH)]


def _merged(scratch: Path) -> tuple[float, float]:
    """Every tar is a link to one real tar, indexed under keys of its own."""
    Image.new("RGB", (8, 8)).save(jpeg := io.BytesIO(), "JPEG")
    with tarfile.open(first := scratch / "one.tar", "w") as archive:
        for name in (f"{number}.{field}" for number in range(_SAMPLES_EACH) for field in ("jpg", "txt", "json")):
            (member := tarfile.TarInfo(name)).size = jpeg.tell()
            archive.addfile(member, io.BytesIO(jpeg.getvalue()))
    columns, fields = _scanned(first)
    build = Build(Folder(str(scratch / "index")), InlineRunner(), Mode())
    with build.running():
        build.begin(Request(title="index", kind="tars", identity="synthetic"))
        merge = Merge(build, SAMPLES, ["train"])
        for tar in range(_TARS):
            os.link(first, path := scratch / f"{tar}.tar")
            columns["keys"], columns["key_ends"] = pack_bytes(keys := _keys(tar))
            shards = write_shards(build.folder, SAMPLES, columns | {"key_hash": hash_keys(keys)})
            ledger = Ledger(3 * _SAMPLES_EACH, 3 * _SAMPLES_EACH)
            merge.add([Source.at(str(path))], Receipt({"train": shards}, ledger, [Tally(1, "", _SAMPLES_EACH)]))
        taken = seconds(lambda: finish_index(build, merge, {name: count * _TARS for name, count in fields.items()}))
    return taken, peak_megabytes()


def _joined(scratch: Path) -> tuple[float, float]:
    (folder := scratch / "bank").mkdir()
    for part in range(_TARS // 32):
        keys = [key for tar in range(32 * part, 32 * part + 32) for key in _keys(tar)][::-1]
        np.savez(folder / f"{part}.npz", keys=keys, emb=np.ones((len(keys), 16), "f2"))
    return seconds(lambda: shardmill.bank(scratch / "index", folder, name="b", **HERE)), peak_megabytes()


def _private_megabytes(items: list[Any]) -> float:
    memory = psutil.Process().memory_info()
    return (memory.rss - memory.shared) / 1e6


def _served(index: Path) -> tuple[float, float]:
    from shardmill.loaders import ResumableLoader, TarImages, TarSamples

    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    start = time.perf_counter()
    images, samples = TarImages(index, banks=["b"]), TarSamples(index)
    images.targets["b"][images[-1][1]], samples["011000000"]
    opening = time.perf_counter() - start
    loader = iter(
        ResumableLoader(images, 256, num_workers=2, collate_fn=_private_megabytes, multiprocessing_context="spawn")
    )
    after_many = [next(loader) for _ in range(200)][-1]
    idle = next(
        iter(
            ResumableLoader(range(1), 1, num_workers=1, collate_fn=_private_megabytes, multiprocessing_context="spawn")
        )
    )
    return opening, after_many - idle


def large_index(bench: Bench) -> None:
    taken, peak = in_child(_merged, bench.scratch)
    report("12 million samples: peak memory of the merge", peak, "MB", f"{taken:.0f} s", most=2000)
    taken, peak = in_child(_joined, bench.scratch)
    report("  peak memory of attaching a bank", peak, "MB", f"{taken:.0f} s in one process")
    opening, private = in_child(_served, bench.scratch / "index")
    report("  opening, with the bank, under ulimit -n 64", opening, "s", most=1)
    report("  a worker's private memory above an idle one's", private, "MB", "after 25,600 images", most=100)
