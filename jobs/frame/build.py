"""`Build`, which every job is handed: its locked output, its workers, its stages and its report to the user.

A job stores a plan before it writes anything else, so that whatever a kill leaves behind is known to be that job's.
The next run resumes the finished units (`stage.py`), or says why it cannot.
"""

import contextlib
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from shardmill.base.errors import RESUME, Conflict, DataError, MachineError, ShardmillError, counted
from shardmill.base.heartbeat import say
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.manifest import Manifest
from shardmill.formats.dataset.output import Output
from shardmill.formats.dataset.work import DATASET_JOB, Plan
from shardmill.jobs.frame.in_a_recipe import InARecipe
from shardmill.jobs.frame.outcome import Outcome
from shardmill.jobs.frame.recording import brought_up_to_date
from shardmill.jobs.frame.request import Request
from shardmill.jobs.frame.runner import InlineRunner, Runner
from shardmill.jobs.frame.stage import Receipt, Stage
from shardmill.jobs.frame.workers import U, Workers
from shardmill.jobs.options import JobOptions
from shardmill.storage.folder import Folder
from shardmill.storage.scratch import scratch_folder

ALREADY_RUN = "This command has already been run."
# Gives a manifest for each change, whose selections fit the rest of it. It is the work of `with_fresh_selections`.
Refresh = Callable[[Sequence["Change"]], list[Manifest]]
# A file by which another tool's dataset is known, with the format to import it as.
_FOREIGN_FILES = {"dataset.json": "int32", "train.idx": "megatron", "train.bin": "freqtok", "train.npy": "npy"}


class NothingToStore(DataError):
    """A job has done all its work and has no result, so resuming it would end in the same way."""


class UserCodeError(ShardmillError):
    """The user's function has failed. The cure may be to edit a file that it reads, which a resumed job cannot see."""


class UserCodeDataError(UserCodeError, DataError):
    """The user's function has failed on a row."""


class UserCodeMachineError(UserCodeError, MachineError):
    """The user's function has met a fault of the machine."""


