"""`run`: survey a recipe's steps, refuse those that were edited, and then run each in turn.

A recipe keeps no state of its own. Each command knows whether its result is there, resumes by itself, and extends that
result after an append. So the survey is a dry run of each step.
"""

from collections.abc import Sequence

from shardmill.base.errors import Conflict, DataError, MachineError, ShardmillError
from shardmill.base.heartbeat import say
from shardmill.cluster.session import Session
from shardmill.jobs.options import RunOptions
from shardmill.recipes.calling import Caller
from shardmill.recipes.checks import check_steps, require_the_names
from shardmill.recipes.file import RecipeFile
from shardmill.recipes.forecast import Forecast
from shardmill.recipes.history import OtherRows, open_if_there
from shardmill.recipes.shortcuts import count_plainly_done
from shardmill.recipes.steps import Step, parse_steps
from shardmill.views.recipe_summary import RecipeSummary, Status, StepSummary
from shardmill.views.summary import Summary


def run_recipe(options: RunOptions) -> RecipeSummary:
    file = RecipeFile.of(options)
    check_steps(steps := parse_steps(file))
    done = steps[: count_plainly_done(steps)]
    if options.before_the_work:
        options.before_the_work(*(step.words for step in steps[len(done) :]))
    with Session(address=options.address, workers=options.workers):
        run = _Run(steps, done, options)
        surveyed = run.survey()
        if options.dry_run:
            return RecipeSummary(file.name, "planned", surveyed)
        if edited := {step: found.reason for step, found in zip(steps, surveyed, strict=True) if found.is_refused}:
            raise _refusal(edited)
        results = run.execute()
    has_run = any(each.status == Status.RAN for each in results)
    return RecipeSummary(file.name, "written" if has_run else "unchanged", results)


def _refusal(causes: dict[Step, str]) -> DataError:
    lines = [
        f"{step.line}: this step is not the one that made what is there. {cause}" for step, cause in causes.items()
    ]
    these = "these steps, and what depends on them" if len(causes) > 1 else "this step, and what depends on it"
    return DataError("\n".join([*lines, f"Run the recipe with --overwrite to redo {these}."]))


class _Run:
    """One run of a recipe's steps."""

    def __init__(self, steps: Sequence[Step], done: Sequence[Step], options: RunOptions) -> None:
        """The steps in `done` are passed over, unless their dataset must be made again."""
        self._steps, self._done, self._options = steps, set(done), options
        self._caller = Caller(steps, options)
        self._remaking: set[Step] = set()  # the first steps of datasets whose rows are made again from the start

    def survey(self) -> list[StepSummary]:
        """What each step would do, by a dry run of each. One that follows a step with work may fail in that."""
        forecast = Forecast()
        for step in self._steps:
            with step.line.named_in_errors():
                try:
                    self._survey_step(step, forecast)
                except Conflict as conflict:
                    self._note_an_edit(step, conflict, forecast)
                except ShardmillError as error:
                    if isinstance(error, MachineError) or not forecast.has_work:
                        raise
                    forecast.note_work(step)
        return [StepSummary(step.line.number, str(step), *forecast.of(step)) for step in self._steps]

    def execute(self) -> list[StepSummary]:
        """Run every step. Those that are done find so for themselves, and tidy up after a kill."""
        results: list[StepSummary] = []
        try:
            while len(results) < len(self._steps):
                step = self._steps[len(results)]
                if not (self._options.quiet or step in self._done):
                    say(f"Step {len(results) + 1} of {len(self._steps)}: {step}")
                if result := self._execute_step(step):
                    results.append(result)
                else:
                    del results[self._steps.index(self._caller.makers_of(step)[0]) :]
        except BaseException:
            for result in results:  # a later run finds them done, and no longer tells what they dropped
                if result.status == Status.RAN:
                    say(str(result))
            raise
        return results

    def _survey_step(self, step: Step, forecast: Forecast) -> None:
        is_replaced = any(each.datasets[0] in step.datasets for each in self._remaking)
        if step.only_looks:
            forecast.note(step, Status.WOULD_RUN, "It runs each time.")
        elif is_replaced or not all(map(open_if_there, step.datasets)):
            forecast.note_work(step)
        elif step not in self._done:
            summary, reason = self._caller.bring_up_to_date(step, dry_run=True)
            follows_a_change = forecast.cause_of(step) and not self._caller.is_left_behind(step)
            if follows_a_change or (summary and summary.status != "unchanged"):
                forecast.note_work(step, reason)

    def _note_an_edit(self, step: Step, conflict: Conflict, forecast: Forecast) -> None:
        blamed = conflict.step if isinstance(conflict, OtherRows) else step
        if _concerns_the_rows(step, conflict):
            first = self._remake_the_dataset_of(step, conflict)
            for each in self._steps[self._steps.index(first) : self._steps.index(step) + 1]:
                if step.datasets[0] in each.datasets:
                    forecast.note_work(each, f"Its dataset is made again, for line {blamed.line.number}.")
        forecast.note_work(blamed, conflict.cause, Status.WOULD_RUN if self._options.overwrite else Status.EDITED)

    def _execute_step(self, step: Step) -> StepSummary | None:
        """Gives None if the step finds only now that its dataset must be made again, from its first step."""
        require_the_names(step, self._steps, have_run=True)
        try:
            with step.line.named_in_errors():
                result = self._result_of(step)
        except Conflict as conflict:
            if not self._options.overwrite:
                raise _refusal({step: conflict.cause}) from None
            if not _concerns_the_rows(step, conflict) or self._caller.makers_of(step)[0] in self._remaking:
                raise
            self._remake_the_dataset_of(step, conflict)
            return None
        if not isinstance(result, Summary):
            status = Status.LOOKED if result else Status.DONE
            return StepSummary(step.line.number, str(step), status, reason=str(result or ""))
        if result.status == "damaged":
            raise DataError(f"{step.line}: {result}")
        status = Status.LOOKED if step.only_looks else Status.DONE if result.status == "unchanged" else Status.RAN
        return StepSummary(step.line.number, str(step), status, summary=result)

    def _result_of(self, step: Step) -> object:
        if step in self._remaking:
            return self._caller.call(step, overwrite=True)
        try:
            return None if step in self._done else self._caller.bring_up_to_date(step)[0]
        except Conflict as conflict:
            if _concerns_the_rows(step, conflict) or not self._options.overwrite:
                raise
        return self._caller.call(step, overwrite=True)

    def _remake_the_dataset_of(self, step: Step, conflict: Conflict) -> Step:
        """Plan to make a dataset again, and give its first step. Raises if the recipe only appends to it."""
        if (first := self._caller.makers_of(step)[0]).appends:
            raise DataError(
                f"{conflict.cause} To make the dataset again from what the recipe names, take --append out of line "
                f"{first.line.number}, and run it with --overwrite."
            ) from None
        self._remaking.add(first)
        self._done.difference_update(self._steps[self._steps.index(first) :])
        return first


def _concerns_the_rows(step: Step, conflict: Conflict) -> bool:
    return step.makes_rows or isinstance(conflict, OtherRows)
