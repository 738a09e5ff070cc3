"""No selection is stale: a commit that changes what selections were made from makes them again, in the same commit.

Each selection holds a hash of the content of every attribute and selection that it uses. Before a commit, the
selections are visited so that each comes after those that it uses:

- If its inputs have only grown, as through an append, its rows stand.
- If one has changed, its rule is evaluated again. Where that gives the same rows, it stays as it is.
- Otherwise it is replaced, which needs `--overwrite`. That in turn changes what later selections use.

An attribute that a user's function computed from other attributes cannot be made again here. It keeps its values and
the hashes of what it used, by which `info` and its own command see that it is older, and the job names it.
"""

from collections.abc import Iterator, Mapping
from graphlib import CycleError, TopologicalSorter

import msgspec

from shardmill.base.errors import DataError, UsageError, listing
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.attachments import Attribute, Selection
from shardmill.formats.dataset.manifest import VERSION, Manifest
from shardmill.formats.rows.evidence import DuplicateFacts, marks_in, open_partner
from shardmill.formats.rows.splits import Split
from shardmill.jobs.frame.build import Build


def refresh_selections(build: Build, manifest: Manifest, pending: Mapping[str, Dataset]) -> Manifest:
    """The manifest with fresh selections. `pending` has other datasets as they are about to be committed."""
    assert build.existing
    old, replaced = build.existing.manifest, {}
    manifest = _with_uses_of_attributes_checked(build, manifest, old)
    # A condition can also read `source`, and a fraction is drawn by a column of the rows.
    has_other_files = build.options.overwrite and manifest.own_tables() != old.own_tables()
    for name in _in_order_of_use(manifest):
        selection, dataset = manifest.selections[name], Dataset(build.folder, manifest)
        if selection != old.selections.get(name):  # this job has made it
            continue
        now, before = manifest.attributes | manifest.selections, old.attributes | old.selections
        new = [used for used in manifest.changed_since(selection) if before.get(used) != now[used]]
        changed = [used for used in new if not _has_only_grown(dataset, used, before.get(used))]
        if changed or has_other_files:
            fresh = _made_again(build, dataset, name, changed or ["the inputs"], pending)
        else:  # what was stale in version 2 must go on showing it
            grown = {used: now[used].content for used in new if before[used].content == selection.uses[used]}
            fresh = msgspec.structs.replace(selection, uses=selection.uses | grown)
        if fresh.fingerprint != selection.fingerprint:
            replaced[name] = f"{name!r} (from {selection.rows.rows:,} to {fresh.rows.rows:,} rows)"
        if fresh != selection:
            manifest = manifest.with_attachments(manifest.attachments | {name: fresh})
            manifest.version = VERSION
    if replaced and not build.options.overwrite:
        advice = "Drop them with `prune` first" if build.options.append else "Pass --overwrite to make them again"
        raise DataError(
            f"This would change the selections {', '.join(replaced.values())} of {build.folder.url}, and end the "
            f"loader states that were saved on them. Nothing was changed. {advice}."
        )
    if replaced:
        build.outcome.remarks.append(
            f"The selections {', '.join(replaced.values())} were made again. Loader states that were saved on them no "
            "longer load."
        )
    if build.options.overwrite:
        build.outcome.remarks += _stale_in_other_datasets(Dataset(build.folder, manifest), old, pending)
    return manifest


