"""What a commit means for the selections of the other datasets that `dedup` has compared with its own.

A job changes no dataset but those that it names. So it refuses a change that would leave held-out data in another's
selection, and names the selections that it only outdates.
"""

from collections.abc import Iterator, Mapping
from functools import partial

from msgspec.structs import replace

from shardmill.base.errors import listing
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.manifest import Manifest
from shardmill.formats.rows.evidence import open_partner, partners_of
from shardmill.formats.rows.splits import Split
from shardmill.jobs.frame.build import Build, NothingToStore
from shardmill.jobs.frame.shuffle import RowRange, Shuffled
from shardmill.jobs.frame.stage import Receipt


def check_other_datasets(build: Build, dataset: Dataset, old: Manifest, pending: Mapping[str, Dataset]) -> None:
    """Given a dataset as it is about to be committed. `pending` has all the datasets of that commit likewise."""
    before = {name: each.content for name, each in old.selections.items()}
    changed = {name for name, each in dataset.manifest.selections.items() if each.content != before.get(name)}
    may_leak = changed and not dataset.manifest.traits.has_ids  # rows of tokens are held out by their text
    for url in sorted(partners_of(dataset)) if may_leak or build.options.overwrite else ():
        if (other := pending.get(url) or open_partner(dataset, url)) is None:
            continue
        if may_leak:
            _refuse_held_out_copies(build, dataset, changed, other, pending)
        if build.options.overwrite:
            build.outcome.remarks += _outdated_selections(dataset, old, other)


def _refuse_held_out_copies(
    build: Build, dataset: Dataset, changed: set[str], other: Dataset, pending: Mapping[str, Dataset]
) -> None:
    """Raise if a selection of `other` keeps one of the `changed` ones out, and yet holds a copy of one of its rows."""
    from shardmill.jobs.attach.held_out import excluded_with_copies  # these import the SQL engine
    from shardmill.jobs.select.whole_groups import WholeGroups
    from shardmill.jobs.stored.units import attribute_ranges

    own_url, url = dataset.folder.url, other.folder.url
    made_later = build.recipe.ahead.get(url, ()) if build.recipe else ()
    for name, selection in other.manifest.selections.items():
        if name in made_later or not (held_out := sorted(excluded_with_copies(other, name) & changed)):
            continue
        assert selection.rule
        groups = WholeGroups.of(other, replace(selection.rule, fraction=1), pending)
        if own_url not in groups.holding:  # `dataset` is only a copy of the one that was compared
            continue
        if groups.uses_elsewhere[own_url].items() <= selection.uses_elsewhere.get(own_url, {}).items():
            continue  # it was made from these very selections
        label, settings = f"check {name} of {url}", [other.manifest, groups.uses_elsewhere]
        copies = groups.copies_of_held_out_rows(build, label, settings)
        count = partial(_count_selected, other, name, copies)
        units = attribute_ranges(Split(other, selection.split), selection.covers)
        receipts = build.receipts(label, count, units, [settings, [each.identity for each in copies]])
        if leaked := sum(receipt.facts["rows"] for receipt in receipts):
            raise NothingToStore(
                f"The selection {name!r} of {url} keeps {listing(held_out)} out with all copies, and {leaked:,} of its "
                f"rows would be such copies. Nothing was stored. Drop it with `prune`, and make it again once each of "
                f"the datasets has its {listing(held_out)}. It is from {selection.made_from}"
            )


def _count_selected(dataset: Dataset, name: str, listed: list[Shuffled], unit: RowRange) -> Receipt:
    """Counts the rows of a range that are both listed and in a selection."""
    from shardmill.jobs.attach.held_out import in_selections
    from shardmill.jobs.select.whole_groups import are_listed

    is_selected = in_selections(dataset, [name], "train", unit.start, unit.stop)
    return Receipt(facts={"rows": int((is_selected & are_listed(listed, unit)).sum())})


def _outdated_selections(dataset: Dataset, old: Manifest, other: Dataset) -> Iterator[str]:
    """A remark for each selection of `other` that was made from something which this commit changes."""
    for name, selection in other.manifest.selections.items():
        uses = selection.uses_elsewhere.get(dataset.folder.url, {})
        if changed := set(dataset.manifest.changed_among(uses)) - set(old.changed_among(uses)):
            yield (
                f"The selection {name!r} of {other.folder.url} depends on {listing(sorted(changed))} here. "
                f"Make it again with --overwrite. It is from {selection.made_from}"
            )
