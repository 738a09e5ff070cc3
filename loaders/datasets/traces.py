"""Where the samples of a batch came from."""

from dataclasses import dataclass, field, replace

from shardmill.base.errors import printable
from shardmill.formats.rows.splits import Split


@dataclass(frozen=True, kw_only=True)
class RowTrace:
    """One stored row. `shardmill show PATH ROW --split SPLIT` prints it."""

    path: str
    split: str
    row: int
    file: str  # the input file or tar
    line: int | None = None  # in that file, from 1. In a table, such as Parquet, the row
    key: str | None = None  # of a tar sample
    copies: int = 1  # how many times a selection with repeats holds the row

    @classmethod
    def of(cls, split: Split, stored_row: int) -> "RowTrace":
        source, position = split.dataset.provenance.locate(split.stored, stored_row)
        line = key = None
        if split.dataset.manifest.traits.is_index:
            key = split.stored.ragged("keys")[stored_row].tobytes().decode(errors="surrogateescape")
        elif source.taken.position:
            line = source.positions_before + position + 1
        trace = cls(path=split.url, split=split.stored_name, row=stored_row, file=source.name, line=line, key=key)
        return replace(trace, copies=int(split.repeats(stored_row, stored_row + 1)[0])) if split.has_repeats else trace

    def __str__(self) -> str:
        text = f"{self.path} {self.split} row {self.row}, from {self.file}"
        if self.line:
            text += f":{self.line}"
        elif self.key:
            text += f", key {self.key!r}"
        return printable(text if self.copies == 1 else f"{text}, one of {self.copies} copies")


@dataclass(frozen=True, kw_only=True)
class SampleTrace:
    """One sample of a batch, and the stored rows that it was made from."""

    source: str | int | None = None  # its name in a schedule, or its number in a mixture
    index: int  # in that source
    rows: list[RowTrace] = field(default_factory=list)  # none where the data is not a shardmill dataset

    def __str__(self) -> str:
        heading = f"sample {self.index}" if self.source is None else f"sample {self.index} of {self.source!r}"
        return "\n".join([heading, *(f"  {row}" for row in self.rows)])


class BatchTrace(list[SampleTrace]):
    """The samples of a global batch, in rank order."""

    def __str__(self) -> str:
        return "\n".join(map(str, self))
