"""`run`: survey a recipe's steps, refuse those that were edited, and then run each in turn.

A recipe keeps no state of its own. Each command knows whether its result is there, resumes by itself, and extends that
result after an append. The recipe only adds what a person would: `--append` where a step's files have become more, and
`--overwrite` where an attachment that it has read has changed, or where it was edited and the user asks for that.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from shardmill.base.errors import Conflict, DataError, MachineError, ShardmillError, listing
from shardmill.base.heartbeat import say
from shardmill.cluster.session import Session
from shardmill.jobs.frame.in_a_recipe import InARecipe
from shardmill.jobs.frame.recording import LIMITS
from shardmill.jobs.options import RunOptions
from shardmill.recipes.checks import check_steps
from shardmill.recipes.file import RecipeFile
from shardmill.recipes.forecast import Forecast
from shardmill.recipes.history import (
    OtherRows,
    changed_inputs,
    has_been_run,
    is_left_behind,
    names_made,
    open_if_there,
    require_only_rows_of,
)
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
                    del results[self._steps.index(self._makers_of(step)[0]) :]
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
        else:
            summary, reason = self._attempt(step, dry_run=True)
            if (summary and summary.status != "unchanged") or (
                forecast.cause_of(step) and not self._is_left_behind(step)
            ):
                forecast.note_work(step, reason)

    def _note_an_edit(self, step: Step, conflict: Conflict, forecast: Forecast) -> None:
        blamed = conflict.step if isinstance(conflict, OtherRows) else step
        if step.makes_rows:
            first = self._first_maker(step, conflict)
            self._remake_from(first)
            forecast.note_work(first, f"Its rows are made again with those of line {blamed.line.number}.")
        forecast.note_work(blamed, conflict.cause, Status.WOULD_RUN if self._options.overwrite else Status.EDITED)

    def _execute_step(self, step: Step) -> StepSummary | None:
        """Gives None if an appending step finds only now that its dataset must be made again from its first step."""
        try:
            with step.line.named_in_errors():
                summary = self._result_of(step)
        except Conflict as conflict:
            if not self._options.overwrite:
                raise _refusal({step: conflict.cause}) from None
            if not step.makes_rows or (first := self._first_maker(step, conflict)) in self._remaking:
                raise
            self._remake_from(first)
            return None
        if not isinstance(summary, Summary):
            return StepSummary(
                step.line.number, str(step), Status.LOOKED if summary else Status.DONE, str(summary or "")
            )
        if summary.status == "damaged":
            raise DataError(f"{step.line}: {summary}")
        status = Status.LOOKED if step.only_looks else Status.DONE if summary.status == "unchanged" else Status.RAN
        return StepSummary(step.line.number, str(step), status, summary=summary)

    def _result_of(self, step: Step) -> object:
        if step in self._remaking:
            return self._call(step, overwrite=True)
        try:
            return self._attempt(step)[0]
        except Conflict:
            if step.makes_rows or not self._options.overwrite:
                raise
        return self._call(step, overwrite=True)

    def _attempt(self, step: Step, **flags: bool) -> tuple[Summary | None, str]:
        """Run a step so that it replaces nothing of another's. Gives None for one to pass over, and why it has work."""
        if step in self._done:
            return None, ""
        datasets = [each for each in map(open_if_there, step.datasets) if each]
        if datasets and step.attaches:
            if changed := sorted({name for each in datasets for name in changed_inputs(step, each)}):
                return self._call(step, overwrite=True, **flags), f"It has read {listing(changed)}, which has changed."
            if self._is_left_behind(step):
                return None, ""
        if not (datasets and step.makes_rows):
            return self._call(step, **flags), ""
        can_take_more = step.command != "import" and not LIMITS & step.recorded.keys()
        if step.appends:
            is_over = not can_take_more and has_been_run(step, datasets[0])
            return None if is_over else self._call(step, **flags), ""
        try:
            return self._call(step, **flags), ""
        except Conflict:
            if not can_take_more and len(self._makers_of(step)) == 1:
                raise
        require_only_rows_of(self._makers_of(step), datasets[0])
        return self._call(step, append=True, **flags) if can_take_more else None, "It has new inputs."

    def _call(self, step: Step, **flags: bool) -> Any:
        """Call a step's function, with these flags and the run's `--quiet`."""
        if self._options.quiet and hasattr(step.options, "quiet"):
            flags["quiet"] = True
        ahead = defaultdict[str, set[str]](set)
        manifests = {url: (dataset := open_if_there(url)) and dataset.manifest for url in step.datasets}
        for later in self._steps[self._steps.index(step) :]:
            for url in manifests.keys() & later.datasets:
                ahead[url] |= names_made(later, manifests[url] or None)
        with InARecipe(dict(ahead), self._options.overwrite).running():
            return step.function(**vars(dataclasses.replace(step.options, **flags)))

    def _remake_from(self, first: Step) -> None:
        self._remaking.add(first)
        self._done.difference_update(self._steps[self._steps.index(first) :])

    def _is_left_behind(self, step: Step) -> bool:
        dataset, later = open_if_there(step.datasets[0]), self._steps[self._steps.index(step) + 1 :]
        return bool(step.attaches and dataset and is_left_behind(step, later, dataset))

    def _makers_of(self, step: Step) -> list[Step]:
        return [each for each in self._steps if each.makes_rows and each.datasets == step.datasets]

    def _first_maker(self, step: Step, conflict: Conflict) -> Step:
        """The step that can make a dataset again. Raises the conflict if the recipe only appends to that dataset."""
        if (first := self._makers_of(step)[0]).appends:
            raise DataError(str(conflict)) from None
        return first
