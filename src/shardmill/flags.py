"""From an options class to a command of click's: a parameter for each field, and help in groups with an example."""

import inspect
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import MISSING, dataclass
from typing import Annotated, Any

import click

from shardmill.base.errors import UsageError, require
from shardmill.jobs.options import RUNNING, SHARED_GROUPS, TokenizeOptions, as_list
from shardmill.jobs.options.declaration import Flag, Option, Options


@dataclass(frozen=True, kw_only=True)
class _SummaryFlags(Options):
    """The flags of every command whose function gives a summary."""

    json: Annotated[bool, Flag(RUNNING, "Print the result as JSON.")] = False


@dataclass(frozen=True, kw_only=True)
class _TokenizeFlags(Options):
    """The flags of the scripts that `tokenize` replaces. Its function takes a list as `files`, and lacks the others."""

    files: Annotated[bool, Flag("Documents", "Each input is one text, and the split named by its stem.")] = False
    num_proc: Annotated[int, Flag(RUNNING, "As --workers, but 0 means every core.", "N")] = 0
    streaming: Annotated[bool, Flag(RUNNING, "Changes nothing: every job streams.")] = False


def with_dashes(name: str) -> str:
    """Every flag is also accepted with underscores."""
    return name.replace("_", "-")


def function_arguments(parsed: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments for a command's function, from the values of its flags."""
    arguments = {name: value for name, value in parsed.items() if name != "json"}
    if "num_proc" in arguments:
        are_files, num_proc, _ = map(arguments.pop, ("files", "num_proc", "streaming"))
        if are_files:
            arguments["files"] = arguments.pop("inputs")
        if arguments["workers"] is None:
            arguments["workers"] = num_proc or None
    return arguments


def require_lasting_places(arguments: Mapping[str, Any]) -> None:
    """Refuse a job for a cluster that writes to a relative path, which there is a temporary place."""
    written = (arguments.get(name) for name in ("out", "index", "paths", "path"))
    for target in map(os.fspath, [*as_list(next(filter(None, written), ())), *as_list(arguments.get("html") or ())]):
        require(
            target.startswith("/") or "://" in target,
            f"On the cluster, {target!r} would be a temporary place. Give an absolute path or a URL.",
        )


class Command(click.Command):
    """A command whose parameters are declared options. Its help lists them in groups, and ends with an example."""

    def __init__(self, name: str, options: Iterable[Option], example: str, **settings: Any) -> None:
        self._flags = {option.name: option.flag for option in options if option.flag}
        self._example = example
        super().__init__(name, params=[_parameter(option) for option in options if option.flag], **settings)

    @classmethod
    def of(cls, function: Any, **settings: Any) -> "Command":
        """The command of a public function."""
        own, name = function.options_class, function.__name__.rstrip("_")
        gives_a_summary = getattr(inspect.signature(function).return_annotation, "__name__", "").endswith("Summary")
        classes = [own, *[_TokenizeFlags] * (own is TokenizeOptions), *[_SummaryFlags] * gives_a_summary]
        options = {option.name: option for each in classes for option in each.declared()}
        return cls(name, options.values(), own.EXAMPLE, help=own.__doc__, **settings)

    def parse(self, words: list[str]) -> dict[str, Any]:
        """The values of the flags in a command line that is not this process's own."""
        try:
            return self.make_context(
                self.name, list(words), token_normalize_func=with_dashes, help_option_names=[]
            ).params
        except click.UsageError as error:
            raise UsageError(error.format_message()) from None

    def takes_a_value(self, word: str) -> bool:
        """Whether a word is a flag that takes the next word as its value."""
        return any(with_dashes(word) in each.opts and not each.is_flag for each in self._options())

    def parse_args(self, context: click.Context, words: list[str]) -> list[str]:
        """Let `--against a b` mean `--against a --against b`, since that is what a shell makes of a pattern."""
        greedy = {each.opts[0] for each in self._options() if (each.metavar or "").endswith("...")}
        expanded: list[str] = []
        for word in words:
            if len(expanded) > 1 and expanded[-2] in greedy and not word.startswith("-"):
                expanded.append(expanded[-2])
            expanded.append(word)
        flags = Counter(with_dashes(word.partition("=")[0]) for word in words)
        for flag in (each.opts[0] for each in self._options() if each.metavar == "SQL" and flags[each.opts[0]] > 1):
            raise click.UsageError(f"{flag} is given twice. Write one expression that has both.", context)
        return super().parse_args(context, expanded)

    def format_options(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        groups: dict[str, list[Any]] = {}
        for option in self._options():
            groups.setdefault(self._flags[option.name].group, []).append(option.get_help_record(context))
        own_groups = [title for title in groups if title not in SHARED_GROUPS]
        for title in own_groups + [title for title in SHARED_GROUPS if title in groups]:
            with formatter.section(title):
                formatter.write_dl(groups[title])

    def format_epilog(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Example"):
            formatter.write(f"  shardmill {self.name} {self._example}\n")  # unwrapped, so that it can be copied

    def _options(self) -> list[Any]:
        return [parameter for parameter in self.params if isinstance(parameter, click.Option)]


def _parameter(option: Option) -> click.Parameter:
    flag = option.flag
    assert flag
    settings: dict[str, Any] = {"type": flag.parse or _click_type(option), "metavar": flag.metavar}
    settings |= {"required": True} if option.default is MISSING else {"required": False, "default": option.default}
    if option.is_positional:
        return click.Argument([option.name], nargs=-1 if option.takes_several else 1, **settings)
    name = option.flag_name
    if bool in option.alternatives:
        settings["is_flag"] = True
        name += "" if option.default is False else f"/--no-{name.removeprefix('--')}"
    is_on_by_default = option.default is not MISSING and bool(option.default)
    return click.Option(
        [name, option.name], help=flag.help, multiple=option.takes_several, show_default=is_on_by_default, **settings
    )


def _click_type(option: Option) -> Callable[..., object]:
    if option.choices:
        return click.Choice(option.choices)
    return next((type_ for type_ in (bool, int, float) if type_ in option.alternatives), str)
