"""Calling one step of a recipe with the flags that bring its result up to date, and replace nothing of another's.

The recipe adds only what a person would: `--append` where a step's files have become more, and `--overwrite` where an
attachment that it has read has changed. Whatever else is in a step's way raises `Conflict`.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from shardmill.base.errors import Conflict, listing
from shardmill.formats.dataset import Dataset
from shardmill.jobs.frame.in_a_recipe import InARecipe
from shardmill.jobs.frame.recording import LIMITS
from shardmill.jobs.options import RunOptions
from shardmill.recipes.history import (
    OtherRows,
    changed_inputs,
    has_been_run,
    is_left_behind,
    names_made,
    open_if_there,
    require_only_rows_of,
)
from shardmill.recipes.steps import Step
from shardmill.views.summary import Summary


@dataclasses.dataclass(frozen=True)
class Caller:
    """Calls the steps of one recipe."""

    steps: Sequence[Step]
    options: RunOptions

    def bring_up_to_date(self, step: Step, **flags: bool) -> tuple[Summary | None, str]:
        """Gives the job's summary, or None for a step to pass over, and why the step has work if it has some."""
        datasets = [each for each in map(open_if_there, step.datasets) if each]
        if datasets and step.makes_rows:
            return self._add_rows(step, datasets[0], flags)
        if datasets and step.attaches:
            changed = sorted({name for each in datasets for name in changed_inputs(step, each)})
            if not changed and self.is_left_behind(step):
                return None, ""
            self._refuse_later_rows(step, datasets[0])
            if changed:
                return self.call(step, overwrite=True, **flags), f"It has read {listing(changed)}, which has changed."
        return self.call(step, **flags), ""

    def call(self, step: Step, **flags: bool) -> Any:
        """Call a step's function, with these flags and the run's `--quiet`."""
        if self.options.quiet and hasattr(step.options, "quiet"):
            flags["quiet"] = True
        place = self.steps.index(step)
        before, ahead = _names_made_by(self.steps[:place]), _names_made_by(self.steps[place:])
        with InARecipe(before, ahead, self.options.overwrite).running():
            return step.function(**vars(dataclasses.replace(step.options, **flags)))

    def is_left_behind(self, step: Step) -> bool:
        dataset = open_if_there(step.datasets[0]) if step.attaches else None
        return bool(dataset and is_left_behind(step, self._after(step), dataset))

    def makers_of(self, step: Step) -> list[Step]:
        """The steps that make the rows of a step's dataset."""
        return [each for each in self.steps if each.makes_rows and each.datasets[0] == step.datasets[0]]

    def _after(self, step: Step) -> list[Step]:
        """The later steps on a step's dataset."""
        return [each for each in self.steps[self.steps.index(step) + 1 :] if step.datasets[0] in each.datasets]

    def _add_rows(self, step: Step, dataset: Dataset, flags: dict[str, bool]) -> tuple[Summary | None, str]:
        can_take_more = step.command != "import" and not LIMITS & step.recorded.keys()
        if step.appends and not can_take_more and has_been_run(step, dataset):
            return None, ""
        if not step.appends:
            try:
                return self.call(step, **flags), ""
            except Conflict:
                if not can_take_more and len(self.makers_of(step)) == 1:
                    raise
            require_only_rows_of(self.makers_of(step), dataset)
            if not can_take_more:
                return None, ""
        blocked = next((each for each in self._after(step) if self._later_maker_run(each, dataset)), None)
        if blocked and self.call(step, append=True, dry_run=True).status != "unchanged":
            raise OtherRows(step, f"Its new rows would come after those that line {blocked.line.number} must not see.")
        return self.call(step, append=True, **flags), "It has new inputs."

    def _refuse_later_rows(self, step: Step, dataset: Dataset) -> None:
        if later := self._later_maker_run(step, dataset):
            raise OtherRows(step, f"It must not see the rows that line {later.line.number} has added since.")

    def _later_maker_run(self, step: Step, dataset: Dataset) -> Step | None:
        """A step that has added rows which an attaching step comes before, unless that is repeated after them."""
        after, own = self._after(step), names_made(step, dataset.manifest)
        if not step.attaches or any(each.attaches and own & names_made(each, dataset.manifest) for each in after):
            return None
        return next((each for each in after if each.makes_rows and has_been_run(each, dataset)), None)


def _names_made_by(steps: Iterable[Step]) -> dict[str, set[str]]:
    """The attachments that some steps make, by the URLs of their datasets."""
    names = defaultdict[str, set[str]](set)
    for step in steps:
        for url in step.datasets:
            dataset = open_if_there(url) if "map" in step.recorded else None
            names[url] |= names_made(step, dataset.manifest if dataset else None)
    return dict(names)
