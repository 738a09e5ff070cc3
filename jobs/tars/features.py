"""Feature files as users have them: `.pt`, Parquet, and `.npz` or `.npy` with their keys beside them."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from shardmill.formats.arrays import Array, ranges
from shardmill.formats.errors import DataError, ShardmillError, UsageError, listing
from shardmill.formats.faults import raise_if_machine_fault
from shardmill.formats.folder import Folder, Scratch
from shardmill.formats.foreign.npy import open_array
from shardmill.formats.location import Location
from shardmill.formats.storage import Source, is_local, locate
from shardmill.jobs.inputs.listing import Listing, natural_key

_KEY_NAMES = ("keys", "key", "__key__", "uid", "id")
_KEY_FILES = (".parquet", ".keys.txt", "_keys.txt", ".txt", ".keys.npy", "_keys.npy")
_IN_A_FOLDER = (r"features_.*\.pt", r"(?!.*[._]keys\.npy$|jpg_offset_index).*\.np[yz]", r".*\.parquet")
_NUMBERED = re.compile(r"(?P<stem>.*/(?:.*[_.-])?)(?P<number>[0-9]+)\.\w+")
_BLOCK_ROWS = 8192

Block = tuple[list[Any], Array, str]  # keys, vectors, and the name of their dtype


@dataclass(frozen=True)
class FeatureFile:
    source: Source
    keys: Source | None  # the file beside it

    @property
    def size(self) -> int:
        return self.source.size

    def __str__(self) -> str:
        return self.source.url


def find_feature_files(locations: Sequence[Location], expected: int | None) -> list[FeatureFile]:
    """In name order, which is the bank's row order."""
    found, whole_folder = Listing(lambda url: url.endswith((".pt", ".npy", ".npz", ".parquet"))), False
    for location in locations:
        folder = Folder(locate(location))
        names = [] if re.search(r"[*?\[{]|\.(pt|np[yz]|parquet)$", folder.url) else list(folder.sizes())
        chosen = _of_the_first_kind(names)
        if names and not chosen:
            raise DataError(f"{folder.url} has no features_*.pt, .npz, .npy or .parquet file, only {listing(names)}.")
        whole_folder |= bool(chosen)
        for url in [folder / name for name in chosen if not name.startswith(".")] or [folder.url]:
            found.add(url)
    sources = sorted(found.result(), key=lambda source: natural_key(source.url))
    if expected is not None and len(sources) != expected:
        raise DataError(
            f"--expect-files is {expected:,}, and there are {len(sources):,}: {listing([s.url for s in sources], 4)}."
        )
    _refuse_gaps([source.url for source in sources], from_zero=whole_folder)
    return [FeatureFile(source, _keys_beside(source.url)) for source in sources]


def _of_the_first_kind(names: list[str]) -> list[str]:
    for kind in _IN_A_FOLDER:
        if chosen := [name for name in names if re.fullmatch(kind, name)]:
            return chosen
    return []


def _refuse_gaps(urls: list[str], from_zero: bool) -> None:
    """A missing part would shift every later row."""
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
    for ending in _KEY_FILES if url.endswith((".npy", ".npz")) else ():
        with contextlib.suppress(DataError):
            return Source.at(url[:-4] + ending)
    return None


