"""`select --max-tokens`: the best rows of each group, up to the first that would pass the budget."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardmill.base.arrays import Array
from shardmill.base.errors import printable
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.shuffle import RowRange, Shuffled
from shardmill.jobs.ranking.ranks import Candidates, Ranking, Ranks
from shardmill.jobs.select.choosing import Choosing

_MOST_RECORDED, _MOST_SHOWN = 1000, 12  # of the groups that fall short


@dataclass(frozen=True)
class _ByBest(Ranking):
    """Ranks the rows that the rest of the rule keeps. A row weighs as much as all its copies."""

    flag = "--best"
    result = np.dtype([("row", "<i8")])

    choosing: Choosing

    def candidates(self, unit: RowRange) -> Candidates:
        rows, criteria = self.choosing.rows(unit), self.choosing.criteria
        funnel = rows.before_the_budget(term_by_term=False)
        is_ranked = funnel.copies > 0
        weights = funnel.copies * funnel.lengths if criteria.dataset.manifest.traits.has_ids else funnel.copies
        keys = criteria.best and criteria.best.sort_keys(rows.columns(criteria.best, is_ranked), int(is_ranked.sum()))
        return Candidates(is_ranked, weights[is_ranked], keys, rows.draws("budget")[is_ranked])

    @property
    def has_an_order(self) -> bool:
        return self.choosing.criteria.best is not None

    def results(self, ranks: Ranks) -> tuple[dict[str, Array], dict[str, Any]]:
        budget, (before, total, is_first) = self.choosing.criteria.rule.max_tokens or 0, ranks.in_group
        needed = before + ranks.weights
        if alike := ranks.in_hash:  # rows that belong together are taken together, so that a draw can be held out
            needed = np.where(alike.total < total, before - alike.before + alike.total, needed)
        is_short = is_first & (total < budget)
        totals, rows = total[is_short], ranks.rows[is_short]
        largest = np.lexsort((rows, -totals))[:_MOST_RECORDED]
        facts = {
            "groups": int(is_first.sum()),
            "empty": int((is_first & (needed > budget)).sum()),
            "short": len(totals),
            "largest short": np.stack([totals[largest], rows[largest]], axis=1).tolist(),
        }
        return {"row": ranks.rows[needed <= budget]}, facts


@dataclass(frozen=True)
class FilledBudget:
    """The rows that fit the budget, and the groups that have less than it."""

    rows: Shuffled
    groups: int
    empty_groups: int  # whose first row is larger than the budget
    short_groups: int
    largest_short: list[dict[str, Any]]  # each one's `group`, as values by attribute, and what it `has`

    @classmethod
    def fill(
        cls, build: Build, label: str, choosing: Choosing, units: Sequence[RowRange], settings: object
    ) -> "FilledBudget":
        criteria = choosing.criteria
        rows, facts = _ByBest(criteria.among, criteria.groups, choosing).run(build, f"{label}: budget", units, settings)
        short = sorted((-total, row) for own in facts for total, row in own["largest short"])[:_MOST_RECORDED]
        values = criteria.groups.values_at(criteria.split, np.array([row for _, row in short], np.int64))
        largest = [{"group": group, "has": -total} for group, (total, _) in zip(values or [{}], short, strict=False)]
        groups, empty, short_groups = (sum(own[count] for own in facts) for count in ("groups", "empty", "short"))
        return cls(rows, groups, empty, short_groups, largest)

    def fits(self, unit: RowRange) -> Array:
        """For each of a range of stored rows, whether it is within the budget."""
        fits = np.zeros(unit.stop - unit.start, bool)
        fits[self.rows.read_rows(unit.start, unit.stop)["row"] - unit.start] = True
        return fits

    @property
    def findings(self) -> dict[str, Any]:
        counts = {"groups": self.groups, "empty_groups": self.empty_groups, "short_groups": self.short_groups}
        return counts | {"short": self.largest_short}

    def describe_shortfall(self, budget: int, unit: str) -> str | None:
        """A sentence on the groups that have less than the budget, if there are any. `unit` is what it counts."""
        if not self.short_groups:
            return None
        if not self.largest_short[0]["group"]:
            return (
                f"It falls short of the budget of {budget:,} {unit}: there are only {self.largest_short[0]['has']:,}."
            )
        shown = [f"{_name_of(each['group'])} ({each['has']:,})" for each in self.largest_short[:_MOST_SHOWN]]
        more = f" and {self.short_groups - len(shown):,} smaller ones" if self.short_groups > len(shown) else ""
        return (
            f"Short of the budget of {budget:,} {unit} are {self.short_groups:,} of {self.groups:,} groups: "
            f"{', '.join(shown)}{more}."
        )


def _name_of(group: dict[str, Any]) -> str:
    return printable("/".join("null" if value is None else f"{value!r:.80}" for value in group.values()))
