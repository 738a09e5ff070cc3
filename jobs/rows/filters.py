"""What happens to an input row before its job sees it: `--where`, and then `--map`."""

import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from shardmill.base.arrays import Array
from shardmill.base.faults import lacks_a_file, raise_if_machine_fault
from shardmill.base.heartbeat import heartbeat
from shardmill.base.retries import permanent_failure
from shardmill.formats.table import Schema
from shardmill.jobs.frame.build import UserCodeMachineError
from shardmill.jobs.functions.user_code import USER_CODE, UserFunction
from shardmill.jobs.inputs.rows import Cells, Reading, Rejected, Row, bad_row
from shardmill.jobs.options import RowOptions, TokenizerOptions
from shardmill.jobs.rows.kept import kept_as_text, parse_keep
from shardmill.jobs.rows.recipe import Encoded, Parsed, Recipe
from shardmill.jobs.rows.splitting import group_named_by
from shardmill.jobs.rows.values import as_plain, parse_cell, type_of, values_after_map, values_of
from shardmill.jobs.sql.condition import FALSE, NULL, Condition
from shardmill.jobs.sql.expression import CannotEvaluate

FILTERED = Rejected("filtered")


@dataclass(frozen=True, kw_only=True)
class RowChoices:
    """Which rows and fields a job takes: --where, --map, --keep and --split-by, parsed."""

    keep: dict[str, str] = field(default_factory=dict)  # each attribute's field
    as_text: list[str] = field(default_factory=list)  # the attributes that are text whatever their values
    where: Condition | None = None
    function: UserFunction | None = None
    split_by: str | None = None
    split_before_map: str | None = None  # the field whose text, before --map, decides a row's split
    required: dict[str, str] = field(default_factory=dict)  # other fields that some row must have, each with its flag

    @classmethod
    def of(cls, options: RowOptions) -> "RowChoices":
        """The choices of these options, without the function of --map, which `RowJob` imports."""
        return cls(
            keep=parse_keep(options.keep),
            as_text=kept_as_text(options.keep),
            where=None if options.where is None else Condition(options.where),
            split_by=options.split_by if isinstance(options, TokenizerOptions) else None,
        )

    @property
    def fields(self) -> dict[str, str]:
        """The fields that the options name, each with its flag."""
        in_where = {".".join(path): "--where" for path in self.where.paths} if self.where else {}
        of_groups = {self.split_by: "--split-by"} if self.split_by else {}
        return self.required | in_where | of_groups | dict.fromkeys(self.keep.values(), "--keep")

    @property
    def keep_identity(self) -> dict[str, str]:
        """Each kept attribute's field, in one canonical form."""
        return {name: f"{path}:text" if name in self.as_text else path for name, path in self.keep.items()}

    def widen(self, reading: Reading) -> Reading:
        """The reading, with the further columns of a table that these choices need."""
        if self.function:
            return replace(reading, fields=None, other_fields=(), stream_text=False)
        streams = reading.stream_text and not self.where
        return replace(reading, other_fields=(*reading.other_fields, *self.fields), stream_text=streams)

    def apply(self, rows: list[Row]) -> list[Row]:
        if self.where:
            rows = _where(self.where, rows)
        if function := self.function:
            rows = [row if isinstance(row, Rejected) else _as_row(call_on_row(function, row)) for row in rows]
        return rows

    def around(self, recipe: Recipe) -> Recipe:
        """A recipe that applies these choices to the rows before the given one sees them."""
        return _FilteredRecipe(self, recipe) if self.where or self.function or self.split_by else recipe


@dataclass
class _FilteredRecipe:
    choices: RowChoices
    recipe: Recipe

    @property
    def schema(self) -> Schema:
        return self.recipe.schema

    def parse(self, rows: list[Row]) -> Parsed:
        passed = list(self.choices.apply(rows))
        groups = self._groups(self.choices.split_by, rows, passed) if self.choices.split_by else {}
        for number, group in groups.items():
            if isinstance(group, Rejected):
                passed[number] = group
        parsed = self.recipe.parse(passed)
        taken = [number for number in range(len(rows)) if number not in parsed.rejected]
        if self.choices.function:
            parsed.mapped = [passed[number] for number in taken]
        if self.choices.split_by:
            parsed.groups = [group for number in taken if isinstance(group := groups[number], bytes)]
        elif field := self.choices.split_before_map:
            texts = values_after_map([rows[number] for number in taken], None, field)  # type: ignore[misc]
            pairs = zip(texts, parsed.items, strict=True)
            parsed.groups = [(old if isinstance(old, str) else new).encode(errors="replace") for old, new in pairs]
        return parsed

    def _groups(self, field: str, rows: list[Any], passed: list[Any]) -> dict[int, bytes | Rejected]:
        """The group of each row that has passed, by the row's number."""
        numbers = [number for number, row in enumerate(passed) if not isinstance(row, Rejected)]
        mapped = [passed[number] for number in numbers] if self.choices.function else None
        values = values_after_map([rows[number] for number in numbers], mapped, field)
        return {number: group_named_by(field, value) for number, value in zip(numbers, values, strict=True)}

    def encode(self, parsed: Parsed) -> Encoded | Iterator[Array]:
        return self.recipe.encode(parsed)


