"""A user's SQL expression on one row, which DuckDB evaluates with no access to files or the network.

Rows reach it in batches whose limits are ours, so an expression must not look at other rows, or at the clock or chance.
"""

import json
import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from shardmill.base.arrays import Lazy
from shardmill.base.errors import DataError, UsageError, require
from shardmill.base.faults import raise_if_machine_fault

Path = tuple[str, ...]  # a name in an expression: `meta.lang` is ("meta", "lang")
Node = dict[str, Any]  # of a tree that DuckDB has serialized

_SETTINGS = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "threads": 1,
}
_SEES_OTHER_ROWS = ("SUBQUERY", "WINDOW", "STAR", "POSITIONAL_REFERENCE")
_CLOCKS = ("now", "today", "ago", "age", "transaction_timestamp")
_UNSTEADY_FUNCTIONS = """
    SELECT function_name FROM duckdb_functions()
    WHERE function_type = 'aggregate' OR (stability = 'VOLATILE' AND function_name <> 'error')
"""
_NUMBER_TYPE = re.compile(r"U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|DECIMAL|FLOAT|DOUBLE").fullmatch
_WHOLE_NUMBER = re.compile(r"-?[0-9]+").fullmatch


class CannotEvaluate(DataError):
    """For these values. The caller knows whose they are."""


class RowExpression(Lazy):
    """The text that a user gave to a flag. A subclass says what SQL expression that text stands for."""

    flag: str

    def __init__(self, text: str) -> None:
        self.text = text
        self._query = f"SELECT (\n{self._expression()}\n)"  # on a line of its own, so that a comment ends with it
        self._tree = self._tree_of(self._query)
        nodes = list(nodes_in(self._tree))
        self._refuse_what_is_not_of_one_row(nodes)
        variables = {name.lower() for node in nodes if node["class"] == "LAMBDA" for name, *_ in paths_in(node["lhs"])}
        paths = {".".join(path).lower(): path for path in paths_in(self._tree) if path[0].lower() not in variables}
        # What it names. A value that is named whole brings its own members.
        self.paths = [path for key, path in paths.items() if not any(key.startswith(f"{other}.") for other in paths)]

    def _expression(self) -> str:
        raise NotImplementedError

    def _compute(self, columns: Mapping[Path, Any], rows: int) -> Any:
        """The Arrow array of its values, given an Arrow array for each path."""
        import duckdb
        import pyarrow as pa

        try:
            relation = self._connection.from_arrow(pa.table(_nested(columns) or {"": pa.nulls(rows)}))
            self._refuse_text_as_a_number(relation)
            [result] = relation.query("rows", self._query + " FROM rows").to_arrow_table()
        except duckdb.OutOfMemoryException as error:
            raise MemoryError(str(error)) from None
        except duckdb.Error as error:
            raise_if_machine_fault(error)
            raise CannotEvaluate(str(error).partition("\n\nLINE")[0].strip()) from None
        require(len(result) == rows, f"{self.flag} must give one answer for each row, and {self.text!r} does not.")
        return result

    @cached_property
    def _connection(self) -> Any:
        import duckdb

        connection = duckdb.connect(config=dict(_SETTINGS))
        # By IEEE's rules 0 / 0 is NaN, which SQL takes for larger than any number. This makes it null.
        connection.execute("SET ieee_floating_point_ops = false; SET error_on_division_by_zero = false")
        connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false; SET lock_configuration = true")
        return connection

    def _call(self, function: str, text: str) -> str:
        [(result,)] = self._connection.execute(f"SELECT {function}(?::VARCHAR)", [text]).fetchall()
        return str(result)

    def _parse(self, query: str) -> Node:
        parsed: Node = json.loads(self._call("json_serialize_sql", query))
        if parsed["error"]:
            raise UsageError(f"{self.flag} {self.text!r} is no valid SQL: {parsed['error_message']}.")
        return parsed

    def _sql_of(self, expression: Node) -> str:
        query = self._parse("SELECT 1")
        query["statements"][0]["node"]["select_list"] = [expression]
        return self._call("json_deserialize_sql", json.dumps(query)).removeprefix("SELECT ")

    def _tree_of(self, query: str) -> Node:
        """Of what a query selects."""
        tree: Node = self._parse(query)["statements"][0]["node"]["select_list"][0]
        return tree

    def _refuse_what_is_not_of_one_row(self, nodes: list[Node]) -> None:
        unsteady = {name for (name,) in self._connection.execute(_UNSTEADY_FUNCTIONS).fetchall()}
        for node in nodes:
            require(
                node["class"] not in _SEES_OTHER_ROWS,
                f"{self.flag} sees one row at a time, so it takes no subquery, window or `*`. `shardmill info` gives "
                "each attribute's quartiles.",
            )
            name = node.get("function_name", "").lower()
            require(
                name not in (*unsteady, *_CLOCKS, "unnest") and not name.startswith(("current_", "get_current_")),
                f"{self.flag} must give the same answer for the same row, and {name}() depends on more than that. For "
                "a random share of the rows, see `select --fraction`.",
            )

    @cached_property
    def _rounds_text(self) -> dict[str, bool]:
        """By the types of the columns, since finding out takes a millisecond."""
        return {}

    def _refuse_text_as_a_number(self, relation: Any) -> None:
        """To compare text with a number, DuckDB casts the text to the number's type, and so `'2.6' = 3` is true."""
        names = (name.replace('"', '""') for name in relation.columns)
        typed_nulls = ", ".join(f'NULL::{type_} AS "{name}"' for name, type_ in zip(names, relation.types, strict=True))
        if typed_nulls not in self._rounds_text:
            plan = json.loads(self._call("json_serialize_plan", f"{self._query} FROM (SELECT {typed_nulls})"))
            explicit = {node["query_location"] for node in nodes_in(self._tree) if node["class"] == "CAST"}
            casts = (node for node in nodes_in(plan, "expression_class") if node["type"] == "OPERATOR_CAST")
            implicit = (cast for cast in casts if cast["query_location"] not in explicit)
            self._rounds_text[typed_nulls] = any(map(_makes_a_number_of_text, implicit))
        if self._rounds_text[typed_nulls]:
            raise CannotEvaluate(
                "it compares text with a number. Put the number in 'quotes' to compare them as text, or cast the text, "
                "as in x::double = 3"
            )


