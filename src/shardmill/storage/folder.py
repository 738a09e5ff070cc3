"""A folder, local or remote, in which files appear whole or not at all."""

import contextlib
import enum
import errno
import os
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, BinaryIO, Self

from shardmill.base.faults import http_status
from shardmill.base.heartbeat import heartbeat
from shardmill.storage.checksums import CheckedSource, Checksums
from shardmill.storage.files import Source, is_local, sync
from shardmill.storage.remote import filesystem, is_s3, request

WORK = ".shardmill"  # the subfolder for everything that only an unfinished job needs
_WRITTEN, _MALFORMED, _NOT_FOUND, _CONDITION_FAILED, _NOT_IMPLEMENTED = 200, 400, 404, 412, 501
_STALE_ETAG = f'"{"0" * 32}"'


class Precondition(enum.Enum):
    """The form of conditional write that a store supports: writing a file only if it has not changed."""

    QUOTED_ETAG = enum.auto()  # Amazon S3
    BARE_ETAG = enum.auto()  # DigitalOcean Spaces
    NONE = enum.auto()  # Backblaze B2, and all that is not S3


class Scratch:
    """A temporary local file at `path`, which is removed when the `with` block ends unless it has been published.

    Without a given path the file is anonymous where the system allows that, so that a kill leaves nothing behind.
    """

    def __init__(self, path: str | None = None) -> None:
        self._temporary: IO[bytes] | None = None
        if path is None and os.path.isdir("/proc/self/fd"):
            self._temporary = tempfile.TemporaryFile()  # noqa: SIM115
            path = f"/proc/self/fd/{self._temporary.fileno()}"
        self.path = path or os.path.join(tempfile.gettempdir(), f"shardmill-{uuid.uuid4().hex}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._temporary:
            self._temporary.close()
        else:
            Path(self.path).unlink(missing_ok=True)


@dataclass(frozen=True)
class Folder:
    """A local folder or a prefix in an object store. Files are given by their names in it: `folder / name` is a URL."""

    url: str

    @property
    def is_local(self) -> bool:
        return is_local(self.url)

    def __truediv__(self, name: str) -> str:
        return f"{self.url}/{name}"

    def source(self, name: str, size: int, checksums: Checksums | None = None) -> Source:
        """A file of a known size, to read ranges from. With `checksums`, every range is checked."""
        return CheckedSource(self / name, size, checksums=checksums) if checksums else Source(self / name, size)

    def read(self, name: str, most: int = -1) -> bytes | None:
        """A file's bytes, or the first `most` of them. None if the file does not exist."""
        return self.read_versioned(name, most)[0]

    def read_versioned(self, name: str, most: int = -1) -> tuple[bytes | None, str]:
        """What `read` gives, and the file's ETag, which `swap` needs."""

        def read_remote() -> tuple[bytes, str]:
            with self._store.open(self / name, "rb") as file:
                return file.read(most), getattr(file, "details", {}).get("ETag", "")

        try:
            if not self.is_local:
                return request("Reading", self / name, read_remote)
            with open(self / name, "rb") as file:
                return file.read(most), ""
        except (FileNotFoundError, NotADirectoryError):
            return None, ""

    def read_many(self, names: list[str]) -> Iterable[bytes | None]:
        """What `read` gives for each name. Remote files are fetched concurrently."""
        if self.is_local or not names:
            return map(self.read, names)
        urls = [self / name for name in names]
        found = request("Reading", self.url, lambda: self._store.cat_ranges(urls, 0, None, on_error="return"))
        # A file that failed is asked for again by itself, which tells a missing file from a failed request.
        return [data if isinstance(data, bytes) else self.read(name) for name, data in zip(names, found, strict=True)]

    def sizes(self, subfolder: str = "") -> dict[str, int]:
        """List a subfolder: each file's size, by its name in this folder."""
        return {name: size for name, size in self._entries(subfolder) if size is not None}

    def walk(self, subfolder: str) -> Iterator[tuple[str, int]]:
        """Yield the name and the size of each file in a subfolder, and in those one level below it."""
        if is_s3(self.url):  # one listing has them all
            found = request("Listing", self / subfolder, lambda: self._store.find(self / subfolder, detail=True))
            root = f"{self._store._strip_protocol(self.url)}/"
            yield from ((path.removeprefix(root), details["size"]) for path, details in found.items())
        else:
            for name, size in self._entries(subfolder):
                yield from self.sizes(name).items() if size is None else [(name, size)]

    def _entries(self, subfolder: str) -> Iterator[tuple[str, int | None]]:
        """Yield the name of each file in a subfolder with its size, and that of each folder with None."""
        prefix = f"{subfolder}/" if subfolder else ""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            if self.is_local:
                with os.scandir(self / subfolder) as entries:
                    for entry in entries:
                        with contextlib.suppress(FileNotFoundError):
                            if entry.is_file():
                                yield prefix + entry.name, entry.stat().st_size
                            elif entry.is_dir():
                                yield prefix + entry.name, None
            else:
                url = self / subfolder
                for details in request("Listing", url, lambda: self._store.ls(url, detail=True)):
                    name = prefix + details["name"].rstrip("/").rpartition("/")[2]
                    yield name, details["size"] if details["type"] == "file" else None

    def subfolders(self, subfolder: str) -> list[str]:
        return [name for name, size in self._entries(subfolder) if size is None]

    def scratch(self) -> Scratch:
        """A new local file to fill and then `publish`."""
        return Scratch(self / f"{WORK}/{uuid.uuid4().hex}.tmp" if self.is_local else None)

    @contextlib.contextmanager
    def writing(self, name: str, durable: bool = True) -> Iterator[BinaryIO]:
        """A file to write, which appears under its name only if the `with` block ends without an error."""
        with self.scratch() as scratch:
            with open(scratch.path, "wb") as file:
                yield file
            self.publish(scratch.path, name, durable)

    def write(self, name: str, data: bytes, durable: bool = True) -> None:
        with self.writing(name, durable) as file:
            file.write(data)

    @contextlib.contextmanager
    def syncing(self, paths: list[str]) -> Iterator[None]:
        """Run fsync on some scratch files in threads, while the caller goes on reading them."""
        with ThreadPoolExecutor(len(paths)) as pool:
            synced = pool.map(sync, paths if self.is_local else [])
            yield
            list(synced)

    def publish(self, path: str, name: str, durable: bool = True) -> None:
        """Move or upload a scratch file into place, atomically.

        It replaces a file of the same name even if the name is a hash, because that file may be damaged.
        """
        if not self.is_local:
            from fsspec import Callback

            beating = Callback(hooks={"heartbeat": lambda *_, **__: heartbeat.beat()})
            request("Writing", self / name, lambda: self._store.put_file(path, self / name, callback=beating))
            return
        if durable:
            sync(path)
        os.makedirs(os.path.dirname(self / name), exist_ok=True)
        os.replace(path, self / name)

    def rename(self, name: str, new_name: str) -> None:
        if self.is_local:
            os.replace(self / name, self / new_name)
        else:
            request("Writing", self / new_name, lambda: self._store.cp_file(self / name, self / new_name))
            self.remove([name])

    def join(self, names: list[str], new_name: str) -> None:
        """Concatenate some files into a new one. Only S3 can join several, and each but the last needs 5 MB."""
        if len(names) == 1:
            self.rename(names[0], new_name)
            return
        sources = [self._store._strip_protocol(self / name) for name in names]
        request("Writing", self / new_name, lambda: self._store.merge(self / new_name, sources))
        self.remove(names)

    def remove(self, names: Iterable[str]) -> None:
        urls = [self / name for name in names]
        if self.is_local:
            for url in urls:
                Path(url).unlink(missing_ok=True)
        elif urls:
            try:
                request("Deleting from", self.url, lambda: self._store.rm(urls))
            except FileNotFoundError:  # most stores stop at the first name that is gone already
                if len(urls) > 1:
                    for url in urls:
                        self.remove([url.removeprefix(self / "")])

    def remove_if_empty(self, subfolder: str) -> None:
        try:
            if self.is_local:  # an object store has no empty folders
                os.rmdir(self / subfolder)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOENT, errno.ENOTDIR):
                raise

    def probe_precondition(self, probe: str) -> Precondition:
        """Try conditional writes on a new file, which is left for the caller to remove.

        Some stores accept the headers and ignore them, so a condition counts only if it is also refused when it fails.
        """
        if not is_s3(self.url):
            return Precondition.NONE

        def status_of(condition: Precondition, version: str) -> int:
            try:
                self._put_if(probe, b"probe", condition, version)
            except Exception as error:
                status = http_status(error)
                if status not in (_MALFORMED, _NOT_FOUND, _CONDITION_FAILED, _NOT_IMPLEMENTED):
                    raise
                return status
            return _WRITTEN

        def find() -> Precondition:
            self.remove([probe])
            # The first can fail too, where the client's own retry finds what its first attempt wrote.
            first, second = (status_of(Precondition.QUOTED_ETAG, version="") for _ in range(2))
            if first in (_WRITTEN, _CONDITION_FAILED) and second == _CONDITION_FAILED:
                _, version = self.read_versioned(probe)
                for condition in (Precondition.QUOTED_ETAG, Precondition.BARE_ETAG):
                    is_understood = status_of(condition, version) == _WRITTEN
                    if is_understood and status_of(condition, _STALE_ETAG) == _CONDITION_FAILED:
                        return condition
            return Precondition.NONE

        return request("Writing", self / probe, find)

    def swap(self, name: str, data: bytes, old: bytes | None, version: str, condition: Precondition) -> bool:
        """Compare and swap: replace a file only if it still holds `old`, and say whether it was replaced.

        With `Precondition.NONE` that is a read and then a write, so the caller must keep other writers out.
        """
        if condition is Precondition.NONE:
            if self.read(name, -1 if old is None else len(old) + 1) != old:
                return False
            self.write(name, data)
            if self.is_local:
                sync(self.url)
            return True

        def attempt() -> bool:
            try:
                self._put_if(name, data, condition, version)
            except Exception:  # botocore's connection errors are no OSError
                current = self.read(name)
                if current == old:
                    raise
                return current == data  # the write landed and only its answer was lost
            return True

        return request("Writing", self / name, attempt)

    def _put_if(self, name: str, data: bytes, condition: Precondition, version: str) -> None:
        """Write a file only if it has this ETag or, for an empty `version`, only if it does not exist."""
        if not version:
            self._store.pipe_file(self / name, data, mode="create")
        else:
            etag = version.strip('"') if condition is Precondition.BARE_ETAG else version
            self._store.pipe_file(self / name, data, IfMatch=etag)

    @property
    def _store(self) -> Any:
        return filesystem(self.url)