@dataclass(frozen=True)
class FeatureReader:
    key_column: str | None
    vector_column: str | None

    def blocks(self, file: FeatureFile) -> Iterator[Block]:
        readers = {
            ".pt": self._torch,
            ".pth": self._torch,
            ".parquet": self._parquet,
            ".npz": self._npz,
            ".npy": self._npy,
        }
        if (read := readers.get(os.path.splitext(file.source.url)[1].lower())) is None:
            raise DataError(f"{file} is not a .pt, .parquet, .npz or .npy file.")
        try:
            yield from read(file)
        except ShardmillError:
            raise
        except Exception as error:  # each library has its own types for a damaged file
            raise_if_machine_fault(error)
            cause = re.search(r"Unsupported global: \S+ \S+", str(error))
            why = f"it needs more than tensors and strings to unpickle ({cause[0]})" if cause else str(error)[:300]
            raise DataError(f"{file} cannot be read: {why}") from None

    def _torch(self, file: FeatureFile) -> Iterator[Block]:
        try:
            import torch
        except ImportError:
            raise UsageError("Reading .pt files needs PyTorch. Install shardmill's `torch` extra.") from None
        scalar, rebuild = np.str_("").__reduce__()[0], np.empty(0).__reduce__()[0]
        allowed: list[Any] = [np.dtype, np.ndarray, np.dtypes.StrDType, np.dtypes.BytesDType, np.dtypes.Int64DType]
        for package in ("numpy.core", "numpy._core"):  # as NumPy 1 and 2 spell it
            allowed += [(scalar, f"{package}.multiarray.scalar"), (rebuild, f"{package}.multiarray._reconstruct")]
        with _local_path(file.source) as path, torch.serialization.safe_globals(allowed):
            with open(path, "rb") as stream:
                is_zip = stream.read(2) == b"PK"  # the older format cannot be mapped
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)
            if not isinstance(content, dict):
                raise DataError(f"{file} holds a {type(content).__name__}, not a dict with `keys` and `emb`.")
            matrices = [name for name, value in content.items() if torch.is_tensor(value) and value.dim() == 2]
            keys = content[self._key_name(file, list(content))]
            vectors = content[self._vector_name(file, matrices)].detach()
            dtype = str(vectors.dtype).removeprefix("torch.")
            stored = vectors.view(torch.uint16) if dtype == "bfloat16" else vectors
            yield from _in_blocks(file, keys, stored.numpy(), dtype)

    def _parquet(self, file: FeatureFile) -> Iterator[Block]:
        import pyarrow.compute as pc
        import pyarrow.parquet as pq

        from shardmill.jobs.inputs.arrow_rows import expect_row_groups

        with file.source.open(block_size=1) as stream:
            parquet = pq.ParquetFile(stream, buffer_size=4 << 20, pre_buffer=False)
            key = self._key_name(file, parquet.schema_arrow.names)
            vector = self._vector_name(
                file, [field.name for field in parquet.schema_arrow if "list<" in str(field.type)]
            )
            expect_row_groups(stream, parquet.metadata, range(parquet.num_row_groups), [key, vector])
            for batch in parquet.iter_batches(_BLOCK_ROWS, columns=[key, vector], use_threads=False):
                values = batch[vector].flatten()
                if (
                    batch[vector].null_count
                    or values.null_count
                    or len(pc.unique(pc.list_value_length(batch[vector]))) > 1
                ):
                    raise DataError(f"{file} has null vectors, or vectors of different widths.")
                vectors = values.to_numpy(zero_copy_only=False).reshape(len(batch), -1)
                yield batch[key].to_pylist(), vectors, vectors.dtype.name

    def _npz(self, file: FeatureFile) -> Iterator[Block]:
        with file.source.open() as stream, np.load(stream, allow_pickle=False) as archive:
            inside = [name for name in archive if name in ((self.key_column,) if self.key_column else _KEY_NAMES)]
            keys = archive[inside[0]] if inside else self._keys_beside(file)
            vectors = archive[self._vector_name(file, [name for name in archive if name not in inside])]
            yield from _in_blocks(file, keys, vectors, vectors.dtype.name)

    def _npy(self, file: FeatureFile) -> Iterator[Block]:
        vectors, keys = open_array(file.source, 2, "fiu"), self._keys_beside(file)
        _check_counts(file, len(keys), vectors.count)
        at = 0
        for block in vectors.blocks():
            yield list(keys[at : at + len(block)]), block, block.dtype.name
            at += len(block)

    def _keys_beside(self, file: FeatureFile) -> Any:
        if file.keys is None:
            raise DataError(
                f"{file} has no keys. Put them beside it, under its name with one of {listing(list(_KEY_FILES))}."
            )
        with file.keys.open() as stream:
            if file.keys.url.endswith(".txt"):
                return stream.read().removeprefix(b"\xef\xbb\xbf").splitlines()
            if file.keys.url.endswith(".npy"):
                return np.load(stream, allow_pickle=False)
            import pyarrow.parquet as pq

            parquet = pq.ParquetFile(stream)
            return parquet.read([self._key_name(file, parquet.schema_arrow.names)], use_threads=False)[0].to_pylist()

    def _key_name(self, file: FeatureFile, names: list[str]) -> str:
        for name in [self.key_column] if self.key_column else _KEY_NAMES:
            if name in names:
                return name
        raise DataError(
            f"{file} has no column of keys among {listing(list(map(str, names)))}. Name it with --key-column."
        )

    def _vector_name(self, file: FeatureFile, names: list[str]) -> str:
        name = self.vector_column or (names[0] if len(names) == 1 else "emb")
        if name not in names:
            raise DataError(f"{file} has these matrices: {listing(names)}. Name one with --vector-column.")
        return name


def _check_counts(file: FeatureFile, keys: int, vectors: int) -> None:
    if keys != vectors:
        raise DataError(f"{file} has {keys:,} keys and {vectors:,} vectors.")


def _in_blocks(file: FeatureFile, keys: Any, vectors: Array, dtype: str) -> Iterator[Block]:
    _check_counts(file, len(keys), len(vectors))
    for low, high in ranges(0, len(vectors), _BLOCK_ROWS):
        yield list(keys[low:high]), vectors[low:high], dtype


@contextlib.contextmanager
def _local_path(source: Source) -> Iterator[str]:
    with source.open() as stream:
        if is_local(source.url):
            yield source.url
            return
        with Scratch() as scratch:
            with open(scratch.path, "wb") as copy:
                shutil.copyfileobj(stream, copy)
            yield scratch.path
