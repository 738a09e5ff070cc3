"""A selection's rule, applied to the stored rows of one dataset."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from xxhash import xxh3_64

from shardmill.base.arrays import Array
from shardmill.base.errors import UsageError
from shardmill.base.permutation import in_share
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.attachments import SelectionRule
from shardmill.formats.dataset.kinds import SPLIT_HASH
from shardmill.formats.rows.evidence import DuplicateFacts, facts_of
from shardmill.formats.rows.spans import SpanFacts, span_facts
from shardmill.formats.rows.splits import Split
from shardmill.formats.table import TableReader
from shardmill.formats.table.digest import hash_each
from shardmill.jobs.attach.held_out import excluded_by_rule
from shardmill.jobs.frame.shuffle import RowRange
from shardmill.jobs.sql.condition import Condition
from shardmill.jobs.sql.expression import CannotEvaluate
from shardmill.jobs.stored.attribute_columns import AttributeColumns

_HASHED_VALUES, _HASHED_ROWS = 1 << 22, 1 << 16  # read at once
Shares = Mapping[str, TableReader | None]  # by attribute: the values to read in place of its own, or None for zeros


def identity_of(shares: Shares) -> object:
    return {name: None if reader is None else reader.table.digests for name, reader in shares.items()}


def describe_rule(rule: SelectionRule) -> str:
    text = rule.among
    if rule.where is not None:
        text += f" where {' '.join(rule.where.split())}"
    if rule.fraction < 1:
        text += f", a fraction of {rule.fraction:g}"
        if rule.seed:
            text += f" with seed {rule.seed}"
    return text


@dataclass(frozen=True)
class Criteria:
    """A rule, with the split that it selects among and the attributes that its condition reads."""

    rule: SelectionRule
    among: Split
    condition: Condition | None
    columns: AttributeColumns

    @classmethod
    def of(cls, dataset: Dataset, rule: SelectionRule) -> "Criteria":
        condition = None if rule.where is None else Condition(rule.where, types_are_fixed=True)
        return cls(rule, Split(dataset, rule.among), condition, AttributeColumns.named_in(condition, dataset))

    @property
    def dataset(self) -> Dataset:
        return self.among.dataset

    @property
    def split(self) -> str:
        """The name of the stored split whose rows are selected, also where the rule selects among a selection."""
        return self.among.stored_name

    @property
    def uses(self) -> dict[str, str]:
        """The attributes and selections that the rule reads, each with its content."""
        parent = {self.among.name: self.among.selection.content} if self.among.selection else {}
        return parent | self.columns.contents

    @property
    def duplicates(self) -> dict[str, DuplicateFacts]:
        """The attributes in the condition that `dedup` has made, each with its facts."""
        names = self.columns.names.values()
        return {name: facts for name in names if (facts := facts_of(self.dataset, name, DuplicateFacts))}

    @property
    def repeats(self) -> dict[str, SpanFacts]:
        """The attributes in the condition that `dedup --spans` has made, each with its facts."""
        return {name: facts for name in self.columns.names.values() if (facts := span_facts(self.dataset, name))}

    @property
    def decidable(self) -> int:
        """How many of the stored split's first rows the rule can decide. An attribute may be older than an append."""
        rows = self.among.selection.covers if self.among.selection else len(self.among)
        covered = self.columns.covered(self.split)
        return rows if covered >= self.among.extent else covered

    def evaluate(
        self, start: int, stop: int, unmarked: Mapping[str, Array], shares: Shares | None = None
    ) -> tuple[Array, Array]:
        """For a range of the stored split: which rows are taken, and which are not because the condition is null.

        `unmarked` has, for some boolean attributes, the rows for which each is to read as false. `shares` has
        other values for some attributes of `dedup --spans`.
        """
        import pyarrow as pa
        import pyarrow.compute as pc

        among = self.among.holds(start, stop)
        is_true, is_null = among.copy(), np.zeros(len(among), bool)
        if self.condition:
            columns = self.columns.read(self.split, start, stop)
            for path, name in self.columns.names.items():
                if name in unmarked:
                    columns[path] = pc.and_not(columns[path], pa.array(unmarked[name]))
                elif shares and name in shares:
                    table = shares[name]
                    values = np.zeros(len(among)) if table is None else table.column("value").fetch(start, stop)
                    columns[path] = pa.array(values)
            if not among.all():
                columns = {path: column.filter(among) for path, column in columns.items()}
            try:
                is_true[among], is_null[among] = self.condition.evaluate(columns, int(among.sum()))
            except CannotEvaluate as error:
                raise CannotEvaluate(f"--where {self.condition.text!r} fails: {error}") from None
        return is_true, is_null

    def try_on_one_row(self) -> None:
        """Evaluate the condition on one row, so that a wrong function or type shows before any worker starts."""
        if self.condition and len(self.among) and (row := self.among.stored_row(0)) < self.decidable:
            try:
                self.evaluate(row, row + 1, unmarked={})
            except CannotEvaluate as error:
                raise UsageError(str(error)) from None

    def excluded_selections(self) -> set[str]:
        """The selections whose rows the rule keeps out, as `not held` does, directly or through one that it uses."""
        return excluded_by_rule(self.dataset, self.rule)

    @property
    def reads_content(self) -> bool:
        """Whether the rule's fraction is drawn by hashes that are not stored."""
        if self.rule.fraction == 1 or self.dataset.manifest.traits.is_index:
            return False
        return self.rule.draws_by_ids or SPLIT_HASH not in self.among.stored.table.columns

    def in_fraction(self, start: int, stop: int) -> Array:
        # A share of a selection must not be drawn by the numbers that drew the selection.
        selections = sorted(self.uses.keys() & self.dataset.manifest.selections.keys())
        return in_share(self._hashes(start, stop), self.rule.fraction, "fraction", self.rule.seed, *selections)

    def _hashes(self, start: int, stop: int) -> Array:
        """The hash that decided each row's split. Where that is not stored, it is computed again as far as possible."""
        stored, traits = self.among.stored, self.dataset.manifest.traits
        if traits.is_index:
            return stored.column("key_hash").fetch(start, stop).view("<u8")[::2]  # half of each
        if not self.reads_content:
            return stored.column(SPLIT_HASH).fetch(start, stop)
        if traits.has_ids and not self.rule.draws_by_ids:
            return self._hashes_of_text(start, stop)
        content, hashes = self.among.stored_content, []
        for _, offsets in content.row_blocks(start, stop, _HASHED_VALUES, _HASHED_ROWS):
            # The beginning of a very long row will do.
            values = content.values.fetch(int(offsets[0]), int(min(offsets[-1], offsets[0] + _HASHED_VALUES)))
            hashes.append(
                hash_each(values[low:high].tobytes() for low, high in pairwise((offsets - offsets[0]).tolist()))
            )
        return np.concatenate(hashes)

    def _hashes_of_text(self, start: int, stop: int) -> Array:
        from shardmill.jobs.stored.tokens import RowPart, TokenReader  # it imports numba

        part: RowPart = "untrained" if self.dataset.manifest.traits.has_masks else "all"
        batches = TokenReader(self.dataset, self.split).batches(RowRange(start, stop, size=0))
        return np.fromiter((each.intdigest() for rows in batches for each in rows.hash_text(xxh3_64, part)), np.uint64)
