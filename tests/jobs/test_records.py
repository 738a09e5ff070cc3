import json
import os
import sys

import pytest

import shardmill
from shardmill import DataError
from shardmill.loaders import Records
from tests.helpers import HERE, run, write_rows


def test_the_function_maps_drops_and_fails_by_line(tmp_path):
    source = write_rows(tmp_path / "a.jsonl", [{"n": 2}, {"n": 1}, {"n": 0}, {"n": 2**70}])

    def halve(row):
        return None if row["n"] == 1 else {"n": row["n"], "length": 8 // row["n"]}

    with pytest.raises(DataError, match="line 3: the map function raised ZeroDivisionError"):
        shardmill.records(source, map=halve, out=tmp_path / "out", **HERE)
    summary = shardmill.records(source, map=halve, out=tmp_path / "out", skip_errors=True, **HERE)
    assert summary.ledger["dropped"] == {"error": 1, "filtered": 1}
    assert list(Records(tmp_path / "out")) == [{"n": 2, "length": 4}, {"n": 2**70, "length": 0}]


def test_what_a_function_closes_over_is_part_of_its_identity(tmp_path):
    def scaled(factor):
        return shardmill.records(source, map=lambda row: {"n": row["n"] * factor}, out=tmp_path / "out", **HERE)

    source = write_rows(tmp_path / "a.jsonl", [{"n": 1}])
    assert [scaled(2).status, scaled(2).status] == ["written", "unchanged"]
    with pytest.raises(DataError, match="other inputs or options"):
        scaled(3)


def test_a_modules_function_is_known_across_runs_until_its_helper_changes(tmp_path):
    code = "import re\nSTOP = {'a', 'b', 'c'}\nWORD = re.compile('x')\n"
    code += "def helper(t): return t in STOP or t in {'p', 'q'} or bool(WORD.match(t))\n"
    code += "def convert(row): return {'stop': helper(row['t'])}\n"
    write_rows(tmp_path / "a.jsonl", [{"t": "a"}])

    def status(code, seed, status=0):
        (tmp_path / "mine.py").write_text(code)
        job = ("records", "a.jsonl", "--map", "mine:convert", "--out", "out", "--workers", 0, "--json")
        environment = os.environ | {"PYTHONHASHSEED": seed, "PYTHONDONTWRITEBYTECODE": "1"}
        return run(*job, cwd=tmp_path, env=environment, status=status).stdout

    assert [json.loads(status(code, seed))["status"] for seed in "12"] == ["written", "unchanged"]
    status(code.replace("'q'", "'r'"), "1", status=1)


def test_a_module_imported_in_the_body_is_part_of_the_identity(tmp_path, monkeypatch):
    def convert(row):
        import late_helper

        return {"n": late_helper.N}

    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "late_helper.py").write_text("N = 1")
    job = {"inputs": write_rows(tmp_path / "a.jsonl", [{}]), "map": convert, "out": tmp_path / "out", **HERE}
    shardmill.records(**job)
    sys.modules["late_helper"].N = 2
    with pytest.raises(DataError, match="other inputs or options"):
        shardmill.records(**job)
