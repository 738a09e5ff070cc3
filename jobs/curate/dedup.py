"""`dedup`: sign every row, match the signatures, and give each dataset the attribute `duplicate`.

Each dataset has a build of its own, for its lock and its attribute. The first one also holds all that lies between the
stages, so it is committed last.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import msgspec
import numpy as np

from shardmill.formats.attachments import VALUE_COLUMNS, Attribute
from shardmill.formats.dataset import Dataset
from shardmill.formats.errors import DataError
from shardmill.formats.evidence import DUPLICATE, DUPLICATE_MATCHES, DuplicateFacts, Group, Part, matches_of
from shardmill.formats.folder import Folder
from shardmill.formats.manifest import AS_RUN
from shardmill.formats.table import Table, write_shards, write_table
from shardmill.jobs.curate.flags import count_marked, describe_marked, write_flags
from shardmill.jobs.curate.folding import Spelling
from shardmill.jobs.curate.matching import Marks, Matching, Signed
from shardmill.jobs.curate.signatures import METHOD, Sign, signature_columns, sketch_type
from shardmill.jobs.curate.units import Positions, Stretch, content_ranges, stretch_rows
from shardmill.jobs.frame.attaching import Attaching, dataset_to_attach_to
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.stage import Receipt, shards_in
from shardmill.jobs.options import DedupOptions
from shardmill.jobs.rows.estimate import describe_sources

_LISTED_GROUPS = 10


def _signatures_of(split: str) -> str:
    """Their name among the attribute's evidence."""
    return f"signatures of {split}"


@dataclass
class _Participant:
    """One of the datasets."""

    attaching: Attaching
    with_sketch: bool
    signatures: dict[str, Table] = field(default_factory=dict)  # by split

    @property
    def build(self) -> Build:
        return self.attaching.build

    @property
    def dataset(self) -> Dataset:
        return self.attaching.dataset

    @property
    def method(self) -> list[Any]:
        return [METHOD, self.dataset.vocabulary.identity, self.with_sketch]

    def sign(self, split: str) -> None:
        """The rows that an earlier run has signed keep their signatures."""
        table, outgrown, before = self.dataset.split(split), self.attaching.outgrown, None
        if outgrown and outgrown.facts["method"] == self.method:
            before = outgrown.evidence.get(_signatures_of(split))
        receipts: list[Receipt] = []
        if units := content_ranges(table, "ids", before.rows if before else 0):
            work = Sign(self.dataset, split, self.spelling, self.with_sketch)
            receipts = list(self.build.receipts(f"sign {split}", work, units, [self.method, table.table]))
        schema = signature_columns(self.dataset, self.with_sketch)
        self.signatures[split] = write_table(self.build.folder, schema, shards_in(receipts, "signatures"), before)

    def as_partner(self, split: str) -> Part:
        """How another dataset's attribute refers to one of its splits."""
        return Part(split, self.build.folder.url, self.dataset.manifest.fingerprint)

    @cached_property
    def spelling(self) -> Spelling:
        return Spelling.of(self.dataset)


class _OwnedSplit(NamedTuple):
    """One of the parts that `Positions` numbers."""

    owner: _Participant
    split: str


def dedup_datasets(builds: Sequence[Build], options: DedupOptions) -> None:
    lead, participants = builds[0], _participants(builds, options)
    if not Attaching.begin_all([participant.attaching for participant in participants]):
        return
    if lead.mode.dry_run:
        return _end_dry_run(lead, participants)
    if not _has_text(participants[0].dataset):
        lead.warn(
            "There is no tokenizer.json to spell the ids, so each id counts as a word, and case and spacing count."
        )

    _warn_of_lossy_tokenizers(lead, participants)

    parts = [_OwnedSplit(owner, split) for owner in participants for split in owner.dataset.manifest.splits]
    parts.sort(key=lambda part: part.split == "train")  # held-out rows win, and then those of the earlier dataset
    for build in builds:
        build.store_plan()
    for owner, split in sorted(parts, key=lambda part: part.split != "train"):  # the summary counts the first stage
        owner.sign(split)
    tables = [owner.dataset.read(owner.signatures[split]) for owner, split in parts]
    positions = Positions([len(table) for table in tables], stretch_rows())
    signed = Signed(lead.folder, positions, tables, sketch_type(participants[0].dataset))
    marks = Matching(lead, signed, None if options.exact else options.threshold).run()

    attributes = [_write_attribute(participant, parts, positions, marks, options) for participant in participants]
    for participant, attribute in reversed(list(zip(participants, attributes, strict=True))):
        participant.attaching.commit(attribute)
    _report(lead, participants, attributes, marks)


def _participants(builds: Sequence[Build], options: DedupOptions) -> list[_Participant]:
    datasets = [dataset_to_attach_to(build, "tokens", "sft") for build in builds]
    participants, first = [], datasets[0]
    for build, dataset in zip(builds, datasets, strict=True):
        dataset.need_boundaries("dedup")
        _refuse_the_incomparable(first, dataset)
        # Its own URL is left out, so that it can be moved.
        urls = [None if other is dataset else other.folder.url for other in datasets]
        command = [float(options.threshold), options.exact, urls]
        attaching = Attaching(
            build=build,
            dataset=dataset,
            name=DUPLICATE,
            kind=Attribute,
            title="dedup",
            command=command,
            in_full=[command, [other.manifest.fingerprint for other in datasets]],
        )
        participants.append(_Participant(attaching, with_sketch=not options.exact))
    return participants


