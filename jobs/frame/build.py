"""The life of a dataset under a job: decide what the command means, resume its units, and swap the manifest.

Earlier work is reused at two levels. A finished dataset stands if it is whole and was made by the same request, which
is decided here. Finished units are a `Stage`'s concern.
"""

import contextlib
import tempfile
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any

import msgspec

from shardmill.base.errors import RESUME, DataError, MachineError
from shardmill.base.heartbeat import say
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.attachments import describe_by_role
from shardmill.formats.dataset.manifest import Manifest
from shardmill.formats.dataset.output import Output
from shardmill.formats.dataset.work import DATASET_JOB, Plan
from shardmill.formats.table import Table
from shardmill.jobs.frame.mode import Mode, Outcome
from shardmill.jobs.frame.request import EARLIER_HASH, USER_CODE, Request
from shardmill.jobs.frame.runner import InlineRunner, Runner
from shardmill.jobs.frame.stage import Receipt, Stage
from shardmill.jobs.frame.workers import U, Workers
from shardmill.storage.files import Source
from shardmill.storage.folder import Folder

ALREADY_RUN = "This command has already been run."
# Gives a manifest whose selections fit the rest of it. It is also given the datasets that are about to be committed.
Refresh = Callable[["Build", Manifest, Mapping[str, Dataset]], Manifest]


class NothingToStore(DataError):
    """All the work is done, so resuming would end in the same way."""


