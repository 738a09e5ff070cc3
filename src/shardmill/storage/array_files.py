"""Where a dataset's arrays lie. Each array is named by its SHA-256, in the subfolder named by the first two digits.

Fifteen trillion tokens make over a million files, which is too many for one folder. Version 1 had no subfolders, and
its files stay where they are. Such files are called *flat*.
"""

import re

from shardmill.storage.folder import Folder

ARRAYS = "arrays"
SUBFOLDERS = [f"{ARRAYS}/{number:02x}" for number in range(256)]
_ARRAY = re.compile(rf"{ARRAYS}/(?:[0-9a-f]{{2}}/)?([0-9a-f]{{64}})\.npy")


def array_name(sha256: str, flat: bool = False) -> str:
    return f"{ARRAYS}/{sha256}.npy" if flat else f"{ARRAYS}/{sha256[:2]}/{sha256}.npy"


def hash_in(name: str) -> str | None:
    """The SHA-256 in an array file's name, or None if the name is not that of an array."""
    found = _ARRAY.fullmatch(name)
    return found[1] if found else None


def stored_arrays(folder: Folder) -> dict[str, int]:
    """The size of each file under a dataset's `arrays`, by its name in the dataset's folder."""
    return folder.sizes(ARRAYS, with_subfolders=True)
