"""The commands and their flags. Each command hands its flags to the function of the same name."""

import contextlib
import json
import os
import sys
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import click

import shardmill
from shardmill import api, flags
from shardmill.base.errors import require
from shardmill.flags import choice, flag, group, option
from shardmill.jobs.options import (
    DecontaminateOptions,
    DedupOptions,
    EmbedOptions,
    ExportFormat,
    ExportOptions,
    ImportFormat,
    Labelled,
    Loss,
    Precision,
    SelectOptions,
    SftOptions,
    TokenFormat,
    TokenizeOptions,
    TooLong,
    TrainOn,
    VectorType,
    as_list,
)


def _rows(_context: object, _option: object, text: str | None) -> int | slice | None:
    try:
        if text and text.count(":") == 1:
            start, stop = (int(end) if end else None for end in text.split(":"))
            return slice(start, stop)
        return None if text is None else int(text)
    except ValueError:
        raise click.BadParameter(f"{text!r} is neither a number nor a range such as 10:20.") from None


def _report(function: Callable[..., shardmill.Summary], as_json: bool, **arguments: Any) -> None:
    may_need_torch = any(arguments.get(name) for name in ("trust_remote_code", "dataset", "map"))
    if function in (api.tokenize, api.sft, api.import_) and not may_need_torch:
        # transformers imports torch if it can, which takes two seconds and serves no tokenizer.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    with contextlib.redirect_stdout(sys.stderr):  # where Ray reports lost nodes, and a --map function may print
        summary = function(**arguments)
    click.echo(json.dumps(asdict(summary), indent=1) if as_json else str(summary))
    if summary.status == "damaged":
        sys.exit(1)


# Every flag is also accepted with underscores.
@click.group(
    context_settings={
        "token_normalize_func": lambda name: name.replace("_", "-"),
        "help_option_names": ["-h", "--help"],
        "max_content_width": 120,
    }
)
@click.version_option(shardmill.__version__, prog_name="shardmill")
def cli() -> None:
    """Prepare training data on Ray, for PyTorch. To resume a job, run the same command again."""


cli.command_class = flags.Command


@cli.command(example="corpus --tokenizer openai-community/gpt2 --out tokens")
@click.argument("inputs", nargs=-1)
@group(
    "Documents",
    option(
        "--text-field",
        default=TokenizeOptions.text_field,
        metavar="F",
        help="The field to read; a dotted path for a nested one.",
    ),
    option("--eos/--no-eos", default=TokenizeOptions.eos, help="Put EOS after each document."),
    flag("--files", "Each input is one text, and becomes the split named by its stem."),
)
@flags.choosing
@flags.tokenizer
@group(
    "Output",
    flags.out,
    flags.append,
    flags.overwrite,
    *flags.validation,
    flags.max_samples,
    option(
        "--max-tokens",
        default=TokenizeOptions.max_tokens,
        metavar="N",
        help="Stop with the document that reaches N tokens.",
    ),
)
@group(
    "Exporting too",
    choice("--export", TokenFormat, "Also write this format into --out."),
    flags.shuffle,
    flags.context_length,
)
@flags.reading
@group(
    "Running",
    *flags.run,
    option("--num-proc", default=0, metavar="N", help="As --workers, but 0 means every core."),
    option("--streaming", is_flag=True, expose_value=False, help="Changes nothing: every job streams."),
)
def tokenize(files: bool, num_proc: int, **arguments: Any) -> None:
    """Tokenize text files, folders and globs."""
    if files:
        arguments["files"] = arguments.pop("inputs")
    if arguments["workers"] is None:
        arguments["workers"] = num_proc or None
    _report(api.tokenize, **arguments)


