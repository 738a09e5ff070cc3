"""Finding a bank's feature files, and the files that hold their keys.

The files' order is the order of the bank's rows, so a file that is missing from a numbered series is an error.
"""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from shardmill.base.errors import DataError, listing
from shardmill.jobs.inputs.listing import Listing, natural_key
from shardmill.storage.files import Source, locate
from shardmill.storage.folder import Folder
from shardmill.storage.location import Location

# The endings of a file of keys, in place of the extension of the array file that it lies beside.
KEY_FILES = (".parquet", ".keys.txt", "_keys.txt", ".txt", ".keys.npy", "_keys.npy")
# The kinds of feature file. Only the first kind that a folder has is read, since a later one may hold its keys.
_IN_A_FOLDER = (r"features_.*\.pt", r"(?!.*[._]keys\.npy$|jpg_offset_index).*\.np[yz]", r".*\.parquet")
_PATTERN_OR_FILE = re.compile(r"[*?\[{]|\.(pt|np[yz]|parquet)$")
_NUMBERED = re.compile(r"(?P<stem>.*/(?:.*[_.-])?)(?P<number>[0-9]+)\.\w+")
# clip-retrieval writes img_emb/img_emb_0.npy and text_emb/text_emb_0.npy, with keys in metadata/metadata_0.parquet.
CLIP_RETRIEVAL = re.compile(r"(?P<folder>.*)/(img|text)_emb/\2_emb_(?P<number>[0-9]+)\.npy")


@dataclass(frozen=True)
class FeatureFile:
    """A file of vectors, which is one unit of the conversion."""

    source: Source
    keys: Source | None  # a file beside it that may hold its keys

    @property
    def size(self) -> int:
        return self.source.size

    def __str__(self) -> str:
        return self.source.url


def find_feature_files(locations: Sequence[Location], expected: int | None) -> list[FeatureFile]:
    """The feature files that some files, folders and patterns name, in the natural order of their names."""
    found = Listing(lambda url: url.endswith((".pt", ".npy", ".npz", ".parquet")))
    whole_folder = False
    for location in locations:
        folder = Folder(locate(location))
        names = [] if _PATTERN_OR_FILE.search(folder.url) else _names_in(folder)
        chosen = _of_the_first_kind(names)
        if names and not chosen:
            raise DataError(f"{folder.url} has no features_*.pt, .npz, .npy or .parquet file, only {listing(names)}.")
        whole_folder |= bool(chosen)
        inside = [folder / name for name in chosen if not name.startswith(".")]
        for url in inside or [folder.url]:
            found.add(url)
    sources = sorted(found.result(), key=lambda source: natural_key(source.url))
    if expected is not None and len(sources) != expected:
        raise DataError(
            f"--expect-files is {expected:,}, and there are {len(sources):,}: {listing([s.url for s in sources], 4)}."
        )
    _refuse_gaps([source.url for source in sources], from_zero=whole_folder)
    return [FeatureFile(source, _keys_beside(source.url)) for source in sources]


def _names_in(folder: Folder) -> list[str]:
    """The names of a folder's files or, if none is a feature file, of those in clip-retrieval's subfolder."""
    names = list(folder.sizes())
    if _of_the_first_kind(names):
        return names
    return list(folder.sizes("img_emb")) or names


def _of_the_first_kind(names: list[str]) -> list[str]:
    for kind in _IN_A_FOLDER:
        if chosen := [name for name in names if re.fullmatch(kind, name)]:
            return chosen
    return []


def _refuse_gaps(urls: list[str], from_zero: bool) -> None:
    """Raise if a number is missing among the files' names, since that would shift every later row of the bank."""
    numbered = [found for url in urls if (found := _NUMBERED.fullmatch(url))]
    if from_zero and numbered and numbered[0]["stem"].endswith("/features_") and int(numbered[0]["number"]):
        raise DataError(
            f"The first file is {numbered[0].string}: number 0 is missing. If that is right, name the files themselves."
        )
    if len(numbered) < len(urls):
        return
    for file, following in pairwise(numbered):
        expected = int(file["number"]) + 1
        if file["stem"] == following["stem"] and int(following["number"]) > expected:
            raise DataError(
                f"There is a gap in the file numbers: {expected} is missing between {file.string} and "
                f"{following.string}."
            )


def _keys_beside(url: str) -> Source | None:
    """The first file that exists of those that could hold the keys of a `.npy` or `.npz` file."""
    if not url.endswith((".npy", ".npz")):
        return None
    stem, _, _ = url.rpartition(".")
    places = [stem + ending for ending in KEY_FILES]
    if part := CLIP_RETRIEVAL.fullmatch(url):
        places.append(f"{part['folder']}/metadata/metadata_{part['number']}.parquet")
    for place in places:
        with contextlib.suppress(DataError):
            return Source.at(place)
    return None
