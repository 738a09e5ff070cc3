"""Each command's options, as one frozen object. `declaration.py` says what follows from a field.

A command's class also holds the command's line in `--help`, which is its docstring, and an `EXAMPLE` of its use.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, Literal, get_args

from shardmill.base.errors import UsageError, listing, require
from shardmill.jobs.options.declaration import Flag, Options, Role, argument
from shardmill.jobs.options.declaration import as_list as as_list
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

RUN, FIXED, RESOLVED = Role.RUN, Role.FIXED, Role.RESOLVED
# `--help` lists these groups in this order, after a command's own.
SHARED_GROUPS = ("Choosing rows and fields", "Tokenizer", "Output", "Reading the inputs", "Running")
CHOOSING, TOKENIZER, OUTPUT, READING, RUNNING = SHARED_GROUPS


def _unescape(text: str) -> str:
    for escape, character in {"\\n": "\n", "\\r": "\r", "\\t": "\t", "\\f": "\f", "\\0": "\0"}.items():
        text = text.replace(escape, character)
    return text


def _row_or_range(text: str) -> int | slice:
    try:
        return slice(*(int(end) if end else None for end in text.split(":"))) if text.count(":") == 1 else int(text)
    except ValueError:
        raise ValueError(f"{text!r} is neither a number nor a range such as 10:20.") from None


# The flags that several unrelated commands have.
_DIR, _DIRS = argument("DIR"), argument("DIR...")
_OUT = Flag(OUTPUT, "Where to write: a folder or a URL.", "DIR", RUN)
_OVERWRITE = Flag(OUTPUT, "Replace what is there, once its successor is ready.", role=RUN)
_QUIET = Flag(RUNNING, "Show no progress.", role=RUN)
_ROOT = Flag(RUNNING, "The folder that holds the tars, if they have moved.", "DIR", RUN)
_KEEP = Flag(CHOOSING, "Store this field as an attribute. Repeat it for more.", "[NAME=]FIELD")
_REMOTE_CODE = Flag(RUNNING, "Run the code that comes with the tokenizer or model.", role=RESOLVED)
_BY_FOLDER = Flag(READING, "Match each file's keys only with the tars in its own folder, or in the one beside it.")
_BANK_NAME = Flag(OUTPUT, "What to call the bank.", "NAME", RUN)
_MARK_NAME = Flag(OUTPUT, "What to call the attribute that holds the marks.", "NAME", RUN)
_IMAGE_FIELD = Flag("Images", "Of several images, take this field, as rgb.png, or the first of a.jpg,a.png.", "FIELD")
_UPRIGHT = Flag("Images", "Whether to apply each image's EXIF orientation.  [default: upright]")


@dataclass(frozen=True, kw_only=True)
class JobOptions(Options):
    """The options of every job. Without `address`, a job uses the program's own Ray, or starts a private one."""

    address: Annotated[
        str | None, Flag(RUNNING, "Join this Ray cluster.  [default: a private local Ray]", "RAY", RUN)
    ] = None
    workers: Annotated[
        int | None, Flag(RUNNING, "Run N units at once; 0 uses no Ray.  [default: every core]", "N", RUN)
    ] = None
    overwrite: Annotated[bool, _OVERWRITE] = False
    skip_errors: Annotated[
        bool, Flag(RUNNING, "Go on past bad rows and files, and list each. bank and import never do.", role=RUN)
    ] = False
    dry_run: Annotated[bool, Flag(RUNNING, "Print the plan and an estimate, and write nothing.", role=RUN)] = False
    quiet: Annotated[bool, _QUIET] = False
    append = False  # an option only of the jobs that can append


@dataclass(frozen=True, kw_only=True)
class AppendableOptions(JobOptions):
    """The options of a job that makes a dataset, or adds to one."""

    out: Annotated[Location, _OUT]
    append: Annotated[bool, Flag(OUTPUT, "Add new inputs to the dataset that is there.", role=RUN)] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require(not (self.append and self.overwrite), "--append and --overwrite exclude each other.")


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


