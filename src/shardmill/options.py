"""The keyword arguments that several functions share. Each is the command's flag, with underscores."""

import os
from collections.abc import Sequence
from typing import Any, Literal, TypedDict

Location = str | os.PathLike[str]
Inputs = Location | Sequence[Location] | Any  # or a `datasets.Dataset`


class JobOptions(TypedDict, total=False):
    address: str | None  # a Ray cluster to join; by default a running Ray is used, or a private one started
    workers: int | None  # 0 runs in this process
    overwrite: bool
    skip_errors: bool
    dry_run: bool
    quiet: bool  # no progress on standard error


class RowOptions(JobOptions, total=False):
    """For `tokenize`, `sft` and `records`."""

    append: bool
    max_samples: int
    dataset: str | None
    subset: str | None
    split: str | None
    input_format: Literal["json", "parquet", "arrow", "csv", "tsv", "text"] | None
    encoding: str
    separator: str | None
    delimiter: str | None
    quoting: bool | None
    skip_lines: int
    rows_field: str | None


class ExportSettings(JobOptions, total=False):
    shuffle: int | None
    context_length: int | None
    vocab_size: int | None
    shard_tokens: int
    name: str | None
