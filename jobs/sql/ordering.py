"""`--prefer` and `--best`: an order of rows, as after SQL's ORDER BY, turned into keys that compare as plain bytes."""

from collections.abc import Mapping
from typing import Any

from shardmill.base.errors import require
from shardmill.jobs.sql.expression import Node, Path, RowExpression, paths_in


class Ordering(RowExpression):
    """A `--prefer` order, which gives each row a sort key. Nulls come last, unless a term says otherwise."""

    flag = "--prefer"
    usage = '--prefer takes an order of attributes as after SQL\'s ORDER BY, such as "score desc".'

    def sort_keys(self, columns: Mapping[Path, Any], rows: int) -> Any:
        """Each row's sort key as Arrow bytes, given an Arrow array for each path. No key is a prefix of another."""
        with self.named_in_errors():
            return self._compute(columns, rows).combine_chunks()

    def _expression(self) -> str:
        statements = self._parse(f"SELECT 1 ORDER BY {self.text}")["statements"]
        modifiers = statements[0]["node"].get("modifiers", [])
        require(len(statements) == 1 and [each["type"] for each in modifiers] == ["ORDER_MODIFIER"], self.usage)
        arguments = []
        for term in modifiers[0]["orders"]:
            require(any(paths_in(term["expression"])), self.usage)
            nulls = "FIRST" if "FIRST" in term["null_order"] else "LAST"
            arguments += [_without_nan(self._sql_of(term["expression"])), f"'{self._direction_of(term)} NULLS {nulls}'"]
        return f"create_sort_key({', '.join(arguments)})"

    def _direction_of(self, term: Node) -> str:
        return "DESC" if term["type"] == "DESCENDING" else "ASC"


def _without_nan(sql: str) -> str:
    """An expression that is null where this one is NaN, which SQL would take for the largest number."""
    return (
        f"CASE WHEN typeof({sql}) IN ('DOUBLE', 'FLOAT') AND isnan(TRY_CAST({sql} AS DOUBLE)) THEN NULL ELSE {sql} END"
    )


class BestFirst(Ordering):
    """A `--best` order. Each term must give its direction: the best score is high, and the best perplexity low."""

    flag = "--best"
    usage = '--best takes an order of attributes as after SQL\'s ORDER BY, such as "score desc".'

    def _direction_of(self, term: Node) -> str:
        sql = self._sql_of(term["expression"])
        require(
            term["type"] in ("ASCENDING", "DESCENDING"),
            f"--best does not say which end of {sql} is the best. Write '{sql} desc' to take the highest first, or "
            f"'{sql} asc' for the lowest.",
        )
        return super()._direction_of(term)