def _has_text(dataset: Dataset) -> bool:
    return AS_RUN in dataset.vocabulary.files


def _refuse_the_incomparable(first: Dataset, other: Dataset) -> None:
    both = f"{first.folder.url} and {other.folder.url}"
    if first.manifest.kind != other.manifest.kind:
        raise DataError(f"{both} hold documents and examples, which are compared in different ways. Take each alone.")
    vocabularies = {(each.vocabulary.identity, each.vocabulary.size) for each in (first, other)}
    if len(vocabularies) > 1 and not (_has_text(first) and _has_text(other)):
        raise DataError(f"{both} have different tokenizers, and one has no tokenizer.json to spell its ids.")


def _warn_of_lossy_tokenizers(lead: Build, participants: list[_Participant]) -> None:
    if len({participant.dataset.vocabulary.identity for participant in participants}) > 1:
        for participant in participants:
            if not participant.spelling.is_lossless:
                lead.warn(
                    f"The tokenizer of {participant.build.folder.url} may drop accents or characters. Where it has, "
                    "a row is not recognised in a dataset with another tokenizer."
                )


def _end_dry_run(lead: Build, participants: list[_Participant]) -> None:
    sizes, units, output_bytes = {}, 0, 0
    for participant in participants:
        tables = list(map(participant.dataset.split, participant.dataset.manifest.splits))
        own = [unit for table in tables for unit in content_ranges(table, "ids")]
        schema = signature_columns(participant.dataset, participant.with_sketch)
        row_bytes = sum(column.type.itemsize for column in schema.values())
        sizes[participant.build.folder.url] = sum(unit.size for unit in own)
        units += len(own)
        output_bytes += row_bytes * sum(map(len, tables))
    lead.planned(units, describe_sources(sizes) | {"estimated_output_bytes": output_bytes})


@dataclass
class _WriteMarks:
    folder: Folder
    marks: Marks
    positions: Positions

    def __call__(self, unit: Stretch) -> Receipt:
        marks = self.marks.marks.read(unit)
        marks = marks[np.argsort(marks["later"])]
        rows, is_marked = marks["later"] - unit.first_position, np.zeros(len(unit), bool)
        is_marked[rows] = True
        parts, kept = self.positions.parts_and_rows(marks["earlier"])
        matches = {"row": unit.start + rows, "part": parts, "kept": kept, "similarity": marks["similarity"]}

        sizes = np.zeros(len(unit), np.int64)
        for groups in self.marks.groups.blocks(unit):
            np.add.at(sizes, groups["kept"] - unit.first_position, groups["count"])
        largest = [row for row in np.argsort(-sizes, kind="stable")[:_LISTED_GROUPS].tolist() if sizes[row]]
        return Receipt(
            {
                "values": write_flags(self.folder, is_marked),
                "matches": write_shards(self.folder, DUPLICATE_MATCHES, matches),
            },
            facts={"groups": [(unit.start + row, int(sizes[row])) for row in largest]},
        )


def _write_attribute(
    participant: _Participant,
    parts: list[_OwnedSplit],
    positions: Positions,
    marks: Marks,
    options: DedupOptions,
) -> Attribute:
    folder, splits, evidence, groups = participant.build.folder, {}, {}, []
    units = [stretch for stretch in positions.stretches() if parts[stretch.part].owner is participant]
    settings = [marks.marks.identity, marks.groups.identity, positions]
    receipts = list(participant.build.receipts("write marks", _WriteMarks(folder, marks, positions), units, settings))
    for split, signatures in participant.signatures.items():
        own = [receipt for unit, receipt in zip(units, receipts, strict=True) if parts[unit.part].split == split]
        splits[split] = write_table(folder, VALUE_COLUMNS["boolean"], shards_in(own, "values"))
        evidence[matches_of(split)] = write_table(folder, DUPLICATE_MATCHES, shards_in(own, "matches"))
        evidence[_signatures_of(split)] = signatures
        groups += [Group(split, row, size) for receipt in own for row, size in receipt.facts["groups"]]
    facts = DuplicateFacts(
        method=participant.method,
        parts=[Part(split) if other is participant else other.as_partner(split) for other, split in parts],
        largest_groups=sorted(groups, key=lambda group: -group.duplicates)[:_LISTED_GROUPS],
    )
    urls = list(dict.fromkeys(other.build.folder.url for other, split in parts if split == "train"))
    words = ["dedup", *urls] if len(urls) > 1 else ["dedup"]
    words.append("--exact" if options.exact else f"--threshold {options.threshold:g}")
    return Attribute(
        type="boolean",
        splits=splits,
        evidence=evidence,
        facts=msgspec.to_builtins(facts),
        made_from=" ".join(words),
        **participant.attaching.hashes,
    )


def _report(lead: Build, participants: list[_Participant], attributes: list[Attribute], marks: Marks) -> None:
    marked = {}
    for participant, attribute in zip(participants, attributes, strict=True):
        url = participant.build.folder.url
        rows_name = participant.dataset.manifest.traits.rows_name
        marked[url] = count_marked(attribute)
        lead.outcome.remarks.append(f"Marked as duplicates in {url}: {describe_marked(attribute)} {rows_name}.")
        if participant.build is not lead:
            lead.outcome.remarks += participant.build.outcome.remarks
    near = marks.marks.count - marks.copies
    lead.outcome.remarks.append(f"Of those, {marks.copies:,} are copies of an earlier row, and {near:,} resemble one.")
    lead.outcome.findings = {"marked": marked, "exact": marks.copies, "near": near}
