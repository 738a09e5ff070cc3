"""`--repeats`: a SQL expression that gives each row a number."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from shardmill.base.arrays import Array
from shardmill.jobs.sql.expression import Path, RowExpression


class Repeats(RowExpression):
    """A `--repeats` expression. True counts as 1, and false as 0."""

    flag = "--repeats"
    usage = '--repeats takes a SQL expression that gives a number, such as "least(copies, 4)".'

    def evaluate(self, columns: Mapping[Path, Any], rows: int) -> Array:
        """Each row's number, with NaN for a null, given an Arrow array for each path."""
        with self.named_in_errors():
            return np.asarray(self._compute(columns, rows).to_numpy(), np.float64)

    def _expression(self) -> str:
        self._parse(f"SELECT 1 WHERE {self.text}")  # without brackets around it, so that it cannot close them itself
        return f"CAST((\n{self.text}\n) AS DOUBLE)"
