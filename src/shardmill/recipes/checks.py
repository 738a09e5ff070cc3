"""Mistakes that show only between a recipe's steps, or against the files that are there. No job has started yet."""

import difflib
import glob
import os
from collections.abc import Sequence

from shardmill.base.errors import listing
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.manifest import MANIFEST
from shardmill.formats.rows.attributes import BUILT_IN
from shardmill.jobs.frame.spelling import may_be_a_hub_name, names_a_location
from shardmill.jobs.inputs.named import may_be_a_folder
from shardmill.jobs.options import AnnotateOptions, as_list
from shardmill.recipes.history import open_if_there
from shardmill.recipes.steps import Step
from shardmill.storage.files import is_local, kind_of

_OWN_FLAGS = {"signals": "passes_gopher", "language": "language", "images": "width"}  # each with a name that it makes


def check_steps(steps: Sequence[Step]) -> None:
    """Raise at the first step that could not work after those before it."""
    for number, step in enumerate(steps):
        earlier = steps[:number]
        with step.line.named_in_errors():
            stored = [open_if_there(url) for url in step.datasets]
        _require_the_files(step, earlier)
        for url, dataset in zip(step.datasets, stored, strict=True):
            on_it = [each for each in earlier if url in each.datasets]
            _refuse_a_second_maker(step, on_it)
            if not step.makes_rows:
                if not (dataset or on_it):
                    step.line.refuse(f"there is no dataset at {url}, and no earlier step makes one.")
                _require_the_names(step, dataset, on_it, steps)


def _require_the_files(step: Step, earlier: Sequence[Step]) -> None:
    """Each local file that a step reads must be there, unless an earlier step writes to its folder or to one inside."""
    written = [os.path.join(each.output, "") for each in earlier if each.output]
    for option in step.options.declared():
        if names_a_location(option) and option.name in step.recorded.keys() - {"paths", "html"}:
            for url in as_list(step.recorded[option.name]):
                is_a_path = is_local(url) and (url.startswith((".", "/")) or not may_be_a_hub_name(option))
                is_coming = any(
                    os.path.join(url, "").startswith(each) or each.startswith(f"{url}/") for each in written
                )
                if is_a_path and not (glob.has_magic(url) or "{" in url or is_coming or kind_of(url)):
                    step.line.refuse(f"there is no {url}.")


def _refuse_a_second_maker(step: Step, earlier: Sequence[Step]) -> None:
    """Two steps that make one thing in two ways would replace each other's result on every run."""
    for other in earlier:
        if step.makes_rows and other.makes_rows and not step.appends:
            step.line.refuse(f"line {other.line.number} makes this dataset already. Add --append, or change --out.")
        shared = {name.lower() for name in step.makes} & {name.lower() for name in other.makes}
        if shared and not step.makes_rows and (other.makes_rows or _way_of(step, shared) != _way_of(other, shared)):
            step.line.refuse(f"line {other.line.number} makes {listing(sorted(shared), 3)} already, in another way.")


def _way_of(step: Step, names: set[str]) -> object:
    """The options with which a step makes some of its attachments. One `annotate` may have several flags."""
    if not isinstance(step.options, AnnotateOptions):
        return step.command, step.settings
    if any(name in names for name in _OWN_FLAGS.values()):
        return [step.settings.get(name) for name in ("split", "text_field", "image_field", "upright")]
    return {name: value for name, value in step.settings.items() if name not in (*_OWN_FLAGS, "keep")}


def _may_make_others(step: Step, steps: Sequence[Step]) -> bool:
    """Whether a step makes attributes or splits whose names its options do not tell."""
    if not step.makes_rows:
        return "map" in step.recorded
    outputs = {each.output for each in steps}
    reads_a_dataset = len(step.inputs) == 1 and (step.inputs[0] in outputs or _is_a_dataset(step.inputs[0]))
    return reads_a_dataset or step.command == "import" or "files" in step.recorded


def _is_a_dataset(url: str) -> bool:
    return may_be_a_folder(url) and not glob.has_magic(url) and bool(kind_of(f"{url}/{MANIFEST}"))


def _require_the_names(step: Step, dataset: Dataset | None, earlier: Sequence[Step], steps: Sequence[Step]) -> None:
    """Each attribute and selection that a step names must be known by then, where that can be told."""
    if any(_may_make_others(each, steps) for each in earlier):
        return
    known = {*BUILT_IN, "train", "val", *(name for each in earlier for name in each.makes)}
    known |= {*dataset.manifest.attachments, *dataset.manifest.splits} if dataset else set()
    for name in step.reads:
        if name.lower() not in map(str.lower, known):
            close = difflib.get_close_matches(name, sorted(known), 1)
            advice = f"Is it {close[0]!r}?" if close else "Text stands in 'single quotes'."
            step.line.refuse(f"no earlier step makes an attribute or a selection {name!r}. {advice}")
