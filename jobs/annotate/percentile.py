"""`annotate --percentile`: each row's rank by an attribute, from 0 to 100."""

from shardmill.base.errors import listing, require
from shardmill.formats.dataset.attachments import Attribute
from shardmill.formats.rows.evidence import outdated_attributes
from shardmill.formats.rows.splits import Split
from shardmill.jobs.attach.attaching import claim, dataset_to_attach_to
from shardmill.jobs.attach.scope import Scope
from shardmill.jobs.frame.build import Build, NothingToStore
from shardmill.jobs.options import AnnotateOptions, as_list
from shardmill.jobs.ranking.percentiles import Percentiles


def annotate_percentile(build: Build, options: AnnotateOptions) -> None:
    dataset, name = dataset_to_attach_to(build), options.percentile_name
    dataset.need_boundaries("--percentile")
    scope = Scope.of(dataset, as_list(options.split)).names
    percentiles = Percentiles(
        build, dataset, name, {"of": options.percentile, "per": as_list(options.per), "split": scope}
    )
    require(
        name not in dataset.manifest.behind(percentiles.uses),
        f"The attribute {name!r} cannot be made from itself, or from what is made from it. Choose another --name.",
    )
    percentiles.require_values()
    units = percentiles.units.values()
    if all(len(own) <= 1 for own in units) and build.folder.is_local:
        build.work_here()
    if not claim([percentiles.pending]):
        return
    if options.dry_run:
        return build.planned(sum(map(len, units)), {})
    attribute = percentiles.compute("percentile")
    _report(build, percentiles, attribute, scope)
    build.outcome.remarks += outdated_attributes(dataset, percentiles.uses)
    percentiles.pending.commit(attribute)


def _report(build: Build, percentiles: Percentiles, attribute: Attribute, scope: list[str]) -> None:
    """Say how many rows were ranked, and how many have no value. Raises if none has one."""
    dataset, by_split = percentiles.pending.dataset, attribute.facts
    ranked, groups = sum(by_split["ranked"].values()), max(by_split["groups"].values(), default=0)
    nulls = sum(len(Split(dataset, name).distinct) for name in scope or dataset.manifest.splits) - ranked
    rows_name = dataset.manifest.traits.rows_name
    if not ranked:
        build.discard_work()
        raise NothingToStore(f"{percentiles.of!r} is null for all {nulls:,} {rows_name}, so there is nothing to rank.")
    within = f", in {groups:,} groups by {listing(percentiles.groups.names)}" if percentiles.groups.names else ""
    build.outcome.findings = {"ranked": ranked, "groups": groups, "nulls": nulls}
    build.outcome.remarks.append(f"It ranks {ranked:,} {rows_name}{within}.")
    if nulls:
        build.outcome.remarks.append(f"Null, since {percentiles.of!r} is null for them: {nulls:,} {rows_name}.")
    if percentiles.pending.previous:
        build.outcome.remarks.append("The old rows were ranked again, among all rows.")
