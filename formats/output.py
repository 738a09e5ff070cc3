"""An output folder while one writer holds it: the lock, the swap of the manifest, and the tidying after it."""

import contextlib
import fcntl
import os
import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Self

import msgspec

from shardmill.formats.array_files import ARRAYS, SUBFOLDERS, hash_in, stored_arrays
from shardmill.formats.attachments import describe_by_role
from shardmill.formats.dataset import Dataset
from shardmill.formats.errors import DataError, MachineError, ShardmillError
from shardmill.formats.faults import DISK_FULL
from shardmill.formats.folder import WORK, Condition, Folder
from shardmill.formats.manifest import MANIFEST, MAX_MANIFEST_BYTES, Manifest, Vocabulary, decode_manifest
from shardmill.formats.storage import kind_of, sync
from shardmill.formats.table import PlainName, Table
from shardmill.formats.work import DATASET_JOB, LOCK, JobFiles, unfinished_jobs

_OF_ONE_RUN = (".tmp", ".run", ".arrow")  # scratch files, the node check's marker, and a staged `datasets` object
_TOKENIZER_NOTE = re.compile(rf"{re.escape(WORK)}/(tokenizer-[0-9a-f]{{16}})\.files")
_MANIFEST_OPENING = b'{\n "format": "shardmill"'


