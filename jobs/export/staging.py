"""Writing an export's files out of sight, as units that resume.

A file is one unit, unless it is long and its format says where each byte goes. It is then cut into pieces. On a disk
the pieces are written into one file, and on S3 the store joins them, so no byte is copied through the driver.
"""

import os
from dataclasses import dataclass

from xxhash import xxh3_64

from shardmill.base.arrays import ranges
from shardmill.base.errors import MachineError
from shardmill.base.heartbeat import heartbeat
from shardmill.formats.table.digest import hash_json
from shardmill.jobs.export.parts import Part, Piece, as_bytes
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.stage import NumberedUnit, Receipt
from shardmill.jobs.frame.workers import versions
from shardmill.storage.files import Source
from shardmill.storage.folder import Folder
from shardmill.storage.remote import is_s3

PIECE_BYTES = 1 << 30  # S3 joins up to 10,000, and holds no object above 5 TB
_CHECKED_BYTES = 4 << 20  # read at once


@dataclass
class StagedFile:
    names: list[str]  # in the work folder; several if the store has yet to join them
    size: int = 0
    sha256: str = ""  # if its format lists that


@dataclass(frozen=True)
class _Alone:
    """A whole file, or a piece that is an object of its own."""

    name: str
    part: Part | Piece
    hashed: bool = False

    def write(self, folder: Folder) -> Receipt:
        with folder.writing(self.name) as file:
            self.part.write(file)
            file.flush()
            written = Source.at(file.name)
            return Receipt(staged={self.name: written.size}, facts={"sha256": written.sha256() if self.hashed else ""})


@dataclass(frozen=True)
class _InSharedFile:
    name: str
    part: Piece
    file_size: int

    def write(self, folder: Folder) -> Receipt:
        checksum = xxh3_64()
        with open(os.open(folder / self.name, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666), "wb") as file:
            if os.fstat(file.fileno()).st_size != self.file_size:
                file.truncate(self.file_size)
            file.seek(self.part.offset)
            for block in map(as_bytes, self.part.blocks()):
                heartbeat.beat()
                checksum.update(block)
                file.write(block)
            file.flush()
            os.fsync(file.fileno())
        return Receipt(staged={self.name: self.file_size}, facts={"checksum": checksum.hexdigest()})

    def read_checksum(self, folder: Folder) -> str:
        checksum, source = xxh3_64(), Source(folder / self.name, self.file_size)
        for low, high in ranges(self.part.offset, self.part.offset + self.part.size, _CHECKED_BYTES):
            checksum.update(source.read(low, high - low))
        return checksum.hexdigest()


@dataclass
class _Tasks:
    folder: Folder
    tasks: list[_Alone | _InSharedFile]

    def write(self, unit: NumberedUnit) -> Receipt:
        return self.tasks[unit.number].write(self.folder)

    def read_checksum(self, unit: NumberedUnit) -> str:
        task = self.tasks[unit.number]
        assert isinstance(task, _InSharedFile)
        return task.read_checksum(self.folder)


def stage_parts(build: Build, parts: list[Part]) -> dict[str, StagedFile]:
    owned = [(part, task) for part in parts for task in _tasks_of(build, part)]
    work = _Tasks(build.folder, [task for _, task in owned])
    units = [NumberedUnit(number, task.part.size, str(task.part)) for number, task in enumerate(work.tasks)]
    receipts = list(build.receipts("export", work.write, units, [task.name for task in work.tasks]))
    in_shared_files = [unit for unit in units if isinstance(work.tasks[unit.number], _InSharedFile)]
    _check_shared_files(build, work, in_shared_files, receipts)

    files = {part.name: StagedFile([]) for part in parts}
    for (part, task), receipt in zip(owned, receipts, strict=True):
        file = files[part.name]
        if not file.names or file.names[-1] != task.name:  # the pieces in a shared file have one name
            file.names.append(task.name)
            file.size += receipt.staged[task.name]
        file.sha256 = receipt.facts.get("sha256", "")
    return files


def stage_bytes(build: Build, name: str, data: bytes) -> StagedFile:
    build.folder.write(staged_name := _staged_name(build, name), data)
    return StagedFile([staged_name], len(data))


def _tasks_of(build: Build, part: Part) -> list[_Alone | _InSharedFile]:
    name, folder = _staged_name(build, part.name), build.folder
    if not (part.cut and part.size > PIECE_BYTES and (folder.is_local or is_s3(folder.url))):
        return [_Alone(name, part, part.hashed)]
    pieces = part.cut(PIECE_BYTES)
    if folder.is_local:
        return [_InSharedFile(name, piece, part.size) for piece in pieces]
    return [_Alone(_staged_name(build, part.name, piece.offset), piece) for piece in pieces]


def _staged_name(build: Build, *identity: object) -> str:
    return build.output.work.staged_name(hash_json([versions(), build.request.digest, identity])[:32])


def _check_shared_files(build: Build, work: _Tasks, units: list[NumberedUnit], receipts: list[Receipt]) -> None:
    """Some mounted buckets keep only one machine's writes to a file, and say nothing."""
    for unit, checksum in zip(units, build.workers.run_all("check", work.read_checksum, units), strict=True):
        if checksum != receipts[unit.number].facts["checksum"]:
            build.folder.remove([work.tasks[unit.number].name])
            raise MachineError(
                f"{build.folder.url} has not kept what was written to {unit}. If several machines cannot write one "
                "file there, export to a URL, or with --workers 1."
            )
