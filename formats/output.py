"""An output folder while one writer holds it: the lock, the scratch space, and the swap of the manifest."""

import contextlib
import errno
import fcntl
import os
import re
from typing import Self

from shardmill.formats.dataset import Dataset
from shardmill.formats.errors import DataError, ShardmillError
from shardmill.formats.manifest import MANIFEST, MAX_MANIFEST_BYTES, Manifest, decode_manifest
from shardmill.formats.storage import WORK, Folder, sync
from shardmill.formats.table import ARRAYS, array_name

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_LOCK = f"{WORK}/lock"
_OF_ONE_RUN = (".tmp", ".run", ".arrow")  # scratch files, the node check's marker, and a staged `datasets` object
_OUR_ARRAY = re.compile(rf"{ARRAYS}/[0-9a-f]{{64}}\.npy")


class Output:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.existing: Dataset | None = None
        self._seen: tuple[bytes | None, str] | None = None  # the manifest and its version, once read
        self._lock: int | None = None
        self._created = False

    def __enter__(self) -> Self:
        if self.folder.is_local:
            if os.path.isfile(self.folder.url):
                raise DataError(f"{self.folder.url} is a file. The output must be a folder.")
            self.refuse_links(WORK, ARRAYS)
            self._created = not os.path.exists(self.folder.url)
            self._take_lock()
            self.remove_work(*_OF_ONE_RUN)
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if self._lock is not None:
            self.remove_work(*_OF_ONE_RUN)
            self.folder.remove([_LOCK])
            os.close(self._lock)
            self._lock = None
            with contextlib.suppress(OSError):  # they are not empty if there is work to keep
                os.rmdir(self.folder / WORK)
                if self._created:
                    os.rmdir(self.folder.url)
        if isinstance(error, OSError) and error.errno in DISK_FULL:
            raise ShardmillError(
                f"The disk is full ({error.strerror}) while writing {self.folder.url}. Finished work is kept: "
                "free some space and run the same command again."
            ) from None
        # The winner of a race clears the work folder, which can fail the loser in many ways. This is the cause.
        could_have_lost = isinstance(error, Exception) and self._seen and not self.folder.is_local
        if could_have_lost and self._seen and self.folder.read(MANIFEST, MAX_MANIFEST_BYTES + 1) != self._seen[0]:
            raise self._lost_race() from None

    def refuse_links(self, *names: str) -> None:
        for name in names:
            if os.path.islink(self.folder / name):
                raise DataError(f"{self.folder / name} is a link. shardmill writes only inside the dataset.")

    def open_existing(self, overwrite: bool) -> Dataset | None:
        """The dataset that is there. A damaged manifest of ours may be overwritten; another tool's never is."""
        data, _ = self._seen = self.folder.read_versioned(MANIFEST, MAX_MANIFEST_BYTES + 1)
        try:
            if data is not None:
                self.existing = Dataset(self.folder, decode_manifest(data, self.folder / MANIFEST))
        except DataError:
            if not (overwrite and data and data.startswith(b'{\n "format": "shardmill"')):
                raise
        return self.existing

    def commit(self, manifest: Manifest, keep_existing: bool) -> None:
        """Swap the manifest. With `keep_existing`, loaders of the present one can go on."""
        assert self._seen, "open_existing comes first"
        dataset = Dataset(self.folder, manifest)
        files, present = dataset.files(), self.folder.sizes(ARRAYS)
        for name, file in files.items():
            if name.startswith(ARRAYS) and present.get(name) != file.size:
                raise DataError(f"{self.folder / name} is missing or cut, so the dataset would have a hole.")
        if keep_existing and self.existing:
            replaced = {file.sha256 for name, file in self.existing.files().items() if name not in files}
            manifest.superseded = sorted(replaced.union(self.existing.manifest.superseded))
        if self.folder.is_local:
            sync(self.folder / ARRAYS)
        data = manifest.encode()
        if not self.folder.swap(MANIFEST, data, *self._seen):
            raise self._lost_race()
        self._seen = None
        self.sweep(manifest, set(files), present)

    def sweep(self, manifest: Manifest, needed: set[str], present: dict[str, int]) -> None:
        """Remove what we wrote and no longer need."""
        needed = needed.union(map(array_name, manifest.superseded))
        self.folder.remove([name for name in present if name not in needed and _OUR_ARRAY.fullmatch(name)])
        old = self.existing.manifest.tokenizer if self.existing else None
        if self.existing and old and not os.path.islink(self.folder / old.folder):
            self.folder.remove([name for name, _ in self.existing.tokenizer_files() if name not in needed])
            with contextlib.suppress(OSError):
                os.rmdir(self.folder / old.folder)
        self.remove_work("")

    def remove_work(self, *endings: str) -> None:
        self.folder.remove([name for name in self.folder.sizes(WORK) if name.endswith(endings) and name != _LOCK])

    def _take_lock(self) -> None:
        while self._lock is None:
            os.makedirs(self.folder / WORK, exist_ok=True)
            descriptor = os.open(self.folder / _LOCK, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(descriptor)
                raise ShardmillError(f"{self.folder.url} is in use by another run. Wait for it, or stop it.") from None
            if os.fstat(descriptor).st_nlink:
                self._lock = descriptor
            else:
                os.close(descriptor)  # its last holder removed it in between

    def _lost_race(self) -> ShardmillError:
        return ShardmillError(f"Another run finished {self.folder.url} first. Its dataset stands; this run's does not.")
