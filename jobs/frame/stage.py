"""One pass of a job over its units, which resumes by itself.

A unit writes its shards to the output and answers with a small receipt, so no data crosses the driver. The receipt is
stored under a name that hashes the unit, the stage's settings, our own code and the libraries' versions. A later run
that arrives at the same name, and finds the unit's files, does not run it again.

A stored receipt is its JSON and then a line with the checksum of that. Receipts are not synced, so a power cut can tear
one, and a changed digit would go into the manifest. So a receipt that fails its checksum is void.
"""

import contextlib
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import msgspec
from xxhash import xxh3_128_hexdigest

from shardmill.formats.dataset.ledger import Ledger
from shardmill.formats.dataset.provenance import Tally
from shardmill.formats.dataset.work import JobFiles
from shardmill.formats.table import Shard
from shardmill.formats.table.digest import hash_json
from shardmill.jobs.frame.workers import U, Unit, Workers, versions
from shardmill.storage.array_files import StoredArrays
from shardmill.storage.folder import WORK, Folder


class FirstLoss(msgspec.Struct):
    """A unit's first bad row. Only the driver can turn its position into a line of a file."""

    piece: int
    position: int
    cause: str
    beside_sound_rows: bool = False  # whether the unit has seen any row that it could take
    in_user_code: bool = False


class Receipt(msgspec.Struct):
    """All that a unit sends back to the driver: the names of its files, and its counts."""

    shards: dict[str, list[Shard]] = {}  # by split, or by whatever the job calls them
    ledger: Ledger = msgspec.field(default_factory=Ledger)
    tallies: list[Tally] = []  # one for each piece of the unit
    losses: list[Shard] = []
    first_loss: FirstLoss | None = None
    halted: bool = False  # whether the unit stopped at that loss, and so is not finished
    facts: dict[str, Any] = {}  # whatever else its merge needs
    beside: dict[str, list[Shard]] = {}  # extra columns for the rows of `shards`
    staged: dict[str, int] = {}  # the sizes of the files that it has written, if they are no arrays

    def has_its_files(self, arrays: StoredArrays, staged: dict[str, int]) -> bool:
        shards = chain(*self.shards.values(), *self.beside.values(), self.losses)
        return all(shard.is_among(arrays) for shard in shards) and self.staged.items() <= staged.items()


def shards_in(receipts: Iterable[Receipt], name: str) -> Iterator[Shard]:
    """The shards that the receipts list under this name, in order."""
    return (shard for receipt in receipts for shard in receipt.shards[name])


@dataclass(frozen=True)
class NumberedUnit:
    """A stand-in for a unit that is no plain data. The work holds the real ones, which the settings must describe."""

    number: int
    size: int
    name: str

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True, slots=True)
class _NamedUnit:
    unit: Unit
    receipt_name: str

    @property
    def size(self) -> int:
        return self.unit.size

    def __str__(self) -> str:
        return str(self.unit)


def _run_and_store(work: Callable[[Any], Receipt], folder: Folder, named: _NamedUnit) -> bytes:
    """The worker stores the receipt, so that a unit which finishes after the driver's death counts too."""
    receipt = work(named.unit)
    data = msgspec.json.encode(receipt)
    if not receipt.halted:
        folder.write(named.receipt_name, _with_checksum(data), durable=False)
    return data


def _with_checksum(data: bytes) -> bytes:
    return data + b"\n" + xxh3_128_hexdigest(data).encode()


class Stage:
    """A stage's units, each with the name of its receipt. Jobs use this through `Build.receipts`."""

    def __init__(
        self, label: str, work: Callable[[U], Receipt], units: Sequence[U], settings: object, files: JobFiles
    ) -> None:
        """`settings` is all that shapes a unit's output, besides the unit itself."""
        self._label, self._files, self._work = label, files, partial(_run_and_store, work, files.folder)
        salt = hash_json([versions(), label, settings]).encode()
        keys = (xxh3_128_hexdigest(salt + msgspec.msgpack.encode(unit)) for unit in units)
        self._units = [_NamedUnit(unit, files.receipt_name(key)) for unit, key in zip(units, keys, strict=True)]

    @property
    def receipt_names(self) -> list[str]:
        return [unit.receipt_name for unit in self._units]

    def finished(self, accept_losses: bool) -> dict[int, bytes]:
        """The receipts that earlier runs have left and that still stand, by their units' numbers.

        The receipts stay encoded, which takes a fifth of the memory. One that is damaged, or has lost its files, is
        deleted.
        """
        folder, stored = self._files.folder, set(self._files.receipts())
        names = {number: name for number, name in enumerate(self.receipt_names) if name in stored}
        if not names:
            return {}
        staged = {name: size for name, size in folder.sizes(WORK).items() if name not in stored}
        arrays = StoredArrays(folder)
        finished, void = {}, []
        for number, content in zip(names, folder.read_many(list(names.values())), strict=True):
            data = (content or b"").partition(b"\n")[0]
            receipt = msgspec.json.decode(data, type=Receipt) if content == _with_checksum(data) else None
            if not (receipt and receipt.has_its_files(arrays, staged)):
                void.append(names[number])
            elif accept_losses or not receipt.first_loss:
                finished[number] = data
        folder.remove(void)
        return finished

    def receipts(self, workers: Workers, finished: dict[int, bytes], gpu: bool) -> Generator[Receipt]:
        """Run the units that are not in `finished`, and give every receipt in order, removing it from there."""
        missing = [number for number in range(len(self._units)) if number not in finished]
        done_bytes = sum(self._units[number].size for number in finished)
        results = workers.run(self._label, self._work, [self._units[number] for number in missing], done_bytes, gpu)
        with contextlib.closing(results):
            for number in range(len(self._units)):
                while number not in finished:
                    place, data = next(results)
                    finished[missing[place]] = data
                yield msgspec.json.decode(finished.pop(number), type=Receipt)
