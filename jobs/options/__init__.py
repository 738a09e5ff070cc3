"""Each job's options, as one frozen object.

A field is an argument of the job's function and, with dashes, a flag of its command. Its default and its choices are
written here alone. The module imports nothing heavy, since `--help` needs it.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, get_args

from shardmill.base.errors import listing, require
from shardmill.jobs.frame.mode import Mode
from shardmill.storage.location import Location

Inputs = Location | Sequence[Location] | Any  # or a `datasets.Dataset`
MapFunction = Callable[[dict[str, Any]], dict[str, Any] | None]

InputFormat = Literal["json", "parquet", "arrow", "csv", "tsv", "text"]
EngineChoice = Literal["auto", "reference"]
TrainOn = Literal["all", "last", "each"]
Labelled = Literal["refuse", "good", "all"]
Loss = Literal["tools", "reasoning", "weights", "media", "end-token"]
TooLong = Literal["drop", "truncate", "error"]
VectorType = Literal["float32", "float16"]
Precision = Literal["auto", "float32", "float16", "bfloat16"]
TokenFormat = Literal["freqtok", "int32", "npy", "megatron", "llmc"]
ExportFormat = Literal[TokenFormat, "npz", "steps", "parquet"]
ImportFormat = Literal["freqtok", "int32", "npy", "megatron", "steps", "swift"]


def require_choice(flag: str, value: object, choices: Any) -> None:
    require(value in get_args(choices), f"{flag} is one of {listing(list(get_args(choices)))}, not {value!r}.")


def as_list(given: Inputs) -> list[Any]:
    """One input, or several."""
    from shardmill.jobs.inputs.hub import is_hub_object

    return [given] if isinstance(given, str | os.PathLike) or is_hub_object(given) else list(given)


@dataclass(frozen=True, kw_only=True)
class JobOptions:
    address: str | None = None  # a Ray cluster to join; by default a running Ray is used, or a private one started
    workers: int | None = None  # 0 runs in this process
    overwrite: bool = False
    skip_errors: bool = False
    dry_run: bool = False
    quiet: bool = False  # no progress on standard error

    @property
    def mode(self) -> Mode:
        return Mode(
            append=self._appends,
            overwrite=self.overwrite,
            skip_errors=self.skip_errors,
            dry_run=self.dry_run,
            quiet=self.quiet,
        )

    @property
    def _appends(self) -> bool:
        return False


@dataclass(frozen=True, kw_only=True)
class AppendableOptions(JobOptions):
    out: Location
    append: bool = False

    @property
    def _appends(self) -> bool:
        return self.append


@dataclass(frozen=True, kw_only=True)
class ReadingOptions:
    """For every job that reads rows from files."""

    input_format: InputFormat | None = None
    encoding: str = "utf-8"
    separator: str | None = None
    delimiter: str | None = None
    quoting: bool | None = None
    skip_lines: int = 0
    header: bool = True  # whether a CSV file's first line names its columns
    rows_field: str | None = None
    as_written: bool = False


@dataclass(frozen=True)
class RowOptions(ReadingOptions, AppendableOptions):
    """For `tokenize`, `sft` and `records`."""

    inputs: Inputs = ()
    _: KW_ONLY
    max_samples: int = 0
    dataset: str | None = None
    subset: str | None = None
    split: str | None = None
    keep: str | Sequence[str] = ()
    where: str | None = None
    map: MapFunction | str | None = None  # or its name, as `module:function`

    def __post_init__(self) -> None:
        require(self.map is None or isinstance(self.map, str) or callable(self.map), "--map must be a function.")


@dataclass(frozen=True, kw_only=True)
class TokenizerOptions(RowOptions):
    """For `tokenize` and `sft`."""

    tokenizer: Location
    val_ratio: float = 0.02
    seed: int = 1234
    split_by: str | None = None
    bos: bool | None = None  # by default, where the tokenizer adds it
    eos_token: str | None = None
    engine: EngineChoice = "auto"
    trust_remote_code: bool = False
    tokenizer_as_saved: bool | None = None  # by default, where AutoTokenizer would differ from the file in a step
    special_as_text: bool = False  # the default too, unless most rows hold a special token's text
    special_as_tokens: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        says_both = self.special_as_text and self.special_as_tokens
        require(not says_both, "--special-as-text and --special-as-tokens exclude each other.")


@dataclass(frozen=True, kw_only=True)
class TokenizeOptions(TokenizerOptions):
    text_field: str = "text"
    eos: bool = True
    max_tokens: int = 0
    files: Sequence[Location] = ()  # in place of `inputs`: each is one text, and its own split
    export: TokenFormat | None = None
    shuffle: int | None = None
    context_length: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.eos or self.eos_token is None, "--no-eos and --eos-token exclude each other.")
        if self.export is None:
            has_no_export_options = self.shuffle is None and self.context_length is None
            require(has_no_export_options, "--shuffle and --context-length go with --export.")
        else:
            require_choice("--export", self.export, TokenFormat)


@dataclass(frozen=True, kw_only=True)
class SftOptions(TokenizerOptions):
    max_length: int
    too_long: TooLong = "drop"
    train_on: TrainOn = "all"
    labelled: Labelled = "refuse"
    accept_loss: Loss | Sequence[Loss] = ()
    encode_apart: bool = False
    chat_template: Location | None = None
    template_arg: Mapping[str, Any] | Sequence[str] = ()
    messages_field: str | None = None
    prompt_field: str | None = None
    completion_field: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.max_length >= 2, "--max-length must be at least 2.")
        require_choice("--too-long", self.too_long, TooLong)
        require_choice("--train-on", self.train_on, TrainOn)
        require_choice("--labelled", self.labelled, Labelled)
        for loss in as_list(self.accept_loss):
            require_choice("--accept-loss", loss, Loss)


@dataclass(frozen=True, kw_only=True)
class RecordsOptions(RowOptions):
    """It has none of its own."""


@dataclass(frozen=True)
class IndexOptions(AppendableOptions):
    tars: Location | Sequence[Location]


@dataclass(frozen=True)
class BankOptions(JobOptions):
    index: Location
    files: Location | Sequence[Location]
    _: KW_ONLY
    name: str
    key_field: str | None = None
    expect_files: int | None = None
    key_column: str | None = None
    vector_column: str | None = None
    by_folder: bool = False
    root: Location | None = None


@dataclass(frozen=True)
class EmbedOptions(JobOptions):
    index: Location
    _: KW_ONLY
    model: Location
    name: str
    dtype: VectorType = "float32"
    batch_size: int = 32
    precision: Precision = "auto"  # on a GPU, bfloat16 if it has that and else float16; float32 without one
    decoders: int | None = None  # threads for each worker
    image_field: str | None = None
    upright: bool | None = None  # by default true, or what the bank that is there was made with
    background: str | Sequence[int] | None = None  # by default white, or what the bank that is there was made with
    trust_remote_code: bool = False
    root: Location | None = None

    def __post_init__(self) -> None:
        require(self.batch_size > 0, "--batch-size must be positive.")
        require(self.decoders is None or self.decoders > 0, "--decoders must be positive.")
        require_choice("--precision", self.precision, Precision)
        require_choice("--dtype", self.dtype, VectorType)


@dataclass(frozen=True)
class AnnotateOptions(ReadingOptions, JobOptions):
    path: Location
    _: KW_ONLY
    from_: Inputs = ()  # without it, an index's samples are read
    on: str | None = None
    keep: str | Sequence[str] = ()
    by_folder: bool = False
    images: bool = False
    image_field: str | None = None
    upright: bool | None = None  # by default true, or what the sizes that are there were made with
    root: Location | None = None

    def __post_init__(self) -> None:
        require(self.keep or self.images, "Name the fields to take with --keep, or pass --images for an index.")
        has_no_image_options = not self.upright and self.image_field is None
        require(self.images or has_no_image_options, "--upright and --image-field go with --images.")
        if self.joins_files:
            require(not self.images, "--images reads the tars, and --from other files. Give each a command of its own.")
        else:
            require(self.on is None and not self.by_folder, "--on and --by-folder go with --from.")

    @property
    def joins_files(self) -> bool:
        if isinstance(self.from_, list | tuple):
            return bool(self.from_)
        return self.from_ is not None


@dataclass(frozen=True)
class DedupOptions(JobOptions):
    paths: Location | Sequence[Location]
    _: KW_ONLY
    name: str = "duplicate"
    threshold: float = 0.8
    exact: bool = False
    prefer: str | None = None

    def __post_init__(self) -> None:
        require(0.5 <= self.threshold <= 1, f"--threshold must be from 0.5 to 1, not {self.threshold}.")
        require(not self.exact or self.threshold == DedupOptions.threshold, "--exact takes no --threshold.")


@dataclass(frozen=True)
class DecontaminateOptions(ReadingOptions, JobOptions):
    path: Location | Sequence[Location]
    _: KW_ONLY
    against: Inputs
    name: str = "contaminated"
    field: str | Sequence[str] = ()
    min_words: int = 5

    def __post_init__(self) -> None:
        require(1 <= self.min_words <= 13, f"--min-words must be from 1 to 13, not {self.min_words}.")


@dataclass(frozen=True)
class SelectOptions(JobOptions):
    path: Location
    _: KW_ONLY
    name: str
    where: str | None = None
    split: str = "train"
    fraction: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        require(0 < self.fraction <= 1, f"--fraction must be above 0 and at most 1, not {self.fraction}.")


@dataclass(frozen=True)
class ExportOptions(JobOptions):
    path: Location
    _: KW_ONLY
    format: ExportFormat
    out: Location
    shuffle: int | None = None
    context_length: int | None = None
    vocab_size: int | None = None
    shard_tokens: int = 10**8
    name: str | None = None
    split: str | Sequence[str] = ()  # splits or selections; all the stored splits by default


@dataclass(frozen=True)
class ImportOptions(JobOptions):
    path: Location
    _: KW_ONLY
    format: ImportFormat
    out: Location
    tokenizer: Location | None = None
    vocab_size: int | None = None
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        require_choice("--format", self.format, ImportFormat)
        names_a_vocabulary = self.tokenizer is not None or self.vocab_size
        require(self.format != "swift" or not names_a_vocabulary, "swift records take no --tokenizer or --vocab-size.")
        require(self.tokenizer is None or not self.vocab_size, "--tokenizer and --vocab-size exclude each other.")
