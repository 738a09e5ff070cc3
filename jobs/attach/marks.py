"""Marks: the boolean attributes of `dedup` and `decontaminate`, which store a match for each row that is true."""

from shardmill.base.errors import DataError
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.attachments import Attribute
from shardmill.formats.rows.evidence import faulty_marks, matches_of
from shardmill.jobs.frame.build import Build


def refuse_faulty_marks(build: Build, dataset: Dataset, name: str) -> None:
    """Raise for marks of version 2. They must not be extended, and to correct them changes the old rows."""
    if not build.options.overwrite and (fault := faulty_marks(dataset, name)):
        raise DataError(fault)


def count_marked(attribute: Attribute) -> dict[str, int]:
    """The number of marked rows in each split."""
    return {split: attribute.evidence[matches_of(split)].rows for split in attribute.splits}


def describe_marked(attribute: Attribute) -> str:
    """How many rows are marked, as in `12 of 900 train and 1 of 100 val`."""
    marked = count_marked(attribute)
    return " and ".join(f"{marked[split]:,} of {table.rows:,} {split}" for split, table in attribute.splits.items())
