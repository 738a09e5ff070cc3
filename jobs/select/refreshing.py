"""No selection or percentile is stale: a commit that changes what they were made from also makes them again.

Each holds a hash of the content of every attribute and selection that it uses. Before a commit, they are visited so
that each comes after those that it uses:

- If its inputs have only grown, as through an append, it stands. The exception keeps whole groups out: a new held-out
  row can be a copy of one of its old rows. So can one of another dataset that is committed with this one.
- If one has changed, it is computed again. Where that gives the same rows or values, it stays as it is.
- Otherwise it is replaced, which for a selection needs `--overwrite`. That in turn changes what later ones use.

An attribute that a user's function computed from other attributes cannot be made again here. It keeps its values and
the hashes of what it used, by which `info` and its own command see that it is older, and the job names it.
"""

from collections.abc import Collection, Mapping
from graphlib import CycleError, TopologicalSorter

import msgspec

from shardmill.base.errors import DamagedData, DataError, UsageError, listing
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.attachments import Attachment, Attribute, Selection
from shardmill.formats.dataset.manifest import VERSION, Manifest
from shardmill.formats.rows.splits import has_only_grown
from shardmill.jobs.frame.build import Build, NothingToStore
from shardmill.jobs.select.other_datasets import check_other_datasets

Derived = Attribute | Selection  # the attachments that can be made from others


def refresh_selections(
    build: Build, manifest: Manifest, pending: Mapping[str, Dataset], extended: Collection[str]
) -> Manifest:
    """The manifest with fresh selections and percentiles. This is the work of `Build.with_fresh_selections`."""
    assert build.existing
    old, replaced = build.existing.manifest, {}
    # A condition can also read `source`, and a fraction is drawn by a column of the rows.
    has_other_files = build.options.overwrite and manifest.own_tables() != old.own_tables()
    for name in _in_order_of_use(manifest):
        now, before = manifest.attachments, old.attachments
        user, dataset = (manifest.attributes | manifest.selections)[name], Dataset(build.folder, manifest)
        if user != before.get(name):  # this job has made it
            continue
        new = [used for used in manifest.changed_since(user) if before.get(used) != now[used]]
        changed = [used for used in new if not has_only_grown(dataset, used, before.get(used))]
        if not changed and (new or len(pending) > 1) and _keeps_groups_out(dataset, name):
            fresh = _made_again(build, dataset, name, new or ["the other datasets"], pending)
        elif (changed or has_other_files) and (isinstance(user, Selection) or user.is_a_percentile):
            fresh = _made_again(build, dataset, name, changed or ["the inputs"], pending)
        else:
            changed = [used for used in changed if used not in extended]
            fresh = _left_as_it_is(build, name, user, {used: now[used] for used in new}, changed)
        if fresh is None:
            manifest = manifest.with_attachments({n: each for n, each in manifest.attachments.items() if n != name})
            continue
        if isinstance(user, Selection) and isinstance(fresh, Selection) and fresh.content != user.content:
            why = "" if changed or has_other_files else ", since new held-out rows are copies of its own"
            replaced[name] = f"{name!r} (from {user.rows.rows:,} to {fresh.rows.rows:,} rows{why})"
        if fresh != user:
            manifest = manifest.with_attachments(manifest.attachments | {name: fresh})
            manifest.version = VERSION
    if barred := [change for name, change in replaced.items() if not build.may_replace(name)]:
        advice = "Drop them with `prune` first" if build.options.append else "Pass --overwrite to make them again"
        if extended and not (build.options.append or build.recipe):
            advice += ", which also computes the old rows afresh. To keep those, `prune` the selections first"
        raise NothingToStore(
            f"This would change the selections {', '.join(barred)} of {build.folder.url}, and end the "
            f"loader states that were saved on them. Nothing was changed. {advice}."
        )
    if replaced:
        build.outcome.remarks.append(
            f"The selections {', '.join(replaced.values())} were made again. Loader states that were saved on them no "
            "longer load."
        )
    check_other_datasets(build, Dataset(build.folder, manifest), old, pending)
    return manifest


def _keeps_groups_out(dataset: Dataset, name: str) -> bool:
    if dataset.manifest.traits.has_ids:  # such a commit need not import the SQL engine
        return False
    from shardmill.jobs.attach.held_out import excluded_with_copies

    return bool(excluded_with_copies(dataset, name))


def _left_as_it_is(build: Build, name: str, user: Derived, new: dict[str, Attachment], changed: list[str]) -> Derived:
    """Record in an attachment that what it uses has grown. If some of the `new` contents have `changed`, say so."""
    assert build.existing
    old = build.existing.manifest
    was_stale = old.changed_since(user)  # as a selection of version 2 can be. It must go on showing that
    if name not in build.made_later and (newly_changed := [used for used in changed if used not in was_stale]):
        build.outcome.remarks.append(
            f"The attribute {name!r} was computed from the earlier {listing(newly_changed)}, and keeps its values. "
            f"To renew them, run its command again with --overwrite. It is from {user.made_from}"
        )
    grown = {used: each.content for used, each in new.items() if used not in (*changed, *was_stale)}
    return msgspec.structs.replace(user, uses=user.uses | grown)


def _in_order_of_use(manifest: Manifest) -> list[str]:
    derived = manifest.attributes | manifest.selections
    uses = {name: sorted(each.uses.keys() & derived.keys()) for name, each in derived.items()}
    try:
        return list(TopologicalSorter(uses).static_order())
    except CycleError:  # version 2 let two selections be made from each other
        return list(derived)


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
