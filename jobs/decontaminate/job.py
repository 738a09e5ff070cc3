"""`decontaminate`: an attribute that marks the rows which hold a test item, or a 13-gram of one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import msgspec
import numpy as np

from shardmill.base.arrays import Array
from shardmill.base.errors import DataError, listing
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.attachments import VALUE_COLUMNS, Attribute
from shardmill.formats.dataset.manifest import AS_RUN
from shardmill.formats.rows.evidence import ITEM_MATCHES, REVISION, ContaminationFacts, TestFile, matches_of
from shardmill.formats.table import Table, write_shards, write_table
from shardmill.jobs.attach.attaching import Attaching, dataset_to_attach_to
from shardmill.jobs.attach.flags import count_marked, describe_marked, refuse_faulty_marks, write_flags
from shardmill.jobs.attach.side_rows import SideFiles, SideRows
from shardmill.jobs.decontaminate.items import MOST_ITEM_BYTES, TOO_MANY_ITEMS, ItemRecipe
from shardmill.jobs.decontaminate.patterns import IndexItems, ItemWords, Patterns
from shardmill.jobs.dedup.signatures import METHOD
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.shuffle import RowRange
from shardmill.jobs.frame.stage import NumberedUnit, Receipt, shards_in
from shardmill.jobs.inputs.rows import Reading
from shardmill.jobs.options import DecontaminateOptions, as_list
from shardmill.jobs.rows.filters import RowChoices
from shardmill.jobs.stored.row_text import RowText
from shardmill.jobs.stored.units import content_ranges
from shardmill.jobs.text.normalizing import NormalizedTokens
from shardmill.jobs.text.token_text import TokenText

_LISTED_FILES = 20


@dataclass
class _Scan:
    text: RowText
    tokens: NormalizedTokens
    patterns: Patterns

    def __call__(self, unit: RowRange) -> Receipt:
        """A hit is one number, so that it sorts quickly: its row in the upper half, its item or file in the lower."""
        row_items, row_sources, rows_before = [], [], 0
        for pieces in self.text.words(unit.start, unit.stop, self.tokens, strict=False):
            hits, count = [], 0
            for piece in pieces:
                hits.append(self.patterns.find(piece.words))
                count = len(piece.words.counts)
            upper_halves = (rows_before + np.concatenate([each.rows for each in hits])) << 32
            row_items.append(_best_items(upper_halves | np.concatenate([each.items for each in hits])))
            row_sources.append(np.unique(upper_halves | np.concatenate([each.sources for each in hits])))
            rows_before += count

        rows, items = np.divmod(np.concatenate(row_items), 1 << 32)
        is_marked, folder = np.zeros(unit.stop - unit.start, bool), self.text.dataset.folder
        is_marked[rows] = True
        sources, counts = np.unique(np.concatenate(row_sources) % (1 << 32), return_counts=True)
        shards = {
            "values": write_flags(folder, is_marked),
            "matches": write_shards(folder, ITEM_MATCHES, {"row": unit.start + rows, "item": items}),
        }
        return Receipt(shards, facts={"rows by file": np.stack([sources, counts], 1).tolist()})


def _best_items(hits: Array) -> Array:
    """For each row, one hit of the item that has the most."""
    distinct, counts = np.unique(hits, return_counts=True)
    best_first = distinct[np.lexsort((-counts, distinct >> 32))]
    opens_a_row = np.diff(best_first >> 32, prepend=-1) != 0
    return np.asarray(best_first[opens_a_row])


def decontaminate_datasets(builds: Sequence[Build], options: DecontaminateOptions) -> None:
    """Each dataset is searched by itself, and keeps its own copy of the items. All are checked before any is begun."""
    searches = [_plan(build, options) for build in builds]
    unfinished = [(attaching, files) for attaching, files in searches if attaching.claim()]
    lead = builds[0]
    for attaching, _ in searches:
        if not any(attaching is other for other, _ in unfinished):
            attaching.build.already_done()
    if not unfinished:
        return
    if lead.mode.dry_run:
        return lead.planned(0, searches[0][1].plan)

    lead.expect_work(always=True)
    Attaching.commit_all([(each, {each.name: _search(each, files, options)}) for each, files in unfinished])
    lead.outcome.status = "written"
    if len(builds) > 1:
        by_dataset = {each.build.folder.url: each.build.outcome.findings for each, _ in unfinished}
        lead.outcome.findings = {"datasets": by_dataset}


def _plan(build: Build, options: DecontaminateOptions) -> tuple[Attaching, SideFiles]:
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
    files = SideFiles.find(build, options.against, reading, RowChoices(required=dict.fromkeys(fields, "--field")))
    command = [files.identity, options.min_words]
    attaching = Attaching(
        build=build, dataset=dataset, name=options.name, kind=Attribute, title="decontaminate", command=command
    )
    return attaching, files


def _search(attaching: Attaching, files: SideFiles, options: DecontaminateOptions) -> Attribute:
    build, dataset, fields = attaching.build, attaching.dataset, as_list(options.field)
    text = TokenText.of(dataset)
    tokens = NormalizedTokens.of(text)
    items = files.read("read items", ItemRecipe(fields), fields)
    if (size := items.rows.table.counts["text"]) > MOST_ITEM_BYTES:
        raise DataError(TOO_MANY_ITEMS)
    settings = [METHOD, items.rows.table, items.sources, options.min_words, dataset.vocabulary.identity]
    index = IndexItems(items, options.min_words, ItemWords(dataset, tokens, text.is_lossless))
    [indexed] = build.receipts("index items", index, [NumberedUnit(0, size, "the test items")], settings)
    patterns = Patterns(build.folder, indexed.shards, indexed.facts["lengths"], options.min_words)

    before = attaching.outgrown
    if before and before.evidence["items"] != items.rows.table:
        before = None
    facts = _facts_before_the_scan(items, indexed, before)
    splits: dict[str, Table] = {}
    evidence = {"items": items.rows.table, "sources": items.sources, "losses": items.losses}
    for split in dataset.manifest.splits:
        scan = _Scan(RowText(dataset, split), tokens, patterns)
        splits[split], evidence[matches_of(split)] = _scan_split(build, scan, settings, before, facts)
    made_from = " ".join([f"decontaminate --against {files}", *(f"--field {name}" for name in fields)])
    if options.min_words != DecontaminateOptions.min_words:
        made_from += f" --min-words {options.min_words}"
    attribute = Attribute(
        type="boolean",
        splits=splits,
        evidence=evidence,
        facts=msgspec.to_builtins(facts),
        made_from=made_from,
        **attaching.hashes,
    )
    _report(build, dataset, options.name, attribute, facts)
    _report_short_items(build, items, indexed, options.min_words)
    return attribute


def _facts_before_the_scan(items: SideRows, indexed: Receipt, before: Attribute | None) -> ContaminationFacts:
    if before:
        return msgspec.convert(before.facts, ContaminationFacts)
    counts = zip(items.provenance, indexed.facts["items"], indexed.facts["too short"], strict=True)
    return ContaminationFacts(METHOD, [TestFile(entry.name, count, short) for entry, count, short in counts], REVISION)


def _scan_split(
    build: Build, scan: _Scan, settings: object, before: Attribute | None, facts: ContaminationFacts
) -> tuple[Table, Table]:
    """Only the rows that `before` does not cover. Their hits are added to the facts."""
    split = scan.text.split
    table = scan.text.dataset.split(split)
    old_values = before.splits.get(split) if before else None
    units = content_ranges(table, "ids", old_values.rows if old_values else 0)
    receipts = list(build.receipts(f"scan {split}", scan, units, [settings, table.table]))
    for receipt in receipts:
        for source, count in receipt.facts["rows by file"]:
            facts.files[source].rows += count
    old_matches = before.evidence.get(matches_of(split)) if before else None
    return (
        write_table(build.folder, VALUE_COLUMNS["boolean"], shards_in(receipts, "values"), old_values),
        write_table(build.folder, ITEM_MATCHES, shards_in(receipts, "matches"), old_matches),
    )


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


def _report_short_items(build: Build, items: SideRows, indexed: Receipt, min_words: int) -> None:
    if first := indexed.facts["first too short"]:
        some = listing([items.rows.ragged("text")[item].tobytes().decode() for item in first])
        build.outcome.remarks.append(
            f"Not looked for, since they have fewer than {min_words} words, or only numbers, and would match by "
            f"chance: {sum(indexed.facts['too short']):,} items, such as {some}. The first is in "
            f"{items.place(first[0])}. See --min-words."
        )
