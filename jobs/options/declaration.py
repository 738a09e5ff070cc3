"""How an option is declared, and what follows from the declaration.

An option is a field of a frozen dataclass:

    too_long: Annotated[Literal["drop", "error"], Flag("Examples", "What to do with a long example.")] = "drop"

The field is the function's argument, and `commands.py` makes a flag of it. Its type gives the flag's form and the check
of its choices. Its `Role` says whether a dataset stores it, to tell a repeated command from another one.

This package imports nothing heavy, because `--help` needs it.
"""

import dataclasses
import enum
import functools
import json
import os
import types
from collections.abc import Callable, Sequence
from dataclasses import MISSING, dataclass
from typing import Annotated, Any, Literal, Self, Union, get_args, get_origin

from shardmill.base.errors import listing, require


class Role(enum.Enum):
    """What an option has to do with the content that its command makes."""

    RUN = enum.auto()  # nothing: the option says where the content goes, or how the job runs
    SHAPING = enum.auto()  # another value may give other content
    FIXED = enum.auto()  # shaping, and also the same for all of a dataset's rows, so that an append must repeat it
    RESOLVED = enum.auto()  # the job compares what the value stands for, such as a tokenizer's hash, and not the value


@dataclass(frozen=True)
class Flag:
    """The part of an option's declaration that its type cannot say. A field without one has no flag, and is shaping."""

    group: str  # the heading that `--help` lists the flag under
    help: str
    metavar: str | None = None  # if it ends in "...", several values may follow one flag
    role: Role = Role.SHAPING
    parse: Callable[[str], object] | None = None  # turns the command line's text into the value, or raises ValueError


def argument(metavar: str, parse: Callable[[str], object] | None = None) -> Flag:
    """Declare a positional argument, which names a command's input."""
    return Flag("", "", metavar, Role.RESOLVED, parse)


@dataclass(frozen=True)
class Option:
    """One field of an options class, with its annotation taken apart."""

    name: str
    type: Any  # without the `Flag`
    default: Any  # `MISSING` for a required option
    is_positional: bool
    flag: Flag | None

    @classmethod
    def of(cls, field: dataclasses.Field[Any]) -> "Option":
        type_, flag = get_args(field.type) if get_origin(field.type) is Annotated else (field.type, None)
        return cls(field.name, type_, field.default, not field.kw_only, flag)

    @property
    def flag_name(self) -> str:
        return "--" + self.name.rstrip("_").replace("_", "-")

    @property
    def role(self) -> Role:
        return self.flag.role if self.flag else Role.SHAPING

    @functools.cached_property
    def alternatives(self) -> tuple[Any, ...]:
        """The members of a union type, or the only type."""
        return get_args(self.type) if get_origin(self.type) in (Union, types.UnionType) else (self.type,)

    @functools.cached_property
    def choices(self) -> list[str]:
        return [choice for each in self.alternatives if get_origin(each) is Literal for choice in get_args(each)]

    @functools.cached_property
    def takes_several(self) -> bool:
        """Whether the option takes a list of values. A sequence of integers is one value: a colour."""
        return any(get_origin(each) is Sequence and get_args(each) != (int,) for each in self.alternatives)

    def check(self, value: object) -> None:
        if value is None and self.type in (int, float, str):
            require(False, f"{self.name} cannot be None. Leave it out for its default.")
        if self.choices and not (value is None and types.NoneType in self.alternatives):
            for each in as_list(value) if self.takes_several else [value]:
                require(each in self.choices, f"{self.flag_name} is one of {listing(self.choices)}, not {each!r}.")

    def as_json(self, value: object) -> Any:
        """The value in one canonical form, so that 0 and 0.0, or "a" and ["a"], make the same command."""
        if self.takes_several:
            value = as_list(value)
        elif self.type in (bool, float):
            value = self.type(value)
        return json.loads(json.dumps(value, default=os.fspath))


@dataclass(frozen=True)
class Options:
    """The base of every options class. A subclass that checks more in `__post_init__` calls this one's first."""

    def __post_init__(self) -> None:
        for option in self.declared():
            option.check(getattr(self, option.name))

    @classmethod
    @functools.cache
    def declared(cls) -> list[Option]:
        return [Option.of(field) for field in dataclasses.fields(cls)]

    @classmethod
    def of(cls, other: "Options", **more: Any) -> Self:
        """An instance with the values of the options that both classes have, and with `more`."""
        names = {option.name for option in cls.declared()}
        return cls(**{name: value for name, value in vars(other).items() if name in names} | more)

    def shaping(self, roles: Sequence[Role] = (Role.SHAPING, Role.FIXED)) -> dict[str, Any]:
        """The options that shape the content, as JSON values by name. A job adds what it has resolved to these."""
        return {each.name: each.as_json(getattr(self, each.name)) for each in self.declared() if each.role in roles}

    @classmethod
    def shaping_defaults(cls) -> dict[str, Any]:
        """The defaults of those options, in the form that `shaping` gives."""
        shaping = (each for each in cls.declared() if each.role in (Role.SHAPING, Role.FIXED))
        return {each.name: each.as_json(each.default) for each in shaping if each.default is not MISSING}


def is_hub_object(value: object) -> bool:
    """Whether the value is an object of Hugging Face's `datasets`, which is too slow to import for the question."""
    return type(value).__module__.startswith("datasets.")


def as_list(given: Any) -> list[Any]:
    """The values of an option that takes either one value or several."""
    return [given] if isinstance(given, str | os.PathLike) or is_hub_object(given) else list(given)
