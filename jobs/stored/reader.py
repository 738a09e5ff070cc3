"""Opening the reader of stored rows that fits a dataset's kind."""

from shardmill.formats.dataset import Dataset
from shardmill.jobs.stored.records import RecordReader
from shardmill.jobs.stored.rows import RowReader, Rows
from shardmill.jobs.stored.samples import SampleReader


def open_reader(dataset: Dataset, split: str) -> RowReader[Rows]:
    """A reader of a split or a selection, whose batches are `TokenRows`, `RecordRows` or `SampleRows`."""
    if dataset.manifest.traits.has_ids:
        from shardmill.jobs.stored.tokens import TokenReader  # it imports numba

        return TokenReader(dataset, split)
    return SampleReader(dataset, split) if dataset.manifest.traits.is_index else RecordReader(dataset, split)