@cli.command(example="chats.jsonl --tokenizer Qwen/Qwen3-8B --max-length 4096 --train-on each --out chats")
@click.argument("inputs", nargs=-1)
@group(
    "Examples",
    option("--max-length", type=int, required=True, metavar="N", help="The most tokens in an example."),
    choice("--too-long", TooLong, "What to do with an example that has more.", default=SftOptions.too_long),
    choice(
        "--train-on",
        TrainOn,
        "Train all answers, the last, or each in an example of its own.",
        default=SftOptions.train_on,
    ),
    choice(
        "--labelled", Labelled, "Which rows to take where they are labelled good or bad.", default=SftOptions.labelled
    ),
    choice(
        "--accept-loss",
        Loss,
        "Take the rows that lose this, and count them. Repeat it for more.",
        multiple=True,
    ),
    flag("--encode-apart", "Tokenize a text prompt and its completion separately, and not as one text."),
    option("--chat-template", metavar="FILE", help="A Jinja template, in place of the tokenizer's."),
    option(
        "--template-arg",
        multiple=True,
        metavar="NAME=VALUE",
        help="Set a variable of the template. Repeat it for more.",
    ),
    option("--messages-field", metavar="F", help="The field with the chat.  [default: messages or conversations]"),
    option("--prompt-field", metavar="F", help="The field with the prompt.  [default: prompt]"),
    option("--completion-field", metavar="F", help="The field with the answer.  [default: completion]"),
)
@flags.choosing
@flags.tokenizer
@group("Output", flags.out, flags.append, flags.overwrite, *flags.validation, flags.max_samples)
@flags.reading
@flags.running
def sft(**arguments: Any) -> None:
    """Make fine-tuning examples with loss masks."""
    _report(api.sft, **arguments)


@cli.command(example="rows.parquet --map my_module:to_record --out records")
@click.argument("inputs", nargs=-1)
@group(
    "Records",
    flags.keep,
    flags.where,
    option("--map", metavar="MODULE:FUNCTION", help="Turns a row into a record, or into None to drop it."),
)
@group("Output", flags.out, flags.append, flags.overwrite, flags.max_samples)
@flags.reading
@flags.running
def records(**arguments: Any) -> None:
    """Store rows as records, for random access."""
    _report(api.records, **arguments)


@cli.command(example="'tars/{00000..00099}.tar' --out index")
@click.argument("tars", nargs=-1, required=True)
@group("Output", flags.out, flags.append, flags.overwrite)
@flags.running
def index(**arguments: Any) -> None:
    """Index WebDataset tars: files, folders, globs, brace ranges."""
    _report(api.index, **arguments)


@cli.command(example="index features --name teacher")
@click.argument("index")
@click.argument("files", nargs=-1, required=True)
@group("Output", flags.bank_name, flags.overwrite)
@group(
    "Reading the inputs",
    option("--key-field", metavar="json.F", help="Join by this field of each sample's JSON, and not by its key."),
    option("--key-column", metavar="C", help="The column or array with the keys."),
    option("--vector-column", metavar="C", help="The column or array with the vectors."),
    flags.by_folder,
    option("--expect-files", type=int, metavar="N", help="Fail unless there are N files."),
    flags.root,
)
@flags.running
def bank(**arguments: Any) -> None:
    """Attach vectors from .pt, Parquet, .npz or .npy files to an index."""
    _report(api.bank, **arguments)


@cli.command(example="index --model facebook/dinov2-small --name dino")
@click.argument("index")
@group(
    "Model",
    option("--model", required=True, metavar="NAME", help="The model's Hub name or folder."),
    option("--batch-size", default=EmbedOptions.batch_size, metavar="N", help="Give the model N images at once."),
    choice(
        "--precision",
        Precision,
        "Compute in this type. auto is bfloat16 on a GPU that has it, float16 on another, and float32 without one.",
        default=EmbedOptions.precision,
    ),
    flags.remote_code,
)
@group(
    "Images",
    flags.image_field,
    flags.upright,
    option(
        "--background",
        metavar="COLOUR",
        help="Put this behind what is transparent, as black or '#808080'. With none, the alpha channel is dropped.  "
        "[default: white]",
    ),
    option(
        "--decoders", type=int, metavar="N", help="Decode on N threads for each worker.  [default: up to 16 for a GPU]"
    ),
)
@group(
    "Output",
    flags.bank_name,
    choice("--dtype", VectorType, "Store the vectors in this type.", default=EmbedOptions.dtype),
    flags.overwrite,
)
@group("Running", flags.root, *flags.run)
def embed(**arguments: Any) -> None:
    """Compute a bank with a vision or CLIP-style model."""
    _report(api.embed, **arguments)


