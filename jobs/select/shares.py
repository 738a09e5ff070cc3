"""A condition on the shares of `dedup --spans` measures each row against the rows that are selected.

`score >= 3 and repeated < 0.5` would drop a text whose first holder has a low score, and whose second holder repeats
it. So the condition is first evaluated as if nothing were repeated. The rows that then pass are the candidates, and
their shares are computed again, counting only the copies in other candidates (`jobs/spans/stand_ins.py`).

A candidate can still be dropped for its own share, and with it a passage that a later row has too. To take the rows one
by one would settle that, but not in parallel. So the shares are computed in rounds, each against the rows that the last
has passed. Too many holders pass too few rows, and the other way round, so the rounds close in from both sides. If they
have not met after an even number, some rows are kept that could have gone, and none is dropped that should have stayed.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from shardmill.base.arrays import Array
from shardmill.formats.table import TableReader
from shardmill.jobs.attach.held_out import in_selections
from shardmill.jobs.frame.build import Build
from shardmill.jobs.select.criteria import Criteria, Shares, identity_of
from shardmill.jobs.spans.stand_ins import Roles, SpanStandIns

MOST_ROUNDS = 8


@dataclass(frozen=True)
class _Round:
    """The roles of the rows in one round for the attribute `name`. `shares` has those that the last round gave."""

    criteria: Criteria
    name: str
    shares: Shares
    unmarked: Callable[[int, int], dict[str, Array]]  # the stand-ins for duplicates, in a range of rows
    excluded: list[str]

    def __call__(self, split: str, start: int, stop: int) -> Roles:
        criteria, (is_a_candidate, passes) = self.criteria, np.zeros((2, stop - start), bool)
        if split != criteria.split:
            return Roles(is_a_candidate, holds=~passes, is_held_out=passes)
        if (count := min(stop, criteria.decidable, criteria.expression_columns.covered(split)) - start) > 0:
            rows = start, start + count
            unmarked = self.unmarked(*rows)
            is_a_candidate[:count] = criteria.passes(*rows, unmarked, {**self.shares, self.name: None})
            passes[:count] = criteria.passes(*rows, unmarked, self.shares)
        is_held_out = in_selections(criteria.dataset, self.excluded, split, start, stop) & ~is_a_candidate
        return Roles(is_a_candidate, passes & is_a_candidate, is_held_out)


def shares_among_the_selected(
    build: Build,
    label: str,
    criteria: Criteria,
    unmarked: Callable[[int, int], dict[str, Array]],
    settings: object,
) -> tuple[Shares, int]:
    """The shares for each such attribute in the condition, and how many spans held-out rows keep from standing in.

    Several attributes are taken in turn. `settings` identifies the condition's inputs and `unmarked`.
    """
    shares: Shares = dict.fromkeys(criteria.span_shares)
    excluded, all_barred = sorted(criteria.excluded_selections()), 0
    for name, facts in criteria.span_shares.items():
        for number in range(1, MOST_ROUNDS + 1):
            roles = _Round(criteria, name, shares, unmarked, excluded)
            search = SpanStandIns.of(criteria.dataset, name, facts, criteria.split, roles)
            written, barred = search.run(build, f"{label}: {name}, round {number}", [settings, identity_of(shares)])
            before, shares = shares, {**shares, name: TableReader(build.folder, written.shares)}
            if identity_of(shares) == identity_of(before):
                break
        all_barred += barred
    return shares, all_barred
