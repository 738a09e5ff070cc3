"""The options that name input files, and say how to read their rows."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Literal

from shardmill.base.errors import UsageError, require
from shardmill.jobs.options.common import (
    READING,
    RESOLVED,
    Inputs,
)
from shardmill.jobs.options.declaration import Flag, Options, argument

InputFormat = Literal["json", "parquet", "arrow", "csv", "tsv", "text", "warc"]


def _unescape(text: str) -> str:
    for escape, character in {"\\n": "\n", "\\r": "\r", "\\t": "\t", "\\f": "\f", "\\0": "\0"}.items():
        text = text.replace(escape, character)
    return text


@dataclass(frozen=True, kw_only=True)
class ReadingOptions(Options):
    """The options of every job that reads rows from files."""

    input_format: Annotated[InputFormat | None, Flag(READING, "Read every file in this format.")] = None
    encoding: Annotated[str, Flag(READING, "The encoding of JSON, CSV and text files.", "NAME")] = "utf-8"
    separator: Annotated[
        str | None, Flag(READING, "Cut text files into documents here, as at '\\n\\n'.", "TEXT", parse=_unescape)
    ] = None
    delimiter: Annotated[str | None, Flag(READING, "The character between CSV cells.", "C", parse=_unescape)] = None
    # None means true, unless a TSV file makes that doubtful.
    quoting: Annotated[bool | None, Flag(READING, "Whether quotes in CSV and TSV files enclose cells.")] = None
    skip_lines: Annotated[int, Flag(READING, "Skip N lines above a CSV file's header.", "N")] = 0
    header: Annotated[
        bool, Flag(READING, "Whether a CSV file names its columns. If not, they are column0, column1 and so on.")
    ] = True
    rows_field: Annotated[str | None, Flag(READING, 'The list of rows, as data in {"data": [...]}.', "F")] = None
    # It also reads Parquet's INT96 times as nanoseconds.
    as_written: Annotated[
        bool, Flag(READING, "Keep the spaces after CSV delimiters, and take no fields from folders such as lang=en.")
    ] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.separator != "", "--separator must not be empty.")
        require(self.delimiter is None or len(self.delimiter) == 1, "--delimiter must be one character.")
        require(self.rows_field != "", "--rows-field must not be empty.")
        require(self.skip_lines >= 0, "--skip-lines must not be negative.")
        try:
            "a".encode(self.encoding)
        except LookupError:
            raise UsageError(f"--encoding {self.encoding} is no text encoding that Python knows.") from None


@dataclass(frozen=True)
class InputOptions(Options):
    """The options that name a job's input files."""

    inputs: Annotated[Inputs, argument("[INPUTS]...")] = ()
    _: KW_ONLY
    dataset: Annotated[str | None, Flag(READING, "A Hugging Face dataset's name or folder.", "NAME", RESOLVED)] = None
    subset: Annotated[str | None, Flag(READING, "Read this subset of the dataset.", "NAME", RESOLVED)] = None
    split: Annotated[str | None, Flag(READING, "Read this split of it.  [default: train]", "NAME", RESOLVED)] = None
