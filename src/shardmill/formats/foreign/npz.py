"""`npz`: one `.npz` file that says where each JPEG lies in its tar.

`shards` has the tars' sorted base names. `keys`, `shard_idx`, `off` and `size` have an entry for each JPEG.
"""

import os
import zipfile
from collections import Counter
from collections.abc import Iterable
from itertools import pairwise
from typing import BinaryIO

import numpy as np

from shardmill.base.arrays import Array
from shardmill.base.errors import DataError
from shardmill.formats.rows.splits import Split
from shardmill.formats.table import npy_header
from shardmill.formats.tars.index import FIELD, OFFSET, SIZE, TarIndex, decode_name

NAME = "jpg_offset_index.npz"


def count_without_a_jpeg(index: TarIndex, split: Split) -> int:
    """How many samples of a split the file leaves out."""
    jpegs = [id_ for id_, name in index.field_names.items() if f".{name}".endswith(".jpg")]
    count = 0
    for start, stop in pairwise(index.members.ends.offset_list):
        owners, _, members = index.members_in_range(start, stop)
        count += int(np.delete(split.repeats(start, stop), owners[np.isin(members[:, FIELD], jpegs)]).sum())
    return count


def write_offset_index(index: TarIndex, split: Split, file: BinaryIO) -> None:
    """Write the file for a split of an index, in one pass for each array and with one tar's entries in memory."""
    shards, first_rows = range(len(index.table.shards)), index.members.ends.offset_list
    names = [os.path.basename(index.tar(shard).url) for shard in shards]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise DataError(f"npz knows tars by their base names, and several are called {repeated[0]}.")
    # npz knows a JPEG by its whole name but the extension, so `a.seg.jpg` has the key `a` and the stem `.seg`.
    endings = {id_: f".{name}" for id_, name in index.field_names.items()}
    stems = {id_: ending.removesuffix(".jpg") for id_, ending in endings.items() if ending.endswith(".jpg")}
    if not stems:
        raise DataError(f"{index.dataset.folder.url} has no .jpg members, which are all that npz holds.")
    numbers = {name: number for number, name in enumerate(sorted(names))}

    def jpegs(shard: int) -> tuple[Array, Array]:
        """The entries of the split's JPEG members in one tar, and the sample of each, counted within that tar."""
        owners, _, members = index.members_in_range(first_rows[shard], first_rows[shard + 1])
        is_a_jpeg = np.isin(members[:, FIELD], list(stems))
        copies = split.repeats(first_rows[shard], first_rows[shard + 1])[owners] * is_a_jpeg
        return members.repeat(copies, axis=0), owners.repeat(copies)

    def keys(shard: int) -> list[str]:
        members, owners = jpegs(shard)
        values, offsets = index.keys.fetch(first_rows[shard], first_rows[shard + 1])
        data, bounds = values.tobytes(), offsets.tolist()
        found = (decode_name(data[bounds[row] : bounds[row + 1]]) for row in owners.tolist())
        return [key + stems[field] for key, field in zip(found, members[:, FIELD].tolist(), strict=True)]

    counts = [len(jpegs(shard)[0]) for shard in shards]
    total, longest = sum(counts), max(max(map(len, keys(shard)), default=1) for shard in shards)
    arrays: list[tuple[str, str, int, Iterable[object]]] = [
        ("shards", f"<U{max(map(len, names))}", len(names), [sorted(names)]),
        ("keys", f"<U{longest}", total, map(keys, shards)),
        ("shard_idx", "<i4", total, ([numbers[names[shard]]] * counts[shard] for shard in shards)),
        ("off", "<i8", total, (jpegs(shard)[0][:, OFFSET] for shard in shards)),
        ("size", "<i8", total, (jpegs(shard)[0][:, SIZE] for shard in shards)),
    ]
    with zipfile.ZipFile(file, "w") as archive:
        for name, dtype, count, blocks in arrays:
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                member.write(npy_header(np.dtype(dtype), count))
                for block in blocks:
                    member.write(np.asarray(block, dtype).tobytes())
