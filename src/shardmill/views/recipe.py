"""`info --recipe`: the commands that a manifest records, as a recipe that makes the same content again.

Most results depend only on the rows that are there in the end. Two do not: `dedup` prefers the rows that it has
compared before, and a selection's fingerprint dates from its last change. So the recipe adds the rows in the same
portions wherever such a command ran between two appends. The datasets of one `dedup` are made together.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from heapq import heappop, heappush
from itertools import accumulate, pairwise
from typing import Any

import yaml

from shardmill.base.errors import DataError, listing, printable
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.attachments import Selection, describe_by_role
from shardmill.formats.dataset.lineage import is_carried
from shardmill.formats.dataset.steps import FROM_PYTHON, TEMPLATE_DATE, Step
from shardmill.formats.rows.attributes import rows_covered
from shardmill.jobs import options as declared
from shardmill.jobs.frame.spelling import command_of, flag_words, quoted
from shardmill.jobs.inputs.named import files_named

_OPTIONS = {command_of(each): each for each in vars(declared).values() if hasattr(each, "EXAMPLE")}
_POSITIONAL = ("inputs", "tars", "files", "path")


@dataclass(eq=False)
class _Run:
    """One line of the recipe: a recorded step, at one moment of its datasets."""

    step: Step
    rows: dict[str, int]  # that each of its datasets has after it, by URL
    options: dict[str, Any]
    appends: bool = False
    after: list["_Run"] = field(default_factory=list)


class _Replay:
    """The runs that make a dataset, with those of its partners in `dedup` that they need."""

    def __init__(self, dataset: Dataset) -> None:
        self.datasets, self._runs = {dataset.folder.url: dataset}, dict[str, _Run]()
        recorded = {name for step in dataset.manifest.steps for name in step.makes}
        with_the_rows = (name for name, each in dataset.manifest.attributes.items() if each.is_kept or is_carried(each))
        lacking = dataset.manifest.attachments.keys() - recorded - set(with_the_rows)
        self._row_steps(dataset)
        if lacking:
            what = describe_by_role({name: dataset.manifest.attachments[name] for name in lacking})
            raise _cannot(
                dataset, f"an earlier release made {what}, and did not record how", "Overwrite or prune those."
            )
        for name, selection in dataset.manifest.selections.items():
            if _has_grown_beneath(dataset, name, selection):
                raise _cannot(dataset, f"what {name!r} selects from has grown since", "Run its command again.")
        for step in dataset.manifest.steps:
            for rows in step.runs if step.makes else ():
                self._add(dataset, step, rows)

    def in_order(self) -> list[_Run]:
        """All runs, each after those that it needs, and otherwise in the order in which they were recorded."""
        attaching = list(self._runs.values())
        portions = [run for dataset in self.datasets.values() for run in self._portions(dataset, attaching)]
        places = {run: place for place, run in enumerate(portions + attaching)}
        sorter, ready, ordered = TopologicalSorter({run: run.after for run in places}), list[int](), []
        try:
            sorter.prepare()
        except CycleError:
            raise _cannot(next(iter(self.datasets.values())), "some of its attachments depend on each other") from None
        while sorter.is_active():
            for run in sorter.get_ready():
                heappush(ready, places[run])
            ordered.append((portions + attaching)[heappop(ready)])
            sorter.done(ordered[-1])
        return ordered

    def _add(self, dataset: Dataset, step: Step, rows: list[int]) -> _Run:
        """Add a run of a step that attaches, and all that it needs."""
        urls = [url or dataset.folder.url for url in step.options.get("paths", [None])]
        options = {name: value for name, value in step.options.items() if name != "paths"}
        if known := self._runs.get(key := repr([step.command, options, urls, rows])):
            return known
        run = self._runs[key] = _Run(step, dict(zip(urls, rows, strict=True)), options)
        for url, count in run.rows.items():
            own = self.datasets[url] = self.datasets.get(url) or Dataset.open(url)
            recorded = step if own is dataset else _same_run_in(own, step, urls, rows)
            if changed := own.manifest.changed_among(recorded.reads):
                cause = f"{listing(recorded.makes, 3)} was computed before {listing(changed)} changed"
                raise _cannot(own, cause, "Run its command again with --overwrite.")
            run.after += self._earlier_runs(own, recorded, rows)
            run.after += (self._maker_of(own, name, count) for name in recorded.reads if _steps_making(own, name))
        return run

    def _earlier_runs(self, dataset: Dataset, step: Step, rows: list[int]) -> Iterator[_Run]:
        """The runs whose result this one extends."""
        for other in _steps_making(dataset, step.makes[-1]):
            for own in other.runs:
                if (len(own), own) < (len(rows), rows):
                    yield self._add(dataset, other, own)

    def _maker_of(self, dataset: Dataset, name: str, rows: int) -> _Run:
        """The run that gives an attachment to a command which reads it when the dataset has so many rows."""
        runs = [(step, own) for step in _steps_making(dataset, name) for own in step.runs]
        so_far = [(step, own) for step, own in runs if own[_place_in(step)] <= rows]
        step, _ = runs[-1]
        if step.command != "dedup" and len(so_far) < len(runs):  # it gives the same for the first rows as for all
            return self._add(dataset, step, [rows])
        if not so_far:
            raise _cannot(
                dataset, f"{name!r} was made again after a selection that uses it", "Prune that, and select again."
            )
        return self._add(dataset, *so_far[-1])

    def _row_steps(self, dataset: Dataset) -> list[Step]:
        if not (steps := [step for step in dataset.manifest.steps if step.makes_rows]):
            raise _cannot(dataset, "an earlier release made its rows, and did not record how")
        if own := [step.command for step in dataset.manifest.steps if step.command not in _OPTIONS]:
            raise _cannot(dataset, f"it comes from `{own[0]}`, which is no command")
        return steps

    def _portions(self, dataset: Dataset, attaching: list[_Run]) -> list[_Run]:
        """The runs that add a dataset's rows, cut wherever another run must come between."""
        url, portions, first_source = dataset.folder.url, list[_Run](), 0
        moments = sorted({run.rows[url] for run in attaching if url in run.rows})
        entries, steps = list(dataset.provenance), self._row_steps(dataset)
        sources_at = {rows: count for count, rows in enumerate(accumulate(each.taken.rows for each in entries), 1)}
        for step in steps:
            before, [[after]] = portions[-1].rows[url] if portions else 0, step.runs
            cuts = [rows for rows in moments if before < rows < after]
            if cuts and not (step.reads_files and sources_at.keys() >= set(cuts)):
                raise _cannot(dataset, "its input has grown between its commands", "Run those again with --overwrite.")
            bounds = pairwise([first_source, *(sources_at[rows] for rows in cuts), step.sources])
            for rows, (first, stop) in zip([*cuts, after], bounds, strict=True):
                options = _with_files(dataset, step, [each.url for each in entries[first:stop]])
                portions.append(_Run(step, {url: rows}, options, appends=bool(portions), after=portions[-1:]))
            first_source = step.sources
        for run in (run for run in attaching if url in run.rows):
            run.after += [each for each in portions if each.rows[url] <= run.rows[url]][-1:]
            for later in [each for each in portions if each.rows[url] > run.rows[url]][:1]:
                later.after.append(run)
        return portions


