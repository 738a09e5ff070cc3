"""Qualified keys in a join by hashes.

A file's `laion::7` is hashed as `7`, and mixed with the hash of `laion`. The stage that reads the files reports which
qualifiers it has met. The samples then go into the join under those that cover their tars.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice
from os.path import dirname

import numpy as np

from shardmill.base.arrays import Array
from shardmill.base.errors import DataError
from shardmill.formats.tars.index import TarIndex, encode_name, hash_keys
from shardmill.formats.tars.qualifiers import SEPARATOR
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.stage import Receipt
from shardmill.storage.folder import Folder

QUALIFIERS = "qualifiers"  # among a receipt's facts
SEPARATOR_BYTES = SEPARATOR.encode()
_LISTED_PAIRS = 5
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
    mixed = np.ascontiguousarray(hashes).view(np.uint64).reshape(-1, 2) ^ (marks * is_given)
    return np.asarray(mixed.view(hashes.dtype).ravel())


def qualifiers_among(receipts: Iterable[Receipt]) -> list[str]:
    return sorted({qualifier for receipt in receipts for qualifier in receipt.facts[QUALIFIERS]} - {""})


def qualified_copies(index: TarIndex, records: Array, qualifiers: list[str]) -> Iterator[Array]:
    """Of records that have a `name` and a `sample`."""
    shards = index.shards_of(records["sample"])
    present = set(np.unique(shards).tolist())
    for qualifier in qualifiers:
        covered = index.qualifiers.shards(qualifier)
        if not present.isdisjoint(covered.tolist()):
            copies = records[np.isin(shards, covered)]
            copies["name"] = qualified(copies["name"], [qualifier])
            yield copies


def qualifiers_by_folder(build: Build, index: TarIndex, files: list[str]) -> list[str]:
    """For `--by-folder`: each file's. It is the whole path as indexed, since no later append can come to share that."""
    as_indexed = {dirname(index.tar(shard).url): dirname(tar) for shard, tar in enumerate(index.qualifiers.tars)}
    paired = {each: _folder_of_tars_for(each, as_indexed.keys()) for each in dict.fromkeys(map(dirname, files))}
    for directory, folder in islice(paired.items(), _LISTED_PAIRS):
        build.outcome.remarks.append(f"The files in {directory} are for the tars in {folder}.")
    if len(paired) > _LISTED_PAIRS:
        build.outcome.remarks.append(f"{len(paired) - _LISTED_PAIRS:,} more folders are paired likewise.")
    return [as_indexed[paired[dirname(file)]] for file in files]


def _folder_of_tars_for(directory: str, folders: Collection[str]) -> str:
    """Walks up from the files until it stands in a folder of indexed tars, or just above one."""
    place, problem = directory, "no indexed tars lie above or beside them"
    while place != "/" and not place.endswith(":"):  # the top of a disk, or of a URL
        if place in folders:
            return place
        inside = [folder for folder in folders if dirname(folder) == place]
        if len(inside) == 1:
            return inside[0]
        if inside:
            problem = f"they lie as near to {inside[0]} as to {inside[1]}"
            break
        if any(name.lower().endswith(".tar") for name in Folder(place).sizes()):
            problem = f"{place} has tars of its own, which are not in the index"
            break
        place = dirname(place)
    raise DataError(
        f"--by-folder cannot tell which tars the files in {directory} are for: {problem}. Move them into the folder of "
        f"their tars, or write their keys as FOLDER{SEPARATOR}KEY."
    )
