"""What `embed` and the flags of `annotate` for text share: reading each row's text, in any dataset."""

from dataclasses import dataclass, replace
from itertools import compress
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from shardmill.base.arrays import Array
from shardmill.base.errors import DataError, listing, require
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.attachments import Attribute
from shardmill.formats.rows.splits import Split
from shardmill.jobs.attach.attaching import PendingAttachment
from shardmill.jobs.attach.columns import Computation
from shardmill.jobs.attach.processor import BatchProcessor, Findings, Result, with_gaps
from shardmill.jobs.attach.scope import Scope
from shardmill.jobs.frame.build import Build, NothingToStore
from shardmill.jobs.frame.findings import Finding
from shardmill.jobs.frame.shuffle import RowRange
from shardmill.jobs.frame.spelling import command_of
from shardmill.jobs.inputs.rows import Unreadable, find_field
from shardmill.jobs.options import AnnotateOptions, EmbedOptions, as_list
from shardmill.jobs.stored.reader import RecordRows
from shardmill.jobs.stored.rows import RowReader, Rows

if TYPE_CHECKING:
    from shardmill.jobs.stored.tokens import RowPart

_PARTS: dict[str, dict[str, "RowPart"]] = {  # by the kind of dataset, and then by --text-field
    "tokens": {"text": "all"},
    "sft": {"text": "all", "prompt": "untrained", "completion": "trained"},
    "pairs": {"text": "all", "prompt": "prompt", "chosen": "chosen", "rejected": "rejected"},
}
_READ, _WITHOUT_TEXT = "/read", "/without text"  # findings
# A worker holds a row's text several times over.
LONGEST_ROW = 1 << 25


def field_of_each(rows: RecordRows, field: str) -> list[Any]:
    """The value of a field, which may be nested, in each of some records. None where a record lacks it."""
    values = []
    for number, record in zip(rows.numbers.tolist(), rows.records, strict=True):
        try:
            values.append(find_field(record, field))
        except Unreadable as error:
            raise DataError(f"{rows.reader.place_of(number)}: {error}.") from None
    return values


@dataclass(frozen=True)
class Texts:
    """Which rows a processor reads, and which text of each."""

    scope: Scope
    field: str  # of a record, or one of the `_PARTS` of any other row

    @classmethod
    def of(cls, dataset: Dataset, options: AnnotateOptions | EmbedOptions, of_an_example: str = "text") -> "Texts":
        """From `--split` and `--text-field`. Raises if the dataset cannot give that text.

        `of_an_example` is the default field of a fine-tuning example. A pair's `completion` is its chosen side.
        """
        kind, url = dataset.manifest.kind, dataset.folder.url
        defaults = {"sft": of_an_example, "pairs": "chosen" if of_an_example == "completion" else of_an_example}
        field = options.text_field or defaults.get(kind, "text")
        if dataset.manifest.traits.has_ids:
            from shardmill.jobs.stored.tokens import TokenReader  # it imports numba

            known = list(_PARTS[kind])
            require(field in known, f"In {url}, a {kind} dataset, --text-field is one of {listing(known)}.")
            dataset.need_boundaries(command_of(type(options)))
            TokenReader(dataset, next(iter(dataset.manifest.splits))).require_text()
        return cls(Scope.of(dataset, as_list(options.split)), field)

    def read(self, rows: Rows) -> tuple[list[str], Array]:
        """The texts of a batch, and which rows have one. Only a record can lack it."""
        if (length := int(rows.offsets[-1] - rows.offsets[0])) > LONGEST_ROW:
            raise DataError(
                f"{rows.reader.place_of(int(rows.numbers[0]))}: the row's length is {length:,}, and the limit is "
                f"{LONGEST_ROW:,}. Make a selection of the shorter rows, and name it with --split."
            )
        if not isinstance(rows, RecordRows):
            part = _PARTS[rows.reader.dataset.manifest.kind][self.field]
            return rows.text_of(part), np.ones(len(rows), bool)  # type: ignore[attr-defined]
        values = field_of_each(rows, self.field)
        has_text = np.array([isinstance(value, str) for value in values], bool)
        return list(compress(values, has_text)), has_text

    def lacking_in(self, reader: RowReader[Any], which: str) -> NothingToStore:
        """The error for records of which none has the field. `which` is the subject of its sentence."""
        [record] = next(reader.batches(RowRange(0, 1, 0))).records
        if isinstance(find_field(record, self.field), list):
            return NothingToStore(
                f"{which} has text in {self.field!r}, where the first one has a list. For messages, store the text to "
                "read in a field of its own with `records --map`, or make examples of them with `sft`."
            )
        fields = f" The first one has {listing(list(map(str, record)), 30)}." if isinstance(record, dict) else ""
        return NothingToStore(f"{which} has text in {self.field!r}.{fields} Name a field with --text-field.")


