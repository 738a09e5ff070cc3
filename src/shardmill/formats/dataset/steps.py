"""The commands that a dataset and its attachments come from, as its manifest records them.

The record is no log. It holds what it takes to make today's content again: a command goes when all that it made has
been replaced or pruned, and one that has extended its result after each append stands once. `info --recipe` prints
it, and `run` compares a recipe with it.
"""

from typing import Any

import msgspec

from shardmill.formats.table import Count

FROM_PYTHON = "from Python"  # the only key of an option's value that no command line can give. It holds a description
TEMPLATE_DATE = "the template's date"  # among what `sft` has resolved


class Step(msgspec.Struct, kw_only=True, omit_defaults=True):
    """One command. It has either made rows, or made the attachments in `makes`."""

    command: str
    options: dict[str, Any]  # those that differ from their defaults, with absolute paths. This dataset's own is null
    # The runs that the content depends on: for each, the rows that each of the command's datasets had after it.
    runs: list[list[Count]]
    makes: list[str] = []
    reads: dict[str, str] = {}  # the attributes and selections that it has read, each with its `content` then
    sources: Count = 0  # of a command that made rows: how many input files the dataset had after it
    resolved: dict[str, Any] = {}  # likewise: hashes of the code and the files that its options name, and its date
    reads_files: bool = False  # likewise: whether naming those input files one by one gives the same rows

    @property
    def makes_rows(self) -> bool:
        return not self.makes
