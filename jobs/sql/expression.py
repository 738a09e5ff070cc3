"""A user's SQL expression on one row, which DuckDB evaluates with no access to files or the network.

Rows reach DuckDB in batches, whose limits depend on how the job was cut into units. An expression that looked at other
rows, the clock or chance would give results that change from run to run. So DuckDB's parse tree is checked first, and
such expressions are refused.
"""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from functools import cache, cached_property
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
_VOLATILE_AND_AGGREGATE_FUNCTIONS = """
    SELECT function_name FROM duckdb_functions()
    WHERE function_type = 'aggregate' OR (stability = 'VOLATILE' AND function_name <> 'error')
"""
_NUMBER_TYPE = re.compile(r"U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|DECIMAL|FLOAT|DOUBLE").fullmatch
_COMMENT = re.compile(r"""('[^']*'|"[^"]*")|--.*""")  # or else a quoted text
_WHOLE_NUMBER = re.compile(r"-?[0-9]+").fullmatch


class CannotEvaluate(DataError):
    """An expression fails on the values that it was given. The caller adds which rows those were."""


class RowExpression(Lazy):
    """The SQL that a user gave to a flag, parsed and checked. `paths` lists the columns that it reads."""

    flag: str
    usage: str  # the message for a text that is not what the flag takes

    def __init__(self, text: str) -> None:
        require(isinstance(text, str) and text.strip(), self.usage)
        self.text = text
        self._casts_text_by_types: dict[str, bool] = {}  # a cache, since finding out takes a millisecond
        self._query = f"SELECT (\n{self._expression()}\n)"  # on a line of its own, so that a comment ends with it
        self._tree = self._tree_of(self._query)
        nodes = list(nodes_in(self._tree))
        self._refuse_what_is_not_of_one_row(nodes)
        variables = {name.lower() for node in nodes if node["class"] == "LAMBDA" for name, *_ in paths_in(node["lhs"])}
        paths = {".".join(path).lower(): path for path in paths_in(self._tree) if path[0].lower() not in variables}
        # The columns that the expression reads. Where it names `meta` whole, `meta.lang` needs no entry.
        self.paths = [path for key, path in paths.items() if not any(key.startswith(f"{other}.") for other in paths)]

    @property
    def one_line(self) -> str:
        """The user's text without its comments, for a summary."""
        return " ".join(_COMMENT.sub(lambda found: found[1] or " ", self.text).split())

    def _expression(self) -> str:
        """The SQL expression that the user's text stands for."""
        raise NotImplementedError

    @contextlib.contextmanager
    def named_in_errors(self) -> Iterator[None]:
        """Put the flag and its text before the cause of a failure."""
        try:
            yield
        except CannotEvaluate as error:
            raise CannotEvaluate(f"{self.flag} {self.text!r} fails: {error}") from None

    def _compute(self, columns: Mapping[Path, Any], rows: int) -> Any:
        """The Arrow array of the expression's values, given an Arrow array for each path."""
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
        return _database(os.getpid()).cursor()

    def _call(self, function: str, text: str) -> str:
        """Call one of DuckDB's SQL functions on a string."""
        [(result,)] = self._connection.execute(f"SELECT {function}(?::VARCHAR)", [text]).fetchall()
        return str(result)

    def _parse(self, query: str) -> Node:
        parsed: Node = json.loads(self._call("json_serialize_sql", query))
        if parsed["error"]:
            raise UsageError(f"{self.flag} {self.text!r} is no valid SQL: {parsed['error_message']}.")
        return parsed

    def _sql_of(self, expression: Node) -> str:
        """Turn the parse tree of an expression back into SQL."""
        query = self._parse("SELECT 1")
        query["statements"][0]["node"]["select_list"] = [expression]
        return self._call("json_deserialize_sql", json.dumps(query)).removeprefix("SELECT ")

    def _tree_of(self, query: str) -> Node:
        """The parse tree of the one expression that a query selects."""
        tree: Node = self._parse(query)["statements"][0]["node"]["select_list"][0]
        return tree

    def _refuse_what_is_not_of_one_row(self, nodes: list[Node]) -> None:
        for node in nodes:
            require(
                node["class"] not in _SEES_OTHER_ROWS,
                f"{self.flag} sees one row at a time, so it takes no subquery, window or `*`. `shardmill info` gives "
                "each attribute's quartiles.",
            )
            name = node.get("function_name", "").lower()
            require(
                name not in _forbidden_functions() and not name.startswith(("current_", "get_current_")),
                f"{self.flag} must give the same answer for the same row, and {name}() depends on more than that. For "
                "a random share of the rows, see `select --fraction`.",
            )

    def _refuse_text_as_a_number(self, relation: Any) -> None:
        """Refuse an implicit cast of text to a number. DuckDB casts to the number's type, so `'2.6' = 3` is true."""
        names = (name.replace('"', '""') for name in relation.columns)
        typed_nulls = ", ".join(f'NULL::{type_} AS "{name}"' for name, type_ in zip(names, relation.types, strict=True))
        if typed_nulls not in self._casts_text_by_types:
            plan = json.loads(self._call("json_serialize_plan", f"{self._query} FROM (SELECT {typed_nulls})"))
            explicit = {node["query_location"] for node in nodes_in(self._tree) if node["class"] == "CAST"}
            casts = (node for node in nodes_in(plan, "expression_class") if node["type"] == "OPERATOR_CAST")
            implicit = (cast for cast in casts if cast["query_location"] not in explicit)
            self._casts_text_by_types[typed_nulls] = any(map(_makes_a_number_of_text, implicit))
        if self._casts_text_by_types[typed_nulls]:
            raise CannotEvaluate(
                "it compares text with a number. Put the number in 'quotes' to compare them as text, or cast the text, "
                "as in x::double = 3"
            )


