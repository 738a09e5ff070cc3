"""`decontaminate` on text: marking the rows which hold a test item, or a 13-gram of one."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np

from shardmill.base.arrays import Array
from shardmill.base.errors import DataError, listing, require
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.attachments import Attribute
from shardmill.formats.dataset.manifest import AS_RUN
from shardmill.formats.rows.evidence import ITEM_MATCHES, REVISION, ContaminationFacts, TestFile, matches_of
from shardmill.formats.table import Schema
from shardmill.jobs.attach.attaching import PendingAttachment
from shardmill.jobs.attach.auxiliary_files import AuxiliaryFiles, AuxiliaryRows
from shardmill.jobs.attach.columns import compute_attributes
from shardmill.jobs.attach.marks import count_marked, describe_marked, refuse_faulty_marks
from shardmill.jobs.attach.processor import BatchProcessor, Findings, Result
from shardmill.jobs.attach.record_texts import WITHOUT_TEXT, RecordTextReader, RecordTexts, text_reader
from shardmill.jobs.decontaminate.items import MOST_ITEM_BYTES, TOO_MANY_ITEMS, ItemRecipe
from shardmill.jobs.decontaminate.patterns import IndexItems, ItemWords, Patterns
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.findings import Finding
from shardmill.jobs.frame.stage import NumberedUnit, Receipt
from shardmill.jobs.inputs.rows import Reading
from shardmill.jobs.options import DecontaminateOptions, as_list
from shardmill.jobs.rows.filters import RowChoices
from shardmill.jobs.stored.rows import RowReader
from shardmill.jobs.stored.tokens import METHOD, PAIR_SEQUENCES, TokenRows

_LISTED_FILES = 20
_MATCHES = matches_of("{split}")


@dataclass(kw_only=True)
class _Scan(BatchProcessor):
    """Marks the rows that hold a pattern, and names the test item of which each holds most."""

    text_field: str  # of records
    patterns: Patterns
    facts: ContaminationFacts  # as they were before these rows

    def reader(self, dataset: Dataset, split: str) -> RowReader[Any]:
        return text_reader(dataset, split, self.text_field)

    def evidence_of(self, attribute: str) -> dict[str, Schema]:
        return {_MATCHES: ITEM_MATCHES}

    def settings(self) -> object:
        return self.patterns.shards

    def __call__(self, rows: TokenRows | RecordTexts) -> Result:
        parts = PAIR_SEQUENCES if rows.reader.dataset.manifest.traits.is_paired else ("all",)
        hits = self.patterns.find(chunk.words for part in parts for chunk in rows.words(strict=False, part=part))
        # A hit is one number, so that it sorts quickly: its row in the upper half, its item or file in the lower.
        places, items = np.divmod(_best_items(hits.rows << 32 | hits.items), 1 << 32)
        rows_and_files = np.unique(hits.rows << 32 | hits.sources)
        rows_by_file = Counter((rows_and_files % (1 << 32)).tolist())
        findings = {str(file): Finding(count) for file, count in rows_by_file.items()}
        if isinstance(rows, RecordTexts):
            findings[WITHOUT_TEXT] = Finding.of(rows.numbers[~rows.has_text("all")])
        return Result(
            values=dict.fromkeys(self.attributes, np.bincount(places, minlength=len(rows)) > 0),
            tables={_MATCHES: {"row": rows.numbers[places], "item": items}},
            findings=findings,
        )

    def finish(self, build: Build, attributes: dict[str, Attribute], findings: Findings) -> None:
        if lacking := findings.pop(WITHOUT_TEXT, None):
            assert build.existing
            build.outcome.remarks.append(RecordTextReader(build.existing, "train", self.text_field).remark_on(lacking))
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


class TextSearch:
    """One dataset's search for test items. Making it checks the options and finds the test files."""

    def __init__(self, build: Build, dataset: Dataset, options: DecontaminateOptions) -> None:
        self._options, self._fields = options, as_list(options.field)
        require(options.image_field is None, "--image-field is for an index of tars.")
        shaping = {
            name: value for name, value in options.shaping().items() if name not in ("text_field", "image_field")
        }
        if dataset.manifest.traits.has_ids:
            require(options.text_field is None, "--text-field is for records. A test file's field is named by --field.")
            dataset.need_boundaries("decontaminate")
            if AS_RUN not in dataset.vocabulary.files:
                raise DataError(
                    f"{dataset.folder.url} has no tokenizer.json to decode its ids, and decontaminate compares text."
                )
        else:
            shaping["text_field"] = self._text_field
        refuse_faulty_marks(build, dataset, options.name)
        reading = replace(Reading.of(options), fields=tuple(self._fields) or None, flag_for_fields="--field")
        if not self._fields:  # nothing shows that a CSV file's first line is a header then, and it may be an item
            reading = replace(reading, header=False)
        required = RowChoices(required=dict.fromkeys(self._fields, "--field"))
        self._files = AuxiliaryFiles.find(build, options.against, reading, required)
        shaping |= self._files.identity
        self.pending = PendingAttachment(build, dataset, options.name, Attribute, "decontaminate", shaping)

    @property
    def plan(self) -> dict[str, object]:
        return self._files.plan

    def run(self) -> Attribute:
        """Read the test items, index their n-grams, and scan the rows."""
        pending, options, fields = self.pending, self._options, self._fields
        build, dataset = pending.build, pending.dataset
        items = self._files.read("read items", ItemRecipe(fields), fields)
        if (size := items.rows.table.counts["text"]) > MOST_ITEM_BYTES:
            raise DataError(TOO_MANY_ITEMS)
        if pending.previous and pending.previous.evidence["items"].digests != items.rows.table.digests:
            pending.refuse("was made from other items than these files give now")

        tokenizer = dataset.manifest.tokenizer
        settings = [METHOD, items.rows.table, items.sources, options.min_words, tokenizer and tokenizer.identity]
        index = IndexItems(items, options.min_words, ItemWords(dataset))
        [indexed] = build.receipts("index items", index, [NumberedUnit(0, size, "the test items")], settings)

        scan = _Scan(
            attributes={pending.name: "boolean"},
            text_field=self._text_field,
            patterns=Patterns(build.folder, indexed.shards, indexed.facts["lengths"], options.min_words),
            facts=_facts_before_the_scan(items, indexed, pending.previous),
        )
        attribute = compute_attributes("scan", [pending], scan)[pending]
        attribute.evidence |= {"items": items.rows.table, "sources": items.sources, "losses": items.losses}
        attribute.made_from += " ".join([f" --against {self._files}", *(f"--field {name}" for name in fields)])
        if options.min_words != DecontaminateOptions.min_words:
            attribute.made_from += f" --min-words {options.min_words}"
        if options.text_field:
            attribute.made_from += f" --text-field {options.text_field}"
        _report(build, dataset, options.name, attribute, scan.facts)
        _report_short_items(build, items, indexed, options.min_words)
        return attribute

    @property
    def _text_field(self) -> str:
        return self._options.text_field or "text"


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
