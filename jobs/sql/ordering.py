"""`--prefer`: an order of rows, written as after SQL's ORDER BY, and turned into keys that compare as plain bytes."""

from collections.abc import Mapping
from typing import Any

from shardmill.base.errors import require
from shardmill.jobs.sql.expression import Path, RowExpression, paths_in


class Ordering(RowExpression):
    """A `--prefer` order, which gives each row a sort key. Nulls come last, unless a term says otherwise."""

    flag = "--prefer"
    usage = '--prefer takes an order of attributes as after SQL\'s ORDER BY, such as "score desc".'

    def sort_keys(self, columns: Mapping[Path, Any], rows: int) -> Any:
        """Each row's sort key as Arrow bytes, given an Arrow array for each path. No key is a prefix of another."""
        return self._compute(columns, rows).combine_chunks()

    def _expression(self) -> str:
        statements = self._parse(f"SELECT 1 ORDER BY {self.text}")["statements"]
        modifiers = statements[0]["node"].get("modifiers", [])
        require(len(statements) == 1 and [each["type"] for each in modifiers] == ["ORDER_MODIFIER"], self.usage)
        arguments = []
        for term in modifiers[0]["orders"]:
            require(any(paths_in(term["expression"])), self.usage)
            direction = "DESC" if term["type"] == "DESCENDING" else "ASC"
            nulls = "FIRST" if "FIRST" in term["null_order"] else "LAST"
            arguments += [self._sql_of(term["expression"]), f"'{direction} NULLS {nulls}'"]
        return f"create_sort_key({', '.join(arguments)})"
