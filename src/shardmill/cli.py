"""The `shardmill` process: it runs a command, and turns each way of ending into a message and an exit status."""

import gc
import io
import os
import signal
import sys
from collections.abc import Callable

import click

from shardmill.base.errors import RESUME, NoAnswer, ShardmillError, UsageError, printable
from shardmill.commands import cli
from shardmill.flags import with_dashes

_NEVER_NEED_TORCH = ("tokenize", "sft", "import", "annotate", "dedup", "decontaminate", "select", "export", "info")
_MAY_NEED_TORCH = ("--map", "--dataset", "--trust-remote-code", "--model")


def hide_torch_if_unneeded(*command_lines: list[str]) -> None:
    """Keep transformers from importing torch, which takes two seconds and serves no tokenizer.

    transformers remembers that torch is missing, so this is only for a process that runs these commands and exits.
    """
    has_other_code = any(with_dashes(word).startswith(_MAY_NEED_TORCH) for words in command_lines for word in words)
    if all(words and words[0] in _NEVER_NEED_TORCH for words in command_lines) and not has_other_code:
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")


def main() -> None:
    hide_torch_if_unneeded(sys.argv[1:])
    gc.set_threshold(100_000)  # a vocabulary is a million small objects, which the default would scan again and again
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    leave: Callable[[int], None] = sys.exit
    try:
        sys.exit(cli.main(prog_name="shardmill", standalone_mode=False, obj=hide_torch_if_unneeded))
    except click.ClickException as error:
        error.show(usage := io.StringIO())
        click.echo(printable(usage.getvalue()), err=True, nl=False)
        sys.exit(error.exit_code)
    except (click.Abort, KeyboardInterrupt) as interrupt:
        advice = getattr(interrupt.__cause__ or interrupt, "__notes__", [RESUME])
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