@dataclass(frozen=True, kw_only=True)
class RowOptions(ReadingOptions, InputOptions, AppendableOptions):
    """The options of a job that turns rows into rows, as `tokenize`, `sft` and `records` do."""

    max_samples: Annotated[int, Flag(OUTPUT, "Stop after N rows have been stored.", "N")] = 0
    keep: Annotated[str | Sequence[str], _KEEP] = ()
    where: Annotated[str | None, Flag(CHOOSING, "Take only the rows whose fields meet this condition.", "SQL")] = None
    map: Annotated[
        MapFunction | str | None,
        Flag(CHOOSING, "Turns a row into another, or into None to drop it.", "MODULE:FUNCTION", RESOLVED),
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.max_samples >= 0, "--max-samples must not be negative.")
        require(self.map is None or isinstance(self.map, str) or callable(self.map), "--map must be a function.")


@dataclass(frozen=True, kw_only=True)
class TokenizerOptions(RowOptions):
    """The options of a row job that stores token ids. `jobs/tokenizer/settings.py` resolves those left unset."""

    tokenizer: Annotated[Location, Flag(TOKENIZER, "The tokenizer's Hub name or folder.", "NAME", RESOLVED)]
    # `jobs/rows/splitting.py` makes a rule of these three, which an append must repeat.
    val_ratio: Annotated[float, Flag(OUTPUT, "The share of rows to hold out for validation.", role=RESOLVED)] = 0.02
    seed: Annotated[int, Flag(OUTPUT, "Decides which rows are held out.", role=RESOLVED)] = 1234
    split_by: Annotated[str | None, Flag(OUTPUT, "Keep rows with one value of this field together.", "FIELD")] = None
    bos: Annotated[
        bool | None,
        Flag(
            TOKENIZER,
            "Put BOS before each document or text prompt.  [default: where the tokenizer adds it, unless --no-eos]",
            role=RESOLVED,
        ),
    ] = None
    eos_token: Annotated[str | None, Flag(TOKENIZER, "Use this token as EOS.", "TOKEN", RESOLVED)] = None
    special_as_tokens: Annotated[
        bool, Flag(TOKENIZER, "Make a special token's text that token, as formatted data needs.", role=RESOLVED)
    ] = False
    special_as_text: Annotated[
        bool, Flag(TOKENIZER, "Keep such text as text, as by default, even if most rows hold some.", role=RESOLVED)
    ] = False
    tokenizer_as_saved: Annotated[
        bool | None,
        Flag(TOKENIZER, "Run tokenizer.json as written, or as AutoTokenizer does.  [default: as saved]", role=RESOLVED),
    ] = None
    # It is shaping, because the fast engine's units must not be reused after a failed audit.
    engine: Annotated[EngineChoice, Flag(TOKENIZER, "With reference, the fast engine is never used.")] = "auto"
    trust_remote_code: Annotated[bool, _REMOTE_CODE] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 <= self.val_ratio < 1, f"--val-ratio must be at least 0 and below 1, not {self.val_ratio}.")
        says_both = self.special_as_text and self.special_as_tokens
        require(not says_both, "--special-as-text and --special-as-tokens exclude each other.")


@dataclass(frozen=True, kw_only=True)
class TokenizeOptions(TokenizerOptions):
    """Tokenize text files, folders and globs."""

    EXAMPLE = "corpus --tokenizer openai-community/gpt2 --out tokens"
    text_field: Annotated[str, Flag("Documents", "The field to read; a dotted path for a nested one.", "F")] = "text"
    eos: Annotated[bool, Flag("Documents", "Put EOS after each document.", role=RESOLVED)] = True
    max_tokens: Annotated[int, Flag(OUTPUT, "Stop with the document that reaches N tokens.", "N")] = 0
    # In place of `inputs`: each is one text, and the split named by its stem. `commands.py` has its flag.
    files: Annotated[Sequence[Location], argument("")] = ()
    export: Annotated[TokenFormat | None, Flag(OUTPUT, "Also write this format into --out.", role=RUN)] = None
    shuffle: Annotated[int | None, Flag(OUTPUT, "Permute the exported documents.", "SEED", RUN)] = None
    context_length: Annotated[int | None, Flag(OUTPUT, "The model's context, for --export int32.", "N", RUN)] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.max_tokens >= 0, "--max-tokens must not be negative.")
        require(self.eos or self.eos_token is None, "--no-eos and --eos-token exclude each other.")
        require(not (self.files and as_list(self.inputs)), "Give either inputs or --files.")
        require(not (self.files and self.split_by), "--files and --split-by exclude each other.")
        has_no_export_options = self.shuffle is None and self.context_length is None
        require(self.export or has_no_export_options, "--shuffle and --context-length go with --export.")


