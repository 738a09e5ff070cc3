"""A model's file, known by its content: a moved one is the same model, and a changed one is another."""

import fcntl
import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

from shardmill.base.errors import DataError
from shardmill.jobs.models.hub import Repository, downloading
from shardmill.storage.files import Source, is_local, sync


@dataclass(frozen=True)
class ModelFile:
    """A file that the driver has hashed, and that each worker must find with the same content."""

    source: Source  # as the driver has seen it
    sha256: str
    on_the_hub: tuple[Repository, str] | None = None  # a pinned repository, and the file's name in it

    @classmethod
    def of(cls, source: Source, on_the_hub: tuple[Repository, str] | None = None) -> "ModelFile":
        return cls(source, source.sha256(), on_the_hub)

    def __str__(self) -> str:
        return str(self.on_the_hub[0] if self.on_the_hub else self.source)

    def local_path(self) -> str:
        """Where this machine has the file, after downloading it if need be. Raises if it has another in its place."""
        if self.on_the_hub:
            repository, name = self.on_the_hub
            return repository.download(name)
        if not is_local(self.source.url):
            return self._downloaded()
        if not os.path.isfile(self.source.url):
            raise DataError(
                f"{self.source} is missing on {os.uname().nodename}. Put the model where every node can read it."
            )
        here = Source.at(self.source.url)
        if here != self.source:  # each node may have a copy of its own, with another time
            self._require_content(here.sha256())
        return here.url

    def _downloaded(self) -> str:
        """The file in the cache of this machine, which one of its workers fills."""
        from huggingface_hub import cached_assets_path

        path = Path(cached_assets_path("shardmill", "models"), self.sha256)
        with open(path.with_suffix(".lock"), "w") as lock:
            with downloading():
                fcntl.flock(lock, fcntl.LOCK_EX)
            if not (path.exists() and path.stat().st_size == self.source.size):
                digest = hashlib.sha256()
                with open(partial := path.with_suffix(".partial"), "wb") as file:
                    for chunk in self.source.chunks():
                        digest.update(chunk)
                        file.write(chunk)
                self._require_content(digest.hexdigest())
                sync(str(partial))
                partial.replace(path)
        return str(path)

    def _require_content(self, sha256: str) -> None:
        if sha256 != self.sha256:
            raise DataError(
                f"On {os.uname().nodename}, {self.source} is not the file that the job began with: it has changed "
                "since, or that node has another. Give every node the same file, and run the command again."
            )
