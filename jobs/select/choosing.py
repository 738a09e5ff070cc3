"""What a selection's rule does to one range of rows: the condition, the fraction, the repeats, and then the budget."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from shardmill.base.arrays import Array
from shardmill.base.errors import DataError
from shardmill.base.permutation import derive_keys, in_share, mix
from shardmill.formats.dataset.attachments import MOST_COPIES
from shardmill.formats.rows.funnel import Removed, examples_among
from shardmill.jobs.frame.shuffle import RowRange, Shuffled
from shardmill.jobs.select.criteria import Criteria
from shardmill.jobs.select.stand_ins import StandIns
from shardmill.jobs.select.whole_groups import WholeGroups, are_listed
from shardmill.jobs.sql.condition import FALSE, NULL, Condition
from shardmill.jobs.sql.expression import Path, RowExpression
from shardmill.jobs.sql.number import Repeats

COPY_OF_HELD_OUT = "with a held-out copy"
OUTSIDE_THE_FRACTION, NO_COPY, OVER_THE_BUDGET = (
    "outside --fraction",
    "with no copy under --repeats",
    "over --max-tokens",
)


@dataclass
class Funnel:
    """A range of stored rows on its way through a rule. `copies` says how many times each row is still held."""

    start: int
    copies: Array
    lengths: Array
    steps: list[Removed] = field(default_factory=list)
    dropped: dict[str, int] = field(default_factory=dict)  # the same rows, by the reasons that a summary gives

    def remove(self, step: str, is_removed: Array, is_null: Array | None = None) -> int:
        """Take some rows out, and give their number. A row that an earlier step has removed does not count again."""
        places = np.flatnonzero(is_removed & (self.copies > 0))
        values, nulls = int(self.lengths[places].sum()), 0 if is_null is None else int(is_null[places].sum())
        self.steps.append(Removed(step, len(places), values, nulls, examples_among(self.start + places)))
        self.copies[places] = 0
        return len(places)


@dataclass(frozen=True)
class Choosing:
    """A rule with what it needs to know of other rows, which is all that a worker needs to apply it."""

    criteria: Criteria
    stand_ins: StandIns
    whole_groups: WholeGroups
    near_held_out: Sequence[Shuffled] = ()  # the rows that have a copy in a selection which the rule keeps out

    def rows(self, unit: RowRange) -> "RowsToChoose":
        return RowsToChoose(self.criteria, self.stand_ins, self.whole_groups, self.near_held_out, unit)


@dataclass
class RowsToChoose:
    """One range of the stored split. What the steps read of it, they read once."""

    criteria: Criteria
    stand_ins: StandIns
    whole_groups: WholeGroups
    near_held_out: Sequence[Shuffled]
    unit: RowRange

    @cached_property
    def offsets(self) -> Array:
        return self.criteria.among.stored_content.offsets(self.unit.start, self.unit.stop)

    def before_the_budget(self, term_by_term: bool = True) -> Funnel:
        """Apply all of the rule but its budget. Without `term_by_term`, the condition is one step of the funnel."""
        criteria, rule = self.criteria, self.criteria.rule
        funnel = Funnel(self.unit.start, criteria.among.repeats(self.unit.start, self.unit.stop), np.diff(self.offsets))
        if criteria.condition:
            self._apply_condition(funnel, criteria.condition, criteria.terms if term_by_term else [criteria.condition])
        if self.near_held_out:
            step = f"a copy in {' or '.join(self.whole_groups.held_out)}"
            funnel.dropped[COPY_OF_HELD_OUT] = funnel.remove(step, are_listed(self.near_held_out, self.unit))
        if rule.fraction < 1:
            is_outside = ~in_share(
                self.whole_groups.hashes(self._hashes, self.unit), rule.fraction, "fraction", *criteria.seeds
            )
            funnel.dropped[OUTSIDE_THE_FRACTION] = funnel.remove(f"--fraction {rule.fraction:g}", is_outside)
        if criteria.repeats:
            copies = self._copies(criteria.repeats, funnel.copies)
            funnel.dropped[NO_COPY] = funnel.remove("--repeats", copies == 0)
            funnel.copies = copies
        return funnel

    def columns(self, expression: RowExpression, is_wanted: Array) -> dict[Path, Any]:
        """The attributes that an expression reads, for some of the rows. A stand-in's mark reads as false."""
        columns = {path: self._columns[self.criteria.stored_name(path)] for path in expression.paths}
        return columns if is_wanted.all() else {path: column.filter(is_wanted) for path, column in columns.items()}

    def draws(self, purpose: str) -> Array:
        """A random 64-bit number for each row, from its text and the seed. Each purpose has others."""
        return mix(self._hashes, derive_keys(1, purpose, *self.criteria.seeds)[0])

    def are_stand_ins(self) -> Array:
        """Which rows can pass the condition only because they stand in for a dropped one."""
        is_a_stand_in = np.any([np.zeros(len(self.offsets) - 1, bool), *self._unmarked.values()], axis=0)
        if self.stand_ins.shares:
            is_a_stand_in |= ~self.criteria.evaluate(self.unit.start, self.unit.stop, self._unmarked)[0]
        return np.asarray(is_a_stand_in)

    @cached_property
    def _unmarked(self) -> dict[str, Array]:
        return self.stand_ins.among(self.unit.start, self.unit.stop)

    @cached_property
    def _columns(self) -> dict[str, Any]:
        criteria, rows = self.criteria, (self.unit.start, self.unit.stop)
        columns = criteria.read(criteria.expression_columns, *rows, self._unmarked, self.stand_ins.shares)
        return {name: column for (name,), column in columns.items()}

    @cached_property
    def _hashes(self) -> Array:
        return self.criteria.hashes.fetch(self.unit.start, self.unit.stop)

    def _evaluate(self, condition: Condition, is_wanted: Array) -> tuple[Array, Array]:
        """Among some of the rows, those that a condition drops, and those for which it is null."""
        is_dropped, is_null = np.zeros((2, len(is_wanted)), bool)
        with condition.named_in_errors():
            is_true, is_null[is_wanted] = condition.evaluate(self.columns(condition, is_wanted), int(is_wanted.sum()))
        is_dropped[is_wanted] = ~is_true
        return is_dropped, is_null

    def _apply_condition(self, funnel: Funnel, condition: Condition, terms: list[Condition]) -> None:
        """The whole condition decides. The terms only tell which of them is the first to drop each row."""
        is_dropped, is_null = self._evaluate(condition, funnel.copies > 0)
        funnel.dropped |= {FALSE: int(is_dropped.sum() - is_null.sum()), NULL: int(is_null.sum())}
        for term in terms[:-1]:
            funnel.remove(term.one_line, *self._evaluate(term, is_dropped & (funnel.copies > 0)))
        funnel.remove(terms[-1].one_line, is_dropped, is_null)

    def _copies(self, repeats: Repeats, held: Array) -> Array:
        """Each row's copies. The part of a number after the point is the chance of one more."""
        is_held, numbers = held > 0, np.zeros(len(held))
        numbers[is_held] = repeats.evaluate(self.columns(repeats, is_held), int(is_held.sum()))
        wanted = numbers * held
        if (is_wrong := ~((wanted >= 0) & (wanted <= MOST_COPIES))).any():
            place = int(is_wrong.argmax())
            raise self._wrong_number(repeats, self.unit.start + place, float(numbers[place]), int(held[place]))
        whole = np.floor(wanted)
        draws = self.draws("repeats")
        if self.criteria.dataset.manifest.options.get("split_by"):  # whose groups have one hash
            draws = mix(self.unit.start + np.arange(len(held)), draws)
        return np.asarray(whole + (draws >> 11 < (wanted - whole) * 2**53), np.int64)

    def _wrong_number(self, repeats: Repeats, row: int, number: float, held: int) -> DataError:
        among, row_name = self.criteria.among, self.criteria.dataset.manifest.traits.row_name
        found, advice = (
            f"{number:.15g}",
            f"A row can have from 0 to {MOST_COPIES} copies. Bound it with greatest and least.",
        )
        if np.isnan(number):
            found, advice = "null", "Say what such rows get, as in coalesce(..., 1), or leave them out with --where."
        elif held > 1:
            found += f" times the {held} copies in {among.name!r}"
        return DataError(
            f"--repeats {repeats.text!r} gives {found} for {among.stored_name} {row_name} "
            f"{row:,}, from {among.dataset.provenance.describe(among.stored, row)}. {advice}"
        )
