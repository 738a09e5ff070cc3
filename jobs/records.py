"""`records`: each row, or what the user's function makes of it, becomes one record."""

import traceback
from dataclasses import dataclass, field
from typing import Any

from shardmill.formats.digest import hash_json
from shardmill.formats.errors import DataError
from shardmill.formats.faults import lacks_a_file, raise_if_machine_fault
from shardmill.formats.records import RECORDS, encode_record, record_columns
from shardmill.formats.table import Schema
from shardmill.formats.waiting import lasting_failure, pulse
from shardmill.jobs.frame.request import USER_CODE
from shardmill.jobs.inputs.named import NamedInputs
from shardmill.jobs.inputs.rows import Reading, Rejected, Row, bad_row
from shardmill.jobs.options import MapFunction, RecordsOptions
from shardmill.jobs.rows.job import Prepared, RowJob, SplitAndLimits
from shardmill.jobs.rows.recipe import Encoded, Parsed, parse_each
from shardmill.jobs.user_code import UserFunction

REVISION = 2


@dataclass
class RecordRecipe:
    function: UserFunction | None
    schema: Schema = field(default_factory=lambda: RECORDS)

    def parse(self, rows: list[Row]) -> Parsed:
        # A row may hold what a record cannot, which the function converts, so its repr is hashed.
        return parse_each(rows, lambda row: (row, repr(row).encode()))

    def encode(self, parsed: Parsed) -> Encoded:
        results = [self._encode_row(row) for row in parsed.items]
        rejected = {number: result for number, result in enumerate(results) if isinstance(result, Rejected)}
        return Encoded(record_columns([(b"", 0) if isinstance(r, Rejected) else r for r in results]), rejected)

    def _encode_row(self, row: dict[str, Any]) -> tuple[bytes, int] | Rejected:
        pulse.beat()
        try:
            record = self.function(row) if self.function else row
        except Exception as error:
            return _blame(error, row)
        try:
            return Rejected("filtered") if record is None else encode_record(record)
        except DataError as error:
            return bad_row(str(error))


def _blame(error: Exception, row: dict[str, Any]) -> Rejected:
    """The row, unless the function failed for a reason that any row could have met."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    where = f"at {frame.filename}, line {frame.lineno}"
    error.add_note(f"in {USER_CODE} {where}")
    raise_if_machine_fault(error)
    if lacks_a_file(error, row):
        raise lasting_failure("The job", error) from error
    return bad_row(f"{USER_CODE} raised {error!r} {where}")


def records_job(options: RecordsOptions, function: MapFunction | None) -> RowJob:
    """`function` is the one that `options.map` is or names."""
    return RowJob(
        title="records",
        kind="records",
        inputs=NamedInputs.of(options),
        reading=Reading.of(options),
        taking=SplitAndLimits(val_ratio=0, max_samples=options.max_samples),
        prepare=lambda _first_rows: _prepare(function),
    )


def _prepare(function: MapFunction | None) -> Prepared:
    shipped = UserFunction(function) if function else None
    identity = shipped.identity if shipped else hash_json("None")
    return Prepared(
        recipe=RecordRecipe(shipped),
        content_options={},
        run_identity=identity,
        run_options={"map": identity},
        revision=REVISION,
        runs_user_code=shipped is not None,
    )