class Build:
    """What a job is handed: its output under the lock, its workers, and the outcome that it reports."""

    request: Request  # once it has been named

    def __init__(
        self, folder: Folder, runner: Runner, mode: Mode, job: str = DATASET_JOB, refresh: Refresh | None = None
    ) -> None:
        """A job that can change a dataset's attributes or selections needs `refresh`."""
        self.folder, self.mode, self.outcome, self._refresh = folder, mode, Outcome(), refresh
        self.output = Output(folder, job, takes_lock=not mode.dry_run)
        self.workers = Workers(runner, self.output, mode.quiet)
        self._work = self.output.work
        self._earlier_plan: Plan | None = None
        self._plan: Plan | None = None  # while this run's is stored, and not being committed
        self._doubt: str | None = None  # why a dataset that this request made is being made again
        self._is_damaged = False

    @contextlib.contextmanager
    def running(self, on_a_dataset: bool = True) -> Iterator[None]:
        with self.output, self.workers:
            if on_a_dataset:
                existing = self.output.open_existing(self.mode.overwrite)
                if self.mode.append and not existing:
                    self._refuse_foreign_files()
            self._earlier_plan = self._work.read_plan()
            try:
                yield
            except (DataError, MachineError) as error:
                if self._plan:
                    self._settle_failed_plan(self._plan, error)
                raise

    @property
    def existing(self) -> Dataset | None:
        """The dataset that was there when the job began."""
        return self.output.existing

    @property
    def base(self) -> Dataset | None:
        """The dataset being appended to."""
        return self.existing if self.mode.append else None

    @property
    def unfinished_options(self) -> dict[str, Any]:
        """The options of an earlier run whose units this one may take up."""
        plan = self._earlier_plan
        return plan.options if plan and (plan.overwriting or not self.mode.overwrite) else {}

    def expect_work(self, always: bool = False) -> None:
        """Start the runner now, behind the planning, unless the command looks like a repetition."""
        if not self.mode.dry_run and (always or self.existing is None or self.mode.append or self.mode.overwrite):
            self.workers.runner.warm()

    def work_here(self) -> None:
        """For so little work that starting Ray would take longer."""
        self.workers.runner = InlineRunner()

    @contextlib.contextmanager
    def staging(self) -> Iterator[Output]:
        """Where inputs that exist only in this process are put for the workers. A dry run writes to no output."""
        if not self.mode.dry_run:
            yield self.output
            return
        with tempfile.TemporaryDirectory() as folder, Output(Folder(folder)) as output:
            yield output

    def name(self, request: Request) -> None:
        self.request, self.workers.run_name = request, request.digest

    def begin(self, request: Request) -> bool:
        """For a job that makes or extends the rows. False if its result is already there."""
        self.name(request)
        if self.mode.overwrite:
            self._warn_of_attachments()
        elif self.existing:
            return self._begin_on(self.existing)
        elif (plan := self._earlier_plan) and plan.tokenizer != request.tokenizer and self._work.units_done(plan):
            raise DataError(
                f"{self.folder.url} holds unfinished work made with another tokenizer. "
                "Resume with that tokenizer, or pass --overwrite to start again."
            )
        return True

    def already_done(self, why: str = ALREADY_RUN) -> None:
        """Nothing to do, unless the run that did it was killed while tidying."""
        was_cut_short = self._earlier_plan and self._earlier_plan.request == self.request.digest
        if self.existing and was_cut_short and not self.mode.dry_run:
            self.output.tidy(self.existing)
        self.nothing_to_do(why)

    def nothing_to_do(self, why: str) -> None:
        self.outcome.status = "unchanged"
        self.outcome.remarks.append(f"Nothing to do. {why}")

    def refuse_old_losses(self, dataset: Dataset, sources: Sequence[Source]) -> None:
        """Without --skip-errors, a command that succeeds has lost nothing."""
        urls = {source.url for source in sources}
        latest_entries = {entry.url: entry for entry in dataset.provenance if entry.url in urls}
        with_losses = [entry for entry in latest_entries.values() if entry.taken.lost]
        if with_losses and not self.mode.skip_errors:
            count, first = sum(entry.taken.lost for entry in with_losses), with_losses[0]
            raise DataError(
                f"{self.folder.url} was made with --skip-errors, and lost {count:,} rows or files of these inputs, "
                f"the first in {first.name}. `shardmill info --losses` lists them. Pass --skip-errors to accept "
                "that, or build it again with --overwrite to try them again."
            )

    def warn(self, message: str) -> None:
        """Before the work, while Ctrl-C still helps, and again in the summary."""
        self.outcome.remarks.append(message)
        self.tell(message)

    def tell(self, message: str) -> None:
        """What will no longer matter when the job has ended."""
        if not self.mode.quiet:
            say(message)

    def planned(self, units: int, plan: dict[str, Any]) -> None:
        """End a dry run."""
        self.outcome.status, self.outcome.units, self.outcome.plan = "planned", units, plan

    def store_plan(self, first_stage: dict[str, list[str]] | None = None) -> None:
        """This comes before the job's first array."""
        earlier, request = self._earlier_plan, self.request
        self._plan = Plan(
            request.digest, request.title, request.tokenizer, self.mode.overwrite, first_stage or {}, request.options
        )
        if self.mode.overwrite and not (earlier and earlier.overwriting):
            if finished := self._work.receipts():
                self.warn(
                    f"--overwrite starts afresh, without the {len(finished):,} units that an earlier run finished."
                )
                self.folder.remove(finished)
        elif earlier and self._differs_from(earlier, self._plan):
            unusable = set(self._work.receipts()) - set(self._plan.receipts)
            if unusable:
                self.warn(
                    f"An earlier run finished {len(unusable):,} units with other inputs, options or code. They are "
                    "not used, and are deleted when this job finishes."
                )
        self._work.write_plan(self._plan)
        self.output.probe_the_store()

    @staticmethod
    def _differs_from(earlier: Plan, plan: Plan) -> bool:
        if not plan.stages:
            return earlier.request != plan.request
        earlier_first_stage = next(iter(earlier.stages.values()), [])
        return earlier_first_stage != plan.receipts

    def receipts(
        self, label: str, work: Callable[[U], Receipt], units: Sequence[U], settings: object, gpu: bool = False
    ) -> Generator[Receipt]:
        """Run a stage. Gives each unit's receipt, in order: the stored one if it was done in the same way before."""
        stage = Stage(label, work, units, settings, self._work)
        if self._plan is None:
            self.store_plan({label: stage.receipt_names})
        else:
            self._plan.stages[label] = stage.receipt_names
            self._work.write_plan(self._plan)
        finished = stage.finished(accept_losses=self.mode.skip_errors)
        if not self.outcome.stages:
            self.outcome.units, self.outcome.resumed_units = len(units), len(finished)
        self.outcome.stages[label] = {"units": len(units), "resumed_units": len(finished)}
        yield from stage.receipts(self.workers, finished, gpu)

    def commit_rows(self, manifest: Manifest) -> None:
        """End a job that makes or extends the rows."""
        request, base = self.request, self.base
        manifest.request, manifest.command = request.digest, request.options
        if base and (earlier_hash := request.earlier_hash_of_its_function(base.manifest)):
            manifest.command = manifest.command | {EARLIER_HASH: earlier_hash}
        manifest.revision = min(request.revision, base.manifest.revision) if base else request.revision
        if self._doubt and self.existing:
            if not self._has_the_content_of(manifest, self.existing.manifest):
                raise DataError(
                    f"{self._doubt} Making it again gave other content, so it was left as it is. "
                    "Pass --overwrite to replace it."
                )
            if not self._is_damaged:
                _keep_equal_tables(manifest, self.existing.manifest)
            self.outcome.remarks.append("The content is the same as before.")
        if base:
            if outgrown := {name: a for name, a in base.manifest.attachments.items() if name not in request.keeps}:
                self.outcome.remarks.append(
                    f"The new rows are not in {describe_by_role(outgrown)}. Run the same commands again to add them."
                )
            manifest = manifest.with_attachments(outgrown | manifest.attachments)
        else:
            manifest = self.output.with_attachments_kept(manifest)
        manifest = self.with_fresh_selections(manifest)
        self.commit(manifest, keep_existing=bool(base or self._doubt) and not self._is_damaged)

    def _has_the_content_of(self, manifest: Manifest, earlier: Manifest) -> bool:
        """The same rows, with the same values in the attributes that are made along with them."""
        kept = [name for name in self.request.keeps if name in earlier.attributes]
        has_its_values = all(manifest.attributes[name].content == earlier.attributes[name].content for name in kept)
        return has_its_values and manifest.content_fingerprint() == earlier.fingerprint

    def with_fresh_selections(self, manifest: Manifest, pending: Mapping[str, Dataset] | None = None) -> Manifest:
        """Before a commit: make again each selection that this manifest would leave stale, or raise."""
        if not (self.existing and self._refresh):
            return manifest
        return self._refresh(self, manifest, pending or {})

    def commit(self, manifest: Manifest, keep_existing: bool) -> None:
        self._plan = None
        self.output.commit(manifest, keep_existing)
        self.outcome.status = "appended" if self.base else "written"

    def discard_work(self) -> None:
        """End a job that writes no dataset."""
        if self._plan or self._earlier_plan:
            self._plan = None
            self._work.remove_all()

    def _warn_of_attachments(self) -> None:
        """Whether a replacement has the same rows, and so keeps them, shows only when the work is done."""
        if self.existing is None:
            return
        present = self.existing.manifest
        made_again = [name for name, each in present.attributes.items() if each.is_kept and name in self.request.keeps]
        others = {name: each for name, each in present.attachments.items() if name not in made_again}
        if present.kind != self.request.kind or others.keys() & set(self.request.keeps):
            self.output.refuse_to_lose_attachments(kept=made_again)
        if others:
            self.tell(
                f"{self.folder.url} has {describe_by_role(others)}. If the rows turn out to be others, the job stops "
                "before it replaces them, and keeps its work."
            )

    def _begin_on(self, existing: Dataset) -> bool:
        """True for an append, and for the same command where its dataset is damaged or outdated."""
        kept = [attribute for attribute in existing.manifest.attributes.values() if attribute.is_kept]
        damage = existing.damage(existing.manifest.own_tables() + [t for each in kept for t in each.tables()])
        if damage and self.mode.append:
            raise DataError(f"{damage} Restore it from a copy, or build the dataset again with --overwrite.")
        has_lost_its_sources = damage and existing.damage([existing.manifest.sources])
        entries = [] if has_lost_its_sources else list(existing.provenance)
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
        if dropped := [name for name in self.request.keeps if name not in existing.manifest.attachments]:
            if self.mode.append:
                return True  # which its job refuses
            damage = damage or f"The attribute {dropped[0]!r} has been dropped."
        if is_outdated:
            doubt = f"{self.folder.url} was made by a release that computed its rows in another way."
        elif self.request.cannot_tell_its_function_in(existing.manifest):
            doubt = f"{self.folder.url} was made by a release that knew a --map function by another kind of hash."
        else:
            doubt = None
        if not damage:
            self.refuse_old_losses(existing, self.request.sources)
            if self.mode.append or not doubt:
                self._report_damaged_attachments(existing)
                self.already_done()
                return False
        self._is_damaged = bool(damage)
        self._doubt = damage or doubt
        self.warn(f"{self._doubt} It is being made again, and is replaced only by the same content.")
        return True

    def _report_damaged_attachments(self, dataset: Dataset) -> None:
        if dataset.manifest.attachments and dataset.damage():
            for name, attachment in dataset.manifest.attachments.items():
                if damage := dataset.damage(attachment.tables()):
                    advice = "Run its command again to mend it."
                    self.outcome.remarks.append(f"The {attachment.role} {name!r} is damaged: {damage} {advice}")

    def _settle_failed_plan(self, plan: Plan, error: Exception) -> None:
        """Leave what the next run should find, and say what that run will do."""
        if isinstance(error, DataError) and self._earlier_plan is None and not self._work.receipts():
            self.folder.remove([self._work.plan_name])
            return
        if isinstance(error, NothingToStore) and USER_CODE not in str(error):
            return
        outlook = RESUME
        if self.request.runs_user_code and USER_CODE in str(error):
            # The mend may be an edit of a file that the function reads, which we cannot see.
            outlook += " If you change a file that the function reads, pass --overwrite, so that all is done again."
            if plan.overwriting:
                self._work.write_plan(msgspec.structs.replace(plan, overwriting=False))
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


def _keep_equal_tables(manifest: Manifest, earlier: Manifest) -> None:
    """Tables that came out the same stay in their files. If all did, whatever could read the dataset still can."""

    def kept(table: Table, old: Table | None) -> Table:
        return old if old and old.shards == table.shards else table

    manifest.splits = {name: kept(table, earlier.splits.get(name)) for name, table in manifest.splits.items()}
    manifest.sources, manifest.losses = kept(manifest.sources, earlier.sources), kept(manifest.losses, earlier.losses)
    if manifest.own_tables() == earlier.own_tables():
        manifest.version = earlier.version
