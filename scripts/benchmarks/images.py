"""Scanning tars, decoding images, and feeding a model."""

import io
import random
import statistics
import tarfile
import time
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from PIL import Image

import shardmill
from benchmarks.measure import CORES, HERE, Bench, alternating, quietly, report, seconds
from shardmill.jobs.embed.encoder import Encoder
from shardmill.jobs.index.grouping import group_samples
from shardmill.jobs.inputs import tar_scanner as scanner
from shardmill.storage.files import Source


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
    import torch

    from shardmill.loaders import TarImages

    def resized(image: Image.Image) -> Image.Image:
        return image.resize((224, 224), Image.Resampling.BICUBIC)

    def plain() -> None:
        for row in rows:
            with open(tar, "rb") as file:
                file.seek(jpegs[row].offset_data)
                resized(Image.open(io.BytesIO(file.read(jpegs[row].size))).convert("RGB"))

    torch.set_num_threads(1)
    tar = bench.files("tars")[0]
    index = shardmill.index(tar, out=bench.scratch / "index", **HERE).path
    sized, drafted = TarImages(index, size=224, crop=False), TarImages(index, resized, decode_size=224)
    jpegs = [member for member in _members(tar) if member.name.endswith(".jpg")]
    rows = random.Random(0).choices(range(len(sized)), k=500)
    ours, with_draft, theirs = alternating(
        lambda: [sized[row] and None for row in rows], lambda: [drafted[row] and None for row in rows], plain, rounds=9
    )
    torch.set_num_threads(CORES)
    report("images to 224 px against Pillow", theirs / ours, "times", f"{len(rows) / ours:,.0f} images/s", least=4)
    report("  with decode_size and Pillow's resize", theirs / with_draft, "times", least=2)
    levels = max(np.abs(np.asarray(sized[row][0], int) - np.asarray(drafted[row][0])).max() for row in rows)
    report("  the largest difference between those two", levels, "levels", most=3)


def embed(bench: Bench) -> None:
    """The model sleeps, as the CPU would beside a GPU. It takes as long as one core needs to prepare its batch."""
    import transformers

    config = transformers.ViTConfig(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
    transformers.logging.disable_progress_bar()
    transformers.ViTModel(config).save_pretrained(model := bench.scratch / "model")
    transformers.CLIPImageProcessorPil().save_pretrained(model)
    summary = shardmill.index(bench.files("tars")[:2], out=bench.scratch / "index", **HERE)
    count = summary.splits["train"]["rows"]

    def embedding_seconds(each: float, decoders: int) -> float:
        with mock.patch.object(Encoder, "_run", partial(_sleeping_model, each)):
            job = partial(shardmill.embed, summary.path, model=model, name="e", overwrite=True, **HERE)
            return seconds(partial(job, decoders=decoders))

    embedding_seconds(0, CORES)
    on_one, on_all = embedding_seconds(0, 1), embedding_seconds(0, CORES)
    overlapped = embedding_seconds(on_one / count, CORES)
    detail = f"{count / overlapped:,.0f} images/s; in series it would be 50%"
    report("embed against a sleeping model alone", 100 * on_one / overlapped, "%", detail, least=80)
    report(
        f"  preparing images on {CORES} threads against 1", on_one / on_all, "times", f"{count / on_all:,.0f} images/s"
    )


def _sleeping_model(seconds_each: float, batch: list[Any]) -> Any:
    import torch

    np.concatenate([inputs["pixel_values"] for inputs in batch])
    time.sleep(seconds_each * len(batch))
    return torch.ones(len(batch), 8)