@cli.command(example="web --from scores.parquet --on url --keep quality")
@click.argument("path", metavar="DIR")
@group("Attributes", flags.keep, flags.overwrite)
@group(
    "From other files",
    flags.files("--from", "from_", description="The files, folders or globs that hold the fields.", required=False),
    option(
        "--on",
        metavar="[NAME=]FIELD",
        help="The files' key. It is matched with the attribute of the same name, or with a tar sample's key.  "
        "[default for an index: key]",
    ),
    flags.by_folder,
    *flags.of_files,
)
@group(
    "From an index's tars, where a field is as json.similarity or txt",
    flag("--images", "Decode each image, and store its width, its height and whether it is readable."),
    flags.image_field,
    flags.upright,
    flags.root,
)
@flags.running
def annotate(**arguments: Any) -> None:
    """Store attributes, from other files or from an index's own samples."""
    _report(api.annotate, **arguments)


@cli.command(example='web books --prefer "score desc"')
@click.argument("paths", nargs=-1, required=True, metavar="DIR...")
@group(
    "Comparing",
    option(
        "--threshold", default=DedupOptions.threshold, help="Mark rows that are at least so similar, from 0.5 to 1."
    ),
    flag("--exact", "Mark only rows with exactly the same text."),
    option("--prefer", metavar="SQL", help="Keep the copy that comes first in this order of attributes."),
)
@group("Output", flags.mark_name(DedupOptions.name), flags.overwrite)
@flags.running
def dedup(**arguments: Any) -> None:
    """Mark exact and near duplicates. Rows that were kept before win, then validation rows, then earlier ones."""
    _report(api.dedup, **arguments)


@cli.command(example="web --against tests.jsonl --field question")
@click.argument("path", nargs=-1, required=True, metavar="DIR...")
@group(
    "Test items",
    flags.files("--against", description="The files, folders or globs that hold the test items."),
    option(
        "--field", multiple=True, metavar="F", help="Take items from this field. Repeat it for more.  [default: all]"
    ),
    option(
        "--min-words", default=DecontaminateOptions.min_words, metavar="N", help="Leave out items with fewer words."
    ),
)
@group("Output", flags.mark_name(DecontaminateOptions.name), flags.overwrite)
@group("Reading the files", *flags.of_files)
@flags.running
def decontaminate(**arguments: Any) -> None:
    """Mark the rows that hold a test item, or 13 words in a row of one."""
    _report(api.decontaminate, **arguments)


@cli.command(example='web --name clean --where "score >= 3 and not duplicate"')
@click.argument("path", metavar="DIR")
@group(
    "Choosing rows",
    option("--name", required=True, metavar="NAME", help="What to call the selection."),
    option("--where", metavar="SQL", help="Keep the rows for which this condition on their attributes holds."),
    option("--split", default=SelectOptions.split, metavar="NAME", help="Choose among this split or selection."),
    option(
        "--fraction",
        default=SelectOptions.fraction,
        metavar="F",
        help="Keep this share of them, by a hash of the text.",
    ),
    option("--seed", default=SelectOptions.seed, help="Decides which rows are in the fraction."),
    flags.overwrite,
)
@flags.running
def select(**arguments: Any) -> None:
    """Name some rows, to use them as a split. Nothing is copied."""
    _report(api.select, **arguments)


@cli.command(example="tokens --format megatron --out for-megatron")
@click.argument("path")
@group(
    "Format",
    choice("--format", ExportFormat, "The format to write.", required=True),
    option(
        "--split",
        multiple=True,
        metavar="[AS=]NAME",
        help="Write this split, or this selection in place of its split. Repeat it for more.  [default: all splits]",
    ),
    flags.shuffle,
    flags.context_length,
    option("--vocab-size", type=int, metavar="N", help="The model's vocabulary size if it is padded, for int32."),
    option(
        "--shard-tokens",
        default=ExportOptions.shard_tokens,
        metavar="N",
        help="Tokens in each file, for int32, llmc and parquet.",
    ),
    option("--name", help="How file names begin, for llmc.  [default: the dataset's folder]"),
)
@group("Output", flags.out, flags.overwrite)
@flags.running
def export(**arguments: Any) -> None:
    """Write a dataset in another tool's format."""
    _report(api.export, **arguments)


