"""Scanning tars and decoding images."""

import io
import random
import statistics
import tarfile
from pathlib import Path
from typing import Any

from PIL import Image

import shardmill
from benchmarks.measure import HERE, Bench, alternating, quietly, report
from shardmill.formats.storage import Source
from shardmill.jobs.tars import scanner
from shardmill.jobs.tars.grouping import group_samples


def scanned(tar: Path) -> tuple[dict[str, Any], dict[str, int]]:
    with scanner.reading_at(source := Source.at(str(tar))) as read:
        return group_samples(scanner.scan(read, source.size))


def _members(tar: Path) -> list[tarfile.TarInfo]:
    with tarfile.open(tar) as archive:
        return archive.getmembers()


def scan(bench: Bench) -> None:
    tars = bench.files("tars")
    members = sum(len(scanned(tar)[0]["members"]) for tar in tars)
    ours, theirs = alternating(
        lambda: [scanned(tar) and None for tar in tars], lambda: [_members(tar) and None for tar in tars], rounds=3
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
