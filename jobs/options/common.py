"""The flags and options that many commands have."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, Any, Literal

from shardmill.base.errors import require
from shardmill.jobs.options.declaration import Flag, Options, Role, argument
from shardmill.storage.location import Location

Inputs = Location | Sequence[Location] | Any  # or a `datasets.Dataset`
MapFunction = Callable[[dict[str, Any]], dict[str, Any] | None]
Precision = Literal["auto", "float32", "float16", "bfloat16"]

RUN, FIXED, RESOLVED = Role.RUN, Role.FIXED, Role.RESOLVED
# `--help` lists these groups in this order, after a command's own.
SHARED_GROUPS = ("Choosing rows and fields", "Tokenizer", "Output", "Reading the inputs", "Running")
CHOOSING, TOKENIZER, OUTPUT, READING, RUNNING = SHARED_GROUPS

_MAGNITUDES = {"k": "e3", "m": "e6", "b": "e9", "t": "e12"}


def large_count(text: str | int) -> int:
    """A whole number from the command line, which may be written as 2500000, 2.5e6 or 2.5M."""
    digits = str(text).lower()
    with contextlib.suppress(ArithmeticError, ValueError):
        number = Decimal(digits[:-1] + _MAGNITUDES[digits[-1]] if digits[-1:] in _MAGNITUDES else digits)
        if abs(number) < 2**63 and number == int(number):
            return int(number)
    raise ValueError(f"{text!r} is no whole number below 2**63, such as 2500000, 2.5M or 10B.")


# The flags that several unrelated commands have.
DIR, DIRS = argument("DIR"), argument("DIR...")
OUT = Flag(OUTPUT, "Where to write: a folder or a URL.", "DIR", RUN)
OVERWRITE = Flag(OUTPUT, "Replace what is there, once its successor is ready.", role=RUN)
QUIET = Flag(RUNNING, "Show no progress.", role=RUN)
ROOT = Flag(RUNNING, "The folder that holds the tars, if they have moved.", "DIR", RUN)
KEEP = Flag(CHOOSING, "Store this field as an attribute. Repeat it for more.", "[NAME=]FIELD")
REMOTE_CODE = Flag(RUNNING, "Run the code that comes with the tokenizer or model.", role=RESOLVED)
BY_FOLDER = Flag(READING, "Match each file's keys only with the tars in its own folder, or in the one beside it.")
BANK_NAME = Flag(OUTPUT, "What to call the bank.", "NAME", RUN)
MARK_NAME = Flag(OUTPUT, "What to call the attribute that holds the marks.", "NAME", RUN)
IMAGE_FIELD = Flag("Images", "Of several images, take this field, as rgb.png, or the first of a.jpg,a.png.", "FIELD")
UPRIGHT = Flag("Images", "Whether to apply each image's EXIF orientation.  [default: upright]")


@dataclass(frozen=True, kw_only=True)
class JobOptions(Options):
    """The options of every job. Without `address`, a job uses the program's own Ray, or starts a private one."""

    address: Annotated[
        str | None, Flag(RUNNING, "Join this Ray cluster.  [default: a private local Ray]", "RAY", RUN)
    ] = None
    workers: Annotated[
        int | None, Flag(RUNNING, "Run N units at once; 0 uses no Ray.  [default: every core]", "N", RUN)
    ] = None
    overwrite: Annotated[bool, OVERWRITE] = False
    skip_errors: Annotated[
        bool, Flag(RUNNING, "Go on past bad rows and files, and list each. bank and import never do.", role=RUN)
    ] = False
    dry_run: Annotated[bool, Flag(RUNNING, "Print the plan and an estimate, and write nothing.", role=RUN)] = False
    quiet: Annotated[bool, QUIET] = False
    append = False  # an option only of the jobs that can append


@dataclass(frozen=True, kw_only=True)
class AppendableOptions(JobOptions):
    """The options of a job that makes a dataset, or adds to one."""

    out: Annotated[Location, OUT]
    append: Annotated[bool, Flag(OUTPUT, "Add new inputs to the dataset that is there.", role=RUN)] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require(not (self.append and self.overwrite), "--append and --overwrite exclude each other.")
