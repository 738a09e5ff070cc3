"""What a sample's small members mean, by their extensions, as in WebDataset."""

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
    """The bytes are not what the extension says."""


def _text(data: bytes) -> str:
    return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()


def _arrays(data: bytes) -> Any:
    """In this machine's byte order, which is all that PyTorch takes."""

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
    return field.rpartition(".")[2]


def decode_member(field: str, data: bytes) -> Any:
    """A member with any other extension stays bytes."""
    if extension_of(field) not in _DECODERS:
        return data
    meaning, decode = _DECODERS[extension_of(field)]
    try:
        return decode(data)
    except Exception as error:  # each library has its own types
        raise_if_machine_fault(error)
        raise BadMember(f"its {field!r} is no {meaning}: {error!s:.200}") from None


def decode_members(found: Mapping[str, bytes], fields: Iterable[str]) -> dict[str, Any]:
    """With None for a field that the sample lacks."""
    return {field: decode_member(field, found[field]) if field in found else None for field in fields}


def member_and_path(name: str, fields: list[str]) -> tuple[str, str] | None:
    """`json.meta.uid` is the path `meta.uid` in the member `json`, and `txt` is that member whole."""
    field = max((field for field in fields if f"{name}.".startswith(f"{field}.")), key=len, default=None)
    return None if field is None else (field, name[len(field) + 1 :])
