"""`select`: the rows for which a condition on their attributes holds, as a new split that copies nothing."""

from msgspec.structs import replace

from shardmill.base.errors import DataError, listing, require
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.attachments import SelectionRule
from shardmill.formats.rows.evidence import (
    changed_elsewhere,
    changed_partners,
    faulty_marks,
    outdated_attributes,
)
from shardmill.jobs.attach.attaching import claim, dataset_to_attach_to
from shardmill.jobs.attach.earlier_versions import options_of_rule, rule_of
from shardmill.jobs.frame.build import Build, NothingToStore
from shardmill.jobs.options import SelectOptions, as_list
from shardmill.jobs.select.criteria import Criteria
from shardmill.jobs.select.evaluation import Evaluation, Selected
from shardmill.jobs.select.lost_languages import report_lost_languages
from shardmill.jobs.select.reporting import describe_funnel, describe_kept, report
from shardmill.jobs.select.whole_groups import marks_to_follow


def select_rows(build: Build, options: SelectOptions) -> None:
    dataset, name = dataset_to_attach_to(build), options.name
    dataset.need_boundaries("select")
    stored = dataset.manifest.selections.get(name)
    criteria = Criteria.of(dataset, _rule(build, dataset, options))
    upstream = [each for each in dataset.manifest.behind(criteria.uses) if each in dataset.manifest.selections]
    require(
        name not in {*upstream, *criteria.all_columns.names.values()},
        f"The selection {name!r} cannot be made from itself, or from what has its name. Choose another name.",
    )
    criteria.all_columns.require(criteria.split, criteria.among.extent)
    criteria.try_on_one_row()
    evaluation = Evaluation(build, name, criteria)
    if evaluation.is_small and build.folder.is_local:
        build.work_here()
    _refuse_stale_selections(build, dataset, upstream)
    build.outcome.remarks += filter(None, (faulty_marks(dataset, used) for used in criteria.uses))
    build.outcome.remarks += outdated_attributes(dataset, criteria.uses)
    if criteria.duplicates:
        build.outcome.remarks += changed_partners(dataset)
    if ignored := set(marks_to_follow(dataset, criteria.rule, build.made_later)) - set(criteria.rule.whole_groups):
        build.outcome.remarks.append(
            f"{name!r} is older than the marks {listing(sorted(ignored))}. --overwrite keeps their groups whole."
        )
    if options.dry_run and not build.recipe:  # it may try out a name that is taken
        report(build, "It would keep", evaluation.count(), criteria)
        report_lost_languages(build, name, criteria, evaluation.units)
        return build.planned(len(evaluation.units), {})
    if not claim([evaluation.pending]):
        return
    if options.dry_run:
        return build.planned(len(evaluation.units), {})

    selected = evaluation.run("select")
    _refuse_a_bad_result(build, name, selected, criteria)
    selection = evaluation.selection_of(selected, "select")
    report(build, "It keeps", selected, criteria, selection.facts.get("closest_copies"))
    report_lost_languages(build, name, criteria, evaluation.units)
    if stored and stored.fingerprint != selection.fingerprint:
        build.outcome.remarks.append(
            f"This replaces the selection {name!r} of {stored.rows.rows:,} rows. Loader states that were saved on it "
            "no longer load."
            if options.overwrite or selected.changes_old_rows
            else f"It has grown from {stored.rows.rows:,} rows, which it still has."
        )
    evaluation.pending.commit(selection)


def _rule(build: Build, dataset: Dataset, options: SelectOptions) -> SelectionRule:
    """The command's rule. A selection that is extended goes on drawing as it did: by the ids, if it is of version 2."""
    extended = None if options.overwrite else dataset.manifest.selections.get(options.name)
    draws_by_ids = bool(extended and (extended.rule is None or extended.rule.draws_by_ids))
    rule = SelectionRule(
        where=options.where,
        among=options.split,
        fraction=float(options.fraction),
        seed=options.seed,
        draws_by_ids=draws_by_ids,
        max_tokens=None if options.max_tokens is None else int(options.max_tokens),
        best=options.best,
        per=tuple(as_list(options.per)),
        repeats=None if options.repeats is None else str(options.repeats),
    )
    if extended and not (options.dry_run and options_of_rule(rule) != options_of_rule(extended.rule or rule)):
        return replace(rule, whole_groups=extended.rule.whole_groups if extended.rule else ())
    return replace(rule, whole_groups=marks_to_follow(dataset, rule, build.made_later))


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
        opening = f"The selection would have {describe_kept(selected.totals, criteria.among)}. Nothing was stored."
        raise NothingToStore("\n".join([opening, *describe_funnel(selected.totals, criteria.among)]))
    if selected.stored and selected.changes_old_rows and not build.may_replace(name):
        build.discard_work()
        raise NothingToStore(
            f"The selection {name!r} of {build.folder.url} may only grow, and this would change which of the old rows "
            f"it has. Pass --overwrite to replace its {selected.stored.rows.rows:,} rows by {selected.totals.rows:,}, "
            "which ends the loader states that were saved on it."
        )