@dataclass(frozen=True, kw_only=True)
class SftOptions(TokenizerOptions):
    """Make fine-tuning examples with loss masks."""

    EXAMPLE = "chats.jsonl --tokenizer Qwen/Qwen3-8B --max-length 4096 --train-on each --out chats"
    max_length: Annotated[int, Flag("Examples", "The most tokens in an example.", "N", FIXED)]
    too_long: Annotated[TooLong, Flag("Examples", "What to do with an example that has more.", role=FIXED)] = "drop"
    train_on: Annotated[
        TrainOn, Flag("Examples", "Train all answers, the last, or each in an example of its own.", role=FIXED)
    ] = "all"
    labelled: Annotated[Labelled, Flag("Examples", "Which rows to take where they are rated good or bad.")] = "refuse"
    accept_loss: Annotated[
        Loss | Sequence[Loss], Flag("Examples", "Take the rows that lose this, and count them. Repeat it for more.")
    ] = ()
    encode_apart: Annotated[
        bool, Flag("Examples", "Tokenize a text prompt and its completion separately.", role=RESOLVED)
    ] = False
    chat_template: Annotated[
        Location | None, Flag("Examples", "A Jinja template, in place of the tokenizer's.", "FILE", RESOLVED)
    ] = None
    template_arg: Annotated[
        Mapping[str, Any] | Sequence[str],
        Flag("Examples", "Set a variable of the template. Repeat it for more.", "NAME=VALUE", RESOLVED),
    ] = ()
    messages_field: Annotated[
        str | None, Flag("Examples", "The field with the chat.  [default: messages or conversations]", "F")
    ] = None
    prompt_field: Annotated[str | None, Flag("Examples", "The prompt's field.  [default: prompt]", "F")] = None
    completion_field: Annotated[str | None, Flag("Examples", "The answer's field.  [default: completion]", "F")] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.max_length >= 2, "--max-length must be at least 2.")


@dataclass(frozen=True, kw_only=True)
class RecordsOptions(RowOptions):
    """Store rows as records, for random access."""

    EXAMPLE = "rows.parquet --map my_module:to_record --out records"


@dataclass(frozen=True)
class IndexOptions(AppendableOptions):
    """Index WebDataset tars: files, folders, globs, brace ranges."""

    EXAMPLE = "'tars/{00000..00099}.tar' --out index"
    tars: Annotated[Location | Sequence[Location], argument("TARS...")]


@dataclass(frozen=True)
class BankOptions(JobOptions):
    """Attach vectors from files to an index. The files may be .pt, Parquet, .npz or .npy."""

    EXAMPLE = "index features --name teacher"
    index: Annotated[Location, argument("INDEX")]
    files: Annotated[Location | Sequence[Location], argument("FILES...")]
    _: KW_ONLY
    name: Annotated[str, _BANK_NAME]
    key_field: Annotated[str | None, Flag(READING, "Join by this field of each sample, not its key.", "json.F")] = None
    key_column: Annotated[str | None, Flag(READING, "The column or array with the keys.", "C")] = None
    vector_column: Annotated[str | None, Flag(READING, "The column or array with the vectors.", "C")] = None
    by_folder: Annotated[bool, _BY_FOLDER] = False
    expect_files: Annotated[int | None, Flag(READING, "Fail unless there are N files.", "N", RUN)] = None
    root: Annotated[Location | None, _ROOT] = None


