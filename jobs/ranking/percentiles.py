"""Percentiles of an attribute, weighted by tokens.

A group's rows are laid end to end in the order of their values, and a row's percentile is where its middle lies, from 0
to 100. So `>= 70` takes 30% of the tokens, to within half a row, even where many rows have one value: a hash of the
text orders those. Each split is ranked by itself, so held-out rows have no say in what is trained on.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from shardmill.base.arrays import Array
from shardmill.base.errors import require
from shardmill.base.permutation import derive_keys, mix
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.attachments import PERCENTILE, VALUE_COLUMNS, Attribute
from shardmill.formats.rows.attributes import attribute_named, attribute_types
from shardmill.formats.rows.splits import Split
from shardmill.formats.table import Table, write_shards, write_table
from shardmill.jobs.attach.attaching import PendingAttachment
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.shuffle import RowRange, Shuffled
from shardmill.jobs.frame.stage import Receipt, shards_in
from shardmill.jobs.ranking.groups import Groups
from shardmill.jobs.ranking.ranks import Candidates, Ranking, Ranks, weights_of
from shardmill.jobs.sql.ordering import Ordering
from shardmill.jobs.stored.attribute_columns import AttributeColumns
from shardmill.jobs.stored.row_hashes import RowHashes
from shardmill.jobs.stored.units import attribute_ranges


@dataclass(frozen=True)
class _ByValue(Ranking):
    """Ranks the rows of a split or a selection that have a value."""

    flag = "--percentile"
    result = np.dtype([("row", "<i8"), ("percentile", "<f8")])

    values: AttributeColumns

    def candidates(self, unit: RowRange) -> Candidates:
        rows = unit.start, unit.stop
        [column] = self.values.read(self.split.stored_name, *rows).values()
        is_ranked = self.split.holds(*rows) & column.is_valid().to_numpy(zero_copy_only=False)
        keys = Ordering("value").sort_keys({("value",): column.filter(is_ranked)}, int(is_ranked.sum()))
        ties = mix(RowHashes(self.split).fetch(*rows)[is_ranked], derive_keys(1, "percentile")[0])
        return Candidates(is_ranked, weights_of(self.split, *rows)[is_ranked], keys, ties)

    def results(self, ranks: Ranks) -> tuple[dict[str, Array], dict[str, Any]]:
        before, total, is_first = ranks.in_group
        percentiles = 50 * (2 * before + ranks.weights) / np.maximum(total, 1)
        return {"row": ranks.rows, "percentile": percentiles}, {"groups": int(is_first.sum())}


def _write_values(percentiles: Shuffled | None, dataset: Dataset, unit: RowRange) -> Receipt:
    values, known = np.zeros(unit.stop - unit.start), np.zeros(unit.stop - unit.start, bool)
    if percentiles:
        records = percentiles.read_rows(unit.start, unit.stop)
        values[records["row"] - unit.start], known[records["row"] - unit.start] = records["percentile"], True
    return Receipt({"rows": write_shards(dataset.folder, VALUE_COLUMNS["float"], {"known": known, "value": values})})


class Percentiles:
    """One computation of the attribute `name`. `options` has `of`, `per` and `split`, as the attribute stores them."""

    def __init__(self, build: Build, dataset: Dataset, name: str, options: Mapping[str, Any]) -> None:
        self._build, self._dataset, self._name = build, dataset, name
        self.of = attribute_named(dataset, options["of"])
        type_ = attribute_types(dataset)[self.of]
        require(type_ in ("integer", "float"), f"--percentile ranks numbers, and {self.of!r} has the type {type_}.")
        self._values, self.groups = AttributeColumns.of(dataset, [self.of]), Groups.by(dataset, options["per"])
        self._named = [Split(dataset, each) for each in options["split"]]
        self._ranked = {each.stored_name: each for each in self._named} or {
            each: Split(dataset, each) for each in dataset.manifest.splits
        }
        self.covers = {split: table.rows for split, table in dataset.manifest.splits.items()}  # the first rows of each

    @property
    def uses(self) -> dict[str, str]:
        """The attributes and selections that the percentiles depend on, each with its content."""
        selections = {each.name: each.content for each in self._named if each.selection}
        return self._values.contents | self.groups.columns.contents | selections

    @cached_property
    def pending(self) -> PendingAttachment[Attribute]:
        options = {"of": self.of, "per": self.groups.names, "split": [each.name for each in self._named]}
        inputs = [self.uses, self.covers]
        return PendingAttachment(
            self._build, self._dataset, self._name, Attribute, PERCENTILE, options, inputs, old_rows="changing"
        )

    @property
    def units(self) -> dict[str, list[RowRange]]:
        """Ranges of rows, by stored split."""
        splits = (Split(self._dataset, name) for name in self.covers)
        return {
            each.name: attribute_ranges(each, self.covers[each.name], RowHashes(each).read_content) for each in splits
        }

    def require_values(self) -> None:
        for split in self._ranked:
            self._values.require(split, self.covers[split])
            self.groups.columns.require(split, self.covers[split])

    def compute(self, label: str) -> Attribute:
        """Run the stages. The attribute's `facts` count the rows that were `ranked` and their `groups`, by split."""
        tables: dict[str, Table] = {}
        facts: dict[str, dict[str, int]] = {"ranked": {}, "groups": {}}
        for split, units in self.units.items():
            settings, percentiles = [self.pending.record, self._dataset.manifest.splits[split]], None
            if split in self._ranked and units:
                ranking = _ByValue(self._ranked[split], self.groups, self._values)
                percentiles, found = ranking.run(self._build, f"{label} {split}", units, settings)
                facts["ranked"][split], facts["groups"][split] = percentiles.count, sum(own["groups"] for own in found)
            work = partial(_write_values, percentiles, self._dataset)
            written = self._build.receipts(f"write {label} {split}", work, units, settings)
            tables[split] = write_table(self._dataset.folder, VALUE_COLUMNS["float"], shards_in(written, "rows"))
        flags = [f" --per {name}" for name in self.groups.names] + [f" --split {each.name}" for each in self._named]
        made_from = f"{PERCENTILE} {self.of}{''.join(flags)}"
        return Attribute(
            type="float", splits=tables, uses=self.uses, facts=facts, made_from=made_from, **self.pending.record
        )
