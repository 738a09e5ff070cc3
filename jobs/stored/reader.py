"""Opening the reader of stored rows that fits a dataset's kind, and the simplest of them, which reads records."""

from itertools import pairwise
from typing import Any

from shardmill.formats.dataset import Dataset
from shardmill.formats.rows.records import decode_record
from shardmill.jobs.stored.rows import RowReader, Rows
from shardmill.jobs.stored.samples import SampleReader


class RecordRows(Rows):
    """A batch of records."""

    @property
    def records(self) -> list[Any]:
        first = int(self.offsets[0])
        data = self.reader.content.values.fetch(first, int(self.offsets[-1]))
        return [decode_record(data[low:high].data) for low, high in pairwise((self.offsets - first).tolist())]


class RecordReader(RowReader[RecordRows]):
    """Reads a split or a selection of a record store."""

    rows_type = RecordRows


def open_reader(dataset: Dataset, split: str) -> RowReader[Rows]:
    """A reader of a split or a selection, whose batches are `TokenRows`, `RecordRows` or `SampleRows`."""
    if dataset.manifest.traits.has_ids:
        from shardmill.jobs.stored.tokens import TokenReader  # it imports numba

        return TokenReader(dataset, split)
    return SampleReader(dataset, split) if dataset.manifest.traits.is_index else RecordReader(dataset, split)
