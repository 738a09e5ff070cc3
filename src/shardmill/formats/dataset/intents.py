"""Keeping a commit and another run's garbage collection apart, on a store that has no lock.

Files are named by their hash, so a file that one run finds unused can be the very file that another has just written
again and is about to commit. Iceberg and Delta Lake delete only orphans of a certain age, which is enough where no name
is ever used twice. Here it is not: a delete of an old orphan can be under way while the name comes back into use.

So both sides use Dekker's handshake. A run first publishes an *intent*, a small file that lists what it is about to
commit or to delete, and only then reads the intents of the others. Of any two runs, at least one therefore sees the
other. A collector spares what it sees being committed, and a committer that sees its files being deleted is refused.
The store needs no conditional writes for this: a listing only has to show every write that has finished.

A killed run leaves its intent. It is void once its process is known to be gone, or else when its lease has expired.
A run that has stalled for a third of the lease no longer acts on its intent.
"""

import contextlib
import os
import time
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self

import msgspec

from shardmill.base.arrays import ranges
from shardmill.base.errors import RESUME, MachineError, ShardmillError
from shardmill.storage.folder import WORK, Folder

INTENTS = f"{WORK}/intents"
LEASE_SECONDS = 3 * 3600
_USABLE_SECONDS = LEASE_SECONDS / 3  # the rest is for clocks that differ, and for a request that waits out a rate limit
_DELETED_AT_ONCE = 4000


class Intent(msgspec.Struct, kw_only=True):
    """What a run is about to do. Files are given by their names in the dataset's folder."""

    commits: list[str] = []  # the files of its new manifest that the present manifest does not have
    deletes: list[str] = []
    swaps_manifest: bool = False
    is_conditional: bool = False  # whether the store itself refuses that swap if the manifest has changed
    host: str = ""
    pid_namespace: str = ""  # where `pid` names this process and no other; empty if the system does not tell
    pid: int = 0
    written: float = 0  # seconds since the epoch

    def blocks(self, commit: "Intent") -> bool:
        """Whether another run's commit would be unsafe while this intent is carried out."""
        could_lose_a_swap = self.swaps_manifest and not (self.is_conditional and commit.is_conditional)
        return could_lose_a_swap or not set(self.deletes).isdisjoint(commit.commits)

    @property
    def is_void(self) -> bool:
        if time.time() - self.written > LEASE_SECONDS:
            return True
        is_on_this_machine = self.pid_namespace and self.pid_namespace == _pid_namespace()
        return bool(is_on_this_machine) and not _is_running(self.pid)


def _pid_namespace() -> str:
    try:
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return ""


def _is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:  # it is another user's
        pass
    return True


class Handshake:
    """One run's intent, which is withdrawn when the `with` block ends.

    On a disk, a job holds the dataset's lock from start to end. There nothing is published, and nobody else is seen.
    """

    def __init__(self, folder: Folder) -> None:
        self._folder, self._name = folder, f"{INTENTS}/{uuid.uuid4().hex}"
        self._intent: Intent | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if self._intent and not isinstance(error, MachineError):  # after that, a request may still be on its way
            with contextlib.suppress(OSError) if error else contextlib.nullcontext():
                self._folder.remove([self._name])

    def announce_commit(self, names: Iterable[str], is_conditional: bool) -> None:
        """Keep other runs from deleting these files from now on. Raises if one may already be doing so."""
        if self._folder.is_local:
            return
        intent = Intent(commits=list(names), swaps_manifest=True, is_conditional=is_conditional)
        self._publish(intent)
        for name, other in self._others():
            if other.blocks(intent):
                action = "committing" if other.swaps_manifest else "deleting unused files that this run wrote again"
                raise ShardmillError(
                    f"{self._folder.url} is in use by another run: process {other.pid} on {other.host} is {action}. "
                    f"If that process has ended, delete {self._folder / name}, which otherwise expires within "
                    f"{LEASE_SECONDS // 3600} hours.\n{RESUME}"
                )

    def announce_deletion(self, names: Iterable[str]) -> set[str]:
        """Keep other runs from committing these files from now on. Gives the files that they already commit."""
        if self._folder.is_local:
            return set()
        self._publish(Intent(deletes=list(names)))
        return {name for _, other in self._others() for name in other.commits}

    def delete(self, names: list[str]) -> None:
        for start, stop in ranges(0, len(names), _DELETED_AT_ONCE):
            self.renew()
            self._folder.remove(names[start:stop])

    def renew(self) -> None:
        """Extend the intent's lease, or raise if it is too late. Call this before each step that relies on it."""
        if self._intent is None:
            return
        age = time.time() - self._intent.written
        if age > _USABLE_SECONDS:
            raise ShardmillError(
                f"This run stalled for {age:,.0f} s while it was changing {self._folder.url}, so other runs may take "
                f"it for dead.\n{RESUME}"
            )
        if age > _USABLE_SECONDS / 2:
            self._publish(self._intent)

    def _publish(self, intent: Intent) -> None:
        intent.host, intent.pid_namespace, intent.pid = os.uname().nodename, _pid_namespace(), os.getpid()
        intent.written, self._intent = time.time(), intent
        self._folder.write(self._name, msgspec.json.encode(intent))

    def _others(self) -> Iterator[tuple[str, Intent]]:
        """Yield the other runs' intents that are in force, with their names, and delete the void ones."""
        for name in sorted(self._folder.sizes(INTENTS).keys() - {self._name}):
            if (data := self._folder.read(name)) is None:  # its run has finished since the listing
                continue
            try:
                other = msgspec.json.decode(data, type=Intent)
            except msgspec.DecodeError as error:
                raise ShardmillError(f"{self._folder / name} is damaged: {error}. Delete it if no job runs.") from None
            if other.is_void:
                self._folder.remove([name])
            else:
                yield name, other
