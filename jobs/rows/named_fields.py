"""The fields that `--keep` and `--where` name, on the driver: that some row has each, and what is kept of them."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from shardmill.base.errors import DataError, listing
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
    sound = [row for row in rows if isinstance(row, dict)]
    return {field for field in fields if any(find_field(row, field) is not MISSING for row in sound)}


class NamedFields:
    def __init__(
        self, build: Build, choices: RowChoices, splits: list[str], first_piece: Piece, reading: Reading
    ) -> None:
        self._build, self._choices = build, choices
        self._first_rows = partial(first_rows, build, first_piece, replace(reading, fields=None))
        before = build.base.manifest.attributes if build.base else {}
        self._kept = {
            name: FieldMerge(build, name, path, splits, before.get(name), name in choices.as_text)
            for name, path in choices.keep.items()
        }
        self._unseen = set(choices.fields)

    def warn_of_misspellings(self) -> None:
        """A field can be rare, so the first rows give only a warning. It comes while Ctrl-C still helps."""
        rows = self._first_rows() if self._unseen and not self._build.request.runs_user_code else []
        if rows and (lacking := self._unseen - fields_among(rows, self._unseen)):
            self._build.tell(f"None of the first rows has {self._describe(lacking)}. {_fields_of(rows)}")

    def add(self, receipt: Receipt, merge: Merge) -> None:
        """Just after the merge has taken this receipt."""
        self._unseen.difference_update(receipt.facts.get("fields seen", ()))
        for kept in self._kept.values():
            kept.add(receipt, merge.place_in_last_unit)

    def refuse_unseen(self) -> None:
        """An append may lack a field that the older rows have kept."""
        lacking = {field for field in self._unseen if not self._build.base or self._choices.fields[field] != "--keep"}
        if lacking:
            raise NothingToStore(f"No row has {self._describe(lacking)}. {_fields_of(self._first_rows())}")
        if self._unseen:
            self._build.outcome.remarks.append(f"No new row has {self._describe(self._unseen)}, so all are null there.")

    def attributes(self, hashes: Mapping[str, Any], made_from: str | None = None) -> dict[str, Attribute]:
        fields = self._choices.keep
        return {
            name: kept.attribute(made_from or f"--keep {fields[name]}", hashes) for name, kept in self._kept.items()
        }

    def _describe(self, fields: set[str]) -> str:
        return " or ".join(f"the field {field!r} of {self._choices.fields[field]}" for field in sorted(fields))


def _fields_of(rows: list[Row]) -> str:
    names = dict.fromkeys(str(name) for row in rows if isinstance(row, dict) for name in row)
    return f"The first rows have {listing(list(names), 30)}."


def check_same_fields(build: Build, keep: dict[str, str]) -> None:
    """For an append. Nothing could give the other rows their values later."""
    assert build.base
    kept = {name for name, attribute in build.base.manifest.attributes.items() if attribute.is_kept}
    if lacking := kept - keep.keys():
        raise DataError(
            f"{build.folder.url} keeps {listing(sorted(lacking))} for each row. An append must repeat --keep, unless "
            "you first drop the attribute with `shardmill prune DIR NAME`."
        )
    if new := keep.keys() - kept:
        raise DataError(
            f"The rows of {build.folder.url} were stored without --keep for {listing(sorted(new))}, so an append "
            "cannot begin to keep it. Build the dataset again with --overwrite, or use `annotate`."
        )
