"""Keys that say where their sample lies, as `laion::000012` or `laion/00000.tar::000012`.

A qualifier is the end of a tar's path, or of its folder's, as the tar was indexed. It tells apart the samples of
downloads that were each numbered from 0.
"""

import os
from collections.abc import Iterator

import numpy as np

from shardmill.base.arrays import Array

SEPARATOR = "::"


def _endings_of(path: str) -> Iterator[str]:
    """From the shortest."""
    parts = path.split("/")
    return filter(None, ("/".join(parts[-count:]) for count in range(1, len(parts) + 1)))


class Qualifiers:
    def __init__(self, tars: list[str]) -> None:
        """`tars` has each shard's URL."""
        self.tars = tars
        self._shards: dict[str, list[int]] = {}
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
        tar = self.tars[shard]
        candidates = *_endings_of(os.path.dirname(tar)), *_endings_of(tar)
        return next((each for each in candidates if set(others).isdisjoint(self._shards[each])), None)