def _cannot(dataset: Dataset, cause: str, remedy: str = "") -> DataError:
    return DataError(f"No recipe would make {dataset.folder.url} again: {cause}. {remedy}".strip())


def _has_grown_beneath(dataset: Dataset, name: str, selection: Selection) -> bool:
    """Whether a selection would decide on more rows if it were made after the steps that it reads, as in a recipe."""
    used = selection.uses.keys() & dataset.manifest.attachments.keys()
    decidable = min((rows_covered(dataset, each, selection.split) for each in used), default=0)
    return selection.covers < decidable and _steps_making(dataset, name)[-1].runs[-1] == [dataset.manifest.rows]


def _steps_making(dataset: Dataset, name: str) -> list[Step]:
    return [step for step in dataset.manifest.steps if name in step.makes]


def _place_in(step: Step) -> int:
    """Where the dataset that records a step stands among the step's datasets."""
    return int(step.options.get("paths", [None]).index(None))


def _same_run_in(partner: Dataset, step: Step, urls: list[str], rows: list[int]) -> Step:
    for own in partner.manifest.steps:
        paths = [url or partner.folder.url for url in own.options.get("paths", ())]
        if (own.command, paths) == (step.command, urls) and rows in own.runs and set(own.makes) & set(step.makes):
            return own
    raise _cannot(partner, f"it no longer has the marks of the `dedup` of {listing(urls)}", "Run that again.")


def _with_files(dataset: Dataset, step: Step, urls: list[str]) -> dict[str, Any]:
    """A step's options, with its files by name unless what it was given still stands for just these."""
    options = step.options | ({"date": step.resolved[TEMPLATE_DATE]} if TEMPLATE_DATE in step.resolved else {})
    if not step.reads_files:
        return options
    try:
        if [file.url for file in files_named(step.command, step.options, dataset.folder.url)] == urls:
            return options
    except DataError:
        pass  # the files have moved. The recipe says where they were
    return options | ({"tars": urls} if step.command == "index" else {"inputs": urls, "split": "all"})


def _words_of(run: _Run, variables: dict[str, str | None], names: dict[str, str]) -> str:
    """A run's command line. A value that came from Python becomes a variable that the user must set."""

    def spelled(word: Any) -> str:
        if isinstance(word, str):
            return quoted(word).replace("${", "$${")
        name = f"{'function' if 'function' in word[FROM_PYTHON] else 'input'}{len(variables)}"
        variables[name] = None
        return f"${{{name}}}"

    step, options, own = run.step, run.options, [f"${{{names[url]}}}" for url in run.rows]
    given = [each for name in _POSITIONAL if name in options for each in declared.as_list(options[name])]
    inputs, flags = list(map(spelled, given)), list(map(spelled, flag_words(_OPTIONS[step.command], options)))
    if step.makes:
        return " ".join([step.command, *own, *inputs, *flags])
    ending = ["--files"] * ("files" in options) + ["--out", *own] + ["--append"] * run.appends
    return " ".join([step.command, *inputs, *flags, *ending])


def recipe_of(dataset: Dataset) -> str:
    """The text of a recipe for a dataset and its attachments. Its variable `out` says where it makes them."""
    replay = _Replay(dataset)
    runs = replay.in_order()
    names = {url: f"partner{place}" if place else "out" for place, url in enumerate(replay.datasets)}
    variables: dict[str, str | None] = {name: url.replace("${", "$${") for url, name in names.items()}
    steps = [_words_of(run, variables, names) for run in runs]
    selections = {name: selection.fingerprint for name, selection in dataset.manifest.selections.items()}
    comments = [
        "From the same inputs, this gives these fingerprints:",
        f"  the dataset: {dataset.manifest.fingerprint}",
    ]
    comments += [f"  {printable(name)}: {fingerprint}" for name, fingerprint in selections.items()]
    if None in variables.values():
        comments.append("A variable without a value stands for an object of Python's. Give a file or MODULE:FUNCTION.")
    body = yaml.safe_dump({"variables": variables, "steps": steps}, sort_keys=False, width=2**31, allow_unicode=True)
    body = body.replace(": null\n", ":\n") if None in variables.values() else body
    return "\n".join([*(f"# {line}" for line in comments), body.rstrip()])