@dataclass(frozen=True)
class EmbedOptions(JobOptions):
    """Compute a bank with a vision or CLIP-style model."""

    EXAMPLE = "index --model facebook/dinov2-small --name dino"
    index: Annotated[Location, argument("INDEX")]
    _: KW_ONLY
    model: Annotated[Location, Flag("Model", "The model's Hub name or folder.", "NAME", RESOLVED)]
    name: Annotated[str, _BANK_NAME]
    dtype: Annotated[VectorType, Flag(OUTPUT, "Store the vectors in this type.")] = "float32"
    batch_size: Annotated[int, Flag("Model", "Give the model N images at once.", "N", RUN)] = 32
    precision: Annotated[
        Precision,
        Flag("Model", "Compute in this type. auto is bfloat16 on a GPU that has it, float16 on others, else float32."),
    ] = "auto"
    # Where these three are None, a bank that is there already goes on with its own settings.
    image_field: Annotated[str | None, _IMAGE_FIELD] = None
    upright: Annotated[bool | None, _UPRIGHT] = None
    background: Annotated[
        str | Sequence[int] | None,
        Flag("Images", "Fill what is transparent, as with '#808080'. none drops alpha.  [default: white]", "COLOUR"),
    ] = None
    decoders: Annotated[
        int | None, Flag("Images", "Decode on N threads for each worker.  [default: up to 16 for a GPU]", "N", RUN)
    ] = None
    trust_remote_code: Annotated[bool, _REMOTE_CODE] = False
    root: Annotated[Location | None, _ROOT] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.batch_size > 0, "--batch-size must be positive.")
        require(self.decoders is None or self.decoders > 0, "--decoders must be positive.")


@dataclass(frozen=True)
class AnnotateOptions(ReadingOptions, JobOptions):
    """Store attributes from other files, or from tars. A sample's field is named as in json.similarity or txt."""

    EXAMPLE = "web --from scores.parquet --on url --keep quality"
    path: Annotated[Location, _DIR]
    _: KW_ONLY
    from_: Annotated[Inputs, Flag("Other files", "The files, folders or globs to join.", "FILE...", RESOLVED)] = ()
    on: Annotated[
        str | None,
        Flag(
            "Other files",
            "The files' key. It is matched with the attribute of the same name, or with a tar sample's key.  "
            "[default for an index: key]",
            "[NAME=]FIELD",
        ),
    ] = None
    keep: Annotated[str | Sequence[str], _KEEP] = ()
    by_folder: Annotated[bool, _BY_FOLDER] = False
    images: Annotated[bool, Flag("Images", "Store each image's width, its height and whether it decodes.")] = False
    # Where these two are None, sizes that are there already go on with their own settings.
    image_field: Annotated[str | None, _IMAGE_FIELD] = None
    upright: Annotated[bool | None, _UPRIGHT] = None
    root: Annotated[Location | None, _ROOT] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.keep or self.images, "Name the fields to take with --keep, or pass --images for an index.")
        has_no_image_options = not self.upright and self.image_field is None
        require(self.images or has_no_image_options, "--upright and --image-field go with --images.")
        if self.joins_files:
            require(not self.images, "--images reads the tars, and --from other files. Give each a command of its own.")
        else:
            require(self.on is None and not self.by_folder, "--on and --by-folder go with --from.")

    @property
    def joins_files(self) -> bool:
        return self.from_ is not None and bool(as_list(self.from_))


@dataclass(frozen=True)
class DedupOptions(JobOptions):
    """Mark exact and near duplicates. Rows that were kept before win, then validation rows, then earlier ones."""

    EXAMPLE = 'web books --prefer "score desc"'
    paths: Annotated[Location | Sequence[Location], _DIRS]
    _: KW_ONLY
    name: Annotated[str, _MARK_NAME] = "duplicate"
    threshold: Annotated[float, Flag("Comparing", "Mark rows that are at least so similar, from 0.5 to 1.")] = 0.8
    exact: Annotated[bool, Flag("Comparing", "Mark only rows with exactly the same text.")] = False
    prefer: Annotated[str | None, Flag("Comparing", "Keep the first copy in this order of attributes.", "SQL")] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0.5 <= self.threshold <= 1, f"--threshold must be from 0.5 to 1, not {self.threshold}.")
        require(not self.exact or self.threshold == DedupOptions.threshold, "--exact takes no --threshold.")


