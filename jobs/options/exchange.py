"""The options of the commands for other tools' formats: `export` and `import`."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Literal, get_args

from shardmill.base.errors import listing, require
from shardmill.jobs.options.common import (
    DIR,
    OUT,
    READING,
    REMOTE_CODE,
    RESOLVED,
    TOKENIZER,
    JobOptions,
)
from shardmill.jobs.options.declaration import Flag, Options, argument
from shardmill.storage.location import Location

TokenFormat = Literal["freqtok", "int32", "npy", "megatron", "llmc"]
ExportFormat = Literal[TokenFormat, "npz", "steps", "parquet", "jsonl"]
ImportFormat = Literal["freqtok", "int32", "npy", "megatron", "steps", "swift"]
TABLE_FORMATS = ["parquet", "jsonl"]  # those that have columns


@dataclass(frozen=True, kw_only=True)
class ExportSettings(Options):
    """The options that shape an export's files. They are stored beside it, so that later jobs can renew it."""

    format: Annotated[ExportFormat, Flag("Format", "The format to write.")]
    split: Annotated[
        str | Sequence[str],
        Flag(
            "Format",
            "Write this split, or this selection in place of its split. Repeat it for more.  [default: all splits]",
            "[AS=]NAME",
        ),
    ] = ()
    text: Annotated[bool, Flag("Format", "Write the text in place of the ids, for parquet and jsonl.")] = False
    column: Annotated[
        str | Sequence[str],
        Flag(
            "Format",
            "Write just this column, besides the text of --text. Repeat it for more.  [default: the content and the "
            "stored attributes]",
            "NAME",
        ),
    ] = ()
    shuffle: Annotated[int | None, Flag("Format", "Permute the exported documents.", "SEED")] = None
    context_length: Annotated[int | None, Flag("Format", "The model's context, for int32 and steps.", "N")] = None
    vocab_size: Annotated[int | None, Flag("Format", "The model's padded vocabulary size, for int32.", "N")] = None
    shard_tokens: Annotated[int, Flag("Format", "Tokens in each file, for int32, llmc, parquet and jsonl.", "N")] = (
        10**8
    )
    name: Annotated[str | None, Flag("Format", "How llmc's file names begin.  [default: the dataset's folder]")] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 < self.shard_tokens < 2**31, "--shard-tokens must be positive and below 2**31.")
        require(self.context_length is None or self.context_length > 0, "--context-length must be positive.")
        for flag, value, formats in (
            ("--context-length", self.context_length, ["int32", "steps"]),
            ("--text", self.text or None, TABLE_FORMATS),
            ("--column", self.column or None, TABLE_FORMATS),
            ("--vocab-size", self.vocab_size, ["int32"]),
            ("--name", self.name, ["llmc"]),
            ("--shuffle", self.shuffle, [*get_args(TokenFormat), "steps"]),
        ):
            require(value is None or self.format in formats, f"{flag} goes with {listing(formats)}.")


@dataclass(frozen=True)
class ExportOptions(ExportSettings, JobOptions):
    """Write a dataset in another tool's format."""

    EXAMPLE = "tokens --format megatron --out for-megatron"
    path: Annotated[Location, DIR]
    _: KW_ONLY
    out: Annotated[Location, OUT]


@dataclass(frozen=True)
class ImportOptions(JobOptions):
    """Turn another tool's files into a dataset."""

    EXAMPLE = "old --format megatron --tokenizer openai-community/gpt2 --out tokens"
    path: Annotated[Location, argument("PATH")]
    _: KW_ONLY
    format: Annotated[ImportFormat, Flag(READING, "The format to read.")]
    out: Annotated[Location, OUT]
    tokenizer: Annotated[
        Location | None, Flag(TOKENIZER, "The one that made the ids. Appending and mixing need it.", "NAME", RESOLVED)
    ] = None
    vocab_size: Annotated[int | None, Flag(TOKENIZER, "The vocabulary's size, without a tokenizer.", "N")] = None
    trust_remote_code: Annotated[bool, REMOTE_CODE] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        names_a_vocabulary = self.tokenizer is not None or self.vocab_size
        require(self.format != "swift" or not names_a_vocabulary, "swift records take no --tokenizer or --vocab-size.")
        require(self.tokenizer is None or not self.vocab_size, "--tokenizer and --vocab-size exclude each other.")
