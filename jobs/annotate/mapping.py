"""`annotate --map`: a user's function from a batch of rows to new attributes, both as a dict of lists.

The attributes' names must be claimed before the work, and only the function knows them. So it is first tried on a few
rows, on a worker, since it may load a model. A repeated command finds the names among the stored attributes.

The function is handed every attribute, and the batch notes which of them it reads. The new attributes record those, so
that a later `--overwrite` of one is noticed.
"""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from shardmill.base.errors import DamagedData, DataError, listing
from shardmill.base.heartbeat import heartbeat
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.attachments import Attribute, ValueType
from shardmill.formats.dataset.lineage import is_carried
from shardmill.formats.rows.attributes import BUILT_IN
from shardmill.formats.rows.partial import require_values
from shardmill.formats.table import PLAIN_NAME
from shardmill.jobs.annotate.text_processor import TextProcessor, Texts
from shardmill.jobs.attach.columns import Computation
from shardmill.jobs.attach.processor import Findings, Inferred, Result
from shardmill.jobs.frame.build import Build, NothingToStore, UserCodeDataError
from shardmill.jobs.frame.findings import Finding
from shardmill.jobs.frame.shuffle import RowRange
from shardmill.jobs.functions.user_code import USER_CODE, UserFunction
from shardmill.jobs.options import AnnotateOptions
from shardmill.jobs.rows.filters import blame
from shardmill.jobs.rows.values import as_plain
from shardmill.jobs.stored.rows import RowReader, Rows

_TRIAL_ROWS, _MOST_TRIAL_ROWS = 32, 1 << 14
# The function may be a slow model, so a small dataset must use every worker, and a kill must lose little.
_SMALLEST_UNIT, _LARGEST_UNIT, _FEWEST_UNITS = 1 << 16, 1 << 22, 64
_VECTOR: ValueType = "float32 vector"
_OUTPUTS = "outputs"  # among an attribute's facts: each name that its function gives, and whether that is a vector
_READS, _FAILED, _CALLED = "reads ", "failed", "called"  # findings
_ONE_TYPE = f"Let {USER_CODE} give numbers, booleans, strings or lists of numbers, and None where it has no value."
_ALL_FAILED = f"{USER_CODE} has failed. Run without --skip-errors to see why."

Columns = dict[str, list[Any]]


def map_processor(build: Build, dataset: Dataset, options: AnnotateOptions, function: Callable[..., Any]) -> "_Map":
    name = options.map if isinstance(options.map, str) else getattr(function, "__name__", type(function).__name__)
    processor = _Map(
        texts=Texts.of(dataset, options),
        function=UserFunction(function),
        function_name=name,
        dataset=dataset,
        skip_errors=options.skip_errors,
        overwrites=options.overwrite,
    )
    outputs = processor.stored_outputs() or processor.try_out(build)
    types: dict[str, ValueType | Inferred] = {
        name: _VECTOR if is_vector else Inferred(name, remedy=_ONE_TYPE) for name, is_vector in outputs.items()
    }
    return replace(processor, attributes=types, outputs=outputs)


