"""A condition gives the true answer or an error, whatever the types, and a kept field loses nothing to its type."""

import datetime
import decimal
import itertools
import random

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardmill
from shardmill import DataError, UsageError
from shardmill.jobs.frame import workers
from shardmill.loaders import Records
from tests.helpers import HERE, write_rows


@pytest.fixture
def records(tmp_path):
    """Stores rows, a table or the text of a CSV file as records."""
    numbers = itertools.count()

    def run(given, **options):
        source = tmp_path / f"in-{next(numbers)}"
        if isinstance(given, list):
            source = write_rows(source.with_suffix(".jsonl"), given)
        elif isinstance(given, str):
            (source := source.with_suffix(".csv")).write_text(given)
        else:
            pq.write_table(given, source := source.with_suffix(".parquet"))
        return shardmill.records(source, **{"out": source.with_suffix("")} | options, **HERE)

    return run


def column(summary, name, split="train"):
    return [record[name] for record in Records(summary.path, split)]


def chosen(summary, where, name):
    shardmill.select(summary.path, name="chosen", where=where, overwrite=True, **HERE)
    return column(summary, name, "chosen")


@pytest.mark.parametrize(
    "where",
    ["s = 3", "s <> 2.6", "3 in (s)", "s = n", "case s when 3 then true end", "nullif(s, 3) is null", "n = '2.6'"],
)
def test_text_is_never_rounded_to_compare_it_with_a_number(records, where):
    rows = [{"s": "2.6", "n": 3}, {"s": "3.4", "n": 3}]
    with pytest.raises(DataError, match="line 1: --where fails where .* it compares text with a number"):
        records(rows, where=where)
    with pytest.raises(UsageError, match="it compares text with a number"):
        chosen(records(rows, keep=["s", "n"]), where, "s")


@pytest.mark.parametrize(
    "where", ["t::double = 3.4", "t = '3.4'", "n = '4'", "n / (n - 3) > 1", "(n - 3) / (n - 3) > 0"]
)
def test_a_cast_a_literal_and_a_division_by_zero_give_the_true_answer(records, where):
    rows = [{"t": "2.6", "n": 3}, {"t": "3.4", "n": 4}]
    assert column(records(rows, where=where), "n") == chosen(records(rows, keep=["t", "n"]), where, "n") == [4]


def test_a_null_can_be_compared_with_anything(records):
    rows = [{"x": None, "meta": {"y": None}, "s": "a"}, {"x": "a", "meta": {"y": "b"}, "s": "a"}]
    assert column(records(rows, where="x = 'a' and meta.y <> '2.6' and s = x"), "x") == ["a"]


def test_nan_is_null_at_any_depth(records):
    table = pa.table({"l": [[1.0, np.nan], [4.0]], "o": [{"x": [{"y": np.nan}]}, {"x": [{"y": 4.0}]}], "n": [0, 1]})
    for where in ("list_max(l) > 3", "o.x[1].y > 3", "o is not null and o.x[1].y > 3"):
        assert column(records(table, where=where), "n") == [1]


@pytest.mark.parametrize("where", ["l[1]::varchar = '1'", "l::varchar not like '%.%'", "typeof(l) like 'BIGINT%'"])
def test_a_rows_answer_does_not_depend_on_its_neighbours(records, where):
    values, rng = (
        [[1], [1.5], [1, None], [2, 2.5], [], [None], ["1"], [[1]], [[1.5]], [{"a": 1}], [{"a": 0.5}]],
        random.Random(0),
    )
    always = {"l": [1], "n": -1}  # so that there is something to store
    alone = [
        n for n, value in enumerate(values) if n in column(records([always, {"l": value, "n": n}], where=where), "n")
    ]
    for _ in range(3):
        rows = [{"l": values[n], "n": n} for n in rng.sample(range(len(values)), len(values))]
        assert sorted(column(records(rows, where=where), "n")) == alone
    assert 0 in alone
    assert 1 not in alone


@pytest.mark.parametrize("type_", [np.float32, np.float16])
def test_a_narrow_float_is_the_decimal_that_it_stands_for(records, tmp_path, type_):
    scores = pa.array(np.array([0.6, 0.7, 0.8], type_))
    nested = pa.StructArray.from_arrays([scores], ["deep"])
    table = pa.table({"n": [0, 1, 2], "score": scores, "meta": nested, "l": pa.ListArray.from_arrays(range(4), scores)})
    for where in ("score >= 0.7", "meta.deep >= 0.7", "l[1] >= 0.7"):
        assert column(records(table, where=where), "n") == [1, 2]
    kept = records(table, keep=["n", "score", "meta.deep", "new"], map=lambda row: row | {"new": type_(row["score"])})
    shardmill.annotate(kept.path, from_=f"{kept.path}.parquet", on="n", keep="joined=score", **HERE)
    for name in ("score", "deep", "new", "joined"):
        assert chosen(kept, f"{name} >= 0.7", "n") == [1, 2]
        assert chosen(kept, f"{name} = 0.7", "n") == [1]
    assert chosen(kept, "score::float >= 0.7", "n") == [1, 2]
    assert column(kept, "score") == scores.to_pylist(), "the records themselves stay exact"


