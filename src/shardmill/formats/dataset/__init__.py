"""A stored dataset, as it was when it was opened."""

import contextlib
from collections.abc import Iterable, Iterator
from functools import cached_property

from shardmill.base.arrays import Array, Lazy
from shardmill.base.errors import DataError, listing
from shardmill.formats.dataset.kinds import Kind
from shardmill.formats.dataset.manifest import MANIFEST, MAX_MANIFEST_BYTES, Manifest, Vocabulary, decode_manifest
from shardmill.formats.dataset.provenance import Provenance
from shardmill.formats.dataset.work import LOCK
from shardmill.formats.table import File, Table, TableReader
from shardmill.storage.array_files import StoredArrays
from shardmill.storage.checksums import with_refetches
from shardmill.storage.files import Source, kind_of, locate
from shardmill.storage.folder import WORK, Folder
from shardmill.storage.location import Location


class Dataset(Lazy):
    """A folder and its manifest. `Dataset.open(path)` gives one, and `split` or `read` opens one of its tables.

    It holds no data and no open file, so it is cheap to send to workers.
    """

    def __init__(self, folder: Folder, manifest: Manifest) -> None:
        self.folder, self.manifest = folder, manifest

    @classmethod
    def open(cls, location: Location, *kinds: Kind) -> "Dataset":
        """Open the dataset at a path or URL. If `kinds` are given, it must be of one of them."""
        folder = Folder(locate(location))
        return cls(folder, with_refetches(lambda: _read_manifest(folder))).expect(*kinds)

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
        """Open one of the manifest's tables. The reader stays good while other processes append to the dataset."""
        return _OutgrowableReader(self.folder, table)

    def split(self, name: str) -> TableReader:
        """Open the table of a stored split. To read selections too, use `Split`."""
        if name not in self.manifest.splits:
            known = [*self.manifest.splits, *self.manifest.selections]
            raise DataError(f"{self.folder.url} has no split {name!r}. It has {listing(known)}.")
        return self.read(self.manifest.splits[name])

    def lists_from_a_successor(self, earlier: Table) -> tuple[Array, Array] | None:
        """The shards and the extras of an earlier manifest's table, if a table of this manifest begins with them."""
        for table in self.manifest.tables():
            has_no_less = table.rows >= earlier.rows and (table.extras or not earlier.extras)
            if table != earlier and table.columns == earlier.columns and has_no_less:
                with contextlib.suppress(DataError):  # a table that has lost its own lists cannot help
                    successor = TableReader(self.folder, table)
                    if (shards := successor.first_shards(earlier.shards)) is not None:
                        return shards, successor.extras[: len(shards)]
        return None

    def need_boundaries(self, purpose: str) -> None:
        if not self.manifest.boundaries:
            raise DataError(
                f"{self.folder.url} was imported from a format without document boundaries, and {purpose} needs them."
            )

    def tokenizer_files(self) -> Iterator[tuple[str, File]]:
        """Each of the tokenizer's files, with its name in the folder."""
        if tokenizer := self.manifest.tokenizer:
            yield from ((f"{tokenizer.folder}/{name}", file) for name, file in tokenizer.files.items())

    def damage(self, tables: Iterable[Table] | None = None, arrays: StoredArrays | None = None) -> str | None:
        """A sentence on the files that are missing or cut, among the tokenizer's and those of some tables or of all.

        Only sizes are compared, so a flipped bit does not show. A caller that has just listed the arrays can give them.
        """
        tokenizer, arrays = self.manifest.tokenizer, arrays or StoredArrays(self.folder)
        of_the_tokenizer = self.folder.sizes(tokenizer.folder) if tokenizer else {}
        sizes = ((name, file, of_the_tokenizer.get(name, arrays.get(name))) for name, file in self.known_files(tables))
        broken = list(dict.fromkeys(name for name, file, size in sizes if size != file.size))
        if not broken:
            return None
        others = f", like {len(broken) - 1:,} more of its files" if len(broken) > 1 else ""
        return f"{self.folder / broken[0]} is missing or cut{others}."

    def remark_on_checksums(self) -> str | None:
        """What to tell the user if some arrays have no checksums."""
        tables = map(self.read, self.manifest.tables())
        count = sum(int((table.extras["checksums"] == b"").sum()) * len(table.table.columns) for table in tables)
        if not count:
            return None
        return (
            f"{count:,} array files are from an earlier release and have no checksums, so loaders and jobs would not "
            f"notice damage in them. To add checksums, run: shardmill checksum {self.folder.url}"
        )

    def known_files(self, tables: Iterable[Table] | None = None) -> Iterator[tuple[str, File]]:
        """The files of some tables or of all, and the tokenizer's. Those in a missing or cut list are left out."""
        for table in self.manifest.tables() if tables is None else tables:
            try:
                yield from self.read(table).files()
            except DataError:
                urls = {self.folder / name: file for name, file in table.lists.items()}
                if all(kind_of(url) and Source.at(url).size == file.size for url, file in urls.items()):
                    raise
        yield from self.tokenizer_files()

    def files(self) -> dict[str, File]:
        """Every file that the manifest leads to, by its name in the folder."""
        files = dict(self.tokenizer_files())
        for table in self.manifest.tables():
            files.update(self.read(table).files())
        return files


def _read_manifest(folder: Folder) -> Manifest:
    data = folder.read(MANIFEST, MAX_MANIFEST_BYTES + 1)
    if data is None:
        if folder.sizes(WORK).keys() - {LOCK} or StoredArrays(folder):
            raise DataError(f"{folder.url} is unfinished: it has no {MANIFEST}. Run its command again to resume.")
        raise DataError(f"{folder.url} is not a shardmill dataset: there is no {folder / MANIFEST}.")
    return decode_manifest(data, folder / MANIFEST)


class _OutgrowableReader(TableReader):
    """Reads a table even after appends have deleted its lists, by taking the beginning of those that replaced them."""

    def _read_list(self, name: str, file: File) -> Array:
        try:
            return super()._read_list(name, file)
        except DataError:
            has_its_lists = all(kind_of(self.folder / own) for own in self.table.lists)
            if has_its_lists or (lists := self._lists_from_a_successor()) is None:
                raise
            shards, extras = lists
            return shards if file == self.table.shards else extras

    def _lists_from_a_successor(self) -> tuple[Array, Array] | None:
        tried = None
        with contextlib.suppress(DataError):
            while (current := Dataset.open(self.folder.url)).manifest != tried:  # further appends may come meanwhile
                if lists := current.lists_from_a_successor(self.table):
                    return lists
                tried = current.manifest
        return None
