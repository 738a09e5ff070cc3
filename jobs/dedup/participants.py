"""The datasets that one `dedup` command compares, and their splits."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from shardmill.base.errors import DataError
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.attachments import Attribute
from shardmill.formats.dataset.manifest import AS_RUN
from shardmill.formats.rows.evidence import DuplicateFacts, facts_of
from shardmill.formats.table import Table
from shardmill.jobs.attach.columns import PendingAttribute, compute_tables
from shardmill.jobs.dedup.signatures import SIGNATURES, WITH_UNKNOWN_TOKENS, ComputeSignatures
from shardmill.jobs.frame.build import Build
from shardmill.jobs.stored.attribute_columns import AttributeColumns
from shardmill.jobs.stored.tokens import METHOD, TokenReader


def signatures_of(split: str) -> str:
    """The name of a split's signatures among the evidence of the marks."""
    return f"signatures of {split}"


@dataclass
class Participant:
    """One of the datasets that are compared, with the two attributes that it gets."""

    marks: PendingAttribute
    copies: PendingAttribute
    exact: bool
    preferred: AttributeColumns  # those that --prefer names
    signatures: dict[str, Table] = field(default_factory=dict)  # by split
    with_unknown_tokens: int = 0  # among the rows that this run has hashed

    @property
    def build(self) -> Build:
        return self.marks.build

    @property
    def dataset(self) -> Dataset:
        return self.marks.dataset

    @property
    def method(self) -> list[Any]:
        return [METHOD, self.dataset.vocabulary.identity, self.exact]

    @property
    def present(self) -> Attribute | None:
        """The marks that the same options have given this dataset before."""
        return self.marks.previous

    @cached_property
    def present_facts(self) -> DuplicateFacts | None:
        return facts_of(self.dataset, self.marks.name, DuplicateFacts) if self.present else None

    def compute_signatures(self, split: str) -> None:
        """For the rows of a split that have none from an earlier run."""
        before = None
        if self.present and self.present.facts["method"] == self.method:
            before = self.present.evidence.get(signatures_of(split))
        processor, reader = ComputeSignatures(dataset=self.dataset, exact=self.exact), TokenReader(self.dataset, split)
        first_row, previous = before.rows if before else 0, {SIGNATURES: before}
        tables, findings = compute_tables(
            self.build, f"hash {split}", processor, reader, self.method, first_row, previous
        )
        self.signatures[split] = tables[SIGNATURES]
        self.with_unknown_tokens += findings[WITH_UNKNOWN_TOKENS].count


class ComparedSplit(NamedTuple):
    """One split of one of the datasets."""

    place: int  # of the dataset in the command
    split: str
    rows: int
    settled: int  # so many of the first rows


def has_text(dataset: Dataset) -> bool:
    """Whether a dataset has the `tokenizer.json` by which its ids are decoded."""
    return AS_RUN in dataset.vocabulary.files


def refuse_incomparable(first: Dataset, other: Dataset) -> None:
    both = f"{first.folder.url} and {other.folder.url}"
    if first.manifest.kind != other.manifest.kind:
        raise DataError(f"{both} hold documents and examples, which are compared in different ways. Take each alone.")
    vocabularies = {(each.vocabulary.identity, each.vocabulary.size) for each in (first, other)}
    if len(vocabularies) > 1 and not (has_text(first) and has_text(other)):
        raise DataError(f"{both} have different tokenizers, and one has no tokenizer.json to decode its ids.")