def test_a_double_is_never_taken_for_a_narrow_float(records):
    kept = records(pa.table({"x": [2.759765625, float(np.float32(0.7))], "y": np.ones(2, "f4")}), keep="x")
    assert Records(kept.path).attribute("x").tolist() == [2.759765625, 0.699999988079071]


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("x", ["2301.10000", "7", "2301.1"]),
        ("x", ["+7", "8", "7"]),
        ("x", ["0.12345678901234567890", "5", "0.12345678901234567891"]),
        ("paper", ["2301.10000", "1706.03762", "2412.00010"]),
        ("id", ["5.10", "6", "7.25"]),
        ("python_version", ["3.9", "3.10", "3.11"]),
    ],
)
def test_cells_that_a_number_would_change_stay_text_through_an_export(records, tmp_path, small_units, name, cells):
    summary = records(f"{name},pad\n" + "".join(f"{cell},{'x' * 4000}\n" for cell in cells), keep=f"kept={name}")
    assert summary.attributes["kept"]["type"] == "string"
    assert "stored as text" in str(summary)
    [file] = shardmill.export(summary.path, format="parquet", out=tmp_path / "export", **HERE).files[:1]
    assert pq.read_table(file)["kept"].to_pylist() == cells


@pytest.mark.parametrize(
    ("name", "cells", "values"),
    [
        ("score", ["0.50", "1.00", "0.50"], [0.5, 1, 0.5]),
        ("score", ["1", "2.50", " 2.50", "3.0", "NA"], [1, 2.5, 2.5, 3, None]),
        ("valid", ["1.5", "2.0"], [1.5, 2]),
        ("id", ["10", "2"], [10, 2]),
    ],
)
def test_other_cells_are_numbers(records, name, cells, values):
    summary = records(f"{name},n\n" + "".join(f"{cell},0\n" for cell in cells), keep=name)
    assert Records(summary.path).attribute(name).tolist() == values


def test_an_append_cannot_turn_stored_numbers_into_text(records, tmp_path):
    records("x,n\n1.5,0\n", keep="x", out=tmp_path / "out")
    with pytest.raises(DataError, match="has both 3.1 and 3.10, which would become one number, and other rows have"):
        records("x,n\n3.1,1\n3.10,2\n", keep="x", out=tmp_path / "out", append=True)


@pytest.mark.parametrize(
    ("where", "rows"),
    [("x = '2301.10000'", ["0"]), ("'01234' = x", ["3"]), ("x in ('NA', '1234')", ["2", "4"]), ("x like 'N%'", ["4"])],
)
def test_a_cell_that_is_matched_with_a_string_is_text(records, where, rows):
    cells = ["2301.10000", "2301.1", "1234", "01234", "NA", ""]
    text = "x,n\n" + "".join(f"{cell},{n}\n" for n, cell in enumerate(cells))
    assert column(records(text, where=f"{where} and n >= 0"), "n") == rows


def test_units_of_another_release_of_duckdb_are_not_resumed(records, rows, small_units, worked, monkeypatch, tmp_path):
    source, worked.most = write_rows(tmp_path / "rows.jsonl", rows), 2
    with pytest.raises(KeyboardInterrupt):
        shardmill.records(source, where="id > 1", out=tmp_path / "out", **HERE)
    worked.most = None
    assert workers.versions()["duckdb"] == duckdb.__version__
    monkeypatch.setitem(workers.versions(), "duckdb", "0.1")
    summary = shardmill.records(source, where="id > 1", out=tmp_path / "out", **HERE)
    assert summary.resumed_units == 0
    assert "2 units with other inputs, options or code" in str(summary)


@pytest.mark.parametrize(
    ("where", "hours"),
    [
        ("seen > '2024-01-01 12:00:00'", [18]),
        ("seen between '2024-01-01 00:00' and '2024-01-01 07:00'", [0, 6]),
        ("'2024-01-01T08:00+02:00' = seen", [6]),
        ("seen <= '2024-01-01' -- midnight", [0]),
    ],
)
def test_times_are_compared_as_times(records, where, hours):
    table = pa.table({"hour": [0, 6, 18], "seen": [datetime.datetime(2024, 1, 1, hour) for hour in (0, 6, 18)]})
    assert column(records(table, where=where), "hour") == hours
    assert chosen(records(table, keep="seen"), where, "hour") == hours


@pytest.mark.parametrize(
    ("where", "cells"),
    [
        ("lower(v) in ('na', 'us')", ["NA", "US"]),
        ("coalesce(v, '?') = 'NA'", ["NA"]),
        ("starts_with(trim(v), 'N')", ["NA"]),
        ("v::varchar = '3.10'", ["3.10"]),
        ("length(v) = 3", ["3.1"]),
    ],
)
def test_a_cell_that_a_condition_uses_as_text_is_its_text(records, where, cells):
    assert column(records("v\nNA\nUS\n3.1\n3.10\n", where=where), "v") == cells


def test_decimals_without_a_fraction_are_integers(records):
    ids = pa.array([decimal.Decimal(2**53 + n) for n in range(2)], pa.decimal128(38, 0))
    assert Records(records(pa.table({"id": ids}), keep="id").path).attribute("id").tolist() == [2**53, 2**53 + 1]
