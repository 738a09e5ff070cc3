"""No selection or percentile is stale: a commit that changes what they were made from also makes them again.

Each holds a hash of the content of every attribute and selection that it uses. Before a commit, they are visited so
that each comes after those that it uses, also in the other datasets that `dedup` commits with its own:

- If its inputs have only grown, as through an append, it stands. The exception keeps whole groups out: a new held-out
  row can be a copy of one of its old rows. So can one of another dataset that is committed with this one.
- If one has changed, it is computed again. Where that gives the same rows or values, it stays as it is.
- Otherwise it is replaced, which for a selection needs `--overwrite`. That in turn changes what later ones use.

An attribute that a user's function computed from other attributes cannot be made again here. It keeps its values and
the hashes of what it used, by which `info` and its own command see that it is older, and the job names it.
"""

from collections.abc import Mapping, Sequence
from graphlib import CycleError, TopologicalSorter

import msgspec

from shardmill.base.errors import DamagedData, DataError, UsageError, listing
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.attachments import Attachment, Attribute, Selection
from shardmill.formats.dataset.manifest import VERSION, Manifest
from shardmill.formats.rows.splits import has_only_grown
from shardmill.jobs.frame.build import Build, Change, NothingToStore
from shardmill.jobs.select.other_datasets import check_other_datasets

Derived = Attribute | Selection  # the attachments that can be made from others


def refresh_selections(changes: Sequence[Change]) -> list[Manifest]:
    """A manifest for each change of one commit, with fresh selections and percentiles."""
    commit = _Commit(changes)
    for url, name in _in_order_of_use(commit.datasets):
        commit.refresh(url, name)
    for url in commit.datasets:
        commit.settle_replaced(url)
    for url, change in commit.changes.items():
        check_other_datasets(change.build, commit.datasets[url], change.old, commit.datasets)
    return [dataset.manifest for dataset in commit.datasets.values()]


class _Commit:
    """The datasets of one commit by their URLs, while their selections and percentiles are brought up to date."""

    def __init__(self, changes: Sequence[Change]) -> None:
        self.changes = {change.build.folder.url: change for change in changes}
        self.datasets = {url: Dataset(change.build.folder, change.manifest) for url, change in self.changes.items()}
        # The selections that have got other rows, each with a description of that.
        self._replaced: dict[str, dict[str, str]] = {url: {} for url in self.changes}

    def refresh(self, url: str, name: str) -> None:
        """Bring one attribute or selection up to date. Those that it uses must have had their turn."""
        change, dataset = self.changes[url], self.datasets[url]
        build, manifest = change.build, dataset.manifest
        user = (manifest.attributes | manifest.selections)[name]
        if user != change.old.attachments.get(name):  # this job has made it
            return
        new, changed = self._new_and_changed(url, user.uses)
        changed += self._changed_elsewhere(user)
        # A condition can also read `source`, and a fraction is drawn by a column of the rows.
        has_other_files = build.options.overwrite and manifest.own_tables() != change.old.own_tables()
        if not changed and (new or len(self.datasets) > 1) and _keeps_groups_out(dataset, name):
            fresh = _made_again(build, dataset, name, new or ["the other datasets"], self.datasets)
        elif (changed or has_other_files) and (isinstance(user, Selection) or user.is_a_percentile):
            fresh = _made_again(build, dataset, name, changed or ["the inputs"], self.datasets)
        else:
            changed = [used for used in changed if used not in change.extended]
            fresh = _left_as_it_is(change, name, user, {used: manifest.attachments[used] for used in new}, changed)
        if isinstance(user, Selection) and isinstance(fresh, Selection) and fresh.content != user.content:
            why = "" if changed or has_other_files else ", since new held-out rows are copies of its own"
            self._replaced[url][name] = f"{name!r} (from {user.rows.rows:,} to {fresh.rows.rows:,} rows{why})"
        if fresh != user:
            attachments = {**manifest.attachments, name: fresh}
            manifest = manifest.with_attachments({n: each for n, each in attachments.items() if each is not None})
            manifest.version = VERSION
            self.datasets[url] = Dataset(build.folder, manifest)

    def settle_replaced(self, url: str) -> None:
        """Name the selections of a dataset that have got other rows, or raise if the job may not change one."""
        build, extended, replaced = self.changes[url].build, self.changes[url].extended, self._replaced[url]
        if barred := [change for name, change in replaced.items() if not build.may_replace(name)]:
            advice = "Drop them with `prune` first" if build.options.append else "Pass --overwrite to make them again"
            if extended and not (build.options.append or build.recipe):
                advice += ", which also computes the old rows afresh. To keep those, `prune` the selections first"
            raise NothingToStore(
                f"This would change the selections {', '.join(barred)} of {url}, and end the loader states that were "
                f"saved on them. Nothing was changed. {advice}."
            )
        if replaced:
            build.outcome.remarks.append(
                f"The selections {', '.join(replaced.values())} were made again. Loader states that were saved on "
                "them no longer load."
            )

    def _new_and_changed(self, url: str, uses: Mapping[str, str]) -> tuple[list[str], list[str]]:
        """Of some used attachments, those that this commit gives another content, and those that do not just grow."""
        dataset, before = self.datasets[url], self.changes[url].old.attachments
        now = dataset.manifest.attachments
        new = [used for used in dataset.manifest.changed_among(uses) if before.get(used) != now[used]]
        return new, [used for used in new if not has_only_grown(dataset, used, before.get(used))]

    def _changed_elsewhere(self, user: Derived) -> list[str]:
        """What a selection has used in the commit's other datasets, and does not just grow."""
        elsewhere = user.uses_elsewhere if isinstance(user, Selection) else {}
        return [
            f"{used} of {url}"
            for url, uses in elsewhere.items()
            if url in self.datasets
            for used in self._new_and_changed(url, uses)[1]
        ]


