"""The command line. For each public function, a command hands it the flags and prints its result.

`cli.commands[name].make_context(name, words)` parses a command line without running it.
"""

import contextlib
import json
import os
import sys
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

import click

import shardmill
from shardmill import api, recipes
from shardmill.base.errors import require
from shardmill.flags import Command, function_arguments, require_lasting_places, with_dashes


@click.group(
    context_settings={
        "token_normalize_func": with_dashes,
        "help_option_names": ["-h", "--help"],
        "max_content_width": 120,
    }
)
@click.version_option(shardmill.__version__, prog_name="shardmill")
def cli() -> None:
    """Prepare training data on Ray, for PyTorch. To resume a job, run the same command again."""


def _report(function: Callable[..., Any], **parsed: Any) -> None:
    with contextlib.redirect_stdout(sys.stderr):  # where Ray reports lost nodes, and a --map function may print
        result = function(**function_arguments(parsed))
    if isinstance(result, str):
        return click.echo(result)
    click.echo(json.dumps(asdict(result), indent=1) if parsed.get("json") else str(result))
    if result.status == "damaged":
        sys.exit(1)


def _run(**arguments: Any) -> None:
    _report(recipes.run, **arguments, before_the_work=click.get_current_context().obj)  # from `cli.main`


def _show(**arguments: Any) -> None:
    _report(api.show, **arguments, colour=sys.stdout.isatty() and not os.environ.get("NO_COLOR"))


def _submit(arguments: tuple[str, ...], **settings: Any) -> None:
    name, *words = arguments
    require(name in cli.commands and name != "submit", f"{name!r} is no job to submit.")
    require_lasting_places(cli.commands[name].make_context(name, words, click.get_current_context()).params)
    job_id, status = recipes.submit(arguments, **settings)
    if status is None:
        click.echo(job_id)
    sys.exit(status)


_CALLBACKS: dict[object, Callable[..., None]] = {recipes.run: _run, api.show: _show, recipes.submit: _submit}
for _function in (vars(api) | vars(recipes)).values():
    if hasattr(_function, "options_class"):
        _callback = _CALLBACKS.get(_function, partial(_report, _function))
        _settings = {"ignore_unknown_options": _function is api.show}  # so that -1 is a row's number
        cli.add_command(Command.of(_function, callback=_callback, context_settings=_settings))
