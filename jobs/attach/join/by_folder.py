"""`--by-folder`: pairing each file of plain keys with the one folder of tars that it is for.

Downloads are each numbered from 0, so an index of several has the same keys in several folders. The files that belong
to a download lie in its folder of tars, below it or beside it. That folder then qualifies all the keys of those files.
"""

from collections.abc import Collection
from itertools import islice
from os.path import dirname

from shardmill.base.errors import DataError
from shardmill.formats.tars.index import TarIndex
from shardmill.formats.tars.qualifiers import SEPARATOR
from shardmill.jobs.frame.build import Build
from shardmill.storage.folder import Folder

BY_FOLDER = "If each file lies with the tars that it is for, pass --by-folder."
_LISTED_PAIRS = 5


def qualifiers_by_folder(build: Build, index: TarIndex, files: list[str]) -> list[str]:
    """Each file's qualifier: the whole path of its folder of tars as indexed, which no later append can share."""
    as_indexed = {dirname(index.tar(shard).url): dirname(tar) for shard, tar in enumerate(index.qualifiers.tars)}
    paired = {each: _folder_of_tars_for(each, as_indexed.keys()) for each in dict.fromkeys(map(dirname, files))}
    for directory, folder in islice(paired.items(), _LISTED_PAIRS):
        build.outcome.remarks.append(f"The files in {directory} are for the tars in {folder}.")
    if len(paired) > _LISTED_PAIRS:
        build.outcome.remarks.append(f"{len(paired) - _LISTED_PAIRS:,} more folders are paired likewise.")
    return [as_indexed[paired[dirname(file)]] for file in files]


def _folder_of_tars_for(directory: str, folders: Collection[str]) -> str:
    """Walk up from a directory of files until it is one of the `folders` of tars, or holds exactly one of them."""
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
