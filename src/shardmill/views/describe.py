"""From a dataset to the facts of a `Summary`."""

from itertools import islice
from typing import Any

import msgspec
import numpy as np

from shardmill.formats.dataset import Dataset
from shardmill.formats.evidence import changed_partners
from shardmill.formats.folder import Folder
from shardmill.formats.location import Location
from shardmill.formats.manifest import MANIFEST
from shardmill.formats.storage import locate
from shardmill.formats.table import Table
from shardmill.formats.work import Plan, unfinished_jobs
from shardmill.jobs.sft.notes import warnings_of
from shardmill.views.attachments import describe_attributes, describe_selections, distribution, largest_groups
from shardmill.views.summary import Summary

_COPIED = "kind", "version", "fingerprint", "options", "engine", "engine_reason", "boundaries"
_COPIED_FOR_TARS = "fields", "duplicate_keys"
_RESUME = "Run its command again to resume, unless it is still running."
_LISTED_LOSSES = 5
_HISTOGRAM_SHARDS = 64


def describe(dataset: Dataset, all_losses: bool = False) -> dict[str, Any]:
    manifest, samples = dataset.manifest, sum(table.rows for table in dataset.manifest.splits.values())
    facts = {name: getattr(manifest, name) for name in _COPIED + _COPIED_FOR_TARS}
    facts["splits"] = {name: _counts(table) for name, table in manifest.splits.items()}
    facts["ledger"] = msgspec.to_builtins(manifest.ledger)
    facts["losses"] = list(islice(dataset.provenance.losses(), None if all_losses else _LISTED_LOSSES))
    if vocabulary := manifest.tokenizer:
        facts["tokenizer"] = {
            **{name: getattr(vocabulary, name) for name in ("name", "identity", "size", "id_limit")},
            "dtype": np.dtype(next(iter(manifest.splits.values())).columns["ids"].dtype).name,
            "folder": dataset.folder / vocabulary.folder if vocabulary.files else None,
        }
    facts["banks"] = {
        name: {
            "rows": bank.vectors.rows,
            "width": bank.vectors.columns["vector"].width,
            "shape": bank.vector_shape,
            "dtype": bank.dtype,
            "made_from": bank.made_from,
            "samples_without_vector": samples - bank.samples_with_vector,
            "vectors_without_sample": bank.vectors.rows - bank.matched,
            "dropped": bank.ledger.dropped,
        }
        for name, bank in manifest.banks.items()
    }
    facts["attributes"], facts["selections"] = describe_attributes(dataset), describe_selections(dataset)
    return facts


def _counts(table: Table) -> dict[str, int]:
    return {"rows": table.rows} | ({"tokens": table.counts["ids"]} if "ids" in table.counts else {})


def inspect(path: Location, all_losses: bool) -> Summary:
    folder = Folder(locate(path))
    plans = [(job, plan) for job in unfinished_jobs(folder) if (plan := job.read_plan())]
    if plans and folder.read(MANIFEST, 1) is None:
        job, plan = plans[0]
        return Summary(
            folder.url, "unfinished", len(plan.receipts), job.units_done(plan), [_later_stage(plan) + _RESUME]
        )
    dataset = Dataset.open(path)
    if damage := dataset.damage():
        advice = "Restore it from a copy, or run the command that made it again."
        return Summary(folder.url, "damaged", remarks=[f"{damage} {advice}"])
    summary = Summary(folder.url, "complete", **describe(dataset, all_losses))
    summary.remarks += warnings_of(dataset.manifest.ledger.notes)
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
    summary.duplicate_groups = largest_groups(dataset)
    return summary


def _later_stage(plan: Plan) -> str:
    """A stage's units are known only once it has begun."""
    return f"It has reached the stage {list(plan.stages)[-1]!r}. " if len(plan.stages) > 1 else ""


def _add_histogram(dataset: Dataset, summary: Summary) -> None:
    """Lengths by powers of two: in tokens, or a record's in bytes."""
    shards = [(table, n) for table in map(dataset.split, dataset.manifest.splits) for n in range(len(table.shards))]
    read_all = len(shards) <= _HISTOGRAM_SHARDS * (16 if dataset.folder.is_local else 1)
    step = 1 if read_all else len(shards) // _HISTOGRAM_SHARDS
    counts = np.zeros(64, np.int64)
    for table, shard in shards[::step]:
        counts += np.bincount(np.frexp(np.diff(table.whole("ends", shard), prepend=0))[1], minlength=64)
    used = np.flatnonzero(counts).tolist()
    for bits in range(used[0], used[-1] + 1) if used else ():
        summary.histogram[f"{1 << bits >> 1:,}-{(1 << bits) - 1:,}"] = int(counts[bits])
    if step > 1:
        summary.remarks.append(f"The lengths are those of one shard in {step:,}.")
