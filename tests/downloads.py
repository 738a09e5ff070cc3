"""Images, and folders as img2dataset writes them."""

import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from tests.helpers import picture, write_tar


def photo(size, seed=0):
    """Smooth like a photograph, and without any symmetry."""
    coarse = np.random.default_rng(seed).integers(256, size=(7, 9, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def encoded(image, format="JPEG", orientation=None, **options):
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def write_download(folder, numbers, shard=0, failed=(), size=lambda number: (48, 40)):
    """Keys count from 0 in each folder. A sample's pixels, caption and similarity all tell its number."""
    members, rows = [], []
    for place, number in enumerate(numbers):
        key, has_come = f"{shard:05d}{place:04d}", number not in failed
        rows.append({"key": key, "similarity": number / 100, "status": "success" if has_come else "failed_to_download"})
        if has_come:
            members += [
                (f"{key}.jpg", picture(number, size=size(number))),
                (f"{key}.json", json.dumps(rows[-1]).encode()),
            ]
            members += [(f"{key}.txt", f"n° {number}".encode())]
    tar = write_tar(folder / f"{shard:05d}.tar", members)
    pq.write_table(pa.Table.from_pylist(rows), tar.with_suffix(".parquet"))
    (folder / f"{shard:05d}_stats.json").write_text(json.dumps({"count": len(rows)}))
    return tar


def write_vectors(path, keys, numbers):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez(path, keys=list(keys), emb=np.float32(numbers)[:, None])
    return path