@cli.command("import", example="old --format megatron --tokenizer openai-community/gpt2 --out tokens")
@click.argument("path")
@group(
    "Reading the inputs",
    choice("--format", ImportFormat, "The format to read.", required=True),
    option("--tokenizer", metavar="NAME", help="The tokenizer that made the ids. Appending and mixing need it."),
    option("--vocab-size", type=int, metavar="N", help="The vocabulary's size, if there is no tokenizer to name."),
    flags.remote_code,
)
@group("Output", flags.out, flags.overwrite)
@flags.running
def import_(**arguments: Any) -> None:
    """Turn another tool's files into a dataset."""
    _report(api.import_, **arguments)


@cli.command(example="tokens --html report.html")
@click.argument("path")
@option("--html", metavar="FILE", help="Also write a self-contained page.")
@flag("--losses", "List every row that --skip-errors passed.")
@flags.as_json
def info(**arguments: Any) -> None:
    """Describe a dataset, or how far an unfinished one is."""
    _report(api.info, **arguments)


@cli.command(example="chats 10:20", context_settings={"ignore_unknown_options": True})
@click.argument("path")
@click.argument("number", callback=_rows, required=False, metavar="[NUMBER | START:STOP]")
@option("--token", type=int, metavar="OFFSET", help="Show the row that holds this token of the split's stream.")
@option("--key", help="Show the tar sample with this key.")
@option("--split", metavar="NAME", help="Show rows of this split or selection.  [default: train]")
@option("--save", metavar="FILE", help="Also write the tar sample's image, as it is stored.")
@flags.root
def show(**arguments: Any) -> None:
    """Print a document, example, sample or record, or those from START up to STOP."""
    click.echo(api.show(**arguments, colour=sys.stdout.isatty() and not os.environ.get("NO_COLOR")))


@cli.command(example="tokens")
@click.argument("path")
@option("--address", metavar="RAY", help="Verify on this Ray cluster.  [default: on threads here]")
@option("--workers", type=int, metavar="N", help="Check N shards at once.")
@flags.root
@flags.quiet
def verify(**arguments: Any) -> None:
    """Check every hash, size, boundary and id."""
    click.echo(api.verify(**arguments))


@cli.command(example="s3://bucket/tokens tokens")
@click.argument("url")
@click.argument("out", metavar="DIR")
@flags.overwrite
@flags.quiet
@flags.as_json
def pull(**arguments: Any) -> None:
    """Make a verified local copy of a dataset."""
    _report(api.pull, **arguments)


@cli.command(example="index teacher")
@click.argument("path", metavar="DIR")
@click.argument("names", nargs=-1, metavar="[NAME]...")
@flags.quiet
@flags.as_json
def prune(**arguments: Any) -> None:
    """Drop banks, attributes or selections by name, or else superseded files and unfinished work."""
    _report(api.prune, **arguments)


@cli.command(example="--address http://head:8265 -- index s3://bucket/tars --out s3://bucket/index")
@option("--address", required=True, metavar="URL", help="The Jobs server, as http://HOST:8265.")
@option("--runtime-env", metavar="FILE", help="Ray's runtime_env, as YAML or JSON.")
@option("--wait/--no-wait", default=True, help="Follow the log, or print the job's id and return.")
@click.argument("arguments", nargs=-1, required=True, metavar="-- JOB ...")
def submit(arguments: tuple[str, ...], **settings: Any) -> None:
    """Run a job on a cluster, through the Ray Jobs API."""
    require(arguments[0] in cli.commands and arguments[0] != "submit", f"{arguments[0]!r} is no job to submit.")
    parsed = (
        cli.commands[arguments[0]].make_context(arguments[0], list(arguments[1:]), click.get_current_context()).params
    )
    for target in as_list(parsed.get("out") or parsed.get("index") or parsed.get("paths") or parsed.get("path") or "/"):
        require(
            target.startswith("/") or "://" in target,
            f"On the cluster, {target!r} would be a temporary place. Give an absolute path or a URL.",
        )
    job_id, status = api.submit(arguments, **settings)
    if status is None:
        click.echo(job_id)
    sys.exit(status)
