"""Qualified keys, which say where their sample lies, as `laion::000012` or `laion/00000.tar::000012`.

A qualifier is the end of a tar's path, or of its folder's, as the tar was indexed. It tells apart the samples of
downloads that were each numbered from 0.
"""

import os
from collections.abc import Iterator

import numpy as np

from shardmill.base.arrays import Array

SEPARATOR = "::"


def _endings_of(path: str) -> Iterator[str]:
    """The endings of a path, shortest first: `a/b/c` gives `c`, `b/c` and `a/b/c`."""
    parts = path.split("/")
    return filter(None, ("/".join(parts[-count:]) for count in range(1, len(parts) + 1)))


class Qualifiers:
    """All the qualifiers of an index, and the tars that each names. `tars` has the URL of each shard's tar."""

    def __init__(self, tars: list[str]) -> None:
        self.tars = tars
        self._shards: dict[str, list[int]] = {}
        for shard, tar in enumerate(tars):
            for qualifier in {*_endings_of(tar), *_endings_of(os.path.dirname(tar))}:
                self._shards.setdefault(qualifier, []).append(shard)

    def split(self, key: str) -> tuple[str, str]:
        """Split a key into its qualifier and the sample's own key. A prefix that names no tar is no qualifier."""
        qualifier, separator, rest = key.partition(SEPARATOR)
        return (qualifier, rest) if separator and qualifier in self._shards else ("", key)

    def shards(self, qualifier: str) -> Array:
        """The numbers of the tars that a qualifier names."""
        return np.array(self._shards[qualifier])

    def telling_apart(self, shard: int, others: list[int]) -> str | None:
        """The shortest qualifier that names this shard's tar and none of the others. A folder's is preferred."""
        tar = self.tars[shard]
        candidates = *_endings_of(os.path.dirname(tar)), *_endings_of(tar)
        return next((each for each in candidates if set(others).isdisjoint(self._shards[each])), None)
