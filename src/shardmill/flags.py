"""From an options class to a command of click's: a parameter for each field, and help in groups with an example."""

from collections.abc import Callable, Iterable
from dataclasses import MISSING
from typing import Any

import click

from shardmill.jobs.options import SHARED_GROUPS
from shardmill.jobs.options.declaration import Option


class Command(click.Command):
    """A command whose parameters are declared options. Its help lists them in groups, and ends with an example."""

    def __init__(self, name: str, options: Iterable[Option], example: str, **settings: Any) -> None:
        self._flags = {option.name: option.flag for option in options if option.flag}
        self._example = example
        super().__init__(name, params=[_parameter(option) for option in options if option.flag], **settings)

    def parse_args(self, context: click.Context, words: list[str]) -> list[str]:
        """Let `--against a b` mean `--against a --against b`, since that is what a shell makes of a pattern."""
        greedy = {each.opts[0] for each in self._options() if (each.metavar or "").endswith("...")}
        expanded: list[str] = []
        for word in words:
            if len(expanded) > 1 and expanded[-2] in greedy and not word.startswith("-"):
                expanded.append(expanded[-2])
            expanded.append(word)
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