@dataclass(frozen=True)
class DecontaminateOptions(ReadingOptions, JobOptions):
    """Mark the rows that hold a test item, or a 13-gram of its words."""

    EXAMPLE = "web --against tests.jsonl --field question"
    path: Annotated[Location | Sequence[Location], _DIRS]
    _: KW_ONLY
    against: Annotated[Inputs, Flag("Test items", "The files, folders or globs that hold them.", "FILE...", RESOLVED)]
    name: Annotated[str, _MARK_NAME] = "contaminated"
    field: Annotated[
        str | Sequence[str], Flag("Test items", "Take items from this field. Repeat it for more.  [default: all]", "F")
    ] = ()
    min_words: Annotated[int, Flag("Test items", "Leave out items with fewer words.", "N")] = 5

    def __post_init__(self) -> None:
        super().__post_init__()
        require(1 <= self.min_words <= 13, f"--min-words must be from 1 to 13, not {self.min_words}.")


@dataclass(frozen=True)
class SelectOptions(JobOptions):
    """Name some rows, to use them as a split. Nothing is copied."""

    EXAMPLE = 'web --name clean --where "score >= 3 and not duplicate"'
    path: Annotated[Location, _DIR]
    _: KW_ONLY
    name: Annotated[str, Flag(OUTPUT, "What to call the selection.", "NAME", RUN)]
    where: Annotated[str | None, Flag(CHOOSING, "Keep the rows whose attributes meet this condition.", "SQL")] = None
    split: Annotated[str, Flag(CHOOSING, "Choose among this split or selection.", "NAME")] = "train"
    fraction: Annotated[float, Flag(CHOOSING, "Keep this share of them, by a hash of the text.", "F")] = 1.0
    seed: Annotated[int, Flag(CHOOSING, "Decides which rows are in the fraction.")] = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 < self.fraction <= 1, f"--fraction must be above 0 and at most 1, not {self.fraction}.")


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
    shuffle: Annotated[int | None, Flag("Format", "Permute the exported documents.", "SEED")] = None
    context_length: Annotated[int | None, Flag("Format", "The model's context, for int32 and steps.", "N")] = None
    vocab_size: Annotated[int | None, Flag("Format", "The model's padded vocabulary size, for int32.", "N")] = None
    shard_tokens: Annotated[int, Flag("Format", "Tokens in each file, for int32, llmc and parquet.", "N")] = 10**8
    name: Annotated[str | None, Flag("Format", "How llmc's file names begin.  [default: the dataset's folder]")] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 < self.shard_tokens < 2**31, "--shard-tokens must be positive and below 2**31.")
        require(self.context_length is None or self.context_length > 0, "--context-length must be positive.")
        for flag, value, formats in (
            ("--context-length", self.context_length, ["int32", "steps"]),
            ("--vocab-size", self.vocab_size, ["int32"]),
            ("--name", self.name, ["llmc"]),
            ("--shuffle", self.shuffle, [*get_args(TokenFormat), "steps"]),
        ):
            require(value is None or self.format in formats, f"{flag} goes with {listing(formats)}.")


@dataclass(frozen=True)
class ExportOptions(ExportSettings, JobOptions):
    """Write a dataset in another tool's format."""

    EXAMPLE = "tokens --format megatron --out for-megatron"
    path: Annotated[Location, _DIR]
    _: KW_ONLY
    out: Annotated[Location, _OUT]


@dataclass(frozen=True)
class ImportOptions(JobOptions):
    """Turn another tool's files into a dataset."""

    EXAMPLE = "old --format megatron --tokenizer openai-community/gpt2 --out tokens"
    path: Annotated[Location, argument("PATH")]
    _: KW_ONLY
    format: Annotated[ImportFormat, Flag(READING, "The format to read.")]
    out: Annotated[Location, _OUT]
    tokenizer: Annotated[
        Location | None, Flag(TOKENIZER, "The one that made the ids. Appending and mixing need it.", "NAME", RESOLVED)
    ] = None
    vocab_size: Annotated[int | None, Flag(TOKENIZER, "The vocabulary's size, without a tokenizer.", "N")] = None
    trust_remote_code: Annotated[bool, _REMOTE_CODE] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        names_a_vocabulary = self.tokenizer is not None or self.vocab_size
        require(self.format != "swift" or not names_a_vocabulary, "swift records take no --tokenizer or --vocab-size.")
        require(self.tokenizer is None or not self.vocab_size, "--tokenizer and --vocab-size exclude each other.")