class Output:
    def __init__(self, folder: Folder, job: str = DATASET_JOB, takes_lock: bool = True) -> None:
        self.folder, self.work = folder, JobFiles(folder, job)
        self._takes_lock = takes_lock and folder.is_local
        self.existing: Dataset | None = None
        self.temporary: list[str] = []  # files of this run alone, which go when it ends
        self._seen: tuple[bytes | None, str] | None = None  # the manifest and its version, once read
        self._lock: int | None = None
        self._created = False

    def __enter__(self) -> Self:
        if self._takes_lock:
            if (kind := kind_of(self.folder.url)) == "file":
                raise DataError(f"{self.folder.url} is a file. The output must be a folder.")
            self.refuse_links(WORK, ARRAYS, *SUBFOLDERS)
            self._created = kind is None
            self._take_lock()
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        # The next run tidies too, so a failure here must not hide the one that ends this run.
        with contextlib.suppress(OSError) if error else contextlib.nullcontext():
            if self._lock is not None:
                self._release_lock(self._lock)
            elif not isinstance(error, MachineError):
                self.folder.remove(self.temporary)
        if isinstance(error, OSError) and error.errno in DISK_FULL:
            raise MachineError(
                f"The disk is full ({os.strerror(error.errno)}) while writing {self.folder.url}. Finished work is "
                "kept: free some space and run the same command again."
            ) from None
        # The winner of a race clears the work folder, which can fail the loser in many ways. This is the cause.
        could_have_lost = isinstance(error, Exception) and not isinstance(error, MachineError)
        if could_have_lost and self._another_run_has_finished():
            raise self._lost_race() from None

    def refuse_links(self, *names: str) -> None:
        for name in names:
            if os.path.islink(self.folder / name):
                raise DataError(f"{self.folder / name} is a link. shardmill writes only inside the dataset.")

    def open_existing(self, overwrite: bool) -> Dataset | None:
        """The dataset that is there. A damaged manifest of ours may be overwritten; another tool's never is."""
        data, _ = self._seen = self.folder.read_versioned(MANIFEST, MAX_MANIFEST_BYTES + 1)
        if data is None:
            return None
        try:
            self.existing = Dataset(self.folder, decode_manifest(data, self.folder / MANIFEST))
        except DataError:
            opening = data[: len(_MANIFEST_OPENING)].rstrip(b"\0")  # a crash leaves a file cut, empty or all zeros
            if not (overwrite and _MANIFEST_OPENING.startswith(opening)):
                raise
        return self.existing

    @cached_property
    def condition(self) -> Condition:
        """Asking for this before the work shows that the manifest can be written after it."""
        probe = f"{WORK}/{os.urandom(8).hex()}.tmp"
        self.temporary.append(probe)
        return self.folder.find_condition(probe)

    def store_tokenizer(self, vocabulary: Vocabulary, files: Mapping[str, bytes]) -> None:
        self.refuse_links(vocabulary.folder)
        self.note_tokenizer(vocabulary)
        for name, data in files.items():
            self.folder.write(f"{vocabulary.folder}/{name}", data)

    def note_tokenizer(self, vocabulary: Vocabulary) -> None:
        """Record which files of its folder are ours, since no manifest may be left to say so."""
        self.folder.write(f"{WORK}/{vocabulary.folder}.files", msgspec.json.encode(list(vocabulary.files)))

    def refuse_to_lose_attachments(self, kept: Iterable[str] = ()) -> None:
        lost = self.existing.manifest.attachments if self.existing else {}
        for name in kept:
            lost.pop(name, None)
        if lost:
            raise DataError(
                f"{self.folder.url} has {describe_by_role(lost)}, which would be lost with the rows that it holds "
                "now. Nothing was changed. Add inputs with --append, write to another folder, or first drop each "
                "with `shardmill prune DIR NAME`."
            )

    def with_attachments_kept(self, manifest: Manifest) -> Manifest:
        """A replacement has the present attachments too, if it has the same rows. If not, it must bring its own."""
        present = self.existing.manifest if self.existing else None
        if present and present.fingerprint == manifest.content_fingerprint():
            manifest = manifest.with_attachments(present.attachments | manifest.attachments)
        self.refuse_to_lose_attachments(kept=manifest.attachments)
        return manifest

    def commit(self, manifest: Manifest, keep_existing: bool) -> None:
        """Swap the manifest. With `keep_existing`, loaders of the present one can go on."""
        assert self._seen, "open_existing comes first"
        dataset = Dataset(self.folder, manifest)
        if hole := dataset.damage(self._tables_to_vouch_for(manifest)):
            raise DataError(f"{hole} The dataset would have a hole.")
        if keep_existing and self.existing:
            manifest.superseded = _superseded(self.existing, dataset)
        if self.existing and self.existing.manifest.tokenizer:
            self.note_tokenizer(self.existing.manifest.tokenizer)
        if self.folder.is_local:
            for subfolder in (*self.folder.subfolders(ARRAYS), ARRAYS):
                sync(self.folder / subfolder)
        if not self.folder.swap(MANIFEST, manifest.encode(), *self._seen, self.condition):
            raise self._lost_race()
        self._seen = None
        self.tidy(dataset)

    def tidy(self, dataset: Dataset, spare_other_jobs: bool = True) -> None:
        """Remove what we wrote and no longer need. A kill anywhere in this leaves enough to do it again."""
        others = [job for job in unfinished_jobs(self.folder) if spare_other_jobs and job != self.work]
        self._remove_unneeded_arrays(dataset, others)
        done = [name for name in self.folder.sizes(WORK) if name != LOCK and not any(j.owns(name) for j in others)]
        current = dataset.manifest.tokenizer.folder if dataset.manifest.tokenizer else None
        for note in filter(None, map(_TOKENIZER_NOTE.fullmatch, done)):
            if note[1] != current:
                self._remove_tokenizer(note[1], self.folder.read(note[0]) or b"")
        self.folder.remove(name for name in done if not name.endswith(".plan"))
        self.folder.remove(name for name in done if name.endswith(".plan"))
        self.temporary.clear()

    def _remove_unneeded_arrays(self, dataset: Dataset, other_jobs: list[JobFiles]) -> None:
        unneeded = stored_arrays(self.folder)
        # Where a list of shards is lost, nobody knows which arrays are that table's, and it may yet be restored.
        if any(unneeded.get(table.list_name) != table.shards.size for table in dataset.manifest.tables()):
            return
        for name, _ in dataset.known_arrays():
            unneeded.pop(name, None)
        spared = set(dataset.manifest.superseded).union(*(job.array_hashes() for job in other_jobs))
        self.folder.remove(name for name in unneeded if (sha256 := hash_in(name)) and sha256 not in spared)
        for subfolder in self.folder.subfolders(ARRAYS) if self.folder.is_local else ():
            if subfolder in SUBFOLDERS:
                self.folder.remove_if_empty(subfolder)

    def _tables_to_vouch_for(self, manifest: Manifest) -> list[Table]:
        """A damaged attachment that is only carried along must not stop a job from mending the rows, or another."""
        carried = self.existing.manifest.attachments if self.existing else {}
        new = [attachment for name, attachment in manifest.attachments.items() if carried.get(name) != attachment]
        return [*manifest.own_tables(), *(table for attachment in new for table in attachment.tables())]

    def _remove_tokenizer(self, subfolder: str, note: bytes) -> None:
        if os.path.islink(self.folder / subfolder):
            return
        with contextlib.suppress(msgspec.DecodeError):
            self.folder.remove(f"{subfolder}/{name}" for name in msgspec.json.decode(note, type=list[PlainName]))
        self.folder.remove_if_empty(subfolder)

    def _take_lock(self) -> None:
        while self._lock is None:
            os.makedirs(self.folder / WORK, exist_ok=True)
            descriptor = os.open(self.folder / LOCK, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.fstat(descriptor).st_nlink:  # else its last holder removed it in between
                    self._remove_leftovers()
                    self._lock = descriptor
            except BlockingIOError:
                raise ShardmillError(f"{self.folder.url} is in use by another run. Wait for it, or stop it.") from None
            finally:
                if self._lock is None:
                    os.close(descriptor)

    def _release_lock(self, descriptor: int) -> None:
        self._lock = None
        try:
            self._remove_leftovers()
            self.folder.remove([LOCK])
        finally:
            os.close(descriptor)
        self.folder.remove_if_empty(WORK)
        if self._created:
            self.folder.remove_if_empty("")

    def _remove_leftovers(self) -> None:
        """Under the lock, files of a single run are this one's or a dead one's."""
        self.folder.remove([name for name in self.folder.sizes(WORK) if name.endswith(_OF_ONE_RUN)])

    def _another_run_has_finished(self) -> bool:
        if self.folder.is_local or not self._seen:
            return False
        return self.folder.read(MANIFEST, MAX_MANIFEST_BYTES + 1) != self._seen[0]

    def _lost_race(self) -> ShardmillError:
        return ShardmillError(f"Another run finished {self.folder.url} first. Its dataset stands; this run's does not.")


def _superseded(old: Dataset, new: Dataset) -> list[str]:
    """The hashes of the files that loaders of earlier manifests may still open."""
    replaced = {name for name, _ in old.known_arrays()}
    replaced.difference_update(name for name, _ in new.known_arrays())
    return sorted({*filter(None, map(hash_in, replaced)), *old.manifest.superseded})