def _with_uses_of_attributes_checked(build: Build, manifest: Manifest, old: Manifest) -> Manifest:
    """Record in each attribute that those which it uses have grown. If one has changed instead, say so."""
    dataset = Dataset(build.folder, manifest)
    for name, attribute in manifest.attributes.items():
        if attribute == old.attributes.get(name):  # else this job has made it
            new = [used for used in manifest.changed_since(attribute) if used not in old.changed_since(attribute)]
            grown = [used for used in new if _has_only_grown(dataset, used, old.attributes.get(used))]
            if changed := [used for used in new if used not in grown]:
                build.outcome.remarks.append(
                    f"The attribute {name!r} was computed from the earlier {listing(changed)}, and keeps its values. "
                    f"To renew them, run its command again with --overwrite. It is from {attribute.made_from}"
                )
            if grown:
                uses = attribute.uses | {used: manifest.attributes[used].content for used in grown}
                renewed = msgspec.structs.replace(attribute, uses=uses)
                manifest = manifest.with_attachments(manifest.attachments | {name: renewed})
    return manifest


def _stale_in_other_datasets(dataset: Dataset, old: Manifest, pending: Mapping[str, Dataset]) -> Iterator[str]:
    """A remark for each selection elsewhere whose stand-ins this commit outdates. The job may not change those."""
    urls = {part.url for facts in marks_in(dataset, DuplicateFacts).values() for part in facts.parts if part.url}
    for url in sorted(urls - pending.keys()):
        partner = open_partner(dataset, url)
        for name, selection in partner.manifest.selections.items() if partner else ():
            uses = selection.uses_elsewhere.get(dataset.folder.url, {})
            if changed := set(dataset.manifest.changed_among(uses)) - set(old.changed_among(uses)):
                yield (
                    f"The selection {name!r} of {url} has stand-ins that depend on {listing(sorted(changed))} here. "
                    f"Make it again with --overwrite. It is from {selection.made_from}"
                )


def _in_order_of_use(manifest: Manifest) -> list[str]:
    selections = manifest.selections
    uses = {name: sorted(selection.uses.keys() & selections.keys()) for name, selection in selections.items()}
    try:
        return list(TopologicalSorter(uses).static_order())
    except CycleError:  # version 2 let two selections be made from each other
        return list(selections)


def _has_only_grown(dataset: Dataset, name: str, before: Attribute | Selection | None) -> bool:
    """Whether an attribute or a selection still says the same of every row that it covered before."""
    now = (dataset.manifest.attributes | dataset.manifest.selections)[name]
    if before is None or before.content == now.content:
        return before is not None
    if isinstance(before, Selection) and Split(dataset, name).rows_before(before.covers) != before.rows.rows:
        return False
    tables = ((now.content_tables.get(part), earlier) for part, earlier in before.content_tables.items())
    return all(table and dataset.read(table).first_shards(earlier.shards) is not None for table, earlier in tables)


def _made_again(
    build: Build, dataset: Dataset, name: str, changed: list[str], pending: Mapping[str, Dataset]
) -> Selection:
    """Evaluate a selection's rule again. If the rows come out the same, only its record of what it uses is new."""
    from shardmill.jobs.attach.earlier_versions import rule_of
    from shardmill.jobs.select.criteria import Criteria
    from shardmill.jobs.select.evaluation import Evaluation  # few commits come this far
    from shardmill.jobs.select.lost_languages import report_lost_languages

    selection = dataset.manifest.selections[name]
    try:
        if (rule := rule_of(selection)) is None:
            raise DataError("An earlier release made it, and did not store its condition exactly.")
        criteria = Criteria.of(dataset, rule)
        criteria.try_on_one_row()
        evaluation = Evaluation(build, name, criteria, pending)
        selected = evaluation.run(f"select {name} again")
        if not selected.totals.rows:
            raise DataError("It would have no rows.")
    except (DataError, UsageError) as error:
        raise DataError(
            f"The selection {name!r} of {dataset.folder.url} depends on {listing(changed)}, and cannot be made again. "
            f"{error}\nNothing was changed. Drop it with `prune`, and run this again."
        ) from None
    report_lost_languages(build, name, criteria, evaluation.units)
    if not selected.changes_old_rows and criteria.split == selection.split and criteria.decidable != selection.covers:
        return msgspec.structs.replace(selection, uses=criteria.uses)
    return evaluation.selection_of(selected)
