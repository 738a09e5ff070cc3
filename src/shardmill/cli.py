"""The command line. Each command hands its flags to the function of the same name."""

import contextlib
import io
import json
import os
import signal
import sys
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import click

import shardmill
from shardmill import api
from shardmill.formats.errors import NoAnswer, ShardmillError, UsageError, printable, require

Decorator = Callable[[Any], Any]
option = click.option
_RESUME = "Finished work is kept: run the same command again to resume."
_ESCAPES = {"\\n": "\n", "\\r": "\r", "\\t": "\t", "\\f": "\f", "\\0": "\0"}


def flag(name: str, description: str) -> Decorator:
    return option(name, is_flag=True, help=description)


def choice(name: str, values: str, description: str, **settings: Any) -> Decorator:
    return option(name, type=click.Choice(values.split()), help=description, **settings)


def together(*decorators: Decorator) -> Decorator:
    def apply(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def _unescape(_context: object, _option: object, text: str | None) -> str | None:
    for spelled, character in _ESCAPES.items():
        text = text and text.replace(spelled, character)
    return text


def _rows(_context: object, _option: object, text: str | None) -> int | slice | None:
    try:
        if text and text.count(":") == 1:
            start, stop = (int(end) if end else None for end in text.split(":"))
            return slice(start, stop)
        return None if text is None else int(text)
    except ValueError:
        raise click.BadParameter(f"{text!r} is neither a number nor a range such as 10:20.") from None


out = option("--out", required=True, metavar="DIR", help="The output: a folder or a URL.")
as_json = option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
root = option("--root", metavar="DIR", help="Where the tars are, if they have moved.")
append = flag("--append", "Add new inputs to the dataset.")
overwrite = flag("--overwrite", "Replace what is there, once its successor is ready.")
remote_code = flag("--trust-remote-code", "Run the code that comes with the tokenizer or model.")
quiet = flag("--quiet", "Show no progress.")
job = together(
    option("--address", metavar="RAY", help="Join this Ray cluster.  [default: a private local Ray]"),
    option("--workers", type=int, metavar="N", help="Units at once; 0 uses no Ray.  [default: every core]"),
    flag("--skip-errors", "Go on past bad rows and files, and list each in the dataset."),
    overwrite,
    flag("--dry-run", "Print the plan and an estimate, and write nothing."),
    quiet,
    as_json,
)
rows = together(
    click.argument("inputs", nargs=-1),
    out,
    append,
    option("--max-samples", type=int, metavar="N", help="Take only the first N rows."),
    option("--dataset", metavar="NAME", help="Read a Hugging Face dataset, by its Hub name or its folder."),
    option("--subset", metavar="NAME", help="The dataset's subset."),
    option("--split", metavar="NAME", help="The dataset's split.  [default: train]"),
    choice("--input-format", "json parquet arrow csv tsv text", "Read every file so, whatever its name."),
    option("--encoding", metavar="NAME", help="Of JSON, CSV and text files.  [default: utf-8]"),
    option("--separator", callback=_unescape, help="Cut text files into documents here, as at '\\n\\n'."),
    option("--delimiter", callback=_unescape, help="Between a CSV file's cells."),
    option("--quoting/--no-quoting", default=None, help="Whether quotes in CSV and TSV files enclose cells."),
    option("--skip-lines", type=int, metavar="N", help="Lines above a CSV file's header."),
    option("--rows-field", metavar="F", help='The list of rows in a JSON file, as data in {"data": [...]}.'),
)
tokens = together(
    option("--tokenizer", required=True, metavar="NAME", help="A Hub name or a folder."),
    option("--val-ratio", default=0.02, show_default=True, help="The share of rows for validation."),
    option("--seed", default=1234, show_default=True, help="Of the validation split."),
    flag("--bos", "Put BOS before each document or prompt."),
    option("--eos-token", metavar="TOKEN", help="Use this token as EOS."),
    flag("--tokenizer-as-saved", "Run the model's tokenizer.json as written, not as AutoTokenizer rebuilds it."),
    choice("--engine", "auto reference", "reference never uses the fast engine.", default="auto"),
    remote_code,
)
exporting = together(
    option("--shuffle", type=int, metavar="SEED", help="Permute the exported documents."),
    option("--context-length", type=int, metavar="N", help="For int32 and steps."),
)


def _report(function: Callable[..., shardmill.Summary], as_json: bool, **arguments: Any) -> None:
    may_need_torch = arguments.get("trust_remote_code") or arguments.get("dataset")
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


@cli.command()
@tokens
@option("--text-field", default="text", show_default=True, help="The field to read; a dotted path for a nested one.")
@option("--eos/--no-eos", default=True, help="Put EOS after each document.  [default: eos]")
@flag("--special-as-text", "Encode special tokens' text inside documents as plain text.")
@option("--max-tokens", default=0, metavar="N", help="Stop with the document that reaches N tokens.")
@flag("--files", "Each input is one text, and becomes the split named by its stem.")
@choice("--export", "freqtok int32 npy megatron llmc", "Also export, directly into --out.")
@exporting
@rows
@job
@option("--num-proc", default=0, metavar="N", help="As --workers, but 0 means every core.")
@option("--streaming", is_flag=True, expose_value=False, help="Accepted; everything streams.")
def tokenize(files: bool, num_proc: int, **arguments: Any) -> None:
    """Tokenize text files, folders and globs."""
    if files:
        arguments["files"] = arguments.pop("inputs")
    if arguments["workers"] is None:
        arguments["workers"] = num_proc or None
    _report(api.tokenize, **arguments)


@cli.command()
@tokens
@option("--max-length", type=int, required=True, metavar="N", help="The most tokens in an example.")
@choice("--too-long", "drop truncate error", "What to do with longer ones.", default="drop", show_default=True)
@choice(
    "--train-on",
    "all last each",
    "All answers, the last, or each in an example of its own.",
    default="all",
    show_default=True,
)
@option("--template-arg", multiple=True, metavar="NAME=VALUE", help="A variable for the template. Repeat it for more.")
@choice(
    "--labelled",
    "refuse good all",
    "Which rows to take where they are labelled good or bad.",
    default="refuse",
    show_default=True,
)
@option("--chat-template", metavar="FILE", help="A Jinja template, in place of the tokenizer's.")
@option("--messages-field", metavar="F", help="[default: messages or conversations]")
@option("--prompt-field", metavar="F", help="[default: prompt]")
@option("--completion-field", metavar="F", help="[default: completion]")
@rows
@job
def sft(**arguments: Any) -> None:
    """Make fine-tuning examples with loss masks."""
    _report(api.sft, **arguments)


@cli.command()
@option("--map", metavar="MODULE:FUNCTION", help="Turns a row into a record, or into None to drop it.")
@rows
@job
def records(**arguments: Any) -> None:
    """Store rows as records, for random access."""
    _report(api.records, **arguments)


@cli.command()
@click.argument("tars", nargs=-1, required=True)
@together(out, append, job)
def index(**arguments: Any) -> None:
    """Index WebDataset tars: files, folders, globs, brace ranges."""
    _report(api.index, **arguments)


@cli.command()
@click.argument("index")
@click.argument("files", nargs=-1, required=True)
@option("--name", required=True, help="The bank's name.")
@option("--key-field", metavar="json.F", help="Join by this field of each sample's JSON.")
@option("--expect-files", type=int, metavar="N", help="Fail unless there are N files.")
@option("--key-column", metavar="C", help="Where the files hold their keys.")
@option("--vector-column", metavar="C", help="Where they hold their vectors.")
@together(root, job)
def bank(**arguments: Any) -> None:
    """Attach vectors from .pt, Parquet, .npz or .npy files to an index."""
    _report(api.bank, **arguments)


@cli.command()
@click.argument("index")
@option("--model", required=True, help="A Hub name or a folder.")
@option("--name", required=True, help="The bank's name.")
@choice("--dtype", "float32 float16", "Of the stored vectors.", default="float32", show_default=True)
@option("--batch-size", default=32, show_default=True)
@together(remote_code, root, job)
def embed(**arguments: Any) -> None:
    """Compute a bank with a vision or CLIP-style model."""
    _report(api.embed, **arguments)


@cli.command()
@click.argument("path")
@choice("--format", "freqtok int32 npy megatron llmc npz steps", "The format to write.", required=True)
@together(out, exporting)
@option("--vocab-size", type=int, metavar="N", help="For int32: the model's, if it is padded.")
@option("--shard-tokens", type=int, metavar="N", help="For int32 and llmc.  [default: 100000000]")
@option("--name", help="For llmc: how file names begin.  [default: the dataset's folder]")
@job
def export(**arguments: Any) -> None:
    """Write a dataset in another tool's format."""
    _report(api.export, **arguments)


@cli.command("import")
@click.argument("path")
@choice("--format", "freqtok int32 npy megatron steps swift", "The format to read.", required=True)
@option("--tokenizer", metavar="NAME", help="The one that made the ids. Appending and mixing need it.")
@option("--vocab-size", type=int, metavar="N", help="If there is no tokenizer to name.")
@together(out, remote_code, job)
def import_(**arguments: Any) -> None:
    """Turn another tool's files into a dataset."""
    _report(api.import_, **arguments)


@cli.command()
@click.argument("path")
@option("--html", metavar="FILE", help="Also write a self-contained page.")
@flag("--losses", "List every row that --skip-errors passed.")
@as_json
def info(**arguments: Any) -> None:
    """Describe a dataset, or how far an unfinished one is."""
    _report(api.info, **arguments)


@cli.command(context_settings={"ignore_unknown_options": True})
@click.argument("path")
@click.argument("number", callback=_rows, required=False, metavar="[NUMBER | START:STOP]")
@option("--token", type=int, metavar="OFFSET", help="Show the row that holds this token of the split's stream.")
@option("--key", help="Show the tar sample with this key.")
@option("--split", metavar="NAME", help="[default: train]")
@root
def show(**arguments: Any) -> None:
    """Print a document, example, sample or record, or those from START up to STOP."""
    click.echo(api.show(**arguments, colour=sys.stdout.isatty() and not os.environ.get("NO_COLOR")))


@cli.command()
@click.argument("path")
@option("--address", metavar="RAY", help="Verify on this Ray cluster.  [default: on threads here]")
@option("--workers", type=int, metavar="N", help="Shards at once.")
@together(root, quiet)
def verify(**arguments: Any) -> None:
    """Check every hash, size, boundary and id."""
    click.echo(api.verify(**arguments))


@cli.command()
@click.argument("url")
@click.argument("out", metavar="DIR")
@together(overwrite, quiet, as_json)
def pull(**arguments: Any) -> None:
    """Make a verified local copy of a dataset."""
    _report(api.pull, **arguments)


@cli.command()
@click.argument("path", metavar="DIR")
@click.argument("names", nargs=-1, metavar="[NAME]...")
@together(quiet, as_json)
def prune(**arguments: Any) -> None:
    """Drop banks by name, or else superseded files and unfinished work."""
    _report(api.prune, **arguments)


@cli.command()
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
    target = parsed.get("out") or parsed.get("index") or "/"
    require(
        target.startswith("/") or "://" in target,
        f"On the cluster, {target!r} would be a temporary place. Give an absolute path or a URL.",
    )
    job_id, status = api.submit(arguments, **settings)
    if status is None:
        click.echo(job_id)
    sys.exit(status)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    leave: Callable[[int], None] = sys.exit
    try:
        sys.exit(cli.main(prog_name="shardmill", standalone_mode=False))
    except click.ClickException as error:
        error.show(usage := io.StringIO())
        click.echo(printable(usage.getvalue()), err=True, nl=False)
        sys.exit(error.exit_code)
    except (click.Abort, KeyboardInterrupt) as interrupt:
        advice = getattr(interrupt.__cause__ or interrupt, "__notes__", [_RESUME])
        message, status = " ".join(["Interrupted.", *advice]), 130
    except UsageError as error:
        message, status = str(error), 2
    except Exception as error:
        if os.environ.get("SHARDMILL_TRACEBACK"):
            raise
        message, status = str(error), 1
        if not isinstance(error, ShardmillError | OSError):
            message = f"{type(error).__name__}: {error}\nSet SHARDMILL_TRACEBACK=1 to see where."
        if isinstance(error, NoAnswer):  # a thread is stuck inside Ray, and would crash Python's own exit
            leave = os._exit
    click.echo(f"shardmill: {printable(message)}", err=True)
    leave(status)