def _makes_a_number_of_text(cast: Node) -> bool:
    """A literal such as '7' is the number that it spells, so it does not count."""
    [operand] = cast["children"]
    constant = operand.get("value", {})
    if (operand.get("return_type") or constant.get("type", {})).get("id") != "VARCHAR" or constant.get("is_null"):
        return False
    target = cast["return_type"]["id"]
    is_exact = constant and (target == "DOUBLE" or _WHOLE_NUMBER(constant["value"]))
    return bool(_NUMBER_TYPE(target)) and not is_exact


def nodes_in(tree: Any, key: str = "class") -> Iterator[Node]:
    """Every expression in a parse tree, outermost first. Those of a bound plan have another key."""
    if isinstance(tree, dict):
        if key in tree:
            yield tree
        for branch in tree.values():
            yield from nodes_in(branch, key)
    elif isinstance(tree, list):
        for branch in tree:
            yield from nodes_in(branch, key)


def paths_in(tree: Any) -> Iterator[Path]:
    return (tuple(node["column_names"]) for node in nodes_in(tree) if node["class"] == "COLUMN_REF")


def _nested(columns: Mapping[Path, Any]) -> dict[str, Any]:
    """Paths that begin alike become the members of one struct."""
    import pyarrow as pa

    by_first_name: dict[str, dict[Path, Any]] = {}
    for (first, *rest), array in columns.items():
        by_first_name.setdefault(first.lower(), {})[tuple(rest)] = array
    nested = {}
    for name, members in by_first_name.items():
        if () in members:
            nested[name] = members[()]
        else:
            inner = _nested(members)
            nested[name] = pa.StructArray.from_arrays(list(inner.values()), list(inner))
    return nested
