"""Reading the records of a record store in a job."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from shardmill.formats.rows.records import decode_record
from shardmill.jobs.stored.rows import RowReader, Rows


@dataclass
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
