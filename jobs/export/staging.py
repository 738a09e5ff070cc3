"""Writing an export's files into the work folder, as units that resume. The job then moves them into place.

A file is one unit, unless it is long and its format fixes the offset of every byte. It is then cut into chunks, so that
all workers share it and a kill loses little. On a disk the chunks are written into one file at their offsets. On S3
each is an object, and the store joins them. Either way no byte passes through the driver.
"""

import os
from collections import Counter
from dataclasses import dataclass, field

from xxhash import xxh3_64

from shardmill.base.arrays import ranges
from shardmill.base.errors import MachineError
from shardmill.base.heartbeat import heartbeat
from shardmill.formats.table.digest import hash_json
from shardmill.jobs.export.outputs import FileChunk, OutputFile, as_bytes
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.stage import NumberedUnit, Receipt
from shardmill.jobs.frame.workers import versions
from shardmill.storage.files import Source
from shardmill.storage.folder import Folder
from shardmill.storage.remote import is_s3

CHUNK_BYTES = 1 << 30  # S3 joins up to 10,000 chunks, and holds no object above 5 TB
_CHECKED_BYTES = 4 << 20  # read at once


@dataclass
class StagedFile:
    """A finished file of the export that has not been moved into place yet."""

    names: list[str]  # in the work folder; several if the store has yet to join them
    size: int = 0
    sha256: str = ""  # if its format lists that
    counts: Counter[str] = field(default_factory=Counter)  # as its `write` gave them


@dataclass(frozen=True)
class _InOwnFile:
    """Writes a whole file, or a chunk that is an object of its own."""

    name: str  # in the work folder
    content: OutputFile | FileChunk
    hashed: bool = False

    def write(self, folder: Folder) -> Receipt:
        with folder.writing(self.name) as file:
            counts = self.content.write(file)
            file.flush()
            written = Source.at(file.name)
            facts = {"sha256": written.sha256() if self.hashed else "", "counts": dict(counts or {})}
            return Receipt(staged={self.name: written.size}, facts=facts)


@dataclass(frozen=True)
class _InSharedFile:
    """Writes a chunk into a local file that other units write too."""

    name: str  # in the work folder
    content: FileChunk
    file_size: int

    def write(self, folder: Folder) -> Receipt:
        checksum = xxh3_64()
        with open(os.open(folder / self.name, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666), "wb") as file:
            if os.fstat(file.fileno()).st_size != self.file_size:
                file.truncate(self.file_size)
            file.seek(self.content.offset)
            for block in map(as_bytes, self.content.blocks()):
                heartbeat.beat()
                checksum.update(block)
                file.write(block)
            file.flush()
            os.fsync(file.fileno())
        return Receipt(staged={self.name: self.file_size}, facts={"checksum": checksum.hexdigest()})

    def read_checksum(self, folder: Folder) -> str:
        checksum, source = xxh3_64(), Source(folder / self.name, self.file_size)
        for low, high in ranges(self.content.offset, self.content.offset + self.content.size, _CHECKED_BYTES):
            checksum.update(source.read(low, high - low))
        return checksum.hexdigest()


def stage_outputs(build: Build, outputs: list[OutputFile]) -> dict[str, StagedFile]:
    """Write an export's files into the work folder. Gives them by their final names."""
    named = [(output.name, task) for output in outputs for task in _tasks_of(build, output)]
    folder, tasks = build.folder, [task for _, task in named]
    units = [NumberedUnit(number, task.content.size, str(task.content)) for number, task in enumerate(tasks)]
    staged_names = [task.name for task in tasks]
    receipts = list(build.receipts("export", lambda unit: tasks[unit.number].write(folder), units, staged_names))
    shared = {unit: task for unit, task in zip(units, tasks, strict=True) if isinstance(task, _InSharedFile)}
    _read_back(build, shared, receipts)

    files = {output.name: StagedFile([]) for output in outputs}
    for (name, task), receipt in zip(named, receipts, strict=True):
        file = files[name]
        if task.name not in file.names[-1:]:  # the chunks in a shared file have one name
            file.names.append(task.name)
            file.size += receipt.staged[task.name]
        file.sha256 = receipt.facts.get("sha256", "")
        file.counts.update(receipt.facts.get("counts", {}))
    return files


def stage_bytes(build: Build, name: str, data: bytes) -> StagedFile:
    """Write one small file into the work folder, from the driver."""
    build.folder.write(staged_name := _staged_name(build, name), data)
    return StagedFile([staged_name], len(data))


def _tasks_of(build: Build, output: OutputFile) -> list[_InOwnFile | _InSharedFile]:
    name, folder = _staged_name(build, output.name), build.folder
    if not (output.cut and output.size > CHUNK_BYTES and (folder.is_local or is_s3(folder.url))):
        return [_InOwnFile(name, output, output.hashed)]
    chunks = output.cut(CHUNK_BYTES)
    if folder.is_local:
        return [_InSharedFile(name, chunk, output.size) for chunk in chunks]
    return [_InOwnFile(_staged_name(build, output.name, chunk.offset), chunk) for chunk in chunks]


def _staged_name(build: Build, *identity: object) -> str:
    return build.output.work.staged_name(hash_json([versions(), build.request.digest, identity])[:32])


def _read_back(build: Build, tasks: dict[NumberedUnit, _InSharedFile], receipts: list[Receipt]) -> None:
    """Check the chunks in shared files. Some mounted buckets keep only one machine's writes to a file, in silence."""
    folder = build.folder
    checksums = build.workers.run_all("check", lambda unit: tasks[unit].read_checksum(folder), list(tasks))
    for unit, checksum in zip(tasks, checksums, strict=True):
        if checksum != receipts[unit.number].facts["checksum"]:
            folder.remove([tasks[unit].name])
            raise MachineError(
                f"{folder.url} has not kept what was written to {unit}. If several machines cannot write one "
                "file there, export to a URL, or with --workers 1."
            )
