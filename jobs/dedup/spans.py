"""`dedup --spans`: the passages that an earlier place has, and their share of each row. `jobs/spans` finds them."""

import msgspec
import numpy as np

from shardmill.base.errors import DataError
from shardmill.formats.dataset.attachments import Attribute
from shardmill.formats.rows.spans import SpanFacts, span_facts, spans_of
from shardmill.jobs.attach.attaching import PendingAttachment, claim, dataset_to_attach_to
from shardmill.jobs.attach.columns import PendingAttribute
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.outcome import describe_sources
from shardmill.jobs.options import DedupOptions
from shardmill.jobs.spans.order import TokenOrder, unit_tokens, with_new_rows
from shardmill.jobs.spans.search import Search, working_bytes
from shardmill.jobs.spans.tables import SpanTables, write_spans

_COMMAND = "dedup --spans"
_ROW_BYTES, _SPAN_BYTES = 17, 32  # for a dry run's estimate, which takes each row to have one span


def mark_spans(build: Build, options: DedupOptions) -> None:
    dataset, name = dataset_to_attach_to(build, "tokens", "sft"), options.attribute
    if dataset.manifest.traits.has_masks:
        raise DataError(
            f"{dataset.folder.url} holds fine-tuning examples, and --spans is for documents: examples repeat their "
            "template and system prompt on purpose. Use `dedup` without --spans."
        )
    dataset.need_boundaries(_COMMAND)
    pending = PendingAttachment(build, dataset, name, Attribute, _COMMAND, {"min_tokens": options.min_tokens})
    if not claim([pending]):
        return
    # Even where the stored tables are damaged, their order holds, so that the old rows get the same values again.
    earlier = None if options.overwrite else span_facts(dataset, name)
    order = TokenOrder(
        dataset, with_new_rows(dataset, earlier.parts if earlier else []), options.min_tokens, unit_tokens()
    )
    settled = len(earlier.parts) if earlier and pending.previous else 0
    if options.dry_run:
        return _end_dry_run(build, order, settled)

    first_new = int(order.positions.of(settled, np.array(0)))
    matches = Search(order, first_new).run(build)
    new_units = [unit for unit in order.units() if unit.part >= settled]
    before = {split: _previous_tables(pending, earlier, split) for split in dataset.manifest.splits}
    written = write_spans(build, "write spans", order, matches, new_units, before)
    facts = SpanFacts(
        min_tokens=options.min_tokens,
        parts=order.parts,
        rows={split: tables.rows for split, tables in written.items()},
        tokens={split: tables.tokens for split, tables in written.items()},
    )
    _report(pending, facts)
    pending.commit(
        Attribute(
            type="float",
            splits={split: tables.shares for split, tables in written.items()},
            evidence={spans_of(split): tables.spans for split, tables in written.items()},
            facts=msgspec.to_builtins(facts),
            made_from=f"{_COMMAND} --min-tokens {options.min_tokens}",
            **pending.record,
        )
    )


def _previous_tables(pending: PendingAttribute, facts: SpanFacts | None, split: str) -> SpanTables | None:
    if not (facts and (previous := pending.previous) and split in previous.splits):
        return None
    return SpanTables(
        previous.splits[split], previous.evidence[spans_of(split)], facts.rows[split], facts.tokens[split]
    )


def _end_dry_run(build: Build, order: TokenOrder, settled: int) -> None:
    units, new_rows = order.units(), sum(part.stop_row - part.first_row for part in order.parts[settled:])
    least, most = working_bytes(sum(order.positions.counts), order.min_tokens)
    estimates = {
        "estimated_output_bytes": new_rows * (_ROW_BYTES + _SPAN_BYTES),
        "estimated_working_bytes": least,
        "most_working_bytes": most,
    }
    build.planned(len(units), describe_sources({build.folder.url: sum(unit.size for unit in units)}) | estimates)


def _report(pending: PendingAttribute, facts: SpanFacts) -> None:
    outcome = pending.build.outcome
    for split, table in pending.dataset.manifest.splits.items():
        if tokens := table.counts["ids"]:
            outcome.remarks.append(
                f"In {split}, {facts.rows[split]:,} of {table.rows:,} documents repeat a passage of "
                f"{facts.min_tokens:,} tokens or more, with {facts.tokens[split]:,} of {tokens:,} tokens "
                f"({facts.tokens[split] / tokens:.1%})."
            )
    outcome.findings = {"rows": facts.rows, "tokens": facts.tokens}
