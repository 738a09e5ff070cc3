"""Telling the user when a condition on quality signals drops nearly all rows of a script or a language.

The filters are made for English, so `passes_gopher` drops German and Chinese whatever their quality. Counting the
dropped rows of each language would also blame the signals for what `language = 'en'` drops on purpose. So the condition
is evaluated once more, with every signal null. A row for which it is still false is dropped in any case, and is left
out of the counts.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from shardmill.base.arrays import Array
from shardmill.base.errors import printable
from shardmill.formats.rows.attributes import read_values, rows_covered
from shardmill.formats.rows.signals import (
    LATIN,
    NO_LETTERS,
    SCRIPT,
    STOP_WORD_COUNT,
    WORD_COUNT,
    lacks_stop_words,
    signals_in,
)
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.shuffle import RowRange
from shardmill.jobs.select.criteria import Criteria
from shardmill.jobs.sql.expression import CannotEvaluate
from shardmill.jobs.stored.attribute_columns import as_arrow

_LANGUAGE = "language"
_NOT_ENGLISH = "without_stop_words", LATIN  # stands in for the language of the rows that have none
_NEARLY_ALL = 0.9
_MOST_LISTED = 8
Group = tuple[str, str]  # an attribute, and one of its values


@dataclass
class _Counts:
    """The rows of each group in one unit."""

    rows: Counter[Group] = field(default_factory=Counter)
    dropped: Counter[Group] = field(default_factory=Counter)
    dropped_anyway: Counter[Group] = field(default_factory=Counter)  # also when every signal is null
    hides_nulls: bool = False  # whether null signals drop a kept row, as under `coalesce`. Then they prove nothing


def report_lost_languages(build: Build, name: str, criteria: Criteria, units: Sequence[RowRange]) -> None:
    """Add the scripts and languages that the condition's signals all but remove to a job's remarks and findings."""
    if not _signals_of(criteria):
        return
    counts = build.workers.run_unchecked(partial(_count, criteria), units)
    rows, dropped = Counter[Group](), Counter[Group]()
    hides_nulls = any(own.hides_nulls for own in counts)
    for own in counts:
        rows.update(own.rows if hides_nulls else own.rows - own.dropped_anyway)
        dropped.update(own.dropped if hides_nulls else own.dropped - own.dropped_anyway)

    lost: dict[str, dict[str, dict[str, int]]] = {}
    for group in sorted(rows, key=lambda group: (-rows[group], group)):
        if dropped[group] >= _NEARLY_ALL * rows[group] and group != (SCRIPT, NO_LETTERS):
            lost.setdefault(group[0], {})[group[1]] = {"dropped": dropped[group], "of": rows[group]}
    if lost:
        build.outcome.findings["nearly_all_dropped"] = lost
        build.outcome.remarks += _remarks(name, lost)


def _signals_of(criteria: Criteria) -> set[str]:
    """The signals that a condition names, and the selections that it excludes and that signals have decided."""
    manifest, signals = criteria.dataset.manifest, signals_in(criteria.dataset)
    excluded = {name for name in criteria.excluded_selections() if signals & manifest.selections[name].uses.keys()}
    return (signals | excluded) & set(criteria.columns.names.values())


def _remarks(selection: str, lost: dict[str, dict[str, dict[str, int]]]) -> Iterator[str]:
    yield f"The quality signals are made for English, and in the condition of {selection!r} they drop nearly all rows:"
    for attribute in (SCRIPT, _LANGUAGE):
        groups = [
            f"{printable(name[:40])} ({own['dropped']:,} of {own['of']:,})"
            for name, own in lost.get(attribute, {}).items()
        ]
        if groups:
            more = f" and {len(groups) - _MOST_LISTED:,} more" if len(groups) > _MOST_LISTED else ""
            yield f"  by {attribute}: {', '.join(groups[:_MOST_LISTED])}{more}"
    for own in lost.get(_NOT_ENGLISH[0], {}).values():
        yield (
            f"  in Latin script without English stop words ({own['dropped']:,} of {own['of']:,}). "
            "`annotate --language` tells their languages."
        )
    yield "To keep other languages, apply the signals to English alone, as in \"language <> 'en' or passes_gopher\"."


def _count(criteria: Criteria, unit: RowRange) -> _Counts:
    """Runs on a worker. Marked duplicates that stand in for a dropped row count as dropped anyway."""
    among = criteria.among.holds(unit.start, unit.stop)
    if not among.any():
        return _Counts()
    is_kept, is_null = (each[among] for each in criteria.evaluate(unit.start, unit.stop, unmarked={}))
    is_dropped, is_false_anyway = ~is_kept & ~is_null, _is_false_without_signals(criteria, unit, among)
    counts = _Counts(hides_nulls=bool((is_false_anyway & ~is_dropped).any()))
    languages, language_of = _strings(criteria, _LANGUAGE, unit)
    if "en" in languages:  # such rows fail for their quality, and not for their script
        is_dropped &= language_of[among] != languages.index("en")
    for attribute, names, numbers in _groupings(criteria, unit):
        numbers = numbers[among]
        for counter, counted in (
            (counts.rows, numbers),
            (counts.dropped, numbers[is_dropped]),
            (counts.dropped_anyway, numbers[is_dropped & is_false_anyway]),
        ):
            sizes = np.bincount(counted[counted >= 0], minlength=len(names)).tolist()
            counter.update({(attribute, name): size for name, size in zip(names, sizes, strict=True) if size})
    return counts


def _is_false_without_signals(criteria: Criteria, unit: RowRange, among: Array) -> Array:
    import pyarrow as pa

    assert criteria.condition
    signals, rows = _signals_of(criteria), int(among.sum())
    columns = {
        path: pa.nulls(rows, column.type) if criteria.columns.names[path] in signals else column.filter(among)
        for path, column in criteria.columns.read(criteria.split, unit.start, unit.stop).items()
    }
    try:
        is_true, is_null = criteria.condition.evaluate(columns, rows)
    except CannotEvaluate:  # a branch that the real signals never take
        return np.zeros(rows, bool)
    return ~is_true & ~is_null


def _groupings(criteria: Criteria, unit: RowRange) -> Iterator[tuple[str, list[str], Array]]:
    """Each way to group a unit's rows: its attribute, the groups' names, and each row's group, or -1 for none."""
    scripts, script_of = _strings(criteria, SCRIPT, unit)
    languages, language_of = _strings(criteria, _LANGUAGE, unit)
    yield SCRIPT, scripts, script_of
    yield _LANGUAGE, languages, language_of
    needed = WORD_COUNT.name, STOP_WORD_COUNT.name
    if LATIN in scripts and signals_in(criteria.dataset).issuperset(needed):
        word_counts, stop_word_counts = (_column(criteria, name, unit).fill_null(0).to_numpy() for name in needed)
        is_unnamed = (script_of == scripts.index(LATIN)) & (language_of < 0)
        yield _NOT_ENGLISH[0], [LATIN], np.where(is_unnamed & lacks_stop_words(word_counts, stop_word_counts), 0, -1)


def _strings(criteria: Criteria, name: str, unit: RowRange) -> tuple[list[str], Array]:
    """The different values of a string attribute, and each row's number among them. It may be missing."""
    attribute = criteria.dataset.manifest.attributes.get(name)
    if not attribute or attribute.type != "string":
        return [], np.full(unit.stop - unit.start, -1)
    encoded = _column(criteria, name, unit).dictionary_encode()
    return encoded.dictionary.to_pylist(), encoded.indices.fill_null(-1).to_numpy()


def _column(criteria: Criteria, name: str, unit: RowRange) -> Any:
    """An attribute as an Arrow array, with nulls for the rows that were appended after it was made."""
    import pyarrow as pa

    covered = rows_covered(criteria.dataset, name, criteria.split)
    start, stop = min(unit.start, covered), min(unit.stop, covered)
    column = as_arrow(read_values(criteria.dataset, name, criteria.split, start, stop))
    return pa.concat_arrays([column, pa.nulls(unit.stop - unit.start - len(column), column.type)])
