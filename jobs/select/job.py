"""`select`: the rows for which a condition on their attributes holds, as a new split that copies nothing."""

from collections.abc import Iterable, Iterator

from shardmill.base.errors import DataError, listing, require
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.attachments import Selection, SelectionRule
from shardmill.formats.rows.evidence import changed_elsewhere, changed_partners, faulty_marks
from shardmill.jobs.attach.attaching import claim, dataset_to_attach_to
from shardmill.jobs.attach.earlier_versions import rule_of
from shardmill.jobs.frame.build import Build, NothingToStore
from shardmill.jobs.options import SelectOptions
from shardmill.jobs.select.criteria import Criteria
from shardmill.jobs.select.evaluation import Evaluation, Selected
from shardmill.jobs.select.lost_languages import report_lost_languages


def select_rows(build: Build, options: SelectOptions) -> None:
    dataset, name = dataset_to_attach_to(build), options.name
    dataset.need_boundaries("select")
    stored = dataset.manifest.selections.get(name)
    criteria = Criteria.of(dataset, _rule(options, stored))
    upstream = [each for each in dataset.manifest.behind(criteria.uses) if each in dataset.manifest.selections]
    require(
        name not in {*upstream, *criteria.columns.names.values()},
        f"The selection {name!r} cannot be made from itself, or from what has its name. Choose another name.",
    )
    criteria.columns.require(criteria.split, criteria.among.extent)
    criteria.try_on_one_row()
    evaluation = Evaluation(build, name, criteria)
    if evaluation.is_small and build.folder.is_local:
        build.work_here()
    _refuse_stale_selections(build, dataset, upstream)
    build.outcome.remarks += filter(None, (faulty_marks(dataset, used) for used in criteria.uses))
    build.outcome.remarks += _outdated_attributes(dataset, criteria.uses)
    if criteria.duplicates:
        build.outcome.remarks += changed_partners(dataset)
    if options.dry_run:  # it may try out a name that is taken
        _report(build, "It would keep", evaluation.count(), criteria)
        report_lost_languages(build, name, criteria, evaluation.units)
        return build.planned(len(evaluation.units), {})
    if not claim([evaluation.pending]):
        return

    selected = evaluation.run("select")
    _refuse_a_bad_result(build, name, selected, criteria)
    selection = evaluation.selection_of(selected)
    _report(build, "It keeps", selected, criteria)
    report_lost_languages(build, name, criteria, evaluation.units)
    if stored and stored.fingerprint != selection.fingerprint:
        what = f"It has grown from {stored.rows.rows:,} rows, which stay as they were"
        if options.overwrite:
            what = f"This replaces the selection {name!r} of {stored.rows.rows:,} rows"
        build.outcome.remarks.append(f"{what}. Loader states that were saved on it no longer load.")
    evaluation.pending.commit(selection)


def _rule(options: SelectOptions, stored: Selection | None) -> SelectionRule:
    """The command's rule. A selection of version 2 that is extended goes on drawing its fraction by the ids."""
    draws_by_ids = bool(stored and not options.overwrite and (stored.rule is None or stored.rule.draws_by_ids))
    return SelectionRule(options.where, options.split, float(options.fraction), options.seed, draws_by_ids)


def _outdated_attributes(dataset: Dataset, names: Iterable[str]) -> Iterator[str]:
    for name in names:
        if name in dataset.manifest.attributes and (changed := dataset.manifest.changed_behind(name)):
            yield (
                f"The attribute {name!r} was computed before {listing(changed)} changed. To renew it, run its command "
                f"again with --overwrite. It is from {dataset.manifest.attributes[name].made_from}"
            )


def _refuse_stale_selections(build: Build, dataset: Dataset, names: list[str]) -> None:
    """Raise if one of these selections would have other rows now, as one from version 2 or with a partner can."""
    for name in reversed(names):
        selection = dataset.manifest.selections[name]
        if not (changed := dataset.manifest.changed_since(selection) + changed_elsewhere(dataset, selection)):
            continue
        rule, is_whole = rule_of(selection), selection.uses.keys() <= dataset.manifest.attachments.keys()
        if not (rule and is_whole) or Evaluation(build, name, Criteria.of(dataset, rule)).count().changes_old_rows:
            raise DataError(
                f"The selection {name!r} of {dataset.folder.url} is stale: it was made before {listing(changed)} "
                f"changed. Run its command again with --overwrite. It is from {selection.made_from}"
            )


def _refuse_a_bad_result(build: Build, name: str, selected: Selected, criteria: Criteria) -> None:
    if not selected.totals.rows:
        build.discard_work()
        raise NothingToStore(
            f"The selection would have {selected.totals.describe(criteria.among)}. Nothing was stored."
        )
    if selected.stored and selected.changes_old_rows and not build.options.overwrite:
        build.discard_work()
        raise NothingToStore(
            f"The selection {name!r} of {build.folder.url} may only grow, and this would change which of the old rows "
            f"it has. Pass --overwrite to replace its {selected.stored.rows.rows:,} rows by {selected.totals.rows:,}, "
            "which ends the loader states that were saved on it."
        )


def _report(build: Build, opening: str, selected: Selected, criteria: Criteria) -> None:
    totals, outcome = selected.totals, build.outcome
    tokens = {"tokens": totals.values} if criteria.dataset.manifest.traits.has_ids else {}
    stand_ins = {"stand_ins": totals.stand_ins} if criteria.duplicates or criteria.repeats else {}
    outcome.findings = {"rows": totals.rows, **tokens, "dropped": totals.dropped, **stand_ins}
    outcome.remarks.append(f"{opening} {totals.describe(criteria.among)}.")
    if totals.stand_ins:
        why = "would count as repeats, but" if criteria.repeats else "are marked, and"
        outcome.remarks.append(f"Of those, {totals.stand_ins:,} {why} stand in for a kept row that is dropped.")
    excluded = listing(sorted(criteria.excluded_selections()))
    if count := selected.stand_ins.barred:
        outcome.remarks.append(
            f"{count:,} texts get no stand-in, since they have a copy in {excluded}, which counts as held out. If that "
            "is only a filter, write its condition here in place of its name."
        )
    if count := selected.stand_ins.shared:
        outcome.remarks.append(
            f"{count:,} of the rows that pass have a duplicate in {excluded}. To hold texts out, draw them from a "
            "selection that has no duplicates."
        )
