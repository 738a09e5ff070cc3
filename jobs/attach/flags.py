"""Attributes that say yes or no of every row, such as `duplicate` and `contaminated`."""

import numpy as np

from shardmill.base.arrays import Array
from shardmill.base.errors import DataError
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.attachments import VALUE_COLUMNS, Attribute
from shardmill.formats.rows.evidence import faulty_marks, matches_of
from shardmill.formats.table import Shard, write_shards
from shardmill.jobs.frame.build import Build
from shardmill.storage.folder import Folder


def write_flags(folder: Folder, flags: Array) -> list[Shard]:
    """Booleans with no null among them."""
    return write_shards(folder, VALUE_COLUMNS["boolean"], {"value": flags, "known": np.ones(len(flags), bool)})


def refuse_faulty_marks(build: Build, dataset: Dataset, name: str) -> None:
    """Such marks are neither up to date nor fit to be extended, and to mend them changes the old rows."""
    if not build.mode.overwrite and (fault := faulty_marks(dataset, name)):
        raise DataError(fault)


def count_marked(attribute: Attribute) -> dict[str, int]:
    """By split, for an attribute whose evidence has a match for each marked row."""
    return {split: attribute.evidence[matches_of(split)].rows for split in attribute.splits}


def describe_marked(attribute: Attribute) -> str:
    """As in `12 of 900 train and 1 of 100 val`."""
    marked = count_marked(attribute)
    return " and ".join(f"{marked[split]:,} of {table.rows:,} {split}" for split, table in attribute.splits.items())
