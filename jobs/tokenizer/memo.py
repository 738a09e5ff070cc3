"""Remembering what was found out about a tokenizer, so that a later job need not import transformers or probe again.

A result is one file in the machine's cache folder. Its name hashes all that it depends on: the tokenizer's name and
files, the Hub's commit, our own code and the libraries' versions. A file that is missing or damaged, or a folder that
cannot be written, only costs the time to find the result again.
"""

import contextlib
import functools
import importlib.metadata
import io
import os
import pickle
import re
import sys
import uuid
from pathlib import Path
from typing import Any

from xxhash import xxh3_128_digest, xxh3_128_hexdigest

from shardmill.formats.table.digest import hash_json
from shardmill.jobs.frame.workers import versions
from shardmill.jobs.tokenizer.reference import CONFIG, Files
from shardmill.storage.page_ring import cache_folder

# The names of the files that transformers may read, with a wide margin.
_OF_A_TOKENIZER = re.compile(r"(?i)token|vocab|merges|tekken|template|^config\.json$|\.model")
_LARGEST_FILE = 256 << 20  # a larger one is data
_CONVERTERS = ("mistral-common", "protobuf", "sentencepiece", "tiktoken")  # that transformers uses if they are there
_MOST_BYTES = 1 << 30  # of all results together
_CHECKSUM_BYTES = 16
_OWN_MODULES = ("shardmill.jobs.tokenizer.", "shardmill.formats.")
_OF_NUMPY = {("numpy", "dtype"), ("numpy._core.numeric", "_frombuffer")}


class Memo:
    """The remembered results for one tokenizer, each under a label. `recall` gives None for one that is unknown."""

    def __init__(self, name: str, settings: object, is_enabled: bool) -> None:
        """`settings` is whatever else shapes the results."""
        self._subject, self._source = [name, settings], _folder_of(name) if is_enabled else None
        self._hashes = self._hash_files()

    def confirm(self, files: Files) -> None:
        """Say which files were loaded, perhaps after a download. Unless the key covers them, nothing is remembered."""
        self._hashes = self._hash_files()
        if any(self._hashes.get(name) != xxh3_128_hexdigest(data) for name, data in files.items()):
            self._hashes = {}

    def recall(self, *label: object) -> Any:
        if not self._hashes:
            return None
        try:
            with open(path := self._path(label), "rb") as file:
                is_ours = os.fstat(file.fileno()).st_uid == os.getuid()
                checksum, data = file.read(_CHECKSUM_BYTES), file.read()
        except OSError:
            return None
        with contextlib.suppress(OSError):
            path.touch()
        is_sound = is_ours and checksum == xxh3_128_digest(path.name.encode() + xxh3_128_digest(data))
        return _OwnClassesOnly(io.BytesIO(data)).load() if is_sound else None

    def keep(self, result: object, *label: object) -> None:
        if not self._hashes:
            return
        path, data = self._path(label), pickle.dumps(result, protocol=5)
        unfinished = path.with_suffix(f".{uuid.uuid4().hex}")
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                with open(unfinished, "wb") as file:
                    file.writelines([xxh3_128_digest(path.name.encode() + xxh3_128_digest(data)), data])
                unfinished.replace(path)
            finally:
                unfinished.unlink(missing_ok=True)
            _remove_the_least_recently_used(path.parent)

    def _hash_files(self) -> dict[str, str]:
        if self._source is None:
            return {}
        try:
            paths = [path for path in self._source.iterdir() if _OF_A_TOKENIZER.search(path.name) and path.is_file()]
            small = (path for path in paths if path.stat().st_size <= _LARGEST_FILE)
            return {path.name: xxh3_128_hexdigest(path.read_bytes()) for path in small}
        except OSError:
            return {}

    def _path(self, label: object) -> Path:
        tools = [versions(), sys.version, [_version_of(name) for name in _CONVERTERS]]
        key = hash_json([self._subject, str(self._source), self._hashes, tools, label])
        return Path(cache_folder(), "tokenizers", key)


class _OwnClassesOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in _OF_NUMPY:
            return super().find_class(module, name)
        found = super().find_class(module, name) if module.startswith(_OWN_MODULES) else None
        if not (isinstance(found, type) and found.__module__ == module):
            raise pickle.UnpicklingError(f"A remembered tokenizer may not hold {module}.{name}.")
        return found


def _folder_of(name: str) -> Path | None:
    """Where a tokenizer's files lie. For a Hub name that is the folder of its latest commit, which the Hub is asked."""
    if os.path.isdir(name):
        return Path(name).absolute()
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, CONFIG)).parent
    except Exception:  # loading the tokenizer meets the same cause, and explains it
        return None


@functools.cache
def _version_of(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _remove_the_least_recently_used(folder: Path) -> None:
    total = 0
    for status, path in sorted(((path.stat(), path) for path in folder.iterdir()), key=lambda each: -each[0].st_mtime):
        if (total := total + status.st_size) > _MOST_BYTES:
            path.unlink()
