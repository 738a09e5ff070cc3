"""The options of the commands that inspect, check, copy and tidy a dataset, and of `run` and `submit`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any

from shardmill.base.errors import require
from shardmill.jobs.options.common import (
    DIR,
    OUTPUT,
    OVERWRITE,
    QUIET,
    ROOT,
    RUNNING,
)
from shardmill.jobs.options.declaration import Flag, Options, argument
from shardmill.storage.location import Location


def _row_or_range(text: str) -> int | slice:
    try:
        return slice(*(int(end) if end else None for end in text.split(":"))) if text.count(":") == 1 else int(text)
    except ValueError:
        raise ValueError(f"{text!r} is neither a number nor a range such as 10:20.") from None


@dataclass(frozen=True)
class InfoOptions(Options):
    """Describe a dataset, or how far an unfinished one is."""

    EXAMPLE = "tokens --html report.html"
    path: Annotated[Location, DIR]
    _: KW_ONLY
    html: Annotated[Location | None, Flag(OUTPUT, "Also write a self-contained page.", "FILE")] = None
    losses: Annotated[bool, Flag(OUTPUT, "List every row that --skip-errors passed.")] = False
    split: Annotated[str | None, Flag(OUTPUT, "Describe only this selection or split.", "NAME")] = None
    recipe: Annotated[bool, Flag(OUTPUT, "Print only a recipe that makes the dataset and its attachments.")] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        asks_for_more = self.html is not None or self.losses or self.split is not None
        require(not (self.recipe and asks_for_more), "--recipe takes none of --html, --losses and --split.")


@dataclass(frozen=True)
class ShowOptions(Options):
    """Print a row, or the rows from START up to STOP."""

    EXAMPLE = "chats 10:20"
    path: Annotated[Location, DIR]
    number: Annotated[int | range | slice | None, argument("[NUMBER | START:STOP]", _row_or_range)] = None
    _: KW_ONLY
    token: Annotated[int | None, Flag("Rows", "Show the row with this token of the split's stream.", "OFFSET")] = None
    key: Annotated[str | None, Flag("Rows", "Show the tar sample with this key.")] = None
    split: Annotated[str | None, Flag("Rows", "Look in this split or selection.  [default: train]", "NAME")] = None
    save: Annotated[Location | None, Flag(OUTPUT, "Also write the tar sample's image, as it is stored.", "FILE")] = None
    root: Annotated[Location | None, ROOT] = None
    colour: bool = False  # the command line sets it for a terminal


@dataclass(frozen=True)
class VerifyOptions(Options):
    """Check every hash, size, boundary and id."""

    EXAMPLE = "tokens"
    path: Annotated[Location, DIR]
    _: KW_ONLY
    address: Annotated[str | None, Flag(RUNNING, "Use this Ray cluster.  [default: threads here]", "RAY")] = None
    workers: Annotated[int | None, Flag(RUNNING, "Check N shards at once.", "N")] = None
    root: Annotated[Location | None, ROOT] = None
    quiet: Annotated[bool, QUIET] = False


@dataclass(frozen=True)
class ChecksumOptions(Options):
    """Add checksums to a dataset from an earlier release. Nothing is copied."""

    EXAMPLE = "tokens"
    path: Annotated[Location, DIR]
    _: KW_ONLY
    address: Annotated[str | None, Flag(RUNNING, "Join this Ray cluster.  [default: a private Ray]", "RAY")] = None
    workers: Annotated[int | None, Flag(RUNNING, "Run N units at once; 0 uses no Ray.", "N")] = None
    quiet: Annotated[bool, QUIET] = False


@dataclass(frozen=True)
class PullOptions(Options):
    """Make a verified local copy of a dataset."""

    EXAMPLE = "s3://bucket/tokens tokens"
    url: Annotated[Location, argument("URL")]
    out: Annotated[Location, DIR]
    _: KW_ONLY
    overwrite: Annotated[bool, OVERWRITE] = False
    quiet: Annotated[bool, QUIET] = False


@dataclass(frozen=True)
class PruneOptions(Options):
    """Drop banks, attributes or selections by name. With no name, delete superseded files and unfinished work."""

    EXAMPLE = "index teacher"
    path: Annotated[Location, DIR]
    names: Annotated[str | Sequence[str], argument("[NAME]...")] = ()
    _: KW_ONLY
    quiet: Annotated[bool, QUIET] = False


@dataclass(frozen=True)
class RunOptions(Options):
    """Run the steps of a recipe on one Ray, as far as they are not done."""

    EXAMPLE = "recipe.yaml --set crawl=s3://bucket/crawl --set out=web"
    recipe: Annotated[Location, argument("RECIPE.yaml")]
    _: KW_ONLY
    set: Annotated[
        Mapping[str, Any] | Sequence[str], Flag("Recipe", "Give a variable a value. Repeat it for more.", "NAME=VALUE")
    ] = ()
    text: Annotated[str | None, Flag("Recipe", "Take this as the file's content, as `submit` does.", "YAML")] = None
    overwrite: Annotated[bool, Flag(OUTPUT, "Redo the steps that were edited, and what depends on them.")] = False
    address: Annotated[str | None, Flag(RUNNING, "Join this Ray cluster.  [default: a private Ray]", "RAY")] = None
    workers: Annotated[int | None, Flag(RUNNING, "Run N units at once; 0 uses no Ray.", "N")] = None
    dry_run: Annotated[bool, Flag(RUNNING, "Say which steps are done and which would run, and write nothing.")] = False
    quiet: Annotated[bool, QUIET] = False
    before_the_work: Callable[..., None] | None = None  # is given the words of each step that may have some


@dataclass(frozen=True)
class SubmitOptions(Options):
    """Run a job on a cluster, through the Ray Jobs API."""

    EXAMPLE = "--address http://head:8265 -- index s3://bucket/tars --out s3://bucket/index"
    arguments: Annotated[Sequence[str], argument("-- JOB ...")]
    _: KW_ONLY
    address: Annotated[str, Flag(RUNNING, "The Jobs server, as http://HOST:8265.", "URL")]
    runtime_env: Annotated[Location | None, Flag(RUNNING, "Ray's runtime_env, as YAML or JSON.", "FILE")] = None
    wait: Annotated[bool, Flag(RUNNING, "Follow the log, or print the job's id and return.")] = True