@dataclass(frozen=True)
class InfoOptions(Options):
    """Describe a dataset, or how far an unfinished one is."""

    EXAMPLE = "tokens --html report.html"
    path: Annotated[Location, _DIR]
    _: KW_ONLY
    html: Annotated[Location | None, Flag(OUTPUT, "Also write a self-contained page.", "FILE")] = None
    losses: Annotated[bool, Flag(OUTPUT, "List every row that --skip-errors passed.")] = False


@dataclass(frozen=True)
class ShowOptions(Options):
    """Print a row, or the rows from START up to STOP."""

    EXAMPLE = "chats 10:20"
    path: Annotated[Location, _DIR]
    number: Annotated[int | range | slice | None, argument("[NUMBER | START:STOP]", _row_or_range)] = None
    _: KW_ONLY
    token: Annotated[int | None, Flag("Rows", "Show the row with this token of the split's stream.", "OFFSET")] = None
    key: Annotated[str | None, Flag("Rows", "Show the tar sample with this key.")] = None
    split: Annotated[str | None, Flag("Rows", "Look in this split or selection.  [default: train]", "NAME")] = None
    save: Annotated[Location | None, Flag(OUTPUT, "Also write the tar sample's image, as it is stored.", "FILE")] = None
    root: Annotated[Location | None, _ROOT] = None
    colour: bool = False  # the command line sets it for a terminal


@dataclass(frozen=True)
class VerifyOptions(Options):
    """Check every hash, size, boundary and id."""

    EXAMPLE = "tokens"
    path: Annotated[Location, _DIR]
    _: KW_ONLY
    address: Annotated[str | None, Flag(RUNNING, "Use this Ray cluster.  [default: threads here]", "RAY")] = None
    workers: Annotated[int | None, Flag(RUNNING, "Check N shards at once.", "N")] = None
    root: Annotated[Location | None, _ROOT] = None
    quiet: Annotated[bool, _QUIET] = False


@dataclass(frozen=True)
class ChecksumOptions(Options):
    """Add checksums to a dataset from an earlier release. Nothing is copied."""

    EXAMPLE = "tokens"
    path: Annotated[Location, _DIR]
    _: KW_ONLY
    address: Annotated[str | None, Flag(RUNNING, "Join this Ray cluster.  [default: a private Ray]", "RAY")] = None
    workers: Annotated[int | None, Flag(RUNNING, "Run N units at once; 0 uses no Ray.", "N")] = None
    quiet: Annotated[bool, _QUIET] = False


@dataclass(frozen=True)
class PullOptions(Options):
    """Make a verified local copy of a dataset."""

    EXAMPLE = "s3://bucket/tokens tokens"
    url: Annotated[Location, argument("URL")]
    out: Annotated[Location, _DIR]
    _: KW_ONLY
    overwrite: Annotated[bool, _OVERWRITE] = False
    quiet: Annotated[bool, _QUIET] = False


@dataclass(frozen=True)
class PruneOptions(Options):
    """Drop banks, attributes or selections by name. With no name, delete superseded files and unfinished work."""

    EXAMPLE = "index teacher"
    path: Annotated[Location, _DIR]
    names: Annotated[str | Sequence[str], argument("[NAME]...")] = ()
    _: KW_ONLY
    quiet: Annotated[bool, _QUIET] = False


@dataclass(frozen=True)
class SubmitOptions(Options):
    """Run a job on a cluster, through the Ray Jobs API."""

    EXAMPLE = "--address http://head:8265 -- index s3://bucket/tars --out s3://bucket/index"
    arguments: Annotated[Sequence[str], argument("-- JOB ...")]
    _: KW_ONLY
    address: Annotated[str, Flag(RUNNING, "The Jobs server, as http://HOST:8265.", "URL")]
    runtime_env: Annotated[Location | None, Flag(RUNNING, "Ray's runtime_env, as YAML or JSON.", "FILE")] = None
    wait: Annotated[bool, Flag(RUNNING, "Follow the log, or print the job's id and return.")] = True
