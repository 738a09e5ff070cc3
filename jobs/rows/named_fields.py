"""The fields that `--keep`, `--where` and `--split-by` name, as the driver follows them through a job."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from shardmill.base.errors import listing
from shardmill.formats.dataset.attachments import Attribute
from shardmill.jobs.frame.build import Build, NothingToStore
from shardmill.jobs.frame.merge import Merge
from shardmill.jobs.frame.stage import Receipt
from shardmill.jobs.inputs.rows import MISSING, Reading, Row, find_field
from shardmill.jobs.inputs.units import Piece
from shardmill.jobs.rows.filters import RowChoices
from shardmill.jobs.rows.first_rows import first_rows
from shardmill.jobs.rows.kept import FieldMerge


def fields_among(rows: Iterable[Any], fields: Iterable[str]) -> set[str]:
    """Those of the fields that at least one of the rows has."""
    sound = [row for row in rows if isinstance(row, dict)]
    return {field for field in fields if any(find_field(row, field) is not MISSING for row in sound)}


class FieldTracker:
    """Checks that some row has each named field, and makes attributes of the kept ones. `add` takes each receipt."""

    def __init__(self, build: Build, choices: RowChoices, splits: list[str], sample: Callable[[], list[Row]]) -> None:
        """`sample` reads the first rows with all their fields."""
        self._build, self._choices, self._first_rows = build, choices, sample
        before = build.base.manifest.attributes if build.base else {}
        self._kept = {
            name: FieldMerge(build, name, path, splits, before.get(name), name in choices.as_text)
            for name, path in choices.keep.items()
        }
        self._unseen = set(choices.fields)

    def warn_of_misspellings(self) -> None:
        """Warn, before the work, of fields that the first rows lack. A field may be rare, so this is no error yet."""
        rows = self._first_rows() if self._unseen and not self._build.request.options.get("map") else []
        if any(isinstance(row, dict) for row in rows) and (lacking := self._unseen - fields_among(rows, self._unseen)):
            self._build.tell(f"None of the first rows has {self._describe(lacking)}. {_fields_of(rows)}")

    def add(self, receipt: Receipt, merge: Merge) -> None:
        """Take a unit's receipt, just after `merge` has, so that it can name the unit's rows."""
        self._unseen.difference_update(receipt.facts.get("fields seen", ()))
        for kept in self._kept.values():
            kept.add(receipt, merge.place_in_last_unit)

    def refuse_unseen(self) -> None:
        """Raise if no row had some field. An append alone may lack a kept field, which the older rows have."""
        lacking = {field for field in self._unseen if not self._build.base or self._choices.fields[field] != "--keep"}
        if lacking:
            raise NothingToStore(f"No row has {self._describe(lacking)}. {_fields_of(self._first_rows())}")
        if self._unseen:
            self._build.outcome.remarks.append(f"No new row has {self._describe(self._unseen)}, so all are null there.")

    def attributes(self, hashes: Mapping[str, Any]) -> dict[str, Attribute]:
        fields = self._choices.keep
        return {name: kept.attribute(f"--keep {fields[name]}", hashes) for name, kept in self._kept.items()}

    def _describe(self, fields: set[str]) -> str:
        return " or ".join(f"the field {field!r} of {self._choices.fields[field]}" for field in sorted(fields))


class NamedFields(FieldTracker):
    """The tracker of a job that reads files."""

    def __init__(
        self, build: Build, choices: RowChoices, splits: list[str], first_piece: Piece, reading: Reading
    ) -> None:
        super().__init__(build, choices, splits, partial(first_rows, build, first_piece, replace(reading, fields=None)))


def _fields_of(rows: list[Row]) -> str:
    names = dict.fromkeys(str(name) for row in rows if isinstance(row, dict) for name in row)
    return f"The first rows have {listing(list(names), 30)}."
