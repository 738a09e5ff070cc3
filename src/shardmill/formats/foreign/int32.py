"""`int32`: headerless shards of int32 ids, listed in `dataset.json`.

That file has a list of entries for `train`, and perhaps one for `validation`. An entry is a path, or an object with a
`path` and optionally `tokens`, `offset_tokens` and `sha256`, so two entries can be ranges of one file. If the
description names a `ready_marker`, that file must hold the description's SHA-256. A writer makes the marker last, to
show that it has finished.
"""

import hashlib
import json
import os
from dataclasses import dataclass
from typing import Any

from shardmill.base.errors import DataError
from shardmill.formats.table.column import Segment
from shardmill.storage.files import Source, is_local, locate
from shardmill.storage.folder import Folder

_DESCRIPTION, _PREPARATION, _READY = "dataset.json", "preparation.json", "READY"


@dataclass(frozen=True)
class TokenRange:
    """The range of one file's ids that an entry of `dataset.json` names."""

    ids: Segment
    sha256: str | None  # of the whole file

    @property
    def offset_tokens(self) -> int:
        return self.ids.offset // 4

    @property
    def stop_tokens(self) -> int:
        return self.offset_tokens + self.ids.count

    def verify(self) -> None:
        """Read the whole file, and raise unless it has the entry's SHA-256."""
        url = self.ids.source.url
        if not self.sha256:
            raise DataError(f"{url} has no sha256 to verify.")
        if (found := self.ids.source.sha256()) != self.sha256.lower():
            raise DataError(f"{url} has the SHA-256 {found}, not {self.sha256}: a hash mismatch.")


def _resolve(root: str, path: str) -> str:
    return locate(os.path.join(root, path) if is_local(path) else path)


def open_entry(given: Any, root: str) -> TokenRange:
    """Check one entry of `dataset.json` against its file's size. A relative path starts from the folder `root`."""
    entry = {"path": os.fspath(given)} if isinstance(given, str | os.PathLike) else given
    path = entry.get("path", entry.get("bin")) if isinstance(entry, dict) else None
    if not isinstance(path, str | os.PathLike):
        raise DataError(f"The entry {given!r:.100} in {root} has no path.")
    source = Source.at(_resolve(root, os.fspath(path)))
    if source.size % 4:
        raise DataError(f"{source.url} has {source.size:,} bytes, which is no multiple of 4: it is cut, or not int32.")
    held, offset = source.size // 4, entry.get("offset_tokens", 0)
    tokens = entry.get("tokens", held - offset if type(offset) is int else None)
    if type(offset) is not int or type(tokens) is not int or offset < 0 or tokens <= 0 or offset + tokens > held:
        raise DataError(
            f"{source.url}: the range of {tokens!r} tokens at {offset!r} is empty or outside its {held:,} tokens."
        )
    if "offset_tokens" not in entry and tokens != held:
        raise DataError(f"{source.url} holds {held:,} tokens, and its entry says {tokens:,} with no offset_tokens.")
    return TokenRange(Segment(source, "<i4", 4 * offset, tokens), entry.get("sha256") and str(entry["sha256"]))


@dataclass
class Description:
    """A `dataset.json`, read and checked by `open_description`."""

    root: str  # its folder
    settings: dict[str, Any]  # its whole content
    splits: dict[str, list[TokenRange]]  # train, and validation if there is one


def open_description(url: str) -> Description:
    """Read a `dataset.json`, given as the file or its folder, and check its entries and its ready marker."""
    if not url.endswith(".json") and not os.path.isfile(url):
        url = f"{url}/{_DESCRIPTION}"
    root, data = os.path.dirname(url), _read(url)
    if data is None:
        raise DataError(f"{url} is missing.")
    try:
        settings = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{url} is not valid JSON: {error}.") from None
    lists = {name: settings.get(name) for name in ("train", "validation")} if isinstance(settings, dict) else {}
    if not lists.get("train") or not all(isinstance(entries or [], list) for entries in lists.values()):
        raise DataError(f"{url} must have a list of entries under `train`, and may have one under `validation`.")
    if settings.get("train_order", "sequential") != "sequential":
        raise DataError(f"{url} has train_order {settings['train_order']!r}, and only 'sequential' is accepted.")
    if settings.get("ready_marker") is not None:
        _check_ready(url, data, settings)
    splits = {name: [open_entry(entry, root) for entry in entries] for name, entries in lists.items() if entries}
    _check_disjoint(splits["train"], splits.get("validation", []))
    return Description(root, settings, splits)


def _read(url: str) -> bytes | None:
    return Folder(os.path.dirname(url)).read(os.path.basename(url))


def _check_ready(url: str, data: bytes, settings: dict[str, Any]) -> None:
    """Follow the chain of hashes: from the ready marker to `dataset.json`, and from that to its manifest."""
    marker = _resolve(os.path.dirname(url), str(settings["ready_marker"]))
    if (text := _read(marker)) is None or text.strip() != hashlib.sha256(data).hexdigest().encode():
        raise DataError(f"The ready marker {marker} is {'missing' if text is None else 'stale'}: {url} is not ready.")
    if not (settings.get("manifest") and settings.get("manifest_sha256")):
        raise DataError(f"{url} has a ready_marker, so it needs manifest and manifest_sha256 too.")
    manifest = _resolve(os.path.dirname(url), str(settings["manifest"]))
    if (text := _read(manifest)) is None or hashlib.sha256(text).hexdigest() != settings["manifest_sha256"]:
        raise DataError(f"The preparation manifest {manifest} is missing or does not match manifest_sha256.")


def _check_disjoint(train: list[TokenRange], validation: list[TokenRange]) -> None:
    """Raise if any token is in both a train entry and a validation entry."""

    def file_of(entry: TokenRange) -> object:
        url = entry.ids.source.url
        if not is_local(url):
            return url
        status = os.stat(url)
        return status.st_dev, status.st_ino  # so that links count as one file

    held_out: dict[object, list[TokenRange]] = {}
    for entry in validation:
        held_out.setdefault(file_of(entry), []).append(entry)
    for entry in train:
        for other in held_out.get(file_of(entry), []):
            if entry.offset_tokens < other.stop_tokens and other.offset_tokens < entry.stop_tokens:
                raise DataError(f"The train and validation ranges of {entry.ids.source.url} overlap.")


def description_files(settings: dict[str, Any], preparation: dict[str, Any]) -> dict[str, bytes]:
    """The names and contents of the three files that describe the shards, in the order in which to write them."""
    manifest = json.dumps(preparation, indent=1).encode() + b"\n"
    signed = {"manifest": _PREPARATION, "manifest_sha256": hashlib.sha256(manifest).hexdigest(), "ready_marker": _READY}
    description = json.dumps({**settings, "train_order": "sequential", **signed}, indent=1).encode() + b"\n"
    return {_PREPARATION: manifest, _DESCRIPTION: description, _READY: hashlib.sha256(description).hexdigest().encode()}
