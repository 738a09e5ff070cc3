"""Local paths and fsspec URLs behind one small interface: a `Source` is read, a `Folder` is written."""

import contextlib
import hashlib
import os
import re
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, BinaryIO

from shardmill.formats.errors import DataError, UsageError

Location = str | os.PathLike[str]
WORK = ".shardmill"  # everything that only an unfinished job needs


def is_local(url: str) -> bool:
    return "://" not in url


def refuse_credentials(text: str) -> None:
    if re.search(r"://[^/]*:[^/]*@|://[^/@]+@|://[^?]*\?[^/]*=", text):
        raise UsageError(
            "A URL holds a user name, password or signed query, which would end up in manifests and logs. "
            "Give credentials through the environment or fsspec's configuration instead."
        )


def locate(location: Location) -> str:
    """An absolute path or a URL: the same place for every process."""
    text = os.fspath(location).removeprefix("file://")
    refuse_credentials(text)
    return os.path.abspath(os.path.expanduser(text)) if is_local(text) else text.rstrip("/")


def filesystem(url: str) -> Any:
    import fsspec

    # Other processes write to the same bucket, so a remembered listing is a wrong one.
    options = {} if url.startswith("hf://") else {"use_listings_cache": False}
    try:
        return fsspec.core.url_to_fs(url, **options)[0]
    except (ImportError, ValueError) as error:
        hint = " Install shardmill's `s3` extra." if url.startswith("s3") else ""
        raise UsageError(f"{url} cannot be opened: {error}.{hint}") from None


def stamp_of(details: dict[str, Any]) -> str:
    """Whatever a remote store offers that changes with an object's content."""
    names = ("ETag", "etag", "blob_id", "generation", "mtime", "created")
    return next((str(details[name]).strip('"') for name in names if details.get(name)), "")


