"""`records`: each row, or what the user's function makes of it, becomes one record."""

from dataclasses import dataclass, field
from typing import Any

from shardmill.base.errors import DataError
from shardmill.formats.rows.records import RECORDS, encode_record, record_columns
from shardmill.formats.table import Schema
from shardmill.jobs.functions.user_code import UserFunction
from shardmill.jobs.inputs.rows import Rejected, Row, bad_row
from shardmill.jobs.options import RecordsOptions
from shardmill.jobs.rows.filters import call_on_row
from shardmill.jobs.rows.job import Planning, Prepared, RowJob
from shardmill.jobs.rows.recipe import Encoded, Parsed, parse_each

REVISION = 2


@dataclass
class RecordRecipe:
    """Encodes each row as a record, after the user's function if there is one.

    The function is called in `encode`, so that an append can recognise a source without running it.
    """

    function: UserFunction | None
    schema: Schema = field(default_factory=lambda: RECORDS)

    def parse(self, rows: list[Row]) -> Parsed:
        # A row may hold what a record cannot, which the function converts, so its repr is hashed.
        return parse_each(rows, lambda row: (row, repr(row).encode()))

    def encode(self, parsed: Parsed) -> Encoded:
        records = [call_on_row(self.function, row) for row in parsed.items] if self.function else parsed.items
        results = list(map(_encode, records))
        rejected = {number: result for number, result in enumerate(results) if isinstance(result, Rejected)}
        columns = record_columns([(b"", 0) if isinstance(result, Rejected) else result for result in results])
        return Encoded(columns, rejected, mapped=records if self.function else None)


def _encode(record: Any) -> tuple[bytes, int] | Rejected:
    try:
        return record if isinstance(record, Rejected) else encode_record(record)
    except DataError as error:
        return bad_row(str(error))


def records_job(options: RecordsOptions) -> RowJob:
    return RowJob(options, "records", "records", _prepare, recipe_maps=True)


def _prepare(planning: Planning) -> Prepared:
    return Prepared(RecordRecipe(planning.function), revision=REVISION)
