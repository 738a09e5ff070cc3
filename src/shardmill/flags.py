"""The flags that several commands share, and help that lists flags in groups and ends with an example."""

import itertools
from collections.abc import Callable
from typing import Any, get_args

import click

from shardmill.jobs.options import EngineChoice, InputFormat, RowOptions, TokenizerOptions

Decorator = Callable[[Any], Any]
_ESCAPES = {"\\n": "\n", "\\r": "\r", "\\t": "\t", "\\f": "\f", "\\0": "\0"}
_OWN_GROUP = "Options"


class _Option(click.Option):
    group = _OWN_GROUP

    def __init__(self, *arguments: Any, takes_many: bool = False, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.takes_many = takes_many


class Command(click.Command):
    def __init__(self, *arguments: Any, example: str, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.example = example

    @property
    def _options(self) -> list[_Option]:
        return [parameter for parameter in self.params if isinstance(parameter, _Option)]

    def parse_args(self, context: click.Context, words: list[str]) -> list[str]:
        """Lets `--against a b` mean `--against a --against b`, since that is what a shell makes of a pattern."""
        taking_many = {name for each in self._options if each.takes_many for name in each.opts}
        spelled: list[str] = []
        for word in words:
            if len(spelled) > 1 and spelled[-2] in taking_many and not word.startswith("-"):
                spelled.append(spelled[-2])
            spelled.append(word)
        return super().parse_args(context, spelled)

    def format_options(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        for title, members in itertools.groupby(self._options, key=lambda option: option.group):
            with formatter.section(title):
                formatter.write_dl([record for option in members if (record := option.get_help_record(context))])

    def format_epilog(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Example"):
            formatter.write(f"  shardmill {self.name} {self.example}\n")  # unwrapped, so that it can be copied


def option(*names: str, **settings: Any) -> Decorator:
    """A default is shown, unless it means that the option is off."""
    settings.setdefault("show_default", bool(settings.get("default")))
    return click.option(*names, cls=_Option, **settings)


def flag(name: str, description: str) -> Decorator:
    return option(name, is_flag=True, help=description)


def files(*names: str, description: str, required: bool = True) -> Decorator:
    return option(*names, multiple=True, takes_many=True, required=required, metavar="FILE...", help=description)


def choice(name: str, values: Any, description: str, **settings: Any) -> Decorator:
    """`values` is a `Literal`."""
    return option(name, type=click.Choice(get_args(values)), help=description, **settings)


def group(title: str, *options: Decorator) -> Decorator:
    def apply(function: Any) -> Any:
        for decorator in reversed(options):
            decorator(function).__click_params__[-1].group = title
        return function

    return apply


def mark_name(default: str) -> Decorator:
    return option("--name", default=default, metavar="NAME", help="What to call the attribute that holds the marks.")


def _unescape(_context: object, _option: object, text: str | None) -> str | None:
    if text is None:
        return None
    for spelled, character in _ESCAPES.items():
        text = text.replace(spelled, character)
    return text


out = option("--out", required=True, metavar="DIR", help="Where to write: a folder or a URL.")
append = flag("--append", "Add new inputs to the dataset that is there.")
overwrite = flag("--overwrite", "Replace what is there, once its successor is ready.")
as_json = option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
quiet = flag("--quiet", "Show no progress.")
root = option("--root", metavar="DIR", help="The folder that holds the tars, if they have moved.")
by_folder = flag("--by-folder", "Match each file's keys only with the tars in its own folder, or in the one beside it.")
image_field = option(
    "--image-field",
    metavar="FIELD",
    help="Of several images, take this field, as rgb.png, or the first of a.jpg,a.png.",
)
upright = option(
    "--upright/--no-upright", default=None, help="Whether to apply each image's EXIF orientation.  [default: upright]"
)
bank_name = option("--name", required=True, metavar="NAME", help="What to call the bank.")
remote_code = flag("--trust-remote-code", "Run the code that comes with the tokenizer or model.")
max_samples = option(
    "--max-samples", default=RowOptions.max_samples, metavar="N", help="Stop after N rows have been stored."
)
shuffle = option("--shuffle", type=int, metavar="SEED", help="Permute the exported documents.")
context_length = option("--context-length", type=int, metavar="N", help="The model's context, for int32 and steps.")
validation = (
    option("--val-ratio", default=TokenizerOptions.val_ratio, help="The share of rows to hold out for validation."),
    option("--seed", default=TokenizerOptions.seed, help="Decides which rows are held out."),
    option("--split-by", metavar="FIELD", help="Keep the rows that share this field's value in one split."),
)
run = (
    option("--address", metavar="RAY", help="Join this Ray cluster.  [default: a private local Ray]"),
    option("--workers", type=int, metavar="N", help="Run N units at once; 0 uses no Ray.  [default: every core]"),
    flag("--skip-errors", "Go on past bad rows and files, and list each in the dataset."),
    flag("--dry-run", "Print the plan and an estimate, and write nothing."),
    quiet,
    as_json,
)

running = group("Running", *run)
tokenizer = group(
    "Tokenizer",
    option("--tokenizer", required=True, metavar="NAME", help="The tokenizer's Hub name or folder."),
    option(
        "--bos/--no-bos",
        default=None,
        help="Put BOS before each document or text prompt.  [default: where the tokenizer adds it, unless --no-eos]",
    ),
    option("--eos-token", metavar="TOKEN", help="Use this token as EOS."),
    flag("--special-as-tokens", "Make a special token's text within a row that token, as formatted data needs."),
    flag("--special-as-text", "Keep such text as text, which is the default, even if most rows hold some."),
    option(
        "--tokenizer-as-saved/--no-tokenizer-as-saved",
        default=None,
        help="Run the model's tokenizer.json as written, or as AutoTokenizer rebuilds it.  [default: as saved]",
    ),
    choice("--engine", EngineChoice, "With reference, the fast engine is never used.", default=TokenizerOptions.engine),
    remote_code,
)
keep = option(
    "--keep", multiple=True, metavar="[NAME=]FIELD", help="Store this field as an attribute. Repeat it for more."
)
where = option("--where", metavar="SQL", help="Take only the rows for which this condition on their fields holds.")
choosing = group(
    "Choosing rows and fields",
    keep,
    where,
    option("--map", metavar="MODULE:FUNCTION", help="Turns a row into another, or into None to drop it."),
)
of_files = (
    choice("--input-format", InputFormat, "Read every file in this format, whatever its name."),
    option("--encoding", default=RowOptions.encoding, metavar="NAME", help="The encoding of JSON, CSV and text files."),
    option("--separator", callback=_unescape, help="Cut text files into documents here, as at '\\n\\n'."),
    option("--delimiter", callback=_unescape, help="The character between a CSV file's cells."),
    option("--quoting/--no-quoting", default=None, help="Whether quotes in CSV and TSV files enclose cells."),
    option("--skip-lines", default=RowOptions.skip_lines, metavar="N", help="Skip N lines above a CSV file's header."),
    option(
        "--header/--no-header",
        default=RowOptions.header,
        help="Whether a CSV file's first line names its columns. Without one they are column0, column1 and so on.",
    ),
    option("--rows-field", metavar="F", help='The list of rows in a JSON file, as data in {"data": [...]}.'),
    option(
        "--as-written",
        is_flag=True,
        help="Keep the spaces after a CSV file's delimiters, and take no fields from folders such as lang=en.",
    ),
)
reading = group(
    "Reading the inputs",
    option("--dataset", metavar="NAME", help="Read a Hugging Face dataset, by its Hub name or its folder."),
    option("--subset", metavar="NAME", help="Read this subset of the dataset."),
    option("--split", metavar="NAME", help="Read this split of the dataset.  [default: train]"),
    *of_files,
)
