"""A command's options as a manifest records them, and from there back into the words of a command line."""

import json
import os
import shlex
import sys
from collections.abc import Mapping
from typing import Any

from shardmill.formats.dataset.steps import FROM_PYTHON
from shardmill.jobs.options.declaration import Option, Options, Role, as_list, is_hub_object
from shardmill.storage.files import is_local, locate

# The options that name a command's input files, which may be more on a later run.
INPUTS = frozenset({"inputs", "files", "tars", "dataset", "subset", "paths", "from_"})
_RECORDED_ANYWAY = ("name", "skip_errors")  # though they do not shape a row


def command_of(options_class: type[Options]) -> str:
    """The name of the command that takes these options."""
    return options_class.__name__.removesuffix("Options").lower()


def own_option(options_class: type[Options]) -> str:
    """The option that names the dataset to which a command writes, or from which an export reads."""
    names = [option.name for option in options_class.declared()]
    candidates = ("path",) if command_of(options_class) == "export" else ("out", "index", "paths", "path")
    return next((name for name in candidates if name in names), "")


def names_a_location(option: Option) -> bool:
    return os.PathLike[str] in option.alternatives or option.name in ("files", "dataset")


def may_be_a_hub_name(option: Option) -> bool:
    return option.flag is not None and option.flag.metavar == "NAME"


def recorded_options(options: Options, own_url: str | None = None) -> dict[str, Any]:
    """The options that a recipe must repeat, as JSON values that mean the same in any folder and on any day.

    The dataset that the command writes to is left out. Among several that `dedup` compares, `own_url` becomes None.
    """
    recorded, own = {}, own_option(type(options))
    for option in options.declared():
        value = getattr(options, option.name)
        is_wanted = option.flag and (option.role is not Role.RUN or option.name in _RECORDED_ANYWAY)
        if option.name == "paths":
            if len(urls := list(map(locate, as_list(value)))) > 1:
                recorded["paths"] = [None if url == own_url else url for url in urls]
        elif is_wanted and option.name != own:
            given = _as_json(option, value)
            if given not in (None, []) and (option.takes_several or given != option.default):
                recorded[option.name] = given
    return recorded


def _as_json(option: Option, value: Any) -> Any:
    if value is None:
        return None
    if isinstance(value, Mapping):
        return [f"{name}={json.dumps(own)}" for name, own in value.items()]
    if option.takes_several:
        return [_one_value(option, each) for each in as_list(value)]
    return _one_value(option, value)


def _one_value(option: Option, value: Any) -> Any:
    if is_hub_object(value):
        return {FROM_PYTHON: f"a {type(value).__name__}"}
    if callable(value):
        return _importable_name(value) or {FROM_PYTHON: f"the function {getattr(value, '__name__', '')}".strip()}
    if names_a_location(option):
        text = os.fspath(value)
        return (
            text
            if may_be_a_hub_name(option) and not (is_local(text) and os.path.exists(locate(text)))
            else locate(text)
        )
    if option.name == "background" and not isinstance(value, str):
        return "#" + bytes(value).hex()
    if option.name == "repeats":
        return str(value)
    if option.flag and option.flag.parse and not isinstance(value, str):
        return int(value)
    return option.type(value) if option.type in (bool, int, float) else getattr(value, "item", lambda: value)()


def _importable_name(function: Any) -> str | None:
    module, name = getattr(function, "__module__", None), getattr(function, "__name__", "")
    is_there = module not in (None, "__main__") and getattr(sys.modules.get(str(module)), name, None) is function
    return f"{module}:{name}" if is_there else None


def flag_words(options_class: type[Options], recorded: Mapping[str, Any]) -> list[Any]:
    """The flags that give these options, each followed by its value. A value from Python stays as it is recorded."""
    words: list[Any] = []
    for option in options_class.declared():
        if option.is_positional or option.name == "files" or option.name not in recorded:
            continue
        if isinstance(value := recorded[option.name], bool):
            words.append(option.flag_name if value else option.flag_name.replace("--", "--no-", 1))
        else:
            for each in value if isinstance(value, list) else [value]:
                words += [option.flag_name, each if isinstance(each, dict) else str(each)]
    return words


def quoted(word: str) -> str:
    """A word as a shell or a recipe would take it. SQL with strings reads best in double quotes."""
    return f'"{word}"' if "'" in word and not set(word) & set('"\\$`!') else shlex.quote(word)
