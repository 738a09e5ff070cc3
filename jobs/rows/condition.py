"""`--where`: a SQL condition on one row, which DuckDB evaluates with no access to files or the network.

Rows reach it in batches whose edges are ours, so a condition must not look at other rows, or at the clock or chance.
"""

import json
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from shardmill.formats.arrays import Array, Lazy
from shardmill.formats.errors import DataError, UsageError, require
from shardmill.formats.faults import raise_if_machine_fault

FALSE, NULL = "false under --where", "null under --where"  # as ledgers and selections count what it drops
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


class CannotEvaluate(DataError):
    """For these values. The caller knows whose they are."""


class Condition(Lazy):
    def __init__(self, text: str, types_are_fixed: bool = False) -> None:
        """An attribute's type is fixed. An input's field has none where it is null."""
        require(isinstance(text, str) and text.strip(), '--where takes a SQL condition, such as "score >= 3".')
        self.text, self.types_are_fixed = text, types_are_fixed
        nodes = list(_nodes_in(self._parse()))
        self._refuse_what_is_not_of_one_row(nodes)
        variables = {name.lower() for node in nodes if node["class"] == "LAMBDA" for name, *_ in _paths_in(node["lhs"])}
        paths = {".".join(path).lower(): path for path in _paths_in(nodes[0]) if path[0].lower() not in variables}
        # What it names: `meta.lang` is ("meta", "lang"). A value that is named whole brings its own members.
        self.paths = [path for key, path in paths.items() if not any(key.startswith(f"{other}.") for other in paths)]

    def evaluate(self, columns: Mapping[tuple[str, ...], Any], rows: int) -> tuple[Array, Array]:
        """Given an Arrow array for each path: where it is true, and where it is null."""
        import duckdb
        import pyarrow as pa

        table = pa.table(_nested(columns) or {"": pa.nulls(rows)})
        try:
            [result] = self._connection.from_arrow(table).query("rows", self._query + " FROM rows").to_arrow_table()
        except duckdb.OutOfMemoryException as error:
            raise MemoryError(str(error)) from None
        except duckdb.Error as error:
            raise_if_machine_fault(error)
            raise CannotEvaluate(str(error).partition("\n\nLINE")[0].strip()) from None
        if len(result) != rows:
            raise UsageError(f"--where must give one answer for each row, and {self.text!r} does not.")
        if result.null_count == rows and not self.types_are_fixed:
            return np.zeros(rows, bool), np.ones(rows, bool)
        if result.type != pa.bool_():
            raise CannotEvaluate(f"it gives values of type {result.type}, not true or false. Compare it with something")
        return result.fill_null(False).to_numpy(), result.is_null().to_numpy()

    @property
    def _query(self) -> str:
        return f"SELECT (\n{self.text}\n)"  # on a line of its own, so that a comment ends with it

    @cached_property
    def _connection(self) -> Any:
        import duckdb

        connection = duckdb.connect(config=dict(_SETTINGS))
        connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false; SET lock_configuration = true")
        return connection

    def _parse(self) -> dict[str, Any]:
        def parsed(query: str) -> Any:
            return json.loads(self._connection.execute("SELECT json_serialize_sql(?::VARCHAR)", [query]).fetchone()[0])

        # Without the brackets too, so that a text cannot close them itself.
        bare, whole = parsed(f"SELECT 1 WHERE {self.text}"), parsed(self._query)
        for result in (bare, whole):
            if result["error"]:
                raise UsageError(f"--where {self.text!r} is no SQL condition: {result['error_message']}.")
        return dict(whole["statements"][0]["node"]["select_list"][0])

    def _refuse_what_is_not_of_one_row(self, nodes: list[dict[str, Any]]) -> None:
        unsteady = {name for (name,) in self._connection.execute(_UNSTEADY_FUNCTIONS).fetchall()}
        for node in nodes:
            require(
                node["class"] not in _SEES_OTHER_ROWS,
                "--where sees one row at a time, so it takes no subquery, window or `*`. `shardmill info` gives each "
                "attribute's quartiles.",
            )
            name = node.get("function_name", "").lower()
            require(
                name not in (*unsteady, *_CLOCKS, "unnest") and not name.startswith(("current_", "get_current_")),
                f"--where must give the same answer for the same row, and {name}() depends on more than that. For a "
                "random share of the rows, see `select --fraction`.",
            )


def _nodes_in(tree: Any) -> Iterator[dict[str, Any]]:
    if isinstance(tree, dict):
        if "class" in tree:
            yield tree
        for branch in tree.values():
            yield from _nodes_in(branch)
    elif isinstance(tree, list):
        for branch in tree:
            yield from _nodes_in(branch)


def _paths_in(tree: Any) -> Iterator[tuple[str, ...]]:
    return (tuple(node["column_names"]) for node in _nodes_in(tree) if node["class"] == "COLUMN_REF")


def _nested(columns: Mapping[tuple[str, ...], Any]) -> dict[str, Any]:
    """Paths that begin alike become the members of one struct."""
    import pyarrow as pa

    by_first_name: dict[str, dict[tuple[str, ...], Any]] = {}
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