class Build:
    """One run of a job on one output folder.

    Inside `running()`, a job calls `name` with its request, `receipts` for each stage, and `commit` with the new
    manifest. `DatasetUpdate` makes the first and last of those calls for a job that writes rows. What the job has to
    say goes into `outcome`.
    """

    request: Request  # set by `name`

    def __init__(
        self,
        folder: Folder,
        runner: Runner,
        options: JobOptions,
        job: str = DATASET_JOB,
        refresh: Refresh | None = None,
    ) -> None:
        """`job` names the unfinished work in the folder. A job that can outdate a selection needs `refresh`."""
        self.folder, self.options, self.outcome, self.refresh = folder, options, Outcome(), refresh
        self.output = Output(folder, job, takes_lock=not options.dry_run)
        self.workers = Workers(runner, self.output, options.quiet)
        self.recipe = InARecipe.current()
        self.made_later = self.recipe.ahead.get(folder.url, ()) if self.recipe else ()  # attachments, by its steps
        self._work = self.output.work
        self._earlier_plan: Plan | None = None  # of an unfinished run
        self._plan: Plan | None = None  # this run's, from when it is stored until the commit begins

    @contextlib.contextmanager
    def running(self, on_a_dataset: bool = True) -> Iterator[None]:
        """Hold the output's lock, and add to an error what the next run will do."""
        with self.output:
            if on_a_dataset:
                existing = self.output.open_existing(self.options.overwrite)
                if self.options.append and not existing:
                    self._refuse_foreign_files()
            self._earlier_plan = self._work.read_plan()
            try:
                with self.workers:  # they have stopped before an error's handler looks at what they have finished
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
        """The dataset that is being appended to."""
        return self.existing if self.options.append else None

    @property
    def unfinished_options(self) -> dict[str, Any]:
        """The options of an unfinished run whose units this one may resume."""
        plan = self._earlier_plan
        return plan.options if plan and (plan.overwriting or not self.options.overwrite) else {}

    @property
    def is_work_likely(self) -> bool:
        """False for a dry run, and for a command that looks like a repetition."""
        return not self.options.dry_run and (self.existing is None or self.options.append or self.options.overwrite)

    def may_replace(self, name: str) -> bool:
        """Whether the job may change what a selection says of its old rows."""
        return name in self.made_later or (self.recipe.overwrite if self.recipe else self.options.overwrite)

    def expect_work(self, always: bool = False) -> None:
        """Start the runner in the background while the job plans, unless the command looks like a repetition."""
        if self.is_work_likely or (always and not self.options.dry_run):
            self.workers.runner.warm()

    def work_here(self) -> None:
        """Run the units in this process, where starting Ray would take longer than they do."""
        self.workers.runner = InlineRunner()

    @contextlib.contextmanager
    def staging(self) -> Iterator[Output]:
        """The place to write in-memory inputs for the workers: the output, or in a dry run a temporary folder."""
        if not self.options.dry_run:
            yield self.output
            return
        with scratch_folder() as folder, Output(Folder(folder)) as output:
            yield output

    def name(self, request: Request) -> None:
        """Say which request this run serves, before any of its work."""
        self.request, self.workers.run_name = request, request.digest

    def refuse_work_of_another_tokenizer(self) -> None:
        """Raise if the folder's unfinished work has another tokenizer, which more likely is a slip than meant."""
        plan = None if self.options.overwrite else self._earlier_plan
        if plan and plan.tokenizer != self.request.tokenizer and self._work.units_done(plan):
            raise Conflict(
                f"{self.folder.url} holds unfinished work made with another tokenizer.",
                "Resume with that tokenizer, or pass --overwrite to start again.",
            )

    def already_done(self, why: str = ALREADY_RUN) -> None:
        """End a job whose result is there. If the run that made it was killed after its commit, tidy up for it."""
        was_cut_short = self._earlier_plan and self._earlier_plan.request == self.request.digest
        if self.existing and was_cut_short and not self.options.dry_run:
            self.output.tidy(self.existing)
        self.nothing_to_do(why)

    def nothing_to_do(self, why: str) -> None:
        self.outcome.status = "unchanged"
        self.outcome.remarks.append(f"Nothing to do. {why}")

    def warn(self, message: str) -> None:
        """Say something now, while Ctrl-C still helps, and again in the summary."""
        self.outcome.remarks.append(message)
        self.tell(message)

    def tell(self, message: str) -> None:
        """Say something now that will no longer matter when the job has ended."""
        if not self.options.quiet:
            say(message)

    def planned(self, units: int, plan: dict[str, Any]) -> None:
        """End a dry run."""
        self.outcome.status, self.outcome.units, self.outcome.plan = "planned", units, plan

    def store_plan(self, first_stage: dict[str, list[str]] | None = None) -> None:
        """Record the run in its folder, before its first array. The first call of `receipts` does this by itself."""
        earlier, request = self._earlier_plan, self.request
        self._plan = Plan(
            request.digest, request.title, request.tokenizer, self.options.overwrite, first_stage or {}, request.options
        )
        if self.options.overwrite and not (earlier and earlier.overwriting):
            if finished := self._work.receipts():
                self.warn(
                    f"--overwrite starts afresh, without the {counted(len(finished), 'unit')} that an earlier run "
                    "finished."
                )
                self.folder.remove(finished)
        elif earlier and _is_other_work(earlier, self._plan):
            unusable = set(self._work.receipts()) - set(self._plan.receipts)
            if unusable:
                self.warn(
                    f"An earlier run finished {counted(len(unusable), 'unit')} with other inputs, options or code. "
                    "That work is not used, and is deleted when this job finishes."
                )
        self._work.write_plan(self._plan)
        self.output.probe_the_store()

    def receipts(
        self, label: str, work: Callable[[U], Receipt], units: Sequence[U], settings: object, gpu: bool = False
    ) -> Generator[Receipt]:
        """Run a stage, and give each unit's receipt in order.

        `settings` is all that shapes a unit's output, besides the unit. A unit that an earlier run finished under the
        same label and settings is not run again.
        """
        stage = Stage(label, work, units, settings, self._work)
        if self._plan is None:
            self.store_plan({label: stage.receipt_names})
        else:
            self._plan.stages[label] = stage.receipt_names
            self._work.write_plan(self._plan)
        finished = stage.finished(accept_losses=self.options.skip_errors)
        if not self.outcome.stages:
            self.outcome.units, self.outcome.resumed_units = len(units), len(finished)
        self.outcome.stages[label] = {"units": len(units), "resumed_units": len(finished)}
        yield from stage.receipts(self.workers, finished, gpu)

    def commit(self, manifest: Manifest, keep_existing: bool) -> None:
        """Swap the manifest in. With `keep_existing`, the files of the old one stay for the loaders that are open."""
        self._plan = None
        self.output.commit(manifest, keep_existing)
        self.outcome.status = "appended" if self.base else "written"

    def discard_work(self) -> None:
        """End a job that writes no dataset."""
        if self._plan or self._earlier_plan:
            self._plan = None
            self._work.remove_all()
            if self.existing:  # the files of a shuffle can be large
                self.output.tidy(self.existing)

    def _settle_failed_plan(self, plan: Plan, error: Exception) -> None:
        """Leave what the next run should find, and add to the error what that run will do."""
        if isinstance(error, DataError) and self._earlier_plan is None and not self._work.receipts():
            self.folder.remove([self._work.plan_name])
        elif isinstance(error, UserCodeError) and plan.overwriting:
            self._work.write_plan(msgspec.structs.replace(plan, overwriting=False))
            outlook = "The next --overwrite starts afresh, in case you change a file that the function reads."
            error.args = (f"{error}\n{outlook}",)
        elif isinstance(error, UserCodeError):
            caveat = "If you change a file that the function reads, pass --overwrite, so that all is done again."
            error.args = (f"{error}\n{RESUME} {caveat}",)
        elif not isinstance(error, NothingToStore | Conflict):
            error.args = (f"{error}\n{RESUME}",)

    def _refuse_foreign_files(self) -> None:
        present = self.folder.sizes()
        for name, format_ in _FOREIGN_FILES.items():
            if name in present:
                raise DataError(
                    f"{self.folder / name} is not a shardmill dataset, so it cannot be appended to. First run: "
                    f"shardmill import {self.folder.url} --format {format_} --tokenizer NAME --out NEW_FOLDER"
                )


@dataclass(frozen=True)
class Change:
    """The manifest that a build is about to commit."""

    build: Build
    manifest: Manifest
    extended: Collection[str] = ()  # the attributes known to say the same of the old rows, wherever their shards end

    @property
    def old(self) -> Manifest:
        """The manifest that it replaces."""
        assert self.build.existing
        return self.build.existing.manifest


def with_fresh_selections(*changes: Change) -> list[Manifest]:
    """The manifests to commit together, with each selection made again that they would leave stale.

    Raises if one cannot be. Where there are several datasets, all of them exist already.
    """
    first = changes[0].build
    if not (first.existing and first.refresh):
        return [change.manifest for change in changes]
    return [
        brought_up_to_date(Dataset(change.build.folder, manifest), change.old, change.extended)
        for change, manifest in zip(changes, first.refresh(changes), strict=True)
    ]


def _is_other_work(earlier: Plan, plan: Plan) -> bool:
    """Plans are compared by their first stages, whose receipts' names hash the inputs, the options and the code."""
    if not plan.stages:
        return earlier.request != plan.request
    return next(iter(earlier.stages.values()), []) != plan.receipts
