"""`--where`: a SQL condition on one row."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from shardmill.formats.arrays import Array
from shardmill.formats.errors import require
from shardmill.jobs.rows.sql import CannotEvaluate, Node, Path, RowExpression, nodes_in, paths_in

FALSE, NULL = "false under --where", "null under --where"  # as ledgers and selections count what it drops
_EQUALITIES = {f"COMPARE_{how}" for how in ("EQUAL", "NOTEQUAL", "IN", "NOT_IN", "DISTINCT_FROM", "NOT_DISTINCT_FROM")}
_LIKES = {"~~", "!~~", "~~*", "!~~*"}


class Condition(RowExpression):
    flag = "--where"

    def __init__(self, text: str, types_are_fixed: bool = False) -> None:
        """An attribute's type is fixed. An input's field has none where it is null."""
        require(isinstance(text, str) and text.strip(), '--where takes a SQL condition, such as "score >= 3".')
        super().__init__(text)
        self.types_are_fixed = types_are_fixed

    def _expression(self) -> str:
        self._parse(f"SELECT 1 WHERE {self.text}")  # without brackets around it, so that it cannot close them itself
        return self.text

    def evaluate(self, columns: Mapping[Path, Any], rows: int) -> tuple[Array, Array]:
        """Given an Arrow array for each path: where it is true, and where it is null."""
        import pyarrow as pa

        result = self._compute(columns, rows)
        if result.null_count == rows and not self.types_are_fixed:
            return np.zeros(rows, bool), np.ones(rows, bool)
        if result.type != pa.bool_():
            raise CannotEvaluate(f"it gives values of type {result.type}, not true or false. Compare it with something")
        return result.fill_null(False).to_numpy(), result.is_null().to_numpy()

    @property
    def paths_matched_with_strings(self) -> list[Path]:
        """Those that it matches with a string literal, as in `zip = '01234'` or `country like 'N%'`."""
        matched = set()
        for node in nodes_in(self._tree):
            if node["type"] in _EQUALITIES or node.get("function_name") in _LIKES:
                _, first, *others = nodes_in(node)
                if first["class"] == "COLUMN_REF" and any(map(_is_a_string, others)):
                    matched.add(_lower(tuple(first["column_names"])))
                elif _is_a_string(first):
                    matched.update(map(_lower, paths_in(node)))
        return [path for path in self.paths if _lower(path) in matched]

    @property
    def negated_paths(self) -> list[Path]:
        """Those whose being true can make it false: all but the ones that stand alone between `and` and `or`."""
        negated = set(map(_lower, _negated_paths(self._tree)))
        return [path for path in self.paths if _lower(path) in negated]


def _lower(path: Path) -> str:
    return ".".join(path).lower()


def _is_a_string(node: Node) -> bool:
    return bool(node["class"] == "CONSTANT" and node["literal"]["kind"] == "STRING")


def _negated_paths(node: Node) -> Iterator[Path]:
    if node["class"] == "CONJUNCTION":
        for child in node["children"]:
            yield from _negated_paths(child)
    elif node["class"] != "COLUMN_REF":
        yield from paths_in(node)
