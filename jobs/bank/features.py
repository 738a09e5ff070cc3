"""Reading feature files: `.pt`, Parquet, and `.npz` or `.npy`, whose keys may lie in a file beside them.

No file can run code. PyTorch loads with `weights_only`, widened just for NumPy's arrays of keys, and NumPy without
pickle.
"""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardmill.base.arrays import Array, ranges
from shardmill.base.errors import DataError, ShardmillError, listing
from shardmill.base.extras import require_extra
from shardmill.base.faults import raise_if_machine_fault
from shardmill.formats.foreign.npy import open_array
from shardmill.jobs.bank.feature_files import CLIP_RETRIEVAL, KEY_FILES, FeatureFile
from shardmill.storage.files import Source, is_local
from shardmill.storage.folder import Scratch

_KEY_NAMES = ("keys", "key", "__key__", "uid", "id")
_BLOCK_ROWS = 8192

Block = tuple[list[Any], Array, str]  # keys, their vectors, and the name of the dtype. bfloat16 comes as uint16


@dataclass(frozen=True)
class FeatureReader:
    """Reads keys and vectors from the named columns or arrays. A name of None means the usual or the only one."""

    key_column: str | None
    vector_column: str | None

    def blocks(self, file: FeatureFile) -> Iterator[Block]:
        """A file's rows, some thousands at a time. Raises `DataError` for a file that cannot be read."""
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
        require_extra("torch", "torch", "Reading .pt files")
        import torch

        # Unpickling a NumPy scalar or array calls these two functions. They are private, but `__reduce__` gives them.
        scalar, rebuild = np.str_("").__reduce__()[0], np.empty(0).__reduce__()[0]
        allowed: list[Any] = [np.dtype, np.ndarray, np.dtypes.StrDType, np.dtypes.BytesDType, np.dtypes.Int64DType]
        for package in ("numpy.core", "numpy._core"):  # as NumPy 1 and 2 spell it
            allowed += [(scalar, f"{package}.multiarray.scalar"), (rebuild, f"{package}.multiarray._reconstruct")]
        with _local_path(file.source) as path, torch.serialization.safe_globals(allowed):
            with open(path, "rb") as stream:
                is_zip = stream.read(2) == b"PK"  # the older format cannot be memory-mapped
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)
            if not isinstance(content, dict):
                raise DataError(f"{file} holds a {type(content).__name__}, not a dict with `keys` and `emb`.")
            dimensions = {name: value.dim() for name, value in content.items() if torch.is_tensor(value)}
            keys = content[self._key_name(file, list(content))]
            vectors = content[self._vector_name(file, self._candidates(dimensions))].detach()
            dtype = str(vectors.dtype).removeprefix("torch.")
            stored = vectors.view(torch.uint16) if dtype == "bfloat16" else vectors
            yield from _in_blocks(file, keys, stored.numpy(), dtype)

    def _parquet(self, file: FeatureFile) -> Iterator[Block]:
        import pyarrow.parquet as pq

        from shardmill.jobs.inputs.arrow_rows import expect_row_groups

        with file.source.open(block_size=1) as stream:
            parquet = pq.ParquetFile(stream, buffer_size=4 << 20, pre_buffer=False)
            key = self._key_name(file, parquet.schema_arrow.names)
            types = {field.name: getattr(field.type, "storage_type", field.type) for field in parquet.schema_arrow}
            vector = self._vector_name(file, [name for name, type_ in types.items() if "list<" in str(type_)])
            expect_row_groups(stream, parquet.metadata, range(parquet.num_row_groups), [key, vector])
            for batch in parquet.iter_batches(_BLOCK_ROWS, columns=[key, vector], use_threads=False):
                vectors = _as_array(file, batch[vector])
                yield batch[key].to_pylist(), vectors, vectors.dtype.name

    def _npz(self, file: FeatureFile) -> Iterator[Block]:
        with file.source.open() as stream, np.load(stream, allow_pickle=False) as archive:
            key_names = (self.key_column,) if self.key_column else _KEY_NAMES
            inside = [name for name in archive if name in key_names]
            keys = archive[self._key_name(file, inside)] if inside else self._keys_beside(file)
            vectors = archive[self._vector_name(file, [name for name in archive if name not in inside])]
            yield from _in_blocks(file, keys, vectors, vectors.dtype.name)

    def _npy(self, file: FeatureFile) -> Iterator[Block]:
        vectors, keys = open_array(file.source, 2, "fiu", or_more=True), self._keys_beside(file)
        _check_counts(file, len(keys), vectors.count)
        at = 0
        for block in vectors.blocks():
            yield list(keys[at : at + len(block)]), block, block.dtype.name
            at += len(block)

    def _keys_beside(self, file: FeatureFile) -> Any:
        if file.keys is None:
            raise DataError(
                f"{file} has no keys. Put them beside it, under its name with one of {listing(list(KEY_FILES))}."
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
        # clip-retrieval's `image_path` is the sample's key. Its other columns are whatever the samples' JSON held.
        has_metadata = CLIP_RETRIEVAL.fullmatch(str(file)) and file.keys and "/metadata/metadata_" in file.keys.url
        usual = ("image_path", *_KEY_NAMES) if has_metadata else _KEY_NAMES
        for name in [self.key_column] if self.key_column else usual:
            if name in names:
                return name
        raise DataError(
            f"{file} has no column of keys among {listing(list(map(str, names)))}. Name it with --key-column."
        )

    def _candidates(self, dimensions: dict[str, int]) -> list[str]:
        """The tensors that could be the vectors. Latents and the like count if they are named or no matrix is there."""
        matrices = [name for name, count in dimensions.items() if count == 2]
        if matrices and not self.vector_column:
            return matrices
        return [name for name, count in dimensions.items() if count >= 2]

    def _vector_name(self, file: FeatureFile, names: list[str]) -> str:
        name = self.vector_column or (names[0] if len(names) == 1 else "emb")
        if name not in names:
            raise DataError(f"{file} has these matrices: {listing(names)}. Name one with --vector-column.")
        return name


def _as_array(file: FeatureFile, column: Any) -> Array:
    """An Arrow column of equally long lists, which may be nested, as one NumPy array."""
    import pyarrow.compute as pc

    shape = [len(column)]
    while True:
        column = getattr(column, "storage", column)
        is_nested = hasattr(column.type, "value_field")
        lengths = pc.unique(pc.list_value_length(column)).to_pylist() if is_nested else []
        if column.null_count or len(lengths) > 1:
            raise DataError(f"{file} has null vectors, or vectors of different widths.")
        if not is_nested:
            return np.asarray(column.to_numpy(zero_copy_only=False).reshape(shape))
        shape.append(lengths[0] if lengths else 0)
        column = column.flatten()


def _check_counts(file: FeatureFile, keys: int, vectors: int) -> None:
    if keys != vectors:
        raise DataError(f"{file} has {keys:,} keys and {vectors:,} vectors.")


def _in_blocks(file: FeatureFile, keys: Any, vectors: Array, dtype: str) -> Iterator[Block]:
    _check_counts(file, len(keys), len(vectors))
    for low, high in ranges(0, len(vectors), _BLOCK_ROWS):
        yield list(keys[low:high]), vectors[low:high], dtype


@contextlib.contextmanager
def _local_path(source: Source) -> Iterator[str]:
    """A path that PyTorch can memory-map: the file's own, or that of a temporary copy of a remote one."""
    with source.open() as stream:
        if is_local(source.url):
            yield source.url
            return
        with Scratch() as scratch:
            with open(scratch.path, "wb") as copy:
                shutil.copyfileobj(stream, copy)
            yield scratch.path
