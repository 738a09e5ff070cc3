"""`decontaminate`: an attribute that marks the rows which hold a test item, or a 13-gram of one."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import msgspec
import numpy as np

from shardmill.base.arrays import Array
from shardmill.base.errors import DataError, listing
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.attachments import Attribute
from shardmill.formats.dataset.manifest import AS_RUN
from shardmill.formats.rows.evidence import ITEM_MATCHES, REVISION, ContaminationFacts, TestFile, matches_of
from shardmill.formats.table import Schema
from shardmill.jobs.attach.attaching import PendingAttachment, claim, commit, dataset_to_attach_to
from shardmill.jobs.attach.auxiliary_files import AuxiliaryFiles, AuxiliaryRows
from shardmill.jobs.attach.columns import PendingAttribute, compute_attributes
from shardmill.jobs.attach.marks import count_marked, describe_marked, refuse_faulty_marks
from shardmill.jobs.attach.processor import BatchProcessor, Findings, Result
from shardmill.jobs.decontaminate.items import MOST_ITEM_BYTES, TOO_MANY_ITEMS, ItemRecipe
from shardmill.jobs.decontaminate.patterns import IndexItems, ItemWords, Patterns
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.findings import Finding
from shardmill.jobs.frame.stage import NumberedUnit, Receipt
from shardmill.jobs.inputs.rows import Reading
from shardmill.jobs.options import DecontaminateOptions, as_list
from shardmill.jobs.rows.filters import RowChoices
from shardmill.jobs.stored.tokens import METHOD, TokenRows

_LISTED_FILES = 20
_MATCHES = matches_of("{split}")


@dataclass(kw_only=True)
class _Scan(BatchProcessor):
    """Marks the rows that hold a pattern, and names the test item of which each holds most."""

    patterns: Patterns
    facts: ContaminationFacts  # as they were before these rows

    def evidence_of(self, attribute: str) -> dict[str, Schema]:
        return {_MATCHES: ITEM_MATCHES}

    def settings(self) -> object:
        return self.patterns.shards

    def __call__(self, rows: TokenRows) -> Result:
        # A hit is one number, so that it sorts quickly: its row in the upper half, its item or file in the lower.
        hits = [self.patterns.find(chunk.words) for chunk in rows.words(strict=False)]
        upper_halves = np.concatenate([each.rows for each in hits]) << 32
        places, items = np.divmod(_best_items(upper_halves | np.concatenate([each.items for each in hits])), 1 << 32)
        rows_and_files = np.unique(upper_halves | np.concatenate([each.sources for each in hits]))
        rows_by_file = Counter((rows_and_files % (1 << 32)).tolist())
        return Result(
            values=dict.fromkeys(self.attributes, np.bincount(places, minlength=len(rows)) > 0),
            tables={_MATCHES: {"row": rows.numbers[places], "item": items}},
            findings={str(file): Finding(count) for file, count in rows_by_file.items()},
        )

    def finish(self, build: Build, attributes: dict[str, Attribute], findings: Findings) -> None:
        for file, finding in findings.items():
            self.facts.files[int(file)].rows += finding.count
        for attribute in attributes.values():
            attribute.facts = msgspec.to_builtins(self.facts)


def _best_items(hits: Array) -> Array:
    """For each row with a hit, one hit of the item that has the most in it."""
    distinct, counts = np.unique(hits, return_counts=True)
    best_first = distinct[np.lexsort((-counts, distinct >> 32))]
    opens_a_row = np.diff(best_first >> 32, prepend=-1) != 0
    return np.asarray(best_first[opens_a_row])


def decontaminate_datasets(builds: Sequence[Build], options: DecontaminateOptions) -> None:
    """Each dataset is searched by itself, and keeps its own copy of the items. All are checked before any is begun."""
    files_for = dict(_plan(build, options) for build in builds)
    unfinished, lead = [pending for pending in files_for if claim([pending])], builds[0]
    if not unfinished:
        return
    if lead.options.dry_run:
        return lead.planned(0, files_for[unfinished[0]].plan)

    commit({pending: _search(pending, files_for[pending], options) for pending in unfinished})
    lead.outcome.status = "written"
    if len(builds) > 1:
        lead.outcome.findings = {
            "datasets": {each.build.folder.url: each.build.outcome.findings for each in unfinished}
        }


def _plan(build: Build, options: DecontaminateOptions) -> tuple[PendingAttribute, AuxiliaryFiles]:
    dataset, fields = dataset_to_attach_to(build, "tokens", "sft"), as_list(options.field)
    dataset.need_boundaries("decontaminate")
    if AS_RUN not in dataset.vocabulary.files:
        raise DataError(
            f"{dataset.folder.url} has no tokenizer.json to decode its ids, and decontaminate compares text."
        )
    refuse_faulty_marks(build, dataset, options.name)
    reading = replace(Reading.of(options), fields=tuple(fields) or None, flag_for_fields="--field")
    if not fields:  # nothing shows that a CSV file's first line is a header then, and it may be the first item
        reading = replace(reading, header=False)
    files = AuxiliaryFiles.find(build, options.against, reading, RowChoices(required=dict.fromkeys(fields, "--field")))
    shaping = options.shaping() | files.identity
    return PendingAttachment(build, dataset, options.name, Attribute, "decontaminate", shaping), files


def _search(pending: PendingAttribute, files: AuxiliaryFiles, options: DecontaminateOptions) -> Attribute:
    """Read the test items, index their n-grams, and scan the rows that are not marked either way yet."""
    build, dataset, fields = pending.build, pending.dataset, as_list(options.field)
    items = files.read("read items", ItemRecipe(fields), fields)
    if (size := items.rows.table.counts["text"]) > MOST_ITEM_BYTES:
        raise DataError(TOO_MANY_ITEMS)
    if pending.previous and pending.previous.evidence["items"].digests != items.rows.table.digests:
        pending.refuse("was made from other items than these files give now")

    settings = [METHOD, items.rows.table, items.sources, options.min_words, dataset.vocabulary.identity]
    index = IndexItems(items, options.min_words, ItemWords(dataset))
    [indexed] = build.receipts("index items", index, [NumberedUnit(0, size, "the test items")], settings)
    scan = _Scan(
        attributes={pending.name: "boolean"},
        patterns=Patterns(build.folder, indexed.shards, indexed.facts["lengths"], options.min_words),
        facts=_facts_before_the_scan(items, indexed, pending.previous),
    )
    attribute = compute_attributes("scan", [pending], scan)[pending]

    attribute.evidence |= {"items": items.rows.table, "sources": items.sources, "losses": items.losses}
    attribute.made_from += " ".join([f" --against {files}", *(f"--field {name}" for name in fields)])
    if options.min_words != DecontaminateOptions.min_words:
        attribute.made_from += f" --min-words {options.min_words}"
    _report(build, dataset, options.name, attribute, scan.facts)
    _report_short_items(build, items, indexed, options.min_words)
    return attribute


def _facts_before_the_scan(items: AuxiliaryRows, indexed: Receipt, before: Attribute | None) -> ContaminationFacts:
    if before:
        return msgspec.convert(before.facts, ContaminationFacts)
    counts = zip(items.provenance, indexed.facts["items"], indexed.facts["too short"], strict=True)
    return ContaminationFacts(METHOD, [TestFile(entry.name, count, short) for entry, count, short in counts], REVISION)


def _report(build: Build, dataset: Dataset, name: str, attribute: Attribute, facts: ContaminationFacts) -> None:
    remarks, rows_name = build.outcome.remarks, dataset.manifest.traits.rows_name
    remarks.append(f"Marked as {name}: {describe_marked(attribute)} {rows_name}.")
    for file in sorted(facts.files, key=lambda file: -file.rows)[:_LISTED_FILES]:
        remarks.append(
            f"{file.name}: {file.items:,} items, {file.too_short:,} too short; found in {file.rows:,} {rows_name}."
        )
    if len(facts.files) > _LISTED_FILES:
        remarks.append(f"--json gives the other {len(facts.files) - _LISTED_FILES:,} files too.")
    build.outcome.findings = {"marked": count_marked(attribute), "files": msgspec.to_builtins(facts.files)}


def _report_short_items(build: Build, items: AuxiliaryRows, indexed: Receipt, min_words: int) -> None:
    if first := indexed.facts["first too short"]:
        some = listing([items.rows.ragged("text")[item].tobytes().decode() for item in first])
        build.outcome.remarks.append(
            f"Not looked for, since they have fewer than {min_words} words, or only numbers, and would match by "
            f"chance: {sum(indexed.facts['too short']):,} items, such as {some}. The first is in "
            f"{items.place(first[0])}. See --min-words."
        )
