"""Datasets of every kind as they are after each of three appends. Each version is a copy, and so an oracle."""

import json
import random
import shutil

import numpy as np
import torch

import shardmill
from tests.helpers import HERE, make_texts, picture, write_bank, write_rows, write_tar

VERSIONS = 3
SHAPES = [(48, 40), (24, 48), (64, 24)]


def build_versions(root, tokenizer):
    """Later rows are longer, have more repeats, and fill gaps among the images."""
    live, rng, first = root / "live", random.Random(0), 0
    for version, count in enumerate((23, 14, 9)):
        numbers, first = range(first, first + count), first + count
        texts = make_texts(count, rng, most=8 * (version + 1) ** 2)
        rows = [
            {"text": f"{n}: {text}", "prompt": f"{n}?", "completion": text, "n": n, "length": len(text)}
            for n, text in zip(numbers, texts, strict=True)
        ]
        source, options = write_rows(root / f"{version}.jsonl", rows), {"append": True, "val_ratio": 0, **HERE}
        shardmill.tokenize(source, tokenizer=tokenizer, keep="n", out=live / "tokens", **options)
        shardmill.sft(source, tokenizer=tokenizer, max_length=400, out=live / "sft", **options)
        shardmill.records(source, out=live / "records", append=True, **HERE)
        shardmill.select(live / "tokens", name="even", where="n % 2 = 0", **HERE)
        shardmill.select(live / "tokens", name="repeated", repeats="n % 3 + n // 30 * 2", **HERE)
        shardmill.select(live / "tokens", name="repeated later", repeats="1 + n // 23", **HERE)
        _add_images(root, live / "index", version, numbers)
        shutil.copytree(live, root / str(version))
    return [root / str(version) for version in range(VERSIONS)]


def _add_images(root, index, version, numbers):
    members = [(f"{n:03d}.jpg", picture(n % 25, size=SHAPES[n % 3])) for n in numbers]
    members += [(f"{n:03d}.txt", b"%d" % n) for n in numbers if n < 23 or n % 4]
    shardmill.index(write_tar(root / f"{version}.tar", sorted(members)), out=index, append=True, **HERE)
    shardmill.annotate(index, images=True, **HERE)
    shardmill.select(index, name="wide twice", repeats="1 + (width > height)::int", **HERE)
    write_bank(root / f"in step/features_{version}.pt", numbers[::-1])
    if not version:
        write_bank(root / "ahead/features_0.pt", random.Random(0).sample(range(46), 46))
    write_bank(root / f"behind/features_{version}.pt", range(version, 23, VERSIONS))
    for name in ("in step", "ahead", "behind"):
        shardmill.bank(index, root / name, name=name, **HERE)


def plain(batch):
    """A batch as lists and numbers, which can be compared."""
    if isinstance(batch, dict):
        return {name: plain(value) for name, value in batch.items()}
    if isinstance(batch, list | tuple):
        return list(map(plain, batch))
    return batch.tolist() if isinstance(batch, np.ndarray | torch.Tensor) else batch


def through_json(state):
    return json.loads(json.dumps(state))
