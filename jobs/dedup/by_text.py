"""Comparing rows by their text: documents, examples and pairs by their ids, and records by one field."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from shardmill.base.arrays import Array
from shardmill.base.errors import DataError, require
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.manifest import AS_RUN
from shardmill.formats.table import Schema
from shardmill.jobs.attach.processor import BatchProcessor, Findings
from shardmill.jobs.attach.record_texts import WITH_MEDIA, WITHOUT_TEXT, RecordTextReader, text_reader
from shardmill.jobs.dedup import signatures
from shardmill.jobs.dedup.method import Method
from shardmill.jobs.dedup.minhash import Banding
from shardmill.jobs.dedup.near_duplicates import Lsh, NearDuplicates
from shardmill.jobs.dedup.order import ComparisonOrder
from shardmill.jobs.dedup.signatures import WITH_UNKNOWN_TOKENS, ComputeSignatures, signature_columns, signature_type
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.shuffle import Shuffled
from shardmill.jobs.stored.rows import RowReader
from shardmill.jobs.stored.tokens import METHOD
from shardmill.jobs.text.token_text import TokenText

_USUAL_THRESHOLD = 0.8


@dataclass(frozen=True, kw_only=True)
class _MinHashLsh(Lsh):
    """The search among MinHash signatures."""

    column = "minhash"

    banding: Banding

    def keys(self, signatures: Array) -> tuple[Array, Array]:
        return signatures["words"] > 0, self.banding.keys(signatures["bins"])

    def similarity(self, first: Array, second: Array) -> Array:
        return signatures.similarity(first, second)


class ByText(Method):
    """Copies have the same words and symbols, and near duplicates share most of their 5-grams."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        first, options = self.datasets[0], self.options
        self._has_ids, self._field = first.manifest.traits.has_ids, options.text_field or "text"
        self._threshold = float(options.threshold or _USUAL_THRESHOLD)
        require(not self._has_ids or options.text_field is None, "--text-field is for records.")
        require(options.image_field is None, "--image-field is for an index of tars.")
        for other in self.datasets if self._has_ids else ():
            other.need_boundaries("dedup")
            vocabularies = {(each.vocabulary.identity, each.vocabulary.size) for each in (first, other)}
            if len(vocabularies) > 1 and not (_has_text(first) and _has_text(other)):
                raise DataError(
                    f"{first.folder.url} and {other.folder.url} have different tokenizers, and one has no "
                    "tokenizer.json to decode its ids."
                )

    def shaping(self) -> dict[str, Any]:
        of_records = {} if self._has_ids else {"text_field": self._field}
        return {"threshold": self._threshold, "exact": bool(self.options.exact), **of_records}

    def flags(self) -> list[str]:
        how = ["--exact"] if self.options.exact else ["--threshold", f"{self._threshold:g}"]
        return how if self._has_ids else [*how, "--text-field", self._field]

    def identity(self, place: int) -> list[Any]:
        source = self.datasets[place].vocabulary.identity if self._has_ids else self._field
        return [METHOD, source, self.options.exact]

    def columns(self) -> Schema:
        return signature_columns(self.datasets[0], self.options.exact)

    def signer(self, place: int, split: str) -> tuple[BatchProcessor, RowReader[Any]]:
        dataset = self.datasets[place]
        return ComputeSignatures(dataset=dataset, exact=self.options.exact), text_reader(dataset, split, self._field)

    def near_duplicates(self, build: Build, comparison: ComparisonOrder, copies: Shuffled) -> Shuffled:
        return NearDuplicates(build, comparison, self._lsh).find(copies)

    def search_bytes(self) -> tuple[int, int]:
        return self._lsh.working_bytes

    def warnings(self) -> Iterator[str]:
        """Say where the ids do not hold the text, so that some duplicates may go unmarked."""
        if not self._has_ids:
            return
        if not _has_text(self.datasets[0]):
            yield "There is no tokenizer.json to decode the ids, so each id counts as a word."
        if len({dataset.vocabulary.identity for dataset in self.datasets}) > 1:
            for dataset in self.datasets:
                if not TokenText.of(dataset).is_lossless:
                    yield (
                        f"The tokenizer of {dataset.folder.url} may drop accents or characters. Where it has, a row is "
                        "not recognised in a dataset with another tokenizer."
                    )

    def remarks(self, place: int, findings: Findings) -> Iterator[str]:
        dataset = self.datasets[place]
        if count := findings[WITH_UNKNOWN_TOKENS].count:
            yield (
                f"In {dataset.folder.url}, the tokenizer has lost some text of {count:,} "
                f"{dataset.manifest.traits.rows_name}. Those are marked only as near duplicates, and only if it has "
                "lost little."
            )
        if count := findings[WITH_MEDIA].count:
            yield f"Not compared, since a message has an image or a sound: {count:,} records of {dataset.folder.url}."
        if lacking := findings[WITHOUT_TEXT]:
            yield RecordTextReader(dataset, "train", self._field).remark_on(lacking)

    @property
    def _lsh(self) -> Lsh:
        banding, signature = Banding.for_threshold(self._threshold), signature_type(self.datasets[0])
        return _MinHashLsh(signature=signature, bands=banding.bands, threshold=self._threshold, banding=banding)


def _has_text(dataset: Dataset) -> bool:
    """Whether a dataset has the `tokenizer.json` by which its ids are decoded."""
    return AS_RUN in dataset.vocabulary.files
