"""The life of a dataset under a job: decide what the command means, resume its units, and swap the manifest."""

import contextlib
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import msgspec
from xxhash import xxh3_128_hexdigest

from shardmill.formats.dataset import Dataset
from shardmill.formats.digest import hash_json
from shardmill.formats.errors import DataError, require
from shardmill.formats.manifest import VERSION, Ledger, Manifest
from shardmill.formats.provenance import Tally
from shardmill.formats.storage import WORK, Folder
from shardmill.formats.table import ARRAYS, Shard
from shardmill.jobs.runner import Runner
from shardmill.jobs.workspace import U, Unit, Workspace

_PLAN = f"{WORK}/plan.json"


@dataclass(frozen=True, kw_only=True)
class Mode:
    """How any job treats its output and its errors."""

    append: bool = False
    overwrite: bool = False
    skip_errors: bool = False
    dry_run: bool = False
    quiet: bool = False

    def __post_init__(self) -> None:
        require(not (self.append and self.overwrite), "--append and --overwrite exclude each other.")


@dataclass
class Outcome:
    """What a command did, beyond what the dataset says of itself."""

    status: str = "written"  # or appended, unchanged, planned
    units: int = 0
    resumed_units: int = 0
    remarks: list[str] = field(default_factory=list)
    passed_over: list[str] = field(default_factory=list)
    plan: dict[str, Any] = field(default_factory=dict)  # a dry run's findings
    files: list[str] = field(default_factory=list)  # an export's


class Receipt(msgspec.Struct):
    """All that a unit sends back."""

    shards: dict[str, list[Shard]] = {}  # by split
    ledger: Ledger = msgspec.field(default_factory=Ledger)
    tallies: list[Tally] = []  # one for each piece of the unit
    losses: list[Shard] = []
    first_loss: tuple[int, int, str] | None = None  # piece, position, cause
    halted: bool = False  # at that loss, so this is no finished unit
    facts: dict[str, Any] = {}  # whatever else its merge needs


class Plan(msgspec.Struct):
    """Left in an unfinished output, to say what was under way."""

    request: str
    tokenizer: str | None
    receipts: list[str]


def read_plan(folder: Folder) -> Plan | None:
    try:
        return msgspec.json.decode(folder.read(_PLAN) or b"", type=Plan)
    except msgspec.DecodeError:
        return None


def units_done(folder: Folder, plan: Plan) -> int:
    return len(folder.sizes(WORK).keys() & set(plan.receipts))


@dataclass(frozen=True)
class _Keyed:
    unit: Unit
    receipt: str

    @property
    def size(self) -> int:
        return self.unit.size

    def __str__(self) -> str:
        return str(self.unit)


@dataclass
class _Recorded:
    """The worker stores the receipt, so that work finished after the driver's death counts too."""

    work: Callable[[Any], Receipt]
    folder: Folder

    def __call__(self, keyed: _Keyed) -> Receipt:
        receipt = self.work(keyed.unit)
        if not receipt.halted:
            self.folder.write(keyed.receipt, msgspec.json.encode(receipt), durable=False)
        return receipt