def _keeps_groups_out(dataset: Dataset, name: str) -> bool:
    if dataset.manifest.traits.has_ids:  # such a commit need not import the SQL engine
        return False
    from shardmill.jobs.attach.held_out import excluded_with_copies

    return bool(excluded_with_copies(dataset, name))


def _left_as_it_is(change: Change, name: str, user: Derived, new: dict[str, Attachment], changed: list[str]) -> Derived:
    """Record in an attachment that what it uses has grown. If some of the `new` contents have `changed`, say so."""
    build = change.build
    was_stale = change.old.changed_since(user)  # as a selection of version 2 can be. It must go on showing that
    if name not in build.made_later and (newly_changed := [used for used in changed if used not in was_stale]):
        build.outcome.remarks.append(
            f"The attribute {name!r} was computed from the earlier {listing(newly_changed)}, and keeps its values. "
            f"To renew them, run its command again with --overwrite. It is from {user.made_from}"
        )
    grown = {used: each.content for used, each in new.items() if used not in (*changed, *was_stale)}
    return msgspec.structs.replace(user, uses=user.uses | grown)


def _in_order_of_use(datasets: Mapping[str, Dataset]) -> list[tuple[str, str]]:
    """The URL and name of each attribute and selection, after those that it uses.

    In another dataset, a selection reads what has the same names as in its own. So one order of the names serves all.
    """
    derived = {url: dataset.manifest.attributes | dataset.manifest.selections for url, dataset in datasets.items()}
    order: TopologicalSorter[str] = TopologicalSorter()
    for own in derived.values():
        for name, each in own.items():
            order.add(name, *sorted(each.uses.keys() & own.keys()))
    try:
        return [(url, name) for name in order.static_order() for url in datasets if name in derived[url]]
    except CycleError:
        if len(datasets) == 1:  # version 2 let two selections be made from each other
            return [(url, name) for url, own in derived.items() for name in own]
        # The datasets use two names the other way round. `check_other_datasets` refuses what this order lets through.
        return [turn for url, dataset in datasets.items() for turn in _in_order_of_use({url: dataset})]


def _made_again(
    build: Build, dataset: Dataset, name: str, changed: list[str], pending: Mapping[str, Dataset]
) -> Derived | None:
    """Compute a selection or a percentile again. Gives None if that fails, and a recipe's later step makes it."""
    try:
        if name in dataset.manifest.selections:
            return _selected_again(build, dataset, name, pending)
        return _ranked_again(build, dataset, name)
    except (DataError, UsageError) as error:
        if name in build.made_later and not isinstance(error, DamagedData):
            build.outcome.remarks.append(
                f"{name!r} depends on {listing(changed)}, and is dropped until its step has run."
            )
            return None
        raise NothingToStore(
            f"The {dataset.manifest.attachments[name].role} {name!r} of {dataset.folder.url} depends on "
            f"{listing(changed)}, and cannot be made again. {error}\nNothing was changed. Drop it with `prune`, and "
            "run this again."
        ) from None


def _selected_again(build: Build, dataset: Dataset, name: str, pending: Mapping[str, Dataset]) -> Selection:
    """Evaluate a selection's rule again. If the rows come out the same, only its record of what it uses is new."""
    from shardmill.jobs.attach.earlier_versions import rule_of
    from shardmill.jobs.select.criteria import Criteria
    from shardmill.jobs.select.evaluation import Evaluation  # few commits come this far
    from shardmill.jobs.select.lost_languages import report_lost_languages

    selection, label = dataset.manifest.selections[name], f"select {name} again"
    if (rule := rule_of(selection)) is None:
        raise DataError("An earlier release made it, and did not store its condition exactly.")
    criteria = Criteria.of(dataset, rule)
    criteria.try_on_one_row()
    evaluation = Evaluation(build, name, criteria, pending)
    selected = evaluation.run(label)
    if not selected.totals.rows:
        raise DataError("It would have no rows.")
    report_lost_languages(build, name, criteria, evaluation.units)
    if not selected.changes_old_rows and criteria.split == selection.split and criteria.decidable != selection.covers:
        return msgspec.structs.replace(selection, uses=criteria.uses)
    return evaluation.selection_of(selected, label)


def _ranked_again(build: Build, dataset: Dataset, name: str) -> Attribute:
    """Compute a percentile again, on the rows that it covers."""
    from shardmill.jobs.ranking.percentiles import Percentiles

    attribute = dataset.manifest.attributes[name]
    percentiles = Percentiles(build, dataset, name, attribute.options)
    percentiles.covers = {split: table.rows for split, table in attribute.splits.items()}
    fresh = percentiles.compute(f"{name} again")
    if fresh.content != attribute.content:
        build.outcome.remarks.append(f"The percentiles {name!r} were computed again.")
    return fresh