@dataclass(frozen=True, slots=True)
class Source:
    """A file as it was when first seen. Reading it after it has changed is an error."""

    url: str
    size: int
    stamp: str = ""  # mtime or ETag; empty where the name or the reader vouches for the content

    @classmethod
    def at(cls, url: str) -> "Source":
        try:
            if is_local(url):
                status = os.stat(url)
                return cls(url, status.st_size, str(status.st_mtime_ns))
            details = filesystem(url).info(url)
            return cls(url, details["size"], stamp_of(details))
        except (FileNotFoundError, NotADirectoryError):
            raise DataError(f"{url} does not exist.") from None

    @contextlib.contextmanager
    def open(self, block_size: int = 4 << 20) -> Iterator[BinaryIO]:
        if is_local(self.url):
            with self.descriptor() as descriptor, open(descriptor, "rb", closefd=False) as file:
                yield file
                self._check_local(descriptor)
        else:
            # s3fs sends the ETag that it saw here with every later range request.
            with self._present(), filesystem(self.url).open(self.url, "rb", block_size=block_size) as remote:
                self._check(remote.size, stamp_of(getattr(remote, "details", {})))
                yield remote

    @contextlib.contextmanager
    def descriptor(self) -> Iterator[int]:
        with self._present():
            descriptor = os.open(self.url, os.O_RDONLY)
        try:
            self._check_local(descriptor)
            yield descriptor
        finally:
            os.close(descriptor)

    def read(self, offset: int, size: int) -> bytes:
        if is_local(self.url):
            with self.descriptor() as descriptor:
                data = os.pread(descriptor, size, offset)
                while len(data) < size and (more := os.pread(descriptor, size - len(data), offset + len(data))):
                    data += more  # one call returns 2 GiB at most
        elif self.stamp or not size:
            with self.open(block_size=1) as file:
                file.seek(offset)
                data = file.read(size)
        else:
            with self._present():
                data = filesystem(self.url).cat_file(self.url, start=offset, end=offset + size)
        if len(data) != size:
            raise DataError(f"{self.url} is cut short: {size:,} bytes at {offset:,} gave only {len(data):,}.")
        return data

    def sha256(self) -> str:
        digest = hashlib.sha256()
        with self.open(block_size=16 << 20) as file:
            while block := file.read(1 << 18):
                digest.update(block)
        return digest.hexdigest()

    @contextlib.contextmanager
    def _present(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise DataError(
                f"{self.url} is missing on {os.uname().nodename}: it was removed or overwritten after it was "
                "first seen, or is not on storage that this machine shares."
            ) from None

    def _check_local(self, descriptor: int) -> None:
        status = os.fstat(descriptor)
        self._check(status.st_size, str(status.st_mtime_ns))

    def _check(self, size: int, stamp: str) -> None:
        if size != self.size:
            raise DataError(f"{self.url} has {size:,} bytes, not {self.size:,}: it was cut or has changed.")
        if self.stamp and stamp and stamp != self.stamp:
            raise DataError(f"{self.url} has changed since it was first seen. Run the command again.")


@dataclass(frozen=True)
class Folder:
    """A folder in which files appear whole or not at all."""

    url: str

    @property
    def is_local(self) -> bool:
        return is_local(self.url)

    def __truediv__(self, name: str) -> str:
        return f"{self.url}/{name}"

    def read(self, name: str, most: int = -1) -> bytes | None:
        return self.read_versioned(name, most)[0]

    def read_versioned(self, name: str, most: int = -1) -> tuple[bytes | None, str]:
        """A file's bytes, or None, and the version to give to `swap`."""
        try:
            with (open if self.is_local else filesystem(self.url).open)(self / name, "rb") as file:
                return file.read(most), "" if self.is_local else getattr(file, "details", {}).get("ETag", "")
        except (FileNotFoundError, NotADirectoryError):
            return None, ""

    def read_many(self, names: list[str]) -> Iterable[bytes | None]:
        if self.is_local or not names:
            return map(self.read, names)
        found = filesystem(self.url).cat_ranges([self / name for name in names], 0, None, on_error="return")
        return [data if isinstance(data, bytes) else None for data in found]

    def sizes(self, subfolder: str = "") -> dict[str, int]:
        """The files directly in a subfolder, by their names in this folder."""
        prefix = f"{subfolder}/" if subfolder else ""
        found = {}
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            if self.is_local:
                with os.scandir(self / subfolder) as entries:
                    for entry in entries:
                        if entry.is_file():
                            with contextlib.suppress(FileNotFoundError):
                                found[prefix + entry.name] = entry.stat().st_size
            else:
                for details in filesystem(self.url).ls(self / subfolder, detail=True):
                    if details["type"] == "file":
                        found[prefix + details["name"].rpartition("/")[2]] = details["size"]
        return found

    def scratch(self) -> str:
        """A new local path to fill and then `publish`."""
        if not self.is_local:
            return os.path.join(tempfile.gettempdir(), f"shardmill-{uuid.uuid4().hex}")
        return self / f"{WORK}/{uuid.uuid4().hex}.tmp"

    @contextlib.contextmanager
    def writing(self, name: str, durable: bool = True) -> Iterator[BinaryIO]:
        path = self.scratch()
        try:
            with open(path, "wb") as file:
                yield file
            self.publish(path, name, durable)
        finally:
            discard(path)

    def write(self, name: str, data: bytes, durable: bool = True) -> None:
        with self.writing(name, durable) as file:
            file.write(data)

    @contextlib.contextmanager
    def syncing(self, scratches: list[str]) -> Iterator[None]:
        """Make files durable while the caller goes on reading them."""
        with ThreadPoolExecutor(len(scratches)) as pool:
            synced = pool.map(sync, scratches if self.is_local else [])
            yield
            list(synced)

    def publish(self, scratch: str, name: str, durable: bool = True) -> None:
        if not self.is_local:
            filesystem(self.url).put_file(scratch, self / name)
            return discard(scratch)
        if durable:
            sync(scratch)
        os.makedirs(os.path.dirname(self / name), exist_ok=True)
        os.replace(scratch, self / name)

    def rename(self, name: str, new_name: str) -> None:
        if self.is_local:
            os.replace(self / name, self / new_name)
        else:
            filesystem(self.url).cp_file(self / name, self / new_name)
            self.remove([name])

    def swap(self, name: str, data: bytes, old: bytes | None, version: str) -> bool:
        """Replace a file only if it is still `old`. S3 decides this atomically; local writers hold a lock."""
        if not self.url.startswith(("s3://", "s3a://")):
            if self.read(name, -1 if old is None else len(old) + 1) != old:
                return False
            self.write(name, data)
            if self.is_local:
                sync(self.url)
            return True
        condition = {"mode": "create"} if old is None else {"IfMatch": version}
        try:
            filesystem(self.url).pipe_file(self / name, data, **condition)
        except Exception:  # botocore's connection errors are no OSError
            current = self.read(name)
            if current == old:
                raise
            return current == data  # the write landed and only its answer was lost
        return True

    def remove(self, names: Iterable[str]) -> None:
        urls = [self / name for name in names]
        if self.is_local:
            for url in urls:
                discard(url)
        elif urls:
            with contextlib.suppress(FileNotFoundError):
                filesystem(self.url).rm(urls)


def discard(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
