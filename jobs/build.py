"""The life of a dataset under a job: decide what the command means, resume its units, and swap the manifest.

Earlier work is reused at two levels. A finished dataset stands if it is whole and was made by the same request. A
finished unit stands if its receipt's name matches, which hashes the unit, the job's settings, our own code and the
libraries' versions, and if its files are there.
"""

import contextlib
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import msgspec
from xxhash import xxh3_128_hexdigest

from shardmill.formats.dataset import Dataset
from shardmill.formats.digest import hash_json
from shardmill.formats.errors import DataError, MachineError, require
from shardmill.formats.folder import Condition, Folder
from shardmill.formats.manifest import Ledger, Manifest
from shardmill.formats.provenance import Tally
from shardmill.formats.remote import is_s3
from shardmill.formats.storage import Source
from shardmill.formats.table import ARRAYS, Shard
from shardmill.formats.waiting import say
from shardmill.formats.work import DATASET_JOB, Plan
from shardmill.jobs.request import USER_CODE, Request
from shardmill.jobs.runner import Runner
from shardmill.jobs.workspace import U, Unit, Workspace, versions

ALREADY_RUN = "This command has already been run."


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


class FirstLoss(msgspec.Struct):
    piece: int
    position: int
    cause: str
    beside_sound_rows: bool = False  # whether the unit has seen any row that it could take