@dataclass(kw_only=True)
class TextProcessor(BatchProcessor):
    """Computes attributes from the rows' texts. A subclass gives `command`, `options` and `compute`."""

    command: ClassVar[str]  # as users call it, such as `annotate --signals`
    unit_values: ClassVar[int | None] = None  # about the most tokens in a unit, for work that is slow
    batch_values: ClassVar[int] = RowReader.batch_values

    texts: Texts

    def __post_init__(self) -> None:
        self.scope = self.texts.scope

    def options(self) -> dict[str, object]:
        """All that shapes the values besides the rows, by name. Values are extended only under equal options."""
        raise NotImplementedError

    def compute(self, texts: list[str], rows: Rows) -> Result:
        """The attributes of those rows of a batch that have a text. There is at least one."""
        raise NotImplementedError

    def arguments(self) -> str:
        """What follows `command` on the command line that people are shown, with a space before it."""
        return ""

    def report(self, build: Build, attributes: dict[str, Attribute], findings: Findings) -> None:
        """On the driver, before the commit: add to the summary and to the attributes. Findings cover the new rows."""

    def computation(self, build: Build, dataset: Dataset) -> Computation:
        """The processor with the attachments that it makes, ready for `attach_together`."""
        options = self.options() | {"text_field": self.texts.field, "split": self.scope.names}
        inputs = self.scope.contents(dataset)
        pending = [
            PendingAttachment(build, dataset, name, Attribute, self.command, options, inputs, reads=self.scope.names)
            for name in self.attributes
        ]
        return Computation(self.command.rpartition("--")[2], pending, self)

    def reader(self, dataset: Dataset, split: str) -> RowReader[Any]:
        reader = super().reader(dataset, split)
        reader.unit_values, reader.batch_values = self.unit_values, self.batch_values
        return reader

    def __call__(self, rows: Rows) -> Result:
        texts, has_text = self.texts.read(rows)
        result = self.compute(texts, rows.only(has_text)) if texts else Result(dict.fromkeys(self.attributes, ()))
        findings = {_READ: Finding(len(rows)), _WITHOUT_TEXT: Finding.of(rows.numbers[~has_text]), **result.findings}
        if has_text.all():
            return replace(result, findings=findings)
        return Result({name: with_gaps(own, has_text) for name, own in result.values.items()}, result.tables, findings)

    def finish(self, build: Build, attributes: dict[str, Attribute], findings: Findings) -> None:
        assert build.existing
        flags = "".join(f" --split {name}" for name in self.scope.names)
        if self.texts.field != "text" or build.existing.manifest.traits.has_prompts:  # where the default can be another
            flags += f" --text-field {self.texts.field}"
        for attribute in attributes.values():
            attribute.made_from += self.arguments() + flags
        self._report_rows_without_text(build, build.existing, findings.pop(_READ, Finding()).count, findings)
        self.report(build, attributes, findings)

    def _report_rows_without_text(self, build: Build, dataset: Dataset, read: int, findings: Findings) -> None:
        if not (lacking := findings.pop(_WITHOUT_TEXT, Finding())):
            return
        split = Split(dataset, self.scope.name_in("train")).distinct  # records have no other split
        if lacking.count == read == len(split):
            build.discard_work()
            raise self.texts.lacking_in(self.reader(dataset, split.name), "No record")
        place = dataset.provenance.describe(split.stored, lacking.first_rows[0])
        remark = (
            f"Null, since they have no text in {self.texts.field!r}: {lacking.count:,} records, the first from {place}."
        )
        if remark not in build.outcome.remarks:  # each processor of a command finds the same
            build.outcome.remarks.append(remark)
        build.outcome.findings["without_text"] = lacking.count
