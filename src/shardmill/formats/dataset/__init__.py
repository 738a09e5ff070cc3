"""A stored dataset, as it was when opened. It holds the manifest and paths, so it pickles small."""

import contextlib
from collections import ChainMap
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain

from shardmill.base.arrays import Array, Lazy
from shardmill.base.errors import DataError, listing
from shardmill.formats.dataset.kinds import Kind
from shardmill.formats.dataset.manifest import MANIFEST, MAX_MANIFEST_BYTES, Manifest, Vocabulary, decode_manifest
from shardmill.formats.dataset.provenance import Provenance
from shardmill.formats.dataset.work import LOCK
from shardmill.formats.table import File, Table, TableReader
from shardmill.storage.array_files import stored_arrays
from shardmill.storage.files import Source, kind_of, locate
from shardmill.storage.folder import WORK, Folder
from shardmill.storage.location import Location


class Dataset(Lazy):
    def __init__(self, folder: Folder, manifest: Manifest) -> None:
        self.folder, self.manifest = folder, manifest

    @classmethod
    def open(cls, location: Location, *kinds: Kind) -> "Dataset":
        folder = Folder(locate(location))
        data = folder.read(MANIFEST, MAX_MANIFEST_BYTES + 1)
        if data is None:
            if folder.sizes(WORK).keys() - {LOCK} or stored_arrays(folder):
                raise DataError(f"{folder.url} is unfinished: it has no {MANIFEST}. Run its command again to resume.")
            raise DataError(f"{folder.url} is not a shardmill dataset: there is no {folder / MANIFEST}.")
        return cls(folder, decode_manifest(data, folder / MANIFEST)).expect(*kinds)

    def expect(self, *kinds: Kind) -> "Dataset":
        if kinds and self.manifest.kind not in kinds:
            raise DataError(f"{self.folder.url} is a {self.manifest.kind} dataset, not {' or '.join(kinds)}.")
        return self

    @property
    def vocabulary(self) -> Vocabulary:
        if self.manifest.tokenizer is None:
            raise DataError(f"{self.folder.url} is a {self.manifest.kind} dataset, which has no token ids.")
        return self.manifest.tokenizer

    @cached_property
    def provenance(self) -> Provenance:
        return Provenance(self.read(self.manifest.sources), self.read(self.manifest.losses))

    def read(self, table: Table) -> TableReader:
        return _OutgrowableReader(self.folder, table)

    def shards_from_a_successor(self, earlier: Table) -> Array | None:
        """The list of shards of an earlier manifest's table, if one of this manifest's tables has grown out of it."""
        for table in self.manifest.tables():
            if table.columns == earlier.columns and table.rows > earlier.rows:
                with contextlib.suppress(DataError):  # a table that has lost its own list cannot help
                    if (shards := TableReader(self.folder, table).first_shards(earlier.shards)) is not None:
                        return shards
        return None

    def split(self, name: str) -> TableReader:
        """A stored one. `Split` reads selections too."""
        if name not in self.manifest.splits:
            known = [*self.manifest.splits, *self.manifest.selections]
            raise DataError(f"{self.folder.url} has no split {name!r}. It has {listing(known)}.")
        return self.read(self.manifest.splits[name])

    def need_boundaries(self, purpose: str) -> None:
        if not self.manifest.boundaries:
            raise DataError(
                f"{self.folder.url} was imported from a format without document boundaries, and {purpose} needs them."
            )

    def tokenizer_files(self) -> Iterator[tuple[str, File]]:
        if tokenizer := self.manifest.tokenizer:
            yield from ((f"{tokenizer.folder}/{name}", file) for name, file in tokenizer.files.items())

    def damage(self, tables: Iterable[Table] | None = None, arrays: dict[str, int] | None = None) -> str | None:
        """Which files are missing or cut, of all or of the tokenizer and some tables. `verify` reads them too.

        A caller that has just listed the arrays can give their sizes.
        """
        tokenizer = self.manifest.tokenizer
        present = ChainMap(
            arrays or stored_arrays(self.folder), self.folder.sizes(tokenizer.folder) if tokenizer else {}
        )
        wanted = chain(self.known_arrays(tables), self.tokenizer_files())
        broken = list(dict.fromkeys(name for name, file in wanted if present.get(name) != file.size))
        if not broken:
            return None
        others = f", like {len(broken) - 1:,} more of its files" if len(broken) > 1 else ""
        return f"{self.folder / broken[0]} is missing or cut{others}."

    def known_arrays(self, tables: Iterable[Table] | None = None) -> Iterator[tuple[str, File]]:
        """Of all tables or of some. Of one whose list of shards is lost, only that list is known."""
        for table in self.manifest.tables() if tables is None else tables:
            try:
                yield from self.read(table).files()
            except DataError:
                url = self.folder / table.list_name
                if kind_of(url) and Source.at(url).size == table.shards.size:
                    raise

    def files(self) -> dict[str, File]:
        """Every file that the manifest leads to, by its name in the folder."""
        files = dict(self.tokenizer_files())
        for table in self.manifest.tables():
            files.update(self.read(table).files())
        return files


class _OutgrowableReader(TableReader):
    """Reads a table even after appends have replaced its list of shards by a longer one."""

    def _read_list(self) -> Array:
        try:
            return super()._read_list()
        except DataError:
            if kind_of(self.folder / self.table.list_name) or (shards := self._list_from_a_successor()) is None:
                raise
            return shards

    def _list_from_a_successor(self) -> Array | None:
        tried = None
        with contextlib.suppress(DataError):
            while (current := Dataset.open(self.folder.url)).manifest != tried:  # further appends may come meanwhile
                if (shards := current.shards_from_a_successor(self.table)) is not None:
                    return shards
                tried = current.manifest
        return None