def call_on_row(function: UserFunction, row: dict[str, Any]) -> Any:
    """Call the user's function, and give its result or why the row is rejected."""
    heartbeat.beat()
    try:
        result = function(dict(row))  # a copy, so that a field which it removes can still be kept
    except Exception as error:
        return blame(error, row)
    return FILTERED if result is None else result


def _as_row(result: Any) -> Row:
    if isinstance(result, dict | Rejected):
        return result
    return bad_row(f"{USER_CODE} must give a dict or None, not {type(result).__name__}", in_user_code=True)


def blame(error: Exception, row: dict[str, Any], helper: str = "") -> Rejected:
    """Reject the row, or raise if the function failed for a reason that any row could have met.

    `helper` is a file of ours that the function calls into. The message names the line that called it.
    """
    frame = [each for each in traceback.extract_tb(error.__traceback__) if each.filename != helper][-1]
    where = f"at {frame.filename}, line {frame.lineno}"
    error.add_note(f"in {USER_CODE} {where}")
    vars(error)["ends_job_as"] = UserCodeMachineError  # if it is the machine's fault, and retries do not help
    raise_if_machine_fault(error)
    if lacks_a_file(error, row):
        raise UserCodeMachineError(str(permanent_failure("The job", error))) from error
    return bad_row(f"{USER_CODE} raised {error!r} {where}", in_user_code=True)


def _where(condition: Condition, rows: list[Row]) -> list[Row]:
    """Reject the rows that fail a condition.

    SQL gives a column one type, so a row's answer could depend on its batch. Rows are therefore evaluated in groups
    whose values have the same types.
    """
    numbers = [number for number, row in enumerate(rows) if not isinstance(row, Rejected)]
    sound = [row for row in rows if not isinstance(row, Rejected)]
    columns = [as_plain(values_of(sound, ".".join(path))) for path in condition.paths]
    as_written = values = list(zip(*columns, strict=True)) if columns else [()] * len(sound)
    if columns and sound and isinstance(sound[0], Cells):
        values = list(zip(*_parse_cells(condition, columns), strict=True))

    by_types: dict[tuple[object, ...], list[int]] = {}
    for place, row in enumerate(values):
        by_types.setdefault(tuple(map(type_of, row)), []).append(place)
    passed = list(rows)
    for places in by_types.values():
        verdicts = _verdicts(condition, [values[place] for place in places], [as_written[place] for place in places])
        for place, verdict in zip(places, verdicts, strict=True):
            if verdict is not None:
                passed[numbers[place]] = verdict
    return passed


def _parse_cells(condition: Condition, columns: list[list[Any]]) -> Iterator[list[Any]]:
    """Parse each column's cells, unless the condition uses the column as text: `NA` is Namibia there."""
    texts = condition.paths_used_as_text
    for path, cells in zip(condition.paths, columns, strict=True):
        yield [None if cell == "" else cell for cell in cells] if path in texts else list(map(parse_cell, cells))


def _verdicts(
    condition: Condition, values: list[tuple[Any, ...]], as_written: list[tuple[Any, ...]]
) -> list[Rejected | None]:
    """For each row, None if it passes. A failure is bisected to its rows, whose cells are then tried as text."""
    try:
        return _evaluate(condition, values)
    except CannotEvaluate as error:
        cause = str(error)
    if len(values) > 1:
        half = len(values) // 2
        return [
            *_verdicts(condition, values[:half], as_written[:half]),
            *_verdicts(condition, values[half:], as_written[half:]),
        ]
    if values != as_written:
        return _verdicts(condition, as_written, as_written)
    named = ", ".join(
        f"{'.'.join(path)} is {value!r:.60}" for path, value in zip(condition.paths, values[0], strict=True)
    )
    return [bad_row(f"--where fails where {named or 'it names no field'}: {cause}")]


def _evaluate(condition: Condition, values: list[tuple[Any, ...]]) -> list[Rejected | None]:
    import pyarrow as pa

    try:
        columns = dict(zip(condition.paths, map(pa.array, zip(*values, strict=True)), strict=True))
    except (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError, UnicodeError) as error:
        raise CannotEvaluate(f"SQL has no type for it ({error})") from None
    is_true, is_null = condition.evaluate(columns, len(values))
    false, null = Rejected(FALSE), Rejected(NULL)
    verdicts: list[Rejected | None] = [None] * len(values)
    for place in np.flatnonzero(~is_true).tolist():
        verdicts[place] = null if is_null[place] else false
    return verdicts
