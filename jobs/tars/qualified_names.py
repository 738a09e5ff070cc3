"""Qualified keys in a join by hashes.

A file's `laion::7` is hashed as `7`, and mixed with the hash of `laion`. The stage that reads the files reports which
qualifiers it has met. The samples then go into the join under those that cover their tars.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from shardmill.formats.arrays import Array
from shardmill.formats.qualifiers import SEPARATOR
from shardmill.formats.tars import TarIndex, encode_name, hash_keys
from shardmill.jobs.frame.stage import Receipt

QUALIFIERS = "qualifiers"  # among a receipt's facts
SEPARATOR_BYTES = SEPARATOR.encode()
BY_FOLDER = "If each file lies with the tars that it is for, pass --by-folder."


def split_keys(index: TarIndex, keys: Iterable[bytes]) -> tuple[list[str], list[bytes]]:
    parts = [index.split_key(key.decode(errors="surrogateescape")) for key in keys]
    return [qualifier for qualifier, _ in parts], [encode_name(key) for _, key in parts]


def qualified(hashes: Array, qualifiers: Sequence[str]) -> Array:
    """With one qualifier for all, or one for each. An empty one changes nothing."""
    if not any(qualifiers):
        return hashes
    marks = hash_keys(encode_name(qualifier + SEPARATOR) for qualifier in qualifiers).view(np.uint64).reshape(-1, 2)
    is_given = np.array(list(map(bool, qualifiers)), np.uint64)[:, None]
    mixed = np.ascontiguousarray(hashes).view(np.uint64).reshape(-1, 2) ^ marks * is_given
    return np.asarray(mixed.view(hashes.dtype).ravel())


def qualifiers_among(receipts: Iterable[Receipt]) -> list[str]:
    return sorted({qualifier for receipt in receipts for qualifier in receipt.facts[QUALIFIERS]} - {""})


def qualified_copies(index: TarIndex, records: Array, qualifiers: list[str]) -> Iterator[Array]:
    """Of records that have a `name` and a `sample`."""
    shards = index.shards_of(records["sample"])
    present = set(np.unique(shards).tolist())
    for qualifier in qualifiers:
        if not present.isdisjoint((covered := index.qualifiers.shards(qualifier)).tolist()):
            copies = records[np.isin(shards, covered)]
            copies["name"] = qualified(copies["name"], [qualifier])
            yield copies


def qualifiers_by_folder(index: TarIndex, files: Iterable[str]) -> list[str]:
    """For `--by-folder`: each file's."""
    places = [index.tar(shard).url for shard in range(len(index.table.shards))]
    return index.qualifiers.of_the_nearest_folders(files, places)
