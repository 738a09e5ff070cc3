"""`dedup`: sign every row, match the signatures, and give each dataset the attribute `duplicate`.

Each dataset has a build of its own, for its lock and its attribute. The first one also holds all that lies between the
stages, so it is committed last.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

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


@dataclass
class _Member:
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
        table, before = self.dataset.split(split), None
        if (outgrown := self.attaching.outgrown) and outgrown.facts["method"] == self.method:
            before = outgrown.evidence.get(f"signatures of {split}")
        receipts: list[Receipt] = []
        if units := content_ranges(table, "ids", before.rows if before else 0):
            work = Sign(self.dataset, split, self.spelling, self.with_sketch)
            receipts = list(self.build.receipts(f"sign {split}", work, units, [self.method, table.table]))
        schema = signature_columns(self.dataset, self.with_sketch)
        self.signatures[split] = write_table(self.build.folder, schema, shards_in(receipts, "signatures"), before)

    @cached_property
    def spelling(self) -> Spelling:
        return Spelling.of(self.dataset)


def dedup_datasets(builds: Sequence[Build], options: DedupOptions) -> None:
    lead, members = builds[0], _members(builds, options)
    if not Attaching.begin_all([member.attaching for member in members]):
        return
    if lead.mode.dry_run:
        return _plan(lead, members)
    if not _has_text(members[0].dataset):
        lead.warn(
            "There is no tokenizer.json to spell the ids, so each id counts as a word, and case and spacing count."
        )

    _warn_of_lossy_tokenizers(lead, members)

    parts = [(member, split) for member in members for split in member.dataset.manifest.splits]
    parts.sort(key=lambda part: part[1] == "train")  # held-out rows win, and then those of the earlier dataset
    for build in builds:
        build.store_plan()
    for member, split in sorted(parts, key=lambda part: part[1] != "train"):
        member.sign(split)
    tables = [member.dataset.read(member.signatures[split]) for member, split in parts]
    positions = Positions([len(table) for table in tables], stretch_rows())
    signed = Signed(lead.folder, positions, tables, sketch_type(members[0].dataset))
    marks = Matching(lead, signed, None if options.exact else options.threshold).run()

    attributes = [_write(member, parts, positions, marks, options) for member in members]
    for member, attribute in reversed(list(zip(members, attributes, strict=True))):
        member.attaching.commit(attribute)
    _report(lead, members, attributes, marks)


def _members(builds: Sequence[Build], options: DedupOptions) -> list[_Member]:
    datasets = [dataset_to_attach_to(build, "tokens", "sft") for build in builds]
    members, first = [], datasets[0]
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
        members.append(_Member(attaching, with_sketch=not options.exact))
    return members


def _has_text(dataset: Dataset) -> bool:
    return AS_RUN in dataset.vocabulary.files


def _refuse_the_incomparable(first: Dataset, other: Dataset) -> None:
    both = f"{first.folder.url} and {other.folder.url}"
    if first.manifest.kind != other.manifest.kind:
        raise DataError(f"{both} hold documents and examples, which are compared in different ways. Take each alone.")
    vocabularies = {(each.vocabulary.identity, each.vocabulary.size) for each in (first, other)}
    if len(vocabularies) > 1 and not (_has_text(first) and _has_text(other)):
        raise DataError(f"{both} have different tokenizers, and one has no tokenizer.json to spell its ids.")


def _warn_of_lossy_tokenizers(lead: Build, members: list[_Member]) -> None:
    if len({member.dataset.vocabulary.identity for member in members}) > 1:
        for member in members:
            if not member.spelling.is_lossless:
                lead.warn(
                    f"The tokenizer of {member.build.folder.url} may drop accents or characters. Where it has, a row "
                    "is not recognised in a dataset with another tokenizer."
                )


def _plan(lead: Build, members: list[_Member]) -> None:
    sizes, units, stored = {}, 0, 0
    for member in members:
        tables = list(map(member.dataset.split, member.dataset.manifest.splits))
        own = [unit for table in tables for unit in content_ranges(table, "ids")]
        row_bytes = sum(f.type.itemsize for f in signature_columns(member.dataset, member.with_sketch).values())
        sizes[member.build.folder.url] = sum(unit.size for unit in own)
        units, stored = units + len(own), stored + row_bytes * sum(map(len, tables))
    lead.planned(units, describe_sources(sizes) | {"estimated_output_bytes": stored})


@dataclass
class _Write:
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


def _write(
    member: _Member, parts: list[tuple[_Member, str]], positions: Positions, marks: Marks, options: DedupOptions
) -> Attribute:
    folder, splits, evidence, groups = member.build.folder, {}, {}, []
    units = [stretch for stretch in positions.stretches() if parts[stretch.part][0] is member]
    settings = [marks.marks.identity, marks.groups.identity, positions]
    receipts = list(member.build.receipts("write marks", _Write(folder, marks, positions), units, settings))
    for split, signatures in member.signatures.items():
        own = [receipt for unit, receipt in zip(units, receipts, strict=True) if parts[unit.part][1] == split]
        splits[split] = write_table(folder, VALUE_COLUMNS["boolean"], shards_in(own, "values"))
        evidence[matches_of(split)] = write_table(folder, DUPLICATE_MATCHES, shards_in(own, "matches"))
        evidence[f"signatures of {split}"] = signatures
        groups += [Group(split, row, size) for receipt in own for row, size in receipt.facts["groups"]]
    facts = DuplicateFacts(
        method=member.method,
        parts=[
            Part(split) if other is member else Part(split, other.build.folder.url, other.dataset.manifest.fingerprint)
            for other, split in parts
        ],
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
        **member.attaching.hashes,
    )


def _report(lead: Build, members: list[_Member], attributes: list[Attribute], marks: Marks) -> None:
    marked = {}
    for member, attribute in zip(members, attributes, strict=True):
        url, rows_name = member.build.folder.url, member.dataset.manifest.traits.rows_name
        marked[url] = count_marked(attribute)
        lead.outcome.remarks.append(f"Marked as duplicates in {url}: {describe_marked(attribute)} {rows_name}.")
        if member.build is not lead:
            lead.outcome.remarks += member.build.outcome.remarks
    near = marks.marks.count - marks.copies
    lead.outcome.remarks.append(f"Of those, {marks.copies:,} are copies of an earlier row, and {near:,} resemble one.")
    lead.outcome.findings = {"marked": marked, "exact": marks.copies, "near": near}
