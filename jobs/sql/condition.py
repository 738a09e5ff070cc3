"""`--where`: a SQL condition on one row."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from shardmill.base.arrays import Array
from shardmill.base.errors import UsageError
from shardmill.jobs.sql.expression import CannotEvaluate, Node, Path, RowExpression, nodes_in, paths_in

FALSE, NULL = "false under --where", "null under --where"  # the reasons under which dropped rows are counted
_EQUALITIES = {f"COMPARE_{how}" for how in ("EQUAL", "NOTEQUAL", "IN", "NOT_IN", "DISTINCT_FROM", "NOT_DISTINCT_FROM")}
_MATCHES = {*_EQUALITIES, "OPERATOR_COALESCE"}
_LIKES = {"~~", "!~~", "~~*", "!~~*", "nullif"}
_TEXT_FUNCTIONS = """
    SELECT function_name FROM duckdb_functions() GROUP BY function_name
    HAVING bool_or(parameter_types[1] = 'VARCHAR') AND NOT bool_or(parameter_types[1] IN ('BIGINT', 'DOUBLE', 'ANY'))
"""
_AND = re.compile(rb"(?i)and\b").match
_TIME = re.compile(r"\d{4}-\d\d-\d\d(?P<of_day>[ T]\d\d:\d\d[-+:.\dZ]*)?").fullmatch


class Condition(RowExpression):
    """A `--where` condition. Give `evaluate` a column for each of its `paths`."""

    flag = "--where"
    usage = '--where takes a SQL condition, such as "score >= 3".'

    def __init__(self, text: str, types_are_fixed: bool = False) -> None:
        """`types_are_fixed` holds for attributes. An input's field has no type in a batch where it is all null."""
        super().__init__(text)
        self.types_are_fixed = types_are_fixed

    def _expression(self) -> str:
        """The condition, with a cast for each column that is compared with a timestamp, since times are text."""
        self._parse(f"SELECT 1 WHERE {self.text}")  # without brackets around it, so that it cannot close them itself
        tree = self._tree_of(f"SELECT (\n{self.text}\n)")
        columns = [column for node in nodes_in(tree) for column in _compared_with_a_time(node)]
        for column in columns:
            cast = self._tree_of("SELECT NULL::TIMESTAMPTZ") | {"child": dict(column)}
            column.clear()
            column.update(cast)
        return self._sql_of(tree) if columns else self.text

    def evaluate(self, columns: Mapping[Path, Any], rows: int) -> tuple[Array, Array]:
        """For which rows the condition is true, and for which it is null, given an Arrow array for each path."""
        import pyarrow as pa

        result = self._compute(columns, rows)
        if result.null_count == rows and not self.types_are_fixed:
            return np.zeros(rows, bool), np.ones(rows, bool)
        if result.type != pa.bool_():
            raise CannotEvaluate(f"it gives values of type {result.type}, not true or false. Compare it with something")
        return result.fill_null(False).to_numpy(), result.is_null().to_numpy()

    @cached_property
    def paths_used_as_text(self) -> list[Path]:
        """The columns that are used as text, as in `zip = '01234'`, `name like 'N%'`, `lower(name)` or `x::varchar`."""
        takes_text = {name for (name,) in self._connection.execute(_TEXT_FUNCTIONS).fetchall()}
        used = set()
        for node in nodes_in(self._tree):
            _, first, *others = *nodes_in(node), node
            is_a_match = node["type"] in _MATCHES or node.get("function_name") in _LIKES
            wants_text = node.get("function_name") in takes_text or _is_a_cast_to_text(node)
            if first["class"] == "COLUMN_REF" and (wants_text or (is_a_match and any(map(_is_a_string, others)))):
                used.add(_lower(tuple(first["column_names"])))
            elif is_a_match and _is_a_string(first):
                used.update(map(_lower, paths_in(node)))
        return [path for path in self.paths if _lower(path) in used]

    def terms(self) -> list["Condition"]:
        """The conditions that `and` joins at the top of this one, in the user's own words. It may be the only one."""
        import duckdb

        if self._tree["type"] != "CONJUNCTION_AND":
            return [self]
        text, start, texts = self.text.encode(), 0, list[bytes]()
        for offset, kind in duckdb.tokenize(self.text):
            if kind == duckdb.token_type.keyword and _AND(text, offset):
                with contextlib.suppress(UsageError):  # an `and` in brackets, `between` or `case` ends no expression
                    self._parse(f"SELECT 1 WHERE {text[start:offset].decode()}")
                    texts, start = [*texts, text[start:offset]], offset + len(b"and")
        return [Condition(each.decode().strip(), self.types_are_fixed) for each in (*texts, text[start:])]

    @property
    def negated_paths(self) -> list[Path]:
        """The columns whose being true can make the condition false: all but bare operands of `and` and `or`."""
        negated = set(map(_lower, _negated_paths(self._tree)))
        return [path for path in self.paths if _lower(path) in negated]


def _lower(path: Path) -> str:
    return ".".join(path).lower()


def _is_a_string(node: Node) -> bool:
    return bool(node["class"] == "CONSTANT" and node["literal"]["kind"] == "STRING")


def _is_a_cast_to_text(node: Node) -> bool:
    return node["class"] == "CAST" and node["type_expr"]["type_name"].lower() in ("varchar", "text", "string")


def _compared_with_a_time(node: Node) -> list[Node]:
    """The bare columns that a node compares with a literal time. As text, `12:00Z` would come after `13:00+02`."""
    if node["class"] not in ("COMPARISON", "BETWEEN"):
        return []
    operands = [node[side] for side in ("left", "right", "input", "lower", "upper") if side in node]
    times = [time for each in operands if _is_a_string(each) and (time := _TIME(each["literal"]["text"]))]
    is_a_time = any(time["of_day"] or node["type"] not in _EQUALITIES for time in times)
    return [each for each in operands if each["class"] == "COLUMN_REF"] if is_a_time else []


def _negated_paths(node: Node) -> Iterator[Path]:
    if node["class"] == "CONJUNCTION":
        for child in node["children"]:
            yield from _negated_paths(child)
    elif node["class"] != "COLUMN_REF":
        yield from paths_in(node)
