"""Telling from a manifest alone that a step is done.

A command knows best whether its result is there, but to ask it takes seconds: it loads its tokenizer, or its compiled
loops. That would be most of the time that it takes to change a threshold. So the usual cases are settled here, and in
any doubt the command is asked.
"""

import functools
from collections.abc import Sequence
from pathlib import Path

from shardmill.base.errors import DataError
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.steps import Step as Recorded
from shardmill.jobs.frame.export_record import EXPORT_RECORD
from shardmill.jobs.inputs.named import files_named
from shardmill.jobs.tokenizer.reference import CONFIG, SAVED, hash_of_files
from shardmill.recipes.history import open_if_there
from shardmill.recipes.steps import Step
from shardmill.storage.files import Source, kind_of
from shardmill.storage.folder import WORK

# The options that name something whose content only the command compares, or that make it do more.
_ASK_THE_COMMAND = {"map", "model", "chat_template", "trust_remote_code", "against", "from_", "files", "paths", "root"}


def count_plainly_done(steps: Sequence[Step]) -> int:
    """How many of the first steps have made just what their datasets hold now, from inputs that have not changed."""
    open_if_in_order = functools.cache(_open_if_in_order)
    for count, step in enumerate(steps):
        can_tell = (step.makes_rows or step.attaches) and not _ASK_THE_COMMAND & step.recorded.keys()
        if not can_tell or len(step.datasets) > 1 or getattr(step.options, "export", None):
            return count
        if not ((dataset := open_if_in_order(step.datasets[0])) and _is_done(step, dataset)):
            return count
    return len(steps)


def _open_if_in_order(url: str) -> Dataset | None:
    """A dataset that has nothing for a command to tidy, to mend or to export again."""
    if (dataset := open_if_there(url)) is None:
        return None
    folder = dataset.folder
    return None if folder.sizes(WORK) or kind_of(folder / EXPORT_RECORD) or dataset.damage() else dataset


def _is_done(step: Step, dataset: Dataset) -> bool:
    manifest = dataset.manifest
    records = (each for each in manifest.steps if (each.command, each.options) == (step.command, step.recorded))
    if (record := next(records, None)) is None or record.runs[-1] != [manifest.rows]:
        return False
    if manifest.changed_among(record.reads) or not set(step.makes) <= manifest.attachments.keys():
        return False
    return _has_the_same_inputs(step, record, dataset) if step.makes_rows else _covers_all(step, record, dataset)


def _covers_all(step: Step, record: Recorded, dataset: Dataset) -> bool:
    manifest = dataset.manifest
    if selection := manifest.selections.get(step.makes[0]):
        return selection.covers == manifest.splits[selection.split].rows and not selection.uses_elsewhere
    is_extended_by_others = any(set(each.makes) & set(step.makes) for each in manifest.steps if each is not record)
    return not is_extended_by_others and set(step.makes) <= set(record.makes)


def _has_the_same_inputs(step: Step, record: Recorded, dataset: Dataset) -> bool:
    """A tokenizer from the Hub counts as the same. If inputs are added, the command compares it."""
    if not record.reads_files or sum(each.makes_rows for each in dataset.manifest.steps) > 1:
        return False
    if (tokenizer := step.recorded.get("tokenizer")) and kind_of(tokenizer):
        paths = (Path(tokenizer, name) for name in (SAVED, CONFIG))
        files = {path.name: path.read_bytes() for path in paths if path.is_file()}
        if SAVED not in files or hash_of_files(files) != record.resolved.get("tokenizer_files"):
            return False
    try:
        named = files_named(step.command, step.recorded, dataset.folder.url)
    except DataError:
        return False
    return set(named) == {Source(each.url, each.size, each.stamp) for each in dataset.provenance}
