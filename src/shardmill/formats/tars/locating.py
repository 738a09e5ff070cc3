"""Finding the tars of an index, which may have moved since they were indexed.

An index records each tar's URL and, if both were on a disk, its path relative to the index. So the two can be moved
or uploaded together. If the tars have moved alone, the user gives their new folder as `root`.
"""

import os
import re

from shardmill.formats.dataset.provenance import SourceEntry
from shardmill.storage.files import is_local, kind_of
from shardmill.storage.folder import Folder


def url_beside_index(entry: SourceEntry, index: Folder) -> str:
    """A tar's URL by its recorded path from the index's folder, or else the URL at which it was indexed."""
    if not entry.relative:
        return entry.url
    if index.is_local:
        beside = os.path.normpath(index / entry.relative)
        return beside if os.path.exists(beside) else entry.url
    if is_local(entry.url) and os.path.exists(entry.url):  # quicker than a copy beside a remote index
        return entry.url
    store, path = re.fullmatch("(.*?://[^/]*)/?(.*)", index.url).groups()  # type: ignore[union-attr]
    beside = os.path.normpath(os.path.join(path, entry.relative))
    return entry.url if beside.startswith("../") else f"{store}/{beside}"


def url_under_root(entry: SourceEntry, root: str, known_depths: dict[str, int]) -> str:
    """A tar's URL under `root`: the longest ending of its old path that exists there, or else just its name.

    Each look at a remote root is a request, so one tar answers for all that lay in its folder. The caller keeps those
    answers in `known_depths`.
    """
    parts, old_folder = entry.url.split("/"), os.path.dirname(entry.url)
    candidates = [f"{root}/{'/'.join(parts[depth:])}" for depth in range(1, len(parts))]
    if is_local(root):
        return next(filter(os.path.exists, candidates), candidates[-1])
    if old_folder not in known_depths:
        found = (depth for depth, url in enumerate(candidates[:-1]) if kind_of(url) == "file")
        known_depths[old_folder] = next(found, -1)
    return candidates[known_depths[old_folder]]
