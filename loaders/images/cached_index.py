"""An index as loaders read it. The index, its tars or both may be remote."""

import contextlib
import os

from shardmill.base.arrays import Array
from shardmill.base.errors import DataError, MachineError
from shardmill.formats.dataset.provenance import SourceEntry
from shardmill.formats.tars.index import IF_MOVED, OFFSET, SIZE, START, TarIndex
from shardmill.loaders.datasets.base import open_dataset
from shardmill.storage.cached import CachedFolder, CachedSource, Opening, Span
from shardmill.storage.files import Source, is_local
from shardmill.storage.location import Location
from shardmill.storage.page_ring import CacheSettings
from shardmill.storage.remote import filesystem, is_s3, request, stamp_of


class CachedIndex(TarIndex):
    """A `TarIndex` whose remote files are read through the cache, and that can say which byte ranges a read needs."""

    def __init__(self, index: Location, root: Location | None) -> None:
        super().__init__(open_dataset(index, "tars"), root)
        folder = self.dataset.folder
        self._opening = folder.opening if isinstance(folder, CachedFolder) else None
        self._stamps: dict[str, dict[str, str]] = {}  # by folder and name
        self.tar(0)  # shows whether the tars are remote, and raises early if they have moved

    @property
    def cache(self) -> CacheSettings | None:
        return self._opening.cache if self._opening else None

    def spans(self, samples: Array, members: Array) -> list[Span]:
        tars = map(self.tar_of, samples.tolist())
        return [
            Span(tar, member[START], member[OFFSET] + member[SIZE])
            for tar, member in zip(tars, self.members.values.take(members).tolist(), strict=True)
            if isinstance(tar, CachedSource)
        ]

    def spans_of_fields(self, samples: Array, names: list[str] | None = None) -> list[Span]:
        owners, members = self.members_of(samples, names)
        return self.spans(samples[owners], members)

    def _open_tar(self, url: str, entry: SourceEntry) -> Source:
        if is_local(url):
            return super()._open_tar(url, entry)
        self._opening = self._opening or Opening()
        is_where_it_was_indexed = url == entry.url and not self._root
        stamp = entry.stamp if is_where_it_was_indexed else self._stamp_of_a_copy(url)
        return CachedSource.of(Source(url, entry.size, stamp), self._opening)

    def _stamp_of_a_copy(self, url: str) -> str:
        """The ETag or time of a tar that has moved. One listing serves all tars of a folder, and the workers too."""
        folder, name = os.path.split(url)
        if folder not in self._stamps:
            self._stamps[folder] = _stamps_in(folder)
        try:
            return self._stamps[folder].get(name) or Source.at(url).stamp
        except DataError as error:
            raise DataError(f"{error} {IF_MOVED}") from None


def _stamps_in(folder: str) -> dict[str, str]:
    with contextlib.suppress(FileNotFoundError, MachineError):  # a reader may not be allowed to list
        if is_s3(folder):
            listed = request("Listing", folder, lambda: filesystem(folder).ls(folder, detail=True))
            return {os.path.basename(details["name"]): stamp_of(details) for details in listed}
    return {}
