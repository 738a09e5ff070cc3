"""Models on the Hugging Face Hub. A job pins a name to one commit, so that all workers and reruns load one model."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from shardmill.base.errors import DataError, ShardmillError
from shardmill.base.heartbeat import heartbeat
from shardmill.base.retries import timeout_seconds, with_retries

T = TypeVar("T")
CONFIG = "config.json"


class NotInRepository(DataError):
    """The repository exists, and lacks the file."""


@dataclass(frozen=True)
class Repository:
    """A model's repository, at a branch, a tag or a commit."""

    name: str
    revision: str | None = None

    @classmethod
    def named(cls, text: str) -> "Repository":
        """From `owner/name` or `owner/name@revision`."""
        name, _, revision = text.partition("@")
        return cls(name, revision or None)

    def __str__(self) -> str:
        return f"{self.name}@{self.revision}" if self.revision else self.name

    def download(self, file: str) -> str:
        """The path of a file in this machine's Hub cache."""
        from huggingface_hub import hf_hub_download

        with downloading():
            return str(self._request(lambda: hf_hub_download(self.name, file, revision=self.revision)))

    def pinned_by_config(self) -> tuple["Repository", str]:
        """The repository at its commit, and the path of its config.json. Once that is cached, this works offline."""
        config = self.download(CONFIG)
        return Repository(self.name, Path(config).parent.name), config

    def pinned_by_listing(self) -> tuple["Repository", list[str]]:
        """The repository at its commit, and the names of its files."""
        from huggingface_hub import HfApi

        details = self._request(lambda: HfApi().model_info(self.name, revision=self.revision))
        return Repository(self.name, details.sha), [file.rfilename for file in details.siblings or ()]

    def _request(self, call: Callable[[], T]) -> T:
        from huggingface_hub.errors import RemoteEntryNotFoundError, RepositoryNotFoundError

        def attempt() -> T:
            try:
                return call()
            except RepositoryNotFoundError:  # its status is 401, which would be taken for a fault of the machine
                raise DataError(
                    f"The model {self} cannot be found. Nothing here has that path, and the Hub has no such model that "
                    "you may read. For a private or gated one, set HF_TOKEN on every node."
                ) from None

        try:
            return with_retries(f"Looking up the model {self}", attempt)
        except ShardmillError:
            raise
        except Exception as error:
            kind = NotInRepository if isinstance(error, RemoteEntryNotFoundError) else DataError
            raise kind(f"The model {self} cannot be found: {error}") from None


@contextlib.contextmanager
def downloading() -> Iterator[None]:
    """Keep the heartbeat going during a download that has timeouts of its own.

    One worker of a node fetches a model while the others wait for its lock, and they would all look stuck.
    """
    has_ended, seconds = threading.Event(), timeout_seconds() / 12

    def keep_beating() -> None:
        while not has_ended.wait(seconds):
            heartbeat.beat()

    threading.Thread(target=keep_beating, daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()