class Build(Workspace):
    def __init__(self, folder: Folder, runner: Runner, mode: Mode) -> None:
        super().__init__(folder, runner, mode.quiet)
        self.mode, self.outcome = mode, Outcome()
        self.request = ""
        self._tokenizer: str | None = None
        self._planned = False

    def __enter__(self) -> Self:
        if not self.mode.dry_run:
            super().__enter__()
        try:
            if not self.open_existing(self.mode.overwrite) and self.mode.append:
                self._refuse_foreign_files()
        except BaseException:
            super().__exit__(None, None, None)
            raise
        return self

    @property
    def base(self) -> Dataset | None:
        """The dataset being appended to."""
        return self.existing if self.mode.append else None

    def expect_work(self, always: bool = False) -> None:
        """Start the runner now, behind the planning, unless the command looks like a repetition."""
        if not self.mode.dry_run and (always or self.existing is None or self.mode.append or self.mode.overwrite):
            self.runner.warm()

    def begin(self, request: object, tokenizer: str | None = None) -> bool:
        """Name the command by all that shapes its result. False if that result is already there."""
        self.request, self._tokenizer = hash_json(request), tokenizer
        if self.mode.overwrite:
            return True
        plan = read_plan(self.folder)
        if self.existing and self.existing.manifest.request == self.request:
            if plan and plan.request == self.request and not self.mode.dry_run:  # killed while tidying
                self.sweep(self.existing.manifest, set(self.existing.files()), self.folder.sizes(ARRAYS))
            return self.nothing_to_do("This command has already been run.")
        if self.existing and not self.mode.append:
            raise DataError(
                f"{self.folder.url} already holds a dataset, made from other inputs or options. "
                "Pass --append to add to it, or --overwrite to replace it."
            )
        if not self.existing and plan and plan.tokenizer != tokenizer and units_done(self.folder, plan):
            raise DataError(
                f"{self.folder.url} holds unfinished work made with another tokenizer. "
                "Resume with that tokenizer, or pass --overwrite to start again."
            )
        return True

    def nothing_to_do(self, why: str) -> bool:
        self.outcome.status = "unchanged"
        self.outcome.remarks.append(f"Nothing to do. {why}")
        return False

    def planned(self, units: int, plan: dict[str, Any]) -> None:
        """End a dry run."""
        self.outcome.status, self.outcome.units, self.outcome.plan = "planned", units, plan

    def receipts(
        self, label: str, work: Callable[[U], Receipt], units: Sequence[U], settings: object, gpu: bool = False
    ) -> Generator[Receipt]:
        """Each unit's receipt, in order: the stored one if the same unit was done with the same settings."""
        salt = hash_json([VERSION, settings]).encode()
        keyed = [_Keyed(u, f"{WORK}/{xxh3_128_hexdigest(salt + msgspec.msgpack.encode(u))}.json") for u in units]
        ready = self._stored(keyed)
        if not self._planned:
            self._planned, self.outcome.units, self.outcome.resumed_units = True, len(units), len(ready)
            plan = Plan(self.request, self._tokenizer, [unit.receipt for unit in keyed])
            self.folder.write(_PLAN, msgspec.json.encode(plan), durable=False)
        missing = [number for number in range(len(units)) if number not in ready]
        done_bytes = sum(units[number].size for number in ready)
        results = self.run(label, _Recorded(work, self.folder), [keyed[n] for n in missing], done_bytes, gpu)
        with contextlib.closing(results):
            for number in range(len(units)):
                while number not in ready:
                    finished, receipt = next(results)
                    ready[missing[finished]] = receipt
                yield ready.pop(number)

    def commit(self, manifest: Manifest, keep_existing: bool) -> None:
        super().commit(manifest, keep_existing)
        self.outcome.status = "appended" if self.base else "written"

    def _refuse_foreign_files(self) -> None:
        names = self.folder.sizes()
        for name, format_ in (
            ("dataset.json", "int32"),
            ("train.idx", "megatron"),
            ("train.bin", "freqtok"),
            ("train.npy", "npy"),
        ):
            if name in names:
                raise DataError(
                    f"{self.folder / name} is not a shardmill dataset, so it cannot be appended to. First run: "
                    f"shardmill import {self.folder.url} --format {format_} --tokenizer NAME --out NEW_FOLDER"
                )

    def _stored(self, keyed: list[_Keyed]) -> dict[int, Receipt]:
        names = self.folder.sizes(WORK)
        numbers = [number for number, unit in enumerate(keyed) if unit.receipt in names]
        present, ready = self.folder.sizes(ARRAYS) if numbers else {}, {}
        for number, data in zip(numbers, self.folder.read_many([keyed[n].receipt for n in numbers]), strict=True):
            with contextlib.suppress(msgspec.DecodeError):  # receipts are not synced, so a power cut can tear one
                receipt = msgspec.json.decode(data or b"", type=Receipt)
                if all(s.is_among(present) for shards in (*receipt.shards.values(), receipt.losses) for s in shards):
                    ready[number] = receipt
        return ready
