"""Keys that say where their sample lies, as `laion::000012` or `laion/00000.tar::000012`.

A qualifier is the end of a tar's path, or of its folder's, as the tar was indexed. It tells apart the samples of
downloads that were each numbered from 0.
"""

import os
from collections.abc import Iterable, Iterator
from itertools import takewhile
from operator import eq

import numpy as np

from shardmill.formats.arrays import Array
from shardmill.formats.errors import DataError

SEPARATOR = "::"


def _endings_of(path: str) -> Iterator[str]:
    """From the shortest."""
    parts = path.split("/")
    return filter(None, ("/".join(parts[-count:]) for count in range(1, len(parts) + 1)))


class Qualifiers:
    def __init__(self, tars: list[str]) -> None:
        """`tars` has each shard's URL."""
        self._tars, self._shards = tars, dict[str, list[int]]()
        for shard, tar in enumerate(tars):
            for qualifier in {*_endings_of(tar), *_endings_of(os.path.dirname(tar))}:
                self._shards.setdefault(qualifier, []).append(shard)

    def split(self, key: str) -> tuple[str, str]:
        """The qualifier, which is empty if the key has none, and the sample's own key."""
        qualifier, separator, rest = key.partition(SEPARATOR)
        return (qualifier, rest) if separator and qualifier in self._shards else ("", key)

    def shards(self, qualifier: str) -> Array:
        return np.array(self._shards[qualifier])

    def telling_apart(self, shard: int, others: list[int]) -> str | None:
        """The shortest that covers this shard's tar and none of the others: by its folder, if that will do."""
        tar = self._tars[shard]
        candidates = *_endings_of(os.path.dirname(tar)), *_endings_of(tar)
        return next((each for each in candidates if set(others).isdisjoint(self._shards[each])), None)

    def of_the_nearest_folders(self, files: Iterable[str], places: list[str]) -> list[str]:
        """For files beside their tars, or in a folder beside that of their tars. `places` has where each tar is now."""
        shard_in = {os.path.dirname(place): shard for shard, place in enumerate(places)}
        directories = list(map(os.path.dirname, files))
        found = {each: self._of_its_folder(shard_in[_nearest(each, list(shard_in))]) for each in set(directories)}
        return [found[directory] for directory in directories]

    def _of_its_folder(self, shard: int) -> str:
        folder = os.path.dirname(self._tars[shard])
        return next(each for each in _endings_of(folder) if self._shards[each] == self._shards[folder])


def _nearest(directory: str, folders: list[str]) -> str:
    """The one that shares the longest path with it, and of those the one that it lies in."""

    def nearness(folder: str) -> tuple[int, bool]:
        shared = list(takewhile(bool, map(eq, folder.split("/"), directory.split("/"))))
        return len(shared), len(shared) == len(folder.split("/"))

    nearest, *others = sorted(folders, key=nearness, reverse=True)
    if others and nearness(others[0]) == nearness(nearest):
        raise DataError(
            f"--by-folder cannot tell which tars the files in {directory} are for: they lie as near to {nearest} as to "
            f"{others[0]}. Move them into the folder of their tars, or write their keys as FOLDER{SEPARATOR}KEY."
        )
    return nearest