@cache
def _database(_pid: int) -> Any:
    """One empty database for each process, since opening one takes 50 ms. Each expression has its own cursor on it."""
    import duckdb

    database = duckdb.connect(config=dict(_SETTINGS))
    # By IEEE's rules 0 / 0 is NaN, which SQL takes for larger than any number. This makes it null.
    database.execute("SET GLOBAL ieee_floating_point_ops = false; SET GLOBAL error_on_division_by_zero = false")
    database.execute("SET GLOBAL TimeZone = 'UTC'; SET enable_progress_bar = false; SET lock_configuration = true")
    return database


@cache
def _forbidden_functions() -> frozenset[str]:
    """The functions whose result depends on more than one row's values."""
    found = _database(os.getpid()).cursor().execute(_VOLATILE_AND_AGGREGATE_FUNCTIONS).fetchall()
    return frozenset([*(name for (name,) in found), *_CLOCKS, "unnest"])


def _makes_a_number_of_text(cast: Node) -> bool:
    """Whether a cast in a bound plan may round text to a number. An exact literal such as '7' does not count."""
    [operand] = cast["children"]
    constant = operand.get("value", {})
    if (operand.get("return_type") or constant.get("type", {})).get("id") != "VARCHAR" or constant.get("is_null"):
        return False
    target = cast["return_type"]["id"]
    is_exact = constant and (target == "DOUBLE" or _WHOLE_NUMBER(constant["value"]))
    return bool(_NUMBER_TYPE(target)) and not is_exact


def nodes_in(tree: Any, key: str = "class") -> Iterator[Node]:
    """Every expression in a parse tree, outermost first. In a bound plan, another `key` marks an expression."""
    if isinstance(tree, dict):
        if key in tree:
            yield tree
        for branch in tree.values():
            yield from nodes_in(branch, key)
    elif isinstance(tree, list):
        for branch in tree:
            yield from nodes_in(branch, key)


def paths_in(tree: Any) -> Iterator[Path]:
    """The column that each column reference in a parse tree names."""
    return (tuple(node["column_names"]) for node in nodes_in(tree) if node["class"] == "COLUMN_REF")


def _nested(columns: Mapping[Path, Any]) -> dict[str, Any]:
    """Arrow columns by name, in which paths with the same first name have become the members of one struct."""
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