class Receipt(msgspec.Struct):
    """All that a unit sends back."""

    shards: dict[str, list[Shard]] = {}  # by split
    ledger: Ledger = msgspec.field(default_factory=Ledger)
    tallies: list[Tally] = []  # one for each piece of the unit
    losses: list[Shard] = []
    first_loss: FirstLoss | None = None
    halted: bool = False  # at that loss, so this is no finished unit
    facts: dict[str, Any] = {}  # whatever else its merge needs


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
    request: Request  # once it has been named

    def __init__(self, folder: Folder, runner: Runner, mode: Mode, job: str = DATASET_JOB) -> None:
        super().__init__(folder, runner, mode.quiet, job)
        self.mode, self.outcome = mode, Outcome()
        self._earlier_plan: Plan | None = None
        self._plan: Plan | None = None  # while this run's is stored, and not being committed
        self._doubt: str | None = None  # why a dataset that this request made is being made again

    def __enter__(self) -> Self:
        if not self.mode.dry_run:
            super().__enter__()
        try:
            if not self.open_existing(self.mode.overwrite) and self.mode.append:
                self._refuse_foreign_files()
            self._earlier_plan = self.work.read_plan()
        except BaseException as error:
            super().__exit__(None, error, None)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if self._plan and isinstance(error, DataError | MachineError):
                self._settle_failed_plan(self._plan, error)
        finally:
            super().__exit__(kind, error, traceback)

    @property
    def base(self) -> Dataset | None:
        """The dataset being appended to."""
        return self.existing if self.mode.append else None

    def expect_work(self, always: bool = False) -> None:
        """Start the runner now, behind the planning, unless the command looks like a repetition."""
        if not self.mode.dry_run and (always or self.existing is None or self.mode.append or self.mode.overwrite):
            self.runner.warm()

    def name(self, request: Request) -> None:
        self.request, self.run_name = request, request.digest

    def begin(self, request: Request) -> bool:
        """For a job that makes or extends the rows. False if its result is already there."""
        self.name(request)
        if self.mode.overwrite:
            if request.kind != "tars":
                self.refuse_to_lose_banks()
        elif self.existing:
            return self._begin_on(self.existing)
        elif (plan := self._earlier_plan) and plan.tokenizer != request.tokenizer and self.work.units_done(plan):
            raise DataError(
                f"{self.folder.url} holds unfinished work made with another tokenizer. "
                "Resume with that tokenizer, or pass --overwrite to start again."
            )
        return True

    def already_done(self, why: str = ALREADY_RUN) -> bool:
        """Nothing to do, unless the run that did it was killed while tidying."""
        was_cut_short = self._earlier_plan and self._earlier_plan.request == self.request.digest
        if self.existing and was_cut_short and not self.mode.dry_run:
            self.tidy(self.existing)
        return self.nothing_to_do(why)

    def nothing_to_do(self, why: str) -> bool:
        self.outcome.status = "unchanged"
        self.outcome.remarks.append(f"Nothing to do. {why}")
        return False

    def refuse_old_losses(self, dataset: Dataset, sources: Sequence[Source]) -> None:
        """Without --skip-errors, a command that succeeds has lost nothing."""
        urls = {source.url for source in sources}
        lost = {entry.url: entry for entry in dataset.provenance if entry.url in urls}  # each one's latest entry
        lost = {url: entry for url, entry in lost.items() if entry.taken.lost}
        if lost and not self.mode.skip_errors:
            count, first = sum(entry.taken.lost for entry in lost.values()), next(iter(lost.values()))
            raise DataError(
                f"{self.folder.url} was made with --skip-errors, and lost {count:,} rows or files of these inputs, "
                f"the first in {first.name}. `shardmill info --losses` lists them. Pass --skip-errors to accept "
                "that, or build it again with --overwrite to try them again."
            )

    def warn(self, message: str) -> None:
        """Before the work, while Ctrl-C still helps, and again in the summary."""
        self.outcome.remarks.append(message)
        if not self.mode.quiet:
            say(message)

    def planned(self, units: int, plan: dict[str, Any]) -> None:
        """End a dry run."""
        self.outcome.status, self.outcome.units, self.outcome.plan = "planned", units, plan

    def store_plan(self, receipts: Sequence[str] = ()) -> None:
        """This comes before the job's first array."""
        earlier, request = self._earlier_plan, self.request
        self._plan = Plan(request.digest, request.title, request.tokenizer, self.mode.overwrite, list(receipts))
        if self.mode.overwrite and not (earlier and earlier.overwriting):
            if finished := self.work.receipts():
                self.warn(
                    f"--overwrite starts afresh, without the {len(finished):,} units that an earlier run finished."
                )
                self.folder.remove(finished)
        elif earlier and earlier.receipts != self._plan.receipts:
            unusable = set(self.work.receipts()) - set(receipts)
            if unusable:
                self.warn(
                    f"An earlier run finished {len(unusable):,} units with other inputs, options or code. They are "
                    "not used, and are deleted when this job finishes."
                )
        self.work.write_plan(self._plan)
        if self.condition is Condition.NONE and is_s3(self.folder.url):
            self.warn("This store has no conditional writes, so run only one job at a time on this output.")

    def receipts(
        self, label: str, work: Callable[[U], Receipt], units: Sequence[U], settings: object, gpu: bool = False
    ) -> Generator[Receipt]:
        """Each unit's receipt, in order: the stored one if the same unit was done in the same way."""
        salt = hash_json([versions(), settings]).encode()
        keyed = [_Keyed(u, self.work.receipt_name(xxh3_128_hexdigest(salt + msgspec.msgpack.encode(u)))) for u in units]
        is_first_stage = self._plan is None
        if is_first_stage:
            self.store_plan([unit.receipt for unit in keyed])
        ready = self._stored(keyed)
        if is_first_stage:
            self.outcome.units, self.outcome.resumed_units = len(units), len(ready)
        missing = [number for number in range(len(units)) if number not in ready]
        done_bytes = sum(units[number].size for number in ready)
        results = self.run(label, _Recorded(work, self.folder), [keyed[n] for n in missing], done_bytes, gpu)
        with contextlib.closing(results):
            for number in range(len(units)):
                while number not in ready:
                    finished, receipt = next(results)
                    ready[missing[finished]] = receipt
                yield ready.pop(number)

    def commit_rows(self, manifest: Manifest) -> None:
        """End a job that makes or extends the rows."""
        request, base = self.request, self.base
        manifest.request, manifest.command = request.digest, request.options
        manifest.revision = min(request.revision, base.manifest.revision) if base else request.revision
        if self._doubt and self.existing:
            if manifest.content_fingerprint() != self.existing.manifest.fingerprint:
                raise DataError(
                    f"{self._doubt} Making it again gave other content, so it was left as it is. "
                    "Pass --overwrite to replace it."
                )
            manifest.version = self.existing.manifest.version  # so that whatever could read it still can
            self.outcome.remarks.append("The content is the same as before.")
        if base:
            manifest.banks = base.manifest.banks
        else:
            self.keep_banks(manifest)
        self.commit(manifest, keep_existing=bool(base or self._doubt))

    def commit(self, manifest: Manifest, keep_existing: bool) -> None:
        self._plan = None
        super().commit(manifest, keep_existing)
        self.outcome.status = "appended" if self.base else "written"

    def _begin_on(self, existing: Dataset) -> bool:
        damage = existing.damage(existing.manifest.own_tables())
        if damage and self.mode.append:
            raise DataError(f"{damage} Restore it from a copy, or build the dataset again with --overwrite.")
        entries = [] if damage and existing.damage([existing.manifest.sources]) else list(existing.provenance)
        difference = self.request.difference(existing.manifest, entries, self.mode.append)
        if difference and not self.mode.append:
            raise DataError(
                f"{self.folder.url} already holds a dataset, made from other inputs or options: {difference}. "
                "Pass --append to add to it, or --overwrite to replace it."
            )
        is_outdated = existing.manifest.revision != self.request.revision
        if difference:
            if is_outdated:
                self.warn(
                    "The rows that the dataset holds were made by an earlier release, which got some inputs wrong. "
                    "They stay as they are: build it again with --overwrite to have all rows made alike."
                )
            return True
        if not damage:
            self.refuse_old_losses(existing, self.request.sources)
        if not damage and (self.mode.append or not is_outdated):
            if damaged_bank := existing.damage() if existing.manifest.banks else None:
                self.outcome.remarks.append(f"A bank is damaged: {damaged_bank} Make it again with --overwrite.")
            return self.already_done()
        self._doubt = damage or f"{self.folder.url} was made by a release that computed its rows in another way."
        self.warn(f"{self._doubt} It is being made again, and is replaced only by the same content.")
        return True

    def _settle_failed_plan(self, plan: Plan, error: Exception) -> None:
        """Leave what the next run should find, and say what that run will do."""
        if isinstance(error, DataError) and self._earlier_plan is None and not self.work.receipts():
            self.folder.remove([self.work.plan_name])
            return
        outlook = "Finished work is kept: run the same command again to resume."
        if self.request.runs_user_code and USER_CODE in str(error):
            # The mend may be an edit of a file that the function reads, which we cannot see.
            outlook += " If you change a file that the function reads, pass --overwrite, so that all is done again."
            if plan.overwriting:
                self.work.write_plan(msgspec.structs.replace(plan, overwriting=False))
                outlook = "The next --overwrite starts afresh, in case you change a file that the function reads."
        error.args = (f"{error}\n{outlook}",)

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
        names = set(self.work.receipts())
        numbers = [number for number, unit in enumerate(keyed) if unit.receipt in names]
        present, ready = self.folder.sizes(ARRAYS) if numbers else {}, {}
        for number, data in zip(numbers, self.folder.read_many([keyed[n].receipt for n in numbers]), strict=True):
            with contextlib.suppress(msgspec.DecodeError):  # receipts are not synced, so a power cut can tear one
                receipt = msgspec.json.decode(data or b"", type=Receipt)
                is_whole = all(s.is_among(present) for part in (*receipt.shards.values(), receipt.losses) for s in part)
                if is_whole and (self.mode.skip_errors or not receipt.first_loss):
                    ready[number] = receipt
        return ready
