"""What a row job asks of its input, which is some files (`file_input.py`) or a dataset (`rewriting/`)."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.kinds import Kind
from shardmill.formats.dataset.manifest import Manifest
from shardmill.formats.table import Schema
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.merge import Merge
from shardmill.jobs.frame.request import Request
from shardmill.jobs.frame.stage import Receipt
from shardmill.jobs.inputs.rows import Reading, Row
from shardmill.jobs.inputs.units import RowUnit
from shardmill.jobs.options import RowOptions
from shardmill.jobs.rows.filters import RowChoices
from shardmill.jobs.rows.named_fields import FieldTracker
from shardmill.jobs.rows.recipe import Recipe
from shardmill.jobs.rows.splitting import Splitting
from shardmill.jobs.rows.work import RowWork

Work = Callable[[RowUnit], Receipt]


@dataclass(frozen=True)
class Setting:
    """The job that an input is opened for."""

    build: Build
    options: RowOptions
    kind: Kind
    followed: Dataset | None  # the dataset that is appended to, or whose command may be repeated
    reading: Reading
    choices: RowChoices


class RowInput(ABC):
    """The input of one run of a row job. `RowJob` calls the methods in the order in which they stand."""

    reading: Reading
    choices: RowChoices
    splitting: Splitting
    split_options: dict[str, Any]  # the rule of the splits as the dataset stores it, if it has one
    is_text_on_purpose = False  # whether the user has said before that rows full of special tokens' text are text

    @abstractmethod
    def first_rows(self) -> list[Row]:
        """A few rows as the recipe will get them, after --where and --map."""

    @abstractmethod
    def urls_of(self, units: list[RowUnit]) -> list[str]:
        """What to name in a message about the rows of these units, or without units about the first rows."""

    @abstractmethod
    def complete_request(self, request: Request) -> Request:
        """The job's request, with all that tells this input from another."""

    @abstractmethod
    def units_to_run(self, recipe: Recipe) -> list[RowUnit]:
        """The units of all rows, or in an append of the new ones. With none, the job has ended."""

    @abstractmethod
    def track_fields(self, first_unit: RowUnit, splits: list[str]) -> FieldTracker: ...

    @abstractmethod
    def estimate(self, units: list[RowUnit], recipe: Recipe) -> dict[str, Any]:
        """The plan of a dry run, which ends here."""

    def shared_out(self, units: list[RowUnit]) -> list[RowUnit]:
        """The same rows in more units, where it takes a stage to cut them so."""
        return units

    @abstractmethod
    def start_merge(self, schema: Schema, splits: list[str]) -> Merge: ...

    @abstractmethod
    def work(self, plain: RowWork) -> tuple[Work, object]:
        """What a worker runs for each unit, and all that shapes its output besides the request and the unit."""

    def add(self, receipt: Receipt) -> None:  # noqa: B027
        """Take the next unit's receipt."""

    def complete_manifest(self, manifest: Manifest) -> None:  # noqa: B027
        """Add what came along with the rows, just before the commit."""
