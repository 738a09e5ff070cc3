"""Decoding the members that are no images: text, classes, JSON and arrays, by their extensions as in WebDataset."""

import io
import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from shardmill.base.arrays import Array
from shardmill.base.errors import DataError
from shardmill.base.faults import raise_if_machine_fault

CAPTION_EXTENSIONS = ("txt", "text", "caption", "transcript")
_CLASS_EXTENSIONS = ("cls", "cls2", "index")
JSON_EXTENSIONS = ("json", "jsn")
TEXT_EXTENSIONS = (*CAPTION_EXTENSIONS, *_CLASS_EXTENSIONS, *JSON_EXTENSIONS)


class BadMember(DataError):
    """A member's bytes are not what its extension says."""


def _text(data: bytes) -> str:
    """Decode UTF-8, without a byte-order mark and with `\\n` for every line ending."""
    return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()


def _arrays(data: bytes) -> Any:
    """Load a `.npy` or `.npz` file, in this machine's byte order, which is the only one that PyTorch takes."""

    def native(array: Array) -> Array:
        return array.astype(array.dtype.newbyteorder("="), copy=False)

    loaded = np.load(io.BytesIO(data), allow_pickle=False)
    return native(loaded) if isinstance(loaded, np.ndarray) else {name: native(loaded[name]) for name in loaded}


_DECODERS: dict[str, tuple[str, Callable[[bytes], Any]]] = {
    **dict.fromkeys(CAPTION_EXTENSIONS, ("UTF-8 text", _text)),
    **dict.fromkeys(_CLASS_EXTENSIONS, ("integer", lambda data: int(_text(data)))),
    **dict.fromkeys(JSON_EXTENSIONS, ("JSON", json.loads)),
    "npy": ("array of plain values", _arrays),
    "npz": ("archive of arrays of plain values", _arrays),
}


def extension_of(field: str) -> str:
    """The last part of a field: `seg.png` gives `png`."""
    return field.rpartition(".")[2]


def decode_member(field: str, data: bytes) -> Any:
    """Decode a member by its extension, or raise `BadMember`. With an unknown extension it stays bytes."""
    if extension_of(field) not in _DECODERS:
        return data
    meaning, decode = _DECODERS[extension_of(field)]
    try:
        return decode(data)
    except Exception as error:  # each library has its own types
        raise_if_machine_fault(error)
        raise BadMember(f"its {field!r} is no {meaning}: {error!s:.200}") from None


def decode_members(found: Mapping[str, bytes], fields: Iterable[str]) -> dict[str, Any]:
    """Decode those fields of one sample, with None for a field that it lacks."""
    return {field: decode_member(field, found[field]) if field in found else None for field in fields}


def member_and_path(name: str, fields: list[str]) -> tuple[str, str] | None:
    """Split a name into the longest of `fields` that begins it and a path within that member. None if none does.

    `json.meta.uid` gives `json` and `meta.uid`, and `txt` gives `txt` and an empty path.
    """
    field = max((field for field in fields if f"{name}.".startswith(f"{field}.")), key=len, default=None)
    return None if field is None else (field, name[len(field) + 1 :])
