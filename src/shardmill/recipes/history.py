"""A recipe's steps beside the commands that its datasets record: which were edited, outdated, or have been run."""

from collections.abc import Sequence

from shardmill.base.errors import Conflict
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.manifest import MANIFEST, Manifest
from shardmill.formats.dataset.steps import Step as Recorded
from shardmill.jobs.frame.recording import without_inputs
from shardmill.jobs.frame.request import differing_option
from shardmill.jobs.frame.spelling import recorded_options
from shardmill.jobs.inputs.named import files_named
from shardmill.recipes.steps import Step
from shardmill.storage.files import kind_of
from shardmill.storage.folder import Folder

_APPEND = "To keep the rows that it has and add new ones, write --append in the step."


class OtherRows(Conflict):
    """A dataset has rows that the recipe would not make. `step` is to blame, and need not be its first."""

    def __init__(self, step: Step, cause: str) -> None:
        super().__init__(cause)
        self.step = step


def open_if_there(url: str) -> Dataset | None:
    """The dataset at a URL, or None if that has no manifest."""
    return Dataset.open(url) if kind_of(Folder(url) / MANIFEST) else None


def records_of(step: Step, manifest: Manifest) -> list[Recorded]:
    """The recorded commands that are this step, though maybe with fewer input files."""
    same = (each for each in manifest.steps if each.command == step.command and each.makes_rows == step.makes_rows)
    return [each for each in same if without_inputs(each.options) == step.settings]


def names_made(step: Step, manifest: Manifest | None) -> set[str]:
    """The attachments that a step makes, as far as its options and its last run tell."""
    function = step.recorded.get("map") if step.attaches else None
    if not (manifest and function):
        return set(step.makes)
    runs = (each for each in manifest.steps if each.options.get("map") == function)
    return {*step.makes, *(name for each in runs for name in each.makes if name in manifest.attributes)}


def changed_inputs(step: Step, dataset: Dataset) -> list[str]:
    """The attributes and selections that have changed since a step read them, other than by growing."""
    manifest = dataset.manifest
    stored = (each for each in records_of(step, manifest) if not manifest.attributes.keys().isdisjoint(each.makes))
    return sorted({name for each in stored for name in manifest.changed_among(each.reads)})


def has_been_run(step: Step, dataset: Dataset) -> bool:
    """Whether a dataset has rows from a step, or what this very command line attaches."""
    records = [each for each in dataset.manifest.steps if each.command == step.command]
    if step.makes_rows and any(each.reads_files and _is(step, each) for each in records):
        files = {file.url for file in files_named(step.command, step.recorded, dataset.folder.url)}
        return any(entry.url in files for entry in dataset.provenance)
    own = recorded_options(step.options, dataset.folder.url)
    return any(_comparable(each.options) == _comparable(own) for each in records)


def is_left_behind(step: Step, later: Sequence[Step], dataset: Dataset) -> bool:
    """Whether the recipe has got past a step that attaches, so that to run it again would give it more than it had.

    That is so once a later step has appended rows, or has extended the same attachment with further inputs.
    """
    if not (
        records_of(step, dataset.manifest) and names_made(step, dataset.manifest) <= dataset.manifest.attachments.keys()
    ):
        return False
    on_it = [each for each in later if dataset.folder.url in each.datasets]
    extending = (each for each in on_it if set(each.makes) & set(step.makes) and each.recorded != step.recorded)
    return any(has_been_run(each, dataset) for each in (*(each for each in on_it if each.makes_rows), *extending))


def require_only_rows_of(makers: Sequence[Step], dataset: Dataset) -> None:
    """Raise unless each row of a dataset comes from one of these steps, and from a file that they still name."""
    url, recorded = dataset.folder.url, [each for each in dataset.manifest.steps if each.makes_rows]
    if not recorded:
        raise OtherRows(makers[0], f"{url} is from an earlier release, which did not record its command. {_APPEND}")
    for number, each in enumerate(recorded):
        if not any(_is(step, each) for step in (makers if number else makers[:1])):
            unmatched = (step for step in makers if not any(_is(step, other) for other in recorded))
            blamed = next(unmatched, None) if number else makers[0]
            cause = (
                _difference(blamed, each) if blamed else f"has rows of a `{each.command}` that is no step. {_APPEND}"
            )
            raise OtherRows(blamed or makers[0], f"{url} {cause}")
    for step, each in ((step, each) for step in makers for each in recorded if each.reads_files and _is(step, each)):
        given, stored = (options.get("inputs", options.get("tars")) for options in (step.recorded, each.options))
        if given != stored and sorted(given or ()) == sorted(stored or ()):
            raise OtherRows(step, f"{url} has its inputs in another order.")
    with_paths = (step for step in makers if any(each.reads_files and _is(step, each) for each in recorded))
    named = {file.url for step in with_paths for file in files_named(step.command, step.recorded, url)}
    for each, first in zip(recorded, [0, *(each.sources for each in recorded)], strict=False):
        for entry in map(dataset.provenance.source, range(first, each.sources) if each.reads_files else ()):
            if entry.url not in named:
                raise OtherRows(makers[0], f"{url} holds {entry.name}, which is no longer among the inputs. {_APPEND}")


def _is(step: Step, recorded: Recorded) -> bool:
    if step.command != recorded.command:
        return False
    if recorded.reads_files:
        return step.names_paths and step.settings == without_inputs(recorded.options)
    return _comparable(step.recorded) == _comparable(recorded.options)


def _comparable(options: dict[str, object]) -> dict[str, object]:
    return {name: value for name, value in options.items() if name not in ("skip_errors", "date")}


def _difference(step: Step, recorded: Recorded) -> str:
    if step.command != recorded.command:
        return f"has rows from `{recorded.command}`."
    pairs = (
        (without_inputs(recorded.options), step.settings),
        (_comparable(recorded.options), _comparable(step.recorded)),
    )
    defaults = {option.name: None if option.takes_several else option.default for option in step.options.declared()}
    for stored, given in pairs:
        names = {name: defaults[name] for name in (*stored, *given) if name in defaults}
        if option := differing_option(names | stored, names | given):
            return f"{option}."
    return "has rows of another input."
