"""Where a dataset's arrays lie. Each array is named by its SHA-256, in the subfolder named by the first two digits.

Fifteen trillion tokens make over a million files, which is too many for one folder. Version 1 had no subfolders, and
its files stay where they are. Such files are called *flat*.
"""

import re
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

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


class StoredArrays(Mapping[str, int]):
    """A listing of a dataset's arrays: the size of each, by its name in the dataset's folder.

    A dict would take 160 bytes for each of a million files. This keeps the hashes in binary and sorted, in 41 bytes.
    """

    def __init__(self, folder: Folder) -> None:
        listed = ((key, size) for name, size in folder.walk(ARRAYS) if (key := _key_of(name)))
        entries = np.fromiter(listed, [("key", "S33"), ("size", np.int64)])
        order = entries["key"].argsort()
        self._keys, self._sizes = entries["key"][order], entries["size"][order]

    def __len__(self) -> int:
        return len(self._keys)

    def __iter__(self) -> Iterator[str]:
        return map(_name_of, self._keys)

    def __getitem__(self, name: str) -> int:
        if (place := self._place_of(name)) is None:
            raise KeyError(name)
        return int(self._sizes[place])

    def other_than(self, names: Iterable[str]) -> Iterator[str]:
        """The names of the arrays that are not among these."""
        is_other = np.ones(len(self), bool)
        for place in map(self._place_of, names):
            if place is not None:
                is_other[place] = False
        return map(_name_of, self._keys[is_other])

    def _place_of(self, name: str) -> int | None:
        place = int(self._keys.searchsorted(key := _key_of(name)))
        return place if place < len(self._keys) and self._keys[place] == key else None


def _key_of(name: str) -> bytes:
    """An array's hash in binary, with a last byte that tells whether the file is flat. Empty for any other name."""
    sha256, is_flat = hash_in(name), name.count("/") == 1
    if sha256 is None or name != array_name(sha256, is_flat):
        return b""
    return bytes.fromhex(sha256) + (b"f" if is_flat else b"n")


def _name_of(key: bytes) -> str:
    return array_name(key[:-1].hex(), flat=key.endswith(b"f"))
