"""The command line. For each function of `api.py`, a command hands it the flags and prints its result.

`cli.commands[name].make_context(name, words)` parses a command line without running it.
"""

import contextlib
import inspect
import json
import os
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Annotated, Any

import click

import shardmill
from shardmill import api
from shardmill.base.errors import require
from shardmill.flags import Command
from shardmill.jobs.options import RUNNING, as_list
from shardmill.jobs.options.declaration import Flag, Options


@dataclass(frozen=True, kw_only=True)
class _SummaryFlags(Options):
    """The flags of every command whose function gives a `Summary`."""

    json: Annotated[bool, Flag(RUNNING, "Print the result as JSON.")] = False


@dataclass(frozen=True, kw_only=True)
class _TokenizeFlags(Options):
    """The flags of the scripts that `tokenize` replaces. Its function takes a list as `files`, and lacks the others."""

    files: Annotated[bool, Flag("Documents", "Each input is one text, and the split named by its stem.")] = False
    num_proc: Annotated[int, Flag(RUNNING, "As --workers, but 0 means every core.", "N")] = 0
    streaming: Annotated[bool, Flag(RUNNING, "Changes nothing: every job streams.")] = False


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


def _report(function: Callable[..., shardmill.Summary | str], **arguments: Any) -> None:
    as_json = arguments.pop("json", False)
    with contextlib.redirect_stdout(sys.stderr):  # where Ray reports lost nodes, and a --map function may print
        result = function(**arguments)
    if isinstance(result, str):
        return click.echo(result)
    click.echo(json.dumps(asdict(result), indent=1) if as_json else str(result))
    if result.status == "damaged":
        sys.exit(1)


def _tokenize(files: bool, num_proc: int, streaming: bool, **arguments: Any) -> None:
    if files:
        arguments["files"] = arguments.pop("inputs")
    if arguments["workers"] is None:
        arguments["workers"] = num_proc or None
    _report(api.tokenize, **arguments)


def _show(**arguments: Any) -> None:
    _report(api.show, **arguments, colour=sys.stdout.isatty() and not os.environ.get("NO_COLOR"))


def _submit(arguments: tuple[str, ...], **settings: Any) -> None:
    name, *words = arguments
    require(name in cli.commands and name != "submit", f"{name!r} is no job to submit.")
    parsed = cli.commands[name].make_context(name, words, click.get_current_context()).params
    for target in as_list(parsed.get("out") or parsed.get("index") or parsed.get("paths") or parsed.get("path") or "/"):
        require(
            target.startswith("/") or "://" in target,
            f"On the cluster, {target!r} would be a temporary place. Give an absolute path or a URL.",
        )
    job_id, status = api.submit(arguments, **settings)
    if status is None:
        click.echo(job_id)
    sys.exit(status)


def _command(function: Any) -> Command:
    name, classes = function.__name__.rstrip("_"), [function.options_class]
    if function is api.tokenize:
        classes.append(_TokenizeFlags)
    if inspect.signature(function).return_annotation is shardmill.Summary:
        classes.append(_SummaryFlags)
    options = {option.name: option for each in classes for option in each.declared()}
    own_callbacks: dict[str, Callable[..., None]] = {"tokenize": _tokenize, "show": _show, "submit": _submit}
    return Command(
        name,
        options.values(),
        function.options_class.EXAMPLE,
        help=function.options_class.__doc__,
        callback=own_callbacks.get(name, partial(_report, function)),
        context_settings={"ignore_unknown_options": name == "show"},  # so that -1 is a row's number
    )


for _function in vars(api).values():
    if hasattr(_function, "options_class"):
        cli.add_command(_command(_function))