class _Batch(dict[str, list[Any]]):
    """The dict that the user's function gets. It adds each key that is read to `read`."""

    def __init__(self, columns: Columns, read: set[str], explain_missing: Callable[[str], None]) -> None:
        super().__init__(columns)
        self._read, self._explain_missing = read, explain_missing

    def __getitem__(self, key: str) -> list[Any]:
        self._note(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self._note(key)
        return super().get(key, default)

    def pop(self, key: str, *default: Any) -> Any:
        self._note(key)
        return super().pop(key, *default)

    def __iter__(self) -> Iterator[str]:
        """With this overridden, `dict(batch)` and `**batch` go through `__getitem__`."""
        return super().__iter__()

    def items(self) -> Any:
        self._read.update(self)
        return super().items()

    def values(self) -> Any:
        self._read.update(self)
        return super().values()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (list(self.items()),)

    def _note(self, key: str) -> None:
        if key not in self:
            self._explain_missing(key)
        self._read.add(key)


class _OutOfDate(DataError):
    """The function has asked for an attribute that lacks some of its rows. That is no fault of one row."""


@dataclass(kw_only=True)
class _Map(TextProcessor):
    """Calls the user's function on each batch."""

    command = "annotate --map"

    function: UserFunction
    function_name: str
    dataset: Dataset
    skip_errors: bool
    overwrites: bool
    outputs: dict[str, bool] = field(default_factory=dict)  # whether each is a vector. Empty until they are known

    def options(self) -> dict[str, object]:
        return {"map": self.function.identity}

    def arguments(self) -> str:
        return f" {self.function_name}"

    def reader(self, dataset: Dataset, split: str) -> RowReader[Any]:
        reader = super().reader(dataset, split)
        reader.unit_values = min(max(reader.split.value_count // _FEWEST_UNITS, _SMALLEST_UNIT), _LARGEST_UNIT)
        return reader

    def settings(self) -> object:
        return [self.skip_errors, {name: attribute.content for name, attribute in self._offered.items()}]

    def stored_outputs(self) -> dict[str, bool] | None:
        """What the same function has given before, if an attribute tells."""
        attributes = () if self.overwrites else self.dataset.manifest.attributes.values()
        own = (each for each in attributes if each.options.get("map") == self.function.identity)
        return next((each.facts[_OUTPUTS] for each in own if _OUTPUTS in each.facts), None)

    def try_out(self, build: Build) -> dict[str, bool]:
        """Call the function on the first rows, to learn the names that it gives, and which are vectors."""
        names = self.scope.names or list(self.dataset.manifest.splits)
        reader = max((self.reader(self.dataset, name) for name in names), key=lambda each: len(each.split))
        reader.batch_rows, trial = _TRIAL_ROWS, RowRange(0, min(_MOST_TRIAL_ROWS, len(reader.split)), 0)
        [outputs] = build.workers.run_unchecked(partial(self._outputs_of, reader), [trial])
        return outputs

    def computation(self, build: Build, dataset: Dataset) -> Computation:
        computation = super().computation(build, dataset)
        for pending in computation.pending:
            if pending.previous and (changed := dataset.manifest.changed_since(pending.previous)):
                pending.refuse(f"was computed before {listing(changed)} changed")
        return computation

    def compute(self, texts: list[str], rows: Rows) -> Result:
        read, failed = set[str](), list[int]()
        values = self._call(self._inputs(texts, rows), rows, range(len(rows)), read, failed)
        findings = {_READS + name: Finding(1) for name in read & self._offered.keys()}
        findings |= {_CALLED: Finding(len(rows)), _FAILED: Finding.of(rows.numbers[failed])}
        return Result(values, findings=findings)

    def report(self, build: Build, attributes: dict[str, Attribute], findings: Findings) -> None:
        stored = self.dataset.manifest.attributes
        read = {name.removeprefix(_READS) for name in findings if name.startswith(_READS)}
        for name, attribute in attributes.items():
            read_before = stored[name].uses.keys() & stored.keys() if name in stored and not self.overwrites else ()
            attribute.uses = {used: stored[used].content for used in sorted({*read, *read_before})}
            attribute.facts[_OUTPUTS] = self.outputs
        if failed := findings[_FAILED].count:
            if failed == findings[_CALLED].count and not attributes.keys() <= stored.keys():
                raise NothingToStore(f"On every row, {_ALL_FAILED}")
            build.outcome.remarks.append(f"Null, since {USER_CODE} failed on them: {failed:,} rows.")
            build.outcome.findings["failed"] = failed

    @property
    def _offered(self) -> dict[str, Attribute]:
        """The stored attributes that the function may read: all but those that it makes."""
        attributes = self.dataset.manifest.attributes.items()
        return {name: each for name, each in attributes if name not in self.outputs and name != "text"}

    def _outputs_of(self, reader: RowReader[Any], unit: RowRange) -> dict[str, bool]:
        """Call the function on one small batch after the other, until each of its keys has had a value."""
        examples: dict[str, Any] = {}
        texts_read, failed = 0, list[int]()
        for rows in reader.batches(unit):
            texts, has_text = self.texts.read(rows)
            if texts:
                texts_read, rows = texts_read + len(texts), rows.only(has_text)
                for name, values in self._call(
                    self._inputs(texts, rows), rows, range(len(rows)), set(), failed
                ).items():
                    examples[name] = next((each for each in [examples.get(name), *values] if each is not None), None)
            if texts_read > len(failed) and None not in examples.values():
                break
        if not texts_read:
            raise self.texts.lacking_in(reader, f"None of the first {unit.stop:,} records")
        if texts_read == len(failed):
            raise UserCodeDataError(f"On the first {texts_read:,} rows, {_ALL_FAILED}")
        if not examples:
            raise UserCodeDataError(f"On the first rows, {USER_CODE} gives no new attribute. {_ONE_TYPE}")
        return {name: isinstance(example, list) for name, example in examples.items()}

    def _inputs(self, texts: list[str], rows: Rows) -> Columns:
        """The text, and each attribute that is up to date for these rows."""
        inputs: Columns = {"text": texts}
        for name in (*BUILT_IN, *self._offered):
            with contextlib.suppress(_OutOfDate):
                self._require(rows, name)
                inputs[name] = rows.attribute(name).tolist()
        return inputs

    def _call(self, inputs: Columns, rows: Rows, places: range, read: set[str], failed: list[int]) -> Columns:
        """The function's values for some of a batch's rows. If it raises, halving the rows finds the one to blame."""
        heartbeat.beat()
        given = {name: values[places.start : places.stop] for name, values in inputs.items()}
        batch = _Batch({name: list(values) for name, values in given.items()}, read, partial(self._require, rows))
        lists = dict(dict.items(batch))
        try:
            result = self.function(batch)
        except _OutOfDate:
            raise
        except Exception as error:
            cause = blame(error, given).cause
            if isinstance(error, KeyError):
                cause += f". A batch has {listing(list(given), 50)}"
        else:
            return self._new_columns(result, given, lists, rows.reader.place_of, int(rows.numbers[places.start]))
        if len(places) > 1:
            half = len(places) // 2
            first, second = (self._call(inputs, rows, part, read, failed) for part in (places[:half], places[half:]))
            nulls = [None] * half, [None] * (len(places) - half)  # in the trial, of a half on which all rows fail
            return {name: first.get(name, nulls[0]) + second.get(name, nulls[1]) for name in first | second}
        if not self.skip_errors:
            place = rows.reader.place_of(int(rows.numbers[places.start]))
            raise UserCodeDataError(f"{place}: {cause}.\nWith --skip-errors such a row gets null.")
        failed.append(places.start)
        return {name: [None] for name in self.outputs}

    def _require(self, rows: Rows, name: str) -> None:
        if name in self._offered:
            try:
                first, last = rows.numbers[[0, -1]].tolist()
                require_values(self.dataset, name, rows.reader.split.stored_name, first, last + 1)
            except DamagedData:
                raise
            except DataError as error:
                raise _OutOfDate(str(error)) from None

    def _new_columns(
        self, result: object, given: Columns, lists: Columns, place_of: Callable[[int], str], first_row: int
    ) -> Columns:
        """Check what the function has returned, and leave out what it has only handed back.

        `given` has the values that it was given, and `lists` the very lists that held them.
        """

        def refuse(what: str) -> UserCodeDataError:
            return UserCodeDataError(f"On the batch that begins with {place_of(first_row)}, {USER_CODE} {what}")

        if not isinstance(result, Mapping):
            raise refuse(f"must give a dict of lists, not {type(result).__name__}.")
        columns, count = {}, len(given["text"])
        for name, column in dict.items(result) if isinstance(result, dict) else result.items():
            if not (isinstance(name, str) and re.match(PLAIN_NAME, name)):
                raise refuse(f"gives {name!r:.60}, which cannot be the name of an attribute.")
            if (values := _as_values(column)) is None or len(values) != count:
                found = f"a {type(column).__name__}" if values is None else f"{len(values):,} values"
                raise refuse(
                    f"gives {found} as {name!r}, and must give a list with a value for each of {count:,} rows."
                )
            may_be_replaced = name in self._offered and (self.overwrites or is_carried(self._offered[name]))
            may_be_handed_back = column is lists.get(name) or not may_be_replaced
            if name in given and may_be_handed_back and values == _as_values(given[name]):
                continue
            if name == "text":
                raise refuse("changes the text, which annotate cannot store. To edit it, use `tokenize DIR --map`.")
            columns[name] = values
        if self.outputs and columns.keys() != self.outputs.keys():
            raise refuse(f"gives {listing(list(columns))}, and gave {listing(list(self.outputs))} on the first rows.")
        return columns


def _as_values(column: Any) -> list[Any] | None:
    """A list, an array, a tensor or a series as a list of plain values. None if it is no sequence of values."""
    if isinstance(column, str | bytes | Mapping | set) or not hasattr(column, "__len__"):
        return None
    if isinstance(column := _as_array(column), np.ndarray) and not column.ndim:
        return None
    if isinstance(column, np.ma.MaskedArray):
        column = [None if value is np.ma.masked else value for value in column]
    if isinstance(column, list) and set(map(type, column)) <= {type(None), bool, int, float, str}:
        return as_plain(column)
    return [_as_value(_as_array(value)) for value in column]


def _as_value(value: Any) -> Any:
    """One row's value. A vector keeps its NaNs, and any other NaN is a null."""
    if isinstance(value, np.ndarray):
        return value.tolist() if value.ndim else _as_value(value[()])
    return value if isinstance(value, list) else as_plain([value])[0]


def _as_array(value: Any) -> Any:
    """A PyTorch tensor as a NumPy array, and any other value as it is."""
    if not hasattr(value, "detach"):
        return list(value) if isinstance(value, tuple) else value
    tensor = value.detach().cpu()
    return (tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor).numpy()
