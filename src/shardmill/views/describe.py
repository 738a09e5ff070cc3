"""From a dataset to the facts of a `Summary`."""

from itertools import islice
from typing import Any

import msgspec
import numpy as np

from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.manifest import MANIFEST
from shardmill.formats.dataset.work import Plan, unfinished_jobs
from shardmill.formats.rows.evidence import changed_partners, faulty_marks
from shardmill.formats.table import Table
from shardmill.storage.files import locate
from shardmill.storage.folder import Folder
from shardmill.storage.location import Location
from shardmill.views.attachments import (
    describe_attributes,
    describe_banks,
    describe_selections,
    distribution,
    largest_groups,
)
from shardmill.views.summary import Summary

_RESUME = "Run its command again to resume, unless it is still running."
_LISTED_LOSSES = 5
_HISTOGRAM_SHARDS = 64  # about so many are read, where there are too many to read all
_MOST_LOCAL_SHARDS = 1024


def describe(dataset: Dataset, all_losses: bool = False) -> dict[str, Any]:
    manifest = dataset.manifest
    return {
        "kind": manifest.kind,
        "version": manifest.version,
        "fingerprint": manifest.fingerprint,
        "options": manifest.options,
        "tokenizer": _describe_tokenizer(dataset),
        "engine": manifest.engine,
        "engine_reason": manifest.engine_reason,
        "boundaries": manifest.boundaries,
        "splits": {name: _counts(table) for name, table in manifest.splits.items()},
        "ledger": msgspec.to_builtins(manifest.ledger),
        "losses": list(islice(dataset.provenance.losses(), None if all_losses else _LISTED_LOSSES)),
        "fields": manifest.fields,
        "duplicate_keys": manifest.duplicate_keys,
        "banks": describe_banks(dataset),
        "attributes": describe_attributes(dataset),
        "selections": describe_selections(dataset),
    }


def _describe_tokenizer(dataset: Dataset) -> dict[str, Any] | None:
    vocabulary = dataset.manifest.tokenizer
    if vocabulary is None:
        return None
    any_split = next(iter(dataset.manifest.splits.values()))
    return {
        "name": vocabulary.name,
        "identity": vocabulary.identity,
        "size": vocabulary.size,
        "id_limit": vocabulary.id_limit,
        "dtype": np.dtype(any_split.columns["ids"].dtype).name,
        "folder": dataset.folder / vocabulary.folder if vocabulary.files else None,
    }


def _counts(table: Table) -> dict[str, int]:
    counts = {"rows": table.rows}
    if "ids" in table.counts:
        counts["tokens"] = table.counts["ids"]
    return counts


def inspect(path: Location, all_losses: bool) -> Summary:
    folder = Folder(locate(path))
    plans = [(job, plan) for job in unfinished_jobs(folder) if (plan := job.read_plan())]
    if plans and folder.read(MANIFEST, 1) is None:
        job, plan = plans[0]
        return Summary(
            folder.url,
            "unfinished",
            units=len(plan.receipts),
            resumed_units=job.units_done(plan),
            remarks=[_later_stage(plan) + _RESUME],
        )
    dataset = Dataset.open(path)
    if damage := dataset.damage():
        advice = "Restore it from a copy, or run the command that made it again."
        return Summary(folder.url, "damaged", remarks=[f"{damage} {advice}"])
    summary = Summary(folder.url, "complete", **describe(dataset, all_losses))
    if dataset.manifest.traits.has_masks:
        for name, counts in summary.splits.items():
            counts["trained"] = sum(int(block.sum()) for block in dataset.split(name).column("trained").blocks())
    finished = {dataset.manifest.request, *(each.request for each in dataset.manifest.attachments.values())}
    for job, plan in plans:
        if plan.request not in finished or plan.overwriting:
            summary.remarks.append(
                f"A later job has done {job.units_done(plan):,} of {len(plan.receipts):,} units: `{plan.title}`. "
                f"{_later_stage(plan)}{_RESUME} `shardmill prune` discards its work."
            )
    summary.sources = [
        {"url": entry.name, "rows": entry.taken.rows, "tokens": entry.taken.tokens, "lost": entry.taken.lost}
        for entry in dataset.provenance
    ]
    if dataset.manifest.boundaries and not dataset.manifest.traits.is_index:
        _add_histogram(dataset, summary)
    for name, attribute in summary.attributes.items():
        attribute["distribution"] = distribution(dataset, name)
    summary.remarks += changed_partners(dataset)
    summary.remarks += filter(None, (faulty_marks(dataset, name) for name in dataset.manifest.attributes))
    summary.duplicate_groups = largest_groups(dataset)
    return summary


def _later_stage(plan: Plan) -> str:
    """A stage's units are known only once it has begun."""
    return f"It has reached the stage {list(plan.stages)[-1]!r}. " if len(plan.stages) > 1 else ""


def _add_histogram(dataset: Dataset, summary: Summary) -> None:
    """Lengths by powers of two: in tokens, or a record's in bytes."""
    shards = [(table, n) for table in map(dataset.split, dataset.manifest.splits) for n in range(len(table.shards))]
    most = _MOST_LOCAL_SHARDS if dataset.folder.is_local else _HISTOGRAM_SHARDS
    step = 1 if len(shards) <= most else len(shards) // _HISTOGRAM_SHARDS
    counts = np.zeros(64, np.int64)
    for table, shard in shards[::step]:
        lengths = np.diff(table.whole("ends", shard), prepend=0)
        _, bit_lengths = np.frexp(lengths)
        counts += np.bincount(bit_lengths, minlength=64)
    if used := np.flatnonzero(counts).tolist():
        for bits in range(used[0], used[-1] + 1):
            shortest, longest = 2**bits // 2, 2**bits - 1
            summary.histogram[f"{shortest:,}-{longest:,}"] = int(counts[bits])
    if step > 1:
        summary.remarks.append(f"The lengths are those of one shard in {step:,}.")
